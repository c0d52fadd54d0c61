"""Episodes in arrow or parquet storage: a folder each, with a table of T+1 rows."""

import json
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, Setting, import_extra
from offlinekit.base.types import TEXT, Array, Json, Shape
from offlinekit.fields import nesting, paths
from offlinekit.fields.dtypes import as_text, fitting_shape, held
from offlinekit.fields.field import Field
from offlinekit.formats.assemble import Episode, Episodes
from offlinekit.formats.minari import episode, layout
from offlinekit.formats.minari.meta import Description, as_array
from offlinekit.storage import cache
from offlinekit.storage.inputs import read_json
from offlinekit.storage.media.pictures import recognised

# Minari's writer cuts a table into batches of this many rows, and may store them in any order.
BATCH_ROWS = 32_768
_MOST_DECODED_BYTES = 16 << 30


class TableEpisodes(Episodes):
    batch_size = 50

    def __init__(self, folder: Path, storage: str, description: Description) -> None:
        numbers = [int(n) for n in os.listdir(folder) if layout.EPISODE_FOLDER.fullmatch(n)]
        count = episode.episode_count(numbers, description)
        super().__init__(os.fspath(folder), [f"episode {number}" for number in range(count)])
        self.folder, self.storage, self.absent = folder.absolute(), storage, description.absent
        self.declared = description.declared(lambda key: paths.escape(as_text(key)))
        _library(storage, self.where)  # Imported once, before the scan forks.

    def open(self, index: int) -> Episode:
        return _Episode(self, index)

    def tables(self, index: int) -> list[Path]:
        folder = self.folder / str(index)
        names = sorted(os.listdir(folder), key=paths.natural_key) if folder.is_dir() else []
        ending = f".{self.storage}"
        return [folder / n for n in names if n.lower().endswith(ending) and n[0] not in "._"]

    def attributes_file(self, index: int) -> Path | None:
        return layout.find(self.folder / str(index), layout.METADATA_FILE)

    def files(self, index: int) -> list[Path]:
        return [*self.tables(index), *filter(None, [self.attributes_file(index)])]


class _Episode(Episode):
    def __init__(self, source: TableEpisodes, index: int) -> None:
        self._source, self._index, self._where = source, index, source.place(index)
        files = source.tables(index)
        if not files:
            raise DataError(f"{self._where} is missing. Copy or download the dataset again.")
        self._table = _Table(files, source.storage, self._where)

    @cached_property
    def _attributes(self) -> Json:
        file = self._source.attributes_file(self._index)
        attributes = read_json(file) if file else {}
        if not isinstance(attributes, dict):
            raise DataError(f"{self._where}: its metadata.json is not an object. Correct it.")
        return attributes

    @cached_property
    def _leaves(self) -> dict[str, tuple[str, tuple[int, ...], Any]]:
        """For each array's path: its column, the way down to it through structs, and its field."""
        schema, leaves = self._table.schema, {}
        infos = schema.field("infos").type if "infos" in schema.names else None
        info_names = [infos.field(i).name for i in range(infos.num_fields)] if infos else []
        members = layout.MEMBERS | episode.other_members(schema.names, info_names)
        for path, member in members.items():
            if member in schema.names and path not in self._source.absent:
                for found, way, field in self._walk(path, (), schema.field(member)):
                    leaves[found] = member, way, field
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
        episode.require_members(self._table.schema.names, self._where)
        # Only this count shows that a table has lost its last row, or one of its files.
        steps = self._attributes.get("total_steps")
        if type(steps) is int:
            episode.require_rows("observations", (self._table.rows,), steps, self._where)
        return max(0, self._table.rows - 1)

    def paths(self) -> list[str]:
        return list(self._leaves)

    def array(self, path: str) -> Field:
        member, way, field = self._leaves[path]
        values = self._table.column(member)
        for index in way:
            values = values.flatten()[index]
        if paths.root_of(path) not in ("observations", "infos"):
            values = values[:-1]  # The last row is padding.
        stated, where = self._stated_shape(path, field), f"{self._where}: {path}"
        if values.type == "binary":
            frames = recognised(_Binary(values), where, stated)
            if stated and (frames is None or not frames.encoding):
                raise episode.not_frames(where)
            if frames is not None:
                return frames
        return _Column(values, stated, where)

    def _stated_shape(self, path: str, field: Any) -> Shape | None:
        if path in self._source.declared:
            return self._source.declared[path].row_shape
        stated = (field.metadata or {}).get(b"shape")
        return None if stated is None else tuple(int(n) for n in stated.split(b",") if n)

    def columns(self) -> dict[str, Array]:
        carried = {k: v for k, v in self._attributes.items() if k not in layout.COMPUTED}
        flat = nesting.flatten(carried, self._where, name_of=lambda key: paths.escape(as_text(key)))
        stated = {name: flat[name] for name in sorted(flat) if flat[name] is not None}
        return episode.columns_of({name: _as_column(value) for name, value in stated.items()})


