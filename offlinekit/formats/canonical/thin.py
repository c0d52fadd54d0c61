"""Thin fields: rows that are not in a file, but in an earlier file or folder, their holder."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from offlinekit.core import views
from offlinekit.core.dataset import Input
from offlinekit.core.errors import DataError
from offlinekit.core.fields import ArrayField, Field, Location, origins
from offlinekit.core.types import TEXT, IndexArray
from offlinekit.formats.canonical.groups import THIN, FieldGroup, runs_of

# Rows are followed to their holders this many at a time.
_ROWS_AT_ONCE = 1 << 20


def held_runs(field: Field) -> tuple[list[Location], IndexArray] | None:
    """Return the arrays that hold a field's rows, and (array, first row, count) for each run.

    Returns None unless every row lies unchanged in a canonical file or folder.
    """
    locations: dict[Location, int] = {}
    runs = []
    for start in range(0, len(field), _ROWS_AT_ONCE):
        wanted = np.arange(start, min(start + _ROWS_AT_ONCE, len(field)))
        numbers, rows = np.empty_like(wanted), np.empty_like(wanted)
        for places, origin, inner in origins(field, wanted, lambda f: f.location is not None):
            if origin.location is None:
                return None
            numbers[places] = locations.setdefault(origin.location, len(locations))
            rows[places] = inner
        runs.append(runs_of(numbers, rows))
    return list(locations), np.concatenate(runs)


def thin_group(field: Field, relative_paths: Mapping[Path, str]) -> FieldGroup:
    """Return what is stored of a field for which `held_runs` finds holders."""
    found = held_runs(field)
    assert found is not None
    locations, runs = found
    holders = [(relative_paths[each.path], each.digest, each.array) for each in locations]
    members = {"holders": ArrayField(np.array(holders, TEXT)), "runs": ArrayField(runs)}
    return FieldGroup(THIN, field.shape, field.dtype, members, field.encoding)


def relative_path(holder: Path, folder: Path) -> str:
    """Links among the folders are resolved, since `..` does not lead back through one."""
    return os.path.relpath(Path(os.path.realpath(holder.parent), holder.name), folder)


@dataclass(frozen=True, eq=False)
class Holder:
    """An open file or folder of shards: the arrays that it holds itself, and what they read."""

    arrays: Mapping[str, Field]
    inputs: tuple[Input, ...]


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


def holder_fault(thin: str, holder: str, fault: str) -> DataError:
    return DataError(
        f"{thin} is thin, and {holder}, which holds some of its rows, {fault}. Put back the one "
        f"that it was made from, or make {thin} again."
    )
