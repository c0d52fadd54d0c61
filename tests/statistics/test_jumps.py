import h5py
import numpy as np
import pytest

import offlinekit
from offlinekit.fields import field as fields
from offlinekit.fields.field import ArrayField
from offlinekit.measure.resets import Motion, jumps_over, state_of
from tests.support.data import GOLDEN

NONE = np.empty(0, np.int64)


def motion(states, ends=NONE):
    return Motion.of(state_of([ArrayField(np.asarray(states))]), np.asarray(ends))


def circling(steps, columns=4):
    """A smooth state: each column is a slow wave of its own."""
    return np.sin(np.arange(steps)[:, None] * np.linspace(0.02, 0.05, columns) + np.arange(columns))


def found_and_false(dataset):
    """Hide every episode end, and count the ends that are found and the false alarms."""
    state = state_of(dataset[path] for path in dataset.paths("observations"))
    jumps = Motion.of(state, NONE).jumps()
    found = int(np.isin(jumps, dataset.last_rows).sum())
    return found, len(jumps) - found


def test_a_teleport_in_a_few_rows():
    states = np.arange(8)[:, None] * np.array([0.1, 0.1])
    states[4:] += 20
    assert motion(states, [2, 7]).jumps().tolist() == [3]


def test_a_teleport_of_two_columns_among_many():
    states = circling(600, 29)
    states[300:, :2] += 20
    assert motion(states).jumps().tolist() == [299]


@pytest.mark.parametrize("row", [0, 6, 7, 8, 598])
def test_blocks_may_fall_anywhere(monkeypatch, row):
    states = circling(600)
    states[row + 1 :] += 5
    whole = motion(states)
    monkeypatch.setattr(fields, "BLOCK_BYTES", 8 * 4 * 8)
    assert whole.jumps().tolist() == [row]
    assert jumps_over(whole.state, 9.0).tolist() == [row]
    assert jumps_over(whole.state, 9.0, slice(2)).tolist() == []


@pytest.mark.parametrize("low", [-np.pi, 0])
def test_an_angle_that_wraps_is_no_jump(low):
    angle = (np.arange(500) * 0.05 - low) % (2 * np.pi) + low
    assert motion(angle[:, None]).jumps().tolist() == []


def test_a_quaternion_that_changes_sign_is_no_jump():
    states = circling(600)
    states[300:] *= -1
    assert motion(states).jumps().tolist() == []


def test_a_collision_in_one_column_of_six_is_no_jump():
    states = circling(600, 6)
    states[300:, 0] += 2
    assert motion(states).jumps().tolist() == []


def test_noise_nan_and_stillness_show_nothing():
    broken = circling(600)
    broken[100], broken[200] = np.nan, np.inf
    noise = np.random.default_rng(0).normal(size=(600, 3))
    for states in (broken, noise, np.ones((50, 2)), np.ones((1, 2))):
        assert motion(states).jumps().tolist() == []
    assert not motion(noise).continues_after(np.array([99, 199])).any()


def test_a_flag_with_no_reset_is_told_from_one_with():
    states = circling(600)
    states[400:] += 5
    ends = np.array([199, 399])
    assert motion(states, ends).continues_after(ends).tolist() == [True, False]


def test_ending_near_the_next_start_by_chance_is_not_continuing():
    # Each episode is a straight line between two random points, so one in 30 or so does.
    points = np.random.default_rng(0).uniform(size=(300, 2, 1))
    states = np.concatenate([np.linspace(start, stop, 40) for start, stop in points])
    ends = np.arange(39, len(states) - 1, 40)
    moves = motion(states, ends)
    assert (moves.sizes(ends) <= 2 * moves.ordinary).sum() > 3
    assert not moves.continues_after(ends).any()


@pytest.mark.parametrize(("name", "resets"), [("expert", 7), ("offline", 29)])
def test_every_hopper_reset_is_found(name, resets):
    assert found_and_false(offlinekit.open(GOLDEN / f"{name}.hdf5")) == (resets, 0)


@pytest.mark.parametrize(
    ("name", "least_found", "most_false"),
    [
        ("flat/soccer.hdf5", 19, 5),
        ("flat/d3rlpy-cartpole.h5", 1542, 0),
        ("flat/fetch-push.hdf5", 2, 0),
        ("flat/maze2d.hdf5", 0, 0),
        ("minari/D4RL/door/human-v2", 24, 0),
        ("npz/imitation-cartpole.npz", 56, 0),
        ("robosuite/lift-panda.hdf5", 0, 0),
        ("droid", 0, 0),
    ],
)
def test_real_recordings(real, name, least_found, most_false):
    found, false = found_and_false(offlinekit.open(real / name))
    assert found >= least_found
    assert false <= most_false


def test_droid_roll_wraps_and_is_no_jump(real):
    with h5py.File(next(real.glob("droid/**/trajectory.h5"))) as file:
        pose = file["observation/robot_state/cartesian_position"][:]
    assert np.abs(np.diff(pose[:, 3])).max() > 6
    assert motion(pose).jumps().tolist() == []
