import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offlinekit
from offlinekit import DataError, derive, select
from offlinekit.stages.toolkit import returns_to_go
from tests.support.data import flags, set_rows


def test_returns_to_go_stay_within_episodes_even_for_a_column_of_rewards(episodes):
    dataset = episodes([3, 2], rewards=[[1.0], [2], [4], [np.nan], [8]])
    result = derive(dataset, returns_to_go=True, discount=0.5)
    np.testing.assert_array_equal(result["returns_to_go"][:], [3, 4, 4, np.nan, 8])


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=6),
    st.sampled_from([0, 0.9, 1]),
    st.integers(1, 16),
)
def test_returns_to_go_equal_the_recurrence_across_blocks(
    episodes, monkeypatch, lengths, discount, block
):
    monkeypatch.setattr(returns_to_go, "_BLOCK_ROWS", block)
    rewards = np.random.default_rng(0).normal(size=sum(lengths))
    expected = rewards.copy()
    for row in sorted(set(range(len(rewards))) - set(np.cumsum(lengths) - 1), reverse=True):
        expected[row] += discount * expected[row + 1]
    result = derive(episodes(lengths, rewards=rewards), returns_to_go=True, discount=discount)
    np.testing.assert_allclose(result["returns_to_go"][:], expected, atol=1e-12)


def test_delayed_rewards_next_actions_and_timesteps(episodes):
    result = derive(episodes([3, 2]), delay_rewards=True, next_actions=True, timesteps=True)
    assert result["rewards"][:].tolist() == [0, 0, 3, 0, 7]
    assert result["next_actions"][:, 0].tolist() == [1, 2, 2, 4, 4]
    assert result["timesteps"][:].tolist() == [0, 1, 2, 0, 1]
    assert derive(select(result, last=2), timesteps=True)["timesteps"][:].tolist() == [1, 2, 0, 1]


def test_an_end_at_the_time_limit_becomes_a_timeout(episodes):
    result = derive(episodes([3, 2], [0, 1]), time_limit=3)
    assert (set_rows(result["timeouts"]), set_rows(result["terminals"])) == ([2], [4])


def test_a_reward_from_success(episodes, tmp_path):
    np.save(tmp_path / "success.npy", [0, 1])
    dataset = derive(
        episodes([2, 2], rewards=None), attach={"episodes/success": tmp_path / "success.npy"}
    )
    assert derive(dataset, success_reward=True)["rewards"][:].tolist() == [0, 0, 0, 1]
    with pytest.raises(DataError, match="success is unknown for 1 episode"):
        derive(offlinekit.mix(dataset, episodes([1])), success_reward=True)


def test_return_weights_are_a_softmax_over_rows(episodes):
    result = derive(episodes([2, 1], rewards=[1.0, 1, 7]), sample_weights="return", temperature=0.5)
    np.testing.assert_allclose(result["sample_weights"][:], np.exp([0, 0, 2]) / (2 + np.exp(2)))


def test_advantage_weights_look_past_the_starting_state(episodes):
    # The return is 10 times the first observation, and 1 more for the middle episode.
    result = derive(
        episodes([1, 1, 1], rewards=[0.0, 11, 20]), sample_weights="advantage", temperature=1
    )
    np.testing.assert_allclose(result["sample_weights"][:], np.exp([0, 1, 0]) / (2 + np.e))


@pytest.mark.parametrize(
    ("kind", "rewards"), [("return", [3.0, 3, 3]), ("advantage", [0.1, 0.2, 0.3])]
)
def test_equal_scores_give_equal_weights(episodes, kind, rewards):
    result = derive(episodes([1, 1, 1], rewards=rewards), sample_weights=kind)
    np.testing.assert_allclose(result["sample_weights"][:], 1 / 3)


def test_gripper_segments(episodes):
    closed = np.concatenate([flags(9, [0, 2, 3, 4, 7]), flags(9, []), flags(6, [4, 5])])
    arrays = {"observations/robot_state/gripper_position": closed * 0.8}
    result = derive(episodes([9, 9, 6], observations=None, **arrays), segments=True)
    assert result.columns["segments"].tolist() == [[0, 2, 5, 9], [0, 3, 6, 9], [0, 2, 4, 6]]
    assert select(result, episodes=0, last=6).columns["segments"].tolist() == [[0, 0, 2, 6]]


def test_attaching_arrays(episodes, run):
    np.save("my rewards.npy", np.array([[5], [6]], ">f4"))
    attach = ["--attach", "rewards=my rewards.npy", "--attach", "cost=my rewards.npy"]
    run("derive", episodes([2]).name, *attach, "--returns-to-go", "-o", "out.h5")
    loaded = offlinekit.load("out.h5")
    assert (loaded["returns_to_go"].tolist(), loaded["infos/cost"].tolist()) == (
        [11, 6],
        [[5], [6]],
    )
    said = run("derive", episodes([3]).name, *attach, "-o", "out.h5", status=1).stderr
    assert "my rewards.npy has 2 rows" in said and "has 3 steps" in said


def test_only_the_last_piece_of_a_success_is_rewarded(episodes, tmp_path, caplog):
    np.save(file := tmp_path / "success.npy", [True])
    pieces = select(derive(episodes([6]), attach={"episodes/success": file}), stride=2)
    result = derive(pieces, success_reward=True, next_actions=True)
    assert result["rewards"][:].tolist() == [0, 0, 1]
    assert (
        "not the last there was" in caplog.text
        and "repeats the action on 3 last rows" in caplog.text
    )


def test_attached_flags_are_0_or_1(episodes, tmp_path):
    np.save(file := tmp_path / "success.npy", [np.nan])
    with pytest.raises(DataError, match="holds nan, which bool cannot"):
        derive(episodes([1]), attach={"episodes/success": file})
