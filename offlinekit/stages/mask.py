"""Name a set of episodes or steps, or split the episodes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, TypeAlias, Unpack

import numpy as np

from offlinekit.core import paths, pieces
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, counted, listing
from offlinekit.core.expressions import Expression
from offlinekit.core.feedback import log
from offlinekit.core.fields import ArrayField
from offlinekit.core.parameters import Option
from offlinekit.core.types import BoolArray, IndexArray
from offlinekit.stages.toolkit import splits
from offlinekit.stages.toolkit.criteria import Chosen, Criteria, check_criteria, choose, is_random
from offlinekit.stages.toolkit.stage import stage
from offlinekit.statistics.duplicates import first_copies
from offlinekit.statistics.variables import Variables, classes_of

SplitKey: TypeAlias = Annotated[
    str | None, Option("EXPR", check=Expression.parse, needs=("split",))
]


def _check(given: Mapping[str, Any]) -> None:
    if ("name" in given) == ("split" in given):
        raise UsageError("Give either --name with criteria, or --split NAME=SHARE for each part.")
    for name in given.get("split") or [given["name"]]:
        paths.require_plain_name(name, "mask")
    if "stable" in given and "stratify" in given:
        raise UsageError(
            "--stable places each episode without regard to the others, so it cannot --stratify. "
            "Use one of the two."
        )
    check_criteria(given, need_some="name" in given)
    splits.parse_shares(given.get("split", {}))


@stage(check=_check)
def mask(
    dataset: Dataset,
    /,
    *,
    name: Annotated[str | None, Option("NAME")] = None,
    split: Annotated[Mapping[str, float | str], Option("NAME=SHARE")] = {},
    stratify: SplitKey = None,
    group_by: SplitKey = None,
    group_duplicates: Annotated[bool, Option(needs=("split",))] = False,
    stable: Annotated[bool, Option(needs=("split",))] = False,
    allow_empty: Annotated[bool, Option(needs=("split",))] = False,
    keep_existing: bool = False,
    **criteria: Unpack[Criteria],
) -> Dataset:
    """Name a set of episodes or steps, or split the episodes.

    No row changes, and a mask of the same name is replaced. The criteria are those of select. The
    pieces of one episode always stay in one split.

    Args:
        dataset: A dataset, a path or an id.
        name: Store what the criteria choose under this name.
        split: Or deal it out at random, in these shares, such as 0.9 or 90%.
        stratify: Give each split its share of each value of this expression.
        group_by: Keep episodes with the same value of this expression in one split.
        group_duplicates: Keep identical episodes in one split.
        stable: Let each episode keep its split when others are added. Shares are then approximate.
        allow_empty: If there are too few episodes for every split to get one, leave some empty.
        keep_existing: If the dataset has all of these masks already, leave them as they are.

    Examples:
        offlinekit mask hopper.hdf5 -o masked.hdf5 --name best --top 25
        offlinekit mask all.hdf5 -o out.hdf5 --split train=0.9 --split valid=0.1 --stratify expert
        offlinekit mask droid.hdf5 -o out.hdf5 --split a=0.8 --split b=0.2 --group-by attrs/lab
    """
    if keep_existing and _has_all(dataset, list(split) if name is None else [name]):
        return dataset
    chosen, seed = choose(dataset, criteria), criteria["seed"]
    if name is not None:
        masked = _with_masks(dataset, {name: chosen.flags}, chosen)
        return masked.recording("mask", seed=seed if is_random(criteria) else None)
    if chosen.by_step:
        raise UsageError("--split divides whole episodes. Choose the steps with `select` first.")

    variables, shares = Variables(dataset, criteria["discount"]), splits.parse_shares(split)
    keys, key = [pieces.origins(dataset)], None
    if group_duplicates:
        keys.append(first_copies(dataset))
    if group_by is not None:
        key = variables.per_episode(group_by, "--group-by", single=False)
        keys.append(classes_of(key))
    groups = splits.groups_of(keys)
    if stable:
        masks = splits.dealt_stably(dataset, groups, chosen.flags, shares, key, seed)
    else:
        strata = None if stratify is None else variables.per_episode(stratify, "--stratify")
        masks = splits.dealt(groups, chosen.flags, shares, strata, seed)
    if not allow_empty:
        _require_none_empty(dataset, masks, groups[chosen.flags], stable=stable)
    return _with_masks(dataset, masks, chosen).recording("mask", seed=seed)


def _require_none_empty(
    dataset: Dataset, masks: Mapping[str, BoolArray], groups: IndexArray, *, stable: bool
) -> None:
    empty = [name for name, flags in masks.items() if not flags.any()]
    if not empty:
        return
    episodes = counted(len(np.unique(groups)), "distinct episode")
    if stable:
        raise DataError(
            f"{dataset.name}: by chance, --stable puts none of its {episodes} in {empty[0]}. Try "
            "another --seed or a larger share and keep to it from then on, or use --allow-empty."
        )
    raise DataError(
        f"{dataset.name}: {episodes} cannot fill {len(masks)} splits (those that must stay "
        "together count as one). Make fewer splits, choose more episodes, or use --allow-empty."
    )


def _has_all(dataset: Dataset, names: list[str]) -> bool:
    present = [name for name in names if name in {**dataset.episode_masks, **dataset.step_masks}]
    if present == names:
        log.info(f"Kept the masks that {dataset.name} has already: {listing(names)}.")
    elif present:
        log.warning(
            f"{dataset.name} has {listing(present)} but not all of {listing(names)}, so all are "
            "made anew. To keep what it has, give the new masks other names."
        )
    return present == names


def _with_masks(dataset: Dataset, masks: Mapping[str, BoolArray], chosen: Chosen) -> Dataset:
    """Store masks of what was `chosen`, episodes or steps, in place of any of those names."""
    of_episodes = {name: each for name, each in dataset.episode_masks.items() if name not in masks}
    of_steps = {name: each for name, each in dataset.step_masks.items() if name not in masks}
    for name, flags in masks.items():
        log.info(f"Mask {name}: {flags.sum():,} of {counted(len(flags), chosen.noun)}.")
        if chosen.by_step:
            of_steps[name] = ArrayField(flags)
        else:
            of_episodes[name] = flags
    return replace(dataset, episode_masks=of_episodes, step_masks=of_steps)
