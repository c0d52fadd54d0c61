import click

import offlinekit
from offlinekit.cli.reading import Read, reads
from offlinekit.cli.shared import json_option, subcommand
from offlinekit.cli.writing import compression_option, output_option, report_written

TARGETS = ("dice", "d4rl", "minari", "robomimic", "ted")


@subcommand("export")
@click.argument("source", metavar="IN")
@output_option
@click.option("--to", type=click.Choice(TARGETS), required=True, help="The format to write.")
@click.option("--split-trajs", is_flag=True, help="ted: pad episodes to one length, with a mask.")
@click.option("--dataset-id", metavar="ID", help="minari: its id. Default: from the path of OUT.")
@compression_option
@json_option
@reads()
def command(
    source: str,
    read: Read,
    output: str,
    to: str,
    split_trajs: bool,
    dataset_id: str | None,
    compression: str,
    as_json: bool,
) -> None:
    """Write another tool's format, and say what that loses.

    dice is HDF5, or NumPy's format if OUT ends in .npz. minari and ted are folders.

    \b
    offlinekit export mixture.hdf5 -o train.npz --to dice
    offlinekit export door.hdf5 -o ~/.minari/datasets/mine/door-v0 --to minari
    """
    dataset = read(source)
    offlinekit.export(
        dataset,
        output,
        to=to,
        compression=compression,
        split_trajs=split_trajs,
        dataset_id=dataset_id,
    )
    report_written(dataset, output, as_json)
