from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offlinekit
from offlinekit import DataError, UsageError, mask, select
from tests.support.data import flags, rows_of, set_rows


@pytest.fixture
def five(episodes):
    """Returns 4, 9, 1, 9, 6; lengths 2, 3, 1, 3, 2; the first and last terminate."""
    return episodes([2, 3, 1, 3, 2], [0, 4], rewards=[4.0, 0, 0, 0, 9, 1, 3, 3, 3, 5, 1])


@pytest.mark.parametrize(
    ("criteria", "chosen"),
    [
        ({"episodes": "1:3"}, [1, 2]),
        ({"episodes": [4, 0]}, [0, 4]),
        ({"episodes": -1}, [4]),
        ({"where": "return > 4 and length >= 3"}, [1, 3]),
        ({"where": "terminated"}, [0, 4]),
        ({"where": "max_reward == 9 or min_reward == 3"}, [1, 3]),
        ({"top": 1}, [1]),
        ({"top": "60%"}, [1, 3, 4]),
        ({"top": "1%"}, [1]),
        ({"top": 0.5}, [1, 3]),
        ({"top": 1, "by": "-return"}, [2]),
        ({"top": 2, "by": "discounted_return", "discount": 0.5}, [3, 4]),
        ({"top": "7steps"}, [1, 3]),
        ({"top": "1steps"}, [1]),
        ({"top": "80%steps"}, [1, 3, 4]),
        ({"episodes": "2:", "where": "length > 1", "top": 1, "by": "episode"}, [4]),
        ({"top": 2, "invert": True}, [0, 2, 4]),
    ],
    ids=str,
)
def test_choosing_episodes(five, criteria, chosen):
    result = select(five, **criteria)
    assert result.columns["source_episode"].tolist() == chosen
    assert rows_of(result) == [rows_of(five)[episode] for episode in chosen]
    assert set_rows(mask(five, name="m", **criteria).episode_masks["m"]) == chosen


def test_criteria_act_within_a_mask(five):
    dataset = mask(five, name="late", episodes="2:")
    for criteria, chosen in [
        ({"episodes": "0"}, [2]),
        ({"top": 1}, [3]),
        ({"top": 1, "invert": True}, [2, 4]),
        ({"invert": True}, [0, 1]),
    ]:
        assert select(dataset, mask="late", **criteria).columns["source_episode"].tolist() == chosen


def test_shares_are_exact_and_samples_follow_the_seed(episodes):
    dataset = episodes([1] * 100)
    first, again, other = (rows_of(select(dataset, sample="29%", seed=seed)) for seed in (0, 0, 1))
    assert len(first) == 29 and first == again != other and first == sorted(first)


def test_nan_returns_rank_last(episodes):
    assert rows_of(select(episodes([1, 1, 1], rewards=[np.nan, -5, -7]), top=2)) == [[1], [2]]


@pytest.mark.parametrize(
    ("criteria", "message"),
    [
        ({"top": 6}, "asks for 6 episodes, but there are 5"),
        ({"episodes": "0:2000"}, "asks for 0:2000, but there are 5 episodes"),
        ({"sample": "12steps"}, "asks for 12 steps, but there are 11"),
        ({"where": "return > 99"}, "none of its 5 episodes"),
        ({"where_step": "reward > 99"}, "none of its 11 steps"),
        ({"mask": "train"}, "no mask 'train'. Its masks: none"),
        ({"where": "expert"}, "uses expert"),
        ({"drop_idle": True}, "needs infos/controller_info/movement_enabled"),
    ],
    ids=str,
)
def test_impossible_requests_give_the_counts(five, criteria, message):
    with pytest.raises(DataError, match=message):
        select(five, **criteria)


@pytest.mark.parametrize(
    "criteria",
    [
        {},
        {"top": 0},
        {"top": "150%"},
        {"top": 2.5},
        {"episodes": "a"},
        {"stride": 0},
        {"by": "length"},
    ],
    ids=str,
)
def test_bad_options_fail_before_any_file_is_opened(criteria):
    with pytest.raises(UsageError):
        select("no such file", **criteria)


