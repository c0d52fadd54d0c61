"""Finds where the episodes of a flat source end.

One rule says which flags end episodes. Whatever the rule, an episode also ends at a break in the
next observations, where a recording stops, and at the step limit. Where so many rows are breaks
that they cannot be episodes, each row is an independent transition.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from offlinekit.base.messages import DataError, Setting, counted, log
from offlinekit.base.types import Array, IndexArray
from offlinekit.dataset.dataset import End
from offlinekit.fields import paths
from offlinekit.fields.field import Field
from offlinekit.formats.arrays import flags
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.evidence import Move, is_smooth, move_after, state_in
from offlinekit.formats.arrays.flags import FlatSteps
from offlinekit.formats.arrays.options import BoundaryHints, FlatOptions
from offlinekit.formats.assemble.breaks import NO_ROWS, Comparison, among, compare, leads_to, union
from offlinekit.formats.assemble.flat import Cuts
from offlinekit.measure.resets import Motion, jumps_over

_SAMPLED_ROWS = 100
# So many unflagged episodes of one step are no episodes, if they are this share of the breaks.
_FEWEST_LONE_ROWS, _LONE_SHARE = 10, 0.02
# Where no row at all leads to another, this many will do.
_FEWEST_IF_ALL = 3


class Rule(NamedTuple):
    """Which flags end episodes: a choice of `boundaries`, `episode_terminals`, or `independent`."""

    name: str
    reason: str


def infer_cuts(steps: FlatSteps, options: FlatOptions, hints: BoundaryHints) -> tuple[Cuts, Rule]:
    """Find the episodes. With `limit`, the rows after the first ones may be left out."""
    is_from_dataset = hints.continuous and steps.has_successors
    if not (hints.rule or is_from_dataset or options.qlearning):
        steps = flags.with_true_terminals(steps, options)
    rule = _choose_rule(steps, options, hints)
    if options.limit and not options.qlearning:
        steps = _first_episodes(steps, rule, options.limit)
    flagged = steps.flagged(rule.name)
    comparison = compare(steps.fields, union(flagged, steps.dead_ends))
    breaks = steps.followed(comparison.breaks)
    if _are_independent(steps, breaks):
        return _one_by_one(steps, comparison), Rule("independent", "")
    last_rows, end = _find_ends(steps, rule, breaks, options, hints)

    if not (hints.continuous or options.qlearning or options.autoreset):
        flags.check_resets(steps, flagged, breaks, last_rows, options)
    if options.boundaries == "auto" and not (hints.rule or options.qlearning):
        flags.check_unused_flags(steps, last_rows)
    _report(steps, rule, end, last_rows)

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


def _first_episodes(steps: FlatSteps, rule: Rule, count: int) -> FlatSteps:
    """Return rows within which the first episodes lie: other cuts than flags only add episodes."""
    flagged = steps.flagged(rule.name)
    if count >= len(flagged):
        return steps
    if steps.has_successors:
        rows = np.arange(min(steps.count - 1, _SAMPLED_ROWS))
        rows = rows[~among(rows, flagged)]
        if not len(rows) or not leads_to(steps.fields, rows, rows + 1).all():
            return steps  # Only all the rows can show whether they are independent.
    return steps.first(int(flagged[count - 1]) + 1)


def _are_independent(steps: FlatSteps, breaks: IndexArray) -> bool:
    """Whether the rows are shuffled, synthetic or corrupted transitions, rather than episodes.

    Those have rows that neither follow the one before nor lead to the one after, and yet have no
    flag. A time limit that has no flag makes breaks too, but never two in a row.
    """
    if not steps.has_successors:
        return False
    ends = union(breaks, steps.dead_ends)
    lone = ends[(np.diff(ends, prepend=-1) == 1) & among(ends, breaks)]
    flagged = union(steps.flagged("flags"), steps.flagged("episode_terminals"))
    lone = lone[~among(lone, flagged)]
    if len(union(ends, flagged)) == steps.count:
        return len(lone) >= _FEWEST_IF_ALL
    return len(lone) >= max(_FEWEST_LONE_ROWS, _LONE_SHARE * len(breaks))


def _one_by_one(steps: FlatSteps, comparison: Comparison) -> Cuts:
    """Make each row an episode of its own, which ends in its stored next observation."""
    _require_real_successors(steps)
    log.info(
        f"{steps.where}: its rows do not follow one another, so they are read as independent "
        "transitions, each with its own next observation."
    )
    rows = np.arange(steps.count)
    is_terminal, is_timeout = among(rows, steps.terminals), among(rows, steps.flagged("timeouts"))
    return Cuts(
        last_rows=rows,
        end=np.where(is_terminal | is_timeout, End.SOURCE, End.JUMP),
        is_timeout=is_timeout | ~is_terminal,
        is_initial=np.zeros(steps.count, bool),
        has_final=~among(rows, steps.without_next),
        terminals=steps.terminals,
        comparison=comparison,
    )


def _require_real_successors(steps: FlatSteps) -> None:
    """Refuse next observations that were never filled in, or that copy the observations."""
    rows = np.arange(min(steps.count, _SAMPLED_ROWS))
    firsts = []
    for path in paths.under(steps.fields, "next_observations"):
        firsts.append(steps.fields[path].take(rows))
    if all((values == values[0]).all() for values in firsts):
        fault = "the same in every row"
    elif leads_to(steps.fields, rows, rows).all():
        fault = "the observation of its own row"
    else:
        return
    raise DataError(
        f"{steps.where}: the next observation is {fault}, so it is not what the step led to. If "
        "the rows are in order, ignore it with " + Setting("map", {"next_observations": ""})
    )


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
    if has_timeouts and not options.resets_itself and _terminals_run_on(steps):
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
    move = move_after(steps.fields, inner, steps.flagged("flags"))
    if move in (Move.CONTINUES, Move.JUMPS):
        return move is Move.CONTINUES
    if move is Move.ORDINARY and is_smooth(steps.fields, steps.flagged("flags")):
        return True
    raise DoubtError(
        steps.where,
        "terminals come in runs, and the observations do not show whether they reset",
        Reading("only the timeouts end episodes", boundaries="timeouts"),
        Reading("each terminal ends one too", boundaries="flags"),
    )


def _terminals_restart_the_time_limit(steps: FlatSteps) -> bool:
    """Whether a terminal restarts the time limit, which shows that it resets the environment.

    With a limit of 1000 and a terminal at step 1300, timeouts fall at 1000, 2300 and 3300 if it
    does, and at 1000, 2000 and 3000 if it does not (as in antmaze).
    """
    flagged, timeouts = steps.flagged("flags"), steps.flagged("timeouts")
    timeouts = timeouts[timeouts < steps.count - 1]
    if len(timeouts) < 2:
        return False
    steps_since_flag = np.diff(flagged, prepend=-1)[among(flagged, timeouts)]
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
        jumps = jumps_in(steps.fields, steps.flagged("flags"), steps.where, options, hints)
        if find_resets:
            jumps = find_resets(steps.where, jumps, timeouts, steps.count)
    cuts = union(flagged, jumps, breaks, steps.dead_ends)
    at_limit = limit_cuts(cuts, _step_limit(steps, options, hints))
    last_rows = union(cuts, at_limit)

    end = np.full(len(last_rows), End.UNFLAGGED, np.uint8)
    # A later cause here outranks an earlier one.
    end[among(last_rows, at_limit)] = End.STEP_LIMIT
    end[among(last_rows, union(jumps, breaks))] = End.JUMP
    end[among(last_rows, union(flagged, steps.flagged("flags")))] = End.SOURCE

    inner = timeouts[~among(timeouts, last_rows)]
    if len(inner):
        log.info(
            f"{steps.where}: cleared {counted(len(inner), 'timeout')} where the state does not "
            f"jump; the first is row {inner[0]:,}."
        )
    return last_rows, end


def jumps_in(
    fields: Mapping[str, Field],
    ends: IndexArray,
    where: str,
    options: FlatOptions,
    hints: BoundaryHints,
) -> IndexArray:
    """Return the rows after which the state jumps. It is expected to after `ends`."""
    state = state_in(fields)
    if state is None:
        raise DataError(
            "{where}: {jumps} needs numeric observations that are not images. Choose another rule.",
            where=where,
            jumps=Setting("boundaries", "jumps"),
        )
    distance = hints.jump_distance if options.jump_distance is None else options.jump_distance
    if distance is None:
        return Motion.of(state, ends).jumps()
    return jumps_over(state, distance, slice(*hints.jump_columns))


def _step_limit(steps: FlatSteps, options: FlatOptions, hints: BoundaryHints) -> int | None:
    if steps.timeouts is None:
        return options.max_episode_steps or hints.step_limit
    # D4RL's function counts steps only in a file that has no timeouts.
    return None if options.qlearning else options.max_episode_steps


def limit_cuts(cuts: IndexArray, limit: int | None) -> IndexArray:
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
    at_limit = int((end == End.STEP_LIMIT).sum())
    if at_limit:
        log.info(f"{where}: {counted(at_limit, 'end')} at the step limit.")
    tails = np.diff(last_rows, prepend=-1)[end == End.UNFLAGGED]
    if len(tails) == 1:
        log.info(f"{where}: kept an unflagged tail of {counted(tails[0], 'step')}, as a timeout.")
    elif len(tails):
        log.info(f"{where}: kept {len(tails):,} unflagged tails, as timeouts.")
