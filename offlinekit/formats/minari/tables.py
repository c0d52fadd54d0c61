"""Arrow and parquet files as rows of NumPy arrays."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.core.dtypes import fitting_shape, held
from offlinekit.core.errors import DataError, import_extra
from offlinekit.core.types import Array, Shape

# Minari's writer cuts a table into batches of this many rows, and may store them in any order.
BATCH_ROWS = 32_768
_MOST_DECODED_BYTES = 16 << 30


def library(storage: str, where: str) -> Any:
    module = "pyarrow.ipc" if storage == "arrow" else "pyarrow.parquet"
    return import_extra(module, "arrow", f"{where}: reading {storage} storage")


class Table:
    """One episode's table. Arrow files are mapped; parquet is decoded a whole column at a time."""

    def __init__(self, paths: Sequence[Path], storage: str, where: str) -> None:
        module = library(storage, where)
        import pyarrow as pa

        files = [pa.memory_map(os.fspath(path)) for path in paths]
        if storage == "arrow":
            readers = [module.open_file(file) for file in files]
            self._parts = [_Batch(r, i) for r in readers for i in range(r.num_record_batches)]
            self.schema = readers[0].schema
        else:
            readers = [module.ParquetFile(file) for file in files]
            self._parts = [_RowGroup(r, i) for r in readers for i in range(r.num_row_groups)]
            self.schema = readers[0].schema_arrow
        if sum(part.decoded_bytes for part in self._parts) > _MOST_DECODED_BYTES:
            raise DataError(f"{where} declares over 16 GiB, the limit for parquet storage.")
        if sum(part.rows != BATCH_ROWS for part in self._parts) == 1:
            self._parts.sort(key=lambda part: part.rows != BATCH_ROWS)  # The short one is the last.
        self.rows = sum(part.rows for part in self._parts)
        self._columns: dict[str, Any] = {}

    def column(self, name: str) -> Any:
        import pyarrow as pa

        if name not in self._columns:
            column = pa.chunked_array([c for part in self._parts for c in part.chunks(name)])
            column.validate(full=True)  # Arrow trusts the offsets in a file unless asked not to.
            self._columns[name] = column
        return self._columns[name]


class _Batch:
    decoded_bytes = 0

    def __init__(self, reader: Any, index: int) -> None:
        self._batch = reader.get_batch(index)
        self._batch.validate()
        self.rows: int = self._batch.num_rows

    def chunks(self, name: str) -> list[Any]:
        return [self._batch.column(name)]


class _RowGroup(_Batch):
    def __init__(self, reader: Any, index: int) -> None:
        self._reader, self._index = reader, index
        group = reader.metadata.row_group(index)
        self.rows, self.decoded_bytes = group.num_rows, group.total_byte_size

    def chunks(self, name: str) -> list[Any]:
        table = self._reader.read_row_group(self._index, [name], use_threads=False)
        return list(table.column(name).chunks)


class Column:
    """An Arrow array of numbers, text or lists of them, with its rows in their own shape."""

    def __init__(self, values: Any, stated: Shape | None, where: str) -> None:
        self._values, self._where = values, where
        first = self._converted(values[:1])
        self.dtype, self._stored_shape = first.dtype, first.shape[1:]
        self.shape = (len(values), *fitting_shape(self._stored_shape, stated))

    def __getitem__(self, rows: slice) -> Array:
        values = self._converted(self._values[rows])
        if values.shape[1:] != self._stored_shape:
            raise self._unfit("has rows of varying length")
        return values.reshape(len(values), *self.shape[1:])

    def _converted(self, values: Any) -> Array:
        import pyarrow as pa

        values, shape = values.combine_chunks(), [len(values)]
        while not values.null_count and isinstance(values, pa.FixedSizeListArray | pa.ListArray):
            if isinstance(values, pa.FixedSizeListArray):
                sizes = [values.type.list_size]
            elif len(sizes := np.unique(np.diff(values.offsets)).tolist()) != 1:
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
        return DataError(f"{self._where} {fault}. Leave it out with --drop.")
