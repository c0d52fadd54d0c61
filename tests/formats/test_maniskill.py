import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import offlinekit
from offlinekit import DataError
from tests.support.inputs import write_maniskill


@pytest.fixture
def recording(tmp_path):
    return write_maniskill(tmp_path / "demos")


def edit_json(recording, change):
    description = json.loads((path := Path(recording).with_suffix(".json")).read_text())
    change(description)
    path.write_text(json.dumps(description))


def test_a_real_recording_gives_the_same_arrays_as_without_its_json_and_more(real, caplog):
    path = real / "maniskill/trajectory.h5"
    dataset = offlinekit.open(path)
    assert dataset.lengths.tolist() == [50, 50]
    assert np.flatnonzero(dataset["timeouts"][:]).tolist() == [49, 99]
    (source,) = dataset.manifest.sources
    assert (source.format, source.env_id, source.step_limit) == ("maniskill", "PickCube-v1", 50)
    assert dataset.columns["seed"].tolist() == [0, 0]
    assert dataset.columns["success"].tolist() == [False, False]
    assert dataset.columns["attrs/control_mode"].tolist() == ["pd_joint_delta_pos"] * 2
    with h5py.File(path) as file:
        assert_array_equal(dataset.finals["observations"].values[1], file["traj_1/obs"][50])
    assert_equal(offlinekit.load(dataset), offlinekit.load(path, format="arrays"))
    assert "WARNING" not in caplog.text


def test_the_json_is_matched_by_id_and_flags_inside_an_episode_are_ordinary(recording, caplog):
    edit_json(recording, lambda description: description["episodes"].reverse())
    dataset = offlinekit.open(recording)
    assert dataset.lengths.tolist() == [5, 6, 7]
    assert dataset.columns["seed"].tolist() == [100, 102, 110]
    assert np.flatnonzero(dataset["terminals"][:]).tolist() == [3, 4, 8, 9, 10, 14, 15, 16, 17]
    assert np.flatnonzero(dataset["timeouts"][:]).tolist() == [4, 10, 17]
    assert json.loads(dataset.metadata["env_info"].item())["env_kwargs"] == {"obs_mode": "state"}
    assert "WARNING" not in caplog.text


def test_the_states_stand_in_where_no_observations_were_recorded(recording):
    expected = offlinekit.open(recording)["infos/env_states/actors/cube"][:]
    mapped = offlinekit.open(recording, map={"observations": "env_states"})
    assert "infos/obs" in mapped
    recording = write_maniskill(recording.parent / "other")
    with h5py.File(recording, "r+") as file:
        for group in file.values():
            del group["obs"]
            group.create_group("obs")
    for dataset in (mapped, offlinekit.open(recording)):
        assert_array_equal(dataset["observations/actors/cube"][:], expected)


@pytest.mark.warns("skipped-episodes")
def test_episodes_on_which_the_json_and_the_file_disagree_are_bad(recording):
    def spoil(description):
        description["episodes"][1]["elapsed_steps"] = 9
        description["episodes"][2]["episode_id"] = 11

    edit_json(recording, spoil)
    with pytest.raises(DataError, match=r"(?s)traj_2 has 6 actions.*Also bad: traj_11"):
        offlinekit.open(recording)
    assert offlinekit.open(recording, on_error="skip").missing["seed"].tolist() == [False, True]


def test_a_tree_of_recordings(tmp_path):
    for task in ("PushCube-v1", "PickCube-v1"):
        (tmp_path / task).mkdir()
        recording = write_maniskill(tmp_path / task / "rl")
        edit_json(
            recording, lambda description, task=task: description["env_info"].update(env_id=task)
        )
    dataset = offlinekit.open(tmp_path)
    assert dataset.lengths.tolist() == [5, 6, 7] * 2
    assert dataset.columns["task"].tolist() == ["PickCube-v1"] * 3 + ["PushCube-v1"] * 3
    assert dataset.columns["name"][4] == "PushCube-v1/rl/traj_2"
    assert dataset.manifest.sources[0].step_limit == 4


def test_its_terminals_end_episodes_on_request(recording):
    dataset = offlinekit.open(recording, boundaries="flags")
    assert dataset.lengths.tolist() == [4, 1, 4, 1, 1, 4, 1, 1, 1]
    assert dataset.has_final().sum() == 3 and dataset.columns["initial"].all()


def test_a_json_with_no_episodes_gets_advice_that_works(recording):
    edit_json(recording, lambda description: description.update(episodes=[7]))
    with pytest.raises(DataError, match=r"trajectory\.json: ManiSkill writes .*arrays"):
        offlinekit.open(recording)
    assert offlinekit.open(recording, format="arrays").lengths.tolist() == [5, 6, 7]


def test_a_folder_must_hold_one_recording(recording):
    assert offlinekit.open(recording.parent).manifest.sources[0].env_id == "PickCube-v1"
    for file in list(recording.parent.iterdir()):
        shutil.copy(file, file.with_stem("trajectory.rgb"))
    with pytest.raises(DataError, match=r"trajectory\.h5, trajectory\.rgb\.h5\. Name the file"):
        offlinekit.open(recording.parent)


def motions(field):
    return [field.description.form_of(column).motion for column in range(field.row_shape[0])]


@pytest.mark.parametrize(
    ("mode", "robot", "expected"),
    [
        ("pd_joint_delta_pos", None, ["per-step"] * 7 + ["absolute"]),
        ("pd_joint_pos", "panda_wristcam", ["absolute"] * 8),
        ("pd_ee_delta_pose", "panda_stick", ["per-step"] * 6),
        ("pd_joint_delta_pos", "fetch", [""] * 8),
        ("pd_ee_delta_pos", None, [""] * 8),
    ],
)
def test_the_control_mode_says_what_the_actions_are(recording, mode, robot, expected):
    with h5py.File(recording, "r+") as file:
        for group in file.values():
            steps = len(group.pop("actions"))
            group["actions"] = np.zeros((steps, len(expected)))
    settings = {"control_mode": mode, "robot_uids": robot}
    edit_json(recording, lambda description: description["env_info"].update(env_kwargs=settings))
    assert motions(offlinekit.open(recording)["actions"]) == expected


def test_the_real_recording_has_quaternions_where_it_is_said_to(real):
    dataset = offlinekit.open(real / "maniskill/trajectory.h5")
    assert motions(dataset["actions"]) == ["per-step"] * 7 + ["absolute"]
    for path in dataset.paths("infos/env_states"):
        is_quaternion = [form.rotation == "quat-wxyz" for form in dataset[path].description.forms]
        norms = np.linalg.norm(dataset[path][:][:, is_quaternion], axis=1)
        np.testing.assert_allclose(norms, 1, atol=1e-5)
    # The robot's base is not turned, and the scalar comes first.
    assert dataset["infos/env_states/articulations/panda"][0, 3] == pytest.approx(1)
