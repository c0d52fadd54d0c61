"""Arrays and episodes that are handed in from Python."""

import pickle
import tempfile
import tracemalloc
from collections import OrderedDict

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import offlinekit
from offlinekit import DataError, UsageError
from offlinekit.fields.field import ArrayField
from offlinekit.fields.meaning import Form, Meaning
from offlinekit.fields.views import Described
from tests.support.data import GOLDEN, flags
from tests.support.saving import (
    assert_episodes,
    joined,
    stacked,
    transitions,
    walks,
    warnings_in,
    with_next,
    without,
)

EPISODES = walks([5, 1, 4])


class Tensor:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


def assert_same(dataset, other):
    assert dataset.lengths.tolist() == other.lengths.tolist()
    assert dataset.has_final().tolist() == other.has_final().tolist()
    loaded, expected = offlinekit.load(dataset), offlinekit.load(other)
    assert loaded.keys() == expected.keys()
    for name, values in expected.items():
        assert_array_equal(loaded[name], values, strict=True, err_msg=name)


@pytest.mark.parametrize("kind", [np.asarray, Tensor, list])
def test_anything_with_an_array_under_the_usual_names(kind):
    steps = transitions(EPISODES)
    arrays = {"obs": {"arm": kind(steps["observations"])}, "acts": kind(steps["actions"])}
    dataset = offlinekit.from_arrays(arrays | {"dones": kind(flags(10, [4, 5, 9]))})
    assert dataset.lengths.tolist() == [5, 1, 4]
    assert_array_equal(dataset["observations/arm"][:], steps["observations"], strict=True)


def test_open_files_are_mappings_too(save):
    steps = transitions(EPISODES)
    with np.load(save(steps)) as archive, h5py.File(save(steps, "a.hdf5")) as file:
        datasets = [offlinekit.from_arrays(archive), offlinekit.from_arrays(file)]
    for dataset in datasets:
        assert_episodes(dataset, EPISODES)


def test_lengths_and_reading_options():
    unflagged = [{name: each[name] for name in ("observations", "actions")} for each in EPISODES]
    assert_episodes(offlinekit.from_arrays(joined(unflagged), [5, 1, 4]), unflagged)
    arrays = {"x": np.arange(10.0), "v": np.ones(10), "goal": [7, 8, 9]}
    dataset = offlinekit.from_arrays(
        arrays, [5, 1, 4], map={"observations": "x"}, drop="infos", limit=2
    )
    assert (dataset.lengths.tolist(), dataset.columns["attrs/goal"].tolist()) == ([5, 1], [7, 8])
    assert not dataset.paths("infos")
    assert offlinekit.from_arrays(stacked(walks([4, 4])), [2, 4]).lengths.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("arrays", "lengths", "error", "message"),
    [
        ({"obs": np.ones(5)}, [2, 2], DataError, "add up to 4, but there are 5"),
        ({"obs": np.ones(5)}, [5, 0], UsageError, "at least 1"),
        ({"obs": np.ones(5)}, [2.5, 2.5], UsageError, "number of steps"),
        ({"x": np.ones((5, 2))}, None, DataError, r"x +\(5, 2\) float64"),
        (EPISODES, None, UsageError, "from_episodes"),
    ],
)
def test_bad_arrays(arrays, lengths, error, message):
    with pytest.raises(error, match=message):
        offlinekit.from_arrays(arrays, lengths)


@st.composite
def grid_episodes(draw):
    """With two states, a final one is often the next episode's first. Terminals fall anywhere."""
    steps = draw(st.integers(1, 4))
    rows = steps + draw(st.booleans())
    return {
        "observations": draw(st.lists(st.integers(0, 1), min_size=rows, max_size=rows)),
        "actions": np.arange(1, steps + 1),
        "terminals": draw(st.lists(st.booleans(), min_size=steps, max_size=steps)),
        "timeouts": flags(steps, [-1] if draw(st.booleans()) else []),
    }


@given(st.lists(grid_episodes(), min_size=1, max_size=5))
def test_what_load_returns_keeps_every_episode(episodes):
    dataset = offlinekit.from_episodes(episodes)
    assert dataset.lengths.tolist() == [len(each["actions"]) for each in episodes]
    assert_same(offlinekit.from_arrays(offlinekit.load(dataset)), dataset)
    assert_same(offlinekit.from_episodes(dataset.iter_episodes()), dataset)


@pytest.mark.parametrize(
    "name", ["flat/maze2d.hdf5", "flat/soccer.hdf5", "minari/D4RL/door/human-v2"]
)
def test_real_files_come_back_from_load(real, tmp_path, caplog, name):
    dataset = offlinekit.open(real / name)
    caplog.clear()
    offlinekit.save(offlinekit.load(dataset), tmp_path / "a.hdf5")
    assert_same(offlinekit.open(tmp_path / "a.hdf5"), dataset)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("style", ["smodice", "dac"])
