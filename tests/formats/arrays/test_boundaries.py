import numpy as np
import pytest

import offlinekit
from tests.support.data import counting, flags, read_hdf5, rollouts, set_rows
from tests.support.rules import assert_canonical


def test_stored_next_states_are_used_at_terminals_and_no_row_is_lost(flat):
    stored = np.array([[1], [10], [3], [30]], np.float32)
    loaded = offlinekit.load(flat(counting(4, [1, 3], next_observations=stored)))
    np.testing.assert_array_equal(loaded["next_observations"], stored)
    assert loaded["has_next"].all()


def test_a_timeout_is_no_terminal_and_nothing_links_across_it(flat):
    loaded = offlinekit.load(flat(counting(6, timeouts=[2])))
    assert set_rows(loaded["timeouts"]) == [2, 5] and not loaded["terminals"].any()
    assert loaded["next_observations"].ravel().tolist() == [1, 2, 2, 4, 5, 5]
    assert set_rows(~loaded["has_next"]) == [2, 5]


def test_runs_of_terminals_with_no_reset_do_not_cut(flat):
    path = flat(counting(10, [4, 5, 6], [9]))
    dataset = offlinekit.open(path)
    assert dataset.lengths.tolist() == [10] and set_rows(dataset["terminals"]) == [4, 5, 6]
    assert offlinekit.select(dataset, stop_at_success=True).lengths.tolist() == [5]
    assert offlinekit.open(path, boundaries="flags").lengths.tolist() == [5, 1, 1, 3]


@pytest.mark.parametrize("stored", [True, False])
def test_one_step_episodes_are_not_taken_for_such_runs(flat, stored):
    lengths = [40, 1, 1, 1, 30]
    arrays = rollouts(lengths, [True, True, True, True, False], next_observations=stored)
    assert offlinekit.open(flat(arrays)).lengths.tolist() == lengths


def test_a_jump_that_the_timeouts_miss_can_be_the_cut(flat):
    arrays = counting(10, timeouts=[2])
    arrays["observations"] = np.arange(10)[:, None] * np.float32([0.1, 0.1])
    arrays["observations"][4:] += 20
    for options in ({}, {"jump_distance": 5}):
        dataset = offlinekit.open(flat(arrays), boundaries="jumps", **options)
        assert dataset.lengths.tolist() == [4, 6] and dataset.columns["end"].tolist() == [2, 1]
        assert set_rows(dataset["timeouts"]) == [3, 9]


def test_the_step_limit_cuts_between_timeouts(flat):
    dataset = offlinekit.open(flat(counting(9, timeouts=[2, 3, 8])), max_episode_steps=2)
    assert dataset.lengths.tolist() == [2, 1, 1, 2, 2, 1] and not dataset["terminals"][:].any()


def test_a_flag_inside_a_continuous_demo_is_believed(flat):
    arrays = rollouts([300], [False], next_observations=False)
    path = flat(arrays | {"timeouts": flags(300, [199, 299])})
    assert offlinekit.open(path).lengths.tolist() == [200, 100]
    assert offlinekit.open(path, boundaries="jumps").lengths.tolist() == [300]


@pytest.mark.parametrize("stored", [True, False])
def test_true_resets_are_not_warned_of(flat, caplog, stored):
    offlinekit.open(flat(rollouts([100, 80, 90], next_observations=stored)))
    assert caplog.text == ""


def test_the_step_limit_counts_from_the_last_cut(flat):
    dataset = offlinekit.open(flat(counting(12, [1], None)), max_episode_steps=4)
    assert dataset.lengths.tolist() == [2, 4, 4, 2]
    assert dataset.columns["end"].tolist() == [0, 3, 3, 1]


def test_next_observations_cut_only_past_the_tolerance(flat):
    arrays = counting(6, [5], observations=np.array([[0], [1], [np.nan], [3], [4e6], [5]]))
    arrays["next_observations"] = np.array([[1 + 5e-7], [np.nan], [3.00001], [4e6 + 1], [5], [6]])
    dataset = offlinekit.open(flat(arrays))
    assert dataset.lengths.tolist() == [3, 3] and dataset.columns["end"].tolist() == [2, 0]
    assert offlinekit.info(dataset)["sources"][0]["details"]["largest_next_difference"] == 1


def test_boundaries_are_found_before_fields_are_dropped(flat):
    arrays = counting(4, [3], next_observations=np.float32([[1], [9], [3], [4]]))
    assert offlinekit.open(flat(arrays), drop="next_observations").lengths.tolist() == [2, 2]
    assert offlinekit.open(flat(arrays), map={"next_observations": ""}).lengths.tolist() == [4]


def test_columns_of_rewards_and_float_flags(flat):
    clean = counting(5, [1], [3])
    odd = clean | {
        name: clean[name].astype(">f4")[:, None] for name in ("rewards", "terminals", "timeouts")
    }
    np.testing.assert_equal(offlinekit.load(flat(odd)), offlinekit.load(flat(clean)))


def test_discounts_are_not_taken_for_flags(flat):
    with pytest.raises(offlinekit.DataError, match=r"terminals holds 0.5; a flag must be 0 or 1"):
        offlinekit.open(flat(counting(2) | {"terminals": [0.5, 0]}))


