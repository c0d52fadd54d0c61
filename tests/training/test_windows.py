import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import offlinekit
from offlinekit import DataError, UsageError
from offlinekit.fields.field import ArrayField
from offlinekit.training import Goal, UniformSampler, Windows
from offlinekit.training.batches import map_arrays


def rows(windows, name="observations"):
    return windows[:][name][..., 0].tolist()


def test_a_window_repeats_an_episodes_ends_and_never_crosses_them(make):
    windows = Windows(make([3, 1]), frame_stack=2, seq_length=2, pad_mask=True)
    assert rows(windows) == [[0, 0, 1], [0, 1, 2], [1, 2, 2], [3, 3, 3]]
    assert rows(windows, "pad_mask") == [[0, 1, 1], [1, 1, 1], [1, 1, 0], [0, 1, 0]]
    assert rows(windows, "actions") == windows[:]["rewards"].tolist() == rows(windows)


@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    stack=st.integers(1, 4),
    length=st.integers(1, 4),
    pads=st.tuples(st.booleans(), st.booleans()),
    allowed=st.sets(st.integers(0, 23), min_size=8),
    cache=st.sampled_from(["all", "none"]),
)
@pytest.mark.warns("episodes-give-no-window")
def test_windows_match_a_plain_loop(make, lengths, stack, length, pads, allowed, cache):
    expected, following = [], []
    for first, stop in zip(np.cumsum(lengths) - lengths, np.cumsum(lengths), strict=True):
        for row in sorted(allowed & set(range(first, stop))):
            wanted = range(row - stack + 1, row + length)
            if (pads[0] or wanted[0] >= first) and (pads[1] or wanted[-1] < stop):
                expected.append([min(max(each, first), stop - 1) for each in wanted])
                following.append([min(each + 1, stop - 0.5) for each in expected[-1]])

    def build():
        return Windows(
            make(lengths, step_masks={"on": list(allowed)}),
            frame_stack=stack,
            seq_length=length,
            pad_frame_stack=pads[0],
            pad_seq_length=pads[1],
            step_mask="on",
            next_observations=True,
            cache=cache,
        )

    if expected:
        windows = build()
        assert (rows(windows), rows(windows, "next_observations")) == (expected, following)
    else:
        with pytest.raises(DataError, match=r"a window needs|leaves no step"):
            build()


@pytest.mark.warns("episodes-give-no-window")
def test_episodes_too_short_for_an_unpadded_window_are_reported(make, caplog):
    windows = Windows(make([2, 3, 1]), seq_length=3, pad_seq_length=False)
    assert rows(windows) == [[2, 3, 4]]
    assert "no window comes from 2 episodes of fewer than 3 steps" in caplog.text


def test_an_unknown_successor_repeats_the_row_and_says_so(make):
    windows = Windows(make([2, 2], finals=False), seq_length=2, next_observations=True, goal=True)
    assert rows(windows, "next_observations") == [[1, 1], [1, 1], [3, 3], [3, 3]]
    assert windows[:]["has_next"].tolist() == [[1, 0], [0, 0], [1, 0], [0, 0]]
    assert rows(windows, "goal") == [1, 1, 3, 3]


def test_the_goal_is_the_true_last_observation_even_without_padding(make):
    windows = Windows(make([4, 3]), seq_length=3, pad_seq_length=False, goal=True)
    assert rows(windows, "goal") == [3.5, 3.5, 6.5]


def test_self_loops_are_steps_unless_left_out_and_are_never_the_goal(make):
    absorbed = offlinekit.absorb(make([2, 1], terminated=[0]))
    windows = Windows(absorbed, seq_length=2, goal=True)
    assert windows[:]["absorbing"].tolist() == [[0, 0], [0, 1], [1, 1], [0, 0]]
    assert windows[:]["goal"].tolist() == [[1, 0], [1, 0], [1, 0], [2.5, 0]]
    real = Windows(absorbed, seq_length=2, self_loops=False, next_observations=True)
    assert rows(real) == [[0, 1], [1, 1], [2, 2]]
    assert real[1]["next_observations"].tolist() == [[0, 1], [0, 1]]


