"""Faults in where and how episodes end."""

from collections.abc import Iterator

import numpy as np

from offlinekit.core import views
from offlinekit.core.absorbing import ends_in_loop, real_fields
from offlinekit.core.dataset import Dataset, End
from offlinekit.core.dtypes import TOLERANCE
from offlinekit.core.errors import counted
from offlinekit.core.fields import Field
from offlinekit.core.transforms import affines
from offlinekit.core.types import BoolArray, IndexArray
from offlinekit.inspection.check.findings import Finding, named
from offlinekit.inspection.check.values import place_of
from offlinekit.statistics import per_episode
from offlinekit.statistics.jumps import Motion, state_of

# With no stated limit, this many terminals at the greatest length are taken for one.
_LEAST_PILE = 3


def misplaced_flags(dataset: Dataset) -> Iterator[Finding]:
    last_rows = dataset.last_rows
    closed = dataset["terminals"].take(last_rows)
    for flag in (flag for flag in ("timeouts", "absorbing") if flag in dataset):
        rows = views.true_rows(dataset[flag])
        closed = closed | np.isin(last_rows, rows)
        if len(inner := np.setdiff1d(rows, last_rows, assume_unique=True)):
            fault = f"{flag} is set on {counted(len(inner), 'row')} before an episode's end"
            yield _flag_finding(dataset, flag, fault, inner)
    if not closed.all():
        fault = f"no flag is set on the last row of {counted((~closed).sum(), 'episode')}"
        yield _flag_finding(dataset, "timeouts", fault, last_rows[~closed])


def _flag_finding(dataset: Dataset, flag: str, fault: str, rows: IndexArray) -> Finding:
    episode, step = place_of(dataset.offsets, int(rows[0]))
    message = (
        f"{fault}; the first is episode {episode:,}, step {step:,}. "
        "Make the file again from its source."
    )
    return Finding("broken-format", message, flag, episode, step, len(rows))


def _by_source(dataset: Dataset) -> list[IndexArray]:
    """Return the episodes of each source that has any."""
    order = np.argsort(dataset.columns["source"], kind="stable")
    return np.split(order, np.flatnonzero(np.diff(dataset.columns["source"][order])) + 1)


def _original_state(dataset: Dataset) -> Field | None:
    """Return the state with no self-loops, and not normalized, so that angles are angles."""
    real = real_fields(dataset)
    fields = {path: real[path] for path in dataset.paths("observations")}
    for affine in reversed(affines(dataset.manifest)):
        if affine.field in fields:
            fields[affine.field] = views.Mapped(affine.invert, fields[affine.field])
    return state_of(fields.values())


def doubtful_resets(dataset: Dataset) -> Iterator[Finding]:
    """Look for resets with no flag and flags with no reset. Each source moves in its own way."""
    if (state := _original_state(dataset)) is None:
        return
    lengths = per_episode.real_lengths(dataset)
    offsets = views.offsets_of(lengths)
    followed = _followed(dataset)
    has_final = dataset.has_final(_state_paths(dataset)) & ~ends_in_loop(dataset)
    jumps, unreset = [], [_final_starts_next(dataset, np.flatnonzero(followed & has_final))]
    for members in _by_source(dataset):
        runs = views.Runs(offsets[members], lengths[members])
        ends = lengths[members].cumsum() - 1
        motion = Motion.of(views.take(state, runs), ends)
        jumps.append(runs.at(np.setdiff1d(motion.jumps(), ends, assume_unique=True)))
        unknown = (followed & ~has_final)[members]
        unreset.append(members[unknown][motion.continues_after(ends[unknown])])

    if len(rows := np.sort(np.concatenate(jumps))):
        episode, step = place_of(offsets, int(rows[0]))
        message = (
            f"The state jumps inside an episode at {counted(len(rows), 'step')}; the first is "
            f"episode {episode:,}, after step {step:,}. If those are resets, episodes are merged: "
            "convert with --max-episode-steps or --boundaries jumps."
        )
        yield Finding("state-jump", message, "observations", episode, step, len(rows))
    if len(found := np.sort(np.concatenate(unreset))):
        fault = f"The state continues across the end of {named(found)}"
        advice = "If those flags are not ends, convert with another --boundaries rule."
        if has_final[found[0]]:
            advice += " If they are, the recorder stored the reset state as the final observation."
        yield _at_ends(dataset, "no-reset", found, f"{fault}, with no reset", advice)


