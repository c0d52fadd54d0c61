import io
import json
import shutil
from types import SimpleNamespace

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import offlinekit
from offlinekit import DataError
from offlinekit.formats.format import ReadOptions
from offlinekit.formats.lerobot import files_needed, statistics
from tests.support.droid import frame_numbers, write_video
from tests.support.lerobot import (
    CAMERA,
    DEPTH,
    TASKS,
    TOP,
    change_info,
    change_tables,
    declare,
    depth_millimetres,
    info_of,
    robot_dataset,
    with_columns,
    write_recording,
)
from tests.support.rules import assert_canonical

LISTS = "meta/episodes/*/*.parquet"
G1_CAMERA = "observations/images/cam_high"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("lerobot")
    for to in ("lerobot", "lerobot-v2"):
        offlinekit.export(robot_dataset(), root / to, to=to, image_codec="h264")
        (root / to / ".offlinekit.json").unlink()
    return root


@pytest.fixture(params=["lerobot", "lerobot-v2"])
def folder(request, originals, tmp_path):
    """A dataset of either version, without what only our exports have."""
    return shutil.copytree(originals / request.param, tmp_path / "in")


@pytest.fixture
def v2(originals, tmp_path):
    return shutil.copytree(originals / "lerobot-v2", tmp_path / "in")


def test_the_real_groot_sample(real, run):
    source = real / "lerobot/v20-groot-picknplace"
    assert "Warning" not in run("convert", source, "-o", "out.hdf5").stderr
    assert_canonical("out.hdf5")
    dataset = offlinekit.open("out.hdf5")
    assert dataset.lengths.tolist() == [416, 470, 470, 412, 328]
    assert dataset.manifest.sources[0].fps == 20
    assert dataset.columns["language"][1].startswith("pick the ketchup")
    assert set(dataset["infos/annotation/human/validity"][:]) == {"valid"}
    table = pq.read_table(source / "data/chunk-000/episode_000001.parquet")
    assert dataset["actions"][416:886].tolist() == table["action"].to_pylist()
    with av.open(
        source / "videos/chunk-000/observation.images.ego_view/episode_000001.mp4"
    ) as file:
        frames = [
            frame.to_ndarray(format="rgb24")
            for frame, _ in zip(file.decode(), range(9), strict=False)
        ]
    # Its times start one step late, so GR00T gives each row the frame after its own number.
    assert_array_equal(dataset["observations/images/ego_view"][416:424], frames[1:])


@pytest.mark.warns("skipped-episodes")
def test_the_real_g1_set_with_or_without_its_missing_videos(real):
    source = real / "lerobot/v21-g1"
    with pytest.raises(DataError, match=rf"(?s)episode_000000.mp4 is missing.*{G1_CAMERA}.*only 2"):
        offlinekit.open(source)
    states = offlinekit.open(source, drop=G1_CAMERA)
    assert (states.episodes, states.steps) == (100, 35_965)
    assert states["actions"].description.names[:2] == ("kLeftShoulderPitch", "kLeftShoulderRoll")
    assert states["timeouts"][:].sum() == 100 and "rewards" not in states
    filmed = offlinekit.open(source, on_error="skip", limit=3)
    assert filmed.columns["name"].tolist() == ["episode_000001"]
    assert (filmed[G1_CAMERA].shape, filmed[G1_CAMERA].encoding) == ((393, 480, 640, 3), "av1")


def test_rows_frames_and_tasks(folder, caplog):
    change_tables(folder, lambda table: table)
    change_info(folder, total_episodes=99, total_frames=1, splits={"train": "0:100"})
    dataset = offlinekit.open(folder)
    assert dataset.lengths.tolist() == [6, 4, 8] and not dataset.episode_masks
    assert dataset["observations/state"][:, 0].tolist() == list(range(18))
    assert frame_numbers(dataset[CAMERA][:]) == list(range(18))
    assert frame_numbers(dataset[CAMERA][[17, 3, 9]]) == [17, 3, 9]
    assert dataset.columns["language"].tolist() == [*TASKS, TASKS[0]]
    assert list(dataset.paths("infos")) == ["infos/timestamp"] and not caplog.text


def test_a_task_that_changes_within_an_episode(folder):
    with_columns(folder, task_index=lambda rows: (rows == 5).astype(int))
    dataset = offlinekit.open(folder)
    assert dataset["infos/language"][4:7].tolist() == [TASKS[0], TASKS[1], TASKS[0]]
    assert dataset.columns["language"].tolist() == [TASKS[0]] * 3


