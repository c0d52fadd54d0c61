"""DROID, earlier called R2D2: a folder per episode, with `trajectory.h5` and videos."""

from collections.abc import Iterable

from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.droid.folders import episode_folders
from offlinekit.formats.droid.options import DroidOptions
from offlinekit.formats.format import Format, Probe, RemoteFolder
from offlinekit.storage.hdf5.tree import Group


def detect(probe: Probe) -> bool:
    if probe.path.is_dir():
        return any(folder.trajectories for folder in episode_folders(probe.path))
    if probe.hdf5 is None or "observation" not in probe.hdf5:
        return False
    observation = probe.hdf5["observation"]
    return isinstance(observation, Group) and "robot_state" in observation


def read(probe: Probe[DroidOptions]) -> Dataset:
    from offlinekit.formats.droid.reader import read_episodes

    return read_episodes(probe)


def files_needed(remote: RemoteFolder, options: DroidOptions) -> Iterable[str] | None:
    from offlinekit.formats.droid import remote as on_server

    return on_server.files_needed(remote, options)


FORMAT = Format(
    "droid", detect=detect, read=read, options=DroidOptions, files_needed=files_needed, tried=40
)
