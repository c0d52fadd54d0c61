"""Columns of times: which they are, and their unit."""

import re
from contextlib import suppress

import numpy as np

from offlinekit.base.types import TEXT, Array, IndexArray

# `%time` is what `rostopic echo -p` writes, and `#timestamp [ns]` is EuRoC's.
_TIME = re.compile(
    r"[#%]?\s*(time_?stamps?|time|stamp|elapsed|t(?=[ _(\[]))"
    r"[ _(\[]*(?P<unit>s|sec|seconds|ms|us|ns)?[)\]]?",
    re.IGNORECASE,
)
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
# From 1970 until 2001, and until 2096. A clock's readings lie between.
_EARLIEST, _LATEST = 1e18, 4e18


def is_time(title: str) -> bool:
    return bool(_TIME.fullmatch(title))


def nanoseconds(times: Array, title: str = "") -> IndexArray | None:
    """Return None if some are no times, or if neither `title` nor their size shows the unit."""
    if times.dtype == TEXT:
        return _of_dates(times)
    match = _TIME.fullmatch(title)
    unit = match and match["unit"]
    factor = _NANOSECONDS.get(unit.lower(), 10**9) if unit else _factor_by_size(times)
    if factor is None or not (np.abs(times.astype(np.float64)) * factor < 2 * _LATEST).all():
        return None
    if times.dtype.kind != "f":
        return times.astype(np.int64) * factor
    fractions, wholes = np.modf(times.astype(np.float64))
    result: IndexArray = wholes.astype(np.int64) * factor + np.rint(fractions * factor).astype(int)
    return result


def _factor_by_size(times: Array) -> int | None:
    for factor in _NANOSECONDS.values():
        if _EARLIEST < float(times[0]) * factor < _LATEST:
            return factor
    # Steps less than 1 apart are in seconds. Any others may be a count, or milliseconds.
    is_short = len(times) > 1 and np.median(np.abs(np.diff(times.astype(np.float64)))) < 1
    return 10**9 if is_short else None


def _of_dates(texts: Array) -> IndexArray | None:
    from datetime import UTC, datetime, timedelta

    with suppress(ValueError, TypeError):
        moments = [datetime.fromisoformat(text) for text in texts]
        # Without a zone, only differences count, and any zone will do.
        zoned = [moment if moment.tzinfo else moment.replace(tzinfo=UTC) for moment in moments]
        start, unit = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)
        return np.array([(moment - start) // unit * 1000 for moment in zoned])
    return None
