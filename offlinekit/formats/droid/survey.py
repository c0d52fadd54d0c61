"""A first look at each episode: its rows, its cameras, and which pictures it has."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from offlinekit.base.messages import DataError
from offlinekit.base.types import PathLike
from offlinekit.formats.droid import names
from offlinekit.formats.droid.cameras import CameraChoice
from offlinekit.formats.droid.folders import Folder
from offlinekit.storage.hdf5.tree import Group, Hdf5File
from offlinekit.storage.inputs import read_json, reading
from offlinekit.storage.media.video import Video, read_header

# Some exports have both eyes in `<serial>.mp4`. One eye is 16:9, so two are over 3:1.
_STEREO_ASPECT = 3


@dataclass(frozen=True)
class Fault:
    """Why something cannot be read. It becomes an error only if that thing is wanted."""

    message: str


@dataclass(frozen=True)
class Recording:
    """One episode, as far as it is known without reading its arrays."""

    # Its folder within the source, and how messages refer to it.
    name: str
    where: str
    trajectory: Path
    metadata: Path | None
    fault: Fault | None = None
    rows: int = 0
    # Serial -> role, for the cameras that recorded.
    roles: dict[str, str] = field(default_factory=dict)
    # By name, such as `wrist_right`. Text is the path of an array in the trajectory file.
    pictures: dict[str, Video | str | Fault] = field(default_factory=dict)
    video_files: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Surveyor:
    """Fills in a batch of recordings. It reads the videos' headers, and decodes no frame."""

    choice: CameraChoice
    allowed: Sequence[PathLike]

    def __call__(self, episodes: Sequence[tuple[Recording, Folder]]) -> list[Recording]:
        return [self._survey_or_fault(*episode) for episode in episodes]

    def _survey_or_fault(self, recording: Recording, folder: Folder) -> Recording:
        try:
            with reading(recording.where):
                return recording if recording.fault else self._survey(recording, folder)
        except DataError as error:
            return replace(recording, fault=Fault(error.message))

    def _survey(self, recording: Recording, folder: Folder) -> Recording:
        root = Hdf5File(recording.trajectory, self.allowed, recording.where).root
        recording = replace(recording, rows=_rows(root), roles=camera_roles(root))
        if held := _held_pictures(root):
            return replace(recording, pictures={**held})
        files = folder.recordings()
        pictures: dict[str, Video | str | Fault] = {}
        used: list[Path] = []
        for serial, role in recording.roles.items():
            mono, stereo, times = (
                files.get(f"{serial}{ending}".lower())
                for ending in (".mp4", "-stereo.mp4", "_timestamps.json")
            )
            for half, (name, path) in enumerate(
                [(role, mono or stereo), (role + names.RIGHT, stereo or mono)]
            ):
                if path is None or not self.choice.considers(name):
                    continue
                used += [path, *filter(None, [times])]
                try:
                    if video := _eye(recording, path, half, is_stereo=path == stereo):
                        _require_aligned(video, recording, root, serial, times)
                        pictures[name] = video
                except DataError as error:
                    pictures[name] = Fault(error.message)
        return replace(recording, pictures=pictures, video_files=tuple(dict.fromkeys(used)))


def _optional(group: Group, path: str) -> Group | None:
    """Return the group at a path, if there is one."""
    for name in path.split("/"):
        if name not in group:
            return None
        group = group.group(name)
    return group


def _rows(root: Group) -> int:
    state = _optional(root, "observation/robot_state")
    if state is None or not state.names():
        raise DataError(f"{root.where} has no robot state: it was aborted, or is not DROID's.")
    first = state.leaf(state.names()[0])
    return first.shape[0] if first.shape else 0


def camera_roles(root: Group) -> dict[str, str]:
    """Return each camera's role, such as `wrist`, by its serial number."""
    # The extrinsics also list cameras that were not recording; `camera_type` does not.
    group = _optional(root, "observation/camera_type")
    types = {serial: group.leaf(serial)[0:1] for serial in group.names()} if group else {}
    return names.roles_of({serial: kind.item() for serial, kind in types.items() if kind.size})


def _held_pictures(root: Group) -> dict[str, str]:
    """Return the pictures inside a trajectory_im128.h5: the path of each camera's array."""
    group = _optional(root, "observation/camera/image")
    stored = [f"{group.path}/{name}" for name in group.names()] if group else []
    ours = {names.our_path(path, {}) or "": path for path in stored}
    return {p.removeprefix(names.IMAGES): s for p, s in ours.items() if p.startswith(names.IMAGES)}


def _eye(recording: Recording, path: Path, half: int, *, is_stereo: bool) -> Video | None:
    """Return the left (`half` 0) or right (1) eye of a video. A mono video has no right eye."""
    video = read_header(path, f"{recording.where}: the video {path.name}")
    width, height = video.size
    if is_stereo or width > _STEREO_ASPECT * height:
        return replace(video, size=(width // 2, height), half=half)
    return None if half else video


def _require_aligned(
    video: Video, recording: Recording, root: Group, serial: str, times: Path | None
) -> None:
    """Frame i goes with row i. Refuse a video that shows any sign of the contrary."""
    fix = "Export it again, or leave that camera out with --cameras."
    if abs(video.frames - recording.rows) > 1:
        raise DataError(
            f"{video.where} has {video.frames:,} frames for {recording.rows:,} rows, so they "
            f"cannot be paired. {fix}"
        )
    clocks, clock = _optional(root, "observation/timestamp/cameras"), f"{serial}_frame_received"
    if times is None or clocks is None or clock not in clocks:
        return
    by_row, by_frame = clocks.leaf(clock)[:].tolist(), read_json(times)
    if not isinstance(by_frame, list) or not all(isinstance(t, int | float) for t in by_frame):
        raise DataError(f"{times}: this is not a list of times. Correct it, or remove it.")
    rows = {time: row for row, time in enumerate(by_row)}
    for frame, (time, expected) in enumerate(zip(by_frame, by_row, strict=False)):
        if time != expected and time in rows:
            raise DataError(
                f"{video.where} is out of step: by {times.name}, frame {frame:,} belongs to "
                f"row {rows[time]:,}. {fix}"
            )
