"""Which pictures are read, and how they are paired with rows."""

import json
import pickle
import sys

import numpy as np
import pytest

import offlinekit
from offlinekit.base import runner
from offlinekit.base.messages import DataError, OfflinekitError, UsageError
from offlinekit.storage.media import decoded, video
from tests.support import droid
from tests.support.rules import assert_canonical

IMAGES = "observations/images"
JOINTS = "observations/robot_state/joint_positions"
WRIST_VIDEO = f"recordings/MP4/{droid.SERIALS[0]}.mp4"
RIGHT_EYES = [f"{role}_right" for role in droid.ROLES]


def pictures(dataset):
    return {path.rpartition("/")[2]: dataset[path][:] for path in dataset.paths(IMAGES)}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """An episode with mono and stereo videos."""
    return droid.write_episode(tmp_path_factory.mktemp("both"), 5, frames=5, stereo=True)


@pytest.mark.parametrize(
    ("cameras", "expected"),
    [
        ([], droid.ROLES),
        (["all"], [*droid.ROLES, *RIGHT_EYES]),
        (["none"], []),
        (["ext2", "wrist_right"], ["ext2", "wrist_right"]),
        (["Ext1_left"], ["ext1"]),
    ],
)
def test_each_name_gives_its_own_eye(both, cameras, expected):
    found = pictures(offlinekit.open(both, cameras=cameras))
    assert sorted(found) == sorted(expected)
    for name, images in found.items():
        assert (images.shape, images.dtype) == ((5, 48, 64, 3), np.uint8)
        assert droid.eye_of(images[0]) == name
        assert droid.frame_numbers(images) == [0, 1, 2, 3, 4]
        red, _, blue = images[:, -8:].mean(axis=(0, 1, 2))
        assert red > blue + 100


@pytest.mark.parametrize("ending", ["-stereo.mp4", ".mp4"])
def test_stereo_is_split_before_it_is_resized(tmp_path, ending):
    droid.write_episode(tmp_path, 3)
    path = tmp_path / "recordings" / "MP4" / f"{droid.SERIALS[0]}{ending}"
    droid.write_video(path, 3, size=(128, 72), stereo=True, crf=0)
    found = pictures(offlinekit.open(tmp_path, cameras="all", image_size=(16, 12)))
    assert found["wrist"].shape == found["wrist_right"].shape == (3, 12, 16, 3)
    # The middle band is 20 in the left eye and 60 in the right, up to the seam.
    np.testing.assert_allclose(found["wrist"][:, 6], 20, atol=3)
    np.testing.assert_allclose(found["wrist_right"][:, 6], 60, atol=3)


@pytest.mark.parametrize("frames", [9, [10, 9, 10], [11, 10, 9]])
def test_a_video_one_frame_short_ends_the_episode_a_row_early(tmp_path, run, frames):
    droid.write_episode(tmp_path / "one", 10, frames=frames)
    assert "one frame short" in run("convert", "one", "-o", "out.hdf5").stderr
    arrays, stored = assert_canonical("out.hdf5"), pictures(offlinekit.open("out.hdf5"))
    assert arrays[JOINTS][:, 0].tolist() == list(range(9))
    for role in droid.ROLES:
        assert droid.frame_numbers(stored[role]) == list(range(9))
    assert arrays[f"episodes/final/{JOINTS}"][:, 0].tolist() == [9]
    assert arrays[f"episodes/has_final/{JOINTS}"].all()


def test_dropping_pictures_changes_no_row_and_decodes_nothing(tmp_path, monkeypatch):
    droid.write_episode(tmp_path, 10, frames=9)
    whole = offlinekit.load(tmp_path)
    monkeypatch.delattr(video, "Decoder")
    dropped = offlinekit.load(tmp_path, drop=IMAGES, on_error="skip")
    assert not any("images" in path for path in dropped)
    for path in dropped.keys() - {"has_next"}:
        np.testing.assert_array_equal(dropped[path], whole[path])
    assert offlinekit.open(tmp_path, cameras="none").steps == 10


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: droid.write_video(path, 7), "7 frames for 10 rows"),
        (lambda path: droid.write_video(path, 12), "12 frames for 10 rows"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "cannot be read"),
        (lambda path: path.write_bytes(b""), "cannot be read"),
    ],
)
def test_a_bad_video_matters_only_if_it_is_read(tmp_path, spoil, message):
    spoil(droid.write_episode(tmp_path, 10, frames=10) / WRIST_VIDEO)
    with pytest.raises(DataError, match=f"{droid.SERIALS[0]}.mp4.*{message}"):
        offlinekit.open(tmp_path)
    assert offlinekit.open(tmp_path, cameras="ext1").steps == 10
    assert offlinekit.open(tmp_path, drop=f"{IMAGES}/wrist").steps == 10


