"""What was done to a field's values, which evaluation must do to live values too.

A stage applies a transform and records it in the manifest, and `Normalizer` later runs that same
object. Each takes one row, or a batch with any leading axes. To add a kind of transform, subclass
`Transform` and list it in `core.edits`, which also has the steps that move columns and fields
about. Those of frames are in `core.picture_edits`. docs/format.md gives the stored form.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, dropwhile
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from offlinekit.base.types import Array, FloatArray, Json, Shape

if TYPE_CHECKING:
    from offlinekit.dataset.manifest import Manifest

# Few enough to stay in the processor's cache, and enough that threads seldom trade the GIL.
_TILE_VALUES = 1 << 16


# The values of one step or batch, by field.
Arrays: TypeAlias = dict[str, Array]
# The shape of each field's rows, with None for a side that may have any length.
Shapes: TypeAlias = dict[str, tuple[int | None, ...]]


@dataclass(frozen=True, eq=False)
class Step(ABC):
    """Something that was done to make `field`, perhaps of other fields."""

    # Its `type` in a stored manifest.
    type: ClassVar[str]

    field: str
    # Stored keys that this release does not know. They are written back as they came.
    unknown: Json = dataclasses.field(default_factory=dict, kw_only=True, repr=False, compare=False)

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.field,)

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.field,)

    def concerns(self, fields: Iterable[str]) -> bool:
        """Whether it makes any of these fields."""
        return not {*self.outputs}.isdisjoint(fields)

    def needs(self, wanted: Shapes) -> Shapes:
        """Return the fields that there must be before this step, for `wanted` to be there after."""
        return wanted

    @abstractmethod
    def replay(self, arrays: Arrays, leading: Shape) -> Arrays:
        """Do it to live values, which have the axes `leading` before those of a row."""

    @abstractmethod
    def undo(self, arrays: Arrays) -> Arrays:
        """Undo it on what a policy gave."""

    def to_json(self) -> Json:
        """Return the stored form. It may still hold arrays: pass it through `strict_json`."""
        members = {name: value for name, value in vars(self).items() if name != "unknown"}
        return {**self.unknown, "type": self.type, **members}

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        names = {member.name for member in dataclasses.fields(cls)} - {"unknown"}
        unknown = {key: value for key, value in stored.items() if key not in (*names, "type")}
        return cls(
            **{name: _frozen(stored[name]) for name in names & stored.keys()}, unknown=unknown
        )


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@dataclass(frozen=True, eq=False)
class Transform(Step):
    """A change to the values of one field, row by row."""

    # The first version of the file format that has it among a manifest's `transforms`.
    version: ClassVar[int] = 1

    @abstractmethod
    def apply(self, values: Array) -> Array:
        """Return the values as the file holds them."""

    @abstractmethod
    def invert(self, values: Array) -> Array:
        """Undo `apply`. What that threw away, as by clipping, does not come back."""

    def fits(self, row_shape: Shape) -> bool:
        """Whether it can have been applied to a field whose rows now have this shape."""
        return True

    @property
    def is_edit(self) -> bool:
        """Whether it came from `edit`, with the user's own numbers, and not from statistics."""
        return True

    def replay(self, arrays: Arrays, leading: Shape) -> Arrays:
        return arrays | {self.field: self.apply(arrays[self.field])}

    def undo(self, arrays: Arrays) -> Arrays:
        return arrays | {self.field: self.invert(arrays[self.field])}


@dataclass(frozen=True, eq=False)
class Affine(Transform):
    """`clip((x - offset) / scale)`, computed in float64.

    The numbers broadcast against one row of the field as it now stands, less any indicator column.
    So a stage that slices or joins fields rewrites them to match.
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

    def to_json(self) -> Json:
        return {key: value for key, value in super().to_json().items() if key != "field"}


@dataclass(frozen=True)
class PerSource(Transform):
    """Stands for normalizations that differ among a mixture's sources, whose `edits` have them."""

    type = "per_source"
    version = 2

    @property
    def is_edit(self) -> bool:
        return False

    def apply(self, values: Array) -> Array:
        raise ValueError(f"{self.field} is normalized differently in each source")

    def invert(self, values: Array) -> Array:
        return self.apply(values)


SomeTransform = TypeVar("SomeTransform", bound=Transform)


