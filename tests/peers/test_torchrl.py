import numpy as np
import pytest
from numpy.testing import assert_array_equal

import offlinekit
from tests.support.data import rollouts

pytestmark = pytest.mark.peers

LENGTHS = [6, 4, 9]


@pytest.fixture
def exported(flat, tmp_path):
    from tensordict import TensorDict

    def export(arrays, **options):
        offlinekit.export(flat(arrays), tmp_path / "ted", to="ted", **options)
        return TensorDict.load_memmap(tmp_path / "ted")

    return export


def test_a_replay_buffer_samples_equal_values(exported):
    from torchrl.data import SamplerWithoutReplacement, TensorDictReplayBuffer, TensorStorage

    storage = TensorStorage(exported(arrays := rollouts(LENGTHS)))
    batch = TensorDictReplayBuffer(storage=storage, sampler=SamplerWithoutReplacement()).sample(19)
    rows = batch["index"].numpy().ravel()
    assert sorted(rows) == [*range(19)]
    expected = {
        "observation": arrays["observations"],
        "action": arrays["actions"],
        "episode": np.repeat([0, 1, 2], LENGTHS),
        ("next", "observation"): arrays["next_observations"],
        ("next", "reward"): arrays["rewards"][:, None],
        ("next", "terminated"): arrays["terminals"][:, None],
        ("next", "truncated"): arrays["timeouts"][:, None],
        ("next", "done"): (arrays["terminals"] | arrays["timeouts"])[:, None],
    }
    for key, values in expected.items():
        assert_array_equal(batch[key].numpy(), values[rows], strict=True)


@pytest.mark.parametrize("keys", [{"traj_key": "episode"}, {"end_key": ("next", "done")}])
def test_slices_stay_inside_episodes(exported, keys):
    from torchrl.data import SliceSampler, TensorDictReplayBuffer, TensorStorage

    storage = TensorStorage(exported(rollouts(LENGTHS)))
    buffer = TensorDictReplayBuffer(storage=storage, sampler=SliceSampler(slice_len=4, **keys))
    slices = buffer.sample(200).reshape(50, 4)
    assert_array_equal(slices["next", "observation"][:, :-1], slices["observation"][:, 1:])


def test_split_trajs_is_what_torchrl_makes_of_the_flat_export(exported):
    from torchrl.collectors.utils import split_trajectories

    theirs = split_trajectories(exported(rollouts(LENGTHS)).clone(), trajectory_key="episode")
    ours = exported(rollouts(LENGTHS), split_trajs=True)
    assert ours.batch_size == theirs.batch_size == (3, 9)
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    for key, values in theirs.items(True, True):
        assert_array_equal(ours[key].numpy(), values.numpy(), strict=True)


def test_groups_odd_keys_and_every_dtype(exported):
    dtypes = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "bool"]
    members = {f"{dtype} é:%x": np.arange(6).reshape(3, 2).astype(dtype) for dtype in dtypes}
    arrays = {f"observations/a b/{name}": values for name, values in members.items()}
    loaded = exported(arrays | {"infos/device": np.arange(3), "terminals": [0, 0, 1]})
    for name, values in members.items():
        key = ("observation", "a_b", name.replace(" é:%", "_é__"))
        assert_array_equal(loaded[key].numpy(), values, strict=True)
        assert_array_equal(loaded["next", key].numpy(), values[[1, 2, 2]])
    assert loaded["info", "device_"].tolist() == [0, 1, 2]


def test_the_real_door_dataset_with_its_next_infos(real, tmp_path):
    import minari
    from tensordict import TensorDict

    door = real / "minari/D4RL/door/human-v2"
    offlinekit.export(door, tmp_path / "ted", to="ted", split_trajs=True)
    loaded = TensorDict.load_memmap(tmp_path / "ted")
    episodes = minari.MinariDataset(door / "data").iterate_episodes()
    for padded, episode in zip(loaded.unbind(0), episodes, strict=True):
        steps = padded[padded["mask"]]
        assert_array_equal(steps["action"], episode.actions)
        assert_array_equal(steps["next", "observation"], episode.observations[1:])
        assert_array_equal(steps["next", "info", "success"], episode.infos["success"][1:])


@pytest.mark.parametrize(("slots", "environments"), [(50, 0), (15, 0), (100, 2), (30, 2)])
def test_a_saved_buffer_is_read_in_the_order_of_its_steps(exported, tmp_path, slots, environments):
    import torch
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    steps = exported(arrays := rollouts(LENGTHS)).clone()
    if environments:
        steps = torch.stack([steps] * environments)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(slots, ndim=steps.ndim))
    for part in (steps[..., :10], steps[..., 10:]):
        buffer.extend(part)
    buffer.dumps(tmp_path / "buffer")
    found, copies = offlinekit.load(tmp_path / "buffer"), max(environments, 1)
    for name in ("observations", "next_observations", "rewards", "terminals"):
        assert_array_equal(found[name], np.concatenate([arrays[name][-slots // copies :]] * copies))
