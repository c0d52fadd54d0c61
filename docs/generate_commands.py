"""Prints docs/commands.md from the commands' own help. Run it with `make docs`."""

import click

from offlinekit.cli.main import cli

INTRODUCTION = """\
# Commands

This page is generated from `--help` by `make docs`.

`IN` is a file or folder of any supported format, recognised by its content, or a dataset id.
Results go to standard output; notes, warnings and progress go to standard error. The exit status is
0 when done, 1 for bad data or a failed check, and 2 for bad usage. `--seed` and `--tag` are
accepted by every command, and ignored by those that draw nothing or write no manifest.
"""


def reference():
    root = click.Context(cli, info_name="offlinekit", terminal_width=100, **cli.context_settings)
    sections = [INTRODUCTION]
    for name in cli.list_commands(root):
        command = cli.get_command(root, name)
        text = command.get_help(click.Context(command, root, name))
        sections.append(f"## {name}\n\n```text\n{text}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(reference(), end="")
