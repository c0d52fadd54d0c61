import pickle

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import offlinekit
from offlinekit import DataError, UsageError, edit
from offlinekit.training import Normalizer

CAMERA = "observations/camera"
# Two steps and the frame after them, 16 pixels wide and 12 high.
FRAMES = np.random.default_rng(0).integers(1, 256, (3, 12, 16, 3), np.uint8)


@pytest.fixture
def filmed(episodes):
    def make(frames=FRAMES, **others):
        arrays = {CAMERA: frames[:2], f"next_{CAMERA}": frames[1:]}
        arrays |= {"observations/state": [0.0, 1], "next_observations/state": [1.0, 2]}
        return episodes([2], observations=None, **arrays, **others)

    return make


def bilinear(frames, width, height):
    return np.stack([Image.fromarray(f).resize((width, height), Image.BILINEAR) for f in frames])


EDITS = [
    ({"crop": "observations=5x2+1+3"}, FRAMES[:, 3:5, 1:6]),
    ({"crop": {CAMERA: (9, 8)}}, FRAMES[:, 2:10, 3:12]),
    ({"flip": "observations=vertical"}, FRAMES[:, ::-1]),
    ({"flip": "*camera=horizontal"}, FRAMES[:, :, ::-1]),
    ({"flip": {CAMERA: "both"}}, FRAMES[:, ::-1, ::-1]),
    ({"swap_red_blue": "observations"}, FRAMES[..., ::-1]),
    ({"resize": {CAMERA: (10, 9)}}, bilinear(FRAMES, 10, 9)),
    ({"resize": {CAMERA: "8x6:nearest"}}, FRAMES[:, 1::2, 1::2]),
    ({"resize": {CAMERA: "8x8:crop"}}, bilinear(FRAMES[:, :, 2:14], 8, 8)),
    (
        {"resize": {CAMERA: (8, 9, "pad")}},
        np.pad(bilinear(FRAMES, 8, 6), [(0, 0), (1, 2), (0, 0), (0, 0)]),
    ),
    (
        {
            "swap_red_blue": CAMERA,
            "resize": {CAMERA: "6x5"},
            "flip": {CAMERA: "vertical"},
            "crop": {CAMERA: "8x8+0+0"},
        },
        bilinear(FRAMES[:, 7::-1, :8], 6, 5)[..., ::-1],
    ),
]


@pytest.mark.parametrize(("options", "expected"), EDITS, ids=[str(each) for each, _ in EDITS])
def test_the_file_and_the_normalizer_give_the_same_frames(filmed, tmp_path, options, expected):
    offlinekit.save(edit(filmed(), **options), path := tmp_path / "out.hdf5")
    stored = offlinekit.load(path)
    assert_array_equal(stored[CAMERA], expected[:2], strict=True)
    assert_array_equal(stored[f"next_{CAMERA}"], expected[1:])
    assert offlinekit.open(path)[CAMERA].kind == "image"
    assert offlinekit.check(path)["ok"]
    with h5py.File(path) as file:
        assert file.attrs["format_version"] == 3
    normalizer = pickle.loads(pickle.dumps(Normalizer.from_file(path, observations="camera")))
    assert_array_equal(normalizer.observation({"camera": FRAMES[0]})["camera"], expected[0])
    assert_array_equal(normalizer.observation({"camera": FRAMES[None]})["camera"], expected[None])


@pytest.mark.parametrize(("options", "expected"), EDITS, ids=[str(each) for each, _ in EDITS])
def test_channels_first(filmed, options, expected):
    result = edit(filmed(np.moveaxis(FRAMES, -1, 1)), **options)
    assert_array_equal(result[CAMERA][:], np.moveaxis(expected[:2], -1, 1))


@pytest.mark.parametrize("dtype", [np.uint16, np.float32, np.float64])
def test_depth_is_never_blended(filmed, dtype):
    depth = np.random.default_rng(0).choice([500, 60_000], (3, 32, 48)).astype(dtype)
    result = edit(filmed(depth), resize={CAMERA: "16x32"})[CAMERA]
    assert_array_equal(result[:], depth[:2, :, 1::3], strict=True)


