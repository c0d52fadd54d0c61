import hashlib
import os
from pathlib import Path

import pytest

import offlinekit
from offlinekit.formats.d4rl import catalogue, ids
from tests.support.data import read_hdf5, rollouts
from tests.support.rules import manifest_of
from tests.support.server import serving

ID, NAME = "maze2d-umaze-v1", "maze2d-umaze-sparse-v1.hdf5"


@pytest.fixture
def cache():
    return Path(os.environ["D4RL_DATASET_DIR"])


@pytest.fixture
def maze(flat):
    return lambda *lengths: flat(rollouts(lengths, width=4)).read_bytes()


@pytest.fixture(autouse=True)
def server(monkeypatch, maze):
    """Stands in for D4RL's host and for the mirror that it falls back to."""
    with serving(monkeypatch) as server:
        monkeypatch.setattr(ids, "HOST", f"{server.url}/host")
        monkeypatch.setattr(ids, "FALLBACK_MIRROR", f"{server.url}/fallback")
        monkeypatch.delenv(ids.MIRROR_VARIABLE, raising=False)
        server.files[f"/host/maze2d/{NAME}"] = maze(3, 4)
        yield server


@pytest.fixture
def published(monkeypatch, maze):
    """Publish the sum of a file of 5 steps under a name, and return that file."""

    def publish(name):
        good = maze(5)
        monkeypatch.setitem(catalogue._published_sums(), name, hashlib.sha256(good).hexdigest())
        return good

    return publish


@pytest.mark.parametrize("faults", [[], [404], [503] * 3], ids=["altered", "missing", "down"])
def test_a_file_with_a_sum_comes_from_the_mirror_if_the_host_fails(server, published, faults):
    server.files[f"/fallback/{NAME}"], server.faults = published(NAME), faults
    assert offlinekit.open(ID).steps == 5


@pytest.mark.parametrize("named", [False, True])
def test_a_file_with_another_sum_is_refused_from_anywhere(run, server, cache, published, named):
    published(NAME)
    for folder in ("fallback", "mirror"):
        server.files[f"/{folder}/{NAME}"] = server.files[f"/host/maze2d/{NAME}"]
    options = ["--mirror", f"{server.url}/mirror"] if named else []
    assert "its SHA-256 is" in run("info", ID, *options, status=1).stderr
    assert not any(cache.iterdir())
    asked = {path.split("/")[1] for path, _ in server.requests}
    assert asked == ({"mirror"} if named else {"host", "fallback"})


def test_with_no_sum_the_mirror_is_only_advised_and_the_advice_works(run, server):
    server.files[f"/fallback/{NAME}"] = server.files.pop(f"/host/maze2d/{NAME}")
    advice = run("info", ID, status=1).stderr.split()[-2:]
    assert (advice, len(server.requests)) == (["--mirror", f"{server.url}/fallback"], 1)
    assert "7 steps" in run("info", ID, *advice).stdout


@pytest.mark.warns("outdated-sum")
def test_a_sum_that_may_be_outdated_binds_only_the_unofficial_mirror(run, server, maze):
    server.files["/fallback/ant_medium-v2.hdf5"] = maze(2)
    assert "its SHA-256 is" in run("info", "ant-medium-v2", status=1).stderr
    server.files["/host/gym_mujoco_v2/ant_medium-v2.hdf5"] = maze(2)
    assert "may have replaced this file" in run("info", "ant-medium-v2").stderr


def test_an_id_is_downloaded_once_into_the_cache_of_d4rl(run, server, cache):
    assert f"Downloading {NAME}" in run("convert", ID, "-o", "a.hdf5").stderr
    run("convert", ID, "-o", "b.hdf5")
    assert len(server.requests) == 1
    assert (cache / NAME).read_bytes() == server.files[f"/host/maze2d/{NAME}"]
    assert read_hdf5("a.hdf5")["episodes/length"].tolist() == [3, 4]
    assert Path("a.hdf5").read_bytes() == Path("b.hdf5").read_bytes()
    assert manifest_of("a.hdf5")["sources"][0]["env_id"] == ID


def test_the_default_cache_is_under_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("D4RL_DATASET_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    offlinekit.open(ID)
    assert (tmp_path / ".d4rl/datasets" / NAME).is_file()


@pytest.mark.parametrize("path", [f"/mirror/{NAME}", f"/mirror/maze2d/{NAME}"])
def test_a_mirror_is_flat_or_has_folders_and_is_not_recorded(run, server, maze, path):
    server.files[path] = maze(5)
    run("convert", ID, "--mirror", f"{server.url}/mirror/", "-o", "a.hdf5")
    assert read_hdf5("a.hdf5")["episodes/length"].tolist() == [5]
    assert "127.0.0.1" not in str(manifest_of("a.hdf5"))


def test_a_mirror_from_the_environment(monkeypatch, server, maze):
    server.files[f"/mirror/{NAME}"] = maze(5)
    monkeypatch.setenv("OFFLINEKIT_D4RL_MIRROR", f"{server.url}/mirror")
    assert offlinekit.open(ID).steps == 5


def test_refresh_downloads_again(server, maze):
    offlinekit.open(ID)
    server.files[f"/host/maze2d/{NAME}"] = maze(9)
    assert offlinekit.open(ID).steps == 7
    assert offlinekit.open(ID, refresh=True).steps == 9


@pytest.mark.parametrize("fault", ["missing", "page", "half"])
def test_a_failed_refresh_keeps_the_old_file(run, server, cache, fault):
    offlinekit.open(ID)
    good = server.files.pop(path := f"/host/maze2d/{NAME}")
    if fault != "missing":
        server.files[path] = b"<html>Sign in</html>" if fault == "page" else good[: len(good) // 2]
    assert "is as it was" in run("convert", ID, "--refresh", "-o", "a.hdf5", status=1).stderr
    assert [file.read_bytes() for file in cache.iterdir()] == [good]
    assert not Path("a.hdf5").exists()


def test_half_a_file_left_by_d4rl_is_named_and_refresh_mends_it(run, server, cache, maze):
    cache.mkdir()
    (cache / NAME).write_bytes(maze(3, 4)[:2000])
    message = run("info", ID, status=1).stderr
    assert f"{NAME}: the file is cut short" in message
    assert "--refresh" in message
    assert not server.requests
    assert "7 steps" in run("info", ID, "--refresh").stdout


def test_a_mistyped_id_gets_the_nearest(run, server):
    assert "Did you mean hopper-medium-v2" in run("info", "hoper-medium-v2", status=1).stderr
    assert not server.requests
