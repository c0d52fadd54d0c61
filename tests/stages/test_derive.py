from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offlinekit
from offlinekit import DataError, UsageError, derive, select
from offlinekit.fields import sums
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
    monkeypatch.setattr(sums, "_BLOCK_ROWS", block)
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
        derive(offlinekit.mix(dataset, episodes([1], rewards=None)), success_reward=True)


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


def test_only_the_last_piece_of_a_success_is_rewarded(episodes, tmp_path):
    np.save(file := tmp_path / "success.npy", [True])
    pieces = select(derive(episodes([6]), attach={"episodes/success": file}), stride=2)
    for option in ("success_reward", "next_actions"):
        with pytest.raises(DataError, match="after_cut=True"):
            derive(pieces, **{option: True})
    result = derive(pieces, success_reward=True, next_actions=True, after_cut=True)
    assert result["rewards"][:].tolist() == [0, 0, 1]
    assert result["next_actions"][:, 0].tolist() == [0, 2, 4]


def test_attached_flags_are_0_or_1(episodes, tmp_path):
    np.save(file := tmp_path / "success.npy", [np.nan])
    with pytest.raises(DataError, match="holds nan, which bool cannot"):
        derive(episodes([1]), attach={"episodes/success": file})


def test_computed_fields_flags_and_columns(episodes):
    dataset = episodes(
        [3, 2], [0], observations=np.float32([[0, 0], [3, 4], [6, 8], [1, 1], [3, 4]])
    )
    result = derive(
        dataset,
        compute={
            "distance": "norm(observations - [3, 4])",
            "rewards": "(infos/distance < 0.5) - 1 - 100 * terminals",
            "episodes/success": "ever(reward == 0) and not terminated",
            "episodes/start": "first(observations)",
            "episodes/label": "where(success, 'good', 'bad')",
            "dones": "1.0 * last_step",
        },
        returns_to_go=True,
    )
    distances = np.linalg.norm(dataset["observations"][:] - [3, 4], axis=1)
    np.testing.assert_allclose(result["infos/distance"][:], distances, 1e-6)
    np.testing.assert_equal(result["rewards"][:], np.float32([-1, 0, -101, -1, 0]), strict=True)
    assert result["returns_to_go"][:].tolist() == [-102, -101, -101, -1, 0]
    assert result["infos/dones"][:].tolist() == [0, 0, 1, 0, 1]
    assert result.columns["label"].tolist() == ["bad", "good"]
    assert result.columns["attrs/start"].tolist() == [[0, 0], [1, 1]]


def test_cal_qls_returns_for_episodes_that_fail(episodes):
    dataset = episodes([3, 2], rewards=np.float32([0, 0, 1, 0, 0]))
    summed = derive(dataset, compute="rewards=10 * reward - 5", returns_to_go=True, discount=0.9)
    text = "returns_to_go=where(last(reward) == -5, reward / (1 - 0.9), returns_to_go)"
    expected = [-5 - 0.9 * 5 + 0.81 * 5, -5 + 0.9 * 5, 5, -50, -50]
    np.testing.assert_allclose(derive(summed, compute=text)["returns_to_go"][:], expected, 1e-6)


def test_every_episode_still_ends_in_a_flag_after_flags_are_computed(episodes):
    dataset = episodes([3, 2], [0])
    result = derive(dataset, compute="terminals=reward == 1 or reward == 4")
    assert (set_rows(result["terminals"]), set_rows(result["timeouts"])) == ([1, 4], [2, 4])
    assert set_rows(derive(result, compute="timeouts=false")["timeouts"]) == [2]
    attached = derive(dataset, attach={"terminals": [0, 1, 0, 0, 1]})
    assert (set_rows(attached["terminals"]), set_rows(attached["timeouts"])) == ([1, 4], [2, 4])
    with pytest.raises(DataError, match="true inside episode 0"):
        derive(dataset, compute="timeouts=step == 1")


@pytest.mark.warns("final-values-lost")
def test_a_computed_observation_has_final_values_if_its_parts_do(episodes, caplog):
    dataset = episodes([2, 1])
    loaded = offlinekit.load(derive(dataset, compute="observations=[observations * 2, length]"))
    expected = np.float32([[2, 2], [3, 2], [5, 1]])
    np.testing.assert_equal(loaded["next_observations"], expected, strict=True)
    assert loaded["has_next"].all() and not caplog.text
    assert not derive(dataset, compute="observations=[observations, reward]").has_final().any()
    assert "no longer have a next observation" in caplog.text


