"""The arrays that OptiDICE, SMODICE and their relatives train on. Write only."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.absorbing import ends_in_loop, real_fields
from offlinekit.core.dataset import Dataset
from offlinekit.core.dtypes import cast_checked
from offlinekit.core.errors import DataError, counted, listing, require_choice
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.transforms import affines, composed
from offlinekit.core.types import Array, PathLike
from offlinekit.formats import exporting
from offlinekit.formats.exporting import Compression
from offlinekit.formats.flat.aliases import DICE_MARK
from offlinekit.formats.format import Format
from offlinekit.formats.probe import Probe
from offlinekit.statistics.per_column import figures_of
from offlinekit.storage.atomic import atomic_file
from offlinekit.storage.hdf5.writer import hdf5_output
from offlinekit.storage.numpy.writer import write_npz


def write(dataset: Dataset, target: PathLike, *, compression: Compression = "auto") -> None:
    """Write HDF5, or `.npz` if the name ends so.

    Args:
        compression: With auto, images get gzip and the rest none.
    """
    as_npz = Path(target).suffix.lower() == ".npz"
    if as_npz:
        require_choice("--compression of .npz", compression, ("auto", "none", "gzip"))
    _require_plain_arrays(dataset)
    with atomic_file(target, dataset.inputs) as path:
        arrays, figures = _arrays(dataset)
        if as_npz:
            write_npz(path, {**arrays, **figures}, compress=compression == "gzip")
        else:
            with hdf5_output(path, compression) as out:
                out.write_fields(arrays)
                for name, value in figures.items():
                    out.write_array(name, value)
    exporting.report_lost(
        "dice",
        {
            "the fields": (p for p in dataset.fields if p not in (*arrays, *paths.END_MARKS)),
            "the masks": [*dataset.episode_masks, *dataset.step_masks],
            "the episode columns": (c for c in exporting.own_columns(dataset) if c != "expert"),
        },
    )


def is_export(probe: Probe) -> bool:
    """Whether a file, HDF5 or `.npz`, is laid out as this export is."""
    if probe.hdf5 is not None:
        return DICE_MARK in probe.hdf5
    if not (probe.path.is_file() and zipfile.is_zipfile(probe.path)):
        return False
    with zipfile.ZipFile(probe.path) as archive:
        return f"{DICE_MARK}.npy" in archive.namelist()


def uneven_arrays(arrays: Mapping[str, Field]) -> Iterator[tuple[str, str]]:
    """Yield each array that should have a row per observation and does not, with its fault."""
    rows = len(arrays["observations"]) if "observations" in arrays else None
    for name in ("actions", "next_observations", "rewards", "terminals", "experts"):
        if name in arrays and rows not in (None, len(arrays[name])):
            found = f"has {counted(len(arrays[name]), 'row')} but observations has {rows:,}"
            yield name, f"{found}; in a dice export they are of one length"


def _require_plain_arrays(dataset: Dataset) -> None:
    for root in ("observations", "actions"):
        members = dataset.paths(root)
        if members and (members != [root] or dataset[root].kind == "text"):
            raise DataError(
                f"{dataset.name}: the dice format needs {root} as one numeric array, not "
                f"{listing(members, 4)}. Join the ones you need with `edit --join` first."
            )


def _arrays(dataset: Dataset) -> tuple[dict[str, Field], dict[str, Array]]:
    rows, transitions = _rows(dataset)
    experts = dataset.columns.get("expert", np.zeros(dataset.episodes, bool))
    per_step = {
        "observations": dataset["observations"],
        "actions": dataset.fields.get("actions"),
        "next_observations": dataset.successors("observations", stand_ins=True),
        "rewards": dataset.fields.get("rewards"),
        "terminals": dataset["terminals"],
        "experts": views.per_step(experts, dataset.offsets),
    }
    arrays = {
        name: views.take(field, rows) for name, field in per_step.items() if field is not None
    }
    starts = dataset.first_rows[dataset.columns["initial"]]
    arrays["initial_observations"] = views.take(dataset["observations"], starts)

    real = real_fields(dataset)
    figures = {"N": np.array(transitions), "N_initial_observations": np.array(len(starts))}
    for path, name in (("observations", "observation_dim"), ("actions", "action_dim")):
        if path in real:
            figures[name] = np.array(math.prod(real[path].row_shape))
    for path, name in (("observations", "observation"), ("rewards", "reward")):
        if path in real:
            figures[f"{name}_mean"], figures[f"{name}_std"] = _mean_and_std(
                dataset, real[path], path
            )
    return {
        name: _single(field, f"{dataset.name}: {name}") for name, field in arrays.items()
    }, figures


def _single(field: Field, where: str) -> Field:
    if np.can_cast(field.dtype, np.float32):
        return views.cast(field, np.float32)
    return views.Mapped(partial(cast_checked, dtype=np.dtype(np.float32), where=where), field)


def _rows(dataset: Dataset) -> tuple[views.Runs, int]:
    """Return the rows to write, with self-loops last, and how many come before those."""
    loops, unknown = ends_in_loop(dataset), ~dataset.has_final()
    terminal = dataset["terminals"].take(dataset.last_rows)
    dropped = unknown & ~terminal & ~loops
    lengths = dataset.lengths - loops - dropped
    if lengths.sum() == 0:
        raise DataError(
            f"{dataset.name}: no step has a known next observation, so there are no transitions. "
            "Check the episode boundaries with `info`."
        )
    if dropped.any():
        log.warning(f"Left out {counted(dropped.sum(), 'last row')} with no known successor.")
    exporting.report_padded(int((unknown & terminal).sum()), "is a stand-in; all are terminal")
    loop_rows = dataset.last_rows[loops]
    starts = np.concatenate([dataset.first_rows, loop_rows])
    return views.Runs(starts, np.concatenate([lengths, np.ones_like(loop_rows)])), int(
        lengths.sum()
    )


def _mean_and_std(dataset: Dataset, field: Field, path: str) -> tuple[Array, Array]:
    """With these, `(x - mean) / (std + eps)` repeats the normalization, if there was one."""
    if steps := [step for step in affines(dataset.manifest, path) if step.method != "clip"]:
        mean, scale = composed(steps)
        std = scale - steps[-1].eps
    else:
        figures = figures_of(field, quantiles=False)
        mean, std = figures["mean"], figures["std"]
    if field.kind != "image":
        shape = field.row_shape or (1,)
        mean, std = (np.broadcast_to(x, shape).reshape(field.row_shape) for x in (mean, std))
    return np.array(mean, np.float32), np.array(std, np.float32)


FORMAT = Format("dice", write=write)
