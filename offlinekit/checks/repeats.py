"""Episodes that occur more than once, and those on both sides of a split."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from offlinekit.base.messages import Setting, counted, listing
from offlinekit.checks.finding import Finding, episodes_text
from offlinekit.dataset import pieces, splits
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.reduce import real_lengths
from offlinekit.measure.resets import first_copies

# Among a source's `details`: the names of the masks of each split that its episodes were dealt
# into, where those names do not themselves say that they are sides of one.
SPLITS = "splits_made"


def repeats(dataset: Dataset) -> Iterator[Finding]:
    originals = first_copies(dataset)
    # A single step can recur by chance.
    is_copy = (originals != np.arange(dataset.episodes)) & (real_lengths(dataset) > 1)
    copies = np.flatnonzero(is_copy)
    if len(copies):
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
        leaks = np.flatnonzero(other & shared)
        if len(leaks):
            message = (
                f"The mask {second} shares {episodes_text(dataset, leaks)} with {first}, "
                "as the same episode, a copy or another piece of it. "
                "Split again with " + Setting("again", True, stage="mask") + "."
            )
            field = f"masks/episodes/{second}"
            yield Finding(
                "split-leak", message, field, int(leaks[0]), count=len(leaks), episodes=leaks
            )


def with_split_noted(dataset: Dataset, names: list[str]) -> Dataset:
    """Return a dataset that knows masks of these names to be the sides of one split."""
    if len(_pairs_by_name(names)) == len(list(combinations(names, 2))):
        return dataset
    sources = []
    for source in dataset.manifest.sources:
        earlier = [each for each in source.details.get(SPLITS, []) if each != names]
        sources.append(replace(source, details={**source.details, SPLITS: [*earlier, names]}))
    return replace(dataset, manifest=replace(dataset.manifest, sources=tuple(sources)))


def _split_pairs(dataset: Dataset) -> list[tuple[str, str]]:
    """Return the pairs of masks that should share nothing."""
    pairs: list[tuple[str, str]] = []
    for source in dataset.manifest.sources:
        for names in source.details.get(SPLITS, []):
            present = [name for name in names if name in dataset.episode_masks]
            pairs += combinations(present, 2)
    pairs += _pairs_by_name(dataset.episode_masks)
    return list({frozenset(pair): pair for pair in pairs}.values())


def _pairs_by_name(names: Iterable[str]) -> list[tuple[str, str]]:
    """Return the masks whose names make them two sides of a split, the training side first."""
    sides = [name for name in names if splits.is_training(name) or splits.is_held_out(name)]
    pairs = []
    for one, other in combinations(sorted(sides, key=splits.is_held_out), 2):
        is_against_train = one == splits.TRAIN and splits.is_held_out(other)
        (family, side), (other_family, other_side) = split_and_side(one), split_and_side(other)
        if is_against_train or (family == other_family and side != other_side):
            pairs.append((one, other))
    return pairs


def split_and_side(name: str) -> tuple[str, str]:
    """Part a mask's name: `fold1_valid` and `fold1-val` both give ("fold 1", "val")."""
    split, side = [], ""
    for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name):
        if splits.is_training(word):
            side = splits.TRAIN
        elif splits.is_held_out(word):
            # These are the first letters of every spelling of each side.
            side = word.lower()[:3]
        else:
            split.append(word)
    return " ".join(split), side
