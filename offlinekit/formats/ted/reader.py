"""Reads a TensorDict of transitions: an export, a dataset of TorchRL's, or a buffer that it saved.

What holds before a step lies at the root, and what the step leads to under `next`.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import IndexArray, Json, Shape
from offlinekit.dataset.dataset import Dataset, Final, Variable
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats import export, record
from offlinekit.formats.arrays.names import name_flattened
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.arrays.reader import read_tree
from offlinekit.formats.format import Probe
from offlinekit.storage.inputs import InputFile, StoredRows, read_json, reading

_FLAGS = ("done", "terminated", "truncated")
_EPISODE_IDS = ("episode", "collector/traj_ids", "traj_ids")
# What TorchRL itself keeps of each step, which says nothing of the environment.
_BOOKKEEPING = (*_FLAGS, *_EPISODE_IDS, "index", "mask", "collector", "is_init")
# These are at the root and under `next`, as observations are.
_COUNTERS = ("info", "step_count", "episode_reward", "reward", "action")


def read(probe: Probe[FlatOptions]) -> Dataset:
    is_buffer = (probe.path / "storage/meta.json").is_file()
    folder = probe.path / "storage" if is_buffer else probe.path
    with reading(probe.name):
        batch = tuple(map(int, read_json(folder / "meta.json")["shape"]))
    if len(batch) not in (1, 2):
        raise DataError(
            f"{probe.name}: its batch size is {batch}. Give it one or two axes, with time last."
        )
    stored = tensors(folder, batch)
    inputs = tuple(each.content for each in stored.values() if isinstance(each.content, InputFile))
    streams = _streams_of_buffer(probe.path, batch) if is_buffer else _streams(batch)
    for name in ("mask", "collector/mask"):
        if name in stored and len(batch) == 2:
            is_real = stored[name][:].reshape(-1)
            streams = [rows[is_real[rows]] for rows in streams]
    rows = np.concatenate(streams)
    if len(rows) == 0:
        raise DataError(f"{probe.name}: there are no steps in it. Save it once it holds some.")
    runs = views.Runs.of_rows(rows)
    arrays = {name: views.take(tensor, runs) for name, tensor in stored.items()}
    if probe.record:
        return record.as_stored(probe, _exported(arrays, probe.record), inputs=inputs)

    ends = np.cumsum([len(each) for each in streams if len(each)]) - 1
    for name in _EPISODE_IDS:
        if name in arrays:
            ends = np.union1d(ends, np.flatnonzero(np.diff(arrays[name][:].reshape(-1))))
    named = name_flattened({**_by_our_names(arrays)}, {}, probe.options, probe.name)
    source = Source(probe.base_name, "ted", size=sum(file.size for file in inputs))
    dataset = read_tree(
        named, name=probe.name, source=source, options=probe.options, inputs=inputs, ends=ends
    )
    return export.with_unknown_successors(dataset)


def tensors(folder: Path, batch: Shape = ()) -> dict[str, StoredRows]:
    """Return every tensor by its path, with the axes of `batch` made one.

    Names come from the folder's listing, so that none in `meta.json` can lead out of it.
    """
    found = {}
    for description in sorted(folder.rglob("meta.json")):
        group = description.parent
        present = {unquote(path.name): path for path in group.iterdir()}
        with reading(str(description)):
            for key, entry in read_json(description).items():
                if not isinstance(entry, dict):
                    continue
                name = f"{key}.memmap" if "dtype" in entry else key
                if name not in present:
                    raise DataError(f"{group}: {name} is missing. Copy or save it again.")
                if "dtype" in entry:
                    path = present[name].relative_to(folder).with_suffix("").as_posix()
                    found[path] = _tensor(InputFile(present[name]), entry, batch)
    return found


def _tensor(file: InputFile, entry: Json, batch: Shape) -> StoredRows:
    shape = tuple(map(int, entry["shape"]))
    dtype = np.dtype(entry["dtype"].removeprefix("torch."))
    if dtype.kind not in "biuf" or min(shape) < 0 or shape[: len(batch)] != batch:
        raise ValueError("it describes no array of numbers")
    if file.size != math.prod(shape) * dtype.itemsize:
        raise DataError(f"{file.name}: its size does not fit {shape}. Copy or save it again.")
    if batch:
        shape = (math.prod(batch), *shape[len(batch) :])
    return StoredRows(file, 0, shape, dtype)


def _streams(batch: Shape) -> list[IndexArray]:
    """Return the rows of each stretch of time. In a TensorDict, time is the last axis."""
    return list(np.arange(math.prod(batch)).reshape(-1, batch[-1]))


def _streams_of_buffer(folder: Path, batch: Shape) -> list[IndexArray]:
    """A buffer's first axis is a ring of slots, which holds `len` items up to its cursor."""
    with reading(str(folder)):
        items = int(read_json(folder / "storage/storage_metadata.json")["len"])
        writer = folder / "writer/metadata.json"
        state = read_json(writer) if writer.is_file() else {}
        cursor = int(state.get("cursor", 0))
    # With `ndim=2` a slot holds a step of each environment, and each of those is an item.
    is_by_time = len(batch) == 2 and items not in (cursor, batch[0])
    if len(batch) == 2 and items == batch[0] and cursor * batch[1] == items:
        is_by_time = state.get("write_count", cursor) == cursor
    filled = items // batch[1] if is_by_time else items
    if not 0 <= filled <= batch[0]:
        raise DataError(
            f"{folder}: it counts {items:,} items, in {batch[0]:,} slots. Save it again."
        )
    slots = np.arange(filled)
    if filled == batch[0]:
        slots = np.roll(slots, -cursor)
    rows = np.arange(math.prod(batch)).reshape(batch)[slots]
    if len(batch) == 1:
        return [rows]
    return list(rows.T if is_by_time else rows)


