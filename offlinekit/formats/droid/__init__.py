"""DROID, earlier called R2D2: a folder per episode, with `trajectory.h5` and videos."""

from collections.abc import Iterable

from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.droid.folders import episode_folders
from offlinekit.formats.droid.options import DroidOptions
from offlinekit.formats.format import Format, Probe, RemoteFolder


def detect(probe: Probe) -> bool:
    if probe.path.is_dir():
        return any(folder.trajectories for folder in episode_folders(probe.path))
    return probe.has("observation/robot_state")


def read(probe: Probe[DroidOptions]) -> Dataset:
    from offlinekit.formats.droid import reader

    return reader.read(probe)


def files_needed(remote: RemoteFolder, options: DroidOptions) -> Iterable[str] | None:
    from offlinekit.formats.droid import survey

    return survey.files_needed(remote, options)


FORMAT = Format(
    "droid", detect=detect, read=read, options=DroidOptions, files_needed=files_needed, tried=40
)
