"""The sections on single episodes: their table, strips of frames, and some episodes over time."""

import base64
import math
import struct
import zlib
from collections.abc import Sequence
from itertools import islice

import numpy as np

from offlinekit.base.messages import DataError, OfflinekitError, counted, warn
from offlinekit.base.types import Array, IndexArray, Json
from offlinekit.checks.finding import Place, episodes_text, noted, spoils_episodes
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.reduce import real_lengths
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField
from offlinekit.inspection.info import episode_table
from offlinekit.inspection.report import charts
from offlinekit.inspection.report.charts import Html, figure, joined, section, table, tag
from offlinekit.inspection.report.distributions import (
    Group,
    column_titles,
    is_plotted,
    without_padding,
)
from offlinekit.storage.media.codecs import Codec
from offlinekit.storage.media.mp4 import encode_clip

_MOST_FIELDS = 8
_FRAMES = 6
_LONGEST_SIDE = 192


def camera_paths(dataset: Dataset) -> list[str]:
    return [path for path, field in dataset.fields.items() if field.kind == "image"]


def _cameras_of(dataset: Dataset, episode: int) -> list[str]:
    """Return the cameras that filmed an episode, without the black ones of `mix --pad`."""
    cameras = []
    for path in camera_paths(dataset):
        real = dataset.variable(path).real
        if real is None or real[dataset.first_rows[episode]].any():
            cameras.append(path)
    return cameras


def frames_section(dataset: Dataset, groups: Sequence[Group]) -> Html:
    """Show each camera through one episode of each group; or two, if there is one group."""
    cameras = camera_paths(dataset)
    if not cameras:
        return Html()
    shown = {int(group.episodes[0]): group for group in groups}
    if len(groups) == 1:
        shown[int(groups[0].episodes[-1])] = groups[0]
    strips = []
    for episode, group in shown.items():
        for path in _cameras_of(dataset, episode)[:_MOST_FIELDS]:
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


# What bounds the page's size.
MOST_SHOWN = 8
_MOST_ROWS, _LONGEST_TEXT = 300, 200
_MOST_FLAGGED = 12
_MOST_VIDEOS, _MOST_VIDEO_FRAMES, _VIDEO_SIDE = 3, 600, 320
_MOST_LINES, _MOST_POINTS = 96, 400
# For a source that states no rate.
_DEFAULT_FPS = 15


def table_section(dataset: Dataset, verdict: Json) -> Html:
    """List the episodes, the flagged ones first."""
    is_flagged = np.zeros(dataset.episodes, bool)
    for finding in verdict["findings"]:
        is_flagged[finding["episodes"]] = True
    shown = np.argsort(~is_flagged, kind="stable")[:_MOST_ROWS]
    rows = [
        (
            f"{row['episode']:,}",
            row["file"][:_LONGEST_TEXT],
            f"{row['length']:,}",
            "" if row["return"] is None else figure(row["return"]),
            {None: "", True: "yes", False: "no"}[row["success"]],
            (row["instruction"] or "")[:_LONGEST_TEXT],
            tag("code.warning", " ".join(row["findings"])) if row["findings"] else "",
        )
        for row in episode_table(dataset, verdict["findings"], shown)
    ]
    header = ("episode", "file", "length", "return", "success", "instruction", "findings")
    note = "Those with findings come first." if is_flagged.any() else ""
    if len(shown) < dataset.episodes:
        note += f" These are {len(shown)} of {dataset.episodes:,}."
        note += " `offlinekit info --episodes` lists all."
    listed = table(header, rows, right=[0, 2, 3], optional=[3, 4, 5, 6])
    return section("Episodes", note.strip(), tag("div.tall", listed))


