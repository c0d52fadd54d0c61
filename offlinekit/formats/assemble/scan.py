"""The scan: one look at each episode, for its length, shapes, flags, columns and faults."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import xxhash

from offlinekit.base import limits
from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import TEXT, Array, BoolArray, IndexArray, Shape
from offlinekit.dataset.columns import join_columns
from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_flags, differing_rows, held
from offlinekit.fields.field import BLOCK_BYTES, Field
from offlinekit.fields.meaning import Meaning, default_kind
from offlinekit.formats.assemble.episodes import Episodes, IncompleteError
from offlinekit.formats.format import ReadOptions
from offlinekit.storage.inputs import identity_of, noting_links, reading
from offlinekit.storage.scratch import Shelf

# Opening its episode again costs about as much as keeping an array of this size.
_SMALL_BYTES = 64 << 10
# Text that is kept must stay in memory, where there is less room than on disk.
_TEXT_WEIGHT = 16
_ROOTS = (*paths.ROOTS, "next_observations")
_DROP_NEXT_OBSERVATIONS = "Leave them out with " + Setting("drop", "next_observations") + "."


class Spec(NamedTuple):
    """What an episode's array is like, whatever its length."""

    row_shape: Shape
    dtype: np.dtype[Any]
    # The array whose last row is the value after the last step: this one, or its `next_` twin.
    final_in: str | None
    description: Meaning
    encoding: str | None

    @property
    def is_image(self) -> bool:
        return (self.description.kind or default_kind(self.row_shape, self.dtype)) == "image"

    @property
    def form(self) -> tuple[Shape, bool]:
        """What must be equal for two arrays to be joined. Numbers of two types can be promoted."""
        return self.row_shape, self.dtype == TEXT


@dataclass
class _Scanned:
    """One sound episode. See `Batch` for the members."""

    index: int
    length: int
    available: tuple[str, ...]
    specs: dict[str, Spec] = field(default_factory=dict)
    rows: dict[str, Array] = field(default_factory=dict)
    finals: dict[str, Array] = field(default_factory=dict)
    flags: dict[str, Array] = field(default_factory=dict)
    columns: dict[str, Array] = field(default_factory=dict)
    next_difference: float = 0.0
    stamp: int = 0


@dataclass(frozen=True, eq=False)
class Batch:
    """Consecutive sound episodes with the same fields, shapes and types."""

    indices: IndexArray
    lengths: IndexArray
    specs: dict[str, Spec]
    # Every path that some episode has, including those that `keep` and `drop` leave out.
    available: tuple[str, ...]
    # The small arrays, end to end, and the small final values. `Scan.extend` makes fields of them.
    rows: dict[str, Any]
    finals: dict[str, Any]
    # The rows of the batch at which each stored flag is set.
    flags: dict[str, IndexArray]
    columns: dict[str, Array]
    missing: dict[str, BoolArray]
    # The largest rounding error between a stored next observation and the following row.
    next_difference: float
    # For each episode, a number that changes whenever its rows may have.
    stamps: Array

    def __len__(self) -> int:
        return len(self.indices)


@dataclass(eq=False)
class Scan:
    """What was found in some consecutive episodes."""

    batches: list[Batch] = field(default_factory=list)
    # Why each episode cannot be used, by its index. See `IncompleteError` for the difference.
    bad: dict[int, str] = field(default_factory=dict)
    incomplete: dict[int, str] = field(default_factory=dict)
    # How many episodes were scanned, and the size of each file that they have or link to.
    count: int = 0
    files: dict[str, int] = field(default_factory=dict)

    def extend(self, other: "Scan", shelf: Shelf) -> None:
        """Take in what a `Scanner` with that shelf found."""
        self.batches += [_with_kept(batch, shelf.put) for batch in other.batches]
        self.bad |= other.bad
        self.incomplete |= other.incomplete
        self.count += other.count
        self.files |= other.files


def _with_kept(batch: Batch, keep: Callable[[Any], Any]) -> Batch:
    """Keep each of a batch's small arrays. With no room for them, they are read when needed."""
    try:
        rows = {path: keep(values) for path, values in batch.rows.items()}
        finals = {path: keep(values) for path, values in batch.finals.items()}
    except DataError:
        rows, finals = {}, {}
    return replace(batch, rows=rows, finals=finals)


