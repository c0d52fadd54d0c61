"""The cameras of diffusion_policy's real robot: `videos/EPISODE/CAMERA.mp4`, beside its buffer."""

from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import FloatArray
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.storage.media.video import Frames, read_header

# As in diffusion_policy's loader: a frame this share of a step early still counts as that step's,
# and a video that ends up to so many steps early shows its last frame again.
_EARLY, _MOST_REPEATS = 1e-5, 10


def _spacing(times: FloatArray) -> float | None:
    """Return the seconds between steps, unless one is off: its frames would then be another's."""
    if len(times) < 2:
        return None
    seconds = round(float(times[-1] - times[0]) / (len(times) - 1), 7)
    is_even = np.allclose(np.diff(times), seconds, rtol=0.01, atol=0)
    return seconds if is_even and seconds > 0 else None


class Cameras:
    """Step t has the first frame from t times the spacing of the rows' `times` on.

    Attributes:
        names: The name of each camera's files, by the path of its field.
    """

    def __init__(self, buffer: Path, times: FloatArray, where: str) -> None:
        self._folder, self._seconds = buffer.absolute().parent / "videos", _spacing(times)
        self._where = where
        self.names: dict[str, str] = {}
        if buffer.name == "replay_buffer.zarr":
            found = {file.name for file in self._folder.glob("[0-9]*/[0-9]*.mp4")}
            for name in sorted(found, key=paths.natural_key):
                self.names[f"observations/camera_{name.removesuffix('.mp4')}"] = name

    def file(self, episode: int, path: str) -> Path:
        return self._folder / str(episode) / self.names[path]

    def frames(self, episode: int, path: str, steps: int) -> Field:
        file = self.file(episode, path)
        where = f"{self._where}: videos/{episode}/{file.name}"
        fix = " To go on without that camera, use " + Setting("drop", path) + "."
        if self._seconds is None:
            raise DataError(f"{where} cannot be paired with rows that have no timestamp." + fix)
        if not file.is_file():
            raise DataError(f"{where} is missing." + fix)
        video = read_header(file, where)
        frames = Frames(video, video.frames)
        chosen = np.floor(frames.times / self._seconds + _EARLY).searchsorted(np.arange(steps))
        if np.count_nonzero(chosen == len(frames)) > _MOST_REPEATS:
            raise DataError(f"{where} ends long before its {steps:,} steps do." + fix)
        return views.take(frames, chosen.clip(max=len(frames) - 1))
