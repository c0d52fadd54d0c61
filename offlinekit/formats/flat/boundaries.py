"""Where the episodes of a flat file end."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offlinekit.core.dataset import End
from offlinekit.core.dtypes import differing_rows
from offlinekit.core.errors import DataError, counted
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.types import Array, BoolArray, IndexArray
from offlinekit.core.views import first_rows
from offlinekit.formats.flat.options import FlatOptions
from offlinekit.statistics.jumps import Motion, jumps_over, state_of

NO_ROWS = np.empty(0, np.int64)
# Guesses about resets look at this many rows, so that they never cost a pass over the file.
_GLANCE_ROWS = 1 << 16
_SAMPLED_ROWS = 100


@dataclass(frozen=True)
class Known:
    """What a catalogue knows of a file's boundaries."""

    rule: str | None = None
    # The number of rows at which to cut a file that has no `timeouts`.
    step_limit: int | None = None
    # For the rule `jumps`: a move of more than this distance, in these columns, is a reset.
    jump_distance: float | None = None
    jump_columns: tuple[int | None, int | None] = (None, None)
    # The state runs on across the flags by design, so that is not worth a warning.
    continuous: bool = False


@dataclass(frozen=True, eq=False)
class Evidence:
    """All that a flat file says of its boundaries. Flags are row numbers; None if not stored."""

    where: str
    steps: int
    observations: Mapping[str, Field]
    terminals: IndexArray
    timeouts: IndexArray | None
    episode_terminals: IndexArray | None
    # The stored next observations, by the path of their observations.
    following: Mapping[str, Field]

    def until(self, steps: int) -> "Evidence":
        """Return what the first rows say."""
        timeouts, ends = (
            None if rows is None else rows[rows < steps]
            for rows in (self.timeouts, self.episode_terminals)
        )
        observations, following = (
            {path: first_rows(field, steps) for path, field in fields.items()}
            for fields in (self.observations, self.following)
        )
        terminals = self.terminals[self.terminals < steps]
        return Evidence(self.where, steps, observations, terminals, timeouts, ends, following)

    def motion(self, ends: IndexArray) -> Motion | None:
        state = state_of(self.observations.values())
        return None if state is None else Motion.of(state, ends)

    def glance(self, rows: IndexArray) -> IndexArray:
        """Return the first of these rows, of those that have a row after them."""
        return rows[rows < min(self.steps - 1, rows[0] + _GLANCE_ROWS)] if len(rows) else rows


class Rule(NamedTuple):
    name: str
    reason: str


@dataclass(frozen=True, eq=False)
class Boundaries:
    last_rows: IndexArray
    end: Array


def find_boundaries(
    evidence: Evidence, rule: Rule, breaks: IndexArray, options: FlatOptions, known: Known
) -> Boundaries:
    """Cut by the rule, then at breaks, then at the step limit; keep an unflagged tail.

    `breaks` are the rows whose stored next observation is not the following row.
    """
    flagged = flagged_by(evidence, rule.name)
    jumps = _jumps(evidence, options, known) if rule.name == "jumps" else NO_ROWS
    cuts = union(flagged, jumps, breaks, np.array([evidence.steps - 1]))
    at_limit = _limit_cuts(cuts, _step_limit(evidence, options, known))
    last_rows = union(cuts, at_limit)

    end = np.full(len(last_rows), End.UNFLAGGED, np.uint8)
    said = union(flagged, flagged_by(evidence, "flags"))
    for rows, cause in ((at_limit, End.STEP_LIMIT), (jumps, End.JUMP), (breaks, End.JUMP)):
        end[among(last_rows, rows)] = cause
    end[among(last_rows, said)] = End.SOURCE

    _report(evidence, *rule, end, last_rows)
    if not (known.continuous or options.qlearning):
        _warn_if_no_reset(evidence, flagged, breaks, last_rows)
    return Boundaries(last_rows, end)


def among(rows: IndexArray, others: IndexArray) -> BoolArray:
    """`np.isin` for row numbers in increasing order, without its sorting."""
    marks = np.zeros(max(rows[-1:].sum(), others[-1:].sum()) + 1, bool)
    marks[others] = True
    return marks[rows]


def union(*rows: IndexArray) -> IndexArray:
    """Return all the distinct row numbers, in order. Each array is in order already."""
    filled = [each for each in rows if len(each)]
    if not filled:
        return NO_ROWS
    first = min(each[0] for each in filled)
    marks = np.zeros(max(each[-1] for each in filled) - first + 1, bool)
    for each in filled:
        marks[each - first] = True
    return np.flatnonzero(marks) + int(first)


def choose_rule(evidence: Evidence, options: FlatOptions, known: Known) -> Rule:
    if options.qlearning:
        return Rule("flags", "as qlearning_dataset does")
    if options.boundaries != "auto":
        return Rule(options.boundaries, "as asked")
    if known.rule:
        return Rule(known.rule, "the D4RL catalogue's rule")
    if evidence.episode_terminals is not None:
        return Rule("episode_terminals", "the file has them")
    if evidence.timeouts is not None and len(evidence.timeouts) and _terminals_run_on(evidence):
        return Rule("timeouts", "terminals come in runs, with no reset")
    return Rule("flags", "each terminal or timeout")


