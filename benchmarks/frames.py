"""Camera data: sizes, stages that copy or leave out frames, random access and memory.

The footage is a real robot's head camera (`lerobot/v21-g1` under OFFLINEKIT_REAL_DATA): 614 frames
in two episodes, cropped and scaled to 224 x 224, with their 26 states and 26 actions. Larger files
repeat those episodes. Without that folder these jobs are not offered.
"""

import os
import shutil
import subprocess
import time
from fractions import Fraction
from itertools import islice
from pathlib import Path
from statistics import median

import av
import numpy as np
from pyarrow import parquet

import offlinekit
from benchmarks import data, timing
from benchmarks.jobs import OFFLINEKIT, OUT, Row, time_row
from offlinekit.dataset.join import concatenate
from offlinekit.training import Windows
from tests.support import droid

CAMERA, SIDE = "observations/camera", 224
LARGE_BYTES = 1_000_000_000
LEROBOT = Path(".venv-lerobot/bin/python")


def recorded_episodes():
    root = Path(os.environ["OFFLINEKIT_REAL_DATA"], "lerobot/v21-g1")
    for path in sorted(root.glob("videos/*/*/*.mp4")):
        with av.open(str(path)) as container:
            scaled = [
                frame.reformat(298, SIDE, "rgb24", interpolation="AREA").to_ndarray()[:, 37:261]
                for frame in container.decode(video=0)
            ]
        table = parquet.read_table(next(root.glob(f"data/*/{path.stem}.parquet")))
        yield {
            CAMERA: np.stack(scaled),
            "observations/state": np.float32(table["observation.state"].to_pylist()),
            "actions": np.float32(table["action"].to_pylist()),
        }


@data.made_once
def footage(path, codec):
    source = offlinekit.from_episodes(recorded_episodes()) if codec == "pixels" else small("pixels")
    offlinekit.save(source, path, image_codec=codec)


def small(codec):
    return footage(f"frames-{codec}.hdf5", codec)


@data.made_once
def repeated(path, source, copies):
    """Each copy has a name of its own, or its clips would be known for the same and stored once."""
    names = [path.with_name(f"copy-{number}") for number in range(copies)]
    for name in names:
        os.link(source, name)
    offlinekit.save(concatenate([offlinekit.open(name) for name in names]), path)


def large(codec, size=LARGE_BYTES):
    copies = round(size / small(codec).stat().st_size)
    return repeated(f"frames-{codec}-{copies}.hdf5", small(codec), copies)


def frame_sizes(options):
    steps = offlinekit.open(small("pixels")).steps
    gzip = small("pixels").stat().st_size / steps
    for codec, target in (("jpeg", 7), ("av1", 30)):
        size = small(codec).stat().st_size / steps
        sizes = f"{size / 1e3:.1f} kB", "as gzip", f"{gzip / 1e3:.0f} kB"
        ratio = gzip / size
        yield Row(f"a step, as `{codec}`", *sizes, f"1/{ratio:.0f}", f"1/{target}", ratio >= target)


def frame_stages(options):
    split = ["--split", "train=0.9", "--split", "valid=0.1"]
    rounds = min(options.rounds, 3)
    for codec in ("pixels", "jpeg", "av1"):
        source, label = large(codec), f"1 GB of `{codec}`"
        mask = [OFFLINEKIT, "mask", source, *split, "-o", OUT]
        # offlinekit puts its output on the disk, so the copy is put there too.
        copy = timing.shell(f'cp {source} "$1" && sync "$1"', OUT)
        unsynced = timing.shell(f'cp {source} "$1"', OUT)
        plain, theirs, ours = timing.in_turn([unsynced, copy, mask], rounds)
        assert offlinekit.open(OUT)[CAMERA].encoding == offlinekit.open(source)[CAMERA].encoding
        yield time_row(f"`mask`, {label}", ours, "`cp` and `sync`", theirs, 2.5)
        yield time_row("the same", ours, "`cp` alone", plain, 2.5)

        for stage in (
            ["mask", source, *split],
            ["select", source, "--sample", "90%", "--first", "200"],
            ["mix", source, source],
            ["normalize", source],
        ):
            thin = [OFFLINEKIT, *stage, "--thin", "-o", OUT]
            info, ours = timing.in_turn([[OFFLINEKIT, "info", source], thin], rounds)
            share, ratio = OUT.stat().st_size / source.stat().st_size, ours.seconds / info.seconds
            result, met = f"{share:.2%} of the size, {ratio:.1f}x", share < 0.01 and ratio <= 2
            yield Row(f"`{stage[0]} --thin`, {label}", ours, "`info`", info, result, "1%, 2x", met)


def frame_memory(options):
    for codec, arguments in (
        ("pixels", ["convert", "--image-codec", "jpeg"]),
        ("jpeg", ["select", "--first", "200"]),
        ("av1", ["convert", "--image-codec", "jpeg"]),
    ):
        sources = (large(codec, copies * small(codec).stat().st_size) for copies in (3, 30))
        few, many = (timing.run([OFFLINEKIT, *arguments, each, "-o", OUT]) for each in sources)
        job, ratio = f"`{' '.join(arguments)}`, `{codec}`", many.megabytes / few.megabytes
        result = f"{ratio:.2f}x memory"
        yield Row(f"{job}, 18,420 frames", many, "1,842", few, result, "1.2x", ratio <= 1.2)


