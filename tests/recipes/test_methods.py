"""The recipes of more methods against their rules in plain NumPy, on flat and on Minari input."""

import itertools
import pickle
import re
import runpy
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import offlinekit
from offlinekit import training
from offlinekit.recipes.file import read_recipe
from tests.support.data import GOLDEN, rollouts, write_hdf5
from tests.support.meanings import D4RL_MARK
from tests.support.methods import (
    KEYS,
    absorbed,
    assert_has,
    joined,
    qlearning_episodes,
    standardized,
    whole_episodes,
)

LENGTHS = [12, 5, 7, 12, 3, 9, 12, 4, 6, 8, 12, 2, 10, 5]


@dataclass
class Input:
    path: str
    # Its episodes as they were recorded, those of them that finished, and as `--qlearning` reads.
    whole: list
    finished: list
    qlearning: list


@pytest.fixture(params=["flat", "minari"])
def make(request, tmp_path):
    """Write an input. Episodes of 12 steps time out, and so does the last, unflagged if flat."""
    numbers = itertools.count()

    def write(lengths=LENGTHS, **changes):
        seed = next(numbers)
        path = tmp_path / f"{seed}.hdf5"
        arrays = rollouts(lengths, [length < 12 for length in lengths], seed=seed)
        arrays["terminals"][-1] = arrays["timeouts"][-1] = False
        arrays["actions"] *= 1.2
        arrays |= {"costs": np.float32(np.random.default_rng(seed).random(sum(lengths)) < 0.4)}
        arrays |= changes
        whole = whole_episodes(arrays)
        if request.param == "flat":
            write_hdf5(path, arrays | D4RL_MARK)
            return Input(path, whole, whole[:-1], qlearning_episodes(arrays))
        whole[-1]["timeouts"][-1] = True
        groups = {}
        for number, episode in enumerate(whole):
            states = np.concatenate([episode["observations"], episode["next_observations"][-1:]])
            stored = {"observations": states, "infos/costs": np.append(0, episode["costs"])}
            stored |= {"actions": episode["actions"], "rewards": episode["rewards"]}
            stored |= {"terminations": episode["terminals"], "truncations": episode["timeouts"]}
            groups |= {f"episode_{number}/{name}": values for name, values in stored.items()}
        write_hdf5(path, groups)
        return Input(path, whole, whole, whole)

    write.is_flat = request.param == "flat"
    return write


def sums_to_go(values, discount):
    return np.array(
        [values[t:] @ discount ** np.arange(len(values) - t) for t in range(len(values))]
    )


def scaled_as_smodice(rows, by):
    return standardized(standardized(rows, by, 1e-10), by, 1e-10, ["rewards"])


@pytest.mark.parametrize(("experts", "others"), [(3, 4), (0, "all"), ("all", 0)])
def test_smodices_counts(prepare, make, experts, others):
    expert, offline = make(), make()
    counts = {"expert_episodes": experts, "offline_episodes": others}
    outputs = prepare("smodice", expert=expert.path, offline=offline.path, **counts)
    first, second = (None if count == "all" else count for count in (experts, others))
    mixture = joined(expert.qlearning[:first] + offline.qlearning[:second])
    assert_has(outputs["dataset"], absorbed(scaled_as_smodice(mixture, mixture)))
    assert_has(
        outputs["demonstration"], absorbed(scaled_as_smodice(joined(expert.whole[:1]), mixture))
    )


def test_smodice_with_a_mismatched_demonstration(prepare, make, tmp_path):
    expert, offline = make(), make()
    walks = np.random.default_rng(0).normal(size=(2, 9, 2)).cumsum(1)
    arrays = {"observations": walks[:, :-1], "next_observations": walks[:, 1:]}
    (tmp_path / "other.pkl").write_bytes(pickle.dumps(arrays | {"actions": np.ones((2, 8, 5))}))
    settings = {"demonstration_columns": "0:2", "demonstration_steps": 6, "absorbing": False}
    inputs = {"expert": expert.path, "offline": offline.path, "demonstration": "other.pkl"}
    outputs = prepare("smodice", **inputs, **settings, expert_episodes=3)
    states = joined(expert.qlearning[:3] + offline.qlearning)["observations"]
    first = {name: values[0, :6] for name, values in arrays.items()}
    assert_has(
        outputs["demonstration"], standardized(first, {"observations": states[:, :2]}, 1e-10)
    )
    assert outputs["dataset"]["observations"].shape == states.shape


