"""Show the fields, episodes, returns, masks and history."""

import csv
import io
import json
import math
import shlex
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import click

import offlinekit
from offlinekit.base.messages import Setting, UsageError, counted, listing
from offlinekit.checks.finding import columns_text, noted
from offlinekit.cli.command import json_option, reading_flags, subcommand
from offlinekit.cli.tables import console, heading, number, print_table
from offlinekit.cli.terminal import plain, print_json
from offlinekit.fields.meaning import Meaning
from offlinekit.formats.streams.survey import UnchosenError
from offlinekit.inspection.info import STREAM_HEADINGS, meaning_text, stream_rows

_CAUSES = {
    "unflagged": "at an unflagged tail",
    "jump": "at a state jump",
    "step_limit": "at the step limit",
    "cut": "cut by a stage",
}
_BAR_WIDTH = 30
_MOST_TASKS, _MOST_INFOS = 10, 12
_NUMBERS = ("episode", "length", "return")


@subcommand("info", reading=reading_flags())
@click.argument("source", metavar="IN")
@click.option("--episodes", is_flag=True, help="List the episodes, with what check finds in each.")
@click.option("--csv", "as_csv", is_flag=True, help="With --episodes: print CSV.")
@json_option
def command(
    source: str, episodes: bool, as_csv: bool, as_json: bool, reading: dict[str, Any]
) -> None:
    """Show the fields, episodes, returns, masks and history.

    Examples:
        offlinekit info hopper.hdf5
        offlinekit info hopper.hdf5 --json | jq .returns.mean
        offlinekit info demos.hdf5 --episodes --csv > episodes.csv
    """
    if as_csv and (as_json or not episodes):
        raise UsageError("--csv goes with --episodes, and in place of --json.")
    try:
        dataset = offlinekit.open(source, **reading)
    except UnchosenError as unchosen:
        if episodes:
            raise
        _print_streams(source, unchosen, as_json=as_json)
        return
    result = offlinekit.info(dataset, episodes=True) if episodes else offlinekit.info(dataset)
    if as_json:
        print_json(result)
    elif isinstance(result, dict):
        _print(source, result)
    elif as_csv:
        _print_csv(result)
    else:
        _print_rows(result)


def _print_streams(source: str, unchosen: UnchosenError, *, as_json: bool) -> None:
    """Streams make no dataset until fields are chosen of them, so this lists what there is."""
    if as_json:
        print_json({"streams": unchosen.streams, "map": unchosen.suggested})
        return
    for line in unchosen.table:
        click.echo(plain(line))
    mapping = Setting("map", unchosen.suggested or {"observations": "STREAM"})
    click.echo(plain(f"Try: offlinekit convert {shlex.quote(source)} -o demos.hdf5 {mapping}"))


def _print_rows(rows: list[dict[str, Any]]) -> None:
    """Columns in which no episode has anything are left out."""
    columns = []
    for key in rows[0]:
        texts = [_cell(row[key]) for row in rows]
        if any(texts) or key == "findings":
            width = max(len(key), *map(len, texts))
            aligned = str.rjust if key in _NUMBERS else str.ljust
            columns.append([aligned(text, width) for text in (key, *texts)])
    # Not `print_table`, which takes minutes for the episodes of a large dataset.
    for cells in zip(*columns, strict=True):
        click.echo("  ".join(cells).rstrip())


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return number(value)
    return plain(" ".join(value) if isinstance(value, list) else value or "")


