import json
import os
import pickle
import shutil
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import offlinekit
from offlinekit.storage.inputs import Descriptor
from offlinekit.training import Windows
from tests.support.data import GOLDEN, counting, rollouts, write_hdf5
from tests.support.processes import command
from tests.support.rules import assert_canonical

EXPERT = GOLDEN / "expert.hdf5"


def inodes(folder):
    return [path.stat().st_ino for path in sorted(Path(folder).glob("shard-*"))]


def kept(before, folder):
    return [old == new for old, new in zip(before, inodes(folder), strict=False)]


def test_shards_are_whole_files_and_join_to_the_same_bytes(run):
    run("convert", EXPERT, "-o", "shards", "--shard-size", "100steps")
    index = json.loads(Path("shards/index.json").read_text())
    steps = [
        len(assert_canonical(f"shards/{shard['name']}")["rewards"]) for shard in index["shards"]
    ]
    assert len(steps) > 2 and sum(steps) == 342 and os.listdir() == ["shards"]
    run("convert", "shards", "-o", "joined.hdf5")
    run("convert", EXPERT, "-o", "direct.hdf5")
    assert Path("joined.hdf5").read_bytes() == Path("direct.hdf5").read_bytes()
    assert offlinekit.stats("shards") == offlinekit.stats("direct.hdf5")
    np.testing.assert_equal(
        Windows("shards", seq_length=3)[49], Windows("direct.hdf5", seq_length=3)[49]
    )
    run("check", "shards")


def test_more_shards_than_may_be_open_at_once(tmp_path):
    offlinekit.save(
        write_hdf5(tmp_path / "in.hdf5", counting(100, range(100))),
        tmp_path / "shards",
        shard_size="1steps",
    )
    result = command("convert", "shards", "-o", "joined.hdf5", cwd=tmp_path, limits={"NOFILE": 64})
    assert result.returncode == 0, result.stderr
    assert offlinekit.load(tmp_path / "joined.hdf5")["rewards"].tolist() == list(range(100))


def edit_a_value(path):
    with h5py.File(path, "r+") as file:
        file["rewards"][0] += 1


def swap_for_the_first(path):
    path.write_bytes(path.with_stem("shard-00000").read_bytes())