def test_a_fourth_channel_is_not_taken_for_transparency(filmed):
    frames = np.concatenate([FRAMES, np.zeros_like(FRAMES[..., :1])], axis=-1)
    result = edit(filmed(frames), resize={CAMERA: "8x8"}, swap_red_blue=CAMERA)[CAMERA][:]
    assert_array_equal(result[..., 2::-1], bilinear(FRAMES[:2], 8, 8))
    assert not result[..., 3].any()


def test_float_colours_are_blended_as_bytes_are(filmed):
    result = edit(filmed(FRAMES / 255), kind={CAMERA: "image"}, resize={CAMERA: "8x8"})[CAMERA][:]
    np.testing.assert_allclose(result, bilinear(FRAMES[:2], 8, 8) / 255, atol=1.1 / 255)


def test_what_is_not_changed_is_passed_on_as_it_is(filmed):
    dataset = filmed()
    result = offlinekit.normalize(edit(dataset, resize={CAMERA: "16x12"}, scale="actions=2"))
    assert result[CAMERA] is dataset[CAMERA]
    assert result.finals[CAMERA] is dataset.finals[CAMERA]


def test_a_normalization_after_a_resize_is_replayed_and_undone(filmed):
    small = edit(filmed(), resize={CAMERA: "32x32"})
    ready = offlinekit.normalize(small, field=CAMERA)
    restored = offlinekit.normalize(ready, inverse=True)
    for dataset in (ready, restored):
        live = Normalizer.from_file(dataset, observations="camera").observation({"camera": FRAMES})
        np.testing.assert_allclose(live["camera"][:2], dataset[CAMERA][:], atol=1e-4)
    with pytest.raises(DataError, match="pictures are edited before that"):
        edit(ready, flip={CAMERA: "both"})


def test_cameras_of_different_sizes_mix_once_resized(filmed, caplog):
    parts = [edit(filmed(each), resize={CAMERA: "8x8"}) for each in (FRAMES, FRAMES[:, :9])]
    normalizer = Normalizer.from_file(offlinekit.mix(*parts), observations="camera")
    assert_array_equal(normalizer.observation({"camera": FRAMES})["camera"], bilinear(FRAMES, 8, 8))
    assert not caplog.text


def test_a_frame_that_is_cropped_already_is_refused(filmed):
    cropped = edit(filmed(), crop={CAMERA: "8x8+0+0"})
    with pytest.raises(DataError, match=r"rows of shape \(12, 16, 3\), but was given \(8, 8, 3\)"):
        Normalizer.from_file(cropped, observations="camera").observation(
            {"camera": cropped[CAMERA][0]}
        )


def test_a_join_of_edited_pictures_is_replayed_from_the_raw_frames(filmed):
    raw = filmed()
    result = edit(raw, resize={CAMERA: "2x2"}, join={"observations/flat": CAMERA})
    normalizer = Normalizer.from_file(result, observations="observations/flat", raw=True)
    replayed = normalizer.observation({"camera": raw[CAMERA][0]})["flat"]
    assert (replayed == result["observations/flat"][0]).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"resize": "observations=224"}, UsageError, "WxH, WxH:pad or WxH:crop"),
        ({"resize": "observations=0x8"}, UsageError, "sides of 1 to 16,384"),
        ({"resize": "observations=8x8:fit"}, UsageError, "WxH:pad"),
        ({"resize": "actions=8x8"}, DataError, "finds no images in actions"),
        ({"crop": "observations=17x2"}, DataError, "are 16x12"),
        ({"crop": "observations=8x8+9+0"}, DataError, "does not fit"),
        ({"flip": "observations=up"}, UsageError, "vertical, horizontal, both"),
    ],
    ids=str,
)
def test_refusals(filmed, options, error, message):
    with pytest.raises(error, match=message):
        edit(filmed(), **options)


def test_labels_are_known_by_their_name_and_not_blended():
    labels = FRAMES[..., :1] % 2 * 9
    episode = {"observations": {"wrist_seg": labels}, "actions": np.zeros((len(labels), 1))}
    small = offlinekit.edit(offlinekit.from_episodes([episode]), resize="observations=8x6")
    np.testing.assert_array_equal(small["observations/wrist_seg"][:], labels[:, 1::2, 1::2])