@pytest.mark.warns("skipped-episodes")
def test_damage_inside_a_video_is_found_in_time_to_skip_it(tmp_path):
    for seed in range(2):
        folder = droid.write_episode(droid.episode_folder(tmp_path, seed), 20, frames=20)
    data = (folder / WRIST_VIDEO).read_bytes()
    end = data.rindex(b"moov") - 4
    (folder / WRIST_VIDEO).write_bytes(data[: end - 300] + b"\xff" * 300 + data[end:])
    with pytest.raises(DataError, match=f"{droid.SERIALS[0]}.mp4"):
        offlinekit.load(tmp_path)
    assert offlinekit.open(tmp_path, on_error="skip").columns["source_episode"].tolist() == [0]


@pytest.mark.warns("skipped-episodes")
def test_frames_that_the_scan_resized_are_not_decoded_again(tmp_path, monkeypatch):
    # Enough episodes for the scan to use several processes. The last is damaged.
    for seed in range(6):
        folder = droid.write_episode(droid.episode_folder(tmp_path, seed), 20, frames=20 - seed % 2)
    data = (folder / WRIST_VIDEO).read_bytes()
    end = data.rindex(b"moov") - 4
    (folder / WRIST_VIDEO).write_bytes(data[: end - 300] + b"\xff" * 300 + data[end:])
    expected = pictures(offlinekit.open(tmp_path, image_size=(16, 24), limit=5))
    with runner.running(jobs=2):
        dataset = offlinekit.open(tmp_path, image_size=(16, 24), on_error="skip")
    (skipped,) = dataset.manifest.sources[0].skipped
    assert f"{droid.SERIALS[0]}.mp4" in skipped["reason"]
    np.testing.assert_equal(pictures(pickle.loads(pickle.dumps(dataset))), expected)
    monkeypatch.delattr(video, "Decoder")
    np.testing.assert_equal(pictures(dataset), expected)


@pytest.mark.parametrize("room", [0, 5000, 10_000])
def test_frames_for_which_there_is_no_room_are_decoded_again(tmp_path, monkeypatch, room):
    droid.write_episode(tmp_path, 4, frames=4)
    monkeypatch.setattr(decoded, "MOST_BYTES", room)
    dataset = offlinekit.open(tmp_path, image_size=(16, 24), on_error="skip")
    expected = pictures(offlinekit.open(tmp_path, image_size=(16, 24)))
    np.testing.assert_equal(pictures(dataset), expected)


def test_timestamps_are_optional_but_must_not_contradict_the_pairing(tmp_path):
    droid.write_episode(tmp_path, 5, frames=4)
    times = tmp_path / f"recordings/MP4/{droid.SERIALS[0]}_timestamps.json"
    rows = (droid.START_MS + 70 * np.arange(5)).tolist()
    clock = offlinekit.open(tmp_path)["infos/timestamp/cameras/wrist_frame_received"]
    assert clock[:].tolist() == rows[:4]
    times.write_text(json.dumps(rows[:4]))
    assert offlinekit.open(tmp_path).steps == 4
    times.write_text(json.dumps(rows[1:]))
    with pytest.raises(DataError, match="frame 0 belongs to row 1"):
        offlinekit.open(tmp_path)


@pytest.mark.warns("skipped-episodes")
def test_pictures_that_most_episodes_lack_are_read_only_on_request(tmp_path):
    for seed, frames in enumerate([None, 3, None]):
        droid.write_episode(droid.episode_folder(tmp_path, seed), 3, frames=frames)
    with pytest.raises(DataError, match=r'cameras="none".*cameras="wrist,ext1,ext2"'):
        offlinekit.open(tmp_path)
    assert offlinekit.open(tmp_path, cameras="none").episodes == 3
    for options in ({"cameras": "wrist"}, {"image_size": 16}):
        dataset = offlinekit.open(tmp_path, **options)
        assert dataset.columns["source_episode"].tolist() == [1]
        assert len(dataset.manifest.sources[0].skipped) == 2


