"""Reads a folder of shards, each a whole canonical file, as one dataset."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from offlinekit.core.combine import concatenate
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError
from offlinekit.core.manifest import Manifest
from offlinekit.core.types import Json
from offlinekit.formats.canonical.reader import read_file, require_version
from offlinekit.storage import runner
from offlinekit.storage.digests import digest_of_file
from offlinekit.storage.files import InputFile, read_json, reading
from offlinekit.storage.hdf5.tree import Hdf5File

INDEX, INDEX_FORMAT = "index.json", "offlinekit-shards"
# In a folder up to this size every shard is hashed when it is opened. In a larger one only those
# are that have been touched since the index was written; `check` reads them all.
_HASHED_BYTES = 1 << 30


@dataclass(frozen=True)
class Shard:
    """One entry of the index."""

    name: str
    episodes: int
    steps: int
    size: int
    # xxh3-128 of the file's bytes.
    digest: str


def is_shard_folder(folder: Path) -> bool:
    index = folder / INDEX
    if not index.is_file():
        return any(folder.glob("shard-00000.hdf5"))
    with open(index, "rb") as file:
        return (
            f'"{INDEX_FORMAT}"'.encode() in file.read(256) or (folder / "shard-00000.hdf5").exists()
        )


def read_index(folder: Path, name: str) -> tuple[list[Shard], Json]:
    if not (folder / INDEX).is_file():
        raise DataError(
            f"{name}: this folder of shards has no {INDEX}. Write it again, with --resume."
        )
    index = read_json(Path(name, INDEX))
    with reading(f"{name}/{INDEX}"):
        require_version(index["format_version"], f"{name}/{INDEX}")
        shards = [
            Shard(**{key: entry[key] for key in Shard.__annotations__}) for entry in index["shards"]
        ]
        if not shards or any(Path(shard.name).name != shard.name for shard in shards):
            raise ValueError("its shards must be files in this folder")
        if sum(shard.steps for shard in shards) != index["steps"]:
            raise ValueError("its shards do not add up to its steps")
        return shards, index["manifest"]


def shard_files(folder: Path, name: str) -> list[Hdf5File]:
    return [_file(folder, name, shard) for shard in read_index(folder, name)[0]]


def read_shards(folder: Path, name: str) -> Dataset:
    shards, manifest = read_index(folder, name)
    index = InputFile(folder / INDEX)
    is_small = sum(shard.size for shard in shards) <= _HASHED_BYTES
    hash_from = 0 if is_small else index.path.stat().st_mtime_ns
    read = partial(_read_shard, folder.absolute(), name, hash_from)
    parts = list(runner.anywhere(read, shards, "Opening shards", holds_gil=len(shards) > 16))
    dataset = concatenate(parts)
    inputs = (index, *dataset.inputs)
    return replace(dataset, name=name, manifest=Manifest.from_json(manifest), inputs=inputs)


def _file(folder: Path, name: str, shard: Shard) -> Hdf5File:
    where = str(Path(name, shard.name))
    if not (folder / shard.name).is_file():
        raise DataError(f"{where}: this shard is missing. Write the folder again, with --resume.")
    return Hdf5File(folder / shard.name, name=where)


def _read_shard(folder: Path, name: str, hash_from: int, shard: Shard) -> Dataset:
    file = _file(folder, name, shard)
    is_suspect = file.path.stat().st_mtime_ns >= hash_from
    changed = DataError(
        f"{file.name}: this shard has changed since {INDEX} was written. "
        "Write the folder again, with --resume."
    )
    if file.size != shard.size or (is_suspect and digest_of_file(file.path) != shard.digest):
        raise changed
    with read_file(file.root) as part:
        if (part.episodes, part.steps) != (shard.episodes, shard.steps):
            raise changed
        return part
