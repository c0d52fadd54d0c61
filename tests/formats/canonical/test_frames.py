"""Encoded frames: what is stored, that stages only copy them, and that damage is found."""

import logging
import pickle
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import offlinekit as ok
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField
from offlinekit.storage.media import video
from offlinekit.storage.media.pictures import recognised
from offlinekit.training import Windows
from tests.formats.canonical.conftest import footage
from tests.support.data import write_hdf5
from tests.support.droid import write_video
from tests.support.rules import assert_canonical, manifest_of, stored_files

RGB = "observations/rgb"
CODECS = ["jpeg", "png", "h264", "av1"]


def files_in(path, field=RGB):
    with h5py.File(path) as file:
        return stored_files(file[field])


def encodings(path):
    return {p: field.encoding for p, field in ok.open(path).fields.items() if field.kind == "image"}


def with_fields(**fields):
    dataset = ok.open("pixels.hdf5")
    return dataset.with_rows({f"infos/{name}": field for name, field in fields.items()})


def last_stage(path):
    return manifest_of(path)["history"][-1]


@pytest.mark.parametrize("codec", CODECS)
def test_frames_read_as_any_library_decodes_them(cameras, codec, run):
    run("convert", "pixels.hdf5", "--image-codec", codec, "-o", "a.hdf5")
    stored, read = assert_canonical("a.hdf5"), ok.load("a.hdf5")
    assert_array_equal(read[RGB], stored[RGB], strict=True)
    assert_array_equal(read[f"next_{RGB}"][[4, 5, 13, 19]], stored[f"episodes/final/{RGB}"])
    for path in (RGB, f"next_{RGB}"):
        errors = np.abs(read[path].astype(int) - cameras[path]).mean(axis=(1, 2, 3))
        assert errors.max() <= (0 if codec == "png" else 3)
    rows = [19, 3, 3, 5, 0, 12]
    assert_array_equal(pickle.loads(pickle.dumps(ok.open("a.hdf5")))[RGB][rows], read[RGB][rows])
    setting = {"jpeg": "jpeg:90", "h264": "h264:23", "av1": "av1:30"}.get(codec)
    assert last_stage("a.hdf5")["options"].get("image_codec") == setting
    assert ok.check("a.hdf5")["findings"] == ok.check("pixels.hdf5")["findings"]


@pytest.mark.parametrize("codec", CODECS)
def test_the_bytes_do_not_depend_on_the_number_of_cores(cameras, codec):
    for jobs in (1, 3):
        with ok.workers(jobs):
            ok.convert("pixels.hdf5", f"{jobs}.hdf5", image_codec=codec)
    assert Path("1.hdf5").read_bytes() == Path("3.hdf5").read_bytes()


CHAIN = [
    lambda data: ok.mask(data, split={"train": 0.5, "valid": 0.5}),
    lambda data: ok.select(data, episodes="0,2,3", first=5),
    lambda data: ok.mix(data, data),
    lambda data: ok.normalize(data),
    lambda data: ok.select(data, stride=2),
]


@pytest.mark.parametrize(
    ("codec", "shard_size"), [("jpeg", None), ("png", "6steps"), ("h264", None), ("av1", "6steps")]
)
def test_a_chain_of_stages_copies_frames(cameras, no_decoding, codec, shard_size):
    ok.convert("pixels.hdf5", "0", image_codec=codec, shard_size=shard_size)
    ok.convert("0", "decoded.hdf5", image_codec="pixels")
    expected = "decoded.hdf5"
    for number, stage in enumerate(CHAIN):
        with no_decoding():
            ok.save(stage(str(number)), str(number + 1), shard_size=shard_size)
        expected = stage(expected)
    assert encodings("5") == {RGB: codec}
    for path, values in ok.load(expected).items():
        assert_array_equal(ok.load("5")[path], values)
    assert_canonical("5/shard-00001.hdf5" if shard_size else "5")


def test_gzip_frames_are_not_inflated_and_keep_their_digest(cameras, no_decoding):
    with no_decoding():
        ok.save(ok.normalize(CHAIN[0]("pixels.hdf5")), "a.hdf5")
    assert_array_equal(assert_canonical("a.hdf5")[RGB], cameras[RGB])


