"""Faults in how an episode moves on: spikes, gaps in time, and actions that are out of step."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import Setting, counted
from offlinekit.base.types import Array, BoolArray, FloatArray, IndexArray
from offlinekit.checks.finding import Finding
from offlinekit.checks.values import SAMPLED_ROWS, Peers, as_finite, grouped, over_steps, usual
from offlinekit.fields import views
from offlinekit.fields.field import Field
from offlinekit.measure.resets import state_of, wraps

# A spike leaves its place by this many times the largest move of a usual episode, and by this
# share of the column's range; and it is back within this many rows.
_SPIKE, _LEAST_RANGE, _WIDEST_SPIKE = 8.0, 0.5, 3
# A leap of this many times that least one is wild, and counts alone or among up to this many.
_WILD, _MOST_WILD_LEAPS = 10, 6
# A field's first row is stale if it leaps as a spike does in this share of the episodes.
_MOST_EPISODES, _LEAST_STALE_STEPS = 0.9, 10

_CLOCK = re.compile(r"time_?stamp|(^|/)(time|t|stamp)$", re.IGNORECASE)
# A gap is longer than the usual interval by this share of it, and by this many times its jitter.
_GAP, _TIMES_JITTER = 0.75, 10
# A clock runs backwards at under this share of its steps. The fraction of a second does so oftener.
_MOST_BACKWARDS = 0.02
# A clock has stopped if it shows one time for this many steps. A coarse one repeats for a few.
_STOPPED_STEPS = 15

_LONGEST_LAG, _LEAST_LAG_STEPS, _MOST_COLUMNS = 30, 30, 64
# The actions are predicted from the state, and from its change over each of these numbers of steps.
_HORIZONS = (1, 4)
# Changes over this many steps are compared, which leaves out both noise and slow drift.
_CHANGE_STEPS = 2
# The least correlation of predicted and real actions, in a usual episode, for the model to count.
_LEAST_FIT = 0.3
# A shifted episode fits, at its best, at least this share as well as a usual one; and unshifted it
# is at least this many times as far from a perfect fit as it is at its best.
_SHARE_OF_FIT, _WORSE = 0.7, 1.25
# This correlation is enough, however well a usual episode fits.
_GOOD_FIT = 0.5
# But it must be this many standard deviations over what unrelated numbers give.
_OVER_CHANCE = 7
# The best shift is 1 by chance more often than any other, so that takes more.
_WORSE_BY_ONE = 3.0
# A row with a change of this many times a usual episode's largest is not fitted on.
_OUTLIER = 3
# Episodes are compared about this many rows at a time. With fewer, threads wait for the GIL.
_BATCH_ROWS = 16_384


def spikes(peers: Peers) -> Iterator[Finding]:
    """Look for a value that leaps far from its neighbours and comes straight back."""
    if len(peers.sampled_runs) < 2:
        return
    fields = peers.numbers("observations", "actions")
    limits = {path: _spike_limits(peers, field) for path, field in fields.items()}
    leaps: dict[str, list[Array]] = {path: [] for path in fields}
    for path, start, found in over_steps(fields, partial(_leaps, limits)):
        leaps[path].append(found + np.array([start, 0, 0, 0]))
    for path, field in fields.items():
        rows, columns = _spikes_among(peers, np.concatenate(leaps[path]))
        if len(rows):
            first = peers.column_text(path, columns[0], field[rows[0]].ravel()[columns[0]])
            yield peers.finding("spike", path, np.unique(rows), f"{path} has a spike", first)


def _spike_limits(peers: Peers, field: Field) -> FloatArray:
    """Return the least move of each column that counts. It is infinite where most never move."""
    moves, lows, highs = [], [], []
    for samples in peers.samples(field):
        moves.append(np.maximum.reduceat(np.abs(samples.moves), samples.move_offsets[:-1]))
        lows.append(np.minimum.reduceat(samples.rows, samples.offsets[:-1]))
        highs.append(np.maximum.reduceat(samples.rows, samples.offsets[:-1]))
    largest = usual(np.concatenate(moves))
    extent = usual(np.concatenate(highs)) + usual(-np.concatenate(lows))
    return np.where(largest > 0, np.maximum(_SPIKE * largest, _LEAST_RANGE * extent), np.inf)


def _leaps(limits: Mapping[str, FloatArray], path: str, before: Array, rows: Array) -> IndexArray:
    """Return the row, column and direction of each move past its limit, and whether it is wild.

    An angle that goes round has the direction 0.
    """
    moves = np.subtract(rows, before, dtype=np.float64)
    is_leap = (np.abs(moves) > limits[path]) & np.isfinite(moves)
    at = np.unravel_index(np.flatnonzero(is_leap), is_leap.shape)  # Far quicker than `nonzero`.
    slack = limits[path][at[1]] / _SPIKE
    is_real = ~wraps(before[at].astype(np.float64), rows[at].astype(np.float64), slack)
    is_wild = is_real & (np.abs(moves[at]) > _WILD * limits[path][at[1]])
    return np.column_stack([*at, np.sign(moves[at]).astype(np.int64) * is_real, is_wild])


def _spikes_among(peers: Peers, leaps: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return the row and column of each leap that another undoes, or that an episode's end cuts.

    A wild leap need not come back so soon. But many leaps in a row are something tumbling, and
    several in one direction are a joint that is seldom used.
    """
    leaps = leaps[~np.isin(leaps[:, 0], peers.offsets)]
    rows, columns, signs, is_wild = leaps[np.lexsort((leaps[:, 0], leaps[:, 1]))].T
    episodes = peers.episode_of(rows)
    # A burst is leaps of one column that follow each other closely, within one episode.
    starts_burst = np.ones(len(rows), bool)
    starts_burst[1:] = np.diff(rows) > _WIDEST_SPIKE
    starts_burst[1:] |= (np.diff(columns) != 0) | (np.diff(episodes) != 0)
    firsts = np.flatnonzero(starts_burst)
    counts = np.diff(firsts, append=len(rows))
    lasts = firsts + counts - 1

    comes_back = (counts == 2) & (signs[firsts] * signs[lasts] < 0)
    has_both_directions = np.abs(np.add.reduceat(signs, firsts)) < counts
    is_brief = (counts == 1) | (has_both_directions & (counts <= _MOST_WILD_LEAPS))
    is_wild = is_brief & (np.add.reduceat(is_wild, firsts) > 0)

    # A spike on an episode's first or last row has only one of its two leaps.
    rows, columns, episodes = rows[firsts], columns[firsts], episodes[firsts]
    is_alone = (counts == 1) & (signs[firsts] != 0)
    from_first_row = is_alone & (rows == peers.offsets[episodes] + 1)
    into_last_row = is_alone & (rows == peers.offsets[episodes + 1] - 1)
    found = np.flatnonzero(comes_back | from_first_row | into_last_row | is_wild)
    found = found[np.argsort(rows[found], kind="stable")]
    return (rows - from_first_row)[found], columns[found]


