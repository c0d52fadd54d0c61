"""Finds the episodes in a tree that keeps them apart: as a list, a dict, or in every field."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.core import paths
from offlinekit.core.dtypes import as_text
from offlinekit.core.errors import DataError
from offlinekit.core.fields import Field
from offlinekit.formats.arrays import shapes
from offlinekit.formats.arrays.loading import Episodes, ListedEpisodes
from offlinekit.formats.arrays.naming import has_observations
from offlinekit.formats.flat import aliases
from offlinekit.storage.numpy.trees import items_of, leaves, stacked, unwrapped


def as_dict(tree: Any, where: str) -> Mapping[Any, Any]:
    """Return a dict of fields. The fields of a list of tuples are named 0, 1, 2 and so on."""
    tree = unwrapped(tree)
    if isinstance(tree, Mapping):
        return tree
    rows = items_of(tree)
    if rows and all(isinstance(row, Mapping) for row in rows):
        return stacked(rows)
    if rows and all(isinstance(row, tuple | list) for row in rows):
        return stacked([dict(enumerate(row)) for row in rows])
    if rows and all(isinstance(row, np.ndarray) for row in rows):
        return dict(enumerate(rows))
    held = "nothing" if rows == [] else f"a {type(tree).__name__} with no named arrays"
    raise DataError(f"{where} holds {held}. Save a dict of arrays, or a list of such dicts.")


def episodes_in(tree: Any, given: Mapping[str, str], where: str) -> Episodes | None:
    """Return the episodes of a tree; None if its fields run on, with a row per step."""
    if (items := items_of(tree)) is not None:
        return _listed(items, {}) if shapes.are_episodes(items, given, where) else None
    if not isinstance(tree, Mapping):
        return None
    if not has_observations(map(as_text, tree), given):
        return _inside(tree, given, where)
    values = leaves(tree, where)
    fields = shapes.by_our_names(values, given)
    if not shapes.has_row_per_episode(fields, values, where):
        return None
    count = len(fields["observations"])
    apart = {
        name: value for name, value in values.items() if shapes.shape_of(value)[:1] == (count,)
    }
    lengths = next((apart.pop(name) for name in aliases.EPISODE_LENGTHS if name in apart), None)
    if lengths is None and not isinstance(fields["observations"], list | tuple):
        shapes.require_episodes_first(fields, where)
    shared = {name: value for name, value in values.items() if name not in apart}
    trimmed = None if lengths is None else _Padding.of(fields, lengths, where)
    return _Transposed(apart, _numbered(count), shared, trimmed)


def _numbered(count: int) -> list[str]:
    return [f"episode {index}" for index in range(count)]


def _listed(items: list[Any], shared: Mapping[str, Any]) -> Episodes:
    return ListedEpisodes(items, _numbered(len(items)), shared)


def _inside(tree: Mapping[Any, Any], given: Mapping[str, str], where: str) -> Episodes | None:
    """Find a dict of episodes, or a list of them under some key."""
    members = {as_text(key): unwrapped(value) for key, value in tree.items()}
    episodes = [name for name, value in members.items() if _names_observations(value, given)]
    if episodes:
        labels = sorted(episodes, key=paths.natural_key)
        trees = [members.pop(label) for label in labels]
        return ListedEpisodes(trees, labels, members)
    lists = [
        name
        for name, value in members.items()
        if isinstance(value, list) and value and _names_observations(value[0], given)
    ]
    if len(lists) == 1 and shapes.are_episodes(members[lists[0]], given, where):
        return _listed(members.pop(lists[0]), members)
    return None


def _names_observations(value: Any, given: Mapping[str, str]) -> bool:
    return isinstance(value, Mapping) and has_observations(map(as_text, value), given)


@dataclass(frozen=True, eq=False)
class _Padding:
    """Episodes that were all filled up to `steps`, of which the first `lengths[i]` are real."""

    steps: int
    lengths: list[int]

    @classmethod
    def of(cls, fields: Mapping[str, Any], lengths: Any, where: str) -> "_Padding | None":
        # Rewards may be one number per episode.
        present = (fields[n] for n in ("actions", "rewards", "observations") if n in fields)
        counted = next(value for value in present if len(shapes.shape_of(value)) > 1)
        rows = items_of(counted) or [counted[0]]
        sizes = {shapes.shape_of(row)[:1] for row in rows}
        if len(sizes) > 1 or sizes == {()}:
            return None
        ((steps,),), real = sizes, np.asarray(lengths).reshape(len(lengths))
        if real.dtype.kind not in "iuf" or not ((real >= 0) & (real <= steps)).all():
            raise DataError(f"{where}: its lengths do not fit episodes of {steps:,} rows.")
        return cls(steps, real.astype(np.int64).tolist())

    def trim(self, value: Any, index: int) -> Any:
        extra = (shapes.shape_of(value) or (-1,))[0] - self.steps
        return value[: self.lengths[index] + extra] if extra in (0, 1) else value


@dataclass(frozen=True, eq=False)
class _Transposed:
    """Fields that each have an item per episode."""

    fields: Mapping[str, Sequence[Any] | Field]
    labels: Sequence[str]
    shared: Mapping[str, Any]
    padding: _Padding | None

    def tree(self, index: int) -> Any:
        tree = {name: items[index] for name, items in self.fields.items()}
        if self.padding is None:
            return tree
        return {name: self.padding.trim(value, index) for name, value in tree.items()}

    def files(self, index: int) -> Iterable[Path]:
        return ()
