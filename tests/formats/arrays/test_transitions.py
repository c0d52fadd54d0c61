"""Arrays in which the episodes lie end to end."""

import logging
import random
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import offlinekit
from offlinekit import DataError
from tests.support.data import counting, flags, rollouts
from tests.support.rules import assert_canonical

CONTAINERS = ["a.npz", "é a.NPZ", "a.pkl", "a.npy", "a.hdf5", "folder"]
OURS = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")
ROWS = np.arange(5.0)


def assert_holds(source, arrays, **options):
    loaded = offlinekit.load(source, **options)
    assert loaded.keys() - {"has_next"} == arrays.keys()
    for name, values in arrays.items():
        assert_array_equal(loaded[name], values, strict=True, err_msg=name)


def ends(source, **options):
    dataset = offlinekit.open(source, **options)
    return [np.flatnonzero(dataset[flag]).tolist() for flag in ("terminals", "timeouts")]


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize(
    "theirs",
    [
        OURS,
        ("obs", "acts", "rews", "terminations", "truncations", "next_obs"),
        ("State", "Action", "Reward", "Terminated", "Truncated", "Next_State"),
        ("observations", "acts", "rew", "terminals", "truncations", "next_obs"),
    ],
)
def test_the_usual_names_in_every_container(save, tmp_path, name, theirs):
    arrays = rollouts([3, 1, 4])
    path = save({new: arrays[old] for old, new in zip(OURS, theirs, strict=True)}, name)
    assert_holds(path, arrays)
    offlinekit.convert(path, tmp_path / "out.h5")
    assert assert_canonical(tmp_path / "out.h5")["episodes/length"].tolist() == [3, 1, 4]


@pytest.mark.parametrize("name", CONTAINERS)
def test_map_names_what_no_alias_does(run, save, name):
    path = save({"x": ROWS[:, None], "u": ROWS, "stop": flags(5, [1])}, name)
    assert "--map observations=" in run("info", path, status=1).stderr
    mapping = {"observations": "x", "actions": "u", "timeouts": "stop"}
    assert ends(path, map=mapping) == [[], [1, 4]]
    assert offlinekit.load(path, map=mapping)["actions"].tolist() == ROWS.tolist()


def test_each_choice_of_name_is_said(run, save):
    said = run("info", save({"obs": ROWS, "acts": ROWS, "qpos": ROWS, "gamma": 0.9})).stderr
    assert "read obs as observations, acts as actions." in said
    assert "kept qpos under infos" in said


def test_other_arrays_are_infos_or_metadata(save):
    others = {"qpos": ROWS, "infos/a": ROWS, "reward": 7.0, "weights": np.eye(2)}
    dataset = offlinekit.open(save({"obs": ROWS, **others}))
    assert dataset.paths("infos") == ["infos/qpos", "infos/a"]
    assert "rewards" not in dataset
    assert {k: v.tolist() for k, v in dataset.metadata.items()} == {
        "reward": 7.0,
        "weights": [[1, 0], [0, 1]],
    }


def test_next_states_do_not_follow_other_observations(save):
    path = save({"obs": ROWS, "states": ROWS * 10, "next_states": ROWS * 10 + 10})
    assert offlinekit.open(path).paths("infos") == ["infos/states", "infos/next_states"]
    loaded = offlinekit.load(path, map={"observations": "states"})
    assert loaded["next_observations"].tolist() == [10, 20, 30, 40, 50]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"dones": [0, 1, 0, 1, 0]}, [[1, 3], [4]]),
        ({"not_done": [[1.0], [0], [1], [1], [0]]}, [[1, 4], []]),
        ({"dones": [0, 1, 0, 0, 1], "timeouts": [0, 0, 0, 0, 1]}, [[1], [4]]),
        ({"dones": [0, 1, 0, 1, 1], "terminals": [0, 0, 0, 1, 0]}, [[3], [1, 4]]),
        (
            {"done": [0, 1, 0, 0, 1], "info": [{}, {"TimeLimit.truncated": True}, {}, {}, {}]},
            [[4], [1]],
        ),
    ],
)
def test_done_is_terminal_unless_it_is_a_timeout(save, given, expected):
    assert ends(save({"obs": ROWS, **given}, "a.pkl")) == expected


