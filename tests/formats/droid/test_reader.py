"""Trajectories and trees, without pictures."""

import json
import os
import pickle
import shutil

import h5py
import numpy as np
import pytest

import offlinekit
from offlinekit.base.messages import DataError
from offlinekit.edits import rotations
from offlinekit.formats.assemble import episodic
from tests.support import droid
from tests.support.data import read_hdf5
from tests.support.rules import assert_canonical, manifest_of

JOINTS = "observations/robot_state/joint_positions"


def test_the_real_episode(real, run):
    run("convert", real / "droid", "-o", "out.hdf5")
    arrays = assert_canonical("out.hdf5")
    (trajectory,) = (real / "droid").rglob("trajectory.h5")
    stored = read_hdf5(trajectory)

    assert arrays["episodes/length"].tolist() == [226]
    assert arrays["episodes/success"].tolist() == [True]
    assert arrays["episodes/task"].tolist() == [b"wire harness"]
    assert arrays["episodes/attrs/uuid"].tolist() == [b"AUTOLab+5d05c5aa+2023-08-12-16h-26m-07s"]
    assert arrays["episodes/attrs/scene_id"].tolist() == [8833514968]
    idle = np.flatnonzero(~arrays["infos/controller_info/movement_enabled"])
    assert idle.tolist() == [*range(16), *range(218, 226)]
    assert "rewards" not in arrays
    for ours, theirs in {
        JOINTS: "observation/robot_state/joint_positions",
        "actions/joint_velocity": "action/joint_velocity",
        "infos/action/robot_state/joint_positions": "action/robot_state/joint_positions",
        "infos/camera_extrinsics/wrist_left": "observation/camera_extrinsics/18026681_left",
        "infos/camera_extrinsics/ext1_right": "observation/camera_extrinsics/22008760_right",
        "infos/camera_extrinsics/ext2_left": "observation/camera_extrinsics/24400334_left",
    }.items():
        np.testing.assert_array_equal(arrays[ours], stored[theirs], strict=True)
    # Four of the seven cameras did not record. `terminals` and `timeouts` are new.
    assert len(manifest_of("out.hdf5")["fields"]) == len(stored) - 4 * 2 + 2


def test_commands_readings_and_cameras_get_their_names(tmp_path):
    dataset = offlinekit.open(droid.write_episode(tmp_path, 3) / "trajectory.h5")
    assert dataset[JOINTS][:, 0].tolist() == [0, 1, 2]
    assert dataset["actions/gripper_position"][:].tolist() == [0.5, 1.5, 2.5]
    assert dataset["infos/action/robot_state/gripper_position"][:].tolist() == [0.25, 1.25, 2.25]
    assert not dataset.paths("actions/robot_state")
    # Each camera's pose is its index. As text, serial 11000002 comes before 9000003.
    poses = {path: dataset[path][0, 0] for path in dataset.paths("infos/camera_extrinsics")}
    assert poses == {
        f"infos/camera_extrinsics/{role}_{eye}": index
        for index, role in enumerate(droid.ROLES)
        for eye in ("left", "right")
    }
    assert dataset["timeouts"][:].tolist() == [False, False, True]
    assert not dataset["terminals"][:].any()
    assert not dataset.has_final().any()


def test_robots_with_other_serials_line_up(tmp_path, caplog):
    droid.write_episode(droid.episode_folder(tmp_path, 0), 2)
    droid.write_episode(droid.episode_folder(tmp_path, 1), 3, serials=("9", "1", "5"))
    dataset = offlinekit.open(tmp_path)
    assert dataset["infos/camera_extrinsics/ext2_left"][:, 0].tolist() == [2] * 5
    assert dataset.columns["attrs/ext2_serial"].tolist() == ["9000003", "5"]
    assert "left out" not in caplog.text


def test_the_collector_appears_nowhere(tmp_path, run):
    droid.write_tree(tmp_path / "tree", 2)
    result = run("convert", "tree", "-o", "out.hdf5")
    assert droid.COLLECTOR.encode() not in (tmp_path / "out.hdf5").read_bytes()
    assert droid.COLLECTOR not in result.output + run("info", "tree", "--json").output


