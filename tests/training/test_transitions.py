import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import offlinekit
from offlinekit import UsageError
from offlinekit.training import DiceSampler, Transitions


def stacked(observations, step, frames):
    return np.concatenate([observations[max(0, step - back)] for back in reversed(range(frames))])


@pytest.mark.parametrize(("n", "frames"), [(1, 1), (3, 1), (5, 3), (20, 2)])
def test_n_steps_chunks_and_stacks_match_a_plain_loop(recorded, n, frames):
    source, episodes = recorded
    data = Transitions(source, n_step=n, discount=0.9, action_chunks=True, frame_stack=frames)
    steps = [(episode, t) for episode in episodes for t in range(len(episode["rewards"]))]
    assert len(data) == len(steps)
    batch = data[:]
    for index, (episode, t) in enumerate(steps):
        k = min(n, len(episode["rewards"]) - t)
        terminal = episode["terminals"][t + k - 1]
        expected = {
            "observations": stacked(episode["observations"], t, frames),
            "next_observations": stacked(episode["observations"], t + k, frames),
            "actions": episode["actions"][[t + min(m, k - 1) for m in range(n)]],
            "valid": np.arange(n) < k,
            "rewards": sum(0.9**m * episode["rewards"][t + m] for m in range(k)),
            "discounts": 0 if terminal else 0.9**k,
            "terminals": terminal,
            "timeouts": episode["timeouts"][t + k - 1],
            "has_next": True,
        }
        assert batch.keys() == expected.keys()
        for name, values in expected.items():
            assert_allclose(batch[name][index], values, 1e-6, 1e-6, err_msg=name)
            assert_allclose(data[index][name], values, 1e-6, 1e-6, err_msg=name)


def test_the_sum_stops_before_a_step_whose_successor_is_unknown(make):
    batch = Transitions(make([4, 2], terminated=[1], finals=False), n_step=3, discount=0.5)[:]
    assert batch["rewards"].tolist() == [0 + 1 / 2 + 2 / 4, 1 + 2 / 2, 2, 4 + 5 / 2, 5]
    assert batch["next_observations"][:, 0].tolist() == [3, 3, 3, 5, 5]
    assert batch["discounts"].tolist() == [1 / 8, 1 / 4, 1 / 2, 0, 0]
    assert batch["has_next"].tolist() == [True, True, True, False, False]


def test_a_terminal_inside_an_episode_ends_the_sum(flat):
    rows = np.arange(6, dtype=np.float32)
    arrays = {"observations": rows[:, None], "actions": rows[:, None], "rewards": rows}
    flags = {"terminals": rows == 1, "timeouts": rows == 5}
    dataset = offlinekit.open(flat(arrays | flags), boundaries="timeouts")
    batch = Transitions(dataset, n_step=3, discount=1, fields="rewards")[:]
    assert batch["rewards"].tolist() == [0 + 1, 1, 2 + 3 + 4, 3 + 4, 4]
    assert batch["discounts"].tolist() == [0, 0, 1, 1, 1]


def test_next_actions_go_with_the_next_observations(make):
    path = make([4], arrays={"infos/after": np.float32([[1], [2], [3], [3]])})
    dataset = offlinekit.edit(path, rename={"infos/after": "next_actions"})
    batch = Transitions(dataset, n_step=2, fields=["next_actions"])[:2]
    assert_equal(batch["next_actions"], batch["next_observations"])


def test_discounts_come_only_when_asked_for(make):
    assert "discounts" not in Transitions(make([2]))[0]
    assert Transitions(make([2], terminated=[0]), discount=0.5)[:]["discounts"].tolist() == [0.5, 0]
    assert Transitions(make([2]), n_step=1)[0]["discounts"] == np.float32(0.99)


def test_images_stack_on_their_channels_and_grouped_actions_chunk(robot, make):
    item = Transitions(robot, frame_stack=2, n_step=2, action_chunks=True)[3]
    assert item["observations"]["camera"][0, 0].tolist() == [153] * 3 + [204] * 3
    assert_allclose(item["next_observations"]["arm"]["width"], [0.4, 0.5])
    assert item["actions"].shape == (2, 3)
    for shape, stacked_shape in (((3, 9, 9), (6, 9, 9)), ((32, 32), (32, 32, 2))):
        path = make([2], arrays={"observations": np.zeros((2, *shape), np.uint8)})
        assert Transitions(path, frame_stack=2)[0]["observations"].shape == stacked_shape


def test_initial_observations_are_stacked_as_the_others_are(make):
    batch = DiceSampler(make([2, 3]), 50, frame_stack=2, n_step=2).sample()
    assert np.unique(batch["initial_observations"], axis=0).tolist() == [[0, 0], [2, 2]]


@pytest.mark.warns("mostly-single-steps")
def test_strided_steps_give_a_warning_whose_advice_works(make, caplog):
    Transitions(offlinekit.select(make([9]), stride=2), n_step=2)
    assert "are single steps cut from longer ones" in caplog.text
    caplog.clear()
    marked = offlinekit.mask(make([9]), name="kept", stride=2)
    batch = Transitions(marked, n_step=2, step_mask="kept")[:]
    assert batch["next_observations"][:, 0].tolist() == [2, 4, 6, 8, 8.5]
    assert "single steps" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_step": 0}, "at least 1"),
        ({"discount": 99}, "between 0 and 1"),
        ({"action_chunks": True}, "goes with `n_step`"),
        ({"n_steps": 3}, "Did you mean n_step"),
    ],
)
def test_bad_options_are_refused(make, options, message):
    with pytest.raises(UsageError, match=message):
        Transitions(make([2]), **options)


@pytest.mark.parametrize("shape", [(96, 96, 3), (64, 64), (32, 32, 6)])
def test_many_stacked_pictures_are_their_frames_joined(episodes, shape):
    frames = np.random.default_rng(0).integers(256, size=(9, *shape), dtype=np.uint8)
    data = Transitions(episodes([9], terminated=[0], observations=frames), frame_stack=3)
    rows = np.maximum(np.arange(9)[:, None] + [-2, -1, 0], 0)
    expected = np.array([np.dstack(frames[each]) for each in rows])
    np.testing.assert_array_equal(data[:]["observations"], expected, strict=True)
    np.testing.assert_array_equal(data[4]["observations"], expected[4], strict=True)
