"""A shipped recipe takes data of any format as it is, and an ordinary run gives no warning."""

import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import offlinekit
from offlinekit.cli.main import cli
from tests.support.data import GOLDEN, rollouts, write_hdf5

SIZES = {"expert_episodes": 2, "imperfect_expert_episodes": 2, "offline_episodes": 3}
# The inputs of each recipe, and the counts that small data needs.
RECIPES = {
    "smodice": (["expert", "offline"], {"expert_episodes": 2}),
    "demodice": (["expert", "offline"], SIZES),
    "lobsdice": (["expert", "medium", "offline"], SIZES),
    "valuedice": (["expert"], {}),
    "dac": (["expert"], {"episodes": 3, "stride": 2}),
    **{name: (["data"], {}) for name in ("optidice", "td3-bc", "iql", "percent-bc", "robomimic")},
    "decision-transformer": (["data"], {}),
}


def prepared(recipe, data, output, caplog):
    inputs, sizes = RECIPES[recipe]
    caplog.clear()
    offlinekit.run(recipe, output, dict.fromkeys(inputs, data) | sizes)
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == []
    return offlinekit.load(Path(output, "dataset.hdf5"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_golden_file(recipe, tmp_path, caplog):
    assert prepared(recipe, GOLDEN / "expert.hdf5", tmp_path, caplog)["actions"].shape[1] == 3


@pytest.mark.parametrize("recipe", RECIPES)
def test_real_minari(recipe, real, tmp_path, caplog):
    arrays = prepared(recipe, real / "minari/D4RL/door/human-v2", tmp_path, caplog)
    assert arrays["actions"].shape[1] == 28 and arrays["has_next"].all()
    if recipe in ("optidice", "td3-bc", "iql"):
        assert len(arrays["actions"]) == 6729


@pytest.mark.parametrize("recipe", sorted(RECIPES.keys() - {"robomimic"}))
def test_every_format_with_dict_observations_gives_the_same_arrays(recipe, tmp_path, caplog):
    arrays = rollouts([6, 9, 4, 7, 8, 5], [True, False, True, True, False, True])
    plain = offlinekit.open(write_hdf5(tmp_path / "plain.hdf5", arrays))
    for name in ("observations", "next_observations"):
        values = arrays.pop(name)
        arrays |= {f"{name}/a": values[:, :1], f"{name}/b": values[:, 1:]}
    grouped = offlinekit.from_arrays(arrays)
    offlinekit.save(grouped, tmp_path / "canonical.hdf5")
    offlinekit.export(grouped, tmp_path / "minari-v0", to="minari")
    expected = prepared(recipe, plain, tmp_path / "expected", caplog)
    for data in (tmp_path / "canonical.hdf5", tmp_path / "minari-v0"):
        np.testing.assert_equal(prepared(recipe, data, tmp_path / "out", caplog), expected)


@pytest.mark.parametrize("recipe", RECIPES)
def test_discrete_actions_stay_as_they_are(recipe, tmp_path, caplog):
    arrays = rollouts([6, 9, 4, 7, 8, 5]) | {"actions": np.arange(39) % 4}
    offlinekit.export(offlinekit.from_arrays(arrays), tmp_path / "data-v0", to="minari")
    actions = prepared(recipe, tmp_path / "data-v0", tmp_path / "out", caplog)["actions"]
    assert set(actions.ravel().tolist()) <= {0, 1, 2, 3} and actions.max() > 1


def test_percent_bc_never_takes_the_stub_at_the_end(tmp_path):
    arrays = rollouts([5, 5, 2]) | {"rewards": -np.arange(1.0, 13)[::-1]}
    arrays["terminals"][-1] = arrays["timeouts"][-1] = False
    data = write_hdf5(tmp_path / "in.hdf5", arrays)
    offlinekit.run("percent-bc", tmp_path / "out", {"data": data, "percent": 50})
    assert offlinekit.load(tmp_path / "out/dataset.hdf5")["rewards"][0] == -7


def test_a_failed_run_leaves_the_earlier_outputs(tmp_path):
    offlinekit.run("td3-bc", tmp_path / "out", {"data": GOLDEN / "expert.hdf5"})
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    too_large = offlinekit.from_arrays(rollouts([4]) | {"actions": np.full((4, 1), 1e300)})
    with pytest.raises(offlinekit.DataError, match="float32 cannot"):
        offlinekit.run("td3-bc", tmp_path / "out", {"data": too_large})
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_a_seed_that_changes_nothing_is_refused(run):
    data = GOLDEN / "expert.hdf5"
    inputs = [f"--set=expert={data}", f"--set=offline={data}", "--set=expert_episodes=all"]
    assert "no effect" in run("run", "smodice", *inputs, "--seed=1", "-oa", status=2).stderr
    run("run", "valuedice", f"--set=expert={data}", "--seed=1", "-ob")


def following_advice(run, recipe, settings, word):
    """Run a recipe, each time adding what its refusal advises, until it is refused no more."""
    arguments = ["run", recipe, *(f"--set={key}={value}" for key, value in settings.items())]
    for _ in range(6):
        result = CliRunner().invoke(cli, [*arguments, "-o", "advised"])
        if result.exit_code == 0:
            return offlinekit.load("advised/dataset.hdf5")
        advice = re.findall(rf"--set ([\w-]+\.{word}=[\w/]+)", result.stderr)
        assert advice, result.stderr
        arguments += [f"--set={each}" for each in advice]
    raise AssertionError(arguments)


def with_observations(**members):
    arrays = rollouts([6, 9, 4, 7, 8, 5], [True, False, True, True, False, True])
    for name in ("observations", "next_observations"):
        arrays[f"{name}/state"] = arrays.pop(name)
        arrays |= {f"{name}/{member}": values for member, values in members.items()}
    return offlinekit.from_arrays(arrays, [6, 9, 4, 7, 8, 5])


@pytest.mark.parametrize("recipe", sorted(RECIPES.keys() - {"robomimic"}))
def test_a_camera_is_left_out_only_by_following_the_advice(recipe, run, caplog):
    inputs, sizes = RECIPES[recipe]
    offlinekit.save(with_observations(camera=np.ones((39, 8, 8, 3), np.uint8)), "filmed.hdf5")
    settings = dict.fromkeys(inputs, "filmed.hdf5") | sizes
    with pytest.raises(offlinekit.DataError, match="observations/camera"):
        offlinekit.run(recipe, "refused", settings)
    expected = prepared(recipe, with_observations(), "expected", caplog)
    np.testing.assert_equal(following_advice(run, recipe, settings, "drop"), expected)


def test_an_observation_of_one_input_is_left_out_only_by_following_the_advice(run, caplog):
    offlinekit.save(with_observations(), "expert.hdf5")
    offlinekit.save(with_observations(touch=np.ones((39, 2))), "offline.hdf5")
    settings = {"expert": "expert.hdf5", "offline": "offline.hdf5", "expert_episodes": 2}
    expected = prepared("smodice", "expert.hdf5", "expected", caplog)
    np.testing.assert_equal(following_advice(run, "smodice", settings, "drop"), expected)
