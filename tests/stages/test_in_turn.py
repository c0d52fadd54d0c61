"""What one stage recorded is still true after another."""

import numpy as np
import pytest

import offlinekit as ok
from offlinekit.measure.variables import Variables


def logged(*rewards, width=2, **options):
    """Episodes whose infos start at the reset, as Gymnasium's do. A step's cost is its reward."""
    episodes = [
        {
            "observations": np.arange(len(own) + 1.0)[:, None],
            "actions": np.ones((len(own), width)) * np.arange(1, width + 1),
            "rewards": np.array(own, float),
            "terminals": np.arange(len(own)) == len(own) - 1,
            "infos/costs": np.array([0, *own], float),
            "infos/success": np.arange(len(own) + 1) == len(own),
        }
        for own in rewards
    ]
    return ok.from_episodes(episodes, **options)


def value(dataset, expression):
    return Variables(dataset).per_episode(expression, "--where").values.tolist()


def shares(dataset):
    steps = np.repeat(dataset.columns["source_weight"], dataset.lengths)
    weights = steps * (dataset["sample_weights"][:] if "sample_weights" in dataset else 1)
    masses = np.bincount(np.repeat(dataset.columns["source"], dataset.lengths), weights)
    return masses / masses.sum()


def test_absorbing_keeps_what_the_last_step_led_to():
    absorbed = ok.absorb(ok.derive(logged([1, 2, 4], [8]), to_go=["costs"]))
    assert value(absorbed, "total(infos/costs)") == [7, 8]
    assert value(absorbed, "ever(infos/success)") == [True, True]
    assert value(ok.select(absorbed, where_step="not absorbing"), "success") == [True, True]
    exported = ok.export(absorbed, to="dice", field={"costs": "after_infos/costs"})
    assert exported["costs"].tolist() == [1, 2, 4, 8, 0, 0]


@pytest.mark.warns("per-source-figures")
def test_rewards_that_each_source_normalized_are_known_to_be_shifted(caplog):
    parts = [logged([3], [1, 1, 1, 1, 1]), logged([1, 1, 1, 1, 1], [3])]
    parts[1] = ok.edit(parts[1], scale={"rewards": 10})
    both = ok.mix(*(ok.normalize(each, field=["rewards"]) for each in parts), per_source=True)
    assert ok.select(both, top=2).lengths.tolist() == [5, 5]
    with pytest.raises(ok.DataError, match="shifted or clipped"):
        ok.resample(both, every=2)
    ok.export(both, to="dice")
    assert "normalized differently in each source" in caplog.text


def test_weights_from_apply_are_the_users_own():
    derived = ok.derive(logged([1], [2, 2]), sample_weights="return")
    own = ok.apply(derived, lambda e: {"sample_weights": e["rewards"]})
    assert ok.mix(own, own)["sample_weights"][:].tolist() == [1, 2, 2] * 2

    balanced = ok.mix(logged([1], [2, 2]), logged([1]), balance=True)
    own = ok.apply(balanced, lambda e: {"source_weight": 2.0})
    assert ok.select(own, episodes="1:").columns["source_weight"].tolist() == [2, 2]


def test_a_balance_outlasts_later_mixing_and_cutting():
    small, large, new = logged([1], [2]), logged([5] * 9, [7] * 4), logged([1, 1])
    weighed = [ok.derive(each, sample_weights="return") for each in (small, large, new)]
    first, second, _ = shares(ok.mix(ok.mix(*weighed[:2], balance=True), weighed[2]))
    assert first == pytest.approx(second)

    balanced = ok.mix(small, large, balance=True)
    assert shares(ok.mix(expert=balanced, expert_episodes=3)) == pytest.approx([0.5, 0.5])
    early = ok.derive(balanced, compute={"terminals": "step == 1"})
    stopped = ok.absorb(early, style="indicator", inner_terminals="stop")
    assert shares(stopped) == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(
    ("edits", "path", "narrow", "wide"),
    [
        ({"slice": {"actions": "3,0"}}, "actions", [0, 1], [1, 1]),
        ({"pad": {"actions": 5}}, "actions", [1, 1, 1, 0, 0], [1, 1, 1, 1, 0]),
        ({"rot6d": {"actions": "0:3"}}, "actions", [1] * 6 + [0], [1] * 7),
        ({"rename": {"actions": "actions/arm"}}, "actions/arm", [1, 1, 1, 0], [1] * 4),
        ({"join": {"actions": "actions,rewards"}}, "actions", [1, 1, 1, 0, 1], [1] * 5),
    ],
)
def test_masks_of_what_is_real_follow_edits(edits, path, narrow, wide):
    edited = ok.edit(ok.mix(logged([1], width=3), logged([1], width=4), pad=True), **edits)
    assert edited.paths("infos/real") == [f"infos/real/{path}"]
    assert ok.mix(edited, edited, pad=True)[f"infos/real/{path}"][:].tolist() == [narrow, wide] * 2


