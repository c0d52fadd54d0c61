"""Faults in single values: NaN and infinity, constant columns, and actions out of bounds."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from offlinekit.core import spaces, views
from offlinekit.core.absorbing import real_fields
from offlinekit.core.dataset import Dataset
from offlinekit.core.dtypes import TOLERANCE
from offlinekit.core.errors import DataError, counted, listing
from offlinekit.core.fields import Field
from offlinekit.core.types import TEXT, Array, BoolArray, FloatArray, IndexArray
from offlinekit.inspection.check.findings import Finding
from offlinekit.statistics.per_episode import real_lengths
from offlinekit.statistics.scaling import CONSTANT_STD
from offlinekit.storage import runner
from offlinekit.storage.blocks import Span, pieces_of

# Given an array's name and a block of it, says which values are at fault.
Test = Callable[[str, Array], BoolArray]


@dataclass(frozen=True)
class Hits:
    """How many values of an array are at fault, and the first of them."""

    count: int
    row: int
    index: tuple[int, ...]
    value: str

    @property
    def column(self) -> str:
        return f", column {', '.join(map(str, self.index))}" if self.index else ""


def search(arrays: Mapping[str, Field], test: Test) -> dict[str, Hits | Finding]:
    """Return the hits in each array that has any, or why it could not be read."""
    found: dict[str, Hits | Finding] = {}
    work = partial(_search_piece, arrays, test)
    for piece in runner.anywhere(work, pieces_of(arrays), "Checking values"):
        for path, hits in piece:
            first = found.setdefault(path, hits)
            if first is not hits and isinstance(first, Hits) and isinstance(hits, Hits):
                found[path] = Hits(first.count + hits.count, first.row, first.index, first.value)
    return {path: found[path] for path in arrays if path in found}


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


def place_of(offsets: IndexArray, row: int) -> tuple[int, int]:
    """Return the episode that holds a row, and the step within it."""
    episode = int(offsets.searchsorted(row, "right")) - 1
    return episode, row - int(offsets[episode])


def not_finite(path: str, block: Array) -> BoolArray:
    return ~np.isfinite(block) if block.dtype.kind == "f" else np.zeros(0, bool)


def bad_values(dataset: Dataset) -> Iterator[Finding]:
    """Read every field and known final value, and report those that fail or are not finite."""
    known = {path: np.flatnonzero(final.known) for path, final in dataset.finals.items()}
    finals = {path: views.take(dataset.finals[path].values, rows) for path, rows in known.items()}
    for arrays in (dataset.fields, finals):
        # One that has a digest has been read to check that, and need not be inflated again.
        unread = {p: f for p, f in arrays.items() if f.dtype.kind == "f" or not f.recorded_digest}
        for path, hits in search(unread, not_finite).items():
            if isinstance(hits, Finding):
                yield hits
                continue
            if arrays is finals:
                name, episode = f"episodes/final/{path}", int(known[path][hits.row])
                step = int(dataset.lengths[episode])
            else:
                name, (episode, step) = path, place_of(dataset.offsets, hits.row)
            message = (
                f"{name} holds {counted(hits.count, 'NaN or infinite value')}; the first is "
                f"{hits.value} in episode {episode:,}, step {step:,}{hits.column}. "
                "Leave out those episodes with `select`, or the field with --drop."
            )
            yield Finding("not-finite", message, name, episode, step, hits.count)


def _outside(
    bounds: Mapping[str, tuple[FloatArray, FloatArray, bool]], path: str, block: Array
) -> BoolArray:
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
    actions = {
        path: real[path]
        for path in dataset.paths("actions")
        if path in declared and real[path].dtype != TEXT
    }
    bounds = {
        path: (*spaces.bounds(declared[path], field.row_shape), declared[path]["type"] != "Box")
        for path, field in actions.items()
    }
    for path, hits in search(actions, partial(_outside, bounds)).items():
        if isinstance(hits, Finding):
            yield hits
            continue
        episode, step = place_of(views.offsets_of(real_lengths(dataset)), hits.row)
        low, high = (bound[hits.index] for bound in bounds[path][:2])
        message = (
            f"{path} holds {counted(hits.count, 'value')} outside its space; the first is "
            f"{hits.value} in episode {episode:,}, step {step:,}{hits.column}, where the "
            f"{declared[path]['type']} runs from {low:g} to {high:g}. Clip them with `edit`."
        )
        yield Finding("action-out-of-space", message, path, episode, step, hits.count)


def constant_columns(dataset: Dataset) -> Iterator[Finding]:
    real = real_fields(dataset)
    for path in (*dataset.paths("observations"), *dataset.paths("actions")):
        field = real[path]
        if len(field) < 2 or field.kind == "text" or len(columns := _constant(field)) == 0:
            continue
        width = math.prod(field.row_shape)
        what = (
            "never changes"
            if len(columns) == width
            else f"has {counted(len(columns), 'constant column')} of {width:,}: {_ranges(columns)}"
        )
        message = f"{path} {what}. Check that it was recorded, and never divide by its std."
        count = 1 if field.kind == "image" else len(columns)
        yield Finding("constant-column", message, path, count=count)


def _constant(field: Field) -> IndexArray:
    """Return the constant columns, reading only while there are any. Of an image: all or none."""
    first = field.read(0, 1).ravel()
    columns = np.arange(len(first))
    for block in field.blocks():
        values = block.reshape(len(block), len(first))[:, columns]
        same = values == first[columns]
        if field.kind == "float" and not same.all():
            with np.errstate(invalid="ignore", over="ignore"):
                same = np.abs(values - first[columns]) < CONSTANT_STD
        columns = columns[same.all() & same[0] if field.kind == "image" else same.all(axis=0)]
        if len(columns) == 0:
            break
    return columns


def _ranges(numbers: IndexArray) -> str:
    """Return text such as `3, 27-110`."""
    runs = views.Runs.of_rows(numbers)
    spans = zip(runs.starts.tolist(), np.diff(runs.offsets).tolist(), strict=True)
    return listing(f"{start}-{start + size - 1}" if size > 1 else start for start, size in spans)
