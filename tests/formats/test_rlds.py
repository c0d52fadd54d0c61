import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal, assert_equal

import offlinekit
from offlinekit import DataError
from offlinekit.formats import rlds
from offlinekit.formats.rlds import records, writer
from tests.support.data import rollouts
from tests.support.rlds import robot_dataset


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shards(monkeypatch):
    """Export six episodes of 5 steps, two to a shard, and return the shards."""
    monkeypatch.setattr(writer, "_SHARD_BYTES", 0)
    monkeypatch.setattr(writer, "_MOST_SHARDS", 3)
    offlinekit.export(offlinekit.from_arrays(rollouts([5] * 6)), "mine", to="rlds")
    return sorted(Path("mine/1.0.0").glob("*.tfrecord-*"))


def edit_json(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


def without_notes(folder="mine"):
    """Make an export look like anyone else's."""
    Path(folder, "1.0.0/metadata.json").unlink()
    return folder


def test_the_checksum_is_tfrecords():
    assert int.from_bytes(records.checksum(b"123456789"), "little") == 0xC78AB0E5


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300), min_size=1))
def test_integers_survive_packing(numbers):
    feature = records.integer_feature(np.array(numbers))
    ((kind, start, stop),) = records.fields_in(feature, 0, len(feature))
    assert (kind, records.integers(feature[start:stop]).tolist()) == (records.INTEGERS, numbers)


def test_a_real_dataset_gives_its_figures_and_the_same_records_again(real, caplog):
    source = real / "rlds/bridge_dataset"
    dataset = offlinekit.open(source)
    assert dataset.lengths.tolist() == [10] * 50
    assert {
        name: np.flatnonzero(mask)[[0, -1]].tolist() for name, mask in dataset.episode_masks.items()
    } == {
        "train": [0, 24],
        "val": [25, 49],
    }
    train, val = dataset["actions"][:].reshape(2, 25, -1).tolist()
    assert sorted(train) == sorted(val)
    cameras = [dataset[f"observations/image_{i}"] for i in range(4)]
    assert {(camera.row_shape, camera.encoding) for camera in cameras} == {((64, 64, 3), "jpeg")}
    offlinekit.save(dataset, "bridge.hdf5")
    offlinekit.export("bridge.hdf5", "bridge_dataset", to="rlds")

    def lists_of(folder):
        shard = Path(folder, "1.0.0/bridge_dataset-val.tfrecord-00000-of-00001").read_bytes()
        example = shard[12 : 12 + int.from_bytes(shard[:8], "little")]
        return {key: example[start:stop] for key, _, start, stop in records.lists_in(example)}

    theirs, ours = lists_of(source), lists_of("bridge_dataset")
    assert [key for key in theirs | ours if theirs[key] != ours[key]] == ["steps/is_last"]
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("final_row", [False, True])
def test_a_round_trip_keeps_every_value_and_type(final_row):
    dataset = robot_dataset()
    offlinekit.export(dataset, "mine", to="rlds", final_row=final_row)
    back = offlinekit.open("mine")
    assert back.fields.keys() == {*dataset.fields, "infos/discount"}
    for path, field in dataset.fields.items():
        assert_array_equal(back[path][:], field[:], strict=True, err_msg=path)
        assert (back[path].kind, back[path].description.names) == (
            field.kind,
            field.description.names,
        )
    for name in ("language", "success", "seed", "attrs/goal"):
        assert_array_equal(back.columns[name], dataset.columns[name], strict=True)
    assert back.has_final().tolist() == [final_row] * 3
    for path in back.finals:
        assert_array_equal(back.finals[path].values[:], dataset.finals[path].values[:])
    assert back.manifest.sources[0].fps == 15


def test_empty_last_rows_need_the_option_and_both_readings_work():
    dataset = offlinekit.from_arrays(rollouts([4, 5]))
    offlinekit.export(dataset, "mine", to="rlds", final_row=True)
    with pytest.raises(DataError, match="last action and reward of every episode are zero"):
        offlinekit.open(without_notes())
    assert offlinekit.open("mine", last_row="step").lengths.tolist() == [5, 6]
    loaded = offlinekit.load("mine", last_row="final", drop="infos")
    assert_equal(loaded, offlinekit.load(dataset))


def test_the_dummy_observation_of_tfds_d4rl_sets_is_no_final_value():
    actions = np.ones((7, 2), "f4")
    actions[2] = 0
    steps = {"observations": np.arange(7.0), "actions": actions, "terminals": np.arange(7) == 2}
    offlinekit.export(offlinekit.from_arrays(steps, [3, 4]), "d4rl_hopper", to="rlds")
    dataset = offlinekit.open(without_notes("d4rl_hopper"))
    assert dataset["observations"][:].tolist() == [0, 1, 3, 4, 5, 6]
    assert np.flatnonzero(dataset["terminals"][:]).tolist() == [1]
    assert not dataset.has_final().any()


def test_an_instruction_that_changes_within_an_episode_stays_a_field():
    words = ["reach", "grasp", "lift", "lift"]
    steps = {"observations": np.arange(4.0), "infos": {"language_instruction": words}}
    offlinekit.export(offlinekit.from_arrays(steps, [2, 2]), "mine", to="rlds")
    dataset = offlinekit.open("mine")
    assert dataset["infos/language_instruction"][:].tolist() == words
    assert dataset.columns["language"].tolist() == ["reach", "lift"]