def test_resampling_derives_sums_again():
    summed = ok.derive(logged([1, 2, 4]), returns_to_go=True)
    assert ok.resample(summed, every=2)["returns_to_go"][:].tolist() == [7, 4]
    assert ok.resample(summed, every=2, rule={"rewards": "max"})["returns_to_go"][0] == 6
    discounted = ok.derive(logged([1, 2, 4]), to_go=["costs"], discount=0.5)
    moved = ok.edit(discounted, rename={"infos": "infos/old"})
    assert ok.resample(moved, every=2)["infos/old/costs_to_go"][:].tolist() == [5, 4]
    with pytest.raises(ok.DataError, match="leave it out"):
        ok.resample(ok.select(discounted, first=2), every=2)


def test_a_source_with_no_episodes_left_needs_no_rate():
    timed = ok.select(ok.mix(logged([1, 2, 4], fps=30), logged([1])), episodes=[0])
    assert ok.resample(timed, fps=15)["rewards"][:].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("text", "rewards"),
    [
        ("infos/costs", [1, 2, 4]),
        ("after_infos/costs", [1, 2, 4]),
        ("before_infos/costs", [0, 1, 2]),
        ("reward - infos/costs + infos/success", [0, 0, 1]),
        ("next_infos/costs - infos/costs", [1, 1, 2]),
    ],
)
def test_rewards_read_an_info_from_after_the_step(text, rewards):
    assert ok.derive(logged([1, 2, 4]), compute={"rewards": text})["rewards"][:].tolist() == rewards


def test_flags_read_an_info_from_after_the_step():
    flagged = ok.derive(logged([1, 2, 4]), compute={"terminals": "infos/costs == 2"})
    assert flagged["terminals"][:].tolist() == [False, True, False]


def test_apply_can_keep_an_infos_last_row_and_ignores_copies(caplog):
    def double_costs(episode):
        copies = {name: np.array(values) for name, values in episode.items()}
        return copies | {name: 2 * episode[name] for name in ("infos/costs", "next_infos/costs")}

    dataset = ok.edit(logged([1, 2, 4]), names={"infos/costs": "cost"})
    doubled = ok.apply(dataset, double_costs)
    assert value(doubled, "total(infos/costs)") == [14] and not caplog.text
    meaning = doubled["infos/costs"].description
    assert (meaning.names, meaning.timing) == (("cost",), "before")
    assert doubled["observations"] is dataset["observations"]


def test_a_dice_export_opens_with_its_balance(tmp_path):
    balanced = ok.mix(logged([1], [2]), logged([5] * 9, [7] * 4), balance=True)
    ok.export(balanced, path := tmp_path / "mixture.npz", to="dice")
    assert shares(ok.select(path, episodes="1:")) == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("shards", [None, "5steps"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_an_input_that_comes_twice_is_split_once(episodes, tmp_path, shards, in_memory):
    given = logged(*[[1, 2]] * 12) if in_memory else episodes([2] * 12)
    mixture = ok.mix(expert=given, expert_episodes=10, offline=given)
    ok.save(mixture, path := tmp_path / "mixture", shard_size=shards)
    for each in (mixture, path):
        train = ok.mask(
            each, split={"train": 0.5, "valid": 0.5}, part_duplicates=True
        ).episode_masks["train"]
        assert train[:10].tolist() == train[10:20].tolist()


def test_different_arrays_in_memory_are_split_apart():
    mixture = ok.mix(logged([1]), logged([2]))
    assert (
        ok.mask(mixture, split={"a": 0.5, "b": 0.5}, part_duplicates=True).episode_masks["a"].sum()
        == 1
    )


@pytest.fixture
def shuffled():
    return ok.derive(logged([1], [2], [4]), independent=True)


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        (ok.select, {"top": 1}),
        (ok.select, {"where": "total(reward) > 1"}),
        (ok.select, {"stride": 2}),
        (ok.select, {"drop_idle": "motion"}),
        (ok.derive, {"next_actions": True}),
        (ok.derive, {"compute": "x=next_actions"}),
        (ok.derive, {"returns_to_go": True}),
        (ok.normalize, {"field": "rewards=return-range"}),
        (ok.resample, {"every": 2}),
    ],
)
def test_what_needs_episodes_refuses_independent_transitions(shuffled, stage, options):
    with pytest.raises(ok.DataError, match="independent transitions"):
        stage(shuffled, **options)


def test_what_needs_no_episodes_serves_independent_transitions(shuffled):
    chosen = ok.select(ok.clean(shuffled), mask="clean", where_step="reward > 1")
    moved = ok.derive(chosen, compute="rewards=reward + next_observations[0]")
    assert ok.normalize(moved, field="rewards")["rewards"][:].tolist() == [-1, 1]
    assert ok.stats(shuffled)["returns"] is None


def test_independent_observations_change_apart_from_the_next_ones(shuffled):
    def loaded(**compute):
        arrays = ok.load(ok.derive(shuffled, compute=compute))
        return arrays["observations"][0, 0], arrays["next_observations"][0, 0]

    assert loaded(observations="observations + 5") == (5, 6)
    assert loaded(observations="observations + 5", next_observations="next_observations") == (5, 1)
    assert loaded(next_observations="next_observations + 5") == (0, 6)


def test_steps_that_are_made_independent_are_the_same_transitions():
    whole = logged([1, 2, 4], [8])
    apart = ok.derive(whole, independent=True)
    before, after = ok.load(whole), ok.load(apart)
    for name in ("observations", "next_observations", "actions", "rewards", "terminals"):
        assert np.array_equal(after[name], before[name])
    assert ok.select(apart, sample=2).steps == 2
