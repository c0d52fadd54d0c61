"""Wires the commands together."""

import gc
import io
import sys
from importlib import import_module

import click

from offlinekit.cli.signals import exit_cleanly_on_signals
from offlinekit.cli.tuning import tune_process
from offlinekit.core.errors import suggestion
from offlinekit.core.version import __version__

# Each is `command` in the module of that name. They are in the order that help lists them.
COMMANDS: tuple[str, ...] = (
    "convert",
    "list",
    "info",
    "stats",
    "select",
    "mask",
    "mix",
    "edit",
    "derive",
)
COMMANDS += ("normalize", "absorb", "export", "run", "check", "diff", "report")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"offlinekit.cli.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. {suggestion(args[0], COMMANDS)}")
        return super().resolve_command(ctx, args)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="offlinekit")
@click.option("--debug", is_flag=True, hidden=True)
@click.option("-q", "--quiet", is_flag=True, hidden=True)
def cli(debug: bool, quiet: bool) -> None:
    """Prepare data for offline reinforcement learning and imitation learning.

    Every command reads every supported format, and writes its output whole or not at all.

    \b
    offlinekit convert hopper-medium-v2 -o hopper.hdf5
    offlinekit info hopper.hdf5
    """


def main() -> None:
    exit_cleanly_on_signals()
    tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        cli(prog_name="offlinekit")
    finally:
        gc.freeze()  # Spares the interpreter a last search for cycles.