@pytest.mark.parametrize(
    ("criteria", "rows"),
    [
        ({"where_step": "reward != 2"}, [[0, 1], [3, 4], [5, 6, 7]]),
        ({"where_step": "step > 2 or (terminated and observations[0] > 6)"}, [[3, 4], [7]]),
        ({"first": 4}, [[0, 1, 2, 3], [5, 6, 7]]),
        ({"last": 2}, [[3, 4], [6, 7]]),
        ({"stride": 2}, [[0], [2], [4], [5], [7]]),
        ({"where_step": "step != 1", "first": 3}, [[0], [2, 3], [5], [7]]),
        ({"where_step": "step != 3", "last": 2}, [[2], [4], [6, 7]]),
        ({"where_step": "step != 1", "stride": 2}, [[0], [3], [5]]),
        ({"episodes": 1, "first": 1, "invert": True}, [[0, 1, 2, 3, 4], [6, 7]]),
    ],
    ids=str,
)
def test_choosing_steps(episodes, criteria, rows):
    dataset = episodes([5, 3], [1])
    assert rows_of(select(dataset, **criteria)) == rows
    assert rows_of(select(mask(dataset, name="m", **criteria), mask="m")) == rows


def test_each_run_is_an_episode_with_its_true_final_observation(episodes):
    result = select(episodes([5, 3], [1]), where_step="reward not in [0, 2, 5]")
    assert rows_of(result) == [[1], [3, 4], [6, 7]]
    assert result.finals["observations"].values[:, 0].tolist() == [2, 4.5, 7.5]
    assert (set_rows(result["timeouts"]), set_rows(result["terminals"])) == ([0, 2], [4])
    columns = {name: result.columns[name].tolist() for name in ("initial", "end", "first_step")}
    assert columns == {"initial": [True, False, True], "end": [4, 0, 0], "first_step": [1, 3, 1]}


def test_a_cut_makes_a_final_where_the_source_had_none(episodes):
    result = select(episodes([3, 1], next_observations=None), first=2)
    assert result.has_final().tolist() == [True, False]


def test_a_random_offset_is_drawn_per_episode(episodes):
    result = select(episodes([12] * 30), stride=4, random_offset=True)
    steps = result.columns["first_step"].reshape(30, 3)
    assert (np.diff(steps) == 4).all() and set(steps[:, 0]) == {0, 1, 2, 3}


def test_self_loops_survive_a_stride_but_follow_a_cut(episodes):
    dataset = offlinekit.absorb(episodes([4, 2], [0, 1]))
    thinned = select(dataset, stride=3)
    assert thinned["absorbing"][:].tolist() == [False, False, True, False, True]
    assert thinned.columns["initial"].tolist() == [True, False, True, False]
    assert select(dataset, first=2)["absorbing"][:].tolist() == [False] * 4 + [True]


def test_stopping_at_the_first_success(episodes):
    dataset = episodes([4, 3], **{"infos/success": flags(7, [1, 3])})
    assert rows_of(select(dataset, stop_at_success=True)) == [[0, 1], [4, 5, 6]]
    assert rows_of(select(dataset, where="success")) == [[0, 1, 2, 3]]


def test_idle_steps_go_and_the_episode_stays(episodes):
    commands = np.concatenate([np.zeros(20), np.arange(1, 41) / 50])[:, None] * np.ones(7)
    arrays = {"actions/joint_velocity": commands, "actions": None}
    dataset = episodes(
        [60], **arrays, **{"infos/controller_info/movement_enabled": np.arange(60) >= 20}
    )
    assert rows_of(select(dataset, drop_idle=True)) == [list(range(20, 60))]
    # Step 0 is never idle but is too short a run to stay, and the run that stays loses 10 steps.
    assert rows_of(select(dataset, drop_idle="openpi")) == [list(range(20, 50))]


@pytest.mark.parametrize(("pause", "lengths"), [(6, [36]), (7, [10, 10])])
def test_openpis_rule_keeps_pauses_under_seven_steps(episodes, pause, lengths):
    commands = np.concatenate([np.arange(20), np.full(pause, 19), np.arange(20)])[:, None] / 10
    dataset = episodes([len(commands)], actions=None, **{"actions/joint_velocity": commands})
    assert select(dataset, drop_idle="openpi").lengths.tolist() == lengths


