"""Finds the episodes' folders in a tree, and the files in each."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from offlinekit.fields.paths import natural_key

_TRAJECTORY = re.compile(r"trajectory(?:_im(\d{1,5}))?\.(?:h5|hdf5)", re.I)
_METADATA = re.compile(r"metadata_.+\.json", re.I)
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_START_TIME = re.compile(rf"\w{{3}}_({'|'.join(_MONTHS)})_+(\d\d?)_(\d\d).(\d\d).(\d\d)_(\d{{4}})")
# The release keeps episodes six deep: droid_raw/1.0.1/<lab>/success/<date>/<start time>.
_DEEPEST = 8


@dataclass(frozen=True)
class Folder:
    path: Path
    names: tuple[str, ...]
    # Why it cannot be listed, if it cannot.
    error: OSError | None = None

    @classmethod
    def at(cls, path: Path) -> "Folder":
        return cls(path, tuple(sorted(name for name in os.listdir(path) if name[0] != ".")))

    @property
    def trajectories(self) -> dict[int, Path]:
        """`trajectory.h5` under 0, and each `trajectory_im<size>.h5` under its size."""
        matches = filter(None, map(_TRAJECTORY.fullmatch, self.names))
        return {int(match[1] or 0): self.path / match[0] for match in matches}

    @property
    def metadata(self) -> Path | None:
        return next((self.path / name for name in self.names if _METADATA.fullmatch(name)), None)

    @property
    def is_episode(self) -> bool:
        """Whether an episode was recorded here. One that has lost its trajectory is a bad one."""
        if self.trajectories:
            return True
        has_remains = bool(self.metadata or self._subfolder("recordings"))
        return has_remains and bool(_START_TIME.fullmatch(self.path.name))

    def recordings(self) -> dict[str, Path]:
        """Return the files in `recordings/` and `recordings/MP4/`, by name in lower case."""
        outer = self._subfolder("recordings")
        if outer is None:
            return {}
        files = {}
        for folder in filter(None, (outer, outer._subfolder("mp4"))):
            for name in folder.names:
                files[name.lower()] = folder.path / name
        return files

    def _subfolder(self, wanted: str) -> "Folder | None":
        found = (self.path / name for name in self.names if name.lower() == wanted)
        return next((Folder.at(path) for path in found if path.is_dir()), None)


def episode_folders(root: Path) -> Iterator[Folder]:
    """Yield them in order of name, and within a day by start time. A link repeats none."""
    return _walk(root, _DEEPEST, set())


def _walk(path: Path, levels: int, seen: set[tuple[int, int]]) -> Iterator[Folder]:
    status = path.stat()
    if (status.st_dev, status.st_ino) in seen or path.name == "lost+found":
        return
    seen.add((status.st_dev, status.st_ino))
    try:
        folder = Folder.at(path)
    except OSError as error:
        yield Folder(path, (), error)
        return
    if folder.is_episode:
        yield folder
    if levels == 0:
        return
    with os.scandir(path) as entries:
        inner = [entry.name for entry in entries if entry.name[0] != "." and entry.is_dir()]
    for name in sorted(inner, key=folder_order):
        if folder.trajectories and name.lower() == "recordings":
            continue
        yield from _walk(path / name, levels - 1, seen)


def folder_order(name: str) -> tuple[list[int], list[tuple[str, int]], str]:
    """A sort key. A name such as `Fri_Jul__7_09:42:23_2023` sorts by the time that it gives."""
    time, match = [], _START_TIME.fullmatch(name)
    if match:
        month, *day_and_time, year = match.groups()
        time = [int(year), _MONTHS.index(month), *map(int, day_and_time)]
    return time, natural_key(name), name
