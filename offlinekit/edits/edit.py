"""An edit: something that was done to a source's fields, and that live values must have too.

A stage applies an edit and adds it to each source's log, and `Normalizer` later runs that same
object. Each takes one row, or a batch with any leading axes. To add a kind of edit, subclass
`Transform` or `Edit`, and list it in `edits.log`. docs/format.md gives the stored form.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from offlinekit.base.types import Array, Json, Shape
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import Meaning

# The values of one step or batch, by field.
Arrays: TypeAlias = dict[str, Array]
# The shape of each field's rows, with None for a side that may have any length.
Shapes: TypeAlias = dict[str, tuple[int | None, ...]]


@dataclass(frozen=True, eq=False)
class Edit(ABC):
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
        return not set(self.outputs).isdisjoint(fields)

    def needs(self, wanted: Shapes) -> Shapes:
        """Return the fields that there must be before this edit, for `wanted` to be there after."""
        return wanted

    @abstractmethod
    def forward(self, arrays: Arrays, leading: Shape) -> Arrays:
        """Do it to live values, which have the axes `leading` before those of a row."""

    @abstractmethod
    def backward(self, arrays: Arrays) -> Arrays:
        """Undo it on what a policy gave."""

    def describe(self, *inputs: Field) -> Meaning:
        """Return what `field` means afterwards, given the edit's inputs as they were before."""
        return inputs[0].description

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
class Transform(Edit):
    """A change to the values of one field, row by row."""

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

    def on_real(self, mask: Array) -> Array:
        """Given a flag for each value that is no padding, return those flags for the new rows."""
        return mask

    def forward(self, arrays: Arrays, leading: Shape) -> Arrays:
        return arrays | {self.field: self.apply(arrays[self.field])}

    def backward(self, arrays: Arrays) -> Arrays:
        return arrays | {self.field: self.invert(arrays[self.field])}


@dataclass(frozen=True)
class Unrecorded(Edit):
    """A change that cannot be replayed, by `cause`. If `field` is "", it may be to any field."""

    type = "unrecorded"

    cause: str

    @property
    def fault(self) -> str:
        return f"{self.field or 'its data'} was changed by {self.cause}"

    def concerns(self, fields: Iterable[str]) -> bool:
        return not self.field or super().concerns(fields)

    def forward(self, arrays: Arrays, leading: Shape) -> Arrays:
        raise ValueError(self.fault)

    def backward(self, arrays: Arrays) -> Arrays:
        raise ValueError(self.fault)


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
