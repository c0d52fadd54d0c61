"""Faults in where and how episodes end."""

from collections.abc import Iterator

import numpy as np

from offlinekit.base.messages import Message, Setting, counted
from offlinekit.base.types import Array, BoolArray, IndexArray
from offlinekit.checks.finding import Finding, Place, episodes_text
from offlinekit.checks.values import Peers, grouped, unnormalized
from offlinekit.dataset.absorbing import real_fields
from offlinekit.dataset.dataset import Dataset, End
from offlinekit.dataset.manifest import Source
from offlinekit.dataset.reduce import real_lengths, terminated
from offlinekit.fields import views
from offlinekit.fields.dtypes import TOLERANCE
from offlinekit.fields.field import Field
from offlinekit.measure.resets import Motion, state_of

# With no stated step limit, this many terminals at the greatest length are taken to show one.
_LEAST_AT_UNSTATED_LIMIT = 3
# An episode is short if it has under this share of the median's steps, and the logarithm of its
# length lies this many median deviations under the median's.
_SHORT, _SHORT_DEVIATIONS = 0.25, 7.5


def misplaced_flags(dataset: Dataset) -> Iterator[Finding]:
    """Every last row must have a flag, and only a terminal may stand on another row."""
    last_rows = dataset.last_rows
    is_flagged = dataset["terminals"].take(last_rows)
    for flag in ("timeouts", "absorbing"):
        if flag not in dataset:
            continue
        rows = views.true_rows(dataset[flag])
        is_flagged = is_flagged | np.isin(last_rows, rows)
        inner = np.setdiff1d(rows, last_rows, assume_unique=True)
        if len(inner):
            fault = f"{flag} is set on {counted(len(inner), 'row')} before an episode's end"
            yield _flag_finding(dataset, flag, fault, inner)
    unflagged = last_rows[~is_flagged]
    if len(unflagged):
        fault = f"no flag is set on the last row of {counted(len(unflagged), 'episode')}"
        yield _flag_finding(dataset, "timeouts", fault, unflagged)


def _flag_finding(dataset: Dataset, flag: str, fault: str, rows: IndexArray) -> Finding:
    place = Place.of_row(dataset.offsets, int(rows[0]))
    message = f"{fault}; the first is {place.text(dataset)}. Make the file again from its source."
    return Finding("broken-format", message, flag, *place, len(rows))


def _by_source(dataset: Dataset) -> Iterator[tuple[Source, IndexArray]]:
    """Yield each source that has episodes, with those."""
    numbers = dataset.columns["source"]
    for episodes in grouped(numbers):
        yield dataset.manifest.sources[numbers[episodes[0]]], episodes


def _original_state(dataset: Dataset) -> Field | None:
    """Return the state with no self-loops, and not normalized, so that angles are angles."""
    real = real_fields(dataset)
    return state_of(unnormalized(dataset, {p: real[p] for p in _state_paths(dataset)}).values())


def _state_paths(dataset: Dataset) -> list[str]:
    return [p for p in dataset.paths("observations") if dataset[p].kind in ("float", "integer")]


