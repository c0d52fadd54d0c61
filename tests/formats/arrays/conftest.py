import itertools
import pickle

import numpy as np
import pytest

from tests.support.data import write_hdf5


def _save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    ending = path.suffix.lower()
    if ending == ".hdf5":
        return write_hdf5(path, value)
    if not ending:
        for name, values in value.items():
            _save(path / f"{name}.npy", values)
        return path
    with open(path, "wb") as file:
        if ending == ".npz":
            np.savez_compressed(file, **value)
        elif ending == ".npy":
            np.save(file, value)
        else:
            pickle.dump(value, file)
    return path


@pytest.fixture
def save(tmp_path):
    """Save a value as its name's ending says; with no ending, as a folder of `.npy` files."""
    numbers = itertools.count()
    return lambda value, name=None: _save(tmp_path / (name or f"in{next(numbers)}.npz"), value)
