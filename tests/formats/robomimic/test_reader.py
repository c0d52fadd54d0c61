import io
import json
import pickle
import shlex

import h5py
import hdf5plugin
import numpy as np
import pytest
from PIL import Image

import offlinekit
from offlinekit.base.messages import DataError
from offlinekit.formats.assemble import episodic
from offlinekit.formats.robomimic import demos
from tests.support import robomimic
from tests.support.data import read_hdf5
from tests.support.robomimic import counting_demo, counting_demos
from tests.support.rules import assert_canonical, manifest_of


@pytest.fixture
def write(tmp_path):
    return lambda *given, **options: robomimic.write_demos(tmp_path / "in.hdf5", *given, **options)


def test_the_real_robosuite_recording(real, run):
    source = real / "robosuite" / "lift-panda.hdf5"
    assert "states are the observations" in run("convert", source, "-o", "out.hdf5").stderr
    arrays, stored = assert_canonical("out.hdf5"), read_hdf5(source)
    assert arrays["episodes/length"].tolist() == [412]
    np.testing.assert_array_equal(arrays["observations"], stored["data/demo_1/states"], strict=True)
    np.testing.assert_array_equal(arrays["actions"], stored["data/demo_1/actions"], strict=True)
    assert "rewards" not in arrays
    assert manifest_of("out.hdf5")["sources"][0]["env_id"] == "Lift"


def test_what_maps_to_what(write):
    dataset = offlinekit.open(write(counting_demos([2, 3])))
    assert dataset["observations/gripper"][:, 0].tolist() == [0, 1, 100, 101, 102]
    assert dataset.successors("observations/gripper")[:, 0].tolist() == [1, 2, 101, 102, 103]
    assert dataset.has_final().all()
    assert dataset["rewards"][:].tolist() == [0, 0.5, 50, 50.5, 51]
    assert dataset["terminals"][:].tolist() == [False, True, False, False, True]
    assert not dataset["timeouts"][:].any()
    assert dataset["infos/states"][:, 0].tolist() == [0.5, 1.5, 100.5, 101.5, 102.5]
    assert dataset.columns["attrs/model_file"][1] == "<mujoco model='100'/>"
    assert dataset.metadata["env_args"].item() == robomimic.ENV_ARGS


@pytest.mark.warns("absent-demos")
def test_demos_are_in_numeric_order_and_masks_follow_their_names(write, caplog):
    path = write(
        {f"demo_{n}": counting_demo(1, n) for n in (10, 2, 1)},
        {"train": ["demo_10", "demo_1", "demo_7"], "valid": ["demo_2"], "none": []},
    )
    dataset = offlinekit.open(path)
    assert dataset["observations/gripper"][:, 0].tolist() == [1, 2, 10]
    assert {name: mask.tolist() for name, mask in dataset.episode_masks.items()} == {
        "train": [True, False, True],
        "valid": [False, True, False],
        "none": [False, False, False],
    }
    assert "not in the file: demo_7" in caplog.text


def test_a_missing_mask_gets_the_available_ones(write, run):
    path = write(counting_demos([1, 1]), {"20_percent": ["demo_0"]})
    said = run("select", path, "--mask", "train", "-o", "out.hdf5", status=1).stderr
    assert "train" in said and "20_percent" in said


def test_dones_may_repeat_or_be_absent_without_cutting_a_demo(write):
    demo = counting_demo(4)
    dones = {"demo_0": [0, 1, 1, 1], "demo_1": [0, 1, 0, 0]}
    dataset = offlinekit.open(write({name: demo | {"dones": d} for name, d in dones.items()}))
    assert dataset.lengths.tolist() == [4, 4]
    assert np.flatnonzero(dataset["terminals"][:]).tolist() == [1, 2, 3, 5]
    assert np.flatnonzero(dataset["timeouts"][:]).tolist() == [7]


