"""Everything that was done to a source's raw fields, in order, so that a robot can be driven.

A manifest has two records. Its `transforms` describe fields as they now stand: after a slice or a
join, their numbers are rewritten to fit. Each source's `edits` are never rewritten. They are those
same transforms as they were applied, with the steps of this module between them, and lead from what
the source's robot reports and takes to what the file holds.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from offlinekit.base.types import Array, Json, Shape
from offlinekit.dataset import history
from offlinekit.edits import edit as transforms
from offlinekit.edits import rotations
from offlinekit.edits.edit import (
    Absorbing,
    Affine,
    Arrays,
    Clip,
    Linear,
    PerSource,
    Shapes,
    Step,
    Transform,
    restored,
    side_by_side,
)
from offlinekit.edits.pictures import Crop, Flip, Resize, SwapRedBlue
from offlinekit.fields import paths

# The options that move or replace values in a way that a manifest's `transforms` do not record.
_MOVES = {
    "edit": ("slice", "delta", "rotation", "rot6d", "join", "rename", "pad"),
    "derive": ("attach", "compute"),
    "apply": ("made",),
}


@dataclass(frozen=True)
class _Reshaping(Transform):
    """A step that changes the shape of a field's rows, which was `shape`."""

    shape: Shape

    def needs(self, wanted: Shapes) -> Shapes:
        return wanted | {self.field: self.shape}


@dataclass(frozen=True)
class Slice(_Reshaping):
    """Keep some columns of the last axis. The inverse has NaN for those that were not kept."""

    type = "slice"

    columns: tuple[int, ...]

    @property
    def is_lossy(self) -> bool:
        return len({*self.columns}) < self.shape[-1]

    def apply(self, values: Array) -> Array:
        return values[..., list(self.columns)]

    def invert(self, values: Array) -> Array:
        shape = (*values.shape[:-1], self.shape[-1])
        if self.is_lossy:
            result = np.full(shape, np.nan, np.result_type(values.dtype, np.float32))
        else:
            result = np.empty(shape, values.dtype)
        result[..., list(self.columns)] = values
        return result


@dataclass(frozen=True)
class Rotate(_Reshaping):
    """Write the rotation whose columns start at `first` in another form."""

    type = "rotation"

    first: int
    source: rotations.Form
    target: rotations.Form
    euler: str

    def apply(self, values: Array) -> Array:
        return self._converted(values, self.source, self.target)

    def invert(self, values: Array) -> Array:
        return self._converted(values, self.target, self.source)

    def _converted(self, values: Array, source: rotations.Form, target: rotations.Form) -> Array:
        before, rotation, after = np.split(
            values, [self.first, self.first + rotations.WIDTHS[source]], axis=-1
        )
        parts = [before, rotations.converted(rotation, source, target, self.euler), after]
        return np.concatenate(parts, axis=-1, dtype=_floats(values))


@dataclass(frozen=True)
class Pad(_Reshaping):
    """Add columns of zeros, up to `width`."""

    type = "pad"

    width: int

    def apply(self, values: Array) -> Array:
        rows = values if self.shape else values[..., None]
        result = np.zeros((*rows.shape[:-1], self.width), rows.dtype)
        result[..., : rows.shape[-1]] = rows
        return result

    def invert(self, values: Array) -> Array:
        return values[..., : self.shape[-1]] if self.shape else values[..., 0]


@dataclass(frozen=True)
class Cast(Transform):
    """Change the dtype. Live values are rounded, where the stage refuses any that would change."""

    type = "cast"

    was: str
    dtype: str

    def apply(self, values: Array) -> Array:
        is_float = np.dtype(self.dtype).kind == "f"
        return values.astype(self.dtype) if is_float else restored(values, self.dtype)

    def invert(self, values: Array) -> Array:
        return restored(values, self.was)


@dataclass(frozen=True)
class Join(Step):
    """Flatten the `parts`, which had these row shapes and dtypes, and put them side by side."""

    type = "join"

    parts: tuple[str, ...]
    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.parts

    def needs(self, wanted: Shapes) -> Shapes:
        others = {path: shape for path, shape in wanted.items() if path != self.field}
        return others | dict(zip(self.parts, self.shapes, strict=True))

    def replay(self, arrays: Arrays, leading: Shape) -> Arrays:
        parts = [arrays[path] for path in self.parts]
        axes = parts[0].ndim - len(self.shapes[0])
        return arrays | {self.field: side_by_side(*parts, leading=axes)}

    def undo(self, arrays: Arrays) -> Arrays:
        result = dict(arrays)
        parts = transforms.taken_apart(result.pop(self.field), self.shapes)
        return result | dict(zip(self.parts, map(restored, parts, self.dtypes), strict=True))


