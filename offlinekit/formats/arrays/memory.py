"""Makes datasets of arrays and episodes that are handed in from Python."""

import pickle
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offlinekit.base import limits
from offlinekit.base.messages import DataError, UsageError
from offlinekit.base.types import Array, IndexArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_array, held
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import UNSTATED
from offlinekit.formats.arrays.alike import AlikeEpisodes
from offlinekit.formats.arrays.episodes import EpisodeTrees, as_dict
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.arrays.reader import read_tree
from offlinekit.formats.arrays.trees import episode_names
from offlinekit.formats.assemble.breaks import leads_to
from offlinekit.storage.inputs import StoredRows, raw_bytes
from offlinekit.storage.numpy.trees import leaves
from offlinekit.storage.scratch import ScratchFile

# An array up to this size is stored in its episode's pickle. A larger one is read by rows.
_SMALL_BYTES = 8 << 10


def from_arrays(
    arrays: Mapping[str, Any], lengths: ArrayLike | None, options: FlatOptions, name: str = "arrays"
) -> Dataset:
    """Make a dataset of a mapping of arrays, which are not copied. See `offlinekit.from_arrays`."""
    if not hasattr(arrays, "keys"):
        raise UsageError(
            f"from_arrays takes a mapping of arrays, not a {type(arrays).__name__}. "
            "For a list of episodes, use from_episodes."
        )
    counts = None if lengths is None else _as_lengths(lengths)
    tree, source = _plain(arrays, name), Source(name, "arrays")
    return read_tree(tree, name=name, source=source, options=options, lengths=counts)


def _as_lengths(lengths: ArrayLike) -> IndexArray:
    counts = np.asarray(lengths)
    is_list = counts.ndim == 1 and len(counts) > 0 and counts.dtype.kind in "iu"
    if not is_list or counts.min() < 1:
        raise UsageError("lengths takes the number of steps of each episode, each at least 1.")
    return counts.astype(np.int64)


def _plain(value: Any, where: str, depth: int = 0) -> Any:
    """Turn tensors, data frames and their like into NumPy arrays, in dicts and lists."""
    if depth > limits.MAX_NESTING:
        raise DataError(
            f"{where[:60]}... is nested too deeply. Check it for a dict that holds itself."
        )
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if isinstance(value, Field | np.generic | float | int | str | bytes):
        return value
    # A column of a data frame has keys too, but they only number its rows.
    if hasattr(value, "keys") and (isinstance(value, Mapping) or getattr(value, "ndim", 0) != 1):
        return {key: _plain(value[key], f"{where}: {key}", depth + 1) for key in value.keys()}  # noqa: SIM118
    if isinstance(value, list | tuple | deque):
        items = [_plain(item, where, depth + 1) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if not hasattr(value, "__array__"):
        return value
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{where} does not turn into a NumPy array: {error}") from error


def with_episode_ends(arrays: dict[str, Array], last_rows: IndexArray) -> dict[str, Array]:
    """Add `episode_terminals` to what `load` returns, if `from_arrays` would miss an end without.

    It misses one only if the episode has no timeout, and its final observation equals the first of
    the next episode, as in a small grid world.
    """
    rows = last_rows[:-1][arrays["has_next"][last_rows[:-1]]]
    if "timeouts" in arrays:
        rows = rows[~arrays["timeouts"][rows]]
    compared = (*paths.under(arrays, "observations"), *paths.under(arrays, "next_observations"))
    if leads_to({path: ArrayField(arrays[path]) for path in compared}, rows, rows + 1).any():
        ends = np.zeros(len(arrays["has_next"]), bool)
        ends[last_rows] = True
        return {**arrays, "episode_terminals": ends}
    return arrays


def from_episodes(
    episodes: Iterable[Mapping[str, Any]], options: FlatOptions, name: str = "episodes"
) -> Dataset:
    """Make a dataset of episodes, in one pass over them. See `offlinekit.from_episodes`."""
    if isinstance(episodes, Mapping | str | bytes) or not hasattr(episodes, "__iter__"):
        raise UsageError(
            f"from_episodes takes an iterable of episodes, not a {type(episodes).__name__}. "
            "For a mapping of arrays, use from_arrays."
        )
    wanted, alike = islice(episodes, options.limit), AlikeEpisodes()
    unlike = []
    for episode in wanted:
        if not alike.add(episode):
            unlike = [episode]
            break
    dataset = None if unlike else alike.dataset(options, name)
    if dataset is not None:
        return dataset
    spooled = _SpooledEpisodes(chain(alike.one_by_one(), unlike, wanted), name)
    return read_tree(spooled, name=name, source=Source(name, "arrays"), options=options)


class _SpooledEpisodes(EpisodeTrees):
    """Episodes that were written to a temporary file as they came."""

    are_stated = True

    def __init__(self, episodes: Iterable[Any], where: str) -> None:
        self.scratch = ScratchFile()
        # Where each episode's pickle lies, and its size.
        self.places: list[tuple[int, int]] = []
        for index, episode in enumerate(episodes):
            self._add(episode, f"{where}: episode {index}")
        super().__init__(where, episode_names(len(self.places)))

    def _add(self, episode: Any, where: str) -> None:
        small, large, meanings = {}, {}, {}
        tree = as_dict(_plain(episode, where), where)
        for name, value in leaves(tree, where, stacking=True).items():
            if isinstance(value, Field) and value.description != UNSTATED:
                meanings[name] = value.description
            array = _numbers(value)
            if array is None or array.nbytes <= _SMALL_BYTES:
                small[name] = _storable(value) if array is None else array
            else:
                small[name] = None  # It keeps its place in the order.
                large[name] = self.scratch.write(raw_bytes(array)), array.shape, array.dtype
        data = pickle.dumps((small, large, meanings))
        self.places.append((self.scratch.write(memoryview(data)), len(data)))

    def tree(self, index: int) -> Any:
        offset, size = self.places[index]
        data = bytearray(size)
        self.scratch.read_into(memoryview(data), offset)
        tree, large, meanings = pickle.loads(data)
        for name, place in large.items():
            tree[name] = StoredRows(self.scratch, *place)
        for name, meaning in meanings.items():
            rows = tree[name] if name in large else ArrayField(tree[name])
            tree[name] = views.with_description(rows, meaning)
        return tree


def _numbers(value: Any) -> Array | None:
    """Return a value as one block of numbers, if it is that."""
    try:
        array = as_array(value)
    except ValueError:
        return None
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        return None
    return np.asarray(held(array), order="C")


def _storable(value: Any) -> Any:
    """Return text and lists as they are, and `...` for what cannot be pickled or be a field."""
    if isinstance(value, Field):
        return np.asarray(value)
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return ...
    return value
