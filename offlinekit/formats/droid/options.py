"""The reading options of DROID."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from offlinekit.base.messages import UsageError
from offlinekit.base.options import Option, text_of
from offlinekit.base.types import PathLike
from offlinekit.formats.format import ReadOptions


def _split_at_commas(texts: Sequence[str], flag: str) -> tuple[str, ...]:
    return tuple(name.strip() for text in texts for name in text.split(",") if name.strip())


def _width_and_height(size: object, flag: str) -> tuple[int, int]:
    text = text_of(size, flag)
    if not (match := re.fullmatch(r"([1-9]\d{0,3})(?:[xX,]([1-9]\d{0,3}))?", text.strip())):
        raise UsageError(f"{flag} takes a size such as 320x180 or 128, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


@dataclass(frozen=True)
class DroidOptions(ReadOptions):
    """Which pictures and instructions to read.

    Args:
        cameras: DROID: the videos to read, as wrist,ext1,ext2 or wrist_right; or all, or none.
        image_size: DROID: resize frames to this width and height.
        language: DROID: a JSON file of instructions.
    """

    cameras: Annotated[Sequence[str], Option("ROLES", parse=_split_at_commas)] = ()
    image_size: Annotated[tuple[int, int] | None, Option("WxH", parse=_width_and_height)] = None
    language: Annotated[PathLike | None, Option("FILE")] = None
