"""A small input of every readable kind: by name, a function that writes one at a path."""

import csv
import json
import pickle
from types import SimpleNamespace

import numpy as np

import offlinekit
from tests.support.data import rollouts, write_hdf5
from tests.support.droid import write_tree

ARRAYS = rollouts([70, 90, 80])
EPISODES = [rollouts([5], seed=seed) for seed in range(3)]


def exported(to):
    return lambda path: offlinekit.export(
        offlinekit.open(write_hdf5("raw", ARRAYS), fps=10), path, to=to
    )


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


def write_maniskill(folder):
    """Episodes that succeed at their fourth step and go on, past the limit of 4."""
    arrays, episodes = {}, []
    for id, steps in {0: 5, 2: 6, 10: 7}.items():
        rng, has_succeeded = np.random.default_rng(id), np.arange(steps) >= 3
        members = {
            "obs": rng.random((steps + 1, 3)),
            "env_states/actors/cube": rng.random((steps + 1, 13)),
            "actions": rng.random((steps, 2)),
            **dict.fromkeys(("terminated", "truncated", "success"), has_succeeded),
        }
        arrays |= {f"traj_{id}/{name}": values for name, values in members.items()}
        episodes.append(
            {"episode_id": id, "episode_seed": 100 + id, "elapsed_steps": steps, "success": True}
        )
    env = {"env_id": "PickCube-v1", "env_kwargs": {"obs_mode": "state"}, "max_episode_steps": 4}
    folder.mkdir()
    path = folder / "trajectory.h5"
    path.with_suffix(".json").write_text(json.dumps({"env_info": env, "episodes": episodes}))
    return write_hdf5(path, arrays)


def write_imitation(folder, infos=("{}", "{}", "{}")):
    """Two files as `datasets` writes them. `infos` has that of each step of each episode."""
    import pyarrow as pa

    folder.mkdir()
    rows = [
        {
            "obs": [*steps["observations"].tolist(), steps["next_observations"][-1].tolist()],
            "acts": steps["actions"].tolist(),
            "infos": [info] * 5,
            "terminal": number < 2,
            "rews": steps["rewards"].tolist(),
        }
        for number, (steps, info) in enumerate(zip(EPISODES, infos, strict=True))
    ]
    parts = {"data-00000-of-00002.arrow": rows[:2], "data-00001-of-00002.arrow": rows[2:]}
    for name, part in parts.items():
        table = pa.Table.from_pylist(part)
        with pa.ipc.new_stream(folder / name, table.schema) as stream:
            stream.write_table(table)
    state = {"_data_files": [{"filename": name} for name in parts]}
    (folder / "state.json").write_text(json.dumps(state))
    return folder


def steps_as_dicts(arrays):
    return [
        dict(zip(arrays, row, strict=True))
        for row in zip(*(values.tolist() for values in arrays.values()), strict=True)
    ]


def write_csv(path, arrays):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, arrays)
        writer.writeheader()
        writer.writerows(steps_as_dicts(arrays))


def write_json_lines(path, arrays):
    path.write_text("\n".join(map(json.dumps, steps_as_dicts(arrays))))


def write_parquet(path, arrays):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist(steps_as_dicts(arrays)), path)


def table_folder(write, ending, parts):
    def write_all(path):
        path.mkdir()
        for number, arrays in enumerate(parts):
            write(path / f"{number}.{ending}", arrays)

    return write_all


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
    "zarr": exported("zarr"),
    "aloha": exported("aloha"),
    "lerobot": exported("lerobot"),
    "lerobot v2": exported("lerobot-v2"),
    "npz": npz(np.savez),
    "compressed npz": npz(np.savez_compressed),
    "npy folder": npy_folder,
    "pickle": lambda path: path.write_bytes(pickle.dumps(EPISODES)),
    "pickled object": lambda path: path.write_bytes(pickle.dumps(SimpleNamespace(**ARRAYS))),
    "rlds": exported("rlds"),
    "maniskill": write_maniskill,
    "imitation": write_imitation,
    "csv episodes": table_folder(write_csv, "csv", EPISODES),
    "json lines parts": table_folder(write_json_lines, "jsonl", [rollouts([4, 5]), rollouts([6])]),
    "parquet table": lambda path: write_parquet(path, ARRAYS),
}
