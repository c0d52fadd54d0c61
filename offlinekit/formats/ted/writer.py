"""Writes TorchRL's episode data (TED): a TensorDict of memory-mapped tensors.

A TensorDict on disk is a folder with `meta.json`, a file of raw values for each tensor, and a
folder for each nested TensorDict. So no torch is needed to write one.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, counted, log, warn
from offlinekit.base.types import Array, IndexArray, Json, PathLike, Shape
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats import export, seal
from offlinekit.formats.format import LeftOut, Written
from offlinekit.storage.blocks import Span, pieces_of
from offlinekit.storage.inputs import raw_bytes
from offlinekit.storage.outputs import atomic_folder

Key: TypeAlias = tuple[str, ...]

_TENSORDICT = "<class 'tensordict._td.TensorDict'>"
_NAMES = {"observations": "observation", "actions": "action", "infos": "info"}
# `meta.json` uses these for itself, and a folder cannot have that file's name.
_RESERVED = re.compile(r"(shape|device|_type|meta\.json|.*\.memmap)")
_UNSAFE_IN_FILE_NAMES = re.compile(r'[/<>:"|?*\\ %\x00-\x1f\x7f]')
_MUCH_PADDING = 10


def write(
    dataset: Dataset, target: PathLike, split_trajs: bool, carried: Mapping[str, str]
) -> Written:
    keys = _keys(dataset)
    tensors = _with_carried(_tensors(dataset, keys), dataset, carried)
    written = _written(dataset, tensors, carried)
    batch: Shape = (dataset.steps,)
    if split_trajs:
        batch = (dataset.episodes, int(dataset.lengths.max()))
        tensors[("mask",)] = views.Constant((dataset.steps,), True, bool)
        tensors = {key: _Padded(field, dataset.offsets) for key, field in tensors.items()}
        growth = math.prod(batch) / dataset.steps
        if growth > _MUCH_PADDING:
            warn(
                "much-padding",
                f"Padding to {batch[1]:,} steps makes {target} {growth:,.0f} times as large.",
            )
    with atomic_folder(target, dataset.inputs, "an earlier export", seal.is_unchanged) as folder:
        _write_values(_write_layout(folder, tensors, batch))
    _report(dataset, keys)
    return written


def _written(dataset: Dataset, tensors: Mapping[Key, Field], carried: Mapping[str, str]) -> Written:
    """The notes tell the reader which tensors to take, and under which paths."""
    named = {"/".join(key): field for key, field in tensors.items()}
    own = export.paths_of(dataset, named)
    chosen = ["/".join(_safe(name.split("/"))) for name in carried]
    if "next/reward" in named and "next/reward" not in chosen:
        own["next/reward"] = "rewards"
    read_back = {}
    for name in named:
        if name in own or any(paths.is_under(name, each) for each in chosen):
            read_back[name] = _read_back(name)
    text = [path for path, field in dataset.fields.items() if not field.is_numeric]
    own_paths = {read_back[name]: path for name, path in own.items()}
    return Written(own_paths, left_out=LeftOut(fields=text), notes={"paths": read_back})


def _read_back(name: str) -> str:
    if name == "next/reward":
        return "rewards"
    for ours, theirs in _NAMES.items():
        if paths.is_under(name, theirs):
            return ours + name.removeprefix(theirs)
    return f"infos/{name}"


def _tensors(dataset: Dataset, keys: Mapping[str, Key]) -> dict[Key, Field]:
    """What holds before a step lies at the root, and what the step leads to under `next`."""
    tensors: dict[Key, Field] = {}
    for path, key in keys.items():
        field, root = dataset[path], paths.root_of(path)
        tensors[key] = field
        if root == "observations" or (root == "infos" and path in dataset.finals):
            tensors[("next", *key)] = dataset.successors(path)
        elif root == "infos" and field.description.timing == "after":
            tensors[("next", *key)] = field
            tensors[key] = _previous(field, dataset)
    has_next = export.has_next(dataset, paths.under(keys, "observations"))
    if has_next is not None:
        tensors[(export.HAS_NEXT,)] = has_next
    if "rewards" in dataset:
        tensors["next", "reward"] = views.reshape_rows(dataset["rewards"], (1,))

    terminated, truncated = dataset["terminals"], export.closing_timeouts(dataset)
    done = views.Mapped(np.logical_or, terminated, truncated)
    for name, flags in (("terminated", terminated), ("truncated", truncated), ("done", done)):
        tensors["next", name] = views.reshape_rows(flags, (1,))
        # The flag of the state before the step: the previous row's, inside an episode.
        rows = np.setdiff1d(views.true_rows(flags), dataset.last_rows, assume_unique=True) + 1
        tensors[(name,)] = views.reshape_rows(views.flags_at(rows, dataset.steps), (1,))
    tensors[("episode",)] = views.per_step(np.arange(dataset.episodes), dataset.offsets)
    return tensors


def _with_carried(
    tensors: Mapping[Key, Field], dataset: Dataset, carried: Mapping[str, str]
) -> dict[Key, Field]:
    """In `--field`, a nested key is spelt with slashes: next/cost=infos/costs."""
    own = {"/".join(key): field for key, field in tensors.items()}
    more = export.carried_fields(dataset, carried)
    for name, field in more.items():
        if not field.is_numeric or any(map(_RESERVED.fullmatch, name.split("/"))):
            raise DataError(
                f"{dataset.name}: a TensorDict cannot hold {name}: it takes numbers, under any "
                "name but shape, device and _type. Change or leave out that "
                + Setting("field")
                + "."
            )
    named = export.with_carried(own, carried, more, dataset.name)
    return {_safe(name.split("/")): field for name, field in named.items()}


def _previous(field: Field, dataset: Dataset) -> Field:
    """Return each row's predecessor in its episode. As in TorchRL, a first row gets zeros."""
    rows = views.Runs(np.array([0, 0]), np.array([1, dataset.steps - 1]))
    return views.filled(views.take(field, rows), dataset.first_rows, 0)


