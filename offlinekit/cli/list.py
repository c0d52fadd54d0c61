"""List the D4RL and Minari ids, and where the local ones are."""

import click

import offlinekit
from offlinekit.base.messages import log
from offlinekit.cli.command import json_option, subcommand
from offlinekit.cli.tables import print_table
from offlinekit.cli.terminal import print_json


@subcommand("list")
@click.argument("pattern", required=False)
@click.option("--local", is_flag=True, help="Only the datasets that are on this machine.")
@click.option("--remote", is_flag=True, help="Also ask Minari's server for its ids.")
@json_option
def command(pattern: str | None, local: bool, remote: bool, as_json: bool) -> None:
    """List the D4RL and Minari ids, and where the local ones are.

    PATTERN keeps the ids that hold this text, or match this glob.

    Examples:
        offlinekit list hopper
        offlinekit list 'antmaze-*-v2' --local
    """

    entries = offlinekit.list_datasets(pattern, local=local, remote=remote)
    if as_json:
        print_json(entries)
    elif entries:
        rows = [(entry["id"], entry["format"], entry["path"] or "") for entry in entries]
        print_table("", rows, ("id", "format", "local copy"))
    else:
        kind = "local dataset" if local else "dataset id"
        log.info(f"No {kind} matches {pattern!r}." if pattern else f"There is no {kind}.")
