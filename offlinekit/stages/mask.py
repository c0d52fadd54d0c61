"""Name a set of episodes or steps, or split the episodes.

A split deals groups out to disjoint masks, such as `train` and `valid`. A group is episodes that
must stay on one side, or the others would leak into it. It is known by its first episode's number.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Annotated, Any, TypeAlias, Unpack

import numpy as np

from offlinekit.base.messages import DataError, Message, Setting, UsageError, counted, listing, log
from offlinekit.base.options import Option, text_of
from offlinekit.base.types import TEXT, Array, BoolArray, IndexArray
from offlinekit.checks.repeats import split_and_side, with_split_noted
from offlinekit.dataset import pieces, splits
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths
from offlinekit.fields.choices import parse_fraction
from offlinekit.fields.field import ArrayField
from offlinekit.measure.operands import Value
from offlinekit.measure.resets import episode_hashes, first_copies, row_hashes, scrambled
from offlinekit.measure.syntax import Expression
from offlinekit.measure.variables import Variables, classes_of
from offlinekit.stages.select import Chosen, Criteria, check_criteria, choose
from offlinekit.stages.stage import stage

# Lets thirds, written as 0.333333333333, add up to 1.
_SLACK = 1e-9
_SPLIT, _STABLE = Setting("split"), Setting("stable", True)


def parse_shares(split: Mapping[str, float | str]) -> dict[str, Fraction]:
    shares = {
        name: parse_fraction(text_of(share, _SPLIT)) or Fraction(0) for name, share in split.items()
    }
    if not all(shares.values()) or sum(shares.values()) > 1 + _SLACK:
        raise UsageError(
            _SPLIT
            + " takes shares above 0 that add up to 1 or less, as in "
            + Setting("split", {"train": 0.9, "valid": 0.1})
        )
    return shares


def groups_of(keys: Sequence[Array]) -> IndexArray:
    """Return each episode's group. Episodes that share a value of any key are in the same one."""
    episodes = len(keys[0])
    classes = [np.unique(key, return_inverse=True)[1] for key in keys]
    groups = np.arange(episodes)
    while True:
        earlier = groups
        for members in classes:
            groups = _lowest(groups, members)
        groups = groups[groups]
        if np.array_equal(groups, earlier):
            return groups


def _lowest(values: Array, groups: IndexArray) -> Array:
    """Give each member the lowest value in its group."""
    lowest = np.full(len(values), values.max())
    np.minimum.at(lowest, groups, values)
    return lowest[groups]


def dealt(
    groups: IndexArray,
    chosen: BoolArray,
    shares: Mapping[str, Fraction],
    strata: Value | None,
    seed: int,
) -> dict[str, BoolArray]:
    """Give each split exactly its share of the groups, and of those in each stratum."""
    rng = np.random.default_rng([seed, 2])
    left = rng.permutation(np.unique(groups[chosen]))
    if strata is not None:
        left = left[np.argsort(classes_of(strata).clip(min=-1)[left], kind="stable")]
    masks = {}
    for name, count in _counts(shares, len(left)).items():
        # At equal steps along the sorted groups, so that every stratum gets its share.
        picks = (np.arange(count) * len(left) + rng.integers(len(left))) // max(count, 1)
        masks[name] = np.isin(groups, left[picks]) & chosen
        left = np.delete(left, picks)
    return {name: masks[name] for name in shares}


def _counts(shares: Mapping[str, Fraction], total: int) -> dict[str, int]:
    """Round each share down, to at least 1. If they add up to 1, the largest takes what is left."""
    counts = {name: max(1, int(share * total)) for name, share in shares.items()}
    largest = max(shares, key=lambda name: shares[name])
    spare = total - sum(counts.values())
    if spare < 0 or sum(shares.values()) > 1 - _SLACK:
        counts[largest] += spare
    if counts[largest] < 1:
        # There are too few to give each split one.
        counts = dict.fromkeys(shares, 0) | {largest: total}
    return dict(sorted(counts.items(), key=lambda item: item[1]))


def dealt_stably(
    dataset: Dataset,
    groups: IndexArray,
    chosen: BoolArray,
    shares: Mapping[str, Fraction],
    key: Value | None,
    seed: int,
) -> dict[str, BoolArray]:
    """Put each group on a side that depends on nothing but the seed and the group itself.

    That is its value of `key` or, without one, its observations and actions. Users rely on the
    sides from one release to the next, so none of this arithmetic may change.
    """
    if key is None:
        hashes = episode_hashes(dataset, as_float32=True)
    else:
        hashes = row_hashes(np.array([repr(value) for value in key.values.tolist()], TEXT))
        if key.missing.any():
            hashes = np.where(key.missing, episode_hashes(dataset, as_float32=True), hashes)
    salt = scrambled(np.array([seed % 2**64], np.uint64))
    points = (scrambled(_lowest(hashes, groups) ^ salt) >> np.uint64(11)) / 2**53
    masks, low = {}, 0.0
    for name in sorted(shares):
        high = low + float(shares[name])
        is_last = high > 1 - _SLACK
        masks[name] = chosen & (low <= points) & ((points < high) | is_last)
        low = high
    return {name: masks[name] for name in shares}


