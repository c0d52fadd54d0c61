"""A small input of every readable kind: by name, a function that writes one at a path."""

import pickle

import numpy as np

import offlinekit
from tests.support.data import rollouts, write_hdf5
from tests.support.droid import write_tree

ARRAYS = rollouts([70, 90, 80])
EPISODES = [rollouts([5], seed=seed) for seed in range(3)]


def exported(to):
    return lambda path: offlinekit.export(write_hdf5("raw", ARRAYS), path, to=to)


def npz(save):
    def write(path):
        with open(path, "wb") as file:
            save(file, **ARRAYS)

    return write


def npy_folder(path):
    path.mkdir()
    for number, episode in enumerate(EPISODES):
        np.save(path / f"{number}.npy", episode)


def minari_tables(data_format):
    def write(path):
        from gymnasium.spaces import Box
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_storage import MinariStorage

        path.mkdir()
        storage = MinariStorage.new(
            path.absolute() / "data", Box(-99, 99, (3,)), Box(-1, 1, (2,)), data_format=data_format
        )
        steps = EPISODES[0]
        observations = np.concatenate([steps["observations"], steps["next_observations"][-1:]])
        flags = {"terminations": list(steps["terminals"]), "truncations": list(steps["timeouts"])}
        episode = EpisodeBuffer(
            observations=observations,
            actions=steps["actions"],
            rewards=list(steps["rewards"]),
            **flags,
        )
        storage.update_episodes([episode] * 2)

    return write


INPUTS = {
    "d4rl": lambda path: write_hdf5(path, ARRAYS | {"metadata/name": "x"}, compression="gzip"),
    "canonical": lambda path: offlinekit.save(
        offlinekit.normalize(write_hdf5("raw", ARRAYS)), path
    ),
    "shards": lambda path: offlinekit.save(write_hdf5("raw", ARRAYS), path, shard_size="100steps"),
    "minari": exported("minari"),
    "arrow": minari_tables("arrow"),
    "parquet": minari_tables("parquet"),
    "robomimic": exported("robomimic"),
    "droid": lambda path: write_tree(path, 2, frames=10),
    "npz": npz(np.savez),
    "compressed npz": npz(np.savez_compressed),
    "npy folder": npy_folder,
    "pickle": lambda path: path.write_bytes(pickle.dumps(EPISODES)),
}
