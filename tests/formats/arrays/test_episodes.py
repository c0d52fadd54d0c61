"""Sources that keep each episode apart."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import offlinekit
from offlinekit import DataError
from tests.support.data import flags
from tests.support.rules import assert_canonical, manifest_of

LENGTHS = [2, 1, 4]


def episode(number, steps, **others):
    """T+1 observations that count from 10 times its number. Even episodes end in a terminal."""
    rows = 10 * number + np.arange(steps + 1, dtype=np.float32)
    return {
        "obs": np.stack([rows, -rows], 1),
        "acts": rows[:-1, None],
        "rews": rows[:-1],
        "dones": flags(steps, [] if number % 2 else [-1]),
    } | others


def episodes(lengths=LENGTHS):
    return [episode(number, steps) for number, steps in enumerate(lengths)]


def by_field(dicts):
    return {name: [each[name] for each in dicts] for name in dicts[0]}


def assert_is_episodes(source, lengths=LENGTHS, **options):
    dataset = pickle.loads(pickle.dumps(offlinekit.open(source, **options)))
    assert dataset.lengths.tolist() == lengths
    loaded, saved = offlinekit.load(dataset), by_field(episodes(lengths))
    expected = {
        "observations": [rows[:-1] for rows in saved["obs"]],
        "next_observations": [rows[1:] for rows in saved["obs"]],
        "actions": saved["acts"],
        "rewards": saved["rews"],
        "terminals": saved["dones"],
    }
    for name, parts in expected.items():
        assert_array_equal(loaded[name], np.concatenate(parts), strict=True, err_msg=name)
    return dataset


@pytest.mark.parametrize("ending", [".npz", ".NPY", ".pkl", ".hdf5", ""])
def test_a_folder_is_read_in_natural_order(save, tmp_path, ending):
    for number, arrays in zip([2, 10, 100], episodes(), strict=True):
        save(arrays, f"run é/ep_{number}{ending}")
    (tmp_path / f"run é/._ep_2{ending}").write_bytes(b"left by macOS")
    (tmp_path / "run é/README.txt").write_text("notes")
    assert_is_episodes(tmp_path / "run é")


@pytest.mark.parametrize("pattern", ["{name}_{number}.npy", "ep{number}-{name}.npy"])
def test_a_file_per_episode_and_field(save, tmp_path, pattern):
    for number, arrays in zip([2, 10, 100], episodes(), strict=True):
        for name, values in arrays.items():
            save(values, "run/" + pattern.format(name=name, number=number))
    assert_is_episodes(tmp_path / "run")


@pytest.mark.warns("ignored-files")
def test_episodes_with_one_number_stay_apart_and_stray_files_are_named(save, tmp_path, caplog):
    for prefix, arrays in zip(["test1", "train1", "train2"], episodes(), strict=True):
        for name, values in arrays.items():
            save(values, f"run/{prefix}_{name}.npy")
    save(np.zeros(2), "run/mean.npy")
    assert_is_episodes(tmp_path / "run")
    assert "ignored mean.npy" in caplog.text


def test_a_folder_of_bare_arrays_needs_their_name(run, save):
    save(np.zeros((3, 2)), "run/walk_1.npy")
    save(np.ones((4, 2)), "run/walk_2.npy")
    assert "run --map observations=walk" in run("info", "run", status=1).stderr
    assert offlinekit.open("run", map={"observations": "walk"}).lengths.tolist() == [3, 4]


@pytest.mark.parametrize("lengths", [LENGTHS, [1, 3], [3, 3], [3]])
@pytest.mark.parametrize(
    "layout",
    [
        lambda dicts: dicts,
        lambda dicts: np.array(dicts),
        lambda dicts: {"paths": dicts, "env": "Walk"},
        lambda dicts: {f"traj_{9 + i}": each for i, each in reversed([*enumerate(dicts)])},
        by_field,
        lambda dicts: {k: [tuple(rows) for rows in v] for k, v in by_field(dicts).items()},
        lambda dicts: by_field(dicts) | {"lengths": [len(each["rews"]) for each in dicts]},
    ],
)
def test_layouts_in_one_pickle(save, layout, lengths):
    assert_is_episodes(save(layout(episodes(lengths)), "a.pkl"), lengths)


def test_a_group_per_episode(save):
    arrays = {f"traj_{9 + i}/{k}": v for i, each in enumerate(episodes()) for k, v in each.items()}
    dataset = assert_is_episodes(save(arrays | {"gamma": 0.5}, "a.hdf5"))
    assert dataset.metadata == {"gamma": 0.5}


def test_ragged_object_arrays_in_an_npz(save):
    assert_is_episodes(save({k: np.array(v, object) for k, v in by_field(episodes()).items()}))


@pytest.mark.parametrize("name", ["a.npz", "a.hdf5"])
def test_stacked_episodes_and_padded_ones(save, name):
    assert_is_episodes(save(by_field(episodes([3, 3])), name), [3, 3])
    padded = {
        key: [
            np.concatenate([rows, rows[:1].repeat(4 - n, 0)])
            for rows, n in zip(v, LENGTHS, strict=True)
        ]
        for key, v in by_field(episodes()).items()
    }
    assert_is_episodes(save(padded | {"lengths": LENGTHS}, name))
    with pytest.raises(DataError, match="two leading axes"):
        offlinekit.open(save(padded, name))


def test_decision_transformer(save, tmp_path):
    dicts = [
        {
            "observations": each["obs"][:-1],
            "next_observations": each["obs"][1:],
            "actions": each["acts"],
            "rewards": each["rews"],
            "terminals": each["dones"],
        }
        for each in episodes()
    ]
    offlinekit.save(assert_is_episodes(save(dicts, "a.pkl")), tmp_path / "out.hdf5")
    assert np.flatnonzero(assert_canonical(tmp_path / "out.hdf5")["timeouts"]).tolist() == [2]


def test_state_free_priors_with_images_and_goals(run, save):
    rng, saved = np.random.default_rng(0), []
    for number in range(3):
        arrays = {name: rng.random((5, 2)) for name in ("actions", "states", "goals")}
        arrays["observations"] = rng.integers(0, 256, (5, 3, 64, 64), np.uint8)
        saved.append(arrays | {"terminals": flags(5, [4]), "timeouts": flags(5, [])})
        save(saved[-1], f"sfp/{number}.npy")
    joined = {name: np.concatenate(parts) for name, parts in by_field(saved).items()}

    assert "kept states, goals under infos" in run("convert", "sfp", "-o", "a.hdf5").stderr
    arrays = assert_canonical("a.hdf5")
    assert_array_equal(arrays["observations"], joined["observations"], strict=True)
    assert_array_equal(arrays["infos/goals"], joined["goals"], strict=True)

    mapping = {"observations/state": "states", "observations/goal": "goals"}
    mapping |= {"observations/image": "observations", "timeouts": "terminals"}
    loaded = offlinekit.load("sfp", map=mapping, drop="observations/image")
    assert_array_equal(loaded["observations/goal"], joined["goals"])
    assert "observations/image" not in loaded
    assert (loaded["terminals"].sum(), loaded["timeouts"].sum()) == (0, 3)


def test_values_of_a_whole_episode_become_columns(save):
    # The goal has as many numbers as the first episode has steps.
    dicts = [
        episode(i, steps, goal=[i, i], success=i, seed=i, note="a", dones=i % 2 == 0)
        for i, steps in enumerate([2, 5])
    ]
    dataset = assert_is_episodes(save(dicts, "a.pkl"), [2, 5])
    assert dataset.columns["attrs/goal"].tolist() == [[0, 0], [1, 1]]
    assert dataset.columns["attrs/note"].tolist() == ["a", "a"]
    assert [dataset.columns[name].dtype for name in ("success", "seed")] == [bool, np.uint64]


@pytest.mark.warns("left-out-extra")
def test_dict_observations_and_infos_step_by_step(save, caplog):
    steps = [{"arm": {"q": np.float32([t])}, "a/b": t} for t in range(3)]
    infos = [{"x": 1}, {"x": 2, "only_last": 0}]
    loaded = offlinekit.load(save([{"obs": steps, "acts": [0, 1], "infos": infos}], "a.pkl"))
    assert loaded["next_observations/arm/q"].tolist() == [[1], [2]]
    assert loaded["infos/x"].tolist() == [1, 2]
    assert "left out infos/only_last: some rows lack it" in caplog.text


@pytest.mark.parametrize("source", ["run", "run/0.npz"])
def test_placeholder_first_rows_are_not_paired_with_observations(run, save, source):
    arrays = {"observation": [[0.0], [1], [2]], "action": [[0.0], [5], [6]]}
    save(arrays | {"reward": [[0.0], [7], [8]], "discount": [[1.0], [1], [0]]}, "run/0.npz")
    assert "move up a row" in run("info", source).stderr
    loaded = offlinekit.load(source, fields=["observations", "actions", "rewards", "terminals"])
    assert {name: values.ravel().tolist() for name, values in loaded.items()} == {
        "observations": [0, 1],
        "actions": [5, 6],
        "rewards": [7, 8],
        "terminals": [False, True],
        "next_observations": [1, 2],
        "has_next": [True, True],
    }
    assert offlinekit.open(source, map={"actions": "action"}).steps == 3


@pytest.mark.warns("skipped-episodes")
def test_bad_episodes_stop_the_run_or_are_listed(run, save, tmp_path):
    for number, arrays in enumerate(episodes()):
        save(arrays, f"run/{number}.npz")
    save(episode(3, 4, rews=np.zeros(2)), "run/3.npz")
    (tmp_path / "run/4.npz").write_bytes((tmp_path / "run/0.npz").read_bytes()[:300])
    assert "run/3.npz has 2 rows of rewards for 4 steps" in run("info", "run", status=1).stderr
    run("convert", "run", "--on-error", "skip", "-o", "out.hdf5")
    assert_is_episodes("out.hdf5")
    skipped = manifest_of("out.hdf5")["sources"][0]["skipped"]
    assert [entry["episode"] for entry in skipped] == ["3.npz", "4.npz"]
    assert str(tmp_path) not in str(skipped)


def test_many_files_give_the_same_bytes_with_any_number_of_jobs(run, save, tmp_path):
    lengths = [1 + number % 5 for number in range(70)]
    for number, arrays in enumerate(episodes(lengths)):
        save(arrays, f"run/{number}.npz")
    for jobs in (1, 2):
        run("convert", "run", "-o", f"{jobs}.hdf5", "--jobs", jobs)
    assert (tmp_path / "1.hdf5").read_bytes() == (tmp_path / "2.hdf5").read_bytes()
    assert_is_episodes("2.hdf5", lengths)


def test_an_episode_file_cannot_be_the_output(run, save):
    path = save(episode(0, 2), "run/0.hdf5")
    assert "is an input" in run("convert", "run", "-o", path, status=1).stderr


def test_the_step_limit_cuts_episodes_that_are_kept_apart(save):
    dataset = offlinekit.open(save(episodes(), "a.pkl"), max_episode_steps=3)
    assert dataset.lengths.tolist() == [2, 1, 3, 1]
    assert dataset.columns["initial"].tolist() == [True, True, True, False]
    assert dataset.final("observations").values[:, 0].tolist() == [2, 11, 23, 24]
    assert np.flatnonzero(dataset["timeouts"]).tolist() == [2, 5]


def test_the_options_of_a_buffer_are_refused(run, save):
    result = run("info", save(episodes(), "a.pkl"), "--filled-rows", 2, status=1)
    assert "--filled-rows does not apply" in result.stderr