def test_what_follows_the_action(folder):
    with_columns(
        folder,
        next__reward=lambda rows: [[row / 2] for row in rows],
        next__done=lambda rows: np.isin(rows, [5, 9]),
        next__truncated=lambda rows: rows == 9,
        next__success=lambda rows: rows == 5,
        action__gripper=lambda rows: rows,
    )
    dataset = offlinekit.open(folder)
    assert dataset["rewards"][:3].tolist() == [0, 0.5, 1]
    assert np.flatnonzero(dataset["terminals"]).tolist() == [5]
    assert np.flatnonzero(dataset["timeouts"]).tolist() == [9, 17]
    assert dataset["infos/success"].description.timing == "after"
    assert {"actions", "infos/action/gripper"} <= dataset.fields.keys()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["x", "y"], ("x", "y")),
        ([["x", "y"]], ("x", "y")),
        ({"motors": ["x", "y"]}, ("x", "y")),
        ({"y": 1, "x": 0}, ("x", "y")),
        (["state"], ("arm", "hand")),
        (None, ("arm", "hand")),
    ],
)
def test_column_names_come_from_the_features_or_from_modality(v2, names, expected):
    features = info_of(v2)["features"]
    features["observation.state"]["names"] = names
    change_info(v2, features=features)
    groups = {"arm": {"start": 0, "end": 1}, "hand": {"start": 1, "end": 2}}
    (v2 / "meta/modality.json").write_text(json.dumps({"state": groups}))
    assert offlinekit.open(v2)["observations/state"].description.names == expected


def test_forms_come_from_the_motors_names_and_from_modality(v2):
    features = info_of(v2)["features"]
    features["observation.state"]["names"] = ["elbow.pos", "x.vel"]
    change_info(v2, features=features)
    turn = {"start": 0, "end": 3, "absolute": False, "rotation_type": "axis_angle"}
    (v2 / "meta/modality.json").write_text(json.dumps({"action": {"turn": turn}}))
    dataset = offlinekit.open(v2)
    assert [*map(str, dataset["observations/state"].description.forms)] == [
        "absolute",
        "per-second",
    ]
    assert [*map(str, dataset["actions"].description.forms)] == ["axis-angle per-step"] * 3


def test_an_export_of_the_first_release_has_its_own_paths_and_masks(v2):
    noted = {
        "observation.state": {"path": "observations/arm", "units": "m"},
        "timestamp": {"is_derived": True},
    }
    (v2 / "meta/offlinekit.json").write_text(
        json.dumps({"features": noted, "is_fps_made_up": True})
    )
    listed = ({"episode_index": number, "masks/best": number == 1} for number in range(3))
    (v2 / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, listed)))
    dataset = offlinekit.open(v2)
    assert dataset["observations/arm"].description.units == "m" and not dataset.paths("infos")
    assert dataset.episode_masks["best"].tolist() == [False, True, False]
    assert dataset.manifest.sources[0].fps is None


def test_splits_become_masks(folder):
    change_info(folder, splits={"train": "0:2", "test": "2:3"})
    masks = offlinekit.open(folder).episode_masks
    assert {name: mask.tolist() for name, mask in masks.items()} == {
        "train": [True, True, False],
        "test": [False, False, True],
    }


@pytest.mark.warns("lerobot-lengths")
def test_the_tables_decide_where_the_lists_are_wrong(v2, caplog):
    (v2 / "meta/episodes.jsonl").write_text('{"episode_index": 1, "length": 9}\n')
    assert offlinekit.open(v2).lengths.tolist() == [6, 4, 8]
    assert "episode_000001 has 4 rows, not 9" in caplog.text


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("data/chunk-000/episode_000001.parquet", None, "episode_000001.parquet is missing"),
        (
            "data/chunk-000/episode_000001.parquet",
            b"PAR1",
            "episode_000001.parquet: cannot be read",
        ),
        ("videos/chunk-000/observation.images.top/episode_000001.mp4", None, "mp4 is missing"),
        ("videos/chunk-000/observation.images.top/episode_000001.mp4", 3, "4 rows, but 3 frames"),
    ],
)
@pytest.mark.warns("skipped-episodes")
def test_a_bad_episode_is_named_and_can_be_left_out(v2, file, content, message):
    if isinstance(content, int):
        content = write_video(v2 / file, content, size=(96, 64), rate=10).read_bytes()
    (v2 / file).unlink() if content is None else (v2 / file).write_bytes(content)
    with pytest.raises(DataError, match=f"(?s){message}.*keeps 2 of the 3"):
        offlinekit.open(v2)
    dataset = offlinekit.open(v2, on_error="skip")
    assert frame_numbers(dataset[CAMERA][:]) == [*range(6), *range(10, 18)]


