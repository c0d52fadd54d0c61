"""Faults in single numbers, and what is usual among episodes that were recorded alike.

NaN, infinity, constant columns and actions out of bounds need no comparison. Other searches judge
each episode by its `Peers`, so that no threshold is in the units of the data. What counts as
frozen, a spike or short always comes from the other episodes, and so a fault that most of them
share is not found. Padding is never at fault.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple, Self, TypeVar

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, counted, listing
from offlinekit.base.types import Array, BoolArray, FloatArray, IndexArray
from offlinekit.checks.finding import Finding, Place, column_name, column_unit, episodes_text, noted
from offlinekit.dataset import pieces
from offlinekit.dataset.absorbing import real_fields
from offlinekit.dataset.change import real_values
from offlinekit.dataset.dataset import Dataset, Variable
from offlinekit.dataset.reduce import real_lengths, real_variables
from offlinekit.dataset.take import part_of
from offlinekit.fields import spaces, views
from offlinekit.fields.dtypes import TOLERANCE
from offlinekit.fields.field import Field
from offlinekit.measure.columns import CONSTANT_STD, figures_of
from offlinekit.storage.blocks import Span, pieces_of

Result = TypeVar("Result")

# A source with fewer episodes is judged together with the other such sources.
_LEAST_PEERS = 3
# What is usual is learnt from this many episodes, and of each this many rows.
_SAMPLED_EPISODES, SAMPLED_ROWS = 48, 1000


class Stretches(NamedTuple):
    """For each episode, the first row and the length of one run of its rows."""

    starts: IndexArray
    lengths: IndexArray


class Samples(NamedTuple):
    """The first rows of some episodes, as `as_finite` gives them, and the moves between those."""

    rows: FloatArray
    offsets: IndexArray
    moves: FloatArray
    move_offsets: IndexArray


class Peers:
    """Some episodes of a dataset, end to end and without their self-loops."""

    def __init__(self, whole: Dataset, numbers: IndexArray) -> None:
        self._whole, self._numbers = whole, numbers
        is_all = len(numbers) == whole.episodes
        self.dataset = whole if is_all else part_of(whole, numbers)
        self.fields = real_fields(self.dataset)
        self.lengths = real_lengths(self.dataset)
        self.offsets = views.offsets_of(self.lengths)

    @classmethod
    def groups_of(cls, dataset: Dataset) -> list[Self]:
        sources = dataset.columns["source"]
        sources = np.where(np.bincount(sources)[sources] < _LEAST_PEERS, -1, sources)
        keys = [sources[:, None]]
        for variable in dataset.variables.values():
            if variable.real is not None:
                # Episodes with other padding come from another robot.
                masks = variable.real.take(dataset.first_rows)
                keys.append(masks.reshape(len(masks), -1))
        kinds = sources
        if len(keys) > 1:
            kinds = np.unique(np.hstack(keys), axis=0, return_inverse=True)[1].ravel()
        groups = (cls(dataset, episodes) for episodes in grouped(kinds))
        return [peers for peers in groups if peers.offsets[-1]]

    def __len__(self) -> int:
        return len(self._numbers)

    def numbers(self, *roots: str) -> dict[str, Field]:
        """Return the fields of low-dimensional numbers under these roots, as they were recorded."""
        chosen = {}
        for path in chain.from_iterable(map(self.dataset.paths, roots)):
            holds_numbers = self.dataset[path].kind in ("float", "integer")
            if (
                holds_numbers
                and 0 not in self.fields[path].shape
                and not self.is_padding(path).all()
            ):
                chosen[path] = self.fields[path]
        return unnormalized(self.dataset, chosen)

    def is_padding(self, path: str) -> BoolArray:
        """Return whether a field, or each of its columns, is padding in these episodes."""
        mask = self.dataset.variable(path).real
        return np.zeros((), bool) if mask is None else ~mask.read(0, 1)[0]

    def spread_out(self, least_length: int) -> IndexArray:
        """Return some episodes of at least this length to learn from, evenly from first to last."""
        episodes = np.flatnonzero(self.lengths >= least_length)
        return episodes[:: len(episodes) // _SAMPLED_EPISODES + 1]

    @cached_property
    def sampled_runs(self) -> list[views.Runs]:
        """The first rows of some episodes to learn from. The pieces of one count together."""
        _, origins = np.unique(pieces.origins(self.dataset), return_inverse=True)
        usable = np.flatnonzero(np.bincount(origins, np.maximum(self.lengths - 1, 0)) >= 2)
        runs = []
        for origin in usable[:: len(usable) // _SAMPLED_EPISODES + 1]:
            moving = np.flatnonzero((origins == origin) & (self.lengths > 1))
            lengths = np.diff(np.minimum(views.offsets_of(self.lengths[moving]), SAMPLED_ROWS))
            runs.append(views.Runs(self.offsets[moving], lengths))
        return runs

    @cached_property
    def _sampled_rows(self) -> tuple[views.Runs, IndexArray, IndexArray]:
        """All those rows; the place at which each sample starts; and the places that move on."""
        rows = [runs.between(0, len(runs)) for runs in self.sampled_runs]
        offsets = views.offsets_of([len(each) for each in rows])
        together = np.concatenate(rows)
        inner = np.flatnonzero(np.diff(self.episode_of(together)) == 0)
        return views.Runs.of_rows(together), offsets, inner

    def samples(self, field: Field) -> Iterator[Samples]:
        """Yield the sampled rows of a field, as many episodes at a time as make about a block."""
        if not self.sampled_runs:
            return
        runs, offsets, inner = self._sampled_rows
        sampled, at_once = views.take(field, runs), max(1, field.block_rows // SAMPLED_ROWS)
        for first in range(0, len(offsets) - 1, at_once):
            edges = offsets[first : first + at_once + 1]
            rows = as_finite(sampled.read(edges[0], edges[-1]))
            move_edges = inner.searchsorted(edges)
            moves = np.diff(rows, axis=0)[inner[move_edges[0] : move_edges[-1]] - edges[0]]
            yield Samples(rows, edges - edges[0], moves, move_edges - move_edges[0])

    def column_text(self, path: str, column: int, value: float | None = None) -> str:
        """Return `column 6 (gripper)` for a place in a flat row; and `is 0.3 m` for a value."""
        field = self.dataset[path]
        index = tuple(map(int, np.unravel_index(column, self.fields[path].row_shape or (1,))))
        text = noted(f"column {', '.join(map(str, index))}", column_name(field, index))
        if value is None:
            return text
        return f"{text} is {value:.4g} {column_unit(field, index)}".rstrip()

    def episode_of(self, rows: IndexArray) -> IndexArray:
        return self.offsets.searchsorted(rows, "right") - 1

    def is_first_row(self) -> BoolArray:
        is_first = np.zeros(self.offsets[-1] + 1, bool)
        is_first[self.offsets] = True
        return is_first[:-1]

    def longest_stretches(self, flags: BoolArray) -> Stretches:
        """Return each episode's longest run of rows whose flag is set. It may have length 0."""
        goes_on = np.append(False, flags[1:] & flags[:-1]) & ~self.is_first_row()
        starts = np.flatnonzero(flags & ~goes_on)
        lengths = np.flatnonzero(flags & ~np.append(goes_on[1:], False)) + 1 - starts
        episodes = self.episode_of(starts)
        # By episode, longest first.
        order = np.lexsort((-lengths, episodes))
        longest = order[np.diff(episodes[order], prepend=-1) > 0]
        result = Stretches(self.offsets[:-1].copy(), np.zeros(len(self), np.int64))
        result.starts[episodes[longest]] = starts[longest]
        result.lengths[episodes[longest]] = lengths[longest]
        return result

    def finding(
        self, code: str, field: str | None, rows: IndexArray, fault: str, first: str
    ) -> Finding:
        """Return a finding of a fault that starts at each of these rows, which are in order.

        Args:
            fault: What is wrong, to be followed by "in episode 3".
            first: What to say of the first occurrence, to be followed by "at step 40".
        """
        own, firsts = np.unique(self.episode_of(rows), return_index=True)
        episodes, steps = self.in_whole(own), rows[firsts] - self.offsets[own]
        place = Place(int(episodes[0]), int(steps[0]))
        where = place.text(self._whole) if len(episodes) > 1 else place.step_text(self._whole)
        message = f"{fault} in {episodes_text(self._whole, episodes)}: {first} at {where}."
        return Finding(code, message, field, *place, len(rows), episodes, steps)

    def in_whole(self, episodes: IndexArray) -> IndexArray:
        """Return the numbers that these episodes have in the whole dataset."""
        return self._numbers[episodes]


