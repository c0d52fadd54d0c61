"""From LeRobot to LeRobot, nothing changes but what was asked."""

import json
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import offlinekit
from tests.support.droid import frame_numbers, write_video
from tests.support.lerobot import (
    CAMERA,
    DEPTH,
    TASKS,
    TOP,
    change_info,
    declare,
    depth_millimetres,
    info_of,
    packets_in,
    with_columns,
    write_recording,
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_recording(tmp_path_factory.mktemp("recording"), depth=True)


@pytest.fixture
def recording(original, tmp_path):
    return shutil.copytree(original, tmp_path / "in")


@pytest.fixture
def export(tmp_path):
    """Export, and take the record away, so that reading finds only what LeRobot would."""

    def exported(dataset, to="lerobot", **options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        offlinekit.export(dataset, tmp_path / "out", to=to, **options)
        (tmp_path / "out/.offlinekit.json").unlink()
        return tmp_path / "out"

    return exported


def rows_of(folder):
    return pq.read_table(folder / "data").to_pydict()


def formats_of(folder, key=TOP):
    found = set()
    for path in folder.glob(f"videos/{key}/*/*.mp4"):
        with av.open(str(path)) as file:
            codec = file.streams.video[0].codec_context.name
            found.add((codec, next(file.decode(video=0)).format.name))
    return found


def delays_of(folder, key):
    """LeRobot's merge fails unless all the videos of a camera start to decode equally early."""
    found = set()
    for path in folder.glob(f"videos/{key}/*/*.mp4"):
        with av.open(str(path)) as file:
            first = next(file.demux(video=0))
            found.add((first.pts - first.dts) * first.time_base)
    return found


def test_an_unedited_export_has_the_same_entries_rows_and_packets(recording, export):
    folder = export(recording)
    assert list(info_of(folder)["features"].items()) == list(info_of(recording)["features"].items())
    assert rows_of(folder) == rows_of(recording) and info_of(folder)["robot_type"] == "so101"
    for key in (TOP, DEPTH):
        assert packets_in(folder, key) == packets_in(recording, key)
        assert delays_of(folder, key) == delays_of(recording, key)


@pytest.mark.parametrize("through_a_file", [False, True])
def test_trimming_keeps_the_features_and_one_codec(recording, export, tmp_path, through_a_file):
    trimmed = offlinekit.select(recording, where_step="step >= episode")
    if through_a_file:
        offlinekit.save(trimmed, trimmed := tmp_path / "trimmed.hdf5")
    folder, kept = export(trimmed), [*range(6), 7, 8, 9, *range(12, 18)]
    assert info_of(folder)["features"] == info_of(recording)["features"]
    assert formats_of(folder) == {("h264", "yuv420p")}
    assert all(delays_of(folder, key) == delays_of(recording, key) for key in (TOP, DEPTH))
    assert packets_in(folder)[:6] == packets_in(recording)[:6]
    assert_allclose(rows_of(folder)["timestamp"][5:10], [0.5, 0, 0.1, 0.2, 0], atol=1e-7)
    back = offlinekit.open(folder)
    assert frame_numbers(back[CAMERA][:]) == kept
    assert_array_equal(back["observations/images/depth"][:][:, 0, 0, 0], depth_millimetres(kept))


def test_a_pixel_format_that_cannot_be_encoded_is_kept_or_changed_throughout(recording, export):
    video = recording / f"videos/{TOP}/chunk-000/file-000.mp4"
    write_video(video, 18, rate=10, g=2, bf=0, sc_threshold=0, pix_fmt="yuv444p")
    assert formats_of(export(recording)) == {("h264", "yuv444p")}
    folder = export(offlinekit.select(recording, where_step="step >= episode"))
    assert formats_of(folder) == {("h264", "yuv420p")}


def test_a_camera_that_is_renamed_and_resized_keeps_the_rest_of_its_entry(recording, export):
    edited = offlinekit.edit(recording, resize={CAMERA: "32x24"})
    edited = offlinekit.edit(
        edited, rename={"observations/images/depth": "observations/images/far"}
    )
    before, after = info_of(recording)["features"], info_of(export(edited))["features"]
    smaller = before[TOP]["info"] | {"video.height": 24, "video.width": 32}
    assert after[TOP] == before[TOP] | {"shape": [24, 32, 3], "info": smaller}
    assert after["observation.images.far"] == before[DEPTH] and DEPTH not in after


def test_a_faster_camera_keeps_its_rate_and_packets(tmp_path, export):
    recording = write_recording(tmp_path / "in", frames_per_row=2)
    folder = export(recording)
    assert info_of(folder)["features"] == info_of(recording)["features"]
    assert set(packets_in(folder)) <= set(packets_in(recording))
    assert frame_numbers(offlinekit.open(folder)[CAMERA][:]) == list(range(0, 36, 2))
    trimmed = export(offlinekit.select(recording, where_step="step > 0"))
    assert info_of(trimmed)["features"][TOP]["info"]["video.fps"] == 10
    assert frame_numbers(offlinekit.open(trimmed)[CAMERA][:5]) == [2, 4, 6, 8, 10]


def test_splits_are_written_back_and_statistics_are_of_the_training_side(recording, export):
    change_info(recording, splits={"test": "0:1", "train": "1:3"})
    folder = export(recording)
    assert info_of(folder)["splits"] == {"test": "0:1", "train": "1:3"}
    assert json.loads((folder / "meta/stats.json").read_text())["observation.state"]["min"][0] == 6
    folder = export(offlinekit.mix([recording, offlinekit.select(recording, episodes=[0, 2])]))
    assert info_of(folder)["splits"] == {"test": "0:2", "train": "2:5"}
    assert offlinekit.open(folder).lengths.tolist() == [6, 6, 4, 8, 8]


def test_subtasks_keep_their_texts_and_numbers(recording, export):
    with_columns(recording, subtask_index=lambda rows: 1 - rows % 6 // 3)
    declare(recording, "subtask_index", dtype="int64", shape=[1], names=None)
    texts = {"subtask_index": [0, 1], "subtask": ["lift", "reach"]}
    pq.write_table(pa.table(texts), recording / "meta/subtasks.parquet")
    assert offlinekit.open(recording)["infos/subtask"][2:4].tolist() == ["reach", "lift"]
    folder = export(recording)
    assert rows_of(folder) == rows_of(recording)
    assert pq.read_table(folder / "meta/subtasks.parquet").to_pydict() == texts


def test_messages_keep_their_moments_when_the_start_is_cut(recording, export):
    message = {"role": "assistant", "content": "lift", "style": "subtask", "timestamp": 0.5}
    with_columns(recording, language_persistent=lambda rows: [[message]] * len(rows))
    declare(recording, "language_persistent", dtype="language", shape=[1], names=None)
    folder = export(offlinekit.select(recording, where_step="step >= 2"))
    assert info_of(folder)["features"] == info_of(recording)["features"]
    ((written,), *_) = rows_of(folder)["language_persistent"]
    assert written["content"] == "lift" and written["timestamp"] == pytest.approx(0.3)


def test_a_task_that_no_episode_has_any_more_is_not_listed(recording, export):
    folder = export(offlinekit.select(recording, episodes=[0, 2]))
    assert pq.read_table(folder / "meta/tasks.parquet")["task"].to_pylist() == [TASKS[0]]


def test_what_was_recorded_into_an_export_is_read_and_never_replaced(recording, tmp_path):
    offlinekit.export(offlinekit.select(recording, episodes=[0]), tmp_path / "out", to="lerobot")
    for part in ("data", "meta", "videos"):
        shutil.copytree(recording / part, tmp_path / "out" / part, dirs_exist_ok=True)
    with pytest.raises(offlinekit.DataError, match="not replaced"):
        offlinekit.export(recording, tmp_path / "out", to="lerobot")
    assert offlinekit.open(tmp_path / "out").episodes == 3


def test_groots_sample_gives_groot_the_same_pairs_and_groups(real, export):
    source = real / "lerobot/v20-groot-picknplace"
    folder = export(offlinekit.open(source, limit=2), "lerobot-v2")
    camera, rows = "observation.images.ego_view", rows_of(folder)
    assert packets_in(folder, camera) == packets_in(source, camera)[:886]
    assert rows["timestamp"] == rows_of(source)["timestamp"][:886]
    modality, figures = (
        json.loads((folder / f"meta/{name}.json").read_text()) for name in ("modality", "stats")
    )
    assert modality == json.loads((source / "meta/modality.json").read_text())
    # GR00T takes a group's columns of every figure.
    assert {np.shape(figure) for figure in figures["action"].values()} == {(44,)}
    for key, entry in info_of(folder)["features"].items():
        assert entry == info_of(source)["features"].get(key, entry)
