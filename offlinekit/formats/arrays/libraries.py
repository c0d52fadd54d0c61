"""The replay buffers of other libraries, which are told by the names of their attributes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from offlinekit.core import paths
from offlinekit.core.feedback import log
from offlinekit.formats.arrays.axes import shape_of
from offlinekit.formats.flat.buffers import Ring
from offlinekit.storage.numpy.trees import leaves

_SB3_ATTRIBUTES = {"buffer_size", "n_envs", "pos", "full", "observations"}
_SB3_ARRAYS = (
    *("observations", "next_observations", "actions", "rewards", "dones", "timeouts"),
    *("episode_starts", "returns", "values", "log_probs", "advantages", "action_masks"),
)


class Buffer(NamedTuple):
    """A buffer's arrays, without its settings, and how their rows are laid out."""

    arrays: Mapping[str, Any]
    rings: list[Ring]
    has_env_axis: bool


def buffer_in(tree: Any, where: str) -> Buffer | None:
    if not isinstance(tree, Mapping):
        return None
    if tree.keys() >= _SB3_ATTRIBUTES:
        return _stable_baselines(tree, where)
    if "maxsize" in tree or "metadata/attrs/maxsize" in tree:
        values = {n.removeprefix("metadata/attrs/"): v for n, v in leaves(tree, where).items()}
        if paths.under(values, "_meta/obs"):
            return _tianshou(values)
    return None


def _stable_baselines(buffer: Mapping[str, Any], where: str) -> Buffer:
    """A replay or rollout buffer of Stable-Baselines3: (slots, envs, ...), written at `pos`."""
    slots, envs, position = (int(buffer[name]) for name in ("buffer_size", "n_envs", "pos"))
    arrays = leaves({name: buffer[name] for name in _SB3_ARRAYS if name in buffer}, where)
    _warn_of_scaled_actions(buffer, where)
    if buffer.get("generator_ready"):
        # Training has flattened a rollout buffer's arrays to (envs * slots, ...), but for these.
        for name in arrays.keys() - {"rewards", "episode_starts"}:
            values = np.asarray(arrays[name])
            is_number = name in ("returns", "values", "log_probs", "advantages")
            row_shape = () if is_number else values.shape[1:]
            arrays[name] = values.reshape(envs, slots, *row_shape).swapaxes(0, 1)
    if not buffer["full"]:
        return Buffer(arrays, [Ring(position)], has_env_axis=True)
    # To save memory, it may write each next observation over the observation of the oldest row.
    spoilt = int(bool(buffer.get("optimize_memory_usage")))
    return Buffer(arrays, [Ring(slots, position % slots, spoilt=spoilt)], has_env_axis=True)


def _warn_of_scaled_actions(buffer: Mapping[str, Any], where: str) -> None:
    """SAC, TD3 and DDPG store each action as their policy gives it, and not as it was taken."""
    space = buffer.get("action_space")
    if "dones" in buffer and isinstance(space, Mapping) and "low" in space and "high" in space:
        low, high = np.ravel(space["low"]), np.ravel(space["high"])
        if (low != -1).any() or (high != 1).any():
            log.warning(
                f"{where}: Stable-Baselines3's algorithms store actions scaled to [-1, 1], and "
                f"they are read so. The environment's run from {low} to {high}: `edit` can scale "
                "them back."
            )


def without_next_group(tree: Any, where: str) -> Any:
    """Give usual names to a rollout of TorchRL, which has what each step led to under `next`."""
    if not isinstance(tree, Mapping) or ("next" not in tree and "next/done" not in tree):
        return tree
    if not (values := leaves(tree, where)).keys() >= {"next/done", "next/reward"}:
        return tree
    outcomes = ("reward", "done", "terminated", "truncated")
    arrays = {n: v for n, v in values.items() if n not in outcomes and not n.startswith("next/")}
    for name in paths.under(values, "next"):
        key = name.removeprefix("next/")
        if key in outcomes:
            flags = np.asarray(values[name])
            arrays[key] = flags[..., 0] if flags.ndim > 1 and flags.shape[-1] == 1 else flags
        elif paths.root_of(key) in ("observation", "state", "obs"):
            arrays[f"next_{key}"] = values[name]
    if "terminated" in arrays:
        arrays["truncated"] = arrays.get("truncated", arrays["done"] > arrays["terminated"])
        del arrays["done"]
    return arrays


def _tianshou(values: Mapping[str, Any]) -> Buffer:
    """A buffer of tianshou. A vector buffer has a ring for each environment, end to end."""
    slots = int(values["maxsize"])
    arrays = {
        name.removeprefix("_meta/"): values[name]
        for name in paths.under(values, "_meta")
        # In HDF5, an array of objects is the bytes of a pickle, which has no row per slot.
        if shape_of(values[name])[:1] == (slots,) or not name.startswith("_meta/info")
    }
    if arrays.keys() >= {"terminated", "truncated"}:
        arrays.pop("done", None)
    if "_offset" in values:
        starts, sizes, lasts = (
            np.asarray(values[n]) for n in ("_offset", "_lengths", "last_index")
        )
        positions = lasts - starts + 1
    else:
        starts, sizes = np.array([0]), np.array([values["_size"]])
        positions = np.array([values.get("_insertion_idx", values.get("_index", 0))])
    capacities = np.diff(starts, append=slots)
    oldest = np.where(sizes == capacities, positions % capacities, 0)
    rings = [Ring(*map(int, ring)) for ring in zip(sizes, oldest, starts, strict=True)]
    return Buffer(arrays, rings, has_env_axis=False)
