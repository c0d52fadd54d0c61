"""What the values of a field mean, beyond their shape and dtype.

A field's `Meaning` is its `description`. Views that leave values as they are pass it on, and each
edit says what becomes of it. So it is the one place to ask what a field holds.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from offlinekit.base.messages import listing
from offlinekit.base.types import TEXT, Json, Shape
from offlinekit.fields import spaces

Kind: TypeAlias = Literal["float", "integer", "bool", "text", "bytes", "image"]
Timing: TypeAlias = Literal["before", "after"]

ROTATIONS = ("angle", "euler", "axis-angle", "quat-xyzw", "quat-wxyz", "6d")
MOTIONS = ("absolute", "per-step", "per-second", "from-state")

_MOST_CHANNELS = 16
_STORED_KEYS = (
    "path", "digest", "kind", "kind_is_stated", "names", "units", "timing", "forms", "origin",
    "upright", "lossy",
)  # fmt: skip


class Form(NamedTuple):
    """How one column is to be read. "" always means "not stated".

    Attributes:
        rotation: `angle` for one that wraps around by itself, or the way of writing a rotation
            that this column is a part of: see `edits.rotations`.
        motion: `absolute` for a position or a target. `per-step` for a change over one step, which
            adds up over steps. `per-second` for a rate. `from-state` for a target less the state
            at the same step.
        axes: The convention of the Euler angles that it holds or was made of, such as `xyz`.
    """

    rotation: str = ""
    motion: str = ""
    axes: str = ""

    @property
    def is_change(self) -> bool:
        """Whether it says how far to move, rather than where to or how fast."""
        return self.motion in ("per-step", "from-state")

    def __str__(self) -> str:
        return " ".join(word for word in self if word)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read the words of a form, in any order: `euler absolute xyz`. Raises ValueError."""
        words: dict[str, str] = {}
        for word in text.split():
            if word in ROTATIONS:
                key = "rotation"
            elif word in MOTIONS:
                key = "motion"
            elif len(word) == 3 and set(word.lower()) <= set("xyz"):
                key = "axes"
            else:
                raise ValueError(f"{word} is no form")
            if words.setdefault(key, word) != word:
                raise ValueError(f"a column cannot be both {words[key]} and {word}")
        return cls(**words)

    def updated(self, other: "Form") -> "Form":
        """Return this form with all that `other` states in place of its own."""
        return Form(*(theirs or ours for ours, theirs in zip(self, other, strict=True)))


class Origin(NamedTuple):
    """Where a field's values come from.

    Attributes:
        rule: `recorded` if they are the source's own, and `changed` if a stage changed them or a
            user gave them. Otherwise the rule that derives them: see `dataset.derived`.
        source: The field that the rule derives them from.
        setting: The rule's one number, such as a discount.
    """

    rule: str
    source: str = ""
    setting: float | None = None

    @property
    def is_derived(self) -> bool:
        return bool(self.source)


RECORDED, CHANGED = Origin("recorded"), Origin("changed")


@dataclass(frozen=True)
class Meaning:
    """What a source, a stage or a user has stated about a field. None always means "not stated".

    The columns of a field are the last axis of its rows. A field of scalars has one.

    Attributes:
        kind: Overrides `default_kind`, as for (64, 32) tokens that are shaped like an image.
        names: One per column; "" for a column that has none.
        units: One for the whole field, or one per column; "" where it is not known.
        timing: Whether a row of an info was taken before or after its step's action.
        space: The values that it may take: see `fields.spaces`.
        forms: One per column.
        origin: Where its values come from.
        upright: Whether its pictures are the right way up.
        lossy: The last lossy encoding that offlinekit gave its frames, such as `jpeg:90`.
        extra: Keys of a stored manifest that this release does not know, to be written back.
    """

    kind: Kind | None = None
    names: tuple[str, ...] | None = None
    units: str | tuple[str, ...] | None = None
    timing: Timing | None = None
    space: Json | None = None
    forms: tuple[Form, ...] | None = None
    origin: Origin = RECORDED
    upright: bool | None = None
    lossy: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A list that states nothing is the same as no list.
        for key in ("names", "units"):
            value = getattr(self, key)
            if isinstance(value, list | tuple | np.ndarray):
                object.__setattr__(self, key, tuple(value) if any(value) else None)
        if self.forms is not None:
            is_stated = any(any(form) for form in self.forms)
            object.__setattr__(self, "forms", tuple(self.forms) if is_stated else None)

    def name_of(self, column: int) -> str:
        """Return a column's name, or "" if it has none."""
        return self.names[column] if self.names else ""

    def unit_of(self, column: int) -> str:
        """Return a column's unit, or "" if it is not known."""
        return self.units[column] if isinstance(self.units, tuple) else self.units or ""

    def form_of(self, column: int) -> Form:
        return self.forms[column] if self.forms else Form()

    def is_angle(self, column: int) -> bool:
        """Whether a column holds a direction, so that a whole turn brings it back.

        The unit `rad` does not show that: a joint's 3.3 is not its -3.0.
        """
        form = self.form_of(column)
        return form.motion in ("", "absolute") and form.rotation in ("angle", "euler")

    def of_columns(self, columns: Iterable[int | None]) -> Self:
        """Return the meaning of a field that is made of these columns, with None for a new one.

        It has no space, whose bounds depend on the shape of the rows.
        """
        columns = list(columns)
        names = tuple("" if i is None else self.name_of(i) for i in columns)
        forms = tuple(Form() if i is None else self.form_of(i) for i in columns)
        units = self.units
        if isinstance(units, tuple) or None in columns:
            units = tuple("" if i is None else self.unit_of(i) for i in columns)
        return replace(self, names=names, units=units, forms=forms, space=None)

    def with_forms(self, columns: Iterable[int], form: Form, count: int) -> Self:
        """Return this meaning with all that `form` states, in some of its `count` columns."""
        forms = [self.form_of(column) for column in range(count)]
        for column in columns:
            forms[column] = forms[column].updated(form)
        return replace(self, forms=tuple(forms))

    def misfit(self, row_shape: Shape, dtype: np.dtype[Any]) -> str | None:
        """Return why this cannot describe such rows, in words that follow a field's name."""
        kinds = possible_kinds(row_shape, dtype)
        if self.kind is not None and self.kind not in kinds:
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
        if self.forms and len(self.forms) != columns:
            return f"has {columns:,} columns, but {len(self.forms):,} forms"
        return None

    def to_json(self) -> Json:
        """Return what a manifest stores beside a field's path and kind. Spaces are listed apart."""
        stored: Json = {"names": self.names, "units": self.units, "timing": self.timing}
        stored |= {"upright": self.upright, "lossy": self.lossy}
        if self.kind:
            stored["kind_is_stated"] = True
        if self.forms:
            stored["forms"] = [str(form) for form in self.forms]
        if self.origin != RECORDED:
            stored["origin"] = self.origin._asdict()
        return {**self.extra, **{key: value for key, value in stored.items() if value is not None}}

    @classmethod
    def from_json(cls, entry: Json, space: Json | None = None) -> Self:
        """Read one entry of a manifest's `fields`."""
        return cls(
            kind=entry["kind"] if entry.get("kind_is_stated") else None,
            names=entry.get("names"),
            units=entry.get("units"),
            timing=entry.get("timing"),
            space=space,
            forms=tuple(Form.parse(text) for text in entry.get("forms", ())),
            origin=Origin(**entry["origin"]) if "origin" in entry else RECORDED,
            upright=entry.get("upright"),
            lossy=entry.get("lossy"),
            extra={key: value for key, value in entry.items() if key not in _STORED_KEYS},
        )


