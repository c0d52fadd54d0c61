"""Say what differs, where first, and by how much."""

from typing import Any

import click

import offlinekit
from offlinekit.base.messages import counted
from offlinekit.cli.command import flags_of, json_option, reading_flags, subcommand
from offlinekit.cli.terminal import plain, print_json


@subcommand("diff", trouble=2, options=flags_of(offlinekit.diff), reading=reading_flags())
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@json_option
def command(
    first: str, second: str, as_json: bool, options: dict[str, Any], reading: dict[str, Any]
) -> None:
    """Say what differs, where first, and by how much.

    Numbers agree when |a - b| <= atol + rtol * |b|, whatever their types. A dice export is compared
    with the other file array by array. --keep and --drop choose what to compare. The exit status is
    0 if they agree, 1 if anything differs, and 2 if they cannot be compared.

    Examples:
        offlinekit diff hopper_medium-v2.hdf5 hopper.hdf5
        offlinekit diff train.npz old_script.npz --atol 1e-4 --drop experts
    """
    result = offlinekit.diff(first, second, **options, **reading)
    if as_json:
        print_json(result)
    else:
        _print(first, second, result)
    if not result["same"]:
        raise SystemExit(1)


def _print(first: str, second: str, result: dict[str, Any]) -> None:
    for entry in result["differences"]:
        click.echo(f"{click.style(plain(entry['path']), bold=True)}: {plain(entry['message'])}")
    for note in result["notes"]:
        click.echo(click.style(f"Note: {plain(note)}", dim=True))
    compared = counted(result["compared"], "array")
    if result["same"]:
        largest = result["largest_tolerated"]
        verdict = f"agree in {compared}" + (f", to within {largest:.3g}" if largest else "")
    else:
        differing = {entry["path"] for entry in result["differences"]}
        verdict = f"differ in {len(differing):,} of {compared}"
    click.echo(plain(f"{first} and {second} {verdict}."))
