"""The inputs of the grid. Each is made at its full size, ten tenths, and at one tenth."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import h5py
import numpy as np
import zarr

import offlinekit
from benchmarks import data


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


def dataset_of(arrays):
    ends = np.flatnonzero(arrays["timeouts"]) + 1
    return offlinekit.from_arrays(arrays, lengths=np.diff(ends, prepend=0), fps=30)


def canonical(episodes, length, path, tenths, **options):
    offlinekit.save(dataset_of(walks(episodes * tenths, length)), path, **options)


def long_episodes(path, tenths):
    offlinekit.save(dataset_of(walks(4, 25_000 * tenths)), path)


def many_fields(path, tenths):
    widths = {f"observations/f{number}": 1 for number in range(200)}
    offlinekit.save(dataset_of(walks(10 * tenths, 500, widths)), path)


def many_files(ending, path, tenths):
    path.mkdir()
    arrays = walks(50 * tenths, 200)
    for number in range(50 * tenths):
        episode = {name: values[200 * number :][:200] for name, values in arrays.items()}
        if ending == "npz":
            np.savez_compressed(path / f"episode_{number}", **episode)
            continue
        with h5py.File(path / f"episode_{number}.hdf5", "w") as file:
            file.update(episode)


def gzip_log(path, tenths):
    with h5py.File(path, "w") as file:
        for name, values in walks(100 * tenths, 1000).items():
            file.create_dataset(name, data=values, compression="gzip")


def exported(to, path, tenths):
    made = path.with_name("grid-v0")  # Minari wants such a name.
    offlinekit.export(dataset_of(walks(100 * tenths, 500)), made, to=to)
    # Without its record, it is read as another tool's dataset is.
    (made / ".offlinekit.json").unlink()
    made.rename(path)


def filmed(tenths):
    """Three cameras of 160 x 120 that pan over a pattern."""
    arrays = walks(tenths, 100, {"observations/state": data.OBSERVED})
    rng = np.random.default_rng(0)
    for number in range(3):
        scene = rng.integers(256, size=(15, 160, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
        frames = [scene[:, step : step + 160] for step in range(100 * tenths)]
        arrays[f"observations/camera{number}"] = np.stack(frames)
    return arrays


def cameras(codec, path, tenths):
    offlinekit.save(dataset_of(filmed(tenths)), path, image_codec=codec)


def logged_cameras(compression, path, tenths):
    """In the chunks that h5py chooses, which each hold a patch of many frames."""
    with h5py.File(path, "w") as file:
        for name, values in filmed(tenths).items():
            file.create_dataset(name, data=values, compression=compression)


def zarr_cameras(path, tenths):
    """A replay buffer of diffusion_policy, with 50 frames to a chunk."""
    root, arrays = zarr.open_group(path, mode="w", zarr_format=2), filmed(tenths)
    root.create_array("meta/episode_ends", data=np.flatnonzero(arrays.pop("timeouts")) + 1)
    del arrays["terminals"]
    for name, values in arrays.items():
        theirs = name.removeprefix("observations/").removesuffix("s")
        root.create_array(f"data/{theirs}", data=values, chunks=(50, *values.shape[1:]))


class Shape(NamedTuple):
    make: Callable
    # The steps of an episode, at the full size.
    length: int
    # How its frames are stored: a codec of a canonical file, or `foreign`.
    frames: str | None = None
    states_rate: bool = True


SHAPES = {
    "tiny": Shape(partial(canonical, 1, 50), 50),
    "short episodes": Shape(partial(canonical, 500, 20), 20),
    "long episodes": Shape(long_episodes, 250_000),
    "200 fields": Shape(many_fields, 500),
    "200 shards": Shape(partial(canonical, 40, 500, shard_size="1000steps"), 500),
    "500 files": Shape(partial(many_files, "hdf5"), 200, states_rate=False),
    "500 npz files": Shape(partial(many_files, "npz"), 200, states_rate=False),
    "gzip log": Shape(gzip_log, 1000, states_rate=False),
    "Minari": Shape(partial(exported, "minari"), 500, states_rate=False),
    "LeRobot": Shape(partial(exported, "lerobot"), 500),
    **{
        f"{codec} cameras": Shape(partial(cameras, codec), 100, codec)
        for codec in ("pixels", "jpeg", "h264", "av1")
    },
    "gzip cameras": Shape(partial(logged_cameras, "gzip"), 100, "foreign"),
    "lzf cameras": Shape(partial(logged_cameras, "lzf"), 100, "foreign"),
    "Zarr cameras": Shape(zarr_cameras, 100, "foreign"),
}


def inputs_of(shape):
    """Return the path of a tenth of a shape's input, and that of the whole."""
    make = data.made_once(SHAPES[shape].make)
    return [make(f"grid-{shape.replace(' ', '-')}-{tenths}", tenths) for tenths in (1, 10)]