def _keys(dataset: Dataset) -> dict[str, Key]:
    """Return the key of each field that is written as it is."""
    keys: dict[str, Key] = {}
    for path, field in dataset.fields.items():
        if not field.is_numeric or path in ("rewards", *paths.FLAGS):
            continue
        root, *inner = path.split("/")
        key = (_NAMES.get(root, root), *_safe(inner))
        while key in keys.values():
            key = (*key[:-1], key[-1] + "_")
        keys[path] = key
    return keys


def _safe(names: Iterable[str]) -> Key:
    """tensordict reserves some names, and before 0.11 it drops a key that is no plain file name."""
    plain = (_UNSAFE_IN_FILE_NAMES.sub("_", name) for name in names)
    return tuple(f"{name}_" if _RESERVED.fullmatch(name) else name for name in plain)


def _write_layout(folder: Path, tensors: Mapping[Key, Field], batch: Shape) -> dict[str, Field]:
    """Write the folders and their `meta.json`, and return the field for each file of values."""
    meta: Json = {}
    files = {}
    for name in dict.fromkeys(key[0] for key in tensors):
        if (name,) in tensors:
            field = tensors[(name,)]
            shape = [*batch, *field.row_shape]
            meta[name] = {"device": "cpu", "shape": shape, "dtype": f"torch.{field.dtype.name}"}
            meta[name]["is_nested"] = False
            files[str(folder / f"{name}.memmap")] = field
        else:
            meta[name] = {"type": "TensorDict"}
            inner = folder / name
            inner.mkdir()
            members = {key[1:]: field for key, field in tensors.items() if key[0] == name}
            files |= _write_layout(inner, members, batch)
    meta |= {"shape": batch, "device": "cpu", "_type": _TENSORDICT}
    (folder / "meta.json").write_text(json.dumps(meta))
    return files


def _write_values(files: Mapping[str, Field]) -> None:
    def write_piece(piece: list[Span]) -> None:
        for name, start, stop in piece:
            values = files[name].read(start, stop)
            with open(name, "r+b") as file:
                file.seek(start * values[0].nbytes)
                file.write(raw_bytes(values))

    for name in files:
        Path(name).touch(exist_ok=False)
    list(runner.in_threads(write_piece, pieces_of(files), "Writing"))


class _Padded(Field):
    """Each episode followed by zeros, up to the length of the longest."""

    def __init__(self, base: Field, offsets: IndexArray) -> None:
        self.base, self.starts, self.lengths = base, offsets[:-1], np.diff(offsets)
        self.width = int(self.lengths.max())
        self.shape, self.dtype = (len(self.lengths) * self.width, *base.row_shape), base.dtype

    def read(self, start: int, stop: int) -> Array:
        episodes, steps = np.divmod(np.arange(start, stop), self.width)
        is_real = steps < self.lengths[episodes]
        rows = (self.starts[episodes] + steps)[is_real]
        values = np.zeros((stop - start, *self.row_shape), self.dtype)
        if len(rows):
            values[is_real] = self.base.read(int(rows[0]), int(rows[-1]) + 1)
        return values


def _report(dataset: Dataset, keys: Mapping[str, Key]) -> None:
    for path, key in keys.items():
        if list(key[1:]) != path.split("/")[1:]:
            log.info(f"Wrote {path} as {'/'.join(key)}: tensordict cannot take its own name.")
    inner = export.inner_terminals(dataset)
    if inner:
        log.info(
            f"done is also set on {counted(inner, 'terminal row')} inside episodes. "
            "Have TorchRL's samplers tell episodes by `episode`."
        )
