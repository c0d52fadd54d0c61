"""Join datasets, with labels and weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from offlinekit import io
from offlinekit.core import subsets
from offlinekit.core.combine import combine
from offlinekit.core.dataset import Dataset
from offlinekit.core.dtypes import as_text
from offlinekit.core.errors import DataError, UsageError, counted
from offlinekit.core.feedback import log
from offlinekit.core.parameters import Option
from offlinekit.core.types import TEXT, Array, IndexArray
from offlinekit.io import Data
from offlinekit.stages.toolkit.stage import stage


def _check(given: Mapping[str, Any]) -> None:
    weights = given.get("weight", ())
    if weights and max(weights) == 0:
        raise UsageError("--weight must be above 0 for one input at least.")
    if bool(given["datasets"]) == ("expert" in given or "offline" in given):
        raise UsageError("Give the inputs either as they are, or with --expert and --offline.")
    if "expert_ratio" in given and not ("expert" in given and "offline" in given):
        raise UsageError("--expert-ratio goes with --expert and --offline.")
    inputs = sum(len(given.get(name, ())) for name in ("datasets", "expert", "offline"))
    for name in ("weight", "label"):
        if name in given and len(given[name]) != inputs:
            raise UsageError(
                f"--{name} is given {len(given[name])} times for {counted(inputs, 'input')}. "
                "Give one for each, in order, experts first."
            )


@stage(check=_check)
def mix(
    *datasets: Data,
    expert: Annotated[Sequence[Data] | Data, Option("IN")] = (),
    offline: Annotated[Sequence[Data] | Data, Option("IN")] = (),
    expert_episodes: Annotated[int | None, Option("N", least=1, needs=("expert",))] = None,
    offline_episodes: Annotated[int | None, Option("N", least=1, needs=("offline",))] = None,
    expert_ratio: Annotated[float | None, Option("R", least=0, most=1, needs=("steps",))] = None,
    steps: Annotated[int | None, Option("N", least=1, needs=("expert_ratio",))] = None,
    replace: Annotated[bool, Option(needs=("expert_ratio",))] = False,
    weight: Annotated[Sequence[float], Option("W", least=0)] = (),
    balance: bool = False,
    label: Annotated[Sequence[str], Option("L")] = (),
    seed: Annotated[int, Option("N", least=0)] = 0,
) -> Dataset:
    """Join datasets, with labels and weights. Experts come first.

    A field that only some inputs have is left out, with a warning.

    Args:
        datasets: Datasets, paths or ids, to join as they are.
        expert: Or inputs to mark as expert, in the expert column.
        offline: And inputs to mark as not expert.
        expert_episodes: Take this many episodes, the first, of each expert input.
        offline_episodes: Take this many episodes, the first, of each offline input.
        expert_ratio: Draw episodes so that this share of the steps is expert.
        steps: With `expert_ratio`: draw whole episodes until there are this many steps.
        replace: With `expert_ratio`: let episodes be drawn more than once.
        weight: One per input: the sampling weight of its steps.
        balance: Divide each input's weight by its number of steps.
        label: One per input: a label for its episodes.
        seed: The seed of random draws.

    Examples:
        offlinekit mix --expert e.hdf5 --offline r.hdf5 --expert-episodes 200 -o mixed.hdf5
        offlinekit mix --expert e.hdf5 --offline r.hdf5 --expert-ratio 0.1 --steps 1e6 -o out.hdf5
        offlinekit mix sim.hdf5 real.hdf5 --label sim --label real --balance -o mixed.hdf5
    """
    experts = [_first(each, expert_episodes, "--expert-episodes") for each in io.as_list(expert)]
    others = [_first(each, offline_episodes, "--offline-episodes") for each in io.as_list(offline)]
    parts = [*map(io.open, datasets), *experts, *others]
    mixture = combine(parts)
    # Per episode, the input it came from.
    inputs = np.repeat(np.arange(len(parts)), [part.episodes for part in parts])
    if expert_ratio is not None and steps is not None:
        drawn = _draw(mixture, inputs < len(experts), expert_ratio, steps, replace, seed)
        mixture, inputs = subsets.take_episodes(mixture, drawn), inputs[drawn]

    columns = {} if datasets else {"expert": inputs < len(experts)}
    if label:
        columns["label"] = np.array([as_text(each) for each in label], TEXT)[inputs]
    if weight or balance or "source_weight" in mixture.columns:
        columns["source_weight"] = _weights(mixture, inputs, len(parts), weight, balance)
    recorded = mixture.manifest.recording(
        "mix", experts=len(experts) or None, seed=None if expert_ratio is None else seed
    )
    entry = {**recorded.history[-1], "inputs": [list(part.manifest.history) for part in parts]}
    return dataclasses.replace(
        mixture,
        columns={**mixture.columns, **columns},
        missing={name: flags for name, flags in mixture.missing.items() if name not in columns},
        manifest=dataclasses.replace(mixture.manifest, history=(entry,)),
    )


def _weights(
    mixture: Dataset, inputs: IndexArray, count: int, weight: Sequence[float], balance: bool
) -> Array:
    """The weight of each step. Weights from an earlier mixture are multiplied in."""
    earlier = mixture.columns.get("source_weight", np.ones(mixture.episodes))
    weights = np.where(mixture.missing.get("source_weight", False), 1.0, earlier)
    if balance:
        totals = np.bincount(inputs, weights * mixture.lengths, count)
        weights /= np.where(totals > 0, totals, 1.0)[inputs]
    return weights * np.array(weight)[inputs] if weight else weights


def _draw(
    mixture: Dataset, is_expert: Array, ratio: float, total: int, repeats: bool, seed: int
) -> IndexArray:
    """Draw whole expert episodes up to their share of the steps, then others to the total."""
    rng = np.random.default_rng(seed)
    share = round(total * ratio)
    experts = _until(share, np.flatnonzero(is_expert), mixture, "expert", repeats, rng)
    expert_steps = int(mixture.lengths[experts].sum())
    others = _until(
        total - expert_steps, np.flatnonzero(~is_expert), mixture, "offline", repeats, rng
    )
    steps = expert_steps + int(mixture.lengths[others].sum())
    log.info(f"Drew {steps:,} steps in whole episodes, {expert_steps / steps:.1%} of them expert.")
    return np.concatenate([experts, others])


def _until(
    steps: int,
    pool: IndexArray,
    mixture: Dataset,
    kind: str,
    repeats: bool,
    rng: "np.random.Generator",
) -> IndexArray:
    if steps <= 0:
        return pool[:0]
    available = int(mixture.lengths[pool].sum())
    if steps > available and not repeats:
        raise DataError(
            f"{mixture.name}: the mixture needs {steps:,} {kind} steps, but there are "
            f"{available:,}. Lower --steps, or let episodes repeat with --replace."
        )
    drawn = pool[:0] if repeats else rng.permutation(pool)
    while mixture.lengths[drawn].sum() < steps:
        drawn = np.append(drawn, rng.choice(pool, steps * len(pool) // available + 1))
    return np.sort(drawn[: mixture.lengths[drawn].cumsum().searchsorted(steps) + 1])


def _first(data: Data, count: int | None, option: str) -> Dataset:
    dataset = io.open(data)
    if count is None:
        return dataset
    if count > dataset.episodes:
        raise DataError(
            f"{dataset.name}: {option} asks for {counted(count, 'episode')}, but there are "
            f"{dataset.episodes:,}. Ask for fewer, or leave the option out to take all."
        )
    return subsets.take_episodes(dataset, np.arange(count))
