"""`report`: one web page about datasets. It has no scripts, and forbids itself any request."""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit import io
from offlinekit.base.messages import DataError, Message, Setting, UsageError, log
from offlinekit.base.types import IndexArray, Json, PathLike
from offlinekit.base.version import __version__
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.choices import Indices, indices
from offlinekit.inspection.check import check
from offlinekit.inspection.report import overview
from offlinekit.inspection.report.charts import Html, tag
from offlinekit.inspection.report.distributions import compared, groups_of, value_sections
from offlinekit.inspection.report.episodes import (
    MOST_SHOWN,
    flagged_section,
    frames_section,
    over_time_sections,
    table_section,
)
from offlinekit.storage.outputs import atomic_file

_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"


@io.takes_reading_options
def report(
    dataset: io.Data | Sequence[io.Data],
    output: PathLike,
    *,
    episodes: Indices | None = None,
    format: str | None = None,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    limit: int | None = None,
    on_error: io.OnError = "stop",
    allow_links: Sequence[PathLike] = (),
    **options: Any,
) -> None:
    """Write one self-contained web page that shows a dataset.

    Args:
        dataset: A dataset, a path or an id. Several are shown as one mixture or, if they cannot be
            joined, one after another.
        output: Where to write.
        episodes: Also show these over time, with their video: up to 8, such as `[3, 7]`.
    """
    options |= {"format": format, "keep": keep, "drop": drop, "limit": limit}
    options = io.given_reading(on_error=on_error, allow_links=allow_links, **options)
    parts = [io.open(each, **options) for each in io.as_list(dataset)]
    inputs = list(chain.from_iterable(part.inputs for part in parts))
    with atomic_file(output, inputs, "a report", _is_report) as path:
        parts = [replace(part, name=_without_folders(part.name)) for part in parts]
        try:
            parts = [io.open(parts)]
        except DataError as error:
            log.info(
                Message("The inputs are shown apart, as they cannot be joined: {why}", why=error)
            )
        shown = [_episodes_to_show(part, episodes) for part in parts]
        checked = [(part, _verdict_on(part)) for part in parts]
        path.write_bytes(_page(checked, shown).encode())


def _is_report(path: Path) -> bool:
    with open(path, "rb") as file:
        return _POLICY.encode() in file.read(512)


def _verdict_on(dataset: Dataset) -> Json:
    """Return what `check` says. No page is made of a file that is not what was written."""
    verdict = check(dataset)
    for finding in verdict["findings"]:
        if finding["field"] == "manifest" or finding["code"] == "digest-mismatch":
            raise DataError(finding["message"])
    return verdict


def _episodes_to_show(dataset: Dataset, chosen: Indices | None) -> IndexArray:
    if chosen is None:
        return np.empty(0, np.int64)
    option = Setting("episodes")
    episodes = np.unique(indices(chosen, option, dataset.episodes, "episodes", dataset.name))
    if len(episodes) > MOST_SHOWN:
        raise UsageError(
            option + f" names {len(episodes):,}, and a page shows up to {MOST_SHOWN} over time. "
            "Name fewer."
        )
    return episodes


def _without_folders(name: str) -> str:
    """A page gets passed around, so like a manifest it keeps only a path's last part."""
    return os.path.basename(os.path.abspath(name)) if os.path.exists(name) else name


def _page(checked: Sequence[tuple[Dataset, Json]], shown: Sequence[IndexArray]) -> str:
    """Return the page for these datasets, each with what `check` says of it."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=Html(_POLICY)),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", ", ".join(dataset.name for dataset, _ in checked)),
        tag("style", Html(files(__name__).joinpath("style.css").read_text("utf-8"))),
    )
    articles = (_article(*each, chosen) for each, chosen in zip(checked, shown, strict=True))
    body = tag("body", *articles, tag("footer", f"Made by offlinekit {__version__}"))
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _article(dataset: Dataset, verdict: Json, shown: IndexArray) -> Html:
    groups = groups_of(dataset)
    sides = compared(groups)
    return tag(
        "article",
        tag("h1", dataset.name),
        overview.totals(dataset, verdict),
        overview.findings_section(verdict),
        over_time_sections(dataset, verdict, shown),
        flagged_section(dataset, verdict),
        table_section(dataset, verdict),
        overview.episodes_section(dataset, groups, sides),
        frames_section(dataset, sides),
        value_sections(dataset, sides),
        overview.contents_section(dataset),
        overview.streams_section(dataset),
        overview.history_section(dataset),
    )
