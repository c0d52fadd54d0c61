"""TorchRL's episode data (TED): a TensorDict of memory-mapped tensors.

A TensorDict on disk is a folder with `meta.json`, a file of raw values for each tensor, and a
folder for each nested TensorDict. So no torch is needed to write one.

An export is never opened as a dataset. Its arrays are read as they are, for `diff`.
"""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, counted, listing, log
from offlinekit.base.types import Array, IndexArray, Json, PathLike, Shape
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats import export, seal
from offlinekit.formats.format import LeftOut
from offlinekit.storage.blocks import Span, pieces_of
from offlinekit.storage.inputs import InputFile, raw_bytes, read_json, reading
from offlinekit.storage.numpy.trees import Arrays
from offlinekit.storage.outputs import atomic_folder

Key: TypeAlias = tuple[str, ...]

_TENSORDICT = "<class 'tensordict._td.TensorDict'>"
_NAMES = {"observations": "observation", "actions": "action", "infos": "info"}
# `meta.json` uses these for itself, and a folder cannot have that file's name.
_RESERVED = re.compile(r"(shape|device|_type|meta\.json|.*\.memmap)_*")
_UNSAFE_IN_FILE_NAMES = re.compile(r'[/<>:"|?*\\ %\x00-\x1f\x7f]')
_MUCH_PADDING = 10


def write(
    dataset: Dataset, target: PathLike, split_trajs: bool, carried: Mapping[str, str]
) -> LeftOut:
    tensors = _with_carried(_tensors(dataset), dataset, carried)
    batch: Shape = (dataset.steps,)
    if split_trajs:
        batch = (dataset.episodes, int(dataset.lengths.max()))
        tensors[("mask",)] = views.Constant((dataset.steps,), True, bool)
        tensors = {key: _Padded(field, dataset.offsets) for key, field in tensors.items()}
        growth = math.prod(batch) / dataset.steps
        if growth > _MUCH_PADDING:
            log.warning(
                f"Padding to {batch[1]:,} steps makes {target} {growth:,.0f} times as large."
            )
    with atomic_folder(target, dataset.inputs, "an earlier export", seal.is_unchanged) as folder:
        _write_values(_write_layout(folder, tensors, batch))
    _report(dataset)
    return LeftOut(fields=[path for path, field in dataset.fields.items() if not field.is_numeric])


def _tensors(dataset: Dataset) -> dict[Key, Field]:
    """What holds before a step lies at the root, and what the step leads to under `next`."""
    tensors: dict[Key, Field] = {}
    for path, field in dataset.fields.items():
        if field.is_numeric and path not in ("rewards", *paths.FLAGS):
            tensors[_key(path)], root = field, paths.root_of(path)
            if root == "observations" or (root == "infos" and path in dataset.finals):
                tensors[("next", *_key(path))] = dataset.successors(path)
            elif root == "infos" and field.description.timing == "after":
                tensors[("next", *_key(path))] = field
                tensors[_key(path)] = _previous(field, dataset)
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
    own = {"/".join(map(paths.escape, key)): field for key, field in tensors.items()}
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
    return {tuple(map(paths.unescape, name.split("/"))): field for name, field in named.items()}


def _previous(field: Field, dataset: Dataset) -> Field:
    """Return each row's predecessor in its episode. As in TorchRL, a first row gets zeros."""
    rows = views.Runs(np.array([0, 0]), np.array([1, dataset.steps - 1]))
    return views.filled(views.take(field, rows), dataset.first_rows, 0)


def _key(path: str) -> Key:
    root, *inner = map(paths.unescape, path.split("/"))
    return _NAMES.get(root, root), *(f"{n}_" if _RESERVED.fullmatch(n) else n for n in inner)


def _file_name(key: str) -> str:
    """Spell a key as tensordict does on disk."""
    if key in ("", ".", ".."):
        return paths.escape(key)
    return _UNSAFE_IN_FILE_NAMES.sub(lambda match: f"%{ord(match[0]):02X}", key)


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
            files[str(folder / f"{_file_name(name)}.memmap")] = field
        else:
            meta[name] = {"type": "TensorDict"}
            inner = folder / _file_name(name)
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


def _report(dataset: Dataset) -> None:
    text = [path for path, field in dataset.fields.items() if not field.is_numeric]
    followed = [p for p in dataset.paths("observations") if p not in text]
    export.report_padded(int((~dataset.has_final(followed)).sum()))
    for path in dataset.fields:
        if path not in text and any(map(_RESERVED.fullmatch, path.split("/")[1:])):
            log.warning(f"Wrote {path} as {'/'.join(_key(path))}: tensordict reserves that name.")
    odd = [path for path in dataset.fields if tuple(map(_file_name, _key(path))) != _key(path)]
    if odd:
        log.warning(
            f"tensordict before 0.11 drops {listing(odd)} without a word, for the spaces or signs "
            "in the name. To load it there, rename it first with "
            + Setting("rename", stage="edit")
            + "."
        )
    inner = export.inner_terminals(dataset)
    if inner:
        log.warning(
            f"done is also set on {counted(inner, 'terminal row')} inside episodes. "
            "Have TorchRL's samplers tell episodes by `episode`."
        )


def ted_arrays(folder: Path) -> Arrays:
    """Names come from the folder's listing, so that none in `meta.json` can lead out of it."""
    arrays: Arrays = {}
    for description in sorted(folder.rglob("meta.json")):
        group = description.parent
        present = {unquote(path.name): path for path in group.iterdir()}
        with reading(str(description)):
            for key, entry in read_json(description).items():
                if not isinstance(entry, dict):
                    continue
                name = f"{key}.memmap" if "dtype" in entry else key
                if name not in present:
                    raise DataError(f"{group}: {name} is missing. Export it again.")
                if "dtype" in entry:
                    path = present[name].relative_to(folder).with_suffix("").as_posix()
                    arrays[path] = _Tensor(InputFile(present[name]), entry)
    return arrays


class _Tensor(Field):
    def __init__(self, file: InputFile, entry: Json) -> None:
        self.file, self.shape = file, tuple(map(int, entry["shape"]))
        self.dtype = np.dtype(entry["dtype"].removeprefix("torch."))
        if self.dtype.kind not in "biuf" or min(self.shape) < 0:
            raise ValueError("it describes no array of numbers")
        if file.size != (len(self) * self.row_bytes if all(self.shape) else 0):
            raise DataError(f"{file.name}: its size does not fit {self.shape}. Export it again.")

    def read(self, start: int, stop: int) -> Array:
        values = self.empty(stop - start)
        self.file.read_into(raw_bytes(values), start * self.row_bytes)
        return values
