"""Conversions among the ways to write a rotation. Each takes any leading axes.

    euler       three angles in radians, by a convention such as "xyz"
    axis-angle  the axis, with the angle in radians as its length
    quat-xyzw   a quaternion with its real part last, as in SciPy, ROS and robosuite
    quat-wxyz   with its real part first, as in MuJoCo and SAPIEN
    6d          the first two rows of the rotation's matrix

The conventions are SciPy's. For the angles (a, b, c), "xyz" turns about fixed axes, and is
Rz(c) Ry(b) Rx(a). "XYZ" turns about axes that move with the body, and is Rx(a) Ry(b) Rz(c).
"""

import re
from functools import reduce
from typing import Literal, TypeAlias

import numpy as np

from offlinekit.base.messages import UsageError
from offlinekit.base.types import Array

Form: TypeAlias = Literal["euler", "axis-angle", "quat-xyzw", "quat-wxyz", "6d"]

WIDTHS: dict[Form, int] = {"euler": 3, "axis-angle": 3, "quat-xyzw": 4, "quat-wxyz": 4, "6d": 6}


def require_convention(convention: str, option: str) -> None:
    if not re.fullmatch("[xyz]{3}|[XYZ]{3}", convention) or re.search(r"(.)\1", convention):
        raise UsageError(
            option + f" takes three axes, not {convention!r}: xyz for fixed axes, as DROID has, "
            "or XYZ for axes that turn with the body."
        )


def wrapped(angles: Array) -> Array:
    """Return the same angles between -pi and pi. Those that are there already keep every bit."""
    return np.where(np.abs(angles) <= np.pi, angles, (angles + np.pi) % (2 * np.pi) - np.pi)


def converted(values: Array, source: Form, target: Form, convention: str = "xyz") -> Array:
    """Return rotations in another form, in float64.

    A rotation can be written in several ways. The result has angles between -pi and pi, and a
    quaternion's real part is not negative, unless only the order of its parts changes. What a
    policy gives need not be of unit length or at right angles: the nearest rotation is taken.
    """
    values = np.asarray(values, np.float64)
    if source.startswith("quat") and target.startswith("quat"):
        return np.roll(values, (source == "quat-xyzw") - (target == "quat-xyzw"), axis=-1)
    # A quaternion of zeros is no rotation, and becomes NaN.
    with np.errstate(invalid="ignore"):
        matrices = _matrices(values, source, convention)
        if target == "6d":
            return matrices[..., :2, :].reshape(*values.shape[:-1], 6).clip(-1, 1)
        quaternions = _quaternions(matrices)
    if target == "euler":
        return _euler_angles(quaternions, convention)
    if target == "axis-angle":
        axes, real = quaternions[..., :3], quaternions[..., 3:]
        angles = 2 * np.arctan2(np.linalg.norm(axes, axis=-1, keepdims=True), real)
        result: Array = axes / _half_sine_over(angles)
        return result
    return quaternions if target == "quat-xyzw" else np.roll(quaternions, 1, axis=-1)


def _matrices(values: Array, form: Form, convention: str) -> Array:
    if form == "euler":
        turns = [_about(axis, values[..., i]) for i, axis in enumerate(_axes(convention))]
        return reduce(np.matmul, turns if convention.isupper() else turns[::-1])
    if form == "6d":
        first = _unit(values[..., :3])
        second = values[..., 3:]
        second = _unit(second - (first * second).sum(axis=-1, keepdims=True) * first)
        return np.stack([first, second, np.cross(first, second)], axis=-2)
    if form == "axis-angle":
        angles = np.linalg.norm(values, axis=-1, keepdims=True)
        values = np.concatenate([values * _half_sine_over(angles), np.cos(angles / 2)], axis=-1)
    elif form == "quat-wxyz":
        values = np.roll(values, -1, axis=-1)
    x, y, z, w = np.moveaxis(_unit(values), -1, 0)
    return _from_rows(
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    )


def _about(axis: int, angles: Array) -> Array:
    """Return the matrix of a turn about one axis, for each angle."""
    after, before = (axis + 1) % 3, (axis + 2) % 3
    matrices = np.zeros((*angles.shape, 3, 3))
    matrices[..., axis, axis] = 1
    matrices[..., after, after] = matrices[..., before, before] = np.cos(angles)
    matrices[..., before, after] = np.sin(angles)
    matrices[..., after, before] = -matrices[..., before, after]
    return matrices


def _quaternions(matrices: Array) -> Array:
    """Return (x, y, z, w) for each matrix, by Shepperd's method.

    Row i of the table is the quaternion times 4 times its part i. The row of the largest part is
    the one that rounding spoils least.
    """
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = np.moveaxis(matrices, (-2, -1), (0, 1))
    table = _from_rows(
        [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
        [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
        [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
        [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
    )
    largest = table.diagonal(axis1=-2, axis2=-1).argmax(axis=-1)
    quaternions = _unit(np.take_along_axis(table, largest[..., None, None], axis=-2)[..., 0, :])
    return np.where(quaternions[..., 3:] < 0, -quaternions, quaternions)


def _euler_angles(quaternions: Array, convention: str) -> Array:
    """By the direct method of Bernardes and Viollet (2022), which serves for every convention."""
    # Turns about moving axes are the same turns about fixed axes, in the reverse order.
    order = -1 if convention.isupper() else 1
    first, second, last = _axes(convention)[::order]
    handedness = 1 if (second - first) % 3 == 1 else -1
    a, b, c = quaternions[..., 3], quaternions[..., first], quaternions[..., second]
    d = handedness * quaternions[..., 3 - first - second]
    if first != last:
        a, b, c, d = a - c, b + d, c + a, d - b
    middle = 2 * np.arctan2(np.hypot(c, d), np.hypot(a, b))
    half_sum, half_difference = np.arctan2(b, a), np.arctan2(d, c)
    angles = [half_sum - half_difference, middle, half_sum + half_difference]
    if first != last:
        angles[1:] = middle - np.pi / 2, handedness * angles[2]
    return wrapped(np.stack(angles[::order], axis=-1))


def _axes(convention: str) -> list[int]:
    return ["xyz".index(axis) for axis in convention.lower()]


def _unit(vectors: Array) -> Array:
    result: Array = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    return result


def _half_sine_over(angles: Array) -> Array:
    """Return sin(angle / 2) / angle, which is 1/2 at 0."""
    return np.sinc(angles / (2 * np.pi)) / 2


def _from_rows(*rows: list[Array]) -> Array:
    return np.stack([np.stack(row, axis=-1) for row in rows], axis=-2)