def test_missing_rewards_are_absent_or_an_error_and_never_zeros(make):
    path = make([2], arrays={"rewards": None})
    assert "rewards" not in Windows(path)[0]
    with pytest.raises(DataError, match="no field matches 'rewards'"):
        Windows(path, fields=["rewards"])


def test_nested_scalar_and_image_observations(robot):
    window = Windows(robot, seq_length=2, scale_images=True, next_observations=True)[4]
    arm, camera = window["observations"]["arm"], window["observations"]["camera"]
    assert arm["joints"].tolist() == [[4, 40], [5, 50]]
    assert_allclose(arm["width"], [[0.4], [0.5]])
    assert (camera.shape, camera.dtype) == ((2, 8, 8, 3), np.float32)
    assert_allclose(camera[:, 0, 0, 0], [0.8, 1.0])
    assert window["next_observations"]["arm"]["joints"].tolist() == [[5, 50], [5, 50]]
    assert Windows(robot)[4]["observations"]["camera"].dtype == np.uint8


@pytest.mark.parametrize("keys", ["arm/joints", ["observations/arm/joints"], ["*/j*"]])
def test_a_key_is_a_path_or_glob_with_or_without_its_root(robot, keys):
    assert_equal(
        Windows(robot, observations=keys)[1]["observations"], {"arm": {"joints": [[1, 10]]}}
    )


def test_actions_are_joined_in_the_order_given_each_with_its_own_normalization(robot):
    assert Windows(robot, actions=["move", "grip"])[1]["actions"].tolist() == [[1, -1, 102]]
    assert Windows(robot, actions=["grip", "move"])[1]["actions"].tolist() == [[102, 1, -1]]
    methods = {"actions/grip": "min-max", "actions/move": "standard"}
    windows = Windows(robot, actions=["grip", "move"], mask="first", normalize=methods)
    # Over rows 0 to 2, `move` has mean 1 and -1, and std sqrt(2/3).
    z = 1.5**0.5
    expected = [[-0.999999, -z, z], [0, 0, 0], [0.999999, z, -z]]
    assert_allclose(windows.trajectory(0)["actions"], expected, rtol=2e-7)


def test_validation_windows_can_use_the_statistics_of_the_training_ones(robot):
    options = {"actions": "grip", "normalize": {"actions": "min-max"}}
    train = Windows(robot, mask="first", **options)
    valid = Windows(robot, mask="second", stats=train.stats, **options)
    assert_allclose(rows(valid, "actions"), [[2], [3], [4]], rtol=1e-5)


def test_trajectories_are_numbered_within_the_mask_and_not_padded(make):
    windows = Windows(make([2, 3, 1], masks={"some": [0, 1, 1]}), mask="some", frame_stack=4)
    assert windows.episodes == 2
    assert windows.trajectory(0)["rewards"].tolist() == [2, 3, 4]
    assert windows.trajectory(-1)["observations"].tolist() == [[5]]
    with pytest.raises(IndexError):
        windows.trajectory(2)


def test_every_way_of_indexing_agrees(robot):
    windows = Windows(robot, frame_stack=2, next_observations=True, goal=True, pad_mask=True)
    batch = windows[[5, 0, 5]]
    for place, index in enumerate([-1, 0, np.int64(5)]):
        assert_equal(windows[index], map_arrays(lambda values, at=place: values[at], batch))
    assert_equal(list(windows.__getitems__([5, 0])), [windows[5], windows[0]])
    assert_equal(windows[(5, 0, 5)], batch)
    assert len(list(windows)) == len(windows) == 6
    assert windows[[]]["actions"].shape == (0, 2, 3)


