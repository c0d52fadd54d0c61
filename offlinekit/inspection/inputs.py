"""What `check` and `diff` take: an input, read as a dataset or as the arrays that it stores.

Either way it becomes a `Side`: arrays by name, which can be set against those of another.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Self, TypeAlias

import numpy as np

from offlinekit import io
from offlinekit.base.messages import DataError, UsageError
from offlinekit.base.types import Array, IndexArray, Json
from offlinekit.checks.finding import Place
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import held
from offlinekit.fields.field import ArrayField, Field
from offlinekit.formats import canonical, dice, ted
from offlinekit.formats.canonical import layout
from offlinekit.formats.format import Probe, ReadOptions
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.hdf5.tree import Group, Leaf
from offlinekit.storage.inputs import reading
from offlinekit.storage.media.pictures import PictureFrames, recognised
from offlinekit.storage.numpy.files import container_of, open_arrays
from offlinekit.storage.numpy.trees import Arrays


class Input:
    """A dataset, a path or an id, with the reading options that were given for it."""

    def __init__(self, data: io.Data, options: dict[str, Any]) -> None:
        given = io.as_list(data)
        if len(given) != 1:
            raise UsageError("Give one input. To join several, open them with offlinekit.open.")
        (data,) = given
        if io.is_recipe(data):
            data = io.open(data, imports=options.get("imports", ()))
        self.data, self.options = data, options
        links = ReadOptions(allow_links=options.get("allow_links", ()))
        self.probe = None if isinstance(data, Dataset) else Probe(data, links)
        # Whether it needs no conversion: it is open already, or in the canonical format.
        self.is_ours = self.probe is None or is_canonical(self.probe)

    @property
    def is_export(self) -> bool:
        """Whether it is a dice or ted export, and no option says to read it as a dataset."""
        if self.probe is None or self.options.get("format"):
            return False
        with reading(self.probe.name):
            return dice.is_export(self.probe) or ted.is_export(self.probe)

    @property
    def is_ted(self) -> bool:
        return self.probe is not None and self.is_export and ted.is_export(self.probe)

    @property
    def is_foreign_file(self) -> bool:
        return self.probe is not None and not self.is_ours and self.probe.path.is_file()

    def stored_arrays(self) -> Arrays | None:
        """Return every array as it is stored, by path; None if this is no plain file of arrays."""
        probe = self.probe
        if probe is None:
            return None
        if probe.hdf5 is not None:
            return _hdf5_arrays(probe.hdf5)
        with reading(probe.name):
            if ted.is_export(probe):
                return ted.stored_arrays(probe)
            container = container_of(probe.name) if probe.path.is_file() else None
        if container is None:
            return None
        arrays, stem = open_arrays(probe.name), probe.path.stem
        # A lone array is named after its file, and two files have different names.
        return {"array": arrays[stem]} if [*arrays] == [stem] and container != "npz" else arrays


def is_canonical(probe: Probe) -> bool:
    """A file that cannot be opened at all is not."""
    with suppress(DataError, OSError):
        return canonical.detect(probe)
    return False


def _hdf5_arrays(root: Group) -> Arrays:
    arrays: Arrays = {}
    leaves = layout.leaves_of(root) if layout.is_canonical(root) else root.leaves()
    for path, leaf in leaves.items():
        byte_rows = _as_bytes(leaf)
        if byte_rows is not None:
            arrays[path] = byte_rows
        elif leaf.is_plain:
            arrays[path] = field_of(leaf) if leaf.shape else held(leaf.load())
        else:
            arrays[path] = leaf  # It refuses to be compared, unless it is dropped.
    return arrays


def _as_bytes(leaf: Leaf) -> Field | None:
    """Return strings that are no text, such as JPEG files, as their bytes."""
    found = recognised(leaf, leaf.where) if leaf.stored_dtype.kind in "SVO" else None
    return found.files if isinstance(found, PictureFrames) else found


Values: TypeAlias = Field | Array

# These say where rows came from, which differs between a file and its export by design.
_PROVENANCE = ("end", "source", "source_episode", "first_step", "name")
# An export is named after its folder.
_EXPORT_NAME = "minari/dataset_id"


@dataclass(frozen=True, eq=False)
class Side:
    """Arrays under the paths that a canonical file would give them."""

    name: str
    arrays: Mapping[str, Values]
    # What only some formats have a place for. It is compared where both sides have it.
    extras: Mapping[str, Values] = field(default_factory=dict)
    # Where each episode starts, if there are episodes.
    offsets: IndexArray | None = None

    @classmethod
    def of_transitions(cls, dataset: Dataset) -> Self:
        """A dataset's fields and next observations, to set against a file of plain arrays."""
        following = {
            f"next_{p}": dataset.successors(p, stand_ins=True)
            for p in dataset.paths("observations")
        }
        return cls(dataset.name, {**dataset.fields, **following}, offsets=dataset.offsets)

    @classmethod
    def of_dataset(cls, dataset: Dataset, *, whole: bool) -> Self:
        """All that a dataset holds. `whole` is for two of one format, where nothing is an extra.

        An unknown final observation counts as a repeat of the last row, as exports pad it.
        """
        observed = dataset.paths("observations")
        arrays: dict[str, Values] = {layout.LENGTH: dataset.lengths, **dataset.fields}
        extras: dict[str, Values] = {}
        for path in dict.fromkeys([*observed, *dataset.finals]):
            known = dataset.has_final([path])
            if path not in observed and not known.any():
                continue
            group = arrays if path in observed else extras
            group[layout.FINAL + path] = views.take(dataset.successors(path), dataset.last_rows)
            if whole:
                extras[layout.HAS_FINAL + path] = known
        extras |= _columns_of(dataset, with_initial=whole)
        for name, mask in dataset.episode_masks.items():
            extras[layout.EPISODE_MASKS + name] = mask
        for name, steps in dataset.step_masks.items():
            extras[layout.STEP_MASKS + name] = steps
        for key, value in dataset.metadata.items():
            if key != _EXPORT_NAME:
                extras[layout.METADATA + key] = held(value)
        if whole:
            arrays, extras = arrays | extras, {}
        return cls(dataset.name, arrays, extras, dataset.offsets)

    @property
    def everything(self) -> dict[str, Values]:
        return {**self.arrays, **self.extras}

    def __getitem__(self, path: str) -> Values:
        return self.arrays[path] if path in self.arrays else self.extras[path]

    def only(self, keep: Sequence[str], drop: Sequence[str]) -> Self:
        """Return this side with the arrays that `--keep` and `--drop` leave."""

        def is_wanted(path: str) -> bool:
            is_kept = not keep or _covered(path, keep)
            return is_kept and not _covered(path, drop)

        def wanted(arrays: Mapping[str, Values]) -> dict[str, Values]:
            return {path: values for path, values in arrays.items() if is_wanted(path)}

        return replace(self, arrays=wanted(self.arrays), extras=wanted(self.extras))

    def place(self, path: str, index: tuple[int, ...]) -> Json:
        """Return the episode, and the step in it, to which a value of an array belongs."""
        if self.offsets is None or not index or paths.is_under(path, "metadata"):
            return {}
        if path.startswith(("episodes/", "masks/episodes/")):
            return {"episode": index[0]}
        return Place.of_row(self.offsets, index[0])._asdict()


def _columns_of(dataset: Dataset, *, with_initial: bool) -> dict[str, Values]:
    """Return the episode columns that are compared, by their paths in a canonical file."""
    arrays: dict[str, Values] = {}
    for name, column in dataset.columns.items():
        if name in _PROVENANCE or (name == "initial" and not with_initial):
            continue
        arrays[layout.COLUMNS + name] = column
        if name in dataset.missing and dataset.missing[name].any():
            arrays[layout.MISSING + name] = dataset.missing[name]
    return arrays


def as_field(values: Values) -> Field:
    """A single value becomes one row."""
    return values if isinstance(values, Field) else ArrayField(np.atleast_1d(values))


def aliases(path: str) -> list[str]:
    """Return the names by which `--keep` and `--drop` know an array. Finals have several."""
    for prefix in (layout.FINAL, layout.HAS_FINAL):
        if path.startswith(prefix):
            return [path, path.removeprefix(prefix), f"next_{path.removeprefix(prefix)}"]
    return [path]


def _covered(path: str, patterns: Sequence[str]) -> bool:
    return any(paths.matches(name, pattern) for name, pattern in product(aliases(path), patterns))
