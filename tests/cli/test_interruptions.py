"""Kills and full disks: the old output stays whole, and no partial one takes its name."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import offlinekit
from offlinekit.storage import outputs, temporary
from tests.support.commands import WRITING
from tests.support.data import rollouts, write_hdf5
from tests.support.processes import finish, gated_environment, shards_held_up, start, wait_until
from tests.support.rules import assert_canonical

# Imports everything once, then runs each request in a fork, which sends itself a signal at its
# n-th call that changes the disk. So every point is tried, at the cost of a fork.
SERVER = """
import importlib, json, os, pkgutil, resource, sys
import offlinekit
from offlinekit.cli.main import main
for module in pkgutil.walk_packages(offlinekit.__path__, "offlinekit."):
    importlib.import_module(module.name)

CHANGES = "pwrite write mkdir rename replace link unlink rmdir ftruncate flock".split()

def serve(arguments, number, point, file_bytes):
    def count(frame, event, function):
        nonlocal point
        if event == "c_return" and function.__name__ in CHANGES:
            is_text = isinstance(function.__self__, str)
            if not is_text and (point := point - 1) == 0:
                os.kill(os.getpid(), number)
    if file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
    sys.argv[1:] = [*arguments, "--jobs", "1", "-q"]
    sys.setprofile(count if number else None)
    try:
        main()
    finally:
        sys.setprofile(None)  # It would outlive its globals as the interpreter shuts down.

for line in sys.stdin:
    folder, *request = json.loads(line)
    said, saying = os.pipe()
    if (child := os.fork()) == 0:
        os.chdir(folder)
        os.dup2(saying, 2)
        serve(*request)
    os.close(saying)
    with open(said) as stderr:
        text = stderr.read()
    print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), text]), flush=True)
