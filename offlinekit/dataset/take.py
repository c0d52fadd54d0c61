"""Datasets made of some episodes, or some steps, of another."""

from dataclasses import replace

import numpy as np

from offlinekit.base.types import IndexArray
from offlinekit.dataset.absorbing import ends_in_loop
from offlinekit.dataset.dataset import Dataset, End, Final
from offlinekit.fields import paths, views


def take_rows(dataset: Dataset, runs: views.Runs, lengths: IndexArray) -> Dataset:
    """Return the same episodes, made of other rows. The caller puts flags and finals right."""
    return replace(
        dataset,
        lengths=lengths,
        fields={path: views.take(field, runs) for path, field in dataset.fields.items()},
        step_masks={name: views.take(mask, runs) for name, mask in dataset.step_masks.items()},
    )


def _take(
    dataset: Dataset, episodes: IndexArray, starts: IndexArray, lengths: IndexArray
) -> Dataset:
    """Make an episode of each run of rows, with the columns and finals of `episodes[i]`."""
    chosen = views.Runs.of_rows(episodes)
    return replace(
        take_rows(dataset, views.Runs(starts, lengths), lengths),
        finals={
            path: Final(views.take(final.values, chosen), final.known[episodes])
            for path, final in dataset.finals.items()
        },
        columns={name: column[episodes] for name, column in dataset.columns.items()},
        missing={name: flags[episodes] for name, flags in dataset.missing.items()},
        episode_masks={name: mask[episodes] for name, mask in dataset.episode_masks.items()},
    )


def take_episodes(dataset: Dataset, episodes: IndexArray) -> Dataset:
    """Return the given episodes, in the given order. They may repeat."""
    return _take(dataset, episodes, dataset.first_rows[episodes], dataset.lengths[episodes])


def take_pieces(dataset: Dataset, starts: IndexArray, stops: IndexArray) -> Dataset:
    """Make an episode of each run of rows `starts[i]:stops[i]`.

    The runs are in order, and none is empty or crosses an episode's end. A piece that stops early
    gets the row after it as its final value, and a timeout unless its last step is terminal.
    """
    episodes = dataset.episode_of(starts)
    pieces = _take(dataset, episodes, starts, stops - starts)
    is_cut = stops < dataset.offsets[episodes + 1]
    cut = np.flatnonzero(is_cut)

    finals = dict(pieces.finals)
    for path in {*dataset.finals, *dataset.paths("observations")} if len(cut) else ():
        whole = pieces.final(path)
        following = views.take(dataset[path], stops[cut])
        # Where an info's timing is not stated, having a final value is what tells it.
        keeps_timing = paths.is_under(path, "infos") and not dataset[path].description.timing
        known = whole.known if keeps_timing else whole.known | is_cut
        finals[path] = Final(views.Patched(whole.values, cut, following), known)

    truncated = cut[~dataset["terminals"].take(stops[cut] - 1)]
    timeouts = views.filled(pieces["timeouts"], pieces.last_rows[truncated], True)

    is_first = np.diff(episodes, prepend=-1) > 0
    skipped = starts - dataset.first_rows[episodes]
    is_only_loop = ends_in_loop(pieces) & (pieces.lengths == 1)
    columns = {
        **pieces.columns,
        "initial": pieces.columns["initial"] & is_first & ~is_only_loop,
        "end": np.where(is_cut, End.CUT, pieces.columns["end"]).astype(np.uint8),
        "first_step": pieces.columns["first_step"] + skipped,
    }
    if "segments" in columns:
        # They end at the length or, by robomimic's rule, at the last step.
        ends_at_last_step = columns["segments"][:, -1] == dataset.lengths[episodes] - 1
        ends = pieces.lengths - ends_at_last_step
        columns["segments"] = (columns["segments"] - skipped[:, None]).clip(0, ends[:, None])
    fields = {**pieces.fields, "timeouts": timeouts}
    return replace(pieces, fields=fields, finals=finals, columns=columns)
