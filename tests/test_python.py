"""offlinekit as a library: Python's own values go in, and episodes come out."""

import numpy as np
import pytest

import offlinekit
from tests.support.data import GOLDEN, counting, rows_of


def test_episodes_one_at_a_time(episodes):
    dataset = episodes([2, 3], [0])
    whole = offlinekit.load(dataset)
    np.testing.assert_equal(dataset.episode(-1), {key: rows[2:] for key, rows in whole.items()})
    assert [each["rewards"].tolist() for each in dataset.iter_episodes("rewards")] == [
        [0, 1],
        [2, 3, 4],
    ]
    assert dataset.returns.tolist() == [1, 9] == offlinekit.absorb(dataset).returns.tolist()
    dataset.episode(0)["rewards"][:] = 7
    assert dataset.episode(0)["rewards"].tolist() == [0, 1]
    with pytest.raises(IndexError, match="has 2 episodes"):
        dataset.episode(2)


@pytest.mark.parametrize("name", ["expert.hdf5", "offline.hdf5"])
def test_what_comes_out_goes_back_in(name, tmp_path):
    dataset = offlinekit.open(GOLDEN / name)
    offlinekit.save(offlinekit.load(dataset), tmp_path / "saved.hdf5")
    for again in (tmp_path / "saved.hdf5", offlinekit.from_episodes(dataset.iter_episodes())):
        assert offlinekit.open(again).lengths.tolist() == dataset.lengths.tolist()
        np.testing.assert_equal(offlinekit.load(again), offlinekit.load(dataset))


@pytest.mark.parametrize(
    "chosen",
    [
        [0, 2],
        (0, 2),
        np.array([2, 0]),
        range(0, 3, 2),
        slice(None, None, 2),
        "0,-1",
        [True, False, True],
        np.arange(3) != 1,
    ],
    ids=repr,
)
def test_ways_to_choose_episodes(episodes, chosen):
    assert rows_of(offlinekit.select(episodes([1, 2, 1]), episodes=chosen)) == [[0], [3]]


def test_booleans_must_be_one_per_episode(episodes):
    with pytest.raises(offlinekit.DataError, match="2 booleans, but there are 3 episodes"):
        offlinekit.select(episodes([1, 2, 1]), episodes=[True, False])


def test_arrays_are_attached_as_they_were_at_the_call(episodes):
    rewards = np.array([5.0, 6, 7])
    first = offlinekit.derive(
        episodes([1, 2]), attach={"rewards": rewards, "episodes/success": [1, 0]}
    )
    rewards[:] = 0
    second = offlinekit.derive(
        episodes([1, 2]), attach={"rewards": rewards, "episodes/success": [1, 0]}
    )
    assert first["rewards"][:].tolist() == [5, 6, 7] and first.columns["success"].tolist() == [1, 0]
    assert first.manifest.history[-1] != second.manifest.history[-1]


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [((1, 2), [1, 1, 2, 2]), ((None, 1), [0, 1, 1, 1]), ("2:", [2, 2, 2, 3])],
)
def test_a_range_as_a_tuple_or_as_text(episodes, bounds, expected):
    assert (
        offlinekit.edit(episodes([4]), clip={"rewards": bounds})["rewards"][:].tolist() == expected
    )


def test_diff_takes_datasets(flat):
    first, second = (
        offlinekit.from_arrays(counting(3, [2], rewards=np.full(3, r))) for r in (1, 2)
    )
    assert offlinekit.diff(first, first)["same"]
    assert [each["path"] for each in offlinekit.diff(first, second)["differences"]] == ["rewards"]


def test_convert_takes_the_options_of_its_command(tmp_path):
    options = {"compression": "gzip", "shard_size": "100steps", "tags": {"a": "b"}, "limit": 5}
    offlinekit.convert(GOLDEN / "expert.hdf5", tmp_path / "out", **options)
    found = offlinekit.info(tmp_path / "out")
    assert (tmp_path / "out").is_dir() and (found["episodes"], found["tags"]) == (5, {"a": "b"})


def test_a_misspelt_option_gets_the_nearest(episodes):
    with pytest.raises(TypeError, match=r"select\(\) has no option 'were'. Did you mean where"):
        offlinekit.select(episodes([1]), were="success")


def test_a_list_may_hold_dicts_of_arrays_but_nothing_else():
    arrays = {"observations": [1.0, 2], "actions": [0, 1], "terminals": [0, 1]}
    assert offlinekit.open([arrays, arrays]).lengths.tolist() == [2, 2]
    for wrong in (None, np.zeros((3, 2)), [arrays, 3]):
        with pytest.raises(offlinekit.UsageError, match="An input is a dataset"):
            offlinekit.open(wrong)
    with pytest.raises(offlinekit.UsageError, match="Give one input"):
        offlinekit.check([arrays, arrays])


def test_a_recipe_takes_a_dict_of_arrays(episodes, tmp_path):
    dataset = episodes([2, 3], [0])
    of_arrays = offlinekit.run("td3-bc", tmp_path / "a", {"data": offlinekit.load(dataset)})[-1]
    of_dataset = offlinekit.run("td3-bc", tmp_path / "b", {"data": dataset})[-1]
    np.testing.assert_equal(offlinekit.load(of_arrays), offlinekit.load(of_dataset))
