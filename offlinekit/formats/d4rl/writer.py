"""Writes the per-step fields, next observations and metadata under D4RL's names."""

import numpy as np

from offlinekit.core import views
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import counted
from offlinekit.core.feedback import log
from offlinekit.core.types import PathLike
from offlinekit.formats import exporting
from offlinekit.formats.exporting import Compression
from offlinekit.storage.atomic import atomic_file
from offlinekit.storage.hdf5.writer import hdf5_output


def write(dataset: Dataset, target: PathLike, *, compression: Compression = "auto") -> None:
    arrays = {**dataset.fields, "timeouts": exporting.closing_timeouts(dataset)}
    followed = [path for path in dataset.paths("observations") if dataset.has_final([path]).any()]
    arrays |= {f"next_{path}": dataset.successors(path) for path in followed}
    inner = len(np.setdiff1d(views.true_rows(dataset["terminals"]), dataset.last_rows))
    if inner and not arrays["timeouts"].take(dataset.last_rows).all():
        # Neither flag tells the ends apart, so they are written under d3rlpy's name for them.
        arrays["episode_terminals"] = views.flags_at(dataset.last_rows, dataset.steps)
    with atomic_file(target, dataset.inputs) as path, hdf5_output(path, compression) as out:
        out.write_fields(arrays)
        for key in sorted(dataset.metadata):
            out.write_array(f"metadata/{key}", dataset.metadata[key])

    if inner:
        ends = "episode_terminals" if "episode_terminals" in arrays else "timeouts"
        log.warning(
            f"{counted(inner, 'terminal')} inside episodes: to find the ends, cut at {ends}."
        )
    exporting.report_padded(int((~dataset.has_final(followed)).sum()))
    exporting.report_lost(
        "d4rl",
        {
            "the episode columns": exporting.own_columns(dataset),
            "the masks": [*dataset.episode_masks, *dataset.step_masks],
            "the last value of": (
                p for p in dataset.finals if p not in dataset.paths("observations")
            ),
        },
    )
    if absent := [name for name in ("observations", "actions", "rewards") if name not in dataset]:
        log.warning(
            f"D4RL's get_dataset will not load {target}: it needs {' and '.join(absent)} as plain "
            "arrays. `edit --join` makes one array of a group, and `derive` can add rewards."
        )
