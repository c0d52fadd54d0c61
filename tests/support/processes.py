"""Runs offlinekit as a process of its own."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

# Sets resource limits, then becomes the command: safer than `preexec_fn` beside threads.
_LIMITED = """
import os, resource, sys
for name, value in {limits!r}.items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (value, value))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def start(*arguments, limits=None, **options):
    limited = ["-c", _LIMITED.format(limits=limits)] if limits else []
    words = [sys.executable, *limited, "-m", "offlinekit", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(words, text=True, **(pipes | options))


def finish(process, seconds=120):
    try:
        stdout, stderr = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert "Traceback" not in stderr and "Unexpected" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def command(*arguments, **options):
    return finish(start(*arguments, **options))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.001)


def gated_environment():
    """Return the environment of a process that `shards_held_up` can hold."""
    folders = [str(Path(__file__).with_name("gate")), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


@contextmanager
def shards_held_up(folder):
    """Hold the runs that write shards into `folder`, after their first few and in mid-shard.

    A test that only watched for that moment could be too late to kill them. This yields a function
    that returns the ids of the processes that are being held.
    """
    (folder / "gate").touch()
    try:
        yield lambda: [int(path.name.removeprefix("waiting-")) for path in folder.glob("waiting-*")]
    finally:
        (folder / "gate").unlink()
