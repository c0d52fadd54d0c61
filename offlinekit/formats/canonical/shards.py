"""A folder of shards, each a whole canonical file, that is read as one dataset.

`index.json` lists the shards, and `index.h5` holds all that the dataset knows of each episode. So a
large folder is opened from those two and its first shard, and each other shard when it is read.

The index has a digest of itself and of each shard's manifest, and that has the digests of the
shard's arrays. So all that is read is checked, and nothing else.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import Array, IndexArray, Json
from offlinekit.dataset.dataset import Dataset, Final, Input, variables_of
from offlinekit.dataset.join import concatenate
from offlinekit.dataset.manifest import Manifest, Shares
from offlinekit.dataset.pieces import with_repeats_noted
from offlinekit.dataset.take import part_of
from offlinekit.fields import views
from offlinekit.fields.field import Field, Route
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.digests import Checked, changed
from offlinekit.formats.canonical.mapped import MappedParts
from offlinekit.formats.canonical.reader import StoredFile, read_file, require_version
from offlinekit.formats.canonical.thin import Opener
from offlinekit.formats.canonical.upgrade import upgraded
from offlinekit.storage import cache
from offlinekit.storage.hdf5.fields import ContiguousField, field_of
from offlinekit.storage.hdf5.tree import Hdf5File, load_all
from offlinekit.storage.inputs import InputFile, digest_of_file, digest_of_lines, read_json, reading

INDEX, EPISODE_INDEX, INDEX_FORMAT = "index.json", "index.h5", "offlinekit-shards"
_OWN_NAMES = re.compile(r"index\.json|index\.h5|shard-\d+\.hdf5")
# Up to this many shards are opened at once.
_FEW_SHARDS = 16
# An index of version 1 or 2 knows a shard only by the digest of all its bytes. That is checked in
# a folder up to this size, and in a larger one for a shard that is newer than the index.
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
    # From version 3 on.
    manifest_digest: str | None = None


def shard_name(number: int) -> str:
    return f"shard-{number:05}.hdf5"


def is_shard_folder(folder: Path) -> bool:
    if (folder / shard_name(0)).exists():
        return True
    if not (folder / INDEX).is_file():
        return False
    with open(folder / INDEX, "rb") as file:
        return f'"{INDEX_FORMAT}"'.encode() in file.read(256)


def holds_only_shards(folder: Path) -> bool:
    visible = (name for name in os.listdir(folder) if not name.startswith("."))
    return is_shard_folder(folder) and all(map(_OWN_NAMES.fullmatch, visible))


def index_digest(index: Json) -> str:
    """Return the digest of all that an index says, but for that digest itself."""
    rest = {key: value for key, value in index.items() if key != "index_digest"}
    return digest_of_lines([json.dumps(rest, sort_keys=True)])


class Slices:
    """Cuts a dataset into shards. Each has its own sources only, so none grows with the folder."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._metadata: defaultdict[str, dict[str, Array]] = defaultdict(dict)
        for key, values in dataset.metadata.items():
            if key.startswith("sources/"):
                number, _, name = key.removeprefix("sources/").partition("/")
                self._metadata[number][name] = values

    def shard(self, start: int, stop: int) -> Dataset:
        """Return the episodes `start:stop`. The history and the shares stay with the index."""
        part = part_of(self.dataset, np.arange(start, stop))
        numbers, renumbered = np.unique(part.columns["source"], return_inverse=True)
        sources = []
        for number in numbers:
            source = part.manifest.sources[number]
            details = {key: value for key, value in source.details.items() if key != "repeats"}
            sources.append(replace(source, details=details, skipped=()))
        own = with_repeats_noted(sources)
        return replace(
            part,
            columns={**part.columns, "source": renumbered},
            metadata=self._metadata_of(numbers.tolist()),
            manifest=replace(part.manifest, sources=own, shares=Shares(), history=()),
        )

    def _metadata_of(self, sources: list[int]) -> Mapping[str, Array]:
        if len(self.dataset.manifest.sources) == 1:
            return self.dataset.metadata
        metadata = {}
        for place, number in enumerate(sources):
            prefix = f"sources/{place}/" if len(sources) > 1 else ""
            for name, values in self._metadata[str(number)].items():
                metadata[prefix + name] = values
        return metadata


