"""Finds where the episodes of a flat source end.

One rule says which flags end episodes. Whatever the rule, an episode also ends at a break in the
next observations, where a recording stops, and at the step limit.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from offlinekit.base.messages import DataError, counted, log
from offlinekit.base.types import TEXT, Array, IndexArray
from offlinekit.dataset.dataset import End
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble.breaks import NO_ROWS, among, leads_to, union
from offlinekit.measure.resets import Motion, jumps_over, state_of

# Guesses about resets look at this many rows, so that they never cost a pass over the file.
_GLANCE_ROWS = 1 << 16
_SAMPLED_ROWS = 100
# A reward of zero after fewer flags than this may be chance.
_FEWEST_RESETS = 3


@dataclass(frozen=True)
class BoundaryHints:
    """What is known of a source's boundaries beforehand, as from the D4RL catalogue."""

    # One of the choices of `--boundaries`.
    rule: str | None = None
    # The number of rows at which to cut a source that has no `timeouts`.
    step_limit: int | None = None
    # For the rule `jumps`: a move of more than this distance, in these columns, is a reset.
    jump_distance: float | None = None
    jump_columns: tuple[int | None, int | None] = (None, None)
    # The state runs on across the flags by design, so that is not worth a warning.
    continuous: bool = False
    # For a collector whose resets can be too short to count as jumps. It gets the source's name,
    # the jumps, the timeouts and the number of steps, and returns all the last rows.
    find_resets: Callable[[str, IndexArray, IndexArray, int], IndexArray] | None = None
    # Why `rule` holds, as the log says it.
    reason: str = "the D4RL catalogue's rule"


@dataclass(frozen=True, eq=False)
class Recordings:
    """How the rows divide into stretches that were recorded apart, such as one per environment."""

    # The last row of each recording but the last.
    ends: IndexArray = field(default_factory=lambda: NO_ROWS)
    # The first rows of those that begin part of the way through an episode.
    mid_episode: IndexArray = field(default_factory=lambda: NO_ROWS)
    is_vector_env: bool = False

    def last_rows(self, steps: int) -> IndexArray:
        return np.append(self.ends[self.ends < steps - 1], steps - 1)

    def without(self, rows: IndexArray) -> Self:
        """Return the same recordings, once these rows have been taken out."""
        ends = np.unique(self.ends - rows.searchsorted(self.ends, "right"))
        mid_episode = self.mid_episode - rows.searchsorted(self.mid_episode)
        return replace(self, ends=ends[ends >= 0], mid_episode=mid_episode)


@dataclass(frozen=True, eq=False)
class FlatSteps:
    """A source's per-step fields, and the rows at which its flags are set."""

    where: str
    count: int
    fields: Mapping[str, Field]
    terminals: IndexArray
    # None if the source has no such flag.
    timeouts: IndexArray | None
    episode_terminals: IndexArray | None
    # The rows that nothing follows: where a recording stops, or the successor is unknown.
    dead_ends: IndexArray
    is_vector_env: bool
    # What the source calls its terminals.
    terminals_name: str

    @property
    def has_successors(self) -> bool:
        return bool(paths.under(self.fields, "next_observations"))

    def first(self, count: int) -> Self:
        """Return only the first rows."""
        timeouts, ends = (
            None if rows is None else rows[rows < count]
            for rows in (self.timeouts, self.episode_terminals)
        )
        return replace(
            self,
            count=count,
            fields={path: views.first_rows(values, count) for path, values in self.fields.items()},
            terminals=self.terminals[self.terminals < count],
            timeouts=timeouts,
            episode_terminals=ends,
            dead_ends=np.append(self.dead_ends[self.dead_ends < count - 1], count - 1),
        )

    def flagged(self, rule: str) -> IndexArray:
        """Return the rows whose flags end an episode under this rule."""
        timeouts = NO_ROWS if self.timeouts is None else self.timeouts
        if rule == "episode_terminals" and self.episode_terminals is not None:
            return union(self.episode_terminals, timeouts)
        if rule == "flags":
            return union(self.terminals, timeouts)
        return timeouts if rule == "timeouts" else NO_ROWS

    def state(self) -> Field | None:
        return state_of([self.fields[path] for path in paths.under(self.fields, "observations")])

    def motion(self, ends: IndexArray) -> Motion | None:
        """Measure how far the state moves in an ordinary step, if it is numbers."""
        state = self.state()
        return None if state is None else Motion.of(state, ends)

    def glance(self, rows: IndexArray) -> IndexArray:
        """Return the first few of these rows, of those that another row follows."""
        rows = rows[~among(rows, self.dead_ends)]
        return rows[rows < rows[0] + _GLANCE_ROWS] if len(rows) else rows


