"""Expressions over a dataset, against the same rules written for a list of episodes."""

import pickle

import numpy as np
import pytest

import offlinekit
from offlinekit import DataError
from offlinekit.dataset.dataset import Final, Variable
from offlinekit.fields import field as fields
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField
from offlinekit.measure.variables import Variables
from tests.support.data import flags

LENGTHS = [3, 1, 9, 4]
COSTS = np.random.default_rng(0).normal(size=(17, 2))


def of_episodes(dataset, text):
    return Variables(dataset).per_episode(text, "--where", single=False).values


def of_steps(dataset, text):
    return Variables(dataset).per_step(text, "--compute")[:]


@pytest.mark.parametrize("block_bytes", [32, 1 << 20])
@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("total(infos/costs)", lambda costs: costs.sum(0)),
        ("average(infos/costs * 2)", lambda costs: 2 * costs.mean(0)),
        ("lowest(infos/costs)", lambda costs: costs.min(0)),
        ("highest(norm(infos/costs))", lambda costs: np.linalg.norm(costs, axis=1).max()),
        ("first(infos/costs)[1]", lambda costs: costs[0, 1]),
        ("last(infos/costs)", lambda costs: costs[-1]),
        ("ever(infos/costs[0] > 1)", lambda costs: (costs[:, 0] > 1).any()),
        ("always(infos/costs[0] > 0)", lambda costs: (costs[:, 0] > 0).all()),
        ("discounted(infos/costs, 0.9)", lambda costs: 0.9 ** np.arange(len(costs)) @ costs),
        ("total(infos/costs > average(infos/costs))", lambda c: (c > c.mean(0)).sum(0)),
    ],
)
def test_functions_over_an_episode(episodes, monkeypatch, block_bytes, text, rule):
    monkeypatch.setattr(fields, "BLOCK_BYTES", block_bytes)
    dataset = episodes(LENGTHS, [0, 2], **{"infos/costs": COSTS})
    expected = [rule(costs) for costs in np.split(COSTS, np.cumsum(LENGTHS)[:-1])]
    np.testing.assert_allclose(of_episodes(dataset, text), expected)
    np.testing.assert_allclose(of_episodes(offlinekit.absorb(dataset), text), expected)


def test_figures_of_an_episode_keep_the_precision_of_their_field(episodes):
    times = 2**62 + np.arange(3)
    dataset = episodes([1, 2], rewards=np.float32([0.1, 0.1, 0.2]), **{"infos/t": times})
    assert of_episodes(dataset, "max_reward <= 0.1 and return <= 0.1").tolist() == [True, False]
    assert of_episodes(dataset, "return == 0.3").tolist() == [False, True]
    assert of_episodes(dataset, "highest(infos/t) - lowest(infos/t)").tolist() == [0, 1]
    assert of_episodes(dataset, "total(infos/t) % 10").tolist() == [4, 1]


def test_a_total_of_infos_with_a_row_for_the_reset_counts_the_last_step(episodes):
    dataset = episodes([2, 2], **{"infos/costs": [0.0, 1, 0, 4]})
    final = Final(ArrayField(np.array([2.0, 8])), np.ones(2, bool))
    dataset = dataset.with_variables({"infos/costs": Variable(dataset["infos/costs"], final)})
    assert of_episodes(dataset, "total(infos/costs)").tolist() == [3, 12]
    assert of_episodes(dataset, "total(infos/costs + 0 * reward)").tolist() == [3, 12]
    assert of_episodes(dataset, "first(infos/costs)").tolist() == [0, 0]


def test_steps_until_looks_ahead_within_the_episode(episodes):
    dataset = episodes([5, 2], **{"infos/hit": flags(7, [2, 3, 5])})
    assert of_steps(dataset, "steps_until(infos/hit)").tolist() == [2, 1, 1, *[np.inf] * 4]


def test_variables_of_an_episodes_end(episodes):
    dataset = episodes([2, 1], next_observations=None)
    assert of_steps(dataset, "last_step").tolist() == [False, True, True]
    assert of_steps(dataset, "has_next").tolist() == [True, False, False]
    assert of_steps(dataset, "next_observations[0]").tolist() == [1, 1, 2]
    cut = offlinekit.select(dataset, first=1)
    assert of_steps(cut, "end == 'cut'").tolist() == [True, False]


def test_columns_by_name(episodes):
    dataset = episodes([2], actions=[[1.0, 2], [3, 4]])
    actions = views.described(dataset["actions"], names=["x", "grip"])
    dataset = dataset.with_rows({"actions": actions})
    assert of_steps(dataset, "next_actions[grip] - actions['x']").tolist() == [3, 1]
    assert of_episodes(dataset, "total(actions)['grip']").tolist() == [6]


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("1.0 - terminals", "float32"),
        ("where(terminals, -0.5, 1)", "float32"),
        ("reward * 0.1", "float32"),
        ("step / 3", "float64"),
        ("step % 2", "int64"),
        ("not terminals", "bool"),
        ("'word'", "object"),
    ],
)
def test_the_type_of_a_result_which_workers_can_be_sent(episodes, text, dtype):
    field = pickle.loads(pickle.dumps(Variables(episodes([3])).per_step(text, "--compute")))
    assert (field.dtype, field[:].dtype, field.shape) == (dtype, dtype, (3,))


def test_a_step_cannot_take_a_value_that_its_episode_lacks(episodes):
    dataset = offlinekit.mix(offlinekit.mix(expert=episodes([1])), episodes([1]))
    with pytest.raises(DataError, match="has no value in episode 1"):
        of_steps(dataset, "expert * 2")
    assert of_steps(dataset, "where(expert >= 0, expert * 2, 0)").tolist() == [2, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lenght > 3", "uses lenght.*Did you mean length"),
        ("total(costs) > 3", "uses costs.*Did you mean infos/costs"),
        ("actions/arm > 3", "uses actions/arm, which"),
        ("infos/costs > 3", r"a value per step.*total\(infos/costs\)"),
    ],
)
def test_a_wrong_name_gets_advice(episodes, text, message):
    with pytest.raises(DataError, match=message):
        of_episodes(episodes([1], **{"infos/costs": [1]}), text)


def test_whole_numbers_that_do_not_fit_their_field_are_refused(episodes):
    with pytest.raises(DataError, match=r"but also nan.*Multiply it by 1.0"):
        of_steps(episodes([3]), "4 % step")
    np.testing.assert_equal(of_steps(episodes([3]), "4 % step * 1.0"), [np.nan, 0, 0])


def test_only_an_episode_that_is_known_to_fail_has_failed(episodes):
    judged = offlinekit.derive(episodes([1, 1]), attach={"episodes/success": [True, False]})
    unknown = episodes([2])
    assert of_episodes(offlinekit.mix(judged, unknown), "failed").tolist() == [False, True, False]
    assert of_episodes(unknown, "failed").tolist() == [False]
