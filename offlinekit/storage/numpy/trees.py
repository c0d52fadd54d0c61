"""Turns what people save (dicts, lists, arrays of objects) into arrays keyed by path."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from offlinekit.base import limits
from offlinekit.base.types import Array
from offlinekit.fields import nesting, paths
from offlinekit.fields.dtypes import as_text, held
from offlinekit.fields.field import Field
from offlinekit.storage.numpy.pickles import Instance, Opaque

# A `Field` has rows and is still on disk. A single value is an array of no dimensions.
Arrays: TypeAlias = dict[str, Field | Array]

# Gym puts this in the info of an episode's last step alone.
TIME_LIMIT_KEY = "TimeLimit.truncated"


def unwrapped(value: Any) -> Any:
    """Return an array of objects as the dict or lists saved in it, and one of records as a dict."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    return value.tolist() if value.dtype.kind == "O" and value.size else value


def items_of(value: Any) -> list[Any] | None:
    """Return the items of a list, a tuple or an array of objects; None for anything else."""
    value = unwrapped(value)
    return list(value) if isinstance(value, list | tuple) else None


def path_of(key: object) -> str:
    """Slashes in a key make groups, as in `infos/qpos`, but nothing can climb out of one."""
    return "/".join(paths.escape(part) for part in as_text(key).split("/"))


def flatten(tree: Mapping[Any, Any], where: str) -> tuple[Arrays, dict[str, str]]:
    """Return the arrays in nested dicts, and what is wrong with each value that makes none.

    A list of dicts is a group of arrays with a row per dict.
    """
    arrays: Arrays = {}
    faults = {}
    for name, value in leaves(tree, where, stacking=True).items():
        try:
            arrays[path_of(name)] = _as_array(value)
        except (ValueError, TypeError, OverflowError) as error:
            is_ragged = "inhomogeneous" in str(error) or "broadcast" in str(error)
            faults[path_of(name)] = "its rows differ in shape" if is_ragged else str(error)
    return arrays, faults


def leaves(tree: Mapping[Any, Any], where: str, *, stacking: bool = False) -> dict[str, Any]:
    """Return the values in nested dicts, by their keys joined with slashes.

    Values that are None are left out. With `stacking`, a list of dicts counts as a dict of lists.
    """
    return nesting.flatten(tree, where, expand=partial(_content_of, stacking))


def _content_of(stacking: bool, value: Any, parents: tuple[Any, ...]) -> Any:
    """Return a saved value as a dict if it is a group, and as an empty one if it is nothing."""
    # Objects often point back at their owner.
    if isinstance(value, Instance) and any(value is parent for parent in parents):
        return {}
    value = unwrapped(value)
    if value is None:
        return {}
    rows = items_of(value) if stacking else None
    if rows and all(isinstance(row, Mapping) for row in rows):
        return stacked(rows)
    return value


def stacked(rows: list[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """Turn a list of dicts into a dict of lists, with None where a dict lacks a key."""
    columns = {}
    for key in dict.fromkeys(chain.from_iterable(rows)):
        absent = False if key == TIME_LIMIT_KEY else None
        columns[key] = [row.get(key, absent) for row in rows]
    return columns


def _as_array(value: Any) -> Field | Array:
    if isinstance(value, Field):
        return value
    if isinstance(value, list | tuple):
        if any(row is None for row in value):
            raise ValueError("some rows lack it")
        # NumPy would turn the numbers into text.
        if len({isinstance(row, str | bytes) for row in value}) > 1:
            raise ValueError("it mixes text and numbers")
    _require_plain(value)
    return held(value)


def _require_plain(value: Any) -> None:
    """Follow the first items of nested lists, to refuse what NumPy should not be handed."""
    for _ in range(limits.MAX_NESTING):
        if isinstance(value, Opaque):
            raise ValueError(value.fault)
        if not (isinstance(value, list | tuple) and value):
            return
        value = value[0]
    raise ValueError("its lists are too deeply nested")


def expanded_bytes(tree: Any) -> int:
    """Return about how much memory a tree would take as arrays.

    That can be far more than it takes now: a short pickle can name one list a billion times.
    """
    sizes: dict[int, int] = {}

    def size_of(value: Any) -> int:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.nbytes
        if isinstance(value, str | bytes):
            return len(value)
        if not isinstance(value, dict | list | tuple | np.ndarray):
            return 8
        if id(value) not in sizes:
            sizes[id(value)] = 0  # For what holds itself, which `leaves` deals with.
            sizes[id(value)] = 8 + sum(map(size_of, _members_of(value)))
        return sizes[id(value)]

    return size_of(tree)


def _members_of(container: dict[Any, Any] | list[Any] | tuple[Any, ...] | Array) -> Iterable[Any]:
    if isinstance(container, dict):
        return container.values()
    if isinstance(container, np.ndarray):
        return container.flat
    return container
