"""Sensors that stopped: cameras that are black or frozen, and numbers that do not change."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, counted
from offlinekit.base.types import Array, BoolArray, IndexArray
from offlinekit.checks.finding import Finding
from offlinekit.checks.values import Peers, Stretches, over_steps, unreadable_episodes, usual
from offlinekit.fields.field import Field
from offlinekit.measure.resets import state_of

# A stretch is odd if it has this many steps, and is this many times the peers' longest.
_LEAST_STEPS, _TIMES_USUAL = 15, 5
# A single number, such as a discrete action, stays the same for a while by chance.
_LEAST_OF_ONE = 60
_LEAST_BLACK_STEPS = 3
# Frames are judged by this many cells a side, each the mean of 4 x 4 of its pixels.
_CELLS, _PIXELS = 16, 4
# A frame is black if its brightest cell has under this share of the light that others' have.
_BLACK = 0.06
# A frame is still if it changes by under this share of the usual. A lossy codec adds some change.
_STILL = 0.15
# A still picture is no fault if the robot moves at under this share of its usual speed.
_AT_REST = 0.25


def _is_odd(peers: Peers, steps: IndexArray, least: int, level: float = 0.75) -> BoolArray:
    """Per episode: whether its longest stretch, of this many steps, is unlike the others'.

    One that fills its episode need not be as many times as long as theirs.
    """
    is_long = steps >= np.maximum(least, _TIMES_USUAL * usual(steps, level))
    shares = steps / np.maximum(peers.lengths, 1)
    fills = (shares == 1) & (steps >= least / 2) & (usual(shares, level) < 1 / 3)
    odd: BoolArray = is_long | fills
    return odd


def _unchanged(peers: Peers, repeats: BoolArray) -> Stretches:
    """Return the longest stretches of like rows, given whether each repeats the one before."""
    starts, lengths = peers.longest_stretches(repeats & ~peers.is_first_row())
    return Stretches(starts - (lengths > 0), np.minimum(lengths + 1, peers.lengths))


def _finding(
    peers: Peers,
    code: str,
    path: str,
    fault: str,
    stretches: Stretches,
    is_odd: BoolArray,
    what: str = "",
) -> Iterator[Finding]:
    episodes = np.flatnonzero(is_odd)
    if len(episodes) == 0:
        return
    steps, length = stretches.lengths[episodes[0]], peers.lengths[episodes[0]]
    share = "all" if steps == length else f"{steps:,} of"
    first = f"{what}for {share} {counted(length, 'step')}, starting"
    yield peers.finding(code, path, stretches.starts[episodes], fault, first)


def values(peers: Peers) -> Iterator[Finding]:
    """Look for states and actions that keep exactly one value, as the peers' never do as long."""
    fields = peers.numbers("observations", "actions")
    # A command to one joint may well stay the same, so only readings are judged column by column.
    restless = {p: _restless(peers, field) for p, field in peers.numbers("observations").items()}
    repeats = {path: np.empty((2, len(field)), bool) for path, field in fields.items()}
    for path, start, same in over_steps(fields, partial(_repeats, restless)):
        repeats[path][:, start : start + same.shape[1]] = same
    for path, field in fields.items():
        of_all, rests = repeats[path]
        stretches = _unchanged(peers, of_all)
        least = _LEAST_STEPS if math.prod(field.row_shape) > 1 else _LEAST_OF_ONE
        is_odd = _is_odd(peers, stretches.lengths, least)
        is_zero = np.zeros(len(peers), bool)
        kept = np.abs(field.take(stretches.starts[is_odd]))
        is_zero[is_odd] = kept.max(axis=tuple(range(1, kept.ndim))) < 1e-6
        for fault, chosen in (("is all zeros", is_zero), ("stays the same", is_odd & ~is_zero)):
            yield from _finding(peers, "frozen-values", path, f"{path} {fault}", stretches, chosen)
        if path in restless:
            yield from _stuck_columns(peers, path, field, restless[path], rests, is_odd)


def _restless(peers: Peers, field: Field) -> IndexArray:
    """Return the columns that hardly ever rest, as a sensor with any noise does not."""
    shares_at_rest = []
    for samples in peers.samples(field):
        repeats = samples.moves == 0
        for start, stop in pairwise(samples.move_offsets.tolist()):
            if stop - start >= _LEAST_OF_ONE:
                # The last span may be too short to tell.
                spans = (stop - start - 1) // _LEAST_STEPS
                rests = repeats[start : start + spans * _LEAST_STEPS].reshape(
                    spans, _LEAST_STEPS, -1
                )
                shares_at_rest.append(rests.all(axis=1).sum(axis=0) / spans)
    if len(shares_at_rest) < 3:
        return np.empty(0, np.int64)
    return np.flatnonzero(usual(np.array(shares_at_rest), 0.9) == 0)


def _rests(repeats: BoolArray) -> BoolArray:
    """Return whether each column repeats throughout each `_LEAST_STEPS` rows."""
    return np.logical_and.reduceat(repeats, np.arange(0, len(repeats), _LEAST_STEPS))


def _repeats(restless: Mapping[str, IndexArray], path: str, before: Array, rows: Array) -> Array:
    """Return whether each row repeats the one before, and whether a restless column rests there."""
    same = before == rows
    rests = _rests(same[:, restless.get(path, [])]).any(axis=1)
    return np.array([same.all(axis=1), rests.repeat(_LEAST_STEPS)[: len(rows)]])


