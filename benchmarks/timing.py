"""Times whole processes."""

import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

# A child's peak memory starts from its parent's, so a bare interpreter stands between.
_LAUNCHER = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
start = time.perf_counter()
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
unit = 1 if sys.platform == "darwin" else 1024
cpu = usage.ru_utime + usage.ru_stime
print(time.perf_counter() - start, cpu, usage.ru_maxrss * unit / 1e6)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Cost(NamedTuple):
    seconds: float
    # Of all its processes and threads together.
    cpu_seconds: float
    # The peak resident memory of the largest process.
    megabytes: float

    def __str__(self):
        return f"{self.seconds:.3g} s ({self.cpu_seconds:.3g} CPU), {self.megabytes:,.0f} MB"


def shell(line, output):
    """Return a command for `run`. The line knows its output as `"$1"`."""
    return [shutil.which("bash"), "-c", f"set -o pipefail; {line}", "-o", output]


def remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def run(command):
    """Time a command, having removed what it names with `-o`, unless it has `--if-changed`."""
    command = [str(word) for word in command]
    if "-o" in command and "--if-changed" not in command:
        remove(Path(command[command.index("-o") + 1]))
    os.sync()
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    environment["D4RL_SUPPRESS_IMPORT_ERROR"] = "1"
    launched = [sys.executable, "-S", "-c", _LAUNCHER, *command]
    result = subprocess.run(launched, capture_output=True, text=True, env=environment)
    if result.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stderr}")
    return Cost(*map(float, result.stdout.split()))


def in_turn(commands, rounds):
    """Run the commands one after another, `rounds` times over; return each one's median cost."""
    costs = [[run(command) for command in commands] for _ in range(rounds)]
    return [
        Cost(*map(statistics.median, zip(*runs, strict=True))) for runs in zip(*costs, strict=True)
    ]
