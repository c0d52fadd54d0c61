"""A first look at each episode: its rows, its cameras, and which files have its pictures."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import PathLike
from offlinekit.formats.droid import names
from offlinekit.formats.droid.folders import Folder, folder_order
from offlinekit.formats.droid.options import CameraChoice, DroidOptions
from offlinekit.formats.format import RemoteFolder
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

    @property
    def holds_pictures(self) -> bool:
        """Whether its pictures are arrays in the trajectory file, as convert_droid.py puts them."""
        return any(isinstance(picture, str) for picture in self.pictures.values())

    def videos(self, cameras: Sequence[str]) -> list[Video]:
        """Return the sound videos that it has of these cameras."""
        pictures = map(self.pictures.get, cameras)
        return [picture for picture in pictures if isinstance(picture, Video)]


class _Eye(NamedTuple):
    """The files that may hold one eye of a camera.

    Attributes:
        name: Ours, such as `wrist_right`.
        half: 0 for the left eye, 1 for the right.
        is_stereo: Whether the video's name says that it has both eyes.
        times: The list of each frame's time, if there is one.
    """

    name: str
    serial: str
    half: int
    video: Path
    is_stereo: bool
    times: Path | None

    @property
    def files(self) -> list[Path]:
        return [self.video, self.times] if self.times else [self.video]


def _eyes(
    roles: Mapping[str, str], files: Mapping[str, Path], choice: CameraChoice
) -> Iterator[_Eye]:
    """Yield the chosen eyes that have a video among `files`, which are by name in lower case."""
    for serial, role in roles.items():
        mono = files.get(f"{serial}.mp4".lower())
        stereo = files.get(f"{serial}-stereo.mp4".lower())
        times = files.get(f"{serial}_timestamps.json".lower())
        left, right = (role, mono or stereo), (role + names.RIGHT, stereo or mono)
        for half, (name, video) in enumerate([left, right]):
            if video and choice.considers(name):
                yield _Eye(name, serial, half, video, video == stereo, times)


@dataclass(frozen=True)
class Surveyor:
    """Fills in a batch of recordings. It reads the videos' headers, and decodes no frame."""

    choice: CameraChoice
    allowed: Sequence[PathLike]

    def __call__(self, episodes: Sequence[tuple[Recording, Folder]]) -> list[Recording]:
        return [self._survey_or_fault(*episode) for episode in episodes]

    def _survey_or_fault(self, recording: Recording, folder: Folder) -> Recording:
        if recording.fault:
            return recording
        try:
            with reading(recording.where):
                return self._survey(recording, folder)
        except DataError as error:
            return replace(recording, fault=Fault(error.message))

    def _survey(self, recording: Recording, folder: Folder) -> Recording:
        root = Hdf5File(recording.trajectory, self.allowed, recording.where).root
        recording = replace(recording, rows=_rows(root), roles=_camera_roles(root))
        pictures: dict[str, Video | str | Fault] = dict(_held_pictures(root))
        if pictures:
            return replace(recording, pictures=pictures)
        used: list[Path] = []
        for eye in _eyes(recording.roles, folder.recordings(), self.choice):
            used += eye.files
            try:
                video = _video_of(eye, recording)
                if video:
                    _require_aligned(video, eye, recording, root)
                    pictures[eye.name] = video
            except DataError as error:
                pictures[eye.name] = Fault(error.message)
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


def _camera_roles(root: Group) -> dict[str, str]:
    """Return each camera's role, such as `wrist`, by its serial number."""
    # The extrinsics also list cameras that were not recording; `camera_type` does not.
    group = _optional(root, "observation/camera_type")
    if group is None:
        return {}
    types = {serial: group.leaf(serial)[0:1] for serial in group.names()}
    return names.roles_of({serial: kind.item() for serial, kind in types.items() if kind.size})