def test_mimicgen_invents_nothing(write):
    # The first demo has as many steps as `src_demo_inds` has entries.
    dataset = offlinekit.open(write({f"demo_{n}": robomimic.mimicgen_demo(n) for n in (2, 5)}))
    assert "rewards" not in dataset
    assert not dataset.has_final().any()
    assert dataset["infos/datagen_info/object_poses/cube"].shape == (7, 4, 4)
    assert dataset.columns["attrs/src_demo_inds"].tolist() == [[4, 2], [4, 2]]
    assert dataset.columns["attrs/datagen_info/env_interface_name"][0] == "MG_Stack"


def test_isaac_lab(write):
    dataset = offlinekit.open(write({f"demo_{n}": robomimic.isaac_demo(n) for n in (1, 2)}))
    assert dataset["observations/joint_pos"][:, 0].tolist() == [0, 0, 1]
    assert dataset["infos/obs/datagen_info/eef_pose/franka"].shape == (3, 4, 4)
    assert dataset["infos/states/articulation/robot/joint_position"][:, 0].tolist() == [1, 1, 2]
    assert dataset.columns["attrs/initial_state/articulation/robot/joint_position"].shape[0] == 2
    assert dataset.columns["success"].tolist() == [True, True]
    assert dataset.columns["seed"].dtype == np.uint64


def test_states_recorded_after_each_step_are_moved_before_it(write):
    loaded = offlinekit.load(write({"demo_0": robomimic.isaac_demo(3, obs=False)}))
    assert loaded["observations/articulation/robot/joint_position"][:, 0].tolist() == [0, 1, 2]
    assert loaded["next_observations/articulation/robot/joint_position"][:, 0].tolist() == [1, 2, 3]


def test_instructions_of_libero_and_robocasa(write):
    info = {"problem_info": json.dumps({"language_instruction": '"open the drawer"'})}
    info["macros_image_convention"] = "opengl"
    with offlinekit.open(write({"demo_0": robomimic.libero_demo(3)}, data_attrs=info)) as dataset:
        assert dataset.columns["language"].tolist() == ["open the drawer"]
    both = counting_demos([1, 1])
    both["demo_1"]["@ep_meta"] = json.dumps({"lang": "pick up the mug"})
    dataset = offlinekit.open(write(both))
    assert dataset.columns["language"].tolist() == ["", "pick up the mug"]
    assert dataset.missing["language"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("members", "fields"),
    [
        ({"obs": [[1], [2]], "actions": [[0], [0]]}, ["observations", "actions"]),
        ({"obs/flat": [[1], [2]], "states": []}, ["observations"]),
        ({"states": [[1], [2]], "obs@note": "empty", "@num_samples": 0}, ["observations"]),
        ({"obs/a": [1, 2], "action_dict/x": [0, 0]}, ["observations/a", "actions/x"]),
        (
            {"obs/a": [1, 2], "actions": [0, 0], "action_dict/x": [0, 0]},
            ["observations/a", "actions", "infos/action_dict/x"],
        ),
    ],
)
def test_other_layouts(write, members, fields):
    dataset = offlinekit.open(write({"demo_0": members}))
    assert [path for path in dataset.fields if path not in ("terminals", "timeouts")] == fields
    assert dataset[fields[0]][:].ravel().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (counting_demo(3) | {"actions": np.ones((2, 2))}, "3 rows of .* for 2 steps"),
        (counting_demo(3) | {"states": np.zeros((2, 5))}, "2 rows of infos/states for 3 steps"),
        (counting_demo(3) | {"next_obs/gripper": np.ones((3, 1))}, "drop.*next_observations"),
        (counting_demo(3) | {"next_obs/odd": np.ones(3)}, "no such observation"),
        (counting_demo(3) | {"dones": [0, 0.5, 1]}, "must be 0 or 1"),
        (counting_demo(3, without=["obs", "next_obs"]), "has no observations"),
        ({"@num_samples": 0}, "no steps"),
    ],
)
@pytest.mark.warns("skipped-episodes")
def test_a_bad_demo_stops_the_run_or_is_listed(write, bad, message):
    path = write(counting_demos([2, 3, 4]) | {"demo_1": bad}, {"valid": ["demo_1", "demo_2"]})
    with pytest.raises(DataError, match=f"in.hdf5: data/demo_1.*{message}"):
        offlinekit.open(path)
    dataset = offlinekit.open(path, on_error="skip")
    assert dataset.lengths.tolist() == [2, 4]
    assert dataset.episode_masks["valid"].tolist() == [False, True]
    assert [entry["episode"] for entry in dataset.manifest.sources[0].skipped] == ["demo_1"]


