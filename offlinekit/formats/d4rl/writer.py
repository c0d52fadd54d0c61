"""Writes the per-step fields, next observations and metadata under D4RL's names."""

from collections.abc import Mapping

import numpy as np

from offlinekit.base.messages import counted, log
from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats import export as exporting
from offlinekit.storage.hdf5.writer import hdf5_output
from offlinekit.storage.outputs import atomic_file


def arrays_of(dataset: Dataset, carried: Mapping[str, str]) -> dict[str, Field]:
    arrays = {**dataset.fields, "timeouts": exporting.closing_timeouts(dataset)}
    arrays |= {f"next_{path}": dataset.successors(path) for path in _followed(dataset)}
    if _inner_terminals(dataset):
        # The flags do not tell where episodes end, so that is written under d3rlpy's name for it.
        arrays["episode_terminals"] = views.flags_at(dataset.last_rows, dataset.steps)
    more = exporting.carried_fields(dataset, carried)
    return exporting.with_carried(arrays, carried, more, dataset.name)


def _followed(dataset: Dataset) -> list[str]:
    return [path for path in dataset.paths("observations") if dataset.has_final([path]).any()]


def _inner_terminals(dataset: Dataset) -> int:
    return len(np.setdiff1d(views.true_rows(dataset["terminals"]), dataset.last_rows))


def write(dataset: Dataset, target: PathLike, compression: str, carried: Mapping[str, str]) -> None:
    arrays = arrays_of(dataset, carried)
    with atomic_file(target, dataset.inputs) as path, hdf5_output(path, compression) as out:
        out.write_fields(arrays)
        for key in sorted(dataset.metadata):
            out.write_array(f"metadata/{key}", dataset.metadata[key])

    if inner := _inner_terminals(dataset):
        log.warning(
            f"{counted(inner, 'terminal')} inside episodes: to find the ends, cut at "
            "episode_terminals."
        )
    unknown = ~dataset.has_final(_followed(dataset))
    exporting.report_padded(int((unknown & ~dataset["terminals"].take(dataset.last_rows)).sum()))
    exporting.report_lost(
        "d4rl",
        {
            "the episode columns": exporting.own_columns(dataset),
            "the masks": [*dataset.episode_masks, *dataset.step_masks],
            "the last value of": paths.under(dataset.finals, "infos"),
        },
    )
    if absent := [name for name in ("observations", "actions", "rewards") if name not in arrays]:
        log.warning(
            f"D4RL's get_dataset will not load {target}: it needs {' and '.join(absent)} as plain "
            "arrays. `edit --join` makes one array of a group, and `derive` can add rewards."
        )
