"""Following the advice of a message gives the right data, and all of it."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import offlinekit
from tests.support.data import flags
from tests.support.saving import (
    assert_episodes,
    joined,
    save_as,
    stacked,
    transitions,
    walks,
    with_next,
    without,
)

EPISODES = walks([5, 7, 4, 6])
EVEN = walks([6, 6, 6, 6])
STEPS = transitions(EPISODES)
ODD_NAMES = {
    "observations": "my_state",
    "next_observations": "my_next",
    "actions": "ctrl",
    "rewards": "step_reward",
    "terminals": "is_terminated",
    "timeouts": "was_truncated",
}
OPTIONS = re.compile(r"(?: ?--[a-z-]+(?: \w[\w=,/*-]*(?<!,))?)+")


def odd(arrays):
    return {ODD_NAMES[name]: values for name, values in arrays.items()}


def numbered(pattern, dicts):
    return {pattern.format(k=k, i=i): v for i, each in enumerate(dicts) for k, v in each.items()}


def tuples(arrays):
    order = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return [*zip(*(arrays[name] for name in order), strict=True)]


def write(files):
    """Save these files, and return the name of the source that they make."""
    for name, value in files.items():
        save_as(Path(name), value)
    return next(iter(files)).partition("/")[0]


APART = [odd(each) for each in EPISODES]
UNKNOWN_NAMES = {
    "npz": {"a b.npz": odd(STEPS)},
    "hdf5": {"a.hdf5": odd(STEPS)},
    "a file per field": {"run": odd(STEPS)},
    "steps as dicts": {
        "a.pkl": [dict(zip(odd(STEPS), s, strict=True)) for s in zip(*STEPS.values(), strict=True)]
    },
    "steps as tuples": {"a.pkl": tuples(STEPS)},
    "steps of the old Gym": {
        "a.pkl": [
            (*step[:4], step[4] or step[5], {"TimeLimit.truncated": True} if step[5] else {})
            for step in tuples(STEPS)
        ]
    },
    "a tuple of lists": {"a.pkl": [[*column] for column in zip(*tuples(STEPS), strict=True)]},
    "a list of tuples in a buffer": {"a.pkl": {"memory": tuples(STEPS), "capacity": 50}},
    "boxed steps": {"a.pkl": {"data": odd(STEPS), "env": "Walk"}},
    "boxed in hdf5": {"a.hdf5": {f"data/{k}": v for k, v in odd(STEPS).items()}},
    "a list of episodes": {"a.pkl": APART},
    "episodes of tuples": {"a.pkl": [tuples(with_next(each)) for each in EPISODES]},
    "a dict of episodes": {"a.pkl": {f"run{i}": each for i, each in enumerate(APART)}},
    "a list in each field": {"a.pkl": {name: [each[name] for each in APART] for name in APART[0]}},
    "groups": {"a.hdf5": numbered("traj_{i}/{k}", APART)},
    "groups in a group": {"a.hdf5": numbered("episodes/{i}/{k}", APART)},
    "groups in an npz": {"a.npz": numbered("ep{i}/{k}", APART)},
    "numbered in hdf5": {"a.hdf5": numbered("{k}_{i}", APART)},
    "numbered in an npz": {"a.npz": numbered("{k}_{i}", APART)},
    "a file per episode": {f"run/{i}.npz": each for i, each in enumerate(APART)},
    "a folder per episode": {f"run/ep{i}/data.hdf5": each for i, each in enumerate(APART)},
    "a file per episode and field": numbered("run/{k}_{i}.npy", APART),
}


@pytest.mark.parametrize("case", UNKNOWN_NAMES)
def test_unknown_names_get_a_whole_command(run, case):
    said = run("info", write(UNKNOWN_NAMES[case]), status=1).stderr
    assert re.search(r"^ +(my_state|0) +\(\d+, 3\) float32$", said, re.M)
    (command,) = re.findall(r"^ +offlinekit (convert .*)$", said, re.M)
    assert "Warning" not in run(*shlex.split(command)).stderr
    assert_episodes(offlinekit.open("converted.hdf5"), EPISODES)


def with_reset_rows(episodes):
    """Return the rows that a vector environment of Gymnasium 1 gives."""
    rows = joined(
        [
            {k: v if k == "observations" else np.concatenate([v, 0 * v[:1]]) for k, v in e.items()}
            for e in episodes
        ]
    )
    return rows | {"next_observations": np.roll(rows["observations"], -1, axis=0)}


def with_first_row(episode):
    rows = {
        k: v if k == "observations" else np.concatenate([0 * v[:1], v]) for k, v in episode.items()
    }
    return rows | {"is_first": flags(len(rows["actions"]), [0])}


def as_ogbench(episode):
    actions = np.concatenate([episode["actions"], episode["actions"][:1]])
    terminals = flags(len(actions), [-1])
    return {"observations": episode["observations"], "actions": actions, "terminals": terminals}


def zero_padded(arrays, rows):
    return {
        name: np.concatenate([v, np.zeros((rows - len(arrays["actions"]), *v.shape[1:]), v.dtype)])
        for name, v in arrays.items()
    }


TWO_ENVS = stacked([with_reset_rows(EVEN[:2]), with_reset_rows(EVEN[2:])], axis=1)
CHUNKS = [transitions(EPISODES[:2]), transitions(EPISODES[2:])]
NO_FLAGS = [without(each, "terminals", "timeouts") for each in EVEN]
RNG = np.random.default_rng(0)
NOISY = [each | {"observations": RNG.random((7, 3))} for each in NO_FLAGS]
ENDS = STEPS["terminals"] | STEPS["timeouts"]
TIMED_OUT = [without(each, "terminals", "timeouts") for each in EPISODES]
LONG = walks([100] * 3)
# The files, the right episodes, and for each refusal in turn, words from the advice that fits.
CASES = {
    "padded episodes": (
        {"a.npz": stacked([zero_padded(each, 8) for each in EPISODES])},
        EPISODES,
        ["padded episodes"],
    ),
    "several episodes in each row": (
        {"a.npz": stacked([transitions(EVEN[:2]), transitions(EVEN[2:])])},
        EVEN,
        ["padded episodes", "several episodes"],
    ),
    "episodes with no flags": ({"a.npz": stacked(NO_FLAGS)}, NO_FLAGS, []),
    "episodes whose state shows nothing": (
        {"a.npz": stacked([each | {"observations": each["observations"][:-1]} for each in NOISY])},
        NOISY,
        ["4 episodes"],
    ),
    "a vector environment": ({"a.npz": TWO_ENVS}, EVEN, ["only resets"]),
    "a folder of its rollouts": (
        {
            "run/0.npz": {k: v[:9] for k, v in TWO_ENVS.items()},
            "run/1.npz": {k: v[9:] for k, v in TWO_ENVS.items()},
        },
        EVEN,
        ["is environments", "only resets"],
    ),
    "one environment's resets": ({"a.npz": with_reset_rows(EPISODES)}, EPISODES, ["only resets"]),
    "resets with no next observations": (
        {"a.hdf5": without(with_reset_rows(EPISODES), "next_observations")},
        EPISODES,
        ["only resets"],
    ),
    "unfilled slots": ({"a.npz": zero_padded(STEPS, 40)}, EPISODES, ["never filled"]),
    "a position alone": (
        {"a.npz": {k: np.roll(v, 10, axis=0) for k, v in STEPS.items()} | {"ptr": 10}},
        EPISODES,
        ["wrapped around"],
    ),
    "placeholders": (
        {"a.npz": joined([with_first_row(each) for each in EPISODES])},
        EPISODES,
        [],
    ),
    "files of several episodes": (
        {
            f"run/{i}.npz": chunk
            for i, chunk in enumerate([transitions(EPISODES[:3]), with_next(EPISODES[3])])
        },
        EPISODES,
        [],
    ),
    "files that end episodes at terminals": (
        {f"run/{i}.npz": without(chunk, "timeouts") for i, chunk in enumerate(CHUNKS)},
        EPISODES,
        [],
    ),
    "next observations of something else": (
        {"a.npz": joined(EPISODES) | {"next_observations": np.zeros((22, 5))}},
        EPISODES,
        ["Ignore"],
    ),
    "OGBench": (
        {"a.npz": joined([as_ogbench(each) for each in LONG])},
        [without(each, "rewards", "terminals", "timeouts") for each in LONG],
        ["OGBench"],
    ),
    "terminals that are 0 at the ends": (
        {"a.npz": STEPS | {"terminals": 1.0 - STEPS["terminals"]}},
        EPISODES,
        [],
    ),
    "the same, with no next observations": (
        {"a.npz": without(STEPS, "next_observations") | {"terminals": ~ENDS, "timeouts": ENDS}},
        TIMED_OUT,
        ["0 at the ends"],
    ),
    "masks alone": (
        {"a.npz": without(STEPS, "terminals") | {"masks": ~STEPS["terminals"]}},
        EPISODES,
        ["is right"],
    ),
    "masks beside dones": (
        {
            "a.npz": without(STEPS, "terminals", "timeouts")
            | {"masks": ~STEPS["terminals"], "dones": STEPS["terminals"] | STEPS["timeouts"]}
        },
        EPISODES,
        ["time limits"],
    ),
    "rewards of another name": (
        {"a.npz": without(STEPS, "rewards") | {"env_reward": STEPS["rewards"]}},
        EPISODES,
        ["is right"],
    ),
    "episodes of another name": (
        {
            "a.npz": without(STEPS, "terminals", "timeouts")
            | {"trial": np.repeat(range(4), [5, 7, 4, 6])}
        },
        [without(each, "terminals", "timeouts") for each in EPISODES],
        ["is right"],
    ),
    "files that each list episodes": (
        {"run/0.pkl": EPISODES[:1], "run/1.pkl": EPISODES[1:]},
        EPISODES,
        [],
    ),
    "a stray file among the episodes": (
        {f"run/{i}.npz": each for i, each in enumerate([*EPISODES, {"mean_state": np.ones(3)}])},
        EPISODES,
        ["Use"],
    ),
    "padding that no flag shows": (
        {"a.npz": stacked([zero_padded(each, 9) for each in NO_FLAGS]) | {"real": np.full(4, 6)}},
        NO_FLAGS,
        [],
    ),
    "steps of a vector environment of one": (
        {"a.pkl": [{k: v[row : row + 1] for k, v in STEPS.items()} for row in range(22)]},
        EPISODES,
        ["one environment"],
    ),
    "next observations that are wrong": (
        {"a.npz": STEPS | {"next_observations": np.ones((22, 3))}},
        EPISODES,
        ["ignore it"],
    ),
    "a bad episode": (
        {"a.pkl": [*EPISODES, EPISODES[0] | {"rewards": np.ones(2)}]},
        EPISODES,
        ["Use"],
    ),
    "several rewards": (
        {"a.npz": STEPS | {"rewards": np.ones((22, 5))}},
        [without(each, "rewards") for each in EPISODES],
        ["leave them out"],
    ),
}


WITHOUT_FINALS = (
    "next observations that are wrong",
    "the same, with no next observations",
    "episodes whose state shows nothing",
)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.warns("skipped-episodes")
def test_the_options_that_a_message_names(run, case):
    files, episodes, hints = CASES[case]
    arguments = ["convert", write(files), "-o", "out.hdf5", "-q"]
    for hint in hints:
        said = " ".join(run(*arguments, status=1).stderr.split())
        arguments += OPTIONS.search(said, said.index(hint))[0].replace("NAME", "real").split()
    assert "Warning" not in run(*arguments).stderr or "--on-error" in arguments
    known = case not in WITHOUT_FINALS
    assert_episodes(offlinekit.open("out.hdf5"), episodes, known)


@pytest.mark.parametrize(
    "files",
    [
        {f"run/day{i // 2}/{i}.npz": each for i, each in enumerate(EPISODES)},
        {f"run/{'ab'[i // 2]}/{i}.npz": each for i, each in enumerate(EPISODES)},
        {f"run/ep{i}/data.pkl": each for i, each in enumerate(EPISODES)}
        | {f"run/ep{i}/notes.pkl": {"seed": i} for i in range(4)},
    ],
)
def test_the_inputs_that_a_message_names(run, files):
    write(files)
    said = " ".join(run("info", "run", status=1).stderr.split())
    pattern, output = re.search(r"offlinekit convert (\S+) -o (\S+)", said).groups()
    run("convert", *sorted(Path().glob(pattern)), "-o", output)
    assert_episodes(offlinekit.open(output), EPISODES)


@pytest.mark.warns("skipped-episodes")
def test_many_episodes_with_one_fault_do_not_hide_another(run):
    bad = [EPISODES[0] | {"rewards": np.ones(20 + number)} for number in range(60)]
    path = write({"a.pkl": [*EPISODES * 20, *bad, without(EPISODES[0], "actions")]})
    said = run("info", path, "--on-error", "skip").stderr
    assert said.count("rewards") == 5
    assert "and likewise episode 85" in said
    assert re.search(r"episode 140: .*actions", said)


@pytest.mark.parametrize(
    ("pattern", "first"), [("{k}_{i}", "my_state_0"), ("e{i}/{k}", "e0/my_state")]
)
def test_mapping_one_episode_of_many_is_refused(run, pattern, first):
    path = write({"a.npz": numbered(pattern, APART)})
    said = run("info", path, "--map", f"observations={first}", status=1).stderr
    assert "--map observations=my_state" in " ".join(said.split())
    assert offlinekit.open(path, map={"observations": "my_state"}).episodes == 4