SplitKey: TypeAlias = Annotated[
    str | None, Option("EXPR", check=Expression.parse, needs=("split",))
]


def _check(given: Mapping[str, Any]) -> None:
    if ("name" in given) == ("split" in given):
        raise UsageError(
            "Give either {name} with criteria, or {split} for each part.",
            name=Setting("name"),
            split=Setting("split", {"NAME": "SHARE"}),
        )
    for name in given.get("split") or [given["name"]]:
        paths.require_plain_name(name, "mask")
    if "stable" in given and "stratify" in given:
        raise UsageError(
            "{stable} places each episode without regard to the others, so it cannot go with "
            "{stratify}. Use one of the two.",
            stable=_STABLE,
            stratify=Setting("stratify"),
        )
    for one, other in (("again", "keep_existing"), ("group_duplicates", "part_duplicates")):
        if one in given and other in given:
            raise UsageError("Give " + Setting(one) + " or " + Setting(other) + ", not both.")
    check_criteria(given, need_some="name" in given)
    parse_shares(given.get("split", {}))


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
    part_duplicates: Annotated[bool, Option(needs=("split",))] = False,
    again: bool = False,
    stable: Annotated[bool, Option(needs=("split",))] = False,
    allow_empty: Annotated[bool, Option(needs=("split",))] = False,
    keep_existing: bool = False,
    **criteria: Unpack[Criteria],
) -> Dataset:
    """Name a set of episodes or steps, or split the episodes.

    No row changes, and a mask of the same name is replaced. The criteria are those of select. The
    pieces and copies of one episode stay in one split, and episodes that are held out already, as
    by a mask valid or test, stay held out.

    Args:
        dataset: A dataset, a path or an id.
        name: Store what the criteria choose under this name.
        split: Or deal it out at random, in these shares, such as 0.9 or 90%.
        stratify: Give each split its share of each value of this expression.
        group_by: Keep episodes with the same value of this expression in one split.
        group_duplicates: Keep identical episodes in one split, as is the default.
        part_duplicates: Let identical episodes part, where they are alike by chance, as on a grid.
        again: Let episodes that are held out be trained on, and drop the masks that this outdates.
        stable: Let each episode keep its split when others are added. Shares are then approximate.
        allow_empty: If there are too few episodes for every split to get one, leave some empty.
        keep_existing: Leave those of these masks that the dataset has as they are. val counts as
            valid.

    Examples:
        offlinekit mask hopper.hdf5 -o masked.hdf5 --name best --top 25
        offlinekit mask all.hdf5 -o out.hdf5 --split train=0.9 --split valid=0.1 --stratify expert
        offlinekit mask droid.hdf5 -o out.hdf5 --split a=0.8 --split b=0.2 --group-by attrs/lab
    """
    shares = parse_shares(split)
    names = list(shares) if name is None else [name]
    if keep_existing:
        kept = _existing(dataset, names)
        if len(kept) == len(names):
            return dataset
        shares = _without_held_out(shares, kept)
    chosen = choose(dataset, criteria)
    if name is not None:
        if chosen.by_step:
            return with_masks(dataset, {name: chosen.flags}, chosen)
        return _with_named_side(dataset, name, chosen, again)
    if chosen.by_step:
        raise UsageError(_SPLIT + " divides whole episodes. Choose the steps with `select` first.")

    variables = Variables(dataset, criteria["discount"])
    keys, key = [pieces.origins(dataset)], None
    if not part_duplicates:
        keys.append(first_copies(dataset))
    if group_by is not None:
        key = variables.per_episode(group_by, Setting("group_by"), single=False)
        keys.append(classes_of(key))
    groups = groups_of(keys)
    free = chosen.flags if again else _not_held_out(dataset, list(shares), chosen.flags, groups)
    if stable:
        masks = dealt_stably(dataset, groups, free, shares, key, criteria["seed"])
    else:
        strata = None if stratify is None else variables.per_episode(stratify, Setting("stratify"))
        masks = dealt(groups, free, shares, strata, criteria["seed"])
    if not allow_empty:
        _require_none_empty(dataset, masks, groups[free], stable=stable)
    if not again:
        # What a mask held out stays in it, unless it has just been dealt to another such.
        for each in filter(splits.is_held_out, masks):
            masks[each] = masks[each] | (dataset.episode_masks.get(each, False) & ~free)
    return _with_sides(with_split_noted(dataset, list(masks)), masks, chosen)


