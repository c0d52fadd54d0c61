"""Globs and lists in `--map`, numbered arrays, empty arrays and pictures."""

import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import offlinekit
from offlinekit import DataError
from tests.support.data import flags
from tests.support.saving import assert_episodes, transitions, walks, warnings_in

EPISODES = walks([5, 7, 4])
STEPS = transitions(EPISODES)
ROWS = np.arange(5.0)


@pytest.mark.parametrize("theirs", ["q_*", "q_2,q_10", "q_2, q_1?", ["q_2", "q_10"]])
@pytest.mark.parametrize("name", ["a.npz", "a.hdf5"])
def test_a_glob_or_a_list_joins_a_vector(save, name, theirs):
    arrays = dict(STEPS)
    for prefix in ("", "next_"):
        rows = arrays.pop(f"{prefix}observations")
        arrays |= {f"{prefix}q_10": rows[:, 2], f"{prefix}q_2": rows[:, :2]}
    dataset = offlinekit.open(save(arrays, name), map={"observations": theirs})
    assert_episodes(dataset, EPISODES)
    assert dataset["observations"].description.names == ("q_2_0", "q_2_1", "q_10")
    assert not dataset.paths("infos")


def test_a_list_in_each_episode(save):
    dicts = [{"x": e["observations"][:, 0], "yz": e["observations"][:, 1:], **e} for e in EPISODES]
    dicts = [each | {"observations": each["x"]} for each in dicts]
    assert_episodes(offlinekit.open(save(dicts, "a.pkl"), map={"observations": "x,yz"}), EPISODES)


def test_cameras_make_a_group_and_an_exact_name_is_no_list(save):
    frames = np.ones((5, 32, 32, 3), np.uint8)
    path = save({"cam_a": frames, "cam_b": 2 * frames, "x,y": ROWS, "x": -ROWS, "y": -ROWS})
    dataset = offlinekit.open(path, map={"observations": "cam_*", "actions": "x,y"})
    assert dataset.paths("observations") == ["observations/cam_a", "observations/cam_b"]
    assert_array_equal(dataset["actions"][:], ROWS)


@pytest.mark.parametrize(
    ("theirs", "message"),
    [("x,w", "no 'w' to map"), ("z*", r"no 'z\*' to map"), ("x,y", "x has 5, y has 4")],
)
def test_what_cannot_be_joined(save, theirs, message):
    with pytest.raises(DataError, match=message):
        offlinekit.open(save({"x": ROWS, "y": ROWS[1:]}), map={"observations": theirs})


@pytest.mark.parametrize(
    ("ours", "values"),
    [
        ("episode_ids", [7, 7, 3, 3, 3]),
        ("episode_starts", [1, 0, 1, 0, 0]),
        ("episode_starts", [1, 0, 1, 0, 0, 1]),
        ("episode_lengths", [2, 3]),
        ("episode_ends", [2, 5]),
    ],
)
def test_episode_marks_can_be_mapped(save, ours, values):
    dataset = offlinekit.open(save({"obs": ROWS, "x": values}), map={ours: "x"})
    assert dataset.lengths.tolist() == [2, 3]


def test_a_mask_gives_the_lengths_of_padded_episodes(save):
    arrays = {"obs": np.ones((2, 4, 3)), "valid": [[1, 1, 0, 0], [1, 1, 1, 0]]}
    dataset = offlinekit.open(save(arrays), map={"episode_lengths": "valid"})
    assert dataset.lengths.tolist() == [2, 3]


@pytest.mark.parametrize("empty", [np.zeros(0), np.zeros((0, 1)), np.zeros((16, 0))])
@pytest.mark.parametrize("name", ["a.npz", "a.hdf5"])
def test_an_empty_array_is_an_absent_field(save, name, empty):
    dataset = offlinekit.open(save(STEPS | {"rewards": empty}, name))
    assert "rewards" not in dataset and dataset.lengths.tolist() == [5, 7, 4]
    apart = save([each | {"actions": empty[:0]} for each in EPISODES], "a.pkl")
    assert offlinekit.open(apart).lengths.tolist() == [5, 7, 4]


@pytest.mark.parametrize("pattern", ["{name}_{number}", "ep{number}_{name}", "ep{number}/{name}"])
@pytest.mark.parametrize("file", ["a.npz", "a.hdf5", "a.pkl"])
def test_numbered_arrays_are_episodes(save, file, pattern):
    arrays = {
        pattern.format(name=name, number=number): values
        for number, episode in zip([2, 10, 100], EPISODES, strict=True)
        for name, values in episode.items()
    }
    dataset = offlinekit.open(save(arrays | {"gamma": 0.5}, file))
    assert_episodes(dataset, EPISODES)
    assert dataset.metadata == {"gamma": 0.5}


@pytest.mark.parametrize("others", [{"reward": ROWS}, {"act_0": ROWS, "act_1": ROWS}])
def test_numbered_columns_are_not(run, save, others):
    said = run("info", save({"obs_0": ROWS, "obs_1": -ROWS, **others}), status=1).stderr
    assert "--map observations=obs_0,obs_1" in said


@pytest.mark.parametrize("file", ["data.npz", "traj.h5", "steps.pkl", "episode.npy"])
@pytest.mark.warns("ignored-files")
def test_a_folder_per_episode_that_holds_one_file(save, tmp_path, caplog, file):
    for number, episode in zip([2, 10, 100], EPISODES, strict=True):
        save(episode, f"run/ep_{number}/{file}")
    save({"mean": ROWS}, "run/stats.npz")
    dataset = offlinekit.open(tmp_path / "run")
    assert_episodes(dataset, EPISODES)
    assert dataset.columns["name"].tolist() == ["ep_2", "ep_10", "ep_100"]
    assert "ignored stats.npz" in warnings_in(caplog)


def encoded(frame, codec):
    Image.fromarray(frame).save(stream := io.BytesIO(), codec)
    return stream.getvalue()


@pytest.mark.parametrize("codec", ["JPEG", "PNG"])
@pytest.mark.parametrize("name", ["a.npz", "a.pkl", "a.hdf5"])
def test_pictures_saved_as_bytes(save, name, codec):
    frames = np.random.default_rng(0).integers(0, 256, (6, 24, 32, 3), np.uint8)
    files = [encoded(frame, codec) for frame in frames]
    arrays = {"observations": files if name == "a.pkl" else np.array(files), "actions": ROWS}
    loaded = offlinekit.load(save(arrays | {"terminals": flags(5, [4])}, name))
    expected = np.array([Image.open(io.BytesIO(file)) for file in files])
    assert_array_equal(loaded["observations"], expected[:-1])
    assert_array_equal(loaded["next_observations"], expected[1:])


def test_paths_of_frames_are_refused(save):
    assert offlinekit.open(save({"obs": ["go left", "go right"]})).steps == 2
    path = save({"obs/cam": [f"frames/{i}.png" for i in range(5)], "obs/x": ROWS})
    with pytest.raises(DataError, match="the paths of files"):
        offlinekit.open(path)
    assert offlinekit.open(path, drop="observations/cam").steps == 5


@pytest.mark.parametrize(
    ("names", "members"),
    [
        (("observation.state", "observation.images.top"), ("state", "images/top")),
        (("qpos", "qvel"), ("qpos", "qvel")),
    ],
)
def test_the_names_of_robots_make_a_group(save, names, members):
    loaded = offlinekit.load(save({names[0]: ROWS, names[1]: -ROWS, "action": ROWS}))
    assert_array_equal(loaded[f"observations/{members[0]}"], ROWS)
    assert_array_equal(loaded[f"observations/{members[1]}"], -ROWS)
