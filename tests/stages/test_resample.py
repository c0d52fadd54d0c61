import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offlinekit
from offlinekit import DataError, UsageError, derive, resample, select
from offlinekit.dataset.change import described
from offlinekit.dataset.dataset import Final, Variable
from offlinekit.fields import field as fields
from offlinekit.fields import spaces
from offlinekit.fields.field import ArrayField
from offlinekit.fields.meaning import Form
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
    result = resample(offlinekit.mix(fast, slow, per_source=True), fps=10)
    assert rows_of(result) == [[0, 3, 6], [0, 1, 3, 4, 6]]
    assert [source.fps for source in result.manifest.sources] == [10, 10]
    with pytest.raises(DataError, match="has 15 steps per second"):
        resample(slow, fps=20)
    said = run("resample", fast.name, "--fps", 10, "-o", "out", status=1).stderr
    assert "convert --fps" in said
    run("convert", fast.name, "--fps", 30, "-o", "timed")
    run("resample", "timed", "--fps", 10, "-o", "out")
    assert rows_of(offlinekit.open("out")) == [[0, 3, 6]]


def test_derived_fields_follow_the_new_steps(episodes):
    dataset = episodes([5], **{"infos/costs": [1, 0, 1, 1, 1]})
    options = {"to_go": "costs", "next_actions": True, "timesteps": True, "segments": True}
    dataset = derive(dataset, **options, closed="step == 1 or step == 2")
    result = resample(derive(dataset, returns_to_go=True, discount=0.9), every=2)
    assert result["infos/costs"][:].tolist() == [1, 2, 1]
    assert result["infos/costs_to_go"][:].tolist() == [4, 3, 1]
    assert result["next_actions"][:, 0].tolist() == [2, 4, 4]
    assert result["timesteps"][:].tolist() == [0, 1, 2]
    assert result.columns["segments"].tolist() == [[0, 1, 2, 3]]
    np.testing.assert_allclose(result["returns_to_go"][:], [1 + 4.5 + 3.24, 5 + 3.6, 4], 1e-6)


def test_a_brief_success_is_not_lost_in_infos_of_either_timing(episodes):
    short = episodes([6], **{"infos/success": [False, False, False, True, False, False]})
    final = Final(ArrayField(np.array([False])), np.array([True]))
    long = short.with_variables({"infos/success": Variable(short["infos/success"], final)})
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


def stating(dataset, *forms, **more):
    return described(dataset, {"actions": {"forms": tuple(map(Form.parse, forms)), **more}})


def test_each_column_is_merged_by_its_form(episodes):
    actions = np.arange(5.0)[:, None].repeat(4, 1)
    forms = "per-step", "absolute", "per-second", ""
    units, space = ("m/step", "m", "m/s", ""), spaces.box(-1, 4)
    dataset = stating(episodes([5], actions=actions), *forms, units=units, space=space)
    result = resample(dataset, every=3)["actions"]
    assert result[:].tolist() == [[3, 2, 1, 0], [7, 4, 3.5, 3]]
    assert result.description.units == units
    assert result.description.space == spaces.box([-3, -1, -1, -1], [12, 4, 4, 4])
    unsummed = resample(dataset, every=3, rule="actions=first")["actions"].description
    assert (unsummed.unit_of(0), unsummed.form_of(0)) == ("", Form())


def test_differences_from_the_action_before_add_up(episodes):
    deltas = offlinekit.edit(episodes([7], actions=np.arange(7.0)[:, None] ** 2), delta="actions")
    assert resample(deltas, every=3)["actions"][:, 0].tolist() == [4, 21, 11]


def test_a_difference_from_the_state_is_the_last_target_less_the_first_state(episodes):
    targets = episodes([6], actions=np.arange(6.0)[:, None] + 5)
    deltas = offlinekit.edit(targets, delta={"actions": "observations"})
    assert resample(deltas, every=3)["actions"][:, 0].tolist() == [7, 7]
    scaled = offlinekit.edit(deltas, scale="observations=2")
    with pytest.raises(DataError, match="is a target less a state"):
        resample(scaled, every=3)
    assert resample(scaled, every=3, rule="actions=first")["actions"][:, 0].tolist() == [5, 5]


def test_recorded_turns_are_summed_only_as_angles(episodes):
    turns = episodes([2], actions=[[0, 0, 0.1, 0.995]] * 2)
    with pytest.raises(DataError, match="cannot be summed"):
        resample(stating(turns, *["quat-xyzw per-step"] * 4), every=2)


def test_a_shifted_gripper_does_not_stop_the_other_columns_from_being_summed(episodes):
    dataset = stating(episodes([2], actions=[[1.0, 0], [2, 1]]), "per-step", "")
    shifted = offlinekit.edit(dataset, shift="actions[1]=-1")
    assert resample(shifted, every=2)["actions"][:].tolist() == [[3, -1]]


def test_the_action_that_followed_a_cut_stays_known(episodes):
    cut = select(derive(episodes([6]), next_actions=True), first=4)
    assert resample(cut, every=2)["next_actions"][:, 0].tolist() == [2, 4]
    with pytest.raises(DataError, match="steps that were cut away"):
        resample(cut, every=2, rule="actions=sum")


def test_droids_velocity_commands_cover_the_same_distance(real):
    recorded = offlinekit.open(real / "droid", cameras="none")
    before, after = (
        each["actions/cartesian_velocity"] for each in (recorded, resample(recorded, fps=5))
    )
    np.testing.assert_allclose(after[:].sum(0), before[:].sum(0), atol=1e-4)
