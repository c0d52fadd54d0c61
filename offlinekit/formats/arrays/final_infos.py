"""Makes arrays of what vector environments put in the infos only when an episode ends."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from offlinekit.base.types import Array
from offlinekit.storage.numpy.trees import TIME_LIMIT_KEY, items_of, leaves, unwrapped

# Where Gymnasium 1, Gymnasium 0 and Stable-Baselines3 put the final observation in the infos.
FINAL_NAMES = ("final_obs", "final_observation", "terminal_observation")
# Gymnasium's masks of the environments that have those.
_FINAL_MASKS = ("_final_obs", "_final_observation", "_final_info")


def dense_infos(tree: Mapping[Any, Any], where: str) -> dict[str, Any]:
    """Return the values in a tree by path, with the gaps in those infos filled.

    At the other steps, a final observation becomes zeros, and a time limit false.
    """
    values = leaves(tree, where, stacking=True)
    for name, value in list(values.items()):
        steps = _dicts_by_env(value)
        if steps:
            del values[name]
            values |= _by_key(name, steps)

    dense: dict[str, Any] = {}
    for name, value in values.items():
        key = name.rpartition("/")[2]
        rows = items_of(value)
        if key in FINAL_NAMES and rows is not None:
            dense |= _with_zeros_for_gaps(name, rows, where)
        elif key == "final_info" and rows and all(unwrapped(row) in (None, {}) for row in rows):
            continue  # It is None at most steps, and an empty dict at the others.
        elif key not in _FINAL_MASKS:
            dense[name] = value
    return dense


def _dicts_by_env(value: Any) -> list[list[Mapping[Any, Any]]]:
    """Return the infos if they are as Stable-Baselines3's: at each step, a dict per environment."""
    steps = []
    for step in items_of(value) or ():
        infos = items_of(step)
        if not infos or not all(isinstance(info, Mapping) for info in infos):
            return []
        steps.append(infos)
    return steps


def _by_key(name: str, steps: list[list[Mapping[Any, Any]]]) -> dict[str, list[Any]]:
    """Return the values of each key in such infos, as (steps, envs) lists."""
    values: dict[str, list[Any]] = {}
    infos = chain.from_iterable(steps)
    for key in dict.fromkeys(chain.from_iterable(infos)):
        absent = False if key == TIME_LIMIT_KEY else None
        rows = values[f"{name}/{key}"] = []
        for step in steps:
            rows.append([info.get(key, absent) for info in step])
    return values


def _with_zeros_for_gaps(name: str, rows: list[Any], where: str) -> dict[str, Array]:
    """Each row is None, an observation, or a list of those with one for each environment."""
    found: dict[tuple[int, ...], Any] = {}
    shape: tuple[int, ...] = (len(rows),)
    for step, row in enumerate(map(unwrapped, rows)):
        if isinstance(row, list) and not all(isinstance(item, float) for item in row):
            shape = (len(rows), len(row))
            found |= {(step, env): item for env, item in enumerate(row) if item is not None}
        elif row is not None:
            found[step,] = row
    dense: dict[str, Array] = {}
    for index, observation in found.items():
        for path, value in leaves({name: observation}, where).items():
            values = np.asarray(value)
            if path not in dense:
                dense[path] = np.zeros((*shape, *values.shape), values.dtype)
            dense[path][index] = values
    return dense
