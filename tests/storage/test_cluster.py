"""A real Dask scheduler and two workers, each a process of its own on 127.0.0.1."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import offlinekit
from offlinekit.base import runner
from offlinekit.base.messages import Setting, warn
from offlinekit.storage import outputs, temporary
from tests.support.data import GOLDEN, assert_golden, read_hdf5, rollouts, write_hdf5
from tests.support.droid import write_tree
from tests.support.processes import (
    command,
    finish,
    gated_environment,
    shards_held_up,
    start,
    wait_until,
)


class Cluster:
    def __init__(self, folder):
        self.folder, self.workers = folder, []
        file = folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", 0, "--scheduler-file", file)
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def _start(self, *arguments):
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        words = [sys.executable, "-m", "dask", *map(str, arguments), *local]
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(words, cwd=self.folder, env=gated_environment(), **silent)

    def ensure_two_workers(self):
        from distributed import Client

        self.workers = [worker for worker in self.workers if worker.poll() is None]
        while len(self.workers) < 2:
            options = ["--nthreads", 1, "--no-nanny", "--local-directory", self.folder]
            self.workers.append(self._start("worker", self.address, *options))
        with Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)

    def stop(self):
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.stop()


@pytest.fixture
def cluster(started):
    started.ensure_two_workers()
    return started


@pytest.fixture
def long_job(tmp_path):
    """The arguments of a conversion to 30 shards; `direct.hdf5` is what it should equal."""
    offlinekit.convert(
        write_hdf5(tmp_path / "in.hdf5", rollouts([50] * 30)), tmp_path / "direct.hdf5"
    )
    return ["convert", "in.hdf5", "-o", "shards", "--shard-size", "50steps"]


def assert_joins_to_direct(folder):
    offlinekit.convert(folder / "shards", folder / "joined.hdf5")
    assert (folder / "joined.hdf5").read_bytes() == (folder / "direct.hdf5").read_bytes()


@pytest.mark.parametrize("kind", ["d4rl", "droid", "minari", "robomimic", "arrays"])
def test_convert_and_stats_equal_those_of_one_process(cluster, run, tmp_path, kind):
    """The paths are relative, and the workers run in another folder."""
    arrays = rollouts([20, 30, 10, 25])
    source = write_hdf5("in.hdf5", arrays, compression="gzip")
    if kind == "droid":
        write_tree(source := "tree", 3, frames=9)
    elif kind == "arrays":
        Path(source := "logs").mkdir()
        for number in range(3):
            np.savez(f"logs/{number}.npz", **rollouts([20], seed=number))
    elif kind != "d4rl":
        offlinekit.export("in.hdf5", source := "made-v0", to=kind)
    run("convert", source, "-o", "direct.hdf5")
    run(
        "convert", source, "-o", "shards", "--shard-size", "15steps", "--scheduler", cluster.address
    )
    assert len(list(Path("shards").glob("*.hdf5"))) > 1
    assert_joins_to_direct(tmp_path)
    for name in (source, "shards"):
        spread = run("stats", name, "--json", "--scheduler", cluster.address).stdout
        assert json.loads(spread) == offlinekit.stats("direct.hdf5")


def test_recipes(cluster, run):
    inputs = [f"--set={name}={GOLDEN / name}.hdf5" for name in ("expert", "offline")]
    run(
        "run",
        "smodice",
        *inputs,
        "--set",
        "expert_episodes=5",
        "-o",
        "out",
        "--scheduler",
        cluster.address,
    )
    assert_golden(read_hdf5("out/dataset.hdf5"), "mixture.npz")
    recipe = ["run", "decision-transformer", f"--set=data={GOLDEN / 'offline.hdf5'}"]
    run(*recipe, "-o", "here")
    run(*recipe, "-o", "there", "--scheduler", cluster.folder / "scheduler.json")
    np.testing.assert_equal(
        offlinekit.load("there/dataset.hdf5"), offlinekit.load("here/dataset.hdf5")
    )


def test_the_client_reads_no_frame(cluster, run, monkeypatch):
    import av

    write_tree("tree", 2, frames=10)
    monkeypatch.setattr(av, "open", None)
    run("convert", "tree", "-o", "shards", "--scheduler", cluster.address)
    assert offlinekit.open("shards")["observations/images/wrist"][0].any()


def test_a_workers_errors_reach_the_user(cluster, run):
    write_tree("tree", 2)
    next(Path("tree").glob("**/trajectory.h5")).write_bytes(b"broken")
    said = run("convert", "tree", "-o", "shards", "--scheduler", cluster.address, status=1).stderr
    assert "trajectory.h5" in said and "--on-error skip" in said


@pytest.mark.warns("array-left-out")
def test_a_workers_warning_keeps_its_name_and_its_options(cluster, caplog):
    with offlinekit.workers(scheduler=cluster.address):
        list(runner.anywhere(partial(warn, "array-left-out"), ["Use " + Setting("drop", "x")]))
    (record,) = caplog.records
    assert (record.concern, record.for_shell) == ("array-left-out", "Use --drop x")


def test_a_worker_is_killed_in_mid_run(cluster, long_job, tmp_path):
    with shards_held_up(tmp_path) as held:
        client = start(*long_job, "--scheduler", cluster.address, cwd=tmp_path)
        wait_until(held)
        busy = next(worker for worker in cluster.workers if worker.pid in held())
        busy.kill()
        busy.wait()
        assert not (tmp_path / "shards").exists()
    assert finish(client).returncode == 0
    assert_joins_to_direct(tmp_path)


@pytest.mark.parametrize("spread", [True, False])
def test_the_client_is_killed_and_resumes(cluster, long_job, tmp_path, spread):
    arguments = [*long_job, *(["--scheduler", cluster.address] if spread else ["--jobs", 1])]
    with shards_held_up(tmp_path) as held:
        client = start(*arguments, cwd=tmp_path, env=gated_environment())
        wait_until(held)
        client.kill()
        finish(client)
        records = tmp_path.glob("shards.unfinished/*.json")
        done = {path.with_suffix(".hdf5").stat().st_ino for path in records}
    assert done and not (tmp_path / "shards").exists()
    assert command(*arguments, "--resume", cwd=tmp_path).returncode == 0
    assert done <= {path.stat().st_ino for path in tmp_path.glob("shards/*.hdf5")}
    assert_joins_to_direct(tmp_path)


def test_with_every_worker_dead_the_wait_is_bounded(cluster, monkeypatch):
    monkeypatch.setattr("offlinekit.storage.cluster._NO_WORKERS_SECONDS", 0.1)
    monkeypatch.setattr("offlinekit.storage.cluster._POLL_SECONDS", 0.05)
    with (
        offlinekit.workers(scheduler=cluster.address),
        pytest.raises(offlinekit.OfflinekitError, match="Every worker of the cluster is gone"),
    ):
        list(runner.anywhere(os._exit, [1]))
    for worker in cluster.workers:
        worker.wait()


@pytest.mark.parametrize("all_write", [True, False])
def test_a_worker_leaves_nothing_of_an_output_that_was_given_up(cluster, tmp_path, all_write):
    """Ctrl-C discards the client's temporary folders, and a running task makes one anew."""
    (home := tmp_path / "home").mkdir()

    def write_late(folder):
        (tmp_path / "started").touch()
        while not (tmp_path / "discarded").exists():
            time.sleep(0.01)
        (folder / "data").mkdir(parents=True)

    def write_alone(target):
        with outputs.atomic_folder(target, (), "a test") as folder:
            write_late(folder)
            raise ZeroDivisionError

    def interrupt():
        wait_until((tmp_path / "started").exists)
        temporary.discard_all()
        (tmp_path / "discarded").touch()

    threading.Thread(target=interrupt).start()
    with offlinekit.workers(scheduler=cluster.address), pytest.raises(ZeroDivisionError):
        if not all_write:
            outputs.write_on_worker(runner.current().cluster, write_alone, home / "out")
        with outputs.atomic_folder(home / "out", (), "a test") as folder:
            list(runner.anywhere(write_late, [folder]))
            raise ZeroDivisionError
    assert os.listdir(home) == []