def test_a_column_is_missing_where_what_it_is_computed_from_is(episodes):
    dataset = offlinekit.mix(offlinekit.mix(expert=episodes([1])), episodes([1]))
    result = derive(dataset, compute="episodes/bonus=expert + 4")
    assert result.columns["attrs/bonus"].tolist() == [5, 0]
    assert result.missing["attrs/bonus"].tolist() == [False, True]


@pytest.mark.parametrize(
    "options",
    [
        *({"compute": text} for text in ("x", "x=1 +", "absorbing=1")),
        {"compute": "x=1", "discount": 0.9},
        {"to_go": "terminals"},
        {"timesteps": True, "segment_rule": "robomimic"},
    ],
    ids=str,
)
def test_bad_options_fail_before_any_file_is_opened(options):
    with pytest.raises(UsageError):
        derive("no such file", **options)


def test_costs_to_go(episodes):
    dataset = episodes([3, 2], **{"infos/costs": [[1], [0], [1], [1], [1]]})
    result = derive(dataset, to_go=["costs", "rewards"], discount=0.5)
    assert result["infos/costs_to_go"][:].tolist() == [1.25, 0.5, 1, 1.5, 1]
    assert result["returns_to_go"][:].tolist() == [1, 2, 2, 5, 4]


def test_sums_run_on_through_the_pieces_of_an_episode_only_if_asked(episodes, caplog):
    dataset = episodes([5, 1], rewards=[1.0, 2, 4, 8, 16, 32])
    assert derive(select(dataset, last=2), returns_to_go=True)["returns_to_go"][0] == 24
    assert not caplog.text
    pieces = select(dataset, stride=2)
    with pytest.raises(DataError, match="returns_to_go would miss"):
        derive(pieces, returns_to_go=True)
    summed = derive(pieces, returns_to_go=True, after_cut=True)
    assert summed["returns_to_go"][:].tolist() == [21, 20, 16, 32]
    assert derive(pieces, delay_rewards=True)["rewards"][:].tolist() == [0, 0, 21, 32]
    weights = derive(pieces, sample_weights="return", temperature=1)["sample_weights"][:]
    np.testing.assert_allclose(weights, np.exp([0, 0, 0, 1]) / (3 + np.e))


def test_success_in_the_infos_rewards_one_piece(episodes):
    pieces = select(episodes([8], **{"infos/success": flags(8, [2, 4])}), stride=2)
    assert derive(pieces, success_reward=True)["rewards"][:].tolist() == [0, 0, 0, 1]


def test_next_actions_reach_the_rows_that_qlearning_drops(episodes, caplog):
    dataset = offlinekit.open(episodes([4, 4]).name, qlearning=True)
    assert derive(dataset, next_actions=True)["next_actions"][:, 0].tolist() == [1, 2, 3, 5, 6, 7]
    assert not caplog.text


@pytest.mark.warns("final-values-lost")
def test_attached_next_observations_give_the_final_values(episodes, caplog):
    dataset, rows = episodes([2, 2]), np.float32([[0], [2], [10], [12]])
    result = derive(dataset, attach={"next_observations": rows + 2, "observations": rows})
    loaded = offlinekit.load(result)
    assert (loaded["next_observations"] == rows + 2).all() and loaded["has_next"].all()
    assert not result.paths("infos") and not caplog.text
    with pytest.raises(DataError, match="row 0 is not row 1 of observations"):
        derive(dataset, attach={"next_observations": rows})
    derive(dataset, attach={"observations": rows})
    assert "no longer have a next observation" in caplog.text