def test_only_the_clips_in_use_are_kept_and_final_frames_share_them(cameras):
    ok.convert("pixels.hdf5", "a.hdf5", image_codec="h264")
    clips = files_in("a.hdf5")
    ok.save(ok.select("a.hdf5", episodes="2,3", first=3), "b.hdf5")
    assert files_in("b.hdf5") == clips[2:]
    with h5py.File("b.hdf5") as file:
        assert file[f"{RGB}/runs"][:].tolist() == [[0, 0, 3], [1, 0, 3]]
        assert file[f"episodes/final/{RGB}/runs"][:].tolist() == [[0, 3, 1], [1, 3, 1]]
        assert file[f"{RGB}/data"] == file[f"episodes/final/{RGB}/data"]


def test_frames_are_encoded_again_only_for_a_new_quality(cameras):
    ok.convert("pixels.hdf5", "a.hdf5", image_codec="jpeg:70")
    for codec, is_copy in [("jpeg", True), ("copy", True), ("JPEG:70", True), ("jpeg:20", False)]:
        ok.convert("a.hdf5", "b.hdf5", image_codec=codec)
        assert (files_in("b.hdf5") == files_in("a.hdf5")) == is_copy
        assert ok.open("b.hdf5")[RGB].description.lossy == ("jpeg:70" if is_copy else codec)


def test_the_quality_of_frames_is_known_without_the_history(cameras):
    ok.convert("pixels.hdf5", "a.hdf5", image_codec="jpeg:70")
    dataset = ok.edit("a.hdf5", rename={RGB: "observations/front"})
    blank = replace(dataset, manifest=replace(dataset.manifest, history=()))
    ok.save(blank, "b.hdf5", image_codec="jpeg:70")
    assert files_in("b.hdf5", "observations/front") == files_in("a.hdf5")


@pytest.mark.parametrize("codec", ["jpeg", "h264"])
def test_a_mixture_of_encodings_loses_nothing_unasked(cameras, codec, caplog):
    ok.convert("pixels.hdf5", "a.hdf5", image_codec=codec)
    mixture = ok.mix("a.hdf5", "pixels.hdf5")
    with caplog.at_level(logging.INFO):
        ok.save(mixture, "b.hdf5")
    assert "several encodings" in caplog.text
    assert_array_equal(assert_canonical("b.hdf5")[RGB], mixture[RGB][:])
    ok.save(mixture, "c.hdf5", image_codec=codec)
    assert files_in("c.hdf5") == files_in("a.hdf5") * 2


@pytest.mark.parametrize("codec", CODECS)
def test_measurements_are_never_made_lossy(cameras, codec):
    rng = np.random.default_rng(0)
    images = {
        "range": rng.integers(60_000, size=(20, 32, 32), dtype=np.uint16),
        "floats": rng.random((20, 32, 32, 3), np.float32),
        "wrist_depth": rng.integers(255, size=(20, 32, 32, 3), dtype=np.uint8),
        "planes": rng.integers(255, size=(20, 3, 32, 32), dtype=np.uint8),
    }
    dataset = with_fields(**{name: ArrayField(values) for name, values in images.items()})
    ok.save(dataset, "a.hdf5", image_codec=codec)
    for name, values in images.items():
        assert_array_equal(ok.open("a.hdf5")[f"infos/{name}"][:], values, strict=True)
    encoded = [path for path, encoding in encodings("a.hdf5").items() if encoding]
    assert encoded == [RGB, *(["infos/range", "infos/wrist_depth"] if codec == "png" else [])]


@pytest.mark.parametrize(
    ("codec", "shape"),
    [("av1", (9, 33, 3)), ("h264", (35, 9, 3)), ("jpeg", (33, 35, 1)), ("png", (33, 35, 1))],
)
def test_odd_sizes_and_grey(cameras, codec, shape):
    frames = footage(20, *shape[:2])[..., : shape[2]]
    ok.save(with_fields(odd=ArrayField(frames)), "a.hdf5", image_codec=codec)
    read = ok.open("a.hdf5")["infos/odd"]
    assert read.encoding == codec
    assert_array_equal(read[:], assert_canonical("a.hdf5")["infos/odd"], strict=True)
    assert np.abs(read[:].astype(int) - frames).mean() < 3


