"""One side of a comparison: arrays by name, whether they come from a dataset or a plain file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.dataset import Dataset
from offlinekit.core.dtypes import held
from offlinekit.core.fields import Field
from offlinekit.core.types import Array, IndexArray

_FINAL = "episodes/final/"
# These say where rows came from, which differs between a file and its export by design.
_PROVENANCE = ("end", "source", "source_episode", "first_step", "name")
# An export is named after its folder.
_EXPORT_NAME = "minari/dataset_id"


@dataclass(frozen=True, eq=False)
class Side:
    name: str
    arrays: Mapping[str, Field | Array]
    # What only some formats have a place for. It is compared where both sides have it.
    extras: Mapping[str, Field | Array] = field(default_factory=dict)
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
        """Name each part as a canonical file does. With `whole`, nothing is an extra.

        An unknown final observation counts as a repeat of the last row, as exports pad it.
        """
        observed = dataset.paths("observations")
        arrays: dict[str, Field | Array] = {"episodes/length": dataset.lengths, **dataset.fields}
        extras: dict[str, Field | Array] = {}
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
    def everything(self) -> dict[str, Field | Array]:
        return {**self.arrays, **self.extras}

    def named_like(self, source: "Side", names: Mapping[str, str]) -> Self:
        """Give an export's fields the paths they have in its source. `names` maps those to its own.

        A single number regains its shape, and an array that joins a group's members is an extra.
        """
        arrays, extras = dict(self.arrays), dict(self.extras)
        for prefix in ("", _FINAL):
            for path, own in ((prefix + path, prefix + own) for path, own in names.items()):
                if path not in source.arrays or not (path in arrays or own in arrays):
                    continue
                values = arrays.pop(path if path in arrays else own)
                if isinstance(values, Field) and values.shape[1:] == (1,):
                    is_single = not source.arrays[path].shape[1:]
                    values = views.reshape_rows(values, ()) if is_single else values
                arrays[path] = values
        if "actions" in arrays and len(paths.under(arrays, "actions")) > 1:
            extras["actions"] = arrays.pop("actions")
        return replace(self, arrays=arrays, extras=extras)

    def only(self, keep: Sequence[str], drop: Sequence[str]) -> Self:
        def wanted(arrays: Mapping[str, Field | Array]) -> dict[str, Field | Array]:
            return {
                path: values
                for path, values in arrays.items()
                if (not keep or _covered(path, keep)) and not _covered(path, drop)
            }

        return replace(self, arrays=wanted(self.arrays), extras=wanted(self.extras))

    def place(self, path: str, index: tuple[int, ...]) -> dict[str, int]:
        """Return the episode, and the step in it, to which a value of an array belongs."""
        if self.offsets is None or not index or paths.is_under(path, "metadata"):
            return {}
        if path.startswith(("episodes/", "masks/episodes/")):
            return {"episode": index[0]}
        episode = int(self.offsets.searchsorted(index[0], "right")) - 1
        return {"episode": episode, "step": index[0] - int(self.offsets[episode])}


def aliases(path: str) -> list[str]:
    """Return the names by which `--keep` and `--drop` know an array. Finals have several."""
    for prefix in (_FINAL, "episodes/has_final/"):
        if path.startswith(prefix):
            return [path, path.removeprefix(prefix), f"next_{path.removeprefix(prefix)}"]
    return [path]


def _covered(path: str, patterns: Sequence[str]) -> bool:
    return any(paths.matches(name, pattern) for name in aliases(path) for pattern in patterns)