def test_a_large_function_is_sent_without_complaint(cluster, long_job, tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__ADMIN__LARGE_GRAPH_WARNING_THRESHOLD", "1kB")
    result = command(*long_job, "-q", "--scheduler", cluster.address, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_local_scheduler(tmp_path):
    result = command(
        "stats", GOLDEN / "expert.hdf5", "--json", "--scheduler", "local", "--jobs", 1, cwd=tmp_path
    )
    assert json.loads(result.stdout) == offlinekit.stats(GOLDEN / "expert.hdf5") and not os.listdir(
        tmp_path
    )


def test_no_scheduler_at_the_address(run, monkeypatch):
    monkeypatch.setattr("offlinekit.storage.cluster._CONNECT_SECONDS", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        said = run("stats", GOLDEN / "expert.hdf5", "--scheduler", address, status=1).stderr
    assert f"{address}: no Dask scheduler answers there" in said


def test_a_scheduler_file_that_comes_late(cluster, tmp_path):
    arguments = ["stats", GOLDEN / "expert.hdf5", "--json", "--scheduler", "late.json"]
    client = start(*arguments, cwd=tmp_path)
    assert "late.json is not there yet" in client.stderr.readline()
    shutil.copy(cluster.folder / "scheduler.json", tmp_path / "late.json")
    assert json.loads(finish(client).stdout) == offlinekit.stats(GOLDEN / "expert.hdf5")


def test_a_scheduler_file_that_never_comes(run, monkeypatch):
    monkeypatch.setattr("offlinekit.storage.cluster._SCHEDULER_FILE_SECONDS", 0.2)
    said = run("stats", GOLDEN / "expert.hdf5", "--scheduler", "absent.json", status=1).stderr
    assert "absent.json: no scheduler has written this file" in said


def test_an_export_by_a_worker_is_held_back_with_the_others(cluster, run):
    with offlinekit.workers(scheduler=cluster.address):
        with pytest.raises(ZeroDivisionError), outputs.together():
            offlinekit.export(GOLDEN / "expert.hdf5", "ted", to="ted")
            raise ZeroDivisionError
        assert os.listdir() == []
        with outputs.together():
            offlinekit.export(GOLDEN / "expert.hdf5", "ted", to="ted")
            assert not Path("ted").exists()
    assert os.listdir() == ["ted"] and Path("ted/meta.json").exists()


def test_a_signal_ends_local_workers_first_and_removes_their_scratch(long_job, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    environment = gated_environment() | {"TMPDIR": str(scratch)}
    with shards_held_up(tmp_path) as held:
        client = start(
            *long_job, "--scheduler", "local", "--jobs", 1, cwd=tmp_path, env=environment
        )
        wait_until(held)
        (worker,) = held()
        client.terminate()
        assert client.wait() < 0
        with pytest.raises(ProcessLookupError):
            os.kill(worker, 0)
    finish(client)
    assert os.listdir(scratch) == []
