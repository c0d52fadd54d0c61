"""A Zarr store on disk, zipped or not, and its arrays as fields."""

import json
import math
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache as once
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import xxhash

from offlinekit.base import limits
from offlinekit.base.messages import DataError, Setting, import_extra
from offlinekit.base.types import Array, Json
from offlinekit.fields import paths
from offlinekit.fields.dtypes import held, held_dtype
from offlinekit.fields.field import Field
from offlinekit.formats.zarr.layout import ARRAY_FILES, GROUP_FILES
from offlinekit.storage import cache
from offlinekit.storage.bands import Bands, Box
from offlinekit.storage.inputs import reading, stamp_of

# Chunks are decoded about this much at a time, as each call into the library is slow.
_BAND_BYTES = 1 << 20


def zarr_library() -> ModuleType:
    return import_extra("zarr", "zarr", "Reading or writing Zarr")


@once
def _register_image_codecs() -> None:
    codecs = import_extra("imagecodecs.numcodecs", "images", "Reading JPEG XL or JPEG 2000 chunks")
    codecs.register_codecs(verbose=False)


class Store:
    """A store to read. It can be pickled, and opens itself again in a new process.

    Attributes:
        names: The path of each of its files from its root, such as `data/action/0.0`.
    """

    def __init__(self, path: Path, where: str) -> None:
        self.path, self.where = path.absolute(), where
        self._arrays: cache.LruCache[Any] = cache.LruCache(limits.MAX_FIELDS)
        # The folder inside a zip file that is the root, if the folder itself was zipped.
        self._root = ""
        self.names: dict[str, None] = {}
        # The content of the file that describes each array, by the array's path.
        self._described: dict[str, bytes] = {}
        with reading(where):
            if path.is_dir():
                self._list_folder()
            else:
                self._list_zip()
            statuses = [file.stat() for file in self.files]
        self.size = sum(status.st_size for status in statuses)
        self.stamp = xxhash.xxh3_64_hexdigest(" ".join(map(stamp_of, statuses)).encode())

    def _list_folder(self) -> None:
        names = []
        # An array's folder may be a link to another disk.
        for folder, inner, files in os.walk(self.path, followlinks=True):
            inner[:] = [name for name in inner if not _leads_back(Path(folder, name))]
            inside = Path(folder).relative_to(self.path)
            names += [(inside / file).as_posix() for file in files]
        self._note(names, lambda name: (self.path / name).read_bytes())

    def _list_zip(self) -> None:
        with zipfile.ZipFile(self.path) as archive:
            members, groups = archive.namelist(), []
            for member in members:
                folder, slash, file = member.rpartition("/")
                if file in GROUP_FILES:
                    groups.append(folder + slash)
            root = self._root = min(groups, key=len, default="")
            names = [member.removeprefix(root) for member in members if member.startswith(root)]
            self._note(names, lambda name: archive.read(root + name))

    def _note(self, names: Iterable[str], read: Callable[[str], bytes]) -> None:
        self.names = dict.fromkeys(sorted(names))
        for name in self.names:
            node, _, file = name.rpartition("/")
            if file in ARRAY_FILES:
                self._described[node] = read(name)

    @property
    def files(self) -> Iterator[Path]:
        if not self.path.is_dir():
            return iter([self.path])
        return (self.path / name for name in self.names)

    def close(self) -> None:
        self._arrays.clear()

    def arrays_in(self, group: str) -> list[str]:
        """Return the paths of the arrays at any depth in a group."""
        inside = sorted(node for node in self._described if node.startswith(f"{group}/"))
        return [node for node in inside if "shape" in self.description(node)]

    def undescribed(self) -> str | None:
        """Return a folder under `data` that holds chunks, but no file that says what they are."""
        folders = {name.rpartition("/")[0] for name in self.names if name[-1:].isdigit()}
        arrays = self.arrays_in("data")
        for folder in sorted(folders):
            is_described = any(paths.is_under(folder, array) for array in arrays)
            if folder.startswith("data/") and not is_described:
                return folder
        return None

    def description(self, node: str) -> dict[str, Any]:
        with reading(f"{self.where}: {node}"):
            return dict(json.loads(self._described[node]))

    def content(self, name: str) -> bytes:
        """Return one of its files as it is stored."""
        with reading(f"{self.where}: {name}"):
            if self.path.is_dir():
                return (self.path / name).read_bytes()
            archive = self._arrays.get("/", lambda: zipfile.ZipFile(self.path))
            return bytes(archive.read(self._root + name))

    def array(self, node: str) -> Any:
        return self._arrays.get(node, lambda: self._open(node))

    def _open(self, node: str) -> Any:
        zarr, described = zarr_library(), self.description(node)
        codecs = json.dumps([described.get(key) for key in ("compressor", "filters", "codecs")])
        if "pickle" in codecs.lower():
            raise DataError(
                f"{self.where}: {node} is stored as pickles, and loading those could run any code. "
                "Leave it out with " + Setting("drop") + ", or save it as numbers."
            )
        if "imagecodecs" in codecs:
            _register_image_codecs()
        with reading(f"{self.where}: {node}"):
            store = self._arrays.get("", self._open_store)
            if "blosc" in _outermost_codec(described):
                from offlinekit.formats.zarr.blosc import CheckedStore

                store = CheckedStore(store)
            return zarr.open_array(store, path=self._root + node, mode="r")

    def _open_store(self) -> Any:
        storage = zarr_library().storage
        if self.path.is_dir():
            return storage.LocalStore(self.path, read_only=True)
        return storage.ZipStore(self.path, mode="r")

    def __getstate__(self) -> dict[str, Any]:
        # A worker has no use for the names of the chunks, which may be a million.
        return {**vars(self), "names": {}}