@pytest.mark.parametrize("name", ["a.npz", "a.hdf5"])
@pytest.mark.parametrize(
    "marks",
    [
        {"episode_starts": [1, 0, 1, 0, 0]},
        {"episode_starts": [0, 2]},
        {"episode_ends": [2, 5]},
        {"episode_ends": flags(5, [1, 4])},
        {"episode_lengths": [2, 3]},
        {"episode_id": [7, 7, 3, 3, 3]},
    ],
)
def test_other_ways_to_mark_episodes(save, name, marks):
    arrays = counting(5, timeouts=None, success=[1, 0], returns=[1.0, 9.0], **marks)
    dataset = offlinekit.open(save(arrays, name))
    assert dataset.lengths.tolist() == [2, 3]
    assert dataset.columns["success"].tolist() == [True, False]
    assert dataset.columns["attrs/returns"].tolist() == [1, 9]


def test_marks_that_do_not_fit_are_refused_unless_flags_show_the_ends(save):
    arrays = {"obs": ROWS, "episode_lengths": [2, 2]}
    with pytest.raises(DataError, match="episode_lengths does not fit"):
        offlinekit.open(save(arrays))
    assert offlinekit.open(save(arrays | {"dones": flags(5, [1, 3])})).lengths.tolist() == [2, 2, 1]


@pytest.mark.parametrize("name", ["a.npz", "a.hdf5"])
def test_an_observation_after_each_episode(save, name):
    seven = np.array([0, 1, -1, 2, 3, 4, -2])
    dataset = offlinekit.open(save(counting(5, [1], [4], observations=seven, x=seven * 10), name))
    assert dataset["observations"][:].tolist() == [0, 1, 2, 3, 4]
    assert dataset.finals["observations"].values[:].tolist() == [-1, -2]
    assert dataset.finals["infos/x"].values[:].tolist() == [-10, -20]


def test_lists_of_steps(save):
    steps = [(np.float32([t, t]), t % 2, 1.0, np.float32([t + 1, t + 1]), t == 2) for t in range(3)]
    names = ("observations", "actions", "rewards", "next_observations", "terminals")
    dicts = [dict(zip(names, step, strict=True)) for step in steps]
    expected = {name: np.array([step[name] for step in dicts]) for name in names}
    expected["timeouts"] = flags(3, [])
    assert_holds(save(dicts, "a.pkl"), expected)
    assert_holds(save([dicts], "b.pkl"), expected)
    positions = {name: str(index) for index, name in enumerate(names)}
    assert_holds(save(steps, "c.pkl"), expected, map=positions)
    assert_holds(save([steps], "d.pkl"), expected, map=positions)


@pytest.mark.parametrize("rows", [np.asarray, list])
@pytest.mark.parametrize("row_shape", [(1, 3), (2, 3), (7, 7)])
@pytest.mark.parametrize("others", [{"rews": ROWS[:, None]}, {"acts": ROWS}])
def test_observations_of_two_axes_are_not_taken_for_episodes(save, rows, row_shape, others):
    arrays = {"obs": np.zeros((5, *row_shape)), **others}
    dataset = offlinekit.open(save({k: rows(v) for k, v in arrays.items()}, "a.pkl"))
    assert (dataset.episodes, dataset["observations"].shape) == (1, (5, *row_shape))


