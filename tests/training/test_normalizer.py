import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import offlinekit
from offlinekit import DataError
from offlinekit.fields.nesting import nest
from offlinekit.training import Normalizer, Transitions, normalized_score
from offlinekit.training.batches import map_arrays
from tests.support.data import rollouts

RAW = rollouts([20, 30], terminated=[False, False])


@pytest.fixture
def prepared(flat, tmp_path):
    """Clipped, scaled, normalized and absorbed."""
    edited = offlinekit.edit(flat(RAW), clip={"observations": "4"}, scale={"actions": "3"})
    methods = {"observations": "standard", "actions": "min-max", "rewards": "standard"}
    absorbed = offlinekit.absorb(offlinekit.normalize(edited, field=methods, eps=1e-3))
    offlinekit.save(absorbed, tmp_path / "prepared.hdf5")
    return tmp_path / "prepared.hdf5"


def test_raw_values_become_exactly_the_files(prepared):
    normalizer, stored = Normalizer.from_file(prepared), offlinekit.load(prepared)
    assert_equal(normalizer.observation(RAW["observations"]), stored["observations"])
    assert_equal(normalizer.reward(RAW["rewards"]), stored["rewards"])
    assert_allclose(normalizer.action(stored["actions"]), RAW["actions"], atol=1e-6)


def test_one_value_or_any_batch_in_the_files_dtype(prepared):
    normalizer, stored = Normalizer.from_file(prepared), offlinekit.load(prepared)["observations"]
    single = normalizer.observation(RAW["observations"][7].tolist())
    assert (single.shape, single.dtype) == ((4,), np.float32)
    assert_allclose(single, stored[7], atol=1e-6)
    stacked = normalizer.observation(RAW["observations"].reshape(5, 10, 3))
    assert_equal(stacked, stored.reshape(5, 10, 4))


def test_it_outlives_the_file(prepared):
    pickled, stored = pickle.dumps(Normalizer.from_file(prepared)), offlinekit.load(prepared)
    prepared.unlink()
    assert_equal(pickle.loads(pickled).observation(RAW["observations"]), stored["observations"])


def test_an_observation_that_already_has_the_indicator_is_refused(prepared):
    with pytest.raises(DataError, match=r"rows of shape \(3,\), but was given \(4,\)"):
        Normalizer.from_file(prepared).observation(np.zeros(4))


def test_a_discrete_action_stays_an_integer(make):
    action = Normalizer.from_file(make([2], arrays={"actions": np.array([0, 1])})).action(1)
    assert isinstance(action, np.integer)
    assert action == 1


def test_dict_observations_come_out_as_in_the_batches(robot):
    methods = {"observations": "standard"}
    data = Transitions(offlinekit.normalize(robot), normalize=methods, scale_images=True)
    arrays = offlinekit.load(robot, fields="observations")
    live = nest({path: values[[0, 1, 3, 4]] for path, values in arrays.items()})["observations"]
    assert_equal(data.normalizer.observation(live), data[:]["observations"])
    one = map_arrays(lambda values: values[1], live) | {"unused": 1.0}
    assert_equal(data.normalizer.observation(one), data[1]["observations"])
    with pytest.raises(DataError, match="Give them unscaled"):
        data.normalizer.observation(one | {"camera": one["camera"] / 255})


def test_members_may_be_given_by_path_and_none_may_be_missing(robot):
    dataset = offlinekit.edit(robot, scale={"observations/arm/width": "2"})
    normalizer = Normalizer.from_file(dataset, observations="arm/width")
    assert_equal(normalizer.observation({"arm/width": 3.0}), {"arm": {"width": [6.0]}})
    with pytest.raises(DataError, match=r"takes observations/arm/width.*a dict of widht"):
        normalizer.observation({"arm": {"widht": 3.0}})
    with pytest.raises(DataError, match="no dict"):
        normalizer.observation(np.zeros(1))


def test_a_tuple_observation(make):
    arrays = {f"observations/_index_{place}": np.array([[0.0], [2.0]]) for place in (0, 1)}
    normalizer = Normalizer.from_file(offlinekit.normalize(make([2], arrays=arrays)))
    assert_equal(normalizer.observation(([0.0], [3.0])), {"_index_0": [-1], "_index_1": [2]})


def test_joined_actions_are_mapped_back_part_by_part(robot):
    methods = {"actions/grip": "min-max", "actions/move": "standard"}
    data = Transitions(robot, actions=["move", "grip"], normalize=methods)
    normalizer, action = data.normalizer, data[1]["actions"]
    assert_allclose(normalizer.action(action), [1, -1, 102], rtol=1e-6)
    assert_allclose(normalizer.action(data[:]["actions"])[:, 2], [100, 102, 106, 108])
    parts = normalizer.action(normalizer.split_action(action))
    assert_allclose(parts["move"], [1, -1], rtol=1e-6)
    assert (parts["grip"].shape, parts["grip"]) == ((), 102)
    with pytest.raises(DataError, match="join to 3 columns"):
        normalizer.action([0.0, 0.0])