@dataclass(frozen=True)
class Rename(Step):
    """Give fields new names, all at once, so that two can swap. `field` is not used."""

    type = "rename"

    old: tuple[str, ...]
    new: tuple[str, ...]

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.old

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.new

    def needs(self, wanted: Shapes) -> Shapes:
        was = dict(zip(self.new, self.old, strict=True))
        return {was.get(path, path): shape for path, shape in wanted.items()}

    def replay(self, arrays: Arrays, leading: Shape) -> Arrays:
        pairs = zip(self.old, self.new, strict=True)
        return arrays | {new: arrays[old] for old, new in pairs if old in arrays}

    def undo(self, arrays: Arrays) -> Arrays:
        was = dict(zip(self.new, self.old, strict=True))
        return {was.get(path, path): values for path, values in arrays.items()}


@dataclass(frozen=True)
class Fill(Step):
    """Add a field that the source lacks, with one `value` in every row, such as a black camera."""

    type = "fill"

    shape: Shape
    dtype: str
    # One number for the whole row, or the row's own in a flat list.
    value: tuple[float, ...]

    def needs(self, wanted: Shapes) -> Shapes:
        return {path: shape for path, shape in wanted.items() if path != self.field}

    def replay(self, arrays: Arrays, leading: Shape) -> Arrays:
        row = np.reshape(self.value, self.shape if len(self.value) == math.prod(self.shape) else ())
        return arrays | {self.field: np.full((*leading, *self.shape), row, self.dtype)}

    def undo(self, arrays: Arrays) -> Arrays:
        return {path: values for path, values in arrays.items() if path != self.field}


@dataclass(frozen=True)
class Relative(Step):
    """action - state on some columns: a target becomes an offset from where the robot is.

    Attributes:
        columns: The columns of `field` that change.
        state: The field to subtract. If it is `field` itself, that means its previous row.
        state_columns: The column of the state for each of `columns`.
        state_shape: The shape of the state's rows.
        angles: Those of `columns` whose differences are wrapped to between -pi and pi.
        per_step: Whether each action has a state of its own. If not, a chunk of actions shares
            the state at its first step.
    """

    type = "relative"

    columns: tuple[int, ...]
    state: str
    state_columns: tuple[int, ...]
    state_shape: tuple[int | None, ...] = (None,)
    angles: tuple[int, ...] = ()
    per_step: bool = False

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.field, self.state

    def needs(self, wanted: Shapes) -> Shapes:
        return wanted | {self.state: self.state_shape}

    def subtract(self, values: Array, state: Array) -> Array:
        """Return `values`, which have a last axis of columns, less the state, which broadcasts."""
        return self._combined(values, state, -1)

    def add(self, values: Array, state: Array) -> Array:
        return self._combined(values, state, 1)

    def _combined(self, values: Array, state: Array, sign: int) -> Array:
        state = state if self.state_shape else state[..., None]
        result = values.astype(np.float64)
        result[..., list(self.columns)] += sign * state[..., list(self.state_columns)].astype("f8")
        result[..., list(self.angles)] = rotations.wrapped(result[..., list(self.angles)])
        return result.astype(_floats(values), copy=False)

    def replay(self, arrays: Arrays, leading: Shape) -> Arrays:
        if self.state == self.field:
            raise ValueError(f"{self.field} is a difference from the step before")
        return arrays | {self.field: self.subtract(arrays[self.field], arrays[self.state])}

    def undo(self, arrays: Arrays) -> Arrays:
        raise ValueError(f"{self.field} is relative to {self.state}: use `add`")


@dataclass(frozen=True)
class Unrecorded(Step):
    """A change that cannot be replayed, by `cause`. If `field` is "", it may be to any field."""

    type = "unrecorded"

    cause: str

    @property
    def fault(self) -> str:
        return f"{self.field or 'its data'} was changed by {self.cause}"

    def concerns(self, fields: Iterable[str]) -> bool:
        return not self.field or super().concerns(fields)

    def replay(self, arrays: Arrays, leading: Shape) -> Arrays:
        return self.undo(arrays)

    def undo(self, arrays: Arrays) -> Arrays:
        raise ValueError(self.fault)


