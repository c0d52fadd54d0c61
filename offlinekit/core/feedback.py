"""How library code tells the user things without printing: a logger and a progress hook."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeAlias

from offlinekit.core import spelling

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
