import json
import re
from collections import Counter

import numpy as np
import pytest

import offlinekit
from offlinekit import DataError, UsageError, absorb, derive, mask, mix, normalize, select
from offlinekit.dataset import history
from offlinekit.dataset.dataset import Final, Variable
from offlinekit.fields.field import ArrayField
from tests.support.data import rows_of, set_rows
from tests.support.meanings import described


def test_experts_come_first_and_counts_take_the_first_of_each(episodes):
    offline = [episodes([1, 1, 1]), episodes([3, 1])]
    result = mix(offline=offline, expert=episodes([2, 2]), expert_episodes=1, offline_episodes=2)
    assert rows_of(result) == [[0, 1], [0], [1], [0, 1, 2], [3]]
    assert result.columns["expert"].tolist() == [True, False, False, False, False]
    assert result.columns["source"].tolist() == [0, 1, 1, 2, 2]
    assert result.columns["source_episode"].tolist() == [0, 0, 1, 0, 1]


def test_2000_is_2000_and_too_many_is_an_error(episodes):
    many = episodes([1] * 2001)
    assert mix(offline=many, offline_episodes=2000).episodes == 2000
    with pytest.raises(DataError, match="asks for 2,002 episodes, but there are 2,001"):
        mix(offline=many, offline_episodes=2002)


def test_counts_and_statistics_are_those_of_the_mixture(episodes):
    parts = [episodes([1, 1], rewards=[1.0, 2]), episodes([1, 1], rewards=[3.0, 6])]
    figures = offlinekit.stats(mix(*parts))
    assert (figures["episodes"], figures["returns"]["mean"]) == (4, 3)
    assert figures | {"history": None} == offlinekit.stats(parts) | {"history": None}


def test_weights_balance_and_labels(episodes):
    parts = [episodes([1, 1]), episodes([8])]
    result = mix(*parts, weight=[1, 2], balance=True, label=["sim", "real"])
    assert result.columns["source_weight"].tolist() == [0.5, 0.5, 0.25]
    assert result.columns["label"].tolist() == ["sim", "sim", "real"]
    again = mix(result, episodes([1]))
    assert again.missing["label"].tolist() == [False, False, False, True]


def test_a_ratio_mixture_is_seeded_and_made_of_whole_episodes(episodes):
    inputs = {"expert": episodes([5] * 40), "offline": episodes([7] * 200), "expert_ratio": 0.1}
    first, again, other = (mix(**inputs, steps=1000, seed=seed) for seed in (0, 0, 1))
    assert first.lengths.tolist() == [5] * 20 + [7] * 129
    assert first.columns["expert"].sum() == 20 == len(set(first.columns["source_episode"][:20]))
    assert rows_of(first) == rows_of(again) != rows_of(other)
    with pytest.raises(DataError, match="needs 500 expert steps, but there are 200"):
        mix(**inputs, steps=5000)
    assert mix(**inputs, steps=5000, replace=True).columns["expert"].sum() == 100


@pytest.mark.warns("join-leaves-out-extras")
def test_what_only_some_inputs_have(episodes, caplog):
    rich = episodes([1, 2], **{"infos/x": [1, 2, 3], "metadata/a": 1})
    plain = episodes([1], observations=np.float64([[0.1]]), **{"metadata/a": 2})
    rich, plain = (mask(mask(d, name="best", top=1), name="start", first=1) for d in (rich, plain))
    result = mix(plain, mix(rich, plain))
    assert "infos/x" not in result and "Left out infos/x" in caplog.text
    assert result["observations"][:, 0].tolist() == [0.1, 0, 1, 2, 0.1]
    assert result.has_final().tolist() == [False, True, True, False]
    assert set_rows(result.episode_masks["best"]) == [0, 2, 3]
    assert set_rows(result.step_masks["start"]) == [0, 1, 2, 4]
    assert result.metadata == {"sources/0/a": 2, "sources/1/a": 1, "sources/2/a": 2}


def test_a_promotion_that_would_lose_is_refused(episodes):
    result = mix(episodes([1], actions=[2**53 + 1]), episodes([1], actions=[0.5]))
    with pytest.raises(DataError, match="actions holds 9007199254740993, which would change"):
        result["actions"][:]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda d: offlinekit.edit(d, join="actions=actions,actions"),
            r"actions is float32 of shape \(1,\)",
        ),
        (
            lambda d: offlinekit.edit(d, rename="observations=observations/x"),
            "has observations but",
        ),
        (normalize, "observations is normalized differently"),
        (absorb, "absorbing style of observations is none"),
    ],
)
def test_unlike_inputs_are_refused_with_both_names(episodes, spoil, message):
    with pytest.raises(DataError, match=rf"(?=.*{message}).*in0.hdf5.*in1.hdf5"):
        mix(episodes([2]), spoil(episodes([2])))


