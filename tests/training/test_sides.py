"""Which side of a split is drawn, whose figures it has, and what each process of a job draws."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import offlinekit
from offlinekit import DataError, UsageError
from offlinekit.training import (
    DiceSampler,
    Goal,
    MixedSampler,
    PrioritizedSampler,
    Transitions,
    UniformSampler,
    Windows,
)

STANDARD = {"actions": "standard"}


@pytest.fixture
def split(make):
    """Its actions are 0 to 3 on the training side, and 4 to 7 on the other."""
    return make([2, 2, 2, 2], masks={"train": [1, 1, 0, 0], "valid": [0, 0, 1, 1]})


@pytest.mark.parametrize(
    "build",
    [
        UniformSampler,
        PrioritizedSampler,
        DiceSampler,
        lambda path: MixedSampler([path, Transitions(path)]),
        lambda path: UniformSampler(Windows(path, seq_length=2)),
        lambda path: UniformSampler(path, goals={"goals": Goal(random=1)}),
    ],
)
def test_samplers_give_the_training_side(split, build):
    batch = build(split).sample()
    for name in batch.keys() & {"observations", "initial_observations", "goals"}:
        assert set(batch[name].ravel()) <= {0, 1, 2, 3}
    assert set(batch["actions"].ravel()) == {0, 1, 2, 3}


@pytest.mark.parametrize("per_source", [False, True])
@pytest.mark.parametrize(
    ("mask", "served"), [(None, range(4)), ("valid", range(4, 8)), ("all", range(8))]
)
def test_every_side_has_the_figures_of_the_training_side(split, mask, served, per_source):
    data = Transitions(split, mask=mask, normalize=STANDARD, per_source=per_source)
    assert_allclose(data[:]["actions"].ravel(), (np.array(served) - 1.5) / np.std(range(4)), 1e-6)
    assert_allclose(data.normalizer.action([0.0]), [1.5])
    assert Transitions(split, mask=mask).stats["fields"]["actions"]["mean"] == [1.5]


def test_conditions_and_chunks_count_on_the_training_side_too(split):
    options = {"normalize": STANDARD, "where": "episode % 2 == 1", "where_step": "step == 0"}
    for more in ({}, {"relative": {"actions": "observations"}, "seq_length": 2}):
        train, valid = (Windows(split, mask=mask, **options, **more) for mask in (None, "valid"))
        assert valid.stats == train.stats
        assert train.stats["fields"]["actions"]["mean"] == [0.5 if more else 2]


def test_a_fold_has_the_figures_of_its_own_training_side(make):
    first, second = [1, 0], [0, 1]
    masks = {"fold1_train": first, "fold1_valid": second, "fold2_train": second}
    path = make([2, 2], masks=masks | {"fold2_valid": first})
    with pytest.raises(DataError, match="split in several ways"):
        Windows(path)
    assert Windows(path, mask="fold2_valid").stats["fields"]["actions"]["mean"] == [2.5]


def test_an_unsplit_input_of_a_list_is_trained_on(split, episodes):
    sources = [split, episodes([2], observations=[[10.0], [11]], actions=[[6.0], [6]])]
    assert len(Windows(sources)) == len(Windows(sources, mask="train")) == 6
    valid = Windows(sources, mask="valid")
    assert (len(valid), valid.stats["fields"]["actions"]["mean"]) == (4, [3])


def test_a_list_that_would_train_on_a_held_out_episode_is_refused(split):
    unsplit = replace(offlinekit.open(split), episode_masks={})
    with pytest.raises(DataError, match="holds out 2 episodes"):
        Windows([split, unsplit])
    assert len(Windows([split, unsplit], mask="all")) == 16


@pytest.mark.parametrize(
    "names",
    [
        ("RANK", "WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ],
)
@pytest.mark.parametrize("mixed", [False, True])
def test_each_process_of_a_job_draws_its_own_batches(make, monkeypatch, names, mixed):
    path = make([400])

    def draws(**options):
        sampler = (
            MixedSampler([path], 50, **options) if mixed else UniformSampler(path, 50, **options)
        )
        return [tuple(batch["indices"]) for batch in sampler]

    alone, given = draws(), [draws(rank=rank, world_size=2) for rank in (0, 1)]
    assert (len(alone), len(given[0]), len({*given[0], *given[1]})) == (8, 4, 8)
    monkeypatch.setenv(names[1], "2")
    with pytest.raises(UsageError, match="Give rank="):
        draws()
    for rank in (0, 1):
        monkeypatch.setenv(names[0], str(rank))
        assert draws() == given[rank]
    assert draws(world_size=1) == alone


@pytest.fixture
def shuffled(episodes):
    dataset = episodes([1] * 6)
    sources = tuple(replace(source, independent=True) for source in dataset.manifest.sources)
    return replace(dataset, manifest=replace(dataset.manifest, sources=sources))


@pytest.mark.parametrize(
    "build",
    [
        lambda data: Windows(data, seq_length=2),
        lambda data: Windows(data, goal=True),
        lambda data: Windows(data).trajectory(0),
        lambda data: Transitions(data, n_step=2),
        lambda data: Transitions(data, frame_stack=2),
        lambda data: UniformSampler(data, goals={"goals": Goal(future=1)}),
        DiceSampler,
    ],
)
def test_what_needs_episodes_refuses_independent_transitions(shuffled, build):
    with pytest.raises(DataError, match="independent transitions"):
        build(shuffled)


def test_independent_transitions_are_served_as_they_are(shuffled):
    stored = offlinekit.load(shuffled)
    batch = PrioritizedSampler(shuffled, discount=0.9, goals={"goals": Goal(random=1)}).sample()
    for name in ("observations", "next_observations", "actions"):
        assert_equal(batch[name], stored[name][batch["indices"]])
    data = Transitions(shuffled, normalize={"observations": "standard"})
    assert data.stats["fields"]["observations"]["mean"] == [2.5]
