"""Sample frames, as PNG pictures inside the page."""

import base64
import struct
import zlib
from collections.abc import Sequence

import numpy as np

from offlinekit.core.dataset import Dataset
from offlinekit.core.fields import channel_axis
from offlinekit.core.types import Array
from offlinekit.inspection.report.groups import Group
from offlinekit.inspection.report.markup import Html, section, tag
from offlinekit.statistics.per_episode import real_lengths

_MOST_FIELDS = 8
_FRAMES = 6
_LONGEST_SIDE = 192


def frames_section(dataset: Dataset, groups: Sequence[Group]) -> Html:
    """Show each camera through one episode of each group; or two, if there is one group."""
    cameras = [path for path, field in dataset.fields.items() if field.kind == "image"]
    if not cameras:
        return Html()
    shown = {int(group.episodes[0]): group for group in groups}
    if len(groups) == 1:
        shown[int(groups[0].episodes[-1])] = groups[0]
    strips = []
    for episode, group in shown.items():
        for path in cameras[:_MOST_FIELDS]:
            name = f" ({group.name})" if len(groups) > 1 else ""
            strips += [
                tag("h3", f"{path}, episode {episode:,}{name}"),
                _strip(dataset, path, episode),
            ]
    note = f"The first {_MOST_FIELDS} of {len(cameras)} cameras." * (len(cameras) > _MOST_FIELDS)
    return section("Sample frames", note, *strips)


def _strip(dataset: Dataset, path: str, episode: int) -> Html:
    last = real_lengths(dataset)[episode] - 1
    figures = []
    for step in np.unique(np.linspace(0, last, _FRAMES).astype(int)).tolist():
        picture = base64.b64encode(_png(_pixels(dataset[path][dataset.first_rows[episode] + step])))
        image = tag(
            "img", src=f"data:image/png;base64,{picture.decode()}", alt=f"{path}, step {step}"
        )
        figures.append(tag("figure", image, tag("figcaption", f"step {step:,}")))
    return tag("div.frames", *figures)


def _pixels(frame: Array) -> Array:
    """Return a small RGB picture. Values other than bytes, such as depths, are stretched."""
    planes = np.moveaxis(np.atleast_3d(frame), channel_axis(frame.shape, frame.dtype) or 0, 2)
    stride = -(-max(planes.shape[:2]) // _LONGEST_SIDE)
    small = planes[::stride, ::stride, [0, 1, 2] if planes.shape[2] >= 3 else [0, 0, 0]]
    if small.dtype == np.uint8:
        return small
    halves = np.nan_to_num(small.astype(np.float64), posinf=0.0, neginf=0.0) / 2
    scaled: Array = np.round((halves - halves.min()) / (np.ptp(halves) or 1.0) * 255)
    return scaled.astype(np.uint8)


def _png(pixels: Array) -> bytes:
    # Pillow is an optional extra, and a report should not need it.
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
