"""Each shipped recipe against its rule in plain NumPy, and against its own `--dry-run` commands."""

import json
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from offlinekit.recipes.file import shipped
from tests.support.data import GOLDEN, assert_golden, read_hdf5, rollouts, write_hdf5
from tests.support.droid import write_tree
from tests.support.rules import assert_canonical

KEYS = ("observations", "actions", "next_observations", "rewards", "terminals")


@pytest.fixture
def prepare(run):
    """Run a recipe, check that its shell commands give the same files, and return the outputs."""

    def read(path):
        return json.loads(path.read_text()) if path.suffix == ".json" else read_hdf5(path)

    def both_ways(recipe, **parameters):
        settings = [f"--set={key}={value}" for key, value in parameters.items()]
        run("run", recipe, *settings, "-o", "direct")
        for line in run("run", recipe, *settings, "-o", "by hand", "--dry-run").stdout.splitlines():
            run(*shlex.split(line)[1:])
        outputs = {path.stem: read(path) for path in Path("direct").iterdir()}
        np.testing.assert_equal({p.stem: read(p) for p in Path("by hand").glob("*.*")}, outputs)
        return outputs

    return both_ways


@pytest.fixture
def files(tmp_path):
    """Three D4RL files. Episodes of 12 steps time out; each file ends in an unflagged tail."""

    def write(name, seed):
        lengths = [12, 5, 7, 12, 3, 9, 12, 4, 6, 8, 12, 2, 10, 5]
        arrays = rollouts(lengths, [length < 12 for length in lengths], seed=seed)
        arrays["terminals"][-1] = False
        arrays["actions"] *= 1.2
        write_hdf5(tmp_path / name, arrays)
        return arrays

    return {name: write(name, seed) for seed, name in enumerate(("expert", "medium", "offline"))}


def whole_episodes(arrays):
    """Cut after each flag. The last is the unflagged tail."""
    cuts = np.flatnonzero(arrays["terminals"] | arrays["timeouts"]) + 1
    return [
        {key: arrays[key][rows] for key in arrays}
        for rows in np.split(np.arange(len(arrays["rewards"])), cuts)
    ]


def qlearning_episodes(arrays):
    """Timeout rows and the file's last row go, and the next observation is the following row."""
    last = np.arange(len(arrays["rewards"])) == len(arrays["rewards"]) - 1
    following = np.roll(arrays["observations"], -1, axis=0)
    episodes = whole_episodes(
        arrays | {"next_observations": following, "goes": arrays["timeouts"] | last}
    )
    return [{key: episode[key][~episode["goes"]] for key in KEYS} for episode in episodes]


def joined(episodes, keys=KEYS):
    return {
        key: np.concatenate([episode[key] for episode in episodes]).astype(float) for key in keys
    }


def standardized(rows, by, eps, keys=("observations", "next_observations")):
    mean, std = by[keys[0]].mean(0), by[keys[0]].std(0)
    return rows | {key: (rows[key] - mean) / (std + eps) for key in keys}


def with_indicator(rows):
    return rows | {
        key: np.pad(rows[key], ((0, 0), (0, 1))) for key in ("observations", "next_observations")
    }


def absorbed(rows, entering=1, loop=1, action=1):
    rows, ends = with_indicator(rows), rows["terminals"] == 1
    state = np.eye(rows["observations"].shape[1])[-1]
    rows["next_observations"][ends] = state
    loops = {key: values[ends] for key, values in rows.items()}
    loops["observations"][:], loops["rewards"][:], loops["terminals"][:] = state, 0, loop
    loops["actions"] *= action
    rows["terminals"] = rows["terminals"] * entering
    return {key: np.concatenate([rows[key], loops[key]]) for key in rows}


def assert_has(arrays, expected):
    for key, values in expected.items():
        assert arrays[key].shape == np.shape(values), key
        np.testing.assert_allclose(arrays[key], values, 1e-5, 1e-5, err_msg=key)


def test_every_shipped_recipe_has_its_test_and_is_listed(run):
    listed = json.loads(run("run", "--list", "--json").stdout)
    assert list(listed) == list(shipped()) and len(listed) == 14
    for name, recipe in listed.items():
        assert recipe["description"] and f"test_{name.replace('-', '_')}" in globals()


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
    rows = joined(qlearning_episodes(files["medium"]))
    expected = rows | {
        "actions": rows["actions"].clip(-0.99999, 0.99999),
        "rewards": rows["rewards"] - 1,
    }
    assert_has(prepare("iql-antmaze", data="medium")["dataset"], expected)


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
    episodes = qlearning_episodes(files["medium"])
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
    outputs = prepare("robomimic", data=write_hdf5("demos.hdf5", arrays))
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


def droid_actions(folder):
    parts = []
    for path in sorted(Path(folder).glob("**/success/**/trajectory.h5")):
        with h5py.File(path) as file:
            pose, gripper = file["action/cartesian_position"][:], file["action/gripper_position"][:]
            rotation = Rotation.from_euler("xyz", pose[:, 3:]).as_matrix()[:, :2].reshape(-1, 6)
            moving = file["observation/controller_info/movement_enabled"][:]
            parts.append(np.column_stack([pose[:, :3], rotation, gripper])[moving])
    actions = np.concatenate(parts)
    return 2 * (actions - actions.min(0)) / np.ptp(actions, axis=0) - 1


def test_droid(prepare):
    write_tree("tree", 3, frames=10, idle=[0, 4, 9])
    output = prepare("droid", data="tree", image_size="16x16")["dataset"]
    assert_has(output, {"actions": droid_actions("tree")})
    assert output["observations/images/wrist"].shape == (len(output["actions"]), 16, 16, 3)


def test_droid_on_the_real_episode(prepare, real):
    actions = prepare("droid", data=real / "droid")["dataset"]["actions"]
    assert actions.shape == (202, 10) and np.abs(actions).max() <= 1
    assert_has(assert_canonical("direct/dataset.hdf5"), {"actions": droid_actions(real / "droid")})


@pytest.mark.parametrize("to", ["minari", "robomimic", None])
def test_an_input_that_is_not_flat_gets_advice_that_works(run, to):
    writing = ["export", "--to", to] if to else ["convert"]
    run(*writing, GOLDEN / "offline.hdf5", "-o", "data-v0")
    arguments = ["run", "td3-bc", "--set", "data=data-v0", "-o", "out"]
    advice = run(*arguments, status=1).stderr.split()[-2:]
    assert advice[0] == "--set" and advice[1].endswith(".qlearning=false")
    run(*arguments, *advice)
    assert read_hdf5("out/dataset.hdf5")["N"] == 547


def test_advice_to_drop_an_option_with_a_value(run):
    Path("mine.toml").write_text(
        f'[steps.convert]\ninput = "{GOLDEN}/expert.hdf5"\nimage-size = "8x8"\noutput = "data"'
    )
    advice = run("run", "mine.toml", "-o", "out", status=1).stderr.split()[-2:]
    assert advice == ["--set", "convert.image-size="]
    run("run", "mine.toml", "-o", "out", *advice)
