"""The sections on single episodes: their table, the flagged ones' frames, and some over time."""

import base64
import math
from collections.abc import Sequence
from itertools import islice

import numpy as np

from offlinekit.base.messages import DataError, OfflinekitError, counted, log
from offlinekit.base.types import IndexArray, Json
from offlinekit.checks.finding import episodes_text, spoils_episodes
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.reduce import real_lengths
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField
from offlinekit.inspection.info import episode_table
from offlinekit.inspection.report import charts
from offlinekit.inspection.report.cameras import camera_paths, strip, thumbnail
from offlinekit.inspection.report.distributions import column_titles
from offlinekit.inspection.report.markup import Html, figure, joined, section, table, tag
from offlinekit.storage.media.codecs import Codec
from offlinekit.storage.media.mp4 import encode_clip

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
        note += f" These are {len(shown)} of {dataset.episodes:,}; `info --episodes` lists all."
    listed = table(header, rows, right=[0, 2, 3], optional=[3, 4, 5, 6])
    return section("Episodes", note.strip(), tag("div.tall", listed))


def flagged_section(dataset: Dataset, verdict: Json) -> Html:
    """Show a strip of frames of each flagged episode, from the camera at fault if one is."""
    cameras = camera_paths(dataset)
    flagged: dict[int, list[Json]] = {}
    for finding in verdict["findings"]:
        for episode in finding["episodes"] if spoils_episodes(finding["code"]) else ():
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
        videos = (_video(dataset, p, episode, rows) for p in camera_paths(dataset)[:_MOST_VIDEOS])
        content = [tag("div.pair", *videos), *_lines(dataset, rows)] if len(rows) else []
        sections.append(section(_title(dataset, episode), note, *content))
    return joined(sections)


def _video(dataset: Dataset, path: str, episode: int, rows: IndexArray) -> Html:
    """Return a small H.264 clip, at the recording's own speed; failing that, a strip of frames."""
    stride = math.ceil(len(rows) / _MOST_VIDEO_FRAMES)
    fps = dataset.manifest.sources[dataset.columns["source"][episode]].fps or _DEFAULT_FPS
    field = dataset[path]
    try:
        blocks = views.take(field, rows[::stride]).blocks()
        frames = [thumbnail(f, field.channel_axis or 0, _VIDEO_SIDE) for b in blocks for f in b]
        clip = encode_clip(ArrayField(np.array(frames)), Codec("h264", 26), fps / stride)
    except OfflinekitError as error:
        if not isinstance(error, DataError):
            log.warning(f"{path} is shown as frames, and not as a video. {error.message}")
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
            if field.kind not in ("float", "integer", "bool") or not room or 0 in field.shape:
                continue
            titles = list(islice(column_titles(path, field.row_shape, field), room))
            blocks = views.take(field, rows).blocks()
            values = np.concatenate([b.reshape(len(b), -1)[:, : len(titles)] for b in blocks])
            lines = (charts.line(t, values[:, i], _MOST_POINTS) for i, t in enumerate(titles))
            parts += [tag("h3", path), tag("div.grid", *lines)]
            room -= len(titles)
    return parts
