"""The sections that need no per-step values but rewards: totals, findings, episodes and history."""

import json
from collections.abc import Iterable, Sequence

import numpy as np

from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import counted
from offlinekit.core.fields import dtype_name
from offlinekit.core.types import Array, Json
from offlinekit.inspection.report import charts
from offlinekit.inspection.report.groups import Group
from offlinekit.inspection.report.markup import Html, figure, joined, section, table, tag
from offlinekit.statistics import per_episode
from offlinekit.statistics.per_column import spread

_MOST_GROUPS = 200


def totals(dataset: Dataset, verdict: Json) -> Html:
    terminated = int(per_episode.terminated(dataset).sum())
    steps = int(per_episode.real_lengths(dataset).sum())
    errors, warnings = verdict["errors"], verdict["warnings"]
    tiles = [
        ("div", counted(steps, "step")),
        ("div", counted(dataset.episodes, "episode")),
        ("div", f"{terminated:,} terminated"),
        ("div", f"{dataset.episodes - terminated:,} timed out"),
        ("div.error" if errors else "div", counted(errors, "error")),
        ("div.warning" if warnings else "div", counted(warnings, "warning")),
    ]
    parts = ((name, *text.partition(" ")) for name, text in tiles)
    return tag("div.tiles", *(tag(name, tag("b", count), *rest) for name, count, *rest in parts))


def findings_section(verdict: Json) -> Html:
    items = [
        tag("li", tag(f"code.{each['severity']}", each["code"]), tag("span", each["message"]))
        for each in verdict["findings"]
    ]
    if not items:
        return section("Findings", "", tag("p.clean", "No errors and no warnings."))
    return section("Findings", "", tag("ul.findings", *items))


def episodes_section(dataset: Dataset, groups: Sequence[Group], compared: Sequence[Group]) -> Html:
    lengths = per_episode.real_lengths(dataset)
    measures: dict[str, Array] = {"length": lengths}
    if "rewards" in dataset:
        measures = {"return": per_episode.returns(dataset), **measures}
    plots = (
        charts.histogram(f"Episode {name}", [values[group.episodes] for group in compared], 24)
        for name, values in measures.items()
    )
    spans = {name: charts.extent([values]) for name, values in measures.items()}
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
        for name, values in measures.items():
            row += [*_figures(values[members]), charts.box(values[members], spans[name], colour)]
        rows.append(row)
    for name, mask in dataset.step_masks.items():
        steps = sum(int(block.sum()) for block in mask.blocks())
        rows.append(["step mask", name, "", f"{steps:,}", *[""] * (3 * len(measures))])

    header = ["", "group", "episodes", "steps"]
    header += [cell for name in measures for cell in (f"{name}, mean ± std", "range", "")]
    notes = ["Returns are sums of normalized or replaced rewards."] * (
        "rewards" in dataset and not dataset.manifest.rewards_are_original
    )
    notes += [f"The first {_MOST_GROUPS} of {len(groups):,} groups."] * (len(groups) > _MOST_GROUPS)
    return section(
        "Returns and lengths" if "rewards" in dataset else "Lengths",
        " ".join(notes),
        charts.legend([group.name for group in compared]),
        tag("div.pair", *plots),
        table(header, rows, right=[2, 3, 4, 5, 7, 8]),
    )


def _figures(values: Array) -> tuple[str, str]:
    if len(values) == 0 or None in (figures := spread(values)).values():
        return "", ""
    mean, std, low, high = map(figure, figures.values())
    return f"{mean} ± {std}", f"{low} to {high}"


def contents_section(dataset: Dataset) -> Html:
    fields = [
        (path, field.row_shape, dtype_name(field.dtype), f"{dataset.has_final([path]).sum():,}")
        for path, field in dataset.fields.items()
    ]
    return section("Fields", "", table(("path", "row shape", "type", "final values"), fields, [3]))


def history_section(dataset: Dataset) -> Html:
    manifest = dataset.manifest
    counts = np.bincount(dataset.columns["source"], minlength=len(manifest.sources)).tolist()
    sources = [
        (
            s.name,
            s.format,
            s.env_id or "",
            f"{count:,}",
            len(s.skipped),
            tag("code", s.digest or ""),
        )
        for s, count in zip(manifest.sources[:_MOST_GROUPS], counts, strict=False)
    ]
    header = ("source", "format", "environment", "episodes", "skipped", "digest")
    tags = ", ".join(f"{key}={value}" for key, value in manifest.tags.items())
    note = f"Made from {counted(len(counts), 'source')}." + (f" Tags: {tags}" if tags else "")
    return section("History", note, table(header, sources, [3, 4]), _stages(manifest.history))


def _stages(history: Iterable[Json]) -> Html:
    items = []
    for entry in history:
        options = entry.get("options", {}).items()
        text = " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in options)
        inputs = (
            joined([tag("span.note", f"input {number}"), _stages(earlier)])
            for number, earlier in enumerate(entry.get("inputs", ()))
        )
        stage = tag("b", entry.get("stage"))
        items.append(tag("li", stage, " ", tag("code", text), tag("div.inputs", *inputs)))
    return tag("ol.history", *items)
