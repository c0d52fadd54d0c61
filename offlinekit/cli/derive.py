from typing import TYPE_CHECKING, Any

import click

import offlinekit
from offlinekit.cli.reading import Read, reads
from offlinekit.cli.shared import given, subcommand
from offlinekit.cli.writing import writes

if TYPE_CHECKING:
    from offlinekit.core.dataset import Dataset


@subcommand("derive")
@click.argument("source", metavar="IN")
@click.option(
    "--attach",
    multiple=True,
    metavar="NAME=FILE.npy",
    help="Your own array: a field, or episodes/NAME for one value per episode.",
)
@click.option(
    "--time-limit",
    type=int,
    metavar="N",
    help="An episode that reaches N steps ends in a timeout, not a terminal.",
)
@click.option(
    "--success-reward", is_flag=True, help="rewards: 1 on the last step of a success, else 0."
)
@click.option("--delay-rewards", is_flag=True, help="rewards: the whole return on the last step.")
@click.option(
    "--returns-to-go", is_flag=True, help="returns_to_go[t] = rewards[t] + G * returns_to_go[t+1]."
)
@click.option("--discount", type=float, metavar="G", help="Of --returns-to-go. Default 1.")
@click.option(
    "--sample-weights",
    type=click.Choice(["return", "advantage"]),
    help="sample_weights: a softmax, over steps, of this figure scaled to 0-1.",
)
@click.option("--temperature", type=float, metavar="T", help="Of that softmax. Default 0.1.")
@click.option("--next-actions", is_flag=True, help="next_actions; an episode's last is repeated.")
@click.option(
    "--timesteps", is_flag=True, help="timesteps: the step's number in its source episode."
)
@click.option(
    "--segments", is_flag=True, help="episodes/segments: start, first close, next open, end."
)
@click.option(
    "--closed",
    metavar="EXPR",
    help="When the gripper is closed. Default: DROID's reading is over 0.5.",
)
@writes
@reads()
def command(source: str, read: Read, **options: Any) -> "Dataset":
    """Add fields that are computed within each episode.

    They are made in the order in which they are listed below.

    \b
    offlinekit derive hopper.hdf5 -o out.hdf5 --returns-to-go --discount 0.99 --timesteps
    offlinekit derive hopper.hdf5 -o out.hdf5 --attach rewards=learned.npy
    """
    return offlinekit.derive(read(source), **given(options))
