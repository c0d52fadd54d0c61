"""Print a recipe that makes an output again."""

import click

import offlinekit
from offlinekit.cli.command import subcommand
from offlinekit.cli.terminal import print_whole


@subcommand("recipe")
@click.argument("output", metavar="FILE")
def command(output: str) -> None:
    """Print a recipe that makes an output again.

    FILE is a canonical file, an export or a statistics file. The recipe's inputs are parameters,
    with their names and digests. Comments at its top name whatever cannot be repeated.

    Examples:
        offlinekit recipe train.npz > paper.toml
        offlinekit run paper.toml --set input=data/expert.hdf5 -o again
    """
    print_whole(offlinekit.recipe(output))
