import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.support.data import read_hdf5, rollouts, write_hdf5
from tests.support.meanings import D4RL_MARK


@pytest.fixture
def prepare(run):
    """Run a recipe, check that its shell commands give the same files, and return the outputs."""

    def read(path):
        return json.loads(path.read_text()) if path.suffix == ".json" else read_hdf5(path)

    def both_ways(recipe, **parameters):
        settings = [f"--set={key}={value}" for key, value in parameters.items()]
        run("run", recipe, *settings, "-o", "direct")
        for line in run("run", recipe, *settings, "-o", "by hand", "--dry-run").stdout.splitlines():
            run(*shlex.split(line)[1:])
        outputs = {path.stem: read(path) for path in Path("direct").glob("[!.]*")}
        np.testing.assert_equal({p.stem: read(p) for p in Path("by hand").glob("*.*")}, outputs)
        return outputs

    return both_ways


@pytest.fixture
def files(tmp_path):
    """Three D4RL files. Episodes of 12 steps time out; each file ends in an unflagged tail."""

    def write(name, seed):
        lengths = [12, 5, 7, 12, 3, 9, 12, 4, 6, 8, 12, 2, 10, 5]
        arrays = rollouts(lengths, [length < 12 for length in lengths], seed=seed)
        arrays["terminals"][-1] = False
        arrays["actions"] *= 1.2
        write_hdf5(tmp_path / name, arrays | D4RL_MARK)
        return arrays

    return {name: write(name, seed) for seed, name in enumerate(("expert", "medium", "offline"))}
