"""Writes a replay buffer in version 2 of Zarr, which is what diffusion_policy and UMI read."""

import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, UsageError
from offlinekit.base.types import TEXT, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths
from offlinekit.fields.field import ArrayField, Field
from offlinekit.formats import export as exporting
from offlinekit.formats import seal
from offlinekit.formats.format import LeftOut, Written
from offlinekit.formats.zarr.layout import ENDS, path_of
from offlinekit.formats.zarr.store import zarr_library
from offlinekit.storage.outputs import atomic_file, atomic_folder

# As diffusion_policy's own buffers have them.
_CHUNK_BYTES = 2_000_000
_COMPRESSOR = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 0}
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

    tasks = []
    for node, field in arrays.items():
        starts = range(0, len(field), _CHUNKS_PER_TASK * _chunk_rows(field))
        tasks += [(node, start) for start in starts]
    with _output(dataset, target) as put:
        put(_groups())
        for files in runner.in_threads(partial(_encoded, arrays), tasks, "Writing"):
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


def _chunk_rows(field: Field) -> int:
    return max(1, min(len(field), _CHUNK_BYTES // field.row_bytes))


def _encoded(arrays: Mapping[str, Field], task: tuple[str, int]) -> Files:
    """Have Zarr write some chunks of one array to memory. The first come with its description."""
    (node, start), zarr = task, zarr_library()
    field, written = arrays[node], dict[str, Any]()
    array = zarr.create_array(
        zarr.storage.MemoryStore(written),
        shape=field.shape,
        dtype=field.dtype,
        chunks=(_chunk_rows(field), *(max(1, size) for size in field.row_shape)),
        compressors=_COMPRESSOR,
        zarr_format=2,
        # A chunk that is left out could not be told from one that was lost.
        config={"write_empty_chunks": True},
    )
    if start > 0:
        written.clear()
    stop = min(start + _CHUNKS_PER_TASK * _chunk_rows(field), len(field))
    array[start:stop] = field.read(start, stop)
    return {f"{node}/{name}": content for name, content in _contents(written).items()}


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
