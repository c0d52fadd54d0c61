"""Thin fields: rows that are not in a file, but in an earlier file or folder, their holder."""

import json
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from offlinekit.base.types import TEXT, Array, IndexArray, strict_json
from offlinekit.dataset.dataset import Input
from offlinekit.edits.affine import Affine
from offlinekit.edits.log import parse_transform
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, Field, Location, Route, origins
from offlinekit.formats.canonical.layout import THIN, FieldGroup, broken, runs_of
from offlinekit.storage.inputs import InputFile

# Rows are followed to their holders this many at a time.
_ROWS_AT_ONCE = 1 << 20


class Held(NamedTuple):
    """An array in a holder, and the stored form of any arithmetic that is done to its rows."""

    location: Location
    transforms: str


HeldRuns: TypeAlias = tuple[list[Held], IndexArray]

# The plan asks first, to decide, and then the writer asks of the same field.
_found: WeakKeyDictionary[Field, HeldRuns] = WeakKeyDictionary()


def held_runs(field: Field) -> HeldRuns | None:
    """Return the arrays that hold a field's rows, and (array, first row, count) for each run.

    Returns None unless every row lies in a canonical file or folder, as it is or before it was
    normalized, scaled or clipped.
    """
    if field in _found:
        return _found[field]
    arrays: dict[Held, int] = {}
    runs = []
    for start in range(0, len(field), _ROWS_AT_ONCE):
        wanted = np.arange(start, min(start + _ROWS_AT_ONCE, len(field)))
        numbers, rows = np.empty_like(wanted), np.empty_like(wanted)
        for (places, origin, inner), steps in _traced(field, wanted):
            if origin.location is None:
                return None
            held = Held(origin.location, json.dumps(strict_json(steps), sort_keys=True))
            numbers[places] = arrays.setdefault(held, len(arrays))
            rows[places] = inner
        runs.append(runs_of(numbers, rows))
    return _found.setdefault(field, (list(arrays), np.concatenate(runs)))


def _traced(field: Field, rows: IndexArray) -> Iterator[tuple[Route, list[Affine]]]:
    """As `origins`, but go on through arithmetic, and yield what it was."""
    for route in origins(field, rows, lambda each: each.location is not None):
        step = _arithmetic_of(route.field)
        if step:
            for inner, steps in _traced(route.field.below[0], route.rows):
                yield inner._replace(places=route.places[inner.places]), [*steps, step]
        else:
            yield route, []


def _arithmetic_of(view: Field) -> Affine | None:
    """Return the transform, if a view is `Mapped(transform.apply, field)`."""
    function = view.function if isinstance(view, views.Mapped) else None
    step = getattr(function, "__self__", None)
    return step if isinstance(step, Affine) and function == step.apply else None


def thin_group(field: Field, relative_paths: Mapping[Location, str]) -> FieldGroup:
    """Return what is stored of a field for which `held_runs` finds holders."""
    found = held_runs(field)
    assert found is not None
    arrays, runs = found
    holders = [(relative_paths[place], place.digest, place.array) for place, _ in arrays]
    members = {"holders": ArrayField(np.array(holders, TEXT)), "runs": ArrayField(runs)}
    if any(each.transforms != "[]" for each in arrays):
        members["transforms"] = ArrayField(np.array([each.transforms for each in arrays], TEXT))
    return FieldGroup(THIN, field.shape, field.dtype, members, field.encoding)


def relative_path(holder: Path, folder: Path) -> str:
    """Links among the folders are resolved, since `..` does not lead back through one."""
    return os.path.relpath(Path(os.path.realpath(holder.parent), holder.name), folder)


class HeldArray(NamedTuple):
    """One row of a thin field's `holders`."""

    # The path of a file or folder, from the folder of the thin file.
    holder: str
    digest: str
    array: str


class Opener(Protocol):
    """What the readers are handed to open holders, which are themselves canonical."""

    @property
    def accepts_edits(self) -> bool: ...

    def inputs_for(self, thin: InputFile, relative: str) -> list[Input]:
        """Return the places where a holder may be, without opening any."""

    def held(self, thin: InputFile, wanted: HeldArray) -> tuple[Field, object]:
        """Return an array, and its open holder. Refuses one that is missing or has changed."""


class Thin(Field):
    """The rows of a thin field. Its holders are opened only when those are asked for.

    Raises ValueError if the group is not sound.
    """

    def __init__(self, group: FieldGroup, file: InputFile, path: str, opener: Opener) -> None:
        self.shape, self.dtype, self.encoding = group.shape, group.dtype, group.held_encoding
        self._file, self._path, self._opener = file, path, opener
        self._wanted = [HeldArray(*row) for row in group.member("holders", TEXT, (3,)).load()]
        self._runs = group.runs(len(self._wanted))
        self._transforms = ["[]"] * len(self._wanted)
        if "transforms" in group.members:
            self._transforms = group.member("transforms", TEXT).load().tolist()
        if len(self._transforms) != len(self._wanted):
            raise ValueError("needs transforms for each of its holders")
        # They are kept in use, for the other shards of a folder to share.
        self._holders: list[object] = []

    @property
    def inputs(self) -> Iterator[Input]:
        for wanted in self._wanted:
            yield from self._opener.inputs_for(self._file, wanted.holder)

    @cached_property
    def below(self) -> tuple[Field, ...]:  # type: ignore[override]
        arrays = []
        try:
            for wanted, transforms in zip(self._wanted, self._transforms, strict=True):
                array, holder = self._opener.held(self._file, wanted)
                self._holders.append(holder)
                arrays.append(_rescaled(array, transforms))
            return (self._rows_of(arrays),)
        except ValueError as error:
            raise broken(self._file.name, f"{self._path} {error}") from error

    def _rows_of(self, arrays: list[Field]) -> Field:
        if any((each.row_shape, each.dtype) != (self.row_shape, self.dtype) for each in arrays):
            raise ValueError("differs in shape or type from what its holder has")
        numbers, first_rows, counts = self._runs.T
        lengths = np.array([len(each) for each in arrays])
        if (first_rows + counts > lengths[numbers]).any():
            raise ValueError("names rows that its holder does not have")
        joined = arrays[0] if len(arrays) == 1 else views.Concatenated(arrays)
        starts = views.offsets_of(lengths)[numbers] + first_rows
        return views.take(joined, views.Runs(starts, counts))

    def read(self, start: int, stop: int) -> Array:
        return self.below[0].read(start, stop)

    def take(self, rows: IndexArray) -> Array:
        return self.below[0].take(rows)

    def route(self, rows: IndexArray) -> list[Route]:
        return [Route(np.arange(len(rows)), self.below[0], rows)]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_holders": []}


def _rescaled(array: Field, stored: str) -> Field:
    try:
        steps = [parse_transform(each) for each in json.loads(stored)]
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError("has transforms that cannot be read") from error
    for step in steps:
        if not (isinstance(step, Affine) and array.is_numeric and step.fits(array.row_shape)):
            raise ValueError("has a transform that does not fit it")
        array = views.Mapped(step.apply, array)
    return array
