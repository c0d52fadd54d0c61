"""Looks at each episode of a source once: its shapes, flags, columns and soundness."""

import math
import os
from collections.abc import Sequence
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
from offlinekit.formats.episodic.protocol import Episode, EpisodeReader, Gap, Rows
from offlinekit.formats.options import ReadOptions
from offlinekit.storage.files import reading, stamp_of

SKIP_ADVICE = "Use --on-error skip to leave such episodes out."
# Opening an array costs more than reading one this small, so the scan keeps it.
_SMALL_BYTES = 8 << 10


class Spec(NamedTuple):
    row_shape: Shape
    dtype: np.dtype[Any]
    # The array whose last row is the value after the last step, if there is one.
    final_in: str | None


@dataclass
class _Scanned:
    """One sound episode."""

    index: int
    length: int
    available: tuple[str, ...]
    schema: dict[str, Spec] = field(default_factory=dict)
    rows: dict[str, Array] = field(default_factory=dict)
    finals: dict[str, Array] = field(default_factory=dict)
    flags: dict[str, Array] = field(default_factory=dict)
    columns: dict[str, Array] = field(default_factory=dict)
    tolerated: float = 0.0
    keeps_rows: bool = True


@dataclass(frozen=True, eq=False)
class Batch:
    """Consecutive sound episodes with the same fields, shapes and types."""

    indices: IndexArray
    lengths: IndexArray
    schema: dict[str, Spec]
    # Every path that some episode has, wanted or not.
    available: tuple[str, ...]
    # The small arrays, end to end, and the small final values.
    rows: dict[str, Array]
    finals: dict[str, Array]
    # The rows of the batch at which each stored flag is set.
    flags: dict[str, IndexArray]
    columns: dict[str, Array]
    missing: dict[str, BoolArray]
    tolerated: float


@dataclass(frozen=True, eq=False)
class Scan:
    batches: list[Batch]
    # The message for each bad episode, by its index.
    bad: dict[int, str]
    # For every episode, bad ones too.
    files: list[str]
    stamps: list[int]
    size: int


def scan_episodes(
    reader: EpisodeReader[Any],
    options: ReadOptions,
    allowance: int,
    task: tuple[int, Sequence[Any]],
) -> Scan:
    """Scan keys that start at some index, keeping up to `allowance` bytes of each episode."""
    first, keys = task
    sound, bad, stamps, size = [], {}, [], 0
    files: list[str] = []
    for index, key in enumerate(keys, first):
        try:
            with reading(where := reader.where(key)):
                sound.append(_scan(index, reader.open(key), where, options, allowance))
        except DataError as error:
            if options.on_error == "stop" and not isinstance(error, Gap):
                raise DataError(f"{error}\n{SKIP_ADVICE}") from error
            bad[index] = str(error)
        found = {str(path): os.stat(path) for path in reader.files(key) if os.path.isfile(path)}
        files += found
        size += sum(status.st_size for status in found.values())
        stamp = " ".join([reader.label(key), *map(stamp_of, found.values())])
        stamps.append(xxhash.xxh3_64_intdigest(stamp.encode(errors="replace")))
    alike = groupby(sound, lambda scanned: (scanned.schema, scanned.flags.keys()))
    batches = [_batch(list(group), reader.where(keys[0])) for _, group in alike]
    return Scan(batches, bad, files, stamps, size)


def _scan(
    index: int, episode: Episode, where: str, options: ReadOptions, allowance: int
) -> _Scanned:
    scanned = _Scanned(index, episode.length(), tuple(episode.paths()))
    if not 0 < scanned.length <= limits.MAX_STEPS:
        raise DataError(f"{where} has {scanned.length or 'no'} steps.")
    arrays = {path: episode.array(path) for path in scanned.available if options.wants(path)}
    for path, array in arrays.items():
        _require_shape(array, path, scanned.length, where)
    for flag in paths.FLAGS:
        if flag in arrays:
            values = arrays.pop(flag)[0 : scanned.length]
            scanned.flags[flag] = as_flags(values, f"{where}: {flag}")
    # Beside decoding pictures, opening an episode again for its rows costs nothing.
    scanned.keeps_rows = all(kind_of(a.shape[1:], a.dtype) != "image" for a in arrays.values())

    for path, array in arrays.items():
        if paths.root_of(path) == "next_observations":
            continue
        final_in = path if array.shape[0] > scanned.length else None
        if final_in is None and f"next_{path}" in arrays:
            final_in = f"next_{path}"
            gap = _compare(array, arrays[final_in], path, where)
            scanned.tolerated = max(scanned.tolerated, gap)
        dtype = np.result_type(array.dtype, arrays[final_in or path].dtype)
        scanned.schema[path] = Spec(array.shape[1:], dtype, final_in)
        allowance -= _keep(scanned, path, array, arrays.get(final_in or ""), allowance)
        if options.on_error == "skip" and path not in scanned.rows:
            # Damage must show now, while the episode can still be left out.
            for start, stop in _spans(array):
                array[start:stop]
    scanned.columns = {name: held(value)[None] for name, value in episode.columns().items()}
    return scanned


