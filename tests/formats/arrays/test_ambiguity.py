"""Sources that could be read in two ways."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import offlinekit
from offlinekit import DataError
from tests.support.data import counting, flags

ROWS = np.arange(5.0)
LATE = [0.0, 1, 2, 3, 4]


def rlds(actions):
    column = np.array(actions)[:, None] if isinstance(actions[0], float) else actions
    marks = {"discount": np.ones(5), "is_first": flags(5, [0])}
    return {"observation": ROWS, "action": column, "reward": ROWS, **marks}


@pytest.fixture(params=["apart", "end to end"])
def save_episodes(request, save):
    def invoke(dicts):
        if request.param == "apart":
            return save(dicts, "a.pkl")
        return save({name: np.concatenate([each[name] for each in dicts]) for name in dicts[0]})

    return invoke


@pytest.mark.parametrize("actions", [[0.0, 0, 2, 3, 4], [0.0, 1, 2, 3, 0], [0, 1, 2, 3, 4]])
def test_first_zeros_that_may_be_chance_are_refused(save_episodes, actions):
    path = save_episodes([rlds(actions)] * 2)
    with pytest.raises(DataError, match="one row late"):
        offlinekit.open(path)
    assert offlinekit.open(path, first_row="step")["actions"][:].ravel().tolist() == actions * 2


def test_one_episode_that_starts_with_an_action_shows_that_none_has_a_placeholder(save_episodes):
    actions = [LATE, [1.0, 2, 3, 4, 5], LATE]
    dataset = offlinekit.open(save_episodes([rlds(each) for each in actions]))
    assert_array_equal(dataset["actions"][:].ravel(), np.ravel(actions))


def test_placeholders_leave_every_episode(save_episodes):
    dataset = offlinekit.open(save_episodes([rlds(LATE)] * 6))
    assert dataset["actions"][:].ravel().tolist() == [1, 2, 3, 4] * 6


def test_an_episode_without_the_placeholders_of_the_others_is_named(save):
    dicts = [rlds([9.0, 1, 2, 3, 4] if number == 1 else LATE) for number in range(7)]
    with pytest.raises(DataError, match=r"episode 1 does not start .*first_row=.step"):
        offlinekit.open(save(dicts, "a.pkl"))


@pytest.mark.parametrize("name", ["a.npz", "a.hdf5"])
@pytest.mark.parametrize(
    ("observed", "others", "lengths", "axes"),
    [
        (5, {}, [5, 5, 5], "episodes,steps"),
        (6, {}, [5, 5, 5], None),
        (6, {"rewards": [1.0, 2, 3]}, [5, 5, 5], None),
        (5, {"lengths": [5, 3, 2]}, [5, 3, 2], None),
        (5, {"lengths": [5, 3, 2], "rewards": [1.0, 2, 3]}, [5, 3, 2], None),
        (5, {"lengths": [5, 3, 2], "actions": np.zeros((3, 5), int)}, [5, 3, 2], None),
        (5, {"rewards": [1.0, 2, 3]}, [3], "steps"),
        (5, {"actions": np.zeros((3, 5), int)}, [3], "steps"),
        (5, {"episode_ends": [1, 3]}, [1, 2], None),
        (5, {"dones": flags(15, [14]).reshape(3, 5)}, [5, 5, 5], "episodes,steps"),
        (5, {"dones": flags(15, [4, 9, 14]).reshape(3, 5)}, [5, 5, 5], None),
    ],
)
def test_two_leading_axes(save, name, observed, others, lengths, axes):
    rows = np.random.default_rng(0).random((3, observed, 4))
    path = save({"obs": rows, "actions": rows[:, :5, :2]} | others, name)
    if axes:
        with pytest.raises(DataError, match=f'axes="{axes}"'):
            offlinekit.open(path)
    dataset = offlinekit.open(path, axes=axes)
    assert dataset.lengths.tolist() == lengths
    if len(lengths) == 3:
        expected = np.concatenate([each[:n] for each, n in zip(rows, lengths, strict=True)])
        assert_array_equal(dataset["observations"][:], expected)
        if "rewards" in others:
            assert dataset.columns["attrs/rewards"].tolist() == [1, 2, 3]


def test_ragged_lists_are_episodes_even_with_one_reward_each(save):
    dataset = offlinekit.open(save({"obs": [ROWS, ROWS[:3]], "rewards": [7.0, 8.0]}, "a.pkl"))
    assert (dataset.lengths.tolist(), dataset.columns["attrs/rewards"].tolist()) == ([5, 3], [7, 8])


@pytest.mark.warns("left-out-extra")
def test_every_episode_takes_a_field_from_the_same_array(save):
    save({"obs": ROWS, "state": -ROWS}, "run/0.npz")
    folder = save({"state": -ROWS}, "run/1.npz").parent
    with pytest.raises(DataError, match=r"1\.npz would take its observations from state"):
        offlinekit.open(folder)
    dataset = offlinekit.open(folder, map={"observations": "state"})
    assert dataset["observations"][:].tolist() == [*-ROWS] * 2


def test_listed_chunks_are_not_merged_silently(save):
    path = save([{"obs": ROWS, "rews": ROWS, "dones": flags(5, [1, 4])}] * 2, "a.pkl")
    with pytest.raises(DataError, match="2 terminals inside episodes"):
        offlinekit.open(path)
    assert offlinekit.open(path, boundaries="flags").lengths.tolist() == [2, 3, 2, 3]
    assert offlinekit.open(path, boundaries="timeouts").lengths.tolist() == [5, 5]


def test_masks_are_terminals_only_beside_dones_float(save):
    arrays = {"observations": ROWS, "masks": [1.0, 0, 1, 1, 1]}
    dataset = offlinekit.open(save(arrays | {"dones_float": [0.0, 1, 0, 1, 1]}))
    assert [np.flatnonzero(dataset[f]).tolist() for f in ("terminals", "timeouts")] == [[1], [3, 4]]
    with pytest.raises(DataError, match="masks may be"):
        offlinekit.open(save(arrays))
    assert offlinekit.open(save(arrays), map={"not_dones": ""}).paths("infos") == ["infos/masks"]


def test_diffusion_policy_episode_ends(tmp_path):
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        file.create_dataset("state", data=ROWS, compression="gzip", chunks=(2,))
        file["meta/episode_ends"] = [2, 5]
    assert_array_equal(offlinekit.open(path)["observations"][:], ROWS)
    assert offlinekit.open(path).lengths.tolist() == [2, 3]


@pytest.mark.parametrize("name", ["a.npz", "a.hdf5"])
@pytest.mark.parametrize("theirs", ["feat", "states", "infos/qpos"])
def test_next_observations_stay_with_their_observations(save, name, theirs):
    arrays = counting(5, [4], observations=ROWS, next_observations=ROWS + 1) | {theirs: ROWS * 10}
    dataset = offlinekit.open(save(arrays, name), map={"observations": theirs})
    assert (dataset.lengths.tolist(), dataset.has_final(["observations"]).any()) == ([5], False)
    assert_array_equal(dataset["infos/next_observations"][:], ROWS + 1)


@pytest.mark.parametrize(
    "others",
    [
        {"next_obs": ROWS + 1},
        {"next_observations": ROWS + 1},
        {"next_x": ROWS + 1, "observations": -ROWS, "next_observations": -ROWS - 1},
    ],
)
def test_mapped_observations_keep_their_own_successors(save, others):
    loaded = offlinekit.load(save({"x": ROWS, **others}), map={"observations": "x"})
    assert_array_equal(loaded["next_observations"], ROWS + 1)


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize(
    "lengths", [[3, 9, 2, 9, 3, 9, 2], [3, 9, 3, 9, 3, 9, 3], [3] * 40 + [2, 3]]
)
def test_a_goal_that_fits_short_episodes_is_no_field(run, save, lengths, jobs):
    dicts = [
        {"obs": np.zeros((n, 2)), "rews": np.ones(n), "x": np.ones(n), "goal": [1, 2, 3]}
        for n in lengths
    ]
    run("convert", save(dicts, "a.pkl"), "-o", "a.hdf5", "--on-error", "skip", "--jobs", jobs)
    dataset = offlinekit.open("a.hdf5")
    assert (dataset.lengths.tolist(), dataset.paths("infos")) == (lengths, ["infos/x"])
    assert dataset.columns["attrs/goal"].tolist() == [[1, 2, 3]] * len(lengths)
