"""A stream's values between its messages. Angles and rotations go the short way round."""

import re

import numpy as np

from offlinekit.base.types import Array, IndexArray
from offlinekit.formats.streams.stream import Stream

_ANGLE = re.compile(r"(^|[^a-z])(roll|pitch|yaw|heading|theta|angle)($|[^a-z])", re.IGNORECASE)
# Rounding may put an angle a little past a whole turn.
_SLACK = 1.001


def interpolated(stream: Stream, before: IndexArray, times: IndexArray) -> Array:
    """`before` is the latest message at each time. After the last message, that one holds."""
    after = (before + 1).clip(max=len(stream.times) - 1)
    spans = stream.times[after] - stream.times[before]
    elapsed = (times - stream.times[before]).clip(min=0)
    shares = np.where(spans > 0, elapsed / spans.clip(min=1), 0)[:, None]
    messages = stream.values[:].astype(np.float64).reshape(len(stream.times), -1)
    low, high = messages[before], messages[after]
    values = np.where(shares > 0, low + shares * (high - low), low)

    meaning, column = stream.values.description, 0
    while column < messages.shape[1] and len(stream.values.row_shape) < 2:
        if meaning.form_of(column).rotation.startswith("quat"):
            four = slice(column, column + 4)
            values[:, four] = _slerp(low[:, four], high[:, four], shares)
            column += 4
            continue
        turn = _turn(stream, column, messages[:, column])
        if turn:
            change = high[:, column] - low[:, column]
            wraps = (np.abs(change) > turn / 2) & (shares[:, 0] > 0)
            short = change - turn * np.sign(change)
            least = -turn / 2 if np.nanmin(messages[:, column]) < 0 else 0
            turned = (low[:, column] + shares[:, 0] * short - least) % turn + least
            values[wraps, column] = turned[wraps]
        column += 1
    dtype = np.result_type(stream.values.dtype, np.float32)
    return np.asarray(values, dtype).reshape(len(times), *stream.values.row_shape)


def _turn(stream: Stream, column: int, values: Array) -> float | None:
    """Return a whole turn in a column's unit, or None if the column does not wrap around."""
    meaning, largest = stream.values.description, np.nanmax(np.abs(values), initial=0)
    if meaning.is_angle(column):
        return 2 * np.pi
    is_named_so = _ANGLE.search(meaning.name_of(column)) and not stream.are_joints
    # No joint moves by half a turn between two messages, so such a jump is a wrap.
    if (is_named_so or meaning.form_of(column).motion == "absolute") and np.ptp(values) > np.pi:
        if np.ptp(values) <= 2 * np.pi * _SLACK and largest <= 2 * np.pi * _SLACK:
            return 2 * np.pi
        if is_named_so and np.ptp(values) <= 360 and largest <= 360:
            return 360
    return None


def _slerp(low: Array, high: Array, shares: Array) -> Array:
    cosine = (low * high).sum(axis=1, keepdims=True)
    high = np.where(cosine < 0, -high, high)  # A quaternion and its negative are one rotation.
    angle = np.arccos(np.abs(cosine).clip(max=1)) / np.pi
    # In terms of sinc, the weights are sound at an angle of zero too.
    from_low = (1 - shares) * np.sinc((1 - shares) * angle) / np.sinc(angle)
    from_high = shares * np.sinc(shares * angle) / np.sinc(angle)
    result: Array = from_low * low + from_high * high
    return result
