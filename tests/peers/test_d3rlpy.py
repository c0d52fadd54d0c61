import numpy as np
import pytest
from numpy.testing import assert_array_equal

import offlinekit
from tests.support.data import read_hdf5, rollouts

pytestmark = pytest.mark.peers

KEYS = ("observations", "actions", "rewards", "terminals", "timeouts")


def exported_episodes(source, folder):
    from d3rlpy.dataset import MDPDataset

    offlinekit.export(source, folder / "out.hdf5", to="d4rl")
    arrays = read_hdf5(folder / "out.hdf5")
    return MDPDataset(**{key: arrays[key] for key in KEYS}).episodes


def test_mdp_dataset_has_equal_values_and_keeps_an_unflagged_tail(flat, tmp_path):
    arrays = rollouts([6, 4, 9], terminated=[True, False, False])
    arrays["timeouts"][-1] = False
    episodes = exported_episodes(flat(arrays), tmp_path)
    assert [(e.size(), e.terminated) for e in episodes] == [(6, True), (4, False), (9, False)]
    for key in KEYS[:3]:
        values = np.concatenate([getattr(episode, key) for episode in episodes])
        assert_array_equal(values.reshape(arrays[key].shape), arrays[key], strict=True)


def test_the_real_imitation_rollouts(real, tmp_path):
    path = real / "npz/imitation-cartpole.npz"
    with np.load(path) as saved:
        observations = np.split(saved["obs"], saved["indices"] + np.arange(1, 57))
        actions = np.split(saved["acts"], saved["indices"])
    episodes = exported_episodes(path, tmp_path)
    for episode, observed, acted in zip(episodes, observations, actions, strict=True):
        assert_array_equal(episode.observations, observed[:-1], strict=True)
        assert_array_equal(episode.actions.ravel(), acted)
