"""Reads preallocated buffers: home-made ones, and those of Stable-Baselines3, tianshou and TorchRL.

Such a buffer has a fixed number of slots. Until it is full, the last ones hold no data. After that
each new row overwrites the oldest, so the rows begin somewhere in the middle and wrap around.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from offlinekit.base.messages import DataError, Setting, counted, log
from offlinekit.base.types import TEXT
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats.arrays.axes import shape_of
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.names import NamedArrays
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.arrays.order import Recordings
from offlinekit.formats.assemble.breaks import leads_to
from offlinekit.storage.numpy.trees import leaves

# The names under which buffers store how many slots are filled, and which is written next.
_SIZES = ("size", "current_size", "cur_size", "crt_size", "num_in_buffer", "n_transitions_stored")
_POSITIONS = ("ptr", "pointer", "pos", "position", "top", "cursor", "insert_index", "next_idx")
# These may be the position too, but often mean something else, so the rows must bear them out.
_COUNTERS = ("idx", "index", "count", "counter", "mem_cntr", "p")
_FULL = ("full", "is_full")
# What may come before those names. `buffer_size` and `memory_size` are the capacity.
_PREFIX = re.compile(r"^_*((buffer|memory)_(?!size))?")
# Fewer rows of zeros than this may be steps.
_FEWEST_BLANK_ROWS = 3

_SB3_ATTRIBUTES = {"buffer_size", "n_envs", "pos", "full", "observations"}
_SB3_NUMBERS = ("returns", "values", "log_probs", "advantages")
_SB3_ARRAYS = (
    *("observations", "next_observations", "actions", "rewards", "dones", "timeouts"),
    *("episode_starts", *_SB3_NUMBERS, "action_masks"),
)
_TORCHRL_OUTCOMES = ("reward", "done", "terminated", "truncated")


class Ring(NamedTuple):
    """One buffer's slots: `filled` of them hold data, from row `start` of the arrays on."""

    filled: int
    # The slot of the oldest row. It is 0 until rows are overwritten.
    oldest: int = 0
    start: int = 0
    # How many of the oldest rows are spoilt.
    spoilt: int = 0


def infer_rings(
    named: NamedArrays, options: FlatOptions, known: Sequence[Ring] = ()
) -> Sequence[Ring]:
    """Return which slots hold data; no rings if the arrays are no buffer's.

    The options come first, then what is `known`, then the size and position beside the arrays.
    """
    slots = named.steps
    if options.filled_rows is not None or options.oldest_row is not None:
        ring = Ring(options.filled_rows or slots, options.oldest_row or 0)
        if not ring.oldest < ring.filled <= slots:
            raise DataError(
                "{where} has {rows}. {filled} cannot be more than that, and {oldest} must be one "
                "of the filled rows, counting from 0.",
                where=named.where,
                rows=counted(slots, "row"),
                filled=Setting("filled_rows"),
                oldest=Setting("oldest_row"),
            )
        return [ring]
    if known or not slots:
        return known
    stored = _stored_ring(named)
    return [stored] if stored else []


def _stored_ring(named: NamedArrays) -> Ring | None:
    """Return what a stored size and position say, where they agree with each other or the rows."""
    slots = named.steps
    size = _stored_number(named, _SIZES)
    position = _stored_number(named, _POSITIONS)
    is_full = _stored_number(named, _FULL)
    written = _stored_number(named, _COUNTERS) if position is None else position
    if written is not None and is_full is not None:
        return Ring(slots, written % slots) if is_full else Ring(min(written, slots))
    if size is not None and size == written and size <= slots:
        return Ring(size)

    blank = _blank_rows(named)
    for filled in (size, written):
        if filled and 0 < slots - filled <= blank:
            return Ring(filled)
    if written and written % slots and not blank:
        is_stated = size == slots and position is not None
        if is_stated or leads_to(named.fields, np.array([slots - 1]), np.array([0])).all():
            return Ring(slots, written % slots)

    number = position or size
    if _FEWEST_BLANK_ROWS <= blank < slots:
        raise DoubtError(
            named.where,
            f"the last {blank:,} of its {slots:,} rows are all zeros",
            Reading("they are slots that were never filled", filled_rows=slots - blank),
            Reading("they are steps", filled_rows=slots),
        )
    if number and number < slots and not _runs_on_at(named, number):
        raise DoubtError(
            named.where,
            f"it stores a size or position of {number:,}, yet all its {slots:,} rows hold values",
            Reading("only the first are filled", filled_rows=number),
            Reading("the buffer has wrapped around", oldest_row=number),
            Reading("the rows are in order", oldest_row=0),
        )
    return None