def test_self_loops_stay_in_their_episodes(save, style):
    dataset = offlinekit.absorb(GOLDEN / "offline.hdf5", style=style)
    loaded = offlinekit.load(dataset)
    for again in (offlinekit.from_arrays(loaded), offlinekit.open(save(loaded, "a.hdf5"))):
        assert again.lengths.tolist() == dataset.lengths.tolist()
        assert_array_equal(again.successors("observations")[:], loaded["next_observations"])


@pytest.mark.parametrize("form", [dict, with_next, lambda e: {k: Tensor(v) for k, v in e.items()}])
def test_episodes_from_a_generator(form):
    episodes = walks([5, 1, 2000])
    dataset = offlinekit.from_episodes(form(each) | {"seed": i} for i, each in enumerate(episodes))
    assert_episodes(pickle.loads(pickle.dumps(dataset)), episodes)
    assert dataset.columns["seed"].tolist() == [0, 1, 2]


@pytest.mark.warns("left-out-extra")
def test_an_endless_generator_that_reuses_its_arrays():
    def episodes():
        rows = np.zeros(3)
        while True:
            rows += 1
            yield {"obs": rows, "note": ["a", "b", "c"], "policy": lambda: 0}

    dataset = offlinekit.from_episodes(episodes(), limit=2)
    assert dataset["observations"][:].tolist() == [1, 1, 1, 2, 2, 2]
    assert dataset["infos/note"][:].tolist() == [*"abcabc"]


def test_one_long_text_does_not_widen_the_others():
    notes = ["a"] * 999 + ["long " * 20_000]
    tracemalloc.start()
    dataset = offlinekit.from_episodes([{"obs": np.zeros(1000), "note": notes}])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 << 20 and dataset["infos/note"][:].tolist() == notes


def test_episodes_are_kept_in_a_file_that_goes_with_the_dataset(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    tracemalloc.start()
    dataset = offlinekit.from_episodes({"obs": np.full((64, 2048), i, float)} for i in range(40))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20
    with offlinekit.workers(2):
        offlinekit.save(dataset, tmp_path / "a.hdf5")
    assert offlinekit.open(tmp_path / "a.hdf5")["observations"][::64, 0].tolist() == [*range(40)]
    assert not [*folder.iterdir()]


@pytest.mark.warns("skipped-episodes")
def test_bad_episodes():
    episodes = [*EPISODES, EPISODES[0] | {"rewards": np.ones(2)}]
    with pytest.raises(DataError, match="episode 3 has 2 rows of rewards for 5 steps"):
        offlinekit.from_episodes(episodes)
    assert_episodes(offlinekit.from_episodes(episodes, on_error="skip"), EPISODES)
    with pytest.raises(DataError, match="no episodes"):
        offlinekit.from_episodes([])
    with pytest.raises(UsageError, match="from_arrays"):
        offlinekit.from_episodes(EPISODES[0])


POSE = Meaning(names=("x", "y", "yaw"), forms=(Form(), Form(), Form("angle")))


def posed(arrays):
    return arrays | {"observations": Described(ArrayField(arrays["observations"]), POSE)}


@pytest.mark.parametrize(
    "read",
    [
        lambda: offlinekit.from_arrays(posed(transitions(EPISODES))),
        lambda: offlinekit.from_arrays(posed(joined(EPISODES)), [5, 1, 4]),
        lambda: offlinekit.from_arrays(posed(transitions(EPISODES)), qlearning=True),
        lambda: offlinekit.from_arrays(posed(stacked(walks([4, 4])))),
        lambda: offlinekit.from_arrays(posed(stacked([transitions(EPISODES)] * 2, axis=1))),
        lambda: offlinekit.from_arrays(
            posed(joined(EPISODES)), map={"observations": "observations[:2],observations[2:]"}
        ),
        lambda: offlinekit.from_episodes(map(posed, walks([3, 2000]))),
    ],
)
def test_a_stated_meaning_survives_every_layout(read):
    assert read()["observations"].description == POSE


@given(
    lengths=st.lists(st.integers(1, 4), min_size=32, max_size=40),
    form=st.sampled_from([dict, with_next]),
    lacking=st.sampled_from([(), ("timeouts",), ("terminals", "timeouts"), ("rewards",)]),
    odd=st.sampled_from([None, "unflagged", "inner terminal", "another type"]),
)
def test_short_episodes_are_read_alike_at_once_and_one_by_one(lengths, form, lacking, odd):
    episodes = [
        form(each) | {"cost": -each["rewards"], "seed": number, "task": f"task {number}"}
        for number, each in enumerate(walks(lengths))
    ]
    last = episodes[-1]
    if odd == "unflagged":
        last["terminals"] = last["timeouts"] = flags(lengths[-1], [])
    elif odd == "inner terminal":
        last["terminals"] = flags(lengths[-1], range(lengths[-1]))
    elif odd == "another type":
        last["actions"] = last["actions"].astype(float)
    episodes = [without(each, *lacking) for each in episodes]
    at_once = offlinekit.from_episodes(episodes)
    one_by_one = offlinekit.from_episodes(map(OrderedDict, episodes))
    assert_same(at_once, one_by_one)
    np.testing.assert_equal(at_once.columns, one_by_one.columns)
