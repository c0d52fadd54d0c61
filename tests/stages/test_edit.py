import numpy as np
import pytest

import offlinekit
from offlinekit import DataError, UsageError, edit, load, normalize

WIDE = np.arange(8, dtype=np.float32).reshape(2, 4)


def test_slice_then_scale_shift_clip_and_cast(episodes):
    result = edit(
        episodes([2], actions=WIDE),
        slice={"actions": "-1,0:2"},
        scale={"actions": 10},
        shift={"actions": -5},
        clip={"actions": "0:60"},
        cast={"actions": np.uint8},
    )
    np.testing.assert_array_equal(
        result["actions"][:], np.uint8([[25, 0, 5], [60, 35, 45]]), strict=True
    )


def test_keep_drop_and_a_swap(episodes):
    dataset = episodes([2], **{"infos/a": [1, 2], "infos/b": [3, 4], "infos/c": [5, 6]})
    swap = {"infos/a": "infos/b", "infos/b": "infos/a"}
    result = edit(dataset, rename=swap, keep=["observations", "infos"], drop="*/c")
    assert list(result.fields) == ["observations", "terminals", "timeouts", "infos/b", "infos/a"]
    assert result["infos/a"][:].tolist() == [3, 4]


def test_a_dict_of_observations_becomes_a_vector_with_its_finals(episodes):
    arrays = {"observations/a": [0.0, 1], "observations/b": [[5, 6], [7, 8]]}
    arrays |= {"next_observations/a": [1.0, 2], "next_observations/b": [[7, 8], [9, 9]]}
    dataset = episodes([2], observations=None, **arrays)
    assert load(edit(dataset, join="observations"))["next_observations"].tolist() == [
        [1, 7, 8],
        [2, 9, 9],
    ]
    reordered = edit(dataset, join={"observations": ["observations/b", "observations/a"]})
    assert reordered["observations"][:].tolist() == [[5, 6, 0], [7, 8, 1]]


@pytest.mark.warns("join-lacks-final-values")
def test_a_goal_with_no_final_value_makes_the_joint_one_a_stand_in(episodes):
    result = edit(
        episodes([2], **{"infos/goal": [7.0, 8]}), join="observations=observations,infos/goal"
    )
    assert result["observations"][:].tolist() == [[0, 7], [1, 8]] and "infos/goal" not in result
    assert result.has_final().tolist() == [False]


def test_the_recorded_normalization_follows_the_columns(episodes):
    dataset = episodes([2], observations=WIDE**2, **{"infos/goal": [7.0, 9]})
    scaled = edit(normalize(dataset), scale="observations=2")
    moved = edit(
        edit(scaled, slice="observations=3,1"), join="observations=infos/goal,observations"
    )
    restored = normalize(edit(moved, rename="observations=observations/state"), inverse=True)
    np.testing.assert_allclose(restored["observations/state"][:], [[7, 9, 1], [9, 49, 25]])


def test_droids_angles_in_6d_with_the_convention_recorded(episodes):
    result = edit(episodes([1], actions=[[9, 0.1, 0.2, 0.3, 8]]), rot6d="actions=1:4")
    expected = [9, 0.936293, -0.275096, 0.218351, 0.289629, 0.956425, -0.036957, 8]
    np.testing.assert_allclose(result["actions"][0], expected, atol=1e-6)
    assert str(result["actions"].description.forms[1]) == "6d xyz"


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(0.5, "int32"), (300, "uint8"), (-1, "uint64"), (1e9, "float16"), (np.nan, "int8")],
)
def test_a_cast_never_spoils_a_value_silently(episodes, value, dtype):
    with pytest.raises(DataError, match=f"which {dtype} cannot"):
        edit(episodes([1], actions=[value]), cast={"actions": dtype})["actions"][:]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"slice": "actions=0:5"}, DataError, "asks for 0:5, but there are 4 columns"),
        ({"drop": "actons"}, DataError, "Did you mean actions"),
        ({"drop": "observations"}, DataError, "no observations are left"),
        ({"rename": "actions=observations"}, DataError, "stand for two things"),
        ({"join": "rewards=actions"}, DataError, "one number per step"),
        ({"rot6d": "actions"}, DataError, "three adjacent float columns"),
        ({"rename": "actions=episodes/length"}, UsageError, "cannot name a field"),
        ({"rename": "actions=infos/../x"}, UsageError, "cannot name a field"),
        ({"drop": "terminals"}, UsageError, "marks how episodes end"),
        ({"clip": "actions=2:1"}, UsageError, "LOW:HIGH"),
        ({"rot6d": "actions", "euler": "xYz"}, UsageError, "three axes"),
    ],
    ids=str,
)
def test_refusals(episodes, options, error, message):
    with pytest.raises(error, match=message):
        edit(episodes([2], actions=WIDE), **options)


def test_large_integers_survive_a_clip_and_refuse_a_cast_that_rounds(episodes):
    dataset = episodes([2], **{"infos/time": [-5, 1_700_000_000_001]})
    assert edit(dataset, clip="infos/time=0:")["infos/time"][:].tolist() == [0, 1_700_000_000_001]
    with pytest.raises(DataError, match="which float32 cannot"):
        edit(dataset, cast="infos/time=float32")["infos/time"][:]


@pytest.mark.parametrize("shape", [(2,), (2, 3), (2, 3, 2), (2, 8, 8, 3)])
def test_joining_the_members_of_a_plain_array_changes_nothing(episodes, caplog, shape):
    dataset = episodes([2], observations=np.zeros(shape, np.uint8))
    result = edit(dataset, join="observations=observations/*")
    assert result["observations"] is dataset["observations"]
    assert result.manifest.history == dataset.manifest.history and not caplog.text


@pytest.mark.parametrize("join", ["observations", "observations=observations/*"])
@pytest.mark.parametrize("other", [np.array(["x", "y"], object), np.zeros((2, 8, 8, 3), "u1")])
def test_a_join_loses_no_text_or_camera_that_was_not_dropped(episodes, join, other):
    dataset = episodes(
        [2], observations=None, **{"observations/a": [1, 2], "observations/b": other}
    )
    with pytest.raises(offlinekit.DataError, match=r'drop=\["observations/b"\]'):
        edit(dataset, join=join)
    assert edit(dataset, join=join, drop="observations/b")["observations"][1].tolist() == [2]


def test_a_question_mark_makes_an_edit_depend_on_the_field_being_there(episodes):
    dataset = episodes([1], **{"infos/a": [1.0], "infos/b": [1.0]})
    result = edit(
        dataset,
        rename={"infos/a?": "infos/kept", "infos/gone?": "infos/x"},
        scale={"infos/kept?": 2, "infos/gone?": 3},
        drop=["infos/b?", "infos/gone?"],
    )
    assert result.paths("infos") == ["infos/kept"] and result["infos/kept"][0] == 2
    assert edit(dataset, shift=["actions[0]?=2", "infos/gone[0]?=1"])["actions"][0] == 2
    assert edit(dataset, drop="infos/?").paths("infos") == []
    assert edit(dataset, drop="infos/gone?").manifest.history == dataset.manifest.history


def test_a_join_takes_the_first_list_whose_fields_are_all_there(episodes):
    dataset = episodes([1], **{"infos/a": [1.0], "infos/b": [2.0]})
    result = edit(dataset, join="infos/all=infos/a,infos/gone or infos/b,infos/a or infos")
    assert result["infos/all"][0].tolist() == [2, 1]
    with pytest.raises(DataError, match="no field matches 'infos/lost'"):
        edit(dataset, join="infos/all=infos/gone or infos/lost")
