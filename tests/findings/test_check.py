"""Each finding about values and episodes: where it fires, and where it stays quiet."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import offlinekit
from offlinekit.checks.finding import CODES, ERRORS
from offlinekit.dataset.change import described
from offlinekit.fields import field as fields
from offlinekit.fields import spaces
from tests.support.data import GOLDEN, flags, read_hdf5, rollouts

LENGTHS = [30, 41, 25, 36]


def findings(data, code, **options):
    return [f for f in offlinekit.check(data, **options)["findings"] if f["code"] == code]


def places(data, code, **options):
    found = findings(data, code, **options)
    return [(f["field"], f["episode"], f["step"], f["count"]) for f in found]


def codes(data, **options):
    return [finding["code"] for finding in offlinekit.check(data, **options)["findings"]]


def without(arrays, *names):
    return {name: values for name, values in arrays.items() if name not in names}


def with_action_space(path, space):
    return described(offlinekit.open(path), {"actions": {"space": space}})


@pytest.mark.parametrize("stored_next", [True, False])
def test_clean_data_has_no_finding(flat, stored_next):
    result = offlinekit.check(flat(rollouts(LENGTHS, next_observations=stored_next)), strict=True)
    assert result == {"ok": True, "errors": 0, "warnings": 0, "findings": []}


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("field", ["observations", "actions", "rewards", "infos/x"])
def test_not_finite(flat, field, value):
    arrays = rollouts(LENGTHS, next_observations=False) | {"infos/x": np.ones(132, np.float16)}
    arrays[field].reshape(132, -1)[[33, 100], -1] = value
    path = flat(arrays)
    assert places(path, "not-finite") == [(field, 1, 3, 2)]
    assert f"{value} in episode 1, step 3" in findings(path, "not-finite")[0]["message"]
    assert codes(path) == ["not-finite"]


def test_not_finite_in_a_final_observation(flat):
    arrays = rollouts(LENGTHS)
    arrays["next_observations"][70, 1] = np.nan
    assert places(flat(arrays), "not-finite") == [("episodes/final/observations", 1, 41, 1)]


def test_not_finite_is_counted_across_pieces(flat):
    arrays = rollouts([300_000, 300_000], next_observations=False)
    arrays["observations"][[310_000, 599_999], 2] = np.nan
    assert places(flat(arrays), "not-finite") == [("observations", 1, 10_000, 2)]


def test_a_damaged_chunk_in_a_foreign_file_is_unreadable(flat):
    noise = np.random.default_rng(0).integers(0, 255, (132, 900), np.uint8)
    path = flat(rollouts(LENGTHS) | {"infos/noise": noise}, compression="gzip")
    assert codes(path) == []
    data = bytearray(path.read_bytes())
    data[len(data) * 2 // 3] ^= 0xFF
    path.write_bytes(data)
    assert places(path, "unreadable") == [("infos/noise", None, None, 1)]


def test_a_file_that_does_not_open_fails_even_if_that_is_ignored(flat):
    path = flat(rollouts(LENGTHS))
    path.write_bytes(path.read_bytes()[:3000])
    assert codes(path, ignore=["unreadable"]) == ["unreadable"]


def test_constant_columns(flat, monkeypatch):
    monkeypatch.setattr(fields, "BLOCK_BYTES", 512)
    arrays = rollouts(LENGTHS, width=8, next_observations=False)
    arrays["observations"][:, [1, 4, 5, 6, 7]] = 3
    arrays["observations"][-1, 7] = 4
    (finding,) = findings(flat(arrays), "constant-column")
    assert (finding["field"], finding["count"]) == ("observations", 4)
    assert "of 8: 1, 4-6." in finding["message"]


def test_a_frozen_camera_is_constant_but_a_still_background_is_not(flat):
    frames = np.zeros((132, 8, 8, 3), np.uint8)
    arrays = without(rollouts(LENGTHS), "observations", "next_observations")
    assert places(flat(arrays | {"observations": frames}), "constant-column") == [
        ("observations", None, None, 1)
    ]
    frames[90, 3, 3] = 1
    assert findings(flat(arrays | {"observations": frames}), "constant-column") == []


def test_the_indicator_column_is_not_constant_data(flat):
    assert codes(offlinekit.absorb(flat(rollouts(LENGTHS)), style="indicator")) == []


def test_actions_out_of_a_box(flat):
    arrays, box = rollouts(LENGTHS), spaces.box(-1.1, 1.1)
    arrays["actions"][5] = 1.1  # As float32 this is just over 1.1.
    assert codes(with_action_space(flat(arrays), box)) == []
    arrays["actions"][[72, 80], 1] = -1.2
    found = places(with_action_space(flat(arrays), box), "action-out-of-space")
    assert found == [("actions", 2, 1, 2)]


@pytest.mark.parametrize(("action", "count"), [(2, 0), (3, 1), (-1, 1), (0.5, 1)])
def test_actions_out_of_a_discrete_space(flat, action, count):
    path = flat(rollouts(LENGTHS) | {"actions": np.append(np.arange(131) % 3, action)})
    dataset = with_action_space(path, {"type": "Discrete", "n": 3, "start": 0})
    assert len(findings(dataset, "action-out-of-space")) == count


def test_the_zero_action_of_a_self_loop_is_not_out_of_space(flat):
    arrays = rollouts(LENGTHS)
    arrays["actions"] += 2
    dataset = with_action_space(flat(arrays), spaces.box(1, 3))
    assert codes(offlinekit.absorb(dataset, style="dac")) == []


def test_merged_episodes_show_as_state_jumps_through_every_stage(flat):
    arrays = without(read_hdf5(GOLDEN / "offline.hdf5"), "next_observations")
    ends = np.flatnonzero(arrays["terminals"] | arrays["timeouts"])
    assert findings(flat(arrays), "state-jump") == []
    for flag in ("terminals", "timeouts"):
        arrays[flag][ends[[3, 9]]] = False
    merged = offlinekit.open(flat(arrays))
    expected = [("observations", 3, ends[3] - ends[2] - 1, 2)]
    assert places(merged, "state-jump") == expected
    assert places(offlinekit.absorb(offlinekit.normalize(merged)), "state-jump") == expected
    mixture = offlinekit.mix(expert=GOLDEN / "expert.hdf5", offline=merged)
    assert places(mixture, "state-jump") == [("observations", 8 + 3, *expected[0][2:])]


def test_stored_next_observations_prove_that_a_jump_is_no_reset_unless_only_shifted(flat):
    arrays = read_hdf5(GOLDEN / "offline.hdf5")
    merged = np.flatnonzero(arrays["terminals"] | arrays["timeouts"])[3]
    arrays["terminals"][merged] = arrays["timeouts"][merged] = False
    arrays["next_observations"][merged] = arrays["observations"][merged + 1]
    assert findings(flat(arrays), "state-jump") == []
    assert findings(offlinekit.normalize(flat(arrays)), "state-jump") == []
    arrays["next_observations"] = np.roll(arrays["observations"], -1, axis=0)
    for mode in ("same-step", "disabled"):
        shifted = offlinekit.open(flat(arrays), autoreset=mode)
        assert [place[1] for place in places(shifted, "state-jump")] == [3]


def test_a_wrapping_angle_is_no_jump_once_normalized(flat):
    angles = (np.arange(500, dtype=np.float32)[:, None] * 0.05) % (2 * np.pi)
    path = flat({"observations": angles[:470], "terminals": flags(470, [469])})
    assert codes(offlinekit.normalize(path)) == []


@pytest.mark.parametrize("stored_next", [True, False])
def test_a_flag_with_no_reset(flat, stored_next):
    arrays = rollouts([300], next_observations=stored_next)
    arrays["timeouts"][199] = True
    assert places(flat(arrays), "no-reset") == [(None, 0, 199, 1)]


def test_a_cut_by_a_stage_is_not_a_flag_with_no_reset(flat):
    pieces = offlinekit.select(flat(rollouts([300, 200])), where_step="step != 100")
    assert pieces.episodes == 4
    assert codes(pieces) == []


def test_ending_on_the_next_start_of_a_grid_is_not_continuing(flat):
    cells = np.float32([[0], [1], [2], [1]])
    arrays = {"observations": cells, "next_observations": np.float32([[1], [2], [1], [0]])}
    assert codes(flat(arrays | {"terminals": flags(4, [1, 3])})) == []


@pytest.mark.parametrize(
    ("lengths", "terminated", "count"),
    [
        ([20, 50, 50, 31, 50], [1, 1, 1, 1, 1], 3),
        ([20, 50, 50, 31, 50], [1, 0, 0, 1, 0], 0),
        # Two may tie by chance, and three where nearly as many are one step shorter.
        ([20, 50, 50, 31], [1, 1, 1, 1], 0),
        ([49, 49, 50, 50, 50], [1, 1, 1, 1, 1], 0),
        # The limit is flagged as such, so these ended on its last step.
        ([50] * 7, [1, 1, 1, 0, 0, 0, 0], 0),
    ],
)
def test_time_limits_marked_as_terminal(flat, lengths, terminated, count):
    path = flat(rollouts(lengths, np.array(terminated, bool)))
    expected = [("terminals", 1, 49, count)] if count else []
    assert places(path, "time-limit-terminal") == expected
    assert places(offlinekit.absorb(path, style="valuedice"), "time-limit-terminal") == expected
    assert findings(offlinekit.derive(path, time_limit=50), "time-limit-terminal") == []


def test_one_terminal_at_a_stated_limit_is_enough(flat):
    path = flat(without(rollouts([20, 50], [True, True]), "timeouts"))
    assert places(path, "time-limit-terminal", max_episode_steps=50) == [("terminals", 1, 49, 1)]
    assert findings(path, "time-limit-terminal", max_episode_steps=60) == []


def test_an_unflagged_tail(flat):
    arrays = rollouts(LENGTHS)
    arrays["timeouts"][-1] = False
    assert places(flat(arrays), "unflagged-tail") == [(None, 3, 35, 1)]


def test_duplicate_episodes(flat):
    arrays = rollouts(LENGTHS)
    path = flat(arrays)
    twice = offlinekit.open([offlinekit.open(path), offlinekit.select(path, episodes="1:3")])
    (finding,) = findings(twice, "duplicate-episodes")
    assert (finding["episode"], finding["count"]) == (4, 2)
    assert "4 repeats 1, 5 repeats 2" in finding["message"]
    arrays["actions"][[0, 30, 71, 96], 0] += 0.001
    assert codes(offlinekit.open([path, flat(arrays)])) == []


def masked(dataset, **masks):
    named = {name: flags(dataset.episodes, members) for name, members in masks.items()}
    return replace(dataset, episode_masks=named)


@pytest.mark.parametrize(
    ("first", "second", "leaks"),
    [
        ("train", "valid", True),
        ("better_train", "better_test", True),
        ("fold1_train", "fold2_valid", False),
        ("train", "20_percent_train", False),
        ("train", "contest", False),
    ],
)
def test_an_episode_in_two_masks(flat, first, second, leaks):
    dataset = offlinekit.open(flat(rollouts(LENGTHS)))
    found = places(masked(dataset, **{first: [0, 1, 2], second: [2, 3]}), "split-leak")
    assert found == [(f"masks/episodes/{second}", 2, None, 1)] * leaks
    assert codes(masked(dataset, **{first: [0, 1], second: [2, 3]})) == []


def test_copies_on_both_sides_of_a_split_of_any_names(flat):
    twice = offlinekit.open([flat(rollouts([30, 41, 25])) for _ in range(2)])
    shares = {"fit": "0.5", "held": "0.5"}
    # Three pairs cannot be halved without parting one.
    assert (
        len(findings(offlinekit.mask(twice, split=shares, part_duplicates=True), "split-leak")) == 1
    )
    assert findings(offlinekit.mask(twice, split=shares, group_duplicates=True), "split-leak") == []


def test_pieces_of_one_episode_on_both_sides_of_a_split(flat):
    pieces = offlinekit.select(flat(rollouts([30, 41])), where_step="step != 10")
    assert places(masked(pieces, train=[0], valid=[1, 2, 3]), "split-leak")[0][1:] == (1, None, 1)
    assert codes(masked(pieces, train=[0, 1], valid=[2, 3])) == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("flat/d3rlpy-cartpole.h5", []),
        ("flat/empty.hdf5", ["unreadable"]),
        ("flat/fetch-push.hdf5", ["constant-column"]),
        ("flat/maze2d.hdf5", ["no-reset", "unflagged-tail"]),
        ("flat/soccer.hdf5", ["time-limit-terminal", "unflagged-tail"]),
        ("minari/D4RL/door/human-v2", []),
        ("robosuite/lift-panda.hdf5", []),
        ("droid", ["constant-column"]),
    ],
)
def test_real_recordings_and_their_conversions(real, tmp_path, name, expected):
    assert codes(real / name) == expected
    if expected != ["unreadable"]:
        offlinekit.convert(real / name, tmp_path / "out.hdf5")
        assert codes(tmp_path / "out.hdf5") == expected


def test_exit_status(run, flat):
    arrays = rollouts(LENGTHS)
    assert "0 errors, 0 warnings" in run("check", flat(arrays), "--strict").stdout
    arrays["timeouts"][-1] = False
    path = flat(arrays)
    assert "warning [unflagged-tail]" in run("check", path).stdout
    run("check", path, "--strict", status=1)
    run("check", path, "--strict", "--ignore", "unflagged-tail")
    assert "unflagged-tail" in run("check", path, "--ignore", "tail", status=2).stderr
    arrays["rewards"][0] = np.nan
    result = json.loads(run("check", flat(arrays), "--json", status=1).stdout)
    assert (result["ok"], result["errors"], result["warnings"]) == (False, 1, 1)
    run("check", flat(arrays), "--drop", "rewards")
    assert "no such file" in run("check", "absent.hdf5", status=1).stderr


def test_names_from_the_data_stay_text(run, flat):
    path = flat(rollouts(LENGTHS) | {"infos/\x1b[2J[red]": np.full(132, np.nan)})
    assert "infos/\\x1b[2J[red] holds" in run("check", path, status=1).stdout


def test_the_docs_list_every_code():
    page = (Path(__file__).parents[2] / "docs/checking.md").read_text()
    listed = re.findall(r"^\| `([a-z-]+)` \| (error|warning) \|", page, re.MULTILINE)
    assert dict(listed) == {code: "error" if code in ERRORS else "warning" for code in CODES}
