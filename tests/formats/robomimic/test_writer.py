import json

import h5py
import numpy as np
import pytest

import offlinekit
from offlinekit.formats import groups
from offlinekit.formats.robomimic.statistics import statistics_of
from tests.support import droid, robomimic
from tests.support.data import counting, rollouts
from tests.support.robomimic import contents, counting_demo, counting_demos

NESTED = {
    "obs/arm/joints": np.ones((3, 2), np.float16),
    "next_obs/arm/joints": np.ones((3, 2), "f2"),
}
EXTRAS = {"action_dict/gripper": np.ones((3, 1), np.float32), "states": np.ones((4, 5))}
FILES = {
    "robomimic": counting_demos([3, 1, 4], images=True),
    "gaps in the names": {f"demo_{n}": counting_demo(2, n) for n in (1, 2, 10)},
    "nested, with extras": {"demo_0": counting_demo(3) | NESTED | EXTRAS | {"dones": [0, 1, 0]}},
    "MimicGen": {f"demo_{n}": robomimic.mimicgen_demo(n + 2) for n in range(2)},
    "Isaac Lab": {f"demo_{n}": robomimic.isaac_demo(n + 1) for n in range(2)},
    "LIBERO": {f"demo_{n}": robomimic.libero_demo(n + 2) for n in range(2)},
    "raw robosuite": counting_demos([3, 2], without=["obs", "next_obs"]),
    "raw Isaac Lab": {"demo_0": robomimic.isaac_demo(3, obs=False)},
}


@pytest.fixture
def export(tmp_path):
    def exported(dataset, **options):
        offlinekit.export(dataset, tmp_path / "out.hdf5", to="robomimic", **options)
        return contents(tmp_path / "out.hdf5")

    return exported


@pytest.mark.parametrize("name", FILES)
def test_the_round_trip_through_a_canonical_file(tmp_path, export, name):
    masks = {"train": list(FILES[name])[:1], "empty": []}
    before = contents(robomimic.write_demos(tmp_path / "in.hdf5", FILES[name], masks))
    offlinekit.convert(tmp_path / "in.hdf5", tmp_path / "canonical.hdf5")
    after = export(tmp_path / "canonical.hdf5")
    for key, value in before.items():
        same_type = not key.endswith("/dones") and not key.startswith("mask/")
        np.testing.assert_array_equal(after[key], value, key, strict=same_type)
    added = {key.split("/")[2] for key in after.keys() - before.keys()}
    assert added <= ({"dones", "obs", "next_obs"} if name.startswith("raw") else {"dones"})


def test_the_real_robosuite_recording_gains_what_robomimic_needs(real, export):
    source = real / "robosuite" / "lift-panda.hdf5"
    before, after = contents(source), export(source)
    for key, value in before.items():
        np.testing.assert_array_equal(after[key], value, key, strict=True)
    env_args = json.loads(after["data@env_args"])
    assert (env_args["env_name"], env_args["type"]) == ("Lift", 1)
    assert env_args["env_kwargs"]["robots"] == "Panda"
    assert after["data@total"] == after["data/demo_1@num_samples"] == 412


def test_flat_data(flat, export, caplog):
    caplog.set_level("INFO", "offlinekit")
    after = export(flat(counting(5, [1], [4], **{"metadata/policy/weight": np.eye(2)})))
    assert after["data/demo_1/obs/flat"].tolist() == [[2], [3], [4]]
    assert after["data/demo_1/next_obs/flat"].tolist() == [[3], [4], [4]]
    assert after["data/demo_0/dones"].tolist() == [0, 1]
    assert after["data/demo_1/dones"].tolist() == [0, 0, 0]
    assert after["metadata/policy/weight"].shape == (2, 2)
    assert json.loads(after["data@env_args"]).keys() == {"env_name", "type", "env_kwargs"}
    assert "end of 1 episode" in caplog.text
    assert after["data/demo_1/has_next"].tolist() == [True, True, False]


