"""Each shipped recipe against its rule in plain NumPy, and against its own `--dry-run` commands."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import offlinekit
from offlinekit.recipes.file import shipped
from tests.support.data import GOLDEN, assert_golden, rollouts, write_hdf5
from tests.support.droid import write_tree
from tests.support.meanings import D4RL_MARK
from tests.support.methods import (
    KEYS,
    absorbed,
    assert_has,
    joined,
    qlearning_episodes,
    standardized,
    whole_episodes,
    with_indicator,
)
from tests.support.rules import assert_canonical


def test_every_shipped_recipe_has_its_test_and_is_listed(run):
    listed = json.loads(run("run", "--list", "--json").stdout)
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert list(listed) == list(shipped())
    for name, recipe in listed.items():
        assert recipe["description"] and f"def test_{name.replace('-', '_')}(" in tests


def test_smodice_on_the_golden_inputs(prepare):
    outputs = prepare(
        "smodice", expert=GOLDEN / "expert.hdf5", offline=GOLDEN / "offline.hdf5", expert_episodes=5
    )
    assert outputs.keys() == {"dataset", "demonstration", "stats"}
    assert_golden(outputs["dataset"], "mixture.npz")


@pytest.mark.parametrize("absorbing", [True, False])
def test_smodice(prepare, files, absorbing):
    outputs = prepare(
        "smodice", expert="expert", offline="offline", expert_episodes=3, absorbing=absorbing
    )
    experts = qlearning_episodes(files["expert"])[:3]
    mixture = joined(experts + qlearning_episodes(files["offline"]))
    mixture["experts"] = np.arange(len(mixture["rewards"])) < len(joined(experts)["rewards"])
    demonstration = joined(whole_episodes(files["expert"])[:1]) | {"experts": np.ones(12)}
    for name, rows in (("dataset", mixture), ("demonstration", demonstration)):
        rows = standardized(standardized(rows, mixture, 1e-10), mixture, 1e-10, ["rewards"])
        assert_has(outputs[name], absorbed(rows) if absorbing else rows)


def test_optidice(prepare, files):
    episodes = qlearning_episodes(files["offline"])
    rows = joined(episodes)
    rows = absorbed(standardized(standardized(rows, rows, 1e-10), rows, 1e-10, ["rewards"]))
    starts = np.cumsum([0] + [len(episode["rewards"]) for episode in episodes[:-1]])
    expected = rows | {"initial_observations": rows["observations"][starts]}
    assert_has(prepare("optidice", data="offline")["dataset"], expected)


def check_imperfect_mixture(prepare, files, recipe, others):
    sizes = {"expert_episodes": 2, "imperfect_expert_episodes": 3, "offline_episodes": 4}
    outputs = prepare(
        recipe, expert="expert", columns="0:2", **{name: name for name in others}, **sizes
    )
    narrow = {
        name: arrays | {"observations": arrays["observations"][:, :2]}
        for name, arrays in files.items()
    }
    experts = qlearning_episodes(narrow["expert"])
    imperfect = experts[2:5] + [e for name in others for e in qlearning_episodes(narrow[name])[:4]]
    for name, episodes in (("dataset", experts[:2] + imperfect), ("demonstration", experts[:2])):
        rows = with_indicator(standardized(joined(episodes), joined(imperfect), 1e-3))
        labels = np.arange(len(rows.pop("rewards"))) < 11 + 5
        assert_has(outputs[name], rows | {"experts": labels})
        assert "rewards" not in outputs[name]


def test_demodice(prepare, files):
    check_imperfect_mixture(prepare, files, "demodice", ["offline"])


@pytest.mark.parametrize("others", [["medium", "offline"], ["offline"]])
def test_lobsdice(prepare, files, others):
    check_imperfect_mixture(prepare, files, "lobsdice", others)


@pytest.fixture
def demonstrations(tmp_path):
    """Short, full, short, full, short; one flag ends them all, as ValueDICE's files have it."""
    arrays = rollouts([5, 12, 7, 12, 9], [True] * 5)
    np.savez(
        tmp_path / "demos.npz", **{key: arrays[key] for key in KEYS[:4]}, dones=arrays["terminals"]
    )
    episodes = whole_episodes(arrays)[:-1]
    return [
        episode | {"terminals": episode["terminals"] & (len(episode["rewards"]) < 12)}
        for episode in episodes
    ]


