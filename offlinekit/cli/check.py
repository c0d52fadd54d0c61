"""Look for damage, NaN, hidden resets, duplicates and more."""

from typing import Any

import click

import offlinekit
from offlinekit.base.messages import counted
from offlinekit.cli.command import flags_of, json_option, reading_flags, subcommand
from offlinekit.cli.terminal import plain, print_json


@subcommand("check", cluster=True, options=flags_of(offlinekit.check), reading=reading_flags())
@click.argument("source", metavar="IN")
@json_option
def command(source: str, as_json: bool, options: dict[str, Any], reading: dict[str, Any]) -> None:
    """Look for damage, NaN, hidden resets, duplicates and more.

    Errors are broken format rules, arrays that no longer match their digests, and NaN or infinity.
    Warnings are things that are legal but usually a mistake. The exit status is 1 on an error.

    Examples:
        offlinekit check hopper.hdf5
        offlinekit check ant.hdf5 --strict --ignore constant-column
    """
    result = offlinekit.check(source, **options, **reading)
    if as_json:
        print_json(result)
    else:
        _print(source, result)
    if not result["ok"]:
        raise SystemExit(1)


def _print(name: str, result: dict[str, Any]) -> None:
    for finding in result["findings"]:
        color = "red" if finding["severity"] == "error" else "yellow"
        label = click.style(f"{finding['severity']} [{finding['code']}]", fg=color, bold=True)
        click.echo(f"{label} {plain(finding['message'])}")
    totals = f"{counted(result['errors'], 'error')}, {counted(result['warnings'], 'warning')}"
    click.echo(f"{plain(name)}: {totals}.")