@pytest.mark.parametrize("compression", ["auto", "none", "gzip", "lzf"])
@pytest.mark.parametrize("piece_bytes", [1, 1000, 1 << 20])
def test_any_pieces_give_the_same_values(tmp_path, flat, monkeypatch, compression, piece_bytes):
    arrays = rollouts([4, 1, 7])
    frames = np.random.default_rng(0).integers(0, 255, (12, 8, 8, 3), np.uint8)
    arrays |= {"infos/camera": frames, "infos/word": np.array(list("abcdefghijkl"), "S")}
    source = flat(arrays)
    monkeypatch.setattr(groups, "PIECE_BYTES", piece_bytes)
    offlinekit.export(source, tmp_path / "out.hdf5", to="robomimic", compression=compression)
    expected, found = offlinekit.load(source), offlinekit.load(tmp_path / "out.hdf5")
    assert found.keys() == expected.keys()
    for path, values in expected.items():
        np.testing.assert_array_equal(found[path], values, path, strict=True)


def test_masks_are_renumbered_with_their_demos(tmp_path, export):
    masks = {"train": ["demo_0", "demo_2"], "valid": ["demo_1"]}
    source = robomimic.write_demos(tmp_path / "in.hdf5", counting_demos([1, 2, 3]), masks)
    after = export(offlinekit.select(source, episodes="1:3"))
    assert (after["mask/valid"].tolist(), after["mask/train"].tolist()) == (
        [b"demo_0"],
        [b"demo_1"],
    )
    assert after["data/demo_1/obs/gripper"][0] == 200
    assert after["data@total"] == 5


def test_droid_gets_flat_names_and_columns(tmp_path, export, caplog):
    caplog.set_level("INFO", "offlinekit")
    droid.write_episode(tmp_path / "one", 4, frames=3)
    (tmp_path / "words.json").write_text(json.dumps({droid.uuid_of(0): "Wipe it"}))
    keep = ["observations", "actions/gripper_position", "actions/joint_velocity"]
    dataset = offlinekit.open(tmp_path / "one", keep=keep, language=tmp_path / "words.json")
    with pytest.raises(offlinekit.DataError, match="could be made of any of"):
        export(dataset)
    after = export(dataset, field={"actions": "actions/joint_velocity"})
    assert after["data/demo_0/obs/robot_state_gripper_position"].tolist() == [[0], [1], [2]]
    assert after["data/demo_0/next_obs/robot_state_gripper_position"].tolist() == [[1], [2], [3]]
    assert droid.frame_numbers(after["data/demo_0/next_obs/images_wrist"]) == [1, 2, 2]
    assert after["data/demo_0/action_dict/gripper_position"].shape == (3, 1)
    assert after["data/demo_0/actions"].shape == (3, 7)
    assert json.loads(after["data/demo_0@ep_meta"]) == {"lang": "Wipe it"}
    assert after["data/demo_0@success"]
    assert "data/demo_0/rewards" not in after and "no rewards" in caplog.text


def test_names_that_would_clash_are_kept_apart(flat, export):
    arrays = counting(2, [1], **{"infos/dones": [7, 7], "infos/obs/x": [8, 8]})
    del arrays["observations"]
    source = flat(arrays | {"observations/a/b": [1, 1], "observations/a_b": [2, 2]})
    after = export(offlinekit.open(source, boundaries="flags"))
    demo = {key.removeprefix("data/demo_0/"): np.ravel(value)[0] for key, value in after.items()}
    assert {demo["obs/a_b"], demo["obs/a_b_"]} == {1, 2}
    assert (demo["dones"], demo["infos/dones"], demo["infos/obs/x"]) == (0, 7, 8)


