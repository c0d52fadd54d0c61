"""Looks for cliffs: every command, export and sampler, on every shape of input, by every route.

Each cell is one run, in CPU seconds, beside the floor of its job (see `floors`). The shell and the
pipe are whole processes, and so is their floor. Python is timed after the imports, as its floor is,
and also on a tenth of the input. All the cells go to build/bench/grid.csv, the worst first.
"""

import csv
import os
import shlex
import sys
from functools import partial
from typing import NamedTuple

import h5py
import numpy as np

import offlinekit
from benchmarks import data, floors, timing
from benchmarks.jobs import OFFLINEKIT, OUT, Row
from offlinekit.training import UniformSampler, Windows

# A cell that takes longer than this may take up to this many times its floor.
SLOW_SECONDS, MOST_TIMES_FLOOR = 0.5, 3
# Ten times the input may take this many times as long. Caches hold the smaller one better.
MOST_GROWTH = 15


def walks(episodes, length, widths={"observations": data.OBSERVED}):  # noqa: B006
    """Random walks, which start anew in each episode."""
    rng, steps = np.random.default_rng(episodes), episodes * length
    arrays = {}
    for path, width in widths.items():
        moves = rng.standard_normal((episodes, length, width), np.float32) / 100
        moves[:, 0] *= 500
        arrays[path] = moves.cumsum(axis=1).reshape(steps, width)
    return arrays | {
        "actions": rng.uniform(-1, 1, (steps, data.ACTED)).astype(np.float32),
        "rewards": rng.random(steps, np.float32),
        "terminals": np.zeros(steps, bool),
        "timeouts": np.arange(steps) % length == length - 1,
    }


def save(arrays, path, **options):
    ends = np.flatnonzero(arrays["timeouts"]) + 1
    dataset = offlinekit.from_arrays(arrays, lengths=np.diff(ends, prepend=0), fps=30)
    offlinekit.save(dataset, path, **options)


def many_fields(path, tenths):
    save(walks(10 * tenths, 500, {f"observations/f{n}": 1 for n in range(200)}), path)


def many_files(path, tenths):
    path.mkdir()
    arrays = walks(50 * tenths, 200)
    for number in range(50 * tenths):
        with h5py.File(path / f"episode_{number}.hdf5", "w") as file:
            file.update({name: values[200 * number :][:200] for name, values in arrays.items()})


