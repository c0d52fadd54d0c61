"""Writes a replay buffer in version 2 of Zarr, which is what diffusion_policy and UMI read."""

import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, UsageError
from offlinekit.base.types import TEXT, Json, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths
from offlinekit.fields.field import ArrayField, Field, origins
from offlinekit.formats import export as exporting
from offlinekit.formats import seal
from offlinekit.formats.format import LeftOut, Written
from offlinekit.formats.zarr.layout import ENDS, path_of
from offlinekit.formats.zarr.store import ZarrField, zarr_library
from offlinekit.storage.outputs import atomic_file, atomic_folder

# As diffusion_policy's own buffers have them.
_CHUNK_BYTES = 2_000_000
_COMPRESSOR = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 0}
_LOSSLESS = ("blosc", "zstd", "lz4", "zlib", "gzip")
# Starting to read a video is slow, so each task reads on through several chunks.
_CHUNKS_PER_TASK = 4

# The content of files, by their paths from the root of the store.
Files = dict[str, bytes]


def write(dataset: Dataset, target: PathLike, carried: Mapping[str, str]) -> Written:
    zarr_library()
    native = _native_keys(dataset)
    own = _own_arrays(dataset, native, carried)
    data = {_key(name): field for name, field in _data(dataset, own, carried).items()}
    arrays = {f"data/{key}": field for key, field in data.items()}
    lost_metadata = []
    for name, values in dataset.metadata.items():
        if native and values.ndim and values.size and values.dtype != TEXT:
            arrays[f"meta/{_key(name)}"] = ArrayField(values)
        else:
            lost_metadata.append(name)
    lost_columns = []
    for name in exporting.own_columns(dataset):
        if dataset.columns[name].dtype == TEXT or name in dataset.missing:
            lost_columns.append(name)
        else:
            arrays[f"meta/{_key(name.removeprefix('attrs/'))}"] = ArrayField(dataset.columns[name])
    arrays[ENDS] = ArrayField(dataset.offsets[1:])

    compressors = dataset.manifest.sources[0].details.get("compressors", {}) if native else {}
    stored = {
        node: _Array.of(field, compressors.get(node, _COMPRESSOR)) for node, field in arrays.items()
    }
    tasks = []
    for node, array in stored.items():
        tasks += [(node, start) for start in range(0, len(array.rows), array.rows_per_task)]
    with _output(dataset, target) as put:
        put(_groups())
        for files in runner.in_threads(partial(_files_of, stored), tasks, "Writing"):
            put(files)
    lost_fields = exporting.unwritten(dataset, [*data.values(), *own.values()])
    return Written(
        exporting.paths_of(dataset, {path_of(key): field for key, field in data.items()}),
        derived=[
            path_of(key)
            for key, field in data.items()
            if key != "terminal" and _is_flag(dataset, field)
        ],
        left_out=LeftOut(fields=lost_fields, columns=lost_columns, metadata=lost_metadata),
    )


def _is_flag(dataset: Dataset, field: Field) -> bool:
    return any(field is dataset[flag] for flag in paths.FLAGS)


def _native_keys(dataset: Dataset) -> dict[str, str]:
    """If all the sources are replay buffers, return the key that each field was read from."""
    sources = dataset.manifest.sources
    if any(source.format != "zarr" for source in sources):
        return {}
    keys = sources[0].details.get("keys", {})
    return {path: key for path, key in keys.items() if path in dataset}


def _data(
    dataset: Dataset, own: Mapping[str, Field], carried: Mapping[str, str]
) -> dict[str, Field]:
    """Return what goes under `data`."""
    for name in carried:
        if "/" in name:
            raise UsageError(
                Setting("field") + f" cannot name {name}: a replay buffer has no groups in data."
            )
    data = exporting.with_moved(own, dataset, carried)
    for name, field in data.items():
        if not field.is_numeric:
            raise DataError(f"{dataset.name}: {name} is not numbers, which a replay buffer needs.")
    return data


def _groups() -> Files:
    """Return the files that describe the root, `data` and `meta`."""
    zarr, written = zarr_library(), dict[str, Any]()
    root = zarr.create_group(zarr.storage.MemoryStore(written), zarr_format=2)
    for name in ("data", "meta"):
        root.create_group(name)
    return _contents(written)


def _key(path: str) -> str:
    """A buffer has no groups in `data`, and Zarr takes a backslash for a slash."""
    return path.replace("/", "_").replace("\\", "_")


