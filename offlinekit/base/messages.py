"""Errors meant for users. Each message names the file, the place, the cause and the fix.

How library code tells the user things without printing: a logger and a progress hook.
"""

import importlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from types import ModuleType
from typing import TypeAlias

from offlinekit.base import spelling

# Why offlinekit cannot run on this system, if it cannot. It forks, and it locks files.
UNSUPPORTED_SYSTEM = (
    ""
    if hasattr(os, "register_at_fork")
    else "offlinekit needs Linux or macOS. On Windows, use WSL."
)


class OfflinekitError(Exception):
    """Base of every error that offlinekit raises on purpose."""

    def __init__(self, *args: object, message: str | None = None) -> None:
        # PyTorch's DataLoader raises a worker's error again by this keyword.
        super().__init__(*(args if message is None else [message]))

    @property
    def message(self) -> str:
        """The text with its options as flags, for the shell or to go inside another message."""
        return super().__str__()

    def __str__(self) -> str:
        return spelling.for_python(self.message)


class DataError(OfflinekitError):
    """The data is unreadable, or cannot give what was asked of it. Exit status 1."""


class UsageError(OfflinekitError):
    """An option is wrong whatever the data. Exit status 2."""


def listing(names: Iterable[object], most: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    texts = [text if text.isprintable() else repr(text)[1:-1] for text in map(str, names)]
    if len(texts) > most:
        return f"{', '.join(texts[:most])} and {len(texts) - most:,} more"
    return ", ".join(texts) or "none"


def counted(count: int, noun: str) -> str:
    """Return "1 episode" or "2,000 episodes"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of the `known` names, or else lists them."""
    from difflib import get_close_matches

    names = list(known)
    if near := get_close_matches(name, names, n=3):
        return f"Did you mean {' or '.join(near)}?"
    return f"Available: {listing(names)}."


def require_choice(option: str, value: str, choices: Iterable[str]) -> None:
    """Refuse a value that is not one of an option's choices."""
    known = list(choices)
    if value not in known:
        raise UsageError(
            f"{option} cannot be {value!r}. Choose from {', '.join(filter(None, known))}."
        )


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OfflinekitError(
            f"{purpose} needs {module}, which does not import ({error}).\n"
            f'Install it from a clone of offlinekit with: pip install ".[{extra}]"'
        ) from error


# `log.info` says what was chosen; `log.warning` says what was lost or looks wrong.
log = logging.getLogger("offlinekit")

_respell: ContextVar[Callable[[str], str]] = ContextVar("respell", default=str)


def _spell_options(record: logging.LogRecord) -> bool:
    """Give Python's handlers keywords in place of flags. The shell's takes `with_flags`."""
    vars(record)["with_flags"] = message = _respell.get()(record.getMessage())
    record.msg, record.args = spelling.for_python(message), ()
    return True


log.addFilter(_spell_options)


@contextmanager
def respelling(respell: Callable[[str], str]) -> Iterator[None]:
    """Pass the notes and warnings of this block through `respell` first, as a recipe does."""
    token = _respell.set(respell)
    try:
        yield
    finally:
        _respell.reset(token)


Advance: TypeAlias = Callable[[int], object]
ProgressBar: TypeAlias = Callable[[str, int | None, str], AbstractContextManager[Advance]]

_progress_bar: ContextVar[ProgressBar | None] = ContextVar("progress_bar", default=None)


def progress(label: str, total: int | None, unit: str) -> AbstractContextManager[Advance]:
    """Open a progress bar, if anyone draws them; call the result with each amount done."""
    bar = _progress_bar.get()
    return bar(label, total, unit) if bar and label else nullcontext(lambda amount: None)


@contextmanager
def showing_progress(bar: ProgressBar) -> Iterator[None]:
    """Have `bar` draw the progress of the work inside this block."""
    token = _progress_bar.set(bar)
    try:
        yield
    finally:
        _progress_bar.reset(token)