@dataclass(frozen=True, eq=False)
class Scanner:
    """Scans a range of episodes. It may run in another process.

    Attributes:
        allowance: How many bytes of each episode's small arrays may be kept.
        shelf: Where they are kept.
        shared_stamp: Text that changes when the files that all the episodes share do.
        known_sound: The stamps of episodes that an earlier run read whole, without fault.
    """

    episodes: Episodes
    options: ReadOptions
    allowance: int
    shelf: Shelf
    shared_stamp: str
    known_sound: frozenset[int]

    def __call__(self, indices: range) -> Scan:
        scan, sound = Scan(count=len(indices)), []
        for index in indices:
            try:
                with reading(self.episodes.place(index)):
                    sound.append(self._scan(index, scan))
            except IncompleteError as error:
                scan.incomplete[index] = error.message
            except DataError as error:
                scan.bad[index] = error.message
        for _, alike in groupby(sound, lambda scanned: (scanned.specs, scanned.flags.keys())):
            batch = _batch(list(alike), self.episodes.where)
            scan.batches.append(_with_kept(batch, self.shelf.hand_in))
        return scan

    def _scan(self, index: int, scan: Scan) -> _Scanned:
        where = self.episodes.place(index)
        with noting_links() as linked:
            try:
                scanned, arrays = self._open(index, where)
            finally:  # No output may replace the files of a bad episode either.
                files = (*self.episodes.files(index), *sorted(linked))
                statuses = {str(file): os.stat(file) for file in files if os.path.isfile(file)}
                scan.files |= {file: status.st_size for file, status in statuses.items()}
        parts = [self._common_stamp, self.episodes.names[index]]
        parts += [identity_of(status) for status in statuses.values()]
        parts += [f"{path} {array.shape} {array.dtype.char}" for path, array in arrays.items()]
        scanned.stamp = xxhash.xxh3_64_intdigest("\n".join(parts).encode(errors="replace"))

        for flag in paths.FLAGS:
            if flag in arrays:
                values = arrays.pop(flag).read(0, scanned.length)
                scanned.flags[flag] = as_flags(values, f"{where}: {flag}")
        for path in arrays:
            if paths.root_of(path) != "next_observations":
                scanned.specs[path] = _spec(path, arrays, scanned.length)
        _keep_small_arrays(scanned, arrays, self.allowance)
        self._verify(scanned, arrays, where)
        return scanned

    @cached_property
    def _common_stamp(self) -> str:
        return f"{self.shared_stamp} {replace(self.options, limit=None)}"

    def _open(self, index: int, where: str) -> tuple[_Scanned, dict[str, Field]]:
        """Return an episode with its columns, and the arrays that are wanted of it."""
        episode = self.episodes.open(index)
        scanned = _Scanned(index, episode.length(), tuple(episode.paths()))
        if not 0 < scanned.length <= limits.MAX_STEPS:
            raise DataError(f"{where} has {scanned.length or 'no'} steps.")
        arrays = {}
        for path in filter(self.options.wants, scanned.available):
            array = episode.array(path)
            # Recorders write an empty array for what they did not record.
            if array.shape[:1] != (0,):
                _require_shape(array, path, scanned.length, where)
                arrays[path] = array
        scanned.columns = {name: held(value)[None] for name, value in episode.columns().items()}
        return scanned, arrays

    def _verify(self, scanned: _Scanned, arrays: dict[str, Field], where: str) -> None:
        """Make the checks that read whole arrays. Frames are not decoded for a second run."""
        is_known = scanned.stamp in self.known_sound
        for path, spec in scanned.specs.items():
            if is_known and spec.is_image:
                continue
            if spec.final_in and spec.final_in != path:
                at_break = partial(self.episodes.at_break, scanned.index)
                following = arrays[spec.final_in]
                difference = _next_difference(arrays[path], following, path, where, at_break)
                scanned.next_difference = max(scanned.next_difference, difference)
            elif self.options.on_error == "skip" and path not in scanned.rows and not is_known:
                # Damage must show now, while the episode can still be left out.
                for start, stop in _spans(arrays[path]):
                    arrays[path].read(start, stop)


def _require_shape(array: Field, path: str, length: int, where: str) -> None:
    root = paths.root_of(path)
    if root not in _ROOTS:
        raise DataError(f"{where}: {path} is not the name of a field. Call it infos/{path}.")
    may_have_final = root not in (*paths.FLAGS, "rewards", "next_observations")
    if array.shape[:1] not in ((length,), (length + may_have_final,)):
        rows = f"{array.shape[0]:,} rows" if array.shape else "a single value"
        raise DataError(f"{where} has {rows} of {path} for {length:,} steps.")
    if _row_bytes(array) > limits.MAX_ROW_BYTES:
        fault = f"{where}: a row of {path} is over 256 MiB, the limit."
        raise DataError("{fault} Use {drop}.", fault=fault, drop=Setting("drop", path))
    is_one_number = array.shape[1:] in ((), (1,)) and array.dtype != TEXT
    if root == "rewards" and not (path == root and is_one_number):
        fault = f"{where}: rewards is not one number per step."
        raise DataError("{fault} Use {drop}.", fault=fault, drop=Setting("drop", "rewards"))


