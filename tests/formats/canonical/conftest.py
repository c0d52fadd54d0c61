from contextlib import contextmanager

import numpy as np
import pytest

import offlinekit as ok
from offlinekit.storage.hdf5.fields import GzipField
from offlinekit.storage.media import clips, pictures
from tests.support.data import flags, write_hdf5

LENGTHS = [5, 1, 8, 6]


def footage(count, height=34, width=50):
    """Smooth frames whose brightness tells their number, so a frame out of place is seen."""
    rows, columns = np.mgrid[:height, :width]
    picture = np.stack([rows, columns, rows + columns], axis=-1) // 2
    return (picture + 7 * np.arange(count)[:, None, None, None]).astype(np.uint8)


@pytest.fixture
def cameras(tmp_path, monkeypatch):
    """Write `pixels.hdf5` in the test's folder: four episodes, with a camera and final frames."""
    monkeypatch.chdir(tmp_path)
    steps = sum(LENGTHS)
    # Each episode has one more frame than it has steps.
    numbers = np.arange(steps) + np.repeat(np.arange(len(LENGTHS)), LENGTHS)
    frames, states = footage(steps + len(LENGTHS)), np.arange(steps + len(LENGTHS), dtype="f4")
    arrays = {
        "observations/rgb": frames[numbers],
        "observations/state": states[numbers, None],
        "next_observations/rgb": frames[numbers + 1],
        "next_observations/state": states[numbers + 1, None],
        "actions": np.linspace(-1, 1, 2 * steps).reshape(steps, 2),
        "rewards": np.arange(steps, dtype="f4"),
        "terminals": flags(steps, np.cumsum(LENGTHS) - 1),
    }
    ok.convert(write_hdf5(tmp_path / "raw.hdf5", arrays), "pixels.hdf5")
    return ok.load("pixels.hdf5")


@pytest.fixture
def no_decoding():
    """Return a context manager inside which decoding any frame fails."""

    @contextmanager
    def context():
        with pytest.MonkeyPatch.context() as patches:
            patches.delattr(pictures.PictureFrames, "_decoded")
            patches.delattr(clips.Decoder, "next_frame")
            patches.delattr(GzipField, "_inflate")
            yield

    return context
