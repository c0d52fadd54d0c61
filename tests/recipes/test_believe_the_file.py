"""Recipes give a file's own transitions, raw or converted, and D4RL's rule only to D4RL's data."""

import h5py
import numpy as np
import pytest

import offlinekit as ok
from offlinekit.training import Normalizer
from tests.support.data import GOLDEN, read_hdf5, rollouts, write_hdf5
from tests.support.meanings import D4RL_MARK

# Each offline RL recipe, with any settings that small files need.
RECIPES = {
    "optidice": {"absorb.inner-terminals": "stop"},
    "td3-bc": {},
    "iql": {},
    "corl-iql": {},
    "rebrac": {},
    "cal-ql": {},
    "rlpd": {},
    "percent-bc": {"percent": 50},
    "decision-transformer": {},
    "diffuser": {},
    "ogbench": {},
}
# The real files that have rewards and vectors as observations.
FILES = [
    "flat/maze2d.hdf5",
    "flat/soccer.hdf5",
    "flat/fetch-push.hdf5",
    "flat/d3rlpy-cartpole.h5",
    "minari/D4RL/door/human-v2",
    "npz/imitation-cartpole.npz",
    "pickles/imitation-pendulum.pkl",
    "pickles/tianshou-pendulum.pkl",
    "torch/reacher-buffer.pth",
    "torch/cartpole-old-format.pth",
]


def prepared(recipe, data, folder, **settings):
    ok.run(recipe, folder, {"data": data, **RECIPES.get(recipe, {}), **settings})
    return ok.open(folder / "dataset.hdf5")


def assert_only_holds(result, source):
    """Each episode says where it came from, so each transition can be looked up there."""
    theirs, ours = ok.load(source), ok.load(result)
    firsts = source.first_rows[result.columns["source_episode"]] + result.columns["first_step"]
    rows = np.arange(result.steps) + np.repeat(firsts - result.first_rows, result.lengths)
    is_loop = ours.get("absorbing", np.zeros(result.steps, bool))
    leads_to_loop = np.roll(is_loop, -1)
    replayed = Normalizer.from_file(result, raw=True).observation
    real = np.flatnonzero(~is_loop)
    np.testing.assert_allclose(
        ours["observations"][real], replayed(theirs["observations"][rows[real]]), 1e-4, 1e-4
    )
    known = np.flatnonzero(~is_loop & ~leads_to_loop & ours["has_next"])
    assert theirs["has_next"][rows[known]].all()
    np.testing.assert_allclose(
        ours["next_observations"][known],
        replayed(theirs["next_observations"][rows[known]]),
        1e-4,
        1e-4,
    )


@pytest.mark.parametrize("name", FILES)
def test_each_recipe_gives_a_real_files_own_transitions_raw_and_converted(real, tmp_path, name):
    if name.endswith(".pth"):
        pytest.importorskip("torch")
    ok.convert(real / name, converted := tmp_path / "converted.hdf5")
    source = ok.open(converted)
    for recipe in RECIPES:
        of_raw = prepared(recipe, real / name, tmp_path / recipe / "raw")
        of_converted = prepared(recipe, converted, tmp_path / recipe / "converted")
        np.testing.assert_equal(ok.load(of_raw), ok.load(of_converted), recipe)
        assert_only_holds(of_raw, source)


def test_resets_that_only_next_observations_show_are_believed(real, tmp_path):
    result = prepared("iql", real / "flat/soccer.hdf5", tmp_path)
    assert result.lengths.tolist() == [1000] * 20


@pytest.mark.parametrize("mark", [{}, D4RL_MARK])
def test_shuffled_transitions_keep_their_next_observations(tmp_path, mark):
    order = np.random.default_rng(0).permutation(150)
    arrays = {name: rows[order] for name, rows in rollouts([40, 60, 50]).items()}
    path = write_hdf5(tmp_path / "shuffled.hdf5", arrays | mark)
    prepared("iql", path, tmp_path / "out", scale_rewards=False)
    with h5py.File(tmp_path / "out/dataset.hdf5") as file:
        assert (file["next_observations"][:] == arrays["next_observations"]).all()
    with pytest.raises(ok.DataError, match=r"(?s)independent transitions.*scale_rewards"):
        prepared("iql", path, tmp_path / "out")


def test_dice_is_refused_where_no_episode_is_known_to_start(tmp_path):
    order = np.random.default_rng(0).permutation(150)
    arrays = {name: rows[order] for name, rows in rollouts([40, 60, 50]).items()}
    path = write_hdf5(tmp_path / "shuffled.hdf5", arrays)
    mixed = {"expert": path, "offline": path, "expert_episodes": "all"}
    for recipe, parameters in (("optidice", {"data": path}), ("smodice", mixed)):
        with pytest.raises(ok.DataError, match="DICE needs states at which episodes start"):
            ok.run(recipe, tmp_path / "out", parameters)
    assert not (tmp_path / "out/dataset.hdf5").exists()


def test_a_d4rl_dataset_and_its_conversion_give_the_papers_rows(tmp_path):
    raw = read_hdf5(GOLDEN / "offline.hdf5")
    ok.convert(GOLDEN / "offline.hdf5", converted := tmp_path / "converted.hdf5")
    results = [
        prepared("rlpd", each, tmp_path / each.stem)
        for each in (GOLDEN / "offline.hdf5", converted)
    ]
    assert results[0].steps == (~raw["timeouts"][:-1]).sum()
    np.testing.assert_equal(*map(ok.load, results))


@pytest.mark.parametrize(("failure", "success"), [(0, 1), (-1, 0)])
def test_cal_ql_takes_the_lower_of_two_rewards_for_failure(tmp_path, failure, success):
    rewards = np.float32([failure, success, failure, failure])
    data = ok.from_arrays(rollouts([2, 2]) | {"rewards": rewards})
    result = prepared("cal-ql", data, tmp_path, sparse=True, discount=0.5)
    expected = [failure + success / 2, success, 2 * failure, 2 * failure]
    np.testing.assert_allclose(result["returns_to_go"][:], expected)


def test_dense_rewards_are_refused_where_sparse_ones_are_assumed(tmp_path):
    with pytest.raises(ok.DataError, match="does not hold"):
        prepared("cal-ql", GOLDEN / "expert.hdf5", tmp_path, sparse=True)
