import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import offlinekit
from offlinekit import UsageError
from offlinekit.training import (
    DiceSampler,
    Goal,
    PrioritizedSampler,
    UniformSampler,
    WeightedSampler,
    Windows,
)

DRAWS = 100_000


def rows_of(observations, table):
    """Return the row of `table` that each observation is. Random walks never repeat a value."""
    order = np.argsort(table[:, 0])
    rows = order[table[order, 0].searchsorted(observations[:, 0])]
    assert_equal(table[rows], observations)
    return rows


def future_chances(t, last, steps, goal):
    """The chance of each row as the future goal of row t, whose episode ends at row `last`."""
    chances = np.zeros(steps)
    if goal.steps:
        chances[min(t + goal.steps, last)] = 1
    elif goal.discount:
        for ahead in range(1, 200):
            chances[min(t + ahead, last)] += (1 - goal.discount) * goal.discount ** (ahead - 1)
    else:
        u = (np.arange(10_000) + 0.5) / 10_000
        np.add.at(chances, np.round(u * min(t + 1, last) + (1 - u) * last).astype(int), 1e-4)
    return chances


@pytest.mark.parametrize(
    "goal",
    [
        Goal(current=0.2, future=0.5, random=0.3, discount=0.7),
        Goal(future=1),
        Goal(random=0.5),
        Goal(steps=3),
        Goal(current=1),
    ],
)
def test_goals_have_the_chances_that_their_rule_gives(recorded, goal):
    source, episodes = recorded
    table = np.concatenate([episode["observations"][:-1] for episode in episodes])
    lengths = [len(episode["rewards"]) for episode in episodes]
    steps, last_rows = len(table), np.repeat(np.cumsum(lengths) - 1, lengths)
    future = np.array([future_chances(t, last_rows[t], steps, goal) for t in range(steps)])
    chances = goal.current * np.eye(steps) + goal.random / steps
    chances = (chances + (1 - goal.current - goal.random) * future) / steps

    batch = UniformSampler(source, DRAWS, goals={"goals": goal}).sample()
    pairs = rows_of(batch["observations"], table) * steps + rows_of(batch["goals"], table)
    shares = np.bincount(pairs, minlength=steps**2).reshape(steps, steps) / DRAWS
    assert (np.abs(shares - chances) <= 5 * np.sqrt(chances / DRAWS)).all()


@pytest.mark.parametrize("rewards", [(-1, 0), (0, 1)])
def test_the_reward_and_mask_say_whether_the_goal_is_this_step(recorded, rewards):
    goals = {"value": Goal(current=0.2, random=0.3, rewards=rewards), "actor": Goal()}
    batch = UniformSampler(recorded[0], 1000, goals=goals).sample()
    success = (batch["value"] == batch["observations"]).all(axis=1)
    assert 0.2 < success.mean() < 0.5
    assert_equal(batch["rewards"], success + np.float32(rewards[0]))
    assert_equal(batch["masks"], 1 - success)


def test_a_subgoal_stops_at_its_goal_unless_that_was_drawn_at_random(make):
    goals = {"high": Goal(random=0.5), "target": Goal(steps=4, toward="high")}
    batch = UniformSampler(make([20, 2000]), 5000, goals=goals, where="length == 20").sample()
    t, high, target = (batch[name][:, 0] for name in ("observations", "high", "target"))
    behind = high < t
    assert behind.any()
    assert_equal(target[behind], np.minimum(t + 4, 19)[behind])
    assert ((target == np.minimum(t + 4, high)) | (target == np.minimum(t + 4, 19))).all()

    goals["high"] = Goal()
    batch = UniformSampler(make([20]), 5000, goals=goals).sample()
    assert_equal(batch["target"], np.minimum(batch["observations"] + 4, batch["high"]))


def test_n_steps_end_at_the_goal(make):
    goals = {"goal": Goal(current=0.2, random=0.4, rewards=(-1, 0))}
    batch = UniformSampler(make([8, 5]), 500, goals=goals, n_step=3, discount=0.5).sample()
    for row in range(500):
        t, goal = batch["observations"][row, 0], batch["goal"][row, 0]
        total, discount, mask = 0.0, 1.0, 1
        for step in range(int(t), min(int(t) + 3, 8 if t < 8 else 13)):
            total, discount = total - discount * (step != goal), discount * 0.5
            if step == goal:
                mask = 0
                break
        found = [batch[name][row] for name in ("rewards", "masks", "discounts")]
        assert_allclose(found, [total, mask, discount * mask])


