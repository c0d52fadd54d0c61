"""Euler angles to the 6D form of a rotation."""

import re
from functools import reduce

import numpy as np

from offlinekit.core.errors import UsageError
from offlinekit.core.types import Array, FloatArray


def require_convention(convention: str) -> None:
    if not re.fullmatch("[xyz]{3}|[XYZ]{3}", convention) or re.search(r"(.)\1", convention):
        raise UsageError(
            f"--euler takes three axes, not {convention!r}: xyz for fixed axes, as DROID has, "
            "or XYZ for axes that turn with the body."
        )


def euler_to_6d(angles: Array, convention: str) -> FloatArray:
    """Return the first two rows of each rotation matrix: (N, 3) radians to (N, 6).

    The convention is SciPy's. For angles (a, b, c), `xyz` is Rz(c) Ry(b) Rx(a), and `XYZ` is
    Rx(a) Ry(b) Rz(c).
    """
    turns = [_about("xyz".index(axis), angles[:, i]) for i, axis in enumerate(convention.lower())]
    matrices: FloatArray = reduce(np.matmul, turns if convention.isupper() else turns[::-1])
    return matrices[:, :2].reshape(len(angles), 6)


def _about(axis: int, angles: Array) -> FloatArray:
    cos, sin = np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)
    after, before = (axis + 1) % 3, (axis + 2) % 3
    matrices = np.zeros((len(angles), 3, 3))
    matrices[:, axis, axis] = 1
    matrices[:, after, after] = matrices[:, before, before] = cos
    matrices[:, before, after], matrices[:, after, before] = sin, -sin
    return matrices
