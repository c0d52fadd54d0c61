"""Columns, as people choose them: by number or by name, as in `0:3,gripper`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, Setting, listing, suggestion
from offlinekit.base.options import text_of
from offlinekit.base.types import Array, IndexArray
from offlinekit.fields import paths
from offlinekit.fields.choices import indices, parse_indices
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import column_count

Columns: TypeAlias = str | int | slice | Sequence[int | slice | str] | Array

_NUMBERS = re.compile(r"[-+\d\s:.]*")


def check_columns(chosen: Columns, option: str) -> None:
    """Refuse numbers that are wrong whatever the data. Only the data can tell of a name."""
    if not _is_booleans(chosen):
        for part in _parts(chosen, option):
            if _NUMBERS.fullmatch(part):
                parse_indices(part, option)


def chosen_columns(field: Field, chosen: Columns, option: str, where: str) -> IndexArray:
    """Return the numbers of the chosen columns, in the order given.

    A name may be a glob, such as `joint_*`, or either end of a slice, which stops before its second
    end as one of numbers does.
    """
    count = column_count(field.row_shape)
    if _is_booleans(chosen):
        return indices(np.asarray(chosen), option, count, "columns", where)
    numbers = [_in_numbers(field, part, option, where) for part in _parts(chosen, option)]
    return indices(",".join(numbers), option, count, "columns", where)


def some_columns(field: Field, chosen: Columns, option: str, where: str) -> list[int]:
    """As `chosen_columns`, where choosing none is a mistake."""
    columns: list[int] = chosen_columns(field, chosen, option, where).tolist()
    if not columns:
        count = column_count(field.row_shape)
        raise DataError(f"{where}: " + option + f" names none of its {count} columns. Name some.")
    return columns


def split_columns(key: str, fields: Iterable[str]) -> tuple[str, str | None]:
    """Split `actions[0:6]` into a pattern and its columns, or None if it has no brackets.

    Brackets also belong to globs, so if the whole text matches a field it is taken as a glob.
    """
    match = re.fullmatch(r"(.+?)\[([^][]*)\](\??)", key.strip())
    if not match or any(paths.matches(path, key) for path in fields):
        return key, None
    return match[1] + match[3], match[2]


def columns_by_field(
    all_fields: Mapping[str, Field],
    pattern: str,
    fields: list[str],
    chosen: Columns,
    option: str,
    where: str,
) -> dict[str, IndexArray]:
    """Return the chosen columns of the fields that a pattern covers.

    A name need be in only one of them. A number is a column of each field that a glob covers; in a
    group it could as well count along the members in turn, and is refused.
    """

    def of_one(path: str, columns: Columns) -> IndexArray:
        return chosen_columns(all_fields[path], columns, option, f"{where}: {path}")

    parts = [] if _is_booleans(chosen) else _parts(chosen, option)
    if len(fields) > 1 and parts and not any(map(_NUMBERS.fullmatch, parts)):
        found: dict[str, list[str]] = {}
        for name in parts:
            having = [path for path in fields if _has(all_fields[path], name)]
            for path in having or fields[:1]:
                found.setdefault(path, []).append(name)
        return {path: of_one(path, names) for path, names in found.items()}
    members = [
        p
        for p in paths.under(all_fields, pattern.strip("/?"))
        if all_fields[p].kind in ("float", "integer")
    ]
    if len(members) > 1:
        raise DataError(
            f"{where}: {pattern} is a group of {listing(members, 4)}, so " + option + " could "
            f"count its columns in each member or across them. Name one member, such as "
            f"{members[-1]}, or use {pattern}/* for each."
        )
    return {path: of_one(path, chosen) for path in fields}


def _has(field: Field, part: str) -> bool:
    """Whether a field has the columns of a name or glob, or an end of a slice of names."""
    return any(_columns_named(field, name) for name in (part, *part.split(":")))


def _columns_named(field: Field, name: str) -> list[int]:
    """Return the columns that have a name, or else those that match it as a glob."""
    names = list(enumerate(field.description.names or ()))
    exact = [column for column, each in names if each == name]
    return exact or [column for column, each in names if each and fnmatchcase(each, name)]


def _is_booleans(chosen: Columns) -> bool:
    return isinstance(chosen, list | tuple | np.ndarray) and all(
        isinstance(item, bool | np.bool_) for item in chosen
    )


def _parts(chosen: Columns, option: str) -> list[str]:
    return [part.strip() for part in text_of(chosen, option).split(",")]


def _in_numbers(field: Field, part: str, option: str, where: str) -> str:
    """Return a name or a slice with numbers for its names: `x:gripper` becomes `0:6`."""
    if _NUMBERS.fullmatch(part):
        return part
    names = field.description.names
    if names is None:
        raise DataError(
            "{where} has no column names, so {option} cannot find {part!r}. Give numbers, such "
            "as 0:3,6, or first name the columns with {names}.",
            where=where,
            option=option,
            part=part,
            names=Setting("names", stage="edit"),
        )
    if names.count(part) > 1:
        raise DataError(
            f"{where} has several columns called {part!r}. Give " + option + " a number."
        )
    columns = _columns_named(field, part)
    if columns:
        return ",".join(map(str, columns))
    ends = [end.strip() for end in part.split(":")]
    unknown = [end for end in ends if not _NUMBERS.fullmatch(end) and names.count(end) != 1]
    if unknown:
        offered = suggestion(unknown[0], filter(None, names))
        raise DataError(f"{where} has no column {unknown[0]!r} for " + option + f". {offered}")
    return ":".join(end if _NUMBERS.fullmatch(end) else str(names.index(end)) for end in ends)