@pytest.mark.parametrize("content", [None, b"PAR1"])
@pytest.mark.warns("skipped-episodes")
def test_a_lost_table_of_several_episodes_is_named(tmp_path, monkeypatch, content):
    monkeypatch.setattr(statistics, "_VIDEO_SECONDS", 0.8)
    offlinekit.export(robot_dataset(), folder := tmp_path / "in", to="lerobot", image_codec="h264")
    (folder / ".offlinekit.json").unlink()
    file = folder / "data/chunk-000/file-001.parquet"
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(DataError, match=r"(?s)episode_000002.*file-001.parquet.*keeps 2 of the 3"):
        offlinekit.open(folder)
    assert offlinekit.open(folder, on_error="skip").lengths.tolist() == [6, 4]
    assert frame_numbers(offlinekit.open(folder, limit=2)[CAMERA][:]) == list(range(10))


def test_rows_out_of_order_are_refused(folder):
    with_columns(folder, frame_index=lambda rows: np.where(rows == 7, 9, rows))
    with pytest.raises(
        DataError, match=r"episode_000001: its rows .* are not one episode in order"
    ):
        offlinekit.open(folder)


def test_a_ragged_column_can_be_dropped(folder):
    with_columns(folder, contacts=lambda rows: [[0.5] * (row % 3) for row in rows])
    with pytest.raises(DataError, match=r"varying length.*drop=.infos/contacts"):
        offlinekit.open(folder)
    assert offlinekit.open(folder, drop="infos/contacts").steps == 18


def test_a_camera_with_no_videos_is_left_out_only_on_request(folder):
    shutil.rmtree(folder / "videos")
    with pytest.raises(DataError, match=f"mp4 is missing.*{CAMERA}"):
        offlinekit.open(folder)
    assert offlinekit.open(folder, drop=CAMERA).steps == 18


def test_a_faster_camera_is_paired_by_time(tmp_path):
    dataset = offlinekit.open(write_recording(tmp_path, frames_per_row=3))
    assert frame_numbers(dataset[CAMERA][:]) == list(range(0, 54, 3))


def test_rows_that_were_trimmed_beside_their_whole_video_are_paired_by_time(tmp_path):
    change_tables(write_recording(tmp_path), lambda rows: rows.take([2, 3, 4, 7, 8, 12, 13]))
    change_tables(tmp_path, lambda listed: listed.drop(["length"]), LISTS)
    assert frame_numbers(offlinekit.open(tmp_path)[CAMERA][:]) == [2, 3, 4, 7, 8, 12, 13]


@pytest.mark.parametrize("clock", [lambda rows: 1.7e9 + rows / 10, lambda rows: rows * 0.137])
def test_times_that_are_not_the_videos_leave_the_count_of_frames_to_decide(folder, clock):
    with_columns(folder, timestamp=clock)
    assert frame_numbers(offlinekit.open(folder)[CAMERA][:]) == list(range(18))


@pytest.mark.warns("skipped-episodes")
def test_episodes_that_claim_the_same_frames_are_refused(tmp_path):
    def change(listed):
        records = listed.to_pylist()
        records[2] |= {f"videos/{TOP}/from_timestamp": 0.6, f"videos/{TOP}/to_timestamp": 1.4}
        return pa.Table.from_pylist(records)

    change_tables(write_recording(tmp_path), change, LISTS)
    with pytest.raises(DataError, match=r"episode_000001 claims the same frames .* episode 2"):
        offlinekit.open(tmp_path)
    assert offlinekit.open(tmp_path, on_error="skip").lengths.tolist() == [6]
    assert offlinekit.open(tmp_path, drop=CAMERA).episodes == 3


@pytest.mark.parametrize(
    ("lost", "lengths"),
    [
        (["data/chunk-000/file-001", "meta/episodes/chunk-000/file-001"], [6, 4]),
        (["meta/episodes/chunk-000/file-001"], [6, 4, 8]),
        (["meta/episodes/chunk-000/file-000", "meta/episodes/chunk-000/file-001"], [6, 4, 8]),
    ],
)
@pytest.mark.warns("skipped-episodes")
def test_every_whole_episode_is_kept_after_a_crash(tmp_path, monkeypatch, lost, lengths):
    monkeypatch.setattr(statistics, "_VIDEO_SECONDS", 0.8)
    offlinekit.export(robot_dataset(), tmp_path / "in", to="lerobot", image_codec="h264")
    (tmp_path / "in/.offlinekit.json").unlink()
    for name in lost:
        file = tmp_path / f"in/{name}.parquet"
        file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(DataError, match='on_error="skip"'):
        offlinekit.open(tmp_path / "in")
    kept = offlinekit.open(tmp_path / "in", on_error="skip")
    assert kept.lengths.tolist() == lengths
    assert frame_numbers(kept[CAMERA][:]) == list(range(sum(lengths)))


