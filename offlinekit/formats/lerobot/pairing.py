"""Which frame of a video goes with which row."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from offlinekit.base.types import Array, FloatArray, IndexArray, Json

# A time within this share of a frame's length is that frame's own. LeRobot's times are float32.
_TOLERANCE = 0.1


class Claim(NamedTuple):
    """The seconds of a shared video that are one episode's, by the list of episodes."""

    start: float
    stop: float
    episode: int


def claim_of(record: Json, camera: str) -> Claim | None:
    start, stop = (record.get(f"videos/{camera}/{end}_timestamp") for end in ("from", "to"))
    if not isinstance(start, int | float) or not isinstance(stop, int | float):
        return None
    return Claim(start, stop, record["episode_index"])


def rivals(records: Mapping[int, Json], camera: str, fps: float) -> Iterator[tuple[int, int]]:
    """Yield pairs of episodes that claim some of the same frames, as a faulty merge leaves them."""
    by_file = defaultdict(list)
    for record in records.values():
        claim = claim_of(record, camera)
        if claim:
            file = tuple(record.get(f"videos/{camera}/{name}_index") for name in ("chunk", "file"))
            by_file[file].append(claim)
    for claims in by_file.values():
        longest, *others = sorted(claims)
        for claim in others:
            if claim.start < longest.stop - 0.5 / fps:
                yield longest.episode, claim.episode
            if claim.stop > longest.stop:
                longest = claim


def claimed_frames(frame_times: FloatArray, claim: Claim, fps: float) -> range:
    margin = _frame_seconds(frame_times, fps) / 2
    first, stop = frame_times.searchsorted([claim.start - margin, claim.stop - margin])
    return range(first, max(first, stop))


def paired(frame_times: FloatArray, row_times: Array, fps: float) -> IndexArray | None:
    """Return each row's frame among those of its episode, or None if they cannot be paired.

    A row has the frame that is nearest to its time, as in LeRobot and GR00T. With rows at 10 Hz and
    video at 30, those are 0, 3, 6 and so on.
    """
    frames, rows = len(frame_times), len(row_times)
    if frames == 0:
        return None
    length = _frame_seconds(frame_times, fps)
    nearest = ((frame_times[1:] + frame_times[:-1]) / 2).searchsorted(row_times)
    misses = np.abs(frame_times[nearest] - row_times) / length
    is_exact = misses <= _TOLERANCE
    if is_exact.all():
        return nearest
    # GR00T's times start one step late. Its loader gives the last row the last frame again.
    if frames == rows and is_exact[:-1].all() and misses[-1] <= 1 + _TOLERANCE:
        return nearest
    # The times are not the video's, so its length must tell. Some recorders encode one frame more.
    if frames - rows in (0, 1):
        return np.arange(rows)
    # The two clocks tick at other moments, and every row has a frame within half a frame's length.
    return nearest if (misses <= 0.5 + _TOLERANCE).all() else None


def _frame_seconds(frame_times: FloatArray, fps: float) -> float:
    seconds = float(frame_times[-1] - frame_times[0]) if len(frame_times) else 0
    return seconds / (len(frame_times) - 1) if seconds > 0 else 1 / fps
