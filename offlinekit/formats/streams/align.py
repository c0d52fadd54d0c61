"""Lines streams up as steps. It knows nothing of any format."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, Setting, listing
from offlinekit.base.types import Array, BoolArray, IndexArray
from offlinekit.fields import paths, views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import Meaning, joined
from offlinekit.formats.streams.interpolate import interpolated
from offlinekit.formats.streams.options import StreamOptions
from offlinekit.formats.streams.stream import SECOND, Stream, Streams, Ticks

_MOST_PERIODS = 3
# Cameras whose rates are this close count as equally slow, so jitter does not pick among them.
_SAME_RATE = 1.05
# Rates that differ by more than this share are not one rate.
RATE_TOLERANCE = 0.1
# Each of these messages is an event, which counts once, in the latest step that is kept.
EVENTS = ("rewards", *paths.FLAGS)


class Use(NamedTuple):
    """How one stream served the steps of one recording. Ages are in seconds."""

    field: str
    stream: str
    rate: float
    messages: int
    dropped: int
    repeated: int
    mean_age: float
    largest_age: float
    too_old: int


@dataclass(frozen=True)
class Aligned:
    """A recording as steps.

    Attributes:
        is_fresh: Per step: whether no observation is too old. The first and the last are fresh.
        stalls: The steps after which the clock, being an observation, grew too old.
        rate: Steps per second, if that is known.
    """

    times: IndexArray
    fields: dict[str, Field]
    is_fresh: BoolArray
    stalls: IndexArray
    rate: float | None
    uses: list[Use]


def align(streams: Streams, options: StreamOptions, where: str) -> Aligned:
    _require_rules(streams, options, where)
    times, period, rate = _steps(streams, options, where)
    is_too_old: dict[Stream, BoolArray] = {}
    for path, parts in streams.fields.items():
        if paths.root_of(path) == "observations":
            is_too_old |= {stream: _too_old(stream, times, options.max_age) for stream in parts}
    is_fresh = ~np.any([np.zeros(len(times), bool), *is_too_old.values()], axis=0)
    if not is_fresh.any():
        names = listing(stream.name for stream, flags in is_too_old.items() if flags.any())
        raise DataError(
            f"{where}: at every step, the latest message of {names} is too old. Check that they "
            "ran together, or allow more with " + Setting("max_age") + "."
        )

    first, last = np.flatnonzero(is_fresh)[[0, -1]]
    kept = slice(first, last + 1)
    ends = np.append(times[1:], times[-1] + round(period))[kept]
    times, is_fresh = times[kept], is_fresh[kept]
    fields, uses = {}, []
    for path, parts in streams.fields.items():
        rule, columns = _rule(path, options), []
        for stream in parts:
            rows = _rows(stream.times, rule, times, ends)
            columns.append(_values(stream, rule, rows, times, is_fresh))
            too_old = int(np.sum(is_too_old.get(stream, 0)))
            uses.append(_use(path, stream, rows[is_fresh], times[is_fresh], too_old))
        fields[path] = _joined(columns, path, where)
    if streams.times:
        seconds = ArrayField((times - times[0]) / SECOND)
        fields["infos/timestamp"] = views.with_description(seconds, Meaning(units="s"))
    stalls = _stalls(times, [*is_too_old], options.max_age)
    return Aligned(times, fields, is_fresh, stalls, rate if streams.times else None, uses)


def _require_rules(streams: Streams, options: StreamOptions, where: str) -> None:
    paths.choose([*streams.fields, *streams.unread], list(options.align), (), where)
    for path, parts in streams.fields.items():
        if _rule(path, options) == "linear" and any(stream.is_camera for stream in parts):
            raise DataError(
                f"{where}: {path} is a camera, whose frames cannot be interpolated. Use "
                + Setting("align", {path: "nearest"})
                + ", or name only the other fields."
            )


def _rule(path: str, options: StreamOptions) -> str:
    stated = [rule for pattern, rule in options.align.items() if paths.is_kept(path, [pattern], ())]
    if stated:
        return stated[-1]
    if path in EVENTS:
        return "sum"
    return "command" if paths.root_of(path) == "actions" else "latest"


def _steps(
    streams: Streams, options: StreamOptions, where: str
) -> tuple[IndexArray, float, float | None]:
    """Return the time of each step, their period and their rate."""
    lasting = [s for path, parts in streams.fields.items() if path not in EVENTS for s in parts]
    if not lasting:
        raise DataError(f"{where}: no observation or action is chosen. Use " + Setting("map") + ".")
    latest = max(lasting, key=lambda stream: stream.times[0])
    start = int(latest.times[0])
    if options.fps and not options.clock and streams.times:
        period = SECOND / options.fps
        span = max(int(stream.times[-1]) for stream in lasting) - start
        if span / period > limits.MAX_STEPS:
            raise DataError(f"{where}: its times span {span / SECOND:,.0f} s. Correct them.")
        offsets = np.rint(np.arange(span // period + 2) * period).astype(np.int64)
        return start + offsets[offsets <= span], period, options.fps

    clock = _clock(streams, options, lasting)
    times = np.unique(clock.times[clock.times >= start])
    if len(times) == 0:
        late = (start - clock.times[-1]) / SECOND
        raise DataError(
            f"{where}: {latest.name} begins {late:,.3f} s after the last step. Check that the "
            "streams ran together, and that their times are from one clock."
        )
    measured = clock.rate if streams.times else 0
    if options.fps and measured and abs(measured / options.fps - 1) > RATE_TOLERANCE:
        raise DataError(
            "{where}: {clock} ticks {rate:.3g} times a second, which is not {fps}. Leave out the "
            "first for even steps at that rate, or the second for a step at each tick.",
            where=where,
            clock=Setting("clock", options.clock),
            rate=clock.rate,
            fps=Setting("fps", options.fps),
        )
    period = clock.period if np.isfinite(clock.period) else 1
    return times, period, options.fps or clock.rate or None


def _clock(streams: Streams, options: StreamOptions, lasting: list[Stream]) -> Ticks:
    if options.clock:
        return streams.clock or streams.fields[options.clock][0]
    cameras = [stream for stream in lasting if stream.is_camera and stream.rate]
    if cameras:
        slowest = min(camera.rate for camera in cameras)
        return next(camera for camera in cameras if camera.rate <= slowest * _SAME_RATE)
    actions = paths.under(streams.fields, "actions")
    return streams.fields[actions[0]][0] if actions else lasting[0]


def _oldest(stream: Stream, max_age: float | None) -> float:
    return float(np.rint(_MOST_PERIODS * stream.period if max_age is None else max_age * SECOND))


def _too_old(stream: Stream, times: IndexArray, max_age: float | None) -> BoolArray:
    ages = times - stream.times[stream.times.searchsorted(times, "right") - 1]
    return np.asarray(ages > _oldest(stream, max_age))


def _stalls(times: IndexArray, observed: list[Stream], max_age: float | None) -> IndexArray:
    """While a camera that is the clock sends nothing, there are no steps to be too old."""
    for stream in observed:
        first = stream.times.searchsorted(times[0])
        if np.array_equal(np.unique(stream.times[first:])[: len(times)], times):
            longest = max(_oldest(stream, None), _oldest(stream, max_age))
            return np.flatnonzero(np.diff(times) > longest)
    return np.empty(0, np.int64)


def _rows(sent: IndexArray, rule: str, times: IndexArray, ends: IndexArray) -> IndexArray:
    """Return the message that each step gets. A step lasts from its time until its end."""
    latest = (sent.searchsorted(times, "right") - 1).clip(min=0)
    if rule == "command":
        first = sent.searchsorted(times, "left")
        return np.where(first < sent.searchsorted(ends, "left"), first, latest)
    if rule == "nearest":
        following = (latest + 1).clip(max=len(sent) - 1)
        return np.where(sent[following] - times < times - sent[latest], following, latest)
    return latest


def _values(
    stream: Stream, rule: str, rows: IndexArray, times: IndexArray, is_fresh: BoolArray
) -> Field:
    if stream.is_camera:
        return views.take(stream.values, rows)
    values: Array
    if rule == "linear":
        values = interpolated(stream, rows, times)
    elif rule == "sum":
        # An operator may mark a success after the last frame, or while a sensor is silent.
        first, kept = int(stream.times.searchsorted(times[0])), np.flatnonzero(is_fresh)
        steps = kept[times[kept].searchsorted(stream.times[first:], "right") - 1]
        values = np.zeros((len(times), *stream.values.row_shape))
        np.add.at(values, steps, stream.values.read(first, len(stream.times)))
    else:
        values = stream.values.take(rows)
    return views.with_description(ArrayField(values), stream.values.description)


def _joined(parts: list[Field], path: str, where: str) -> Field:
    if len(parts) == 1:
        return parts[0]
    if not all(part.is_numeric and part.kind != "image" for part in parts):
        raise DataError(f"{where}: only numbers can be joined into {path}. Give each a field.")
    values = np.hstack([part[:].reshape(len(part), -1) for part in parts])
    meaning = joined([(part.description, part.row_shape) for part in parts])
    return views.with_description(ArrayField(values), replace(meaning, kind=None))


def _use(path: str, stream: Stream, rows: IndexArray, times: IndexArray, too_old: int) -> Use:
    ages = np.abs(times - stream.times[rows]) / SECOND
    return Use(
        field=path,
        stream=stream.name,
        rate=stream.rate,
        messages=len(stream.times),
        dropped=stream.dropped,
        repeated=0 if path in EVENTS else int(np.count_nonzero(rows[1:] == rows[:-1])),
        mean_age=float(ages.mean()),
        largest_age=float(ages.max()),
        too_old=too_old,
    )
