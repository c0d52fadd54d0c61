"""Faults in single numbers: NaN and infinity, constant columns, and actions out of bounds."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from offlinekit.core import spaces, views
from offlinekit.core.absorbing import real_fields
from offlinekit.core.dataset import Dataset
from offlinekit.core.dtypes import TOLERANCE
from offlinekit.core.errors import DataError, counted, listing
from offlinekit.core.fields import Field
from offlinekit.core.types import Array, BoolArray, FloatArray, IndexArray
from offlinekit.inspection.check.findings import Finding
from offlinekit.inspection.naming import Place, column_name, column_unit, noted
from offlinekit.statistics.per_episode import real_lengths
from offlinekit.statistics.scaling import CONSTANT_STD
from offlinekit.storage import runner
from offlinekit.storage.blocks import Span, pieces_of

# Given an array's path and a block of it, says which values are at fault.
Test = Callable[[str, Array], BoolArray]


@dataclass(frozen=True)
class Hits:
    """How many values of an array are at fault, and the first: its row, and its index in that."""

    count: int
    row: int
    index: tuple[int, ...]
    value: str

    def column_text(self, field: Field) -> str:
        """Return `, column 6 (gripper)`. It is empty for a field of single numbers."""
        numbers = ", ".join(map(str, self.index))
        return noted(f", column {numbers}", column_name(field, self.index)) if numbers else ""


def _search(arrays: Mapping[str, Field], test: Test) -> tuple[dict[str, Hits], list[Finding]]:
    """Return the hits in each array that has any, and a finding for each that cannot be read."""
    hits: dict[str, Hits] = {}
    unreadable: dict[str, Finding] = {}
    work = partial(_search_piece, arrays, test)
    for piece in runner.anywhere(work, pieces_of(arrays), "Checking values"):
        for path, found in piece:
            if isinstance(found, Finding):
                unreadable.setdefault(path, found)
            elif path in hits:
                hits[path] = replace(hits[path], count=hits[path].count + found.count)
            else:
                hits[path] = found
    return {path: hits[path] for path in arrays if path in hits}, list(unreadable.values())


def _search_piece(
    arrays: Mapping[str, Field], test: Test, piece: list[Span]
) -> list[tuple[str, Hits | Finding]]:
    found: list[tuple[str, Hits | Finding]] = []
    for path, start, stop in piece:
        try:
            block = arrays[path].read(start, stop)
        except DataError as error:
            found.append((path, Finding.of_error("unreadable", error, path)))
            continue
        if (faults := test(path, block)).any():
            row, *index = map(int, np.unravel_index(faults.argmax(), faults.shape))
            value = f"{block[row, *index]!s}"
            found.append((path, Hits(int(faults.sum()), start + row, tuple(index), value)))
    return found


def _is_not_finite(path: str, block: Array) -> BoolArray:
    return ~np.isfinite(block) if block.dtype.kind == "f" else np.zeros(0, bool)


def _not_finite_text(name: str, hits: Hits, place: str, field: Field) -> str:
    return (
        f"{name} holds {counted(hits.count, 'NaN or infinite value')}; the first is "
        f"{hits.value} in {place}{hits.column_text(field)}."
    )


def bad_values(dataset: Dataset) -> Iterator[Finding]:
    """Read every field and known final value, and report those that fail or are not finite."""
    known = {path: np.flatnonzero(final.known) for path, final in dataset.finals.items()}
    finals = {path: views.take(dataset.finals[path].values, rows) for path, rows in known.items()}
    for arrays in (dataset.fields, finals):
        found, unreadable = _search(
            {p: f for p, f in arrays.items() if _may_fail(f)}, _is_not_finite
        )
        yield from unreadable
        for path, hits in found.items():
            if arrays is finals:
                name, episode = f"episodes/final/{path}", int(known[path][hits.row])
                place = Place(episode, int(dataset.lengths[episode]))
            else:
                name, place = path, Place.of_row(dataset.offsets, hits.row)
            message = (
                f"{_not_finite_text(name, hits, place.text(dataset), dataset[path])} "
                "Leave out those episodes with `select`, or the field with --drop."
            )
            yield Finding("not-finite", message, name, *place, hits.count)


def _may_fail(field: Field) -> bool:
    """A field with a digest was read to check that. Its encoded frames were not decoded, though."""
    return field.dtype.kind == "f" or not field.recorded_digest or field.encoding is not None


def bad_values_in_export(arrays: Mapping[str, Field]) -> Iterator[Finding]:
    """As `bad_values`, for an export, whose arrays have rows but no episodes."""
    found, unreadable = _search(arrays, _is_not_finite)
    yield from unreadable
    for path, hits in found.items():
        message = (
            f"{_not_finite_text(path, hits, f'row {hits.row:,}', arrays[path])} "
            "To find the episode, check the dataset that it was exported from."
        )
        yield Finding("not-finite", message, path, count=hits.count)


class _Bounds(NamedTuple):
    low: FloatArray
    high: FloatArray
    is_discrete: bool


def _is_outside(bounds: Mapping[str, _Bounds], path: str, block: Array) -> BoolArray:
    low, high, is_discrete = bounds[path]
    # Bounds are often stored in another precision than the values.
    slack = max(TOLERANCE, float(np.finfo(block.dtype).eps)) if block.dtype.kind == "f" else 0.0
    below, above = (slack * (1 + np.abs(np.nan_to_num(bound))) for bound in (low, high))
    outside: BoolArray = (block < low - below) | (block > high + above)
    if is_discrete and block.dtype.kind == "f":
        outside |= np.floor(block) < block
    return outside & np.isfinite(block)


def actions_out_of_space(dataset: Dataset) -> Iterator[Finding]:
    real, declared = real_fields(dataset), dataset.manifest.spaces
    actions = {p: real[p] for p in dataset.paths("actions") if p in declared and real[p].is_numeric}
    bounds = {
        path: _Bounds(*spaces.bounds(declared[path], f.row_shape), declared[path]["type"] != "Box")
        for path, f in actions.items()
    }
    found, unreadable = _search(actions, partial(_is_outside, bounds))
    yield from unreadable
    for path, hits in found.items():
        field, place = (
            dataset[path],
            Place.of_row(views.offsets_of(real_lengths(dataset)), hits.row),
        )
        low, high = bounds[path].low[hits.index], bounds[path].high[hits.index]
        extent = f"from {low:g} to {high:g} {column_unit(field, hits.index)}".rstrip()
        message = (
            f"{path} holds {counted(hits.count, 'value')} outside its space; the first is "
            f"{hits.value} in {place.text(dataset)}{hits.column_text(field)}, where the "
            f"{declared[path]['type']} runs {extent}. Clip them with `edit`."
        )
        yield Finding("action-out-of-space", message, path, *place, hits.count)


def constant_columns(dataset: Dataset) -> Iterator[Finding]:
    real = real_fields(dataset)
    for path in (*dataset.paths("observations"), *dataset.paths("actions")):
        field = real[path]
        if len(field) < 2 or not field.is_numeric or len(columns := _constant(field)) == 0:
            continue
        width = math.prod(field.row_shape)
        if len(columns) == width:
            fault = noted(path, field.encoding or "") + " never changes"
        else:
            listed = _listed_columns(dataset[path], columns)
            fault = f"{path} has {counted(len(columns), 'constant column')} of {width:,}: {listed}"
        message = f"{fault}. Check that it was recorded, and never divide by its std."
        count = 1 if field.kind == "image" else len(columns)
        yield Finding("constant-column", message, path, count=count)


def _constant(field: Field) -> IndexArray:
    """Return the columns that keep their first value. Reading stops when none is left.

    An image has all its columns or none: a pixel that stays the same is no fault.
    """
    first = field.read(0, 1).ravel()
    columns = np.arange(len(first))
    for block in field.blocks():
        values = block.reshape(len(block), len(first))[:, columns]
        same = values == first[columns]
        if field.kind == "image" and not same.all():
            return columns[:0]
        if field.kind == "float" and not same.all():
            with np.errstate(invalid="ignore", over="ignore"):
                same = np.abs(values - first[columns]) < CONSTANT_STD
        columns = columns[same.all(axis=0)]
        if len(columns) == 0:
            break
    return columns


def _listed_columns(field: Field, columns: IndexArray) -> str:
    """Return `3, 27-110`; or `3 (roll), 6 (gripper)`, where columns have names."""
    if field.description.names and len(field.row_shape) == 1:
        return listing(noted(str(i), field.description.name_of(i)) for i in columns.tolist())
    spans = views.Runs.of_rows(columns).spans(0, len(columns))
    return listing(f"{start}-{stop - 1}" if stop - start > 1 else start for start, stop in spans)
