from typing import TYPE_CHECKING, Any

import click

import offlinekit
from offlinekit.cli.criteria import criteria
from offlinekit.cli.reading import Read, reads
from offlinekit.cli.shared import given, subcommand
from offlinekit.cli.writing import writes

if TYPE_CHECKING:
    from offlinekit.core.dataset import Dataset


@subcommand("select")
@click.argument("source", metavar="IN")
@criteria
@writes
@reads()
def command(source: str, read: Read, **options: Any) -> "Dataset":
    """Keep some episodes, or some steps.

    Each criterion acts within what the ones above it left. Each run of kept steps becomes an
    episode. EXPR may use return, discounted_return, length, terminated, max_reward, min_reward and
    any episode column; for steps, any field and step too.

    \b
    offlinekit select hopper.hdf5 -o best.hdf5 --top 10%
    offlinekit select hopper.hdf5 -o long.hdf5 --where 'return > 100 and length >= 50'
    offlinekit select droid.hdf5 -o moving.hdf5 --where success --drop-idle
    """
    return offlinekit.select(read(source), **given(options))