@data.made_once
def droid_footage(path):
    """Two DROID episodes, whose three cameras show 250 frames of the footage as 720p H.264."""
    droid.write_tree(path, 2, 250, frames=250)
    source = min(Path(os.environ["OFFLINEKIT_REAL_DATA"]).glob("lerobot/v21-g1/videos/*/*/*.mp4"))
    with av.open(str(source)) as old, av.open(str(made := path / "camera.mp4"), "w") as new:
        stream = new.add_stream("libx264", 60, width=1280, height=720)
        for number, frame in enumerate(islice(old.decode(video=0), 250)):
            scaled = frame.reformat(1280, 720)
            scaled.pts, scaled.time_base, scaled.pict_type = number, Fraction(1, 60), 0
            new.mux(stream.encode(scaled))
        new.mux(stream.encode())
    for camera in path.rglob("MP4/*.mp4"):
        camera.unlink()
        shutil.copy(made, camera)
    made.unlink()


def droid_estimate(options):
    """What an episode costs, for the estimate in docs/cluster.md."""
    command = [OFFLINEKIT, "convert", droid_footage("droid-footage"), "--jobs", "1", "-o", OUT]
    for codec in ("pixels", "jpeg", "av1", "copy"):
        size = [] if codec == "copy" else ["--image-size", "320x180"]
        cost = timing.run([*command, *size, "--image-codec", codec])
        result = f"{cost.seconds / 2:.2g} s and {OUT.stat().st_size / 2e6:.3g} MB an episode"
        job = f"`convert --jobs 1`, 2 DROID episodes of real footage, to `{codec}`"
        yield Row(job, cost, "", "", result, "", True)


def run_lerobot(*arguments):
    script = Path(__file__).with_name("lerobot_frames.py")
    command = [LEROBOT, script, *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(data.FOLDER / "hf")}
    return subprocess.run(command, check=True, capture_output=True, env=environment).stdout


@data.made_once
def lerobot_dataset(path, *length):
    run_lerobot("write", path, small("pixels"), *length)


def frames_per_cpu_second(path, offsets=None):
    windows = Windows(path, offsets=offsets)
    rows = np.random.default_rng(0).permutation(len(windows)).tolist()
    windows[0]
    start = time.process_time()
    for row in rows:
        windows[row]
    return len(rows) / (time.process_time() - start)


def loaders(options):
    """Both sides in PyTorch's DataLoader, in one process. Ours reads LeRobot's own folder too."""
    job = "`DataLoader`, random frames per CPU second, from"
    for folder, episodes in (
        (lerobot_dataset("frames-lerobot"), "2"),
        (lerobot_dataset("frames-lerobot-short", "6"), "about 100"),
    ):
        printed = run_lerobot("load", folder, folder, small("jpeg"))
        theirs, bare, ours, of_jpeg = map(float, printed.splitlines()[-1].split())
        figures = f"{ours:,.0f}", "`LeRobotDataset`", f"{theirs:,.0f}"
        result = f"{ours / theirs:.2f}x, in {bare / ours:.2f}x the time of bare decoding"
        met = ours / theirs >= 2 or bare / ours <= 1.15
        source = f"LeRobot's own video of {episodes} episodes"
        yield Row(f"{job} {source}", *figures, result, "2x, or 1.15x", met)
    figures, ratio = (f"{of_jpeg:,.0f}", *figures[1:]), of_jpeg / theirs
    yield Row(f"{job} `jpeg`", *figures, f"{ratio:.1f}x", "5x", ratio >= 5)


def frames_with_actions(options):
    folder, frames = lerobot_dataset("frames-lerobot"), {CAMERA: [-1, 0]}
    rounds = [
        (
            float(run_lerobot("read", folder).split()[-1]),
            frames_per_cpu_second(small("jpeg"), frames),
            frames_per_cpu_second(small("jpeg"), frames | {"actions": range(16)}),
        )
        for _ in range(min(options.rounds, 3))
    ]
    theirs, alone, ours = map(median, zip(*rounds, strict=True))
    job = "`Windows`, items of 2 `jpeg` frames and 16 actions per CPU second", f"{ours:,.0f}"
    cost, speed = alone / ours, ours / theirs
    yield Row(*job, "2 frames alone", f"{alone:,.0f}", f"{cost:.2f}x the cost", "1.2x", cost <= 1.2)
    yield Row(*job, "`LeRobotDataset`", f"{theirs:,.0f}", f"{speed:.1f}x", "5x", speed >= 5)


_ALL = [frame_sizes, frame_stages, frame_memory, loaders, frames_with_actions, droid_estimate]
JOBS = _ALL if os.environ.get("OFFLINEKIT_REAL_DATA") else []