@given(st.lists(st.booleans(), min_size=1, max_size=12))
def test_segments_by_robomimics_rule(episodes, closed):
    steps = len(closed)
    arrays = {"actions": None, "actions/gripper_position": np.array(closed) * 0.1}
    result = derive(episodes([steps], **arrays), segments=True, segment_rule="robomimic")
    expected = [0, steps // 3, 2 * steps // 3, steps - 1]
    if any(closed) and not all(closed[closed.index(True) :]):
        expected[1:3] = closed.index(True), closed.index(False, closed.index(True))
    assert result.columns["segments"].tolist() == [expected]
    assert select(result, first=1).columns["segments"].tolist() == [[0, 0, 0, 0]]


def test_an_export_says_how_to_carry_costs_that_have_a_row_for_the_reset(caplog):
    episode = {"observations": np.eye(3), "actions": np.ones(2), "infos/costs": np.arange(3.0)}
    dataset = offlinekit.from_episodes([episode])
    with caplog.at_level("INFO", "offlinekit"):
        before = offlinekit.export(dataset, to="dice", field={"costs": "infos/costs"})
    after = offlinekit.export(dataset, to="dice", field={"costs": "after_infos/costs"})
    assert "after_infos/costs" in caplog.text
    assert (before["costs"].tolist(), after["costs"].tolist()) == ([0, 1], [1, 2])


def test_a_new_instruction_reaches_the_fields_that_hold_the_old(episodes):
    texts = np.array(["reach", "grsap", "push", "pull"], object)
    arrays = {
        "infos/language": texts,
        "infos/annotation/task_description": texts,
        "infos/note": texts,
    }
    dataset = episodes([2, 2], **arrays)
    dataset = replace(dataset, columns={**dataset.columns, "language": texts[::2]})
    fix = "episodes/language=where(episode == 0, 'grasp', language)"
    fixed = derive(dataset, compute=fix)
    for path in ("infos/language", "infos/annotation/task_description"):
        assert fixed[path][:].tolist() == ["grasp", "grasp", "push", "pull"]
    assert fixed["infos/note"] is dataset["infos/note"]
    with pytest.raises(DataError, match="infos/language_embedding is made of the old"):
        derive(derive(dataset, compute="language_embedding=actions"), compute=fix)


def test_noise_has_the_stated_distribution_in_each_column(episodes):
    dataset = episodes([20_000], actions=np.tile(np.float32([[0, 10], [2, 50]]), (10_000, 1)))
    compute = {
        "gaussian": "normal(actions, [1, 3]) - actions",
        "even": "uniform(-overall_std(actions), overall_std(actions))",
        "both": "[uniform(0, 1), uniform(0, 1)]",
        "other": "uniform(0, 1)",
    }
    result = derive(dataset, compute=compute)
    gaussian, even, both, other = (result[f"infos/{name}"][:] for name in compute)
    assert gaussian.dtype == even.dtype == other.dtype == np.float32
    np.testing.assert_allclose(gaussian.std(0), [1, 3], rtol=0.03)
    assert (np.abs(gaussian[:, 0]) < 1).mean() == pytest.approx(0.6827, abs=0.01)
    np.testing.assert_allclose([even.min(0), even.max(0)], [[-1, -20], [1, 20]], rtol=0.01)
    columns = np.column_stack([gaussian, even, both, other, np.roll(other, 1)])
    assert np.abs(np.corrcoef(columns.T) - np.eye(8)).max() < 0.03


def test_noise_depends_on_the_seed_and_on_nothing_else(episodes, tmp_path):
    dataset, compute = episodes([30, 20]), "observations=normal(observations, 0.1)"
    noisy = derive(dataset, compute=compute)
    rows = noisy["observations"][:]
    assert np.array_equal(noisy["observations"][[40, 3]], rows[[40, 3]]) and noisy.has_final().all()
    with offlinekit.workers(jobs=2):
        offlinekit.save(derive(dataset, compute=compute), tmp_path / "out", shard_size="30steps")
    assert np.array_equal(offlinekit.load(tmp_path / "out")["observations"], rows)
    assert (derive(dataset, compute=compute, seed=1)["observations"][:] != rows).all()
    with pytest.raises(DataError, match="cannot be set by themselves"):
        derive(dataset, compute="next_observations=1")


def test_labels_from_the_table_that_info_prints(episodes, run):
    dataset = derive(episodes([1, 2, 3]), attach={"episodes/language": ["=a", "b", "c"]})
    offlinekit.save(dataset, "in.h5")
    header, *rows = run("info", "in.h5", "--episodes", "--csv").stdout.splitlines()
    rows[1] = rows[1].replace(",b,", ',"lift, then turn",')
    lines = [f"{header},Quality,good", f"{rows[2]},,no", f"{rows[0]},4.5,yes", f"{rows[1]},2,TRUE"]
    Path("labels.csv").write_text("\r\n".join(lines), "utf-8-sig")
    names = ("quality", "episodes/good", "episodes/language")
    result = derive("in.h5", attach=dict.fromkeys(names, "labels.csv"))
    assert result.columns["attrs/quality"][:2].tolist() == [4.5, 2]
    assert result.missing["attrs/quality"].tolist() == [False, False, True]
    assert result.columns["attrs/good"].tolist() == [True, True, False]
    assert result.columns["language"].tolist() == ["=a", "lift, then turn", "c"]
    with pytest.raises(DataError, match="Did you mean quality"):
        derive("in.h5", attach={"qualty": "labels.csv"})
    with pytest.raises(DataError, match="another name or length"):
        derive(offlinekit.mix(episodes([3]), "in.h5"), attach={"quality": "labels.csv"})
