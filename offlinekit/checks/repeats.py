"""Episodes that occur more than once, and those on both sides of a split."""

import re
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from offlinekit.base.messages import counted, listing
from offlinekit.checks.finding import Finding, episodes_text
from offlinekit.dataset import history, pieces
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.reduce import real_lengths
from offlinekit.measure.resets import first_copies

_SIDE = re.compile(
    r"(?<![a-z])(?:(train)(?:ing)?|(val)(?:id|idation)?|(test)|(eval))(?![a-z])", re.IGNORECASE
)


def repeats(dataset: Dataset) -> Iterator[Finding]:
    originals = first_copies(dataset)
    # A single step can recur by chance.
    is_copy = (originals != np.arange(dataset.episodes)) & (real_lengths(dataset) > 1)
    if len(copies := np.flatnonzero(is_copy)):
        pairs = (f"{copy} repeats {originals[copy]}" for copy in copies.tolist())
        message = (
            f"An earlier episode's observations and actions recur in "
            f"{counted(len(copies), 'episode')}: {listing(pairs, 4)}. "
            "Unless that is meant, look for an input that was given twice."
        )
        yield Finding(
            "duplicate-episodes",
            message,
            episode=int(copies[0]),
            count=len(copies),
            episodes=copies,
        )

    origins = pieces.origins(dataset)
    for first, second in _split_pairs(dataset):
        one, other = dataset.episode_masks[first], dataset.episode_masks[second]
        shared = np.isin(originals, originals[one]) | np.isin(origins, origins[one])
        if len(leaks := np.flatnonzero(other & shared)):
            message = (
                f"The mask {second} shares {episodes_text(dataset, leaks)} with {first}, "
                "as the same episode, a copy or another piece of it. "
                "Split again with `mask --group-duplicates`."
            )
            field = f"masks/episodes/{second}"
            yield Finding(
                "split-leak", message, field, int(leaks[0]), count=len(leaks), episodes=leaks
            )


def _split_pairs(dataset: Dataset) -> list[tuple[str, str]]:
    """Return the pairs of masks that should share nothing.

    Those are the parts of one `mask --split`, and names such as `fold1_train` and `fold1_valid`.
    """
    masks = dataset.episode_masks
    runs = history.options_of(dataset.manifest.history, "mask")
    pairs = [pair for options in runs[::-1] for pair in combinations(options.get("split", ()), 2)]
    # By a name with its side left out: the number of each mask's side in `_SIDE`, and its name.
    families: dict[str, list[tuple[int, str]]] = {}
    for name in masks:
        if side := _SIDE.search(name):
            families.setdefault(_SIDE.sub("/", name, 1), []).append((side.lastindex or 0, name))
    for family in families.values():
        pairs += [(a, b) for (i, a), (j, b) in combinations(sorted(family), 2) if i != j]
    distinct = {frozenset(pair): pair for pair in pairs if {*pair} <= masks.keys()}
    return list(distinct.values())
