"""Finds the files of RoboTwin's episodes."""

from contextlib import suppress
from pathlib import Path

from offlinekit.base.messages import DataError
from offlinekit.fields import paths
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.format import Probe

# A folder is told by this many of its files, since the first may be a damaged one.
_FILES_TRIED = 5


def episode_files(path: Path) -> list[Path]:
    """Return this file, or the episodes in this folder or in its `data`, in their order."""
    if not path.is_dir():
        return [path]
    files = list(path.glob("episode*.hdf5")) or list(path.glob("data/episode*.hdf5"))
    return sorted(files, key=lambda file: paths.natural_key(file.name))


def detect(probe: Probe[FlatOptions]) -> bool:
    if not probe.path.is_dir():
        return _is_episode(probe)
    for path in episode_files(probe.path)[:_FILES_TRIED]:
        with suppress(DataError):
            if _is_episode(Probe(path, probe.options)):
                return True
    return False


def _is_episode(probe: Probe[FlatOptions]) -> bool:
    return probe.has("observation", "joint_action/left_arm")
