"""Statistics as files: our own, and the layouts in which openpi, OpenVLA and Octo load them.

Those trainers know of one vector of actions and one of state, so groups are joined in order.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, Setting, suggestion
from offlinekit.base.types import (
    BoolArray,
    FloatArray,
    IndexArray,
    Json,
    PathLike,
    Shape,
    strict_json,
)
from offlinekit.dataset.change import real_values
from offlinekit.dataset.dataset import Dataset, Input, Variable
from offlinekit.edits.columns import Relative
from offlinekit.edits.edit import Transform, side_by_side
from offlinekit.edits.log import parse_transform
from offlinekit.fields import views
from offlinekit.fields.field import Field, joined_description
from offlinekit.fields.meaning import UNSTATED, Form, Meaning, column_count, conflict
from offlinekit.measure.chunks import chunk_figures
from offlinekit.measure.columns import (
    FORMAT,
    FORMAT_VERSION,
    Figures,
    broadcastable,
    figure_shape,
    figures_of,
    is_all_padding,
    warn_of_bad_values,
)
from offlinekit.storage.inputs import InputFile, digest_of_lines, read_json
from offlinekit.storage.outputs import atomic_file

_BESIDE_FIGURES = ("describes", "history", "tags", "digest")


def write_json(content: Json, output: PathLike, inputs: Iterable[Input] = ()) -> None:
    with atomic_file(output, inputs, "a statistics file", _is_statistics) as path:
        path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")


def _is_statistics(path: Path) -> bool:
    """Whether a file starts as statistics in our own layout do."""
    with open(path, "rb") as file:
        return f'"format": "{FORMAT}"'.encode() in file.read(100)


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
        figures = {key: value for key, value in self.content.items() if key not in _BESIDE_FIGURES}
        return digest_of_lines([json.dumps(figures, sort_keys=True, default=np.ndarray.tolist)])

    def transforms(self, path: str) -> list[Transform] | None:
        """Return what had been done to a field when its figures were taken, if that is recorded."""
        stored = self._described(path, "transforms")
        try:
            return None if stored is None else [parse_transform(each) for each in stored]
        except (TypeError, ValueError) as error:
            raise self._refused(f"the transforms of {path} cannot be read") from error

    def meaning(self, path: str, field: Field) -> Meaning:
        """Return the names, units and forms of the columns behind the figures of a field."""
        names, units, forms = (self._described(path, key) for key in ("names", "units", "forms"))
        try:
            parsed = tuple(Form.parse(text) for text in forms or ())
        except (AttributeError, TypeError, ValueError) as error:
            raise self._refused(f"the forms of {path} cannot be read") from error
        meaning = Meaning(names=names, units=units, forms=parsed)
        return UNSTATED if meaning.misfit(field.row_shape, field.dtype) else meaning

    def differences(self, path: str) -> list[int] | None:
        """Return the columns that an edit had made differences of, if that is recorded."""
        columns = self._described(path, "differences")
        return columns if isinstance(columns, list) else None

    def _described(self, path: str, key: str) -> Any:
        try:
            return self.content.get("describes", {}).get(path, {}).get(key)
        except AttributeError as error:
            raise self._refused(f"what it says of {path} is not an object") from error

    def figure(self, path: str, name: str, field: Field) -> FloatArray:
        """Return one figure of a field, shaped to broadcast against its rows."""
        fields = self.content["fields"]
        if path not in fields:
            advice = suggestion(path, fields)
            if field.encoding:
                advice = "Take them with " + Setting("frames", True, stage="stats") + "."
            raise DataError(f"{self.name}: there are no figures for {path}. " + advice)
        values, shape = self._numbers(fields[path], name, path), figure_shape(field)
        if values.shape != shape:
            raise DataError(
                f"{self.name}: {name} of {path} has shape {values.shape}, but the data needs "
                f"{shape}. Use statistics of data with the same fields."
            )
        self._require_same_columns(path, field)
        # A column of nothing but padding counts as a constant 0.
        return broadcastable(np.where(self._is_padding(path, shape), 0.0, values), field)

    def _is_padding(self, path: str, shape: Shape) -> BoolArray:
        figures = self.content["fields"][path]
        counts = {key: np.asarray(figures.get(key)) for key in ("count", "nan", "inf")}
        if any(each.shape != shape or each.dtype.kind != "i" for each in counts.values()):
            return np.zeros(shape, bool)
        return is_all_padding(counts)

    def _require_same_columns(self, path: str, field: Field) -> None:
        count = column_count(field.row_shape)
        difference = conflict(self.meaning(path, field), field.description, count)
        if difference:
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
    parts = []
    for path in _action_paths(dataset):
        own = [step for step in relative if step.field == path]
        parts.append(chunk_figures(dataset, path, starts, range(horizon), own))
        warn_of_bad_values(dataset.name, path, dataset[path], parts[-1])
    names = {name: name for name in ("mean", "std", "q01", "q99")}
    figures = {}
    state = _state(dataset)
    if state is not None:
        real = None if state.real is None else views.take(state.real, starts)
        at_starts = Variable(views.take(state.rows, starts), real=real)
        figures["state"] = _figures(dataset, "state", at_starts, names)
    joined = {}
    for name in (*names, "count", "nan", "inf"):
        joined[name] = np.concatenate([part[name] for part in parts], axis=None)
    figures["actions"] = _renamed(joined, names)
    return {"norm_stats": figures}


def openvla(dataset: Dataset, is_normalized: BoolArray) -> Json:
    """Return one dataset's entry in `dataset_statistics.json`."""
    entry = _entry(dataset, {"q01": "q01", "q99": "q99"})
    entry["action"]["mask"] = is_normalized.tolist()
    return entry