def test_smodice_with_success_examples_and_no_expert(prepare, make):
    offline = make()
    settings = {"expert_episodes": 0, "absorbing": False, "example_count": 10}
    outputs = prepare(
        "smodice", offline=offline.path, examples="steps_until(terminals) <= 2", **settings
    )
    assert outputs.keys() == {"dataset", "examples", "stats"}
    states = joined(offline.qlearning)["observations"]
    pool = np.concatenate([e["observations"][-3:-1] for e in offline.whole if e["terminals"][-1]])
    pool = (pool - states.mean(0)) / (states.std(0) + 1e-10)
    distances = np.abs(outputs["examples"]["observations"][:, None] - pool).max(axis=2)
    assert distances.min(axis=1).max() < 1e-5 and len(set(distances.argmin(axis=1))) == 10


def assert_dwbc(arrays, experts, others, from_expert):
    rows = joined(experts + others)
    steps = np.arange(len(rows["rewards"]))
    flags = [np.full(len(e["rewards"]), any(e is x for x in from_expert)) for e in experts + others]
    rows |= {"experts": steps < len(joined(experts)["rewards"]), "flag": np.concatenate(flags)}
    assert_has(arrays, standardized(rows, rows, 1e-3))


@pytest.mark.parametrize("moved", [0, 3])
def test_dwbc(prepare, make, moved):
    expert, offline = make(), make()
    counts = {"expert_episodes": 2, "imperfect_expert_episodes": moved, "offline_episodes": 9}
    arrays = prepare("dwbc", expert=expert.path, offline=offline.path, **counts)["dataset"]
    others = offline.whole[:9] + expert.whole[2 : 2 + moved]
    assert_dwbc(arrays, expert.whole[:2], others, expert.whole)


