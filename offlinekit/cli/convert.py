"""Convert logs of any supported format to a canonical file."""

from typing import Any

import click

from offlinekit import io
from offlinekit.cli.command import (
    flags_of,
    json_option,
    output_option,
    reading_flags,
    save,
    subcommand,
)


@subcommand("convert", cluster=True, saving=flags_of(io.save), reading=reading_flags(listed=True))
@click.argument("sources", nargs=-1, required=True, metavar="IN...")
@output_option
@json_option
def command(
    sources: tuple[str, ...],
    output: str,
    as_json: bool,
    saving: dict[str, Any],
    reading: dict[str, Any],
) -> None:
    """Convert logs of any supported format to a canonical file.

    IN is a file, a folder or a dataset id; several are joined in order. The options from --from on
    are the reading options, which say how to read it. The other commands take them too.

    Examples:
        offlinekit convert hopper_medium-v2.hdf5 -o hopper.hdf5
        offlinekit convert D4RL/door/human-v2 -o door.hdf5 --drop infos
        offlinekit convert droid/ -o droid.hdf5 --image-size 128x128 --on-error skip
    """
    save(lambda: io.open(sources, **reading), output, saving, as_json)
