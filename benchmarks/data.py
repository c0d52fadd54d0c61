"""Makes the benchmarks' inputs, stored as each format's own tools store them."""

import shutil
from functools import wraps
from pathlib import Path

import h5py
import numpy as np

FOLDER = Path("build/bench").absolute()
OBSERVED, ACTED = 17, 6


def made_once(make):
    """Have `make(path, ...)` run only if `FOLDER/name` is not there yet."""

    @wraps(make)
    def path_of(name, *arguments):
        path, partial = FOLDER / name, FOLDER / "partial" / name
        if not path.exists():
            shutil.rmtree(partial.parent, ignore_errors=True)
            partial.parent.mkdir(parents=True)
            make(partial, *arguments)
            partial.rename(path)
        return path

    return path_of


@made_once
def d4rl(path, steps, mean_length, seed=0):
    """A MuJoCo v2 file: gzip, automatic chunks, infos. Episodes of 1,000 steps time out."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 2 * mean_length, 2 * steps // min(mean_length, 500) + 9).clip(
        max=1000
    )
    last = lengths.cumsum() - 1
    lengths, last = lengths[last < steps], last[last < steps]
    observations = rng.standard_normal((steps, OBSERVED), np.float32)
    following = np.roll(observations, -1, axis=0)
    following[last] = rng.standard_normal((len(last), OBSERVED), np.float32)
    arrays = {
        "observations": lambda: observations,
        "next_observations": lambda: following,
        "actions": lambda: rng.uniform(-1, 1, (steps, ACTED)).astype(np.float32),
        "rewards": lambda: rng.standard_normal(steps, np.float32),
        "terminals": lambda: np.isin(np.arange(steps), last[lengths < 1000]),
        "timeouts": lambda: np.isin(np.arange(steps), last[lengths == 1000]),
        "infos/qpos": lambda: rng.standard_normal((steps, 9)),
        "infos/qvel": lambda: rng.standard_normal((steps, 9)),
        "infos/action_log_probs": lambda: rng.standard_normal(steps),
    }
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values(), compression="gzip")
        file["metadata/algorithm"] = np.bytes_("SAC")


def expert():
    return d4rl("expert-1M.hdf5", 1_000_000, 5000, 1)


def offline(millions=1):
    return d4rl(f"offline-{millions}M.hdf5", millions * 1_000_000, 200)


@made_once
def minari(path, episodes, steps):
    """Written by minari itself."""
    from gymnasium.spaces import Box
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    rng = np.random.default_rng(0)
    path.mkdir()
    spaces = Box(-np.inf, np.inf, (OBSERVED,), np.float64), Box(-1, 1, (ACTED,))
    storage = MinariStorage.new(path / "data", *spaces, data_format="hdf5")
    storage.update_metadata({"dataset_id": path.name, "minari_version": "0.5.4"})
    storage.update_episodes(
        EpisodeBuffer(
            seed=seed,
            observations=rng.standard_normal((steps + 1, OBSERVED)),
            actions=rng.uniform(-1, 1, (steps, ACTED)).astype(np.float32),
            rewards=rng.standard_normal(steps),
            terminations=np.zeros(steps, bool),
            truncations=np.arange(steps) == steps - 1,
            infos={},
        )
        for seed in range(episodes)
    )


@made_once
def robomimic(path, demos, steps):
    """The arrays and attributes of robomimic's low-dimensional Lift."""
    rng = np.random.default_rng(0)
    widths = {"object": 10, "robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2}
    with h5py.File(path, "w") as file:
        for number in range(demos):
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs.update(num_samples=steps, model_file="<mujoco/>")
            for key, width in widths.items():
                rows = rng.standard_normal((steps + 1, width))
                demo[f"obs/{key}"], demo[f"next_obs/{key}"] = rows[:-1], rows[1:]
            demo["actions"], demo["states"] = rng.random((steps, 7)), rng.random((steps, 32))
            demo["rewards"], demo["dones"] = rng.random(steps), np.arange(steps) // (steps - 1)


@made_once
def droid(path, episodes, steps=250, size=(1280, 720)):
    """Episodes with three H.264 videos each."""
    from tests.support.droid import write_tree

    write_tree(path, episodes, steps, frames=steps, size=size)
