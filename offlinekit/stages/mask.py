"""Name a set of episodes or steps, or split the episodes."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Annotated, Any, Unpack

import numpy as np

from offlinekit.core import paths
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, counted
from offlinekit.core.expressions import Expression
from offlinekit.core.feedback import log
from offlinekit.core.fields import ArrayField
from offlinekit.core.parameters import Option, text_of
from offlinekit.core.types import BoolArray, IndexArray
from offlinekit.stages.toolkit.criteria import Criteria, check_criteria, choose, is_random
from offlinekit.stages.toolkit.sizes import parse_fraction
from offlinekit.stages.toolkit.stage import stage
from offlinekit.statistics.duplicates import first_copies
from offlinekit.statistics.variables import Variables


def _check(given: Mapping[str, Any]) -> None:
    if ("name" in given) == ("split" in given):
        raise UsageError("Give either --name with criteria, or --split NAME=SHARE for each part.")
    for name in given.get("split") or [given["name"]]:
        paths.require_plain_name(name, "mask")
    check_criteria(given, need_some="name" in given)
    _shares(given.get("split", {}))


@stage(check=_check)
def mask(
    dataset: Dataset,
    /,
    *,
    name: Annotated[str | None, Option("NAME")] = None,
    split: Annotated[Mapping[str, float | str], Option("NAME=SHARE")] = {},
    stratify: Annotated[
        str | None, Option("EXPR", check=Expression.parse, needs=("split",))
    ] = None,
    group_duplicates: Annotated[bool, Option(needs=("split",))] = False,
    **criteria: Unpack[Criteria],
) -> Dataset:
    """Name a set of episodes or steps, or split the episodes.

    No row changes, and a mask of the same name is replaced. The criteria are those of select.

    Args:
        dataset: A dataset, a path or an id.
        name: Store what the criteria choose under this name.
        split: Or deal it out at random, in these shares, such as 0.9 or 90%.
        stratify: Give each split its share of each value of this expression.
        group_duplicates: Keep identical episodes in one split.

    Examples:
        offlinekit mask hopper.hdf5 -o masked.hdf5 --name best --top 25
        offlinekit mask all.hdf5 -o out.hdf5 --split train=0.9 --split valid=0.1 --stratify expert
    """
    chosen = choose(dataset, criteria)
    if name is not None:
        masks = {name: chosen.flags}
    elif chosen.by_step:
        raise UsageError("--split divides whole episodes. Choose the steps with `select` first.")
    else:
        groups = first_copies(dataset) if group_duplicates else np.arange(dataset.episodes)
        masks = _split(dataset, chosen.flags, _shares(split), groups, stratify, criteria)
    for each, flags in masks.items():
        noun = "step" if chosen.by_step else "episode"
        log.info(f"Mask {each}: {flags.sum():,} of {counted(len(flags), noun)}.")
    of_episodes = {n: flags for n, flags in dataset.episode_masks.items() if n not in masks}
    of_steps = {n: flags for n, flags in dataset.step_masks.items() if n not in masks}
    if chosen.by_step:
        of_steps |= {each: ArrayField(flags) for each, flags in masks.items()}
    else:
        of_episodes |= masks
    result = replace(dataset, episode_masks=of_episodes, step_masks=of_steps)
    return result.recording("mask", seed=criteria["seed"] if split or is_random(criteria) else None)


def _shares(split: Mapping[str, float | str]) -> dict[str, Fraction]:
    shares = {
        name: parse_fraction(text_of(share, "--split")) or Fraction(0)
        for name, share in split.items()
    }
    if not all(shares.values()) or sum(shares.values()) > 1 + 1e-9:
        raise UsageError(
            "--split takes shares above 0 that add up to 1 or less, as in "
            "--split train=0.9 --split valid=0.1"
        )
    return shares


def _split(
    dataset: Dataset,
    chosen: BoolArray,
    shares: Mapping[str, Fraction],
    groups: IndexArray,
    stratify: str | None,
    criteria: Criteria,
) -> dict[str, BoolArray]:
    """Deal out groups: single episodes, or sets of duplicates."""
    rng = np.random.default_rng([criteria["seed"], 2])
    left = rng.permutation(np.unique(groups[chosen]))
    if stratify is not None:
        variables = Variables(dataset, criteria["discount"])
        values, missing = variables.per_episode(stratify, "--stratify")
        strata = np.where(missing, -1, np.unique(values, return_inverse=True)[1])
        left = left[np.argsort(strata[left], kind="stable")]
    masks = {}
    for name, count in split_counts(shares, len(left), dataset.name).items():
        picks = evenly_spread(count, len(left), rng)
        masks[name] = np.isin(groups, left[picks]) & chosen
        left = np.delete(left, picks)
    return {name: masks[name] for name in shares}


def split_counts(shares: Mapping[str, Fraction], total: int, where: str) -> dict[str, int]:
    """Round each share down, to at least 1. If they add up to 1, the largest takes what is left."""
    counts = {name: max(1, int(share * total)) for name, share in shares.items()}
    largest = max(shares, key=lambda name: shares[name])
    spare = total - sum(counts.values())
    if spare < 0 or sum(shares.values()) > 1 - 1e-9:
        counts[largest] += spare
    if counts[largest] < 1:
        raise DataError(
            f"{where}: {counted(total, 'distinct episode')} cannot fill {len(shares)} splits. "
            "Make fewer splits, or choose more episodes."
        )
    return dict(sorted(counts.items(), key=lambda item: item[1]))


def evenly_spread(count: int, total: int, rng: "np.random.Generator") -> IndexArray:
    """Pick `count` of `total` places at equal steps, so that every stretch gets its share."""
    picks: IndexArray = (np.arange(count) * total + rng.integers(total)) // count
    return picks
