"""The quick way in for many short episodes from Python: those that are alike lie end to end.

Naming and checking each episode costs far more than its few rows do. So plain dicts of the same
arrays are joined as they come, and read as flat arrays of known lengths, with the same result.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from offlinekit.base.types import TEXT, Array
from offlinekit.dataset.columns import column_path
from offlinekit.dataset.dataset import Dataset, End
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import held
from offlinekit.fields.field import BLOCK_BYTES, Field
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.names import NamedArrays, name_arrays
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.arrays.reader import read_tree
from offlinekit.formats.arrays.trees import episode_names
from offlinekit.formats.assemble.breaks import among
from offlinekit.storage.inputs import StoredRows, raw_bytes
from offlinekit.storage.scratch import ScratchFile

# An episode with a larger array than this gains nothing.
_LARGEST_BYTES = 64 << 10
# Fewer episodes than this are quick anyway.
_FEWEST_EPISODES = 32
# These say something of the layout, which is then inferred episode by episode.
_TELLING = ("has_next", "discount", "masks", "metadata", "episode_terminals")


class AlikeEpisodes:
    """Episodes that have the same names, types and row shapes, in a temporary file."""

    def __init__(self) -> None:
        self.count = 0
        self._form: list[tuple[str, Any, Any]] = []
        self._scratch = ScratchFile()
        # By name: the rows of each episode, those that are stored, and those that wait to be.
        self._rows: dict[str, list[int]] = {}
        self._stored: dict[str, list[Field]] = {}
        self._waiting: dict[str, list[Array]] = {}
        self._waiting_bytes = 0
        # By name: each episode's single value.
        self._singles: dict[str, list[Any]] = {}

    def add(self, episode: Any) -> bool:
        """Take an episode if it is like those before, and say whether it was."""
        form = _form_of(episode)
        if not form or (self.count and form != self._form):
            return False
        self._form, self.count = form, self.count + 1
        for name, value in episode.items():
            if not isinstance(value, np.ndarray):
                self._singles.setdefault(name, []).append(value)
                continue
            self._rows.setdefault(name, []).append(len(value))
            self._waiting.setdefault(name, []).append(value.copy())  # The caller may reuse it.
            self._waiting_bytes += value.nbytes
        if self._waiting_bytes > BLOCK_BYTES:
            self._store()
        return True

    def _store(self) -> None:
        for name, parts in self._waiting.items():
            rows = np.ascontiguousarray(held(np.concatenate(parts)))
            offset = self._scratch.write(raw_bytes(rows))
            stored = StoredRows(self._scratch, offset, rows.shape, rows.dtype)
            self._stored.setdefault(name, []).append(stored)
        self._waiting, self._waiting_bytes = {}, 0

    def _arrays(self) -> dict[str, Field]:
        self._store()
        return {name: views.concatenate(parts) for name, parts in self._stored.items()}

    def one_by_one(self) -> Iterator[dict[str, Any]]:
        """Give the episodes back as they came."""
        arrays = self._arrays()
        offsets = {name: views.offsets_of(rows) for name, rows in self._rows.items()}
        for index in range(self.count):
            episode = {}
            for name, _, _ in self._form:
                if name in arrays:
                    episode[name] = arrays[name][offsets[name][index] : offsets[name][index + 1]]
                else:
                    episode[name] = self._singles[name][index]
            yield episode

    def dataset(self, options: FlatOptions, where: str) -> Dataset | None:
        """Read them all at once; None if anything about them needs a look at each."""
        plain = FlatOptions(
            keep=options.keep, drop=options.drop, limit=options.limit, fps=options.fps
        )
        arrays = self._arrays()
        if self.count < _FEWEST_EPISODES or options != plain:
            return None
        if not aliases.has_observations(map(paths.root_of, arrays), {}):
            return None
        if any(aliases.is_usual(name) or "/" in name for name in self._singles):
            return None
        named = name_arrays(arrays, options, where)
        lengths = self._lengths(named)
        if lengths is None:
            return None

        has_both_flags = all(flag in named.fields for flag in paths.FLAGS)
        is_flagged = among(lengths.cumsum() - 1, named.flagged_rows(*paths.FLAGS))
        source = Source(where, "arrays")
        options = replace(options, axes="steps", autoreset="disabled")
        dataset = read_tree(named, name=where, source=source, options=options, lengths=lengths)
        if not np.array_equal(dataset.lengths, lengths):
            return None  # Some hold several.
        columns = {
            **dataset.columns,
            "end": np.where(has_both_flags & ~is_flagged, End.UNFLAGGED, End.SOURCE).astype(
                np.uint8
            ),
            "name": np.array(episode_names(self.count), TEXT),
        }
        for name, values in self._singles.items():
            path, column = column_path(name, held(values))
            columns[path] = column
        return replace(dataset, columns=columns)

    def _lengths(self, named: NamedArrays) -> Array | None:
        """Return the steps of each episode, if every array plainly has a row for each."""
        if "actions" not in named.mapping or named.mapping["actions"] not in self._rows:
            return None
        lengths = np.array(self._rows[named.mapping["actions"]])
        for name, rows in self._rows.items():
            extra = np.array(rows) - lengths
            is_observed = paths.root_of(name) == named.mapping.get("observations")
            if extra.any() and not (
                is_observed and not named.has_successors and (extra == 1).all()
            ):
                return None
        for name, values in named.fields.items():
            root = paths.root_of(name)
            is_mark = root not in aliases.FLAT_ROOTS and aliases.is_usual(name)
            if (
                root in _TELLING
                or is_mark
                or (root in ("rewards", *paths.FLAGS) and values.row_shape)
            ):
                return None
        flagged = named.flagged_rows(*paths.FLAGS)
        return lengths if among(flagged, lengths.cumsum() - 1).all() else None


def _form_of(episode: Any) -> list[tuple[str, Any, Any]]:
    """Return each name with its type and row shape; nothing unless all are small and plain."""
    if type(episode) is not dict:
        return []
    form: list[tuple[str, Any, Any]] = []
    for name, value in episode.items():
        if type(name) is not str:
            return []
        if type(value) is np.ndarray:
            is_numbers = value.ndim and value.dtype.kind in "biuf" and value.itemsize <= 8
            if not (is_numbers and 0 < value.nbytes <= _LARGEST_BYTES):
                return []
            form.append((name, value.dtype, value.shape[1:]))
        elif isinstance(value, bool | float | str | np.number | np.bool_) or _is_small_int(value):
            form.append((name, type(value), None))
        else:
            return []
    return form


def _is_small_int(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < 2**63
