"""Statistics as a JSON file."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from offlinekit.core.dataset import Input
from offlinekit.core.errors import DataError, suggestion
from offlinekit.core.fields import Field, channel_axis
from offlinekit.core.types import FloatArray, Json, PathLike
from offlinekit.statistics.per_column import FORMAT, FORMAT_VERSION, broadcastable
from offlinekit.storage.atomic import atomic_file
from offlinekit.storage.digests import digest_of_lines
from offlinekit.storage.files import InputFile, read_json


def write_json(content: Json, output: PathLike, inputs: Iterable[Input] = ()) -> None:
    with atomic_file(output, inputs) as path:
        path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")


@dataclass(frozen=True, eq=False)
class StoredStatistics:
    content: Mapping[str, Any]
    name: str
    inputs: tuple[Input, ...] = ()

    @classmethod
    def of(cls, source: "PathLike | Mapping[str, Any] | StoredStatistics") -> "StoredStatistics":
        if isinstance(source, StoredStatistics):
            return source
        if isinstance(source, Mapping):
            return cls(source, "the statistics")
        return cls(read_json(source), os.fspath(source), (InputFile(source),))

    def __post_init__(self) -> None:
        content: Any = self.content
        if not isinstance(content, Mapping) or content.get("format") != FORMAT:
            raise self._refused("this is not in offlinekit's own layout of statistics")
        version = content.get("format_version")
        if not isinstance(version, int | float) or not isinstance(content.get("fields"), Mapping):
            raise self._refused("format_version or fields is missing")
        if version > FORMAT_VERSION:
            raise DataError(
                f"{self.name}: this is statistics version {version}, and this offlinekit reads up "
                f"to version {FORMAT_VERSION}. Upgrade offlinekit to read it."
            )

    def _refused(self, fault: str) -> DataError:
        return DataError(f"{self.name}: {fault}. Make the file with: offlinekit stats IN -o FILE")

    @property
    def digest(self) -> str:
        return digest_of_lines(
            [json.dumps(self.content, sort_keys=True, default=np.ndarray.tolist)]
        )

    def figure(self, path: str, name: str, field: Field) -> FloatArray:
        """Return one figure of a field, shaped to broadcast against its rows."""
        fields = self.content["fields"]
        if path not in fields:
            raise DataError(
                f"{self.name}: there are no figures for {path}. {suggestion(path, fields)}"
            )
        values = self._numbers(fields[path], name, path)
        axis = channel_axis(field.row_shape, field.dtype)
        shape = (field.row_shape or (1,)) if axis is None else ((*field.row_shape, 1)[axis],)
        if values.shape != shape:
            raise DataError(
                f"{self.name}: {name} of {path} has shape {values.shape}, but the data needs "
                f"{shape}. Use statistics of data with the same fields."
            )
        return broadcastable(values, field)

    def of_returns(self, name: str) -> FloatArray:
        return self._numbers(self.content.get("returns"), name, "returns")[:1].reshape(())

    def _numbers(self, figures: Any, name: str, path: str) -> FloatArray:
        try:
            values = np.array(figures[name], np.float64, ndmin=1)
        except (KeyError, TypeError, ValueError):
            values = np.empty(0)
        if values.size == 0:
            raise self._refused(f"{name} of {path} is missing, or is not a list of numbers")
        return values