class Folder:
    """A folder's index, and its shards, which are opened when they are asked for.

    Attributes:
        files: Those of the shards.
        holders: If it is thin, the path of each holder from the folder.
    """

    def __init__(self, path: Path, name: str, opener: Opener) -> None:
        self.path, self._name, self._opener = path, name, opener
        if not (path / INDEX).is_file():
            raise DataError(f"{name}: this folder of shards has no {INDEX}. " + _ADVICE)
        self.index_file = InputFile(path / INDEX, str(Path(name, INDEX)))
        self._index: Json = read_json(path / INDEX)
        with reading(self.index_file.name):
            require_version(self._index["format_version"], self.index_file.name)
            self._require_sound_index()
            self.shards = _listed_shards(self._index)
            self.holders = [str(holder["path"]) for holder in self._index.get("holders", ())]
        self.files = [self._file(shard) for shard in self.shards]
        self._is_small = sum(shard.size for shard in self.shards) <= _HASHED_BYTES
        self._hashed: set[int] = set()
        self._digests: dict[int, Mapping[str, str]] = {}
        self._opened: dict[int, Dataset] = {}
        self._lock = cache.Lock()

    def _require_sound_index(self) -> None:
        has_digest = "index_digest" in self._index or self._index["format_version"] >= 3
        if self._opener.accepts_edits or not has_digest:
            return
        if self._index.get("index_digest") != index_digest(self._index):
            raise changed(self._name, INDEX)

    def _file(self, shard: Shard) -> Hdf5File:
        where = str(Path(self._name, shard.name))
        if not (self.path / shard.name).is_file():
            raise DataError(f"{where}: this shard is missing. " + _ADVICE)
        file = Hdf5File(self.path / shard.name, name=where)
        if not self._opener.accepts_edits:
            if file.size != shard.size:
                raise _other_shard(file)
            # `--resume` renames and links shards, which changes the usual stamp but no rows.
            file.identify_by(shard.digest)
        return file

    def digest_of(self, array: str) -> str:
        """Return what a thin file knows one of its arrays by: in older versions, the index."""
        if "whole_arrays" in self._index:
            return str(self._index["whole_arrays"].get(array))
        return self._index_file_digest

    @cached_property
    def _index_file_digest(self) -> str:
        return digest_of_file(self.path / INDEX)

    def dataset(self) -> Dataset:
        episode_index = self._episode_index()
        inputs: tuple[Input, ...]
        if episode_index is None:
            numbers = range(len(self.files))
            is_slow = len(numbers) > _FEW_SHARDS
            parts = runner.anywhere(self.open, numbers, "Opening shards", holds_gil=is_slow)
            dataset = concatenate(list(parts))
            inputs = (self.index_file, *dataset.inputs)
        else:
            dataset = _from_index(self, episode_index)
            inputs = (self.index_file, episode_index, *self.files)
        with reading(self.index_file.name):
            manifest = Manifest.from_json(upgraded(self._index["manifest"]))
        return replace(dataset, name=self._name, manifest=manifest, inputs=inputs)

    def _episode_index(self) -> Hdf5File | None:
        """Return `index.h5`; or None if the shards say the same, and are to be asked."""
        path, where = self.path / EPISODE_INDEX, str(Path(self._name, EPISODE_INDEX))
        accepts_edits = self._opener.accepts_edits
        with reading(self.index_file.name):
            entry = self._index.get("index_h5")
            if entry is None:
                return None
            if not entry["required"] and (accepts_edits or not path.exists()):
                return None
            if not path.is_file():
                raise DataError(f"{where} is missing. " + _ADVICE)
            if not accepts_edits and digest_of_file(path) != entry["digest"]:
                raise changed(self._name, EPISODE_INDEX)
        return Hdf5File(path, name=where)

    def _stored(self, number: int) -> StoredFile:
        """Return a shard's arrays, having made sure that it is the one that the index lists."""
        file, shard = self.files[number], self.shards[number]
        if self._opener.accepts_edits:
            return StoredFile(file.root, accepts_edits=True)
        if shard.manifest_digest is None:
            self._require_same_bytes(number)
        stored = StoredFile(file.unchecked_root)  # It has the size that the index gives.
        if shard.manifest_digest not in (None, stored.manifest_digest):
            raise _other_shard(file)
        return stored

    def plain_field(self, number: int, path: str) -> Field:
        """Return one array of numbers of a shard, undescribed, without looking at any other."""
        file = self.files[number]
        if self._opener.accepts_edits:
            return field_of(file.root.leaf(path))
        if number not in self._digests:
            self._digests[number] = self._stored(number).digests
        field, digest = field_of(file.unchecked_root.leaf(path)), self._digests[number].get(path)
        return field if digest is None else Checked(field, digest, file, path)

    def _require_same_bytes(self, number: int) -> None:
        file = self.files[number]
        is_touched = file.changed_ns >= self.index_file.changed_ns
        if number in self._hashed or not (self._is_small or is_touched):
            return
        with reading(file.name):
            if digest_of_file(file.path) != self.shards[number].digest:
                raise _other_shard(file)
        self._hashed.add(number)

    def is_unchanged(self) -> bool:
        """Whether the folder has just the files that were written, with the very same bytes."""
        self._episode_index()  # Refuses one that has changed.
        listed = {INDEX, EPISODE_INDEX, *(shard.name for shard in self.shards)}
        if any(path.name not in listed for path in self.path.glob("[!.]*")):
            return False
        found = runner.in_threads(digest_of_file, [file.path for file in self.files])
        return list(found) == [shard.digest for shard in self.shards]

    def open(self, number: int) -> Dataset:
        with self._lock:
            if number not in self._opened:
                shard, part = self.shards[number], read_file(self._stored(number), self._opener)
                self.files[number].close()
                if (part.episodes, part.steps) != (shard.episodes, shard.steps):
                    raise _other_shard(self.files[number])
                self._opened[number] = part
            return self._opened[number]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}, "_digests": {}, "_index": {}}