def doubtful_resets(dataset: Dataset) -> Iterator[Finding]:
    """Look for resets with no flag, and for flags with no reset."""
    state = _original_state(dataset)
    if state is None:
        return
    lengths = real_lengths(dataset)
    offsets = views.offsets_of(lengths)
    has_final = dataset.has_final(_state_paths(dataset)) & ~dataset.ends_in_loop
    is_followed = _is_followed(dataset)
    runs_on = _final_starts_next(dataset, is_followed & has_final)

    jumps = [np.empty(0, np.int64)]
    # Each source moves in its own way, so each is judged apart.
    for source, episodes in _by_source(dataset):
        # Stored next observations show every reset, and the reader has cut there. They show
        # nothing if they are only the observations shifted by a row, so that all ends run on.
        is_shifted = 2 * runs_on[episodes].sum() > (is_followed & has_final)[episodes].sum()
        is_known = dataset.has_final()[episodes]
        if "largest_next_difference" in source.details:
            # Where environments reset within a step, the reader has found no final values.
            has_stored_next = is_known.mean() > 0.5
        else:
            has_stored_next = is_known.all() and not is_flat(source)
        if has_stored_next and not is_shifted:
            continue
        rows = views.Runs(offsets[episodes], lengths[episodes])
        ends = lengths[episodes].cumsum() - 1
        motion = Motion.of(views.take(state, rows), ends)
        inner = np.setdiff1d(motion.jumps(), ends, assume_unique=True)
        if is_flat(source):
            in_doubt = (is_followed & ~has_final)[episodes]
            runs_on[episodes[in_doubt]] = motion.continues_after(ends[in_doubt])
        else:
            # Its source says where episodes are, and a robot may well end where it starts.
            inner = inner[motion.returns_to_start(inner, ends + 1 - lengths[episodes])]
        jumps.append(rows.at(inner))

    jump_rows = np.sort(np.concatenate(jumps))
    if len(jump_rows):
        yield _state_jump(dataset, offsets, jump_rows)
    found = np.flatnonzero(runs_on)
    if len(found):
        message = Message(
            "The state continues across the end of {episodes}, with no reset. If those flags are "
            "not ends, convert with another {boundaries} rule.",
            episodes=episodes_text(dataset, found),
            boundaries=Setting("boundaries"),
        )
        if has_final[found[0]]:
            message += " If they are, the recorder stored the reset state as the final observation."
        yield _at_ends(dataset, "no-reset", message, found)


def _state_jump(dataset: Dataset, offsets: IndexArray, rows: IndexArray) -> Finding:
    place = Place.of_row(offsets, int(rows[0]))
    found = np.unique(offsets.searchsorted(rows, "right") - 1)
    message = (
        f"The state jumps inside {episodes_text(dataset, found)}, at {counted(len(rows), 'step')}; "
        f"the first is episode {place.episode:,}, after {place.step_text(dataset)}. If those are "
        "resets, episodes are merged"
    )
    if is_flat(dataset.manifest.sources[dataset.columns["source"][place.episode]]):
        limit, rule = Setting("max_episode_steps"), Setting("boundaries", "jumps")
        message += ": convert with " + limit + " or " + rule
    return Finding("state-jump", message + ".", "observations", *place, len(rows), found)


def is_flat(source: Source) -> bool:
    """Whether its episodes were found by a boundary rule, and not stored apart."""
    return "boundaries" in source.details


def _is_followed(dataset: Dataset) -> BoolArray:
    """Per episode: whether the source flagged its end, and the next is the source's next one."""
    columns = dataset.columns
    adjacent = (np.diff(columns["source"]) == 0) & (np.diff(columns["source_episode"]) == 1)
    followed = np.append(adjacent & (columns["first_step"][1:] == 0), False)
    result: BoolArray = followed & (columns["end"] == End.SOURCE)
    return result


def _final_starts_next(dataset: Dataset, is_candidate: BoolArray) -> BoolArray:
    """Per episode: whether it is a candidate whose final state is the next episode's first."""
    names, first_rows = _state_paths(dataset), dataset.first_rows
    state = state_of(dataset[path] for path in names)
    finals = state_of(dataset.final(path).values for path in names)
    result, candidates = np.zeros(dataset.episodes, bool), np.flatnonzero(is_candidate)
    if state is None or finals is None:
        return result
    for start in range(0, len(candidates), state.block_rows):
        episodes = candidates[start : start + state.block_rows]
        final = finals.take(episodes)
        is_next_start = _are_close(final, state.take(first_rows[episodes + 1]))
        is_own_start = _are_close(final, state.take(first_rows[episodes]))
        # On a grid, or with a fixed start, an episode can end on a start by chance.
        is_on_grid = (final == np.round(final)).all(axis=1)
        result[episodes] = is_next_start & ~is_own_start & ~is_on_grid
    return result


def _are_close(rows: Array, others: Array) -> BoolArray:
    return np.asarray(np.isclose(rows, others, TOLERANCE, TOLERANCE).all(axis=1))


