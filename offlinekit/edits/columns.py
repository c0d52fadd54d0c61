"""The edits that move columns and fields about, or change what columns hold."""

import dataclasses
import math
import re
from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from offlinekit.base.types import Array, Json, Shape
from offlinekit.edits import rotations
from offlinekit.edits.edit import (
    Arrays,
    Edit,
    Shapes,
    Transform,
    restored,
    side_by_side,
    taken_apart,
)
from offlinekit.fields import spaces
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import Form, Meaning, column_count, joined

_ROTATION_NAMES = {
    "euler": ["euler0", "euler1", "euler2"],
    "axis-angle": ["rx", "ry", "rz"],
    "quat-xyzw": ["qx", "qy", "qz", "qw"],
    "quat-wxyz": ["qw", "qx", "qy", "qz"],
    "6d": [f"rot6d_{i}" for i in range(6)],
}


@dataclass(frozen=True)
class Reshaping(Transform):
    """An edit that changes the columns of a field, whose rows had the shape `shape`."""

    shape: Shape

    @property
    @abstractmethod
    def old_columns(self) -> list[int | None]:
        """For each column of the result, the one that it was; or None if it is new."""

    def needs(self, wanted: Shapes) -> Shapes:
        return wanted | {self.field: self.shape}

    def on_real(self, mask: Array) -> Array:
        return self.apply(mask)

    def describe(self, *inputs: Field) -> Meaning:
        before = inputs[0].description
        meaning = before.of_columns(self.old_columns)
        if before.space is None:
            return meaning
        return replace(meaning, space=self._space(before.space))

    def _space(self, before: Json) -> Json:
        low, high = spaces.bounds(before, self.shape)
        return spaces.like([before], self.apply(low), self.apply(high))


@dataclass(frozen=True)
class Slice(Reshaping):
    """Keep some columns of the last axis. The inverse has NaN for those that were not kept."""

    type = "slice"

    columns: tuple[int, ...]

    @property
    def old_columns(self) -> list[int | None]:
        return list(self.columns)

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
class Rotate(Reshaping):
    """Write the rotation whose columns start at `first` in another form."""

    type = "rotation"

    first: int
    source: rotations.Form
    target: rotations.Form
    euler: str

    @property
    def _stop(self) -> int:
        return self.first + rotations.WIDTHS[self.source]

    @property
    def old_columns(self) -> list[int | None]:
        new = [None] * rotations.WIDTHS[self.target]
        return [*range(self.first), *new, *range(self._stop, self.shape[0])]

    def on_real(self, mask: Array) -> Array:
        # Padding is in the last columns, so a rotation is real if its last one is.
        return mask[:, [self._stop - 1 if old is None else old for old in self.old_columns]]

    def describe(self, *inputs: Field) -> Meaning:
        """`left_roll`, `left_pitch` and `left_yaw` become `left_rot6d_0` to `left_rot6d_5`."""
        before, meaning = inputs[0].description, super().describe(*inputs)
        count, width = len(self.old_columns), rotations.WIDTHS[self.target]
        made = slice(self.first, self.first + width)
        names = [meaning.name_of(column) for column in range(count)]
        units = [meaning.unit_of(column) for column in range(count)]
        if before.names:
            replaced = before.names[self.first : self._stop]
            stems = {re.sub(r"(rot6d_)?[^\W_]*$", "", name) for name in replaced}
            stem = stems.pop() if len(stems) == 1 else ""
            names[made] = [stem + name for name in _ROTATION_NAMES[self.target]]
        if width == 3 and before.units is not None:
            units[made] = ["rad"] * width
        axes = self.euler if "euler" in (self.source, self.target) else ""
        form = Form(self.target, before.form_of(self.first).motion, axes)
        meaning = meaning.with_forms(range(count)[made], form, count)
        return replace(meaning, names=tuple(names), units=tuple(units))

    def _space(self, before: Json) -> Json:
        width = rotations.WIDTHS[self.target]
        bound = np.full(width, np.pi if width == 3 else 1.0)
        low, high = spaces.bounds(before, self.shape)
        return spaces.box(
            np.concatenate([low[: self.first], -bound, low[self._stop :]]),
            np.concatenate([high[: self.first], bound, high[self._stop :]]),
        )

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
class Pad(Reshaping):
    """Add columns of zeros, up to `width`."""

    type = "pad"

    width: int

    @property
    def old_columns(self) -> list[int | None]:
        count = column_count(self.shape)
        return [*range(count), *[None] * (self.width - count)]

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

    def describe(self, *inputs: Field) -> Meaning:
        meaning, dtype = inputs[0].description, np.dtype(self.dtype)
        if meaning.space is None or (spaces.is_discrete(meaning.space) and dtype.kind in "iu"):
            return meaning
        ends = np.stack(spaces.bounds(meaning.space, inputs[0].row_shape))
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                ends = ends.astype(dtype)
        return replace(meaning, space=spaces.box(*ends))


