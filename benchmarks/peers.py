"""The usual way to do each job: `python benchmarks/peers.py JOB RESULT INPUT...`.

Each imports only what it needs. It saves its arrays to RESULT, unless that is `-`, as when timed.
"""

import sys
from pathlib import Path

import h5py
import numpy as np


def read(path):
    """Every array in the file, as D4RL's `get_dataset` loads them."""
    arrays = {}

    def load(name, node):
        if isinstance(node, h5py.Dataset):
            arrays[name] = node[()]

    with h5py.File(path) as file:
        file.visititems(load)
    return arrays


def smodice(expert, offline):
    """A loop over rows, then standardizing, then absorbing states."""
    rows = {
        key: [] for key in ("observations", "next_observations", "actions", "rewards", "terminals")
    }
    experts, initial = [], []
    for data, most, label in ((read(expert), 200, 1.0), (read(offline), None, 0.0)):
        episodes, is_first = 0, True
        for i in range(len(data["rewards"]) - 1):
            if episodes == most:
                break
            if data["timeouts"][i]:
                episodes, is_first = episodes + 1, True
                continue
            observation = data["observations"][i].astype(np.float32)
            if is_first:
                initial.append(observation)
            rows["observations"].append(observation)
            rows["next_observations"].append(data["observations"][i + 1].astype(np.float32))
            rows["actions"].append(data["actions"][i].astype(np.float32))
            rows["rewards"].append(data["rewards"][i].astype(np.float32))
            rows["terminals"].append(is_first := bool(data["terminals"][i]))
            experts.append(label)
            episodes += is_first
    lists = rows | {"experts": experts, "initial_observations": initial}
    arrays = {key: np.array(values, np.float32) for key, values in lists.items()}

    mean, std = arrays["observations"].mean(0), arrays["observations"].std(0)
    for key in ("observations", "next_observations", "initial_observations"):
        arrays[key] = np.pad((arrays[key] - mean) / (std + 1e-10), ((0, 0), (0, 1)))
    arrays["rewards"] = (arrays["rewards"] - arrays["rewards"].mean()) / (
        arrays["rewards"].std() + 1e-10
    )
    ends, state = arrays["terminals"] == 1, np.eye(len(mean) + 1, dtype=np.float32)[-1]
    arrays["next_observations"][ends] = state
    loops = {key: arrays[key][ends] for key in (*rows, "experts")}
    loops["observations"][:], loops["rewards"][:] = state, 0
    return arrays | {key: np.concatenate([arrays[key], loops[key]]) for key in loops}


def qlearning(path):
    import d4rl
    from gym.spaces import Box

    env = d4rl.offline_env.OfflineEnv()
    env.observation_space, env.action_space = Box(-np.inf, np.inf, (17,)), Box(-1, 1, (6,))
    return d4rl.qlearning_dataset(env, env.get_dataset(h5path=path))


def minari(path):
    from minari import MinariDataset

    episodes = list(MinariDataset(Path(path, "data")).iterate_episodes())
    return {
        "observations": np.concatenate([episode.observations[:-1] for episode in episodes]),
        "next_observations": np.concatenate([episode.observations[1:] for episode in episodes]),
        "actions": np.concatenate([episode.actions for episode in episodes]),
        "rewards": np.concatenate([episode.rewards for episode in episodes]),
        "terminals": np.concatenate([episode.terminations for episode in episodes]),
        "timeouts": np.concatenate([episode.truncations for episode in episodes]),
    }


def demos(path):
    """Every array of every demo of a robomimic file, in order, end to end."""
    with h5py.File(path) as file:
        groups = [file[f"data/demo_{number}"] for number in range(len(file["data"]))]
        names = {"actions": "actions", "rewards": "rewards", "dones": "terminals"}
        names["states"] = "infos/states"
        for key in groups[0]["obs"]:
            names[f"obs/{key}"] = f"observations/{key}"
            names[f"next_obs/{key}"] = f"next_observations/{key}"
        return {ours: np.concatenate([g[name][()] for g in groups]) for name, ours in names.items()}


def stats(path):
    figures = {}
    with h5py.File(path) as file:
        for name in (
            "observations",
            "actions",
            "rewards",
            *(f"infos/{key}" for key in file["infos"]),
        ):
            values = file[name][()]
            mean, std = values.mean(0, np.float64), values.std(0, np.float64)
            quantiles = np.quantile(values, [0.01, 0.99], axis=0)
            figures[name] = np.stack([mean, std, values.min(0), values.max(0), *quantiles])
    return figures


def droid(tree, output):
    """Copy each trajectory's arrays, and its frames at 128 px under gzip, to one file."""
    import av

    with h5py.File(output, "w") as out:
        for number, path in enumerate(sorted(Path(tree).rglob("trajectory.h5"))):
            for name, values in read(path).items():
                out[f"{number}/{name}"] = values
            for video in sorted(path.parent.glob("recordings/MP4/*.mp4")):
                with av.open(str(video)) as container:
                    frames = [
                        frame.to_ndarray(
                            width=128, height=128, format="rgb24", interpolation="AREA"
                        )
                        for frame in container.decode(video=0)
                    ]
                options = {"chunks": (1, 128, 128, 3), "compression": "gzip"}
                out.create_dataset(
                    f"{number}/images/{video.stem}", data=np.stack(frames), **options
                )
    return {}


if __name__ == "__main__":
    job, result, *inputs = sys.argv[1:]
    arrays = globals()[job](*inputs)
    if result != "-":
        np.savez(result, **arrays)
