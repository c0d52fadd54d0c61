"""Episodes that occur more than once, and those on both sides of a split."""

import re
from collections.abc import Iterable, Iterator
from itertools import combinations

import numpy as np

from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import counted, listing
from offlinekit.core.types import Json
from offlinekit.inspection.check.findings import Finding, named
from offlinekit.statistics.duplicates import first_copies
from offlinekit.statistics.per_episode import real_lengths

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
        yield Finding("duplicate-episodes", message, episode=int(copies[0]), count=len(copies))

    columns = dataset.columns
    origins = columns["source_episode"] * len(dataset.manifest.sources) + columns["source"]
    for first, second in _split_pairs(dataset):
        one, other = dataset.episode_masks[first], dataset.episode_masks[second]
        shared = np.isin(originals, originals[one]) | np.isin(origins, origins[one])
        if len(leaks := np.flatnonzero(other & shared)):
            message = (
                f"The mask {second} shares {named(leaks)} with {first}, "
                "as the same episode, a copy or another piece of it. "
                "Split with --group-duplicates, and before cutting episodes into pieces."
            )
            field = f"masks/episodes/{second}"
            yield Finding("split-leak", message, field, int(leaks[0]), count=len(leaks))


def _split_pairs(dataset: Dataset) -> list[tuple[str, str]]:
    """Return the pairs of masks that should share nothing.

    Those are the parts of one `mask --split`, and names such as `fold1_train` and `fold1_valid`.
    """
    masks = dataset.episode_masks
    pairs = [pair for split in _splits(dataset.manifest.history) for pair in combinations(split, 2)]
    families: dict[str, list[tuple[int, str]]] = {}
    for name in masks:
        if side := _SIDE.search(name):
            families.setdefault(_SIDE.sub("/", name, 1), []).append((side.lastindex or 0, name))
    for family in families.values():
        pairs += [(a, b) for (i, a), (j, b) in combinations(sorted(family), 2) if i != j]
    distinct = {frozenset(pair): pair for pair in pairs if {*pair} <= masks.keys()}
    return list(distinct.values())


def _splits(history: Iterable[Json]) -> Iterator[list[str]]:
    for entry in history:
        for earlier in entry.get("inputs", ()):
            yield from _splits(earlier)
        if entry.get("stage") == "mask":
            yield list(entry["options"].get("split", ()))