def _runs_on_at(named: NamedArrays, row: int) -> bool:
    """Whether the row before leads to this one, so that no buffer stopped writing there."""
    return bool(leads_to(named.fields, np.array([row - 1]), np.array([row])).all())


def _stored_number(named: NamedArrays, names: Sequence[str]) -> int | None:
    for path, value in named.singles.items():
        name = path.removeprefix("metadata/attrs/").lower()
        # An `n` with no underscore may count anything.
        name = "size" if name == "_n" else _PREFIX.sub("", name)
        if name in names and value.dtype.kind in "biu" and value >= 0:
            return int(value)
    return None


def _blank_rows(named: NamedArrays) -> int:
    """Return how many rows at the end are zeros in every array of the steps."""
    # Flags and rewards come first: they are small, and their last row usually settles it.
    groups = (*paths.FLAGS, "rewards", "actions", "observations", "next_observations")
    fields = [field for field in named.under(*groups).values() if len(field)]
    if any(field.dtype == TEXT or field[-1:].any() for field in fields):
        return 0
    blank = named.steps
    for field in fields:
        blank = _trailing_zeros(field, min(blank, len(field)))
    return blank


def _trailing_zeros(field: Field, most: int) -> int:
    count = 0
    while count < most:
        stop = len(field) - count
        rows = min(most - count, field.block_rows, max(1, count * 8))
        values = field.read(stop - rows, stop)
        filled = np.flatnonzero(values.reshape(rows, -1).any(axis=1))
        if len(filled):
            return count + rows - 1 - int(filled[-1])
        count += rows
    return count


def unwind(named: NamedArrays, rings: Sequence[Ring]) -> Recordings:
    """Leave out unfilled slots and undo the wrap-around. Each ring becomes one recording."""
    if not rings:
        return Recordings()
    slots = named.steps
    rings = [ring for ring in rings if ring.filled > ring.spoilt]
    starts, lengths = [], []
    for filled, oldest, start, spoilt in rings:
        starts += [start + oldest + spoilt, start]
        lengths += [filled - oldest - spoilt, oldest]
    runs = views.Runs(np.array(starts, np.int64), np.array(lengths, np.int64))
    is_wrapped = np.array([ring.oldest > 0 for ring in rings], bool)
    if len(named.observations) == slots + 1 and not is_wrapped.any():
        named.take(views.Runs(np.array([0]), np.array([len(runs) + 1])), slots + 1)
    named.take(runs, slots)

    where = named.where
    if len(runs) < slots:
        log.info(f"{where}: read the {len(runs):,} filled rows of {slots:,}.")
    if is_wrapped.any():
        log.info(f"{where}: the buffer had wrapped around, so it is read from its oldest row.")
    offsets = views.offsets_of([ring.filled - ring.spoilt for ring in rings])
    return Recordings(offsets[1:-1] - 1, mid_episode=offsets[:-1][is_wrapped])


class Buffer(NamedTuple):
    """A library's buffer: its arrays, without its settings, and how their rows are laid out."""

    arrays: Mapping[str, Any]
    rings: list[Ring]
    has_env_axis: bool


def buffer_in(tree: Any, where: str) -> Buffer | None:
    """Tell a library's buffer by the names of its attributes."""
    if not isinstance(tree, Mapping):
        return None
    if _SB3_ATTRIBUTES.issubset(tree):
        return _stable_baselines(tree, where)
    if "maxsize" in tree or "metadata/attrs/maxsize" in tree:
        values = {}
        for name, value in leaves(tree, where).items():
            values[name.removeprefix("metadata/attrs/")] = value
        if paths.under(values, "_meta/obs"):
            return _tianshou(values)
    return None


