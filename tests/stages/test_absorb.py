import pytest

import offlinekit
from offlinekit import DataError, absorb
from tests.support.data import counting, rows_of, set_rows


@pytest.mark.parametrize(
    ("style", "terminals", "action"),
    [("smodice", [1, 2], 1), ("valuedice", [2], 0), ("dac", [1], 0)],
)
def test_styles(episodes, style, terminals, action):
    dataset = episodes([2, 1], [0], **{"infos/x": [7, 8, 9]})
    result = offlinekit.load(absorb(dataset, style=style))
    assert result["observations"].tolist() == [[0, 0], [1, 0], [0, 1], [2, 0]]
    assert result["next_observations"].tolist() == [[1, 0], [0, 1], [0, 1], [2.5, 0]]
    assert result["actions"].ravel().tolist() == [0, 1, action, 2]
    assert (result["rewards"].tolist(), result["infos/x"].tolist()) == ([0, 1, 0, 2], [7, 8, 8, 9])
    flags = [set_rows(result[name]) for name in ("terminals", "absorbing", "timeouts")]
    assert flags == [terminals, [2], [3]]


def test_the_indicator_style_adds_only_the_column(episodes):
    result = offlinekit.load(absorb(episodes([2], [0]), style="indicator"))
    assert result["next_observations"].tolist() == [[1, 0], [1.5, 0]] and "absorbing" not in result


def test_a_row_with_both_flags_passes_its_timeout_to_the_loop(flat):
    result = absorb(flat(counting(4, [1], [1])))
    assert set_rows(result["timeouts"]) == [2, 4] and result.has_final().tolist() == [True, False]


def test_terminals_inside_an_episode(flat):
    path = flat(counting(9, [2, 3, 7, 8], [5, 8]))
    with pytest.raises(DataError, match="2 episodes, first at step 2 of episode 0"):
        absorb(path)
    assert rows_of(absorb(path, inner_terminals="stop")) == [[0, 1, 2, 0], [6, 7, 0]]
    assert rows_of(absorb(path, inner_terminals="ignore")) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 0]]


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        ("absorb", {}),
        ("normalize", {}),
        ("derive", {"timesteps": True}),
        ("edit", {"scale": "rewards=2"}),
        ("edit", {"slice": "observations=0"}),
    ],
)
def test_absorbing_comes_last(episodes, stage, options):
    with pytest.raises(DataError, match="do this before `absorb`"):
        getattr(offlinekit, stage)(absorb(episodes([2], [0])), **options)


def test_other_fields_can_still_be_edited(episodes):
    result = offlinekit.edit(absorb(episodes([3], [0])), clip="actions=1", drop="rewards")
    assert result["actions"][:, 0].tolist() == [0, 1, 1, 1]


def test_observations_must_be_flat_and_become_floats(episodes):
    dataset = episodes([2], [0], observations=[1, 2])
    with pytest.raises(DataError, match=r"one flat array of numbers, not int64 \(2,\)"):
        absorb(dataset)
    result = absorb(offlinekit.edit(dataset, join="observations"))["observations"]
    assert (result.dtype, result[:].tolist()) == ("float32", [[1, 0], [2, 0], [0, 1]])


@pytest.mark.parametrize(
    ("style", "next_actions"), [("smodice", [1, 2, 2, 2]), ("dac", [1, 2, 0, 0])]
)
def test_derived_fields_are_true_of_the_self_loop(episodes, style, next_actions):
    dataset = episodes([3], [0], **{"infos/cost": [1.0, 1, 1], "infos/cost_to_go": [3.0, 2, 1]})
    result = absorb(offlinekit.derive(dataset, returns_to_go=True, next_actions=True), style=style)
    assert result["returns_to_go"][:].tolist() == [3, 3, 2, 0]
    assert result["infos/cost_to_go"][:].tolist() == [3, 2, 1, 0]
    assert result["infos/cost"][:].tolist() == [1, 1, 1, 0]
    assert result["next_actions"][:, 0].tolist() == next_actions
