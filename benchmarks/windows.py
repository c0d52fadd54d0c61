"""Time `Windows` against robomimic's `SequenceDataset`, both with their low_dim cache.

    python benchmarks/windows.py FOLDER [--camera]

Each side reads its own format of the same episodes, which are generated in FOLDER. "ready" is the
time from a path to a dataset with its cache filled. "batch" is the time to fetch 256 random windows
of 10 steps, with next observations, as stacked arrays, in a run of such batches. The last line
printed is JSON, of medians. A camera's frames are in neither side's cache.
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
CAMERA, SIDE = "agentview_image", 84
BATCH_SIZE, SEQ_LENGTH = 256, 10
ROUNDS = 5


def film(rng, episodes):
    """A pattern of coloured squares that drifts, so that gzip gains as it does on a rendering."""
    squares = rng.integers(256, size=(episodes, SIDE // 4, SIDE // 4, 3), dtype=np.uint8)
    pattern = squares.repeat(4, axis=1).repeat(4, axis=2)
    return np.stack([np.roll(pattern, step, axis=2) for step in range(STEPS + 1)], axis=1)


def generate(folder, camera):
    episodes = EPISODES // 10 if camera else EPISODES
    rng, rows = np.random.default_rng(0), episodes * STEPS
    observations = {
        key: rng.standard_normal((episodes, STEPS + 1, width), np.float32)
        for key, width in WIDTHS.items()
    }
    if camera:
        observations[CAMERA] = film(rng, episodes)
    with h5py.File(folder / "flat.hdf5", "w") as file:
        for key, values in observations.items():
            file[f"observations/{key}"] = np.concatenate(values[:, :-1])
            file[f"next_observations/{key}"] = np.concatenate(values[:, 1:])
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


def peer_dataset(folder, cameras):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return SequenceDataset(
            str(folder / "robomimic.hdf5"),
            obs_keys=[*WIDTHS, *cameras],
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


def main(folder, camera):
    folder.mkdir(parents=True, exist_ok=True)
    generate(folder, camera)
    cameras, batches = ([CAMERA], 2) if camera else ([], 20)
    kinds = {"low_dim": list(WIDTHS), "rgb": cameras}
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": kinds})
    times = {side: {"ready": [], "batch": []} for side in ("ours", "peer")}
    rng = np.random.default_rng(1)
    # The sides take turns, so that a busy spell of the machine slows both.
    for _ in range(ROUNDS):
        ours = timed(times["ours"]["ready"], our_dataset, folder)
        peer = timed(times["peer"]["ready"], peer_dataset, folder, cameras)
        np.testing.assert_equal(len(ours), len(peer))
        draws = rng.integers(len(ours), size=(batches, BATCH_SIZE))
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
    parser.add_argument("--camera", action="store_true", help="add frames, to fewer episodes")
    main(**vars(parser.parse_args()))
