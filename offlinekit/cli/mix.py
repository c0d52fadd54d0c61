from typing import TYPE_CHECKING, Any

import click

import offlinekit
from offlinekit.cli.reading import Read, reads
from offlinekit.cli.shared import given, seed_option, subcommand
from offlinekit.cli.writing import writes

if TYPE_CHECKING:
    from offlinekit.core.dataset import Dataset


@subcommand("mix")
@click.argument("sources", nargs=-1, metavar="[IN]...")
@click.option("--expert", multiple=True, metavar="IN", help="An input to label as expert.")
@click.option("--offline", multiple=True, metavar="IN", help="An input to label as not expert.")
@click.option(
    "--expert-episodes", type=int, metavar="N", help="Take the first N of each expert input."
)
@click.option(
    "--offline-episodes", type=int, metavar="N", help="Take the first N of each offline input."
)
@click.option(
    "--expert-ratio",
    type=float,
    metavar="R",
    help="Draw episodes so that this share of steps is expert.",
)
@click.option(
    "--steps", type=int, metavar="N", help="With it: draw whole episodes until there are N steps."
)
@click.option("--replace", is_flag=True, help="With it: let episodes be drawn more than once.")
@click.option(
    "--weight",
    multiple=True,
    type=float,
    metavar="W",
    help="One per input: the sampling weight of its steps.",
)
@click.option("--balance", is_flag=True, help="Divide each input's weight by its number of steps.")
@click.option(
    "--label", multiple=True, metavar="L", help="One per input: a label for its episodes."
)
@seed_option
@writes
@reads()
def command(
    sources: tuple[str, ...],
    expert: tuple[str, ...],
    offline: tuple[str, ...],
    read: Read,
    **options: Any,
) -> "Dataset":
    """Join datasets, with labels and weights. Experts come first.

    A field that only some inputs have is left out, with a warning.

    \b
    offlinekit mix --expert e.hdf5 --offline r.hdf5 --expert-episodes 200 -o mixed.hdf5
    offlinekit mix --expert e.hdf5 --offline r.hdf5 --expert-ratio 0.1 --steps 1000000 -o mixed.hdf5
    offlinekit mix sim.hdf5 real.hdf5 --label sim --label real --balance -o mixed.hdf5
    """
    plain, experts, others = (
        [read(path) for path in group] for group in (sources, expert, offline)
    )
    return offlinekit.mix(*plain, expert=experts, offline=others, **given(options))
