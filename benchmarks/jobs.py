"""The benchmarks. Each checks that the results agree, and yields rows of the table."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

import offlinekit
from benchmarks import batches as sampling
from benchmarks import data, lerobot_exports, timing
from tests.support.droid import ROLES, SERIALS

OFFLINEKIT = Path(sys.executable).with_name("offlinekit")
PEERS = Path(__file__).with_name("peers.py")
OUT, RESULT = data.FOLDER / "out", data.FOLDER / "peer.npz"


class Row(NamedTuple):
    job: str
    ours: object
    against: str
    theirs: object
    result: str
    target: str
    met: bool


def against_peer(arguments, peer, inputs, rounds):
    """The first, untimed, round warms the caches and saves the peer's arrays."""
    ours = [OFFLINEKIT, *arguments, "-o", OUT]
    timing.run(ours)
    timing.run([sys.executable, PEERS, peer, RESULT, *inputs])
    theirs, ours = timing.in_turn([[sys.executable, PEERS, peer, "-", *inputs], ours], rounds)
    return ours, theirs, np.load(RESULT)


def speed_row(job, ours, against, theirs, target):
    ratio = theirs.seconds / ours.seconds
    return Row(job, ours, against, theirs, f"{ratio:.1f}x", f"{target}x", ratio >= target)


def time_row(job, ours, against, theirs, most):
    """For a job that may take up to `most` times as long as another."""
    ratio, of_cpu = ours.seconds / theirs.seconds, ours.cpu_seconds / theirs.cpu_seconds
    result = f"{ratio:.2f}x the time ({of_cpu:.2f}x CPU)"
    return Row(job, ours, against, theirs, result, f"{most}x", ratio <= most)


def assert_agree(ours, theirs, tolerance=0):
    for key in (key for key in theirs if not key.startswith("metadata")):
        np.testing.assert_allclose(ours[key], theirs[key], tolerance, tolerance, err_msg=key)


def smodice_arguments(millions=1):
    return [
        "run",
        "smodice",
        f"--set=expert={data.expert()}",
        f"--set=offline={data.offline(millions)}",
    ]


def smodice(options):
    inputs = data.expert(), data.offline()
    ours, theirs, expected = against_peer(smodice_arguments(), "smodice", inputs, options.rounds)
    with h5py.File(OUT / "dataset.hdf5") as file:
        assert_agree(file, expected, 2e-3)  # The loop sums in float32.
    speed, memory = theirs.seconds / ours.seconds, theirs.megabytes / ours.megabytes
    result, met = f"{speed:.1f}x, 1/{memory:.1f} memory", speed >= 9 and memory >= 6
    job = "`run smodice`, 200 expert episodes and 1M rows"
    yield Row(job, ours, "h5py and a loop over rows", theirs, result, "9x, 1/6", met)


def convert(options):
    path = data.offline()
    ours, theirs, expected = against_peer(["convert", path], "read", [path], options.rounds)
    timeouts = np.append(expected["timeouts"][:-1], ~expected["terminals"][-1])
    assert_agree(offlinekit.load(OUT), {**expected, "timeouts": timeouts})
    yield speed_row("`convert`, 1M-row gzip D4RL file", ours, "h5py only reading it", theirs, 1.5)


def qlearning(options):
    path = data.offline()
    ours, theirs, expected = against_peer(
        ["convert", path, "--qlearning"], "qlearning", [path], options.rounds
    )
    timing.remove(OUT.with_suffix(".npz"))
    offlinekit.export(OUT, OUT.with_suffix(".npz"), to="dice")
    assert_agree(np.load(OUT.with_suffix(".npz")), expected)
    yield speed_row("`convert --qlearning`", ours, "`d4rl.qlearning_dataset`", theirs, 5)


def minari(options):
    for episodes, steps, target in ((1000, 1000, 3), (5000, 20, 4)):
        path = data.minari(f"made{episodes}x{steps}-v0", episodes, steps)
        ours, theirs, expected = against_peer(["convert", path], "minari", [path], options.rounds)
        assert_agree(offlinekit.load(OUT), expected)
        job = f"`convert`, Minari, {episodes:,} x {steps:,} steps"
        yield speed_row(job, ours, "`iterate_episodes`", theirs, target)


def robomimic(options):
    path = data.robomimic("robomimic-5000x20.hdf5", 5000, 20)
    ours, theirs, expected = against_peer(
        ["convert", path], "demos", [path], options.rounds // 3 + 1
    )
    assert_agree(offlinekit.load(OUT), expected)
    job = "`convert`, robomimic, 5,000 x 20 steps"
    yield speed_row(job, ours, "h5py reading each array", theirs, 3)


def lerobot(options):
    if not lerobot_exports.can_run():
        print("lerobot: skipped. It needs .venv-lerobot and OFFLINEKIT_REAL_DATA.", file=sys.stderr)
        return
    for job, ours, against, theirs, target in lerobot_exports.measure(options.rounds):
        costs = f"{ours:.3g} CPU s", f"LeRobot: {against}", f"{theirs:.3g} CPU s"
        yield Row(job, *costs, f"{theirs / ours:.1f}x", f"{target}x", theirs / ours >= target)


@data.made_once
def canonical(path, millions):
    offlinekit.convert(data.offline(millions), path)


def stats(options):
    path = canonical("canonical-1M.hdf5", 1)
    ours, theirs, expected = against_peer(["stats", path], "stats", [path], options.rounds)
    names = ("mean", "std", "min", "max", "q01", "q99")
    fields = json.loads(OUT.read_text())["fields"]
    assert_agree(
        {path: np.squeeze([f[name] for name in names]) for path, f in fields.items()},
        expected,
        1e-6,
    )
    yield speed_row("`stats`, 1M rows, exact quantiles", ours, "h5py and NumPy", theirs, 1.5)


