"""Reads a folder of shards, each a whole canonical file, as one dataset.

`index.json` lists the shards, and `index.h5` holds all that the dataset knows of each episode. So a
large folder is opened from those two and its first shard, and each other shard when it is read.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import Array, IndexArray, Json
from offlinekit.dataset.dataset import Dataset, Final, variables_of
from offlinekit.dataset.join import concatenate
from offlinekit.dataset.manifest import Manifest
from offlinekit.fields import views
from offlinekit.fields.field import Field, Route
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.reader import read_file, require_version
from offlinekit.formats.canonical.thin import HolderOpener
from offlinekit.formats.canonical.upgrade import upgraded
from offlinekit.storage import cache
from offlinekit.storage.hdf5.fields import ContiguousField, field_of
from offlinekit.storage.hdf5.tree import Group, Hdf5File, load_all
from offlinekit.storage.inputs import InputFile, digest_of_file, read_json, reading

INDEX, EPISODE_INDEX, INDEX_FORMAT = "index.json", "index.h5", "offlinekit-shards"
# Up to this many shards are opened at once, and can then be memory-mapped.
_FEW_SHARDS = 16
# In a folder up to this size every shard is hashed when it is first read. In a larger one only
# those are that have been touched since the index was written; `check` reads them all.
_HASHED_BYTES = 1 << 30
_ADVICE = "Write the folder again, with " + Setting("resume", True) + "."


@dataclass(frozen=True)
class Shard:
    """One entry of the index."""

    name: str
    episodes: int
    steps: int
    size: int
    # xxh3-128 of the file's bytes.
    digest: str


def shard_name(number: int) -> str:
    return f"shard-{number:05}.hdf5"


def is_shard_folder(folder: Path) -> bool:
    if (folder / shard_name(0)).exists():
        return True
    if not (folder / INDEX).is_file():
        return False
    with open(folder / INDEX, "rb") as file:
        return f'"{INDEX_FORMAT}"'.encode() in file.read(256)


def shard_files(folder: Path, name: str, open_holder: HolderOpener) -> list[Hdf5File]:
    return _Folder(folder, name, open_holder).files


def read_shards(folder: Path, name: str, open_holder: HolderOpener) -> Dataset:
    """Open a folder of shards. `name` is how messages refer to it."""
    shards = _Folder(folder, name, open_holder)
    shards.require_unchanged()
    episode_index = shards.episode_index()
    if episode_index is None:
        numbers = range(len(shards.files))
        is_slow = len(numbers) > _FEW_SHARDS
        parts = runner.anywhere(shards.open, numbers, "Opening shards", holds_gil=is_slow)
        dataset = concatenate(list(parts))
        inputs = (shards.index_file, *dataset.inputs)
    else:
        dataset = _from_index(shards, episode_index)
        inputs = (shards.index_file, episode_index, *shards.files)
    with reading(shards.index_file.name):
        manifest = Manifest.from_json(upgraded(shards.index["manifest"]))
    return replace(dataset, name=name, manifest=manifest, inputs=inputs)


class _Folder:
    """A folder's index, and its shards, which are opened when they are asked for."""

    def __init__(self, folder: Path, name: str, open_holder: HolderOpener) -> None:
        self._folder, self._name, self._open_holder = folder, name, open_holder
        if not (folder / INDEX).is_file():
            raise DataError(f"{name}: this folder of shards has no {INDEX}. " + _ADVICE)
        self.index_file = InputFile(folder / INDEX, str(Path(name, INDEX)))
        self.index: Json = read_json(folder / INDEX)
        with reading(self.index_file.name):
            require_version(self.index["format_version"], self.index_file.name)
            self.shards = _listed_shards(self.index)
        self.files = [self._file(shard) for shard in self.shards]
        # The numbers of the shards that are still to be hashed, on being opened.
        is_small = sum(shard.size for shard in self.shards) <= _HASHED_BYTES
        self._unhashed = set(range(len(self.shards))) if is_small else set()
        self._opened: dict[int, Dataset] = {}
        self._lock = cache.Lock()

    def _file(self, shard: Shard) -> Hdf5File:
        where = str(Path(self._name, shard.name))
        if not (self._folder / shard.name).is_file():
            raise DataError(f"{where}: this shard is missing. " + _ADVICE)
        file = Hdf5File(self._folder / shard.name, name=where)
        # `--resume` renames and links shards, which changes the usual stamp but no rows.
        file.identify_by(shard.digest)
        return file

    def require_unchanged(self) -> None:
        """Refuse a shard of another size; or of another digest, if it is newer than the index."""
        for number, (shard, file) in enumerate(zip(self.shards, self.files, strict=True)):
            if file.size != shard.size:
                raise self._changed(number)
        written = self.index_file.changed_ns
        touched = [number for number, file in enumerate(self.files) if file.changed_ns >= written]
        list(runner.in_threads(self._require_digest, touched, "Checking shards"))

    def _require_digest(self, number: int) -> None:
        with reading(self.files[number].name):
            if digest_of_file(self.files[number].path) != self.shards[number].digest:
                raise self._changed(number)
        self._unhashed.discard(number)

    def _changed(self, number: int) -> DataError:
        return DataError(
            f"{self.files[number].name}: this shard has changed since {INDEX} was written. "
            + _ADVICE
        )

    def episode_index(self) -> Hdf5File | None:
        """Return `index.h5`; or None if there is none, and the shards say the same."""
        path, where = self._folder / EPISODE_INDEX, str(Path(self._name, EPISODE_INDEX))
        with reading(self.index_file.name):
            entry = self.index.get("index_h5")
            if entry is None or not (entry["required"] or path.exists()):
                return None
            if not path.is_file() or digest_of_file(path) != entry["digest"]:
                raise DataError(f"{where} is missing, or has changed since {INDEX}. " + _ADVICE)
        return Hdf5File(path, name=where)

    def root(self, number: int) -> Group:
        if number in self._unhashed:
            self._require_digest(number)
        return self.files[number].unchecked_root  # It has the size that the index gives.

    def open(self, number: int) -> Dataset:
        with self._lock:
            if number not in self._opened:
                shard, part = self.shards[number], read_file(self.root(number), self._open_holder)
                self.files[number].close()
                if (part.episodes, part.steps) != (shard.episodes, shard.steps):
                    raise self._changed(number)
                self._opened[number] = part
            return self._opened[number]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}, "index": {}}


