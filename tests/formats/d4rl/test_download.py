import os
from pathlib import Path

import pytest

import offlinekit
from offlinekit.formats.d4rl import ids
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
    """Stands in for D4RL's host."""
    with serving(monkeypatch) as server:
        monkeypatch.setattr(ids, "HOST", f"{server.url}/host")
        monkeypatch.delenv(ids.MIRROR_VARIABLE, raising=False)
        server.files[f"/host/maze2d/{NAME}"] = maze(3, 4)
        yield server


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
