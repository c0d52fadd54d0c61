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
    arrays = {"observations": np.full((count, 3), 99.0), "actions": np.zeros((count, 2))}
    return arrays | {"rewards": np.arange(count), "own": None}


def test_offline_rows_are_at_even_places_and_online_rows_at_odd_ones(recorded):
    source, episodes = recorded
    batch = MixedSampler([source, online], 64).sample()
    assert batch.keys() == {"observations", "actions", "rewards", "indices", "part"}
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
    parts = [Windows(robot, mask=name, seq_length=2) for name in ("first", "second")]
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


def robot_with(actions=(1.0, 2.0), fps=10, camera=True, rewards=True):
    episode = {"observations": {"state": np.zeros((3, 1))}, "actions": np.array(actions)[:, None]}
    if camera:
        episode["observations"]["camera"] = np.zeros((3, 8, 8, 3), np.uint8)
    if rewards:
        episode["rewards"] = np.ones(2)
    return offlinekit.open(offlinekit.from_episodes([episode]), fps=fps)


def as_a_list(parts, per_source=False, **options):
    return UniformSampler(parts, per_source=per_source, **options)


def as_parts(parts, per_source=False, **options):
    return MixedSampler([Transitions(part, **options) for part in parts], per_source=per_source)


@pytest.mark.parametrize("build", [as_a_list, as_parts])
@pytest.mark.parametrize(
    ("other", "named", "way_out"),
    [
        (lambda: robot_with(fps=30), "per_source=True", {"per_source": True}),
        (
            lambda: offlinekit.edit(robot_with(), scale="actions=2"),
            "per_source=True",
            {"per_source": True},
        ),
        (
            lambda: offlinekit.edit(robot_with(), delta="actions=observations/state"),
            "per_source=True",
            {"per_source": True},
        ),
        (lambda: robot_with(camera=False), "`observations`", {"observations": "state"}),
        (
            lambda: robot_with(rewards=False),
            'fields=["terminals", "timeouts"]',
            {"fields": ["terminals", "timeouts"]},
        ),
    ],
)
def test_inputs_that_disagree_are_refused_and_the_advice_works(build, other, named, way_out):
    parts = [robot_with(), other()]
    with pytest.raises(DataError) as refusal:
        build(parts)
    assert named in str(refusal.value)
    assert "mix(" not in str(refusal.value)
    assert build(parts, **way_out).sample()["actions"].shape == (256, 1)


def test_a_list_pads_what_an_input_lacks():
    batch = Transitions([robot_with(), robot_with(camera=False, rewards=False)], pad=True)[:]
    assert batch["rewards"].tolist() == [1, 1, 0, 0]
    real = batch["infos"]["real"]
    assert_equal(real["rewards"], [True, True, False, False])
    assert_equal(real["observations"]["camera"], real["rewards"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_images": True}, "uint8 pixels"),
        ({"actions": ["move", "grip"]}, "in the order"),
        ({"relative": {"actions/move": "observations/arm/joints"}}, "from-state"),
    ],
)
def test_parts_whose_options_give_other_meanings_are_refused(robot, options, message):
    with pytest.raises(DataError, match=message):
        MixedSampler([Windows(robot), Windows(robot, **options)]).sample()


def test_a_function_that_gives_no_rewards_is_refused(make):
    def buffer(count):
        return {"observations": np.zeros((count, 1)), "actions": np.zeros((count, 1))}

    with pytest.raises(DataError, match="Part 1 gives no `rewards`"):
        MixedSampler([make([2]), buffer]).sample()
    assert "actions" in MixedSampler([Transitions(make([2]), fields=[]), buffer]).sample()
