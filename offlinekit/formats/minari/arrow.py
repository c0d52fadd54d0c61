"""Episodes in arrow or parquet storage: a folder each, with a table of T+1 rows."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.core import limits, paths
from offlinekit.core.dtypes import as_text
from offlinekit.core.errors import DataError
from offlinekit.core.types import TEXT, Array, Json, Shape
from offlinekit.formats.episodic.protocol import Rows
from offlinekit.formats.minari import episode, layout
from offlinekit.formats.minari.description import as_array
from offlinekit.formats.minari.spaces import Declared
from offlinekit.formats.minari.tables import Column, Table
from offlinekit.storage.files import read_json
from offlinekit.storage.media.jpeg import JpegFrames, is_jpeg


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
        self._source, self._key, self._where = source, key, source.where(key)
        if not (files := source.tables(key)):
            raise DataError(f"{self._where} is missing. Copy or download the dataset again.")
        self._table = Table(files, source.storage, self._where)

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
            if member in self._table.schema.names and path not in self._source.absent:
                for found, way, field in self._walk(path, (), self._table.schema.field(member)):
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
        episode.require_members(self._table.schema.names, self._where)
        if type(steps := self._attributes.get("total_steps")) is int:
            episode.require_rows("observations", (self._table.rows,), steps, self._where)
        return max(0, self._table.rows - 1)

    def paths(self) -> list[str]:
        return list(self._leaves)

    def array(self, path: str) -> Rows:
        (way, field), root = self._leaves[path], paths.root_of(path)
        values = self._table.column(layout.MEMBERS[root])
        for index in way:
            values = values.flatten()[index]
        if root not in ("observations", "infos"):
            values = values[:-1]  # The last row is padding.
        stated, where = self._stated_shape(path, field), f"{self._where}: {path}"
        if values.type == "binary" and (stated or is_jpeg(values[0].as_py() or b"")):
            return JpegFrames(lambda rows: values[rows].to_pylist(), len(values), stated, where)
        return Column(values, stated, where)

    def _stated_shape(self, path: str, field: Any) -> Shape | None:
        if path in self._source.declared:
            return self._source.declared[path].row_shape
        stated = (field.metadata or {}).get(b"shape")
        return None if stated is None else tuple(int(n) for n in stated.split(b",") if n)

    def columns(self) -> dict[str, Array]:
        carried = {k: v for k, v in self._attributes.items() if k not in layout.COMPUTED}
        return episode.columns_of(dict(_flattened(carried, "")))


def _flattened(values: Json, prefix: str) -> Iterator[tuple[str, Array]]:
    for key, value in sorted(values.items()):
        name = prefix + paths.escape(as_text(key))
        if isinstance(value, dict) and name.count("/") < limits.MAX_NESTING:
            yield from _flattened(value, f"{name}/")
        elif value is not None:
            array = as_array(value)
            yield name, np.array(json.dumps(value), TEXT) if array is None else array