def test_what_is_dropped_is_not_opened(write):
    path = write({"demo_0": counting_demo(3) | {"next_obs/gripper": np.ones((3, 1))}})
    with h5py.File(path, "r+") as file:
        file["data/demo_0/obs/lost"] = h5py.ExternalLink("gone.hdf5", "/")
    dataset = offlinekit.open(path, drop=["observations/lost", "next_observations", "infos"])
    assert dataset.paths("observations") == ["observations/eef_pos", "observations/gripper"]
    assert not dataset.paths("infos") and not dataset.has_final().any()


def test_dropping_infos_leaves_flat_observations_and_the_values_of_a_demo(write):
    demo = {"obs/flat": [[1], [2]], "states": [3, 4], "src_demo_inds": [5]}
    dataset = offlinekit.open(write({"demo_0": demo}), drop="infos")
    assert dataset["observations"][:].tolist() == [[1], [2]]
    assert dataset.columns["attrs/src_demo_inds"].tolist() == [[5]]


def test_a_link_out_of_the_folder_is_refused(tmp_path, write):
    other = write(counting_demos([2]))
    (tmp_path / "inner").mkdir()
    with h5py.File(tmp_path / "inner" / "in.hdf5", "w") as file:
        file["data/demo_0"] = h5py.ExternalLink(str(other), "data/demo_0")
    with pytest.raises(DataError, match="outside the input's own folder"):
        offlinekit.open(tmp_path / "inner" / "in.hdf5")
    assert offlinekit.open(tmp_path / "inner" / "in.hdf5", allow_links=tmp_path).steps == 2


@pytest.mark.parametrize(
    "options", [{"compression": "gzip", "shuffle": True}, {"compression": "lzf"}, hdf5plugin.Zstd()]
)
def test_storage_does_not_change_the_result(tmp_path, write, monkeypatch, options):
    clean = counting_demos([5, 40], images=True)
    expected = offlinekit.load(robomimic.write_demos(tmp_path / "clean.hdf5", clean))
    for members in clean.values():
        members["actions"] = members["actions"].astype(">f8")
    monkeypatch.setattr(episodic, "_KEPT_BYTES", 0)
    monkeypatch.setattr(demos, "_LARGE_BYTES", 1000)
    found = offlinekit.load(pickle.loads(pickle.dumps(offlinekit.open(write(clean, **options)))))
    assert found.keys() == expected.keys()
    for path, values in expected.items():
        np.testing.assert_array_equal(found[path], values, strict=True)


def test_a_file_without_demos(write):
    with pytest.raises(DataError, match="no episodes"):
        offlinekit.open(write({}))


def test_damage_gives_a_message_or_a_result(write):
    path = write(counting_demos([2, 3]), {"train": ["demo_0"]})
    whole, refused = path.read_bytes(), 0
    for at in np.random.default_rng(0).integers(0, len(whole), 30):
        for data in (whole[:at], whole[:at] + bytes(64) + whole[at + 64 :]):
            path.write_bytes(data)
            try:
                with offlinekit.open(path) as dataset:
                    assert len(offlinekit.load(dataset)["timeouts"]) == 5
            except DataError as error:
                assert "in.hdf5" in str(error)
                refused += 1
    assert refused > 30


def home_made(steps=3, **others):
    rows = np.arange(steps, dtype=float)
    return {"state": rows[:, None], "action": -rows[:, None], "reward": rows + 1} | others