def _print_csv(rows: list[dict[str, Any]]) -> None:
    def cell(value: Any) -> Any:
        if not isinstance(value, str | list):
            return value
        # A spreadsheet would run text that starts like a formula.
        text = _cell(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(map(cell, row.values()) for row in rows)
    click.echo(text.getvalue(), nl=False)


def _print(name: str, summary: dict[str, Any]) -> None:
    size = f"{counted(summary['steps'], 'step')} in {counted(summary['episodes'], 'episode')}"
    if summary["independent"]:
        size = counted(summary["steps"], "step") + ", with independent transitions"
    success = summary["success"]
    if success:
        size += f"; {success['episodes']:,} of {success['known']:,} succeed"
    heading(name, f": {size}")
    tasks = [(f"{count:,}", task) for task, count in islice(summary["tasks"].items(), _MOST_TASKS)]
    others = len(summary["tasks"]) - len(tasks)
    if others:
        tasks.append(("", f"and {others:,} more"))
    print_table("Tasks", tasks, right=[0])
    _print_fields(summary["fields"])
    if not summary["independent"]:
        _print_episodes(summary)
    _print_rest(summary)


def _print_fields(fields: dict[str, Any]) -> None:
    """Many infos are folded into their groups, of which `--json` lists the members."""
    infos = [path for path in fields if path.startswith("infos/")]
    nested = [path for path in infos if path.count("/") > 1] if len(infos) > _MOST_INFOS else []
    folded = Counter("/".join(path.split("/")[:2]) for path in nested)
    hidden = set(nested)
    fields = {path: field for path, field in fields.items() if path not in hidden}
    rows: list[tuple[object, ...]] = [
        (
            path,
            tuple(field["shape"]),
            noted(field["dtype"], field.get("encoding", "")),
            f"{field['finals']:,}" if field["finals"] else "",
        )
        for path, field in fields.items()
    ]
    rows += [(f"{group}/*", "", counted(count, "field"), "") for group, count in folded.items()]
    print_table("Fields", rows, ("path", "row shape", "type", "final values"), right=[3])
    columns, meanings = [], []
    for path, field in fields.items():
        meaning = Meaning.from_json(field)
        columns.append((path, columns_text(meaning)))
        facts = [meaning_text(meaning), "partly padding" if field.get("padded") else ""]
        meanings.append((path, "; ".join(filter(None, facts))))
    print_table("Columns", [(path, text) for path, text in columns if text])
    print_table("Meaning", [(path, text) for path, text in meanings if text])


def _print_episodes(summary: dict[str, Any]) -> None:
    ends = summary["ends"]
    counts = [(ends["terminal"], "end in a terminal state"), (ends["timeout"], "end in a timeout")]
    counts += [(ends["causes"][cause], f"  {text}") for cause, text in _CAUSES.items()]
    counts += [(summary["episodes"] - ends["final_known"], "have no known final observation")]
    counts += [(summary["over_limit"], "are longer than their source's stated step limit")]
    counts += [(summary["experts"], "are labelled expert")]
    print_table("Episodes", [(f"{count:,}", text) for count, text in counts if count], right=[0])

    spreads = {"length": "lengths", "return": "returns", "D4RL score": "normalized_scores"}
    rows = [
        (label, *map(number, summary[key].values()))
        for label, key in spreads.items()
        if summary[key]
    ]
    print_table("Per episode", rows, ("", "mean", "std", "min", "max"), right=range(1, 5))
    histogram = summary["returns_histogram"]
    if histogram:
        edges, most = [number(edge) for edge in histogram["edges"]], max(histogram["counts"])
        bars = [
            (low, "to", high, f"{count:,}", _block() * math.ceil(count * _BAR_WIDTH / most))
            for low, high, count in zip(edges, edges[1:], histogram["counts"], strict=False)
        ]
        print_table("Returns", bars, right=[0, 2, 3])


def _print_rest(summary: dict[str, Any]) -> None:
    masks = []
    for mask, sizes in summary["masks"]["episodes"].items():
        masks.append((mask, f"{sizes['episodes']:,}", f"{sizes['steps']:,}"))
    for mask, sizes in summary["masks"]["steps"].items():
        masks.append((mask, "", f"{sizes['steps']:,}"))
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
    print_table("Streams", stream_rows(summary["sources"]), STREAM_HEADINGS, right=range(3, 9))
    print_table("History", _history(summary["history"], ""))


def _block() -> str:
    return "█" if console().encoding.startswith("utf") else "#"


def _history(entries: list[dict[str, Any]], indent: str) -> Iterator[tuple[str, str]]:
    for entry in entries:
        for index, history in enumerate(entry.get("inputs", ())):
            yield from _history(history, f"{indent}input {index}: ")
        options = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in entry["options"].items())
        yield indent + entry["stage"], " ".join(options)
