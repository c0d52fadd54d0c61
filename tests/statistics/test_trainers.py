"""Each trainer's layout, against its rule in plain NumPy."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import offlinekit
from offlinekit import DataError, UsageError, stats

LENGTHS = [40, 3, 25]
RNG = np.random.default_rng(0)
STATE, ACTIONS = RNG.normal(size=(68, 4)), RNG.normal(size=(68, 3))


@pytest.fixture
def arm(episodes):
    """The state and the actions are groups, and there is a camera."""
    arrays = {
        "observations/a": STATE[:, :3],
        "observations/b": STATE[:, 3],
        "observations/camera": np.zeros((68, 8, 8, 3), np.uint8),
        "actions/arm": ACTIONS[:, :2],
        "actions/hand": ACTIONS[:, 2],
    }
    return episodes(LENGTHS, observations=None, actions=None, **arrays)


def assert_figures(found, rows, names):
    low, high = np.quantile(rows, [0.01, 0.99], axis=0)
    known = {"mean": rows.mean(0), "std": rows.std(0), "min": rows.min(0), "max": rows.max(0)}
    known |= {"q01": low, "q99": high, "p01": low, "p99": high}
    assert [name for name in found if name != "mask"] == names
    for name in names:
        assert_allclose(found[name], known[name], atol=1e-12, err_msg=name)


@pytest.mark.parametrize("masked", [False, True])
def test_openpi_pools_relative_chunks_with_their_repeats(arm, masked):
    chunks, starts = [], []
    for first, length in zip(np.cumsum([0, *LENGTHS]), LENGTHS, strict=False):
        for step in range(0, length, 2 if masked else 1):
            chunk = ACTIONS[first + np.minimum(np.arange(step, step + 5), length - 1)]
            chunks.append(chunk - [*STATE[first + step, 1:3], 0])
            starts.append(first + step)
    found = stats(
        offlinekit.mask(arm, name="even", where_step="step % 2 == 0"),
        layout="openpi",
        horizon=5,
        relative={"actions/arm": "observations/a[1:]"},
        mask=["even"] * masked,
    )
    assert list(found) == ["norm_stats"] and list(found["norm_stats"]) == ["state", "actions"]
    names = ["mean", "std", "q01", "q99"]
    assert_figures(found["norm_stats"]["actions"], np.concatenate(chunks), names)
    assert_figures(found["norm_stats"]["state"], STATE[starts], names)


def test_openvla_has_an_entry_for_each_input(arm, episodes, run):
    other = episodes([2], observations=np.zeros((2, 8, 8, 3), np.uint8))
    found = json.loads(run("stats", arm.name, other.name, "--layout", "openvla").stdout)
    assert list(found) == ["in0", "in1"]
    entry, names = found["in0"], ["mean", "std", "min", "max", "q01", "q99"]
    assert (entry["num_transitions"], entry["num_trajectories"]) == (68, 3)
    assert entry["action"]["mask"] == [True, True, False]
    assert_figures(entry["action"], ACTIONS, names)
    assert_figures(entry["proprio"], STATE, names)
    assert found["in1"]["proprio"]["max"] == [0]


def test_which_columns_openvla_leaves_alone(arm):
    def mask(dataset, **options):
        return stats(dataset, layout="openvla", name="arm", **options)["arm"]["action"]["mask"]

    named = offlinekit.edit(arm, names="actions/arm=left_gripper,x")
    assert mask(named) == [False, True, True]
    assert mask(named, leave="x,-1") == [True, False, False]
    assert mask(arm, leave="none") == [True, True, True]


def test_octo_has_other_names_for_the_quantiles(arm):
    found = stats(offlinekit.edit(arm, rename="observations/a=observations/state"), layout="octo")
    assert_figures(found["action"], ACTIONS, ["mean", "std", "min", "max", "p01", "p99"])
    assert_figures(found["proprio"], STATE[:, :3], ["mean", "std", "min", "max", "p01", "p99"])


def test_lerobots_are_those_of_the_export(arm, tmp_path):
    joins = {"observations/state": "observations/a,observations/b", "actions": "actions"}
    arm = offlinekit.edit(offlinekit.open(arm.name, fps=10), join=joins)
    offlinekit.export(arm, tmp_path / "set", to="lerobot", image_codec="png")
    found = stats(arm, layout="lerobot")
    assert found["action"] == json.loads((tmp_path / "set/meta/stats.json").read_text())["action"]
    assert_allclose(found["action"]["q50"], np.median(ACTIONS, axis=0))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"horizon": 4}, UsageError, "goes with.*openpi"),
        ({"layout": "openpi", "action_method": "none"}, UsageError, "goes with.*robomimic"),
        ({"layout": "openvla", "name": ["a", "b"]}, UsageError, "an entry for each input"),
        ({"layout": "openpi", "mask": "train"}, DataError, "train"),
    ],
    ids=str,
)
def test_refusals(arm, options, error, message):
    with pytest.raises(error, match=message):
        stats(arm, **options)


@pytest.mark.parametrize("horizon", [1, 4, 60])
def test_counting_the_rows_of_chunks_gives_what_repeating_them_does(arm, horizon):
    starts = np.arange(0, 68, 3)
    ends = np.repeat(np.cumsum(LENGTHS), LENGTHS)[starts, None]
    rows = np.minimum(starts[:, None] + np.arange(horizon), ends - 1)
    numbered = offlinekit.derive(arm, attach={"row": np.arange(68)})
    masked = offlinekit.mask(numbered, name="starts", where_step="infos/row % 3 == 0")
    found = stats(masked, layout="openpi", horizon=horizon, mask="starts")["norm_stats"]["actions"]
    assert_figures(found, ACTIONS[rows.ravel()], ["mean", "std", "q01", "q99"])