def edit_a_value_unseen(path):
    """As a bad disk does, which changes neither the size nor the time."""
    before = path.stat()
    edit_a_value(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("spoil", [Path.unlink, swap_for_the_first, edit_a_value_unseen])
def test_a_missing_or_changed_shard_is_refused_by_name_and_redone(run, spoil):
    arguments = ["convert", EXPERT, "-o", "shards", "--shard-size", "150steps"]
    run(*arguments)
    spoil(Path("shards/shard-00001.hdf5"))
    assert "shards/shard-00001.hdf5: " in run("info", "shards", status=1).stderr
    assert "shards/shard-00001.hdf5: " in run("check", "shards", status=1).stdout
    assert "keeping 1 of 2 shards" in run(*arguments, "--resume").stderr
    np.testing.assert_equal(
        offlinekit.load("shards")["rewards"], offlinekit.load(EXPERT)["rewards"]
    )


def test_resume_redoes_what_changed_inputs_or_options_touch(run):
    Path("logs").mkdir()
    for number in range(3):
        np.savez(f"logs/{number}.npz", **rollouts([5], seed=number))
    arguments = ["convert", "logs", "-o", "shards", "--shard-size", "5steps", "--resume"]
    run(*arguments)
    before = inodes("shards")
    np.savez("logs/1.npz", **rollouts([5], seed=9))
    np.savez("logs/3.npz", **rollouts([5], seed=3))
    assert "keeping 2 of 4" in run(*arguments).stderr and kept(before, "shards") == [
        True,
        False,
        True,
    ]
    np.testing.assert_equal(offlinekit.load("shards"), offlinekit.load("logs"))
    assert "keeping 0 of 4" in run(*arguments, "--drop", "actions").stderr
    assert "actions" not in offlinekit.open("shards")


def test_after_a_stage_any_changed_input_redoes_every_shard(run):
    Path("logs").mkdir()
    for number in range(3):
        np.savez(f"logs/{number}.npz", **rollouts([5], seed=number))
    arguments = [
        "derive",
        "logs",
        "--sample-weights",
        "return",
        "-o",
        "shards",
        "--shard-size",
        "5steps",
        "--resume",
    ]
    run(*arguments)
    assert "keeping 3 of 3" in run(*arguments).stderr
    np.savez("logs/1.npz", **rollouts([5], seed=9))
    assert "keeping 0 of 3" in run(*arguments).stderr


def test_a_failed_run_keeps_its_shards_but_does_not_take_the_name(run):
    arrays = counting(3000, [999, 1999, 2999]) | {"actions": np.arange(3000.0)}
    with h5py.File(write_hdf5("in.hdf5", arrays, compression="gzip"), "r+") as file:
        del file["actions"]
        file.create_dataset("actions", data=arrays["actions"], chunks=(1000,), compression="gzip")
        file["actions"].id.write_direct_chunk((2000,), b"damaged")
    run("convert", "in.hdf5", "-o", "shards", "--shard-size", "1000steps", "--jobs", 1, status=1)
    assert not Path("shards").exists() and len(list(Path("shards.unfinished").glob("*.hdf5"))) == 2


def test_a_folder_of_something_else_is_never_replaced(run):
    run("convert", EXPERT, "-o", "shards", "--resume")
    Path("shards/notes.txt").write_text("mine")
    assert (
        "is not a folder of shards"
        in run("convert", EXPERT, "-o", "shards", "--resume", status=1).stderr
    )
    Path("shards/notes.txt").unlink()
    assert "holds an input" in run("convert", "shards", "-o", "shards", "--resume", status=1).stderr


@pytest.fixture
def many_shards(run):
    write_hdf5("in.hdf5", rollouts([3] * 40) | {"metadata/robot": "arm"})
    run("mask", "in.hdf5", "--name", "odd", "--episodes", "1::2", "-o", "masked.hdf5")
    run("convert", "masked.hdf5", "-o", "shards", "--shard-size", "6steps")
    # A copy that is made in the order of the names has shards that are newer than its index.
    os.utime("shards/index.json", (time.time() - 60,) * 2)
    return offlinekit.open("masked.hdf5")


def test_a_large_folder_opens_only_the_shards_that_are_read(many_shards, monkeypatch):
    opened, start = set(), Descriptor.__init__
    monkeypatch.setattr(Descriptor, "__init__", lambda d, at: opened.add(at.stem) or start(d, at))
    dataset = offlinekit.open("shards")
    for name in ("lengths", "columns", "episode_masks", "metadata"):
        np.testing.assert_equal(getattr(dataset, name), getattr(many_shards, name))
    np.testing.assert_equal(dataset["actions"][[119, 60]], many_shards["actions"][[119, 60]])
    assert opened == {"index", "shard-00000", "shard-00010", "shard-00019"}
    np.testing.assert_equal(
        offlinekit.load(pickle.loads(pickle.dumps(dataset))), offlinekit.load(many_shards)
    )


@pytest.mark.parametrize("path", ["observations", "rewards", "terminals"])
def test_many_shards_are_mapped_with_few_files_open(many_shards, path):
    before = len(os.listdir("/dev/fd"))
    mapped = offlinekit.open("shards")[path].memory_mapped()
    for field in (mapped, mapped, pickle.loads(pickle.dumps(mapped))):
        for rows in np.random.default_rng(0).integers(120, size=(5, 40)):
            np.testing.assert_array_equal(field.take(rows), many_shards[path][rows], strict=True)
    assert len(os.listdir("/dev/fd")) <= before + 16


def test_mapped_shards_are_checked(many_shards):
    edit_a_value("shards/shard-00019.hdf5")
    mapped = offlinekit.open("shards")["rewards"].memory_mapped()
    mapped.take(np.arange(114))
    with pytest.raises(offlinekit.DataError, match="no longer matches"):
        mapped.take(np.array([3, 119]))


def test_two_shards_of_one_size_are_not_taken_for_each_other(many_shards):
    first, second = Path("shards/shard-00007.hdf5"), Path("shards/shard-00009.hdf5")
    assert first.stat().st_size == second.stat().st_size
    second.write_bytes(first.read_bytes())
    with pytest.raises(offlinekit.DataError, match=r"00009\.hdf5: this shard has changed"):
        offlinekit.load("shards")


def test_a_changed_shard_of_an_old_folder_is_refused(tmp_path):
    folder = shutil.copytree(GOLDEN.parent / "fixtures/v1/shards", tmp_path / "old")
    edit_a_value(folder / "shard-00001.hdf5")
    with pytest.raises(offlinekit.DataError, match="this shard has changed"):
        offlinekit.load(folder)


@pytest.mark.parametrize("shard_size", ["6steps", "9steps"])
def test_a_shard_holds_only_its_own_sources(tmp_path, shard_size):
    logs = [rollouts([3, 3], seed=run) | {"metadata/run": run} for run in range(5)]
    whole = offlinekit.mix(*map(offlinekit.from_arrays, logs), balance=True)
    offlinekit.save(whole, tmp_path / "shards", shard_size=shard_size)
    last = offlinekit.open(max((tmp_path / "shards").glob("shard-*")))
    assert (len(last.manifest.sources), last.metadata) == (1, {"run": 4})
    for name, dataset in (("direct", whole), ("joined", tmp_path / "shards")):
        offlinekit.save(dataset, tmp_path / name)
    assert (tmp_path / "joined").read_bytes() == (tmp_path / "direct").read_bytes()


def test_a_shard_holds_only_its_own_stretch_of_video(tmp_path):
    scene = np.random.default_rng(0).integers(255, size=(32, 272, 3), dtype=np.uint8)
    frames = np.stack([scene[:, step : step + 32] for step in range(240)])
    episode = offlinekit.from_episodes([{"observations/camera": frames}])
    offlinekit.save(episode, tmp_path / "video", image_codec="h264")
    pieces = offlinekit.select(tmp_path / "video", where_step="step % 40 < 35")
    offlinekit.save(pieces, tmp_path / "shards", shard_size="35steps")
    shards = sorted((tmp_path / "shards").glob("shard-*"))
    sizes = []
    for path in (tmp_path / "video", *shards):
        with h5py.File(path) as file:
            sizes.append(len(file["observations/camera/data"]))
    assert len(shards) == 6 and sum(sizes[1:]) < 2 * sizes[0]
    np.testing.assert_equal(offlinekit.load(tmp_path / "shards"), offlinekit.load(pieces))


def test_a_folder_without_the_episode_index_opens_from_its_shards(many_shards):
    Path("shards/index.h5").unlink()
    offlinekit.save("shards", "joined.hdf5")
    assert Path("joined.hdf5").read_bytes() == Path("masked.hdf5").read_bytes()


def test_a_shard_that_changed_unseen_is_refused_when_it_is_read(many_shards):
    edit_a_value("shards/shard-00019.hdf5")
    dataset = offlinekit.open("shards")
    with pytest.raises(offlinekit.DataError, match=r"shard-00019\.hdf5: rewards no longer"):
        dataset["rewards"][:]


@pytest.mark.parametrize("options", [["--thin"], ["--image-codec", "png"]])
def test_many_shards_that_are_thin_or_encoded(run, options):
    frames = np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
    write_hdf5("in.hdf5", rollouts([3] * 20) | {"infos/camera": frames})
    run("convert", "in.hdf5", "-o", "whole", "--shard-size", "3steps")
    run("select", "whole", "--last", 2, "-o", "cut", "--shard-size", "2steps", *options)
    expected = frames.reshape(20, 3, 8, 8, 3)[:, 1:].reshape(40, 8, 8, 3)
    np.testing.assert_array_equal(offlinekit.open("cut")["infos/camera"][:], expected)
    assert (
        "keeping 20 of 20"
        in run(
            "select",
            "whole",
            "--last",
            2,
            "-o",
            "cut",
            "--shard-size",
            "2steps",
            *options,
            "--resume",
        ).stderr
    )
    run("check", "cut")
