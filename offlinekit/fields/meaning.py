"""What a field says of itself, beyond its shape and dtype: kind, column names, units and timing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from offlinekit.base.messages import listing
from offlinekit.base.types import TEXT, Json, Shape

Kind: TypeAlias = Literal["float", "integer", "bool", "text", "bytes", "image"]
Timing: TypeAlias = Literal["before", "after"]

_MOST_CHANNELS = 16
_KEYS = ("path", "digest", "kind", "names", "units", "timing")


@dataclass(frozen=True)
class Meaning:
    """What a source or a user has stated about a field. None always means "not stated".

    The columns of a field are the last axis of its rows. A field of scalars has one.

    Attributes:
        kind: Overrides `default_kind`, as for (64, 32) tokens that are shaped like an image.
        names: One per column; "" for a column that has none.
        units: One for the whole field, or one per column; "" where it is not known.
        timing: Whether a row of an info was taken before or after its step's action.
        extra: Keys of a stored manifest that this release does not know, to be written back.
        expected_as_pixels: Frames that arrive encoded are stored decoded all the same, unless
            `--image-codec` is given, because programs rely on that. This is not stored.
    """

    kind: Kind | None = None
    names: tuple[str, ...] | None = None
    units: str | tuple[str, ...] | None = None
    timing: Timing | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    expected_as_pixels: bool = False

    def __post_init__(self) -> None:
        for key in ("names", "units"):
            if isinstance(value := getattr(self, key), list | tuple | np.ndarray):
                object.__setattr__(self, key, tuple(value) if any(value) else None)

    def name_of(self, column: int) -> str:
        """Return a column's name, or "" if it has none."""
        return self.names[column] if self.names else ""

    def unit_of(self, column: int) -> str:
        """Return a column's unit, or "" if it is not known."""
        return self.units[column] if isinstance(self.units, tuple) else self.units or ""

    def of_columns(self, columns: Iterable[int]) -> Self:
        """Return the description of a field that is made of these columns, in this order."""
        columns = list(columns)
        units = tuple(map(self.unit_of, columns)) if isinstance(self.units, tuple) else self.units
        return replace(self, names=tuple(map(self.name_of, columns)), units=units)

    def misfit(self, row_shape: Shape, dtype: np.dtype[Any]) -> str | None:
        """Return why this cannot describe such rows, in words that follow a field's name."""
        if self.kind is not None and self.kind not in (kinds := possible_kinds(row_shape, dtype)):
            return f"can be of the kind {' or '.join(kinds)}, not {self.kind}"
        if self.timing not in (None, "before", "after"):
            return f"can have the timing before or after, not {self.timing}"
        columns = column_count(row_shape)
        for key, texts in (("names", self.names), ("units", self.units)):
            if texts is None or (key == "units" and isinstance(texts, str)):
                continue
            if not isinstance(texts, tuple) or not all(isinstance(text, str) for text in texts):
                return f"needs a list of texts as its {key}"
            if len(texts) != columns:
                return f"has {columns:,} columns, but {len(texts):,} {key}"
        return None

    def to_json(self) -> Json:
        """Return what the manifest stores beside a field's path, kind and digest."""
        stated = {"names": self.names, "units": self.units, "timing": self.timing}
        return {**self.extra, **{key: value for key, value in stated.items() if value}}

    @classmethod
    def from_json(cls, entry: Json) -> Self:
        """Read one entry of a manifest's `fields`."""
        extra = {key: value for key, value in entry.items() if key not in _KEYS}
        return cls(
            entry["kind"], entry.get("names"), entry.get("units"), entry.get("timing"), extra
        )


UNSTATED = Meaning()


def agreed(descriptions: Iterable[Meaning]) -> Meaning:
    """Return the description of fields that are laid end to end: what they do not dispute.

    Joining fields says that their columns mean the same, so names that only one of them states
    hold for all. The timing is a fact about each source's rows, so all must state it.
    """
    first, *others = parts = list(descriptions)
    if all(other is first or other == first for other in others):
        return first

    def undisputed(key: str) -> Any:
        stated = {getattr(part, key) for part in parts} - {None}
        return stated.pop() if len(stated) == 1 else None

    return Meaning(
        kind=undisputed("kind"),
        names=undisputed("names"),
        units=undisputed("units"),
        timing=first.timing if all(other.timing == first.timing for other in others) else None,
        extra={key: value for part in reversed(parts) for key, value in part.extra.items()},
        expected_as_pixels=any(part.expected_as_pixels for part in parts),
    )


def conflict(first: Meaning, second: Meaning, columns: int) -> str | None:
    """Return what two descriptions both state, but differently: `the units m and mm`."""
    for key, text_of in (("names", Meaning.name_of), ("units", Meaning.unit_of)):
        pairs = [(text_of(first, column), text_of(second, column)) for column in range(columns)]
        if differing := [pair for pair in pairs if all(pair) and pair[0] != pair[1]]:
            left, right = zip(*dict.fromkeys(differing), strict=True)
            return f"the {key} {listing(left, 4)} against {listing(right, 4)}"
    for key in ("kind", "timing"):
        values = getattr(first, key), getattr(second, key)
        if all(values) and values[0] != values[1]:
            return f"the {key} {values[0]} against {values[1]}"
    return None


def column_count(row_shape: Shape) -> int:
    return row_shape[-1] if row_shape else 1


def possible_kinds(row_shape: Shape, dtype: np.dtype[Any]) -> tuple[Kind, ...]:
    """Return the kinds that such rows may be declared to have. The first is that of the dtype."""
    if dtype == TEXT:
        return "text", "bytes"
    if dtype.kind == "b":
        return ("bool",)
    numbers: Kind = "float" if dtype.kind == "f" else "integer"
    return (numbers, "image") if len(row_shape) in (2, 3) else (numbers,)


def default_kind(row_shape: Shape, dtype: np.dtype[Any]) -> Kind:
    """Return the kind of a field whose source does not state one."""
    if channel_axis(row_shape, dtype) is not None:
        return "image"
    return possible_kinds(row_shape, dtype)[0]


def channel_axis(row_shape: Shape, dtype: np.dtype[Any]) -> int | None:
    """Return the axis of the channels if rows are shaped like an image, and None if not.

    A row of shape (H, W) counts as (H, W, 1). Small grids, such as 7 x 7 tiles, are not images.
    """
    if dtype.kind not in "uif" or len(row_shape) not in (2, 3):
        return None
    shortest_side = 8 if dtype == np.uint8 and len(row_shape) == 3 else 32
    first, middle, last = (*row_shape, 1)[:3]
    if last <= min(_MOST_CHANNELS, first) and min(first, middle) >= shortest_side:
        return 2
    if first <= _MOST_CHANNELS and min(middle, last) >= shortest_side:
        return 0
    return None


def joined(parts: Sequence[tuple[Meaning, Shape]]) -> Meaning:
    """Return the description of rows of these shapes, flattened and joined into one vector.

    A part keeps its names only if its rows are scalars or vectors: otherwise they would repeat.
    """
    names: list[str] = []
    units: list[str] = []
    for description, row_shape in parts:
        columns, repeats = range(column_count(row_shape)), int(np.prod(row_shape[:-1]))
        names += [description.name_of(i) if repeats == 1 else "" for i in columns] * repeats
        units += [description.unit_of(i) for i in columns] * repeats
    timing = agreed(description for description, _ in parts).timing
    return Meaning(names=tuple(names), units=tuple(units), timing=timing)
