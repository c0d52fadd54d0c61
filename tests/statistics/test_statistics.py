import json
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offlinekit
from offlinekit.fields import field as fields
from offlinekit.fields.field import ArrayField
from offlinekit.measure import columns as per_column


def figures(values, **options):
    return per_column.figures_of(ArrayField(np.asarray(values)), **options)


@pytest.mark.parametrize("block_bytes", [4, 400, 1 << 14, 1 << 22])
def test_variance_survives_a_large_mean(monkeypatch, block_bytes):
    monkeypatch.setattr(fields, "BLOCK_BYTES", block_bytes)
    noise = np.random.default_rng(0).normal(size=2000)
    values = (1e6 + (noise - noise.mean()) / noise.std()).astype(np.float32)
    assert round(figures(values)["std"][0], 2) == 1.00
    assert figures(np.float32([10000, 10001, 10002]))["std"][0] == pytest.approx(0.8165, abs=1e-4)


@given(st.integers(0, 2**32), st.sampled_from(["f2", "f4", "f8", "i8", "u1", "?"]), st.booleans())
def test_figures_equal_numpys(monkeypatch, seed, dtype, ordered):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(fields, "BLOCK_BYTES", int(rng.integers(200, 5000)))
    values = np.abs(rng.normal(0, 30, (rng.integers(1, 3000), 2, 2))).astype(dtype)
    values = np.sort(values, axis=0)[::-1] if ordered else values
    exact, ours = values.astype(np.float64), figures(values)
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(ours[name], getattr(np, name)(exact, axis=0), 1e-12, 1e-12)
    np.testing.assert_allclose(
        [ours["q01"], ours["q99"]], np.quantile(exact, [0.01, 0.99], axis=0), 1e-9
    )


def test_the_number_of_jobs_changes_no_bit(monkeypatch):
    monkeypatch.setattr(fields, "BLOCK_BYTES", 1000)
    values, results = np.random.default_rng(0).normal(size=(5000, 3)), []
    for jobs in (1, 2, 5):
        with offlinekit.workers(jobs):
            results.append(figures(values))
    np.testing.assert_equal(results[1:], results[:-1])


@pytest.mark.warns("not-finite-values")
def test_nan_and_infinity_are_counted_and_left_out(episodes, caplog):
    observations = [[1, np.nan], [np.inf, np.nan], [3, np.nan], [-np.inf, np.nan]]
    result = offlinekit.stats(episodes([4], observations=observations))
    assert result["fields"]["observations"] == {
        "count": [2, 0],
        "nan": [0, 4],
        "inf": [2, 0],
        "mean": [2, None],
        "std": [1, None],
        "min": [1, None],
        "max": [3, None],
        "q01": [1.02, None],
        "q99": [2.98, None],
    }
    assert "4 NaN and 2 infinite" in caplog.text


@pytest.mark.parametrize(("shape", "axis"), [((32, 32, 3), 3), ((3, 32, 32), 1)])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_images_get_figures_per_channel(shape, axis, dtype):
    images = np.random.default_rng(0).integers(0, 256, (5, *shape)).astype(dtype)
    channels, ours = np.moveaxis(images, axis, 0).reshape(3, -1).astype(float), figures(images)
    np.testing.assert_allclose([ours["mean"], ours["std"]], [channels.mean(1), channels.std(1)])
    np.testing.assert_allclose(
        [ours["q01"], ours["q99"]], np.quantile(channels, [0.01, 0.99], axis=1)
    )


def test_quantiles_from_a_sample_say_so(monkeypatch):
    monkeypatch.setattr(per_column, "_TAIL_BYTES", 100)
    ours = figures(np.arange(2000.0))
    assert ours["quantile_stride"] == 4 and ours["q99"] == np.quantile(np.arange(0, 2000, 4), 0.99)
    assert ours["mean"] == 999.5


def test_self_loops_and_the_indicator_are_left_out(episodes):
    dataset = episodes([2, 3, 1], [0, 2])
    absorbed, plain = offlinekit.stats(offlinekit.absorb(dataset)), offlinekit.stats(dataset)
    assert absorbed | {"history": None} == plain | {"history": None}


