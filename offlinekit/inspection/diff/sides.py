"""One side of a comparison: arrays by name, whether they come from a dataset or a plain file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

import numpy as np

from offlinekit.base.types import Array, IndexArray, Json
from offlinekit.checks.finding import Place
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import held
from offlinekit.fields.field import ArrayField, Field

Values: TypeAlias = Field | Array

_FINAL = "episodes/final/"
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
        arrays: dict[str, Values] = {"episodes/length": dataset.lengths, **dataset.fields}
        extras: dict[str, Values] = {}
        for path in dict.fromkeys([*observed, *dataset.finals]):
            if path in observed or dataset.has_final([path]).any():
                finals = views.take(dataset.successors(path), dataset.last_rows)
                (arrays if path in observed else extras)[_FINAL + path] = finals
                if whole:
                    extras[f"episodes/has_final/{path}"] = dataset.has_final([path])
        for name, column in dataset.columns.items():
            if name not in _PROVENANCE and (whole or name != "initial"):
                extras[f"episodes/{name}"] = column
                if np.any(missing := dataset.missing.get(name, False)):
                    extras[f"episodes/missing/{name}"] = np.asarray(missing)
        extras |= {f"masks/episodes/{name}": mask for name, mask in dataset.episode_masks.items()}
        extras |= {f"masks/steps/{name}": mask for name, mask in dataset.step_masks.items()}
        extras |= {
            f"metadata/{key}": held(value)
            for key, value in dataset.metadata.items()
            if key != _EXPORT_NAME
        }
        if whole:
            arrays, extras = arrays | extras, {}
        return cls(dataset.name, arrays, extras, dataset.offsets)

    @property
    def everything(self) -> dict[str, Values]:
        return {**self.arrays, **self.extras}

    def __getitem__(self, path: str) -> Values:
        return self.arrays[path] if path in self.arrays else self.extras[path]

    def named_like(self, source: "Side", names: Mapping[str, str]) -> Self:
        """Give an export's arrays the paths and shapes that they have in its source.

        Args:
            source: What it may have been exported from.
            names: For each path of the source, the path under which the export reads it back.
        """
        arrays, extras = dict(self.arrays), dict(self.extras)
        finals = {_FINAL + path: _FINAL + own for path, own in names.items()}
        for path, own in {**names, **finals}.items():
            if path not in source.arrays or not (path in arrays or own in arrays):
                continue
            values = arrays.pop(path if path in arrays else own)
            # The export gives a single number per step a last axis.
            was_scalar = len(source.arrays[path].shape) == 1
            if isinstance(values, Field) and values.row_shape == (1,) and was_scalar:
                values = views.reshape_rows(values, ())
            arrays[path] = values
        # It also has a group of actions joined into one array, which the source lacks.
        if "actions" in arrays and len(paths.under(arrays, "actions")) > 1:
            extras["actions"] = arrays.pop("actions")
        return replace(self, arrays=arrays, extras=extras)

    def only(self, keep: Sequence[str], drop: Sequence[str]) -> Self:
        """Return this side with the arrays that `--keep` and `--drop` leave."""

        def wanted(arrays: Mapping[str, Values]) -> dict[str, Values]:
            return {
                path: values
                for path, values in arrays.items()
                if (not keep or _covered(path, keep)) and not _covered(path, drop)
            }

        return replace(self, arrays=wanted(self.arrays), extras=wanted(self.extras))

    def place(self, path: str, index: tuple[int, ...]) -> Json:
        """Return the episode, and the step in it, to which a value of an array belongs."""
        if self.offsets is None or not index or paths.is_under(path, "metadata"):
            return {}
        if path.startswith(("episodes/", "masks/episodes/")):
            return {"episode": index[0]}
        return Place.of_row(self.offsets, index[0])._asdict()


def as_field(values: Values) -> Field:
    """A single value becomes one row."""
    return values if isinstance(values, Field) else ArrayField(np.atleast_1d(values))


def aliases(path: str) -> list[str]:
    """Return the names by which `--keep` and `--drop` know an array. Finals have several."""
    for prefix in (_FINAL, "episodes/has_final/"):
        if path.startswith(prefix):
            return [path, path.removeprefix(prefix), f"next_{path.removeprefix(prefix)}"]
    return [path]


def _covered(path: str, patterns: Sequence[str]) -> bool:
    return any(paths.matches(name, pattern) for name in aliases(path) for pattern in patterns)
