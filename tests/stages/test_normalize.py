import json

import numpy as np
import pytest

import offlinekit
from offlinekit import DataError, load, normalize

RAW = np.float32([[0, 0.1], [2, 0.1], [4, 0.1], [6, 0.1]])


@pytest.mark.parametrize(
    ("method", "eps", "scale"),
    [
        ("standard", 0, 5**0.5),
        ("standard", 1, 5**0.5 + 1),
        ("min-max", 0, 3 / 0.999999),
        ("quantile", 0, 2.94),
    ],
)
def test_methods_and_constant_columns(episodes, method, eps, scale):
    result = normalize(episodes([4], observations=RAW), field={"observations": method}, eps=eps)
    values = result["observations"][:]
    assert values.dtype == np.float32 and values[:, 1].tolist() == [0, 0, 0, 0]
    np.testing.assert_allclose(values[:, 0], np.array([-3, -1, 1, 3]) / scale, 2e-7)


def test_return_range(episodes):
    result = normalize(episodes([1, 2], rewards=[2.0, 4, 2]), field="rewards=return-range")
    assert (
        result["rewards"][:].tolist() == [500, 1000, 500] and result["rewards"].dtype == np.float64
    )
    alike = normalize(episodes([1, 1], rewards=[2.0, 2]), field="rewards=return-range")
    assert alike["rewards"][:].tolist() == [2, 2]


def test_return_range_covers_all_the_pieces_of_an_episode(episodes):
    dataset = episodes([3, 1], rewards=[2.0, 0, 3, 1])
    pieces = offlinekit.select(dataset, where_step="reward > 0")
    for stats in (None, offlinekit.stats(pieces)):
        result = normalize(pieces, field="rewards=return-range", stats=stats)
        assert result["rewards"][:].tolist() == [500, 750, 250]


def test_final_values_use_the_figures_of_the_steps(episodes):
    assert load(normalize(episodes([2])))["next_observations"].ravel().tolist() == [1, 2]


def test_a_group_skips_images_bool_and_text_and_a_later_entry_wins(episodes):
    group = {
        "a": [0, 2],
        "b": [0.0, 2],
        "c": [0.0, 2],
        "flag": [True, False],
        "image": np.zeros((2, 8, 8, 3), np.uint8),
        "text": np.array(["x", "y"], object),
    }
    dataset = episodes([2], observations=None, **{f"observations/{k}": v for k, v in group.items()})
    result = normalize(dataset, field=["observations=standard", "*/b=none", "*/c=min-max"])
    changed = {path: result[path][1] for path in result.fields if result[path] is not dataset[path]}
    assert changed == {"observations/a": 1, "observations/c": pytest.approx(0.999999, abs=1e-9)}


def test_columns_left_alone_are_not_clipped_either(episodes):
    dataset = episodes([4], actions=RAW[:, [0, 0]])
    result = normalize(dataset, field="actions=standard", leave={"actions": -1}, clip=1)
    np.testing.assert_allclose(
        result["actions"][:].T, [[-1, -(0.2**0.5), 0.2**0.5, 1], RAW[:, 0]], 1e-6
    )


def test_next_actions_change_with_actions(episodes):
    dataset = offlinekit.derive(episodes([2]), next_actions=True)
    assert normalize(dataset, field="*actions")["next_actions"][:, 0].tolist() == [1, 1]
    edited = offlinekit.edit(dataset, slice="actions=0,0", scale="actions=2")
    assert edited["next_actions"][:].tolist() == [[2, 2], [2, 2]]
    assert normalize(edited, field="actions", inverse=True)["next_actions"][0].tolist() == [1, 1]
    with pytest.raises(DataError, match="next_actions changes with actions"):
        normalize(dataset, field="next_actions")


def test_inverse_leaves_earlier_edits_alone(episodes):
    edited = offlinekit.edit(episodes([2]), scale=["rewards=10", "observations=3"])
    restored = load(normalize(normalize(edited), inverse=True))
    assert (restored["rewards"].tolist(), restored["observations"].ravel().tolist()) == (
        [0, 10],
        [0, 3],
    )


def test_delayed_rewards_cannot_be_unshifted(episodes):
    delayed = offlinekit.derive(normalize(episodes([2, 2]), field="rewards"), delay_rewards=True)
    with pytest.raises(DataError, match="records no normalization"):
        normalize(delayed, inverse=True)


