"""Small inputs for tests."""

from pathlib import Path

import h5py
import numpy as np

GOLDEN = Path(__file__).parents[1] / "golden"


def write_hdf5(path, arrays, **options):
    """Write a dict of arrays, keyed by path. `options` apply to those that have rows."""
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(options if np.ndim(values) else {}))
    return path


def read_hdf5(path):
    """Return every array in a file, by path."""
    arrays = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda name, node: (
                arrays.update({name: node[()]}) if isinstance(node, h5py.Dataset) else None
            )
        )
    return arrays


def flags(steps, rows):
    values = np.zeros(steps, bool)
    values[list(rows)] = True
    return values


def counting(steps, terminals=(), timeouts=(), **others):
    """D4RL arrays whose observation, action and reward are the row's number.

    `timeouts=None` leaves that key out.
    """
    rows = np.arange(steps, dtype=np.float32)
    arrays = {
        "observations": rows[:, None].copy(),
        "actions": rows[:, None].copy(),
        "rewards": rows,
        "terminals": flags(steps, terminals),
    }
    if timeouts is not None:
        arrays["timeouts"] = flags(steps, timeouts)
    return arrays | others


def rollouts(lengths, terminated=None, *, seed=0, width=3, next_observations=True):
    """D4RL arrays of random walks. By default every second episode ends in a terminal."""
    rng = np.random.default_rng(seed)
    terminated = np.arange(len(lengths)) % 2 == 0 if terminated is None else np.array(terminated)
    walks = [
        (rng.normal(0, 5, width) + rng.normal(0, 0.1, (n + 1, width)).cumsum(0)).astype(np.float32)
        for n in lengths
    ]
    steps, last = sum(lengths), np.cumsum(lengths) - 1
    arrays = {
        "observations": np.concatenate([walk[:-1] for walk in walks]),
        "actions": rng.uniform(-1, 1, (steps, 2)).astype(np.float32),
        "rewards": rng.normal(1, 1, steps).astype(np.float32),
        "terminals": flags(steps, last[terminated]),
        "timeouts": flags(steps, last[~terminated]),
    }
    if next_observations:
        arrays["next_observations"] = np.concatenate([walk[1:] for walk in walks])
    return arrays


def rows_of(dataset):
    """Return the row numbers in each episode of a dataset made from `counting` arrays."""
    rows = dataset["observations"][:, 0].astype(int)
    return [part.tolist() for part in np.split(rows, np.cumsum(dataset.lengths)[:-1])]


def set_rows(field):
    return np.flatnonzero(field[:]).tolist()


def assert_golden(arrays, name):
    """Compare with SMODICE's arrays, whose `experts` stops before the self-loops."""
    golden = dict(np.load(GOLDEN / name))
    assert arrays.keys() == golden.keys()
    assert len(arrays["experts"]) == len(arrays["observations"])
    for key, values in (arrays | {"experts": arrays["experts"][: golden["N"]]}).items():
        np.testing.assert_allclose(values, golden[key], 0, 1e-4, err_msg=key, strict=True)