def _leads_back(folder: Path) -> bool:
    """Whether a folder is a link to one that holds it, which could be followed for ever."""
    return folder.is_symlink() and any(
        parent.resolve().is_relative_to(folder.resolve()) for parent in folder.parents
    )


def _outermost_codec(described: dict[str, Any]) -> str:
    """Return the name of the codec whose bytes a chunk's file holds, in either version of Zarr."""
    if described.get("compressor"):
        return str(described["compressor"].get("id"))
    if described.get("codecs"):
        return str(described["codecs"][-1].get("name"))
    return ""


class ZarrField(Field):
    """An array in a store, read by `bands` so that each chunk is decoded once."""

    def __init__(self, store: Store, node: str) -> None:
        array, where = store.array(node), f"{store.where}: {node}"
        dtype = held_dtype(array.dtype)
        if dtype is None or not array.shape:
            raise DataError(
                "{where} is not rows of numbers or text. Leave it out with {drop}.",
                where=where,
                drop=Setting("drop"),
            )
        self.store, self.node, self.shape, self.dtype = store, node, array.shape, dtype
        row_bytes = max(1, math.prod(array.shape[1:]) * array.dtype.itemsize)
        chunk_bytes = math.prod(array.shards or array.chunks) * array.dtype.itemsize
        if max(row_bytes, chunk_bytes // 8) > limits.MAX_ROW_BYTES or len(self) > limits.MAX_STEPS:
            raise DataError(
                f"{where} has shape {array.shape} and chunks of {array.chunks}, past the limits of "
                "256 MiB a row and 2 GiB a chunk. Save it in smaller ones."
            )
        # Each call into zarr is slow, so small chunks are decoded several together.
        rows = array.chunks[0] * max(1, _BAND_BYTES // (array.chunks[0] * row_bytes))
        # The chunks of a slab may together be too large for memory, if they hold very many rows.
        slab_row = math.prod([*array.chunks[1:2], *array.shape[2:], array.dtype.itemsize])
        rows = min(rows, max(1, limits.MAX_ROW_BYTES // max(1, slab_row)))
        self._bands = Bands(store, node, self.shape, dtype, (rows, *array.chunks[1:]))

    def read(self, start: int, stop: int) -> Array:
        if 0 in self.row_shape:
            return self.empty(stop - start)
        try:
            return self._bands.read(start, stop, self._decoded)
        except DataError:
            # The damage may lie in other rows of a band.
            return self._decoded((slice(start, stop),))

    def _decoded(self, box: Box) -> Array:
        rows = f"rows {box[0].start:,} to {box[0].stop - 1:,}"
        with reading(f"{self.store.where}: {self.node}, {rows}"):
            return held(self.store.array(self.node)[box])

    def stamp(self, start: int, stop: int) -> str:
        return f"{self.store.stamp} {self.node} {start} {stop}"

    @cached_property
    def picture_codec(self) -> Json | None:
        """If each row is a picture file of its own, as UMI's frames are: what decodes them."""
        described = self.store.description(self.node)
        codec = described.get("compressor") or {}
        is_plain = not described.get("filters") and described.get("order") == "C"
        is_by_row = described.get("chunks") == [1, *self.row_shape]
        return codec if is_plain and is_by_row and "imagecodecs" in codec.get("id", "") else None

    def picture(self, row: int) -> bytes:
        place = (row, *[0] * len(self.row_shape))
        name = self.store.array(self.node).metadata.encode_chunk_key(place)
        return self.store.content(f"{self.node}/{name}")

    def chunk_files(self, rows: int) -> Iterator[tuple[str, int, int]]:
        """Yield each file that the first `rows` rows lie in, with its first row and its last."""
        array = self.store.array(self.node)
        sizes = array.shards or array.chunks
        shape = (min(rows, len(self)), *self.row_shape)
        counts = [math.ceil(length / size) for length, size in zip(shape, sizes, strict=True)]
        for number in range(math.prod(counts)):  # Lazily: a damaged store may declare billions.
            place = tuple(map(int, np.unravel_index(number, counts)))
            name = f"{self.node}/{array.metadata.encode_chunk_key(place)}"
            yield name, place[0] * sizes[0], min((place[0] + 1) * sizes[0], len(self)) - 1