def test_episodes_are_in_order_of_time_and_come_once(tmp_path):
    day = tmp_path / "success" / "2023-06-30"
    times = ["Fri_Jun_30_23:59:00_2023", "Sat_Jul__1_00_01_00_2023", "Mon_Jul_10_08:00:00_2023"]
    for seed, time in enumerate(times):
        droid.write_episode(day / time, 1, seed=seed)
    (day / "again").symlink_to(tmp_path)
    assert offlinekit.open(tmp_path)[JOINTS][:, 0].tolist() == [0, 1000, 2000]


def test_success_is_the_attribute_or_else_the_folder(tmp_path):
    cases = [("failure", None), ("failure", True), ("success", None), ("success", False)]
    for seed, (outcome, success) in enumerate(cases):
        droid.write_episode(droid.episode_folder(tmp_path, seed, outcome), 2, success=success)
    assert offlinekit.open(tmp_path).columns["success"].tolist() == [False, True, True, False]


def test_a_fresh_recording_has_no_uuid(tmp_path):
    droid.write_tree(tmp_path, 2)
    next(droid.episode_folder(tmp_path, 1).glob("*.json")).unlink()
    assert offlinekit.open(tmp_path).missing["attrs/uuid"].tolist() == [False, True]


def _cut_off(path):
    with h5py.File(path, "r+") as file:
        file["action/joint_velocity"].resize(5, axis=0)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:4000]), "cut short"),
        (lambda path: path.write_bytes(b""), "cannot be read"),
        (lambda path: h5py.File(path, "w").close(), "aborted"),
        (lambda path: droid.write_trajectory(path, droid.trajectory_arrays(0)), "no steps"),
        (_cut_off, "5 rows of action/joint_velocity for 4 steps"),
        (lambda path: path.unlink(), "is missing"),
        (lambda path: next(path.parent.glob("*.json")).write_text("{"), "not valid JSON"),
    ],
)
@pytest.mark.warns("skipped-episodes")
def test_a_bad_episode_stops_the_run_or_is_listed(tmp_path, run, spoil, reason):
    droid.write_tree(tmp_path / "tree", 2, 4)
    bad = droid.write_episode(droid.episode_folder(tmp_path / "tree", 9, "failure"), 4)
    spoil(bad / "trajectory.h5")

    stopped = run("convert", "tree", "-o", "out.hdf5", status=1).stderr
    assert bad.name in stopped and reason in stopped and "--on-error skip" in stopped
    assert not (tmp_path / "out.hdf5").exists()

    listed = run("convert", tmp_path / "tree", "-o", "out.hdf5", "--on-error", "skip").stderr
    assert bad.name in listed
    assert assert_canonical("out.hdf5")["episodes/source_episode"].tolist() == [1, 2]
    manifest = manifest_of("out.hdf5")
    (skipped,) = manifest["sources"][0]["skipped"]
    assert skipped["episode"] == f"LAB/failure/2023-08-12/{bad.name}"
    assert reason in skipped["reason"]
    assert str(tmp_path) not in json.dumps(manifest)


def test_arrays_read_again_from_their_files_are_the_same(tmp_path, monkeypatch):
    droid.write_tree(tmp_path / "tree", 7, 5)
    offlinekit.convert(tmp_path / "tree", tmp_path / "kept.hdf5")
    monkeypatch.setattr(episodic, "_KEPT_BYTES", 0)
    dataset = pickle.loads(pickle.dumps(offlinekit.open(tmp_path / "tree")))
    for name in ("first.hdf5", "second.hdf5"):
        offlinekit.save(dataset, tmp_path / name)
        assert (tmp_path / name).read_bytes() == (tmp_path / "kept.hdf5").read_bytes()


def test_names_as_people_have_them(tmp_path):
    clean = droid.write_episode(tmp_path / "clean", 3, frames=3)
    odd = shutil.copytree(clean, tmp_path / "my épisode [1]")
    for path in sorted(odd.rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.upper()))
    (odd / "._trajectory.h5").write_bytes(b"\0\5\26\7")
    expected, found = offlinekit.load(clean), offlinekit.load(odd)
    assert "observations/images/wrist" in found
    np.testing.assert_equal(found, expected)


def test_an_input_file_cannot_be_the_output(tmp_path):
    folder = droid.write_episode(tmp_path, 3)
    with pytest.raises(offlinekit.OfflinekitError, match="input"):
        offlinekit.convert(folder, folder / "trajectory.h5")


def test_options_of_flat_files_are_refused(tmp_path):
    with pytest.raises(DataError, match="does not apply to the droid format"):
        offlinekit.open(droid.write_episode(tmp_path, 3), axes="steps")


