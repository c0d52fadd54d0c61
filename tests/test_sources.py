"""Each line of docs/sources.md reads a source of its kind, and gives the data that it holds."""

import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import offlinekit
from tests.support import droid, inputs, robomimic
from tests.support.lerobot import robot_dataset
from tests.support.saving import (
    assert_episodes,
    joined,
    save_as,
    stacked,
    transitions,
    walks,
    with_dummy_row,
    with_next,
    without,
)

PAGE = (Path(__file__).parents[1] / "docs/sources.md").read_text()
COMMANDS = re.findall(r"`offlinekit (convert [^`]+)`", PAGE)

EPISODES = walks([6, 4, 3, 7])
STEPS = transitions(EPISODES)
DONE = STEPS["terminals"] | STEPS["timeouts"]
UNFLAGGED = [without(each, "terminals", "timeouts") for each in EPISODES]
# The same steps, as two environments of ten steps each would give them.
TWO_ENVS = {
    name: rows.reshape(2, 10, *rows.shape[1:]).swapaxes(0, 1) for name, rows in STEPS.items()
}


def time_steps(episode):
    rows = with_dummy_row(episode, "first", "first")
    names = {"observation": "observations", "action": "actions", "reward": "rewards"}
    return {k: rows[v] for k, v in names.items()} | {"discount": 1.0 - rows["terminals"]}


def with_reset_row(episode):
    return {
        k: v if k == "observations" else np.concatenate([v, 0 * v[:1]]) for k, v in episode.items()
    }


def ogbench(episode):
    rows = with_dummy_row(episode, "last", "last")
    return without(rows, "rewards", "timeouts") | {
        "terminals": rows["terminals"] | rows["timeouts"]
    }


def d3rlpy(number, episode):
    arrays = without(with_next(episode), "next_observations", "terminals", "timeouts")
    arrays["terminated"] = episode["terminals"][-1]
    return {f"{name}_{number}": values for name, values in arrays.items()}