@dataclass(frozen=True)
class Absorbing(Transform):
    """Observations gain the indicator column: a last one, which is 0 in every real state."""

    type = "absorb"

    field: str = dataclasses.field(default="observations", kw_only=True)
    style: str

    def apply(self, values: Array) -> Array:
        result = np.zeros((*values.shape[:-1], values.shape[-1] + 1), values.dtype)
        result[..., :-1] = values
        return result

    def invert(self, values: Array) -> Array:
        return values[..., :-1]

    def fits(self, row_shape: Shape) -> bool:
        return len(row_shape) == 1 and isinstance(self.style, str)

    def needs(self, wanted: Shapes) -> Shapes:
        (columns,) = wanted[self.field]
        return wanted | {self.field: (columns and columns - 1,)}

    def on_real(self, mask: Array) -> Array:
        return ~self.apply(~mask)

    def describe(self, *inputs: Field) -> Meaning:
        before, row_shape = inputs[0].description, inputs[0].row_shape
        meaning = before.of_columns([*range(row_shape[0]), None])
        if before.names:
            meaning = replace(meaning, names=(*before.names, "absorbing"))
        if before.space is None:
            return meaning
        # The absorbing state is 0 in every other column.
        low, high = spaces.bounds(before.space, row_shape)
        space = spaces.box(np.append(low.clip(max=0), 0), np.append(high.clip(min=0), 1))
        return replace(meaning, space=space)

    def to_json(self) -> Json:
        return {key: value for key, value in super().to_json().items() if key != "field"}


@dataclass(frozen=True)
class Join(Edit):
    """Flatten the `parts`, which had these row shapes and dtypes, and put them side by side."""

    type = "join"

    parts: tuple[str, ...]
    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.parts

    @property
    def starts(self) -> list[int]:
        """The column at which each part starts, and then the number of columns."""
        return list(accumulate(map(math.prod, self.shapes), initial=0))

    def needs(self, wanted: Shapes) -> Shapes:
        others = {path: shape for path, shape in wanted.items() if path != self.field}
        return others | dict(zip(self.parts, self.shapes, strict=True))

    def forward(self, arrays: Arrays, leading: Shape) -> Arrays:
        parts = [arrays[path] for path in self.parts]
        axes = parts[0].ndim - len(self.shapes[0])
        return arrays | {self.field: side_by_side(*parts, leading=axes)}

    def backward(self, arrays: Arrays) -> Arrays:
        result = dict(arrays)
        parts = taken_apart(result.pop(self.field), self.shapes)
        return result | dict(zip(self.parts, map(restored, parts, self.dtypes), strict=True))

    def describe(self, *inputs: Field) -> Meaning:
        """Where parts share a column name, each has its own before it: `left.x` and `right.x`.

        If any part has names or units, those with no names get them from their paths: `gripper`,
        `joints.0`.
        """
        stated = [field.description for field in inputs]
        uses = Counter(name for meaning in stated for name in set(meaning.names or ()))
        is_labelled = any(meaning.names or meaning.units for meaning in stated)
        parts = []
        for path, meaning, shape in zip(self.parts, stated, self.shapes, strict=True):
            own, names = path.partition("/")[2].replace("/", ".") or path, meaning.names
            if names and any(name and uses[name] > 1 for name in names):
                names = tuple(name and f"{own}.{name}" for name in names)
            elif not names and is_labelled and len(shape) < 2:
                count = column_count(shape)
                names = tuple(f"{own}.{i}" for i in range(count)) if count > 1 else (own,)
            parts.append((replace(meaning, names=names), shape))
        return joined(parts)