def stale_first_rows(peers: Peers) -> Iterator[Finding]:
    """Look for an observation that the reset leaves at zero, or as the last episode had it.

    The peers cannot show this as a spike, since they all have it.
    """
    is_whole = (peers.dataset.columns["first_step"] == 0) & (peers.lengths >= _LEAST_STALE_STEPS)
    sampled = np.intersect1d(peers.spread_out(_LEAST_STALE_STEPS), np.flatnonzero(is_whole))
    if len(sampled) < 3:
        return
    starts = peers.offsets[sampled]
    stops = starts + np.minimum(peers.lengths[sampled], SAMPLED_ROWS)
    for path, field in peers.numbers("observations").items():
        leaps, allowed = [], (1 - _MOST_EPISODES) * len(sampled) + 1
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            leaps.append(_first_leaps(as_finite(field.read(start, stop))))
            # The very first episode may have no earlier one to take its values from.
            is_stale = (~np.array(leaps)).sum(axis=0) <= allowed
            if not is_stale.any():
                break
        if is_stale.any():
            column = int(is_stale.argmax())
            fault = f"The first row of {path} lies far from the second"
            value = field[peers.offsets[:-1][is_whole][0]].ravel()[column]
            first = peers.column_text(path, column, value)
            rows = peers.offsets[:-1][is_whole]
            finding = peers.finding("stale-first-observation", path, rows, fault, first)
            advice = Setting("where_step", "step > 0", stage="select")
            yield replace(finding, message=finding.message + " Leave it out with " + advice + ".")


def _first_leaps(rows: FloatArray) -> BoolArray:
    """Per column: whether it leaps from its first row, and then moves on in small steps."""
    moves = np.abs(np.diff(rows, axis=0))
    largest = moves[1:].max(axis=0)
    least = np.maximum(_SPIKE * largest, _LEAST_RANGE * np.ptp(rows[1:], axis=0))
    # A column that is set once, as a goal or a flag is, hardly moves afterwards.
    keeps_moving = (moves[1:] > 0).mean(axis=0) > 0.5
    leaps: BoolArray = (moves[0] > least) & keeps_moving
    return leaps & ~wraps(rows[0], rows[1], largest) if leaps.any() else leaps