def cameras(codec, path, tenths):
    """Three cameras of 160 x 120 that pan over a pattern."""
    arrays, rng = (
        walks(tenths, 100, {"observations/state": data.OBSERVED}),
        np.random.default_rng(0),
    )
    for number in range(3):
        scene = rng.integers(256, size=(15, 160, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
        frames = [scene[:, step : step + 160] for step in range(100 * tenths)]
        arrays[f"observations/camera{number}"] = np.stack(frames)
    save(arrays, path, image_codec=codec)


SHAPES = {
    "tiny": lambda path, tenths: save(walks(tenths, 50), path),
    "short episodes": lambda path, tenths: save(walks(500 * tenths, 20), path),
    "long episodes": lambda path, tenths: save(walks(4, 25_000 * tenths), path),
    "200 fields": many_fields,
    "500 files": many_files,
    "200 shards": lambda path, tenths: save(walks(40 * tenths, 500), path, shard_size="1000steps"),
    **{f"{codec} cameras": partial(cameras, codec) for codec in ("pixels", "jpeg", "h264", "av1")},
}


class Job(NamedTuple):
    command: str
    options: dict
    floor: str
    # Whether it takes its input twice.
    is_double: bool = False

    @property
    def name(self):
        return f"export --to {self.options['to']}" if self.command == "export" else self.command

    def words(self, source):
        """Return its arguments for the shell, but for the output."""
        words = [self.command, source]
        for name, value in self.options.items():
            words += [f"--{name.replace('_', '-')}"] + ([] if value is True else [value])
        return words

    @property
    def writes(self):
        return self.command not in ("info", "check", "diff")

    def call(self, source):
        function = getattr(offlinekit, self.command)
        inputs = [source, source] if self.is_double else [source]
        if self.command in ("convert", "export", "report"):
            function(source, OUT, **self.options)
        elif self.command == "stats" or not self.writes:
            function(*inputs, **self.options)
        else:
            offlinekit.save(function(*inputs, **self.options), OUT)


COMMANDS = [
    Job("convert", {}, "copy"),
    Job("select", {"top": "50%"}, "copy"),
    Job("mask", {"name": "early", "first": 5}, "copy"),
    Job("mix", {}, "copy", is_double=True),
    Job("normalize", {}, "copy"),
    Job("edit", {"clip": "actions=0.5"}, "copy"),
    Job("derive", {"returns_to_go": True}, "copy"),
    Job("resample", {"every": 2}, "copy"),
    Job("info", {}, "read"),
    Job("stats", {}, "read"),
    Job("diff", {}, "read", is_double=True),
    Job("check", {}, "decode"),
    Job("report", {}, "decode"),
    *(Job("export", {"to": to}, "unpack") for to in ("ted", "zarr")),
    *(Job("export", {"to": to}, "group") for to in ("minari", "robomimic")),
]
# These need one vector of observations.
FLAT = [Job("absorb", {}, "copy"), *(Job("export", {"to": to}, "copy") for to in ("d4rl", "dice"))]
LEROBOT, RLDS = (Job("export", {"to": to}, "copy") for to in ("lerobot", "rlds"))


def jobs_for(shape):
    """Exports that would encode frames anew are left to the jobs on real footage."""
    if shape.endswith("cameras"):
        copying = {"jpeg cameras": [RLDS], "h264 cameras": [LEROBOT], "av1 cameras": [LEROBOT]}
        return [*COMMANDS, *copying.get(shape, [])]
    if shape == "200 fields":
        return COMMANDS
    # LeRobot needs a rate, which loose files do not state.
    return [*COMMANDS, *FLAT, RLDS, *([] if shape == "500 files" else [LEROBOT])]


def draw_transitions(source):
    dataset = offlinekit.open(source)
    sampler = UniformSampler(dataset, 256)
    for _ in range(dataset.steps // 256):
        sampler.sample()


def draw_windows(source):
    windows, rng = Windows(source, seq_length=2), np.random.default_rng(0)
    for _ in range(len(windows) // 256):
        windows[rng.integers(len(windows), size=256)]


class Cell(NamedTuple):
    shape: str
    job: str
    route: str
    seconds: float
    floor: float
    growth: float | None = None

    @property
    def ratio(self):
        return self.seconds / self.floor

    @property
    def is_cliff(self):
        is_steep = self.ratio > MOST_TIMES_FLOOR or (self.growth or 0) > MOST_GROWTH
        return self.seconds > SLOW_SECONDS and is_steep


def in_python(function, *arguments):
    """Return the CPU seconds of a call, with those of the processes that it starts."""
    timing.remove(OUT)
    before = sum(os.times()[:4])
    function(*arguments)
    return max(sum(os.times()[:4]) - before, 0.01)  # The clock ticks a hundred times a second.


def in_shell(job, source, *, is_piped):
    words = job.words("-" if is_piped else source) + ([source] if job.is_double else [])
    line = shlex.join(map(str, [OFFLINEKIT, *words])) + (' -o "$1"' if job.writes else "")
    if is_piped:
        line = f"{OFFLINEKIT} convert {shlex.quote(str(source))} -o - | {line}"
    return timing.run(timing.shell(line, OUT)).cpu_seconds


def cells_of(shape):
    make = data.made_once(SHAPES[shape])
    tenth, source = (make(f"grid-{shape.replace(' ', '-')}-{size}", size) for size in (1, 10))
    jobs = jobs_for(shape)
    in_process, as_process = {}, {}
    for floor in dict.fromkeys(job.floor for job in jobs):
        in_process[floor] = in_python(getattr(floors, floor), source, OUT)
        timing.remove(OUT)
        as_process[floor] = timing.run([sys.executable, floors.__file__, floor, source, OUT])

    for job in jobs:
        copies = 2 if job.is_double else 1
        small, whole = (in_python(job.call, each) for each in (tenth, source))
        floor = copies * in_process[job.floor]
        yield Cell(shape, job.name, "Python", whole, floor, whole / small)
        floor = as_process[job.floor].cpu_seconds + (copies - 1) * in_process[job.floor]
        for route in ("shell", "pipe"):
            seconds = in_shell(job, source, is_piped=route == "pipe")
            yield Cell(shape, job.name, route, seconds, floor)
    if not shape.endswith("cameras"):
        floor = in_python(floors.gather, source)
        for name, draw in (("UniformSampler", draw_transitions), ("Windows", draw_windows)):
            small, whole = (in_python(draw, each) for each in (tenth, source))
            yield Cell(shape, name, "Python", whole, floor, whole / small)


def grid(options):
    cells = []
    for shape in SHAPES:  # The first, being tiny, does the imports.
        print(f"The grid: {shape}", file=sys.stderr)
        cells += cells_of(shape)
    cells.sort(key=lambda cell: (cell.is_cliff, cell.ratio), reverse=True)
    with open(data.FOLDER / "grid.csv", "w", newline="") as file:
        csv.writer(file).writerows([Cell._fields, *cells])

    cliffs = [cell for cell in cells if cell.is_cliff]
    target = f"{MOST_TIMES_FLOOR}x"
    for cell in cliffs:
        result = f"{cell.ratio:.1f}x the time"
        if cell.growth:
            result += f", {cell.growth:.0f}x that of a tenth"
        job, costs = f"`{cell.job}`, {cell.shape}, {cell.route}", (cell.seconds, cell.floor)
        ours, theirs = (f"{seconds:.2f} CPU s" for seconds in costs)
        yield Row(job, ours, "its floor", theirs, result, target, False)
    slow = sum(cell.seconds > SLOW_SECONDS for cell in cells)
    result = f"{slow} take over {SLOW_SECONDS} s, and {len(cliffs)} of those miss"
    yield Row(f"the grid: {len(cells)} cells", "", "", "", result, target, not cliffs)