def test_masks_and_columns_follow_their_rows(five):
    dataset = mask(mask(five, name="good", top=2), name="high", where_step="reward > 3")
    dataset = replace(dataset, columns={**dataset.columns, "seed": np.arange(5, dtype=np.uint64)})
    result = select(dataset, episodes="1,4", last=2)
    assert result.episode_masks["good"].tolist() == [True, False]
    assert set_rows(result.step_masks["high"]) == [1, 2]
    assert result.columns["seed"].tolist() == [1, 4]


@pytest.mark.parametrize("every", [2, 5, 10])
def test_every_kth_by_rank_is_dwbcs_expert_set(episodes, every):
    returns = np.random.default_rng(0).normal(size=400)
    best = np.argsort(-returns)[: len(returns) // 20]
    dataset, criteria = (
        episodes([2] * 400, rewards=returns.repeat(2)),
        {"top": "5%", "ranks": f"1::{every}"},
    )
    assert select(dataset, **criteria).columns["source_episode"].tolist() == sorted(best[1::every])
    assert select(dataset, **criteria, invert=True).episodes == 400 - len(best[1::every])


def test_sampled_steps_are_smodices_success_examples(episodes):
    goals = flags(60, [14, 15, 29, 50])
    dataset = episodes([30, 30], **{"infos/goal": goals})
    pool = {row for goal in np.flatnonzero(goals) for row in range(goal - 10, goal)}
    criteria = {"where_step": "steps_until(infos/goal) <= 10"}

    def drawn(size, seed=0):
        result = select(dataset, **criteria, sample_steps=size, seed=seed)
        return result["observations"][:, 0].tolist()

    assert drawn("all") == sorted(pool) and len(drawn("50%")) == len(pool) // 2
    assert len(set(drawn(12))) == 12 and set(drawn(12)) <= pool
    assert drawn(12) == drawn(12) != drawn(12, seed=1)
    marked = mask(dataset, name="m", **criteria, sample_steps=12)
    assert set_rows(marked.step_masks["m"]) == drawn(12)
    with pytest.raises(DataError, match=f"asks for 99 steps, but there are {len(pool)}"):
        drawn(99)


def test_success_and_totals_see_all_the_pieces_of_an_episode(episodes):
    arrays = {"rewards": [2.0, 0, 2, 0, 2, 5, 0], "infos/success": flags(7, [2])}
    pieces = select(episodes([5, 2], **arrays), stride=2)
    assert rows_of(select(pieces, where="success")) == [[0], [2], [4]]
    assert rows_of(select(pieces, stop_at_success=True)) == [[0], [2], [5]]
    for size in (1, "3steps"):
        assert rows_of(select(pieces, top=size, by="total(reward)")) == [[0], [2], [4]]


@pytest.mark.parametrize(
    "criteria",
    [
        {"top": 2},
        {"top": 1, "by": "-max_reward"},
        {"ranks": "1::2"},
        {"top": 1, "per": "source_episode % 2"},
        {"where": "return > 4"},
        {"episodes": "1:3"},
        {"sample": 3, "seed": 4},
    ],
    ids=str,
)
def test_episodes_in_pieces_are_chosen_as_if_they_were_whole(episodes, criteria):
    rewards = np.outer([3.0, 1, 5, 2, 4], [1, 0, 1]).ravel()
    whole = episodes([3] * 5, rewards=rewards)
    chosen = select(whole, **criteria).columns["source_episode"]
    of_pieces = select(select(whole, where_step="step != 1"), **criteria)
    assert of_pieces.columns["source_episode"].tolist() == chosen.repeat(2).tolist()


def test_length_and_booleans_are_of_single_pieces(episodes):
    pieces = select(episodes([6]), where_step="step != 2")
    for criteria in ({"top": 1, "by": "length"}, {"episodes": [False, True]}):
        assert rows_of(select(pieces, **criteria)) == [[3, 4, 5]]


def test_copies_of_an_episode_are_not_its_pieces(episodes, caplog):
    inputs = {"expert": episodes([2], rewards=[1.0, 1]), "offline": episodes([1])}
    copies = offlinekit.mix(**inputs, expert_ratio=1, steps=6, replace=True)
    assert select(copies, where="total(reward) == 2").episodes == 3 and not caplog.text


def test_ranks_are_those_from_before_rewards_were_standardized(episodes):
    dataset = episodes([20, 5, 5], rewards=np.repeat([1, 1.5, 1.2], [20, 5, 5]))
    standardized = offlinekit.normalize(dataset, field="rewards")
    assert select(standardized, top=1).lengths.tolist() == [20]
    # A shift that the user chose, such as a cost per step, is meant to count.
    assert select(offlinekit.edit(dataset, shift="rewards=-1"), top=1).lengths.tolist() == [5]


def test_clipped_rewards_rank_only_when_asked_for(episodes):
    dataset = episodes([1, 3, 9], rewards=[50.0] + [9] * 3 + [0] * 9)
    clipped = offlinekit.normalize(dataset, field="rewards", clip=0.1)
    with pytest.raises(DataError, match="clipped the rewards"):
        select(clipped, top=1)
    scored = offlinekit.derive(clipped, compute="episodes/score=return")
    assert select(scored, top=1, by="attrs/score").lengths.tolist() == [3]


@pytest.mark.parametrize(
    ("criteria", "chosen"),
    [
        ({"top": 1}, [2, 4]),
        ({"top": 3}, [0, 1, 2, 3, 4]),
        ({"ranks": 2}, [0]),
        ({"top": 1, "mask": "valid"}, [4]),
        ({"where": "return < overall_max(return)"}, [0, 1]),
    ],
    ids=str,
)
def test_held_out_episodes_do_not_decide_what_is_trained_on(episodes, criteria, chosen):
    split = mask(episodes([1] * 5), name="valid", episodes="3:")
    assert select(split, **criteria).columns["source_episode"].tolist() == chosen


def test_a_condition_that_names_self_loops_decides_on_them(episodes):
    dataset = offlinekit.absorb(episodes([2, 2], [0, 1]))
    assert select(dataset, where_step="not absorbing")["absorbing"][:].tolist() == [False] * 4
    assert select(dataset, where_step="absorbing")["absorbing"][:].tolist() == [True] * 2


def test_sizes_apply_to_each_value_of_per(episodes):
    returns, tasks = [3.0, 1, 2, 9, 8, 7, 6, 5], ["a", "a", "a", "b", "c", "c", "c", "c"]
    dataset = offlinekit.derive(episodes([1] * 8, rewards=returns), attach={"episodes/task": tasks})

    def chosen(**criteria):
        return select(dataset, **criteria).columns["source_episode"].tolist()

    assert chosen(top=2, per="task") == [0, 2, 3, 4, 5]
    assert chosen(top="50%", per="task") == [0, 3, 4, 5]
    assert chosen(ranks="::2", per="task") == [0, 1, 3, 4, 6]
    assert [tasks[episode] for episode in chosen(sample=2, per="task")] == [*"aabcc"]
    assert chosen(where="count_equal(task) == 3") == [0, 1, 2]
    assert chosen(where="return in [overall_min(return), overall_max(return)]") == [1, 3]


def test_idle_steps_by_motion_of_any_field(episodes):
    joints = np.float32([0] * 9 + [1, 2] + [3] * 4 + [4] * 9)
    arrays = {"observations/joints": joints, "observations/torque": np.arange(24.0) % 2}
    dataset = episodes([24], observations=None, **arrays)

    def kept(**options):
        return set_rows(mask(dataset, name="m", drop_idle="motion", **options).step_masks["m"])

    assert kept() == list(range(8, 15))  # The torque is nothing but noise.
    assert kept(idle_threshold=0.5) == list(range(24))
    assert kept(idle_field="*/joints") == list(range(8, 15))
    assert kept(idle_field="observations/joints", idle_steps=3) == [8, 9, 10, 14]
    assert kept(idle_threshold=1.5, idle_field="[observations/joints * 2, 0]") == list(range(8, 15))


def reaching(seed, rest, steps=60):
    """Noisy joints that rest, move, pause for 20 steps, move again and rest."""
    speeds = np.concatenate(
        [np.zeros(rest), np.ones(steps), np.zeros(20), -np.ones(steps), np.zeros(rest)]
    )
    noise = np.random.default_rng(seed).normal(0, 0.02, (len(speeds), 2))
    return np.cumsum(speeds)[:, None] * [1, -2] + noise


@pytest.mark.parametrize("unit", [1e-5, 1, 1e3])
def test_trimming_leaves_an_episode_whole_in_any_unit(episodes, unit):
    states = [reaching(0, 15) * unit, reaching(1, 30) * unit]
    arrays = {"observations": np.concatenate(states), "next_observations": None, "rewards": None}
    dataset = episodes([len(each) for each in states], [0], **arrays)
    trimmed = select(dataset, trim_idle=True)
    assert trimmed.lengths.tolist() == [140, 140] and trimmed.columns["first_step"].tolist() == [
        14,
        29,
    ]
    assert (set_rows(trimmed["terminals"]), set_rows(trimmed["timeouts"])) == ([139], [279])
    assert select(dataset, drop_idle="motion").lengths.tolist() == [60] * 4
    shortened = select(dataset, trim_idle=True, first=100)
    assert not shortened["terminals"][:].any()


def test_trimming_waits_for_a_reward_that_comes_at_rest(episodes):
    state = reaching(0, 30)
    arrays = {"observations": state, "next_observations": None, "rewards": np.arange(200) >= 180}
    trimmed = select(episodes([200], **arrays), trim_idle=True)
    assert trimmed.returns.tolist() == [1] and trimmed["rewards"][-1] == 1
    assert offlinekit.derive(trimmed, returns_to_go=True)["returns_to_go"][0] == 1


def test_a_real_robot_rests_at_its_start(real):
    droid = offlinekit.open(real / "droid", cameras="none")
    assert 8 <= select(droid, trim_idle=True).columns["first_step"][0] <= 20


@given(
    st.lists(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1), min_size=1, max_size=3)
)
def test_openvlas_no_op_rule(episodes, steps):
    steps[0][0] = (True, steps[0][0][1])
    actions = [[[0, 1e-3 if moves else 5e-5, grip] for moves, grip in each] for each in steps]
    expected = []
    for episode in actions:
        previous = None
        for action in episode:
            is_small = np.linalg.norm(action[:-1]) < 1e-4
            expected.append(not (is_small and (previous is None or action[-1] == previous[-1])))
            previous = action if expected[-1] else previous
    dataset = episodes([len(each) for each in actions], actions=np.concatenate(actions))
    assert mask(dataset, name="m", drop_idle="openvla").step_masks["m"][:].tolist() == expected


