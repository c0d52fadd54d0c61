"""What every command has: the shared flags, and the way errors are reported."""

import errno
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from offlinekit import io
from offlinekit.base.messages import OfflinekitError, UsageError, counted, log
from offlinekit.base.options import parameters_of
from offlinekit.cli.flags import Flags, help_of
from offlinekit.cli.process import after_imports
from offlinekit.cli.terminal import print_json, say, talking
from offlinekit.dataset.dataset import Dataset
from offlinekit.formats import registry
from offlinekit.formats.canonical.shard_writer import resuming
from offlinekit.formats.format import ReadOptions

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
output_option = click.option("-o", "--output", required=True, metavar="OUT", help="Where to write.")

_READS = "It also takes the reading options, such as --from and --limit: see `convert --help`."


def flags_of(function: Callable[..., Any]) -> Flags:
    """Return the flags for a function's own options: not for the reading options that it takes."""
    return Flags(parameters_of(function).values()).without(parameters_of(ReadOptions))


def reading_flags(*, listed: bool = False) -> Flags:
    """Every command takes these, but only `convert` lists them."""
    return Flags(registry.reading_parameters().values(), hidden=not listed)


def subcommand(
    name: str, *, cluster: bool = False, documented: object = None, **groups: Flags
) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command of a function.

    Args:
        name: What the user types.
        cluster: Whether it takes `--scheduler`.
        documented: Whose docstring is its help. Default: the function's.
        groups: Sets of flags. Under each set's name the function gets a dict of the options that
            were typed. Where two sets have an option of one name, the first has the flag.
    """
    taken: dict[str, Any] = {}
    for group, flags in groups.items():
        groups[group] = flags.without(taken)
        taken |= groups[group].parameters

    def decorate(function: Callable[..., None]) -> click.Command:
        def run(
            quiet: bool, debug: bool, jobs: int | None, scheduler: str | None = None, **values: Any
        ) -> None:
            after_imports()
            before = click.get_current_context().find_root().params
            given = {group: flags.given(group, values) for group, flags in groups.items()}
            try:
                with talking(quiet or before["quiet"]), io.workers(jobs, scheduler):
                    function(**values, **given)
            except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
                raise
            except Exception as error:
                if debug or before["debug"]:
                    raise
                say(_message(error), "Error", "red")
                raise SystemExit(2 if isinstance(error, UsageError) else 1) from None

        own = click.command(name)(function).params
        options = [option for group, flags in groups.items() for option in flags.options(group)]
        parameters = [*own, *options, *_shared_options(cluster)]
        return click.Command(
            name,
            callback=run,
            params=[*parameters, *_ignored_options(parameters)],
            help=help_of(documented or function, taken),
            epilog=_READS if "reading" in groups and groups["reading"].hidden else None,
        )

    return decorate


def _shared_options(cluster: bool) -> list[click.Option]:
    scheduler = click.Option(
        ["--scheduler"],
        metavar="ADDRESS",
        help="Hand the work to this Dask scheduler, or to a `local` one.",
    )
    return [
        *([scheduler] if cluster else []),
        click.Option(
            ["--jobs"], type=click.IntRange(1), metavar="N", help="Cores to use. Default: all."
        ),
        click.Option(["-q", "--quiet"], is_flag=True, help="Show only warnings and errors."),
        click.Option(["--debug"], is_flag=True, help="Show the traceback of an error."),
    ]


def _ignored_options(parameters: Sequence[click.Parameter]) -> list[click.Option]:
    """So that one set of flags serves a whole Makefile, these pass where they have no effect."""
    flags = {flag for parameter in parameters for flag in parameter.opts}
    return [
        click.Option([flag], multiple=True, hidden=True, expose_value=False)
        for flag in ("--seed", "--tag")
        if flag not in flags
    ]


def _message(error: Exception) -> str:
    if isinstance(error, OfflinekitError):
        return error.message
    if isinstance(error, MemoryError):
        return "Out of memory. Try fewer --jobs, or leave out large fields with --drop."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        # Outputs report their own, so this is standard output. Python would try it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return f"Standard output cannot be written: {error.strerror}. Free some space."
    return (
        f"Unexpected {type(error).__name__}: {error}\n"
        "This is a fault in offlinekit, or in a plug-in. Run again with --debug, and report the "
        "traceback."
    )


def save(
    make: Callable[[], Dataset], output: str, saving: Mapping[str, Any], as_json: bool
) -> None:
    """Make a dataset and write it, as `convert` and every stage do."""
    given = parameters_of(io.save).bind(saving).given  # A mistake must not wait for a long scan.
    with resuming(*([output] if "resume" in given else [])):
        dataset = make()
        io.save(dataset, output, **saving)
    report_written(dataset, output, as_json)


def report_written(dataset: Dataset, output: str, as_json: bool) -> None:
    steps, episodes = dataset.steps, dataset.episodes
    log.info(f"Wrote {output}: {counted(steps, 'step')} in {counted(episodes, 'episode')}.")
    if as_json:
        print_json({"output": output, "steps": steps, "episodes": episodes})