def test_valuedice(prepare, demonstrations):
    output = prepare("valuedice", expert="demos.npz", episodes=4, step_limit=12)["dataset"]
    drawn = [episode for episode in demonstrations if episode["actions"][0, 0] in output["actions"]]
    rows = joined(drawn)
    assert len(drawn) == 4
    assert_has(output, absorbed(standardized(rows, rows, 1e-3), entering=0, action=0))


def test_dac(prepare, demonstrations):
    output = prepare("dac", expert="demos.npz", episodes=5, step_limit=12, stride=3)["dataset"]
    kept = []
    for episode in demonstrations:
        offset = np.isin(episode["actions"][:3, 0], output["actions"]).argmax()
        kept += list(np.arange(len(episode["rewards"])) % 3 == offset)
    rows = absorbed(joined(demonstrations), loop=0, action=0)
    assert_has(output, {key: values[kept + [True] * 3] for key, values in rows.items()})


def test_td3_bc(prepare, files):
    rows = joined(qlearning_episodes(files["medium"]))
    assert_has(prepare("td3-bc", data="medium")["dataset"], standardized(rows, rows, 1e-3))


def test_iql(prepare, files):
    episodes, output = qlearning_episodes(files["medium"]), prepare("iql", data="medium")["dataset"]
    rows = joined(episodes)
    rows["rewards"] *= 1000 / np.ptp([episode["rewards"].sum() for episode in episodes])
    assert_has(output, rows | {"actions": rows["actions"].clip(-0.99999, 0.99999)})
    assert np.abs(output["actions"]).max() == np.float32(1 - 1e-5)


def test_iql_antmaze(prepare, files):
    arrays = files["medium"] | {"rewards": np.float32(files["medium"]["terminals"])}
    rows = joined(qlearning_episodes(arrays))
    expected = rows | {
        "actions": rows["actions"].clip(-0.99999, 0.99999),
        "rewards": rows["rewards"] - 1,
    }
    data = write_hdf5("maze", arrays | D4RL_MARK)
    assert_has(prepare("iql-antmaze", data=data)["dataset"], expected)


