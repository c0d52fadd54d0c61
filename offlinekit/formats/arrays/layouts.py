"""Finds the episodes in a tree that keeps them apart: as a list, a dict, or in every field."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.core import paths
from offlinekit.core.errors import DataError
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field, kind_of
from offlinekit.core.values import as_text
from offlinekit.formats.arrays.loading import Episodes, ListedEpisodes
from offlinekit.formats.arrays.naming import has_observations
from offlinekit.formats.common import aliases
from offlinekit.storage.trees import items_of, leaves, stacked, unwrapped

_ONE_PER_STEP = ("rewards", *paths.FLAGS)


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
        return _listed(items, {}) if items and _is_episode(items[0], given, where) else None
    if not isinstance(tree, Mapping):
        return None
    if not has_observations(map(as_text, tree), given):
        return _inside(tree, given, where)
    values = leaves(tree, where)
    fields = _by_our_names(values, given)
    if not _has_row_per_episode(fields):
        return None
    count = len(fields["observations"])
    apart = {name: value for name, value in values.items() if _shape(value)[:1] == (count,)}
    lengths = next((apart.pop(name) for name in aliases.EPISODE_LENGTHS if name in apart), None)
    if lengths is None and not isinstance(fields["observations"], list | tuple):
        _require_episodes_first(fields, where)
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
    if len(lists) == 1 and _is_episode(members[lists[0]][0], given, where):
        return _listed(members.pop(lists[0]), members)
    return None


def _names_observations(value: Any, given: Mapping[str, str]) -> bool:
    return isinstance(value, Mapping) and has_observations(map(as_text, value), given)


def _shape(value: Any) -> tuple[int, ...]:
    """The shape that a value has if all its items are like its first."""
    shape: tuple[int, ...] = ()
    while isinstance(value := unwrapped(value), list | tuple) and value and len(shape) < 8:
        shape, value = (*shape, len(value)), value[0]
    return (*shape, *((0,) if isinstance(value, list | tuple) else getattr(value, "shape", ())))


def _by_our_names(values: Mapping[str, Any], given: Mapping[str, str]) -> dict[str, Any]:
    """Return the value under each of our top-level names; of a group, its first."""
    fields: dict[str, Any] = {}
    for ours, theirs in aliases.with_aliases(values, given).items():
        for name in paths.under(values, theirs):
            fields.setdefault(paths.root_of(ours), values[name])
    return fields


def _is_episode(item: Any, given: Mapping[str, str], where: str) -> bool:
    """Whether an item of a list is an episode, rather than a step."""
    item = unwrapped(item)
    if not isinstance(item, Mapping):
        parts = items_of(item) or []
        is_steps = all(isinstance(part, Mapping | tuple) for part in parts)
        # One step always has a single reward or flag; an episode's arrays never do.
        return bool(parts) and (is_steps or all(_shape(part) for part in parts))
    shapes = {name: _shape(v) for name, v in _by_our_names(leaves(item, where), given).items()}
    observed = shapes.get("observations")
    if observed is None:
        return True  # It is refused either way, and this names what it holds.
    if "rewards" in shapes or "actions" in shapes:
        counted = shapes.get("rewards", shapes.get("actions"))
        if not (counted and observed and observed[0] - counted[0] in (0, 1)):
            return len(observed) == 2 and bool(counted)
        return "rewards" in shapes or len(observed) > 1
    return len(observed) > 1


def _has_row_per_episode(fields: Mapping[str, Any]) -> bool:
    observations = fields.get("observations")
    observed = _shape(observations)
    if len(observed) < 2:
        return False
    if isinstance(observations, list | tuple) and len({_shape(o)[:1] for o in observations}) > 1:
        return len({_shape(episode)[1:] for episode in observations if _shape(episode)}) == 1 and (
            len(observed) > 2 or all(len(_shape(fields.get(n))) != 1 for n in _ONE_PER_STEP)
        )
    for name in (name for name in _ONE_PER_STEP if name in fields):
        shape = _shape(fields[name])
        is_stacked = len(shape) > 1 and shape[0] == observed[0] and observed[1] - shape[1] in (0, 1)
        return is_stacked and (shape[1] > 1 or len(observed) > 2)
    is_image = kind_of(observed[1:], np.dtype(np.uint8)) == "image" and len(observed) == 4
    return isinstance(observations, list | tuple) and len(observed) > 2 and not is_image


def _require_episodes_first(fields: Mapping[str, Any], where: str) -> None:
    """Arrays of shape (A, B, ...) may also be A steps of B environments. The flags tell."""
    flags = [np.asarray(fields[name]) for name in paths.FLAGS if len(_shape(fields.get(name))) > 1]
    # A `not_done` array is mostly ones.
    ends = [flag == 0 if (flag[:, 0] != 0).all() else flag != 0 for flag in flags]
    if any(end[:, :-1].any() for end in ends):
        raise DataError(
            f"{where}: its arrays have two leading axes, and flags are set before the end of the "
            "second. If they are padded episodes, save their `lengths` too; if they are steps of "
            "several environments, save each environment apart."
        )
    episodes, steps = _shape(fields["observations"])[:2]
    note = f"{where}: read the first axis as {episodes:,} episodes and the second as {steps:,} rows"
    if any(end.any() for end in ends):
        log.info(f"{note}.")
    else:
        log.warning(f"{note}; no flag confirms that.")


@dataclass(frozen=True, eq=False)
class _Padding:
    """Episodes that were all filled up to `steps`, of which the first `lengths[i]` are real."""

    steps: int
    lengths: list[int]

    @classmethod
    def of(cls, fields: Mapping[str, Any], lengths: Any, where: str) -> "_Padding | None":
        counted = next(fields[n] for n in ("actions", "rewards", "observations") if n in fields)
        rows = items_of(counted) or [counted[0]]
        sizes = {_shape(row)[:1] for row in rows}
        if len(sizes) > 1 or sizes == {()}:
            return None
        ((steps,),), real = sizes, np.asarray(lengths).reshape(len(lengths))
        if real.dtype.kind not in "iuf" or not ((real >= 0) & (real <= steps)).all():
            raise DataError(f"{where}: its lengths do not fit episodes of {steps:,} rows.")
        return cls(steps, real.astype(np.int64).tolist())

    def trim(self, value: Any, index: int) -> Any:
        extra = (_shape(value) or (-1,))[0] - self.steps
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
