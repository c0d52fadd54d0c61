"""Episodes with known values, and the ways in which people save them."""

import pickle

import numpy as np
from numpy.testing import assert_array_equal

import offlinekit
from tests.support.data import flags, write_hdf5


def save_as(path, value):
    """Save a value as the path's ending says; with no ending, as a folder of `.npy` files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    ending = path.suffix.lower()
    if ending in (".hdf5", ".h5"):
        return write_hdf5(path, value)
    if not ending:
        for name, values in value.items():
            save_as(path / f"{name}.npy", values)
        return path
    with open(path, "wb") as file:
        if ending == ".npz":
            np.savez_compressed(file, **value)
        elif ending == ".npy":
            np.save(file, value)
        else:
            pickle.dump(value, file)
    return path


def walks(lengths, seed=0):
    """Episodes with T+1 observations and no value of zero. Every second one ends in a terminal."""
    rng = np.random.default_rng(seed)
    return [
        {
            "observations": np.float32(
                rng.normal(0, 9, 3) + rng.normal(0, 0.1, (n + 1, 3)).cumsum(0)
            ),
            "actions": np.float32(rng.uniform(0.1, 1, (n, 2))),
            "rewards": np.float32(rng.uniform(1, 2, n)),
            "terminals": flags(n, [] if number % 2 else [-1]),
            "timeouts": flags(n, [-1] if number % 2 else []),
        }
        for number, n in enumerate(lengths)
    ]


def with_next(episode):
    rows = episode["observations"]
    return episode | {"observations": rows[:-1], "next_observations": rows[1:]}


def with_dummy_row(episode, actions, rewards, value=0):
    """Add a dummy row to the actions and rewards, at the "first" or "last" end. Flags go last."""
    rows = dict(episode)
    ends = {"actions": actions, "rewards": rewards, "terminals": "first", "timeouts": "first"}
    for name, end in ends.items():
        dummy = np.full_like(episode[name][:1], value if name in ("actions", "rewards") else 0)
        rows[name] = np.concatenate([dummy, episode[name]][:: 1 if end == "first" else -1])
    return rows


def without(arrays, *names):
    return {name: values for name, values in arrays.items() if name not in names}


def joined(dicts):
    return {name: np.concatenate([each[name] for each in dicts]) for name in dicts[0]}


def stacked(dicts, axis=0):
    return {name: np.stack([each[name] for each in dicts], axis) for name in dicts[0]}


def transitions(episodes):
    return joined([with_next(episode) for episode in episodes])


def assert_episodes(dataset, episodes, known=True):
    """Compare a dataset with episodes of T+1 observations. `known` says which have their last."""
    assert dataset.lengths.tolist() == [len(each["observations"]) - 1 for each in episodes]
    loaded, expected = offlinekit.load(dataset), transitions(episodes)
    has_next = np.ones(dataset.steps, bool)
    has_next[dataset.last_rows] = known
    assert_array_equal(loaded["has_next"], has_next)
    expected["next_observations"][~has_next] = expected["observations"][~has_next]
    for name, values in expected.items():
        assert_array_equal(loaded[name], values, err_msg=name)


def warnings_in(caplog):
    return " ".join(r.getMessage() for r in caplog.records if r.levelname == "WARNING")
