import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import offlinekit
from tests.support.data import read_hdf5

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name, *arguments, status=0):
    command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def record(policy, episodes, seed, output):
    example("record.py", "--policy", policy, "--episodes", episodes, "--seed", seed, "-o", output)
    return output


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    return record("expert", 10, 0, folder / "e.hdf5"), record("random", 200, 1, folder / "r.hdf5")


def test_the_expert_times_out_and_the_random_policy_falls(recorded):
    expert, random = map(read_hdf5, recorded)
    assert np.flatnonzero(expert["timeouts"]).tolist() == list(range(499, 5000, 500))
    assert (expert["terminals"].sum(), random["timeouts"].sum()) == (0, 0)
    assert random["terminals"].sum() == 200
    # No stored next observation breaks an episode.
    assert [offlinekit.open(path).episodes for path in recorded] == [10, 200]


def test_recording_again_gives_the_same_bytes(recorded, tmp_path):
    assert (
        record("random", 200, 1, tmp_path / "again.hdf5").read_bytes() == recorded[1].read_bytes()
    )


@pytest.fixture(scope="module")
def mixture(recorded):
    prepared = offlinekit.absorb(
        offlinekit.normalize(offlinekit.mix(expert=recorded[0], offline=recorded[1]))
    )
    path = recorded[0].with_name("mixture.hdf5")
    offlinekit.save(offlinekit.mask(prepared, name="expert", where="expert"), path)
    return path


def mean_returns(name, path):
    printed = example(name, path).stdout
    return {k: float(v) for k, v in re.findall(r"(\w+) policy: mean return ([\d.]+)", printed)}


def test_behaviour_cloning_beats_the_random_policy_by_a_wide_margin(mixture):
    returns = mean_returns("behaviour_cloning.py", mixture)
    assert returns["random"] < 40
    assert returns["cloned"] > 450


def test_demodice_beats_cloning_the_whole_mixture(mixture):
    returns = mean_returns("dice.py", mixture)
    assert returns["DemoDICE"] > max(300, 3 * returns["cloned"])


def test_behaviour_cloning_says_what_a_file_lacks(recorded):
    assert (
        "no episode mask 'expert'" in example("behaviour_cloning.py", recorded[0], status=1).stderr
    )
