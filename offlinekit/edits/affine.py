"""The edits that shift, scale and clip: normalizations, and the arithmetic of `edit`."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from offlinekit.base.types import Array, FloatArray, Json, Shape
from offlinekit.edits.edit import Transform, restored, side_by_side
from offlinekit.fields import spaces
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import Meaning, column_count

# Few enough to stay in the processor's cache, and enough that threads seldom trade the GIL.
_TILE_VALUES = 1 << 16

SomeTransform = TypeVar("SomeTransform", bound=Transform)


@dataclass(frozen=True, eq=False)
class Affine(Transform):
    """`clip((x - offset) / scale)`, computed in float64.

    The numbers broadcast against one row of the field, less any indicator column.
    """

    type = "normalize"

    method: str
    offset: FloatArray
    scale: FloatArray
    eps: float = 0.0
    clip: tuple[FloatArray, FloatArray] | None = None
    # Set for actions that were integers, which an environment must get back as such.
    integers: str | None = dataclasses.field(default=None, kw_only=True)

    @property
    def is_edit(self) -> bool:
        return self.method in ("scale", "clip")

    @property
    def numbers(self) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        """The offset, the scale, and the low and high bounds, which are infinite with no clip."""
        low, high = self.clip or (np.array(-np.inf), np.array(np.inf))
        return self.offset, self.scale, low, high

    def apply(self, values: Array) -> Array:
        row_shape = np.broadcast_shapes(self.offset.shape, self.scale.shape)
        if values.size >= _TILE_VALUES and values.shape[1:] == row_shape:
            return self._apply_in_tiles(values)
        shifted = np.subtract(values, self.offset, dtype=np.float64)
        return np.asarray(self._clipped(shifted / self.scale), _float_dtype(values))

    def _apply_in_tiles(self, values: Array) -> Array:
        """NumPy is slow to broadcast along short rows, so the numbers are repeated down a tile."""
        rows = _TILE_VALUES // values[0].size + 1
        offset, scale, work = np.empty((3, rows, *values.shape[1:]))
        offset[:], scale[:] = self.offset, self.scale
        result = np.empty(values.shape, _float_dtype(values))
        for start in range(0, len(values), rows):
            tile = work[: len(values) - start]
            tile[:] = values[start : start + rows]
            tile -= offset[: len(tile)]
            tile /= scale[: len(tile)]
            result[start : start + rows] = self._clipped(tile)
        return result

    def _clipped(self, values: Array) -> Array:
        return values if self.clip is None else values.clip(*self.clip)

    def invert(self, values: Array) -> Array:
        result = np.multiply(values, self.scale, dtype=np.float64) + self.offset
        if self.integers is None:
            return np.asarray(result, _float_dtype(values))
        return restored(result, self.integers)

    def inverse(self) -> "Affine":
        """Return a transform that does what `invert` does."""
        return Affine(self.field, "inverse", -self.offset / self.scale, 1 / self.scale)

    def of_columns(self, move: Callable[[Array, float], Array]) -> Self:
        """Return this transform for a field whose columns have moved.

        Args:
            move: Gets numbers, and the one that a new column has, and moves them as the columns.
        """
        unchanged = (0.0, 1.0, -np.inf, np.inf)
        offset, scale, low, high = map(move, self.numbers, unchanged)
        return replace(self, offset=offset, scale=scale, clip=self.clip and (low, high))

    def moved_columns(self, row_shape: Shape) -> Array:
        """Per column of such rows: whether it is shifted or scaled."""
        is_moved = np.broadcast_to((self.offset != 0) | (self.scale != 1), row_shape)
        return np.asarray(is_moved.reshape(-1, column_count(row_shape)).any(axis=0))

    def describe(self, *inputs: Field) -> Meaning:
        return _rescaled(inputs[0], self, self.apply)

    def fits(self, row_shape: Shape) -> bool:
        return _common_shape(row_shape, *map(np.shape, self.numbers)) == row_shape

    def __eq__(self, other: object) -> bool:
        """One number equals the same number given for each column."""
        if not isinstance(other, Affine):
            return False
        same_recipe = (self.field, self.method, self.eps) == (other.field, other.method, other.eps)
        return same_recipe and all(
            _common_shape(mine.shape, theirs.shape) is not None and (mine == theirs).all()
            for mine, theirs in zip(self.numbers, other.numbers, strict=True)
        )

    def __hash__(self) -> int:
        return hash((self.field, self.method))

    def to_json(self) -> Json:
        stored = super().to_json()
        if self.integers is None:
            del stored["integers"]
        return stored

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        numbers = ("offset", "scale", *(("times", "plus") if cls is Linear else ()))
        members = stored | {key: np.array(stored[key], np.float64) for key in numbers}
        if stored.get("clip") is not None:
            # JSON has no infinity, so a side with no bound is null, which NumPy reads as NaN.
            low, high = (np.array(bound, np.float64) for bound in stored["clip"])
            members["clip"] = np.asarray(np.fmax(low, -np.inf)), np.asarray(np.fmin(high, np.inf))
        if stored.get("integers") is not None:
            np.iinfo(stored["integers"])  # Raises unless it names an integer dtype.
        return super().from_json(members)


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Affine):
    """`x * times + plus`. Its offset and scale say the same, but may round differently."""

    times: FloatArray
    plus: FloatArray

    @classmethod
    def of(cls, field: str, times: ArrayLike, plus: ArrayLike) -> Self:
        """`times` may be 0 only as one number for all the columns."""
        k, b = np.array(times, np.float64), np.array(plus, np.float64)
        if not k.any():
            # No offset and scale give a constant, but clipping to one value does.
            return cls(field, "clip", np.zeros(()), np.ones(()), clip=(b, b), times=k, plus=b)
        return cls(field, "scale", np.array(-b / k), np.array(1 / k), times=k, plus=b)

    def of_columns(self, move: Callable[[Array, float], Array]) -> Self:
        moved = super().of_columns(move)
        return replace(moved, times=move(self.times, 1.0), plus=move(self.plus, 0.0))

    def apply(self, values: Array) -> Array:
        result = np.multiply(values, self.times, dtype=np.float64) + self.plus
        return np.asarray(result, _float_dtype(values))


class Clip(Affine):
    """Clipping alone. Integers stay integers if the bounds are whole numbers."""

    @classmethod
    def of(cls, field: str, low: ArrayLike, high: ArrayLike) -> Self:
        return cls(field, "clip", np.zeros(()), np.ones(()), clip=(np.array(low), np.array(high)))

    def apply(self, values: Array) -> Array:
        *_, low, high = self.numbers
        if values.dtype.kind in "iu" and low.ndim == high.ndim == 0:
            limits = np.iinfo(values.dtype)
            least, most = max(float(low), limits.min), min(float(high), limits.max)
            if least <= most and least == int(least) and most == int(most):
                # By way of floats, large integers would be rounded.
                return np.asarray(values.clip(int(least), int(most)))
        return super().apply(values)


@dataclass(frozen=True)
class Undo(Transform):
    """`x * scale + offset`, by the numbers of the transform that is `undone`."""

    type = "undo"

    undone: Affine

    def apply(self, values: Array) -> Array:
        return self.undone.invert(values)

    def invert(self, values: Array) -> Array:
        return self.undone.apply(values)

    def describe(self, *inputs: Field) -> Meaning:
        # Bounds may be infinite, so they are not rounded to integers.
        return _rescaled(inputs[0], self.undone, replace(self.undone, integers=None).invert)

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        return super().from_json(stored | {"undone": parse_affine(stored["undone"])})


@dataclass(frozen=True)
class PerSource(Transform):
    """Stands for transforms that differ among a mixture's sources, whose own logs have them."""

    type = "per_source"

    @property
    def is_edit(self) -> bool:
        return False

    def apply(self, values: Array) -> Array:
        raise ValueError(f"{self.field} is normalized differently in each source")

    def invert(self, values: Array) -> Array:
        return self.apply(values)


