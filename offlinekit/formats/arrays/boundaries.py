"""Finds where the episodes of a flat source end.

One rule says which flags end episodes. Whatever the rule, an episode also ends at a break in the
next observations, where a recording stops, and at the step limit.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from offlinekit.base.messages import DataError, Setting, counted, log
from offlinekit.base.types import TEXT, Array, IndexArray
from offlinekit.dataset.dataset import End
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_flags
from offlinekit.fields.field import Field
from offlinekit.formats.arrays.aliases import ALIASES, NOT_DONE
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.options import BoundaryHints, FlatOptions
from offlinekit.formats.arrays.order import Recordings
from offlinekit.formats.assemble.breaks import NO_ROWS, among, compare, leads_to, union
from offlinekit.formats.assemble.flat import Cuts
from offlinekit.measure.resets import Motion, jumps_over, state_of

# Guesses about resets look at this many rows, so that they never cost a pass over the file.
_GLANCE_ROWS = 1 << 16
_SAMPLED_ROWS = 100
# A reward of zero after fewer flags than this may be chance.
_FEWEST_RESETS = 3

_NEXT_STEP = Reading(
    "the row after each flag only resets, as in Gymnasium 1's vector environments",
    autoreset="next-step",
)
_SAME_STEP = Reading("the environment resets within the flagged step", autoreset="same-step")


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
    recordings: Recordings
    # The rows whose stored next observation is only a stand-in.
    without_next: IndexArray
    # What the source calls its terminals.
    terminals_name: str

    @classmethod
    def of(
        cls,
        fields: Mapping[str, Field],
        where: str,
        recordings: Recordings,
        without_next: IndexArray,
        terminals_name: str,
    ) -> Self:
        """Check that the fields have a row per step, and read their flags."""
        count = _common_length(fields, where)
        for path in paths.under(fields, "next_observations"):
            _require_twin(fields, path, where)
        terminals = _flag_rows(fields, "terminals", where)
        return cls(
            where,
            count,
            fields,
            NO_ROWS if terminals is None else terminals,
            _flag_rows(fields, "timeouts", where),
            _flag_rows(fields, "episode_terminals", where),
            recordings,
            without_next,
            terminals_name,
        )

    @property
    def has_successors(self) -> bool:
        return bool(paths.under(self.fields, "next_observations"))

    @property
    def dead_ends(self) -> IndexArray:
        """The rows that nothing follows: where a recording stops, or the successor is unknown."""
        return union(self.recordings.last_rows(self.count), self.without_next)

    def first(self, count: int) -> Self:
        """Return only the first rows."""

        def among_first(rows: IndexArray | None) -> IndexArray | None:
            return None if rows is None else rows[rows < count]

        return replace(
            self,
            count=count,
            fields={path: views.first_rows(values, count) for path, values in self.fields.items()},
            terminals=self.terminals[self.terminals < count],
            timeouts=among_first(self.timeouts),
            episode_terminals=among_first(self.episode_terminals),
            without_next=self.without_next[self.without_next < count],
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

    def followed(self, rows: IndexArray) -> IndexArray:
        """Return those of these rows that another row follows."""
        return rows[~among(rows, self.dead_ends)]

    def glance(self, rows: IndexArray) -> IndexArray:
        """Return the first few of these rows, of those that another row follows."""
        rows = self.followed(rows)
        return rows[rows < rows[0] + _GLANCE_ROWS] if len(rows) else rows


def _common_length(fields: Mapping[str, Field], where: str) -> int:
    first = paths.under(fields, "observations")[0]
    count = len(fields[first])
    stepped = {len(fields[name]) for name in ("actions", "rewards") if name in fields}
    for path, field in fields.items():
        if len(field) == count:
            continue
        fact = f"{path} has {len(field):,} rows but {first} has {count:,}"
        if stepped == {count - 1}:
            raise DoubtError(where, fact, _NEXT_STEP, _SAME_STEP)
        raise DataError(
            f"{where}: {fact}. Every per-step array needs one row per step: save the file again."
        )
    if count == 0:
        raise DataError(f"{where}: the file has no steps. Record or download it again.")
    return count


def _require_twin(fields: Mapping[str, Field], path: str, where: str) -> None:
    """Next observations must be like their observations."""
    observed = path.removeprefix("next_")
    stored, twin = fields[path], fields.get(observed)
    if twin is None or twin.shape != stored.shape or twin.is_numeric != stored.is_numeric:
        raise DataError(
            f"{where}: {path}, of shape {stored.shape}, has no {observed} of that shape and "
            "type. Ignore the next observations with " + Setting("map", {"next_observations": ""})
        )


def _flag_rows(fields: Mapping[str, Field], flag: str, where: str) -> IndexArray | None:
    if not paths.under(fields, flag):
        return None
    if flag not in fields:
        fact = f"{where}: {flag} is a group, not an array of flags."
        raise DataError("{fact} Name them with {map}.", fact=fact, map=Setting("map"))
    return views.true_rows(views.Mapped(partial(as_flags, where=f"{where}: {flag}"), fields[flag]))


class Rule(NamedTuple):
    """Which flags end episodes: one of the choices of `boundaries`, or `episode_terminals`."""

    name: str
    reason: str


def infer_cuts(steps: FlatSteps, options: FlatOptions, hints: BoundaryHints) -> tuple[Cuts, Rule]:
    """Find the episodes. With `limit`, the rows after the first ones may be left out."""
    rule = _choose_rule(steps, options, hints)
    flagged = steps.flagged(rule.name)
    if options.limit and options.limit < len(flagged) and not options.qlearning:
        # Other cuts only add episodes, so the first ones lie within these rows.
        steps = steps.first(int(flagged[options.limit - 1]) + 1)
        flagged = flagged[: options.limit]
    comparison = compare(steps.fields, union(flagged, steps.dead_ends))
    breaks = steps.followed(comparison.breaks)
    last_rows, end = _find_ends(steps, rule, breaks, options, hints)

    _report(steps, rule, end, last_rows)
    if not hints.rule and "terminals" not in options.map and _terminals_seem_inverted(steps):
        name = steps.terminals_name
        doubt = DoubtError(
            steps.where,
            "most rows are terminals, and the state goes on across those but not across the others",
            Reading("that array is 0 at the ends", map={"not_dones": name}),
            Reading("it is right", map={"terminals": name}),
        )
        log.warning(doubt.message)
    elif not (hints.continuous or options.qlearning or options.autoreset):
        _check_resets(steps, steps.followed(flagged), breaks, last_rows, options)
    _check_unused_flags(steps, last_rows)

    first_rows = np.append(0, last_rows[:-1] + 1)
    is_initial = ~among(first_rows, steps.recordings.mid_episode)
    if steps.has_successors:
        # At a cut by the step limit, the next observations show that there was no reset.
        is_initial[1:] &= end[:-1] != End.STEP_LIMIT
    is_terminal = among(last_rows, steps.terminals)
    cuts = Cuts(
        last_rows=last_rows,
        end=end,
        is_timeout=among(last_rows, steps.flagged("timeouts")) | ~is_terminal,
        is_initial=is_initial,
        has_final=~among(last_rows, steps.without_next),
        terminals=steps.terminals,
        comparison=comparison,
    )
    return cuts, rule


def _choose_rule(steps: FlatSteps, options: FlatOptions, hints: BoundaryHints) -> Rule:
    if options.qlearning:
        return Rule("flags", "as qlearning_dataset does")
    if options.boundaries != "auto":
        return Rule(options.boundaries, "as asked")
    if hints.rule:
        return Rule(hints.rule, hints.reason)
    if steps.episode_terminals is not None:
        return Rule("episode_terminals", "the file has them")
    has_timeouts = len(steps.flagged("timeouts")) > 0
    if has_timeouts and not options.autoreset and _terminals_run_on(steps):
        return Rule("timeouts", "terminals come in runs, with no reset")
    return Rule("flags", "each terminal or timeout")


def _terminals_run_on(steps: FlatSteps) -> bool:
    """Whether most terminals lie in runs through which the state carries on, as in antmaze."""
    adjacent = np.diff(steps.terminals) == 1
    in_run = np.append(adjacent, False) | np.append(False, adjacent)
    if not adjacent.any() or in_run.mean() < 0.5:
        return False
    inner = steps.glance(steps.terminals[:-1][adjacent])
    if not len(inner):
        return False
    if steps.has_successors:
        inner = inner[:_SAMPLED_ROWS]
        return bool(leads_to(steps.fields, inner, inner + 1).mean() > 0.5)
    if _terminals_restart_the_time_limit(steps):
        return False
    motion = steps.motion(steps.flagged("flags"))
    if motion is not None:
        if motion.continues_after(inner).mean() >= 0.5:
            return True
        if motion.ordinary > 0 and np.median(motion.sizes(inner)) > 3 * motion.ordinary:
            return False
    doubt = DoubtError(
        steps.where,
        "terminals come in runs, and the observations do not show whether they reset",
        Reading("only the timeouts end episodes", boundaries="timeouts"),
        Reading("each terminal ends one too", boundaries="flags"),
    )
    log.warning(doubt.message)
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


def _find_ends(
    steps: FlatSteps, rule: Rule, breaks: IndexArray, options: FlatOptions, hints: BoundaryHints
) -> tuple[IndexArray, Array]:
    """Return each episode's last row, and why it ends there (a value of `End`)."""
    flagged, timeouts = steps.flagged(rule.name), steps.flagged("timeouts")
    find_resets = hints.find_resets if options.boundaries == "auto" else None
    jumps = NO_ROWS
    if rule.name == "jumps":
        jumps = _jumps(steps, options, hints)
        if find_resets:
            jumps = find_resets(steps.where, jumps, timeouts, steps.count)
    cuts = union(flagged, jumps, breaks, steps.dead_ends)
    at_limit = _limit_cuts(cuts, _step_limit(steps, options, hints))
    last_rows = union(cuts, at_limit)

    end = np.full(len(last_rows), End.UNFLAGGED, np.uint8)
    # A later cause here outranks an earlier one.
    end[among(last_rows, at_limit)] = End.STEP_LIMIT
    end[among(last_rows, union(jumps, breaks))] = End.JUMP
    end[among(last_rows, union(flagged, steps.flagged("flags")))] = End.SOURCE

    inner = timeouts[~among(timeouts, last_rows)]
    if len(inner):
        # Where the resets need finding, the timeouts are known to be wrong.
        tell = log.info if find_resets else log.warning
        tell(
            f"{steps.where}: cleared {counted(len(inner), 'timeout')} where the state does not "
            f"jump; the first is row {inner[0]:,}."
        )
    return last_rows, end


