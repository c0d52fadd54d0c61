"""`offlinekit.training` in PyTorch's own `DataLoader`."""

import numpy as np
import pytest
from numpy.testing import assert_equal

import offlinekit
from offlinekit.training import (
    DiceSampler,
    Goal,
    MixedSampler,
    PrioritizedSampler,
    Transitions,
    UniformSampler,
    Windows,
)
from offlinekit.training.batches import map_arrays
from tests.support.data import rollouts

pytestmark = pytest.mark.peers

SERIAL = {}
FORK = {"num_workers": 2, "multiprocessing_context": "fork"}
SPAWN = {"num_workers": 2, "multiprocessing_context": "spawn"}


@pytest.fixture
def path(flat, tmp_path):
    """Observations of a vector, which is cached, and of an image, which is not."""
    arrays = rollouts([40, 25, 35], next_observations=False)
    arrays["observations/joints"] = arrays.pop("observations")
    arrays["observations/camera"] = np.random.default_rng(0).integers(
        256, size=(100, 8, 8, 3), dtype=np.uint8
    )
    offlinekit.convert(flat(arrays), tmp_path / "canonical.hdf5")
    return tmp_path / "canonical.hdf5"


def loader(data, **options):
    import torch

    generator = torch.Generator().manual_seed(0)
    return torch.utils.data.DataLoader(data, generator=generator, **options)


def arrays_of(batches):
    return [map_arrays(lambda tensor: tensor.numpy(), batch) for batch in batches]


@pytest.mark.parametrize("workers", [SERIAL, FORK, SPAWN], ids=["serial", "fork", "spawn"])
def test_windows_load_as_they_are(path, workers):
    options = {"pad_mask": True, "next_observations": True, "goal": True, "scale_images": True}
    windows = Windows([path, path], seq_length=3, normalize={"actions": "min-max"}, **options)
    # Made first, so that the workers start from a process that has files open.
    expected = [windows[start : start + 64] for start in range(0, 200, 64)]
    assert_equal(arrays_of(loader(windows, batch_size=64, **workers)), expected)


def test_a_shuffled_epoch_holds_each_transition_once(path):
    data = Transitions(path, cache="none")
    batches = arrays_of(loader(data, batch_size=16, shuffle=True, **FORK))
    rewards = np.concatenate([batch["rewards"] for batch in batches])
    assert sorted(rewards) == sorted(data[:]["rewards"])
    assert rewards.tolist() != data[:]["rewards"].tolist()


@pytest.mark.parametrize(
    "workers", [SERIAL, FORK, SPAWN | {"persistent_workers": True}], ids=["serial", "fork", "spawn"]
)
def test_no_worker_or_epoch_repeats_the_draws_of_another(path, workers):
    batches = loader(DiceSampler(path, 32, batches=6), batch_size=None, **workers)
    drawn = [tuple(batch["indices"].tolist()) for _ in range(2) for batch in batches]
    assert len(set(drawn)) == 12


def test_the_two_seeds_fix_what_workers_draw(path):
    first, again, other = (
        [
            b["indices"].tolist()
            for b in loader(UniformSampler(path, 32, seed=s), batch_size=None, **FORK)
        ]
        for s in (1, 1, 2)
    )
    assert first == again != other


def test_draws_give_the_same_batches_with_workers_as_without(path):
    sampler = DiceSampler(path, 32)
    batches = loader(sampler, sampler=sampler.draws, batch_size=None, **FORK)
    assert_equal(arrays_of(batches), list(DiceSampler(path, 32)))


def test_priorities_reach_the_workers_through_draws_and_are_refused_without(path):
    import torch

    sampler = PrioritizedSampler(path, 32)
    batches = loader(sampler, sampler=sampler.draws, batch_size=None, **FORK)
    assert len({index for batch in batches for index in batch["indices"].tolist()}) > 50
    everything = torch.arange(len(sampler.data))
    sampler.update(everything, (everything == 7).float())
    assert {index for batch in batches for index in batch["indices"].tolist()} == {7}
    with pytest.raises(offlinekit.UsageError, match="would never see updated priorities"):
        list(loader(sampler, batch_size=None, **FORK))


@pytest.mark.parametrize("workers", [FORK, SPAWN], ids=["fork", "spawn"])
def test_goals_and_shares_are_the_same_with_workers_as_without(path, workers):
    def build():
        options = {"n_step": 3, "goals": {"goal": Goal(random=0.5, rewards=(-1, 0))}}
        long = UniformSampler(path, where="length > 30", where_step="step > 2", **options)
        return MixedSampler([long, PrioritizedSampler(path, **options)], 32)

    sampler = build()
    batches = loader(sampler, sampler=sampler.draws, batch_size=None, **workers)
    assert_equal(arrays_of(batches), list(build()))


def test_a_replay_buffer_is_asked_only_in_the_main_process(path):
    buffer = UniformSampler(path).data
    sampler = MixedSampler([path, lambda count: buffer[:count]], 8)
    first = arrays_of(loader(sampler, sampler=sampler.draws, batch_size=None, **FORK))[0]
    assert_equal(first["rewards"][1::2], buffer[:4]["rewards"])
    with pytest.raises(offlinekit.UsageError, match="would never see the rows"):
        list(loader(sampler, batch_size=None, **FORK))


def test_a_whole_batch_is_what_collating_its_items_gives(path):
    import torch
    from torch.utils.data import default_collate

    notes = np.array([f"step {row}" for row in range(100)], object)
    dataset = offlinekit.derive(path, attach={"infos/note": notes})
    windows = Windows(dataset, seq_length=2, fields=["rewards", "infos/note"], positions=True)

    def described(batch):
        return map_arrays(lambda x: (x.dtype, x.tolist()) if torch.is_tensor(x) else x, batch)

    def without_first_rewards(items):
        items[0]["rewards"] = items[0]["rewards"] * 0
        return default_collate(items)

    whole = next(iter(loader(windows, batch_size=8)))
    by_item = next(iter(loader(windows, batch_size=8, collate_fn=lambda x: default_collate([*x]))))
    assert described(whole) == described(by_item)
    assert whole["infos"]["note"][1][0] == "step 1"
    changed = next(iter(loader(windows, batch_size=8, collate_fn=without_first_rewards)))
    assert changed["rewards"].tolist() == [[0, 0], *whole["rewards"][1:].tolist()]


def test_a_run_resumes_from_a_checkpoint_though_the_loader_drew_ahead(path, tmp_path):
    import torch

    whole, stopped, resumed = (PrioritizedSampler(path, 8, batches=9) for _ in range(3))
    batches = iter(loader(stopped, sampler=stopped.draws, batch_size=None, **FORK))
    next(batches), next(batches)
    torch.save({"sampler": stopped.state_dict(after=2)}, tmp_path / "checkpoint.pt")
    resumed.load_state_dict(torch.load(tmp_path / "checkpoint.pt")["sampler"])
    rest = arrays_of(loader(resumed, sampler=resumed.draws, batch_size=None, **FORK))
    assert_equal(rest, list(whole)[2:])
