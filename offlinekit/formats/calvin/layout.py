"""The names in a CALVIN folder, and its reading options."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from offlinekit.formats.arrays.options import NameMap
from offlinekit.formats.format import ReadOptions

SPANS = "ep_start_end_ids.npy"
ANNOTATIONS = ("lang_annotations/auto_lang_ann.npy", "auto_lang_ann.npy")
# The folder of each side of its split.
_SIDES = {"train": "training", "valid": "validation"}


@dataclass(frozen=True)
class CalvinOptions(ReadOptions):
    """Which of CALVIN's arrays and steps to read.

    Args:
        map: Read FIELD from the array NAME.
        sequences: CALVIN: whether the episodes are the long runs of play, or the short windows of
            them that have an instruction. Default: play, if none has one.
    """

    map: NameMap = field(default_factory=dict)
    sequences: Literal["play", "language"] | None = None


def sides_in(path: Path) -> dict[str, Path]:
    """Return the folders of steps at a path, by the mask that each gets; "" if it is one itself."""
    if (path / SPANS).is_file():
        return {"": path}
    return {mask: path / name for mask, name in _SIDES.items() if (path / name / SPANS).is_file()}
