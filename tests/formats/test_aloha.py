"""ALOHA's recordings, raw and compressed."""

import io

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import offlinekit
from offlinekit import DataError
from tests.support.data import read_hdf5, write_hdf5
from tests.support.saving import warnings_in

LENGTHS = {2: 4, 10: 3}
CAMERA = "observations/images/cam_high"
ORANGE = (230, 120, 20)


def episode(steps):
    rng = np.random.default_rng(steps)
    names = ("action", "observations/qpos", "observations/qvel")
    arrays = {name: rng.random((steps, 14), np.float32) for name in names}
    frames = np.uint8(ORANGE + rng.integers(0, 4, (steps, 48, 64, 3)))
    return arrays | {"base_action": rng.random((steps, 2), np.float32), CAMERA: frames}


def as_opencv_encodes(frames):
    """OpenCV takes what it is given for BGR. The rows are padded to the longest."""
    files = []
    for frame in frames:
        Image.fromarray(frame[..., ::-1]).save(stream := io.BytesIO(), "JPEG", quality=90)
        files.append(np.frombuffer(stream.getvalue(), np.uint8))
    longest = max(map(len, files)) + 7
    padded = [np.pad(file, (0, longest - len(file))) for file in files]
    return {CAMERA: padded, "compress_len": np.float32([[*map(len, files)]])}


def as_opencv_decodes(row):
    return np.array(Image.open(io.BytesIO(row.tobytes())))[..., ::-1]


def record(folder, compress=False):
    folder.mkdir()
    for number, steps in LENGTHS.items():
        arrays = episode(steps)
        arrays |= as_opencv_encodes(arrays[CAMERA]) if compress else {}
        with h5py.File(write_hdf5(folder / f"episode_{number}.hdf5", arrays), "a") as file:
            file.attrs.update({"sim": True} | ({"compress": True} if compress else {}))
    (folder / "dataset_stats.pkl").write_bytes(b"left by ACT")
    return folder


def test_raw_episodes_go_back_as_they_came(tmp_path, caplog):
    offlinekit.convert(record(tmp_path / "a"), tmp_path / "a.hdf5")
    dataset = offlinekit.open(tmp_path / "a.hdf5")
    assert dataset.lengths.tolist() == [4, 3] and dataset.manifest.sources[0].format == "aloha"
    for _ in range(2):  # The second replaces the first.
        offlinekit.export(dataset, tmp_path / "b", to="aloha")
    for number, steps in enumerate(LENGTHS.values()):
        written = read_hdf5(path := tmp_path / f"b/episode_{number}.hdf5")
        assert written.keys() == episode(steps).keys()
        for name, values in episode(steps).items():
            assert_array_equal(written[name], values, strict=True)
        with h5py.File(path) as file:
            assert dict(file.attrs) == {"sim": True}
    assert not warnings_in(caplog)


@pytest.mark.parametrize("source", ["", "episode_2.hdf5"])
def test_jpeg_frames_come_in_their_true_colours(tmp_path, caplog, source):
    path = record(tmp_path / "a", compress=True) / source
    stored = read_hdf5(tmp_path / "a/episode_2.hdf5")[CAMERA]
    frames = offlinekit.open(path)[CAMERA][:4]
    assert_array_equal(frames, [as_opencv_decodes(row) for row in stored])
    assert_allclose(frames.mean(axis=(0, 1, 2)), ORANGE, atol=4)
    as_stored = offlinekit.open(path, jpeg_order="rgb")[CAMERA]
    assert_array_equal(as_stored[:4], frames[..., ::-1])
    assert as_stored.encoding == "jpeg" and not warnings_in(caplog)


