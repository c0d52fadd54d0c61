import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import offlinekit
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField
from offlinekit.storage import cache
from tests.support.data import counting, write_hdf5
from tests.support.rules import manifest_of


def test_it_replaces_and_adds_fields_and_columns(episodes):
    def relabel(episode):
        moved = (episode["next_observations"] - episode["observations"])[:, 0]
        return {
            "rewards": moved,
            "cost": {"x": -moved},
            "score": moved.sum(),
            "success": len(moved) > 2,
        }

    result = offlinekit.apply(episodes([2, 3]), relabel)
    assert result["rewards"][:].tolist() == [1, 0.5, 1, 1, 0.5]
    assert result["infos/cost/x"][:].tolist() == [-1, -0.5, -1, -1, -0.5]
    assert result.columns["attrs/score"].tolist() == [1.5, 2.5] == result.returns.tolist()
    assert result.columns["success"].tolist() == [False, True]
    assert not result.manifest.rewards_are_original


def test_it_may_write_into_the_episode_and_return_it(episodes):
    def double_long_ones(episode):
        episode["rewards"] *= 2 if len(episode["rewards"]) > 2 else 1
        return episode

    dataset = episodes([2, 3])
    result = offlinekit.apply(dataset, double_long_ones)
    assert result["rewards"][:].tolist() == [0, 1, 4, 6, 8]
    assert dataset["rewards"][:].tolist() == [0, 1, 2, 3, 4]
    assert result["observations"] is dataset["observations"]


@pytest.mark.parametrize(
    "function",
    [
        lambda e: {key: e[key] * 10 for key in ("observations", "next_observations")},
        lambda e: {
            "observations": np.vstack([e["observations"], e["next_observations"][-1:]]) * 10
        },
    ],
)
def test_new_observations_keep_their_final_values(episodes, function, caplog):
    arrays = offlinekit.load(offlinekit.apply(episodes([2, 1]), function))
    assert arrays["next_observations"].ravel().tolist() == [10, 15, 25]
    assert arrays["has_next"].all() and not caplog.text


@pytest.mark.warns("final-values-lost")
def test_a_final_value_is_never_stale_or_invented(episodes, flat, caplog):
    def shift(episode):
        episode["observations"] += 100
        return episode

    arrays = offlinekit.load(offlinekit.apply(episodes([2, 1]), shift))
    assert arrays["next_observations"].ravel().tolist() == [101, 101, 102]
    assert arrays["has_next"].tolist() == [True, False, False] and "return T+1 rows" in caplog.text

    both = lambda e: {key: e[key] + 1 for key in ("observations", "next_observations")}  # noqa: E731
    assert not offlinekit.apply(flat(counting(3, [2])), both).has_final().any()


def test_types_that_vary_are_widened_and_columns_may_be_missing(episodes):
    def function(episode):
        is_short = len(episode["rewards"]) == 1
        return {"rewards": [1], "label": "short"} if is_short else {"rewards": [0.5, 0.25]}

    result = offlinekit.apply(episodes([1, 2]), function)
    assert result["rewards"][:].tolist() == [1, 0.5, 0.25]
    assert result.columns["label"].tolist() == ["short", ""]
    assert result.missing["label"].tolist() == [False, True]


def test_it_gets_the_columns_and_only_the_fields_asked_for(episodes):
    seen = []
    dataset = offlinekit.mix(episodes([1]), episodes([1]), label=["a", "b"])
    offlinekit.apply(dataset, lambda e: seen.append(e) or {"x": 1}, fields="rewards")
    assert [episode["episodes/label"] for episode in seen] == ["a", "b"]
    assert {key for key in seen[0] if "/" not in key} == {"rewards", "has_next"}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda e: None, "episode 0: <lambda> returned NoneType"),
        (lambda e: {"rewards": [1.0, 2.0]}, r"episode 1: .* shape \(2,\) for 3 steps"),
        (lambda e: {"rewards": 1.0}, r"shape \(\) for 2 steps"),
        (lambda e: {"rewards": e["observations"].repeat(2, 1)}, "one number per"),
        (lambda e: {"x": np.eye(len(e["rewards"]))}, "episode 1: .* another shape or type"),
        (lambda e: {"x": e["rewards"]} if len(e["rewards"]) > 2 else {}, "episode 0: .* no new"),
        (lambda e: {"next_observations": e["observations"]}, "cannot change alone"),
        (
            lambda e: {"observations": e["rewards"], "next_observations": e["rewards"]},
            "a step later",
        ),
        (lambda e: {"x": [object()] * 2}, "makes no array"),
        (lambda e: e["reward"], "episode 0: <lambda> raised KeyError: 'reward'"),
    ],
)
def test_a_wrong_result_names_the_episode(episodes, function, message):
    with pytest.raises(offlinekit.DataError, match=message):
        offlinekit.apply(episodes([2, 3]), function)


def test_results_past_the_memory_budget_go_to_disk(episodes, monkeypatch):
    monkeypatch.setattr(cache, "reserve", lambda owner, nbytes: False)
    result = offlinekit.apply(episodes([2, 3]), lambda e: {"x": e["observations"].repeat(4, 1)})
    for dataset in (result, pickle.loads(pickle.dumps(result))):
        np.testing.assert_equal(dataset["infos/x"][1:4], np.arange(1, 4)[:, None].repeat(4, 1))


