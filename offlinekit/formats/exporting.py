"""What the writers of other tools' formats share."""

from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias

from offlinekit.core import views
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import counted, listing
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field

# Every dataset has these, and an export has no use for them.
_BOOKKEEPING = ("initial", "end", "source", "source_episode", "first_step", "name")


Compression: TypeAlias = Literal["auto", "none", "gzip", "lzf"]


def own_columns(dataset: Dataset) -> list[str]:
    """Return the episode columns that hold data, rather than offlinekit's bookkeeping."""
    return [name for name in dataset.columns if name not in _BOOKKEEPING]


def report_lost(target: str, lost: Mapping[str, Iterable[str]]) -> None:
    """Warn of what a format has no place for, given as names by kind: {"masks": [...], ...}."""
    named = {kind: list(names) for kind, names in lost.items()}
    if parts := [f"{kind} {listing(names, 6)}" for kind, names in named.items() if names]:
        log.warning(f"The {target} format has no place for: {'; '.join(parts)}.")


def report_padded(rows: int, how: str = "repeats the observation") -> None:
    if rows:
        log.warning(f"Padded {counted(rows, 'row')} with no known successor: the next one {how}.")


def closing_timeouts(dataset: Dataset) -> Field:
    """Return `timeouts`, also set on last rows that no other flag ends: `dac` self-loops."""
    last = dataset.last_rows
    unflagged = ~dataset["terminals"].take(last) & ~dataset["timeouts"].take(last)
    return views.filled(dataset["timeouts"], last[unflagged], True)
