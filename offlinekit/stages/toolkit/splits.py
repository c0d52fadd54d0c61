"""Deals episodes out to disjoint masks, such as `train` and `valid`.

What is dealt is a group: episodes that must stay on one side, or the others would leak into it. A
group is known by the number of its first episode.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import UsageError
from offlinekit.core.operands import Value
from offlinekit.core.parameters import text_of
from offlinekit.core.types import TEXT, Array, BoolArray, IndexArray
from offlinekit.stages.toolkit.sizes import parse_fraction
from offlinekit.statistics.duplicates import episode_hashes, row_hashes, scrambled
from offlinekit.statistics.variables import classes_of

# Lets thirds, written as 0.333333333333, add up to 1.
_SLACK = 1e-9


def parse_shares(split: Mapping[str, float | str]) -> dict[str, Fraction]:
    shares = {
        name: parse_fraction(text_of(share, "--split")) or Fraction(0)
        for name, share in split.items()
    }
    if not all(shares.values()) or sum(shares.values()) > 1 + _SLACK:
        raise UsageError(
            "--split takes shares above 0 that add up to 1 or less, as in "
            "--split train=0.9 --split valid=0.1"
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
