"""Seeded damage to every input format: a clear error or a right result, never a crash or a hang."""

import gc
import shutil
from pathlib import Path

import av
import h5py
import numpy as np
import pytest

import offlinekit
from offlinekit.formats import seal
from tests.support.inputs import INPUTS
from tests.support.rules import assert_canonical


@pytest.fixture(params=INPUTS)
def trial(request, run):
    """Damage one file of the input, convert it, and return the arrays or None."""
    INPUTS[request.param](source := Path("copy-v0"))
    # Some inputs are our own exports. Without the record they are like any recording.
    for record in source.rglob(seal.NAME):
        record.unlink()
    files = [path for path in (source, *sorted(source.rglob("[!.]*"))) if path.is_file()]

    def convert(damage, rng):
        file = files[rng.integers(len(files))]
        sound = file.rename("sound")
        damage(Path(shutil.copy(sound, file)), rng)
        Path("out").unlink(missing_ok=True)
        try:
            offlinekit.convert(source, "out")
        except offlinekit.DataError as error:
            assert "copy-v0" in str(error) and not Path("out").exists()
            return None
        finally:
            sound.replace(file)
        try:
            return assert_canonical("out")
        except av.InvalidDataError:
            # A video has no checksum, and is copied without being decoded. So `check` must tell.
            assert "unreadable" in [each["code"] for each in offlinekit.check("out")["findings"]]
            return None

    gc.freeze()  # So that each collection in `restructure` need not search all of pytest.
    yield convert
    gc.unfreeze()


def steps_of(arrays):
    return {k: v for k, v in arrays.items() if not k.startswith(("metadata", "episodes/attrs"))}


def truncate(path, rng):
    data = path.read_bytes()
    path.write_bytes(data[: rng.integers(len(data))])


def restructure(path, rng):
    """Remove a file or an HDF5 object, or put one of another shape, type or kind in its place."""
    if not h5py.is_hdf5(path):
        return path.write_text(rng.choice(["{}", "[]", "null", '{"data_format": 3}']))
    gc.collect()  # The last command's traceback, which the runner keeps, may hold the file.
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


@pytest.mark.warns("left-out-extra")
@pytest.mark.parametrize("damage", [restructure, scribble])
def test_a_damaged_structure_is_refused_or_gives_a_valid_file(trial, damage):
    rng = np.random.default_rng(0)
    assert any([trial(damage, rng) is None for _ in range(30)])  # noqa: C419  All of them must run.
