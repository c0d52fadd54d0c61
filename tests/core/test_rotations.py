from itertools import permutations, product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from offlinekit.edits.rotations import WIDTHS, converted, wrapped

FIXED = ["".join(axes) for axes in product("xyz", repeat=3) if axes[0] != axes[1] != axes[2]]
TURNS = Rotation.from_rotvec(np.random.default_rng(0).uniform(-3, 3, (60, 3)))


def written(turns, form, convention="xyz"):
    quaternions = turns.as_quat(canonical=True)
    if form == "euler":
        return turns.as_euler(convention)
    return {
        "axis-angle": turns.as_rotvec(),
        "quat-xyzw": quaternions,
        "quat-wxyz": quaternions[:, [3, 0, 1, 2]],
        "6d": turns.as_matrix()[:, :2].reshape(-1, 6),
    }[form]


@pytest.mark.parametrize(("source", "target"), list(permutations(WIDTHS, 2)))
def test_every_conversion_is_scipys(source, target):
    given, expected = written(TURNS, source), written(TURNS, target)
    assert_allclose(converted(given, source, target), expected, atol=1e-12)
    assert_allclose(converted(given[7], source, target), expected[7], atol=1e-12)
    batch = converted(given.reshape(3, 20, -1), source, target)
    assert_allclose(batch.reshape(60, -1), expected, atol=1e-12)
    assert converted(given[:0], source, target).shape == (0, WIDTHS[target])


@pytest.mark.parametrize("convention", [*FIXED, *map(str.upper, FIXED)])
def test_every_euler_convention_is_scipys(convention):
    angles, matrices = written(TURNS, "euler", convention), written(TURNS, "6d")
    assert_allclose(converted(angles, "euler", "6d", convention), matrices, atol=1e-12)
    assert_allclose(converted(matrices, "6d", "euler", convention), angles, atol=1e-12)


@pytest.mark.parametrize("form", ["euler", "axis-angle", "quat-wxyz"])
def test_no_turn_half_turns_and_gimbal_lock_give_the_same_rotation(form):
    quarter = np.pi / 2
    angles = [[0, 0, 0], [np.pi, 0, 0], [0, np.pi, 0], [0.3, quarter, 1], [2, -quarter, -1]]
    matrices = converted(np.array(angles), "euler", "6d")
    assert_allclose(converted(converted(matrices, "6d", form), form, "6d"), matrices, atol=1e-12)


def test_a_policys_rough_output_is_made_a_rotation():
    rough = np.array([2.0, 0, 0, 0.5, 0, -3])
    assert_allclose(converted(rough, "6d", "euler"), [np.pi / 2, 0, 0], atol=1e-12)


def test_reordering_a_quaternion_changes_no_value():
    assert converted(np.array([1.0, 2, 3, -4]), "quat-xyzw", "quat-wxyz").tolist() == [-4, 1, 2, 3]


def test_wrapping():
    assert_allclose(wrapped(np.array([0.1, 6.2, -3.2])), [0.1, 6.2 - 2 * np.pi, 2 * np.pi - 3.2])
