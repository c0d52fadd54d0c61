from functools import partial
from typing import Any

import click

import offlinekit
from offlinekit.cli.reading import reads
from offlinekit.cli.shared import subcommand
from offlinekit.cli.writing import output_option


@subcommand("report")
@click.argument("sources", nargs=-1, required=True, metavar="IN...")
@output_option
@reads()
def command(sources: tuple[str, ...], read: "partial[Any]", output: str) -> None:
    """Write a self-contained web page that shows a dataset.

    It has the findings of `check`, returns and lengths by source and mask, each dimension's
    distribution, state coverage, sample frames and the history. Several inputs are shown together.

    \b
    offlinekit report mixture.hdf5 -o report.html
    offlinekit report hopper-expert-v2 hopper-random-v2 -o report.html
    """
    from offlinekit.core.feedback import log

    offlinekit.report(sources, output, **read.keywords)
    log.info(f"Wrote {output}.")
