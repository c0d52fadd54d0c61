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
