import numpy as np
import pytest
from numpy.testing import assert_equal

import offlinekit
from offlinekit import DataError, UsageError
from offlinekit.training import (
    DiceSampler,
    MixedSampler,
    PrioritizedSampler,
    Transitions,
    UniformSampler,
    WeightedSampler,
    Windows,
)
from tests.support.data import rollouts


def online(count):
    return {"observations": np.full((count, 3), 99.0), "rewards": np.arange(count), "own": None}


def test_offline_rows_are_at_even_places_and_online_rows_at_odd_ones(recorded):
    source, episodes = recorded
    batch = MixedSampler([source, online], 64).sample()
    assert batch.keys() == {"observations", "rewards", "indices", "part"}
    for name in ("observations", "rewards"):
        rows = np.concatenate([each[name][: len(each["rewards"])] for each in episodes])
        assert_equal(batch[name][0::2], rows[batch["indices"][0::2]])
        assert_equal(batch[name][1::2], online(32)[name])
    assert batch["part"].tolist() == [0, 1] * 32
    assert set(batch["indices"][1::2]) == {-1}


@pytest.mark.parametrize(
    ("shares", "counts"),
    [([1, 3, 0], (5, 15, 0)), (None, (7, 7, 6)), ([0.1, 0.2, 0.7], (2, 4, 14))],
)
def test_every_batch_and_each_half_of_it_has_the_shares(make, shares, counts):
    sampler = MixedSampler([make([3]), make([50]), make([9])], 20, shares=shares, batches=5)
    assert sampler.counts == counts
    for batch in sampler:
        assert tuple(np.bincount(batch["part"], minlength=3)) == counts
        assert np.abs(2 * np.bincount(batch["part"][:10], minlength=3) - counts).max() <= 1


def test_expert_and_union_batches_are_drawn_apart(make):
    path = make([50, 50], columns={"expert": [True, False]})
    sampler = MixedSampler([DiceSampler(path, where="expert"), DiceSampler(path)], 400)
    expert, union = sampler.split(sampler.sample())
    assert expert["experts"].tolist() == [1] * 200
    assert 0.35 < union["experts"].mean() < 0.65
    # Two samplers with one seed would draw from the same places.
    assert abs(np.corrcoef(expert["indices"], union["indices"])[0, 1]) < 0.3


def test_each_part_keeps_its_rule(make):
    weighted = WeightedSampler(make([2, 2], columns={"source_weight": [0.0, 1.0]}))
    prioritized = PrioritizedSampler(make([4]), alpha=1, beta=1)
    prioritized.update([0, 1, 2, 3], [1, 2, 0, 0])
    sampler = MixedSampler([weighted, prioritized], 200)
    first, second = sampler.split(sampler.sample())
    assert (set(first["rewards"]), set(first["importance_weights"])) == ({2, 3}, {1})
    assert_equal(second["importance_weights"], np.array([1, 0.5])[second["indices"]])


def test_a_seed_fixes_nested_batches_of_windows(robot):
    parts = [Windows(robot, mask=name, seq_length=2) for name in ("train", "valid")]
    first, again = MixedSampler(parts, 4, seed=3), MixedSampler(parts, 4, seed=3)
    batches = list(first)
    assert_equal(batches, [again[draw] for draw in again.draws])
    assert_equal(batches[0]["observations"]["arm"]["joints"][:, 0, 0] >= 3, batches[0]["part"])


def test_label_ids_stay_only_where_they_mean_the_same(make):
    path = make([2])
    ab, ba = (Transitions([path, path], labels=list(labels)) for labels in ("ab", "ba"))
    assert "label_id" in MixedSampler([ab, ab]).sample()
    assert "label_id" not in MixedSampler([ab, ba]).sample()


def test_parts_on_different_scales_are_refused_and_the_advice_works(flat):
    methods = {"observations": "standard"}
    first, path = UniformSampler(flat(rollouts([9])), normalize=methods), flat(rollouts([3]))
    for other in (UniformSampler(path, normalize=methods), path, offlinekit.normalize(path)):
        with pytest.raises(DataError, match="normalized differently"):
            MixedSampler([first, other])
    other = UniformSampler(path, normalize=methods, stats=first.data.stats)
    assert len(np.unique(MixedSampler([first, other]).sample()["observations"], axis=0)) == 9


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda p: MixedSampler(p), UsageError, "takes a list"),
        (lambda p: MixedSampler([p, p], shares=[1]), UsageError, "1 value for 2 parts"),
        (lambda p: MixedSampler([p, p], shares=[0, 0]), UsageError, "Every share is 0"),
        (lambda p: MixedSampler([p, p], 8, shares=[99, 1]), UsageError, "Part 1 would have none"),
        (lambda p: MixedSampler([p, online]), DataError, r"shape \(1,\) in one part but"),
        (lambda p: MixedSampler([online, lambda n: online(3)]), DataError, "asked for 128 rows"),
        (lambda p: MixedSampler([p, lambda n: {"obs": 0}]), DataError, "has no `observations`"),
    ],
)
def test_bad_parts_are_refused(make, build, error, message):
    with pytest.raises(error, match=message):
        build(make([2])).sample()


def test_parts_with_and_without_n_step_are_refused(episodes):
    data = episodes([4, 4])
    with pytest.raises(DataError, match="Only some parts have `discounts`"):
        MixedSampler([UniformSampler(data, n_step=3), data], 4).sample()
    parts = [UniformSampler(data, n_step=steps) for steps in (3, 1)]
    assert MixedSampler(parts, 4).sample()["discounts"].shape == (4,)


def test_different_robots_keep_their_own_normalizations(episodes):
    robots = [episodes([2], actions=[[low], [low + 2]]) for low in (0.0, 100.0)]
    parts = [Windows(each, normalize={"actions": "standard"}) for each in robots]
    with pytest.raises(DataError, match="per_source=True"):
        MixedSampler(parts)
    assert (np.abs(MixedSampler(parts, per_source=True).sample()["actions"]) == 1).all()
