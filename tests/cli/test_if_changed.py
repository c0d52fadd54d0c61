"""`--if-changed` works again only after a change, and keeps an output that comes out the same."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import offlinekit
from tests.support.commands import WRITING
from tests.support.data import GOLDEN


@pytest.fixture(autouse=True)
def logs(run, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("OFFLINEKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
    shutil.copy(GOLDEN / "expert.hdf5", "in.hdf5")


@pytest.fixture
def works(run):
    """Run a command with --if-changed, and say whether it found anything to do."""

    def call(*arguments, **options):
        return "up to date" not in run(*arguments, "--if-changed", **options).stderr

    return call


def times(path):
    files = [Path(path), *Path(path).rglob("*")]
    return {file: file.stat().st_mtime_ns for file in files if file.is_file()}


@pytest.mark.parametrize("name", WRITING)
def test_every_command_rests_and_keeps_the_time_of_the_same_bytes(works, name):
    command = [*WRITING[name], "-o", "out-v0"]
    assert works(*command)
    before = times("out-v0")
    assert not works(*command)
    os.utime("in.hdf5")
    assert works(*command)
    assert times("out-v0") == before
    shutil.copy(GOLDEN / "offline.hdf5", "in.hdf5")
    assert works(*command)
    assert times("out-v0") != before


def test_another_option_input_or_output_is_a_change(works):
    shutil.copy(GOLDEN / "offline.hdf5", "other.hdf5")
    for source, top in (("in.hdf5", 2), ("in.hdf5", 3), ("other.hdf5", 3), ("in.hdf5", 2)):
        assert works("select", source, "--top", top, "-o", "out")
        assert offlinekit.diff("out", offlinekit.select(source, top=top))["same"]
    assert not works("select", "in.hdf5", "--jobs", 1, "--top", 2, "-o", "out")
    os.remove("out")
    assert works("select", "in.hdf5", "--top", 2, "-o", "out")


def test_a_pipe_is_watched_with_the_files_that_it_names(run, works):
    def last(top):
        text = run("select", "in.hdf5", "--top", top, "-o", "-").stdout
        return works("export", "-", "-o", "out.npz", input=text)

    assert [last(2), last(2), last(3), last(3), last(4)] == [True, False, True, False, True]
    shutil.copy(GOLDEN / "offline.hdf5", "in.hdf5")
    assert last(4)


def write_episode(name):
    Path("logs").mkdir(exist_ok=True)
    np.savez(f"logs/{name}.npz", observations=np.ones(4), actions=np.ones(4))


def write_function(factor):
    sys.modules.pop("watched_rewards", None)
    Path("watched_rewards.py").write_text(
        f"def scale(e):\n    return {{'rewards': e['rewards'] * {10**factor}}}"
    )


INDIRECT = {
    "convert logs": write_episode,
    "derive in.hdf5 --attach rewards=r.npy": lambda n: np.save("r.npy", np.full(342, float(n))),
    "normalize in.hdf5 --stats s.json": lambda n: offlinekit.stats(
        offlinekit.open("in.hdf5", limit=n), output="s.json"
    ),
    "apply in.hdf5 --function watched_rewards:scale": write_function,
    "run mine.toml": lambda n: Path("mine.toml").write_text(
        f'[steps.select]\ninput = "in.hdf5"\ntop = {n}\noutput = "best.hdf5"'
    ),
}


@pytest.mark.parametrize("command", INDIRECT)
def test_all_that_a_command_reads_is_watched(works, command):
    arguments, earlier = [*command.split(), "-o", "out"], None
    for version in (1, 2):
        INDIRECT[command](version)
        assert works(*arguments) and times("out") != earlier
        assert not works(*arguments)
        earlier = times("out")


def test_an_output_for_each_side(run, works):
    run("mask", "in.hdf5", "--split", "train=0.5", "--split", "valid=0.5", "-o", "split.hdf5")
    command = ["export", "split.hdf5", "-o", "{split}.npz"]
    assert [works(*command), works(*command)] == [True, False]
    os.remove("valid.npz")
    assert works(*command)
    assert "Wrote valid.npz" in run(*command).stderr
    run("verify", "valid.npz")
