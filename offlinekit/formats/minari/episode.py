"""What an episode means in every storage: its members' lengths, and its attributes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from offlinekit.core import paths
from offlinekit.core.errors import DataError
from offlinekit.core.types import TEXT, Array, Shape
from offlinekit.formats.episodic.protocol import Rows
from offlinekit.formats.minari.layout import MEMBERS, PADDED

# Attributes that are columns of the same name, if they are a single value of this type.
_COLUMNS = {"success": np.dtype(bool), "task": TEXT, "language": TEXT}


def require_members(present: Collection[str], where: str) -> None:
    for member in MEMBERS.values():
        if member not in present and member != "infos":
            raise DataError(f"{where} has no {member}. Record or download the dataset again.")


def require_rows(path: str, shape: Shape, steps: int, where: str) -> None:
    """Hold an array to Minari's rule, which Minari itself never checks."""
    rows, root = shape[0] if shape else 1, paths.root_of(path)
    if root == "observations" and rows != steps + 1:
        raise DataError(f"{where} has {rows:,} {path} for {steps:,} steps; Minari stores one more.")
    if root == "actions" and rows != steps:
        raise DataError(f"{where} has {rows:,} {path} for {steps:,} steps.")
    if root == "infos" and rows not in (steps, steps + 1):
        raise DataError(
            f"{where} has {rows:,} rows of {path} for {steps:,} steps, so they cannot be matched "
            f"to steps. Leave it out with --drop {path}."
        )


def columns_of(attributes: Mapping[str, Array]) -> dict[str, Array]:
    """Return the episode columns for attributes whose names are paths."""
    columns = {}
    for name, value in attributes.items():
        if name == "seed" and not value.shape:
            if value.dtype.kind in "iu" and value >= 0:
                columns[name] = value.astype(np.uint64)
                continue
            if value.item() == "None":  # How releases before 0.5 say that there was none.
                continue
        if name in _COLUMNS and (value.shape, value.dtype) == ((), _COLUMNS[name]):
            columns[name] = value
        elif name != PADDED:
            columns[f"attrs/{name}"] = value
    return columns


def padded_paths(attributes: Mapping[str, Array]) -> list[str]:
    listed: list[str] = attributes[PADDED].ravel().tolist() if PADDED in attributes else []
    return listed


@dataclass(frozen=True)
class Unpadded:
    """An array without its last row, which only stands in for an unknown one."""

    base: Rows

    @property
    def shape(self) -> Shape:
        return (self.base.shape[0] - 1, *self.base.shape[1:])

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.base.dtype

    def __getitem__(self, rows: slice) -> Array:
        return self.base[slice(*rows.indices(self.shape[0]))]