def test_actions_joined_by_edit_after_normalizing_are_mapped_back(robot):
    normalized = offlinekit.normalize(robot, field={"actions/grip": "min-max"})
    joined = offlinekit.edit(normalized, join={"actions": "actions/move,actions/grip"})
    assert_allclose(
        Normalizer.from_file(joined, raw=False).action(joined["actions"][1]), [1, -1, 102]
    )


@pytest.mark.parametrize("name", ["a.hdf5", "a.npz"])
def test_a_dice_export_records_what_was_done(prepared, tmp_path, name):
    offlinekit.export(prepared, tmp_path / name, to="dice")
    replayed = Normalizer.from_file(tmp_path / name).observation(RAW["observations"])
    assert_equal(replayed, offlinekit.load(prepared)["observations"])


def test_a_file_with_no_record_does_not_pass_as_raw_data(flat):
    with pytest.raises(DataError, match="give the file that it was made from"):
        Normalizer.from_file(flat(RAW))


def test_an_export_replays_what_was_done_before_it(flat, tmp_path):
    ready = offlinekit.normalize(flat(RAW))
    offlinekit.export(ready, tmp_path / "a.h5", to="d4rl")
    replayed = Normalizer.from_file(tmp_path / "a.h5").observation(RAW["observations"])
    assert_equal(replayed, ready["observations"][:])


@pytest.mark.parametrize(("scale", "shift"), [(0, 1), (0.3, -0.7), (-10, 5)])
def test_scaled_rewards_are_replayed_to_the_last_bit(episodes, tmp_path, scale, shift):
    rewards = np.random.default_rng(0).normal(size=50)
    options = {"scale": {"rewards": scale}, "shift": {"rewards": shift}}
    offlinekit.save(offlinekit.edit(episodes([50], rewards=rewards), **options), tmp_path / "a.h5")
    replayed = Normalizer.from_file(tmp_path / "a.h5").reward(rewards)
    assert_equal(replayed, rewards * scale + shift)
    assert_equal(replayed, offlinekit.load(tmp_path / "a.h5")["rewards"])


def test_clipped_integers_stay_integers(episodes):
    dataset = offlinekit.edit(episodes([2], observations=[[1], [9]]), clip="observations=0:5")
    replayed = Normalizer.from_file(dataset).observation(np.array([9]))
    np.testing.assert_array_equal(replayed, dataset["observations"][1], strict=True)


def scored(path, low, high):
    dataset = offlinekit.open(path)
    source = replace(dataset.manifest.sources[0], ref_min_score=low, ref_max_score=high)
    return replace(dataset, manifest=replace(dataset.manifest, sources=(source,)))


def test_the_references_score_0_and_100_whatever_was_done_to_the_rewards(make, tmp_path):
    mixture = offlinekit.mix(make([2]), scored(make([2]), -20.0, 180.0))
    offlinekit.save(
        offlinekit.normalize(mixture, field={"rewards": "standard"}), tmp_path / "s.hdf5"
    )
    assert normalized_score(tmp_path / "s.hdf5", [-20, 180, 280]).tolist() == [0, 100, 150]
    assert normalized_score(tmp_path / "s.hdf5", 80) == 50.0


def test_absent_or_conflicting_references_are_refused(make):
    path = make([2])
    with pytest.raises(DataError, match="records no reference scores"):
        normalized_score(path, 1.0)
    with pytest.raises(DataError, match="different reference scores"):
        normalized_score(offlinekit.mix(scored(path, 0.0, 1.0), scored(path, 0.0, 2.0)), 1.0)


def test_a_target_return_gets_the_scale_of_the_returns_to_go(episodes):
    data = offlinekit.edit(episodes([3, 4]), scale="rewards=2")
    data = offlinekit.edit(offlinekit.derive(data, returns_to_go=True), scale="returns_to_go=0.001")
    methods = {"rewards": "return-range"}
    offline = Transitions(data, fields=["rewards", "returns_to_go"], normalize=methods)
    normalizer = pickle.loads(pickle.dumps(offline.normalizer))
    assert_allclose(normalizer.target_return([3, 18]), offline[[0, 3]]["returns_to_go"], 1e-6)
    for options in ({"shift": "rewards=1"}, {"scale": ["rewards=2", "returns_to_go=3"]}):
        with pytest.raises(DataError, match="no multiple"):
            Normalizer.from_file(offlinekit.edit(data, **options)).target_return(3)