def test_flat_options_apply(save):
    path = save({"obs": ROWS, "acts": ROWS, "x": ROWS})
    dataset = offlinekit.open(path, max_episode_steps=2, drop="infos")
    assert (dataset.lengths.tolist(), dataset.paths("infos")) == ([2, 2, 1], [])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"obs": ROWS, "acts": ROWS[:3]}, "actions has 3 rows but observations has 5"),
        ({"obs": ROWS, "acts": [[1], [1, 2], [], [], []]}, "actions makes no array"),
        ({"obs": ROWS, "rewards": 1.0}, "rewards is a single value"),
        ({"obs": ROWS, "dones": ROWS}, "must be 0 or 1"),
        ({"obs": ROWS[:0], "acts": []}, "no steps"),
        ([], "holds nothing"),
        ("text", "holds a str"),
    ],
)
def test_bad_arrays(run, save, value, message):
    assert message in run("info", save(value, "a.pkl"), status=1).stderr


@pytest.mark.warns("left-out-extra")
def test_a_member_that_needs_code_is_left_out(save, caplog):
    path = save({"obs": ROWS, "infos": np.array([{"x": Fraction(1)}] * 5)})
    assert offlinekit.open(path, drop="infos").steps == 5 and not caplog.text
    assert offlinekit.open(path).steps == 5
    assert "left out infos/x: it needs fractions.Fraction" in caplog.text


@pytest.mark.parametrize("name", ["dice.npz", "dice.hdf5"])
def test_a_dice_export_with_no_manifest_is_refused_unless_asked_for(run, flat, save, name):
    save(offlinekit.export(flat(arrays := rollouts([3, 4])), to="dice"), name)
    assert "this is a dice export" in run("info", name, status=1).stderr
    loaded = offlinekit.load(name, format="arrays")
    assert_array_equal(loaded["next_observations"], arrays["next_observations"])


@pytest.mark.parametrize("name", ["a.npz", "a.pkl", "a.npy"])
def test_damage_gives_a_message_or_a_dataset(save, caplog, name):
    caplog.set_level(logging.ERROR, "offlinekit")
    path, rng = save(arrays := rollouts([3, 4]), name), random.Random(0)
    data = path.read_bytes()
    for size in range(0, len(data), 41):
        path.write_bytes(data[:size])
        with pytest.raises(DataError, match=name):
            offlinekit.load(path)
    for _ in range(150):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            loaded = offlinekit.load(path)
        except DataError:
            continue
        if name == "a.npz":  # A pickle has no checksum.
            for key in arrays:
                assert_array_equal(loaded[key], arrays[key])


def test_real_imitation_rollouts(real, tmp_path):
    offlinekit.convert(path := real / "npz/imitation-cartpole.npz", tmp_path / "out.hdf5")
    arrays = assert_canonical(tmp_path / "out.hdf5")
    with np.load(path) as saved:
        episodes = np.split(saved["obs"], saved["indices"] + np.arange(1, 57))
        assert_array_equal(arrays["actions"], saved["acts"], strict=True)
        assert_array_equal(arrays["rewards"], saved["rews"], strict=True)
    assert (len(arrays["episodes/length"]), len(arrays["actions"])) == (57, 26_964)
    assert_array_equal(arrays["observations"], np.concatenate([e[:-1] for e in episodes]))
    assert_array_equal(arrays["episodes/final/observations"], [e[-1] for e in episodes])
    is_at_limit = arrays["episodes/length"] == 500
    assert_array_equal(arrays["terminals"][arrays["episodes/length"].cumsum() - 1], ~is_at_limit)


@pytest.mark.parametrize("mapping", [{}, {"observations": "obs_old"}])
def test_real_transitions_with_no_flags(real, mapping):
    path = real / "npz/imitation-2019-cartpole.npz"
    loaded = offlinekit.load(path, map=mapping)
    with np.load(path) as saved:
        assert_array_equal(loaded["observations"], saved["obs_old"], strict=True)
        assert_array_equal(loaded["next_observations"], saved["obs_new"], strict=True)
        resets = (saved["obs_new"][:-1] != saved["obs_old"][1:]).any(axis=1)
    assert_array_equal(loaded["timeouts"], np.append(resets, True))
    assert (len(loaded["actions"]), loaded["terminals"].sum()) == (2000, 0)