def _own_arrays(
    dataset: Dataset, native: Mapping[str, str], carried: Mapping[str, str]
) -> dict[str, Field]:
    """Return what goes under `data` unless `--field` says otherwise."""
    arrays = {key: dataset[path] for path, key in native.items() if dataset[path].is_numeric}
    for key, field in exporting.robot_arrays(dataset, carried).items():
        if path_of(key) not in native:
            arrays[key] = field
    for path in dataset.paths("observations"):
        if path in native:
            continue
        field = dataset[path]
        lone = "img" if field.kind == "image" else "state"
        name = _key(path.removeprefix("observations").lstrip("/")) or lone
        while name in arrays or path_of(name) in ("actions", "rewards", "terminals"):
            name += "_"
        if field.is_numeric:
            arrays[name] = field
    return arrays


@dataclass(frozen=True)
class _Array:
    """How one array is stored.

    Attributes:
        copies: Whether each row is a chunk that is copied from the source, as a picture file.
    """

    rows: Field
    compressor: Json | None
    copies: bool = False

    @classmethod
    def of(cls, rows: Field, compressor: Json | None) -> "_Array":
        """Keep a source's compressor, unless encoding with it would change the values."""
        if compressor is None or compressor.get("id") in _LOSSLESS:
            return cls(rows, compressor)
        for _, origin, _ in origins(rows, np.arange(len(rows))):
            if not isinstance(origin, ZarrField) or origin.picture_codec != compressor:
                return cls(rows, _COMPRESSOR)
        return cls(rows, compressor, copies=True)

    @property
    def rows_per_chunk(self) -> int:
        return max(1, min(len(self.rows), _CHUNK_BYTES // self.rows.row_bytes))

    @property
    def rows_per_task(self) -> int:
        return _CHUNKS_PER_TASK * self.rows_per_chunk

    def files(self, start: int) -> Files:
        """Return the chunks of one task. The first come with the array's description."""
        zarr, written = zarr_library(), dict[str, Any]()
        rows, stop = self.rows, min(start + self.rows_per_task, len(self.rows))
        array = zarr.create_array(
            zarr.storage.MemoryStore(written),
            shape=rows.shape,
            dtype=rows.dtype,
            chunks=(
                1 if self.copies else self.rows_per_chunk,
                *(max(1, size) for size in rows.row_shape),
            ),
            compressors=None if self.copies else self.compressor,
            zarr_format=2,
            # A chunk that is left out could not be told from one that was lost.
            config={"write_empty_chunks": True},
        )
        if start > 0:
            written.clear()
        if not self.copies:
            array[start:stop] = rows.read(start, stop)
            return _contents(written)

        files = _contents(written)
        if start == 0:
            described = json.loads(files[".zarray"]) | {"compressor": self.compressor}
            files[".zarray"] = json.dumps(described, indent=2).encode()
        for places, origin, inner in origins(rows, np.arange(start, stop)):
            assert isinstance(origin, ZarrField)
            for place, row in zip(places.tolist(), inner.tolist(), strict=True):
                files[str(start + place) + ".0" * len(rows.row_shape)] = origin.picture(row)
        return files


def _files_of(arrays: Mapping[str, _Array], task: tuple[str, int]) -> Files:
    node, start = task
    return {f"{node}/{name}": content for name, content in arrays[node].files(start).items()}


def _contents(written: Mapping[str, Any]) -> Files:
    return {name: written[name].to_bytes() for name in sorted(written, key=paths.natural_key)}


@contextmanager
def _output(dataset: Dataset, target: PathLike) -> Iterator[Callable[[Files], None]]:
    """Yield a function that adds files to the store."""
    if not os.fspath(target).lower().endswith(".zip"):
        with atomic_folder(target, dataset.inputs, "a Zarr export", seal.is_unchanged) as folder:
            yield partial(_put_in_folder, folder)
        return
    with (
        atomic_file(target, dataset.inputs, is_ours=seal.is_unchanged) as path,
        zipfile.ZipFile(path, "w") as archive,
    ):
        yield partial(_put_in_zip, archive)


def _put_in_folder(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _put_in_zip(archive: zipfile.ZipFile, files: Files) -> None:
    for name, content in files.items():
        archive.writestr(zipfile.ZipInfo(name), content)  # With a fixed date, for the same bytes.
