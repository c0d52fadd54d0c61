"""Make an output again from its inputs, and compare."""

from typing import Any

import click

import offlinekit
from offlinekit.base.messages import counted
from offlinekit.cli.command import flags_of, json_option, subcommand
from offlinekit.cli.terminal import plain, print_json


@subcommand("verify", trouble=2, options=flags_of(offlinekit.verify))
@click.argument("output", metavar="FILE")
@json_option
def command(output: str, as_json: bool, options: dict[str, Any]) -> None:
    """Make an output again from its inputs, and compare.

    It finds the inputs by their digests, and runs what `offlinekit recipe FILE` prints, in a
    temporary folder. The exit status is 0 for the same arrays, 1 for different ones, and 2 if it
    cannot tell. It imports and downloads nothing unasked.

    Examples:
        offlinekit verify theirs.npz --inputs ~/data
    """
    result = offlinekit.verify(output, **options)
    if as_json:
        print_json(result)
    else:
        for entry in result["differences"]:
            click.echo(plain(f"{entry['path']}: {entry['message']}"))
        verdict = "is what" if result["same"] else "differs from what"
        compared = counted(result["compared"], "array")
        click.echo(plain(f"{output} {verdict} its recipe makes ({compared} compared)."))
    if not result["same"]:
        raise SystemExit(1)