def parse_affine(stored: Json) -> Affine:
    if "times" in stored:
        return Linear.from_json(stored)
    if stored["method"] == "clip":
        return Clip.from_json(stored)
    return Affine.from_json(stored)


def from_normalization(steps: Iterable[SomeTransform]) -> list[SomeTransform]:
    """Return one field's steps from its first normalization on, without the edits before it."""
    return list(dropwhile(lambda step: step.is_edit, steps))


def composed(steps: Iterable[Affine]) -> tuple[FloatArray, FloatArray]:
    """Return the one offset and scale that do what `steps` do in turn, clipping aside."""
    offset, scale = np.zeros(()), np.ones(())
    for step in steps:
        offset, scale = offset + scale * step.offset, scale * step.scale
    return offset, scale


def joint_affine(target: str, steps: Sequence[Affine | None], shapes: Sequence[Shape]) -> Affine:
    """Return one transform that does to each part's columns what its own does, if it has one."""
    unchanged = Affine(target, "", np.zeros(()), np.ones(()))
    by_part = [(step or unchanged).numbers for step in steps]
    offset, scale, low, high = (
        side_by_side(*map(np.broadcast_to, numbers, shapes), leading=0)
        for numbers in zip(*by_part, strict=True)
    )
    real = [step for step in steps if step]
    method, eps = real[0].method, real[0].eps
    if any((step.method, step.eps) != (method, eps) for step in real):
        method, eps = "scale" if all(step.is_edit for step in real) else "joined", 0.0
    clip = (low, high) if any(step.clip for step in real) else None
    dtypes = [step.integers for step in real if step.integers]
    integers = np.result_type(*dtypes).name if len(dtypes) == len(steps) else None
    return Affine(target, method, offset, scale, eps, clip, integers=integers)


def _rescaled(field: Field, step: Affine, on_bounds: Callable[[Array], Array]) -> Meaning:
    """Return a field's meaning after `step`, or after its inverse."""
    meaning = field.description
    if meaning.space is not None:
        # Each column's order is kept or reversed, so its bounds map to its new bounds.
        ends = np.stack(spaces.bounds(meaning.space, field.row_shape))
        with np.errstate(over="ignore", invalid="ignore"):
            ends = on_bounds(ends.astype(np.result_type(field.dtype, np.float32)))
        meaning = replace(meaning, space=spaces.box(ends.min(axis=0), ends.max(axis=0)))

    # Only the columns that are neither shifted nor scaled are still in their units.
    is_moved = step.moved_columns(field.row_shape)
    if meaning.units is None or not is_moved.any():
        return meaning
    units = tuple("" if moved else meaning.unit_of(i) for i, moved in enumerate(is_moved))
    return replace(meaning, units=units)


def _float_dtype(values: Array) -> type[np.floating]:
    return np.float64 if values.dtype == np.float64 else np.float32


def _common_shape(*shapes: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None