def time_gaps(peers: Peers) -> Iterator[Finding]:
    """Look for timestamps that skip, stop or run backwards. Several clocks give one finding."""
    clocks = {
        path: field
        for path, field in peers.numbers("observations", "infos").items()
        if _CLOCK.search(path) and field.row_shape in ((), (1,))
    }
    found: dict[int, tuple[str, str]] = {}
    for path, field in clocks.items():
        blocks = (block for *_, block in over_steps({path: field}, _intervals))
        intervals = np.concatenate(list(blocks))
        is_inner = ~peers.is_first_row() & np.isfinite(intervals)
        if not is_inner.any():
            continue
        median, high = np.quantile(intervals[is_inner], [0.5, 0.9], method="lower")
        is_backwards = is_inner & (intervals < 0)
        if median <= 0 or is_backwards.sum() > max(1, _MOST_BACKWARDS * is_inner.sum()):
            continue
        longest = median + max(_GAP * median, _TIMES_JITTER * (high - median))
        is_gap = is_backwards | (is_inner & (intervals > longest))
        stops = peers.longest_stretches(is_inner & (intervals == 0))
        is_gap[stops.starts[stops.lengths >= _STOPPED_STEPS]] = True
        for row in np.flatnonzero(is_gap).tolist():
            found.setdefault(row, (path, f"{intervals[row]:.4g}, where {median:.4g} is usual,"))
    if found:
        rows = np.array(sorted(found))
        path, interval = found[rows[0]]
        first = f"{path} moves by {interval}"
        yield peers.finding("time-gap", path, rows, "The timestamps have a gap", first)


def _intervals(path: str, before: Array, rows: Array) -> Array:
    """Integers are subtracted first, since a float cannot hold nanoseconds since 1970."""
    exact = np.float64 if rows.dtype.kind == "f" else np.int64
    return np.asarray(rows.astype(exact) - before.astype(exact), np.float32).ravel()


def lags(peers: Peers) -> Iterator[Finding]:
    """Look for episodes whose actions fit the state only when shifted in time.

    A linear model, fitted on many episodes, predicts each action from the state and how that moves
    next. It learns whatever delay they share, and whether actions are targets or velocities.
    """
    state = _first_columns(peers.numbers("observations"))
    actions = _first_columns(peers.numbers("actions"))
    sampled = peers.spread_out(_LEAST_LAG_STEPS)
    if state is None or actions is None or len(sampled) < 3:
        return
    most_rows = min(_BATCH_ROWS, state.block_rows, actions.block_rows)
    changes_in = partial(_Changes.of, peers, state, actions)

    # Fitted twice, the second time without the episodes that fit worst, as faulty ones do.
    samples = [changes_in(episode) for episode in sampled[:, None]]
    weights = _fitted(samples)
    errors = np.array([1 - _fits(sample, weights)[0, _LONGEST_LAG] for sample in samples])
    weights = _fitted(list(compress(samples, errors <= np.median(errors))))

    episodes = np.flatnonzero(peers.lengths >= _LEAST_LAG_STEPS)
    fits = np.empty((len(episodes), 2 * _LONGEST_LAG + 1))
    counts = np.minimum(peers.lengths[episodes], SAMPLED_ROWS)
    batches = list(_batches(counts, most_rows))
    found = runner.in_threads(
        lambda batch: _fits(changes_in(episodes[batch]), weights), batches, "Checking actions"
    )
    for batch, batch_fits in zip(batches, found, strict=True):
        fits[batch] = batch_fits
    shifts = _odd_shifts(fits, counts * weights.shape[1])
    odd = np.flatnonzero(shifts)
    if len(odd):
        shift = int(shifts[odd[0]])
        direction = "late" if shift > 0 else "early"
        first = f"they are {counted(abs(shift), 'step')} {direction}, starting"
        fault = "The actions are out of step with the state"
        yield peers.finding("action-lag", "actions", peers.offsets[episodes[odd]], fault, first)


def _first_columns(fields: Mapping[str, Field]) -> Field | None:
    """Return, as one vector, as many of the fields as it takes to have `_MOST_COLUMNS`."""
    chosen, columns = [], 0
    for field in fields.values():
        if columns < _MOST_COLUMNS:
            chosen.append(field)
            columns += math.prod(field.row_shape)
    return state_of(chosen)


def _odd_shifts(fits: FloatArray, values: IndexArray) -> IndexArray:
    """Return by how many steps each episode's actions are late, or 0 if nothing shows that.

    Args:
        fits: As `_fits` gives them.
        values: How many numbers each episode's fits were taken over.
    """
    best, unshifted = fits.max(axis=1), fits[:, _LONGEST_LAG]
    shifts = fits.argmax(axis=1) - _LONGEST_LAG
    usual_fit = float(np.median(unshifted))
    if not usual_fit >= _LEAST_FIT:
        return np.zeros(len(fits), np.int64)
    is_unusual = np.abs(shifts) > 2 * usual(np.abs(shifts))
    fits_well = best >= min(_SHARE_OF_FIT * usual_fit, _GOOD_FIT)
    beats_chance = best >= _OVER_CHANCE / np.sqrt(values)
    times_worse = np.where(np.abs(shifts) > 1, _WORSE, _WORSE_BY_ONE)
    needs_shift = 1 - unshifted > times_worse * (1 - best)
    return np.where(is_unusual & fits_well & beats_chance & needs_shift, shifts, 0)


