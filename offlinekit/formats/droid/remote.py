"""Which files of a DROID tree on a server are needed. Most of its bytes, the SVOs, never are."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from offlinekit.base.messages import DataError
from offlinekit.formats.droid.cameras import CameraChoice
from offlinekit.formats.droid.folders import Folder, folder_order
from offlinekit.formats.droid.names import RIGHT
from offlinekit.formats.droid.options import DroidOptions
from offlinekit.formats.droid.survey import camera_roles
from offlinekit.formats.format import RemoteFolder
from offlinekit.storage.hdf5.tree import Hdf5File


def files_needed(remote: RemoteFolder, options: DroidOptions) -> list[str] | None:
    """Return the files of the first `--limit` episodes, with the videos that `--cameras` reads."""
    # By folder: its own files, and all those under its `recordings`.
    own, recordings = defaultdict[Path, list[str]](list), defaultdict[Path, list[str]](list)
    for name in remote.names:
        parts = PurePosixPath(name).parts
        lowered = [part.lower() for part in parts[:-1]]
        if "recordings" in lowered:
            recordings[Path(*parts[: lowered.index("recordings")])].append(name)
        elif parts and not any(part.startswith(".") for part in parts):
            own[Path(*parts[:-1])].append(parts[-1])
    folders = [Folder(path, tuple(names)) for path, names in own.items()]
    if not any(folder.trajectories for folder in folders):
        return None
    episodes = [folder for folder in folders if folder.trajectories or folder.metadata]
    episodes.sort(key=lambda folder: [folder_order(part) for part in folder.path.parts])
    episodes = episodes[: options.limit]

    small = [f for each in episodes for f in (*each.trajectories.values(), each.metadata) if f]
    needed = [path.as_posix() for path in small]
    root, choice = remote.fetch(needed), CameraChoice(options)
    for folder in episodes:
        if folder.trajectories:
            trajectory = root / folder.trajectories[min(folder.trajectories)]
            needed += _videos(trajectory, recordings[folder.path], choice)
    return needed


def _videos(trajectory: Path, recordings: list[str], choice: CameraChoice) -> Iterator[str]:
    try:
        roles = camera_roles(Hdf5File(trajectory).root)
    except DataError:
        return  # The scan reports it.
    by_name = {name.rpartition("/")[2].lower(): name for name in recordings}
    for serial, role in roles.items():
        mono, stereo, times = (
            by_name.get(f"{serial}{ending}".lower())
            for ending in (".mp4", "-stereo.mp4", "_timestamps.json")
        )
        for camera, video in ((role, mono or stereo), (role + RIGHT, stereo or mono)):
            if video and choice.considers(camera):
                yield from filter(None, (video, times))
