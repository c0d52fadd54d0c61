"""Nested dicts as values by path, and back: `{"a": {"b": x}}` is `{"a/b": x}`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from offlinekit.base import limits
from offlinekit.base.messages import DataError
from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_text

# Given a value and those that it lies inside, returns what to take in its place. A dict is a group.
Expand: TypeAlias = Callable[[Any, tuple[Any, ...]], Any]


def flatten(
    tree: Mapping[Any, Any],
    where: str,
    *,
    name_of: Callable[[Any], str] = as_text,
    expand: Expand | None = None,
) -> dict[str, Any]:
    """Return the values in nested dicts, in their order, by their keys joined with slashes.

    If two values have one path, as in `{"a/b": 1, "a": {"b": 2}}`, the later gets `a/b_`.

    Args:
        where: How messages refer to the tree.
        name_of: Turns a key into a part of a path.
        expand: Lets other values count as groups, such as a list of dicts.
    """
    found: dict[str, Any] = {}
    # What is still to be looked at, the next one last: its names, itself, and its parents.
    waiting: list[tuple[tuple[str, ...], Any, tuple[Any, ...]]] = [((), tree, ())]
    met = 1
    while waiting:
        names, value, parents = waiting.pop()
        content = expand(value, parents) if expand else value
        if isinstance(content, Mapping):
            met += len(content)
            _require_within_limits(met, names, where)
            for key, member in reversed(list(content.items())):
                waiting.append(((*names, name_of(key)), member, (*parents, value)))
            continue
        path = "/".join(names)
        while path in found:
            path += "_"
        found[path] = content
    return found


def _require_within_limits(met: int, names: tuple[str, ...], where: str) -> None:
    if met > limits.MAX_FIELDS:
        raise DataError(
            f"{where} has over {limits.MAX_FIELDS:,} arrays and groups, the most that are "
            "read. Check that it holds a dataset."
        )
    if len(names) >= limits.MAX_NESTING:
        raise DataError(
            f"{where}: {'/'.join(names)[:60]}... is nested over {limits.MAX_NESTING} deep, the "
            "most that is read. Check it for a dict that holds itself."
        )


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return values by path as nested dicts. Keys that `paths.escape` changed are restored."""
    tree: dict[str, Any] = {}
    for path, value in values.items():
        keys = path.split("/")
        # Every batch comes through here, and few paths hold an escape.
        if "%" in path:
            keys = [paths.unescape(key) for key in keys]
        group = tree
        for key in keys[:-1]:
            group = group.setdefault(key, {})
        group[keys[-1]] = value
    return tree