def _stable_baselines(buffer: Mapping[str, Any], where: str) -> Buffer:
    """A replay or rollout buffer of Stable-Baselines3: (slots, envs, ...), written at `pos`."""
    slots, envs, position = int(buffer["buffer_size"]), int(buffer["n_envs"]), int(buffer["pos"])
    arrays = leaves({name: buffer[name] for name in _SB3_ARRAYS if name in buffer}, where)
    if "dones" in buffer:
        filled = slots if buffer["full"] else position
        arrays["actions"] = _as_taken(arrays["actions"], filled, buffer.get("action_space"), where)
    if buffer.get("generator_ready"):
        # Training has flattened most of a rollout buffer's arrays to (envs * slots, ...).
        for name in arrays:
            if name not in ("rewards", "episode_starts"):
                values = np.asarray(arrays[name])
                row_shape = () if name in _SB3_NUMBERS else values.shape[1:]
                arrays[name] = values.reshape(envs, slots, *row_shape).swapaxes(0, 1)
    if not buffer["full"]:
        return Buffer(arrays, [Ring(position)], has_env_axis=True)
    # To save memory, it may write each next observation over the observation of the oldest row.
    spoilt = 1 if buffer.get("optimize_memory_usage") else 0
    return Buffer(arrays, [Ring(slots, position % slots, spoilt=spoilt)], has_env_axis=True)


def _as_taken(actions: Any, filled: int, space: Any, where: str) -> Any:
    """SAC, TD3 and DDPG store each action scaled to [-1, 1], and not as it was taken.

    Code that fills the same buffer by itself, as CleanRL's does, stores it as taken.
    """
    if not (isinstance(space, Mapping) and "low" in space and "high" in space):
        return actions
    low, high = np.ravel(space["low"]), np.ravel(space["high"])
    if ((low == -1) & (high == 1)).all() or not np.isfinite([low, high]).all():
        return actions
    stored = np.asarray(actions)
    values = stored[:filled]
    fits_space = ((values >= low) & (values <= high)).all()
    is_space_wider = (low < -1).any() or (high > 1).any()
    if (np.abs(values) > 1).any() or (fits_space and not is_space_wider):
        return actions
    log.info(f"{where}: its actions were stored scaled to [-1, 1], and are scaled back.")
    return (low + 0.5 * (stored + 1.0) * (high - low)).astype(stored.dtype)


def _tianshou(values: Mapping[str, Any]) -> Buffer:
    """A buffer of tianshou. A vector buffer has a ring for each environment, end to end."""
    slots = int(values["maxsize"])
    arrays = {}
    for name in paths.under(values, "_meta"):
        # In HDF5, an array of objects is the bytes of a pickle, which has no row per slot.
        if shape_of(values[name])[:1] == (slots,) or not name.startswith("_meta/info"):
            arrays[name.removeprefix("_meta/")] = values[name]
    if "terminated" in arrays and "truncated" in arrays:
        arrays.pop("done", None)

    if "_offset" in values:
        starts, sizes = np.asarray(values["_offset"]), np.asarray(values["_lengths"])
        positions = np.asarray(values["last_index"]) - starts + 1
    else:
        starts, sizes = np.array([0]), np.array([values["_size"]])
        positions = np.array([values.get("_insertion_idx", values.get("_index", 0))])
    capacities = np.diff(starts, append=slots)
    oldest_rows = np.where(sizes == capacities, positions % capacities, 0)
    rings = []
    for size, oldest, start in zip(sizes, oldest_rows, starts, strict=True):
        rings.append(Ring(int(size), int(oldest), int(start)))
    return Buffer(arrays, rings, has_env_axis=False)


def without_next_group(tree: Any, where: str) -> Any:
    """Give usual names to a rollout of TorchRL, which has what each step led to under `next`."""
    if not isinstance(tree, Mapping) or ("next" not in tree and "next/done" not in tree):
        return tree
    values = leaves(tree, where)
    if "next/done" not in values or "next/reward" not in values:
        return tree
    arrays = {}
    for name, value in values.items():
        if name not in _TORCHRL_OUTCOMES and not name.startswith("next/"):
            arrays[name] = value
    for name in paths.under(values, "next"):
        key = name.removeprefix("next/")
        if key in _TORCHRL_OUTCOMES:
            numbers = np.asarray(values[name])
            is_column = numbers.ndim > 1 and numbers.shape[-1] == 1
            arrays[key] = numbers[..., 0] if is_column else numbers
        elif paths.root_of(key) in ("observation", "state", "obs"):
            arrays[f"next_{key}"] = values[name]
    if "terminated" in arrays:
        done = arrays.pop("done")
        arrays.setdefault("truncated", done > arrays["terminated"])
    return arrays
