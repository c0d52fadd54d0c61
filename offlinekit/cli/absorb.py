from typing import TYPE_CHECKING, Any

import click

import offlinekit
from offlinekit.cli.reading import Read, reads
from offlinekit.cli.shared import given, subcommand
from offlinekit.cli.writing import writes

if TYPE_CHECKING:
    from offlinekit.core.dataset import Dataset


@subcommand("absorb")
@click.argument("source", metavar="IN")
@click.option(
    "--style",
    type=click.Choice(["smodice", "valuedice", "dac", "indicator"]),
    help="Default smodice.",
)
@click.option(
    "--inner-terminals",
    type=click.Choice(["stop", "ignore"]),
    help="At a terminal inside an episode: end it there, or go on. Default: refuse.",
)
@writes
@reads()
def command(source: str, read: Read, **options: Any) -> "Dataset":
    """Add absorbing states. This stage comes last.

    Observations gain a last column of zeros. An episode that ends in a terminal goes on to the
    absorbing state (all zeros, with a 1 in that column) and gains one self-loop there.

    \b
    style      terminals on the entering row, the loop   the loop's action
    smodice    1, 1                                      copied
    valuedice  0, 1                                      zero
    dac        1, 0                                      zero
    indicator  adds the column only

    \b
    offlinekit absorb normalized.hdf5 -o absorbed.hdf5 --style valuedice
    """
    return offlinekit.absorb(read(source), **given(options))