@pytest.mark.parametrize(
    ("flags", "terminals", "timeouts"),
    [
        ({"terminated": [0, 0, 1], "truncated": [0, 0, 0]}, [0, 0, 1], [0, 0, 0]),
        ({"dones": [0, 0, 1], "truncated": [0, 0, 1]}, [0, 0, 0], [0, 0, 1]),
        ({"done": [0, 0, 1]}, [0, 0, 1], [0, 0, 0]),
        ({"not_done": [1, 1, 0]}, [0, 0, 1], [0, 0, 0]),
    ],
)
def test_the_usual_names_work_inside_demos(write, caplog, flags, terminals, timeouts):
    demo = home_made(next_state=[[1.0], [2], [3]], **flags)
    arrays = offlinekit.load(write({"demo_0": demo}))
    assert arrays["observations"].ravel().tolist() == [0, 1, 2]
    assert arrays["next_observations"].ravel().tolist() == [1, 2, 3]
    assert arrays["actions"].ravel().tolist() == [0, -1, -2]
    assert arrays["rewards"].tolist() == [1, 2, 3]
    assert (arrays["terminals"].tolist(), arrays["timeouts"].tolist()) == (terminals, timeouts)
    assert not any(record.levelname == "WARNING" for record in caplog.records)


def test_names_that_only_resemble_the_usual_ones_stay_what_they_were(write):
    others = {"reward": [7.5], "d": [0.3, 0.2, 0.1], "timeout": np.ones((3, 2))}
    dataset = offlinekit.open(write({"demo_0": counting_demo(3, without=["rewards"]) | others}))
    assert "rewards" not in dataset and dataset.columns["attrs/reward"].tolist() == [[7.5]]
    assert {"infos/d", "infos/timeout"} <= dataset.fields.keys()


def test_map_works_inside_demos(write):
    given = {"observations/arm": "obs/eef_pos", "observations/sim": "states", "actions": "torque"}
    demo = counting_demo(2, without=["next_obs"]) | {"torque": [[5], [6]]}
    path = write({"demo_0": demo})
    dataset = offlinekit.open(path, map=given | {"rewards": ""})
    assert dataset["actions"][:].tolist() == [[5], [6]]
    assert dataset["observations/sim"][:, 0].tolist() == [0.5, 1.5]
    assert sorted(dataset.paths("observations")) == ["observations/arm", "observations/sim"]
    assert sorted(dataset.paths("infos")) == ["infos/actions", "infos/obs/gripper"]
    assert "rewards" not in dataset
    with pytest.raises(DataError, match=r"no 'torq'.*Did you mean torque"):
        offlinekit.open(path, map={"actions": "torq"})


def test_unknown_names_are_listed_with_a_command_that_works(write, run):
    write({"demo_0": {"sensors": np.ones((4, 9)), "command": np.zeros((4, 2))}})
    said = run("convert", "in.hdf5", "-o", "out.hdf5", status=1).stderr
    assert "(4, 2)" in said and "(4, 9)" in said
    run(*shlex.split(said.splitlines()[-1])[1:])
    dataset = offlinekit.open("converted.hdf5")
    assert (dataset["observations"].shape, dataset["actions"].shape) == ((4, 9), (4, 2))


@pytest.mark.parametrize("theirs", ["obs/eef_pos,obs/gripper", "obs/*"])
def test_map_joins_lists_and_globs(write, monkeypatch, theirs):
    monkeypatch.setattr(episodic, "_KEPT_BYTES", 0)
    path = write(counting_demos([2, 1]))
    arrays = offlinekit.load(offlinekit.open(path, map={"observations": theirs}, drop="infos"))
    assert arrays["observations"].tolist() == [[0] * 4, [1] * 4, [100] * 4]
    assert arrays["next_observations"].tolist() == [[1] * 4, [2] * 4, [101] * 4]