def _jumps(steps: FlatSteps, options: FlatOptions, hints: BoundaryHints) -> IndexArray:
    state = steps.state()
    if state is None:
        raise DataError(
            "{where}: {jumps} needs numeric observations that are not images. Choose another rule.",
            where=steps.where,
            jumps=Setting("boundaries", "jumps"),
        )
    distance = hints.jump_distance if options.jump_distance is None else options.jump_distance
    if distance is None:
        return Motion.of(state, steps.flagged("flags")).jumps()
    return jumps_over(state, distance, slice(*hints.jump_columns))


def _step_limit(steps: FlatSteps, options: FlatOptions, hints: BoundaryHints) -> int | None:
    if steps.timeouts is None:
        return options.max_episode_steps or hints.step_limit
    if options.max_episode_steps:
        option = Setting("max_episode_steps")
        log.warning(f"{steps.where}: " + option + " cuts nothing: the file has timeouts.")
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
    jumps = last_rows[end == End.JUMP]
    if len(jumps):
        sign = "the state jumps"
        if rule.name != "jumps":
            sign = "next_observations is not the next row"
        log.info(
            f"{where}: {counted(len(jumps), 'end')} with no flag, where {sign}; "
            f"the first is row {jumps[0]:,}."
        )
    if rule.name != "jumps" and len(jumps) > max(10, steps.count // 2):
        wrong = Reading("next_observations is what is wrong", map={"next_observations": ""})
        log.warning(
            f"{where}: most rows do not follow one another, so most episodes have one step. That "
            "is right for shuffled transitions. " + wrong.advice
        )
    at_limit = int((end == End.STEP_LIMIT).sum())
    if at_limit:
        log.info(f"{where}: {counted(at_limit, 'end')} at the step limit.")
    tails = np.diff(last_rows, prepend=-1)[end == End.UNFLAGGED]
    if len(tails) == 1:
        log.info(f"{where}: kept an unflagged tail of {counted(tails[0], 'step')}, as a timeout.")
    elif len(tails):
        log.info(f"{where}: kept {len(tails):,} unflagged tails, as timeouts.")


def _terminals_seem_inverted(steps: FlatSteps) -> bool:
    """Whether most rows are terminals, and the state goes on across those alone."""
    if not steps.count / 2 < len(steps.terminals) < steps.count:
        return False
    rows = np.arange(min(steps.count - 1, _GLANCE_ROWS))
    is_set = among(rows, steps.terminals)
    flagged, others = rows[is_set][:_SAMPLED_ROWS], rows[~is_set][:_SAMPLED_ROWS]
    if not (len(flagged) and len(others)):
        return False
    if steps.has_successors:
        across_flagged = leads_to(steps.fields, flagged, flagged + 1)
        across_others = leads_to(steps.fields, others, others + 1)
    else:
        motion = steps.motion(others)
        if motion is None:
            return False
        across_flagged = motion.continues_after(flagged)
        across_others = motion.continues_after(others)
    return bool(across_flagged.mean() > 0.5 > across_others.mean())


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
        if not len(continuing):
            return
    else:
        motion, rows = steps.motion(last_rows), steps.glance(flagged)
        continuing = NO_ROWS if motion is None else rows[motion.continues_after(rows)]

    earn_nothing, is_telling = _zero_rewards(steps, flagged + 1)
    modes = [_NEXT_STEP, _SAME_STEP] if earn_nothing else [_SAME_STEP]
    is_vector_env = steps.recordings.is_vector_env
    is_proven = steps.has_successors and len(continuing) == len(flagged)
    if is_proven and is_vector_env and options.boundaries == "auto":
        fact = (
            "at each flag, the next observation is that of the following row, so the environments "
            "reset themselves"
        )
        raise DoubtError(steps.where, fact, *modes)
    if len(continuing):
        more = f" and at least {len(continuing) - 1:,} more" if len(continuing) > 1 else ""
        fact = f"the state continues across the flag at row {continuing[0]:,}{more}, with no reset"
        readings = [Reading("those are not ends", boundaries="jumps")]
        if steps.has_successors or earn_nothing:
            readings += modes
        log.warning(DoubtError(steps.where, fact, *readings).message)
    elif earn_nothing and (is_vector_env or is_telling):
        fact = "no row that follows a flag has a reward"
        log.warning(DoubtError(steps.where, fact, *modes).message)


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


def _check_unused_flags(steps: FlatSteps, last_rows: IndexArray) -> None:
    """Done flags beside terminals and timeouts are only infos, but may know of more ends."""
    for path in paths.under(steps.fields, "infos"):
        theirs = path.removeprefix("infos/")
        rows = _ends_marked_by(theirs.lower(), steps.fields[path])
        inner = rows[~among(rows, last_rows)]
        if not len(inner):
            continue
        state = "set"
        advice = Reading("it ends episodes", map={"episode_terminals": theirs}).advice
        if theirs.lower() in NOT_DONE:
            state, advice = "0", "If it ends episodes, save its inverse as episode_terminals."
        fact = f"{theirs} is {state} inside an episode, first at row {inner[0]:,}."
        log.warning(f"{steps.where}: {fact} " + advice)


def _ends_marked_by(name: str, flags: Field) -> IndexArray:
    """Return the rows at which an array marks an end; none if it is no done flag."""
    if flags.row_shape not in ((), (1,)) or flags.dtype == TEXT:
        return NO_ROWS
    if name in NOT_DONE:
        return views.true_rows(views.Mapped(np.logical_not, flags))
    if name not in ALIASES["episode_terminals"]:
        return NO_ROWS
    # A name this short may as well be a distance.
    if name == "d" and not all(np.isin(block, (0, 1)).all() for block in flags.blocks()):
        return NO_ROWS
    return views.true_rows(flags)