@pytest.mark.warns("skipped-episodes")
def test_a_damaged_first_file_does_not_change_the_colours(tmp_path):
    (record(tmp_path / "a", compress=True) / "episode_0.hdf5").write_bytes(b"\x89HDF\r\n\x1a\n")
    with pytest.raises(DataError, match=r"episode_0\.hdf5"):
        offlinekit.open(tmp_path / "a")
    frames = offlinekit.open(tmp_path / "a", on_error="skip")[CAMERA][:]
    assert_allclose(frames.mean(axis=(0, 1, 2)), ORANGE, atol=4)


def test_a_compressed_export_is_what_act_decodes(tmp_path):
    offlinekit.export(record(tmp_path / "a"), tmp_path / "b", to="aloha", jpeg_quality=90)
    written = read_hdf5(tmp_path / "b/episode_0.hdf5")
    for row, length in zip(written[CAMERA], written["compress_len"][0].astype(int), strict=True):
        assert row[length - 2 : length].tobytes() == b"\xff\xd9"
        assert_allclose(as_opencv_decodes(row).mean(axis=(0, 1)), ORANGE, atol=4)
    again = offlinekit.open(tmp_path / "b")
    assert_array_equal(again[CAMERA][0], as_opencv_decodes(written[CAMERA][0]))


def test_a_compressed_recording_keeps_its_jpeg_files_unless_they_are_edited(tmp_path):
    source = record(tmp_path / "a", compress=True)
    offlinekit.export(source, tmp_path / "b", to="aloha")
    stored, written = read_hdf5(source / "episode_2.hdf5"), read_hdf5(tmp_path / "b/episode_0.hdf5")
    assert_array_equal(written["compress_len"], stored["compress_len"])
    assert_array_equal(written[CAMERA], stored[CAMERA][:, : written[CAMERA].shape[1]])
    offlinekit.export(offlinekit.edit(source, resize={CAMERA: "32x24"}), tmp_path / "c", to="aloha")
    with h5py.File(tmp_path / "c/episode_0.hdf5") as file:
        assert not file.attrs["compress"] and file[CAMERA].shape == (4, 24, 32, 3)


def test_other_data_is_given_alohas_names(tmp_path, caplog):
    caplog.set_level("INFO")
    rows = episode(5)
    observations = {"arm": rows["observations/qpos"], "hand": rows["action"], "wrist": rows[CAMERA]}
    dataset = offlinekit.from_episodes(
        [{"obs": observations, "acts": rows["action"][:4], "language": "lift"}]
    )
    with pytest.raises(DataError, match="need observations/qpos"):
        offlinekit.export(dataset, tmp_path / "a", to="aloha")
    chosen = {
        "observations/qpos": "observations/arm",
        "observations/images/top": "observations/wrist",
    }
    offlinekit.export(dataset, tmp_path / "a", to="aloha", field=chosen | {"observations/arm": ""})
    assert sorted(read_hdf5(tmp_path / "a/episode_0.hdf5")) == [
        "action",
        "observations/hand",
        "observations/images/top",
        "observations/qpos",
        "observations/qvel",
    ]
    assert "the last value of observations/arm" in caplog.text
    assert "observations/qvel" not in offlinekit.open(tmp_path / "a")
    assert offlinekit.open(tmp_path / "a").columns["language"].tolist() == ["lift"]
    with h5py.File(tmp_path / "a/episode_0.hdf5") as file:
        # Without `sim`, ACT would pair each observation with the action before it.
        assert dict(file.attrs) == {"sim": True, "language": "lift"}


def test_jpeg_quality_leaves_labels_exact(tmp_path):
    frames = np.random.default_rng(0).integers(0, 9, (4, 16, 16, 3), "u1")
    observed = {"qpos": np.ones((4, 2)), "images": {"top": frames, "seg": frames}}
    dataset = offlinekit.from_arrays({"observations": observed, "actions": np.ones((4, 2))})
    offlinekit.export(dataset, tmp_path / "out", to="aloha", jpeg_quality=50)
    back = offlinekit.open(tmp_path / "out")
    assert back["observations/images/seg"][:].tolist() == frames.tolist()
    assert back["observations/images/top"][:].tolist() != frames.tolist()
