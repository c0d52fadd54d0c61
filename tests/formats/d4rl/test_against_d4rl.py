"""The real `d4rl` package as the judge."""

import warnings

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import offlinekit
from tests.support.data import GOLDEN, counting, read_hdf5, rollouts, rows_of

KEYS = ("observations", "actions", "next_observations", "rewards", "terminals")
LENGTHS = st.lists(st.integers(1, 9), min_size=1, max_size=8)


@pytest.fixture
def d4rl():
    with warnings.catch_warnings(action="ignore"):
        import d4rl
    return d4rl


def get_dataset(d4rl, path):
    from gym.spaces import Box

    env = d4rl.offline_env.OfflineEnv()
    env.observation_space, env.action_space = Box(-9, 9, (11,)), Box(-1, 1, (3,))
    return env.get_dataset(h5path=path)


def test_get_dataset_loads_a_canonical_file_and_an_export(d4rl, run):
    run("convert", GOLDEN / "expert.hdf5", "-o", "canonical.hdf5")
    run("export", "canonical.hdf5", "--to", "d4rl", "-o", "export.hdf5")
    original = get_dataset(d4rl, GOLDEN / "expert.hdf5")
    original["timeouts"][-1] = True
    np.testing.assert_equal(get_dataset(d4rl, "export.hdf5"), original)
    canonical = get_dataset(d4rl, "canonical.hdf5")
    for key in original.keys() - {"next_observations"}:
        np.testing.assert_array_equal(canonical[key], original[key])


@given(st.integers(0, 2**32), st.integers(2, 40), st.sampled_from(["f4", "f8"]))
def test_qlearning_equals_qlearning_dataset(d4rl, flat, seed, steps, dtype):
    rng = np.random.default_rng(seed)
    arrays = {key: rng.normal(size=(steps, 2)).astype(dtype) for key in KEYS[:3]}
    arrays["rewards"] = rng.normal(size=steps).astype(dtype)
    arrays["terminals"], arrays["timeouts"] = rng.random((2, steps)) < 0.3
    expected = d4rl.qlearning_dataset(None, arrays)
    assume(len(expected["rewards"]))
    path = flat(arrays)
    offlinekit.convert(path, path.with_suffix(".ok"), qlearning=True)
    offlinekit.export(path.with_suffix(".ok"), path.with_suffix(".npz"), to="dice")
    with np.load(path.with_suffix(".npz")) as ours:
        for key in KEYS:
            np.testing.assert_array_equal(ours[key], expected[key].astype("f4"), strict=True)


def test_qlearning_marks_the_state_after_a_terminal_as_a_stand_in(flat):
    dataset = offlinekit.open(flat(counting(8, [2], [5])), qlearning=True)
    assert rows_of(dataset) == [[0, 1, 2], [3, 4], [6]]
    assert dataset.finals["observations"].values[:, 0].tolist() == [3, 5, 7]
    assert dataset.has_final().tolist() == [False, True, True]


def test_qlearning_without_timeouts_counts_each_episode_whole(flat):
    dataset = offlinekit.open(flat(counting(12, [1], None)), qlearning=True, max_episode_steps=4)
    assert rows_of(dataset) == [[0, 1], [2, 3, 4], [6, 7, 8], [10]]


def test_qlearning_is_not_needed_where_the_episodes_are_known(run):
    run("convert", GOLDEN / "expert.hdf5", "-o", "a.hdf5")
    assert "--qlearning is not needed" in run("convert", "a.hdf5", "--qlearning", "-o", "b").stderr


@given(LENGTHS, st.integers(0, 99), st.booleans(), st.sampled_from([None, "gzip"]))
def test_the_round_trip_gives_back_the_same_values_and_dtypes(
    flat, lengths, seed, stored, compression
):
    arrays = rollouts(lengths, seed=seed, next_observations=stored)
    arrays["infos/qpos"] = np.random.default_rng(seed).normal(size=(sum(lengths), 2))
    arrays |= {"metadata/algorithm": np.bytes_("SAC"), "metadata/iteration": np.int32(7)}
    arrays["metadata/policy/fc0/weight"] = np.ones((sum(lengths), 3), np.float32)
    path = flat(arrays, compression=compression)
    offlinekit.convert(path, path.with_suffix(".ok"))
    offlinekit.export(path.with_suffix(".ok"), path.with_suffix(".back"), to="d4rl")
    back = read_hdf5(path.with_suffix(".back"))
    assert back.keys() == arrays.keys()
    for key, values in arrays.items():
        np.testing.assert_array_equal(back[key], values, strict=True)


def test_an_export_says_what_it_pads_and_loses(flat, run):
    run("convert", flat(counting(8, [2], [5])), "--qlearning", "-o", "a.hdf5")
    run("mask", "a.hdf5", "--name", "first", "--episodes", "0", "-o", "b.hdf5")
    said = run("export", "b.hdf5", "--to", "d4rl", "-o", "c.hdf5").stderr
    assert "the masks first" in said and "has_next" not in read_hdf5(
        "c.hdf5"
    )  # Only a terminal lacks it.
    assert read_hdf5("c.hdf5")["next_observations"].ravel().tolist() == [1, 2, 2, 4, 5, 7]
    run("mix", "a.hdf5", flat(counting(8, [2], [5])), "-o", "b.hdf5")
    run("export", "b.hdf5", "--to", "d4rl", "-o", "c.hdf5")
    assert np.flatnonzero(~read_hdf5("c.hdf5")["has_next"]).tolist() == [11, 13]


def test_episodes_with_terminals_inside_survive_the_export(flat, run):
    ends = {"episode_terminals": np.arange(12) % 4 == 3}
    run(
        "export", flat(counting(12, [2, 3, 10, 11], None, **ends)), "--to", "d4rl", "-o", "out.hdf5"
    )
    assert offlinekit.open("out.hdf5").lengths.tolist() == [4, 4, 4]