CHANGES = {
    "normalize": offlinekit.normalize,
    "absorb": offlinekit.absorb,
    "rename": lambda data: offlinekit.edit(data, rename={"observations": "observations/x"}),
    "edit and mix": lambda data: offlinekit.mix(
        *[offlinekit.edit(data, slice={"observations": [1, 0]})] * 2
    ),
    "derive": lambda data: offlinekit.derive(data, compute={"observations": "observations * 2"}),
    "apply": lambda data: offlinekit.apply(
        data, lambda each: {"observations": -each["observations"]}
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_observations_do_not_pass_for_simulator_states(tmp_path, export, change):
    source = robomimic.write_demos(tmp_path / "in.hdf5", FILES["raw robosuite"])
    assert not [
        key for key in export(CHANGES[change](source)) if key.startswith("data/demo_0/states")
    ]


def test_states_outlast_an_edit_of_another_field_but_not_one_of_their_own(tmp_path, export):
    raw = robomimic.write_demos(tmp_path / "raw.hdf5", FILES["raw robosuite"])
    after = export(offlinekit.edit(raw, scale={"actions": 2}))
    assert after["data/demo_0/states"][:, 0].tolist() == [0.5, 1.5, 2.5]
    beside = robomimic.write_demos(tmp_path / "beside.hdf5", counting_demos([2]))
    after = export(offlinekit.edit(beside, scale={"infos/states": 2}))
    assert "data/demo_0/states" not in after
    assert after["data/demo_0/infos/states"][:, 0].tolist() == [1, 3]


def test_what_is_lost_is_said(flat, export, caplog):
    caplog.set_level("INFO", "offlinekit")
    export(flat(counting(2, [1], [1])))
    assert "the timeout of 1 episode that also terminated" in caplog.text


@pytest.mark.warns("several-environments")
def test_sources_of_two_environments(tmp_path, flat, export, caplog):
    first = robomimic.write_demos(tmp_path / "in.hdf5", {"demo_0": {"obs/flat": [[1.0]]}})
    after = export(offlinekit.open([first, flat(counting(2, [1]))], keep="observations"))
    assert after["data@env_args"] == robomimic.ENV_ARGS
    assert "one env_args" in caplog.text


def test_the_bytes_repeat_and_images_are_compressed(tmp_path, run):
    robomimic.write_demos(tmp_path / "in.hdf5", FILES["robomimic"])
    for jobs in (1, 3):
        run("export", "in.hdf5", "-o", f"{jobs}.hdf5", "--to", "robomimic", "--jobs", jobs)
    assert (tmp_path / "1.hdf5").read_bytes() == (tmp_path / "3.hdf5").read_bytes()
    with h5py.File(tmp_path / "1.hdf5") as file:
        assert file["data/demo_0/obs/camera_image"].compression == "gzip"
        assert file["data/demo_0/obs/eef_pos"].compression is None


def test_joined_libero_files_keep_their_instructions(tmp_path, export):
    sources = [
        robomimic.write_demos(
            tmp_path / f"{text}.hdf5",
            {"demo_0": robomimic.libero_demo(2)},
            data_attrs={"problem_info": json.dumps({"language_instruction": text})},
        )
        for text in ("open", "close")
    ]
    export(offlinekit.open(sources))
    assert offlinekit.open(tmp_path / "out.hdf5").columns["language"].tolist() == ["open", "close"]


def test_a_file_with_only_an_action_dict_goes_back_so(tmp_path, export):
    demo = {"obs/a": [[1], [2]], "action_dict/arm": [[3], [4]], "action_dict/grip": [[5], [6]]}
    after = export(robomimic.write_demos(tmp_path / "in.hdf5", {"demo_0": demo}))
    assert "data/demo_0/actions" not in after
    assert offlinekit.open(tmp_path / "out.hdf5")["actions/grip"][:].tolist() == [[5], [6]]


@pytest.mark.parametrize("name", FILES)
def test_an_export_reads_back_as_its_source_is_read(tmp_path, export, name):
    source = robomimic.write_demos(tmp_path / "in.hdf5", FILES[name])
    first = export(source)
    np.testing.assert_equal(offlinekit.load(tmp_path / "out.hdf5"), offlinekit.load(source))
    np.testing.assert_equal(export((tmp_path / "out.hdf5").rename(tmp_path / "first.hdf5")), first)


def test_next_obs_can_be_left_out(flat, export, caplog):
    dataset = flat(rollouts([3, 2]))
    whole, lean = export(dataset), export(dataset, exclude_next_obs=True)
    np.testing.assert_equal(lean, {k: v for k, v in whole.items() if "next_obs" not in k})
    assert len(lean) == len(whole) - 2 and not caplog.text


@pytest.mark.parametrize(
    ("stated", "kind"), [({"type": 2, "sim_args": {"dt": 0.5}}, 2), ({"env_type": 1}, 1)]
)
def test_env_args_gains_the_keys_that_robomimic_reads(tmp_path, export, stated, kind):
    stated = {"env_name": "Stack", **stated}
    path = tmp_path / "in.hdf5"
    robomimic.write_demos(path, counting_demos([2]), None, {"env_args": json.dumps(stated)})
    assert json.loads(export(path)["data@env_args"]) == stated | {"type": kind, "env_kwargs": {}}


def isaac_file(path, version):
    demo = robomimic.isaac_demo(2) | {"states/rigid_object/cube/root_pose": np.ones((2, 7))}
    robomimic.write_demos(path, {"demo_0": demo})
    with h5py.File(path, "a") as file:
        file.attrs.update({"format_version": version} if version else {})
        file["data"].attrs.update({"robot": "franka", "day": path.stem})
    return offlinekit.open(path)


def test_a_merge_keeps_the_attributes_that_its_files_share(tmp_path, export):
    merged = export(offlinekit.mix(*(isaac_file(tmp_path / f"{n}.hdf5", 1) for n in "ab")))
    assert (merged["@format_version"], merged["data@robot"]) == (1, "franka")
    assert "data@day" not in merged and merged["metadata/sources/1/day"] == b"b"


def test_files_with_two_orders_of_quaternions_are_not_joined_in_silence(tmp_path, export):
    new, old = isaac_file(tmp_path / "new.hdf5", 1), isaac_file(tmp_path / "old.hdf5", 0)
    pose = "infos/states/rigid_object/cube/root_pose"
    assert [each[pose].description.names[3] for each in (new, old)] == ["qx", "qw"]
    merged = offlinekit.mix(*(offlinekit.edit(each, drop=pose) for each in (new, old)))
    with pytest.raises(offlinekit.DataError, match="only one order"):
        export(merged)


@pytest.mark.parametrize(("largest", "is_noted"), [(1 + 1e-8, False), (-1.8, True)])
def test_actions_outside_robomimics_range_are_noted(tmp_path, run, largest, is_noted):
    demos = counting_demos([2, 2])
    demos["demo_1"]["actions"][1, 0] = largest
    robomimic.write_demos(tmp_path / "in.hdf5", demos)
    said = run("export", "in.hdf5", "--to", "robomimic", "-o", "out.hdf5").stderr
    assert ("reach 1.8 in size" in said) == ("expects -1 to 1" in said) == is_noted


@pytest.mark.parametrize("to", ["robomimic", "minari"])
def test_bytes_stay_bytes(tmp_path, to):
    packets = np.array([b"\xff\0a", b"\0\0\xfe"], "V3")
    source = robomimic.write_demos(
        tmp_path / "in.h5", {"demo_0": counting_demo(2) | {"can": packets}}
    )
    offlinekit.export(source, tmp_path / "out", to=to)
    assert offlinekit.open(tmp_path / "out")["infos/can"][:].tolist() == [b"\xff\0a", b"\0\0\xfe"]


def test_field_names_and_chooses(tmp_path, export, caplog):
    source = robomimic.write_demos(tmp_path / "in.hdf5", counting_demos([3]))
    field = {
        "obs/arm": "observations/eef_pos",
        "obs/eef_pos": "",
        "states": "",
        "actions": "-rewards",
    }
    demo = {key.removeprefix("data/demo_0/"): v for key, v in export(source, field=field).items()}
    assert (demo["obs/arm"][:, 0].tolist(), demo["next_obs/arm"][:, 0].tolist()) == (
        [0, 1, 2],
        [1, 2, 3],
    )
    assert demo["actions"].tolist() == [[0], [-0.5], [-1]] and not caplog.text
    assert not {"states", "obs/eef_pos", "next_obs/eef_pos"} & demo.keys()


@pytest.mark.parametrize(("kind", "depth"), [(1, 2), (2, 0.75)])
def test_statistics_follow_robomimics_processing_and_keys(tmp_path, kind, depth):
    def halves(low, high, shape, dtype=np.float32):
        return np.stack([np.full(shape, low, dtype), np.full(shape, high, dtype)])

    demo = {
        "obs/tokens": halves(0, 4, (64, 32)),
        "obs/rgb": halves(0, 510, (32, 32, 3)),
        "obs/depth": halves(0.5, 3.5, (32, 32, 1)),
        **dict.fromkeys(("actions", "actions_abs", "action_dict/grip"), halves(1, 3, (1,))),
    }
    attrs = {"env_args": json.dumps({"env_name": "Lift", "type": kind})}
    source = offlinekit.open(
        robomimic.write_demos(tmp_path / "in.h5", {"demo_0": demo}, None, attrs)
    )
    found = statistics_of(source, "standard")
    expected = {
        "tokens": (2, (1, 64, 32)),
        "rgb": (0.5, (1, 3, 32, 32)),
        "depth": (depth, (1, 1, 32, 32)),
    }
    for key, (mean, shape) in expected.items():
        offsets = found["obs_normalization_stats"][key]["offset"]
        np.testing.assert_array_equal(offsets, np.full(shape, float(mean)), strict=True)
    entry = {"offset": [[2]], "scale": [[1]]}
    assert found["action_normalization_stats"] == dict.fromkeys(list(demo)[3:], entry)
