"""The sets of episodes that a report shows side by side, and the rows drawn from them."""

from dataclasses import dataclass

import numpy as np

from offlinekit.base.types import IndexArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import views

# The page has this many colours.
_MOST_COMPARED = 6


@dataclass(frozen=True, eq=False)
class Group:
    kind: str
    name: str
    episodes: IndexArray

    def rows(self, lengths: IndexArray, most: int) -> IndexArray:
        """Return all its rows, or one from each of `most` equal stretches of them."""
        runs = views.Runs(views.offsets_of(lengths)[self.episodes], lengths[self.episodes])
        count = min(most, len(runs))
        edges = np.arange(count + 1) * len(runs) // max(1, count)
        # At a fixed place in each stretch, the draws could all fall on one step of the episodes.
        return runs.at(np.random.default_rng(0).integers(edges[:-1], edges[1:]))


def groups_of(dataset: Dataset) -> list[Group]:
    """Return all the episodes, then those of each role, label, source and mask."""
    columns, sources = dataset.columns, dataset.manifest.sources
    groups = [Group("", "all", np.arange(dataset.episodes))]
    if "expert" in columns and columns["expert"].ndim == 1:
        expert = columns["expert"].astype(bool)
        groups.append(Group("role", "expert", np.flatnonzero(expert)))
        groups.append(Group("role", "offline", np.flatnonzero(~expert)))
    if "label" in columns and columns["label"].ndim == 1:
        for label in dict.fromkeys(columns["label"].tolist()):
            members = np.flatnonzero(columns["label"] == label)
            groups.append(Group("label", str(label) or "no label", members))
    names = [source.name for source in sources]
    for index, name in enumerate(names):
        shown = name if names.count(name) == 1 else f"{name} ({index})"
        groups.append(Group("source", shown, np.flatnonzero(columns["source"] == index)))
    groups = [group for group in groups if len(group.episodes)]
    return groups + [Group("mask", n, np.flatnonzero(m)) for n, m in dataset.episode_masks.items()]


def compared(groups: list[Group]) -> list[Group]:
    """Return the groups that charts set against each other: roles, else labels, else sources."""
    for kind in ("role", "label", "source"):
        if 2 <= len(chosen := [group for group in groups if group.kind == kind]) <= _MOST_COMPARED:
            return chosen
    return groups[:1]