@pytest.mark.parametrize(("percent", "delayed"), [(100, False), (40, True)])
def test_decision_transformer(prepare, files, percent, delayed):
    output = prepare("decision-transformer", data="medium", percent=percent, delayed=delayed)[
        "dataset"
    ]
    episodes = whole_episodes(files["medium"])[:-1]
    for episode in episodes:
        rewards = episode["rewards"]
        episode["rewards"] = rewards = (
            np.eye(len(rewards))[-1] * rewards.sum() if delayed else rewards
        )
        episode |= {
            "returns_to_go": rewards[::-1].cumsum()[::-1] / 1000,
            "timesteps": np.arange(len(rewards)),
        }
    lengths = np.array([len(episode["rewards"]) for episode in episodes])
    ranking = np.argsort([-episode["rewards"].sum() for episode in episodes])
    best = np.sort(ranking[lengths[ranking].cumsum() <= lengths.sum() * percent // 100])
    keys = ("observations", "actions", "rewards", "returns_to_go", "timesteps")
    rows = standardized(
        joined([episodes[i] for i in best], keys), joined(episodes), 1e-6, ["observations"]
    )
    assert_has(output, rows | {"episodes/length": lengths[best]})


@pytest.mark.parametrize("discount", [1, 0.2])
def test_percent_bc(prepare, files, discount):
    episodes = qlearning_episodes(files["medium"])[:-1]
    scores = [np.polyval(episode["rewards"][::-1], discount) for episode in episodes]
    rows = joined([episodes[i] for i in np.sort(np.argsort(scores)[-int(0.3 * len(episodes)) :])])
    output = prepare("percent-bc", data="medium", percent=30, discount=discount)["dataset"]
    assert_has(output, standardized(rows, rows, 1e-3))


@pytest.mark.parametrize("goal", ["infos/goals", ""])
def test_sfp_bc(prepare, goal):
    rng, episodes = np.random.default_rng(0), []
    Path("episodes").mkdir()
    for number in range(11):
        episode = {key: rng.normal(size=(4, 2)) for key in ("states", "actions", "goals")}
        episode |= {
            "observations": np.zeros((4, 8, 8, 3), np.uint8),
            "terminals": np.arange(4) == 3,
        }
        np.save(f"episodes/{number}.npy", episode | {"timeouts": np.zeros(4, bool)})
        episodes.append(episode)
    rows = joined(episodes, ("states", "actions", "goals", "terminals"))
    expected = {
        "observations": np.hstack([rows["states"], rows["goals"]]) if goal else rows["states"],
        "actions": rows["actions"].clip(-0.995, 0.995),
        "timeouts": rows["terminals"],
        "terminals": np.zeros(44),
    }
    assert_has(prepare("sfp-bc", data="episodes", goal=goal)["dataset"], expected)


def test_robomimic(prepare):
    rng = np.random.default_rng(0)
    states, actions = rng.normal(size=(20, 6, 3)), rng.normal(size=(20, 6, 2))
    arrays = {
        f"data/demo_{i}/{k}": v[i]
        for i in range(20)
        for k, v in (("obs/state", states), ("actions", actions))
    }
    outputs = prepare("robomimic", data=write_hdf5("demos.hdf5", arrays), normalize=True)
    train, valid = (outputs["dataset"][f"masks/episodes/{name}"] for name in ("train", "valid"))
    assert valid.sum() == 2 and (train ^ valid).all()

    mean, std = states[train].mean((0, 1)), states[train].std((0, 1)) + 1e-3
    low, high = actions[train].min((0, 1)), actions[train].max((0, 1))
    scale = (high - low) / 1.999998
    offset = low + 0.999999 * scale
    expected = {"observations/state": (states - mean) / std, "actions": (actions - offset) / scale}
    assert_has(
        outputs["dataset"], {key: np.concatenate(values) for key, values in expected.items()}
    )
    observed, acted = outputs["robomimic_stats"].values()
    np.testing.assert_allclose(list(observed["state"].values()), [[mean], [std]], 1e-6)
    np.testing.assert_allclose(list(acted["actions"].values()), [[offset], [scale]], 1e-6)


def droid_actions(folder, trained=slice(None)):
    parts = []
    for path in sorted(Path(folder).glob("**/success/**/trajectory.h5")):
        with h5py.File(path) as file:
            pose, gripper = file["action/cartesian_position"][:], file["action/gripper_position"][:]
            rotation = Rotation.from_euler("xyz", pose[:, 3:]).as_matrix()[:, :2].reshape(-1, 6)
            moving = file["observation/controller_info/movement_enabled"][:]
            parts.append(np.column_stack([pose[:, :3], rotation, gripper])[moving])
    actions = np.concatenate(parts)
    return 2 * (actions - actions[trained].min(0)) / np.ptp(actions[trained], axis=0) - 1


def test_droid(prepare):
    write_tree("tree", 3, frames=10, idle=[0, 4, 9])
    output = prepare("droid", data="tree", image_size="16x16")["dataset"]
    trained = np.repeat(output["masks/episodes/train"], output["episodes/length"])
    assert_has(output, {"actions": droid_actions("tree", trained)})
    assert output["observations/images/wrist"].shape == (len(output["actions"]), 16, 16, 3)


def test_droid_on_the_real_episode(prepare, real):
    actions = prepare("droid", data=real / "droid")["dataset"]["actions"]
    assert actions.shape == (202, 10) and np.abs(actions).max() <= 1
    assert_has(assert_canonical("direct/dataset.hdf5"), {"actions": droid_actions(real / "droid")})


def test_advice_to_drop_an_option_with_a_value(run):
    Path("mine.toml").write_text(
        f'[steps.convert]\ninput = "{GOLDEN}/expert.hdf5"\nimage-size = "8x8"\noutput = "data"'
    )
    advice = run("run", "mine.toml", "-o", "out", status=1).stderr.split()[-2:]
    assert advice == ["--set", "convert.image-size="]
    run("run", "mine.toml", "-o", "out", *advice)


def test_sfp_bc_takes_other_data_with_no_goals(tmp_path, caplog):
    arrays = {"observations/a": np.ones((3, 2)), "observations/b": np.arange(3.0)}
    arrays |= {"infos/states": np.zeros((3, 5)), "actions": np.full((3, 1), 2.0)}
    offlinekit.run("sfp-bc", tmp_path, {"data": offlinekit.from_arrays(arrays, [3])})
    ready = offlinekit.load(tmp_path / "dataset.hdf5")
    assert ready["observations"].tolist() == [[1, 1, 0], [1, 1, 1], [1, 1, 2]]
    assert (ready["actions"] == 0.995).all() and not caplog.text
