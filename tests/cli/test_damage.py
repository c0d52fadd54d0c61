"""Seeded damage to every input format: a clear error or a right result, never a crash or a hang."""

import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import offlinekit
from tests.support.data import rollouts, write_hdf5
from tests.support.droid import write_tree
from tests.support.rules import assert_canonical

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
    "droid": lambda path: write_tree(path, 1, frames=10),
    "npz": npz(np.savez),
    "compressed npz": npz(np.savez_compressed),
    "npy folder": npy_folder,
    "pickle": lambda path: path.write_bytes(pickle.dumps(EPISODES)),
}


@pytest.fixture(params=INPUTS)
def trial(request, run):
    """Damage one file of a fresh copy of the input, convert it, and return the arrays or None."""
    INPUTS[request.param](clean := Path("clean-v0"))

    def convert(damage, rng):
        copy = Path("copy-v0")
        shutil.rmtree(copy, ignore_errors=True)
        (shutil.copytree if clean.is_dir() else shutil.copy)(clean, copy)
        files = [path for path in (copy, *sorted(copy.rglob("[!.]*"))) if path.is_file()]
        damage(files[rng.integers(len(files))], rng)
        Path("out").unlink(missing_ok=True)
        try:
            offlinekit.convert(copy, "out")
        except offlinekit.DataError as error:
            assert "copy-v0" in str(error) and not Path("out").exists()
            return None
        return assert_canonical("out")

    return convert


def steps_of(arrays):
    return {k: v for k, v in arrays.items() if not k.startswith(("metadata", "episodes/attrs"))}


def truncate(path, rng):
    data = path.read_bytes()
    path.write_bytes(data[: rng.integers(len(data))])


def restructure(path, rng):
    """Remove a file or an HDF5 object, or put one of another shape, type or kind in its place."""
    if not h5py.is_hdf5(path):
        return path.write_text(rng.choice(["{}", "[]", "null", '{"data_format": 3}']))
    with h5py.File(path, "r+") as file:
        names = []
        file.visit(names.append)
        name = names[rng.integers(len(names))]
        old = file[name][()] if isinstance(file[name], h5py.Dataset) else np.zeros(3)
        del file[name]
        shorter, text = np.atleast_1d(old)[:-1], np.full(np.shape(old), "x", "S1")
        compound = np.zeros(np.shape(old), "f4,i2")
        choices = [
            None,
            3,
            shorter,
            text,
            compound,
            h5py.Empty("f4"),
            h5py.SoftLink("/gone"),
            np.dtype("f4"),
        ]
        if (choice := rng.integers(len(choices) + 1)) == len(choices):
            file.create_group(name)
        elif choices[choice] is not None:
            file[name] = choices[choice]
    return None


def scribble(path, rng):
    data = bytearray(path.read_bytes())
    for place in rng.integers(min(len(data), 4000), size=3):
        data[place] = rng.integers(256)
    path.write_bytes(data)


def test_a_truncated_input_is_refused_or_read_right(trial):
    rng = np.random.default_rng(0)
    whole = trial(lambda path, rng: None, rng)
    results = [trial(truncate, rng) for _ in range(15)]
    assert any(result is None for result in results)
    for result in (result for result in results if result is not None):
        np.testing.assert_equal(steps_of(result), steps_of(whole))


@pytest.mark.parametrize("damage", [restructure, scribble])
def test_a_damaged_structure_is_refused_or_gives_a_valid_file(trial, damage):
    rng = np.random.default_rng(0)
    assert any([trial(damage, rng) is None for _ in range(30)])  # noqa: C419  All of them must run.