def _existing(dataset: Dataset, names: list[str]) -> list[str]:
    """Return those of the names that the dataset has a mask of, in any spelling of its side."""
    kept, found = [], []
    for name in names:
        for other in (*dataset.episode_masks, *dataset.step_masks):
            is_alias = splits.is_held_out(name) and split_and_side(name) == split_and_side(other)
            if other == name or is_alias:
                kept.append(name)
                found.append(other)
                break
    if len(kept) == len(names):
        log.info(f"Kept the masks that {dataset.name} has already: {listing(found)}.")
    return kept


def _without_held_out(shares: dict[str, Fraction], kept: list[str]) -> dict[str, Fraction]:
    """Let the other sides have the shares of those that are held out already."""
    new = {name: shares[name] for name in shares if not (name in kept and splits.is_held_out(name))}
    return {name: share * sum(shares.values()) / sum(new.values()) for name, share in new.items()}


def _opposed(dataset: Dataset, names: list[str], is_side: Callable[[str], bool]) -> list[str]:
    """Return the dataset's masks of one kind of side, but for those of other folds than `names`."""
    folds = {split_and_side(name)[0] for name in names}
    trained = {
        split_and_side(name)[0] for name in filter(splits.is_training, dataset.episode_masks)
    }
    found = []
    for name in filter(is_side, dataset.episode_masks):
        fold, _ = split_and_side(name)
        is_other_fold = fold and fold in trained and fold not in folds and "" not in folds
        if not is_other_fold:
            found.append(name)
    return found


def _not_held_out(
    dataset: Dataset, names: list[str], chosen: BoolArray, groups: IndexArray
) -> BoolArray:
    """Return the chosen episodes that may go into masks of these names."""
    holders = _opposed(dataset, names, splits.is_held_out)
    held = np.zeros(dataset.episodes, bool)
    for name in holders:
        held |= dataset.episode_masks[name]
    divides_held_out = all(map(splits.is_held_out, names)) and held[chosen].all()
    if divides_held_out or not held.any():
        return chosen
    free = chosen & ~np.isin(groups, groups[held])
    if free.sum() == chosen.sum():
        return chosen
    message = Message(
        "{name}: {count} of the {chosen} chosen are held out by {holders}, or belong with one "
        "that is, and stay so. To choose among them too, use {again}.",
        name=dataset.name,
        count=f"{chosen.sum() - free.sum():,}",
        chosen=counted(chosen.sum(), "episode"),
        holders=listing(holders),
        again=Setting("again", True),
    )
    if not free.any():
        raise DataError(message)
    log.info(message)
    return free


def _with_named_side(dataset: Dataset, name: str, chosen: Chosen, again: bool) -> Dataset:
    """Store one mask of episodes, which by its name may be a side of a split."""
    flags = chosen.flags
    if splits.is_training(name) and not again:
        flags = _not_held_out(dataset, [name], flags, pieces.origins(dataset))
    return _with_sides(dataset, {name: flags}, chosen)


def _with_sides(dataset: Dataset, masks: Mapping[str, BoolArray], chosen: Chosen) -> Dataset:
    """Store masks, and leave no episode on two sides of the split that they belong to."""
    others = dict(dataset.episode_masks)
    for name, flags in masks.items():
        if splits.is_held_out(name):
            for trained in _opposed(dataset, [name], splits.is_training):
                others[trained] = others[trained] & ~flags
        elif splits.is_training(name):
            for held in _opposed(dataset, [name], splits.is_held_out):
                if held in others and held not in masks and (others[held] & flags).any():
                    log.info(f"Dropped the mask {held}, as episodes of it are now in {name}.")
                    del others[held]
    return with_masks(replace(dataset, episode_masks=others), masks, chosen)


def _require_none_empty(
    dataset: Dataset, masks: Mapping[str, BoolArray], groups: IndexArray, *, stable: bool
) -> None:
    empty = [name for name, flags in masks.items() if not flags.any()]
    if not empty:
        return
    episodes = counted(len(np.unique(groups)), "distinct episode")
    if stable:
        raise DataError(
            "{name}: by chance, {stable} puts none of its {episodes} in {side}. Try another {seed} "
            "or a larger share and keep to it from then on, or use {allow}.",
            name=dataset.name,
            stable=_STABLE,
            episodes=episodes,
            side=empty[0],
            seed=Setting("seed"),
            allow=Setting("allow_empty", True),
        )
    raise DataError(
        f"{dataset.name}: {episodes} cannot fill {len(masks)} splits (those that must stay "
        "together count as one). Make fewer splits, choose more episodes, or use "
        + Setting("allow_empty", True)
        + ". If episodes are identical only by chance, use "
        + Setting("part_duplicates", True)
        + "."
    )


def with_masks(dataset: Dataset, masks: Mapping[str, BoolArray], chosen: Chosen) -> Dataset:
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
