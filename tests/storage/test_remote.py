"""Inputs on servers: the real clients against 127.0.0.1, and the Hub's client against its cache."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import offlinekit
from offlinekit.formats.registry import has_manifest
from offlinekit.storage.remote import stores
from offlinekit.training import Normalizer
from tests.support.data import GOLDEN, rollouts, write_hdf5
from tests.support.droid import write_tree
from tests.support.processes import command
from tests.support.stores import SCHEMES, serving_folder


@pytest.fixture
def server(tmp_path, monkeypatch):
    (folder := tmp_path / "served").mkdir()
    shutil.copyfile(GOLDEN / "expert.hdf5", folder / "expert.hdf5")
    with serving_folder(folder, tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.fixture(params=SCHEMES)
def base(request, server):
    return server.bases[request.param]


def write_logs(folder, numbers):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        np.savez(folder / f"run é {number}.npz", **rollouts([5], seed=number))
    return folder


def assert_reads_as(address, path, **options):
    np.testing.assert_equal(offlinekit.load(address, **options), offlinekit.load(path, **options))


def test_a_file_is_downloaded_once_and_again_when_it_changes(server, base, run):
    run("convert", f"{base}/expert.hdf5", "-o", "remote.hdf5")
    run("convert", GOLDEN / "expert.hdf5", "-o", "local.hdf5")
    assert Path("remote.hdf5").read_bytes() == Path("local.hdf5").read_bytes()
    for arguments in (["info"], ["check"], ["diff", "local.hdf5"], ["report", "-o", "a.html"]):
        run(*arguments, f"{base}/expert.hdf5")
    assert server.sent == [("expert.hdf5", 0)]
    changed = write_hdf5(server.folder / "expert.hdf5", rollouts([4, 4]))
    assert_reads_as(f"{base}/expert.hdf5", changed)


def test_a_folder_follows_the_server_and_a_limit_fetches_less(server, base):
    logs = write_logs(server.folder / "logs", [1, 2, 3, 10, 20])
    assert_reads_as(f"{base}/logs", logs, limit=3)
    assert sorted(name[-5] for name, _ in server.sent) == ["1", "2", "3"]
    (logs / "run é 2.npz").unlink()
    assert_reads_as(f"{base}/logs/", logs)
    assert len(server.sent) == 5


def test_a_recipe_takes_an_address(server, run):
    run("run", "iql", "--set", f"data={server.bases['http']}/expert.hdf5", "-o", "out")
    assert Path("out/dataset.hdf5").is_file()


@pytest.mark.parametrize(("cameras", "videos"), [([], 3), (["wrist"], 1), (["none"], 0)])
def test_droid_fetches_only_the_episodes_and_cameras_that_it_reads(server, cameras, videos):
    tree = write_tree(server.folder / "droid_raw", 3, frames=10, stereo=True)
    assert_reads_as("s3://bucket/droid_raw", tree, limit=2, cameras=cameras)
    endings = [Path(name).suffix for name, _ in server.sent]
    assert (endings.count(".h5"), endings.count(".mp4")) == (2, 2 * videos)
    assert ".svo" not in endings


@pytest.mark.parametrize(
    ("name", "drop", "unfetched"),
    [
        ("lerobot/v20-groot-picknplace", "observations/images", ".mp4"),
        ("zarr/pusht.zarr", "observations/img", "/img/0"),
    ],
)
def test_a_dropped_camera_is_not_fetched(server, real, name, drop, unfetched):
    server.folder = real
    assert_reads_as(f"{server.bases['http']}/{name}", real / name, limit=1, drop=[drop])
    assert server.sent and not any(unfetched in file for file, _ in server.sent)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_later_run_goes_on_where_one_stopped(server, scheme, monkeypatch):
    monkeypatch.setattr(stores, "_RANGE_BYTES", 20_000)
    server.fails_from, address = 40_000, f"{server.bases[scheme]}/expert.hdf5"
    with pytest.raises(offlinekit.DataError, match=address):
        offlinekit.open(address)
    server.fails_from = None
    assert_reads_as(address, GOLDEN / "expert.hdf5")
    assert [start for _, start in server.sent] == [0, 20_000, 40_000, 60_000]


@pytest.mark.parametrize(("has_ranges", "has_tags"), [(True, True), (False, True), (True, False)])
def test_a_dropped_connection(server, has_ranges, has_tags):
    path = write_hdf5(server.folder / "large.hdf5", rollouts([50_000] * 2, width=10))
    server.cuts, server.has_ranges, server.has_tags = [4_000_000], has_ranges, has_tags
    assert_reads_as(f"{server.bases['http']}/large.hdf5", path)
    assert (server.sent[-1][1] > 0) == (has_ranges and has_tags)


def test_a_copy_that_cannot_be_told_to_be_current_is_fetched_again(server):
    server.has_tags, address = False, f"{server.bases['http']}/a.hdf5"
    for seed in range(2):
        assert_reads_as(address, write_hdf5(server.folder / "a.hdf5", rollouts([4], seed=seed)))


@pytest.mark.warns("earlier-copy")
def test_the_copy_serves_while_the_server_is_down(server, caplog):
    logs, address = write_logs(server.folder / "logs", range(4)), f"{server.bases['http']}/logs/"
    offlinekit.open(address, limit=2)
    server.is_down = True
    assert_reads_as(address, logs, limit=2)
    assert "reading the earlier copy" in caplog.text
    with pytest.raises(offlinekit.DataError, match=r"2\.npz is not in the earlier copy"):
        offlinekit.open(address)


def test_a_file_that_is_gone_is_not_read_from_the_copy(server, base):
    offlinekit.open(f"{base}/expert.hdf5")
    (server.folder / "expert.hdf5").unlink()
    with pytest.raises(offlinekit.DataError, match="there is no such file or folder, or it is"):
        offlinekit.open(f"{base}/expert.hdf5")


@pytest.mark.warns("earlier-copy")
def test_a_signature_stays_out_of_messages_and_outputs(server, run):
    address = f"{server.bases['http']}/expert.hdf5?signature=secret%2F"
    said = run("convert", address, "-o", "out.hdf5").stderr
    server.is_down = True
    said += run("info", address).stderr + run("info", f"{address}&id=2", status=1).stderr
    assert "secret" not in said and b"secret" not in Path("out.hdf5").read_bytes()


def test_one_copy_under_any_signature_and_one_for_each_other_query(server):
    address = f"{server.bases['http']}/expert.hdf5"
    for query in ("?X-Amz-Date=1&X-Amz-Signature=a", "?se=2&sp=r&sig=b", ""):
        offlinekit.open(address + query)
    assert len(server.sent) == 1
    for query in ("?id=1&Signature=a", "?id=2&Signature=a", "?id=1&Signature=b"):
        offlinekit.open(address + query)
    assert len(server.sent) == 3


def test_the_copies_used_longest_ago_make_room_but_none_that_is_in_use(
    server, tmp_path, monkeypatch
):
    size = (server.folder / "expert.hdf5").stat().st_size
    monkeypatch.setenv("OFFLINEKIT_CACHE_GB", f"{3.5 * size / 1e9:.9f}")
    for name in "abcd":
        shutil.copyfile(GOLDEN / "expert.hdf5", server.folder / name)
    in_use = offlinekit.open(f"{server.bases['http']}/a")
    for name in "bcd":
        assert command("info", f"{server.bases['http']}/{name}").returncode == 0
    assert sorted(path.name[0] for path in tmp_path.glob("cache/[!.]*")) == ["a", "c", "d"]
    assert len(in_use["rewards"][:]) == in_use.steps


def test_many_addresses_need_no_more_open_files_than_one(server):
    addresses = [f"{server.bases['http']}/expert.hdf5?copy={number}" for number in range(70)]
    result = command("convert", *addresses, "-o", server.folder / "all.hdf5", limits={"NOFILE": 64})
    assert result.returncode == 0, result.stderr


def test_a_web_page_is_not_taken_for_data(server):
    (server.folder / "empty").mkdir()
    with pytest.raises(offlinekit.DataError, match="a web page that lists no files"):
        offlinekit.open(f"{server.bases['http']}/empty")


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """lab/logs as the Hub's client caches it, with the last of its four files not yet fetched."""
    pytest.importorskip("huggingface_hub", minversion="2.8")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, commit = tmp_path / "hub/datasets--lab--logs", "c" * 40
    logs = write_logs(tmp_path / "logs", range(4))
    for folder in ("refs", "trees", "blobs", f"snapshots/{commit}/logs"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    files = {f"logs/{path.name}": {"size": 1, "blob_id": "0"} for path in logs.iterdir()}
    (repository / f"trees/{commit}.json").write_text(
        json.dumps({"format_version": 1, "files": files})
    )
    for number, path in enumerate(sorted(logs.iterdir())[:3]):
        blob = shutil.copy(path, repository / f"blobs/{number}")
        (repository / f"snapshots/{commit}/logs/{path.name}").symlink_to(blob)
    return logs


def test_a_dataset_in_the_cache_of_the_hub(hub_cache, tmp_path):
    address = "hf://datasets/lab/logs@main/logs"
    result = command("convert", address, "--limit", 3, "-o", "remote.hdf5", cwd=tmp_path)
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    offlinekit.convert(hub_cache, tmp_path / "local.hdf5", limit=3)
    assert_reads_as(tmp_path / "remote.hdf5", tmp_path / "local.hdf5")
    assert b"c" * 40 in (tmp_path / "remote.hdf5").read_bytes()


@pytest.mark.parametrize("address", ["hf://datasets/lab/logs/logs", "hf://datasets/lab/other-v0"])
def test_what_the_cache_of_the_hub_lacks_is_named(hub_cache, address):
    result = command("info", address)
    assert result.returncode == 1 and "not in the cache" in result.stderr, result.stderr
    assert ("3.npz" in result.stderr) == ("logs" in address)


def test_a_remote_file_is_asked_for_its_manifest(server):
    offlinekit.save(GOLDEN / "expert.hdf5", server.folder / "ours.hdf5")
    addresses = (f"{server.bases['http']}/{name}.hdf5" for name in ("ours", "expert"))
    assert list(map(has_manifest, addresses)) == [True, False]


def test_an_export_on_a_server_does_not_pass_as_raw_data(server):
    with pytest.raises(offlinekit.DataError, match="does not record what was done"):
        Normalizer.from_file(f"{server.bases['http']}/expert.hdf5")