RECIPE = '[steps.apply]\ninput = "in.hdf5"\nfunction = "my_rewards:negate"\noutput = "out.hdf5"'


@pytest.fixture
def module(run, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_hdf5("in.hdf5", counting(3, [2]))
    Path("mine.toml").write_text(RECIPE)
    Path("my_rewards.py").write_text(
        "open('imported', 'w').close()\ndef negate(e):\n    return {'rewards': -e['rewards']}\n"
    )
    yield
    sys.modules.pop("my_rewards", None)


def test_from_the_shell(run, module):
    run("apply", "in.hdf5", "--function", "my_rewards:negate", "-o", "out.hdf5")
    assert offlinekit.load("out.hdf5")["rewards"].tolist() == [0, -1, -2]
    assert manifest_of("out.hdf5")["history"][-1]["options"]["function"] == "my_rewards:negate"
    for wrong, said in (("my_rewards:negat", "Did you mean negate"), ("my_rewards.py", "as in")):
        assert said in run("apply", "in.hdf5", "--function", wrong, "-o", "x", status=2).stderr


def test_a_recipe_runs_only_code_that_its_user_allows(run, module):
    said = run("run", "mine.toml", "-o", "out", "--import", "other", status=1).stderr
    assert said.endswith("add --import my_rewards\n") and not Path("imported").exists()
    with pytest.raises(offlinekit.DataError, match="my_rewards"):
        offlinekit.run("mine.toml", "out")
    run("run", "mine.toml", "-o", "out", *said.split()[-2:])
    assert offlinekit.load("out/out.hdf5")["rewards"].tolist() == [0, -1, -2]


def test_a_recipe_takes_a_dataset_and_a_function_from_python(run, module, episodes):
    parameters = {"apply.input": episodes([2]), "apply.function": lambda e: {"rewards": [7, 7]}}
    offlinekit.run("mine.toml", "out", parameters)
    assert offlinekit.load("out/out.hdf5")["rewards"].tolist() == [7, 7]


def test_bytes_stay_bytes(tmp_path):
    blobs = [b"\xff\x00", b"\xfe\x00\x00"]
    arrays = counting(2, [1], **{"infos/blob": np.array([np.void(b"\xff\x00")] * 2)})
    dataset = offlinekit.open(write_hdf5(tmp_path / "in.hdf5", arrays))
    offlinekit.save(offlinekit.apply(dataset, lambda e: e | {"new": blobs}), tmp_path / "out.hdf5")
    loaded = offlinekit.load(tmp_path / "out.hdf5")
    assert (loaded["infos/blob"].tolist(), loaded["infos/new"].tolist()) == (blobs[:1] * 2, blobs)


def test_an_array_takes_the_place_of_a_group_and_the_reverse(episodes):
    names, dataset = ("observations", "next_observations"), episodes([2, 3])
    nested = offlinekit.apply(dataset, lambda e: {n: {"a": e[n], "b": -e[n]} for n in names})
    assert nested.paths("observations") == ["observations/a", "observations/b"]
    flat = offlinekit.apply(nested, lambda e: {n: -e[f"{n}/b"] for n in names})
    np.testing.assert_equal(offlinekit.load(flat), offlinekit.load(dataset))


def test_its_module_is_an_input_and_its_exit_an_error(episodes, run):
    Path("quits.py").write_text(code := "def now(e): exit(0)\ndef never(e): return {'n': 1}")
    offlinekit.save(episodes([2]), "in.hdf5")
    run("apply", "in.hdf5", "--function", "quits:now", "-o", "out.hdf5", status=1)
    run("apply", "in.hdf5", "--function", "quits:never", "-o", "quits.py", status=1)
    assert Path("quits.py").read_text() == code


@pytest.mark.parametrize(
    ("function", "decodes", "brightness"),
    [
        (lambda e: {"rewards": 2 * e["rewards"]}, False, 9),
        (lambda e: e | {"rewards": 2 * e["rewards"]}, False, 9),
        (lambda e: e.update(rewards=2 * e["rewards"]) or e, False, 9),
        (lambda e: {**e, "rewards": 2 * e["rewards"]}, True, 9),
        (lambda e: dict(copy.deepcopy(e).items()) | {"rewards": 2 * e["rewards"]}, True, 9),
        (lambda e: e.get("infos/camera").fill(1) or e | {"rewards": 2 * e["rewards"]}, True, 1),
    ],
)
def test_frames_are_read_only_if_the_function_looks_at_them(
    episodes, function, decodes, brightness
):
    sizes = []
    frames = ArrayField(np.full((3, 8, 8, 3), 9, np.uint8))
    camera = views.Mapped(lambda rows: sizes.append(len(rows)) or rows, frames)
    result = offlinekit.apply(episodes([3]).with_rows({"infos/camera": camera}), function)
    assert any(sizes) == decodes and result["rewards"][:].tolist() == [0, 2, 4]
    assert (result["infos/camera"][:] == brightness).all()
