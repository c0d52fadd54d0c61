"""Preallocated buffers: home-made ones, and those of other libraries."""

import pickle
import shlex
from collections import deque, namedtuple
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import offlinekit
from offlinekit import DataError
from offlinekit.storage.numpy.pickles import load_pickle
from tests.support.saving import assert_episodes, stacked, transitions, walks, warnings_in

EPISODES = walks([5, 7, 4, 6])
STEPS = transitions(EPISODES)
POSITIONS = dict(zip(STEPS, map(str, range(len(STEPS))), strict=True))
Transition = namedtuple("Transition", STEPS)


class Buffer:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def ring(slots, steps=STEPS, junk=0):
    """Return the arrays after each step was written to the next slot."""
    arrays = {k: np.full((slots, *v.shape[1:]), junk, v.dtype) for k, v in steps.items()}
    for name, values in steps.items():
        for row, value in enumerate(values):
            arrays[name][row % slots] = value
    return arrays


def newest(count, episodes=EPISODES):
    """Return the episodes that the last `count` steps make."""
    skipped, kept = max(0, sum(len(e["rewards"]) for e in episodes) - count), []
    for episode in episodes:
        if skipped < len(episode["rewards"]):
            kept.append({name: values[skipped:] for name, values in episode.items()})
        skipped = max(0, skipped - len(episode["rewards"]))
    return kept


@given(slots=st.integers(2, 40), style=st.sampled_from(["size", "full"]))
def test_a_stored_size_and_position(save, slots, style):
    if style == "size":
        stored = {"ptr": 22 % slots, "size": min(22, slots)}
    else:
        stored = {"idx": 22 % slots, "full": slots <= 22}
    dataset = offlinekit.open(save(ring(slots, junk=1) | stored))
    assert_episodes(dataset, newest(slots))
    assert dataset.columns["initial"][0] == (slots >= 22 or 22 % slots == 0)
    assert dataset.columns["initial"][1:].all()


@pytest.mark.parametrize(
    ("slots", "stored"),
    [(30, {"size": 22}), (30, {"size": 30, "_top": 22}), (30, {"mem_cntr": 22})],
)
@pytest.mark.parametrize("name", ["a.npz", "a.hdf5"])
def test_a_number_that_the_zeros_bear_out(save, caplog, name, slots, stored):
    assert_episodes(offlinekit.open(save(ring(slots) | stored, name)), EPISODES)
    assert not warnings_in(caplog)


def test_a_position_that_the_next_observations_bear_out(save):
    assert_episodes(offlinekit.open(save(ring(15) | {"mem_cntr": 22})), newest(15))


def test_a_size_of_something_else_cuts_nothing(save, caplog):
    assert_episodes(offlinekit.open(save(STEPS | {"index": 3, "count": 4})), EPISODES)
    assert not warnings_in(caplog)
    assert_episodes(offlinekit.open(save(STEPS | {"size": 4})), EPISODES)
    with pytest.raises(DataError, match="size or position of 5"):
        offlinekit.open(path := save(STEPS | {"size": 5}))
    assert_episodes(offlinekit.open(path, oldest_row=0), EPISODES)


def test_options_say_what_is_not_stored(save):
    with pytest.raises(DataError, match=r"(?s)filled_rows=22.*filled_rows=30"):
        offlinekit.open(path := save(ring(30), "a.hdf5"))
    assert offlinekit.open(path, filled_rows=30).steps == 30
    assert_episodes(offlinekit.open(path, filled_rows=22), EPISODES)
    assert_episodes(offlinekit.open(save(ring(15)), oldest_row=7), newest(15))
    for options in ({"filled_rows": 31}, {"oldest_row": 30}):
        with pytest.raises(DataError, match="has 30 rows"):
            offlinekit.open(path, **options)


def test_a_buffer_of_several_environments(save):
    other = walks([22], seed=1)
    arrays = stacked([ring(15), ring(15, transitions(other))], axis=1)
    dataset = offlinekit.open(save(arrays | {"pos": 7, "full": True}))
    assert_episodes(dataset, newest(15) + newest(15, other))
    assert dataset.columns["initial"].tolist() == [False, True, True, False]


@pytest.mark.parametrize("spelling", ["_{}", "{}_buf", "{}_memory"])
@pytest.mark.parametrize("owner", [lambda buffer: buffer, lambda b: Buffer(buffer=b, gamma=0.9)])
def test_a_pickled_buffer_class(save, spelling, owner):
    arrays = {spelling.format(name): values for name, values in ring(15).items()}
    buffer = Buffer(**arrays, ptr=7, size=15, rng=np.random.default_rng(0))
    assert_episodes(offlinekit.open(save(owner(buffer), "a.pkl")), newest(15))


@pytest.mark.parametrize("kind", [tuple, list, lambda step: Transition(*step)])
@pytest.mark.parametrize(
    "holder",
    [
        lambda steps: steps,
        deque,
        lambda steps: Buffer(memory=deque(steps, 99)),
        lambda steps: SimpleNamespace(memory=[*steps, None, None], position=22),
        lambda steps: Buffer(memory=steps[15:] + steps[:15], position=7, capacity=22),
    ],
)
def test_step_tuples_in_a_buffer(save, kind, holder):
    steps = [kind(step) for step in zip(*STEPS.values(), strict=True)]
    assert_episodes(offlinekit.open(save(holder(steps), "a.pkl"), map=POSITIONS), EPISODES)