def test_arrays_are_per_step_or_not_by_their_path(flat):
    extra = {"metadata/weights": np.ones((4, 2)), "goal": np.ones((4, 2)), "version": 3}
    dataset = offlinekit.open(flat(counting(4, [3]) | extra | {"infos": np.arange(4)}))
    assert sorted(dataset.metadata) == ["version", "weights"]
    assert sorted(dataset.paths("infos")) == ["infos/goal", "infos/infos"]


@pytest.mark.parametrize(
    ("name", "steps", "ends"),
    [
        ("maze2d.hdf5", 10_000, [136, 1]),
        ("soccer.hdf5", 20_000, [10, 1, 9]),
        ("fetch-push.hdf5", 150, [3]),
        ("d3rlpy-cartpole.h5", 99_866, [1582]),
    ],
)
def test_real_flat_files(real, run, name, steps, ends):
    run("convert", real / "flat" / name, "-o", "out.hdf5")
    written, source = assert_canonical("out.hdf5"), read_hdf5(real / "flat" / name)
    assert written["episodes/length"].sum() == steps
    assert np.bincount(written["episodes/end"]).tolist() == ends
    loaded = offlinekit.load("out.hdf5")
    if name == "fetch-push.hdf5":  # Fetch has only a time limit.
        source["timeouts"] = source.pop("terminals")
    for key in source.keys() - {"episode_terminals", "version", "discrete_action"}:
        np.testing.assert_array_equal(loaded[key], source[key])
    if length := {"soccer.hdf5": 1000, "fetch-push.hdf5": 50}.get(name):
        assert set(written["episodes/length"]) == {length}


def test_the_real_empty_file(real, run):
    assert (
        "empty.hdf5: the file has no steps"
        in run("convert", real / "flat/empty.hdf5", "-o", "x", status=1).stderr
    )


def test_short_games_whose_resets_look_like_steps(flat):
    import gymnasium

    env, rows, lengths = gymnasium.make("Blackjack-v1", max_episode_steps=3), [], []
    env.action_space.seed(0)
    for seed in range(300):
        (state, _), ended, first = env.reset(seed=seed), False, len(rows)
        while not ended:
            following, _, terminal, timeout, _ = env.step(env.action_space.sample())
            rows.append((state, terminal, timeout))
            state, ended = following, terminal or timeout
        lengths.append(len(rows) - first)
    arrays = dict(
        zip(("observations", "terminals", "timeouts"), zip(*rows, strict=True), strict=True)
    )
    assert offlinekit.open(flat(arrays)).lengths.tolist() == lengths


def test_runs_of_terminals_with_no_sign_either_way_are_refused(flat):
    path = flat(counting(12, [3, 4, 5], [11], observations=np.zeros((12, 8, 8, 3), np.uint8)))
    with pytest.raises(offlinekit.DataError, match="terminals come in runs"):
        offlinekit.open(path)
    assert offlinekit.open(path, boundaries="timeouts").episodes == 1
    assert offlinekit.open(path, boundaries="flags").episodes == 4


def test_flags_that_miss_the_resets_are_refused(flat):
    arrays = rollouts([100] * 4, [False] * 4, next_observations=False)
    path = flat(arrays | {"timeouts": flags(400, [90, 190, 290, 399])})
    with pytest.raises(offlinekit.DataError, match="jumps after row 99"):
        offlinekit.open(path)
    assert offlinekit.open(path, boundaries="jumps", jump_distance=1).episodes == 4
    assert offlinekit.open(path, boundaries="flags").lengths.tolist() == [91, 100, 100, 109]
    stated = flat(arrays | {"timeouts": flags(400, []), "episode_ends": [91, 191, 291, 400]})
    assert offlinekit.open(stated).lengths.tolist() == [91, 100, 100, 109]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, [0, 1, 0, 1]) for name in ("dones", "Done", "d", "is_last", "dones_float")),
        ("not_done", [1, 0, 1, 0]),
    ],
)
def test_unused_flags_that_know_of_more_ends_are_refused(flat, name, values):
    path = flat(counting(4, **{name: values}))
    with pytest.raises(offlinekit.DataError, match=f'"episode_terminals": "{name}"'):
        offlinekit.open(path)
    assert offlinekit.open(path, map=f"episode_terminals={name}").lengths.tolist() == [2, 2]
    assert offlinekit.open(path, boundaries="flags").lengths.tolist() == [4]


@pytest.mark.parametrize(
    "extra", [{"d": [0.5, 1, 0, 2]}, {"is_last": [0, 0, 0, 1]}, {"not_done": [1, 1, 1, 0]}]
)
def test_arrays_that_know_of_no_more_ends_change_nothing(flat, extra):
    assert offlinekit.open(flat(counting(4, **extra))).episodes == 1


def test_a_mapped_observation_does_not_keep_the_old_ones_successors(flat):
    arrays = {"observations/x": [0.0, 1], "next_observations/x": [1.0, 2], "feature": [7.0, 8]}
    dataset = offlinekit.open(flat(arrays | {"terminals": [0, 1]}), map="observations/x=feature")
    assert dataset.lengths.tolist() == [2] and not dataset.finals


def test_limit_keeps_the_columns_of_the_first_episodes(flat):
    path = flat(counting(5, episode_ends=[1, 3, 5], success=[True, False, True]))
    assert offlinekit.open(path, limit=2).columns["success"].tolist() == [True, False]
