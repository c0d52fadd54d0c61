"""The scan: one look at each episode, for its length, shapes, flags, columns and faults."""

import math
import os
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import xxhash

from offlinekit.core import limits, paths
from offlinekit.core.dtypes import as_flags, differing_rows, held
from offlinekit.core.episode_columns import join_columns
from offlinekit.core.errors import DataError
from offlinekit.core.fields import BLOCK_BYTES, kind_of
from offlinekit.core.types import TEXT, Array, BoolArray, IndexArray, Shape
from offlinekit.formats.episodic.protocol import Episode, Episodes, IncompleteError, Rows
from offlinekit.formats.options import ReadOptions
from offlinekit.storage.files import reading, stamp_of

# Opening an array costs more than reading one this small, so the scan keeps its rows.
_SMALL_BYTES = 8 << 10
_ROOTS = (*paths.ROOTS, "next_observations")


class Spec(NamedTuple):
    """What an episode's array is like, whatever its length."""

    row_shape: Shape
    dtype: np.dtype[Any]
    # The array whose last row is the value after the last step: this one, or its `next_` twin.
    final_in: str | None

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


@dataclass(frozen=True, eq=False)
class Batch:
    """Consecutive sound episodes with the same fields, shapes and types."""

    indices: IndexArray
    lengths: IndexArray
    specs: dict[str, Spec]
    # Every path that some episode has, including those that `--keep` and `--drop` leave out.
    available: tuple[str, ...]
    # The small arrays, end to end, and the small final values.
    rows: dict[str, Array]
    finals: dict[str, Array]
    # The rows of the batch at which each stored flag is set.
    flags: dict[str, IndexArray]
    columns: dict[str, Array]
    missing: dict[str, BoolArray]
    # The largest rounding error between a stored next observation and the following row.
    next_difference: float

    def __len__(self) -> int:
        return len(self.indices)


@dataclass(eq=False)
class Scan:
    """What was found in some consecutive episodes."""

    batches: list[Batch] = field(default_factory=list)
    # Why each episode cannot be used, by its index. See `IncompleteError` for the difference.
    bad: dict[int, str] = field(default_factory=dict)
    incomplete: dict[int, str] = field(default_factory=dict)
    # Of all episodes, bad ones too: their own files and the total size of those, and for each
    # episode a number that changes when its files do.
    files: list[str] = field(default_factory=list)
    size: int = 0
    stamps: list[int] = field(default_factory=list)

    def extend(self, other: "Scan") -> None:
        self.batches += other.batches
        self.bad |= other.bad
        self.incomplete |= other.incomplete
        self.files += other.files
        self.size += other.size
        self.stamps += other.stamps


@dataclass(frozen=True, eq=False)
class Scanner:
    """Scans a range of episodes. It may run in another process."""

    episodes: Episodes
    options: ReadOptions
    # How many bytes of each episode's small arrays may be kept.
    allowance: int

    def __call__(self, indices: range) -> Scan:
        scan, sound = Scan(), []
        for index in indices:
            self._note_files(index, scan)
            try:
                with reading(where := self.episodes.place(index)):
                    sound.append(self._scan(index, self.episodes.open(index), where))
            except IncompleteError as error:
                scan.incomplete[index] = error.message
            except DataError as error:
                scan.bad[index] = error.message
        for _, alike in groupby(sound, lambda scanned: (scanned.specs, scanned.flags.keys())):
            scan.batches.append(_batch(list(alike), self.episodes.where))
        return scan

    def _note_files(self, index: int, scan: Scan) -> None:
        files = filter(os.path.isfile, self.episodes.files(index))
        statuses = {str(file): os.stat(file) for file in files}
        stamp = " ".join([self.episodes.names[index], *map(stamp_of, statuses.values())])
        scan.files += statuses
        scan.size += sum(status.st_size for status in statuses.values())
        scan.stamps.append(xxhash.xxh3_64_intdigest(stamp.encode(errors="replace")))

    def _scan(self, index: int, episode: Episode, where: str) -> _Scanned:
        scanned = _Scanned(index, episode.length(), tuple(episode.paths()))
        if not 0 < scanned.length <= limits.MAX_STEPS:
            raise DataError(f"{where} has {scanned.length or 'no'} steps.")
        wanted = {p: episode.array(p) for p in scanned.available if self.options.wants(p)}
        # Recorders write an empty array for what they did not record.
        arrays = {path: array for path, array in wanted.items() if array.shape[:1] != (0,)}
        for path, array in arrays.items():
            _require_shape(array, path, scanned.length, where)
        for flag in paths.FLAGS:
            if flag in arrays:
                values = arrays.pop(flag)[0 : scanned.length]
                scanned.flags[flag] = as_flags(values, f"{where}: {flag}")

        for path in arrays:
            if paths.root_of(path) != "next_observations":
                _add_spec(scanned, path, arrays, where)
        _keep_small_arrays(scanned, arrays, self.allowance)
        if self.options.on_error == "skip":
            # Damage must show now, while the episode can still be left out.
            for path in (path for path in scanned.specs if path not in scanned.rows):
                for start, stop in _spans(arrays[path]):
                    arrays[path][start:stop]
        scanned.columns = {name: held(value)[None] for name, value in episode.columns().items()}
        return scanned