# By the source's name on the page: its files, the episodes in them, and whether finals are known.
MADE = {
    "hopper.hdf5": (STEPS, EPISODES, True),
    "paths.pkl": ([with_next(each) for each in EPISODES], EPISODES, True),
    "ogbench.npz": (
        joined([ogbench(each) for each in EPISODES]),
        [
            without(e, "rewards") | {"terminals": np.zeros(len(e["actions"]), bool)}
            for e in UNFLAGGED
        ],
        True,
    ),
    "vd4rl.hdf5": (
        joined(
            [
                time_steps(e) | {"step_type": [0, *[1] * (len(e["actions"]) - 1), 2]}
                for e in EPISODES
            ]
        ),
        EPISODES,
        True,
    ),
    "exorl/": ({f"{i}.npz": time_steps(each) for i, each in enumerate(EPISODES)}, EPISODES, True),
    "next-step.npz": (
        stacked(
            [joined([with_reset_row(e) for e in two]) for two in (EPISODES[:2], EPISODES[2:])], 1
        ),
        EPISODES,
        True,
    ),
    "same-step.npz": (without(TWO_ENVS, "next_observations"), EPISODES, False),
    "cleanrl.npz": (
        without(TWO_ENVS, "next_observations", "terminals", "timeouts")
        | {"dones": np.roll(DONE.reshape(2, 10).T, 1, axis=0)},
        UNFLAGGED,
        False,
    ),
    "replay_buffer.pkl": (
        SimpleNamespace(
            **without(TWO_ENVS, "terminals"),
            dones=DONE.reshape(2, 10).T,
            buffer_size=10,
            n_envs=2,
            pos=0,
            full=True,
        ),
        EPISODES,
        True,
    ),
    "d3rlpy.h5": (
        {k: v for i, each in enumerate(EPISODES) for k, v in d3rlpy(i, each).items()}
        | {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": 4},
        EPISODES,
        False,
    ),
    "aloha/": (
        {
            f"episode_{i}.hdf5": {
                "observations/qpos": e["observations"][:-1],
                "action": e["actions"],
            }
            | {"observations/images/top": np.ones((len(e["actions"]), 8, 8, 3), np.uint8)}
            for i, e in enumerate(EPISODES)
        },
        None,
        False,
    ),
    "log.npz": (
        without(STEPS, "observations", "next_observations", "actions")
        | {"qpos": STEPS["observations"][:, :2], "qvel": STEPS["observations"][:, 2]}
        | {"ctrl": STEPS["actions"]},
        EPISODES,
        False,
    ),
    "memory.pkl": (
        [
            *zip(
                *map(
                    STEPS.get,
                    ("observations", "actions", "rewards", "next_observations", "terminals"),
                ),
                strict=True,
            )
        ],
        EPISODES,
        True,
    ),
    "buffer.pkl": (
        SimpleNamespace(**{k: np.roll(v, 5, axis=0) for k, v in STEPS.items()}, ptr=5, size=20),
        EPISODES,
        True,
    ),
    "episodes/": ({f"ep_{i}/data.npz": each for i, each in enumerate(EPISODES)}, EPISODES, True),
}


def libero(path):
    path.mkdir()
    for task in ("lift_demo.hdf5", "open_demo.hdf5"):
        robomimic.write_demos(path / task, {"demo_0": robomimic.libero_demo(5)})


# Sources that have tests of their own: a function that writes one, and its episodes and steps.
WRITTEN = {
    "rollouts/": (inputs.write_imitation, (3, 15)),
    "demo.hdf5": (inputs.INPUTS["robomimic"], (3, 240)),
    "libero_spatial/": (libero, (2, 10)),
    "PickCube-v1/trajectory.h5": (lambda path: inputs.write_maniskill(path.parent), (3, 18)),
    "droid_raw/": (lambda path: droid.write_tree(path, 2, frames=10), (2, 20)),
    "pick_place/": (lambda path: offlinekit.export(robot_dataset(), path, to="lerobot"), (3, 18)),
    "log.csv": (lambda path: inputs.write_csv(path, STEPS), (4, 20)),
}
REAL = {
    "door/human-v2": ("minari/D4RL/door/human-v2", (25, 6729)),
    "tianshou.pkl": ("pickles/tianshou-pendulum.pkl", (100, 20_000)),
    "trajectories.pkl": ("pickles/imitation-pendulum.pkl", (56, 11_200)),
    "bridge_dataset/": ("rlds/bridge_dataset", (50, 500)),
    "pusht.zarr": ("zarr/pusht.zarr", (151, 24_644)),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_line(run, request, tmp_path, command):
    _, name, *options = shlex.split(command)
    if name in REAL:
        source, size = REAL[name]
        said = run("info", request.getfixturevalue("real") / source, *options)
        assert f"{size[1]:,} steps in {size[0]:,} episodes" in said.stdout
        assert "Warning" not in said.stderr
        return
    if name in WRITTEN:
        (write, size), episodes = WRITTEN[name], None
        write(tmp_path / name)
    else:
        (saved, episodes, known), size = MADE[name], (4, 20)
        for inner, value in saved.items() if name.endswith("/") else [("", saved)]:
            save_as(tmp_path / name / inner, value)
    assert "Warning" not in run("convert", name, *options, "-o", "out.hdf5").stderr
    dataset = offlinekit.open("out.hdf5")
    assert (dataset.episodes, dataset.steps) == size
    if episodes:
        assert_episodes(dataset, episodes, known)


def test_limit_counts_the_pieces_of_an_episode_as_one(episodes):
    pieces = offlinekit.select(episodes([5, 5, 5]), where_step="step != 2")
    offlinekit.save(pieces, path := f"{pieces.name}.pieces.hdf5")
    for source in (pieces, path):
        rows = offlinekit.load(source, limit=2)["observations"]
        assert rows.ravel().tolist() == [0, 1, 3, 4, 5, 6, 8, 9]


def test_episodes_of_any_format_are_cut_further(episodes, tmp_path):
    dataset = episodes([7, 3])
    offlinekit.save(dataset, tmp_path / "canonical.hdf5")
    offlinekit.export(dataset, tmp_path / "minari-v0", to="minari")
    for source in (dataset, tmp_path / "canonical.hdf5", tmp_path / "minari-v0"):
        assert offlinekit.open(source, max_episode_steps=4).lengths.tolist() == [4, 3, 3]