@pytest.mark.parametrize("cache", ["all", "low_dim", "none", None])
def test_writing_into_a_batch_changes_no_other(robot, cache):
    options = {"seq_length": 2, "next_observations": True, "goal": True}
    windows = Windows(robot, cache=cache, **options)
    map_arrays(lambda values: values.fill(1), windows[:])
    assert_equal(windows[:], Windows(robot, cache="all", **options)[:])


def test_the_index_does_not_grow_with_the_steps(make):
    sizes = [len(pickle.dumps(Windows(make([n, n]), seq_length=3))) for n in (300, 30_000)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.05)


def test_text_comes_only_when_named(make):
    said = np.array(["up", "é"], object)
    path = make([2], arrays={"observations/x": np.zeros((2, 1)), "observations/said": said})
    assert list(Windows(path)[0]["observations"]) == ["x"]
    item = Windows(path, observations="said", seq_length=2).__getitems__([0])[0]
    assert item["observations"] == {"said": [["up"], ["é"]]}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"seq_length": 0}, UsageError, "must be at least 1"),
        ({"frame_stack": 1.5}, UsageError, "takes a whole number"),
        ({"seq_len": 2}, UsageError, "Did you mean seq_length"),
        ({"cache": "some"}, UsageError, "Choose from all, low_dim, none"),
        ({"actions": {"grip": "min-max"}}, UsageError, "a name or a list of names"),
        ({"normalize": True}, UsageError, "normalize"),
        ({"normalize": {"actions": None}}, UsageError, "not None"),
        ({"stats": {}}, UsageError, "goes with `normalize`"),
        ({"mask": "test"}, DataError, "no episode mask 'test'. Available: first, second"),
        ({"step_mask": "first"}, DataError, "Give it as mask='first'"),
        ({"observations": ["arm/joint"]}, DataError, "Did you mean observations/arm/joints"),
        ({"seq_length": 4, "pad_seq_length": False}, DataError, "the longest episode has 3"),
    ],
)
def test_bad_options_are_refused_when_it_is_built(robot, options, error, message):
    with pytest.raises(error, match=message):
        Windows(robot, **options)


def test_droid_takes_normalization_next_observations_and_masks_as_any_dataset(real):
    dataset = offlinekit.mask(real / "droid", name="all", episodes="0:1")
    joints = "observations/robot_state/joint_positions"
    windows = Windows(
        dataset,
        observations=joints,
        actions=["cartesian_velocity", "gripper_position"],
        normalize={joints: "standard", "actions": "min-max"},
        mask="all",
        next_observations=True,
    )
    episode, raw = windows.trajectory(0), dataset[joints][:]
    seen, following = (
        episode[name]["robot_state"]["joint_positions"]
        for name in ("observations", "next_observations")
    )
    assert_allclose(seen, (raw - raw.mean(0)) / raw.std(0), atol=1e-5)
    assert_array_equal(following[:-1], seen[1:])
    assert episode["actions"].shape == (226, 7)
    assert np.abs(episode["actions"]).max() == pytest.approx(0.999999)


@pytest.mark.parametrize("cache", ["low_dim", "none"])
@pytest.mark.parametrize(
    "name", ["minari/D4RL/door/human-v2", "flat/soccer.hdf5", "flat/maze2d.hdf5"]
)
def test_real_files_give_the_rows_that_load_does(real, name, cache):
    arrays = offlinekit.load(real / name)
    indices = np.random.default_rng(0).permutation(len(arrays["has_next"]))
    batch = Windows(real / name, next_observations=True, cache=cache)[indices]
    for key in ("observations", "next_observations", "actions", "rewards", "has_next"):
        assert_array_equal(batch[key][:, 0], arrays[key][indices])


