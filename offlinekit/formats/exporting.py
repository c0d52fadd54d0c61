"""What the writers of other tools' formats share."""

from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Literal, TypeAlias

from offlinekit.core import paths, views
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, counted, listing, suggestion
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.parameters import Option

# Every dataset has these, and an export has no use for them.
_BOOKKEEPING = ("initial", "end", "source", "source_episode", "first_step", "name")


Compression: TypeAlias = Literal["auto", "none", "gzip", "lzf"]
# The arrays that an export carries beside its own: each one's name, and a field or an expression.
Carried: TypeAlias = Annotated[Mapping[str, str], Option("OUT=FIELD")]


def carried_fields(
    dataset: Dataset, carried: Mapping[str, str], reserved: Collection[str] = ()
) -> dict[str, Field]:
    """Return what `--field OUT=FIELD` names, by OUT. A group brings each of its members."""
    from offlinekit.statistics.variables import Variables

    fields: dict[str, Field] = {}
    for name, text in carried.items():
        for part in name.split("/"):
            paths.require_plain_name(part, "field")
        if name in reserved or paths.is_under(name, "metadata"):
            raise UsageError(
                f"--field cannot name an array {name}, which the format has a use for."
            )
        if members := dataset.paths(text):
            fields |= {name + path.removeprefix(text): dataset[path] for path in members}
        elif text:
            fields[name] = Variables(dataset).per_step(text, "--field")
    return fields


def with_carried(
    own: Mapping[str, Field], carried: Collection[str], fields: Mapping[str, Field], where: str
) -> dict[str, Field]:
    """Return a format's own arrays, less those that `--field` names, with its `fields` added."""
    for name in carried:
        if not paths.under([*own, *fields], name):
            raise DataError(
                f"{where}: the export has no {name} to leave out. {suggestion(name, own)}"
            )
    kept = {n: each for n, each in own.items() if not any(paths.is_under(n, c) for c in carried)}
    if taken := paths.clash([*kept, *fields]):
        raise DataError(
            f"{where}: {taken} would be both an array and a group. Choose another name."
        )
    return {**kept, **fields}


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
