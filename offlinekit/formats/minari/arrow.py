"""Episodes in arrow or parquet storage: a folder each, with a table of T+1 rows."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.core import limits, paths
from offlinekit.core.errors import DataError, import_extra
from offlinekit.core.types import TEXT, Array, Json, Shape
from offlinekit.core.values import as_text, held
from offlinekit.formats.common.episodes import Rows
from offlinekit.formats.minari import episode, layout
from offlinekit.formats.minari.description import as_array
from offlinekit.formats.minari.jpeg import JpegFrames, is_jpeg
from offlinekit.formats.minari.spaces import Declared
from offlinekit.storage.files import read_json

# Minari's writer cuts a table into batches of this many rows, and may store them in any order.
BATCH_ROWS = 32_768


@dataclass(frozen=True, eq=False)
class TableEpisodes:
    """Opens episodes by number."""

    folder: Path
    name: str
    storage: str
    declared: Mapping[str, Declared]
    absent: tuple[str, ...]

    batch_size = 50
    most_open = 4

    def library(self) -> Any:
        module = "pyarrow.ipc" if self.storage == "arrow" else "pyarrow.parquet"
        return import_extra(module, "arrow", f"{self.name}: reading {self.storage} storage")

    def numbers(self) -> list[int]:
        return [int(n) for n in os.listdir(self.folder) if layout.EPISODE_FOLDER.fullmatch(n)]

    def open(self, key: int) -> "_Episode":
        return _Episode(self, key)

    def where(self, key: int) -> str:
        return f"{self.name}: {self.label(key)}"

    def label(self, key: int) -> str:
        return f"episode {key}"

    def tables(self, key: int) -> list[Path]:
        folder = self.folder / str(key)
        names = sorted(os.listdir(folder), key=paths.natural_key) if folder.is_dir() else []
        ending = f".{self.storage}"
        return [folder / n for n in names if n.lower().endswith(ending) and n[0] not in "._"]

    def attributes_file(self, key: int) -> Path | None:
        return layout.find(self.folder / str(key), layout.METADATA_FILE)

    def files(self, key: int) -> list[Path]:
        return [*self.tables(key), *filter(None, [self.attributes_file(key)])]


class _Episode:
    def __init__(self, source: TableEpisodes, key: int) -> None:
        import pyarrow as pa

        self._source, self._key, self._where = source, key, source.where(key)
        files = [pa.memory_map(os.fsencode(path)) for path in source.tables(key)]
        if not files:
            raise DataError(f"{self._where} is missing. Copy or download the dataset again.")
        library = source.library()
        if source.storage == "arrow":
            readers = [library.open_file(file) for file in files]
            self._parts = [_Batch(r, i) for r in readers for i in range(r.num_record_batches)]
            self._schema = readers[0].schema
        else:
            readers = [library.ParquetFile(file) for file in files]
            self._parts = [_RowGroup(r, i) for r in readers for i in range(r.num_row_groups)]
            self._schema = readers[0].schema_arrow
        if sum(part.rows != BATCH_ROWS for part in self._parts) == 1:
            self._parts.sort(key=lambda part: part.rows != BATCH_ROWS)  # The short one is the last.
        self._rows = sum(part.rows for part in self._parts)
        self._columns: dict[str, Any] = {}

    @cached_property
    def _attributes(self) -> Json:
        file = self._source.attributes_file(self._key)
        attributes = read_json(file) if file else {}
        if not isinstance(attributes, dict):
            raise DataError(f"{self._where}: its metadata.json is not an object. Correct it.")
        return attributes

    @cached_property
    def _leaves(self) -> dict[str, tuple[tuple[int, ...], Any]]:
        """By path: the way down to each array through structs, and its Arrow field."""
        leaves = {}
        for path, member in layout.MEMBERS.items():
            if member in self._schema.names and path not in self._source.absent:
                for found, way, field in self._walk(path, (), self._schema.field(member)):
                    leaves[found] = way, field
        if len(leaves) > limits.MAX_FIELDS:
            raise DataError(f"{self._where} has over {limits.MAX_FIELDS:,} arrays, the limit.")
        return leaves

    def _walk(
        self, path: str, way: tuple[int, ...], field: Any
    ) -> Iterator[tuple[str, tuple[int, ...], Any]]:
        import pyarrow as pa

        if not pa.types.is_struct(field.type):
            yield path, way, field
            return
        if len(way) >= limits.MAX_NESTING:
            raise DataError(f"{self._where} is nested over {limits.MAX_NESTING} deep, the limit.")
        names = [paths.escape(as_text(member.name)) for member in field.type]
        # A tuple's members are numbered. Only a space can tell that from a Dict with such keys.
        numbered = names == [str(index) for index in range(len(names))]
        if numbered and not paths.under(self._source.declared, f"{path}/0"):
            names = [layout.tuple_member(index) for index in range(len(names))]
        for index in sorted(range(len(names)), key=lambda index: paths.natural_key(names[index])):
            yield from self._walk(f"{path}/{names[index]}", (*way, index), field.type.field(index))

    def length(self) -> int:
        episode.require_members(self._schema.names, self._where)
        if type(steps := self._attributes.get("total_steps")) is int:
            episode.require_rows("observations", (self._rows,), steps, self._where)
        return max(0, self._rows - 1)

    def paths(self) -> list[str]:
        return list(self._leaves)

    def array(self, path: str) -> Rows:
        (way, field), root = self._leaves[path], paths.root_of(path)
        if root not in self._columns:
            self._columns[root] = self._column(layout.MEMBERS[root])
        values = self._columns[root]
        for index in way:
            values = values.flatten()[index]
        if root not in ("observations", "infos"):
            values = values[:-1]  # The last row is padding.
        where = f"{self._where}: {path}"
        if values.null_count:
            raise _unfit(where, "has steps with no value")
        if values.type == "binary" and is_jpeg(values[0].as_py()):
            return JpegFrames(lambda rows: values[rows].to_pylist(), len(values), where)
        return _Column(values, self._stated_shape(path, field), where)

    def _column(self, member: str) -> Any:
        import pyarrow as pa

        if sum(part.decoded_bytes for part in self._parts) > _MOST_DECODED_BYTES:
            raise DataError(f"{self._where} declares over 16 GiB, the limit for parquet storage.")
        column = pa.chunked_array([c for part in self._parts for c in part.chunks(member)])
        column.validate(full=True)  # Arrow trusts the offsets in a file until it is asked not to.
        return column

    def _stated_shape(self, path: str, field: Any) -> Shape | None:
        if path in self._source.declared:
            return self._source.declared[path].row_shape
        stated = (field.metadata or {}).get(b"shape")
        return None if stated is None else tuple(int(n) for n in stated.split(b",") if n)

    def columns(self) -> dict[str, Array]:
        carried = {k: v for k, v in self._attributes.items() if k not in layout.COMPUTED}
        return episode.columns_of(dict(_flattened(carried, "")))


_MOST_DECODED_BYTES = 16 << 30


class _Batch:
    """Some rows of an arrow file, which are mapped and so cost nothing until they are read."""

    decoded_bytes = 0

    def __init__(self, reader: Any, index: int) -> None:
        self._batch = reader.get_batch(index)
        self.rows: int = self._batch.num_rows

    def chunks(self, member: str) -> list[Any]:
        return [self._batch.column(member)]


class _RowGroup(_Batch):
    """Some rows of a parquet file, which are decoded a whole column at a time."""

    def __init__(self, reader: Any, index: int) -> None:
        self._reader, self._index = reader, index
        group = reader.metadata.row_group(index)
        self.rows, self.decoded_bytes = group.num_rows, group.total_byte_size

    def chunks(self, member: str) -> list[Any]:
        table = self._reader.read_row_group(self._index, [member], use_threads=False)
        return list(table.column(member).chunks)


class _Column:
    """An Arrow array of numbers, text or lists of them, with its rows in their own shape."""

    def __init__(self, values: Any, stated: Shape | None, where: str) -> None:
        self._values, self._where = values, where
        first = self._converted(values[:1])
        fits = stated is not None and math.prod(stated) == first.size
        self.shape: Shape = (len(values), *(stated or () if fits else first.shape[1:]))
        self.dtype, self._stored_shape = first.dtype, first.shape[1:]

    def __getitem__(self, rows: slice) -> Array:
        values = self._converted(self._values[rows])
        if values.shape[1:] != self._stored_shape:
            raise _unfit(self._where, "has rows of varying length")
        return values.reshape(len(values), *self.shape[1:])

    def _converted(self, values: Any) -> Array:
        import pyarrow as pa

        values, shape = values.combine_chunks(), [len(values)]
        while hasattr(values, "flatten") and not pa.types.is_struct(values.type):
            if pa.types.is_fixed_size_list(values.type):
                sizes = [values.type.list_size]
            elif len(sizes := np.unique(np.diff(values.offsets)).tolist()) != 1:
                raise _unfit(self._where, "has rows of varying length")
            shape += sizes
            values = values.flatten()
            if values.null_count:
                raise _unfit(self._where, "has steps with no value")
        try:
            array = held(values.to_numpy(zero_copy_only=False))
        except ValueError as error:
            raise _unfit(self._where, f"has type {values.type}, not numbers or text") from error
        return array.reshape(shape)


def _unfit(where: str, fault: str) -> DataError:
    return DataError(f"{where} {fault}. Leave it out with --drop.")


def _flattened(values: Json, prefix: str) -> Iterator[tuple[str, Array]]:
    for key, value in values.items():
        name = prefix + paths.escape(as_text(key))
        if isinstance(value, dict) and name.count("/") < limits.MAX_NESTING:
            yield from _flattened(value, f"{name}/")
        elif value is not None:
            array = as_array(value)
            yield name, np.array(json.dumps(value), TEXT) if array is None else array
