import sys
from typing import TYPE_CHECKING, Any

import click

import offlinekit
from offlinekit.cli.reading import Read, reads
from offlinekit.cli.shared import given, subcommand
from offlinekit.cli.writing import writes

if TYPE_CHECKING:
    from offlinekit.core.dataset import Dataset


@subcommand("normalize")
@click.argument("source", metavar="IN")
@click.option(
    "--field",
    multiple=True,
    metavar="NAME=METHOD",
    help="A field, group or glob. Default observations=standard.",
)
@click.option(
    "--stats", metavar="FILE", help="Use these statistics (- for standard input), not IN's own."
)
@click.option("--eps", type=float, metavar="E", help="Added to std. Default 0.")
@click.option(
    "--leave",
    multiple=True,
    metavar="NAME=COLUMNS",
    help="Leave these columns alone, as in actions=-1.",
)
@click.option(
    "--clip", type=float, metavar="C", help="Clip the normalized columns to between -C and C."
)
@click.option("--inverse", is_flag=True, help="Undo the normalization that IN records.")
@writes
@reads()
def command(source: str, read: Read, **options: Any) -> "Dataset":
    """Compute (x - offset) / scale on fields, and record how.

    \b
    standard      offset = mean, scale = std + eps
    min-max       min and max go to -0.999999 and 0.999999
    quantile      q01 and q99 go to -1 and 1
    return-range  offset = 0, scale = (max return - min return) / 1000
    none          exempts a field from an earlier group or glob

    A constant column gets scale 1. A group or glob skips images, bool and text.

    \b
    offlinekit normalize mixed.hdf5 -o normalized.hdf5 --eps 1e-3
    offlinekit normalize demo.hdf5 -o out.hdf5 --stats stats.json --field actions=min-max
    """
    if options["stats"] == "-":
        from offlinekit.statistics.stored import StoredStatistics
        from offlinekit.storage.files import decode_text, parse_json

        content = parse_json(decode_text(sys.stdin.buffer.read()), "standard input")
        options["stats"] = StoredStatistics(content, "standard input")
    return offlinekit.normalize(read(source), **given(options))