def _require_shape(array: Rows, path: str, length: int, where: str) -> None:
    only_steps = paths.root_of(path) in (*paths.FLAGS, "rewards", "next_observations")
    if array.shape[:1] not in ((length,), (length if only_steps else length + 1,)):
        rows = f"{array.shape[0]:,} rows" if array.shape else "a single value"
        raise DataError(f"{where} has {rows} of {path} for {length:,} steps.")
    if _row_bytes(array) > limits.MAX_ROW_BYTES:
        raise DataError(f"{where}: a row of {path} is over 256 MiB, the limit. Use --drop {path}.")
    if paths.root_of(path) == "rewards" and (
        path != "rewards" or array.shape[1:] not in ((), (1,)) or array.dtype == TEXT
    ):
        raise DataError(f"{where}: rewards is not one number per step. Use --drop rewards.")


def _row_bytes(array: Rows) -> int:
    return max(
        1, math.prod(array.shape[1:]) * (64 if array.dtype == TEXT else array.dtype.itemsize)
    )


def _spans(array: Rows) -> list[tuple[int, int]]:
    rows, step = array.shape[0], max(1, BLOCK_BYTES // _row_bytes(array))
    return [(start, min(start + step, rows)) for start in range(0, rows, step)]


def _keep(scanned: _Scanned, path: str, array: Rows, final: Rows | None, allowance: int) -> int:
    """Keep a small array, or at least its small final value. Returns the bytes kept."""
    room, row_bytes, length = min(allowance, _SMALL_BYTES), _row_bytes(array), scanned.length
    kept = 0
    if scanned.keeps_rows and (length + 1) * row_bytes <= room:
        values = array[0 : array.shape[0]]
        scanned.rows[path], kept = values[:length], length * row_bytes
        final = values if final is array else final
    if final is not None and row_bytes <= room:
        scanned.finals[path] = final[final.shape[0] - 1 : final.shape[0]]
        kept += row_bytes
    return kept


def _compare(observations: Rows, following: Rows, path: str, where: str) -> float:
    fix = "Leave them out with --drop next_observations."
    if observations.shape != following.shape:
        raise DataError(f"{where}: next_{path} and {path} differ in shape. {fix}")
    tolerated = 0.0
    for start, stop in _spans(observations):
        after = observations[start + 1 : min(stop + 1, observations.shape[0])]
        rows, gap = differing_rows(following[start:stop][: len(after)], after)
        if len(rows):
            raise DataError(
                f"{where}: next_{path} at step {start + rows[0]} is not {path} at the step after. "
                + fix
            )
        tolerated = max(tolerated, gap)
    return tolerated


def _batch(episodes: list[_Scanned], where: str) -> Batch:
    def joined(arrays: list[dict[str, Array]]) -> dict[str, Array]:
        common = (path for path in arrays[0] if all(path in other for other in arrays))
        return {path: np.concatenate([other[path] for other in arrays]) for path in common}

    flags = joined([episode.flags for episode in episodes])
    columns, missing = join_columns([e.columns for e in episodes], [1] * len(episodes), where)
    return Batch(
        indices=np.array([episode.index for episode in episodes]),
        lengths=np.array([episode.length for episode in episodes]),
        schema=episodes[0].schema,
        available=tuple({path: None for episode in episodes for path in episode.available}),
        rows=joined([episode.rows for episode in episodes]),
        finals=joined([episode.finals for episode in episodes]),
        flags={flag: np.flatnonzero(values) for flag, values in flags.items()},
        columns=columns,
        missing=missing,
        tolerated=max(episode.tolerated for episode in episodes),
    )
