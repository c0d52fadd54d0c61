import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import offlinekit
from offlinekit import DataError, UsageError
from offlinekit.training import Transitions, WeightedSampler, Windows


def test_several_datasets_are_one_with_default_labels(make):
    windows = Windows([make([2]), make([1]), make([1])], seq_length=2)
    assert windows[:]["rewards"].tolist() == [[0, 1], [1, 1], [0, 0], [0, 0]]
    assert windows.labels == ("0", "1", "2")
    assert windows[:]["label_id"].tolist() == [[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]


def test_datasets_with_one_label_share_an_id(make):
    data = Transitions([make([1]), make([1]), make([1])], labels=["sim", "real", "sim"])
    assert data.labels == ("sim", "real")
    assert data[:]["label_id"].tolist() == [[1, 0], [0, 1], [1, 0]]


def test_a_files_own_labels_keep_their_ids_under_any_mask(make):
    parts = make([2], masks={"valid": [0]}), make([1], masks={"valid": [1]})
    windows = Windows(offlinekit.mix(*parts, label=["a", "b"]), mask="valid")
    assert (windows.labels, windows[0]["label_id"].tolist()) == (("a", "b"), [0, 1])


def test_one_unlabelled_dataset_has_no_label_id(make):
    assert list(Windows(make([1]))[0]) == [
        "observations",
        "actions",
        "rewards",
        "terminals",
        "timeouts",
    ]


def test_action_statistics_are_pooled_by_rows(make):
    windows = Windows([make([4]), make([1])], normalize={"actions": "standard"})
    pooled = np.array([0, 1, 2, 3, 0])
    assert_allclose(windows.stats["fields"]["actions"]["mean"], [1.2])
    assert_allclose(windows[:]["actions"].ravel(), (pooled - 1.2) / pooled.std(), rtol=1e-6)


def test_datasets_need_agree_only_in_what_is_read(make):
    first, second = (
        make([2], arrays={"observations/x": np.ones((2, 1)), "observations/y": np.ones((2, width))})
        for width in (1, 2)
    )
    assert len(Windows([first, second], observations="x")) == 4
    with pytest.raises(DataError, match="observations/y is"):
        Windows([first, second])


def test_datasets_normalized_differently_are_refused(make):
    with pytest.raises(DataError, match="normalized differently"):
        Windows([offlinekit.normalize(make([2])), offlinekit.normalize(make([3]))])


def test_a_mask_must_hold_episodes_of_every_dataset(make):
    masked = make([2], masks={"good": [1], "bad": [0]})
    with pytest.raises(DataError, match=r"canonical1\.hdf5: there is no episode mask 'good'"):
        Windows([masked, make([2])], mask="good")
    with pytest.raises(DataError, match="holds none of its 1 episode"):
        Windows(masked, mask="bad")


def test_labels_come_one_for_each_dataset(make):
    with pytest.raises(UsageError, match="labels has 1 value for 2 datasets"):
        Windows([make([1]), make([1])], labels=["only"])


def test_an_expression_chooses_episodes_and_each_row_says_where_it_is_from(recorded):
    source, episodes = recorded
    batch = Transitions(source, where="length > 2 and return > 3", positions=True)[:]
    expected = [
        (number, step)
        for number, episode in enumerate(episodes)
        for step in range(len(episode["rewards"]))
        if len(episode["rewards"]) > 2 and episode["rewards"].sum() > 3
    ]
    assert 0 < len(expected) < 26
    assert list(zip(batch["episode"], batch["step"], strict=True)) == expected
    assert_allclose(batch["actions"], [episodes[e]["actions"][t] for e, t in expected])


def test_expressions_and_masks_must_all_hold_and_may_name_fields_that_are_not_read(make):
    path = make([3, 3, 3], masks={"train": [1, 1, 0]}, step_masks={"on": [0, 3, 4, 6]})
    rules = {"where": "return > 3", "step_mask": "on", "where_step": "reward != 3"}
    windows = Windows(path, fields=[], mask="train", positions=True, **rules)
    assert (windows[:]["episode"].tolist(), windows[:]["step"].tolist()) == ([1], [1])


def test_episodes_are_numbered_through_all_inputs_even_one_that_gives_none(make):
    inputs = [make([1, 1]), make([1, 2]), make([1])]
    batch = Transitions(inputs, where="length == 2", positions=True)[:]
    assert (batch["episode"].tolist(), batch["label_id"].argmax(1).tolist()) == ([3, 3], [1, 1])
    with pytest.raises(DataError, match="holds for none of the episodes"):
        Transitions(inputs, where="length == 3")


def test_episode_columns_come_once_an_item_and_say_where_they_are_missing(make):
    columns = {"language": np.array(["wipe", "pour"], object), "attrs/height": [0.5, 0.7]}
    windows = Windows([make([1, 1], columns=columns), make([1])], columns=["language", "height"])
    batch = windows[:]
    assert batch["language"].tolist() == ["wipe", "pour", ""]
    assert batch["attrs"]["height"][:2].tolist() == [0.5, 0.7]
    assert batch["missing"]["attrs"]["height"].tolist() == [False, False, True]
    assert windows[1]["language"] == windows.__getitems__([1])[0]["language"] == "pour"


@pytest.mark.parametrize("per_source", [False, True])
def test_choosing_steps_does_not_shorten_the_returns_that_scale_rewards(episodes, per_source):
    data = episodes([2, 4], rewards=np.ones(6))
    options = {"normalize": {"rewards": "return-range"}, "per_source": per_source}
    assert Windows(data, where_step="step == 0", **options)[0]["rewards"] == 1000 / (4 - 2)


def test_what_load_returns_is_a_source(episodes):
    data = episodes([2, 4])
    arrays = offlinekit.load(data)
    np.testing.assert_equal(Windows(arrays)[:], Windows(data)[:])
    assert offlinekit.check(arrays)["ok"] and offlinekit.diff(arrays, arrays)["same"]


@pytest.mark.parametrize("seed", range(4))
def test_a_samplers_conditions_draw_what_select_and_limit_leave(episodes, tmp_path, seed):
    rng = np.random.default_rng(seed)
    parts = []
    for count in (3, 12):
        lengths = rng.integers(3, 9, count)
        part = episodes(lengths, rewards=rng.normal(size=lengths.sum()))
        parts.append(offlinekit.derive(part, sample_weights="return") if seed % 2 else part)
    path, count = tmp_path / "mixture.hdf5", int(rng.integers(5, 10))
    offlinekit.save(offlinekit.mix(*parts, balance=True, label=["a", "b"]), path)

    def draw(source, **options):
        return WeightedSampler(Windows(source, **options), 2000).sample()

    batch = draw(path, where=f"episode < {count}")
    assert abs(batch["label_id"][:, 0].mean() - 0.5) < 0.05
    assert_equal(batch, draw(offlinekit.select(path, where=f"episode < {count}")))
    assert_equal(batch, draw(offlinekit.open(path, limit=count)))
    rule = "step < 2 or label == 'a'"
    marked, cut = draw(path, where_step=rule), draw(offlinekit.select(path, where_step=rule))
    assert_equal(marked["rewards"], cut["rewards"])


def test_weights_that_only_some_inputs_have_are_not_lost(episodes):
    sources = [offlinekit.derive(episodes([2, 3]), sample_weights="return"), episodes([2])]
    assert len(Windows(sources)) == 7
    with pytest.raises(DataError, match=r"no sample_weights.*by=\[\]"):
        WeightedSampler(sources, weights=[1, 1])
    assert WeightedSampler(sources, weights=[0, 1], by=[]).sample()["label_id"][:, 1].all()


@pytest.mark.parametrize("relative", [None, {"actions": "observations"}])
def test_padding_counts_in_no_figure(episodes, relative):
    wide = episodes([2], observations=np.zeros((2, 2)), actions=[[0.0, 10], [2, 14]])
    narrow = episodes([2], observations=np.zeros((2, 1)), actions=[[0.0], [2]])
    windows = Windows(
        [wide, narrow], pad=True, normalize={"actions": "standard"}, relative=relative
    )
    assert windows.stats["fields"]["actions"]["mean"] == [1, 12]
    assert_allclose(windows[:2]["actions"][:, 0], [[-1, -1], [1, 1]])