UNSTATED = Meaning()


def agreed(meanings: Iterable[Meaning], row_shape: Shape) -> Meaning:
    """Return the meaning of fields that are laid end to end: what they do not dispute.

    Joining fields says that their columns mean the same, so names that only one of them states
    hold for all. Timing and the way up are facts about each source's rows, so all must state them.
    """
    parts = list(meanings)
    if all(part is parts[0] or part == parts[0] for part in parts):
        return parts[0]
    extra: Json = {}
    for part in reversed(parts):
        extra.update(part.extra)
    forms = []
    for column in range(column_count(row_shape)) if any(part.forms for part in parts) else ():
        words = zip(*(part.form_of(column) for part in parts), strict=True)
        forms.append(Form(*(_undisputed(each) or "" for each in words)))
    return Meaning(
        kind=_undisputed(part.kind for part in parts),
        names=_undisputed(part.names for part in parts),
        units=_undisputed(part.units for part in parts),
        timing=_unanimous(part.timing for part in parts),
        space=spaces.union([part.space for part in parts], row_shape),
        forms=tuple(forms),
        origin=_unanimous(part.origin for part in parts) or CHANGED,
        upright=_unanimous(part.upright for part in parts),
        lossy=_undisputed(part.lossy for part in parts),
        extra=extra,
    )


def _undisputed(values: Iterable[Any]) -> Any:
    """Return the one value that is stated, or None if there are several or none."""
    return _unanimous(value for value in values if value)


def _unanimous(values: Iterable[Any]) -> Any:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def conflict(first: Meaning, second: Meaning, columns: int) -> str | None:
    """Return how two meanings label the same rows differently: `the units m against mm`."""
    for key, text_of in (("names", Meaning.name_of), ("units", Meaning.unit_of)):
        pairs = [(text_of(first, column), text_of(second, column)) for column in range(columns)]
        differing = [(ours, theirs) for ours, theirs in pairs if _differ(ours, theirs)]
        if differing:
            left, right = zip(*dict.fromkeys(differing), strict=True)
            return f"the {key} {listing(left, 4)} against {listing(right, 4)}"
    if _differ(first.kind, second.kind):
        return f"the kind {first.kind} against {second.kind}"
    if _differ(first.timing, second.timing):
        return f"the timing {first.timing} against {second.timing}"
    if {first.upright, second.upright} == {True, False}:
        return "pictures that are upright against pictures that are upside down"
    return None


def conflicting_column(first: Meaning, second: Meaning, columns: int) -> int | None:
    """Return the first column whose form two meanings both state, but differently."""
    if not (first.forms and second.forms):
        return None
    for column in range(columns):
        if any(map(_differ, first.form_of(column), second.form_of(column))):
            return column
    return None


def _differ(ours: str | None, theirs: str | None) -> bool:
    return bool(ours and theirs and ours != theirs)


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
    """Return the meaning of rows of these shapes, flattened and joined into one vector.

    A part keeps its names only if its rows are scalars or vectors: otherwise they would repeat.
    """
    names: list[str] = []
    units: list[str] = []
    forms: list[Form] = []
    for meaning, row_shape in parts:
        columns, repeats = range(column_count(row_shape)), int(np.prod(row_shape[:-1]))
        names += [meaning.name_of(i) if repeats == 1 else "" for i in columns] * repeats
        units += [meaning.unit_of(i) for i in columns] * repeats
        forms += [meaning.form_of(i) for i in columns] * repeats
    return Meaning(
        names=tuple(names),
        units=tuple(units),
        timing=_unanimous(meaning.timing for meaning, _ in parts),
        space=spaces.side_by_side([(meaning.space, row_shape) for meaning, row_shape in parts]),
        forms=tuple(forms),
    )
