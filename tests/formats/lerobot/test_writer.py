import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import offlinekit
from offlinekit import DataError, UsageError
from offlinekit.base import runner
from offlinekit.formats.lerobot import statistics
from tests.support import droid
from tests.support.data import rollouts
from tests.support.droid import frame_numbers
from tests.support.lerobot import CAMERA, TASKS, info_of, robot_dataset


@pytest.fixture(params=["lerobot", "lerobot-v2"])
def export(request, tmp_path):
    def exported(dataset, name="out", **options):
        offlinekit.export(dataset, tmp_path / name, to=request.param, **options)
        return tmp_path / name

    return exported


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_all_that_it_holds_comes_back(export, caplog):
    others = {
        "infos/pose": lambda rows: np.ones((len(rows), 2, 3), np.int16) * rows[:, None, None],
        "infos/one": lambda rows: rows[:, None].astype(np.float16),
        "infos/note": lambda rows: np.array([f"é{row}" for row in rows]),
        "observations/depth": lambda rows: np.full((len(rows), 32, 32), 999, np.uint16),
        "rewards": lambda rows: rows / 3,
        "terminals": lambda rows: rows == 9,
        "seed": lambda rows: np.uint64(2**64 - 1 - int(rows[0])),
        "success": lambda rows: bool(rows[0]),
    }
    dataset = offlinekit.derive(robot_dataset(**others), returns_to_go=True)
    dataset = offlinekit.mask(dataset, name="best", episodes="0,2")
    back = offlinekit.open(export(dataset, image_codec="png"))
    assert back.fields.keys() == dataset.fields.keys()
    for path, field in dataset.fields.items():
        assert_array_equal(back[path][:], field[:], strict=True)
    for name in ("language", "seed", "success"):
        assert_array_equal(back.columns[name], dataset.columns[name], strict=True)
    assert back.episode_masks["best"].tolist() == [True, False, True]
    assert back.manifest.sources[0].fps == 10 and not caplog.text


def test_video_is_encoded_once_and_then_copied(export, tmp_path, run):
    first = export(robot_dataset())
    # GR00T, which reads version 2.1, cannot decode AV1.
    codec = {"v3.0": "av1", "v2.1": "h264"}[info_of(first)["codebase_version"]]
    assert info_of(first)["features"]["observation.images.top"]["info"]["video.codec"] == codec
    frames = offlinekit.open(first)[CAMERA][:]
    assert frame_numbers(frames) == list(range(18))
    offlinekit.save(offlinekit.select(first, episodes="0,2"), tmp_path / "chosen.hdf5")
    second = offlinekit.open(export(offlinekit.select(tmp_path / "chosen.hdf5", last=4), "second"))
    assert_array_equal(second[CAMERA][:], frames[[2, 3, 4, 5, 14, 15, 16, 17]])


def test_a_cut_that_cannot_be_copied_is_encoded_and_noted(export, caplog):
    caplog.set_level("INFO")
    cut = offlinekit.select(
        export(robot_dataset(), image_codec="h264"), where_step="actions[0] > 0"
    )
    assert frame_numbers(offlinekit.open(export(cut, "cut"))[CAMERA][:]) == list(range(1, 18))
    assert "observation.images.top in 1 episode as h264" in caplog.text


def test_statistics_are_those_of_all_the_rows(export, monkeypatch):
    monkeypatch.setattr(statistics, "_TABLE_FILE_BYTES", 1)
    dataset = robot_dataset((3, 12, 5))
    found = json.loads((export(dataset) / "meta/stats.json").read_text())
    for key, figures in statistics.statistics_of(dataset).items():
        assert figures["count"] == [20] and found[key].items() <= figures.items()
    pixels = dataset[CAMERA][:].reshape(-1, 3, 1, 1) / 255
    for key, values in {"action": dataset["actions"][:], "observation.images.top": pixels}.items():
        for name in ("min", "max", "mean", "std"):
            assert_allclose(found[key][name], getattr(values, name)(axis=0), strict=True)
        for name, level in statistics.QUANTILES.items():
            assert_allclose(found[key][name], np.quantile(values, level, axis=0), strict=True)