@pytest.mark.parametrize("options", [{"g": 7, "bf": 3}, {"codec": "mpeg4", "g": 12}], ids=str)
def test_a_video_that_arrives_encoded_is_copied(cameras, options, no_decoding):
    path = write_video(Path("camera.mp4"), 6, **options)
    camera = video.Frames(video.read_header(path, "camera"), 5)
    dataset = ok.open("pixels.hdf5", limit=1, drop=RGB).with_rows({"infos/camera": camera})
    ok.save(dataset, "decoded.hdf5", image_codec="pixels")
    assert encodings("decoded.hdf5")["infos/camera"] is None
    with no_decoding():
        ok.save(dataset, "copied.hdf5")
    assert files_in("copied.hdf5", "infos/camera") == [path.read_bytes()]
    rows = np.random.default_rng(0).integers(5, size=12)
    copied, decoded = (ok.open(f"{name}.hdf5")["infos/camera"] for name in ("copied", "decoded"))
    assert_array_equal(np.stack([copied[row] for row in rows]), decoded[rows])


@pytest.mark.parametrize("options", [{"g": 6, "bf": 3}, {"g": 2}], ids=str)
def test_a_video_of_many_episodes_is_cut_into_a_clip_for_each(cameras, options, no_decoding):
    path = write_video(Path("all.mp4"), 40, sc_threshold=0, **options)
    frames = views.take(video.Frames(video.read_header(path, "all"), 40), np.arange(13, 33))
    with no_decoding():
        ok.save(with_fields(camera=frames), "a.hdf5")
    assert_array_equal(assert_canonical("a.hdf5")["infos/camera"], frames[:])
    assert_array_equal(ok.open("a.hdf5")["infos/camera"][:], frames[:])
    clips = files_in("a.hdf5", "infos/camera")
    assert len(clips) == 4 and max(map(len, clips)) < path.stat().st_size


def test_pictures_and_bytes_that_arrive_so_stay_so(cameras):
    ok.convert("pixels.hdf5", "a.hdf5", image_codec="jpeg")
    files = files_in("a.hdf5")
    blobs = [bytes([255, row, 0]) for row in range(20)]
    dataset = with_fields(camera=recognised(np.array(files), "x"), blob=recognised(blobs, "x"))
    ok.save(dataset, "b.hdf5")
    ok.save(ok.select("b.hdf5", episodes="1:"), "c.hdf5")
    assert files_in("c.hdf5", "infos/camera") == files[5:]
    assert [bytes(row) for row in assert_canonical("c.hdf5")["infos/blob"]] == blobs[5:]
    blob = ok.open("c.hdf5")["infos/blob"]
    assert (blob.kind, blob[:].tolist()) == ("bytes", blobs[5:])
    assert ok.check("c.hdf5")["ok"]


@pytest.mark.parametrize("codec", ["jpeg", "av1"])
def test_samplers_and_exports_read_encoded_frames(cameras, codec):
    ok.convert("pixels.hdf5", "a.hdf5", image_codec=codec)
    ok.convert("a.hdf5", "b.hdf5", image_codec="pixels")
    for name in "ab":
        ok.export(f"{name}.hdf5", f"{name}-robomimic.hdf5", to="robomimic")
    assert Path("a-robomimic.hdf5").read_bytes() == Path("b-robomimic.hdf5").read_bytes()
    assert ok.diff("a.hdf5", "b.hdf5")["same"]
    first, second = (Windows(f"{name}.hdf5", frame_stack=3) for name in "ab")
    for index in (0, 7, 19):
        np.testing.assert_equal(first[index], second[index])


@pytest.mark.parametrize("codec", ["jpeg", "h264"])
def test_stats_and_diff_decode_only_what_they_must(cameras, codec, no_decoding):
    ok.convert("pixels.hdf5", "a.hdf5", image_codec=codec)
    ok.convert("a.hdf5", "shards", shard_size="6steps")
    with no_decoding():
        assert RGB not in ok.stats("a.hdf5")["fields"]
        assert ok.diff("a.hdf5", "shards")["same"]
    means = ok.stats("a.hdf5", frames=True)["fields"][RGB]["mean"]
    assert means == pytest.approx(ok.open("a.hdf5")[RGB][:].mean(axis=(0, 1, 2)))

    dataset, rows = ok.open("a.hdf5"), np.arange(20)
    rows[[9, 12]] = 10, 6
    other = dataset.with_rows({RGB: views.take(dataset[RGB], rows)})
    ok.save(other, "decoded.hdf5", image_codec="pixels")
    (entry,) = ok.diff(dataset, other)["differences"]
    assert (entry["first"]["index"][0], entry["largest"]["index"][0]) == (9, 12)
    assert [entry] == ok.diff(dataset, "decoded.hdf5")["differences"]


