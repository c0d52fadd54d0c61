"""Pictures and bytes are recognised in each of the ways in which people store them."""

import io
import pickle

import h5py
import numpy as np
import pytest
from PIL import Image

from offlinekit.base.messages import DataError
from offlinekit.storage.hdf5.tree import Hdf5File
from offlinekit.storage.media.pictures import recognised

RAGGED = h5py.vlen_dtype(np.uint8)


def saved(frame, kind):
    Image.fromarray(frame).save(file := io.BytesIO(), kind)
    return file.getvalue()


def pictures(kind, shape=(24, 40, 3), dtype=np.uint8):
    rng = np.random.default_rng(0)
    return [saved(rng.integers(50 * i + 1, size=shape).astype(dtype), kind) for i in range(5)]


def ragged(files):
    return np.fromiter((np.frombuffer(file, np.uint8) for file in files), RAGGED, len(files))


def padded(files):
    return np.array(files).view(np.uint8).reshape(len(files), -1)


def in_hdf5(tmp_path, values):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.create_dataset("x", data=values, dtype=RAGGED if values.dtype == object else None)
    return Hdf5File(tmp_path / "a.hdf5").root.leaf("x")


@pytest.mark.parametrize("kind", ["jpeg", "png"])
@pytest.mark.parametrize("layout", [np.array, ragged, padded, lambda f: np.array(f).astype("V")])
@pytest.mark.parametrize("place", [in_hdf5, lambda folder, values: values])
def test_frames_equal_pillows(tmp_path, kind, layout, place):
    files = pictures(kind)
    field = pickle.loads(pickle.dumps(recognised(place(tmp_path, layout(files)), "x")))
    expected = np.stack([Image.open(io.BytesIO(file)) for file in files])
    assert (field.kind, field.encoding) == ("image", kind)
    np.testing.assert_array_equal(field[:], expected, strict=True)
    np.testing.assert_array_equal(field[[4, 1, 4]], expected[[4, 1, 4]])
    assert field.checked_files(np.array([3, 0])) == [files[3], files[0]]


@pytest.mark.parametrize(("kind", "dtype"), [("jpeg", np.uint8), ("png", np.uint16)])
def test_grey_frames_keep_their_depth_and_take_the_stated_shape(kind, dtype):
    files = pictures(kind, (6, 10), dtype)
    expected = np.stack([Image.open(io.BytesIO(file)) for file in files]).astype(dtype)
    field = recognised(files, "x", (6, 10, 1))
    assert field.kind == "image"
    np.testing.assert_array_equal(field[:], expected[..., None], strict=True)


def test_padding_before_the_end_marker_is_let_pass():
    files = pictures("jpeg")
    webcam = [file[:-2] + bytes(40) + file[-2:] for file in files]
    np.testing.assert_array_equal(recognised(webcam, "x")[:], recognised(files, "x")[:])


@pytest.mark.parametrize("kind", ["jpeg", "png"])
def test_a_bad_frame_is_named_whether_it_is_decoded_or_copied(kind):
    files = pictures(kind)
    for bad, words in [
        (files[3][: len(files[3]) * 3 // 4], "frame 3 is cut short"),
        (b"", "frame 3 is empty"),
        (b"text", "frame 3 is not a"),
        (pictures("png" if kind == "jpeg" else "jpeg")[0], "G file, unlike the first"),
        (pictures(kind, (40, 24, 3))[0], "frame 3 is 24x40, but the first is 40x24"),
        (pictures(kind, (64, 64, 3))[0], "frame 3 is 64x64"),
    ]:
        field = recognised([*files[:3], bad], "x")
        for use in (field.take, field.checked_files):
            with pytest.raises(DataError, match=words):
                use(np.arange(4))


@pytest.mark.parametrize(
    ("kind", "first", "then", "words"),
    [
        ("jpeg", (24, 40), (24, 40, 3), "frame 5 is in colour"),
        ("png", (24, 40, 3), (24, 40, 4), "frame 5 has 4 channels of uint8"),
    ],
)
def test_no_frame_loses_channels_that_the_first_lacks(kind, first, then, words):
    field = recognised(pictures(kind, first) + pictures(kind, then), "x")
    for use in (field.take, field.checked_files):
        with pytest.raises(DataError, match=words):
            use(np.arange(10))


@pytest.mark.parametrize("layout", [np.array, ragged, padded])
def test_a_camera_that_starts_late_is_not_taken_for_a_state(tmp_path, layout):
    files = pictures("png")
    field = recognised(in_hdf5(tmp_path, layout([b"", b"", *files])), "x")
    np.testing.assert_array_equal(field[2:], recognised(files, "x")[:], strict=True)
    with pytest.raises(DataError, match="frame 0 is empty"):
        field[:]


@pytest.mark.parametrize("layout", [np.array, ragged])
def test_other_bytes_stay_bytes(tmp_path, layout):
    rows = [b"good", b"\xff\x01\0\0", b"a\0b\0"]
    field = recognised(in_hdf5(tmp_path, layout(rows)), "x")
    assert (field.kind, field[:].tolist()) == ("bytes", rows)


@pytest.mark.parametrize(
    "values",
    [
        np.array(["café".encode(), b""]),
        np.array(["text"], object),
        np.full((3, 100), 255, np.uint8),
        np.ones((3, 100)),
        np.zeros(0, "S3"),
        [{"a": 1}],
    ],
)
def test_text_and_numbers_are_left_alone(values):
    assert recognised(values, "x") is None
