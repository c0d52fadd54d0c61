"""`--resume` keeps the shards whose rows are the same, wherever they now come, and no others."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offlinekit
from offlinekit.storage.media.clips import Decoder
from tests.support.data import rollouts, write_hdf5
from tests.support.droid import write_episode

SHARDS = ["-o", "shards", "--shard-size", "10steps", "--resume"]


def add_logs(numbers, seed=0, **more):
    Path("logs").mkdir(exist_ok=True)
    for number in numbers:
        np.savez(f"logs/{number}.npz", **rollouts([5], seed=number + seed) | more)


def assert_holds(folder, dataset):
    """Joined, the shards have the very bytes of a file that is written afresh."""
    offlinekit.save(dataset, "fresh.hdf5")
    offlinekit.save(folder, "joined.hdf5")
    assert Path("joined.hdf5").read_bytes() == Path("fresh.hdf5").read_bytes()


@pytest.mark.parametrize(
    ("added", "kept"),
    [([90], "3 of 4"), ([5], "3 of 4"), ([25, 26], "3 of 4"), ([15], "2 of 4")],
)
@pytest.mark.parametrize(
    "stage", [["convert"], ["derive", "--returns-to-go"], ["edit", "--scale", "rewards=2"]]
)
def test_new_episodes_anywhere(run, stage, added, kept):
    add_logs([10, 20, 30, 40, 50, 60])
    run(*stage, "logs", *SHARDS)
    before = {path.stat().st_ino for path in Path("shards").glob("shard-*")}
    add_logs(added)
    assert f"keeping {kept} shards" in run(*stage, "logs", *SHARDS).stderr
    after = {path.stat().st_ino for path in Path("shards").glob("shard-*")}
    assert len(before & after) == int(kept[0])
    run(*stage, "logs", "-o", "expected.hdf5")
    run("convert", "shards", "-o", "joined.hdf5")
    assert Path("joined.hdf5").read_bytes() == Path("expected.hdf5").read_bytes()


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(-1, 2)), min_size=1, max_size=6))
def test_any_additions_changes_and_removals(tmp_path_factory, monkeypatch, changes):
    monkeypatch.chdir(tmp_path_factory.mktemp("logs"))
    add_logs([2, 4, 6, 8, 10, 11])
    offlinekit.save("logs", "shards", shard_size="10steps")
    for number, seed in changes:
        if seed < 0:
            Path(f"logs/{number}.npz").unlink(missing_ok=True)
        else:
            add_logs([number], seed)
        offlinekit.save("logs", "shards", shard_size="10steps", resume=True)
        assert_holds("shards", "logs")


def test_a_stage_that_looks_at_all_episodes_changes_every_shard(run):
    add_logs(range(4))
    run("normalize", "logs", *SHARDS)
    assert "keeping 2 of 2" in run("normalize", "logs", *SHARDS).stderr
    add_logs([4])
    assert "keeping 0 of 3" in run("normalize", "logs", *SHARDS).stderr


def test_one_more_input_file(run):
    for day in (1, 2, 3):
        write_hdf5(f"{day}.hdf5", rollouts([5] * 4, seed=day) | {"metadata/day": day})
    run("convert", "2.hdf5", *SHARDS)
    assert "keeping 2 of 6" in run("convert", "1.hdf5", "2.hdf5", "3.hdf5", *SHARDS).stderr
    assert_holds("shards", offlinekit.open(["1.hdf5", "2.hdf5", "3.hdf5"]))


def test_an_index_that_the_shards_cannot_replace_must_be_there(run):
    add_logs([2, 3])
    run("convert", "logs", *SHARDS)
    add_logs([1])
    run("convert", "logs", *SHARDS)
    Path("shards/index.h5").unlink()
    assert "index.h5 is missing" in run("info", "shards", status=1).stderr
    assert "keeping 2 of 2" in run("convert", "logs", *SHARDS).stderr
    assert_holds("shards", "logs")


def camera_arrays(shade):
    frames = np.zeros((20, 8, 8, 3), np.uint8)
    frames[-1] = shade
    arrays = rollouts([5] * 4, next_observations=False)
    return arrays | {"infos/camera": frames}


def test_frames_that_changed_under_the_same_name_size_and_time(run):
    for shade in (1, 2):
        os.utime(write_hdf5("other.hdf5", camera_arrays(shade)), (1e9, 1e9))
        shutil.copy2("other.hdf5", "in.hdf5")
        said = run("convert", "in.hdf5", *SHARDS).stderr
    assert "keeping 1 of 2" in said and offlinekit.open("shards")["infos/camera"][-1].min() == 2


def test_rows_that_come_from_python(run, caplog):
    caplog.set_level("INFO", "offlinekit")
    write_hdf5("in.hdf5", camera_arrays(0))

    def made(shade):
        def brighten(episode):
            return {"infos/camera": episode["infos/camera"] + np.uint8(shade)}

        yield offlinekit.from_arrays(camera_arrays(shade))
        yield offlinekit.derive("in.hdf5", attach={"rewards": np.full(20, float(shade))})
        yield offlinekit.apply("in.hdf5", brighten)

    for shade in (1, 2, 2):
        caplog.clear()
        for number, dataset in enumerate(made(shade)):
            offlinekit.save(dataset, f"shards{number}", shard_size="10steps", resume=True)
            assert_holds(f"shards{number}", dataset)
    assert caplog.text.count("keeping 2 of 2") == 3


@pytest.mark.parametrize(
    "command",
    [
        ["convert", "--on-error", "skip"],
        ["convert", "--on-error", "skip", "--image-codec", "jpeg"],
        ["select", "--last", "8", "--image-codec", "pixels"],
    ],
)
def test_only_the_videos_of_new_episodes_are_decoded(run, monkeypatch, command):
    def add(path, seed):
        write_episode(f"raw/{path}", seed=seed, frames=10, success="success" in path)

    for seed in range(3):
        add(f"lab/success/2023-07-07/Fri_Jul__7_09:0{seed}:00_2023", seed)
    arguments = [*command, "raw", "-o", "shards", "--shard-size", "8steps", "--resume", "--jobs", 1]
    run(*arguments)
    add("lab/failure/2023-07-08/Sat_Jul__8_09:00:00_2023", 3)
    decoded, borrow = set(), Decoder.borrow
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "borrow", lambda clip: decoded.add(clip.where) or borrow(clip))
        assert "keeping 3 of 4" in run(*arguments).stderr
    assert len(decoded) == 3 and all("failure" in where for where in decoded)
    run(*command, "raw", "-o", "fresh.hdf5")
    run("diff", "shards", "fresh.hdf5")