class Rule(NamedTuple):
    name: str
    reason: str


def choose_rule(steps: FlatSteps, options: FlatOptions, hints: BoundaryHints) -> Rule:
    if options.qlearning:
        return Rule("flags", "as qlearning_dataset does")
    if options.boundaries != "auto":
        return Rule(options.boundaries, "as asked")
    if hints.rule:
        return Rule(hints.rule, hints.reason)
    if steps.episode_terminals is not None:
        return Rule("episode_terminals", "the file has them")
    has_timeouts = steps.timeouts is not None and len(steps.timeouts) > 0
    if has_timeouts and not options.autoreset and _terminals_run_on(steps):
        return Rule("timeouts", "terminals come in runs, with no reset")
    return Rule("flags", "each terminal or timeout")


def _terminals_run_on(steps: FlatSteps) -> bool:
    """Whether most terminals lie in runs through which the state carries on, as in antmaze."""
    adjacent = np.diff(steps.terminals) == 1
    in_run = np.append(adjacent, False) | np.append(False, adjacent)
    if not adjacent.any() or in_run.mean() < 0.5:
        return False
    if not len(inner := steps.glance(steps.terminals[:-1][adjacent])):
        return False
    if steps.has_successors:
        inner = inner[:_SAMPLED_ROWS]
        return bool(leads_to(steps.fields, inner, inner + 1).mean() > 0.5)
    if _terminals_restart_the_time_limit(steps):
        return False
    if (motion := steps.motion(steps.flagged("flags"))) is not None:
        if motion.continues_after(inner).mean() >= 0.5:
            return True
        if motion.ordinary > 0 and np.median(motion.sizes(inner)) > 3 * motion.ordinary:
            return False
    log.warning(
        f"{steps.where}: terminals come in runs, and the observations do not show whether they "
        "reset. They are taken not to; if each one ends an episode, use --boundaries flags."
    )
    return True


def _terminals_restart_the_time_limit(steps: FlatSteps) -> bool:
    """Whether a terminal restarts the time limit, which shows that it resets the environment.

    With a limit of 1000 and a terminal at step 1300, timeouts fall at 1000, 2300 and 3300 if it
    does, and at 1000, 2000 and 3000 if it does not (as in antmaze).
    """
    flags, timeouts = steps.flagged("flags"), steps.flagged("timeouts")
    timeouts = timeouts[timeouts < steps.count - 1]
    if len(timeouts) < 2:
        return False
    steps_since_flag = np.diff(flags, prepend=-1)[among(flags, timeouts)]
    steps_since_timeout = np.diff(timeouts, prepend=-1)
    return bool(np.ptp(steps_since_flag) == 0 and np.ptp(steps_since_timeout) > 0)


