"""Thin fields: rows that are not in a file, but in an earlier file or folder, their holder."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import TEXT, IndexArray, strict_json
from offlinekit.dataset.dataset import Input
from offlinekit.edits.affine import Affine
from offlinekit.edits.log import parse_transform
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, Field, Location, Route, origins
from offlinekit.formats.canonical.layout import THIN, FieldGroup, runs_of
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


def thin_group(field: Field, relative_paths: Mapping[Path, str]) -> FieldGroup:
    """Return what is stored of a field for which `held_runs` finds holders."""
    found = held_runs(field)
    assert found is not None
    arrays, runs = found
    holders = [(relative_paths[path], digest, array) for (path, digest, array), _ in arrays]
    members = {"holders": ArrayField(np.array(holders, TEXT)), "runs": ArrayField(runs)}
    if any(each.transforms != "[]" for each in arrays):
        members["transforms"] = ArrayField(np.array([each.transforms for each in arrays], TEXT))
    return FieldGroup(THIN, field.shape, field.dtype, members, field.encoding)


def relative_path(holder: Path, folder: Path) -> str:
    """Links among the folders are resolved, since `..` does not lead back through one."""
    return os.path.relpath(Path(os.path.realpath(holder.parent), holder.name), folder)


@dataclass(frozen=True, eq=False)
class Holder:
    """An open file or folder of shards: the arrays that it holds itself, and what they read."""

    arrays: Mapping[str, Field]
    inputs: tuple[Input, ...]


# Given a thin file, and the relative path and the digest of a holder that it names. It is handed to
# the readers, as a holder is itself a canonical file or a folder of them.
HolderOpener: TypeAlias = Callable[[InputFile, str, str], Holder]


class Thin(views.Described):
    """The rows of a thin field. It keeps its holders in use, for other shards to share."""

    def __init__(self, rows: Field, holders: list[Holder]) -> None:
        super().__init__(rows, rows.description)
        self._holders = holders


def holders_named(group: FieldGroup) -> Iterator[tuple[str, str, str]]:
    """Yield the relative path, the digest and the array's path of each holder of a thin field."""
    yield from map(tuple, group.member("holders", TEXT, (3,)).load().tolist())


def thin_field(group: FieldGroup, arrays: list[Field], holders: list[Holder]) -> Field:
    """Return a thin field, given the array of each holder. Raises ValueError if it is not sound."""
    numbers, first_rows, counts = group.runs(len(arrays)).T
    if "transforms" in group.members:
        stored = group.member("transforms", TEXT).load().tolist()
        if len(stored) != len(arrays):
            raise ValueError("needs transforms for each of its holders")
        arrays = list(map(_rescaled, arrays, stored))
    if any((each.row_shape, each.dtype) != (group.shape[1:], group.dtype) for each in arrays):
        raise ValueError("differs in shape or type from what its holder has")
    lengths = np.array([len(each) for each in arrays])
    if (first_rows + counts > lengths[numbers]).any():
        raise ValueError("names rows that its holder does not have")
    joined = arrays[0] if len(arrays) == 1 else views.Concatenated(arrays)
    rows = views.take(joined, views.Runs(views.offsets_of(lengths)[numbers] + first_rows, counts))
    field = Thin(rows, holders)
    if field.encoding != group.held_encoding:
        field.encoding = None  # Other shards of its folder have frames in other encodings.
    return field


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


def holder_fault(thin: str, holder: str, fault: str) -> DataError:
    return DataError(
        f"{thin} is thin, and {holder}, which holds some of its rows, {fault}. Put back the one "
        f"that it was made from, or make {thin} again."
    )