def _held_pictures(root: Group) -> dict[str, str]:
    """Return the pictures inside a trajectory_im128.h5: the path of each camera's array."""
    group = _optional(root, "observation/camera/image")
    if group is None:
        return {}
    pictures = {}
    for name in group.names():
        stored = f"{group.path}/{name}"
        ours = names.our_path(stored, {})
        if ours and ours.startswith(names.IMAGES):
            pictures[ours.removeprefix(names.IMAGES)] = stored
    return pictures


def _video_of(eye: _Eye, recording: Recording) -> Video | None:
    """Return an eye's part of its video. A mono video has no right eye."""
    video = read_header(eye.video, f"{recording.where}: the video {eye.video.name}")
    width, height = video.size
    if eye.is_stereo or width > _STEREO_ASPECT * height:
        return replace(video, size=(width // 2, height), half=eye.half)
    return None if eye.half else video


def _require_aligned(video: Video, eye: _Eye, recording: Recording, root: Group) -> None:
    """Frame i goes with row i. Refuse a video that shows any sign of the contrary."""
    fix = "Export it again, or leave that camera out with " + Setting("cameras") + "."
    if abs(video.frames - recording.rows) > 1:
        raise DataError(
            f"{video.where} has {video.frames:,} frames for {recording.rows:,} rows, so they "
            "cannot be paired. " + fix
        )
    clocks = _optional(root, "observation/timestamp/cameras")
    clock = f"{eye.serial}_frame_received"
    if eye.times is None or clocks is None or clock not in clocks:
        return
    by_row, by_frame = clocks.leaf(clock)[:].tolist(), read_json(eye.times)
    if not isinstance(by_frame, list) or not all(isinstance(t, int | float) for t in by_frame):
        raise DataError(f"{eye.times}: this is not a list of times. Correct it, or remove it.")
    rows = {time: row for row, time in enumerate(by_row)}
    for frame, (time, expected) in enumerate(zip(by_frame, by_row, strict=False)):
        if time != expected and time in rows:
            raise DataError(
                f"{video.where} is out of step: by {eye.times.name}, frame {frame:,} belongs to "
                f"row {rows[time]:,}. " + fix
            )


def files_needed(remote: RemoteFolder, options: DroidOptions) -> list[str] | None:
    """Return the files of the episodes and cameras that are read. The bulky SVOs never are."""
    folders, recordings = _listed_folders(remote.names)
    if not any(folder.trajectories for folder in folders):
        return None
    episodes = [folder for folder in folders if folder.trajectories or folder.metadata]
    episodes.sort(key=lambda folder: [folder_order(part) for part in folder.path.parts])
    episodes = episodes[: options.limit]

    needed: list[Path] = []
    for folder in episodes:
        needed += folder.trajectories.values()
        if folder.metadata:
            needed.append(folder.metadata)
    # Only a trajectory tells which serial number is which camera.
    root, choice = remote.fetch([path.as_posix() for path in needed]), CameraChoice(options)
    for folder in episodes:
        if not folder.trajectories:
            continue
        try:
            roles = _camera_roles(
                Hdf5File(root / folder.trajectories[min(folder.trajectories)]).root
            )
        except DataError:
            continue  # The scan reports it.
        for eye in _eyes(roles, recordings[folder.path], choice):
            needed += eye.files
    return [path.as_posix() for path in needed]


def _listed_folders(files: Sequence[str]) -> tuple[list[Folder], dict[Path, dict[str, Path]]]:
    """Return the folders of a server's listing, and what `Folder.recordings` would give of each."""
    own: dict[Path, list[str]] = defaultdict(list)
    recordings: dict[Path, dict[str, Path]] = defaultdict(dict)
    for file in files:
        parts = PurePosixPath(file).parts
        lowered = [part.lower() for part in parts[:-1]]
        if "recordings" in lowered:
            episode = Path(*parts[: lowered.index("recordings")])
            recordings[episode][parts[-1].lower()] = Path(file)
        elif parts and not any(part.startswith(".") for part in parts):
            own[Path(*parts[:-1])].append(parts[-1])
    return [Folder(path, tuple(inside)) for path, inside in own.items()], recordings
