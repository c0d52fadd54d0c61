"""What a source states is believed, in whatever batches it comes, and none of it vanishes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

import offlinekit
from offlinekit import DataError
from tests.support.data import flags, rollouts
from tests.support.saving import (
    assert_episodes,
    joined,
    stacked,
    transitions,
    walks,
    with_next,
    without,
)

LENGTHS = [5, 7, 4, 6]
EPISODES = walks(LENGTHS)
BARE = [without(each, "terminals", "timeouts") for each in EPISODES]


def level(episode):
    """Return an episode with as many observations as actions."""
    return without(with_next(episode), "next_observations")


def padded(episode, steps, value=0):
    extra = steps - len(episode["actions"])
    return {
        name: np.concatenate([rows, np.full((extra, *rows.shape[1:]), value, rows.dtype)])
        for name, rows in episode.items()
    }


def assert_transitions(dataset, arrays):
    loaded = offlinekit.load(dataset)
    for name in ("observations", "next_observations", "actions", "rewards", "terminals"):
        assert_array_equal(loaded[name], arrays[name], err_msg=name)


@given(seed=st.integers(0, 99), damage=st.sampled_from(["shuffled", "synthetic", "corrupted"]))
def test_rows_that_do_not_follow_each_other_are_independent(seed, damage):
    rng, arrays = np.random.default_rng(seed), rollouts([150, 200, 150], seed=seed)
    if damage == "shuffled":
        order = rng.permutation(500)
        arrays["episode"] = np.repeat(range(3), [150, 200, 150])
        arrays = {name: rows[order] for name, rows in arrays.items()}
    else:
        rows = rng.random(500) < (1 if damage == "synthetic" else 0.3)
        arrays["next_observations"][rows] += rng.normal(size=(rows.sum(), 3)).astype("f4")
    dataset = offlinekit.from_arrays(arrays)
    assert dataset.is_independent and dataset.episodes == 500
    assert_transitions(dataset, arrays)
    assert offlinekit.from_arrays(arrays, limit=1).is_independent


@given(st.lists(st.integers(2, 6), min_size=1, max_size=40))
def test_short_episodes_with_no_flags_are_not(lengths):
    dataset = offlinekit.from_arrays(without(rollouts(lengths), "terminals", "timeouts"))
    assert not dataset.is_independent and dataset.lengths.tolist() == lengths


def test_independent_transitions_stay_so_in_a_file_and_have_no_returns(save, tmp_path):
    arrays = {name: rows[::-1] for name, rows in transitions(EPISODES).items()}
    offlinekit.convert(save(arrays), tmp_path / "out.hdf5")
    assert_transitions(dataset := offlinekit.open(tmp_path / "out.hdf5"), arrays)
    with pytest.raises(DataError, match="independent transitions"):
        _ = dataset.returns


def test_next_observations_that_copy_their_own_row_are_refused():
    arrays = transitions(EPISODES)
    with pytest.raises(DataError, match="its own row"):
        offlinekit.from_arrays(arrays | {"next_observations": arrays["observations"]})


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(
    ("name", "lengths", "timed_out"),
    [
        ("dones", [50, 12, 50, 31, 50], [0, 2, 4]),
        ("terminals", [33, 33, 33], [0, 1, 2]),
        ("terminals", [50, 12, 50, 31, 50], []),
        ("terminated", [50, 50, 50], []),
        ("dones", [50, 50, 12], []),
        ("dones", [30, 29, 30, 29, 28, 30], []),
        ("dones", [9, 9, 9, 9], []),
    ],
)
def test_terminals_that_a_clock_set_are_timeouts(apart, name, lengths, timed_out):
    episodes = [
        level(without(each, "terminals", "timeouts")) | {name: flags(steps, [-1])}
        for each, steps in zip(walks(lengths), lengths, strict=True)
    ]
    source = episodes if apart else joined(episodes)
    read = offlinekit.from_episodes if apart else offlinekit.from_arrays
    dataset = read(source)
    assert dataset.lengths.tolist() == lengths
    assert_array_equal(dataset["timeouts"][dataset.last_rows], flags(len(lengths), timed_out))
    assert_array_equal(dataset["terminals"][dataset.last_rows], ~flags(len(lengths), timed_out))
    assert read(source, map={"terminals": name})["terminals"][:].sum() == len(lengths)


def marked(episodes, mark):
    lengths = [len(each["actions"]) for each in episodes]
    marks = {
        "lengths": lengths,
        "episode_ends": np.cumsum(lengths),
        "episode_id": np.repeat(range(len(lengths)), lengths),
        "is_first": flags(sum(lengths), np.cumsum(lengths) - lengths),
        "timeouts": flags(sum(lengths), np.cumsum(lengths) - 1),
        "dones": flags(sum(lengths), np.cumsum(lengths) - 1),
    }
    return joined([level(each) for each in episodes]) | {mark: marks[mark]}


@pytest.mark.parametrize("first", [1, 2])
@pytest.mark.parametrize(
    "mark", ["lengths", "episode_ends", "episode_id", "is_first", "timeouts", "dones"]
)
def test_files_of_several_episodes_keep_them_and_their_instruction(save, tmp_path, mark, first):
    save(marked(BARE[:first], mark) | {"language": "push"}, "run/0.npz")
    save(marked(BARE[first:], mark) | {"language": "pull"}, "run/1.npz")
    dataset = offlinekit.open(tmp_path / "run")
    assert_episodes(dataset, BARE, known=False)
    assert dataset.columns["language"].tolist() == ["push"] * first + ["pull"] * (4 - first)
    assert not [path for path in dataset.fields if "part" in path]


def test_an_episode_may_go_on_in_the_next_file(save, tmp_path):
    steps = transitions(EPISODES)
    for number, rows in enumerate([slice(8), slice(8, None)]):
        save({name: values[rows] for name, values in steps.items()}, f"run/{number}.npz")
    assert_episodes(offlinekit.open(tmp_path / "run"), EPISODES)


@pytest.mark.parametrize("as_mask", [False, True])
@pytest.mark.parametrize("holder", ["list", "folder", "generator"])
def test_padded_batches(save, tmp_path, holder, as_mask):
    batches = []
    for part in (slice(2), slice(2, 4)):
        lengths = np.array(LENGTHS[part])
        real = np.arange(8) < lengths[:, None] if as_mask else lengths
        batches.append(stacked([padded(each, 8, 7) for each in BARE[part]]) | {"real": real})
        save(batches[-1], f"run/{part.stop}.npz")
    sources = {"list": save(batches, "a.pkl"), "folder": tmp_path / "run", "generator": batches}
    read = offlinekit.from_episodes if holder == "generator" else offlinekit.open
    assert_episodes(read(sources[holder], map={"episode_lengths": "real"}), BARE)


@pytest.mark.parametrize("as_mask", [False, True])
def test_padded_episodes_that_each_state_their_length(as_mask):
    episodes = [
        padded(each, 8, 7) | {"real": np.arange(8) < steps if as_mask else steps}
        for each, steps in zip(BARE, LENGTHS, strict=True)
    ]
    assert_episodes(offlinekit.from_episodes(episodes, map={"episode_lengths": "real"}), BARE)


@pytest.mark.parametrize("axes", [None, "steps,envs"])
@pytest.mark.parametrize("as_mask", [False, True])
@pytest.mark.parametrize("lengths", [LENGTHS, [7, 6, 5, 4], [4, 2, 3, 4]])
def test_padded_episodes_along_the_second_axis(lengths, as_mask, axes):
    episodes = [without(each, "terminals", "timeouts") for each in walks(lengths)]
    arrays = stacked([padded(level(each), max(lengths)) for each in episodes], axis=1)
    real = np.arange(max(lengths))[:, None] < lengths if as_mask else np.array(lengths)
    dataset = offlinekit.from_arrays(arrays | {"lengths": real}, axes=axes)
    assert_episodes(dataset, episodes, known=False)


def test_zeros_are_padding_unless_they_could_be_steps():
    assert_episodes(offlinekit.from_arrays(stacked([padded(each, 9) for each in BARE])), BARE)
    grid = {"obs": [[1, 2, 0, 0, 0], [1, 2, 3, 4, 5]], "acts": [[1, 1, 0, 0], [1, 1, 1, 1]]}
    grid = {name: np.array(rows) for name, rows in grid.items()}
    with pytest.raises(DataError, match="rows of zeros"):
        offlinekit.from_arrays(grid, axes="episodes,steps")
    assert offlinekit.from_arrays(grid, axes="episodes,steps", boundaries="flags").steps == 8


@pytest.mark.parametrize("has_next", [False, True])
@pytest.mark.parametrize("run", [1, 10])
def test_episodes_whose_rows_alternate(run, has_next):
    episodes = [without(each, "terminals", "timeouts") for each in walks([40, 60, 50])]
    ids = np.repeat([7, 3, 5], [40, 60, 50])
    ticks = np.concatenate([np.arange(steps) for steps in (40, 60, 50)]) // run
    arrays = transitions(episodes) if has_next else joined([level(each) for each in episodes])
    order = np.argsort(ticks, kind="stable")
    arrays = {name: rows[order] for name, rows in (arrays | {"episode": ids}).items()}
    assert_episodes(offlinekit.from_arrays(arrays), episodes, known=has_next)


def test_ids_that_later_runs_use_again_join_nothing():
    arrays = joined([level(each) for each in BARE]) | {"episode": np.repeat([0, 1, 0, 1], LENGTHS)}
    assert_episodes(offlinekit.from_arrays(arrays), BARE, known=False)


@pytest.mark.parametrize("apart", [False, True])
def test_steps_that_are_saved_newest_first(apart):
    episodes = [level(each) | {"step": np.arange(len(each["actions"]))} for each in EPISODES]
    parts = episodes if apart else [joined(episodes)]
    parts = [{name: rows[::-1] for name, rows in part.items()} for part in parts]
    dataset = offlinekit.from_episodes(parts) if apart else offlinekit.from_arrays(parts[0])
    assert_episodes(dataset, EPISODES, known=False)


@pytest.mark.parametrize(
    "read", [offlinekit.from_arrays, lambda a, **k: offlinekit.from_episodes([a], **k)]
)
def test_step_numbers_with_gaps(read):
    arrays = {"obs": np.arange(5.0), "step": [0, 1, 3, 7, 8]}
    with pytest.raises(DataError, match="step goes from 1 to 3"):
        read(arrays)
    assert read(arrays, map={"infos/step": "step"}).lengths.tolist() == [5]
    cut = read(arrays, map={"step_numbers": "step"})
    assert cut.lengths.tolist() == [2, 1, 2]
    assert cut.columns["initial"].tolist() == [True, False, False]


FRAMES = np.random.default_rng(0).integers(0, 256, (12, 16, 16, 3), np.uint8)


def save_frames(folder, frames, ending):
    folder.mkdir(parents=True)
    for number, frame in enumerate(frames):
        if ending == "npy":
            np.save(folder / f"{number}.npy", frame)
        else:
            Image.fromarray(frame).save(folder / f"{number}.png")


@pytest.mark.parametrize("ending", ["npy", "png"])
@pytest.mark.parametrize(
    ("file", "frames", "count"),
    [("data.npz", "cam", 1), ("ep{}.npz", "ep{}/cam", 2), ("ep{}/data.npz", "ep{}/cam", 2)],
)
def test_a_folder_of_frames_beside_the_arrays(save, tmp_path, ending, file, frames, count):
    for number, part in enumerate(np.split(FRAMES, count)):
        save({"obs": np.ones((len(part), 2))}, "run/" + file.format(number))
        save_frames(tmp_path / "run" / frames.format(number), part, ending)
    assert_array_equal(offlinekit.open(tmp_path / "run")["infos/cam"][:], FRAMES)


def test_a_camera_with_a_rate_of_its_own_goes_only_on_request():
    episodes = [
        each | {"cam": FRAMES[: steps // 2]} for each, steps in zip(BARE, LENGTHS, strict=True)
    ]
    with pytest.raises(DataError, match="2 frames for 5 steps"):
        offlinekit.from_episodes(episodes)
    assert_episodes(offlinekit.from_episodes(episodes, drop="infos/cam"), BARE)


def test_folders_that_are_not_numbered(save, tmp_path):
    for name, episode in zip("abcd", EPISODES, strict=True):
        save(episode, f"run/pick_{name}/data.npz")
    assert_episodes(offlinekit.open(tmp_path / "run"), EPISODES)


@pytest.mark.parametrize("stray", ["run/last.npz", "run/more/last.npz"])
def test_a_file_of_steps_is_never_passed_over(save, tmp_path, stray):
    for number, episode in enumerate(EPISODES):
        save(episode, f"run/ep{number}/data.npz")
    save(EPISODES[0], stray)
    with pytest.raises(DataError, match=r"last\.npz holds observations"):
        offlinekit.open(tmp_path / "run")


def test_files_that_are_named_as_held_out_stay_so(save, tmp_path):
    save(transitions(EPISODES[:3]), "run/train.npz")
    save(transitions(EPISODES[3:]), "run/val.npz")
    masks = offlinekit.open(tmp_path / "run").episode_masks
    assert {name: mask.tolist() for name, mask in masks.items()} == {
        "train": [True, True, True, False],
        "valid": [False, False, False, True],
    }


@given(st.integers(0, 999))
def test_a_short_noisy_log_with_no_rewards_is_believed(seed):
    arrays = {"obs": np.random.default_rng(seed).random((8, 3)), "rewards": np.zeros(8)}
    assert offlinekit.from_arrays(arrays, [4, 4]).lengths.tolist() == [4, 4]
    assert offlinekit.from_arrays(arrays | {"dones": flags(8, [3, 7])}).lengths.tolist() == [4, 4]


@pytest.mark.parametrize("place", [0, 1])
def test_next_observations_show_a_reset_in_any_item(save, place):
    episodes = [without(each, "terminals", "timeouts") for each in walks([3, 4] * 5)]
    items = [with_next(each) for each in episodes]
    items[place : place + 2] = [transitions(episodes[place : place + 2])]
    assert_episodes(offlinekit.open(save(items, "a.pkl")), episodes)