def test_videos_of_different_sizes_need_one_size(tmp_path):
    for seed, size in enumerate([(64, 48), (32, 32)]):
        droid.write_episode(droid.episode_folder(tmp_path, seed), 2, frames=2, size=size)
    with pytest.raises(DataError, match=r"shape \(32, 32, 3\)"):
        offlinekit.open(tmp_path)
    images = offlinekit.open(tmp_path, image_size=(24, 18))[f"{IMAGES}/ext1"]
    assert images.shape == (4, 18, 24, 3)
    assert droid.frame_numbers(images) == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cameras": "hand"}, UsageError, "wrist, ext1 and ext2"),
        ({"cameras": "all,wrist"}, UsageError, "alone"),
        ({"cameras": "none", "image_size": 8}, UsageError, "nothing to resize"),
        ({"cameras": "ext3"}, DataError, "no episode has pictures of ext3"),
        ({"cameras": "wrist_right"}, DataError, "stereo"),
    ],
)
def test_what_cannot_be_given_is_refused(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        offlinekit.open(droid.write_episode(tmp_path, 2, frames=2), **options)


def test_pyav_is_needed_only_for_pictures(both, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(OfflinekitError, match=r"(?s)\[video\].*cameras.*none"):
        offlinekit.open(both, on_error="skip")
    assert offlinekit.open(both, cameras="none").steps == 5


@pytest.mark.warns("droid-skewed-rotations")
def test_the_copy_with_pictures_reads_like_the_original(tmp_path, caplog):
    path = droid.write_im128(tmp_path, 6, idle=[0, 1])
    dataset = offlinekit.open(path, cameras="all", image_size=(16, 24))
    assert dataset["actions/gripper_position"][:].tolist() == [2.5, 3.5, 4.5, 5.5]
    assert dataset["infos/camera/extrinsics/ext2_left"][:, 0, 0].tolist() == [2] * 4
    found = pictures(dataset)
    assert len(found) == 6
    for name, images in found.items():
        assert images.shape == (4, 24, 16, 3)
        assert (droid.eye_of(images[0]), droid.frame_numbers(images)) == (name, [2, 3, 4, 5])
    stored = pictures(offlinekit.open(path))["ext1"]
    np.testing.assert_array_equal(stored[0], droid.picture(2, 2, (32, 32)))
    assert "abs_rot_6d with the Euler angles in the wrong order" in caplog.text


@pytest.mark.warns("droid-skewed-rotations")
def test_the_copy_is_read_only_where_the_original_will_not_do(tmp_path, caplog):
    caplog.set_level("INFO", "offlinekit")
    droid.write_episode(tmp_path, 6)
    droid.write_im128(tmp_path, 6, idle=[0])
    assert offlinekit.open(tmp_path).lengths.tolist() == [6]
    assert "files have pictures" in caplog.text
    assert offlinekit.open(tmp_path, cameras="wrist").lengths.tolist() == [5]
    droid.write_episode(tmp_path, 6, frames=6)
    assert offlinekit.open(tmp_path, cameras="wrist").lengths.tolist() == [6]
    (tmp_path / "trajectory.h5").unlink()
    assert offlinekit.open(tmp_path).lengths.tolist() == [5]


def test_the_bytes_do_not_depend_on_the_jobs(tmp_path, run):
    droid.write_tree(tmp_path / "tree", 5, 12, frames=11)
    for jobs in (1, 4):
        run("convert", "tree", "-o", f"{jobs}.hdf5", "--jobs", jobs, "--image-size", "320x240")
    assert (tmp_path / "1.hdf5").read_bytes() == (tmp_path / "4.hdf5").read_bytes()


def test_a_size_without_pictures_is_not_refused(tmp_path, caplog):
    caplog.set_level("INFO", "offlinekit")
    assert offlinekit.open(droid.write_episode(tmp_path, 2), image_size=128).steps == 2
    assert "resizes nothing" in caplog.text
    with pytest.raises(DataError, match="no episode has pictures of any camera"):
        offlinekit.open(tmp_path, cameras="all")


def test_videos_stay_encoded_unless_pixels_are_asked_for(tmp_path, run):
    droid.write_episode(tmp_path / "in", 6, frames=5)
    run("convert", "in", "-o", "pixels.hdf5", "--image-codec", "pixels")
    run("convert", "in", "-o", "copied.hdf5")
    run("mask", "copied.hdf5", "-o", "thin.hdf5", "--name", "early", "--first", "9", "--thin")
    pixels, thin = offlinekit.open("pixels.hdf5"), offlinekit.open("thin.hdf5")
    assert (pixels[f"{IMAGES}/wrist"].encoding, thin[f"{IMAGES}/wrist"].encoding) == (None, "h264")
    path = f"{IMAGES}/wrist"
    for to in ("minari", "robomimic"):
        offlinekit.export(offlinekit.edit(thin, keep=[path, "actions/joint_position"]), to, to=to)
        np.testing.assert_array_equal(offlinekit.open(to)[path][:], pixels[path][:])
