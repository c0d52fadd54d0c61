"""Huge values in held-out episodes change nothing that is trained on, with default settings."""

from dataclasses import replace

import numpy as np
import pytest

import offlinekit as ok
from offlinekit import training
from offlinekit.dataset import splits
from tests.recipes.test_believe_the_file import RECIPES as OFFLINE_RL

HELD_OUT = [1, 4, 8]


def recording(seed, poison, name="valid"):
    rng, episodes = np.random.default_rng(seed), []
    for number, steps in enumerate(rng.integers(6, 12, 10)):
        states = rng.normal(0, 3, 4) + rng.normal(0, 0.1, (steps + 1, 4)).cumsum(0)
        arrays = {"observations": states, "actions": rng.uniform(-1, 1, (steps, 3))}
        arrays |= {"rewards": np.float64(rng.random(steps) < 0.4), "infos/costs": rng.random(steps)}
        if number in HELD_OUT:
            arrays = {key: values * poison + (poison - 1) for key, values in arrays.items()}
        episodes.append(arrays | {"terminals": (np.arange(steps) == steps - 1) & (number % 2 == 0)})
    held_out = np.isin(np.arange(10), HELD_OUT)
    masks = {name: held_out} | ({"train": ~held_out} if seed % 2 else {})
    return replace(ok.from_episodes(episodes, fps=10), episode_masks=masks)


def trained(dataset):
    side = splits.on_side(dataset, None, "Comparing")
    return (
        ok.load(side),
        side.columns.get("source_weight"),
        dataset.manifest.to_json()["transforms"],
    )


def both(make):
    """Return what `make` gives on clean data and on poisoned. A refusal must come from both."""
    results = []
    for poison in (1, 1e6):
        try:
            results.append(make(poison))
        except ok.OfflinekitError as error:
            results.append(type(error))
    return results


STAGES = [
    lambda d, other: ok.select(d, top="70%"),
    lambda d, other: ok.select(d, sample="80%"),
    lambda d, other: ok.select(d, where="return <= overall_max(return)", first=5),
    lambda d, other: ok.mask(d, split={"train": 0.8, "dev_test": 0.2}),
    lambda d, other: ok.mix(d, other, balance=True),
    lambda d, other: ok.mix(expert=other, offline=d, expert_episodes=4),
    lambda d, other: ok.normalize(d),
    lambda d, other: ok.normalize(d, field={"actions": "min-max", "rewards": "return-range"}),
    lambda d, other: ok.normalize(d, field={"observations": "quantile"}, clip=2),
    lambda d, other: ok.derive(d, returns_to_go=True, sample_weights="advantage"),
    lambda d, other: ok.derive(d, compute="rewards=reward / overall_max(return)"),
    lambda d, other: ok.edit(d, delta="actions", shift="rewards=-1"),
    lambda d, other: ok.resample(d, every=2),
]


@pytest.mark.warns("join-leaves-out-extras", "expert-is-a-mixture")
@pytest.mark.parametrize("seed", range(30))
def test_chains_of_stages(seed):
    def chain(poison):
        dataset, results = recording(seed, poison, ["valid", "val", "test"][seed % 3]), []
        for number, stage in enumerate(np.random.default_rng(seed).choice(STAGES, 5)):
            try:
                dataset = stage(dataset, recording(100 + 2 * number + seed % 2, poison))
            except ok.OfflinekitError as error:
                results.append(type(error))
        return results, trained(dataset), ok.stats(dataset)["fields"]

    clean, poisoned = both(chain)
    assert isinstance(clean, tuple)
    np.testing.assert_equal(poisoned, clean)


COUNTS = {"expert_episodes": 3, "imperfect_expert_episodes": 3, "offline_episodes": 6}
RECIPES = {
    **{name: (["data"], settings) for name, settings in OFFLINE_RL.items()},
    **{name: (["data"], {}) for name in ("iql-antmaze", "safe-rl", "sfp-bc", "robomimic")},
    "smodice": (["expert", "offline"], {"expert_episodes": 3}),
    "demodice": (["expert", "offline"], COUNTS),
    "lobsdice": (["expert", "medium", "offline"], COUNTS),
    "dwbc": (["expert", "offline"], COUNTS),
    "valuedice": (["expert"], {}),
    "dac": (["expert"], {"episodes": 2, "stride": 2}),
    "iq-learn": (["expert"], {"episodes": 2}),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_shipped_recipes(tmp_path, recipe):
    inputs, settings = RECIPES[recipe]

    def outputs(poison):
        folder = tmp_path / f"{poison:g}"
        data = {name: recording(2 * place + 1, poison) for place, name in enumerate(inputs)}
        ok.run(recipe, folder, data | settings)
        return {path.name: trained(ok.open(path)) for path in sorted(folder.glob("*.hdf5"))}

    clean = outputs(1)
    assert clean
    np.testing.assert_equal(outputs(1e6), clean)


SCALED = {"normalize": {"observations": "standard", "actions": "min-max"}}
SAMPLERS = {
    "transitions": lambda d: training.Transitions(d, **SCALED)[:],
    "windows": lambda d: training.Windows(d, seq_length=3, **SCALED)[:],
    "relative": lambda d: training.Windows(
        d, seq_length=3, relative={"actions": "observations[0:3]"}, **SCALED
    )[:],
    "goals": lambda d: training.UniformSampler(
        d, 200, n_step=2, goals={"goals": training.Goal(random=1)}, **SCALED
    ).sample(),
    "dice": lambda d: training.DiceSampler(d, 200, **SCALED).sample(),
    "weighted": lambda d: training.WeightedSampler(
        ok.derive(d, sample_weights="return"), 200
    ).sample(),
    "prioritized": lambda d: training.PrioritizedSampler(d, 200, **SCALED).sample(),
    "mixed": lambda d: training.MixedSampler([d, d], 200).sample(),
}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_samplers(sampler, seed):
    clean, poisoned = (SAMPLERS[sampler](recording(seed, poison)) for poison in (1, 1e6))
    np.testing.assert_equal(poisoned, clean)


def test_a_mask_that_is_no_side_lets_no_held_out_episode_in():
    steps = {"observations": np.arange(4.0), "actions": np.zeros(4), "terminals": np.ones(4)}
    dataset = ok.mask(ok.from_arrays(steps), name="valid", episodes=[3])
    dataset = ok.mask(dataset, name="good", episodes=[1, 2, 3])
    assert ok.stats(dataset, mask="good")["fields"]["observations"]["max"] == [2]