@dataclass(frozen=True)
class Rename(Edit):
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

    def forward(self, arrays: Arrays, leading: Shape) -> Arrays:
        pairs = zip(self.old, self.new, strict=True)
        return arrays | {new: arrays[old] for old, new in pairs if old in arrays}

    def backward(self, arrays: Arrays) -> Arrays:
        was = dict(zip(self.new, self.old, strict=True))
        return {was.get(path, path): values for path, values in arrays.items()}


@dataclass(frozen=True)
class Fill(Edit):
    """Add a field that the source lacks, with one `value` in every row, such as a black camera."""

    type = "fill"

    shape: Shape
    dtype: str
    # One number for the whole row, or the row's own in a flat list.
    value: tuple[float, ...]

    def needs(self, wanted: Shapes) -> Shapes:
        return {path: shape for path, shape in wanted.items() if path != self.field}

    def forward(self, arrays: Arrays, leading: Shape) -> Arrays:
        row = np.reshape(self.value, self.shape if len(self.value) == math.prod(self.shape) else ())
        return arrays | {self.field: np.full((*leading, *self.shape), row, self.dtype)}

    def backward(self, arrays: Arrays) -> Arrays:
        return {path: values for path, values in arrays.items() if path != self.field}


@dataclass(frozen=True)
class Relative(Edit):
    """action - state on some columns: a target becomes an offset from where the robot is.

    Attributes:
        columns: The columns of `field` that change.
        state: The field to subtract. If it is `field` itself, that means its previous row.
        state_columns: The column of the state for each of `columns`.
        state_shape: The shape of the state's rows.
        angles: Those of `columns` whose differences are wrapped to between -pi and pi.
        per_step: Whether each action has a state of its own. If not, a chunk of actions shares
            the state at its first step.
        width: The number of columns of `field`, if it is known.
    """

    type = "relative"

    columns: tuple[int, ...]
    state: str
    state_columns: tuple[int, ...]
    state_shape: tuple[int | None, ...] = (None,)
    angles: tuple[int, ...] = ()
    per_step: bool = False
    width: int | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.field, self.state

    def needs(self, wanted: Shapes) -> Shapes:
        return wanted | {self.state: self.state_shape}

    def describe(self, *inputs: Field) -> Meaning:
        form = Form(motion="per-step" if self.state == self.field else "from-state")
        meaning = inputs[0].description.with_forms(self.columns, form, inputs[0].row_shape[0])
        return replace(meaning, space=None)

    def subtract(self, values: Array, state: Array) -> Array:
        """Return `values`, which have a last axis of columns, less the state, which broadcasts."""
        return self._combined(values, state, -1)

    def add(self, values: Array, state: Array) -> Array:
        return self._combined(values, state, 1)

    def _combined(self, values: Array, state: Array, sign: int) -> Array:
        state = state if self.state_shape else state[..., None]
        # Adding -0.0 changes no number, not even the sign of a zero.
        shifts = np.full((*state.shape[:-1], values.shape[-1]), -0.0)
        shifts[..., list(self.columns)] = sign * state[..., list(self.state_columns)].astype("f8")
        result = values.astype(np.float64)
        result += shifts
        result[..., list(self.angles)] = rotations.wrapped(result[..., list(self.angles)])
        return result.astype(_floats(values), copy=False)

    def forward(self, arrays: Arrays, leading: Shape) -> Arrays:
        if self.state == self.field:
            raise ValueError(f"{self.field} is a difference from the step before")
        return arrays | {self.field: self.subtract(arrays[self.field], arrays[self.state])}

    def backward(self, arrays: Arrays) -> Arrays:
        raise ValueError(f"{self.field} is relative to {self.state}: use `add`")


def _floats(values: Array) -> np.dtype[np.floating]:
    return values.dtype if values.dtype.kind == "f" else np.dtype(np.float64)
