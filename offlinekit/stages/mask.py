"""`mask`: name a set of episodes or steps, or split the episodes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from offlinekit.core import paths
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, counted
from offlinekit.core.expressions import Expression
from offlinekit.core.feedback import log
from offlinekit.core.fields import ArrayField
from offlinekit.core.types import BoolArray, IndexArray
from offlinekit.stages.toolkit.criteria import Criteria
from offlinekit.stages.toolkit.sizes import parse_fraction
from offlinekit.statistics.duplicates import first_copies
from offlinekit.statistics.variables import Variables


@dataclass(frozen=True, kw_only=True)
class Mask(Criteria):
    """Store what the criteria choose as the mask `name`, or `split` it into disjoint masks.

    A mask of the same name is replaced. No row changes.
    """

    name: str | None = None
    split: Mapping[str, str] = field(default_factory=dict)
    stratify: str | None = None
    group_duplicates: bool = False

    def check(self) -> None:
        super().check()
        if (self.name is None) == (not self.split):
            raise UsageError(
                "Give either --name with criteria, or --split NAME=SHARE for each part."
            )
        for name in self.split if self.name is None else [self.name]:
            paths.require_plain_name(name, "mask")
        if self.name is not None:
            self.require_some()
        if self.stratify is not None:
            Expression.parse(self.stratify, "--stratify")
        self._shares()
        self.require_beside("stratify", "split")
        self.require_beside("group_duplicates", "split")

    def _shares(self) -> dict[str, Fraction]:
        shares = {name: parse_fraction(text) or Fraction(0) for name, text in self.split.items()}
        if not all(shares.values()) or sum(shares.values()) > 1 + 1e-9:
            raise UsageError(
                "--split takes shares above 0 that add up to 1 or less, as in "
                "--split train=0.9 --split valid=0.1"
            )
        return shares

    def __call__(self, dataset: Dataset) -> Dataset:
        chosen = self.choose(dataset)
        if self.name is None and chosen.by_step:
            raise UsageError(
                "--split divides whole episodes. Choose the steps with `select` first."
            )
        masks = (
            self._split(dataset, chosen.flags) if self.name is None else {self.name: chosen.flags}
        )
        for name, flags in masks.items():
            noun = "step" if chosen.by_step else "episode"
            log.info(f"Mask {name}: {flags.sum():,} of {counted(len(flags), noun)}.")
        of_episodes = {n: mask for n, mask in dataset.episode_masks.items() if n not in masks}
        of_steps = {n: mask for n, mask in dataset.step_masks.items() if n not in masks}
        if chosen.by_step:
            of_steps |= {name: ArrayField(flags) for name, flags in masks.items()}
        else:
            of_episodes |= masks
        result = replace(dataset, episode_masks=of_episodes, step_masks=of_steps)
        return result.recording("mask", **self.recorded())

    def _split(self, dataset: Dataset, chosen: BoolArray) -> dict[str, BoolArray]:
        """Deal out groups: single episodes, or sets of duplicates."""
        groups = first_copies(dataset) if self.group_duplicates else np.arange(dataset.episodes)
        rng = np.random.default_rng([self.seed, 2])
        left = rng.permutation(np.unique(groups[chosen]))
        if self.stratify is not None:
            values, missing = Variables(dataset, self.discount).per_episode(
                self.stratify, "--stratify"
            )
            strata = np.where(missing, -1, np.unique(values, return_inverse=True)[1])
            left = left[np.argsort(strata[left], kind="stable")]
        masks = {}
        for name, count in split_counts(self._shares(), len(left), dataset.name).items():
            picks = evenly_spread(count, len(left), rng)
            masks[name] = np.isin(groups, left[picks]) & chosen
            left = np.delete(left, picks)
        return {name: masks[name] for name in self.split}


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
