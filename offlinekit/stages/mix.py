"""Join datasets, with labels and weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from offlinekit import io
from offlinekit.base.messages import DataError, Message, Setting, UsageError, counted, log, warn
from offlinekit.base.options import Option
from offlinekit.base.types import TEXT, IndexArray
from offlinekit.dataset import weights
from offlinekit.dataset.change import assign_column
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import combine, with_joint_sample_weights
from offlinekit.dataset.manifest import Shares
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.take import COUNTS_EMPTY_EPISODES, take_episodes
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_text
from offlinekit.io import Data
from offlinekit.stages import targets
from offlinekit.stages.padding import padded
from offlinekit.stages.stage import stage

Count: TypeAlias = int | Literal["all"]


def _check(given: Mapping[str, Any]) -> None:
    expert, offline = Setting("expert"), Setting("offline")
    if "weight" in given and max(given["weight"]) == 0:
        raise UsageError(Setting("weight") + " must be above 0 for one input at least.")
    roles = [role for role in ("expert", "offline") if role in given]
    if bool(given["datasets"]) == bool(roles):
        raise UsageError(
            "Give the inputs either as they are, or with " + expert + " and " + offline + "."
        )
    for role in ("expert", "offline"):
        counts, inputs = given.get(f"{role}_episodes") or (), len(given.get(role, ()))
        if inputs and len(counts) not in (0, 1, inputs):
            raise UsageError(
                Setting(f"{role}_episodes") + f" is given {len(counts)} times for "
                f"{counted(inputs, 'input')}. Give one for all, or one for each, in order."
            )
        if not inputs and any(count not in (0, "all") for count in counts):
            raise UsageError(
                "{count} goes with {role}. With no such input, make it 0.",
                count=Setting(f"{role}_episodes"),
                role=Setting(role),
            )
    if roles and not any(any(given.get(f"{role}_episodes") or ["all"]) for role in roles):
        raise UsageError("No episodes are asked of any input. Ask for some, or for all.")
    if "expert_ratio" in given and len(roles) < 2:
        raise UsageError(Setting("expert_ratio") + " goes with " + expert + " and " + offline + ".")
    inputs = sum(len(given.get(name, ())) for name in ("datasets", *roles))
    for name in ("weight", "label"):
        if name in given and len(given[name]) != inputs:
            raise UsageError(
                Setting(name) + f" is given {len(given[name])} times for "
                f"{counted(inputs, 'input')}. Give one for each, in order, experts first."
            )


@stage(check=_check)
def mix(
    *datasets: Data,
    expert: Annotated[Sequence[Data] | Data, Option("IN")] = (),
    offline: Annotated[Sequence[Data] | Data, Option("IN")] = (),
    expert_episodes: Annotated[Sequence[Count] | Count | None, Option("N", least=0)] = (),
    offline_episodes: Annotated[Sequence[Count] | Count | None, Option("N", least=0)] = (),
    expert_ratio: Annotated[float | None, Option("R", least=0, most=1, needs=("steps",))] = None,
    steps: Annotated[int | None, Option("N", least=1, needs=("expert_ratio",))] = None,
    replace: Annotated[bool, Option(needs=("expert_ratio",))] = False,
    weight: Annotated[Sequence[float], Option("W", least=0)] = (),
    balance: bool = False,
    label: Annotated[Sequence[str], Option("L")] = (),
    drop: Annotated[Sequence[str], Option("GLOB")] = (),
    pad: bool = False,
    per_source: bool = False,
    seed: Annotated[int, Option("N", least=0, used_by=("expert_ratio",))] = 0,
) -> Dataset:
    """Join datasets, with labels and weights. Experts come first.

    The inputs must agree in their observations, actions and rewards: in what those mean, in their
    scales and in their rate. An info that only some have is left out, with a warning.

    Args:
        datasets: Datasets, paths or ids, to join as they are.
        expert: Or inputs to mark as expert, in the expert column.
        offline: And inputs to mark as not expert.
        expert_episodes: Take this many episodes, the first, of each expert input: 0, more, or all.
            Give one count for all of them, or one for each. Default: all.
        offline_episodes: The same, of each offline input.
        expert_ratio: Draw episodes so that this share of the steps is expert.
        steps: With `expert_ratio`: draw whole episodes until there are this many steps.
        replace: With `expert_ratio`: let episodes be drawn more than once.
        weight: One per input: the sampling weight of its steps.
        balance: Divide each input's weight by its number of steps.
        label: One per input: a label for its episodes.
        drop: Leave these fields, or masks/NAME, out of each input that has them.
        pad: Fill observations, actions and rewards that an input lacks, or has fewer columns of,
            with zeros. infos/real/FIELD then says what is real.
        per_source: Let each input keep its own scales, rate and forms, as different robots do.
        seed: The seed of random draws.

    Examples:
        offlinekit mix --expert e.hdf5 --offline r.hdf5 --expert-episodes 200 -o mixed.hdf5
        offlinekit mix --expert e.hdf5 --offline r.hdf5 --expert-ratio 0.1 --steps 1e6 -o out.hdf5
        offlinekit mix sim.hdf5 real.hdf5 --label sim --label real --balance -o mixed.hdf5
        offlinekit mix franka.hdf5 aloha.hdf5 --pad --per-source -o both.hdf5
    """
    given = [
        *map(io.open, datasets),
        *_in_roles(io.as_list(expert), "expert", expert_episodes),
        *_in_roles(io.as_list(offline), "offline", offline_episodes),
    ]
    places = [place for place, part in enumerate(given) if part is not None]
    parts = [part for part in given if part is not None]
    if not parts:
        raise DataError("The episodes that were asked for hold no steps. Ask for more.")
    parts = _without(parts, drop)
    if pad:
        parts = padded(parts)
    # The weights of a balanced mixture are scaled afresh in any case.
    scaled = parts if balance or len(parts) == 1 else list(map(weights.at_unit_scale, parts))
    mixture = combine(scaled, per_source=per_source)
    # For each episode, the place of its input among those given.
    inputs = np.repeat(places, [part.episodes for part in parts])
    if expert_ratio is not None and steps is not None:
        drawn = _draw(mixture, expert_ratio, steps, replace, np.random.default_rng(seed))
        mixture, inputs = take_episodes(mixture, drawn), inputs[drawn]

    if label:
        labels = np.array([as_text(each) for each in label], TEXT)
        mixture = assign_column(mixture, "label", labels[inputs])
    if balance:
        mixture = _with_shares(weights.balanced(mixture, inputs), parts)
    else:
        mixture = with_joint_sample_weights(mixture, parts)
    if weight or "source_weight" in mixture.columns:
        factors = np.array(weight)[inputs] if weight else 1.0
        mixture = weights.with_source_weights(mixture, weights.source_weights(mixture) * factors)
    return mixture


def _without(parts: list[Dataset], drop: Sequence[str]) -> list[Dataset]:
    """Each pattern has to match a field of some input, unless it ends in `?`."""
    everything = [path for part in parts for path in (*part.fields, *part.mask_paths)]
    for pattern in drop:
        if not pattern.endswith("?"):
            paths.matching(everything, pattern, " + ".join(part.name for part in parts))
    result = []
    for part in parts:
        patterns = [each.removesuffix("?") for each in drop]
        own = [pattern for pattern in patterns if targets.has(part, pattern)]
        result.append(part.choosing((), own) if own else part)
    return result


def _with_shares(mixture: Dataset, parts: list[Dataset]) -> Dataset:
    """Record which sources were balanced against which, so that later stages keep it so."""
    edges = views.offsets_of([len(part.manifest.sources) for part in parts]).tolist()
    shares = Shares((*mixture.manifest.shares.groups, tuple(edges)), are_fractions=True)
    manifest = dataclasses.replace(mixture.manifest, shares=shares)
    return dataclasses.replace(mixture, manifest=manifest)


def _in_roles(inputs: list[Data], role: str, counts: Any) -> list[Dataset | None]:
    """`counts` has none, one for all the inputs, or one for each."""
    counts = counts or ["all"]
    each = counts * len(inputs) if len(counts) == 1 else counts
    return [_in_role(data, role, count) for data, count in zip(inputs, each, strict=False)]


def _in_role(data: Data, role: str, count: int | str | None) -> Dataset | None:
    """Return the first `count` episodes of an expert or offline input, marked as that."""
    if count == 0:
        return None
    dataset = io.open(data)
    marks = np.full(dataset.episodes, role == "expert")
    # Calling an expert's episode offline data is usual, as in DemoDICE's union. The reverse is not.
    if role == "expert" and "expert" in dataset.columns:
        kept = dataset.columns["expert"] | dataset.missing.get("expert", False)
        if kept.any() and not kept.all():
            marks = kept
            warn(
                "expert-is-a-mixture",
                f"{dataset.name} is given as expert, but is a mixture: "
                f"{counted((~kept).sum(), 'episode')} of it will stay marked as offline data. To "
                "mark them as expert, first use "
                + Setting("compute", {"episodes/expert": "true"}, stage="derive")
                + ".",
            )
    dataset = assign_column(dataset, "expert", marks)
    if isinstance(count, int):
        return _first(dataset, count, Setting(f"{role}_episodes"))
    return dataset


def _first(dataset: Dataset, count: int, option: str) -> Dataset | None:
    """Return the first `count` whole episodes."""
    numbers = Wholes(dataset).of_episode
    first, *others = dataset.manifest.sources
    if first.details.get(COUNTS_EMPTY_EPISODES) and not others and not first.skipped:
        # D4RL's rule drops an episode whose only step is a timeout. The papers still count it.
        numbers = dataset.columns["source_episode"]
    if count > numbers[-1] + 1:
        raise DataError(
            f"{dataset.name}: " + option + f" asks for {counted(count, 'episode')}, but there are "
            f"{numbers[-1] + 1:,}. Ask for fewer, or for all."
        )
    kept = np.flatnonzero(numbers < count)
    if len(kept) == 0:
        return None
    return take_episodes(dataset, kept)


def _draw(
    mixture: Dataset, ratio: float, total: int, repeats: bool, rng: "np.random.Generator"
) -> IndexArray:
    """Draw whole expert episodes up to their share of the steps, then others up to the total."""
    wholes = Wholes(mixture)
    lengths, is_expert = np.diff(wholes.offsets), mixture.columns["expert"][wholes.first_pieces]

    def until(steps: int, pool: IndexArray, role: str) -> IndexArray:
        available = int(lengths[pool].sum())
        if steps <= 0:
            return pool[:0]
        if steps > available and not (repeats and available):
            fix = "Add some"
            if available:
                fix = Message(
                    "Lower {steps}, or let episodes repeat with {replace}",
                    steps=Setting("steps"),
                    replace=Setting("replace", True),
                )
            raise DataError(
                f"{mixture.name}: the mixture needs {steps:,} {role} steps, but there are "
                f"{available:,}. " + fix + "."
            )
        drawn = pool[:0] if repeats else rng.permutation(pool)
        while lengths[drawn].sum() < steps:
            drawn = np.append(drawn, rng.choice(pool, steps * len(pool) // available + 1))
        return np.sort(drawn[: lengths[drawn].cumsum().searchsorted(steps) + 1])

    experts = until(round(total * ratio), np.flatnonzero(is_expert), "expert")
    expert_steps = int(lengths[experts].sum())
    others = until(total - expert_steps, np.flatnonzero(~is_expert), "offline")
    steps = expert_steps + int(lengths[others].sum())
    log.info(f"Drew {steps:,} steps in whole episodes, {expert_steps / steps:.1%} of them expert.")
    return wholes.pieces_of(np.concatenate([experts, others]))