@pytest.fixture
def robots():
    """One robot, and its mixture with another that has fewer actions and no camera or rewards."""
    rng = np.random.default_rng(0)
    seen = {"state": rng.normal(size=(50, 2)), "camera": rng.integers(9, 99, (50, 8, 8, 3), "u1")}
    arrays = {"observations": seen, "actions": rng.normal(5, 1, (50, 2)), "rewards": np.ones(50)}
    other = {
        "observations": {"state": rng.normal(size=(30, 2))},
        "actions": rng.normal(size=(30, 1)),
    }
    wide, narrow = offlinekit.from_episodes([arrays]), offlinekit.from_episodes([other])
    return wide, offlinekit.mix(wide, narrow, pad=True)


def test_padding_counts_in_no_figure(robots):
    alone, mixed = map(offlinekit.stats, robots)
    assert mixed["returns"] == alone["returns"]
    for name, values in alone["fields"]["actions"].items():
        assert mixed["fields"]["actions"][name][1] == pytest.approx(values[1])
    for path in ("observations/camera", "rewards"):
        assert mixed["fields"][path] == alone["fields"][path]
    alone, mixed = (offlinekit.stats(each, layout="openpi", horizon=3) for each in robots)
    for name, values in alone["norm_stats"]["actions"].items():
        assert mixed["norm_stats"]["actions"][name][1] == pytest.approx(values[1])
    assert offlinekit.select(robots[1], where="return < 99").episodes == 1


def test_padding_does_not_count_in_a_normalization(robots):
    narrow = offlinekit.select(robots[1], episodes=1)
    for data, stats in product((robots[1], narrow), (lambda data: None, offlinekit.stats)):
        column = offlinekit.normalize(data, field="actions", stats=stats(data))["actions"][:50, 1]
        assert column.std() == pytest.approx(0 if data is narrow else 1)


def test_padding_is_no_fault(robots):
    for data in (robots[1], offlinekit.select(robots[1], episodes=1)):
        codes = [finding["code"] for finding in offlinekit.check(data)["findings"]]
        assert not {"black-camera", "frozen-values", "constant-column"}.intersection(codes)


def test_the_file(episodes, run):
    text = {"infos/note": np.array(["a", "b", "c", "d"], object)}
    offlinekit.save(
        offlinekit.mask(episodes([1, 3], **text), name="long", where="length > 1"), "in.h5"
    )
    run("stats", "in.h5", "in.h5", "--mask", "long", "-o", "stats.json")
    with open("stats.json") as file:
        content = json.load(file)
    assert list(content.pop("fields")) == ["observations", "actions", "rewards"]
    del content["history"], content["digest"]
    assert content == {
        "describes": {
            path: {"transforms": [], "differences": []}
            for path in ("observations", "actions", "rewards")
        },
        "format": "offlinekit-stats",
        "format_version": 1,
        "episodes": 2,
        "steps": 6,
        "returns": {"mean": 6, "std": 0, "min": 6, "max": 6},
        "lengths": {"mean": 3, "std": 0, "min": 3, "max": 3},
    }


def test_a_constant_column_is_reported(episodes, run):
    offlinekit.save(episodes([3], observations=[[1.0, 0], [2, 0], [3, 0]]), "in.h5")
    assert run("stats", "in.h5").stdout.count("constant") == 1


def test_robomimics_layout(episodes):
    images = np.stack([np.zeros((8, 8, 3), np.uint8), np.full((8, 8, 3), 255, np.uint8)])
    arrays = {
        "observations/x": [1.0, 3.0],
        "observations/camera": images,
        "actions": [[0.0, 5], [4, 5]],
    }
    result = offlinekit.stats(episodes([2], observations=None, **arrays), layout="robomimic")
    observations, actions = result["obs_normalization_stats"], result["action_normalization_stats"]
    assert observations["x"] == {"offset": [[2]], "scale": [[np.float32(1.001)]]}
    np.testing.assert_array_equal(observations["camera"]["offset"], np.full((1, 3, 8, 8), 0.5))
    assert actions == {"actions": {"offset": [[2, 5]], "scale": [[np.float32(4 / 1.999998), 1]]}}