def _other_shard(file: Hdf5File) -> DataError:
    return DataError(
        "{name}: this shard has changed since {index} was written. {advice} If you edited it on "
        "purpose, {accept} makes a copy with new digests.",
        name=file.name,
        index=INDEX,
        advice=_ADVICE,
        accept=Setting("accept_edits", True, stage="convert"),
    )


def _listed_shards(index: Json) -> list[Shard]:
    shards = []
    for entry in index["shards"]:
        shards.append(Shard(**{key: entry[key] for key in Shard.__annotations__ if key in entry}))
    if not shards or any(Path(shard.name).name != shard.name for shard in shards):
        raise ValueError("its shards must be files in this folder")
    if sum(shard.steps for shard in shards) != index["steps"]:
        raise ValueError("its shards do not add up to its steps")
    return shards


def _from_index(shards: Folder, episode_index: Hdf5File) -> Dataset:
    """The first shard says which fields there are, and how they are described."""
    first = shards.open(0)
    steps = views.offsets_of([shard.steps for shard in shards.shards])
    episodes = views.offsets_of([shard.episodes for shard in shards.shards])

    def joined(
        find: Callable[[str, Dataset], Field], path: str, offsets: IndexArray = steps
    ) -> Field:
        if len(shards.files) > _FEW_SHARDS:
            return Sharded(shards, partial(find, path), offsets)
        return views.concatenate([find(path, shards.open(n)) for n in range(len(shards.files))])

    with closing(episode_index), reading(episode_index.name):
        arrays = load_all(layout.leaves_of(episode_index.root))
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


class Sharded(Field):
    """One array of every shard, end to end. It opens only the shards whose rows are wanted."""

    def __init__(
        self, shards: Folder, find: Callable[[Dataset], Field], offsets: IndexArray
    ) -> None:
        self._shards, self._find, self._offsets = shards, find, offsets
        first = find(shards.open(0))
        self.shape, self.dtype = (int(offsets[-1]), *first.row_shape), first.dtype
        self.description, self.encoding = first.description, first.encoding
        self._holds_gil = first.holds_gil
        # A plain array is found by its path, in a tenth of the time that opening a shard takes.
        stored = first.below[0] if isinstance(first, Checked) else first
        self._path = stored.path if isinstance(stored, ContiguousField) else None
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
            field = self._shards.plain_field(number, self._path)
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

    def memory_mapped(self) -> Field:
        """Return the same rows for random access: mapped, if the shards have plain arrays."""
        return self if self._path is None else MappedParts(self, self._offsets, self.part)