def time_limit_terminals(dataset: Dataset) -> Iterator[Finding]:
    """Terminals that pile up at a step limit, where timeouts should be."""
    lengths = real_lengths(dataset) + dataset.columns["first_step"]
    has_timeout = dataset["timeouts"].take(dataset.last_rows)
    is_terminal = terminated(dataset) & ~has_timeout
    timed_out = has_timeout & (dataset.columns["end"] != End.UNFLAGGED)
    for source, episodes in _by_source(dataset):
        longest = int(lengths[episodes].max())
        steps_short = longest - lengths[episodes]
        found = episodes[(steps_short == 0) & is_terminal[episodes]]
        terminals = len(np.unique(dataset.columns["source_episode"][found]))
        # --qlearning drops a timeout's row, so its episode is one step shorter.
        timeouts = timed_out[episodes][steps_short <= 1].sum()
        # Real terminals are about as common one step earlier.
        by_chance = 2 * is_terminal[episodes][steps_short == 1].sum()
        is_stated = longest == source.step_limit
        least = 1 if is_stated else _LEAST_AT_UNSTATED_LIMIT
        if longest > 1 and terminals >= least and terminals > max(timeouts, by_chance):
            message = (
                f"{source.name} ends {episodes_text(dataset, found)} with a terminal after "
                f"exactly {longest:,} steps, "
                f"{'its step limit' if is_stated else 'the greatest length'}. "
                "If that is a timeout, mark it as one with "
                + Setting("time_limit", longest, stage="derive")
                + "."
            )
            yield _at_ends(dataset, "time-limit-terminal", message, found, "terminals")


def over_limit(dataset: Dataset) -> Iterator[Finding]:
    """Look for episodes that are longer than the step limit that their source states."""
    lengths = real_lengths(dataset)
    for source, episodes in _by_source(dataset):
        if not source.step_limit:
            continue
        # Some recorders store the observation after the last step as a row of its own.
        found = episodes[lengths[episodes] > source.step_limit + 1]
        stated = f"{source.name} states a step limit of {source.step_limit:,}"
        if 0 < 2 * len(found) <= len(episodes):
            message = (
                f"{stated}, but up to {lengths[found].max():,} steps are in "
                f"{episodes_text(dataset, found)}. A reset may have been missed there."
            )
            yield _at_ends(dataset, "over-limit", message, found)
        # If most are longer, they are sound: people's demonstrations, say, which have no limit, or
        # D4RL's, whose limits are those of evaluation. Only one length for all shows a mistake.
        elif len(found) > 1 and np.ptp(lengths[found]) == 0 and source.format != "d4rl":
            message = f"{stated}, but most of its episodes have {lengths[found[0]]:,} steps."
            yield Finding("over-limit", f"{message} Evaluate with the limit that they had.")


def short_episodes(peers: Peers) -> Iterator[Finding]:
    """Look for episodes far shorter than the others, unless it is plain why they are."""
    columns = peers.dataset.columns
    is_whole = (columns["end"] == End.SOURCE) & (columns["first_step"] == 0) & (peers.lengths > 0)
    is_terminal = terminated(peers.dataset)
    if is_whole.sum() < 3:
        return
    logarithms = np.log(peers.lengths[is_whole])
    median = np.median(logarithms)
    deviation = np.median(np.abs(logarithms - median))
    least = np.exp(median + min(np.log(_SHORT), -_SHORT_DEVIATIONS * deviation))
    # Where some run into a time limit, a terminal is an outcome that may come at any time.
    has_outcome = is_terminal & ~is_terminal[is_whole].all()
    found = np.flatnonzero(is_whole & ~has_outcome & (peers.lengths < least))
    # If many are, that is how the task goes: its goal may be drawn beside its start.
    if 0 < len(found) <= max(2, len(peers) / 10):
        fault = f"There are far fewer than the usual {np.exp(median):,.0f} steps"
        yield peers.finding(
            "short-episode", None, peers.offsets[found + 1] - 1, fault, "the end is"
        )


def unflagged_tails(dataset: Dataset) -> Iterator[Finding]:
    found = np.flatnonzero(dataset.columns["end"] == End.UNFLAGGED)
    if len(found):
        message = (
            f"The source has no flag at the end of {episodes_text(dataset, found)}. "
            "It counts as a timeout, but the recording may have stopped part way."
        )
        yield _at_ends(dataset, "unflagged-tail", message, found)


def _at_ends(
    dataset: Dataset, code: str, message: str, episodes: IndexArray, field: str | None = None
) -> Finding:
    """Return a finding that is placed at the last step of the first of these episodes."""
    first = int(episodes[0])
    last_step = int(real_lengths(dataset)[first]) - 1
    return Finding(code, message, field, first, last_step, len(episodes), episodes)
