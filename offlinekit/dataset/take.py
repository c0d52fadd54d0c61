"""`take`: the one way to leave out episodes or steps.

It keeps final values, masks, the shares of a balanced mixture and the record of pieces true.
"""

from dataclasses import replace

import numpy as np

from offlinekit.base.types import Array, IndexArray
from offlinekit.dataset.dataset import Dataset, End, Final, Variable
from offlinekit.dataset.manifest import Manifest
from offlinekit.dataset.weights import with_shares_kept
from offlinekit.fields import paths, views

# Among a source's `details`: its episodes are numbered as D4RL's `qlearning_dataset` counts them,
# with those that lost their only step. That holds for as long as no others are left out before one.
COUNTS_EMPTY_EPISODES = "counts_empty_episodes"


def take(dataset: Dataset, starts: IndexArray, stops: IndexArray) -> Dataset:
    """Make an episode of each run of rows `starts[i]:stops[i]`.

    No run is empty or crosses an episode's end, and those of one episode are in order. A piece
    that stops early gets the row after it as its final value, and a timeout unless its last step
    is terminal.
    """
    episodes = dataset.episode_of(starts)
    result = _runs(dataset, episodes, starts, stops - starts)
    if not np.array_equal(result.lengths, dataset.lengths[episodes]):
        result = _as_pieces(result, dataset, episodes, starts)
    if not np.array_equal(episodes, np.arange(len(episodes))):
        result = replace(result, manifest=_renumbered(result.manifest))
    return with_shares_kept(dataset, result)


def take_episodes(dataset: Dataset, episodes: IndexArray) -> Dataset:
    """`take` these whole episodes, in this order. They may repeat."""
    return take(dataset, dataset.first_rows[episodes], dataset.offsets[1:][episodes])


def part_of(dataset: Dataset, episodes: IndexArray) -> Dataset:
    """Return some episodes just as they are in the whole, for work that is done in parts."""
    return _runs(dataset, episodes, dataset.first_rows[episodes], dataset.lengths[episodes])


def with_steps(dataset: Dataset, runs: views.Runs, lengths: IndexArray) -> Dataset:
    """Return the same episodes, made of other rows. The caller puts flags and finals right."""
    variables = {
        path: Variable(
            views.take(variable.rows, runs),
            variable.final,
            None if variable.real is None else views.take(variable.real, runs),
        )
        for path, variable in dataset.variables.items()
    }
    step_masks = {name: views.take(mask, runs) for name, mask in dataset.step_masks.items()}
    return replace(dataset, lengths=lengths, variables=variables, step_masks=step_masks)


def _runs(
    dataset: Dataset, episodes: IndexArray, starts: IndexArray, lengths: IndexArray
) -> Dataset:
    """Make an episode of each run of rows, with the columns and finals of `episodes[i]`."""
    result = with_steps(dataset, views.Runs(starts, lengths), lengths)
    chosen = views.Runs.of_rows(episodes)
    variables = dict(result.variables)
    for path, final in dataset.finals.items():
        taken = Final(views.take(final.values, chosen), final.known[episodes])
        variables[path] = replace(variables[path], final=taken)
    return replace(
        result,
        variables=variables,
        columns={name: column[episodes] for name, column in dataset.columns.items()},
        missing={name: flags[episodes] for name, flags in dataset.missing.items()},
        episode_masks={name: mask[episodes] for name, mask in dataset.episode_masks.items()},
    )


def _as_pieces(
    pieces: Dataset, whole: Dataset, episodes: IndexArray, starts: IndexArray
) -> Dataset:
    """Put right the ends and the columns of runs that are not whole episodes."""
    stops = starts + pieces.lengths
    is_cut = stops < whole.offsets[episodes + 1]
    cut = np.flatnonzero(is_cut)

    variables = dict(pieces.variables)
    for path in {*whole.finals, *whole.paths("observations")} if len(cut) else ():
        final = pieces.final(path)
        values = views.Patched(final.values, cut, views.take(whole[path], stops[cut]))
        # Where an info's timing is not stated, having a final value is what tells it.
        keeps_timing = paths.is_under(path, "infos") and not whole[path].description.timing
        known = final.known if keeps_timing else final.known | is_cut
        variables[path] = replace(variables[path], final=Final(values, known))

    truncated = cut[~whole["terminals"].take(stops[cut] - 1)]
    variables["timeouts"] = Variable(
        views.filled(pieces["timeouts"], pieces.last_rows[truncated], True)
    )

    continues = np.append(False, (np.diff(episodes) == 0) & (starts[1:] >= stops[:-1]))
    is_only_loop = pieces.ends_in_loop & (pieces.lengths == 1)
    skipped = starts - whole.first_rows[episodes]
    columns = {
        **pieces.columns,
        "initial": pieces.columns["initial"] & ~continues & ~is_only_loop,
        "end": np.where(is_cut, End.CUT, pieces.columns["end"]).astype(np.uint8),
        "first_step": pieces.columns["first_step"] + skipped,
    }
    if "segments" in columns:
        columns["segments"] = _segments(pieces, whole.lengths[episodes], skipped)
    return replace(pieces, variables=variables, columns=columns)


def _segments(pieces: Dataset, old_lengths: IndexArray, skipped: IndexArray) -> Array:
    """Count the edges of segments from each piece's own first step."""
    segments = pieces.columns["segments"]
    # They end at the length or, by robomimic's rule, at the last step.
    ends = pieces.lengths - (segments[:, -1] == old_lengths - 1)
    return np.asarray((segments - skipped[:, None]).clip(0, ends[:, None]))


def _renumbered(manifest: Manifest) -> Manifest:
    """Once episodes are left out or moved, a gap in their numbers is no longer an empty one."""
    if not any(COUNTS_EMPTY_EPISODES in source.details for source in manifest.sources):
        return manifest
    sources = []
    for source in manifest.sources:
        details = {k: v for k, v in source.details.items() if k != COUNTS_EMPTY_EPISODES}
        sources.append(replace(source, details=details))
    return replace(manifest, sources=tuple(sources))
