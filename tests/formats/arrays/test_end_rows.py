"""Episodes whose first or last row is no step."""

import numpy as np
import pytest

import offlinekit
from offlinekit import DataError
from tests.support.data import flags
from tests.support.saving import (
    assert_episodes,
    joined,
    stacked,
    walks,
    warnings_in,
    with_dummy_row,
)

EPISODES = walks([4, 1, 6, 3])


@pytest.fixture(params=["a.npz", "a.hdf5", "list", "folder"])
def save_episodes(request, save, tmp_path):
    def invoke(dicts):
        if request.param == "list":
            return save(dicts, "a.pkl")
        if request.param == "folder":
            for number, each in enumerate(dicts):
                save(each, f"run/{number}.npz")
            return tmp_path / "run"
        return save(joined(dicts), request.param)

    return invoke


@pytest.mark.parametrize(
    ("actions", "rewards", "options"),
    [
        ("first", "first", {"first_row": "placeholder"}),
        ("last", "last", {"last_row": "final"}),
        ("last", "first", {"first_row": "placeholder", "last_row": "final"}),
    ],
)
def test_stated_dummy_rows_go_whatever_they_hold(save_episodes, caplog, actions, rewards, options):
    dicts = [
        with_dummy_row(e, actions, rewards, 7) | {"qpos": e["observations"][:, 0]} for e in EPISODES
    ]
    dataset = offlinekit.open(save_episodes(dicts), **options)
    assert_episodes(dataset, EPISODES)
    finals = dataset.finals["infos/qpos"].values[:].tolist()
    assert finals == [episode["observations"][-1, 0] for episode in EPISODES]
    assert not warnings_in(caplog)


def test_stacked_episodes(save):
    episodes = walks([4, 4, 4])
    path = save(stacked([with_dummy_row(each, "last", "last") for each in episodes]))
    assert_episodes(offlinekit.open(path, last_row="final"), episodes)


@pytest.mark.parametrize("flagged", [[-1], [-2, -1]])
def test_ogbench_flags_its_final_rows(save, flagged):
    episodes = walks([4, 2, 6])
    rows = [
        {name: with_dummy_row(each, "last", "last")[name] for name in ("observations", "actions")}
        | {"terminals": flags(len(each["observations"]), flagged)}
        for each in episodes
    ]
    dataset = offlinekit.open(save(joined(rows)), last_row="final", map={"timeouts": "terminals"})
    expected = [
        {name: each[name] for name in ("observations", "actions")}
        | {"timeouts": each["terminals"] | each["timeouts"]}
        for each in episodes
    ]
    assert_episodes(dataset, expected)


def rlds(episode):
    rows, count = with_dummy_row(episode, "last", "last"), len(episode["observations"])
    marks = {"is_first": flags(count, [0]), "is_last": flags(count, [-1])}
    names = {"observation": "observations", "action": "actions", "reward": "rewards"}
    return {k: rows[v] for k, v in names.items()} | marks | {"is_terminal": rows["terminals"]}


def test_rlds_is_named_and_read_on_request(save_episodes):
    path = save_episodes([rlds(each) for each in EPISODES])
    with pytest.raises(DataError, match='last_row="final"'):
        offlinekit.open(path)
    assert_episodes(offlinekit.open(path, last_row="final"), EPISODES)
    assert offlinekit.open(path, last_row="step").steps == 18


def time_steps(episode, end, value=0):
    """As dm_env gives them: a discount of 0 marks a terminal state."""
    rows = with_dummy_row(episode, end, end, value)
    ended = rows["terminals"] if end == "first" else np.roll(rows["terminals"], -1)
    return {
        "observation": rows["observations"],
        "action": rows["actions"],
        "reward": rows["rewards"],
        "discount": 1.0 - ended,
        "step_type": [0, *[1] * (len(episode["rewards"]) - 1), 2],
    }


@pytest.mark.parametrize("value", [0, np.nan])
def test_step_type_needs_no_option(save_episodes, caplog, value):
    path = save_episodes([time_steps(each, "first", value) for each in EPISODES])
    assert_episodes(offlinekit.open(path), EPISODES)
    assert not warnings_in(caplog)


def test_tf_agents_trajectories(save_episodes):
    dicts = [time_steps(each, "last") for each in EPISODES]
    dicts = [each | {"next_step_type": np.roll(each["step_type"], -1)} for each in dicts]
    assert_episodes(offlinekit.open(save_episodes(dicts)), EPISODES)


def test_step_type_without_placeholders_is_not_guessed_at(save_episodes):
    path = save_episodes([time_steps(each, "last") for each in EPISODES])
    with pytest.raises(DataError, match=r"(?s)not at which end.*placeholder.*final"):
        offlinekit.open(path)
    assert_episodes(offlinekit.open(path, last_row="final"), EPISODES)


@pytest.mark.warns("skipped-episodes")
def test_an_episode_of_one_row_has_no_steps(save):
    dicts = [time_steps(each, "first") for each in EPISODES[:2]]
    only_reset = {name: np.asarray(values)[:1] for name, values in dicts[0].items()}
    assert_episodes(offlinekit.open(save(joined([*dicts, only_reset]))), EPISODES[:2])
    path = save([*dicts, only_reset], "a.pkl")
    with pytest.raises(DataError, match="episode 2 has no steps"):
        offlinekit.open(path)
    assert_episodes(offlinekit.open(path, on_error="skip"), EPISODES[:2])
