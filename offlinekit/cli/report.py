"""Write a self-contained web page that shows a dataset."""

from typing import Any

import click

import offlinekit
from offlinekit.base.messages import log
from offlinekit.cli.command import output_option, reading_flags, subcommand


@subcommand("report", writes=True, reading=reading_flags())
@click.argument("sources", nargs=-1, required=True, metavar="IN...")
@output_option
@click.option(
    "--episodes", metavar="LIST", help="Also show these over time, with video, as in 3,7."
)
def command(
    sources: tuple[str, ...], output: str, episodes: str | None, reading: dict[str, Any]
) -> None:
    """Write a self-contained web page that shows a dataset.

    It has the findings of `check`, returns and lengths by source and mask, each dimension's
    distribution, state coverage, sample frames and the history. Several inputs are shown together.

    Examples:
        offlinekit report mixture.hdf5 -o report.html
        offlinekit report demos.hdf5 -o report.html --episodes 3,7
        offlinekit report hopper-expert-v2 hopper-random-v2 -o report.html
    """
    offlinekit.report(sources, output, episodes=episodes, **reading)
    log.info(f"Wrote {output}.")
