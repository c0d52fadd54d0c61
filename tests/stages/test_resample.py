from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offlinekit
from offlinekit import DataError, UsageError, derive, resample, select
from offlinekit.dataset.dataset import Final
from offlinekit.fields import field as fields
from offlinekit.fields.field import ArrayField
from tests.support.data import rollouts, rows_of, set_rows
from tests.support.methods import whole_episodes
from tests.support.rules import assert_canonical

MERGES = {
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
    **{
        name: lambda rows, name=name: getattr(rows, name)(0)
        for name in ("sum", "mean", "min", "max")
    },
}


@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    every=st.integers(1, 4),
    rule=st.sampled_from(list(MERGES)),
    block_bytes=st.sampled_from([16, 1 << 20]),
)
def test_against_a_list_of_episodes(flat, monkeypatch, lengths, every, rule, block_bytes):
    monkeypatch.setattr(fields, "BLOCK_BYTES", block_bytes)
    arrays = rollouts(lengths)
    path = flat(arrays)
    offlinekit.save(resample(path, every=every, rule={"actions[0]": rule}), output := f"{path}.out")
    assert_canonical(output)
    steps = [
        {name: values[start : start + every] for name, values in episode.items()}
        for episode in whole_episodes(arrays)
        for start in range(0, len(episode["rewards"]), every)
    ]
    rules = {"observations": "first", "next_observations": "last", "rewards": "sum"}
    expected = {
        name: [MERGES[merge](step[name]) for step in steps]
        for name, merge in (rules | {"terminals": "max", "timeouts": "max"}).items()
    }
    expected["actions"] = [[MERGES[rule](s["actions"])[0], s["actions"][0, 1]] for s in steps]
    loaded = offlinekit.load(output)
    for name, values in expected.items():
        np.testing.assert_allclose(loaded[name], values, 1e-5, 1e-6, err_msg=name)
    assert offlinekit.open(output).episodes == len(lengths)


def test_each_source_goes_down_from_its_own_rate(episodes, run):
    fast, slow = (offlinekit.open(episodes([7]).name, fps=fps) for fps in (30, 15))
    result = resample(offlinekit.mix(fast, slow), fps=10)
    assert rows_of(result) == [[0, 3, 6], [0, 1, 3, 4, 6]]
    assert [source.fps for source in result.manifest.sources] == [10, 10]
    with pytest.raises(DataError, match="has 15 steps per second"):
        resample(slow, fps=20)
    said = run("resample", fast.name, "--fps", 10, "-o", "out", status=1).stderr
    assert "convert --fps" in said
    run("convert", fast.name, "--fps", 30, "-o", "timed")
    run("resample", "timed", "--fps", 10, "-o", "out")
    assert rows_of(offlinekit.open("out")) == [[0, 3, 6]]


def test_derived_fields_follow_the_new_steps(episodes, caplog):
    dataset = episodes([5], **{"infos/costs": [1, 0, 1, 1, 1]})
    options = {"to_go": "costs", "next_actions": True, "timesteps": True, "segments": True}
    dataset = derive(dataset, **options, closed="step == 1 or step == 2")
    result = resample(derive(dataset, returns_to_go=True, discount=0.9), every=2)
    assert result["infos/costs"][:].tolist() == [1, 2, 1]
    assert result["infos/costs_to_go"][:].tolist() == [4, 3, 1]
    assert result["next_actions"][:, 0].tolist() == [2, 4, 4]
    assert result["timesteps"][:].tolist() == [0, 1, 2]
    assert result.columns["segments"].tolist() == [[0, 1, 2, 3]]
    assert "returns_to_go" not in result and "left out returns_to_go" in caplog.text


def test_a_brief_success_is_not_lost_in_infos_of_either_timing(episodes):
    short = episodes([6], **{"infos/success": [False, False, False, True, False, False]})
    final = Final(ArrayField(np.array([False])), np.array([True]))
    long = replace(short, finals={**short.finals, "infos/success": final})
    assert set_rows(resample(short, every=3)["infos/success"]) == [1]
    assert select(resample(long, every=3), stop_at_success=True).steps == 1


def test_pieces_stay_pieces_of_one_episode(episodes):
    pieces = select(episodes([9, 4]), where_step="step != 1 and step != 6")
    result = resample(pieces, every=3)
    assert rows_of(result) == [[0], [2, 5], [7], [9], [11]]
    assert result.columns["first_step"].tolist() == [0, 2, 5, 0, 2]
    assert select(result, top=1, by="total(reward)").episodes == 2


def test_shifted_values_are_not_summed(episodes):
    standardized = offlinekit.normalize(episodes([4]), field="rewards")
    with pytest.raises(DataError, match="rewards has been shifted"):
        resample(standardized, every=2)
    means = resample(standardized, every=2, rule="rewards=mean")
    restored = offlinekit.normalize(means, inverse=True)["rewards"][:]
    np.testing.assert_allclose(restored, [0.5, 2.5], 1e-6)


@pytest.mark.parametrize(
    "options",
    [{}, {"every": 2, "fps": 5}, {"every": 0}, {"fps": 0}, {"every": 2, "rule": "a=b"}],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(UsageError):
        resample("unused", **options)


def test_deltas_that_would_lose_steps_are_pointed_out(episodes, caplog):
    deltas = offlinekit.edit(episodes([4]), delta={"actions": "observations"})
    caplog.clear()
    resample(deltas, every=2, rule={"actions": "sum"})
    assert not caplog.text
    resample(deltas, every=2)
    assert "changes per step" in caplog.text
