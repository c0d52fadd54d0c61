"""The sides of a split: the episodes that are trained on, and those that are held out.

A dataset is split if it has an episode mask `train`, or one that is held out, such as `valid`,
`val_unseen` or `fold1_test`. Its training side is `train` or, without that, all that is not held
out. Whatever takes figures or batches from a dataset asks here, so that nothing leaks by default.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offlinekit.base.messages import DataError, Setting, counted, listing, log, suggestion
from offlinekit.base.types import BoolArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.sides import TRAIN as TRAIN
from offlinekit.dataset.sides import are_folds, training_mask_for
from offlinekit.dataset.sides import is_held_out as is_held_out
from offlinekit.dataset.sides import is_training as is_training
from offlinekit.dataset.take import take_episodes

# In place of a mask's name, this asks for every episode.
ALL = "all"


def held_out_masks(dataset: Dataset) -> list[str]:
    return [name for name in dataset.episode_masks if is_held_out(name)]


def is_split(dataset: Dataset) -> bool:
    return TRAIN in dataset.episode_masks or bool(held_out_masks(dataset))


def held_out(dataset: Dataset) -> BoolArray:
    """Per episode: whether it is in any mask that is held out."""
    result = np.zeros(dataset.episodes, bool)
    for name in held_out_masks(dataset):
        result |= dataset.episode_masks[name]
    return result


def has_folds(dataset: Dataset) -> bool:
    """Whether it is split in several ways, so that the user must name the side to train on."""
    return are_folds(dataset.episode_masks)


def training_side(dataset: Dataset, option: str = "mask") -> BoolArray:
    """Per episode: whether it is trained on. All are, in a dataset that is not split.

    Args:
        option: The keyword by which the user can name a side, should there be several.
    """
    if TRAIN in dataset.episode_masks:
        return dataset.episode_masks[TRAIN]
    if has_folds(dataset):
        names = [name for name in dataset.episode_masks if is_training(name) or is_held_out(name)]
        raise DataError(
            "{name} is split in several ways: {names}. Name the side to use, as in {example}, or "
            "take every episode with {everything}.",
            name=dataset.name,
            names=listing(names),
            example=Setting(option, next(filter(is_training, names), names[0])),
            everything=Setting(option, ALL),
        )
    return ~held_out(dataset)


def side(dataset: Dataset, mask: str | None, purpose: str, option: str = "mask") -> BoolArray:
    """Per episode: whether it is on the side that a user chose, or else on the training side.

    For a dataset that is split, one line says which side that is.

    Args:
        mask: The name of an episode mask, `all`, or None for the default.
        purpose: What the side is used for, to start that line: "Taking figures from".
        option: The keyword by which the user gave `mask`.
    """
    if mask is None:
        chosen, name = training_side(dataset, option), "the training side"
    elif mask in dataset.episode_masks:
        chosen, name = dataset.episode_masks[mask], f"the mask {mask}"
        # A mask such as `clean` says nothing of sides, so it does not let held-out episodes in.
        if is_split(dataset) and not (is_training(mask) or is_held_out(mask) or has_folds(dataset)):
            trained = chosen & training_side(dataset)
            if trained.any():
                chosen, name = trained, f"{name}, on the training side,"
    elif mask == ALL:
        chosen, name = np.ones(dataset.episodes, bool), "every side"
    else:
        offered = suggestion(mask, [*dataset.episode_masks, ALL])
        raise DataError(f"{dataset.name}: there is no episode mask {mask!r}. {offered}")
    if not chosen.any():
        raise DataError(
            "{dataset}: {name} holds none of its {episodes}. Name another mask, or take every "
            "episode with {everything}.",
            dataset=dataset.name,
            name=name,
            episodes=counted(dataset.episodes, "episode"),
            everything=Setting(option, ALL),
        )
    if is_split(dataset):
        count = f"{chosen.sum():,} of {counted(dataset.episodes, 'episode')}"
        log.info(f"{purpose} {name} of {dataset.name}: {count}.")
    return chosen


def on_side(dataset: Dataset, mask: str | None, purpose: str, option: str = "mask") -> Dataset:
    """Return the dataset of the episodes that `side` gives."""
    chosen = side(dataset, mask, purpose, option)
    return dataset if chosen.all() else take_episodes(dataset, np.flatnonzero(chosen))


def fitting_mask(dataset: Dataset, served: str | None) -> str | None:
    """Return the mask to take figures from, while the mask `served` gives the batches or rows.

    That is the default, the training side, unless a side of one of several splits is served: for
    `fold1_valid` and `fold1_train` it is `fold1_train`. With `all`, folds give all their episodes.
    """
    if served is None or not has_folds(dataset):
        return None
    if served == ALL or is_training(served):
        return served
    return training_mask_for(served, dataset.episode_masks)


def with_sides_of_all(parts: Sequence[Dataset]) -> list[Dataset]:
    """Give datasets that are to be joined the same masks of their splits.

    A part that lacks a training mask gets its own training side in it: all of it, if it is not
    split. A part that lacks a held-out mask has no episode there.
    """
    names = dict.fromkeys(name for part in parts for name in part.episode_masks)
    result = []
    for part in parts:
        masks = dict(part.episode_masks)
        for name in names:
            if name in masks:
                continue
            if is_training(name):
                masks[name] = part.episode_masks.get(TRAIN, ~held_out(part))
            elif is_held_out(name):
                masks[name] = np.zeros(part.episodes, bool)
        result.append(replace(part, episode_masks=masks))
    return result
