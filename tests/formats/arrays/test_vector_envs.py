"""Rollouts of real Gymnasium vector environments, checked against what each environment saw."""

import pickle

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import offlinekit
from offlinekit import DataError, UsageError
from tests.support.data import flags
from tests.support.saving import (
    assert_episodes,
    joined,
    stacked,
    transitions,
    walks,
    warnings_in,
    without,
)

MODES = ["next-step", "same-step"]
NAMES = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "info")


class Witness(gymnasium.Wrapper):
    """Keeps the true episodes of one environment, inside the vector environment."""

    def __init__(self, env):
        super().__init__(env)
        self.log = []

    def reset(self, **options):
        observation, info = super().reset(**options)
        self.log.append(([observation], []))
        return observation, info

    def step(self, action):
        result = super().step(action)
        self.log[-1][0].append(result[0])
        self.log[-1][1].append((action, *result[1:4]))
        return result

    def episodes(self):
        for observations, steps in self.log:
            if steps:
                actions, rewards, terminals, timeouts = map(np.array, zip(*steps, strict=True))
                ended = terminals[-1] or timeouts[-1]
                timeouts[-1] |= not ended
                arrays = {"actions": actions, "rewards": rewards, "terminals": terminals}
                yield (
                    {"observations": np.array(observations), "timeouts": timeouts, **arrays},
                    ended,
                )


def rollout(mode, envs=3, steps=90):
    """Return the steps as a logger sees them, the true episodes, and which of those ended."""
    witnesses = [Witness(gymnasium.make("CartPole-v1", max_episode_steps=20)) for _ in range(envs)]
    autoreset = gymnasium.vector.AutoresetMode[mode.upper().replace("-", "_")]
    env = gymnasium.vector.SyncVectorEnv(
        [lambda w=w: w for w in witnesses], autoreset_mode=autoreset
    )
    rng, rows = np.random.default_rng(0), []
    observation, _ = env.reset(seed=0)
    for action in rng.integers(0, 2, (steps, envs)):
        following, reward, *rest = env.step(action)
        rows.append(dict(zip(NAMES, (observation, action, reward, following, *rest), strict=True)))
        observation = following
    episodes, ended = zip(*(each for w in witnesses for each in w.episodes()), strict=True)
    return rows, episodes, np.array(ended)


def arrays_of(rows, *left_out):
    return stacked([{k: v for k, v in row.items() if k not in ("info", *left_out)} for row in rows])


@pytest.mark.parametrize("name", ["a.npz", "a.hdf5", "a.pkl", "folder"])
@pytest.mark.parametrize("mode", MODES)
def test_stored_next_observations(save, caplog, name, mode):
    rows, episodes, ended = rollout(mode)
    dataset = offlinekit.open(save(arrays_of(rows), name), autoreset=mode)
    assert_episodes(dataset, episodes, known=True if mode == "next-step" else ~ended)
    assert dataset.columns["initial"].all()
    assert (dataset.columns["end"] == 0).tolist() == ended.tolist()
    assert not warnings_in(caplog)


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("mode", MODES)
def test_observations_alone_or_with_one_row_more(save, mode, envs):
    rows, episodes, ended = rollout(mode, envs)
    arrays, options = arrays_of(rows, "next_obs"), {"axes": "steps,envs", "autoreset": mode}
    is_next_step = mode == "next-step"
    assert_episodes(offlinekit.open(save(arrays), **options), episodes, ended & is_next_step)
    arrays["obs"] = np.concatenate([arrays["obs"], [rows[-1]["next_obs"]]])
    assert_episodes(offlinekit.open(save(arrays), **options), episodes, ~ended | is_next_step)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("as_tuples", [False, True])
def test_a_list_of_steps_with_their_infos(save, caplog, mode, as_tuples):
    rows, episodes, _ = rollout(mode)
    ours = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    mapping = {name: str(i) for i, name in enumerate((*ours, "infos"))} if as_tuples else {}
    path = save([tuple(row.values()) for row in rows] if as_tuples else rows, "a.pkl")
    assert_episodes(offlinekit.open(path, autoreset=mode, map=mapping), episodes)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("mode", MODES)
def test_flags_on_the_row_after_each_end_as_cleanrl_keeps_them(save, mode):
    rows, episodes, ended = rollout(mode)
    arrays = arrays_of(rows, "next_obs")
    done = arrays.pop("terminated") | arrays.pop("truncated")
    arrays["dones"] = np.concatenate([0 * done[:1], done[:-1]])
    options = {"axes": "steps,envs", "autoreset": mode, "map": {"episode_starts": "dones"}}
    unflagged = [without(each, "terminals", "timeouts") for each in episodes]
    assert_episodes(
        offlinekit.open(save(arrays), **options), unflagged, ended & (mode == "next-step")
    )


def test_infos_as_stable_baselines_gives_them(save):
    rows, episodes, _ = rollout("same-step")
    arrays = arrays_of(rows, "terminated", "truncated")
    arrays["dones"] = [row["terminated"] | row["truncated"] for row in rows]
    arrays["infos"] = [
        [
            {"terminal_observation": row["info"]["final_obs"][env], "TimeLimit.truncated": cut}
            if done[env]
            else {}
            for env, cut in enumerate(row["truncated"] & ~row["terminated"])
        ]
        for row, done in zip(rows, arrays["dones"], strict=True)
    ]
    episodes = [e | {"timeouts": e["timeouts"] & ~e["terminals"]} for e in episodes]
    assert_episodes(offlinekit.open(save(arrays, "a.pkl"), autoreset="same-step"), episodes)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ending", ["npz", "hdf5"])