def test_a_table_that_was_never_closed_is_said_to_be_lost(tmp_path):
    file = write_recording(tmp_path) / "data/chunk-000/file-000.parquet"
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(DataError, match="If the recorder crashed, they are lost"):
        offlinekit.open(tmp_path)


def test_a_damaged_page_of_an_export_fails_its_checksum(v2):
    file = v2 / "data/chunk-000/episode_000001.parquet"
    column = pq.read_metadata(file).row_group(0).column(0)
    content = bytearray(file.read_bytes())
    content[column.data_page_offset + column.total_compressed_size - 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(DataError, match=r"episode_000001\.parquet"):
        offlinekit.load(v2)


@pytest.mark.parametrize(("numbers", "texts"), [([1, 0], TASKS), ([1, 0], TASKS[::-1])])
def test_the_list_of_episodes_tells_how_to_read_unsorted_tasks(tmp_path, numbers, texts):
    write_recording(tmp_path)
    pq.write_table(
        pa.table({"task_index": numbers, "task": texts}), tmp_path / "meta/tasks.parquet"
    )
    assert offlinekit.open(tmp_path).columns["language"].tolist() == [*TASKS, TASKS[0]]
    change_tables(tmp_path, lambda listed: listed.drop(["tasks"]), LISTS)
    with pytest.raises(DataError, match="not in the order of their task_index"):
        offlinekit.open(tmp_path)


def test_version_2_may_call_the_chunk_as_version_3_does(v2):
    file = v2 / "meta/info.json"
    file.write_text(file.read_text().replace("episode_chunk", "chunk_index"))
    assert frame_numbers(offlinekit.open(v2)[CAMERA][:]) == list(range(18))


@pytest.mark.parametrize(("unit", "dtype", "factor"), [("mm", "uint16", 1), ("m", "float32", 1000)])
def test_depth_video_gives_distances(tmp_path, unit, dtype, factor):
    facts = info_of(write_recording(tmp_path, depth=True))["features"][DEPTH]["info"]
    declare(tmp_path, DEPTH, info=facts | {"depth_unit": unit})
    depth = offlinekit.open(tmp_path)["observations/images/depth"]
    assert (depth.shape, depth.dtype, depth.description.units) == ((18, 48, 64, 1), dtype, unit)
    assert np.rint(factor * depth[:][:, 9, 9, 0]).tolist() == depth_millimetres(range(18)).tolist()


@pytest.mark.parametrize(("unit", "dtype"), [("mm", "uint16"), ("m", "float32")])
def test_depth_as_tiff_files(folder, unit, dtype):
    frames = np.random.default_rng(0).uniform(1, 9000, (18, 6, 8)).astype(dtype)

    def tiff(frame):
        Image.fromarray(frame).save(file := io.BytesIO(), "TIFF")
        return {"bytes": file.getvalue(), "path": "frame.tiff"}

    with_columns(folder, observation__images__depth=lambda rows: [*map(tiff, frames[rows])])
    facts = {"is_depth_map": True, "depth_unit": unit}
    declare(folder, DEPTH, dtype="image", shape=[6, 8, 1], info=facts)
    depth = offlinekit.open(folder)["observations/images/depth"]
    assert_array_equal(depth[:], frames[..., None], strict=True)
    assert (depth.kind, depth.description.units) == ("image", unit)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"video_path": "../{video_key}.mp4"}, "leads out of the dataset's folder"),
        ({"data_path": "/etc/{episode_index}"}, "leads out of the dataset's folder"),
        ({"video_path": "{camera}.mp4"}, "cannot be filled in"),
        ({"codebase_version": "v1.6"}, "version v1.6"),
        ({"fps": "fast"}, "fast as its fps"),
    ],
)
def test_a_bad_info_file(folder, changes, message):
    change_info(folder, **changes)
    with pytest.raises(DataError, match=message):
        offlinekit.open(folder)


@pytest.mark.parametrize(
    ("options", "tables", "videos"), [({}, 3, 3), ({"limit": 2}, 2, 2), ({"drop": [CAMERA]}, 3, 0)]
)
def test_the_files_that_are_said_to_be_needed_suffice(
    v2, tmp_path, caplog, options, tables, videos
):
    def fetch(names):
        for name in names:
            (tmp_path / "cache" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(v2 / name, tmp_path / "cache" / name)
        return tmp_path / "cache"

    names = sorted(str(path.relative_to(v2)) for path in v2.rglob("*") if path.is_file())
    cache = fetch(files_needed(SimpleNamespace(names=names, fetch=fetch), ReadOptions(**options)))
    assert [len([*cache.rglob(pattern)]) for pattern in ("*.parquet", "*.mp4")] == [tables, videos]
    np.testing.assert_equal(*(offlinekit.load(offlinekit.open(f, **options)) for f in (cache, v2)))
    assert not caplog.text