def test_each_episode_has_its_own_statistics(tmp_path):
    dataset = robot_dataset((3, 5, 3, 1))
    for to in ("lerobot", "lerobot-v2"):
        offlinekit.export(dataset, tmp_path / to, to=to, image_codec="png")
    listed = pq.read_table(tmp_path / "lerobot/meta/episodes").to_pylist()
    lines = (tmp_path / "lerobot-v2/meta/episodes_stats.jsonl").read_text().splitlines()
    for steps, record, line in zip(dataset.iter_episodes(), listed, lines, strict=True):
        pixels = steps[CAMERA].reshape(-1, 3, 1, 1) / 255
        for key, values in {"action": steps["actions"], "observation.images.top": pixels}.items():
            figures = json.loads(line)["stats"][key]
            assert figures["count"] == record[f"stats/{key}/count"] == [len(steps["actions"])]
            assert_allclose(record[f"stats/{key}/q90"], np.quantile(values, 0.9, axis=0))
            for name in ("min", "max", "mean", "std"):
                assert figures[name] == record[f"stats/{key}/{name}"]
                assert_allclose(figures[name], getattr(values, name)(axis=0), strict=True)


def test_a_large_camera_is_measured_by_a_sample(monkeypatch):
    dataset = robot_dataset((40, 1))
    exact = statistics.statistics_of(dataset)["observation.images.top"]
    monkeypatch.setattr(statistics, "_WHOLE_CAMERA_BYTES", 0)
    sampled = statistics.statistics_of(dataset)["observation.images.top"]
    assert sampled != exact and sampled["count"] == [41]
    assert_allclose([sampled["mean"], sampled["std"]], [exact["mean"], exact["std"]], atol=0.04)


def test_the_parts_do_not_depend_on_the_cores(export, monkeypatch):
    monkeypatch.setattr(statistics, "_VIDEO_SECONDS", 0.8)
    outputs = []
    for jobs in (1, 2):
        with runner.running(jobs):
            outputs.append(export(robot_dataset(), f"out{jobs}", image_codec="h264"))
    assert files_in(outputs[0]) == files_in(outputs[1]) and len([*outputs[0].rglob("*.mp4")]) > 1
    assert frame_numbers(offlinekit.open(outputs[1])[CAMERA][:]) == list(range(18))


def test_the_policys_inputs_are_never_guessed(export, tmp_path):
    keep = ["observations/*/*_position", "actions/*_velocity"]
    dataset = offlinekit.open(droid.write_episode(tmp_path / "droid", 3), keep=keep)
    with pytest.raises(DataError, match=r"observation\.state could be made of any of"):
        export(dataset)
    chosen = {"observation.state": "observations/robot_state/cartesian_position"}
    with pytest.raises(DataError, match="action could be made of any of"):
        export(dataset, field=chosen)

    joined = offlinekit.edit(
        dataset, join={"actions": "actions/joint_velocity,actions/gripper_velocity"}
    )
    folder = export(joined, field=chosen)
    table = pq.read_table(next(folder.glob("data/*/*")))
    assert table["action"].to_pylist() == joined["actions"][:].tolist()
    assert info_of(folder)["features"]["observation.state"]["names"][:2] == ["x", "y"]
    back = offlinekit.open(folder)
    assert back.fields.keys() == joined.fields.keys()
    assert all(back[path].description == joined[path].description for path in back.fields)
    if (folder / "meta/modality.json").exists():
        groups = json.loads((folder / "meta/modality.json").read_text())["action"]
        assert groups["gripper_velocity"] == {"start": 7, "end": 8, "absolute": False}


def test_field_names_and_chooses(export):
    dataset = robot_dataset(**{"infos/goal": lambda rows: np.array(["reach"] * len(rows))})
    field = {"image": CAMERA, "actions": "actions", "speed": "norm(actions)", "task": "infos/goal"}
    folder = export(dataset, field=field | {"observation.state": "", "info.goal": ""})
    positions = {"timestamp", "frame_index", "episode_index", "index", "task_index"}
    assert info_of(folder)["features"].keys() - positions == {"image", "actions", "speed"}
    (folder / ".offlinekit.json").unlink()
    assert offlinekit.open(folder).columns["language"].tolist() == ["reach"] * 3
    with pytest.raises(UsageError, match="has a use for"):
        export(dataset, "other", field={"index": "actions"})


