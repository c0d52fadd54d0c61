from typing import TYPE_CHECKING

import click

from offlinekit.cli.reading import Read, reads
from offlinekit.cli.shared import subcommand
from offlinekit.cli.writing import writes

if TYPE_CHECKING:
    from offlinekit.core.dataset import Dataset


@subcommand("convert", cluster=True)
@click.argument("sources", nargs=-1, required=True, metavar="IN...")
@writes
@reads(listed=True)
def command(sources: tuple[str, ...], read: Read) -> "Dataset":
    """Convert logs of any supported format to a canonical file.

    IN is a file, a folder or a dataset id; several are joined in order. The options that say how to
    read it, from --from to --allow-links, work on the other commands too.

    \b
    offlinekit convert hopper_medium-v2.hdf5 -o hopper.hdf5
    offlinekit convert D4RL/door/human-v2 -o door.hdf5 --drop infos
    offlinekit convert droid/ -o droid.hdf5 --image-size 128x128 --on-error skip
    """
    return read(sources)
