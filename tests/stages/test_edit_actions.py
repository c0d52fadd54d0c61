import numpy as np
import pytest
from numpy.testing import assert_allclose

import offlinekit
from offlinekit import DataError, UsageError, edit, normalize
from offlinekit.training import Normalizer

# Position, yaw and gripper. The yaw passes from pi to -pi.
TARGETS = np.array([[1.0, 3.1, 0], [3, -3.1, 1], [6, -3, 1], [20, 0.5, 0]])
POSES = np.array([[0.5, 3.0], [1, 3.1], [3, -3.1], [10, 0]])
PAST_PI = 2 * np.pi - 6.2


@pytest.fixture
def arm(episodes):
    return episodes([3, 1], actions=TARGETS, observations=POSES)


def test_a_gripper_is_inverted_and_the_other_columns_keep_every_bit(arm):
    named = edit(arm, names="actions=x,yaw,grip", units="actions=m,rad,share")
    result = edit(named, scale={"actions[grip]": -1, "actions[0]": 2}, shift="actions[-1]=1")
    assert result["actions"][:].tolist() == (TARGETS * [2, 1, -1] + [0, 0, 1]).tolist()
    assert result["actions"].description.units == ("", "rad", "")
    assert_allclose(Normalizer.from_file(result, raw=False).action(result["actions"][:]), TARGETS)


def test_some_columns_are_clipped(arm):
    result = edit(arm, clip={"actions[0:2]": (0, 3)})["actions"][:]
    assert result.tolist() == [[1, 3, 0], [3, 0, 1], [3, 0, 1], [3, 0.5, 0]]


def test_brackets_that_match_a_field_are_still_a_glob(episodes):
    dataset = episodes([1], **{"infos/a": [[1.0, 1]], "infos/a0": [[1.0, 1]]})
    result = edit(dataset, scale="infos/a[0]=2")
    assert (result["infos/a"][0].tolist(), result["infos/a0"][0].tolist()) == ([1, 1], [2, 2])


def test_deltas_from_the_state_with_angles_wrapped(arm):
    result = edit(arm, delta="actions[0:2]=observations", wrap="actions=1")
    deltas = [[0.5, 0.1, 0], [2, PAST_PI, 1], [3, 0.1, 1], [10, 0.5, 0]]
    assert_allclose(result["actions"][:], deltas)
    assert_allclose(Normalizer.from_file(result, raw=True).action(deltas, POSES), TARGETS)


def test_deltas_from_the_action_before_stay_within_episodes(arm):
    result = edit(arm, delta="actions[0:2]", wrap="actions=1")
    deltas = [[0, 0, 0], [2, PAST_PI, 1], [3, 0.1, 1], [0, 0, 0]]
    assert_allclose(result["actions"][:], deltas)
    assert_allclose(result["actions"][[3, 1]], [deltas[3], deltas[1]])
    command = Normalizer.from_file(result, raw=True).action(deltas[1], {"actions": TARGETS[0]})
    assert_allclose(command, TARGETS[1])


def test_a_delta_of_observations_has_final_values(episodes):
    arrays = {"observations/goal": [[5.0], [5]], "next_observations/goal": [[5.0], [5]]}
    arrays |= {"observations/at": [0.0, 1], "next_observations/at": [1.0, 3]}
    dataset = episodes([2], observations=None, **arrays)
    result = offlinekit.load(edit(dataset, delta="observations/goal=observations/at"))
    assert result["next_observations/goal"].tolist() == [[4], [2]]


def test_degrees_become_radians_and_then_a_quaternion(episodes):
    dataset = episodes([1], actions=[[7.0, 0, 0, 90, 8]])
    named = edit(dataset, names="actions=x,arm_a,arm_b,arm_c,grip", units="actions=m,deg,deg,deg,")
    with pytest.raises(DataError, match=r"actions\[1,2,3\]"):
        edit(named, rotation="actions[1:4]=euler:quat-wxyz")
    radians = edit(named, scale={"actions[1,2,3]": np.pi / 180, "actions[grip]": 2})
    result = edit(radians, rotation={"actions[arm_*]": ("euler", "quat-wxyz")})
    assert_allclose(result["actions"][0], [7, 0.5**0.5, 0, 0, 0.5**0.5, 16])
    assert result["actions"].description.names[1:] == (
        "arm_qw",
        "arm_qx",
        "arm_qy",
        "arm_qz",
        "grip",
    )
    action = result["actions"][0]
    assert_allclose(Normalizer.from_file(result, raw=False).action(action), [*action[:-1], 8])
    assert_allclose(
        Normalizer.from_file(result, raw=True).action(action), [7, 0, 0, 90, 8], 0, 1e-9
    )


def test_padding_after_a_normalization(arm):
    result = edit(normalized := normalize(arm, field="actions", clip=1), pad={"actions": 5})
    assert_allclose(result["actions"][:], np.pad(normalized["actions"][:], [(0, 0), (0, 2)]))
    rough = result["actions"][1]
    rough[3:] = 0.25
    assert_allclose(
        Normalizer.from_file(result, raw=False).action(rough), [*TARGETS[1], 0.25, 0.25]
    )
    assert_allclose(Normalizer.from_file(result, raw=True).action(rough), TARGETS[1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"delta": "actions=observations"}, DataError, "cannot pair 3 columns"),
        ({"delta": "actions[0]=observations[0:2]"}, DataError, "cannot pair 1 columns"),
        ({"delta": "observations"}, DataError, "only actions can be a difference"),
        ({"delta": "rewards"}, DataError, "takes vectors of floats"),
        ({"delta": "actions[0]", "wrap": "actions=1"}, DataError, "names column 1 of actions"),
        ({"wrap": "actions=1"}, UsageError, "goes with"),
        ({"rotation": "actions=quat-xyzw:6d"}, DataError, "four adjacent float columns"),
        ({"rotation": "actions=quat:6d"}, UsageError, "quat-xyzw, quat-wxyz"),
        ({"pad": "actions=2"}, DataError, "cannot be padded to 2 columns"),
        ({"scale": "actions[1]=0"}, UsageError, "would erase values"),
        ({"scale": "actions[3]=2"}, DataError, "there are 3 columns"),
    ],
    ids=str,
)
def test_refusals(arm, options, error, message):
    with pytest.raises(error, match=message):
        edit(arm, **options)


def test_a_normalized_or_differently_measured_state_is_not_subtracted(arm):
    with pytest.raises(DataError, match="observations has been normalized"):
        edit(normalize(arm), delta="actions[0:2]=observations")
    measured = edit(arm, units=["actions=m", "observations=mm"])
    with pytest.raises(DataError, match="would subtract mm from m"):
        edit(measured, delta="actions[0:2]=observations")


def test_named_columns_are_paired_by_their_names():
    episode = {"observations": np.array([[1.0, 2, 4]] * 3), "actions": np.full((2, 2), 10.0)}
    names = {"observations": "elbow,y,x", "actions": "x,y"}
    named = offlinekit.edit(offlinekit.from_episodes([episode]), names=names)
    by_name = offlinekit.edit(named, delta={"actions": "observations"})
    assert by_name["actions"][0].tolist() == [6, 8]
    chosen = offlinekit.edit(named, delta={"actions": "observations[0:2]"})
    assert chosen["actions"][0].tolist() == [9, 8]