def _batches(lengths: IndexArray, most_rows: int) -> Iterator[IndexArray]:
    """Yield the places of episodes of like length, so that little padding makes them one array."""
    for alike in grouped(np.log2(lengths).astype(np.int64)):
        count = max(1, most_rows // int(lengths[alike].max()))
        yield from np.split(alike, range(count, len(alike), count))


class _Changes(NamedTuple):
    """How the predictors and the actions change over the first rows of episodes, end to end."""

    predictors: FloatArray
    actions: FloatArray
    # The rows that each episode has here.
    lengths: IndexArray

    @classmethod
    def of(cls, peers: Peers, state: Field, actions: Field, episodes: IndexArray) -> Self:
        counts = np.minimum(peers.lengths[episodes], SAMPLED_ROWS)
        rows = views.Runs(peers.offsets[episodes], counts)
        states = as_finite(views.take(state, rows)[:][:, :_MOST_COLUMNS])
        acted = as_finite(views.take(actions, rows)[:][:, :_MOST_COLUMNS])
        # An episode's last rows are left out, as their changes reach into the next one.
        lengths = counts - max(_HORIZONS) - _CHANGE_STEPS
        inner = views.Runs(counts.cumsum() - counts, lengths).between(0, lengths.sum())
        return cls(_changes(_predictors(states))[inner], _changes(acted)[inner], lengths)


def _predictors(state: FloatArray) -> FloatArray:
    count = len(state) - max(_HORIZONS)
    changes = (state[ahead : ahead + count] - state[:count] for ahead in _HORIZONS)
    return np.column_stack([state[:count], *changes])


def _fitted(samples: list[_Changes]) -> FloatArray:
    """Return the weights that predict the changes in actions from those in `_predictors`."""
    tables = [np.hstack([sample.predictors, sample.actions]) for sample in samples]
    largest = usual(np.array([np.abs(table).max(axis=0) for table in tables]))
    products = np.zeros((len(largest), len(largest)))
    for table in tables:
        # One spike would decide the weights, and make sound episodes look shifted.
        rows = table[((np.abs(table) <= _OUTLIER * largest) | (largest == 0)).all(axis=1)]
        products += rows.T @ rows
    # Each predictor is scaled to length 1, so that the ridge holds them all back alike.
    count = samples[0].predictors.shape[1]
    sizes = np.sqrt(products.diagonal()[:count, None])
    sizes[sizes == 0] = np.inf
    gram = products[:count, :count] / sizes / sizes.T + 1e-4 * np.eye(count)
    weights: FloatArray = np.linalg.solve(gram, products[:count, count:] / sizes) / sizes
    return weights


def _fits(changes: _Changes, weights: FloatArray) -> FloatArray:
    """Return, for each episode, the columns' mean correlation at each shift, earliest first."""
    predicted = _padded(changes.predictors @ weights, changes.lengths)
    real = _padded(changes.actions, changes.lengths)
    # Long enough that no shift wraps around.
    size = 1 << (real.shape[2] + _LONGEST_LAG - 1).bit_length()
    ours, theirs = (np.fft.rfft(_standardized(each), size) for each in (predicted, real))
    sums = np.fft.irfft((ours.conj() * theirs).sum(axis=1), size)
    moving_columns = real.any(axis=2).sum(axis=1, keepdims=True)
    fits: FloatArray = sums[:, np.arange(-_LONGEST_LAG, _LONGEST_LAG + 1)]
    return np.asarray(fits / np.maximum(1, moving_columns))


def _padded(rows: FloatArray, lengths: IndexArray) -> FloatArray:
    """Return rows by episode, column and step, with zeros after each episode's end."""
    padded = np.zeros((len(lengths), rows.shape[1], lengths.max()))
    padded.transpose(0, 2, 1)[np.arange(lengths.max()) < lengths[:, None]] = rows
    return padded


def _changes(rows: FloatArray) -> FloatArray:
    return rows[_CHANGE_STEPS:] - rows[:-_CHANGE_STEPS]


def _standardized(series: FloatArray) -> FloatArray:
    """Scale each series, along the last axis, to length 1. One of zeros stays so."""
    sizes = np.linalg.norm(series, axis=-1, keepdims=True)
    return np.asarray(series / np.where(sizes > 0, sizes, np.inf))
