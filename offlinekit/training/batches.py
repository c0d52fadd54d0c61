"""The form in which a policy sees data: the same in training and at evaluation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, UsageError
from offlinekit.base.types import Array, Shape
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths
from offlinekit.fields.field import Field

# Arrays in dicts, nested as the file's groups are.
Batch: TypeAlias = dict[str, Any]
Keys: TypeAlias = str | Sequence[str] | None


def as_list(keys: str | Sequence[str], option: str) -> list[str]:
    """A set or a dict is refused: the order of names decides the order of columns."""
    names = [keys] if isinstance(keys, str) else keys
    if isinstance(names, Mapping | set) or not np.iterable(names):
        raise UsageError(f"{option} takes a name or a list of names, not {keys!r}.")
    return [str(name) for name in names]


def chosen_paths(dataset: Dataset, root: str, keys: Keys) -> list[str]:
    """Return the fields under `root` that the keys name, in their order; by default all but text.

    A key is a path, group or glob, with or without the root.
    """
    members = dataset.paths(root)
    if keys is None:
        return [path for path in members if dataset[path].is_numeric]
    chosen = []
    for key in as_list(keys, root):
        # In `observations/observations`, as goal environments have, the key is the inner name.
        has_root = paths.root_of(key) == root and not paths.under(members, f"{root}/{key}")
        chosen += paths.matching(members, key if has_root else f"{root}/{key}", dataset.name)
    return list(dict.fromkeys(chosen))


def action_paths(dataset: Dataset, keys: Keys) -> list[str]:
    chosen = chosen_paths(dataset, "actions", keys)
    for path in chosen:
        if path != "actions" and not dataset[path].is_numeric:
            raise DataError(
                f"{dataset.name}: {path} is {dataset[path].kind}, so it cannot be joined with "
                "other actions. Leave it out of `actions`."
            )
    return chosen


def map_arrays(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply a function to each array of a nested batch."""
    if isinstance(batch, dict):
        return {name: map_arrays(function, values) for name, values in batch.items()}
    return function(batch)


def holds_pixels(field: Field) -> bool:
    return field.kind == "image" and field.dtype == np.uint8


def as_observation(values: Array, row_shape: Shape, scaled: bool) -> Array:
    """Give a scalar observation a last axis, and bring pixels onto 0-1 if they are to be scaled."""
    if scaled:
        return np.divide(values, 255, dtype=np.float32)
    return values if row_shape else values[..., None]


def with_floats_as(dtype: str | None, batch: Any) -> Any:
    """Return a batch with all its floats in one dtype, or as it is for None."""

    def cast(values: Array) -> Array:
        return values.astype(dtype, copy=False) if values.dtype.kind == "f" else values

    return batch if dtype is None else map_arrays(cast, batch)
