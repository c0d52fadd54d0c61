"""The rate of an export, and the `timestamp` by which LeRobot finds each row's frames."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from offlinekit.base.messages import DataError, Setting, listing
from offlinekit.base.types import Array
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.pieces import Wholes
from offlinekit.fields import views
from offlinekit.fields.field import Field
from offlinekit.formats.lerobot.cameras import Video, episode_of
from offlinekit.formats.rates import even_rate

# LeRobot refuses a row whose time is further than this from its frame's, in seconds.
_TOLERANCE = 1e-4


def rate_of(dataset: Dataset) -> float | None:
    """Return the steps per second that the sources state, or else that their timestamps show."""
    used = [dataset.manifest.sources[number] for number in np.unique(dataset.columns["source"])]
    rates = sorted({source.fps for source in used if source.fps})
    if len(rates) > 1:
        raise DataError(
            f"{dataset.name}: its sources run at {listing(f'{rate:g}' for rate in rates)} steps "
            "per second, and a LeRobot dataset has one rate. Bring them to one with `resample`."
        )
    return rates[0] if rates else _measured_rate(dataset)


def _measured_rate(dataset: Dataset) -> float | None:
    """A clock with no unit may count milliseconds or steps, so only fractions pass for seconds."""
    clock = dataset.fields.get("infos/timestamp")
    if clock is None or not clock.is_numeric or clock.row_shape:
        return None
    rate = even_rate(np.delete(np.diff(clock[:].astype(np.float64)), dataset.last_rows[:-1]))
    unit = clock.description.units
    return rate if rate and (unit == "s" or (unit is None and rate > 1)) else None


def require_rate(dataset: Dataset) -> float:
    fps = rate_of(dataset)
    if fps is None:
        raise DataError(
            "{name} states no rate, and LeRobot needs one. Give its steps per second with {fps}.",
            name=dataset.name,
            fps=Setting("fps"),
        )
    return fps


def regular_times(frames: Field, fps: float, dtype: np.dtype[np.floating]) -> Field:
    """Return the time of each row, given its number in its episode."""
    return views.Mapped(partial(_seconds, fps, dtype), frames)


def _seconds(fps: float, dtype: np.dtype[np.floating], frames: Array) -> Array:
    return (frames / fps).astype(dtype)


def are_close(times: Field, others: Field) -> bool:
    for start, stop in times.spans():
        if not np.allclose(times.read(start, stop), others.read(start, stop), 0, _TOLERANCE):
            return False
    return True


def are_regular(dataset: Dataset, times: Field, regular: Field) -> bool:
    """Whether a source's times say no more than the `regular` ones, and where episodes start."""
    starts = views.per_step(times.take(dataset.first_rows), dataset.offsets)
    return are_close(views.Mapped(np.subtract, times, starts), regular)


def videos_at(
    dataset: Dataset, times: Field, videos: dict[str, tuple[Field, Video]], *, may_overrun: bool
) -> dict[str, Video] | None:
    """Return how to store the videos so that a source's own times stay true, if any way does.

    Args:
        videos: Each camera's frames, and its video at the rate that the source states.
        may_overrun: Whether a row may be later than the last frame, as GR00T allows.
    """
    if Wholes(dataset).lack_steps.any():
        return None
    for start, stop in pairwise(dataset.offsets.tolist()):
        own = times.read(start, stop).astype(np.float64)
        for frames, video in videos.values():
            if not video.shows(episode_of(frames, start, stop), own, may_overrun=may_overrun):
                return None
    return {key: replace(video, keeps_times=True) for key, (_, video) in videos.items()}