def _by_our_names(arrays: Mapping[str, Field]) -> dict[str, Field]:
    """Observations are what is both at the root and under `next`. The rest are infos."""
    observed, named = [], _flags(arrays)
    for name, rows in arrays.items():
        inner = name.removeprefix("next/")
        root = paths.root_of(inner)
        has_both = inner in arrays and f"next/{inner}" in arrays
        if root in _BOOKKEEPING or (has_both and name == inner and root != "action"):
            continue
        if name == "next/reward":
            named["rewards"] = rows
        elif root == "action":
            if name == inner or not has_both:
                named[inner.replace("action", "actions", 1)] = rows
        elif has_both and root not in _COUNTERS:
            observed.append(inner)
        else:
            timing = "before" if name == inner else "after"
            named["infos/" + inner.removeprefix("info/")] = views.described(rows, timing=timing)
    is_all_in_one = all(paths.is_under(name, "observation") for name in observed)
    for name in observed:
        path = (
            name.replace("observation", "observations", 1)
            if is_all_in_one
            else f"observations/{name}"
        )
        named[path], named[f"next_{path}"] = arrays[name], arrays[f"next/{name}"]
    return named


def _flags(arrays: Mapping[str, Field]) -> dict[str, Field]:
    """Any one of the three flags follows from the other two. `done` alone marks terminals."""
    done, terminated, truncated = (arrays.get(f"next/{name}") for name in _FLAGS)
    if done is not None and terminated is None:
        terminated = done if truncated is None else views.Mapped(np.greater, done, truncated)
    elif done is not None and terminated is not None and truncated is None:
        truncated = views.Mapped(np.greater, done, terminated)
    flags = {"terminals": terminated, "timeouts": truncated}
    return {name: rows for name, rows in flags.items() if rows is not None}


def _exported(arrays: Mapping[str, Field], stored: Json) -> dict[str, Variable]:
    last_rows = record.lengths_of(stored).cumsum() - 1
    variables = {}
    for name, path in stored["notes"]["paths"].items():
        final = None
        if f"next/{name}" in arrays:
            values = views.take(arrays[f"next/{name}"], last_rows)
            final = Final(values, np.ones(len(last_rows), bool))
        variables[path] = Variable(arrays[name], final)
    return variables