def test_damage_gives_a_message_or_a_result(tmp_path):
    path = droid.write_episode(tmp_path, 3) / "trajectory.h5"
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for at in rng.integers(0, len(whole), 12):
        for data in (whole[:at], whole[:at] + bytes(2000) + whole[at + 2000 :]):
            path.write_bytes(data)
            try:
                assert len(offlinekit.load(path)["timeouts"]) == 3
            except DataError as error:
                assert "trajectory.h5" in str(error)
                refused += 1
    assert refused >= 12


def test_a_renamed_file_takes_no_other_episodes_uuid(tmp_path):
    droid.write_episode(tmp_path, 2)
    other = droid.write_trajectory(tmp_path / "other.h5", droid.trajectory_arrays(3))
    assert "attrs/uuid" not in offlinekit.open(other).columns


@pytest.mark.warns("skipped-episodes")
def test_a_folder_that_cannot_be_listed_is_a_bad_episode(tmp_path, monkeypatch):
    droid.write_tree(tmp_path, 2, 2)
    locked, listdir = droid.episode_folder(tmp_path, 0), os.listdir

    # Permissions do not bind root, who may be running the tests.
    def refusing(path):
        if path == locked:
            raise PermissionError
        return listdir(path)

    monkeypatch.setattr(os, "listdir", refusing)
    (skipped,) = offlinekit.open(tmp_path, on_error="skip").manifest.sources[0].skipped
    assert "permission" in skipped["reason"]


def test_a_tree_among_other_data_says_where_it_is(tmp_path, run):
    droid.write_tree(tmp_path / "data" / "robot", 2, 2)
    assert "found 2 DROID episodes under robot/LAB" in run("info", "data").stderr


def test_the_stated_units_hold_on_the_real_episode(real):
    dataset = offlinekit.open(real / "droid")
    assert dataset.manifest.sources[0].fps == 15
    moving = dataset["infos/controller_info/movement_enabled"][:]
    for velocity, target, state, columns in (
        ("cartesian_velocity", "cartesian_position", "cartesian_position", slice(3)),
        ("joint_velocity", "joint_position", "joint_positions", slice(7)),
    ):
        command, position = dataset[f"actions/{velocity}"], dataset[f"actions/{target}"]
        size, unit = command.description.unit_of(0).split()
        assert unit == f"{position.description.unit_of(0)}/step"
        step = position[:] - dataset[f"infos/action/robot_state/{state}"][:]
        expected = float(size) * command[:]
        np.testing.assert_allclose(step[moving, columns], expected[moving, columns], atol=1e-6)
    pose = dataset["observations/robot_state/cartesian_position"].description
    assert pose.names == ("x", "y", "z", "roll", "pitch", "yaw")


def test_targets_and_changes_are_told_apart(tmp_path):
    dataset = offlinekit.open(droid.write_episode(tmp_path, 3))
    pose = ["absolute"] * 3 + ["euler absolute xyz"] * 3
    expected = {
        "actions/cartesian_position": pose,
        "actions/cartesian_velocity": ["per-step"] * 6,
        "actions/gripper_position": ["absolute"],
        "actions/gripper_velocity": ["per-step"],
        "actions/joint_position": ["absolute"] * 7,
        "actions/joint_velocity": ["per-step"] * 7,
        "observations/robot_state/cartesian_position": pose,
        "observations/robot_state/joint_velocities": ["per-second"] * 7,
    }
    assert {path: [*map(str, dataset[path].description.forms)] for path in expected} == expected


def test_the_stated_euler_axes_hold_on_the_real_episode(real):
    """DROID's controller turns the measured pose by the scaled velocity, to get its target."""
    dataset = offlinekit.open(real / "droid")
    axes = dataset["actions/cartesian_position"].description.form_of(3).axes

    def matrices(angles):
        first, second = np.split(rotations.converted(angles, "euler", "6d", axes), 2, axis=-1)
        return np.stack([first, second, np.cross(first, second)], axis=1)

    moving = dataset["infos/controller_info/movement_enabled"][:]
    turn = matrices(0.15 * dataset["actions/cartesian_velocity"][:][moving, 3:])
    state = matrices(dataset["infos/action/robot_state/cartesian_position"][:][moving, 3:])
    target = matrices(dataset["actions/cartesian_position"][:][moving, 3:])
    np.testing.assert_allclose(turn @ state, target, atol=1e-6)
