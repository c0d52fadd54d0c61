"""Tells D4RL's own datasets, on which published results rest, from other files in their layout.

Papers read those with `qlearning_dataset`, which believes the flags alone. On any other file that
rule can make up transitions, so `qlearning_if_d4rl` applies it to these and to no others.
"""

import numpy as np

from offlinekit.dataset.dataset import Dataset, End
from offlinekit.dataset.take import COUNTS_EMPTY_EPISODES
from offlinekit.fields import views
from offlinekit.formats.assemble.flat import as_qlearning
from offlinekit.storage.hdf5.tree import Group, Leaf

# D4RL's generator records the algorithm that it rolled out. This knows a file under another name.
_MARK = "algorithm"
_SAMPLED_ROWS = 2000


def is_published(root: Group, is_catalogued: bool) -> bool:
    """Whether a file has the name or the mark of a D4RL dataset, and is no shuffled copy of one."""
    is_marked = "metadata" in root and f"metadata/{_MARK}" in root.leaves()
    return (is_catalogued or is_marked) and _rows_follow_each_other(root)


def _rows_follow_each_other(root: Group) -> bool:
    """Whether the first stored next observations, if there are any, are the rows that follow."""
    names = ("observations", "next_observations", "terminals", "timeouts")
    nodes = {name: root[name] for name in names if name in root}
    first = {name: node[:_SAMPLED_ROWS] for name, node in nodes.items() if isinstance(node, Leaf)}
    if "next_observations" not in first or "observations" not in first:
        return True
    observations, following = first["observations"], first["next_observations"]
    if observations.shape != following.shape:
        return False
    goes_on = np.ones(len(observations), bool)
    for flag in ("terminals", "timeouts"):
        if flag in first and first[flag].size == len(goes_on):
            goes_on &= first[flag].ravel() == 0
    inner = np.flatnonzero(goes_on[:-1])
    return bool(np.allclose(following[inner], observations[inner + 1], 1e-5, 1e-6, equal_nan=True))


def as_published(converted: Dataset) -> Dataset:
    """Give the conversion of a D4RL dataset the rows that its raw file gives. Leave any other."""
    source, *others = converted.manifest.sources
    if others or source.format != "d4rl" or not (source.env_id or _MARK in converted.metadata):
        return converted
    if source.details.get("boundaries") != "flags" or COUNTS_EMPTY_EPISODES in source.details:
        return converted
    return as_qlearning(converted) if _is_as_flagged(converted) else converted


def _is_as_flagged(dataset: Dataset) -> bool:
    """Whether its episodes are still those between the file's flags, whole and in order."""
    columns = dataset.columns
    if dataset.is_independent or dataset.manifest.absorbing_style or columns["first_step"].any():
        return False
    if not np.array_equal(columns["source_episode"], np.arange(dataset.episodes)):
        return False
    has_inner_terminals = not np.isin(
        views.true_rows(dataset["terminals"]), dataset.last_rows
    ).all()
    return not has_inner_terminals and bool(
        np.isin(columns["end"], (End.SOURCE, End.UNFLAGGED)).all()
    )