def test_windows_have_one_goal_and_a_reward_for_each_step(make):
    windows = Windows(make([6], arrays={"rewards": None}), seq_length=3, pad_seq_length=False)
    batch = UniformSampler(windows, 9, goals={"g": Goal(steps=2, rewards=(0, 1))}).sample()
    assert_equal(batch["g"], batch["observations"][:, 2])
    assert np.unique(batch["rewards"], axis=0).tolist() == [[0, 0, 1]]


def test_goals_are_stacked_and_grouped_as_observations_are(robot):
    batch = UniformSampler(robot, 64, frame_stack=2, goals={"g": Goal(steps=9)}).sample()
    assert batch["g"]["camera"].shape == (64, 8, 8, 6)
    # The last row's successor is unknown, so the last transition is the row before it.
    assert np.unique(batch["g"]["arm"]["joints"][:, ::2], axis=0).tolist() == [[0, 1], [3, 4]]


def test_a_goal_is_never_absorbing_nor_from_an_episode_that_was_left_out(make):
    absorbed = offlinekit.absorb(make([3, 3, 3], terminated=[0, 1], masks={"train": [1, 0, 1]}))
    goals = {"g": Goal(current=0.3, random=0.4)}
    drawn = UniformSampler(absorbed, 2000, mask="train", goals=goals).sample()["g"]
    assert np.unique(drawn, axis=0).tolist() == [[row, 0] for row in (0, 1, 2, 6, 7, 8)]


@pytest.mark.parametrize("sampler", [DiceSampler, WeightedSampler, PrioritizedSampler])
def test_every_rule_for_drawing_takes_everything_that_can_be_fetched(make, sampler):
    path = make([6, 6, 6], columns={"source_weight": [1.0, 2.0, 3.0]})
    options = {"n_step": 2, "frame_stack": 2, "where": "episode > 0", "positions": True}
    drawing = sampler(path, 64, goals={"g": Goal(random=0.5), "near": Goal(steps=1)}, **options)
    draw = drawing.next_draw()
    batch = drawing[draw]
    rows = 6 * batch["episode"] + batch["step"]
    assert rows.min() >= 6
    assert_equal(batch["observations"][:, 1], rows)
    assert_equal(batch["near"][:, 1], rows + (batch["step"] < 5))
    assert_equal(pickle.loads(pickle.dumps(drawing))[draw], batch)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: {"g": Goal(current=0.5, future=0.6)}, "must sum to 1, not 1.1"),
        (lambda: {"g": Goal(current=0.7, random=0.7)}, "must sum to 1, not 1.4"),
        (lambda: {"g": Goal(discount=1)}, "below 1"),
        (lambda: {"g": Goal(discount=0.9, steps=2)}, "only one"),
        (lambda: {"g": Goal(rewards=True)}, "two numbers"),
        (lambda: {"g": Goal(toward="h"), "h": Goal()}, "not among the goals before it"),
        (lambda: dict.fromkeys("ab", Goal(rewards=(0, 1))), "each have rewards"),
        (lambda: {"terminals": Goal()}, "another name"),
        (lambda: Goal(), "goals"),
    ],
)
def test_bad_goals_are_refused(make, build, message):
    with pytest.raises(UsageError, match=message):
        UniformSampler(make([2]), goals=build())


def test_a_goal_may_be_of_another_field_and_says_how_far_it_is(make):
    path = make([5, 4], arrays={"infos/place/x": 10 * np.arange(9.0)})
    goals = {
        "any": Goal(current=0.2, random=0.4, field="infos/place/x"),
        "near": Goal(steps=2, toward="any", field="infos"),
        "seen": Goal(steps=2, toward="any"),
    }
    batch = UniformSampler(path, 500, fields="infos", goals=goals).sample()
    rows, goal_rows = batch["indices"], batch["any"] / 10
    is_ahead = (goal_rows >= rows) & ((goal_rows < 5) == (rows < 5))
    assert batch["goal_steps"]["any"].tolist() == np.where(is_ahead, goal_rows - rows, -1).tolist()
    assert batch["seen"][:, 0].tolist() == (rows + batch["goal_steps"]["near"]).tolist()
    assert batch["near"]["place"]["x"].tolist() == (10 * batch["seen"][:, 0]).tolist()
    with pytest.raises(UsageError, match="fields="):
        UniformSampler(path, goals=goals)


def test_a_subgoal_may_stop_at_a_random_goal_that_lies_ahead(make):
    goals = {"far": Goal(random=1), "near": Goal(steps=3, toward="far", stops_at_random=True)}
    batch = UniformSampler(make([6, 4]), 500, goals=goals).sample()
    for t, far, near in zip(batch["indices"], batch["far"], batch["near"], strict=True):
        last = 5 if t < 6 else 9
        assert near == min(t + 3, far if t <= far <= last else last)
