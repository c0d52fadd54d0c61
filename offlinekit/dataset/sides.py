"""Which side of a split an episode mask stands for, by its name. See `dataset.splits`."""

import re
from collections.abc import Collection

TRAIN = "train"

_HELD_OUT_WORDS = {"valid", "val", "validation", "eval", "evaluation", "test"}
_TRAINING_WORDS = {"train", "training"}


def _words(name: str) -> list[str]:
    """`fold1_valUnseen` has the words fold, 1, val and unseen."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def is_held_out(name: str) -> bool:
    """Whether a mask of this name holds episodes that are not to be trained on."""
    return not _HELD_OUT_WORDS.isdisjoint(_words(name)) and not is_training(name)


def is_training(name: str) -> bool:
    return not _TRAINING_WORDS.isdisjoint(_words(name))


def are_folds(names: Collection[str]) -> bool:
    """Whether masks split a dataset in several ways, none of which has the plain `train`."""
    held_out = [name for name in names if is_held_out(name)]
    if TRAIN in names or not held_out:
        return False
    if sum(is_training(name) for name in names) > 1:
        return True
    numberings = set()
    for name in held_out:
        numberings.add(tuple(word for word in _words(name) if word.isdigit()))
    return len(numberings - {()}) > 1


def training_mask_for(held_out: str, names: Collection[str]) -> str | None:
    """Return the other side of a held-out mask, if it is there: `fold1_train` for `fold1_valid`."""
    rest = [word for word in _words(held_out) if word not in _HELD_OUT_WORDS]
    for name in filter(is_training, names):
        if [word for word in _words(name) if word not in _TRAINING_WORDS] == rest:
            return name
    return None
