"""Looks for cliffs: every command, export and sampler, on every shape of input, by every route.

Each cell is in CPU seconds, beside the floor of its job (see `floors`). The shell, the pipe and the
recipe are whole processes, and so is their floor. Python is timed after the imports, as its floor
is, and also on a tenth of the input. A floor is the best of three runs, and so is a cell that
misses. All the cells go to build/bench/grid.csv, the worst first.
"""

import csv
import operator
import os
import shlex
import sys
from typing import NamedTuple

import numpy as np

import offlinekit
from benchmarks import data, floors, timing
from benchmarks.jobs import OFFLINEKIT, OUT, Row
from benchmarks.shapes import SHAPES, inputs_of
from offlinekit.training import UniformSampler, Windows

# A cell that takes longer than this may take up to this many times its floor.
SLOW_SECONDS, MOST_TIMES_FLOOR = 0.5, 3
# Ten times the input may take this many times as long. Caches hold the smaller one better.
MOST_GROWTH = 15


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

    @property
    def gives_dataset(self):
        return self.writes and self.command not in ("export", "report", "stats")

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
    Job("export", {"to": "ted"}, "tensors"),
    Job("export", {"to": "zarr"}, "chunks"),
    *(Job("export", {"to": to}, "group") for to in ("minari", "robomimic")),
]
# These need one vector of observations.
FLAT = [Job("absorb", {}, "copy"), *(Job("export", {"to": to}, "copy") for to in ("d4rl", "dice"))]
LEROBOT, RLDS = Job("export", {"to": "lerobot"}, "table"), Job("export", {"to": "rlds"}, "copy")


def jobs_for(name):
    """Exports that would encode frames anew are left to the jobs on real footage."""
    shape = SHAPES[name]
    if shape.frames == "foreign":
        return [job._replace(floor="pack") if job.floor == "copy" else job for job in COMMANDS]
    if shape.frames:
        copying = {"jpeg": [RLDS], "h264": [LEROBOT], "av1": [LEROBOT]}
        return [*COMMANDS, *copying.get(shape.frames, [])]
    if name in ("200 fields", "LeRobot"):  # Their observations are a group.
        return [*COMMANDS, RLDS, *([LEROBOT] if name == "LeRobot" else [])]
    return [*COMMANDS, *FLAT, RLDS, *([LEROBOT] if shape.states_rate else [])]


def draw_transitions(source):
    dataset = offlinekit.open(source)
    size = floors.batch_size(dataset.steps)
    sampler = UniformSampler(dataset, size)
    for _ in range(dataset.steps // size):
        sampler.sample()


def draw_windows(source):
    windows, rng = Windows(source, seq_length=2), np.random.default_rng(0)
    size = floors.batch_size(len(windows))
    for _ in range(len(windows) // size):
        windows[rng.integers(len(windows), size=size)]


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


def command_for(job, source, route):
    """Return what runs a job by a route other than Python."""
    words = job.words("-" if route == "pipe" else source) + ([source] if job.is_double else [])
    line = shlex.join(map(str, [OFFLINEKIT, *words])) + (' -o "$1"' if job.writes else "")
    if route == "pipe":
        line = f"{OFFLINEKIT} convert {shlex.quote(str(source))} -o - | {line}"
    if route != "recipe":
        return timing.shell(line, OUT)
    recipe = data.FOLDER / "grid.toml"
    timing.run(timing.shell(line, recipe))
    return [OFFLINEKIT, "run", recipe, "-o", OUT]


def in_process(*command):
    return timing.run(command).cpu_seconds


def best(measure, *arguments):
    return min(measure(*arguments) for _ in range(3))


def python_cell(shape, name, function, floor):
    def measured(tries):
        small, whole = (tries(in_python, function, each) for each in inputs_of(shape))
        return Cell(shape, name, "Python", whole, floor, whole / small)

    cell = measured(operator.call)
    return measured(best) if cell.is_cliff else cell


def cells_of(shape):
    jobs, arguments = jobs_for(shape), (inputs_of(shape)[1], OUT, SHAPES[shape].length)

    def whole_floor(floor):
        timing.remove(OUT)
        return in_process(sys.executable, floors.__file__, floor, *arguments)

    names = dict.fromkeys(job.floor for job in jobs)
    after_imports = {name: best(in_python, getattr(floors, name), *arguments) for name in names}
    with_imports = {name: best(whole_floor, name) for name in names}
    for job in jobs:
        again = after_imports[job.floor] if job.is_double else 0
        yield python_cell(shape, job.name, job.call, after_imports[job.floor] + again)
        for route in ("shell", "pipe", *(["recipe"] if job.gives_dataset else [])):
            command = command_for(job, arguments[0], route)
            floor = with_imports[job.floor] + again
            cell = Cell(shape, job.name, route, in_process(*command), floor)
            yield cell._replace(seconds=best(in_process, *command)) if cell.is_cliff else cell

    floor = best(in_python, floors.gather, *arguments)
    if SHAPES[shape].frames:  # Each frame is drawn twice: once as a next observation.
        floor += after_imports["decode"]
    for name, draw in (("UniformSampler", draw_transitions), ("Windows", draw_windows)):
        yield python_cell(shape, name, draw, floor)


def grid(options):
    cells = []
    for shape in dict.fromkeys(
        ["tiny", *(options.shapes or SHAPES)]
    ):  # The first does the imports.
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
