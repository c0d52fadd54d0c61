"""The files of version 2 that were committed open, whole, in this release."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import offlinekit as ok
from offlinekit.fields.meaning import Meaning
from offlinekit.training import Normalizer
from tests.support.rules import assert_canonical, manifest_of

V2 = Path(__file__).parents[2] / "fixtures/v2"
EXPECTED = dict(np.load(V2 / "expected.npz"))


def assert_frames(actual, path, rows=slice(None)):
    """Another FFmpeg may round the colours of a video differently."""
    is_video = path.endswith(("h264", "av1", "copied"))
    assert actual.dtype == EXPECTED[path].dtype
    np.testing.assert_allclose(actual, EXPECTED[path][rows], atol=3 * is_video)


@pytest.mark.parametrize(
    "name", ["frames.hdf5", "thin.hdf5", "scaled.hdf5", "shards", "thin-shards"]
)
def test_they_pass_every_rule(name):
    for file in sorted((V2 / name).glob("*.hdf5")) or [V2 / name]:
        assert_canonical(file)
    assert ok.check(V2 / name)["ok"]


def test_frames_and_descriptions():
    loaded, dataset = ok.load(V2 / "frames.hdf5"), ok.open(V2 / "frames.hdf5")
    for path in EXPECTED:
        assert_frames(loaded[path], path)
    encodings = {field.encoding for field in dataset.fields.values()}
    assert encodings == {None, "jpeg", "png", "h264", "av1", "mpeg4"}
    assert dataset.successors("infos/packet")[2:4].tolist() == [b"\xff\x03\0", b"\0"]
    assert dataset["infos/tokens"].description == Meaning("float", timing="after")
    assert dataset["infos/depth"].description == Meaning("image", units="mm", timing="before")
    assert dataset["observations/state"].description.names == ("x", "turn")
    assert dataset.manifest.sources[0].fps == 15


def test_nothing_is_lost_in_reading_and_writing_again(tmp_path):
    ok.convert(V2 / "frames.hdf5", tmp_path / "again.hdf5")
    again, original = manifest_of(tmp_path / "again.hdf5"), manifest_of(V2 / "frames.hdf5")
    assert again | {"version": ""} == original | {"version": ""}
    assert again["later"] == 3


def test_thin_files_and_edits_of_pictures():
    thin, av1 = ok.load(V2 / "thin.hdf5"), "observations/av1"
    with h5py.File(V2 / "thin.hdf5") as file:
        assert file[f"{av1}/holders"].asstr()[:, 0].tolist() == ["frames.hdf5", "shards"]
    for path in (av1, f"next_{av1}"):
        assert_frames(thin[path], path, [0, 1, 4, 5] * 2)
        assert_frames(ok.load(V2 / "thin-shards")[path], path)
    raw = {"camera": EXPECTED["observations/camera"][0], "av1": thin[av1][0]}
    replayed = Normalizer.from_file(V2 / "thin.hdf5").observation(raw)["camera"]
    np.testing.assert_allclose(replayed, thin["observations/camera"][0], atol=1)


def test_a_thin_field_with_transforms():
    camera = "observations/camera"
    with h5py.File(V2 / "scaled.hdf5") as file:
        assert f"{camera}/transforms" in file
    assert (ok.load(V2 / "scaled.hdf5")[camera] == (EXPECTED[camera] / 2).clip(10, 100)).all()