def grouped(keys: IndexArray) -> list[IndexArray]:
    """Return the places of each distinct key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def unnormalized(dataset: Dataset, fields: Mapping[str, Field]) -> dict[str, Field]:
    """Undo the recorded scaling of these fields, so that angles are angles and zero is zero."""
    result = dict(fields)
    for affine in reversed(dataset.manifest.affines()):
        if affine.field in result:
            result[affine.field] = views.Mapped(affine.invert, result[affine.field])
    return result


def as_finite(rows: Array) -> FloatArray:
    """Return rows flattened, with 0 for what is not finite."""
    rows = rows.reshape(len(rows), -1).astype(np.float64)
    rows[~(np.abs(rows) < 1e150)] = 0
    return rows


def usual(values: Array, level: float = 0.75) -> Array:
    """Return a figure per episode that most episodes stay within, however far out a few are."""
    return np.asarray(np.quantile(values, level, axis=0, method="lower"))


def over_steps(
    fields: Mapping[str, Field], function: Callable[[str, Array, Array], Result]
) -> Iterator[tuple[str, int, Result]]:
    """Yield a field's path, a block's first row, and `function(path, rows before, rows)`.

    Rows are flattened. The row before the very first is that row itself.
    """
    work = partial(_over_piece, fields, function)
    for results in runner.anywhere(work, pieces_of(fields), "Checking episodes"):
        yield from results


def _over_piece(
    fields: Mapping[str, Field], function: Callable[[str, Array, Array], Result], piece: list[Span]
) -> list[tuple[str, int, Result]]:
    results = []
    for path, start, stop in piece:
        block = fields[path].read(max(0, start - 1), stop)
        if start == 0:
            block = np.concatenate([block[:1], block])
        block = block.reshape(stop - start + 1, -1)
        with np.errstate(invalid="ignore", over="ignore"):
            results.append((path, start, function(path, block[:-1], block[1:])))
    return results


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
            elif path in hits:
                hits[path].count += found.count
                hits[path].episodes |= found.episodes
            else:
                hits[path] = found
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
        faults = test(path, block)
        if faults.any():
            row, *index = map(int, np.unravel_index(faults.argmax(), faults.shape))
            rows = start + np.flatnonzero(faults.reshape(len(faults), -1).any(axis=1))
            episodes = set((offsets.searchsorted(rows, "right") - 1).tolist())
            value = f"{block[row, *index]!s}"
            hits = Hits(int(faults.sum()), start + row, tuple(index), value, episodes)
            found.append((span, hits))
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
        values = views.take(final.values, np.flatnonzero(final.known))
        if not _may_fail(values):
            continue
        found, unreadable = _search({path: values}, _is_not_finite, views.offsets_of(final.known))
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
        "field with " + Setting("drop") + "."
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
    real, declared = real_variables(dataset), dataset.spaces
    actions, bounds = {}, {}
    for path in dataset.paths("actions"):
        if path in declared and real[path].rows.is_numeric:
            low, high = spaces.bounds(declared[path], real[path].rows.row_shape)
            bounds[path] = _Bounds(low, high, is_discrete=declared[path]["type"] != "Box")
            actions[path] = _without_padding(real[path])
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


def _without_padding(variable: Variable) -> Field:
    """Return a field with NaN, which is outside no bounds, in the place of padding."""
    if variable.real is None:
        return variable.rows
    return views.Mapped(_nan_unless, real_values(variable), variable.rows)


def _nan_unless(is_real: BoolArray, rows: Array) -> Array:
    return np.where(is_real, rows, np.nan)


def constant_columns(dataset: Dataset) -> Iterator[Finding]:
    real = real_variables(dataset)
    for path in (*dataset.paths("observations"), *dataset.paths("actions")):
        field = real[path].rows
        if len(field) < 2 or not field.is_numeric:
            continue
        columns = _constant(field) if real[path].real is None else _constant_if_real(real[path])
        if len(columns) == 0:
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


def _constant_if_real(variable: Variable) -> IndexArray:
    """As `_constant`, of the values that are no padding."""
    assert variable.real is not None
    if not variable.real.row_shape:
        rows = views.take(variable.rows, views.true_rows(variable.real))
        return _constant(rows) if len(rows) > 1 else np.empty(0, np.int64)
    figures = figures_of(variable.rows, quantiles=False, real=variable.real)
    return np.flatnonzero((figures["count"] > 1) & (figures["max"] - figures["min"] < CONSTANT_STD))


def _listed_columns(field: Field, columns: IndexArray) -> str:
    """Return `3, 27-110`; or `3 (roll), 6 (gripper)`, where columns have names."""
    if field.description.names and len(field.row_shape) == 1:
        return listing(noted(str(i), field.description.name_of(i)) for i in columns.tolist())
    spans = views.Runs.of_rows(columns).spans(0, len(columns))
    return listing(f"{start}-{stop - 1}" if stop - start > 1 else start for start, stop in spans)