def test_masks_become_splits_and_no_episode_is_lost(caplog):
    dataset = offlinekit.from_arrays(rollouts([2, 3, 4, 5]))
    masks = {"valid": np.arange(4) == 0, "train": np.arange(4) > 1, "best": np.ones(4, bool)}
    offlinekit.export(replace(dataset, episode_masks=masks), "mine", to="rlds")
    back = offlinekit.open("mine")
    lengths = {name: back.lengths[mask].tolist() for name, mask in back.episode_masks.items()}
    assert lengths == {"train": [4, 5], "val": [2], "other": [3]}
    assert "no place for: the masks best" in caplog.text


def test_field_and_map_name_what_is_carried():
    dataset = robot_dataset()
    fields = {
        "observation/image": "observations/camera",
        "observation/camera": "",
        "goal": "reward",
    }
    offlinekit.export(dataset, "mine", to="rlds", field=fields, image_codec="jpeg:80")
    back = offlinekit.open("mine", map={"actions": "observation/state"})
    assert "observations/camera" not in back
    assert (back["observations/image"].encoding, back["observations/depth"].encoding) == (
        "jpeg",
        "png",
    )
    assert_array_equal(back["actions"][:], dataset["observations/state"][:])
    assert_array_equal(back["infos/action"][:], dataset["actions"][:])
    assert_array_equal(back["infos/goal"][:], dataset["rewards"][:])


@pytest.mark.parametrize(
    ("damage", "message", "left"),
    [
        (lambda data: None, "00001-of-00003 is missing, with its 2 episodes", [0, 1, 4, 5]),
        (lambda data: data[:-9], "#1 cannot be read.* cut short", [0, 1, 2, 4, 5]),
        (lambda data: data[: len(data) // 2], "#1 cannot be read.* ends there", [0, 1, 2, 4, 5]),
        (lambda data: data[:99] + b"?" + data[100:], "#0 is damaged: its CRC", [0, 1, 3, 4, 5]),
        (lambda data: b"?" + data[1:], "#0 cannot be read.* header is damaged", [0, 1, 4, 5]),
    ],
)
def test_a_bad_shard_is_named_and_the_rest_can_be_read(shards, damage, message, left):
    expected = offlinekit.load(offlinekit.select("mine", episodes=left))
    data = damage(shards[1].read_bytes())
    shards[1].unlink() if data is None else shards[1].write_bytes(data)
    with pytest.raises(DataError, match=f"(?s){message}.*skip"):
        offlinekit.open("mine")
    assert_equal(offlinekit.load("mine", on_error="skip"), expected)


def test_features_that_do_not_fit_the_records(shards):
    def widen(tree):
        steps = tree["featuresDict"]["features"]["steps"]["sequence"]["feature"]
        steps["featuresDict"]["features"]["action"]["tensor"]["shape"]["dimensions"] = ["5"]

    edit_json("mine/1.0.0/features.json", widen)
    with pytest.raises(
        DataError, match=r"does not fit features\.json: it has 2 steps of steps/act"
    ):
        offlinekit.open("mine")


def test_a_shard_may_not_lie_outside_its_folder(shards):
    edit_json("mine/1.0.0/dataset_info.json", lambda info: info.update(name="../mine"))
    with pytest.raises(DataError, match="lies outside the folder"):
        offlinekit.open("mine")


def test_each_record_is_parsed_once(shards, monkeypatch, run):
    parsed, parse = [], records.lists_in
    monkeypatch.setattr(records, "lists_in", lambda example: parsed.append(1) or parse(example))
    run("convert", "mine", "-o", "out.hdf5", "--jobs", 1)
    assert len(parsed) == 6


def test_limit_needs_only_the_first_shards(shards):
    names = sorted(str(path.relative_to("mine")) for path in Path("mine").rglob("*.*"))
    remote = SimpleNamespace(names=names, fetch=lambda names: Path("mine"))
    needed = rlds.files_needed(remote, rlds.RldsOptions(limit=3))
    expected = offlinekit.load("mine", limit=3)
    assert {*names} - {*needed} == {"1.0.0", f"1.0.0/{shards[2].name}"}
    shards[2].unlink()
    assert_equal(offlinekit.load("mine", limit=3), expected)


def test_what_may_be_named(shards):
    assert offlinekit.open("mine/1.0.0").steps == offlinekit.open(".").steps == 30
    with pytest.raises(DataError, match="Name the folder that holds them all"):
        offlinekit.open(shards[0])
    shutil.copytree("mine/1.0.0", "mine/1.1.0")
    with pytest.raises(DataError, match=r"Name one: mine/1\.0\.0, mine/1\.1\.0"):
        offlinekit.open("mine")


def test_only_an_export_of_ours_is_replaced(shards):
    dataset = offlinekit.from_arrays(rollouts([3]))
    offlinekit.export(dataset, "mine", to="rlds")
    assert offlinekit.open("mine").steps == 3
    with pytest.raises(DataError, match="an RLDS export"):
        offlinekit.export(dataset, without_notes(), to="rlds")