def droid(options):
    tree, copy = data.droid("droid-8", 8), data.FOLDER / "peer.hdf5"
    arguments = ["convert", tree, "--image-size", "128x128"]
    ours, theirs, _ = against_peer(arguments, "droid", [tree, copy], options.rounds)
    with h5py.File(copy) as expected, offlinekit.open(OUT) as dataset:
        for role, serial in zip(ROLES, SERIALS, strict=True):
            frames = np.concatenate([expected[f"{number}/images/{serial}"] for number in range(8)])
            gaps = np.abs(dataset[f"observations/images/{role}"][:].astype(np.int16) - frames)
            assert gaps.mean(axis=(1, 2, 3)).max() < 2, role  # Scalers round differently.
    job = "`convert`, 8 DROID episodes, 3 x 250 frames of 720p to 128 px"
    yield speed_row(job, ours, "an h5py and PyAV loop", theirs, 1.8)

    plain, skipping = timing.in_turn(
        [[OFFLINEKIT, *arguments, *more, "-o", OUT] for more in ([], ["--on-error", "skip"])], 3
    )
    yield time_row("the same, with `--on-error skip`", skipping, "without it", plain, 1.1)

    trees = [data.droid(f"droid-small-{count}", count, 100, (320, 180)) for count in (10, 200)]
    few, many = timing.in_turn(
        [[OFFLINEKIT, "convert", t, *arguments[2:], "-o", OUT] for t in trees], 1
    )
    ratio = many.megabytes / few.megabytes
    yield Row(
        "`convert`, 200 video episodes",
        many,
        "10 episodes",
        few,
        f"{ratio:.2f}x memory",
        "1.2x",
        ratio <= 1.2,
    )


def scale(options):
    def commands(millions):
        raw, file = data.offline(millions), canonical(f"canonical-{millions}M.hdf5", millions)
        return {
            "convert": ["convert", raw],
            "convert --qlearning": ["convert", raw, "--qlearning"],
            "run smodice": smodice_arguments(millions),
            "stats": ["stats", file],
            "normalize": ["normalize", file],
            "absorb": ["absorb", file],
            "mix": ["mix", file, file],
            "select --top": ["select", file, "--top", "50%"],
            "select --where-step": ["select", file, "--where-step", "reward > -2"],
            "mask --split": ["mask", file, "--split", "a=0.9", "--split", "b=0.1"],
            "edit --clip": ["edit", file, "--clip", "actions=0.5"],
            "derive --returns-to-go": ["derive", file, "--returns-to-go"],
            "export --to dice": ["export", file, "--to", "dice"],
            "report": ["report", file],
            "check": ["check", file],
            "diff": ["diff", file, file],
        }

    for (name, small), large in zip(commands(1).items(), commands(10).values(), strict=True):
        output = [] if name in ("check", "diff") else ["-o", OUT]
        one, ten = timing.in_turn(
            [[OFFLINEKIT, *each, *output] for each in (small, large)], min(3, options.rounds)
        )
        ratio = ten.seconds / one.seconds
        met = ratio <= 11 and ten.megabytes < 400
        yield Row(
            f"`{name}`, 10M rows", ten, "1M rows", one, f"{ratio:.1f}x the time", "11x, 400 MB", met
        )


def short_episodes(options):
    """Each one-step episode adds a final observation and its columns, so the file is larger."""
    inputs, sizes = [data.d4rl("one-step-1M.hdf5", 1_000_000, 1), data.offline()], []
    commands = [[OFFLINEKIT, "convert", path, "-o", OUT] for path in inputs]
    for command in commands:
        timing.run(command)
        sizes.append(OUT.stat().st_size)
    short, long = timing.in_turn(commands, options.rounds)
    job, allowed = "`convert`, 1M one-step episodes", round(sizes[0] / sizes[1], 2)
    yield time_row(job, short, "1M rows in long ones", long, allowed)


def startup(options):
    ours, theirs = timing.in_turn(
        [[OFFLINEKIT, "--help"], [sys.executable, "-c", "import click"]], 31
    )
    yield time_row("`offlinekit --help`", ours, "`import click`", theirs, 2)


def windows(options):
    def measure(name, *flags):
        command = [options.peers, Path(__file__).with_name("windows.py"), data.FOLDER / name]
        done = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    low_dim, filmed = measure("windows"), measure("windows-camera", "--camera")
    for figures, key, job, target in (
        (low_dim, "batch", "a batch of 256 x 10 steps", 30),
        (low_dim, "ready", "ready to use", 10),
        (filmed, "batch", "the same batch with a camera", 1),
    ):
        ours, theirs = (f"{figures[side][key]:.3g} s" for side in ("ours", "peer"))
        ratio = figures[f"{key}_ratio"]
        yield Row(
            f"`Windows`, {job}",
            ours,
            "`SequenceDataset`",
            theirs,
            f"{ratio:.1f}x",
            f"{target}x",
            ratio >= target,
        )


def batches(options):
    jobs = {
        "goals": ("goal-conditioned", "OGBench's way"),
        "chunks": ("5-step, with action chunks", "Q-chunking's way"),
    }
    for key, (ours, theirs) in sampling.measure(options.rounds).items():
        job, peer = jobs[key]
        yield Row(
            f"a batch of 1,024, {job}",
            f"{1e3 * ours:.2f} ms",
            f"{peer}, in NumPy",
            f"{1e3 * theirs:.2f} ms",
            f"{theirs / ours:.1f}x",
            "1x",
            ours <= theirs,
        )


JOBS = [
    smodice,
    convert,
    qlearning,
    minari,
    robomimic,
    lerobot,
    stats,
    droid,
    short_episodes,
    startup,
    windows,
    batches,
    scale,
]