def test_decision_transformers_windows_are_padded_on_the_left(recorded):
    source, episodes = recorded
    dataset = offlinekit.derive(offlinekit.normalize(source), returns_to_go=True, timesteps=True)
    windows = Windows(
        dataset,
        seq_length=5,
        fields=["rewards", "terminals", "returns_to_go", "timesteps"],
        pad_mask=True,
        pad_side="left",
        pad_values={"*": 0, "observations": "raw-zero", "actions": -10, "terminals": 2},
    )
    states = np.concatenate([episode["observations"][:-1] for episode in episodes])
    starts = [(episode, t) for episode in episodes for t in range(len(episode["rewards"]))]
    for window, (episode, t) in zip(windows, starts, strict=True):
        steps = np.arange(t, min(t + 5, len(episode["rewards"])))

        def padded(values, fill, missing=5 - len(steps)):  # noqa: B008
            return np.concatenate([np.full((missing, *values.shape[1:]), fill), values])

        seen = padded(episode["observations"][steps], 0)
        expected = {
            "observations": (seen - states.mean(axis=0)) / states.std(axis=0),
            "actions": padded(episode["actions"][steps], -10),
            "rewards": padded(episode["rewards"][steps], 0),
            "terminals": padded(episode["terminals"][steps], 2),
            "returns_to_go": padded(episode["rewards"][::-1].cumsum()[::-1][steps], 0),
            "timesteps": padded(steps, 0),
            "pad_mask": padded(np.ones((len(steps), 1)), 0),
        }
        assert window.keys() == expected.keys()
        for name, values in expected.items():
            assert_allclose(window[name], values, 1e-5, 1e-5, err_msg=name)


def test_diffusers_windows_run_on_into_scaled_zeros(recorded):
    source, episodes = recorded
    dataset = offlinekit.normalize(source, field={"actions": "standard"})
    starts = "step < length - 1 and step < 12 - 4"
    windows = Windows(dataset, seq_length=4, pad_values="raw-zero", where_step=starts)
    actions = np.concatenate([episode["actions"] for episode in episodes])
    expected = []
    for episode in episodes:
        length = len(episode["actions"])
        stored = np.pad(episode["actions"], ((0, 12 - length), (0, 0)))
        stored = (stored - actions.mean(axis=0)) / actions.std(axis=0)
        expected += [stored[start : start + 4] for start in range(min(length - 1, 12 - 4))]
    assert_allclose(windows[:]["actions"], expected, 1e-5, 1e-5)


def test_each_member_of_a_group_has_its_own_padding(robot):
    values = {"observations": 0, "observations/camera": "repeat", "actions/grip": np.nan}
    options = {"actions": ["move", "grip"], "next_observations": True, "pad_values": values}
    window = Windows(robot, frame_stack=2, **options)[3]
    assert_equal(window["actions"], [[3, -3, np.nan], [3, -3, 106]])
    assert window["next_observations"]["arm"]["joints"].tolist() == [[0, 0], [4, 40]]
    assert window["observations"]["camera"][:, 0, 0, 0].tolist() == [153, 153]
    assert window["has_next"].tolist() == [False, True]


def test_left_padding_gathers_what_both_ends_lack(make):
    windows = Windows(make([3]), frame_stack=2, seq_length=3, pad_side="left", pad_values=-1)
    assert rows(windows) == [[-1, 0, 1, 2], [-1, 0, 1, 2], [-1, -1, 1, 2]]
    assert rows(Windows(make([3]), seq_length=2, pad_side="left")) == [[0, 1], [1, 2], [2, 2]]


def test_a_raw_zero_is_not_absorbing(make):
    absorbed = offlinekit.absorb(offlinekit.normalize(make([2])))
    window = Windows(absorbed, seq_length=2, pad_values="raw-zero")[1]
    assert window["observations"].tolist() == [[1, 0], [-1, 0]]


@pytest.mark.parametrize("cut", [{"stride": 2}, {"stride": 3}, {"first": 4}])
@pytest.mark.warns("mostly-single-steps")
def test_no_piece_of_an_episode_has_the_absorbing_state_as_its_goal(make, cut):
    pieces = offlinekit.select(offlinekit.absorb(make([4], terminated=[0])), **cut)
    assert not Windows(pieces, goal=True)[:]["goal"][:, -1].any()