def find_boundaries(
    steps: FlatSteps, rule: Rule, breaks: IndexArray, options: FlatOptions, hints: BoundaryHints
) -> tuple[IndexArray, Array]:
    """Return each episode's last row, and why it ends there (a value of `End`)."""
    breaks = breaks[~among(breaks, steps.dead_ends)]
    flagged, jumps = steps.flagged(rule.name), NO_ROWS
    find_resets = hints.find_resets if options.boundaries == "auto" else None
    if rule.name == "jumps":
        jumps = _jumps(steps, options, hints)
        if find_resets:
            jumps = find_resets(steps.where, jumps, steps.flagged("timeouts"), steps.count)
    cuts = union(flagged, jumps, breaks, steps.dead_ends)
    at_limit = _limit_cuts(cuts, _step_limit(steps, options, hints))
    last_rows = union(cuts, at_limit)

    end = np.full(len(last_rows), End.UNFLAGGED, np.uint8)
    # A later cause here outranks an earlier one.
    end[among(last_rows, at_limit)] = End.STEP_LIMIT
    end[among(last_rows, union(jumps, breaks))] = End.JUMP
    end[among(last_rows, union(flagged, steps.flagged("flags")))] = End.SOURCE

    _report(steps, rule, end, last_rows)
    timeouts = steps.flagged("timeouts")
    if len(inner := timeouts[~among(timeouts, last_rows)]):
        # Where the resets need finding, the timeouts are known to be wrong.
        (log.info if find_resets else log.warning)(
            f"{steps.where}: cleared {counted(len(inner), 'timeout')} where the state does not "
            f"jump; the first is row {inner[0]:,}."
        )
    if not hints.rule and "terminals" not in options.map and _terminals_seem_inverted(steps):
        log.warning(
            f"{steps.where}: most rows are terminals, and the state goes on across those but not "
            f"across the others. If that array is 0 at the ends, use --map not_dones="
            f"{steps.terminals_name}; if it is right, --map terminals={steps.terminals_name}"
        )
    elif not (hints.continuous or options.qlearning or options.autoreset):
        _check_resets(steps, flagged[~among(flagged, steps.dead_ends)], breaks, last_rows, options)
    return last_rows, end


def _terminals_seem_inverted(steps: FlatSteps) -> bool:
    if not steps.count / 2 < len(steps.terminals) < steps.count:
        return False
    rows = np.arange(min(steps.count - 1, _GLANCE_ROWS))
    is_set = among(rows, steps.terminals)
    groups = rows[is_set][:_SAMPLED_ROWS], rows[~is_set][:_SAMPLED_ROWS]
    if not all(map(len, groups)):
        return False
    if steps.has_successors:
        shares = [leads_to(steps.fields, each, each + 1).mean() for each in groups]
    elif (motion := steps.motion(groups[1])) is not None:
        shares = [motion.continues_after(each).mean() for each in groups]
    else:
        return False
    return bool(shares[0] > 0.5 > shares[1])


def _jumps(steps: FlatSteps, options: FlatOptions, hints: BoundaryHints) -> IndexArray:
    if (state := steps.state()) is None:
        raise DataError(
            f"{steps.where}: --boundaries jumps needs numeric observations that are not images. "
            "Choose another rule."
        )
    distance = hints.jump_distance if options.jump_distance is None else options.jump_distance
    if distance is None:
        return Motion.of(state, steps.flagged("flags")).jumps()
    return jumps_over(state, distance, slice(*hints.jump_columns))


def _step_limit(steps: FlatSteps, options: FlatOptions, hints: BoundaryHints) -> int | None:
    if steps.timeouts is None:
        return options.max_episode_steps or hints.step_limit
    if options.max_episode_steps:
        log.warning(f"{steps.where}: --max-episode-steps cuts nothing: the file has timeouts.")
    return None


def _limit_cuts(cuts: IndexArray, limit: int | None) -> IndexArray:
    """Return every `limit`-th row, counting afresh after each cut.

    With cuts at rows 4 and 11 and a limit of 3, those are rows 2, 7 and 10.
    """
    if limit is None:
        return NO_ROWS
    previous_cuts = np.append(-1, cuts[:-1])
    counts = (cuts - previous_cuts) // limit
    ordinals = np.arange(1, counts.sum() + 1) - np.repeat(counts.cumsum() - counts, counts)
    rows: IndexArray = np.repeat(previous_cuts, counts) + limit * ordinals
    return rows


