"""Messages, progress bars and JSON on the terminal. Text from the data stays text."""

import json
import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from offlinekit.base.messages import Advance, counted, log, showing_progress

# Control characters, lone surrogates, and the marks that reverse the direction of text.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 30


def plain(text: object) -> str:
    """Return one line of text, with whatever a terminal would act on shown as an escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(message: str, label: str = "", color: str | None = None) -> None:
    """Write a message of one or more lines to standard error."""
    first, *rest = message.split("\n")
    # Later lines are indented, so that a name with a line break in it cannot pass for a message.
    lines = "\n  ".join([plain(first), *(plain(line.removeprefix("  ")) for line in rest)])
    click.echo((click.style(f"{label}: ", fg=color, bold=True) if label else "") + lines, err=True)


def print_whole(text: str) -> None:
    """Print a file's content in one piece, as UTF-8 whatever the locale."""
    click.echo(text.encode(), nl=False)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


class _Messages(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.at_end: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "at_end", False):
            self.at_end.append(record)
        else:
            self.show(record)

    def show(self, record: logging.LogRecord) -> None:
        say(
            vars(record)["for_shell"],
            "Warning" if record.levelno >= logging.WARNING else "",
            "yellow",
        )


@contextmanager
def talking(quiet: bool) -> Iterator[None]:
    """Show the library's warnings inside this block; and its notes and progress, unless quiet."""
    messages, level = _Messages(), log.level
    log.addHandler(messages)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    with ExitStack() as stack:
        stack.callback(log.setLevel, level)
        stack.callback(log.removeHandler, messages)
        if not quiet:
            stack.enter_context(showing_progress(_bar if sys.stderr.isatty() else _lines))
        yield
    for record in messages.at_end:
        messages.show(record)


@contextmanager
def _lines(label: str, total: int | None, unit: str) -> Iterator[Advance]:
    """In a log file, a line now and then takes the place of a bar. Short work gets none."""
    done, due = 0, time.monotonic() + _SECONDS_BETWEEN_LINES

    def advance(amount: int) -> None:
        nonlocal done, due
        done += amount
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            noun = "byte" if unit == "B" else unit.strip().removesuffix("s")
            of_all = f" of {total:,} ({done / total:.0%})" if total else ""
            say(f"{label}: {counted(done, noun)}{of_all}")

    yield advance


@contextmanager
def _bar(label: str, total: int | None, unit: str) -> Iterator[Advance]:
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # Its thread would be running when the scan forks.
    with tqdm(
        desc=plain(label), total=total, unit=unit, unit_scale=unit == "B", leave=False, delay=0.5
    ) as bar:
        yield bar.update
