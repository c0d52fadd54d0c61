"""One web page about datasets. It has no scripts, and its own policy forbids any request."""

from collections.abc import Sequence
from importlib.resources import files

from offlinekit.core.dataset import Dataset
from offlinekit.core.types import Json
from offlinekit.core.version import __version__
from offlinekit.inspection.report import overview
from offlinekit.inspection.report.frames import frames_section
from offlinekit.inspection.report.groups import compared, groups_of
from offlinekit.inspection.report.markup import Html, tag
from offlinekit.inspection.report.values import value_sections

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(checked: Sequence[tuple[Dataset, Json]]) -> str:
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
    articles = (_article(dataset, verdict) for dataset, verdict in checked)
    body = tag("body", *articles, tag("footer", f"Made by offlinekit {__version__}"))
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _article(dataset: Dataset, verdict: Json) -> Html:
    groups = groups_of(dataset)
    sides = compared(groups)
    return tag(
        "article",
        tag("h1", dataset.name),
        overview.totals(dataset, verdict),
        overview.findings_section(verdict),
        overview.episodes_section(dataset, groups, sides),
        frames_section(dataset, sides),
        value_sections(dataset, sides),
        overview.contents_section(dataset),
        overview.history_section(dataset),
    )
