from functools import partial
from typing import Any

import click

import offlinekit
from offlinekit.cli.reading import reads
from offlinekit.cli.shared import json_option, subcommand

_tolerance = partial(click.option, type=click.FloatRange(0), default=0.0, metavar="X")


@subcommand("diff")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@_tolerance("--atol", help="Absolute tolerance. Default 0.")
@_tolerance("--rtol", help="Tolerance relative to B. Default 0.")
@click.option("--arrays", is_flag=True, help="Compare the stored arrays, and find no episodes.")
@json_option
@reads()
def command(
    first: str,
    second: str,
    read: "partial[Any]",
    atol: float,
    rtol: float,
    arrays: bool,
    as_json: bool,
) -> None:
    """Say what differs, where first, and by how much.

    Numbers agree when |a - b| <= atol + rtol * |b|, whatever their types. A dice export is compared
    with the other file array by array. --keep and --drop choose what to compare. The exit status is
    1 if anything differs.

    \b
    offlinekit diff hopper_medium-v2.hdf5 hopper.hdf5
    offlinekit diff train.npz old_script.npz --atol 1e-4 --drop experts
    """
    from offlinekit.cli.terminal import print_json

    result = offlinekit.diff(first, second, atol=atol, rtol=rtol, arrays=arrays, **read.keywords)
    if as_json:
        print_json(result)
    else:
        _print(first, second, result)
    if not result["same"]:
        raise SystemExit(1)


def _print(first: str, second: str, result: dict[str, Any]) -> None:
    from offlinekit.cli.terminal import plain
    from offlinekit.core.errors import counted

    for entry in result["differences"]:
        click.echo(f"{click.style(plain(entry['path']), bold=True)}: {plain(entry['message'])}")
    for note in result["notes"]:
        click.echo(click.style(f"Note: {plain(note)}", dim=True))
    compared = counted(result["compared"], "array")
    if result["same"]:
        largest = result["largest_tolerated"]
        verdict = f"agree in {compared}" + (f", to within {largest:.3g}" if largest else "")
    else:
        verdict = (
            f"differ in {len({entry['path'] for entry in result['differences']}):,} of {compared}"
        )
    click.echo(plain(f"{first} and {second} {verdict}."))
