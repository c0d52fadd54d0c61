import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import offlinekit
from offlinekit import DataError, UsageError
from offlinekit.fields.meaning import Form
from offlinekit.training import Transitions, Windows

RELATIVE = {"actions[0]": "observations[2]"}


def chunks_of(episodes, horizon):
    """openpi's rule: the last action is repeated, and the state is that of a chunk's first step."""
    chunks = []
    for episode in episodes:
        length = len(episode["actions"])
        for t in range(length):
            chunk = episode["actions"][np.minimum(t + np.arange(horizon), length - 1)].astype(float)
            chunk[:, 0] -= episode["observations"][t, 2]
            chunks.append(chunk)
    return np.array(chunks)


@pytest.mark.parametrize("steps", [{"offsets": {"actions": range(5)}}, {"seq_length": 5}])
def test_chunks_are_relative_and_then_normalized_by_the_figures_of_all_chunks(recorded, steps):
    source, episodes = recorded
    expected = chunks_of(episodes, 5)
    assert_allclose(Windows(source, relative=RELATIVE, **steps)[:]["actions"], expected, 1e-6)

    methods = {"actions": "quantile", "observations": "standard"}
    windows = Windows(source, relative=RELATIVE, normalize=methods, **steps)
    low, high = np.quantile(expected.reshape(-1, 2), [0.01, 0.99], axis=0)
    assert_allclose(windows.stats["fields"]["actions"]["q01"], low, 1e-6)
    assert_allclose(windows[:]["actions"], 2 * (expected - low) / (high - low) - 1, atol=1e-6)
    assert_equal(windows[3]["actions"], windows[:]["actions"][3])
    assert windows[3]["actions"].dtype == np.float32


def test_the_normalizer_gives_back_the_recorded_command(real):
    dataset, joints = offlinekit.open(real / "droid"), "observations/robot_state/joint_positions"
    windows = Windows(
        dataset,
        observations="robot_state/gripper_position",
        actions=["joint_position", "gripper_position"],
        offsets={"actions": range(16)},
        relative={"actions/joint_position": joints},
        normalize={"actions": "quantile", "observations": "standard"},
    )
    item, recorded = windows[100], dataset.episode(0)
    state = {path.rpartition("/")[2]: recorded[path][100] for path in dataset.paths("observations")}
    assert list(item["observations"]["robot_state"]) == ["gripper_position"]
    assert_equal(windows.normalizer.observation({"robot_state": state}), item["observations"])
    command = windows.normalizer.action(item["actions"], {"robot_state": state})
    assert_allclose(command[:, :7], recorded["actions/joint_position"][100:116], atol=1e-9)
    assert_allclose(command[:, 7], recorded["actions/gripper_position"][100:116], atol=1e-9)


def test_figures_cover_only_the_chunks_that_are_drawn(make):
    options = {"seq_length": 3, "pad_seq_length": False, "relative": {"actions": "observations"}}
    figures = Windows(make([9]), where_step="step > 2", **options).stats["fields"]["actions"]
    assert (figures["count"], figures["mean"]) == ([4 * 3], [1])


def test_figures_of_other_actions_are_refused(recorded):
    source, options = recorded[0], {"seq_length": 3, "normalize": {"actions": "standard"}}
    relative, absolute = Windows(source, relative=RELATIVE, **options), Windows(source, **options)
    again = Windows(source, relative=RELATIVE, stats=relative.stats, **options)
    assert_equal(again[:], relative[:])
    for build in (
        lambda: Windows(source, relative=RELATIVE, stats=absolute.stats, **options),
        lambda: Windows(source, stats=relative.stats, **options),
        lambda: Transitions(source, stats=relative.stats, normalize=options["normalize"]),
    ):
        with pytest.raises(DataError, match="another `relative`"):
            build()


def test_what_cannot_be_subtracted_is_refused(make):
    with pytest.raises(DataError, match="observations is normalized"):
        Windows(offlinekit.normalize(make([3])), relative={"actions": "observations"})
    with pytest.raises(UsageError, match="subtracts an observation from an action"):
        Windows(make([3]), relative={"observations": "actions"})


@pytest.mark.parametrize("widths", [(2, 3), (3, 3)])
def test_each_source_has_chunk_figures_of_its_own(widths):
    rng, robots, expected = np.random.default_rng(0), [], []
    for number, width in enumerate(widths):
        states, actions = rng.normal(number, 1 + number, (2, 6, width)).astype(np.float32)
        robots.append(offlinekit.from_episodes([{"observations": states, "actions": actions}]))
        chunks = actions[np.minimum(np.arange(6)[:, None] + np.arange(3), 5)] - states[:, None]
        scaled = (chunks - chunks.mean((0, 1))) / chunks.std((0, 1))
        expected.append(np.pad(scaled, ((0, 0), (0, 0), (0, 3 - width))))
    windows = Windows(
        robots,
        offsets={"actions": range(3)},
        relative={"actions": "observations"},
        normalize={"observations": "min-max", "actions": "standard"},
        per_source=True,
        pad=True,
    )
    order = rng.permutation(12)
    np.testing.assert_allclose(windows[order]["actions"], np.vstack(expected)[order], atol=1e-5)
    for number, robot in enumerate(robots):
        item, live = windows[6 * number + 1], robot["observations"][1]
        seen = windows.normalizer.observation(live, source=number)
        np.testing.assert_allclose(seen, item["observations"], atol=1e-6)
        command = windows.normalizer.action(item["actions"], live, source=number)
        np.testing.assert_allclose(command, robot["actions"][1:4], atol=1e-5)


def test_differences_of_angles_are_wrapped(episodes):
    data = episodes([2], observations=[[3.0, 3], [3, 3]], actions=[[-3.0, -3], [3.1, 3.1]])
    angles = data.variable("actions").described(forms=(Form("angle"), Form()))
    data = data.with_variables({"actions": angles})
    windows = Windows(data, seq_length=2, relative={"actions": "observations"})
    chunk = windows[0]["actions"]
    assert_allclose(chunk, [[2 * np.pi - 6, -6], [0.1, 0.1]], atol=1e-6)
    assert_allclose(windows.stats["fields"]["actions"]["max"], [2 * np.pi - 6, 0.1], atol=1e-6)
    assert_allclose(windows.normalizer.action(chunk, [3.0, 3]), data["actions"][:], atol=1e-6)