_TRANSFORMS: dict[str, type[Transform]] = {
    kind.type: kind for kind in (Affine, Absorbing, PerSource, Crop, Flip, SwapRedBlue, Resize)
}
_OTHER_STEPS: dict[str, type[Step]] = {
    kind.type: kind for kind in (Slice, Rotate, Pad, Cast, Join, Rename, Fill, Relative, Unrecorded)
}


def _floats(values: Array) -> np.dtype[np.floating]:
    return values.dtype if values.dtype.kind == "f" else np.dtype(np.float64)


def parse_transform(stored: Json) -> Transform:
    """Return the transform that a manifest stores, or raise ValueError."""
    try:
        kind = _TRANSFORMS[stored["type"]]
        if kind is Affine and "times" in stored:
            kind = Linear
        elif kind is Affine and stored["method"] == "clip":
            kind = Clip
        return kind.from_json(stored)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"a transform is incomplete or unknown: {stored!s:.80}") from error


def parse_step(stored: Json) -> Step:
    """Return the step that a manifest stores. One from a later release cannot be replayed."""
    if stored["type"] in _TRANSFORMS:
        return parse_transform(stored)
    if stored["type"] in _OTHER_STEPS:
        return _OTHER_STEPS[stored["type"]].from_json(stored)
    return Unrecorded("", f"a later release of offlinekit ({stored['type']})")


def moves(entries: history.History) -> dict[str, list[str]]:
    """Return, by stage, the options that moved or replaced observations or actions."""
    found: dict[str, set[str]] = {}
    for entry in history.entries(entries):
        for option in _MOVES.get(entry["stage"], ()):
            given = entry["options"].get(option, ())
            pairs = given if isinstance(given, dict) else dict.fromkeys(given, "")
            for name, value in pairs.items():
                keeps_all = option == "slice" and value == ":"
                touched = (name, value) if option == "rename" else (name,)
                if not keeps_all and any(map(_may_reach_a_policy, touched)):
                    found.setdefault(entry["stage"], set()).add(option)
    return {stage: sorted(options) for stage, options in found.items()}


def _may_reach_a_policy(pattern: str) -> bool:
    root = paths.root_of(pattern)
    return any(
        fnmatchcase(name, root) or root.startswith(f"{name}[")
        for name in ("observations", "actions")
    )


def _presumed(entries: history.History, recorded: Sequence[Transform]) -> tuple[Step, ...]:
    """Return the edits of a file that stores none: its transforms, if those can be all there is."""
    inputs = (each for entry in entries for each in entry.get("inputs", ()))
    edited_inputs = (options for each in inputs for options in history.options_of(each, "edit"))
    if moves(entries) or any(each.keys() & {"scale", "shift", "clip"} for each in edited_inputs):
        return (Unrecorded("", "a release of offlinekit that did not record its edits"),)
    return tuple(recorded)


def to_json(
    edits: Sequence[Sequence[Step]], entries: history.History, recorded: Sequence[Transform]
) -> list[Json] | None:
    """Return the stored form of each source's edits, or None if the transforms say it all."""

    def by_field(steps: Sequence[Step]) -> list[Step]:
        return sorted(steps, key=lambda step: step.field)

    # Sources that went through the same stages hold the very same steps.
    distinct = {tuple(map(id, steps)): steps for steps in edits}
    presumed = by_field(_presumed(entries, recorded))
    if all(by_field(steps) == presumed for steps in distinct.values()):
        return None
    stored = {key: [step.to_json() for step in steps] for key, steps in distinct.items()}
    texts = {key: json.dumps(steps, default=lambda x: x.tolist()) for key, steps in stored.items()}
    groups: dict[str, Json] = {}
    for number, steps in enumerate(edits):
        key = tuple(map(id, steps))
        groups.setdefault(texts[key], {"sources": [], "steps": stored[key]})["sources"].append(
            number
        )
    return list(groups.values())


def from_json(
    stored: list[Json] | None, sources: int, entries: history.History, recorded: Sequence[Transform]
) -> list[tuple[Step, ...]]:
    """Return each source's edits."""
    if stored is None:
        return [_presumed(entries, recorded)] * sources
    by_source: dict[int, tuple[Step, ...]] = {}
    for group in stored:
        by_source |= dict.fromkeys(group["sources"], tuple(map(parse_step, group["steps"])))
    return [by_source[number] for number in range(sources)]
