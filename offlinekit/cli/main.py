"""Wires the commands together. `offlinekit --help` imports none of them, and so starts quickly."""

import gc
import io
import os
import sys
from importlib import import_module

import click

from offlinekit import _UNSUPPORTED_SYSTEM
from offlinekit.base import plugins
from offlinekit.base.version import __version__
from offlinekit.cli.process import exit_cleanly_on_signals, tune_process
from offlinekit.stages import registry as stages

# These are made of operations, as the stages are. Any other is `command` in the module of its name.
_SUMMARIES = {
    "convert": "Convert logs of any supported format to a canonical file.",
    "export": "Write another tool's format, and say what that loses.",
}
# What other tools call these commands.
_OTHER_NAMES = {
    "split": "To split the episodes, use: offlinekit mask IN --split train=0.9 --split valid=0.1",
    "merge": "To join datasets, use: offlinekit mix A B",
    "filter": "To keep some episodes, use: offlinekit select IN --where 'return > 100'",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*stages.WRITING_COMMANDS, *stages.names(), *stages.LOOKING_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        from offlinekit.cli.terminal import talking

        with talking(quiet=True):  # For the warning about a broken plug-in.
            if cmd_name in stages.OTHER_COMMANDS and cmd_name not in _SUMMARIES:
                command: click.Command = import_module(f"offlinekit.cli.{cmd_name}").command
                return command
            from offlinekit.cli.operations import command_named

            return command_named(cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0]
        command = self.get_command(ctx, name)
        if command:
            return name, command, args[1:]
        if not name.startswith("-") and not ctx.resilient_parsing:
            from offlinekit.base.messages import suggestion

            if name in _OTHER_NAMES:
                advice = f"{_OTHER_NAMES[name]} -o OUT"
            else:
                advice = suggestion(name, self.list_commands(ctx))
            ctx.fail(f"No such command {name!r}. {advice}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = {
            "Read and write": {name: _summary("cli", name) for name in stages.WRITING_COMMANDS},
            "Stages": {name: _summary("stages", name) for name in stages.BUILT_IN},
            "Stages of plug-ins": _plug_in_summaries(),
            "Look": {name: _summary("cli", name) for name in stages.LOOKING_COMMANDS},
        }
        width = max(map(len, self.list_commands(ctx)))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl([(name.ljust(width), text) for name, text in rows.items()])


def _summary(folder: str, name: str) -> str:
    """Return the first line of a module's docstring, without importing it."""
    if name in _SUMMARIES:
        return _SUMMARIES[name]
    package = os.path.dirname(os.path.dirname(__file__))
    with open(os.path.join(package, folder, f"{name}.py"), encoding="utf-8") as module:
        return module.readline().strip('"\n')


def _plug_in_summaries() -> dict[str, str]:
    if not plugins.is_any_installed():
        return {}
    from offlinekit.cli.terminal import talking

    with talking(quiet=True):
        found = stages.plug_ins()
    return {name: (each.documented.__doc__ or "").split("\n")[0] for name, each in found.items()}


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
    offlinekit select hopper.hdf5 --top 10% -o - | offlinekit export - -o best.npz
    """


def main() -> None:
    if _UNSUPPORTED_SYSTEM:
        sys.exit(_UNSUPPORTED_SYSTEM)
    exit_cleanly_on_signals()
    tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        cli(prog_name="offlinekit")
    finally:
        gc.freeze()  # Spares the interpreter a last search for cycles.