def test_inverse_undoes_every_recorded_step(episodes):
    dataset = episodes([3, 2])
    twice = normalize(
        normalize(dataset, field=["observations", "rewards"]), field="observations=min-max"
    )
    restored = normalize(twice, inverse=True)
    assert offlinekit.info(restored)["transforms"] == []
    for key, values in load(dataset).items():
        np.testing.assert_allclose(load(restored)[key], values, atol=1e-6)
    with pytest.raises(DataError, match="records no normalization"):
        normalize(restored, inverse=True)


def test_inverse_with_given_statistics(episodes):
    figures = offlinekit.stats(episodes([2], observations=[[8.0], [12]]))
    result = normalize(episodes([2]), stats=figures, inverse=True)
    assert result["observations"][:, 0].tolist() == [10, 12]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_statistics_from_a_file_or_a_pipe(episodes, run, tmp_path, encoding):
    other = episodes([2], observations=[[8.0], [12]])
    text = run("stats", other.name, "--json").stdout.replace("\n", "\r\n").encode(encoding)
    (tmp_path / "stats.json").write_bytes(text)
    for source in ("stats.json", "-"):
        run("normalize", episodes([2]).name, "--stats", source, "-o", "out.h5", input=text)
        assert load("out.h5")["observations"].ravel().tolist() == [-5, -4.5]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s.update(format_version=2), "Upgrade offlinekit"),
        (lambda s: s.pop("format"), "not in offlinekit's own layout"),
        (lambda s: s["fields"].pop("observations"), "no figures for observations"),
        (lambda s: s["fields"]["observations"].update(mean=[0, 0]), r"has shape \(2,\)"),
        (lambda s: s["fields"]["observations"].update(std="wide"), "not a list of numbers"),
        (lambda s: s["fields"]["observations"].update(std=[None]), "no finite figures"),
    ],
)
def test_statistics_that_do_not_fit(episodes, tmp_path, spoil, message):
    figures = offlinekit.stats(dataset := episodes([2]))
    spoil(figures)
    (tmp_path / "stats.json").write_text(json.dumps(figures))
    with pytest.raises(DataError, match=rf"stats.json: .*{message}"):
        normalize(dataset, stats=tmp_path / "stats.json")


def test_long_blocks_give_what_the_formula_does(episodes):
    raw = np.random.default_rng(0).normal(5, 3, (7000, 5)).astype(np.float32)
    expected = (raw - raw.mean(0, np.float64)) / raw.std(0, np.float64)
    result = normalize(episodes([7000], observations=raw), clip=2)
    np.testing.assert_allclose(result["observations"][:], expected.clip(-2, 2), atol=1e-6)


def released(figures):
    """As version 0.1.0 wrote them."""
    return {key: value for key, value in figures.items() if key != "describes"}


@pytest.mark.parametrize("form", [dict, released])
@pytest.mark.warns("clip-not-undone")
def test_raw_statistics_do_not_normalize_twice(episodes, form):
    figures = form(offlinekit.stats(dataset := episodes([4])))
    once = normalize(dataset, stats=figures, eps=0.1, clip=9)
    with pytest.raises(DataError, match="observations is normalized already"):
        normalize(once, stats=figures, field="observations=min-max")
    undone = normalize(once, inverse=True, field="observations")
    again = normalize(undone, stats=figures, field="observations=min-max")
    np.testing.assert_allclose(again["observations"][[0, 3], 0], [-1, 1], atol=1e-5)


def test_statistics_of_normalized_values_fit_only_those(episodes, caplog):
    once = normalize(dataset := episodes([4]), field="observations=min-max")
    figures = json.loads(json.dumps(offlinekit.stats(once)))
    assert normalize(once, stats=figures)["observations"][:].std() == pytest.approx(1)
    assert not caplog.text
    with pytest.raises(DataError, match="is not normalized, but the values behind"):
        normalize(dataset, stats=figures)
    with pytest.raises(DataError, match="normalized already"):
        normalize(once, stats=released(figures))


def test_statistics_on_another_scale_are_refused_until_units_say_it_is_the_same(episodes):
    metres = offlinekit.edit(episodes([4]), units="observations=m")
    figures = offlinekit.stats(metres)
    normalize(offlinekit.edit(metres, clip="observations=2"), stats=figures)
    scaled = offlinekit.edit(
        episodes([4], observations=RAW[:, :1] * 500), scale="observations=0.001"
    )
    with pytest.raises(DataError, match="changed by `edit` otherwise"):
        normalize(scaled, stats=figures)
    result = normalize(offlinekit.edit(scaled, units="observations=m"), stats=figures)
    assert result["observations"][:].std() == pytest.approx(1)


