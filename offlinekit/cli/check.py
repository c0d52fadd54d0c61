from functools import partial
from typing import Any

import click

import offlinekit
from offlinekit.cli.reading import reads
from offlinekit.cli.shared import json_option, subcommand


@subcommand("check", cluster=True)
@click.argument("source", metavar="IN")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--ignore", multiple=True, metavar="CODE", help="Leave out findings with this code.")
@json_option
@reads()
def command(
    source: str, read: "partial[Any]", strict: bool, ignore: tuple[str, ...], as_json: bool
) -> None:
    """Look for damage, NaN, hidden resets, duplicates and more.

    Errors are broken format rules, arrays that no longer match their digests, and NaN or infinity.
    Warnings are things that are legal but usually a mistake. The exit status is 1 on an error.

    \b
    offlinekit check hopper.hdf5
    offlinekit check ant.hdf5 --strict --ignore constant-column
    """
    from offlinekit.cli.terminal import print_json

    result = offlinekit.check(source, strict=strict, ignore=ignore, **read.keywords)
    if as_json:
        print_json(result)
    else:
        _print(source, result)
    if not result["ok"]:
        raise SystemExit(1)


def _print(name: str, result: dict[str, Any]) -> None:
    from offlinekit.cli.terminal import plain
    from offlinekit.core.errors import counted

    for finding in result["findings"]:
        color = "red" if finding["severity"] == "error" else "yellow"
        label = click.style(f"{finding['severity']} [{finding['code']}]", fg=color, bold=True)
        click.echo(f"{label} {plain(finding['message'])}")
    totals = f"{counted(result['errors'], 'error')}, {counted(result['warnings'], 'warning')}"
    click.echo(f"{plain(name)}: {totals}.")