def _state_paths(dataset: Dataset) -> list[str]:
    return [p for p in dataset.paths("observations") if dataset[p].kind in ("float", "integer")]


def _followed(dataset: Dataset) -> BoolArray:
    """Per episode: whether its source ended it, and the one after it here came after it there."""
    columns = dataset.columns
    adjacent = (np.diff(columns["source"]) == 0) & (np.diff(columns["source_episode"]) == 1)
    followed = np.append(adjacent & (columns["first_step"][1:] == 0), False)
    result: BoolArray = followed & (columns["end"] == End.SOURCE)
    return result


def _final_starts_next(dataset: Dataset, chosen: IndexArray) -> IndexArray:
    """Return those of the chosen episodes whose final state is the next one's first."""
    names, first_rows = _state_paths(dataset), dataset.first_rows
    state = state_of(dataset[path] for path in names)
    finals = state_of(dataset.final(path).values for path in names)
    found = [chosen[:0]]
    if state is None or finals is None:
        return found[0]
    for start in range(0, len(chosen), state.block_rows):
        some = chosen[start : start + state.block_rows]
        final, own = finals.take(some), state.take(first_rows[some])
        following = state.take(first_rows[some + 1])
        meets, returns = (
            np.isclose(final, other, TOLERANCE, TOLERANCE).all(axis=1) for other in (following, own)
        )
        # On a grid, or with a fixed start, an episode can end on a start by chance.
        found.append(some[meets & ~returns & (final != np.round(final)).any(axis=1)])
    return np.concatenate(found)


def time_limit_terminals(dataset: Dataset) -> Iterator[Finding]:
    """Terminals that pile up at a step limit, where timeouts should be."""
    lengths = per_episode.real_lengths(dataset) + dataset.columns["first_step"]
    timed_out = dataset["timeouts"].take(dataset.last_rows)
    terminal = per_episode.terminated(dataset) & ~timed_out
    timed_out = timed_out & (dataset.columns["end"] != End.UNFLAGGED)
    for members in _by_source(dataset):
        source = dataset.manifest.sources[dataset.columns["source"][members[0]]]
        limit = int(lengths[members].max())
        short = limit - lengths[members]
        found = members[(short == 0) & terminal[members]]
        # --qlearning drops a timeout's row, so its episode is one step shorter.
        flagged = timed_out[members][short <= 1].sum()
        stated = limit == source.step_limit
        by_chance = 2 * terminal[members][short == 1].sum()
        least = 1 if stated else _LEAST_PILE
        pile = len(np.unique(dataset.columns["source_episode"][found]))
        if limit > 1 and pile >= least and pile > max(flagged, by_chance):
            fault = (
                f"{source.name} ends {named(found)} with a terminal after exactly {limit:,} "
                f"steps, {'its step limit' if stated else 'the greatest length'}"
            )
            advice = f"If that is a timeout, mark it as one with `derive --time-limit {limit}`."
            yield _at_ends(dataset, "time-limit-terminal", found, fault, advice, "terminals")


def unflagged_tails(dataset: Dataset) -> Iterator[Finding]:
    if len(found := np.flatnonzero(dataset.columns["end"] == End.UNFLAGGED)):
        fault = f"The source has no flag at the end of {named(found)}"
        advice = "It counts as a timeout, but the recording may have stopped part way."
        yield _at_ends(dataset, "unflagged-tail", found, fault, advice)


def _at_ends(
    dataset: Dataset,
    code: str,
    found: IndexArray,
    fault: str,
    advice: str,
    field: str | None = None,
) -> Finding:
    first = int(found[0])
    step = int(per_episode.real_lengths(dataset)[first]) - 1
    return Finding(code, f"{fault}. {advice}", field, first, step, len(found))
