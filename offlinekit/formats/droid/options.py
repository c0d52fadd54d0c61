"""The reading options of DROID, and which cameras they choose."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated

from offlinekit.base.messages import DataError, Setting, UsageError, listing, log
from offlinekit.base.options import Option, text_of
from offlinekit.base.types import PathLike
from offlinekit.formats.droid.names import IMAGES, RIGHT
from offlinekit.formats.format import ReadOptions

_CAMERA_NAME = re.compile(r"(wrist\d*|ext\d+)(_right)?")


def _split_at_commas(texts: Sequence[str], flag: str) -> tuple[str, ...]:
    names = [name.strip() for name in ",".join(texts).split(",")]
    return tuple(name for name in names if name)


def _width_and_height(size: object, flag: str) -> tuple[int, int]:
    text = text_of(size, flag)
    match = re.fullmatch(r"([1-9]\d{0,3})(?:[xX,]([1-9]\d{0,3}))?", text.strip())
    if not match:
        raise UsageError(flag + f" takes a size such as 320x180 or 128, not {text!r}.")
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


class CameraChoice:
    """Which pictures are read.

    Attributes:
        insists: Whether the user asked for pictures, rather than leaving it to the default.
    """

    def __init__(self, options: DroidOptions) -> None:
        given = (name.lower().removesuffix("_left") for name in options.cameras)
        self._options, self._names = options, list(dict.fromkeys(given))
        self._is_all, is_none = self._names == ["all"], self._names == ["none"]
        # The cameras that were asked for one by one.
        self._named = [] if self._is_all or is_none else self._names
        self.insists = not is_none and bool(self._names or options.image_size)

        for name in self._named:
            if not _CAMERA_NAME.fullmatch(name):
                raise UsageError(
                    "{cameras} cannot take {name!r} here. Give all or none alone, or any of "
                    "wrist, ext1 and ext2, with _right added for a right eye.",
                    cameras=Setting("cameras"),
                    name=name,
                )
        if options.image_size and is_none:
            raise UsageError(
                "{size} has nothing to resize with {none}.",
                size=Setting("image_size"),
                none=Setting("cameras", "none"),
            )

    def considers(self, name: str) -> bool:
        """Whether a picture such as `wrist_right` is worth looking for."""
        if not self._names:
            return not name.endswith(RIGHT)
        return self._is_all or name in self._named

    def choose(self, present: Sequence[Collection[str]], where: str) -> list[str]:
        """Return the pictures to read, given those that each episode has.

        A camera that was not named must be in at least half the episodes. If the user asked for
        pictures, episodes that have none at all are not counted.
        """
        counts: Counter[str] = Counter()
        for names in present:
            counts.update(filter(self.considers, names))
        self._require_some(counts, where)
        if self._named:
            return self._named

        episodes = sum(map(bool, present)) if self.insists else len(present)
        chosen, rare = [], []
        for name in sorted(counts, key=lambda name: (not name.startswith("wrist"), name)):
            if 2 * counts[name] >= episodes:
                chosen.append(name)
            elif self._options.wants(IMAGES + name):
                rare.append(name)
        if rare:
            raise DataError(
                "{where}: most of its episodes have no pictures of {rare}. To go on without those, "
                "use {without}. To read only the episodes that have them, use {only}.",
                where=where,
                rare=listing(rare),
                without=Setting("cameras", ",".join(chosen) or "none"),
                only=Setting("cameras", ",".join([*chosen, *rare])),
            )
        return chosen

    def _require_some(self, found: Collection[str], where: str) -> None:
        absent = [name for name in self._named if name not in found]
        if self._is_all and not found:
            absent = ["any camera"]
        if absent:
            raise DataError(
                "{where}: no episode has pictures of {absent}. They are read from "
                "recordings/MP4/<serial>.mp4, <serial>-stereo.mp4 (for a right eye) or "
                "trajectory_im128.h5; SVO files must be exported first. Add those, or change "
                "{cameras}.",
                where=where,
                absent=listing(absent),
                cameras=Setting("cameras"),
            )
        if self._options.image_size and not found:
            size = Setting("image_size")
            log.info(f"{where}: no episode has pictures, so " + size + " resizes nothing.")