def test_a_video_agrees_with_the_clips_cut_from_it_undecoded(cameras, no_decoding):
    path = write_video(Path("all.mp4"), 40, sc_threshold=0, g=6, bf=3)
    whole = video.Frames(video.read_header(path, "all"), 40)
    dataset, shifted = (with_fields(camera=views.take(whole, np.arange(20) + n)) for n in (13, 14))
    ok.save(dataset, "a.hdf5")
    with no_decoding():
        assert ok.diff(dataset, "a.hdf5", keep="infos")["same"]
    assert not ok.diff(shifted, "a.hdf5", keep="infos")["same"]


def replace_member(name, change):
    def damage(group):
        values = change(group[name][:])
        del group[name]
        group[name] = values

    return damage


DAMAGE = {
    "offsets that rise": replace_member("offsets", lambda offsets: offsets[::-1]),
    "the member offsets": replace_member("offsets", lambda offsets: offsets / 1),
    "do not add up": replace_member("runs", lambda runs: runs + np.array([9, 0, 0])),
    "out of range": replace_member("runs", lambda runs: -runs),
    "where 1,006 are needed": replace_member("runs", lambda runs: runs + np.array([0, 1001, 0])),
    "sound encoding, shape and dtype": lambda group: group.attrs.pop("shape"),
    "needs one picture": lambda group: group.attrs.update(encoding="png"),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_broken_group_is_refused_and_found(cameras, words):
    ok.convert("pixels.hdf5", "a.hdf5", image_codec="h264")
    with h5py.File("a.hdf5", "r+") as file:
        DAMAGE[words](file[RGB])
    with pytest.raises(ok.DataError, match=f"a.hdf5.*{RGB}.*{words}"):
        ok.open("a.hdf5", accept_edits=True)[RGB][0]
    assert not ok.check("a.hdf5")["ok"]


@pytest.mark.parametrize("codec", ["jpeg", "av1"])
def test_a_changed_byte_is_found_and_not_hidden_by_a_copy(cameras, codec):
    ok.convert("pixels.hdf5", "a.hdf5", image_codec=codec)
    with h5py.File("a.hdf5", "r+") as file:
        file[f"{RGB}/data"][700] ^= 1
    assert f"{RGB}/data no longer matches" in str(ok.check("a.hdf5"))
    with pytest.raises(ok.DataError, match=f"{RGB}/data no longer matches"):
        ok.convert("a.hdf5", "b.hdf5")


@pytest.mark.parametrize("codec", ["webp", "png:3", "jpeg:0", "jpeg:", "av1:64", "h264:x"])
def test_a_bad_codec_is_refused_before_any_work(run, codec):
    result = run("convert", "none.hdf5", "--image-codec", codec, "-o", "a.hdf5", status=2)
    assert "--image-codec" in result.stderr


@pytest.mark.parametrize("dtype", ["S3", h5py.string_dtype("ascii")])
def test_bytes_that_come_late_stay_bytes(tmp_path, dtype):
    blobs = np.array([b"yes"] * 999 + [b"\xff\x01\x02"], dtype)
    arrays = {"observations": np.zeros((1000, 2)), "terminals": np.arange(1000) == 999}
    path = write_hdf5(tmp_path / "late.hdf5", arrays | {"infos/blob": blobs})
    assert ok.open(path)["infos/blob"][-2:].tolist() == [b"yes", b"\xff\x01\x02"]


def test_the_same_frames_always_give_the_same_clip(tmp_path):
    noise = np.random.default_rng(0).integers(0, 60, (8, 90, 150, 3))
    episode = {RGB: (noise + 9 * np.arange(8)[:, None, None, None]).astype(np.uint8)}
    ok.save(ok.from_episodes([episode] * 24), path := tmp_path / "clips.hdf5", image_codec="h264")
    assert len(set(files_in(path))) == 1