@pytest.fixture
def named(episodes):
    dataset = episodes([1, 2, 3, 4, 5])
    names = np.array([f"day1/demo_{number}.h5" for number in (0, 1, 10, 11, 2)], object)
    return replace(dataset, columns={**dataset.columns, "name": names})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "1\r\n2\r\n\r\n4\r\n",
        "4, 1, 2,",
        "1 2 -1",
        "# good ones, by eye\n1-2  # both fine\n4",
        "keep\n1.0\n2.0\n4.0",
        "1:3;4",
        "day1/demo_1.h5\nday1\\demo_10.h5\nday1/demo_2",
        "Checked in May\n\nEpisode;length;return\n4;5;0,5\n1;2;1,5\n2;3;2\nTotal;10;4",
        "file,note\nday1/demo_1.h5,\nday1/demo_10.h5,ok\nday1/demo_2.h5,3",
    ],
    ids=ascii,
)
def test_episodes_from_a_file(named, tmp_path, text, encoding):
    (file := tmp_path / "keep.txt").write_bytes(text.encode(encoding))
    assert select(named, episodes=file).columns["source_episode"].tolist() == [1, 2, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n5", "no episode '5'. Its numbers run from 0 to 4"),
        ("day1/demo_3.h5", "Did you mean day1/demo_"),
        ("# none", "lists no episodes"),
        ("1\n1,002", "one episode or two"),
        ("episode,length\n1,3", "another name or length"),
        ("episode,file\n2,day1/demo_2.h5", "another name or length"),
        ("1 # caf\xe9", "not in UTF-8"),
    ],
    ids=ascii,
)
def test_a_list_that_does_not_fit(named, tmp_path, text, message):
    (file := tmp_path / "keep.txt").write_bytes(text.encode("cp1252"))
    with pytest.raises(DataError, match=message):
        select(named, episodes=file)
