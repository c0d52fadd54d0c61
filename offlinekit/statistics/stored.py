"""Statistics as a JSON file."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from offlinekit.core.dataset import Input
from offlinekit.core.description import Description, column_count, conflict
from offlinekit.core.edits import parse_transform
from offlinekit.core.errors import DataError, suggestion
from offlinekit.core.fields import Field
from offlinekit.core.transforms import Transform
from offlinekit.core.types import FloatArray, Json, PathLike
from offlinekit.statistics.per_column import FORMAT, FORMAT_VERSION, broadcastable, figure_shape
from offlinekit.storage.atomic import atomic_file
from offlinekit.storage.digests import digest_of_lines
from offlinekit.storage.files import InputFile, read_json


def write_json(content: Json, output: PathLike, inputs: Iterable[Input] = ()) -> None:
    with atomic_file(output, inputs) as path:
        path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")


@dataclass(frozen=True, eq=False)
class StoredStatistics:
    """The content of a statistics file, which is checked as its figures are asked for."""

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
        """Of the figures alone, so that it is the same whichever release wrote them."""
        figures = {key: value for key, value in self.content.items() if key != "describes"}
        return digest_of_lines([json.dumps(figures, sort_keys=True, default=np.ndarray.tolist)])

    def transforms(self, path: str) -> list[Transform] | None:
        """Return what had been done to a field when its figures were taken, if that is recorded."""
        stored = self._described(path, "transforms")
        try:
            return None if stored is None else [parse_transform(each) for each in stored]
        except (TypeError, ValueError) as error:
            raise self._refused(f"the transforms of {path} cannot be read") from error

    def _described(self, path: str, key: str) -> Any:
        try:
            return self.content.get("describes", {}).get(path, {}).get(key)
        except AttributeError as error:
            raise self._refused(f"what it says of {path} is not an object") from error

    def figure(self, path: str, name: str, field: Field) -> FloatArray:
        """Return one figure of a field, shaped to broadcast against its rows."""
        fields = self.content["fields"]
        if path not in fields:
            raise DataError(
                f"{self.name}: there are no figures for {path}. {suggestion(path, fields)}"
            )
        values, shape = self._numbers(fields[path], name, path), figure_shape(field)
        if values.shape != shape:
            raise DataError(
                f"{self.name}: {name} of {path} has shape {values.shape}, but the data needs "
                f"{shape}. Use statistics of data with the same fields."
            )
        self._require_same_columns(path, field)
        return broadcastable(values, field)

    def _require_same_columns(self, path: str, field: Field) -> None:
        names, units = (self._described(path, key) for key in ("names", "units"))
        theirs = Description(names=names, units=units)
        if theirs.misfit(field.row_shape, field.dtype):
            return
        if difference := conflict(theirs, field.description, column_count(field.row_shape)):
            raise DataError(
                f"{self.name}: its figures of {path} are of other columns than the data has: "
                f"{difference}. Use statistics of data with the same fields."
            )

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
