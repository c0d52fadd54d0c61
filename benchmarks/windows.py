"""Time `Windows` against robomimic's `SequenceDataset`, both with their low_dim cache.

    python benchmarks/windows.py FOLDER

Each side reads its own format of the same episodes, which are generated in FOLDER. "ready" is the
time from a path to a dataset with its cache filled. "batch" is the time to fetch 256 random windows
of 10 steps, with next observations, as stacked arrays, in a run of such batches. The last line
printed is JSON, of medians.
"""

import argparse
import io
import json
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import median

import h5py
import numpy as np
from robomimic.utils import obs_utils
from robomimic.utils.dataset import SequenceDataset

import offlinekit
from offlinekit.training import Windows

# The size and the keys of robomimic's multi-human, low-dimensional sets.
EPISODES, STEPS = 300, 200
WIDTHS = {"object": 14, "robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2}
BATCH_SIZE, SEQ_LENGTH = 256, 10
ROUNDS, BATCHES = 5, 20


def generate(folder):
    rng, rows = np.random.default_rng(0), EPISODES * STEPS
    with h5py.File(folder / "flat.hdf5", "w") as file:
        for key, width in WIDTHS.items():
            states = rng.standard_normal((EPISODES, STEPS + 1, width), np.float32)
            file[f"observations/{key}"] = states[:, :-1].reshape(rows, width)
            file[f"next_observations/{key}"] = states[:, 1:].reshape(rows, width)
        file["actions"] = rng.standard_normal((rows, 7), np.float32)
        file["rewards"] = rng.standard_normal(rows, np.float32)
        file["terminals"] = np.arange(rows) % STEPS == STEPS - 1
    offlinekit.convert(folder / "flat.hdf5", folder / "canonical.hdf5")
    offlinekit.export(folder / "canonical.hdf5", folder / "robomimic.hdf5", to="robomimic")


def our_dataset(folder):
    return Windows(
        folder / "canonical.hdf5",
        fields=["rewards", "terminals"],
        seq_length=SEQ_LENGTH,
        next_observations=True,
        cache="low_dim",
    )


def peer_dataset(folder):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return SequenceDataset(
            str(folder / "robomimic.hdf5"),
            obs_keys=list(WIDTHS),
            dataset_keys=["actions", "rewards", "dones"],
            seq_length=SEQ_LENGTH,
            load_next_obs=True,
            hdf5_cache_mode="low_dim",
        )


def stacked(items):
    if isinstance(items[0], dict):
        return {key: stacked([item[key] for item in items]) for key in items[0]}
    return np.stack(items)


def peer_batch(dataset, indices):
    return stacked([dataset[index] for index in indices.tolist()])


def require_equal(ours, theirs):
    names = {"obs": "observations", "next_obs": "next_observations", "dones": "terminals"}
    np.testing.assert_equal({key: ours[names.get(key, key)] for key in theirs}, theirs)


def timed(seconds, function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    seconds.append(time.perf_counter() - start)
    return result


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    generate(folder)
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": list(WIDTHS)}})
    times = {side: {"ready": [], "batch": []} for side in ("ours", "peer")}
    rng = np.random.default_rng(1)
    # The sides take turns, so that a busy spell of the machine slows both.
    for _ in range(ROUNDS):
        ours = timed(times["ours"]["ready"], our_dataset, folder)
        peer = timed(times["peer"]["ready"], peer_dataset, folder)
        np.testing.assert_equal(len(ours), len(peer))
        draws = rng.integers(len(ours), size=(BATCHES, BATCH_SIZE))
        for indices in draws:
            timed(times["ours"]["batch"], ours.__getitem__, indices)
        for indices in draws:
            require_equal(ours[indices], timed(times["peer"]["batch"], peer_batch, peer, indices))
    medians = {side: {k: median(each) for k, each in jobs.items()} for side, jobs in times.items()}
    ratios = {f"{k}_ratio": medians["peer"][k] / medians["ours"][k] for k in ("batch", "ready")}
    print(json.dumps(ratios | medians))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a scratch folder for the generated data")
    main(parser.parse_args().folder)