def test_pairs_are_steps_unless_they_are_said_to_be_episodes(save):
    rows = np.random.default_rng(0).random((2, 50, 7))
    path, mapping = save([*zip(*rows, strict=True)], "a.pkl"), {"observations": 0, "actions": 1}
    assert_array_equal(offlinekit.open(path, map=mapping)["actions"][:], rows[1])
    assert offlinekit.open(path, map=mapping, axes="episodes,steps").lengths.tolist() == [7] * 50
    pairs = [(each["observations"], each["actions"]) for each in EPISODES]
    assert offlinekit.open(save(pairs, "b.pkl"), map=mapping).lengths.tolist() == [5, 7, 4, 6]


def test_pairs_of_tuples_are_steps(save):
    path = save([((t, t), (1, 0)) for t in range(5)], "a.pkl")
    assert offlinekit.open(path, map={"observations": 0})["observations"].shape == (5, 2)


def test_a_next_state_of_none_is_a_terminal(run, save):
    names = ("observations", "actions", "next_observations", "rewards", "terminals")
    steps = [
        (s, a, None if t else s2, r) for s, a, s2, r, t in zip(*map(STEPS.get, names), strict=True)
    ]
    said = run("info", save(steps, "a.pkl"), status=1).stderr
    run(*shlex.split(said.splitlines()[-1])[1:])
    assert_episodes(offlinekit.open("converted.hdf5"), EPISODES, known=[False, True] * 2)


def tianshou_arrays(arrays):
    names = {"obs": "observations", "obs_next": "next_observations", "act": "actions"}
    names |= {"rew": "rewards", "terminated": "terminals", "truncated": "timeouts"}
    done = arrays["terminals"] | arrays["timeouts"]
    return {f"_meta/{theirs}": arrays[ours] for theirs, ours in names.items()} | {
        "_meta/done": done
    }


def test_tianshou_hdf5(save, caplog):
    with h5py.File(path := save(tianshou_arrays(ring(15)), "one.hdf5"), "a") as file:
        file.attrs.update(maxsize=15, _size=15, _insertion_idx=7)
    assert_episodes(offlinekit.open(path), newest(15))

    other = walks([3, 2], seed=1)
    rings = [ring(15), ring(15, transitions(other))]
    arrays = tianshou_arrays({k: np.concatenate([each[k] for each in rings]) for k in STEPS})
    arrays |= {"_offset": [0, 15], "_lengths": [15, 5], "last_index": [6, 19]}
    with h5py.File(path := save(arrays, "vector.hdf5"), "a") as file:
        file.attrs.update(maxsize=30, _size=0)
    assert_episodes(offlinekit.open(path), newest(15) + other)
    assert not warnings_in(caplog)


def saved(path):
    with open(path, "rb") as file:
        return load_pickle(file, path.name)


def test_real_tianshou_buffer(real, caplog):
    dataset = offlinekit.open(path := real / "pickles/tianshou-pendulum.pkl")
    assert dataset.lengths.tolist() == [200] * 100
    loaded, arrays = offlinekit.load(dataset), saved(path)["_meta"]
    for ours, theirs in [("observations", "obs"), ("next_observations", "obs_next")]:
        assert_array_equal(loaded[ours], arrays[theirs], strict=True)
    assert_array_equal(loaded["timeouts"], arrays["done"])
    assert not loaded["terminals"].any() and not warnings_in(caplog)


def test_real_imitation_trajectories(real, caplog):
    dataset = offlinekit.open(path := real / "pickles/imitation-pendulum.pkl")
    assert (dataset.episodes, dataset.lengths[0]) == (56, 200)
    names = {"observations": "obs", "actions": "acts", "rewards": "rews"}
    assert_episodes(dataset, [{k: each[v] for k, v in names.items()} for each in saved(path)])
    assert not dataset["terminals"][:].any()  # Pendulum has only a time limit.
    assert not offlinekit.open(path, limit=1)["terminals"][:].any()
    assert offlinekit.open(path, map={"terminals": "terminal"})["terminals"][:].sum() == 56


@pytest.mark.parametrize(
    ("bound", "stored", "taken"),
    [
        (2, [-1, 0.5], [-2, 1]),
        (0.5, [-1, 0.5], [-0.5, 0.25]),
        (2, [-2, 1], [-2, 1]),
        (0.5, [-0.5, 0.25], [-0.5, 0.25]),
    ],
)
def test_actions_of_stable_baselines_are_read_as_they_were_taken(save, bound, stored, taken):
    arrays = {"observations": np.ones((3, 1, 2)), "dones": np.zeros((3, 1))}
    arrays["actions"] = np.float32([*stored, 0]).reshape(3, 1, 1)
    space = Buffer(low=np.float32([-bound]), high=np.float32([bound]))
    buffer = Buffer(**arrays, buffer_size=3, n_envs=1, pos=2, full=False, action_space=space)
    assert offlinekit.open(save(buffer, "a.pkl"))["actions"][:, 0].tolist() == taken


def test_real_pairs(real):
    path = real / "pickles/kitchen2d-pairs.pkl"
    loaded = offlinekit.load(path, map={"observations": "0", "actions": "1"})
    states, actions = zip(*pickle.loads(path.read_bytes()), strict=True)
    assert len(states) == 100
    assert_array_equal(loaded["observations"], states)
    assert_array_equal(loaded["actions"], actions)
