import json
import sys
from importlib import import_module

import numpy as np
import pytest

import offlinekit
from tests.support.data import counting

MODULE = """
import {library} as gym
import numpy as np

print("registering")

class Plain(gym.Env):
    observation_space = gym.spaces.Box(-9, 9, (1,))
    action_space = gym.spaces.Discrete(2)

class Offline(Plain):
    ref_min_score, ref_max_score = 0, 8

    def get_dataset(self):
        return {{
            "obs": np.arange(6.0)[:, None],
            "actions": np.zeros(6, int),
            "rewards": np.ones(6),
            "terminals": np.zeros(6),
            "infos/x": np.arange(6),
            "metadata/algorithm": b"SAC",
        }}

class Broken(Plain):
    def get_dataset(self):
        raise KeyError("no file")

for env in (Plain, Offline, Broken):
    gym.register(f"{{env.__name__}}-v0", entry_point=env, max_episode_steps=4)
"""


@pytest.fixture(params=["gym", "gymnasium"])
def module(request, tmp_path, monkeypatch):
    registry = pytest.importorskip(request.param).envs.registry
    (tmp_path / "my_envs.py").write_text(MODULE.format(library=request.param))
    monkeypatch.syspath_prepend(tmp_path)
    yield "my_envs"
    if sys.modules.pop("my_envs", None):
        for name in ("Plain", "Offline", "Broken"):
            del registry[f"{name}-v0"]


def test_an_environment_gives_its_data_limit_scores_and_spaces(run, module):
    summary = json.loads(run("info", "gym:Offline-v0", "--import", module, "--json").stdout)
    assert (summary["normalized_scores"]["min"], summary["normalized_scores"]["max"]) == (25, 50)
    dataset = offlinekit.open("gym:Offline-v0")
    assert dataset.lengths.tolist() == [4, 2]
    assert dataset["observations"][:, 0].tolist() == dataset["infos/x"][:].tolist() == [*range(6)]
    assert dataset.metadata["algorithm"] == "SAC"
    assert dataset.spaces == {
        "observations": {"type": "Box", "low": -9, "high": 9},
        "actions": {"type": "Discrete", "n": 2, "start": 0},
    }


@pytest.mark.parametrize(
    ("id", "message"),
    [("Plain-v0", "has no get_dataset()"), ("Broken-v0", "KeyError"), ("Other-v0", "--import")],
)
def test_environments_that_give_no_data(run, module, id, message):
    assert message in run("info", f"gym:{id}", "--import", module, status=1).stderr


def test_a_module_that_does_not_import(run):
    result = run("info", "gym:Offline-v0", "--import", "no_such_module", status=2)
    assert "--import no_such_module failed" in result.stderr


def test_a_real_d4rl_environment(flat, monkeypatch):
    gym = pytest.importorskip("gym")
    pytest.importorskip("d4rl")
    path = flat(arrays := counting(5, terminals=[1], timeouts=[4]))

    class Local(import_module("d4rl.offline_env").OfflineEnv):
        observation_space = action_space = gym.spaces.Box(-9, 9, (1,))

        def get_dataset(self):
            return super().get_dataset(h5path=path)

    spec = gym.envs.registration.EnvSpec("Local-v0", entry_point=Local)
    monkeypatch.setitem(gym.envs.registry, "Local-v0", spec)
    loaded = offlinekit.load("gym:Local-v0")
    for name, values in arrays.items():
        np.testing.assert_array_equal(loaded[name], values, strict=True)