def misfits(steps: Sequence[Transform], row_shapes: Mapping[str, Shape]) -> Iterator[int]:
    """Yield the number of each transform that does not fit the fields of a file."""
    real = dict(row_shapes)
    if any(isinstance(step, Absorbing) for step in steps) and real.get("observations"):
        *others, columns = real["observations"]
        real["observations"] = (*others, columns - 1)
    for number, step in enumerate(steps):
        if step.field not in real or not step.fits(real[step.field]):
            yield number


def of_field(manifest: "Manifest", field: str) -> list[Transform]:
    """Return all that was done to the real values of one field, in order: all but absorbing."""
    recorded = (step for step in manifest.transforms if not isinstance(step, Absorbing))
    return [step for step in recorded if step.field == field]


def by_field(manifest: "Manifest") -> defaultdict[str, list[Transform]]:
    """Return what `of_field` does, for every field at once."""
    steps = defaultdict(list)
    for step in manifest.transforms:
        if not isinstance(step, Absorbing):
            steps[step.field].append(step)
    return steps


def affines(manifest: "Manifest", field: str | None = None) -> list[Affine]:
    """Return the normalizations, scales and clips so far, in order: all, or those of one field."""
    recorded = (step for step in manifest.transforms if isinstance(step, Affine))
    return [step for step in recorded if field in (None, step.field)]


def is_per_source(manifest: "Manifest", field: str) -> bool:
    return any(isinstance(step, PerSource) for step in of_field(manifest, field))


def affines_by_source(manifest: "Manifest", field: str) -> list[list[Affine]]:
    """Return, for each source, the normalizations, scales and clips of its rows of a field."""
    if not is_per_source(manifest, field):
        return [affines(manifest, field)] * len(manifest.sources)
    return [
        [step for step in source.edits if isinstance(step, Affine) and step.field == field]
        for source in manifest.sources
    ]


def keeps_sums(manifest: "Manifest", field: str) -> bool:
    """Whether a field's transforms are also true of sums of its rows. An offset or clip is not."""
    steps = chain(*affines_by_source(manifest, field))
    return not any(step.offset.any() or step.clip for step in steps)


def absorbing_style(manifest: "Manifest") -> str | None:
    return next((step.style for step in manifest.transforms if isinstance(step, Absorbing)), None)


def from_normalization(steps: Iterable[SomeTransform]) -> list[SomeTransform]:
    """Return one field's steps from its first normalization on, without the edits before it."""
    return list(dropwhile(lambda step: step.is_edit, steps))


def composed(steps: Iterable[Affine]) -> tuple[FloatArray, FloatArray]:
    """Return the one offset and scale that do what `steps` do in turn, clipping aside."""
    offset, scale = np.zeros(()), np.ones(())
    for step in steps:
        offset, scale = offset + scale * step.offset, scale * step.scale
    return offset, scale


def side_by_side(*parts: Array, leading: int = 1) -> Array:
    """Flatten each array past its `leading` axes, and join them: (N, 2, 3) and (N,) give (N, 7)."""
    flat = [part.reshape(*part.shape[:leading], math.prod(part.shape[leading:])) for part in parts]
    return np.concatenate(flat, axis=-1)


def taken_apart(values: Array, shapes: Sequence[Shape]) -> list[Array]:
    """Undo `side_by_side`, given the shape of each part's rows."""
    parts = np.split(values, np.cumsum([math.prod(shape) for shape in shapes])[:-1], axis=-1)
    return [
        part.reshape(part.shape[:-1] + shape) for part, shape in zip(parts, shapes, strict=True)
    ]


def restored(values: Array, dtype: str) -> Array:
    """Round floats to what was an integer or bool dtype. Any that hold NaN stay as they are."""
    if np.dtype(dtype).kind == "f" or values.dtype.kind != "f" or np.isnan(values).any():
        return np.asarray(values)
    if np.dtype(dtype).kind == "b":
        return np.asarray(values > 0.5)
    limits = np.iinfo(dtype)
    return np.asarray(np.rint(values).clip(limits.min, limits.max), dtype)


def _float_dtype(values: Array) -> type[np.floating]:
    return np.float64 if values.dtype == np.float64 else np.float32


def _common_shape(*shapes: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None