def test_a_rate_is_never_made_up(export, flat):
    with pytest.raises(DataError, match="states no rate"):
        export(flat(rollouts([3, 2])))
    steps = {"observations": np.ones((6, 2)), "infos": {"timestamp": 7 + np.arange(6) / 20}}
    assert info_of(export(offlinekit.from_arrays(steps, [3, 3])))["fps"] == 20
    with pytest.raises(DataError, match="states no rate"):
        export(offlinekit.from_arrays(steps | {"infos": {"timestamp": np.arange(6) * 50}}, [3, 3]))


def test_a_dropped_frame_does_not_hide_the_rate(export):
    times = np.delete(np.arange(41), 25) / 20
    steps = {"observations": np.ones((40, 2)), "infos": {"timestamp": times}}
    assert info_of(export(offlinekit.from_arrays(steps, [40])))["fps"] == 20


def test_depth_is_marked_and_exact(export):
    rng = np.random.default_rng(0)
    others = {
        "observations/depth": lambda rows: rng.integers(0, 2**16, (len(rows), 32, 32, 1), "u2"),
        "observations/far_depth": lambda rows: rng.random((len(rows), 32, 32), "f4"),
    }
    dataset = offlinekit.edit(robot_dataset((2,), **others), units={"observations/depth": "mm"})
    folder = export(dataset)
    (folder / ".offlinekit.json").unlink()
    plain, features = offlinekit.open(folder), info_of(folder)["features"]
    for name, unit in (("depth", "mm"), ("far_depth", None)):
        facts = features[f"observation.images.{name}"]["info"]
        assert facts.get("is_depth_map", facts.get("video.is_depth_map"))
        found = plain[f"observations/images/{name}"]
        assert_array_equal(
            found[:].ravel(), dataset[f"observations/{name}"][:].ravel(), strict=True
        )
        assert found.description.units == facts.get("depth_unit") == unit


def test_a_step_mask_can_be_carried(export, caplog):
    dataset = offlinekit.mask(robot_dataset((3,)), name="early", first=1)
    back = offlinekit.open(export(dataset, field={"early": "masks/early"}))
    assert back["infos/early"][:].tolist() == [True, False, False] and not caplog.text


def test_tasks_that_change_are_kept(export):
    changing = {"infos/language": lambda rows: np.array(TASKS)[rows % 2]}
    back = offlinekit.open(export(robot_dataset((3, 2), **changing), image_codec="jpeg"))
    assert back["infos/language"][:].tolist() == [*TASKS, *TASKS, TASKS[0]]
    assert back[CAMERA].encoding == "jpeg"


def test_targets_that_became_changes_say_so(export):
    names = ["elbow.pos", "wrist.pos", "gripper.pos"]
    dataset = offlinekit.edit(robot_dataset((3,)), drop=CAMERA, names={"actions": names})
    dataset = offlinekit.edit(dataset, delta={"actions[0:2]": "observations/state"})
    folder = export(dataset)
    written = info_of(folder)["features"]["action"]["names"]
    assert written == ["elbow.delta", "wrist.delta", "gripper.pos"]
    back = offlinekit.open(folder)["actions"].description
    assert back.forms == dataset["actions"].description.forms and back.form_of(0).is_change
    assert back.names == tuple(names)


def test_an_edit_changes_groots_groups_only_as_far_as_it_reaches(export, tmp_path):
    def modality_of(dataset):
        return json.loads((export(dataset) / "meta/modality.json").read_text())

    source = export(robot_dataset((2,)), "in", image_codec="png")
    state = {"arm": {"start": 0, "end": 1}, "hand": {"start": 1, "end": 2}}
    action = {"arm": {"start": 0, "end": 2}, "hand": {"start": 2, "end": 3}}
    (source / ".offlinekit.json").unlink()
    (source / "meta/modality.json").write_text(json.dumps({"state": state, "action": action}))

    changes = offlinekit.edit(source, delta={"actions[0:2]": "observations/state"})
    assert modality_of(changes)["state"] == state
    assert modality_of(changes)["action"] == action | {"arm": action["arm"] | {"absolute": False}}
    sliced = offlinekit.edit(source, slice={"actions": "1:3"})
    sliced = replace(sliced, manifest=replace(sliced.manifest, history=()))
    assert modality_of(sliced)["state"] == state
    assert modality_of(sliced)["action"] == {"action": {"start": 0, "end": 2}}
