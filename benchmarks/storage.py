"""What files cost: inflating, checking and syncing, chains of commands, and many shards."""

import shutil
import sys
from pathlib import Path

import h5py
import numpy as np

import offlinekit
from benchmarks import data, timing
from benchmarks.jobs import (
    OFFLINEKIT,
    OUT,
    PEERS,
    RESULT,
    Row,
    assert_agree,
    canonical,
    smodice_arguments,
    speed_row,
    time_row,
)

_MAKEFILE = """
READ = --qlearning --keep observations --keep actions --keep rewards
dataset.hdf5: absorbed.hdf5; $(KIT) export $< --to dice -o $@
absorbed.hdf5: normalized.hdf5; $(KIT) absorb $< --thin -o $@
normalized.hdf5: mixed.hdf5 stats.json
	$(KIT) normalize $< --stats stats.json --field 'observations|rewards' --eps 1e-10 --thin -o $@
stats.json: mixed.hdf5; $(KIT) stats $< -o $@
mixed.hdf5: expert.hdf5 offline.hdf5; $(KIT) mix --expert $< --offline offline.hdf5 --thin -o $@
expert.hdf5:; $(KIT) convert $(EXPERT) $(READ) --limit 200 -o $@
offline.hdf5:; $(KIT) convert $(OFFLINE) $(READ) -o $@
"""


def makefile(options):
    """What `run smodice` does, as seven commands."""
    inputs, folder = (data.expert(), data.offline()), data.FOLDER / "makefile"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "Makefile").write_text(_MAKEFILE)
    settings = [f"KIT={OFFLINEKIT}", f"EXPERT={inputs[0]}", f"OFFLINE={inputs[1]}"]
    make = [shutil.which("make"), "-j2", "-C", folder, *settings]
    timing.run([sys.executable, PEERS, "smodice", RESULT, *inputs])
    costs = []
    for _ in range(options.rounds):
        for made in (*folder.glob("*.hdf5"), *folder.glob("*.json")):
            made.unlink()
        costs.append(timing.run(make))
    with h5py.File(folder / "dataset.hdf5") as file:
        assert_agree(file, np.load(RESULT), 2e-3)  # The loop sums in float32.
    (loop,) = timing.in_turn(
        [[sys.executable, PEERS, "smodice", "-", *inputs]], min(3, options.rounds)
    )
    job = "the same as seven commands with `--thin`, under `make -j2`"
    yield speed_row(job, sorted(costs)[len(costs) // 2], "h5py and a loop over rows", loop, 5)


def inflating(options):
    path, raw = data.offline(), data.FOLDER / "inflated"
    bare = [sys.executable, Path(__file__).with_name("inflate.py"), path, "-o", raw]
    ours, theirs = timing.in_turn([[OFFLINEKIT, "convert", path, "-o", OUT], bare], options.rounds)
    # The script also writes the next observations, which a canonical file has no need of.
    assert raw.stat().st_size > OUT.stat().st_size
    job, against = "`convert`, 1M-row gzip D4RL file", "only inflating and writing, in two threads"
    yield time_row(job, ours, against, theirs, 1.4)


def safety(options):
    """What checking and syncing cost. A foreign input has no digests to check."""
    file = canonical("canonical-1M.hdf5", 1)
    for job, arguments, unsafe in (
        ("convert", ["convert", data.offline()], ["--no-sync"]),
        ("normalize", ["normalize", file], ["--no-sync", "--accept-edits"]),
        ("run smodice", smodice_arguments(), ["--no-sync"]),
    ):
        command = [OFFLINEKIT, *arguments, "-o", OUT]
        safe, bare = timing.in_turn([command, [*command, *unsafe]], options.rounds)
        yield time_row(f"`{job}`, 1M rows", safe, f"with `{' '.join(unsafe)}`", bare, 1.15)


def pipe(options):
    """What `run smodice` does, as one pipe."""
    reading = "--qlearning --keep observations --keep actions --keep rewards"
    inputs = f"--expert {data.expert()} --expert-episodes 200 --offline {data.offline()}"
    steps = [
        f"mix {inputs} {reading} -o -",
        "normalize - --field 'observations|rewards' --eps 1e-10 -o -",
        "absorb - -o -",
        'export - --to dice -o "$1"',
    ]
    piped = data.FOLDER / "piped.hdf5"
    line = timing.shell(" | ".join(f"{OFFLINEKIT} {step}" for step in steps), piped)
    recipe = [OFFLINEKIT, *smodice_arguments(), "-o", OUT]
    ours, theirs = timing.in_turn([line, recipe], options.rounds)
    with h5py.File(piped) as file, h5py.File(OUT / "dataset.hdf5") as expected:
        assert_agree(file, {key: expected[key][()] for key in expected}, 1e-6)
    yield time_row("the same as a pipe of four commands", ours, "`run smodice`", theirs, 1.4)


def if_changed(options):
    """With nothing to do, against the quickest command that opens a file."""
    start = [OFFLINEKIT, "info", data.d4rl("tiny.hdf5", 1000, 200)]
    for job, arguments in (
        ("`convert --if-changed`, 1M rows", ["convert", data.offline()]),
        ("`convert --if-changed`, 10M rows", ["convert", data.offline(10)]),
        ("`run smodice --if-changed`", smodice_arguments()),
    ):
        timing.run([OFFLINEKIT, *arguments, "-o", OUT])
        again = [OFFLINEKIT, *arguments, "-o", OUT, "--if-changed"]
        ours, theirs = timing.in_turn([again, start], options.rounds)
        yield time_row(f"{job}, with nothing to do", ours, "`info` of a tiny file", theirs, 1.3)


@data.made_once
def shard_folder(path, count):
    """Of 15 short episodes each, as the whole of DROID would have."""
    steps = 60 * count
    arrays = {
        "observations": np.random.default_rng(0).standard_normal((steps, 3)),
        "rewards": np.ones(steps),
    }
    dataset = offlinekit.from_arrays(arrays, lengths=np.full(steps // 4, 4))
    offlinekit.save(dataset, path, shard_size="60steps")


def shards(options):
    folder = shard_folder("shards-6000", 6000)
    opening = f"import offlinekit; assert offlinekit.open({str(folder)!r}).episodes == 90_000"
    commands = {"open": [sys.executable, "-c", opening], "info": [OFFLINEKIT, "info", folder]}
    costs = timing.in_turn(commands.values(), min(3, options.rounds))
    for name, cost in zip(commands, costs, strict=True):
        yield Row(f"`{name}`, 90,000 episodes in 6,000 shards", cost, "", "", "", "", True)


JOBS = [pipe, makefile, inflating, safety, if_changed, shards]