def test_statistics_are_those_of_the_steps_of_the_mask(make):
    path = make([6], step_masks={"on": [0, 4]})
    windows = Windows(path, step_mask="on", normalize={"actions": "standard"})
    assert rows(windows, "actions") == [[-1], [1]]
    assert (
        windows.stats["fields"]["actions"] == offlinekit.stats(path, mask="on")["fields"]["actions"]
    )


@pytest.mark.warns("episodes-give-no-window")
def test_each_field_has_its_own_steps_and_pad_mask(recorded):
    source, episodes = recorded
    offsets = {"observations": [-3, 0], "actions": range(-1, 4)}
    windows = Windows(source, offsets=offsets)
    starts = [(episode, t) for episode in episodes for t in range(len(episode["rewards"]))]
    for window, (episode, t) in zip(windows, starts, strict=True):
        length = len(episode["rewards"])
        assert window["rewards"] == episode["rewards"][t]
        for name, steps in offsets.items():
            wanted = t + np.array(steps)
            assert_equal(window[name], episode[name][wanted.clip(0, length - 1)])
            assert_equal(window["pad_masks"][name], (wanted >= 0) & (wanted < length))
    unpadded = Windows(source, offsets=offsets, pad_frame_stack=False, pad_seq_length=False)
    assert len(unpadded) == (7 - 6) + (12 - 6)


def test_offsets_read_only_the_frames_that_they_name(robot):
    class Counted(ArrayField):
        def take(self, rows):
            taken.extend(rows.tolist())
            return super().take(rows)

    dataset, taken = offlinekit.open(robot), []
    camera = {"observations/camera": Counted(dataset["observations/camera"][:])}
    offsets = {"observations": [-1, 0], "observations/camera": [0], "actions": range(16)}
    windows = Windows(dataset.with_rows(camera), offsets=offsets)
    window = windows[4]
    assert taken == [4]
    assert window["observations"]["arm"]["joints"].tolist() == [[3, 30], [4, 40]]
    assert window["actions"].shape == (16, 3)


def test_offsets_go_with_pad_values_next_observations_and_goal_rewards(make):
    options = {"offsets": {"actions": [0, 1]}, "pad_values": -1, "next_observations": True}
    windows = Windows(make([2]), **options)
    assert windows[1]["actions"].tolist() == [[1], [-1]]
    assert (windows[1]["next_observations"].tolist(), windows[1]["has_next"]) == ([1.5], True)
    batch = UniformSampler(windows, 20, goals={"g": Goal(rewards=(0, 1))}).sample()
    assert_equal(batch["rewards"], batch["indices"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"offsets": {"actions": [0.1]}}, UsageError, "whole numbers of steps"),
        ({"offsets": {"actions": 16}}, UsageError, "whole numbers of steps"),
        ({"offsets": {"action": [0]}}, DataError, "no field matches 'action'"),
        ({"offsets": {"actions/grip": [0]}}, UsageError, "joined into one array"),
        ({"offsets": {"*/camera": [0]}, "next_observations": True}, UsageError, "has_next"),
        ({"offsets": {"actions": [0]}, "seq_length": 2}, UsageError, "Leave out frame_stack"),
        ({"pad_values": "zero"}, UsageError, "takes a number"),
        ({"columns": "langauge"}, DataError, "no episode column"),
    ],
)
def test_bad_offsets_and_padding_are_refused(robot, options, error, message):
    with pytest.raises(error, match=message):
        Windows(robot, **options)


def test_a_raw_zero_is_refused_where_each_source_has_its_own_normalization(make):
    options = {"per_source": True, "normalize": {"actions": "standard"}, "seq_length": 2}
    with pytest.raises(DataError, match="no one value"):
        Windows([make([2]), make([5])], pad_values="raw-zero", **options)
