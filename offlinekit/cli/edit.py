from typing import TYPE_CHECKING, Any

import click

import offlinekit
from offlinekit.cli.reading import Read, reads
from offlinekit.cli.shared import given, subcommand
from offlinekit.cli.writing import writes

if TYPE_CHECKING:
    from offlinekit.core.dataset import Dataset


@subcommand("edit")
@click.argument("source", metavar="IN")
@click.option(
    "--slice",
    multiple=True,
    metavar="NAME=COLUMNS",
    help="Keep these columns, as in observations=0:27.",
)
@click.option(
    "--rot6d",
    multiple=True,
    metavar="NAME=A:B",
    help="Replace three Euler angles by the first two rows of their matrix.",
)
@click.option(
    "--euler",
    metavar="AXES",
    help="Their convention, as in SciPy. Default xyz: fixed axes, as DROID's.",
)
@click.option(
    "--join",
    multiple=True,
    metavar="NAME=A,B",
    help="Put fields or groups side by side, in place of them.",
)
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Rename a field or group.")
@click.option("--scale", multiple=True, metavar="NAME=K", help="Multiply by K.")
@click.option("--shift", multiple=True, metavar="NAME=B", help="Then add B.")
@click.option(
    "--clip", multiple=True, metavar="NAME=LOW:HIGH", help="Clip; one number C means -C:C."
)
@click.option(
    "--cast",
    multiple=True,
    metavar="NAME=DTYPE",
    help="Change the type. Values that do not fit are an error.",
)
@click.option("--keep", multiple=True, metavar="GLOB", help="Keep only these fields.")
@click.option("--drop", multiple=True, metavar="GLOB", help="Drop these fields.")
@writes
@reads(without=("keep", "drop"))
def command(source: str, read: Read, **options: Any) -> "Dataset":
    """Slice, join, rename, scale, clip, cast or drop fields.

    The edits apply in the order in which they are listed below.

    \b
    offlinekit edit ant.hdf5 -o out.hdf5 --slice observations=0:27 --clip actions=0.99999
    offlinekit edit maze.hdf5 -o out.hdf5 --join observations=observations,infos/goal
    offlinekit edit antmaze.hdf5 -o out.hdf5 --scale rewards=10 --shift rewards=-5
    """
    return offlinekit.edit(read(source), **given(options))
