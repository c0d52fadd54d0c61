"""Episodes that occur more than once, and those on both sides of a split."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from offlinekit.base.messages import Setting, counted, listing
from offlinekit.checks.finding import Finding, episodes_text
from offlinekit.dataset import pieces
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.reduce import real_lengths
from offlinekit.measure.resets import first_copies

_SIDE = re.compile(
    r"(?<![a-z])(?:(train)(?:ing)?|(val)(?:id|idation)?|(test)|(eval))(?![a-z])", re.IGNORECASE
)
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
                "Split again with " + Setting("group_duplicates", True, stage="mask") + "."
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
        splits = [each for each in source.details.get(SPLITS, []) if each != names]
        sources.append(replace(source, details={**source.details, SPLITS: [*splits, names]}))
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
    """Return the names that differ only in their side, as `fold1_train` and `fold1_valid` do."""
    # By a name with its side left out: the number of each mask's side in `_SIDE`, and its name.
    families: dict[str, list[tuple[int, str]]] = {}
    for name in names:
        side = _SIDE.search(name)
        if side:
            families.setdefault(_SIDE.sub("/", name, 1), []).append((side.lastindex or 0, name))
    pairs = []
    for family in families.values():
        for (one_side, one), (other_side, other) in combinations(sorted(family), 2):
            if one_side != other_side:
                pairs.append((one, other))
    return pairs