@pytest.mark.parametrize(
    "options",
    [{"expert": "e"}, {"weight": [1]}, {"weight": [-1, 1]}, {"expert_episodes": 1}, {"steps": 5}],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(UsageError):
        mix("a", "b", **options)


def test_a_scale_in_one_input_is_refused_until_both_state_their_unit(episodes):
    scaled, plain = offlinekit.edit(episodes([2]), scale="actions=100"), episodes([2])
    with pytest.raises(DataError, match="scaled or shifted differently"):
        mix(scaled, plain)
    result = mix(*(offlinekit.edit(each, units="actions=cm") for each in (scaled, plain)))
    assert result["actions"][:, 0].tolist() == [0, 100, 0, 1] and result.manifest.transforms == ()
    assert mix(scaled, plain, per_source=True)["actions"][:, 0].tolist() == [0, 100, 0, 1]


def test_success_by_the_infos_counts_where_the_column_is_missing(episodes, tmp_path):
    np.save(file := tmp_path / "success.npy", [True, False])
    signalled = episodes([1, 1], **{"infos/success": [False, True]})
    labelled = offlinekit.derive(signalled, attach={"episodes/success": file})
    chosen = mask(mix(labelled, signalled), name="good", where="success")
    assert set_rows(chosen.episode_masks["good"]) == [0, 3]


def shares(dataset):
    """Return each source's share of the weight of all steps."""
    steps = np.repeat(np.arange(dataset.episodes), dataset.lengths)
    weights = dataset.columns.get("source_weight", np.ones(dataset.episodes))[steps]
    if "sample_weights" in dataset:
        weights = weights * dataset["sample_weights"][:]
    return np.bincount(dataset.columns["source"][steps], weights / weights.sum())


def test_counts_of_0_and_all(episodes):
    inputs = {"expert": episodes([1, 1], actions=None), "offline": episodes([2, 2])}
    result = mix(**inputs, expert_episodes=0, offline_episodes="all", label=["a", "b"])
    assert (result.columns["label"].tolist(), "actions" in result) == (["b", "b"], True)
    assert not result.columns["expert"].any() and len(result.manifest.sources) == 1
    assert mix(**inputs, offline_episodes="0").columns["expert"].tolist() == [True, True]
    with pytest.raises(UsageError, match="No episodes"):
        mix(**inputs, expert_episodes=0, offline_episodes=0)


def test_counts_and_draws_take_all_the_pieces_of_an_episode(episodes):
    pieces = select(episodes([3] * 4), stride=2)
    assert rows_of(mix(expert=pieces, expert_episodes=1)) == [[0], [2]]
    drawn = mix(expert=pieces, offline=pieces, expert_ratio=0.5, steps=6)
    assert drawn.columns["first_step"].tolist() == [0, 2] * 3


@pytest.mark.parametrize(("lengths", "steps"), [([3, 1, 4, 3], 2), ([1, 3, 4, 3], 2)])
def test_an_episode_that_qlearning_empties_still_counts(episodes, lengths, steps):
    expert = offlinekit.open(episodes(lengths).name, qlearning=True)
    assert mix(expert=expert, expert_episodes=2).steps == steps


@pytest.mark.warns("expert-is-a-mixture")
def test_a_mixtures_offline_episodes_become_expert_only_on_request(episodes, caplog):
    mixture = mix(expert=episodes([1]), offline=episodes([1, 1]))
    assert not mix(offline=mixture).columns["expert"].any() and not caplog.text
    assert mix(expert=mixture).columns["expert"].tolist() == [True, False, False]
    (advice,) = re.findall(r"compute=(\{.*\})", caplog.text)
    assert mix(expert=derive(mixture, compute=json.loads(advice))).columns["expert"].all()


def test_a_new_input_weighs_what_its_size_does_beside_a_balanced_mixture(episodes):
    balanced = mix(episodes([50] * 4), episodes([50] * 20), balance=True)
    for earlier in (balanced, mix(balanced, label="old")):
        np.testing.assert_allclose(shares(mix(earlier, episodes([100]))), np.array([6, 6, 1]) / 13)


def test_weights_that_were_given_keep_their_scale(episodes):
    weighted = mix(episodes([1]), episodes([1]), weight=[3, 5])
    assert mix(weighted, episodes([1])).columns["source_weight"].tolist() == [3, 5, 1]


def test_select_keeps_the_shares_of_balanced_inputs(episodes):
    pair = mix(episodes([2] * 3), episodes([4] * 3))
    balanced = mix(pair, episodes([5] * 10), balance=True, weight=[1, 3])
    np.testing.assert_allclose(shares(select(balanced, episodes="0,3,6")), [1 / 12, 2 / 12, 3 / 4])
    np.testing.assert_allclose(shares(select(balanced, episodes="3:", first=1)), [0, 1 / 4, 3 / 4])


def test_sample_weights_are_derived_again_over_the_mixture(episodes, caplog):
    raw = [episodes([2, 2], rewards=[0.0, 0, 0, 1]), episodes([1] * 3, rewards=[5.0, 7, 9])]
    parts = [derive(part, sample_weights="return", temperature=0.5) for part in raw]
    expected = np.exp(np.array([0, 0, 1, 1, 5, 7, 9]) / 9 / 0.5)
    np.testing.assert_allclose(mix(*parts)["sample_weights"][:], expected / expected.sum())
    np.testing.assert_allclose(shares(mix(*parts, balance=True)), [0.5, 0.5])
    assert not caplog.text
    unlike = parts[0], derive(raw[1], sample_weights="return")
    with pytest.raises(DataError, match='drop="sample_weights"'):
        mix(*unlike)
    assert "sample_weights" not in mix(*unlike, drop="sample_weights")


def test_sums_to_go_of_different_discounts_are_refused(episodes):
    def summed(discount):
        dataset = episodes([2], **{"infos/costs": [1, 1]})
        return derive(dataset, to_go="costs", discount=discount)

    earlier = mix(summed(0.9), summed(0.9))
    with pytest.raises(DataError, match=r"infos/costs_to_go has the discount 0.9 in .* but 1 in"):
        mix(earlier, summed(1))
    again = derive(summed(1), to_go="costs", discount=0.9)
    assert mix(earlier, again)["infos/costs_to_go"][:].tolist() == pytest.approx([1.9, 1] * 3)


def test_rotations_of_different_conventions_are_refused(episodes):
    angles = episodes([1], actions=[[0.3, 0.4, 0.5]])
    first, second = (offlinekit.edit(angles, rot6d="actions", euler=e) for e in ("xyz", "XYZ"))
    with pytest.raises(DataError, match=r"'6d xyz' in .* but '6d XYZ'"):
        mix(first, second)


@pytest.mark.warns("join-leaves-out-extras")
def test_descriptions_survive_and_must_agree(episodes, caplog):
    plain = episodes([2], **{"infos/x": [1, 2]})
    metres = described(plain, "actions", names=["x"], units="m")
    kept = select(mix(plain, metres), stride=2)["actions"].description
    assert (kept.names, kept.units) == (("x",), "m")
    with pytest.raises(DataError, match=r"actions is described differently .* units m against mm"):
        mix(plain, metres, described(plain, "actions", units="mm"))
    early, late = (described(plain, "infos/x", timing=when) for when in ("before", "after"))
    assert "infos/x" not in mix(early, late) and "timing before against after" in caplog.text


def test_success_is_read_at_its_own_step_in_inputs_of_either_timing(episodes):
    short = episodes([3], **{"infos/success": [False, True, False]})
    final = Final(ArrayField(np.array([False])), np.array([True]))
    long = short.with_variables({"infos/success": Variable(short["infos/success"], final)})
    mixture = mix(long, short)
    assert set_rows(mixture["infos/success"]) == [0, 4]
    assert select(mixture, stop_at_success=True).lengths.tolist() == [1, 2]


def test_appending_does_not_nest_the_history(episodes, tmp_path):
    day = mask(episodes([1]), name="all", top=1)
    total = day
    for number in range(200):
        total = mix(total, day) if number % 2 else mix(day, total)
    offlinekit.save(total, tmp_path / "total.hdf5")
    stages = offlinekit.open(tmp_path / "total.hdf5").manifest.history
    counts = Counter(entry["stage"] for entry in history.entries(stages))
    assert counts == {"convert": 201, "mask": 201, "mix": 200}


def test_counts_go_with_their_inputs(run, episodes):
    for name, lengths in (("a", [1, 1, 1]), ("b", [2, 2, 2])):
        offlinekit.save(episodes(lengths), f"{name}.hdf5")
    inputs = ["--expert=a.hdf5", "--expert-episodes=1", "--expert=b.hdf5", "--expert-episodes=2"]
    run("mix", *inputs, "-o", "out.hdf5")
    assert offlinekit.open("out.hdf5").lengths.tolist() == [1, 2, 2]
    assert mix(expert=["a.hdf5", "b.hdf5"], expert_episodes=1).lengths.tolist() == [1, 2]
    assert "3 times for 2 inputs" in run("mix", *inputs, inputs[1], "-o", "x", status=2).stderr