def octo(dataset: Dataset) -> Json:
    """Return what Octo takes as `dataset_statistics`. It calls the quantiles p01 and p99."""
    return _entry(dataset, {"p01": "q01", "p99": "q99"})


def action_vector(dataset: Dataset) -> Field:
    return _actions(dataset).rows


def _actions(dataset: Dataset) -> Variable:
    return _vector([dataset.variable(path) for path in _action_paths(dataset)])


def _entry(dataset: Dataset, quantiles: Mapping[str, str]) -> Json:
    actions = _actions(dataset)
    # OpenVLA takes zeros in the shape of the actions where there is no state.
    state = _state(dataset) or Variable(views.Constant(actions.rows.shape, 0, np.float32))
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
            "{name}: this {layout} is for trainers that know no absorbing states. Give the data "
            "as it was before `absorb`.",
            name=dataset.name,
            layout=Setting("layout"),
        )
    found = [path for path in dataset.paths("actions") if dataset[path].is_numeric]
    if not found:
        raise DataError(
            "{name}: there are no actions, which this {layout} needs.",
            name=dataset.name,
            layout=Setting("layout"),
        )
    return found


def _state(dataset: Dataset) -> Variable | None:
    """Return `observations/state`, or else all the observations but images and text."""
    parts = map(dataset.variable, dataset.paths(_STATE) or dataset.paths("observations"))
    numbers = [part for part in parts if part.rows.kind in ("float", "integer", "bool")]
    return _vector(numbers) if numbers else None


def _vector(parts: list[Variable]) -> Variable:
    fields = [part.rows for part in parts]
    rows = views.Mapped(side_by_side, *fields, description=joined_description(fields))
    if all(part.real is None for part in parts):
        return Variable(rows)
    return Variable(rows, real=views.Mapped(side_by_side, *map(real_values, parts)))


def _figures(dataset: Dataset, label: str, vector: Variable, names: Mapping[str, str]) -> Json:
    figures = figures_of(vector.rows, real=vector.real)
    warn_of_bad_values(dataset.name, label, vector.rows, figures)
    return _renamed(figures, names)


def _renamed(figures: Figures, names: Mapping[str, str]) -> Json:
    """`names` maps the trainer's name for each figure to ours."""
    # Trainers need a number for every column, and take 0 for those that they pad themselves.
    is_padding = is_all_padding(figures)
    filled = {theirs: np.where(is_padding, 0.0, figures[ours]) for theirs, ours in names.items()}
    result: Json = strict_json(filled)
    return result