def _stuck_columns(
    peers: Peers, path: str, field: Field, columns: IndexArray, rests: BoolArray, known: BoolArray
) -> Iterator[Finding]:
    """Look for one dead sensor among live ones, in the episodes that are not `known` as frozen."""
    stretches = peers.longest_stretches(rests)
    is_odd = _is_odd(peers, stretches.lengths, _LEAST_OF_ONE // 2) & ~known
    stuck = []
    # `rests` is only as exact as its spans, so each stretch is measured again around its middle.
    for episode in np.flatnonzero(is_odd).tolist():
        first, stop = peers.offsets[episode : episode + 2]
        middle = stretches.starts[episode] + stretches.lengths[episode] // 2 - first
        rows = field.read(first, stop).reshape(stop - first, -1)[:, columns]
        same = rows == rows[middle]
        # For each column: the rows on either side, without a break, that have the middle's value.
        before = np.logical_and.accumulate(same[:middle][::-1]).sum(axis=0)
        after = np.logical_and.accumulate(same[middle:]).sum(axis=0)
        longest = (before + after).argmax()
        stretches.starts[episode] = first + middle - before[longest]
        stretches.lengths[episode] = before[longest] + after[longest]
        # A joint with a coarse encoder does rest for a while, now and then.
        is_odd[episode] = stretches.lengths[episode] >= max(_LEAST_OF_ONE, len(rows) / 2)
        if is_odd[episode]:
            stuck.append(columns[longest])
    if stuck:
        fault, column = f"{path} has a stuck column", f"{peers.column_text(path, stuck[0])}, "
        yield from _finding(peers, "frozen-values", path, fault, stretches, is_odd, column)


def cameras(peers: Peers) -> Iterator[Finding]:
    """Decode every frame, and look for stretches that are black, or still while the robot moves."""
    for path, field in peers.dataset.fields.items():
        if field.kind != "image" or peers.is_padding(path).all():
            continue
        light, change, unreadable = _watched(peers, path)
        if unreadable:
            yield unreadable
        if np.isnan(light).all():
            continue
        is_black = light <= _BLACK * np.nanquantile(light, 0.95)
        black = peers.longest_stretches(is_black)
        # Judged by the best episodes, since a camera that is off may be so in most.
        is_odd = _is_odd(peers, black.lengths, _LEAST_BLACK_STEPS, level=0.25)
        yield from _finding(peers, "black-camera", path, f"{path} is black", black, is_odd)

        changes = change[~peers.is_first_row() & (change > 0)]
        if len(changes):
            still = _unchanged(peers, (change <= _STILL * np.median(changes)) & ~is_black)
            is_odd = _is_odd(peers, still.lengths, _LEAST_STEPS)
            for episode in np.flatnonzero(is_odd & (still.lengths < peers.lengths)).tolist():
                is_odd[episode] = _moves(
                    peers, episode, still.starts[episode], still.lengths[episode]
                )
            yield from _finding(peers, "frozen-camera", path, f"{path} is frozen", still, is_odd)


def _watched(peers: Peers, path: str) -> tuple[Array, Array, Finding | None]:
    """Return each frame's brightest cell, and the largest change in a cell since the one before.

    Both are NaN where frames cannot be read, which the finding then tells of.
    """
    field, axis = peers.fields[path], peers.dataset[path].channel_axis or 0
    light, change = np.full((2, len(field)), np.nan, np.float32)
    previous, errors, spoilt = None, [], []
    spans = field.spans()
    blocks = runner.anywhere(partial(_cells, field, axis), spans, "Checking frames")
    for (start, stop), cells in zip(spans, blocks, strict=True):
        if isinstance(cells, DataError):
            previous = None
            errors.append(cells)
            spoilt += unreadable_episodes(field, peers.offsets, start, stop)
            continue
        light[start:stop] = np.abs(cells).max(axis=1)
        before = cells[:1] * np.nan if previous is None else previous
        change[start:stop] = np.abs(np.diff(cells, axis=0, prepend=before)).max(axis=1)
        previous = cells[-1:]
    if not errors:
        return light, change, None
    finding = Finding.of_error("unreadable", errors[0], path)
    return light, change, replace(finding, episodes=peers.in_whole(np.unique(spoilt).astype(int)))


def _cells(field: Field, channel_axis: int, span: tuple[int, int]) -> Array | DataError:
    """Return a coarse grid of each frame, flattened. Means of pixels are steady under noise."""
    try:
        frames = field.read(*span)
    except DataError as error:
        return error
    frames = frames[..., None] if frames.ndim == 3 else np.moveaxis(frames, channel_axis + 1, 3)
    rows, columns = (np.linspace(0, n - 1, _CELLS * _PIXELS).astype(int) for n in frames.shape[1:3])
    pixels = frames.take(rows, axis=1).take(columns, axis=2).astype(np.float32)
    if frames.dtype.kind == "f":
        np.nan_to_num(pixels, copy=False, posinf=0, neginf=0)
    # Down first and then across, which spares NumPy its slow way with several axes.
    strips = pixels.reshape(len(frames) * _CELLS, _PIXELS, -1).sum(axis=1)
    cells = strips.reshape(-1, _PIXELS, frames.shape[3]).sum(axis=1) / _PIXELS**2
    return np.asarray(cells.reshape(len(frames), -1))


def _moves(peers: Peers, episode: int, start: int, steps: int) -> bool:
    """Whether the state moves in a stretch of an episode. With no state, it is taken to."""
    state = state_of(peers.numbers("observations").values())
    if state is None:
        return True
    first, stop = peers.offsets[episode : episode + 2]
    rows = np.nan_to_num(state.read(first, stop), posinf=0, neginf=0)
    extents = np.ptp(rows, axis=0)
    # In shares of each column's range. A sensor's noise adds up along the path, but not in this.
    covered = np.ptp(rows[start - first :][:steps], axis=0) / np.where(extents > 0, extents, np.inf)
    return bool(covered.sum() > _AT_REST * steps / len(rows) * np.count_nonzero(extents))
