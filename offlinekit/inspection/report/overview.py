"""The sections that need no per-step values but rewards: totals, findings, episodes and history."""

import json
from collections.abc import Iterable, Sequence

import numpy as np

from offlinekit.base.messages import counted
from offlinekit.base.types import Array, IndexArray, Json
from offlinekit.checks.finding import columns_text, noted, type_name
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.reduce import real_lengths, terminated
from offlinekit.inspection.info import (
    STREAM_HEADINGS,
    has_return,
    meaning_text,
    stream_rows,
    true_count,
)
from offlinekit.inspection.report import charts
from offlinekit.inspection.report.charts import Html, figure, joined, section, table, tag
from offlinekit.inspection.report.distributions import Group
from offlinekit.measure.columns import spread

_MOST_GROUPS = 200


def totals(dataset: Dataset, verdict: Json) -> Html:
    ended = int(terminated(dataset).sum())
    lengths = real_lengths(dataset)
    duration = _duration(dataset, lengths)
    errors, warnings = verdict["errors"], verdict["warnings"]
    tiles = [
        _tile(counted(int(lengths.sum()), "step")),
        _tile(counted(dataset.episodes, "transition" if dataset.is_independent else "episode")),
        *([] if duration is None else [_tile(duration)]),
        _tile(f"{ended:,} terminated"),
        _tile(f"{dataset.episodes - ended:,} timed out"),
        _tile(counted(errors, "error"), "div.error" if errors else "div"),
        _tile(counted(warnings, "warning"), "div.warning" if warnings else "div"),
    ]
    return tag("div.tiles", *tiles)


def _tile(text: str, element: str = "div") -> Html:
    """Set the number with which the text starts in bold."""
    number, *rest = text.partition(" ")
    return tag(element, tag("b", number), *rest)


def _duration(dataset: Dataset, lengths: IndexArray) -> str | None:
    """Return `4.2 minutes`, if the source of every episode states its rate."""
    rates = np.array([source.fps for source in dataset.manifest.sources], np.float64)
    seconds = float((lengths / rates[dataset.columns["source"]]).sum())
    if np.isnan(seconds):
        return None
    size, unit = (3600, "hours") if seconds >= 7200 else (60, "minutes")
    return f"{seconds / size:,.1f} {unit}" if seconds >= 120 else f"{seconds:.1f} seconds"


def findings_section(verdict: Json) -> Html:
    items = [
        tag("li", tag(f"code.{each['severity']}", each["code"]), tag("span", each["message"]))
        for each in verdict["findings"]
    ]
    if not items:
        return section("Findings", "", tag("p.clean", "No errors and no warnings."))
    return section("Findings", "", tag("ul.findings", *items))


def episodes_section(dataset: Dataset, groups: Sequence[Group], compared: Sequence[Group]) -> Html:
    lengths = real_lengths(dataset)
    measures: dict[str, Array] = {"length": lengths}
    is_known = {"length": np.ones(dataset.episodes, bool), "return": has_return(dataset)}
    if is_known["return"].any():
        measures = {"return": dataset.returns, **measures}

    def measured(name: str, group: Group) -> Array:
        episodes = group.episodes[is_known[name][group.episodes]]
        return np.asarray(measures[name][episodes])

    plots, spans = [], {}
    for name, values in measures.items():
        series = [measured(name, group) for group in compared]
        plots.append(charts.histogram(f"Episode {name}", series, 24))
        spans[name] = charts.extent([values[is_known[name]]])
    rows: list[list[object]] = []
    for group in groups[:_MOST_GROUPS]:
        members = group.episodes
        colour = compared.index(group) if group in compared and len(compared) > 1 else None
        row: list[object] = [
            group.kind,
            group.name,
            f"{len(members):,}",
            f"{lengths[members].sum():,}",
        ]
        for name in measures:
            values = measured(name, group)
            row += [*_figures(values), charts.box(values, spans[name], colour)]
        rows.append(row)
    for name, mask in dataset.step_masks.items():
        steps = true_count(mask)
        rows.append(["step mask", name, "", f"{steps:,}", *[""] * (3 * len(measures))])

    header = ["", "group", "episodes", "steps"]
    for name in measures:
        header += [f"{name}, mean ± std", "range", ""]
    notes = []
    if "return" in measures and not dataset.manifest.rewards_are_original:
        notes.append("Returns are sums of normalized or replaced rewards.")
    if len(groups) > _MOST_GROUPS:
        notes.append(f"The first {_MOST_GROUPS} of {len(groups):,} groups.")
    return section(
        "Returns and lengths" if "return" in measures else "Lengths",
        " ".join(notes),
        charts.legend([group.name for group in compared]),
        tag("div.pair", *plots),
        table(header, rows, right=[2, 3, 4, 5, 7, 8]),
    )


def _figures(values: Array) -> tuple[str, str]:
    """Return the cells `mean ± std` and `least to greatest`."""
    if len(values) == 0:
        return "", ""
    figures = spread(values)
    if None in figures.values():
        return "", ""
    mean, std, low, high = map(figure, figures.values())
    return f"{mean} ± {std}", f"{low} to {high}"


def contents_section(dataset: Dataset) -> Html:
    rows = [
        (
            path,
            field.row_shape,
            noted(type_name(field), field.encoding or ""),
            f"{dataset.has_final([path]).sum():,}",
            columns_text(field.description),
            meaning_text(field.description),
        )
        for path, field in dataset.fields.items()
    ]
    header = ("path", "row shape", "type", "final values", "columns", "meaning")
    return section("Fields", "", table(header, rows, right=[3], optional=[4, 5]))


def streams_section(dataset: Dataset) -> Html:
    rows = stream_rows(source.to_json() for source in dataset.manifest.sources[:_MOST_GROUPS])
    if not rows:
        return Html()
    note = "A message's age is the time from it to the step that uses it."
    return section("Streams", note, table(STREAM_HEADINGS, rows, right=range(3, 9)))


def history_section(dataset: Dataset) -> Html:
    manifest = dataset.manifest
    counts = np.bincount(dataset.columns["source"], minlength=len(manifest.sources)).tolist()
    rows = [
        (
            source.name,
            source.format,
            source.env_id or "",
            f"{source.fps:g}" if source.fps else "",
            f"{count:,}",
            len(source.skipped),
            tag("code", source.digest or ""),
        )
        for source, count in zip(manifest.sources[:_MOST_GROUPS], counts, strict=False)
    ]
    header = ("source", "format", "environment", "fps", "episodes", "skipped", "digest")
    note = f"Made from {counted(len(counts), 'source')}."
    if manifest.tags:
        note += " Tags: " + ", ".join(f"{key}={value}" for key, value in manifest.tags.items())
    sources = table(header, rows, right=[3, 4, 5], optional=[3])
    return section("History", note, sources, _stages(manifest.history))


def _stages(history: Iterable[Json]) -> Html:
    items = []
    for entry in history:
        options = entry.get("options", {}).items()
        text = " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in options)
        inputs = (
            joined([tag("span.note", f"input {number}"), _stages(earlier)])
            for number, earlier in enumerate(entry.get("inputs", ()))
            if earlier
        )
        stage = tag("b", entry.get("stage"))
        items.append(tag("li", stage, " ", tag("code", text), tag("div.inputs", *inputs)))
    return tag("ol.history", *items)
