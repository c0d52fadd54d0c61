"""Show the fields, episodes, returns, masks and history."""

import json
import math
from collections.abc import Iterator
from typing import Any

import click

import offlinekit
from offlinekit.cli.command import json_option, reading_flags, subcommand
from offlinekit.cli.tables import console, heading, number, print_table
from offlinekit.cli.terminal import print_json
from offlinekit.core.description import Description
from offlinekit.core.errors import counted, listing
from offlinekit.inspection.naming import columns_text, noted

_CAUSES = {
    "unflagged": "at an unflagged tail",
    "jump": "at a state jump",
    "step_limit": "at the step limit",
    "cut": "cut by a stage",
}
_BAR_WIDTH = 30


@subcommand("info", reading=reading_flags())
@click.argument("source", metavar="IN")
@json_option
def command(source: str, as_json: bool, reading: dict[str, Any]) -> None:
    """Show the fields, episodes, returns, masks and history.

    Examples:
        offlinekit info hopper.hdf5
        offlinekit info hopper.hdf5 --json | jq .returns.mean
    """
    summary = offlinekit.info(offlinekit.open(source, **reading))
    if as_json:
        print_json(summary)
    else:
        _print(source, summary)


def _print(name: str, summary: dict[str, Any]) -> None:
    size = f"{counted(summary['steps'], 'step')} in {counted(summary['episodes'], 'episode')}"
    heading(name, f": {size}")
    _print_fields(summary["fields"])
    _print_episodes(summary)
    _print_rest(summary)


def _print_fields(fields: dict[str, Any]) -> None:
    rows = [
        (
            path,
            tuple(field["shape"]),
            noted(field["dtype"], field.get("encoding", "")),
            f"{field['finals']:,}" if field["finals"] else "",
        )
        for path, field in fields.items()
    ]
    print_table("Fields", rows, ("path", "row shape", "type", "final values"), right=[3])
    columns = [
        (path, columns_text(Description(names=field.get("names"), units=field.get("units"))))
        for path, field in fields.items()
    ]
    print_table("Columns", [(path, text) for path, text in columns if text])


def _print_episodes(summary: dict[str, Any]) -> None:
    ends = summary["ends"]
    counts = [(ends["terminal"], "end in a terminal state"), (ends["timeout"], "end in a timeout")]
    counts += [(ends["causes"][cause], f"  {text}") for cause, text in _CAUSES.items()]
    counts += [(summary["episodes"] - ends["final_known"], "have no known final observation")]
    counts += [(summary["experts"], "are labelled expert")]
    print_table("Episodes", [(f"{count:,}", text) for count, text in counts if count], right=[0])

    spreads = {"length": "lengths", "return": "returns", "D4RL score": "normalized_scores"}
    rows = [
        (label, *map(number, summary[key].values()))
        for label, key in spreads.items()
        if summary[key]
    ]
    print_table("Per episode", rows, ("", "mean", "std", "min", "max"), right=range(1, 5))
    if histogram := summary["returns_histogram"]:
        edges, most = [number(edge) for edge in histogram["edges"]], max(histogram["counts"])
        bars = [
            (low, "to", high, f"{count:,}", _block() * math.ceil(count * _BAR_WIDTH / most))
            for low, high, count in zip(edges, edges[1:], histogram["counts"], strict=False)
        ]
        print_table("Returns", bars, right=[0, 2, 3])


def _print_rest(summary: dict[str, Any]) -> None:
    masks = [
        (mask, f"{sizes['episodes']:,}" if kind == "episodes" else "", f"{sizes['steps']:,}")
        for kind, named in summary["masks"].items()
        for mask, sizes in named.items()
    ]
    print_table("Masks", masks, ("name", "episodes", "steps"), right=[1, 2])
    extras = {"episode columns": summary["columns"], "metadata": summary["metadata"]}
    extras["tags"] = [f"{key}={value}" for key, value in summary["tags"].items()]
    print_table("Also", [(kind, listing(names, 20)) for kind, names in extras.items() if names])
    sources = [
        (
            source["name"],
            noted(source["format"], f"{source['fps']:g} fps" if source.get("fps") else ""),
            source["env_id"] or "",
            f"{source['episodes']:,}",
            len(source["skipped"]) or "",
        )
        for source in summary["sources"]
    ]
    print_table("Sources", sources, ("name", "format", "env", "episodes", "skipped"), right=[3, 4])
    print_table("History", _history(summary["history"], ""))


def _block() -> str:
    return "█" if console().encoding.startswith("utf") else "#"


def _history(entries: list[dict[str, Any]], indent: str) -> Iterator[tuple[str, str]]:
    for entry in entries:
        for index, history in enumerate(entry.get("inputs", ())):
            yield from _history(history, f"{indent}input {index}: ")
        options = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in entry["options"].items())
        yield indent + entry["stage"], " ".join(options)
