import numpy as np
import pytest

import offlinekit
from offlinekit import DataError, UsageError, absorb, edit, normalize

NAMES = ("x", "y", "arm_roll", "arm_pitch", "arm_yaw", "grip")
VALUES = np.arange(12, dtype=np.float32).reshape(2, 6) / 10


@pytest.fixture
def named(episodes, tmp_path):
    dataset = edit(
        episodes([2], [0], actions=VALUES),
        names={"actions": NAMES, "observations": "height"},
        units={"actions": "m,m,rad,rad,rad,", "observations": "m"},
    )
    offlinekit.save(dataset, tmp_path / "named.hdf5")
    return offlinekit.open(tmp_path / "named.hdf5")


def names(dataset, path="actions"):
    return dataset[path].description.names


def units(dataset, path="actions"):
    field = dataset[path]
    return [field.description.unit_of(column) for column in range(field.shape[-1])]


@pytest.mark.parametrize(
    ("chosen", "columns"),
    [
        ("grip, x", [5, 0]),
        (["grip", 1, slice(2, 4)], [5, 1, 2, 3]),
        ("arm_*", [2, 3, 4]),
        ("y:arm_yaw", [1, 2, 3]),
        ("arm_yaw:", [4, 5]),
        (np.arange(6) % 5 == 0, [0, 5]),
    ],
    ids=str,
)
def test_columns_by_name(named, chosen, columns):
    result = edit(named, slice={"actions": chosen})
    assert result["actions"][:].tolist() == VALUES[:, columns].tolist()
    assert names(result) == tuple(NAMES[column] for column in columns)


@pytest.mark.warns("join-lacks-final-values")
def test_names_follow_a_rotation_a_join_a_rename_and_absorbing(named):
    result = edit(named, rot6d="actions=arm_*", join="observations=observations,actions")
    six = tuple(f"arm_rot6d_{i}" for i in range(6))
    assert names(absorb(result), "observations") == ("height", "x", "y", *six, "grip", "absorbing")
    assert units(absorb(result), "observations") == ["m"] * 3 + [""] * 8
    assert names(edit(named, rename="actions=infos/a", cast="infos/a=float64"), "infos/a") == NAMES


def test_parts_of_a_join_that_share_a_name_are_told_apart(episodes):
    dataset = episodes([2], actions=None, **{f"actions/{s}": VALUES[:, :2] for s in ("a", "b")})
    joined = edit(edit(dataset, names="actions=x,y"), join="actions")
    assert names(joined) == ("a.x", "a.y", "b.x", "b.y")


def test_only_columns_that_keep_their_scale_keep_their_units(named):
    assert units(edit(named, clip="actions=1")) == units(named)
    assert units(edit(named, shift="actions=1")) == [""] * 6
    assert units(
        edit(named, scale="observations=1000", units="observations=mm"), "observations"
    ) == ["mm"]
    result = normalize(named, field="actions", leave="actions=y,grip")
    assert (names(result), units(result)) == (NAMES, ["", "m", "", "", "", ""])
    assert result["actions"][1].tolist() == pytest.approx([1, 0.7, 1, 1, 1, 1.1])


def test_describing_changes_no_value(named, caplog):
    derived = absorb(offlinekit.derive(named, returns_to_go=True, next_actions=True))
    result = edit(derived, names=["actions=", "observations=a,b"], units="rewards=points")
    assert names(result) is names(result, "next_actions") is None
    assert names(result, "observations") == ("a", "b") and not caplog.text


def test_statistics_show_names_and_refuse_other_columns(named, run):
    assert "arm_pitch" in run("stats", named.name).stdout
    swapped = edit(named, slice="actions=y,x,2:")
    with pytest.raises(DataError, match="the names x, y against y, x"):
        normalize(swapped, field="actions", stats=offlinekit.stats(named))


def test_tokens_are_refused_until_their_kind_is_stated(episodes, tmp_path, caplog):
    tokens = np.random.default_rng(0).normal(5, 2, (4, 64, 32))
    arrays = {"observations/tokens": tokens, "observations/state": [0.0, 1, 2, 3]}
    dataset = episodes([4], observations=None, **arrays)
    with pytest.raises(offlinekit.DataError, match=r'kind=\{"observations/tokens": "float"\}'):
        normalize(dataset)
    offlinekit.save(edit(dataset, kind="observations/tokens=image"), tmp_path / "images.hdf5")
    assert (normalize(tmp_path / "images.hdf5")["observations/tokens"][:] == tokens).all()
    offlinekit.save(edit(dataset, kind="observations/tokens=float"), tmp_path / "tokens.hdf5")
    result = normalize(tmp_path / "tokens.hdf5")["observations/tokens"]
    np.testing.assert_allclose(result[:], (tokens - tokens.mean(0)) / tokens.std(0))
    assert result.kind == "float" and not caplog.text


def test_a_small_grid_that_is_declared_an_image_has_figures_per_channel(episodes):
    tiles = np.broadcast_to(np.uint8([1, 2, 3]), (2, 7, 7, 3))
    dataset = edit(episodes([2], observations=tiles), kind="observations=image")
    assert offlinekit.stats(dataset)["fields"]["observations"]["mean"] == [1, 2, 3]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"slice": "actions=gripp"}, DataError, "no column 'gripp'.*Did you mean grip"),
        ({"slice": "actions=x:z"}, DataError, "no column 'z'"),
        ({"slice": "actions=1.5"}, UsageError, "not a list of indices"),
        ({"names": "actions=a,b"}, DataError, "gives 2 for actions, which has 6 columns"),
        ({"units": "actions=m,m"}, DataError, "gives 2 for actions"),
        ({"names": "observations=3"}, UsageError, "cannot call a column '3'"),
        ({"names": "actions=a,a,b,c,d,e"}, UsageError, "a name of its own"),
        ({"kind": "actions=image"}, DataError, "of the kind float, not image"),
    ],
    ids=str,
)
def test_refusals(named, options, error, message):
    with pytest.raises(error, match=message):
        edit(named, **options)


def test_degrees_are_not_taken_for_radians(named):
    with pytest.raises(DataError, match="in degrees"):
        edit(edit(named, units="actions=deg"), rot6d="actions=2:5")


def test_a_name_needs_names(named):
    unnamed = edit(named, names="actions=")
    with pytest.raises(DataError, match="has no column names"):
        edit(unnamed, slice="actions=x")


def test_beside_a_described_part_of_a_join_the_others_are_named_by_their_paths(episodes):
    parts = {"actions/arm": VALUES[:, :2], "actions/grip": VALUES[:, 2]}
    dataset = episodes([2], actions=None, **parts)
    assert names(edit(dataset, join="actions")) is None
    joined = edit(edit(dataset, units="actions/arm=rad"), join="actions")
    assert (names(joined), units(joined)) == (("arm.0", "arm.1", "grip"), ["rad", "rad", ""])