def _require_shape(array: Rows, path: str, length: int, where: str) -> None:
    root = paths.root_of(path)
    if root not in _ROOTS:
        raise DataError(f"{where}: {path} is not the name of a field. Call it infos/{path}.")
    may_have_final = root not in (*paths.FLAGS, "rewards", "next_observations")
    if array.shape[:1] not in ((length,), (length + may_have_final,)):
        rows = f"{array.shape[0]:,} rows" if array.shape else "a single value"
        raise DataError(f"{where} has {rows} of {path} for {length:,} steps.")
    if _row_bytes(array) > limits.MAX_ROW_BYTES:
        raise DataError(f"{where}: a row of {path} is over 256 MiB, the limit. Use --drop {path}.")
    is_one_number = array.shape[1:] in ((), (1,)) and array.dtype != TEXT
    if root == "rewards" and not (path == root and is_one_number):
        raise DataError(f"{where}: rewards is not one number per step. Use --drop rewards.")


def _add_spec(scanned: _Scanned, path: str, arrays: dict[str, Rows], where: str) -> None:
    array, final_in = arrays[path], None
    if array.shape[0] > scanned.length:
        final_in = path
    elif f"next_{path}" in arrays:
        final_in = f"next_{path}"
        difference = _next_difference(array, arrays[final_in], path, where)
        scanned.next_difference = max(scanned.next_difference, difference)
    dtype = np.result_type(array.dtype, arrays[final_in or path].dtype)
    scanned.specs[path] = Spec(array.shape[1:], dtype, final_in)


def _next_difference(observations: Rows, following: Rows, path: str, where: str) -> float:
    """Require that each next observation is the following row. Return the largest rounding."""
    fix = "Leave them out with --drop next_observations."
    if observations.shape != following.shape:
        raise DataError(f"{where}: next_{path} and {path} differ in shape. {fix}")
    largest = 0.0
    for start, stop in _spans(observations):
        after = observations[start + 1 : min(stop + 1, observations.shape[0])]
        rows, difference = differing_rows(following[start:stop][: len(after)], after)
        if len(rows):
            raise DataError(
                f"{where}: next_{path} at step {start + rows[0]} is not {path} at the step after. "
                + fix
            )
        largest = max(largest, difference)
    return largest


def _keep_small_arrays(scanned: _Scanned, arrays: dict[str, Rows], allowance: int) -> None:
    """Keep each small array, or at least its final value, while the allowance lasts."""
    # Beside decoding pictures, opening an episode again for its rows costs nothing.
    has_pictures = any(kind_of(a.shape[1:], a.dtype) == "image" for a in arrays.values())
    length = scanned.length
    for path, spec in scanned.specs.items():
        array = arrays[path]
        room, row_bytes = min(allowance, _SMALL_BYTES), _row_bytes(array)
        if not has_pictures and (length + 1) * row_bytes <= room:
            array = array[0 : array.shape[0]]
            scanned.rows[path] = array[0:length]
            allowance -= length * row_bytes
        if spec.final_in and row_bytes <= room:
            holder = array if spec.final_in == path else arrays[spec.final_in]
            scanned.finals[path] = holder[holder.shape[0] - 1 : holder.shape[0]]
            allowance -= row_bytes


def _row_bytes(array: Rows) -> int:
    item_bytes = 64 if array.dtype == TEXT else array.dtype.itemsize
    return max(1, math.prod(array.shape[1:]) * item_bytes)


def _spans(array: Rows) -> list[tuple[int, int]]:
    rows, step = array.shape[0], max(1, BLOCK_BYTES // _row_bytes(array))
    return [(start, min(start + step, rows)) for start in range(0, rows, step)]


def _batch(episodes: list[_Scanned], where: str) -> Batch:
    def joined(arrays: list[dict[str, Array]]) -> dict[str, Array]:
        common = (path for path in arrays[0] if all(path in other for other in arrays))
        return {path: np.concatenate([other[path] for other in arrays]) for path in common}

    flags = joined([episode.flags for episode in episodes])
    columns, missing = join_columns([e.columns for e in episodes], [1] * len(episodes), where)
    return Batch(
        indices=np.array([episode.index for episode in episodes]),
        lengths=np.array([episode.length for episode in episodes]),
        specs=episodes[0].specs,
        available=tuple({path: None for episode in episodes for path in episode.available}),
        rows=joined([episode.rows for episode in episodes]),
        finals=joined([episode.finals for episode in episodes]),
        flags={flag: np.flatnonzero(values) for flag, values in flags.items()},
        columns=columns,
        missing=missing,
        next_difference=max(episode.next_difference for episode in episodes),
    )
