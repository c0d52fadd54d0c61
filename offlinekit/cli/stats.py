"""Compute each column's mean, std, range and quantiles."""

from collections.abc import Iterator
from typing import Any

import click
import numpy as np

import offlinekit
from offlinekit import io
from offlinekit.base.messages import Setting, UsageError, counted, log
from offlinekit.base.options import parameters_of
from offlinekit.base.types import Json
from offlinekit.cli.command import flags_of, json_option, reading_flags, subcommand, tag_flag
from offlinekit.cli.tables import heading, number, print_table
from offlinekit.cli.terminal import print_json
from offlinekit.fields.meaning import Meaning
from offlinekit.measure.columns import CONSTANT_STD

_FIGURES = ("mean", "std", "min", "max", "q01", "q99")
_MOST_COLUMNS = 128


@subcommand(
    "stats",
    cluster=True,
    writes=True,
    options=flags_of(offlinekit.stats).without(["output"]),
    reading=reading_flags(),
    saving=tag_flag(),
)
@click.argument("sources", nargs=-1, required=True, metavar="IN...")
@click.option(
    "-o", "--output", metavar="FILE", help="Write the figures here as JSON; - for standard output."
)
@json_option
def command(
    sources: tuple[str, ...],
    output: str | None,
    as_json: bool,
    options: dict[str, Any],
    reading: dict[str, Any],
    saving: dict[str, Any],
) -> None:
    """Compute each column's mean, std, range and quantiles.

    Several inputs are pooled, each with its training side. Sums are in float64, std has ddof 0, and
    NaN and infinity are counted and left out.

    Examples:
        offlinekit stats mixed.hdf5 --mask train -o stats.json
        offlinekit stats a.hdf5 b.hdf5 --json | offlinekit normalize a.hdf5 --stats - -o out.hdf5
    """
    file = None if output == "-" else output
    tags = parameters_of(io.save).bind(saving).given.get("tags", {})
    if tags and options.get("layout", "offlinekit") != "offlinekit":
        raise UsageError(
            f"The {options['layout']} layout has no place for " + Setting("tags") + "."
        )
    datasets = [io.tagged(offlinekit.open(path, **reading), tags) for path in sources]
    figures = offlinekit.stats(datasets, output=file, **options)
    if file:
        log.info(f"Wrote {file}.")
    if as_json or output == "-" or not (file or "fields" in figures):
        print_json(figures)
    elif not file:
        _print(", ".join(sources), figures)


def _print(name: str, figures: dict[str, Any]) -> None:
    heading(
        name, f": {counted(figures['steps'], 'step')} in {counted(figures['episodes'], 'episode')}"
    )
    rows: list[tuple[object, ...]] = []
    for path, field in figures["fields"].items():
        rows += _rows(path, field, figures["describes"][path])
    print_table("Fields", rows, ("path", "column", *_FIGURES, ""), right=range(1, 8))
    spreads = [
        (key, *map(number, figures[key].values())) for key in ("returns", "lengths") if figures[key]
    ]
    print_table("Per episode", spreads, ("", *_FIGURES[:4]), right=range(1, 5))


def _rows(path: str, field: Json, described: Json) -> Iterator[tuple[object, ...]]:
    flat = {name: np.array(values, object).ravel() for name, values in field.items()}
    count = len(flat["mean"])
    description = Meaning(names=described.get("names"), units=described.get("units"))
    # Names are of the last axis, and the figures of a matrix or an image are not one for each.
    is_vector = np.ndim(field["mean"]) == 1 and not description.misfit((count,), np.dtype(float))
    for column in range(min(count, _MOST_COLUMNS)):
        label = str(column)
        if is_vector:
            name, unit = description.name_of(column), description.unit_of(column)
            label = " ".join(filter(None, [name or label, unit and f"({unit})"]))
        notes = [f"{flat[kind][column]:,} {kind}" for kind in ("nan", "inf") if flat[kind][column]]
        if flat["count"][column] and (flat["std"][column] or 0) < CONSTANT_STD:
            notes.append("constant")
        if "quantile_stride" in field:
            notes.append("sampled quantiles")
        values = (number(flat[name][column]) for name in _FIGURES)
        yield "" if column else path, label, *values, ", ".join(notes)
    if count > _MOST_COLUMNS:
        yield "", "...", *[""] * len(_FIGURES), f"{count - _MOST_COLUMNS:,} more: see --json"
