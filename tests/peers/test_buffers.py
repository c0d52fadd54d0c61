"""Buffers that the real libraries wrote, and the torch files of other people."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import offlinekit
from tests.support.saving import walks, warnings_in

pytestmark = pytest.mark.peers


def vector_env(envs):
    """Return Stable-Baselines3's vector environment, and each environment's true steps."""
    import gymnasium
    from stable_baselines3.common.vec_env import DummyVecEnv

    logs = [[] for _ in range(envs)]

    class Witness(gymnasium.Wrapper):
        def reset(self, **options):
            self.last, info = super().reset(**options)
            return self.last, info

        def step(self, action):
            result = super().step(action)
            self.log.append((self.last, action, *result[:4]))
            self.last = result[0]
            return result

    def make(log):
        env = Witness(gymnasium.make("CartPole-v1", max_episode_steps=20))
        env.log = log
        return env

    return DummyVecEnv([lambda log=log: make(log) for log in logs]), logs


def assert_holds(dataset, logs, rows):
    """Compare with the last `rows` steps of each environment."""
    steps = [step for log in logs for step in log[-rows:]]
    before, actions, after, _, terminated, truncated = map(np.array, zip(*steps, strict=True))
    loaded = offlinekit.load(dataset)
    assert_array_equal(loaded["observations"], before, strict=True)
    assert_array_equal(loaded["actions"].ravel(), actions)
    assert_array_equal(loaded["next_observations"][loaded["has_next"]], after[loaded["has_next"]])
    ends = terminated | truncated
    ends[len(steps) // len(logs) - 1 :: len(steps) // len(logs)] = True
    assert_array_equal(dataset.last_rows, np.flatnonzero(ends))
    return loaded, terminated


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("slots", [50, 200])
def test_a_replay_buffer_of_stable_baselines(tmp_path, caplog, envs, slots):
    from stable_baselines3 import DQN

    env, logs = vector_env(envs)
    model = DQN("MlpPolicy", env, buffer_size=slots * envs, learning_starts=10**6, seed=0)
    model.learn(120 * envs).save_replay_buffer(tmp_path / "buffer.pkl")
    loaded, terminated = assert_holds(offlinekit.open(tmp_path / "buffer.pkl"), logs, slots)
    assert_array_equal(loaded["terminals"], terminated)
    assert loaded["has_next"].all() and not warnings_in(caplog)


def test_a_replay_buffer_that_saves_memory(tmp_path):
    from stable_baselines3 import DQN

    env, logs = vector_env(2)
    settings = {
        "optimize_memory_usage": True,
        "replay_buffer_kwargs": {"handle_timeout_termination": False},
    }
    model = DQN("MlpPolicy", env, buffer_size=100, learning_starts=10**6, seed=0, **settings)
    model.learn(240).save_replay_buffer(tmp_path / "buffer.pkl")
    assert_holds(offlinekit.open(tmp_path / "buffer.pkl"), logs, 49)


def test_a_rollout_buffer_after_training(tmp_path):
    from stable_baselines3 import A2C

    env, logs = vector_env(3)
    model = A2C("MlpPolicy", env, n_steps=50, seed=0).learn(300)
    (tmp_path / "rollout.pkl").write_bytes(pickle.dumps(model.rollout_buffer))
    dataset = offlinekit.open(tmp_path / "rollout.pkl")
    assert_holds(dataset, logs, 50)
    assert_array_equal(dataset["infos/values"][:], model.rollout_buffer.values.ravel())


@pytest.mark.parametrize("is_tuple", [False, True])
def test_a_dump_of_d3rlpy(tmp_path, caplog, is_tuple):
    from d3rlpy.dataset import Episode, create_infinite_replay_buffer

    episodes = []
    for each in walks([5, 8, 3] * 4):
        rows = each["observations"][:-1]
        observed = [rows, rows[:, :1]] if is_tuple else rows
        episodes.append(
            Episode(observed, each["actions"], each["rewards"][:, None], each["terminals"][-1])
        )
    with open(tmp_path / "buffer.h5", "w+b") as file:
        create_infinite_replay_buffer(episodes).dump(file)
    dataset = offlinekit.open(tmp_path / "buffer.h5")
    assert dataset.lengths.tolist() == [episode.size() for episode in episodes]
    assert dataset["terminals"][dataset.last_rows].tolist() == [e.terminated for e in episodes]
    observed = [e.observations[0] if is_tuple else e.observations for e in episodes]
    path = "observations/0" if is_tuple else "observations"
    assert_array_equal(dataset[path][:], np.concatenate(observed), strict=True)
    assert_array_equal(dataset["rewards"][:], np.concatenate([e.rewards[:, 0] for e in episodes]))
    assert not warnings_in(caplog)


def test_real_torch_files(real):
    import torch

    loaded = offlinekit.load(path := real / "torch/reacher-buffer.pth")
    saved = torch.load(path, weights_only=True)
    assert len(loaded["actions"]) == 5000
    assert_array_equal(loaded["observations"], saved["state"].numpy(), strict=True)
    assert_array_equal(loaded["next_observations"], saved["next_state"].numpy(), strict=True)
    dataset = offlinekit.open(real / "torch/cartpole-old-format.pth")
    assert (dataset.episodes, dataset.steps) == (50, 24_469)