def _as_column(value: Any) -> Array:
    """A value that no array can hold is kept as JSON text."""
    array = as_array(value)
    return np.array(json.dumps(value), TEXT) if array is None else array


def _library(storage: str, where: str) -> Any:
    module = "pyarrow.ipc" if storage == "arrow" else "pyarrow.parquet"
    return import_extra(module, "arrow", f"{where}: reading {storage} storage")


class _Table:
    """One episode's table. Arrow files are mapped; parquet is decoded a whole column at a time."""

    def __init__(self, files: Sequence[Path], storage: str, where: str) -> None:
        module = _library(storage, where)
        import pyarrow as pa

        maps = [pa.memory_map(os.fspath(file)) for file in files]
        self._parts: list[_Batch] = []
        if storage == "arrow":
            readers = [module.open_file(mapped) for mapped in maps]
            for reader in readers:
                self._parts += [_Batch(reader, i) for i in range(reader.num_record_batches)]
            self.schema = readers[0].schema
        else:
            readers = [
                module.ParquetFile(mapped, page_checksum_verification=True) for mapped in maps
            ]
            for reader in readers:
                self._parts += [_RowGroup(reader, i) for i in range(reader.num_row_groups)]
            self.schema = readers[0].schema_arrow
        if sum(part.decoded_bytes for part in self._parts) > _MOST_DECODED_BYTES:
            raise DataError(f"{where} declares over 16 GiB, the limit for parquet storage.")
        # If just one batch is short, it is the episode's last, wherever it was stored.
        if sum(part.rows != BATCH_ROWS for part in self._parts) == 1:
            self._parts.sort(key=lambda part: part.rows != BATCH_ROWS)
        self.rows = sum(part.rows for part in self._parts)
        self._columns: dict[str, Any] = {}
        # pyarrow crashes if two threads read one parquet file at once.
        self._lock = cache.Lock()

    def column(self, name: str) -> Any:
        import pyarrow as pa

        with self._lock:
            if name not in self._columns:
                chunks = []
                for part in self._parts:
                    chunks += part.chunks(name)
                column = pa.chunked_array(chunks)
                # Arrow trusts the offsets in a file unless asked not to.
                column.validate(full=True)
                self._columns[name] = column
            return self._columns[name]


class _Batch:
    """Some rows of an Arrow file."""

    decoded_bytes = 0

    def __init__(self, reader: Any, index: int) -> None:
        self._batch = reader.get_batch(index)
        self._batch.validate()
        self.rows: int = self._batch.num_rows

    def chunks(self, name: str) -> list[Any]:
        return [self._batch.column(name)]


class _RowGroup(_Batch):
    """Some rows of a parquet file."""

    def __init__(self, reader: Any, index: int) -> None:
        self._reader, self._index = reader, index
        group = reader.metadata.row_group(index)
        self.rows, self.decoded_bytes = group.num_rows, group.total_byte_size

    def chunks(self, name: str) -> list[Any]:
        table = self._reader.read_row_group(self._index, [name], use_threads=False)
        return list(table.column(name).chunks)


class _Binary(Field):
    """An Arrow array of files, as `bytes`."""

    def __init__(self, values: Any) -> None:
        self._values, self.shape, self.dtype = values, (len(values),), TEXT

    def read(self, start: int, stop: int) -> Array:
        return np.array([file or b"" for file in self._values[start:stop].to_pylist()], TEXT)


class _Column(Field):
    """An Arrow array of numbers, text or lists of them, with its rows in their own shape."""

    def __init__(self, values: Any, stated: Shape | None, where: str) -> None:
        self._values, self._where = values, where
        first = self._converted(values[:1])
        self.dtype, self._stored_shape = first.dtype, first.shape[1:]
        self.shape = (len(values), *fitting_shape(self._stored_shape, stated))

    def read(self, start: int, stop: int) -> Array:
        values = self._converted(self._values[start:stop])
        if values.shape[1:] != self._stored_shape:
            raise self._unfit("has rows of varying length")
        return values.reshape(len(values), *self.shape[1:])

    def _converted(self, values: Any) -> Array:
        import pyarrow as pa

        values, shape = values.combine_chunks(), [len(values)]
        while not values.null_count and isinstance(values, pa.FixedSizeListArray | pa.ListArray):
            if isinstance(values, pa.FixedSizeListArray):
                sizes = [values.type.list_size]
            else:
                sizes = np.unique(np.diff(values.offsets)).tolist()
            if len(sizes) != 1:
                raise self._unfit("has rows of varying length")
            values, shape = values.flatten(), shape + sizes
        if values.null_count:
            raise self._unfit("has steps with no value")
        try:
            # A copy, so that what the caller keeps does not keep the file mapped.
            return held(values.to_numpy(zero_copy_only=False, writable=True)).reshape(shape)
        except ValueError as error:
            raise self._unfit(f"has type {values.type}, not numbers or text") from error

    def _unfit(self, fault: str) -> DataError:
        return DataError(f"{self._where} {fault}. Leave it out with " + Setting("drop") + ".")
