"""Statistics as a JSON file.

Statistics in the layouts in which openpi, OpenVLA and Octo load them.

These trainers know of one vector of actions and one of state, so groups are joined in order.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, suggestion
from offlinekit.base.types import BoolArray, FloatArray, IndexArray, Json, PathLike, strict_json
from offlinekit.dataset.dataset import Dataset, Input
from offlinekit.edits.columns import Relative
from offlinekit.edits.edit import Transform, side_by_side
from offlinekit.edits.log import parse_transform
from offlinekit.fields import views
from offlinekit.fields.field import Field, joined_description
from offlinekit.fields.meaning import Meaning, column_count, conflict
from offlinekit.measure.chunks import chunk_rows
from offlinekit.measure.columns import (
    FORMAT,
    FORMAT_VERSION,
    broadcastable,
    figure_shape,
    figures_of,
    warn_of_bad_values,
)
from offlinekit.storage.inputs import InputFile, digest_of_lines, read_json
from offlinekit.storage.outputs import atomic_file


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
        theirs = Meaning(names=names, units=units)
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


_STATE = "observations/state"
_RANGE = ("mean", "std", "min", "max")


def openpi(
    dataset: Dataset, starts: IndexArray, horizon: int, relative: Sequence[Relative]
) -> Json:
    """Return `norm_stats.json`: of the state at each start, and of every row of every chunk."""
    chunks = [
        chunk_rows(dataset, path, starts, range(horizon), [r for r in relative if r.field == path])
        for path in _action_paths(dataset)
    ]
    vectors = {"actions": _vector(chunks)}
    if (state := _state(dataset)) is not None:
        vectors = {"state": views.take(state, starts)} | vectors
    names = {name: name for name in ("mean", "std", "q01", "q99")}
    return {
        "norm_stats": {key: _figures(dataset, key, rows, names) for key, rows in vectors.items()}
    }


def openvla(dataset: Dataset, is_normalized: BoolArray) -> Json:
    """Return one dataset's entry in `dataset_statistics.json`."""
    entry = _entry(dataset, {"q01": "q01", "q99": "q99"})
    entry["action"]["mask"] = is_normalized.tolist()
    return entry


def octo(dataset: Dataset) -> Json:
    """Return what Octo takes as `dataset_statistics`. It calls the quantiles p01 and p99."""
    return _entry(dataset, {"p01": "q01", "p99": "q99"})


def action_vector(dataset: Dataset) -> Field:
    return _vector([dataset[path] for path in _action_paths(dataset)])


def _entry(dataset: Dataset, quantiles: Mapping[str, str]) -> Json:
    actions, state = action_vector(dataset), _state(dataset)
    # OpenVLA takes zeros in the shape of the actions where there is no state.
    state = views.Constant(actions.shape, 0, np.float32) if state is None else state
    names = {name: name for name in _RANGE} | dict(quantiles)
    return {
        "action": _figures(dataset, "actions", actions, names),
        "proprio": _figures(dataset, "the state", state, names),
        "num_transitions": dataset.steps,
        "num_trajectories": dataset.episodes,
    }


def _action_paths(dataset: Dataset) -> list[str]:
    if dataset.manifest.absorbing_style:
        raise DataError(
            f"{dataset.name}: this --layout is for trainers that know no absorbing states. Give "
            "the data as it was before `absorb`."
        )
    if found := [path for path in dataset.paths("actions") if dataset[path].is_numeric]:
        return found
    raise DataError(f"{dataset.name}: there are no actions, which this --layout needs.")


def _state(dataset: Dataset) -> Field | None:
    """Return `observations/state`, or else all the observations but images and text."""
    paths = dataset.paths(_STATE) or dataset.paths("observations")
    parts = [dataset[path] for path in paths if dataset[path].kind in ("float", "integer", "bool")]
    return _vector(parts) if parts else None


def _vector(parts: list[Field]) -> Field:
    return views.Mapped(side_by_side, *parts, description=joined_description(parts))


def _figures(dataset: Dataset, label: str, rows: Field, names: Mapping[str, str]) -> Json:
    """`names` maps the trainer's name for each figure to ours."""
    figures = figures_of(rows)
    warn_of_bad_values(dataset.name, label, rows, figures)
    result: Json = strict_json({theirs: figures[ours] for theirs, ours in names.items()})
    return result
