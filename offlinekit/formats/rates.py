"""The rate that a recording's own clock shows."""

import numpy as np

from offlinekit.base.types import FloatArray

# A recorder may stall or drop a frame now and then, in up to this share of its steps.
_MOST_UNEVEN = 0.1


def even_rate(gaps: FloatArray) -> float | None:
    """Return the steps per second, given the seconds between steps; None if those are uneven."""
    usual = np.median(gaps) if len(gaps) else 0.0
    even = gaps[np.abs(gaps - usual) <= usual / 2]
    if not usual > 0 or len(even) < (1 - _MOST_UNEVEN) * len(gaps):
        return None
    rate = float(1 / even.mean())
    # A clock jitters, and times are rounded. 29.97 is still not 30.
    tolerance = max(5e-4, even.std() * rate / len(even) ** 0.5)
    if round(rate) and abs(rate - round(rate)) <= rate * tolerance:
        return float(round(rate))
    return float(f"{rate:.4g}")
