"""Damaged datasets give one clear error, and oddly saved ones the usual result."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import offlinekit
from offlinekit import DataError


def assert_same(arrays, expected):
    assert arrays.keys() == expected.keys()
    for path, values in expected.items():
        assert_array_equal(arrays[path], values, path, strict=True)


def change_metadata(folder, **values):
    file = folder / "data/metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.mark.warns("skipped-episodes")
def test_an_episode_without_its_last_observation(create, storage, run):
    short = {"observations": np.zeros((3, 1), np.float32)}
    folder = create({"steps": 2}, short, {"steps": 4}, data_format=storage)
    message = run("convert", folder, "-o", "out.hdf5", status=1).stderr
    assert "1 has 3 observations for 3 steps; Minari stores one more" in message
    assert "--on-error skip" in message
    run("convert", folder, "-o", "out.hdf5", "--on-error", "skip")
    dataset = offlinekit.open("out.hdf5")
    assert dataset.lengths.tolist() == [2, 4]
    assert dataset.columns["source_episode"].tolist() == [0, 2]
    assert len(dataset.manifest.sources[0].skipped) == 1


def test_one_action_too_many(create):
    with pytest.raises(DataError, match="episode_0 has 4 actions for 3 steps"):
        offlinekit.open(create({"actions": np.zeros((4, 1))}))


@pytest.mark.parametrize("gone", [1, 2])
@pytest.mark.warns("skipped-episodes")
def test_a_missing_episode(create, storage, gone):
    folder = create({}, {}, {}, data_format=storage)
    if storage == "hdf5":
        with h5py.File(folder / "data/main_data.hdf5", "a") as file:
            del file[f"episode_{gone}"]
    else:
        shutil.rmtree(folder / "data" / str(gone))
    with pytest.raises(DataError, match=f"episode.{gone} is missing"):
        offlinekit.open(folder)
    kept = offlinekit.open(folder, on_error="skip").columns["source_episode"]
    assert kept.tolist() == [0, 3 - gone]


@pytest.mark.parametrize("member", ["observations", "actions", "rewards", "truncations"])
def test_a_missing_member(create, member):
    folder = create({})
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        del file["episode_0"][member]
    with pytest.raises(DataError, match=f"episode_0 has no {member}"):
        offlinekit.open(folder)


@pytest.mark.warns("uncounted-episodes")
def test_episodes_beyond_the_stated_count_are_read(create, caplog):
    folder = create({}, {})
    change_metadata(folder, total_episodes=1)
    assert offlinekit.open(folder).episodes == 2
    assert "counts 1 episode, but there are more" in caplog.text


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"total_episodes": 10**15}, "there should be 1,000,000,000,000,000 episodes"),
        ({"data_format": "zarr"}, "data_format is 'zarr'"),
        ({"action_space": "{"}, "action_space: line 1"),
        ({"action_space": "[]"}, "action_space is not a space"),
        ({"action_space": '{"type": "Box", "shape": [1], "low": "a"}'}, "is not a space"),
        ({"action_space": '{"type": "Tuple", "subspaces": [' * 5000}, "action_space"),
    ],
)
def test_bad_metadata(recorded, values, message):
    folder = recorded("0.5.3/hdf5-v0")
    change_metadata(folder, **values)
    with pytest.raises(DataError, match=rf"metadata\.json.*{message}"):
        offlinekit.open(folder)


@pytest.mark.parametrize(
    ("name", "file"), [("hdf5-v0", "main_data.hdf5"), ("arrow-v0", "metadata.json")]
)
def test_a_missing_file(recorded, name, file):
    folder = recorded(f"0.5.3/{name}")
    (folder / "data" / file).unlink()
    with pytest.raises(DataError, match=f"{file} is missing"):
        offlinekit.open(folder)


def test_a_pointer_in_place_of_the_data(recorded):
    folder = recorded("0.5.3/hdf5-v0")
    (folder / "data/main_data.hdf5").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(DataError, match="git lfs pull"):
        offlinekit.open(folder)


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize(("byte", "cause"), [(7, "is not a JPEG file"), (0, "is empty")])
@pytest.mark.warns("skipped-episodes")
def test_a_damaged_frame(recorded, row, byte, cause):
    folder = recorded("0.5.3/hdf5-v0")
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        frames = file["episode_1/observations/camera"]
        frames[row] = np.full_like(frames[row], byte)
    with pytest.raises(DataError, match=f"episode_1/observations/camera: frame {row} {cause}"):
        offlinekit.load(folder)
    assert offlinekit.open(folder, on_error="skip").lengths.tolist() == [3]


def test_every_file_cut_short(recorded, storage):
    folder = recorded(f"0.5.3/{storage}-v0")
    for file in sorted(path for path in folder.rglob("*") if path.is_file()):
        whole = file.read_bytes()
        for size in (0, 9, len(whole) // 2, len(whole) - 1):
            file.write_bytes(whole[:size])
            with pytest.raises(DataError, match=folder.name):
                offlinekit.load(folder)
        file.write_bytes(whole)


def test_damaged_structure_is_an_error_or_leaves_the_steps_in_place(recorded, storage):
    folder = recorded(f"0.5.3/{storage}-v0")
    file = next(folder.glob("data/main_data.hdf5" if storage == "hdf5" else "data/0/part-0.*"))
    whole, refused = file.read_bytes(), 0
    for at in np.random.default_rng(0).integers(0, min(len(whole), 8000) - 16, 40):
        file.write_bytes(whole[:at] + b"\xff" * 16 + whole[at + 16 :])
        try:
            with offlinekit.open(folder) as dataset:
                assert {len(values) for values in offlinekit.load(dataset).values()} == {5}
        except DataError:
            refused += 1
    assert refused


def test_no_two_threads_read_one_parquet_file_at_once(recorded, monkeypatch):
    monkeypatch.setattr("offlinekit.formats.assemble.episodic._KEPT_BYTES", 0)
    dataset = offlinekit.open(recorded("0.5.3/parquet-v0"))
    dataset["rewards"].read(0, 1)  # Now the threads share its first episode.
    inside, most, read = [], [], pq.ParquetFile.read_row_group

    def slowly(file, *arguments, **options):
        inside.append(file)
        most.append(len(inside))
        time.sleep(0.02)
        inside.pop()
        return read(file, *arguments, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", slowly)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda field: field.read(0, 1), dataset.fields.values()))
    assert max(most) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(recorded, storage, encoding, tmp_path):
    expected = offlinekit.load(recorded(f"0.5.3/{storage}-v0"))
    folder = recorded(f"0.5.3/{storage}-v0", tmp_path / "mes données 1")
    for file in [path for path in folder.rglob("*") if path.is_file()]:
        if file.suffix == ".json":
            text = json.dumps(json.loads(file.read_text()), indent=1)
            file.write_text(text, encoding, newline="\r\n")
        file.with_name(f"._{file.name}").write_bytes(b"left by macOS")
        file.rename(file.with_suffix(file.suffix.upper()))
    assert_same(offlinekit.load(folder), expected)


def test_big_endian_half_precision_and_compressed_arrays(create):
    folder = create({})
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        for name, dtype in {"observations": ">f4", "actions": "f2", "terminations": ">f8"}.items():
            values = file["episode_0"].pop(name)[:].astype(dtype)
            file["episode_0"].create_dataset(name, data=values, compression="lzf")
    arrays = offlinekit.load(folder)
    assert_array_equal(arrays["next_observations"], np.float32([[1], [2], [3]]), strict=True)
    assert_array_equal(arrays["actions"], np.float16([[1], [2], [3]]), strict=True)
    assert arrays["terminals"].tolist() == [False, False, True]


def test_names_cannot_leave_their_group(create, tmp_path):
    episode = {"options": {"..": {"": 1}}, "infos": {"../../rewards": [1, 2, 3, 4]}}
    offlinekit.convert(create(episode, data_format="arrow"), tmp_path / "out.hdf5")
    dataset = offlinekit.open(tmp_path / "out.hdf5")
    assert dataset.paths("infos") == ["infos/..%2F..%2Frewards"]
    assert dataset.columns["attrs/options/%2E%2E/%"].tolist() == [1]


def test_options_for_flat_files_are_refused(recorded):
    with pytest.raises(DataError, match="does not apply to the minari format"):
        offlinekit.open(recorded("0.5.3/hdf5-v0"), axes="steps")


@pytest.mark.parametrize("link", ["hard", "soft"])
def test_a_group_that_holds_itself(create, link):
    folder = create({"infos": {"x": [1, 2, 3]}})
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        infos = file["episode_0/infos"]
        infos["again"] = infos if link == "hard" else h5py.SoftLink(infos.name)
    with pytest.raises(DataError, match="circle"):
        offlinekit.open(folder)


def test_an_array_that_declares_more_than_the_file_could_hold(create):
    folder = create({})
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        del file["episode_0/observations"]
        file["episode_0"].create_dataset("observations", (4, 10**12), "f4", chunks=(1, 100))
    with pytest.raises(DataError, match="observations declares 16,000,000,000,000 bytes"):
        offlinekit.open(folder)