def flagged_section(dataset: Dataset, verdict: Json) -> Html:
    """Show a strip of frames of each flagged episode, from the camera at fault if one is."""
    cameras = camera_paths(dataset)
    flagged: dict[int, list[Json]] = {}
    for finding in verdict["findings"]:
        if not spoils_episodes(finding["code"]):
            continue
        for episode in finding["episodes"]:
            flagged.setdefault(episode, []).append(finding)
    if not (cameras and flagged):
        return Html()
    parts = []
    for episode in sorted(flagged)[:_MOST_FLAGGED]:
        findings = flagged[episode]
        path = next((f["field"] for f in findings if f["field"] in cameras), cameras[0])
        codes = tag("code.warning", " ".join(dict.fromkeys(f["code"] for f in findings)))
        steps = [f["steps"][f["episodes"].index(episode)] for f in findings if f["steps"]]
        parts += [
            tag("h3", f"{_title(dataset, episode)}, {path} ", codes),
            strip(dataset, path, episode, steps),
        ]
    note = f"The first {_MOST_FLAGGED} of {len(flagged):,}." if len(flagged) > _MOST_FLAGGED else ""
    return section("Flagged episodes", note, *parts)


def _title(dataset: Dataset, episode: int) -> str:
    return "E" + episodes_text(dataset, np.array([episode]))[1:]


def over_time_sections(dataset: Dataset, verdict: Json, episodes: IndexArray) -> Html:
    """Show each of these episodes as videos, and as a line for each column."""
    sections = []
    for row in episode_table(dataset, verdict["findings"], episodes):
        episode = int(row["episode"])
        rows = dataset.first_rows[episode] + np.arange(real_lengths(dataset)[episode])
        facts = [(row["instruction"] or "")[:_LONGEST_TEXT], counted(len(rows), "step")]
        note = "; ".join(filter(None, [*facts, *row["findings"]]))
        cameras = _cameras_of(dataset, episode)[:_MOST_VIDEOS]
        videos = (_video(dataset, path, episode, rows) for path in cameras)
        content = [tag("div.pair", *videos), *_lines(dataset, rows)] if len(rows) else []
        sections.append(section(_title(dataset, episode), note, *content))
    return joined(sections)


def _video(dataset: Dataset, path: str, episode: int, rows: IndexArray) -> Html:
    """Return a small H.264 clip, at the recording's own speed; failing that, a strip of frames."""
    stride = math.ceil(len(rows) / _MOST_VIDEO_FRAMES)
    fps = dataset.manifest.sources[dataset.columns["source"][episode]].fps or _DEFAULT_FPS
    field = dataset[path]
    try:
        frames = []
        for block in views.take(field, rows[::stride]).blocks():
            frames += [thumbnail(frame, field.channel_axis or 0, _VIDEO_SIDE) for frame in block]
        clip = encode_clip(ArrayField(np.array(frames)), Codec("h264", 26), fps / stride)
    except OfflinekitError as error:
        if not isinstance(error, DataError):
            warn(
                "report-without-video",
                f"{path} is shown as frames, and not as a video. " + error.message,
            )
        return tag("figure", tag("figcaption", path), strip(dataset, path, episode))
    source = f"data:video/mp4;base64,{base64.b64encode(clip).decode()}"
    return tag("figure", tag("figcaption", path), tag("video", src=source, controls="", muted=""))


def _lines(dataset: Dataset, rows: IndexArray) -> Sequence[Html]:
    """Return a grid of charts for each field. Observations and actions share the room evenly."""
    parts = []
    for root in ("rewards", "actions", "observations"):
        room = _MOST_LINES // 2
        for path in dataset.paths(root):
            field = dataset[path]
            if not room or not is_plotted(field):
                continue
            titles = list(islice(column_titles(path, field.row_shape, field), room))
            blocks = views.take(without_padding(dataset, path), rows).blocks()
            values = np.concatenate([b.reshape(len(b), -1)[:, : len(titles)] for b in blocks])
            lines = (charts.line(t, values[:, i], _MOST_POINTS) for i, t in enumerate(titles))
            parts += [tag("h3", path), tag("div.grid", *lines)]
            room -= len(titles)
    return parts
