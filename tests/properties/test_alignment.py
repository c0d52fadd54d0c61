"""Alignment gives what a plain loop gives, under jitter, gaps, late starts and disorder."""

from itertools import pairwise
from statistics import median

import numpy as np
import pytest

from offlinekit import DataError
from offlinekit.fields.field import ArrayField
from offlinekit.formats.streams.align import align
from offlinekit.formats.streams.options import StreamOptions
from offlinekit.formats.streams.stream import Stream, Streams

MILLISECOND = 10**6


def messages(random):
    """Times on a coarse grid, so that some of different streams are equal."""
    period = int(random.choice([2, 10, 33, 100]))
    times = np.arange(random.integers(300), random.integers(800, 1200), period)
    times = times + random.integers(0, period * random.choice([0.6, 2]), len(times))
    gap = random.integers(1000)
    times = times[(times < gap) | (times > gap + random.choice([0, 250]))]
    return [(int(time) * MILLISECOND, random.random()) for time in random.permutation(times)]


def period_of(times):
    return median(after - before for before, after in pairwise(sorted(set(times))))


def plain_loop(recorded, options):
    ordered = {path: sorted(each, key=lambda m: m[0]) for path, each in recorded.items()}
    start = max(each[0][0] for each in ordered.values())
    if options.fps:
        period, stop = 10**9 / options.fps, max(each[-1][0] for each in ordered.values())
        steps = [t for t in (start + round(n * period) for n in range(200)) if t <= stop]
    else:
        ticks = [time for time, _ in ordered[options.clock or "actions"]]
        period, steps = period_of(ticks), sorted({time for time in ticks if time >= start})

    periods = {path: period_of(time for time, _ in each) for path, each in ordered.items()}
    for time, end in pairwise([*steps, steps[-1] + round(period)]):
        row, is_fresh = {"time": time}, True
        for path, each in ordered.items():
            before = [message for message in each if message[0] <= time][-1]
            after = next((message for message in each if message[0] > time), before)
            row[path] = before[1]
            if options.align.get(path) == "nearest":
                row[path] = min(before, after, key=lambda message: abs(message[0] - time))[1]
            elif options.align.get(path) == "linear" and after is not before:
                row[path] += (after[1] - before[1]) * (time - before[0]) / (after[0] - before[0])
            elif path == "actions" and path not in options.align:
                row[path] = next((value for t, value in each if time <= t < end), before[1])
            limit = options.max_age * 10**9 if options.max_age else 3 * periods[path]
            is_fresh &= path == "actions" or time - before[0] <= limit
        if is_fresh:
            yield row


@pytest.mark.parametrize("seed", range(150))
def test_alignment_is_that_of_a_plain_loop(seed):
    random = np.random.default_rng(seed)
    recorded = {path: messages(random) for path in ("observations/a", "observations/b", "actions")}
    rules = {path: random.choice(["", "", "nearest", "linear"]) for path in recorded}
    options = StreamOptions(
        **random.choice([{}, {"fps": 30}, {"fps": 50}, {"clock": "observations/a"}]),
        align={path: rule for path, rule in rules.items() if rule},
        max_age=random.choice([None, 0.05]),
    )
    fields = {}
    for path, each in recorded.items():
        times, values = map(np.array, zip(*each, strict=True))
        fields[path] = [Stream(path, times, ArrayField(values))]

    expected = list(plain_loop(recorded, options))
    if not expected:
        with pytest.raises(DataError, match="too old"):
            align(Streams(fields, "timestamps"), options, "run")
        return
    aligned = align(Streams(fields, "timestamps"), options, "run")
    assert aligned.times[aligned.is_fresh].tolist() == [row["time"] for row in expected]
    for path in recorded:
        values = aligned.fields[path][:][aligned.is_fresh]
        np.testing.assert_allclose(values, [row[path] for row in expected], rtol=1e-12)