def _terminals_run_on(evidence: Evidence) -> bool:
    """Whether most terminals lie in runs through which the state carries on, as in antmaze."""
    adjacent = np.diff(evidence.terminals) == 1
    in_run = np.append(adjacent, False) | np.append(False, adjacent)
    if not adjacent.any() or in_run.mean() < 0.5:
        return False
    inner = evidence.glance(evidence.terminals[:-1][adjacent])
    if evidence.following:
        inner = inner[:_SAMPLED_ROWS]
        pairs = ((f, evidence.observations[path]) for path, f in evidence.following.items())
        resets = union(*(differing_rows(a.take(inner), b.take(inner + 1))[0] for a, b in pairs))
        return len(resets) < len(inner) / 2
    if _timeouts_count_from_terminals(evidence):
        return False
    motion = evidence.motion(flagged_by(evidence, "flags"))
    if motion is not None and motion.continues_after(inner).mean() >= 0.5:
        return True
    if motion is not None and 0 < 3 * motion.ordinary < np.median(motion.sizes(inner)):
        return False
    log.warning(
        f"{evidence.where}: terminals come in runs, and the observations do not show whether they "
        "reset. They are taken not to; if each one ends an episode, use --boundaries flags."
    )
    return True


def _timeouts_count_from_terminals(evidence: Evidence) -> bool:
    """Whether timeouts come a fixed time after the last flag, as they do if terminals reset."""
    ends, timeouts = flagged_by(evidence, "flags"), flagged_by(evidence, "timeouts")
    timeouts = timeouts[timeouts < evidence.steps - 1]
    since_flag = np.diff(ends, prepend=-1)[among(ends, timeouts)]
    return len(timeouts) > 1 and np.ptp(since_flag) == 0 < np.ptp(np.diff(timeouts, prepend=-1))


def flagged_by(evidence: Evidence, rule: str) -> IndexArray:
    timeouts = NO_ROWS if evidence.timeouts is None else evidence.timeouts
    if rule == "episode_terminals" and evidence.episode_terminals is not None:
        return union(evidence.episode_terminals, timeouts)
    return {"flags": union(evidence.terminals, timeouts), "timeouts": timeouts}.get(rule, NO_ROWS)


def _jumps(evidence: Evidence, options: FlatOptions, known: Known) -> IndexArray:
    state = state_of(evidence.observations.values())
    if state is None:
        raise DataError(
            f"{evidence.where}: --boundaries jumps needs numeric observations that are not images. "
            "Choose another rule."
        )
    distance = known.jump_distance if options.jump_distance is None else options.jump_distance
    if distance is None:
        return Motion.of(state, flagged_by(evidence, "flags")).jumps()
    return jumps_over(state, distance, slice(*known.jump_columns))


def _step_limit(evidence: Evidence, options: FlatOptions, known: Known) -> int | None:
    if evidence.timeouts is None:
        return options.max_episode_steps or known.step_limit
    if options.max_episode_steps:
        log.warning(f"{evidence.where}: --max-episode-steps cuts nothing: the file has timeouts.")
    return None


def _limit_cuts(cuts: IndexArray, limit: int | None) -> IndexArray:
    """Return every `limit`-th row, counting afresh after each cut."""
    if limit is None:
        return NO_ROWS
    before = np.append(-1, cuts[:-1])
    counts = (cuts - before) // limit
    ordinals = np.arange(1, counts.sum() + 1) - np.repeat(counts.cumsum() - counts, counts)
    rows: IndexArray = np.repeat(before, counts) + limit * ordinals
    return rows


def _report(evidence: Evidence, rule: str, reason: str, end: Array, last_rows: IndexArray) -> None:
    where = evidence.where
    log.info(f"{where}: {counted(len(end), 'episode')}, cut at {rule} ({reason}).")
    if len(jumps := last_rows[end == End.JUMP]):
        sign = "the state jumps" if rule == "jumps" else "next_observations is not the next row"
        log.info(
            f"{where}: {counted(len(jumps), 'end')} with no flag, where {sign}; "
            f"the first is row {jumps[0]:,}."
        )
    if rule != "jumps" and len(jumps) > max(10, evidence.steps // 2):
        log.warning(
            f"{where}: most rows do not follow one another, so most episodes have one step. If "
            "next_observations is what is wrong, ignore it with --map next_observations="
        )
    if count := int((end == End.STEP_LIMIT).sum()):
        log.info(f"{where}: {counted(count, 'end')} at the step limit.")
    if end[-1] == End.UNFLAGGED:
        tail = last_rows[-1] - (last_rows[-2] if len(end) > 1 else -1)
        log.info(f"{where}: kept an unflagged tail of {counted(tail, 'step')}, as a timeout.")
    if evidence.timeouts is not None and len(
        inner := evidence.timeouts[~among(evidence.timeouts, last_rows)]
    ):
        log.warning(
            f"{where}: cleared {counted(len(inner), 'timeout')} where the state does not jump; "
            f"the first is row {inner[0]:,}."
        )


def _warn_if_no_reset(
    evidence: Evidence, flagged: IndexArray, breaks: IndexArray, last_rows: IndexArray
) -> None:
    if evidence.following:
        rows = flagged[(flagged < evidence.steps - 1) & ~among(flagged, breaks)]
    elif len(rows := evidence.glance(flagged)):
        motion = evidence.motion(last_rows)
        rows = NO_ROWS if motion is None else rows[motion.continues_after(rows)]
    if len(rows):
        log.warning(
            f"{evidence.where}: the state continues across the flag at row {rows[0]:,}"
            f"{f' and at least {len(rows) - 1:,} more' if len(rows) > 1 else ''}, with no reset. "
            "If those are not ends, choose another rule with --boundaries."
        )
