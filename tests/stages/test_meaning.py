"""What a field means follows it through the stages, and decides what they may do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import offlinekit as ok
from offlinekit import DataError, derive, edit, mix, normalize, select


def robot(seed=0, steps=6, fps=None, camera="wrist", rewards=True):
    rng = np.random.default_rng(seed)
    episodes = []
    for _ in range(3):
        seen = {"pose": rng.normal(size=(steps + 1, 6))}
        if camera:
            seen[camera] = rng.integers(0, 255, (steps + 1, 8, 8, 3), dtype="u1")
        episode = {"observations": seen, "actions": rng.normal(size=(steps, 6))}
        episodes.append(episode | ({"rewards": rng.random(steps)} if rewards else {}))
    return ok.from_episodes(episodes, fps=fps)


def forms(dataset, path="actions"):
    return [str(form) for form in dataset[path].description.forms]


def stored(dataset, tmp_path):
    ok.save(dataset, tmp_path / "stored.hdf5")
    return ok.open(tmp_path / "stored.hdf5")


def test_forms_follow_columns_through_edits_and_files(tmp_path):
    stated = edit(robot(), form={"actions": "absolute", "actions[3:6]": "euler,XYZ"})
    moved = edit(
        stated, delta="actions[0:2]", rotation="actions[3:6]=euler:quat-wxyz", pad="actions=8"
    )
    result = stored(edit(normalize(moved, field="actions"), slice="actions=7,3,2,0"), tmp_path)
    assert forms(result) == ["", "quat-wxyz absolute XYZ", "absolute", "per-step"]
    assert result["actions"].description.origin.rule == "changed"
    assert result["observations/pose"].description.origin.rule == "recorded"


def test_a_rotation_is_converted_by_the_convention_that_it_states():
    stated = edit(robot(), form={"actions[3:6]": "euler,ZYX"})
    told = edit(robot(), rot6d="actions=3:6", euler="ZYX")
    assert_array_equal(edit(stated, rot6d="actions=3:6")["actions"][:], told["actions"][:])
    for wrong in (
        {"rotation": "actions[3:6]=axis-angle:6d"},
        {"rot6d": "actions=3:6", "euler": "xyz"},
    ):
        with pytest.raises(DataError, match="has the form 'euler ZYX'"):
            edit(stated, **wrong)


def test_differences_of_directions_are_wrapped_and_those_of_joints_are_not(episodes):
    arm = episodes([2], actions=[[3.1, 3.1], [-3.1, -3.1]])
    turning = edit(arm, form={"actions[0]": "angle"}, units="actions=rad")
    assert_allclose(edit(turning, delta="actions")["actions"][1], [2 * np.pi - 6.2, -6.2])


def test_an_angle_that_was_scaled_is_not_wrapped_at_pi(episodes):
    degrees = edit(
        episodes([2], actions=[[0.1], [0.2]]), form="actions=angle", scale="actions=57.3"
    )
    with pytest.raises(DataError, match="has been scaled"):
        edit(degrees, delta="actions")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"delta": "actions"}, {"names": "actions=a,b,c,d,e,f"}),
        ({"delta": "actions=observations/pose"}, {"form": "actions=absolute"}),
        ({"delta": "actions=observations/pose"}, {"delta": "actions"}),
        (
            {"rotation": "actions[3:6]=euler:quat-xyzw"},
            {"rotation": "actions[3:6]=euler:quat-wxyz"},
        ),
    ],
)
def test_forms_that_disagree_are_joined_only_per_source(tmp_path, one, other):
    parts = stored(edit(robot(0), **one), tmp_path), edit(robot(1), **other)
    for join in (lambda: mix(*parts), lambda: mix(*parts[::-1]), lambda: ok.open(list(parts))):
        with pytest.raises(DataError, match="has the form"):
            join()
    assert mix(*parts, per_source=True).episodes == 6


def test_deltas_are_joined_with_actions_that_are_stated_to_be_such():
    mixture = mix(edit(robot(0), delta="actions"), edit(robot(1), form="actions=per-step"))
    assert forms(mixture) == ["per-step"] * 6


def test_rates_that_disagree_are_refused_until_one_is_resampled():
    fast, slow = robot(0, fps=30), robot(1, fps=10)
    with pytest.raises(DataError, match=r"resample\(fps=10\)"):
        mix(fast, slow)
    assert mix(ok.resample(fast, fps=10), slow).lengths.tolist() == [2] * 3 + [6] * 3
    assert mix(fast, robot(1, fps=29.97), robot(2)).episodes == 9
    assert mix(fast, slow, per_source=True).episodes == 6


@pytest.mark.parametrize(
    ("lacking", "path"), [({"camera": None}, "observations/wrist"), ({"rewards": False}, "rewards")]
)
def test_what_only_some_inputs_have_is_padded_or_dropped_on_request(lacking, path):
    whole, other = robot(0), robot(1, **lacking)
    with pytest.raises(DataError, match=r"pad=True.*drop="):
        mix(whole, other)
    assert path not in mix(whole, other, drop=path)
    padded = mix(whole, other, pad=True)
    assert_array_equal(padded[path][:18], whole[path][:])
    assert padded[f"infos/real/{path}"][:].tolist() == [True] * 18 + [False] * 18


def test_a_mask_of_real_values_stays_with_its_field(tmp_path):
    narrow = edit(robot(1), slice="actions=0:2")
    padded = stored(mix(robot(0), narrow, pad=True), tmp_path)
    kept = edit(padded, keep=["observations", "actions"], slice="actions=5,0")
    assert kept["infos/real/actions"][[0, -1]].tolist() == [[True, True], [False, True]]
    assert "infos/real/actions" in edit(padded, drop="infos")
    assert "infos/real/actions" not in edit(padded, drop="infos/real")
    again = mix(padded, robot(2))
    assert again["infos/real/actions"][:].sum(axis=1).tolist() == [6] * 18 + [2] * 18 + [6] * 18


DERIVED = {"returns_to_go": True, "discount": 0.9, "next_actions": True, "sample_weights": "return"}
CHANGES = [
    lambda d: edit(d, scale="rewards=10"),
    lambda d: edit(d, shift="rewards=-1", clip="rewards=-0.8:0"),
    lambda d: normalize(d, field=["rewards", "actions"]),
    lambda d: derive(d, compute="rewards=reward * step"),
    lambda d: derive(d, compute="actions=actions * step"),
    lambda d: ok.apply(d, lambda episode: {"rewards": episode["rewards"][::-1]}),
    lambda d: edit(d, delta="actions[0:2]"),
    lambda d: edit(d, delta="actions=observations/pose", rot6d="actions=3:6"),
    lambda d: edit(d, rename="actions=actions/arm"),
    lambda d: edit(edit(d, rename="actions=actions/arm"), join="actions"),
]


@pytest.mark.parametrize("change", CHANGES)
def test_deriving_before_a_change_gives_what_deriving_after_it_does(tmp_path, change):
    before = ok.load(change(stored(derive(robot(), **DERIVED), tmp_path)))
    after = ok.load(derive(change(robot()), **DERIVED))
    assert before.keys() == after.keys()
    for path in after:
        assert_allclose(before[path], after[path], 1e-6, 1e-9, err_msg=path)


def test_what_was_done_to_a_derived_field_is_done_again():
    scaled = edit(derive(robot(), returns_to_go=True), scale="returns_to_go=0.5")
    result = edit(scaled, shift="rewards=1")
    assert_allclose(result["returns_to_go"][0], result.returns[0] / 2)


def test_a_derived_field_that_is_edited_with_its_source_is_edited_once():
    result = edit(derive(robot(), returns_to_go=True), scale=["rewards=10", "returns_to_go=10"])
    assert_allclose(result["returns_to_go"][0], result.returns[0])


def test_fields_derived_from_steps_that_are_gone_follow_what_they_can():
    whole = derive(robot(), returns_to_go=True, next_actions=True)
    first = select(whole, first=3)
    for change in (
        {"scale": "rewards=10"},
        {"delta": "actions"},
        {"delta": "actions=observations/pose"},
    ):
        expected = ok.load(select(edit(whole, **change), first=3))
        for path, values in ok.load(edit(first, **change)).items():
            assert_allclose(values, expected[path], err_msg=path)
    with pytest.raises(DataError, match='drop="returns_to_go"'):
        edit(first, shift="rewards=1")


def test_an_info_that_becomes_the_reward_is_read_after_its_step():
    episode = {"observations": np.zeros((4, 1)), "actions": np.zeros((3, 1))}
    dataset = ok.from_episodes([episode | {"infos": {"success": np.array([0, 0, 0, 1.0])}}])
    assert edit(dataset, rename="infos/success=rewards")["rewards"][:].tolist() == [0, 0, 1]