def test_a_rollout_saved_in_several_files_is_joined(save, tmp_path, mode, ending):
    rows, episodes, ended = rollout(mode)
    first_flag = next(i for i, row in enumerate(rows) if row["terminated"].any())
    for number, part in enumerate([rows[: first_flag + 1], rows[first_flag + 1 : 50], rows[50:]]):
        save(arrays_of(part), f"run/{number}.{ending}")
    dataset = offlinekit.open(tmp_path / "run", axes="steps,envs", autoreset=mode)
    assert_episodes(dataset, episodes, known=True if mode == "next-step" else ~ended)


@pytest.mark.parametrize("mode", MODES)
def test_the_mode_is_never_guessed(save, mode):
    rows, *_ = rollout(mode)
    with pytest.raises(DataError, match=f"(?s)reset themselves.*{mode}"):
        offlinekit.open(save(arrays_of(rows)))
    one = {name: values[:, 0] for name, values in arrays_of(rows).items()}
    with pytest.raises(DataError, match=mode):
        offlinekit.open(save(one))
    assert offlinekit.open(save(one), autoreset="disabled").steps == len(rows)
    del one["next_obs"]
    if mode == "next-step":
        with pytest.raises(DataError, match=mode):
            offlinekit.open(save(one))
    else:
        assert offlinekit.open(save(one)).steps == len(rows)


def test_the_wrong_mode_does_not_drop_steps_in_silence(save):
    with pytest.raises(DataError, match=r"row 3 follows a flag.* it is a real step"):
        offlinekit.open(save(transitions(walks([3, 4]))), autoreset="next-step")
    with pytest.raises(DataError, match="it has a reward"):
        offlinekit.open(save(arrays_of(rollout("same-step")[0])), autoreset="next-step")
    with pytest.raises(UsageError, match="already says"):
        offlinekit.open(save({"obs": [1.0]}), autoreset="next-step", last_row="final")


def side_by_side(*envs):
    return stacked([transitions(episodes) for episodes in envs], axis=1)


ENVS = [walks(lengths, seed) for seed, lengths in enumerate([[5, 7], [12], [2, 1, 9]])]
EPISODES = [episode for episodes in ENVS for episode in episodes]


@pytest.mark.parametrize("rows", [np.asarray, list])
@pytest.mark.parametrize("has_next", [True, False])
def test_flags_or_next_observations_prove_the_axes(save, caplog, rows, has_next):
    arrays = side_by_side(*ENVS) | {"time": np.arange(12), "seeds": np.arange(3)}
    if not has_next:
        del arrays["next_observations"]
    dataset = offlinekit.open(save({k: rows(v) for k, v in arrays.items()}, "a.pkl"))
    assert_episodes(dataset, EPISODES, known=has_next)
    assert dataset["infos/time"][:].tolist() == [*range(12)] * 3
    assert dataset.metadata["seeds"].tolist() == [0, 1, 2]
    assert not warnings_in(caplog)


def test_environments_on_the_first_axis_are_not_taken_for_steps(save):
    envs = [walks([1, 2] if seed % 2 else [3], seed) for seed in range(9)]
    arrays = stacked([transitions(episodes) for episodes in envs])
    del arrays["next_observations"]
    arrays["terminals"][0] = False
    with pytest.raises(DataError, match="two leading axes"):
        offlinekit.open(path := save(arrays))
    dataset = offlinekit.open(path, axes="episodes,steps", boundaries="flags")
    assert_array_equal(dataset["observations"][:], arrays["observations"].reshape(-1, 3))
    assert dataset.lengths.tolist() == [3, 1, 2] * 4 + [3]


def test_the_axis_of_one_environment_is_dropped_on_request(save, tmp_path):
    path = save(side_by_side(ENVS[0]), "a.hdf5")
    assert offlinekit.open(path)["observations"].row_shape == (1, 3)
    assert_episodes(offlinekit.open(path, axes="steps,envs"), ENVS[0])
    apart = [stacked([episode], axis=1) | {"seed": 7} for episode in ENVS[0]]
    for number, episode in enumerate(apart):
        save(episode, f"run/{number}.npz")
    for source in (tmp_path / "run", save(apart, "a.pkl")):
        dataset = offlinekit.open(source, axes="steps,envs")
        assert_episodes(dataset, ENVS[0])
        assert dataset.columns["seed"].tolist() == [7, 7]


def test_arrays_with_no_such_axis_are_refused(save):
    with pytest.raises(DataError, match=r"second axis .* actions has shape \(12, 2\)"):
        offlinekit.open(save(transitions(ENVS[0])), axes="steps,envs")


def test_large_arrays_are_reordered_through_a_file(save, tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (70, 4, 80, 80, 3), np.uint8)
    np.savez(tmp_path / "a.npz", obs=frames, dones=np.tile(flags(70, [30])[:, None], 4))
    dataset = offlinekit.open(tmp_path / "a.npz", axes="steps,envs", autoreset="same-step")
    expected = joined([{"frames": frames[:, env]} for env in range(4)])["frames"]
    for each in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert_array_equal(each["observations"][:], expected)
        assert_array_equal(each["observations"][[279, 3]], expected[[279, 3]])
    assert dataset.lengths.tolist() == [31, 39] * 4
