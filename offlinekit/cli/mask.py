from typing import TYPE_CHECKING, Any

import click

import offlinekit
from offlinekit.cli.criteria import criteria
from offlinekit.cli.reading import Read, reads
from offlinekit.cli.shared import given, subcommand
from offlinekit.cli.writing import writes

if TYPE_CHECKING:
    from offlinekit.core.dataset import Dataset


@subcommand("mask")
@click.argument("source", metavar="IN")
@click.option("--name", metavar="NAME", help="Store what the criteria choose under this name.")
@click.option(
    "--split",
    multiple=True,
    metavar="NAME=SHARE",
    help="Or deal it out at random, in these shares.",
)
@click.option("--stratify", metavar="EXPR", help="Give each split its share of each value of EXPR.")
@click.option("--group-duplicates", is_flag=True, help="Keep identical episodes in one split.")
@criteria
@writes
@reads()
def command(source: str, read: Read, **options: Any) -> "Dataset":
    """Name a set of episodes or steps, or split the episodes.

    No row changes. The criteria are those of select.

    \b
    offlinekit mask hopper.hdf5 -o masked.hdf5 --name best --top 25
    offlinekit mask mixed.hdf5 -o split.hdf5 --split train=0.9 --split valid=0.1 --stratify expert
    """
    return offlinekit.mask(read(source), **given(options))
