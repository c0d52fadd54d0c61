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
from offlinekit.formats.rlds.features import features_in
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
    Path("mine/.offlinekit.json").unlink()
    return sorted(Path("mine/1.0.0").glob("*.tfrecord-*"))


def edit_json(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


def without_notes(folder="mine"):
    """Make an export look like anyone else's."""
    Path(folder, "1.0.0/metadata.json").unlink()
    Path(folder, ".offlinekit.json").unlink(missing_ok=True)
    return folder


def test_the_checksum_is_tfrecords():
    assert int.from_bytes(records.checksum(b"123456789"), "little") == 0xC78AB0E5


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300), min_size=1))
def test_integers_survive_packing(numbers):
    edges = np.array([0, len(numbers) // 2, len(numbers)])
    lists = records.integer_lists(np.array(numbers), edges)
    assert [records.integers(each).tolist() for each in lists] == [
        numbers[: edges[1]],
        numbers[edges[1] :],
    ]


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
    trees = (Path(folder, "1.0.0/features.json") for folder in (source, "bridge_dataset"))
    assert_equal(*([each.node for each in features_in(json.loads(t.read_text()))] for t in trees))


@pytest.mark.parametrize("final_row", [False, True])
def test_a_round_trip_keeps_every_value_and_type(final_row):
    dataset = robot_dataset()
    offlinekit.export(dataset, "mine", to="rlds", final_row=final_row)
    back = offlinekit.open("mine")
    assert back.fields.keys() == dataset.fields.keys()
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
    for final_row, lengths in ((None, [5, 6]), (False, [4, 5])):
        source = offlinekit.open("mine", last_row="final")
        offlinekit.export(source, "again", to="rlds", final_row=final_row)
        assert offlinekit.open("again", last_row="step").lengths.tolist() == lengths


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
    dataset = offlinekit.open(without_notes())
    assert dataset["infos/language_instruction"][:].tolist() == words
    assert dataset.columns["language"].tolist() == ["reach", "lift"]


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        (
            {"valid": [0], "train": [2, 3], "best": [0, 1]},
            {"val": [2], "other": [3], "train": [4, 5]},
        ),
        ({"fold1_valid": [1], "fold1_train": [0, 2, 3]}, {"train": [2, 4, 5], "fold1_valid": [3]}),
        ({"eval": [0], "val_unseen": [3]}, {"eval": [2], "train": [3, 4], "val_unseen": [5]}),
    ],
)
def test_each_held_out_mask_is_a_split_and_no_episode_is_lost(masks, expected):
    dataset = offlinekit.from_arrays(rollouts([2, 3, 4, 5]))
    masks = {name: np.isin(range(4), episodes) for name, episodes in masks.items()}
    offlinekit.export(replace(dataset, episode_masks=masks), "mine", to="rlds")
    back = offlinekit.open("mine")
    for name, mask in masks.items():
        assert back.lengths[back.episode_masks[name]].tolist() == dataset.lengths[mask].tolist()
    plain = offlinekit.open(without_notes())
    assert {n: plain.lengths[mask].tolist() for n, mask in plain.episode_masks.items()} == expected


def test_a_final_row_is_never_made_up():
    steps = {
        "observations": np.arange(5.0),
        "actions": np.ones((5, 1)),
        "terminals": np.arange(5) == 4,
    }
    offlinekit.export(offlinekit.from_arrays(steps, [3, 2]), "mine", to="rlds", final_row=True)
    assert offlinekit.open("mine").lengths.tolist() == [3, 2]
    plain = offlinekit.load(without_notes(), last_row="final")
    assert plain["observations"].tolist() == [0, 1, 3, 4]
    assert plain["next_observations"][:3].tolist() == [1, 2, 4] and plain["terminals"][-1]


def test_a_discount_of_zero_before_the_last_row_leaves_two_readings():
    rows = np.arange(4)
    steps = {"observations": rows * 1.0, "actions": np.ones((4, 1)), "terminals": rows == 3}
    steps["infos"] = {"discount": np.float32(rows < 2)}
    offlinekit.export(offlinekit.from_arrays(steps, [4]), "mine", to="rlds")
    with pytest.raises(DataError, match='last_row="final"'):
        offlinekit.open(without_notes())
    assert offlinekit.open("mine", last_row="final")["terminals"][:].tolist() == [0, 0, 1]


def test_an_instruction_goes_back_under_its_own_key():
    steps = {"state": np.arange(4.0), "natural_language_instruction": ["open"] * 4}
    offlinekit.export(offlinekit.from_arrays({"observations": steps}, [2, 2]), "mine", to="rlds")
    source = offlinekit.open(without_notes())
    fixed = offlinekit.derive(source, compute={"episodes/language": "'close'"})
    offlinekit.export(fixed, "out", to="rlds")
    trees = (Path(folder, "1.0.0/features.json").read_text() for folder in ("mine", "out"))
    assert_equal(*map(json.loads, trees))
    assert offlinekit.open(without_notes("out")).columns["language"].tolist() == ["close"] * 2


def step_features(tree, *groups):
    members = tree["featuresDict"]["features"]["steps"]["sequence"]["feature"]
    for group in groups:
        members = members["featuresDict"]["features"][group]
    return members["featuresDict"]["features"]


@pytest.mark.parametrize(("channels", "kept"), [(4, [0, 1, 2]), (1, [0, 0, 0])])
def test_png_files_are_decoded_to_the_declared_channels(channels, kept):
    frames = np.random.default_rng(0).integers(0, 256, (3, 16, 24, channels), "u1")
    offlinekit.export(offlinekit.from_arrays({"observations": {"rgb": frames}}), "mine", to="rlds")

    def as_rgb(tree):
        step_features(tree, "observation")["rgb"]["image"]["shape"]["dimensions"][2] = "3"

    edit_json(f"{without_notes()}/1.0.0/features.json", as_rgb)
    assert_array_equal(offlinekit.open("mine")["observations/rgb"][:], frames[..., kept])


def test_an_action_that_cannot_be_read_is_left_out_only_on_request(shards):
    def of_any_size(tree):
        step_features(tree)["action"]["tensor"]["shape"]["dimensions"] = ["-1"]

    edit_json("mine/1.0.0/features.json", of_any_size)
    with pytest.raises(DataError, match='drop="actions"'):
        offlinekit.open("mine")
    assert offlinekit.open("mine", drop="actions").steps == 30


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
@pytest.mark.warns("skipped-episodes")
def test_a_bad_shard_is_named_and_the_rest_can_be_read(shards, damage, message, left):
    expected = offlinekit.load(offlinekit.select("mine", episodes=left))
    data = damage(shards[1].read_bytes())
    shards[1].unlink() if data is None else shards[1].write_bytes(data)
    with pytest.raises(DataError, match=f"(?s){message}.*skip"):
        offlinekit.open("mine")
    assert_equal(offlinekit.load("mine", on_error="skip"), expected)


def test_features_that_do_not_fit_the_records(shards):
    def widen(tree):
        step_features(tree)["action"]["tensor"]["shape"]["dimensions"] = ["5"]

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