@pytest.mark.parametrize(
    ("options", "actions", "rewards"),
    [
        ({"last_row": "final"}, [0, -1], [1, 2]),
        ({"first_row": "placeholder"}, [-1, -2], [2, 3]),
        ({"first_row": "placeholder", "last_row": "final"}, [0, -1], [2, 3]),
    ],
)
def test_rows_that_are_no_steps(write, caplog, options, actions, rewards):
    demo = home_made(terminated=[0, 0, 1], junk=[1, 2, 3]) | {"@num_samples": 3}
    arrays = offlinekit.load(offlinekit.open(write({"demo_0": demo}), drop="infos", **options))
    assert arrays["observations"].ravel().tolist() == [0, 1]
    assert arrays["next_observations"].ravel().tolist() == [1, 2]
    assert (arrays["actions"].ravel().tolist(), arrays["rewards"].tolist()) == (actions, rewards)
    assert arrays["terminals"].tolist() == [False, True]
    assert not any(record.levelname == "WARNING" for record in caplog.records)


@pytest.mark.parametrize("stated", [2, 4, 30])
@pytest.mark.warns("wrong-num-samples")
def test_a_count_that_disagrees_with_the_arrays_is_a_warning(write, caplog, stated):
    demos = counting_demos([2, 3])
    demos["demo_1"]["@num_samples"] = stated
    dataset = offlinekit.open(write(demos))
    assert dataset.lengths.tolist() == [2, 3] and "attrs/num_samples" not in dataset.columns
    assert [f"demo_1 says {stated} and has 3" in text for text in caplog.messages] == [True]


@pytest.mark.warns("wrong-total")
def test_a_wrong_total_is_a_warning(write, caplog):
    assert offlinekit.open(write(counting_demos([2, 3]), data_attrs={"total": 9})).steps == 5
    assert "total says 9 steps, but the demos have 5" in caplog.text


def test_empty_arrays_are_absent(write):
    demo = counting_demo(3, without=["next_obs"]) | {"rewards": [], "dones": [], "obs/depth": []}
    dataset = offlinekit.open(write({"demo_0": demo | {"next_obs/depth": []}}))
    assert dataset.steps == 3 and not {"rewards", "observations/depth"} & dataset.fields.keys()


def test_a_folder_of_libero_tasks(tmp_path, run):
    (tmp_path / "libero/spatial").mkdir(parents=True)
    for task, steps in (("task_10", 4), ("task_9", 2)):
        info = {"problem_info": json.dumps({"language_instruction": task})}
        demos = {f"demo_{n}": robomimic.libero_demo(steps + n) for n in range(2)}
        path = tmp_path / f"libero/spatial/{task}.hdf5"
        robomimic.write_demos(path, demos, None, info | {"macros_image_convention": "opengl"})
    said = run("convert", "libero", "-o", "out.hdf5").stderr
    assert said.count("upside down") == said.count("after the action of its row") == 1
    assert "arning" not in said
    assert_canonical("out.hdf5")
    dataset = offlinekit.open("out.hdf5")
    assert dataset.lengths.tolist() == [2, 3, 4, 5]
    assert dataset.columns["language"].tolist() == ["task_9"] * 2 + ["task_10"] * 2
    assert dataset.columns["name"][3] == "spatial/task_10.hdf5/demo_1"
    assert offlinekit.open("libero/spatial", limit=3).lengths.tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("attrs", "fps"),
    [
        ({"env_args": {"env_kwargs": {"control_freq": 20}}}, 20),
        ({"env_info": {"control_freq": 10}}, 10),
        ({"env_args": {"sim_args": {"dt": 1 / 120, "decimation": 4}}}, 30),
        ({"env_args": {"env_kwargs": {"control_freq": 0}}}, None),
    ],
)
def test_the_control_rate_is_the_fps(write, tmp_path, attrs, fps):
    attrs = {name: json.dumps(value) for name, value in attrs.items()}
    dataset = offlinekit.open(write(counting_demos([2]), None, attrs))
    assert dataset.manifest.sources[0].fps == fps
    offlinekit.export(offlinekit.resample(dataset, every=2), tmp_path / "slow.hdf5", to="robomimic")
    assert offlinekit.open(tmp_path / "slow.hdf5").manifest.sources[0].fps == (fps and fps / 2)


def test_states_say_whether_they_are_from_before_or_after_the_step(write):
    before = offlinekit.open(write(counting_demos([2])))["infos/states"].description.timing
    isaac = offlinekit.open(write({"demo_0": robomimic.isaac_demo(2)}))
    after = isaac["infos/states/articulation/robot/joint_position"].description.timing
    assert (before, after) == ("before", "after")