"""


@pytest.fixture(scope="module")
def server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + SERVER
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        yield process


def contents(path):
    files = [path] if path.is_file() else sorted(path.rglob("*"))
    return {file: file.read_bytes() for file in files if file.is_file() and file.name[0] != "."}


def leavings(folder):
    return [path for path in folder.rglob(f"*{temporary.SUFFIX}") if ".unfinished" not in str(path)]


class Job:
    """A command whose output exists already, made from other data."""

    def __init__(self, server, folder, name):
        self.server, self.folder, self.output = server, folder, folder / "out-v0"
        self.arguments = [*WRITING[name], "-o", "out-v0"]
        self.old = self._make(seed=0)
        self.earlier = self.output.rename(folder / "earlier")
        self.new = self._make(seed=1)

    def _make(self, seed):
        write_hdf5(self.folder / "in.hdf5", rollouts([5000, 4000, 6000], seed=seed, width=16))
        assert self._request()[0] == 0
        return contents(self.output)

    def _request(self, number=0, point=0, file_bytes=0):
        request = [str(self.folder), self.arguments, number, point, file_bytes]
        print(json.dumps(request), file=self.server.stdin, flush=True)
        status, said = json.loads(self.server.stdout.readline())
        assert "Traceback" not in said and "Unexpected" not in said, said
        return status, said

    def run(self, **trouble):
        is_folder = self.earlier.is_dir()
        (shutil.rmtree if is_folder else os.unlink)(self.output)
        (shutil.copytree if is_folder else shutil.copy)(self.earlier, self.output)
        return self._request(**trouble)


@pytest.mark.parametrize("name", WRITING)
def test_a_kill_at_any_point(server, tmp_path, name):
    job, outcomes = Job(server, tmp_path, name), set()
    signals = itertools.cycle([signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
    point = 1
    for number in signals:
        status, said = job.run(number=number, point=point)
        now = contents(job.output)
        assert now in (job.old, job.new), f"{number.name} at call {point}"
        outcomes.add(now == job.new)
        if status == 0:
            break
        assert status == -number and ("Interrupted" in said) == (number == signal.SIGINT)
        point += 1 + point // 8
    assert outcomes == {False, True} and leavings(tmp_path) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("name", ["convert", "ted"])
def test_a_signal_that_can_be_caught_leaves_nothing(server, tmp_path, name, number):
    job = Job(server, tmp_path, name)
    for point in range(1, 9):
        assert job.run(number=number, point=point)[0] == -number and leavings(tmp_path) == []


@pytest.mark.parametrize("name", WRITING)
def test_a_full_disk(server, tmp_path, name):
    """A limit on file size fails writes as a full disk does, and needs no privileges."""
    job = Job(server, tmp_path, name)
    largest = max(map(len, job.new.values()))
    for file_bytes in (1, 3000, largest // 2, largest - 1):
        status, said = job.run(file_bytes=file_bytes)
        assert status == 1 and "Free some space" in said.splitlines()[-1], said
        assert contents(job.output) == job.old and leavings(tmp_path) == []


def test_the_sweep_takes_only_what_no_live_run_has_locked(tmp_path):
    dead = tmp_path / f".other.123{temporary.SUFFIX}"
    with outputs.atomic_file(tmp_path / "first") as live:
        dead.mkdir()
        (dead / "part").touch()
        with outputs.atomic_file(tmp_path / "second"):
            assert live.exists() and not dead.exists()


# Each fork signals the command before it reads anything, so the signal cannot come too late.
KILLED_BY_ITS_FORKS = """
import functools, os, signal
from offlinekit.cli.main import main
os.register_at_fork(after_in_child=functools.partial(os.kill, os.getpid(), signal.SIGTERM))
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only on Linux do processes read")
def test_a_signal_ends_the_reading_processes_too(tmp_path):
    offlinekit.export(
        write_hdf5(tmp_path / "in.hdf5", rollouts([2] * 3000)),
        tmp_path / "many.hdf5",
        to="robomimic",
    )
    words = [sys.executable, "-c", KILLED_BY_ITS_FORKS, "convert", "many.hdf5", "-o", "out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([*words, "--jobs", "2"], cwd=tmp_path, **pipes)
    # The children share its pipes, so this returns only when they have gone too.
    assert finish(process).returncode == -signal.SIGTERM and not (tmp_path / "out").exists()


def test_a_signal_leaves_no_half_written_shard(tmp_path):
    write_hdf5(tmp_path / "in.hdf5", rollouts([50] * 20))
    arguments = ["convert", "in.hdf5", "-o", "out", "--shard-size", "50steps", "--jobs", 2]
    with shards_held_up(tmp_path) as held:
        process = start(*arguments, cwd=tmp_path, env=gated_environment())
        wait_until(held)
        assert any(tmp_path.glob(f"out.unfinished/*{temporary.SUFFIX}"))
        process.terminate()
        assert finish(process).returncode == -signal.SIGTERM
    assert list(tmp_path.rglob(f"*{temporary.SUFFIX}")) == []


@pytest.mark.parametrize("name", ["convert", "minari"])
def test_runs_at_once_on_one_input_and_one_output(tmp_path, name):
    write_hdf5(tmp_path / "in.hdf5", rollouts([5000] * 4, width=50), compression="gzip")
    runs = [start(*WRITING[name], "-o", "out-v0", cwd=tmp_path) for _ in range(4)]
    assert [finish(process).returncode for process in runs] == [0] * 4
    assert sorted(os.listdir(tmp_path)) == ["in.hdf5", "out-v0"]
    offlinekit.convert(tmp_path / "out-v0", tmp_path / "again.hdf5")
    assert len(assert_canonical(tmp_path / "again.hdf5")["rewards"]) == 20_000


def test_read_only_inputs_and_folders(tmp_path):
    (folder := tmp_path / "archive").mkdir()
    write_hdf5(folder / "in.hdf5", rollouts([5, 5])).chmod(0o444)
    folder.chmod(0o555)
    # Root may write anywhere, until it gives up that right.
    bound = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if bound and not shutil.which("setpriv"):
        pytest.skip("as root, this needs setpriv")
    convert = [*bound, sys.executable, "-m", "offlinekit", "convert", folder / "in.hdf5", "-o"]
    assert subprocess.run([*convert, tmp_path / "out"], capture_output=True).returncode == 0
    refused = subprocess.run([*convert, folder / "out"], capture_output=True, text=True)
    assert refused.returncode == 1 and "cannot be written: Permission denied" in refused.stderr
    assert os.listdir(folder) == ["in.hdf5"]