def test_statistics_of_targets_and_of_differences_do_not_mix(episodes):
    targets = episodes([4])
    deltas = offlinekit.edit(targets, delta="actions")
    for data, other in ((targets, deltas), (deltas, targets)):
        with pytest.raises(DataError, match="column 0 of actions has the form"):
            normalize(data, field="actions", stats=offlinekit.stats(other))
    result = normalize(deltas, field="actions", stats=offlinekit.stats(deltas))
    assert result["actions"][:].std() == pytest.approx(1)


@pytest.mark.parametrize("form", [dict, released])
@pytest.mark.parametrize("field", [{}, "actions"])
@pytest.mark.parametrize(
    "options",
    [
        {"field": "actions=min-max"},
        {"field": "actions=quantile", "leave": "actions=0"},
        {"field": "actions", "eps": 0.5},
    ],
    ids=str,
)
def test_inverse_with_statistics_takes_the_recorded_method(episodes, caplog, form, field, options):
    figures = form(offlinekit.stats(dataset := episodes([4], actions=RAW[:, [0, 0]])))
    scaled = offlinekit.edit(normalize(dataset, stats=figures, **options), scale="actions=2")
    restored = normalize(scaled, inverse=True, stats=figures, field=field)
    np.testing.assert_allclose(restored["actions"][:], RAW[:, [0, 0]], atol=1e-6)
    assert restored["observations"] is dataset["observations"]
    assert restored.manifest.transforms == () and not caplog.text


@pytest.mark.warns("inverse-of-other-statistics")
def test_inverse_with_another_method_or_other_statistics(episodes, caplog):
    normalized = normalize(dataset := episodes([2]), field="actions=min-max")
    with pytest.raises(DataError, match="records is min-max, not standard"):
        normalize(
            normalized, inverse=True, stats=offlinekit.stats(dataset), field="actions=standard"
        )
    others = offlinekit.stats(episodes([4], actions=[[10.0], [10], [10], [30]]))
    moved = normalize(normalized, inverse=True, stats=others)
    assert moved["actions"][:, 0].tolist() == pytest.approx([10, 30])
    assert "will not be the original ones" in caplog.text


def test_columns_to_leave_in_a_group(episodes):
    pair = [[0.0, 10], [2, 30]]
    dataset = episodes([2], actions=None, **{"actions/arm": pair, "actions/hand": pair})

    def last_row(data, leave):
        result = normalize(data, field="actions", leave=leave)
        return [*result["actions/arm"][1], *result["actions/hand"][1]]

    with pytest.raises(DataError, match="in each member or across them"):
        last_row(dataset, "actions=-1")
    assert last_row(dataset, "actions/hand=-1") == [1, 1, 1, 30]
    assert last_row(dataset, "actions/*=-1") == [1, 30, 1, 30]
    named = offlinekit.edit(dataset, names=["actions/arm=x,y", "actions/hand=turn,grip"])
    assert last_row(named, "actions=grip,x") == [2, 1, 1, 30]
    with pytest.raises(DataError, match="no column 'z'"):
        last_row(named, "actions=grip,z")


def test_figures_come_from_the_training_side(episodes):
    dataset = episodes([2, 2], observations=[[0.0], [2], [100], [104]])
    split = offlinekit.mask(dataset, name="valid", episodes=1)
    assert normalize(split)["observations"][:, 0].tolist() == [-1, 1, 99, 103]
    assert normalize(split, mask="valid")["observations"][2:, 0].tolist() == [-1, 1]
    assert normalize(split, mask="all")["observations"][:].mean() == pytest.approx(0)


def test_nan_is_refused_and_both_ways_out_work(episodes):
    dataset = episodes([2, 2], observations=[[0.0, 1], [2, 3], [0, np.nan], [2, 5]])
    with pytest.raises(DataError, match="holds NaN or infinity"):
        normalize(dataset)
    assert normalize(dataset, leave="observations=1")["observations"][0].tolist() == [-1, 1]
    cleaned = offlinekit.select(offlinekit.clean(dataset), mask="clean")
    assert normalize(cleaned)["observations"][:].tolist() == [[-1, -1], [1, 1]]