def test_dwbc_on_a_replay_buffer(prepare, make):
    replay = make([2, 3, 4] * 45)
    ranked = np.argsort([-episode["rewards"].sum() for episode in replay.finished])
    chosen = ranked[: len(ranked) // 20][1::2]
    experts = [episode for n, episode in enumerate(replay.finished) if n in chosen]
    others = [episode for n, episode in enumerate(replay.finished) if n not in chosen]
    assert_dwbc(prepare("dwbc", replay=replay.path)["dataset"], experts, others, experts)


@pytest.mark.parametrize("stride", [1, 2])
def test_iq_learn(prepare, make, stride):
    expert = make()
    arrays = prepare("iq-learn", expert=expert.path, episodes=6, stride=stride)["dataset"]
    drawn = [episode for episode in expert.whole if episode["actions"][0, 0] in arrays["actions"]]
    thinned = [{key: e[key][::stride][: len(e[key]) // stride] for key in KEYS} for e in drawn]
    assert len(drawn) == 6 and arrays["experts"].all()
    assert_has(arrays, joined(thinned))


def test_iq_learn_on_pixels(prepare, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    arrays = {"observations": frames[:-1], "next_observations": frames[1:], "actions": [0, 1, 2]}
    write_hdf5(tmp_path / "atari", arrays | {"terminals": [False, False, True]})
    output = prepare("iq-learn", expert="atari", episodes="all", pixels=True)["dataset"]
    assert_has(output, {"next_observations": frames[1:] / 255, "actions": [0, 1, 2]})


def test_rebrac(prepare, make):
    data = make()
    arrays = prepare("rebrac", data=data.path, reward_scale=100, standardize=True)["dataset"]
    rows = joined(data.qlearning)
    # Where an episode has no next action, its last is repeated.
    following = [
        np.concatenate([whole["actions"][1:], whole["actions"][-1:]])[: len(read["actions"])]
        for whole, read in zip(data.whole, data.qlearning, strict=True)
    ]
    rows |= {"rewards": 100 * rows["rewards"], "next_actions": np.concatenate(following)}
    assert_has(arrays, standardized(rows, rows, 1e-3))


@pytest.mark.parametrize("sparse", [False, True])
def test_cal_ql(prepare, make, sparse):
    data = make(rewards=np.float32(np.arange(sum(LENGTHS)) % 4 == 0))
    settings = {"reward_scale": 10, "reward_bias": -5, "discount": 0.9, "sparse": sparse}
    arrays = prepare("cal-ql", data=data.path, **settings)["dataset"]
    rewards = [10 * episode["rewards"] - 5 for episode in data.qlearning]
    returns = [0 * r - 5 / 0.1 if sparse and r[-1] == -5 else sums_to_go(r, 0.9) for r in rewards]
    rows = joined(data.qlearning)
    rows |= {"rewards": np.concatenate(rewards), "returns_to_go": np.concatenate(returns)}
    assert_has(arrays, standardized(rows, rows, 1e-3))


@pytest.mark.parametrize("locomotion", [False, True])
def test_corl_iql(prepare, make, locomotion):
    data = make([*LENGTHS, 40])
    settings = {"scale_rewards": True} if locomotion else {"reward_shift": -1}
    arrays = prepare("corl-iql", data=data.path, **settings)["dataset"]
    rows = joined(data.qlearning)
    returns = [episode["rewards"].sum() for episode in data.qlearning[: len(data.finished)]]
    rewards = rows["rewards"] * 1000 / np.ptp(returns) if locomotion else rows["rewards"] - 1
    assert_has(arrays, standardized(rows, rows, 1e-3) | {"rewards": rewards})


def test_rlpd(prepare, make):
    data = make()
    arrays, rows = prepare("rlpd", data=data.path)["dataset"], joined(data.qlearning)
    gaps = np.linalg.norm(rows["observations"][1:] - rows["next_observations"][:-1], axis=1)
    dones = np.append((gaps > 1e-6) | (rows["terminals"][:-1] == 1), True)
    assert_has(arrays, rows | {"actions": rows["actions"].clip(-1 + 1e-5, 1 - 1e-5)})
    assert_has(arrays, {"masks": 1 - rows["terminals"], "dones": dones})
    assert np.abs(arrays["actions"]).max() == np.float32(1 - 1e-5)


@pytest.mark.parametrize("method", ["standard", "min-max"])
def test_diffuser(prepare, make, method):
    data = make()
    arrays = prepare("diffuser", data=data.path, method=method)["dataset"]
    rewards = [episode["rewards"] - 100 * episode["terminals"] for episode in data.finished]
    expected = {"returns_to_go": np.concatenate([sums_to_go(each, 0.99) for each in rewards])}
    for key, values in joined(data.finished, ["observations", "actions"]).items():
        standard = (values - values.mean(0)) / values.std(0)
        limits = 2 * (values - values.min(0)) / np.ptp(values, axis=0) - 1
        expected[key] = standard if method == "standard" else limits
    assert_has(arrays, expected | {"episodes/length": [len(each) for each in rewards]})


@pytest.mark.parametrize("success", ["", "observations[0] > 0"])
def test_ogbench(prepare, make, success):
    data = make()
    if make.is_flat:
        # OGBench's own layout: each episode has one more row, which is flagged.
        rows = {
            "observations": [[*e["observations"], e["next_observations"][-1]] for e in data.whole],
            "actions": [[*e["actions"], e["actions"][0]] for e in data.whole],
            "terminals": [
                np.arange(len(e["actions"]) + 1) == len(e["actions"]) for e in data.whole
            ],
        }
        data.path = data.path.with_suffix(".npz")
        np.savez(data.path, **{name: np.concatenate(parts) for name, parts in rows.items()})
    prepare("ogbench", data=data.path, success=success)
    expected = joined(data.whole, KEYS[:3])
    expected["terminals"] = (expected["observations"][:, 0] > 0) & bool(success)
    expected |= {"rewards": expected["terminals"] - 1} if success else {}
    assert_has(offlinekit.load("direct/dataset.hdf5"), expected)
    assert offlinekit.open("direct/dataset.hdf5").lengths.tolist() == LENGTHS


@pytest.mark.parametrize(
    ("mode", "rule"),
    [
        ("all", lambda cost: True),
        ("safe", lambda cost: cost <= 1.5),
        ("risky", lambda cost: cost >= 3),
        ("boundary", lambda cost: 0.75 < cost <= 2.25),
    ],
)
def test_safe_rl(prepare, make, mode, rule):
    data = make()
    settings = {"mode": mode, "cost_limit": 1.5, "discount": 0.95, "append_cost": True}
    arrays = prepare("safe-rl", data=data.path, **settings)["dataset"]
    kept = []
    for episode in data.finished:
        cost = sums_to_go(episode["costs"], 0.95)[0]
        more = {
            "infos/costs": episode["costs"],
            "infos/costs_to_go": sums_to_go(episode["costs"], 1),
        }
        more |= {"returns_to_go": sums_to_go(episode["rewards"], 1), "actions": episode["actions"]}
        more["observations"] = np.pad(
            episode["observations"], ((0, 0), (0, 1)), constant_values=cost
        )
        kept += [more] if rule(cost) else []
    assert_has(arrays, joined(kept, kept[0]))


def test_safe_rls_density_filter(prepare, make):
    rng = np.random.default_rng(0)
    data = make([3] * 150, rewards=np.float32(rng.integers(2, size=450)))
    arrays = prepare("safe-rl", data=data.path, density=True)["dataset"]
    totals = np.array(
        [[episode["costs"].sum(), episode["rewards"].sum()] for episode in data.finished]
    )
    cells = [*map(tuple, (totals - totals.min(0)) // (np.ptp(totals, axis=0) / [10, 50]))]
    expected = {cell: min(count, 5) for cell, count in Counter(cells).items() if count > 2}
    assert len(expected) < len(set(cells))
    assert Counter(cells[episode] for episode in arrays["episodes/source_episode"]) == expected


@pytest.mark.parametrize("epsilon", [2.0, -2.0])
def test_safe_rl_cuts_out_a_region_and_then_the_best_of_one_side(prepare, make, epsilon):
    data = make([5] * 60)
    cost, gain = np.array([[e["costs"].sum(), e["rewards"].sum()] for e in data.finished]).T
    shares = [(each - each.min()) / np.ptp(each) for each in (cost, gain)]
    kept = ~((shares[0] <= 0.45) & (shares[1] >= 0.7))
    side = kept & ((cost <= 1.5) == (epsilon > 0))
    expected = np.flatnonzero(kept & ~(side & (gain >= gain[side].max() - 2)))
    assert len(expected) < kept.sum() < len(kept)
    region = "attrs/cost_share <= 0.45 and attrs/return_share >= 0.7"
    settings = {"cut_out": region, "epsilon": epsilon}
    arrays = prepare("safe-rl", data=data.path, cost_limit=1.5, **settings)["dataset"]
    assert arrays["episodes/source_episode"].tolist() == expected.tolist()


def settings_for(recipe, path):
    counts = {"expert_episodes": 2, "offline_episodes": 3}
    return {
        "smodice": {"expert": path, "offline": path, **counts},
        "dwbc": {"expert": path, "offline": path, **counts},
        "iq-learn": {"expert": path, "episodes": 3, "stride": 2},
        "safe-rl": {"data": path, "cost": "norm(actions) > 1"},
    }.get(recipe, {"data": path})


RECIPES = ["smodice", "dwbc", "iq-learn", "rebrac", "cal-ql", "corl-iql", "diffuser", "ogbench"]
RECIPES += ["rlpd", "safe-rl"]


def assert_runs_quietly_and_samples(recipe, path, folder, caplog):
    offlinekit.run(recipe, folder, settings_for(recipe, path))
    (line,) = re.findall(r"Sample with: (.*)", read_recipe(recipe).description)

    class Buffer:
        def sample(self, count):
            return training.UniformSampler(folder / "dataset.hdf5", count).sample()

    line = line.replace('"dataset.hdf5"', repr(str(folder / "dataset.hdf5")))
    batch = eval(line, {**vars(training), "replay_buffer": Buffer()}).sample()
    assert len(batch["observations"]) == len(batch["actions"]) >= 32
    assert not caplog.text


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_is_quiet_on_the_golden_file_and_its_sampler_works(recipe, tmp_path, caplog):
    assert_runs_quietly_and_samples(recipe, GOLDEN / "offline.hdf5", tmp_path, caplog)


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_is_quiet_on_real_minari_data(recipe, real, tmp_path, caplog):
    assert_runs_quietly_and_samples(recipe, real / "minari/D4RL/door/human-v2", tmp_path, caplog)


def test_the_otr_example_rewards_the_steps_of_its_demonstrations_most(tmp_path):
    otr = runpy.run_path(str(Path(__file__).parents[2] / "examples/otr.py"))
    east, north = np.eye(2)
    # Half of the mass that must go east has to come from the north, at a cost of 1.
    rewards = otr["transport_rewards"](np.array([east, north]), np.array([east, east]))
    np.testing.assert_allclose(rewards, [5, 5 * np.exp(-5 / 2)])

    write_hdf5(tmp_path / "data", rollouts([6] * 30, width=8))
    result, raw = (
        otr["relabelled"](tmp_path / "data"),
        offlinekit.open(tmp_path / "data", qlearning=True),
    )
    assert np.ptp(result.returns) == pytest.approx(1000)
    means = result.returns / result.lengths
    assert set(np.argsort(-means)[:10]) == set(np.argsort(-raw.returns)[:10])
