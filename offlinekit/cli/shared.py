"""What every command has: the shared options, and the way errors are reported.

Command modules import nothing heavy at the top, so that `--help` needs only click.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import click

import offlinekit

Callback: TypeAlias = Callable[..., Any]
Decorator: TypeAlias = Callable[[Callback], Callback]


def stacked(*decorators: Decorator) -> Decorator:
    """Return one decorator that applies these, listed as they would be above a function."""
    return lambda callback: functools.reduce(lambda f, add: add(f), reversed(decorators), callback)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Leave out the options that the user did, so that the library's defaults are the only ones."""
    unset: tuple[Any, ...] = (None, (), [], {})
    return {name: v for name, v in options.items() if v is not False and v not in unset}


class Pair(click.ParamType):  # type: ignore[type-arg]  # Older clicks take no type argument.
    name = "KEY=VALUE"

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[str, str]:
        key, equals, rest = str(value).partition("=")
        if not equals or not key.strip():
            self.fail(f"{value!r} is not of the form {param.metavar or self.name}.", param, ctx)
        return key.strip(), rest.strip()


def pairs_option(*names: str, metavar: str, help: str, hidden: bool = False) -> Decorator:
    """A repeatable `KEY=VALUE` option, which arrives as a dict in the order given."""

    def as_dict(ctx: click.Context, param: click.Parameter, pairs: Any) -> dict[str, str]:
        keys = [key for key, _ in pairs]
        for key in (key for key in keys if keys.count(key) > 1):
            raise click.BadParameter(f"{key!r} is given twice.", ctx, param)
        return dict(pairs)

    return click.option(
        *names,
        type=Pair(),
        multiple=True,
        callback=as_dict,
        metavar=metavar,
        help=help,
        hidden=hidden,
    )


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
seed_option = click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Seed of random draws. Default 0.",
)


def subcommand(name: str, *, cluster: bool = False) -> Callable[[Callback], click.Command]:
    """Make a command of a function. With `cluster`, it takes `--scheduler` too."""

    def decorate(callback: Callback) -> click.Command:
        @functools.wraps(callback)
        def run(
            quiet: bool, debug: bool, jobs: int | None, scheduler: str | None = None, **options: Any
        ) -> None:
            before = click.get_current_context().find_root().params
            work = functools.partial(callback, **options)
            _run(work, quiet or before["quiet"], debug or before["debug"], jobs, scheduler)

        command = click.command(name)(run)
        if cluster:
            command.params.append(
                click.Option(
                    ["--scheduler"],
                    metavar="ADDRESS",
                    help="Hand the work to this Dask scheduler, or to a `local` one.",
                )
            )
        command.params += [
            click.Option(
                ["--jobs"], type=click.IntRange(1), metavar="N", help="Cores to use. Default: all."
            ),
            click.Option(["-q", "--quiet"], is_flag=True, help="Show only warnings and errors."),
            click.Option(["--debug"], is_flag=True, help="Show the traceback of an error."),
        ]
        # So that one set of flags serves a whole Makefile, these pass where they have no effect.
        flags = {flag for parameter in command.params for flag in parameter.opts}
        for flag in sorted({"--seed", "--tag"} - flags):
            command.params.append(
                click.Option([flag], multiple=True, hidden=True, expose_value=False)
            )
        return command

    return decorate


def _run(
    work: Callable[[], None], quiet: bool, debug: bool, jobs: int | None, scheduler: str | None
) -> None:
    from offlinekit.cli.terminal import say, talking

    try:
        with talking(quiet), offlinekit.workers(jobs, scheduler):
            work()
    except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
        raise
    except Exception as error:
        if debug:
            raise
        say(_message(error), "Error", "red")
        raise SystemExit(2 if isinstance(error, offlinekit.UsageError) else 1) from None


def _message(error: Exception) -> str:
    if isinstance(error, offlinekit.OfflinekitError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Try fewer --jobs, or leave out large fields with --drop."
    return (
        f"Unexpected {type(error).__name__}: {error}\n"
        "This is a fault in offlinekit. Run again with --debug, and report the traceback."
    )
