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
from offlinekit.core.naming import Place, column_name, column_unit, episodes_text, noted
from offlinekit.core.types import Array, BoolArray, FloatArray, IndexArray
from offlinekit.findings.finding import Finding
from offlinekit.statistics.per_episode import real_lengths
from offlinekit.statistics.scaling import CONSTANT_STD
from offlinekit.storage import runner
from offlinekit.storage.blocks import Span, pieces_of

# Given an array's path and a block of it, says which values are at fault.
Test = Callable[[str, Array], BoolArray]


@dataclass
class Hits:
    """How many values of an array are at fault, and the first: its row, and its index in that."""

    count: int
    row: int
    index: tuple[int, ...]
    value: str
    # All the episodes that have such a value.
    episodes: set[int]

    def column_text(self, field: Field) -> str:
        """Return `, column 6 (gripper)`. It is empty for a field of single numbers."""
        numbers = ", ".join(map(str, self.index))
        return noted(f", column {numbers}", column_name(field, self.index)) if numbers else ""


def _search(
    arrays: Mapping[str, Field], test: Test, offsets: IndexArray
) -> tuple[dict[str, Hits], list[Finding]]:
    """Return the hits in each array that has any, and a finding for each that cannot be read.

    Args:
        offsets: The row at which each episode starts in the arrays.
    """
    hits: dict[str, Hits] = {}
    errors: dict[str, DataError] = {}
    spoilt: dict[str, set[int]] = {}
    work = partial(_search_piece, arrays, test, offsets)
    for piece in runner.anywhere(work, pieces_of(arrays), "Checking values"):
        for (path, *span), found in piece:
            if isinstance(found, DataError):
                errors.setdefault(path, found)
                episodes = unreadable_episodes(arrays[path], offsets, *span)
                spoilt.setdefault(path, set()).update(episodes)
            elif (first := hits.setdefault(path, found)) is not found:
                first.count += found.count
                first.episodes |= found.episodes
    unreadable = [
        replace(Finding.of_error("unreadable", error, path), episodes=_ordered(spoilt[path]))
        for path, error in errors.items()
    ]
    return {path: hits[path] for path in arrays if path in hits}, unreadable


def _search_piece(
    arrays: Mapping[str, Field], test: Test, offsets: IndexArray, piece: list[Span]
) -> list[tuple[Span, Hits | DataError]]:
    found: list[tuple[Span, Hits | DataError]] = []
    for span in piece:
        path, start, stop = span
        try:
            block = arrays[path].read(start, stop)
        except DataError as error:
            found.append((span, error))
            continue
        if (faults := test(path, block)).any():
            row, *index = map(int, np.unravel_index(faults.argmax(), faults.shape))
            rows = start + np.flatnonzero(faults.reshape(len(faults), -1).any(axis=1))
            episodes = set((offsets.searchsorted(rows, "right") - 1).tolist())
            value = f"{block[row, *index]!s}"
            found.append(
                (span, Hits(int(faults.sum()), start + row, tuple(index), value, episodes))
            )
    return found


def unreadable_episodes(field: Field, offsets: IndexArray, start: int, stop: int) -> list[int]:
    """Read the rows of a block that failed again, episode by episode. Return those that fail."""
    failed = []
    for episode, low, high in views.overlaps(offsets, start, stop):
        try:
            field.read(offsets[episode] + low, offsets[episode] + high)
        except DataError:
            failed.append(episode)
    return failed


def _ordered(episodes: set[int]) -> IndexArray:
    return np.array(sorted(episodes), np.int64)


def _is_not_finite(path: str, block: Array) -> BoolArray:
    return ~np.isfinite(block) if block.dtype.kind == "f" else np.zeros(0, bool)


def _not_finite_text(name: str, hits: Hits, place: str, field: Field) -> str:
    return (
        f"{name} holds {counted(hits.count, 'NaN or infinite value')}; the first is "
        f"{hits.value} in {place}{hits.column_text(field)}."
    )


def bad_values(dataset: Dataset) -> Iterator[Finding]:
    """Read every field and known final value, and report those that fail or are not finite."""
    # The search for black and frozen cameras decodes all frames, and reports those that fail.
    fields = {
        path: field
        for path, field in dataset.fields.items()
        if _may_fail(field) and (field.kind != "image" or field.dtype.kind == "f")
    }
    found, unreadable = _search(fields, _is_not_finite, dataset.offsets)
    yield from unreadable
    for path, hits in found.items():
        yield _not_finite(dataset, path, path, hits, Place.of_row(dataset.offsets, hits.row))

    for path, final in dataset.finals.items():
        values, offsets = (
            views.take(final.values, np.flatnonzero(final.known)),
            views.offsets_of(final.known),
        )
        found, unreadable = _search(
            {path: values} if _may_fail(values) else {}, _is_not_finite, offsets
        )
        yield from unreadable
        for hits in found.values():
            episode = min(hits.episodes)
            place = Place(episode, int(dataset.lengths[episode]))
            yield _not_finite(dataset, path, f"episodes/final/{path}", hits, place)


def _not_finite(dataset: Dataset, path: str, name: str, hits: Hits, place: Place) -> Finding:
    episodes = _ordered(hits.episodes)
    message = (
        f"{_not_finite_text(name, hits, place.text(dataset), dataset[path])} That spoils "
        f"{episodes_text(dataset, episodes)}. Mask the others with `clean`, or leave out the "
        "field with --drop."
    )
    return Finding("not-finite", message, name, *place, hits.count, episodes)


def text_observations(dataset: Dataset) -> Iterator[Finding]:
    observed = dataset.paths("observations")
    if not any(dataset[path].is_numeric for path in observed):
        message = (
            f"The observations ({listing(observed, 4)}) are only {dataset[observed[0]].kind}, with "
            "no numbers or pictures. If they are paths to frames, load those in a script and "
            "hand the episodes to offlinekit.from_episodes."
        )
        yield Finding("text-observations", message, "observations")


def _may_fail(field: Field) -> bool:
    """A field with a digest was read to check that. Its encoded frames were not decoded, though."""
    return field.dtype.kind == "f" or not field.recorded_digest or field.encoding is not None


def bad_values_in_export(arrays: Mapping[str, Field]) -> Iterator[Finding]:
    """As `bad_values`, for an export, whose arrays have rows but no episodes."""
    found, unreadable = _search(arrays, _is_not_finite, np.zeros(1, np.int64))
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
    offsets = views.offsets_of(real_lengths(dataset))
    found, unreadable = _search(actions, partial(_is_outside, bounds), offsets)
    yield from unreadable
    for path, hits in found.items():
        field, place = dataset[path], Place.of_row(offsets, hits.row)
        low, high = bounds[path].low[hits.index], bounds[path].high[hits.index]
        extent = f"from {low:g} to {high:g} {column_unit(field, hits.index)}".rstrip()
        message = (
            f"{path} holds {counted(hits.count, 'value')} outside its space; the first is "
            f"{hits.value} in {place.text(dataset)}{hits.column_text(field)}, where the "
            f"{declared[path]['type']} runs {extent}. Clip them with `edit`."
        )
        yield Finding(
            "action-out-of-space", message, path, *place, hits.count, _ordered(hits.episodes)
        )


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
