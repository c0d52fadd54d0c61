"""Write another tool's format, and say what that loses."""

from typing import Any

import click

from offlinekit import io
from offlinekit.base.messages import log
from offlinekit.cli.command import json_option, output_option, reading_flags, subcommand
from offlinekit.cli.flags import Flags
from offlinekit.cli.terminal import print_json
from offlinekit.formats import registry


@subcommand(
    "export",
    cluster=True,
    options=Flags(registry.export_parameters().values()),
    reading=reading_flags(),
)
@click.argument("source", metavar="IN")
@output_option
@json_option
def command(
    source: str, output: str, as_json: bool, options: dict[str, Any], reading: dict[str, Any]
) -> None:
    """Write another tool's format, and say what that loses.

    dice is HDF5, or NumPy's format if OUT ends in .npz. minari and ted are folders.

    Examples:
        offlinekit export mixture.hdf5 -o train.npz --to dice
        offlinekit export door.hdf5 -o ~/.minari/datasets/mine/door-v0 --to minari
    """
    registry.writer_options(options)  # A mistake in these must not wait for a long scan.
    dataset = io.open(source, **reading)
    io.export(dataset, output, **options)
    log.info(f"Wrote {output}.")
    if as_json:
        print_json({"output": output, "steps": dataset.steps, "episodes": dataset.episodes})
