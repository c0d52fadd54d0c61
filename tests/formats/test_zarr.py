"""Replay buffers that the zarr library wrote, and our exports as it reads them."""

import json
import pickle
import shutil

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import offlinekit
from offlinekit import DataError
from offlinekit.formats.zarr import ZarrOptions, files_needed
from tests.support.data import GOLDEN
from tests.support.droid import frame_numbers, write_video
from tests.support.rules import assert_canonical
from tests.support.saving import warnings_in

ENDS = np.array([4, 10, 13])
RNG = np.random.default_rng(0)
DATA = {
    "action": RNG.random((13, 2), np.float32),
    "img": RNG.integers(1, 256, (13, 32, 32, 3), np.uint8),
    "state": RNG.random((13, 5)),
}


def write_buffer(path, data=DATA, ends=ENDS, version=2, **settings):
    root = zarr.create_group(path, zarr_format=version)
    for name, values in data.items():
        # A chunk may split the other axes too.
        chunks = (3, *(max(1, size // 2) for size in values.shape[1:]))
        root.create_array(f"data/{name}", data=values, **({"chunks": chunks} | settings))
    root.create_array("meta/episode_ends", data=ends, chunks=(99,))
    return path


def assert_holds(dataset, rows=slice(None)):
    assert set(dataset.fields) - {"terminals", "timeouts"} == {
        "actions",
        "observations/img",
        "observations/state",
    }
    for name, values in DATA.items():
        path = "actions" if name == "action" else f"observations/{name}"
        assert_array_equal(dataset[path][:], values[rows], strict=True)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("zipped", [None, ".", "a.zarr"])
def test_each_kind_of_store(tmp_path, caplog, version, zipped):
    path = write_buffer(tmp_path / "a.zarr", version=version)
    if zipped:
        path = shutil.make_archive(
            tmp_path / "a", "zip", path if zipped == "." else tmp_path, zipped
        )
    dataset = pickle.loads(pickle.dumps(offlinekit.open(path)))
    assert_holds(dataset)
    assert dataset.lengths.tolist() == [4, 6, 3] and not dataset.has_final().any()
    assert np.flatnonzero(dataset["timeouts"]).tolist() == [3, 9, 12]
    assert not warnings_in(caplog)


def test_sharded_arrays(tmp_path, caplog):
    data = {"action": DATA["action"], "state": DATA["action"]}
    path = write_buffer(tmp_path / "a", data, version=3, chunks=(2, 2), shards=(6, 2))
    assert_array_equal(offlinekit.open(path)["actions"][:], DATA["action"])
    assert not warnings_in(caplog)


# The settings that UMI's and diffusion_policy's own copies of these codecs store.
JPEG_XL = dict.fromkeys(("effort", "distance", "decodingspeed", "photometric", "planar")) | {
    **dict.fromkeys(("usecontainer", "index", "keeporientation")),
    "id": "imagecodecs_jpegxl",
    "level": 99,
    "lossless": False,
    "numthreads": 1,
}
JPEG_2000 = dict.fromkeys(("codecformat", "colorspace", "tile", "reversible", "bitspersample")) | {
    "id": "imagecodecs_jpeg2k",
    "level": 50,
    "resolutions": None,
    "numthreads": None,
    "verbose": 0,
}


@pytest.mark.parametrize(("codec", "name"), [(JPEG_XL, "jpegxl"), (JPEG_2000, "jpeg2k")])
def test_umi_frames_and_its_action_of_several_arrays(tmp_path, codec, name):
    import imagecodecs

    data = {"robot0_eef_pos": DATA["state"][:, :3], "robot0_gripper_width": DATA["state"][:, 3:4]}
    path = write_buffer(tmp_path / "umi", data | {"camera0_rgb": DATA["img"]}, chunks="auto")
    folder, expected = path / "data/camera0_rgb", []
    settings = {"chunks": [1, 32, 32, 3], "compressor": codec, "filters": None}
    (folder / ".zarray").write_text(
        json.dumps(json.loads((folder / ".zarray").read_text()) | settings)
    )
    for row, frame in enumerate(DATA["img"]):
        stored = getattr(imagecodecs, f"{name}_encode")(frame, level=50)
        (folder / f"{row}.0.0.0").write_bytes(stored)
        expected.append(getattr(imagecodecs, f"{name}_decode")(stored))
    assert not offlinekit.open(path).paths("actions")
    dataset = offlinekit.open(path, map={"actions": "robot0_eef_pos,robot0_gripper_width"})
    assert_array_equal(dataset["observations/camera0_rgb"][:], expected)
    assert_array_equal(dataset["actions"][:], DATA["state"][:, :4])
    assert len(dataset.paths("observations")) == 3

    zipped = shutil.make_archive(path, "zip", path)
    offlinekit.export(offlinekit.select(zipped, episodes="1:"), tmp_path / "out", to="zarr")
    assert (tmp_path / "out/data/camera0_rgb/2.0.0.0").read_bytes() == (
        folder / "6.0.0.0"
    ).read_bytes()
    assert_array_equal(zarr.open_array(tmp_path / "out/data/camera0_rgb")[:], expected[4:])
    flipped = offlinekit.edit(path, flip={"observations/camera0_rgb": "vertical"})
    offlinekit.export(flipped, tmp_path / "flipped", to="zarr")
    written = zarr.open_array(tmp_path / "flipped/data/camera0_rgb")
    assert_array_equal(written[:], np.flip(expected, axis=1))


def test_mapped_observations_leave_the_rest_as_infos(tmp_path):
    dataset = offlinekit.open(write_buffer(tmp_path / "a"), map={"observations": "state"})
    assert [*dataset.fields] == ["observations", "actions", "terminals", "timeouts", "infos/img"]


@pytest.mark.parametrize(
    "harm", [lambda file: file.unlink(), lambda file: file.write_bytes(file.read_bytes()[:99])]
)
@pytest.mark.warns("skipped-episodes")
def test_a_lost_or_damaged_chunk_is_named_and_its_episode_can_be_left_out(run, tmp_path, harm):
    harm(write_buffer(tmp_path / "a") / "data/img/2.0.1.0")
    is_lost = not (tmp_path / "a/data/img/2.0.1.0").exists()
    said = run("convert", "a", "-o", "out.hdf5", status=1).stderr
    assert "data/img/2.0.1.0" in said if is_lost else "data/img, rows 4 to 9" in said
    run("convert", "a", "-o", "out.hdf5", "--on-error", "skip")
    assert_holds(offlinekit.open("out.hdf5"), np.r_[0:4, 10:13])
    assert (
        "Warning" not in run("convert", "a", "-o", "out.hdf5", "--drop", "observations/img").stderr
    )


def test_chunks_that_zarr_left_out_for_being_zeros_are_read_on_request(tmp_path):
    state = np.where(np.arange(13)[:, None] < 6, 0, DATA["state"])
    path = write_buffer(tmp_path / "a", {"state": state}, config={"write_empty_chunks": False})
    with pytest.raises(DataError, match='missing_chunks="zeros"'):
        offlinekit.open(path)
    assert_array_equal(
        offlinekit.open(path, missing_chunks="zeros")["observations/state"][:], state
    )


def test_an_array_on_another_disk_is_read_through_its_link(tmp_path):
    path = write_buffer(tmp_path / "a")
    (path / "data/img").rename(tmp_path / "img")
    (path / "data/img").symlink_to(tmp_path / "img")
    (tmp_path / "img/again").symlink_to(path)
    assert_holds(offlinekit.open(path))


def test_a_real_robots_clock_is_no_observation_and_its_videos_are_cameras(tmp_path):
    extras = {"timestamp": 1.7e9 + np.arange(13) / 10, "stage": np.ones(13, int)}
    path = write_buffer(tmp_path / "replay_buffer.zarr", {"state": DATA["state"], **extras})
    for episode, frames in enumerate((12, 20, 5)):
        write_video(tmp_path / f"videos/{episode}/1.mp4", frames, rate=30)
    dataset = offlinekit.open(path)
    assert dataset.paths("infos") == ["infos/stage", "infos/timestamp"]
    assert dataset.manifest.sources[0].fps == 10
    # As in diffusion_policy, a video that ends early shows its last frame again.
    expected = [0, 3, 6, 9, 0, 3, 6, 9, 12, 15, 0, 3, 4]
    assert frame_numbers(dataset["observations/camera_1"][:]) == expected
    (tmp_path / "videos/1/1.mp4").unlink()
    with pytest.raises(DataError, match=r"videos/1/1\.mp4 is missing"):
        offlinekit.open(path)
    assert offlinekit.open(path, drop="observations/camera_1").steps == 13


def test_a_buffer_goes_back_under_its_own_keys(tmp_path):
    data = DATA | {"rewards": RNG.random(13), "robot0_demo_end_pose": RNG.random((13, 6))}
    source = zarr.open_group(write_buffer(tmp_path / "a", data))
    source.create_array("meta/bounds", data=np.arange(7.0))
    assert "infos/robot0_demo_end_pose" in offlinekit.open(tmp_path / "a")
    offlinekit.export(tmp_path / "a", tmp_path / "b", to="zarr")
    written = zarr.open_group(tmp_path / "b", mode="r")
    for group in ("data", "meta"):
        assert sorted(written[group].array_keys()) == sorted(source[group].array_keys())
        for key, values in source[group].arrays():
            assert_array_equal(written[group][key][:], values[:], strict=True)
    assert written["data/img"].compressors == source["data/img"].compressors


@pytest.mark.warns("zarr-unfinished-episode")
def test_ends_that_do_not_fit(tmp_path, caplog):
    assert_holds(offlinekit.open(write_buffer(tmp_path / "a", ends=ENDS[:2])), slice(10))
    assert "rows from 10 on" in warnings_in(caplog)
    with pytest.raises(DataError, match="episode 2 ends at row 20"):
        offlinekit.open(write_buffer(tmp_path / "b", ends=np.array([4, 10, 20])))
    with pytest.raises(DataError, match="not a running total"):
        offlinekit.open(write_buffer(tmp_path / "c", ends=np.array([4, 2, 13])))
    shutil.rmtree(tmp_path / "c/meta")
    with pytest.raises(DataError, match="no meta/episode_ends"):
        offlinekit.open(tmp_path / "c")
    (tmp_path / "a/data/img/.zarray").unlink()
    with pytest.raises(DataError, match="data/img has chunks but no"):
        offlinekit.open(tmp_path / "a")


def test_a_small_store_that_declares_terabytes_is_refused(tmp_path):
    path = write_buffer(tmp_path / "a", {"img": DATA["img"]}, ends=np.array([10**9]))
    described = path / "data/img/.zarray"
    described.write_text(
        json.dumps(json.loads(described.read_text()) | {"shape": [10**9, 32, 32, 3]})
    )
    with pytest.raises(DataError, match="far too many chunks"):
        offlinekit.open(path)


def test_pickled_chunks_are_never_loaded(tmp_path):
    described = write_buffer(tmp_path / "a") / "data/state/.zarray"
    settings = json.loads(described.read_text()) | {"filters": [{"id": "pickle", "protocol": 5}]}
    described.write_text(json.dumps(settings))
    with pytest.raises(DataError, match="state is stored as pickles"):
        offlinekit.open(tmp_path / "a")
    assert offlinekit.open(tmp_path / "a", drop="observations/state").steps == 13


def test_only_the_files_that_are_needed(tmp_path, caplog):
    source, copy = write_buffer(tmp_path / "a"), tmp_path / "b"

    class Remote:
        names = tuple(str(p.relative_to(source)) for p in source.rglob("*") if p.is_file())

        def fetch(self, names):
            for name in names:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / name, copy / name)
            return copy

    options = {"limit": 1, "drop": ("observations/img",)}
    Remote().fetch(files_needed(Remote(), ZarrOptions(**options)))
    assert not [*copy.glob("data/img/[0-9]*"), *copy.glob("data/*/[2-9]*")]
    assert_array_equal(offlinekit.open(copy, **options)["actions"][:], DATA["action"][:4])
    assert not warnings_in(caplog)


@pytest.mark.parametrize("name", ["out.zarr", "out.zarr.zip"])
def test_a_round_trip_through_the_canonical_file(tmp_path, caplog, name):
    zarr.open_group(write_buffer(tmp_path / "a")).create_array("meta/scene", data=ENDS * 2)
    offlinekit.convert(tmp_path / "a", tmp_path / "a.hdf5")
    for _ in range(2):  # The second replaces the first.
        offlinekit.export(tmp_path / "a.hdf5", path := tmp_path / name, to="zarr")
    root = zarr.open_group(zarr.storage.ZipStore(path) if path.is_file() else path, mode="r")
    assert root.metadata.zarr_format == 2 and sorted(root["data"]) == sorted(DATA)
    for key, values in DATA.items():
        assert_array_equal(root["data"][key][:], values, strict=True)
    assert_array_equal(root["meta/episode_ends"][:], ENDS, strict=True)
    assert_array_equal(root["meta/scene"][:], ENDS * 2)
    assert not warnings_in(caplog)


def test_an_export_says_what_it_cannot_hold(run):
    said = run("export", GOLDEN / "offline.hdf5", "--to", "zarr", "-o", "a").stderr
    assert "the last value of observations" in " ".join(said.split())
    source, again = offlinekit.open(GOLDEN / "offline.hdf5"), offlinekit.open("a")
    assert_array_equal(again["observations"][:], source["observations"][:], strict=True)
    for path in ("actions", "rewards", "terminals"):
        assert_array_equal(again[path][:], source[path][:], strict=True)
    assert_array_equal(again.lengths, source.lengths)


def test_fields_are_named_and_chosen(tmp_path):
    chosen = {
        "camera0_rgb": "observations/img",
        "state": "",
        "agent_pos": "observations/state[0:2]",
    }
    offlinekit.export(write_buffer(tmp_path / "a"), tmp_path / "b", to="zarr", field=chosen)
    data = zarr.open_group(tmp_path / "b")["data"]
    assert sorted(data) == ["action", "agent_pos", "camera0_rgb"]
    assert_array_equal(data["agent_pos"][:], DATA["state"][:, :2])


def test_real_push_t(real, tmp_path, caplog):
    dataset = offlinekit.open(path := real / "zarr/pusht.zarr")
    assert (dataset.episodes, dataset.steps) == (151, 24_644)
    data = zarr.open_group(path, mode="r")["data"]
    assert_array_equal(dataset["actions"][:], data["action"][:], strict=True)
    offlinekit.convert(path, tmp_path / "a.hdf5", limit=3)
    frames = assert_canonical(tmp_path / "a.hdf5")["observations/img"]
    assert_array_equal(frames, data["img"][: dataset.offsets[3]], strict=True)
    assert not warnings_in(caplog)


def test_a_backslash_in_a_name_makes_no_group(tmp_path):
    dataset = offlinekit.from_arrays({"obs": {"a\\b": np.arange(3.0)}, "act": np.ones((3, 2))})
    offlinekit.export(dataset, tmp_path / "out.zarr", to="zarr")
    assert zarr.open_group(tmp_path / "out.zarr")["data/a_b"][:].tolist() == [0, 1, 2]