def _listed_shards(index: Json) -> list[Shard]:
    shards = [
        Shard(**{key: entry[key] for key in Shard.__annotations__}) for entry in index["shards"]
    ]
    if not shards or any(Path(shard.name).name != shard.name for shard in shards):
        raise ValueError("its shards must be files in this folder")
    if sum(shard.steps for shard in shards) != index["steps"]:
        raise ValueError("its shards do not add up to its steps")
    return shards


def _from_index(shards: _Folder, episode_index: Hdf5File) -> Dataset:
    """The first shard says which fields there are, and how they are described."""
    first = shards.open(0)
    steps = views.offsets_of([shard.steps for shard in shards.shards])
    episodes = views.offsets_of([shard.episodes for shard in shards.shards])

    def joined(
        find: Callable[[str, Dataset], Field], path: str, offsets: IndexArray = steps
    ) -> Field:
        if len(shards.files) > _FEW_SHARDS:
            return _Sharded(shards, partial(find, path), offsets)
        return views.concatenate([find(path, shards.open(n)) for n in range(len(shards.files))])

    with closing(episode_index), reading(episode_index.name):
        arrays = load_all(episode_index.root.leaves())
        lengths = arrays.pop(layout.LENGTH)
        if len(lengths) != episodes[-1] or (views.offsets_of(lengths)[episodes] != steps).any():
            raise ValueError("its episodes are not those of the shards")
    known, missing = _taken_from(arrays, layout.HAS_FINAL), _taken_from(arrays, layout.MISSING)
    fields = {path: joined(_steps, path) for path in first.fields}
    finals = {path: Final(joined(_finals, path, episodes), known[path]) for path in known}
    return replace(
        first,
        lengths=lengths,
        variables=variables_of(fields, finals),
        step_masks={name: joined(_step_mask, name) for name in first.step_masks},
        missing=missing,
        columns=_taken_from(arrays, layout.COLUMNS),
        episode_masks=_taken_from(arrays, layout.EPISODE_MASKS),
        metadata=_taken_from(arrays, layout.METADATA),
    )


def _taken_from(arrays: dict[str, Array], prefix: str) -> Mapping[str, Array]:
    """Remove the arrays whose paths start with `prefix`, and return them by the rest."""
    found = [path for path in arrays if path.startswith(prefix)]
    return {path.removeprefix(prefix): arrays.pop(path) for path in found}


def _steps(path: str, shard: Dataset) -> Field:
    return shard[path]


def _finals(path: str, shard: Dataset) -> Field:
    return shard.final(path).values


def _step_mask(name: str, shard: Dataset) -> Field:
    return shard.step_masks[name]


class _Sharded(Field):
    """One array of every shard, end to end. It opens only the shards whose rows are wanted."""

    def __init__(
        self, shards: _Folder, find: Callable[[Dataset], Field], offsets: IndexArray
    ) -> None:
        self._shards, self._find, self._offsets = shards, find, offsets
        first = find(shards.open(0))
        self.shape, self.dtype = (int(offsets[-1]), *first.row_shape), first.dtype
        self.description, self.encoding = first.description, first.encoding
        self._holds_gil = first.holds_gil
        # A plain array is found by its path, in a tenth of the time that opening a shard takes.
        self._path = first.path if isinstance(first, ContiguousField) else None
        self._parts: dict[int, Field] = {}

    @property
    def holds_gil(self) -> bool:
        return self._holds_gil

    def part(self, number: int) -> Field:
        if number in self._parts:
            return self._parts[number]
        if self._path is None:
            field = self._find(self._shards.open(number))
        else:
            field = field_of(self._shards.root(number).leaf(self._path))
        rows = self._offsets[number + 1] - self._offsets[number]
        if (field.shape, field.dtype) != ((rows, *self.row_shape), self.dtype):
            raise DataError(
                f"{self._shards.files[number].name} is unlike the first shard. " + _ADVICE
            )
        self._parts[number] = field
        return field

    def read(self, start: int, stop: int) -> Array:
        touched = views.overlaps(self._offsets, start, stop)
        parts = [self.part(number).read(low, high) for number, low, high in touched]
        return parts[0] if len(parts) == 1 else np.concatenate([self.empty(0), *parts])

    def take(self, rows: IndexArray) -> Array:
        return views.gathered(self, self.route(rows))

    def route(self, rows: IndexArray) -> Sequence[Route]:
        split = views.split_rows(self._offsets, rows)
        return [Route(places, self.part(number), inner) for number, places, inner in split]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_parts": {}}