def _report(steps: FlatSteps, rule: Rule, end: Array, last_rows: IndexArray) -> None:
    where = steps.where
    log.info(f"{where}: {counted(len(end), 'episode')}, cut at {rule.name} ({rule.reason}).")
    if len(jumps := last_rows[end == End.JUMP]):
        sign = (
            "the state jumps" if rule.name == "jumps" else "next_observations is not the next row"
        )
        log.info(
            f"{where}: {counted(len(jumps), 'end')} with no flag, where {sign}; "
            f"the first is row {jumps[0]:,}."
        )
    if rule.name != "jumps" and len(jumps) > max(10, steps.count // 2):
        log.warning(
            f"{where}: most rows do not follow one another, so most episodes have one step. That "
            "is right for shuffled transitions. If the rows are in order, and next_observations "
            "is what is wrong, ignore it with --map next_observations="
        )
    if count := int((end == End.STEP_LIMIT).sum()):
        log.info(f"{where}: {counted(count, 'end')} at the step limit.")
    if len(tails := np.diff(last_rows, prepend=-1)[end == End.UNFLAGGED]) == 1:
        log.info(f"{where}: kept an unflagged tail of {counted(tails[0], 'step')}, as a timeout.")
    elif len(tails):
        log.info(f"{where}: kept {len(tails):,} unflagged tails, as timeouts.")


def _check_resets(
    steps: FlatSteps,
    flagged: IndexArray,
    breaks: IndexArray,
    last_rows: IndexArray,
    options: FlatOptions,
) -> None:
    """Say so if the row after a flag is no fresh start. Another row follows each of `flagged`."""
    if not len(flagged):
        return
    if steps.has_successors:
        continuing = flagged[~among(flagged, breaks)]
    else:
        motion, rows = steps.motion(last_rows), steps.glance(flagged)
        continuing = NO_ROWS if motion is None else rows[motion.continues_after(rows)]
    is_proven = steps.has_successors and len(continuing) == len(flagged)
    if not len(continuing) and steps.has_successors:
        return

    after_flags, is_rare = _zero_rewards(steps, flagged + 1)
    modes = (
        "If the row after each flag only resets, as in Gymnasium 1's vector environments, use "
        "--autoreset next-step; if that row is a step, --autoreset same-step."
        if after_flags
        else "If a vector environment gave the reset as the next observation, use "
        "--autoreset same-step."
    )
    if is_proven and steps.is_vector_env and options.boundaries == "auto":
        raise DataError(
            f"{steps.where}: at each flag, the next observation is that of the following row, so "
            f"the environments reset themselves. {modes}"
        )
    if len(continuing):
        more = f" and at least {len(continuing) - 1:,} more" if len(continuing) > 1 else ""
        log.warning(
            f"{steps.where}: the state continues across the flag at row {continuing[0]:,}{more}, "
            "with no reset. If those are not ends, choose another rule with --boundaries."
            + (f" {modes}" if steps.has_successors or after_flags else "")
        )
    elif after_flags and (steps.is_vector_env or is_rare):
        log.warning(f"{steps.where}: no row that follows a flag has a reward. {modes}")


def _zero_rewards(steps: FlatSteps, rows: IndexArray) -> tuple[bool, bool]:
    """Whether none of these rows has a reward, and whether that sets them apart from the others."""
    rewards = steps.fields.get("rewards")
    if rewards is None or rewards.dtype == TEXT:
        return True, False
    rows = steps.glance(rows)
    if rewards.take(rows).any():
        return False, False
    # The very first row is a step. If its reward is zero too, episodes just begin that way.
    first = rewards.read(0, min(steps.count, _GLANCE_ROWS))
    zeros = first.size - np.count_nonzero(first)
    return True, bool(len(rows) >= _FEWEST_RESETS and first[0].any() and zeros <= 2 * len(rows))
