import numpy as np
import pytest

import offlinekit
from offlinekit import DataError, UsageError, absorb, mask, mix, normalize
from tests.support.data import rows_of, set_rows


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
    assert figures == offlinekit.stats(parts)


def test_weights_balance_and_labels(episodes):
    parts = [episodes([1, 1]), episodes([8])]
    result = mix(*parts, weight=[1, 2], balance=True, label=["sim", "real"])
    assert result.columns["source_weight"].tolist() == [0.5, 0.5, 0.25]
    assert result.columns["label"].tolist() == ["sim", "sim", "real"]
    again = mix(result, episodes([1]))
    assert again.columns["source_weight"].tolist() == [0.5, 0.5, 0.25, 1]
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


def test_what_only_some_inputs_have(episodes, caplog):
    rich = episodes([1, 2], **{"infos/x": [1, 2, 3], "metadata/a": 1})
    rich = mask(mask(rich, name="best", top=1), name="start", first=1)
    plain = episodes([1], observations=np.float64([[0.1]]), **{"metadata/a": 2})
    result = mix(plain, mix(rich, plain))
    assert "infos/x" not in result and "Left out infos/x" in caplog.text
    assert result["observations"][:, 0].tolist() == [0.1, 0, 1, 2, 0.1]
    assert result.has_final().tolist() == [False, True, True, False]
    assert set_rows(result.episode_masks["best"]) == [2]
    assert set_rows(result.step_masks["start"]) == [1, 2]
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


def test_inputs_that_an_edit_made_alike_can_be_mixed(episodes):
    result = mix(offlinekit.edit(episodes([2]), scale="actions=100"), episodes([2]))
    assert result["actions"][:, 0].tolist() == [0, 100, 0, 1] and result.manifest.transforms == ()


def test_success_by_the_infos_counts_where_the_column_is_missing(episodes, tmp_path):
    np.save(file := tmp_path / "success.npy", [True, False])
    signalled = episodes([1, 1], **{"infos/success": [False, True]})
    labelled = offlinekit.derive(signalled, attach={"episodes/success": file})
    chosen = mask(mix(labelled, signalled), name="good", where="success")
    assert set_rows(chosen.episode_masks["good"]) == [0, 3]