def forms_of(field):
    return [str(form) for form in field.description.forms or ()]


DELTAS = ["per-step"] * 3 + ["axis-angle per-step"] * 3 + [""]
TARGETS = ["absolute"] * 3 + ["axis-angle absolute"] * 3 + [""]
OSC = {"type": "OSC_POSE", "control_delta": True}


@pytest.mark.parametrize(
    ("controller", "actions", "forms"),
    [
        (OSC, [0.1] * 7, DELTAS),
        (OSC | {"control_delta": False}, [3.0] * 7, TARGETS),
        ({"body_parts": {"right": OSC | {"input_type": "absolute"}}}, [3.0] * 7, TARGETS),
        ({"type": "OSC_POSITION"}, [0.1] * 4, ["per-step"] * 3 + [""]),
        # Absolute targets, though the controller still says otherwise.
        (OSC, [0, 0, 1, 3.1, 0, 0, 1], []),
        (OSC | {"impedance_mode": "variable_kp"}, [0.1] * 13, []),
        (OSC, [0.1] * 10, []),
    ],
)
def test_robosuites_controller_says_what_the_actions_are(write, controller, actions, forms):
    stated = {"env_kwargs": {"robots": ["Panda"], "controller_configs": controller}}
    demo = {"obs/robot0_eef_quat": np.ones((2, 4)), "actions": np.array([actions] * 2)}
    dataset = offlinekit.open(write({"demo_0": demo}, None, {"env_args": json.dumps(stated)}))
    assert forms_of(dataset["actions"]) == forms
    assert forms_of(dataset["observations/robot0_eef_quat"]) == ["quat-xyzw absolute"] * 4


@pytest.mark.warns("wrong-total")
def test_the_real_recordings_state_their_forms(real):
    assert forms_of(offlinekit.open(real / "robosuite/lift-panda.hdf5")["actions"]) == DELTAS
    isaac = offlinekit.open(real / "isaaclab/stack.hdf5")
    assert forms_of(isaac["actions"]) == DELTAS
    assert forms_of(isaac["observations/eef_quat"]) == ["quat-wxyz absolute"] * 4
    # The robot's base is not turned, so the 1 of its quaternion shows where w is.
    base = isaac["infos/states/articulation/robot/root_pose"]
    assert base[0][base.description.names.index("qw")] == pytest.approx(1)


@pytest.mark.parametrize("storage", ["strings", "varying", "padded"])
@pytest.mark.parametrize("codec", ["JPEG", "PNG"])
def test_frames_that_the_recorder_encoded(write, tmp_path, storage, codec):
    files, frames = [], []
    for frame in np.random.default_rng(0).integers(0, 256, (4, 12, 16, 3), np.uint8):
        Image.fromarray(frame).save(file := io.BytesIO(), codec)
        files.append(file.getvalue())
        frames.append(np.asarray(Image.open(file)))
    stored = np.array(files)
    if storage == "padded":
        stored = stored.view(np.uint8).reshape(4, -1)
    elif storage == "varying":
        stored = np.empty(4, h5py.vlen_dtype(np.uint8))
        stored[:] = [np.frombuffer(file + bytes(n), np.uint8) for n, file in enumerate(files)]
    demo = counting_demo(3) | {"obs/cam": stored[:3], "next_obs/cam": stored[1:]}
    dataset = offlinekit.open(write({"demo_0": demo, "demo_1": demo}))
    assert dataset["observations/cam"].encoding == codec.lower()
    offlinekit.save(dataset, tmp_path / "canonical.hdf5")
    offlinekit.export(tmp_path / "canonical.hdf5", tmp_path / "out.hdf5", to="robomimic")
    exported = robomimic.contents(tmp_path / "out.hdf5")
    np.testing.assert_array_equal(exported["data/demo_1/obs/cam"], frames[:3])
    np.testing.assert_array_equal(exported["data/demo_1/next_obs/cam"], frames[1:])
