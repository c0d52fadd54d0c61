"""Opens files as trees: nested dicts and lists, with a `Field` for each array left on disk."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from offlinekit.core import paths
from offlinekit.core.fields import Field
from offlinekit.core.types import Array
from offlinekit.formats.flat.aliases import ALIASES
from offlinekit.formats.flat.options import FlatOptions
from offlinekit.storage.files import InputFile
from offlinekit.storage.hdf5.fields import field_of, retained_field_of
from offlinekit.storage.hdf5.tree import Group, Hdf5File
from offlinekit.storage.numpy.reader import open_tree


class Episodes(Protocol):
    """The episodes of a source, each a tree. It is pickled, to be used in other processes."""

    @property
    def labels(self) -> Sequence[str]: ...

    @property
    def shared(self) -> Mapping[str, Any]:
        """What the source holds beside its episodes."""

    def tree(self, index: int) -> Any: ...

    def files(self, index: int) -> Iterable[Path]:
        """The files that hold this episode alone."""


def file_tree(file: InputFile, name: str, options: FlatOptions) -> Any:
    """Open an `.npy`, `.npz` or pickle file. A lone array goes by `name`."""
    tree = open_tree(file, partial(_is_dropped, options))
    return {name: tree} if isinstance(tree, Field | np.ndarray) else tree


def _is_dropped(options: FlatOptions, name: str) -> bool:
    path = "infos" if name in ALIASES["infos"] else f"infos/{name}"
    return any(paths.matches(path, pattern) for pattern in options.drop)


def open_files(
    named: Mapping[str, Path], options: FlatOptions
) -> tuple[tuple[InputFile, ...], dict[str, Any]]:
    """Open files that each hold one field."""
    files = {name: InputFile(path, os.fspath(path)) for name, path in named.items()}
    tree = {name: open_tree(file, partial(_is_dropped, options)) for name, file in files.items()}
    return (*files.values(),), tree


def hdf5_tree(group: Group, *, retained: bool = False) -> dict[str, Any]:
    """With `retained`, small compressed arrays are inflated once, however often they are read."""
    tree: dict[str, Field | Array] = {}
    for path, leaf in group.leaves().items():
        if not leaf.is_plain:
            tree[path] = np.empty(0, "V1")  # Enough for `flatten` to leave it out, and say so.
        elif not leaf.shape:
            tree[path] = leaf.load()
        else:
            tree[path] = (retained_field_of if retained else field_of)(leaf)
    return tree | {f"metadata/attrs/{name}": value for name, value in group.attrs().items()}


@dataclass(frozen=True, eq=False)
class Hdf5Episodes:
    """A group per episode."""

    file: Hdf5File
    labels: Sequence[str]

    @property
    def shared(self) -> dict[str, Any]:
        root, episodes = self.file.root, set(self.labels)
        others = root.leaves(skip=episodes.__contains__)
        attrs = {f"attrs/{name}": value for name, value in root.attrs().items()}
        return attrs | {path: leaf.load() for path, leaf in others.items() if leaf.is_plain}

    def tree(self, index: int) -> Any:
        return hdf5_tree(self.file.root.group(self.labels[index]))

    def files(self, index: int) -> Iterable[Path]:
        return ()


@dataclass(frozen=True, eq=False)
class ListedEpisodes:
    """Episodes that came out of one file, and are in memory."""

    trees: Sequence[Any]
    labels: Sequence[str]
    shared: Mapping[str, Any] = field(default_factory=dict)

    def tree(self, index: int) -> Any:
        return self.trees[index]

    def files(self, index: int) -> Iterable[Path]:
        return ()