def _spec(path: str, arrays: dict[str, Field], length: int) -> Spec:
    array, description = arrays[path], arrays[path].description
    final_in = None
    if len(array) > length:
        final_in = path
    elif f"next_{path}" in arrays:
        final_in = f"next_{path}"
    if final_in == path and paths.root_of(path) == "infos":
        description = replace(description, timing="before")  # The first row is from the reset.
    final = arrays[final_in or path]
    dtype = array.dtype if final is array else np.result_type(array.dtype, final.dtype)
    is_stored_alike = (array.encoding, array.dtype) == (final.encoding, final.dtype)
    encoding = array.encoding if is_stored_alike else None
    return Spec(array.row_shape, dtype, final_in, description, encoding)


def _next_difference(
    observations: Field, following: Field, path: str, where: str, at_break: Callable[[], None]
) -> float:
    """Require that each next observation is the following row. Return the largest rounding."""
    fix = _DROP_NEXT_OBSERVATIONS
    if observations.shape != following.shape:
        raise DataError(f"{where}: next_{path} and {path} differ in shape. " + fix)
    largest = 0.0
    for start, stop in _spans(observations):
        after = observations.read(start + 1, min(stop + 1, len(observations)))
        stored = following.read(start, stop)[: len(after)]
        if (stored == after).all():
            continue
        rows, difference = differing_rows(stored, after)
        if len(rows):
            at_break()
            raise DataError(
                f"{where}: next_{path} at step {start + rows[0]} is not {path} at the step after. "
                + fix
            )
        largest = max(largest, difference)
    return largest


def _keep_small_arrays(scanned: _Scanned, arrays: dict[str, Field], allowance: int) -> None:
    """Keep each small array, or at least its final value, while the allowance lasts."""
    # Beside decoding pictures, opening an episode again for its rows costs nothing.
    has_pictures = any(spec.is_image for spec in scanned.specs.values())
    length = scanned.length
    for path, spec in scanned.specs.items():
        array = arrays[path]
        if spec.is_image or spec.encoding or spec.description.kind == "bytes":
            continue
        row_bytes = _row_bytes(array)
        weight = _TEXT_WEIGHT if array.dtype == TEXT else 1
        room = min(allowance // weight, _SMALL_BYTES)
        if not has_pictures and (length + 1) * row_bytes <= room:
            values = array.read(0, array.shape[0])
            scanned.rows[path] = values[:length]
            allowance -= len(values) * row_bytes * weight
            if spec.final_in == path:
                scanned.finals[path] = values[length:]
                continue
        if spec.final_in and row_bytes <= room:
            holder = arrays[spec.final_in]
            scanned.finals[path] = holder.read(len(holder) - 1, len(holder))
            allowance -= row_bytes * weight


def _row_bytes(array: Field) -> int:
    # `Field.row_bytes` reads some rows of text to measure them, which is too slow per episode.
    item_bytes = 64 if array.dtype == TEXT else array.dtype.itemsize
    return max(1, math.prod(array.shape[1:]) * item_bytes)


def _spans(array: Field) -> list[tuple[int, int]]:
    rows, step = array.shape[0], max(1, BLOCK_BYTES // _row_bytes(array))
    return [(start, min(start + step, rows)) for start in range(0, rows, step)]


def _batch(episodes: list[_Scanned], where: str) -> Batch:
    flags = _end_to_end([episode.flags for episode in episodes])
    values = [episode.columns for episode in episodes]
    columns, missing = join_columns(values, [1] * len(episodes), where)
    available = chain.from_iterable(episode.available for episode in episodes)
    return Batch(
        indices=np.array([episode.index for episode in episodes]),
        lengths=np.array([episode.length for episode in episodes]),
        specs=episodes[0].specs,
        available=tuple(dict.fromkeys(available)),
        rows=_end_to_end([episode.rows for episode in episodes]),
        finals=_end_to_end([episode.finals for episode in episodes]),
        flags={flag: np.flatnonzero(values) for flag, values in flags.items()},
        columns=columns,
        missing=missing,
        next_difference=max(episode.next_difference for episode in episodes),
        stamps=np.array([episode.stamp for episode in episodes], np.uint64),
    )


def _end_to_end(episodes: list[dict[str, Array]]) -> dict[str, Array]:
    """Join the arrays that every episode has."""
    joined = {}
    for path in episodes[0]:
        if all(path in arrays for arrays in episodes):
            joined[path] = np.concatenate([arrays[path] for arrays in episodes])
    return joined
