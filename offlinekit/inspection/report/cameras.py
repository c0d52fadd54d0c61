"""Sample frames, as PNG pictures inside the page."""

import base64
import math
import struct
import zlib
from collections.abc import Sequence

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import Array
from offlinekit.checks.finding import Place, noted
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.reduce import real_lengths
from offlinekit.inspection.report.groups import Group
from offlinekit.inspection.report.markup import Html, section, tag

_MOST_FIELDS = 8
_FRAMES = 6
_LONGEST_SIDE = 192


def camera_paths(dataset: Dataset) -> list[str]:
    return [path for path, field in dataset.fields.items() if field.kind == "image"]


def frames_section(dataset: Dataset, groups: Sequence[Group]) -> Html:
    """Show each camera through one episode of each group; or two, if there is one group."""
    if not (cameras := camera_paths(dataset)):
        return Html()
    shown = {int(group.episodes[0]): group for group in groups}
    if len(groups) == 1:
        shown[int(groups[0].episodes[-1])] = groups[0]
    strips = []
    for episode, group in shown.items():
        for path in cameras[:_MOST_FIELDS]:
            title = f"{path}, episode {episode:,}"
            strips.append(tag("h3", noted(title, group.name if len(groups) > 1 else "")))
            strips.append(strip(dataset, path, episode))
    note = f"The first {_MOST_FIELDS} of {len(cameras)} cameras."
    return section("Sample frames", note if len(cameras) > _MOST_FIELDS else "", *strips)


def strip(dataset: Dataset, path: str, episode: int, faults: Sequence[int] = ()) -> Html:
    """Return a row of evenly spaced frames. Each step in `faults` replaces the nearest of them."""
    field, last = dataset[path], real_lengths(dataset)[episode] - 1
    figures = []
    steps = np.linspace(0, last, _FRAMES).astype(int)
    for fault in faults:
        steps[np.abs(steps - fault).argmin()] = fault
    for step in np.unique(steps).tolist():
        try:
            pixels = thumbnail(field[dataset.first_rows[episode] + step], field.channel_axis or 0)
        except DataError:
            image = tag("div.flat", "unreadable")
        else:
            source = f"data:image/png;base64,{base64.b64encode(_png(pixels)).decode()}"
            image = tag("img", src=source, alt=f"{path}, step {step}")
        text = Place(episode, step).step_text(dataset)
        caption = tag("figcaption", tag("code.warning", text) if step in faults else text)
        figures.append(tag("figure", image, caption))
    return tag("div.frames", *figures)


def thumbnail(frame: Array, channel_axis: int, longest_side: int = _LONGEST_SIDE) -> Array:
    """Return a small RGB picture. Values other than bytes, such as depths, are stretched."""
    planes = np.moveaxis(np.atleast_3d(frame), channel_axis, 2)
    stride = math.ceil(max(planes.shape[:2]) / longest_side)
    small = planes[::stride, ::stride, [0, 1, 2] if planes.shape[2] >= 3 else [0, 0, 0]]
    if small.dtype == np.uint8:
        return small
    # Halved, so that the range of very large values does not overflow.
    halves = np.nan_to_num(small.astype(np.float64), posinf=0.0, neginf=0.0) / 2
    scaled: Array = np.round((halves - halves.min()) / (np.ptp(halves) or 1.0) * 255)
    return scaled.astype(np.uint8)


def _png(pixels: Array) -> bytes:
    # The PNG library is an optional extra, and a report should not need it.
    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, _ = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    # Each line starts with its filter type, here none.
    lines = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0))).tobytes()
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks
