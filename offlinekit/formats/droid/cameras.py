"""Which pictures are read: `--cameras` and its default."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from offlinekit.base.messages import DataError, UsageError, listing, log
from offlinekit.formats.droid.names import IMAGES, RIGHT
from offlinekit.formats.droid.options import DroidOptions

_NAME = re.compile(r"(wrist\d*|ext\d+)(_right)?")


@dataclass(frozen=True)
class CameraChoice:
    options: DroidOptions

    def __post_init__(self) -> None:
        for name in self.names:
            if not (_NAME.fullmatch(name) or self.names in (["all"], ["none"])):
                raise UsageError(
                    f"--cameras cannot take {name!r} here. Give all or none alone, or any of "
                    "wrist, ext1 and ext2, with _right added for a right eye."
                )
        if self.options.image_size and self.names == ["none"]:
            raise UsageError("--image-size has nothing to resize with --cameras none.")

    @property
    def names(self) -> list[str]:
        given = (name.lower().removesuffix("_left") for name in self.options.cameras)
        return list(dict.fromkeys(given))

    @property
    def insists(self) -> bool:
        """Whether the user asked for pictures, rather than leaving it to the default."""
        return self.names != ["none"] and bool(self.names or self.options.image_size)

    def considers(self, name: str) -> bool:
        if self.names:
            return name in self.names or self.names == ["all"]
        return not name.endswith(RIGHT)

    def choose(self, present: Sequence[Collection[str]], where: str) -> list[str]:
        """Return the pictures to read, given those that each episode has.

        A camera that `--cameras` does not name is read if at least half the episodes have it.
        If the user asked for pictures, episodes that have none at all are not counted.
        """
        counts = Counter(name for names in present for name in names if self.considers(name))
        is_named = self.names not in ([], ["all"], ["none"])
        absent = [name for name in self.names if name not in counts] if is_named else []
        if self.options.image_size and not self.names and not counts:
            log.warning(f"{where}: no episode has pictures, so --image-size resizes nothing.")
        elif absent or (self.insists and not counts):
            raise DataError(
                f"{where}: no episode has pictures of {listing(absent or ['any camera'])}. "
                "They are read from recordings/MP4/<serial>.mp4, "
                "<serial>-stereo.mp4 (for a right eye) or trajectory_im128.h5; SVO files must be "
                "exported first. Add those, or change --cameras."
            )
        if is_named:
            return self.names
        episodes = sum(1 for names in present if names or not self.insists)
        found = sorted(counts, key=lambda name: (not name.startswith("wrist"), name))
        chosen = [name for name in found if 2 * counts[name] >= episodes]
        if rare := [n for n in found if n not in chosen and self.options.wants(IMAGES + n)]:
            log.warning(
                f"{where}: left out the pictures of {listing(rare)}, which most episodes lack. "
                "Name them with --cameras to read only the episodes that have them."
            )
        return chosen
