"""From a table's columns to named arrays: `obs_0, obs_1` become `obs`, and ours must be sound."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import Array, BoolArray, IndexArray
from offlinekit.fields import paths
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.aliases import END_FLAGS
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble.breaks import NO_ROWS
from offlinekit.formats.tables.cells import Column, Table, as_numbers
from offlinekit.formats.tables.sheets import is_id

_NUMBERED = re.compile(r"(?P<stem>.*?[^\s_.:\-/\[])[\s_.:\-/]?\[?(?P<number>\d{1,9})\]?")


@dataclass(frozen=True, eq=False)
class Steps:
    """A table's arrays, under the names that the `arrays` format is to see."""

    # Of JSON that is no table: whatever it holds, and no rows.
    arrays: Any
    rows: int = 0
    # For `observations`, `actions` and `rewards`: where the first empty cell is, if there is one.
    first_empty: dict[str, str] = field(default_factory=dict)
    # The rows whose cells for the action are all empty.
    without_action: IndexArray = field(default_factory=lambda: NO_ROWS)
    # The last row of each recording but the last, where several were appended to one file.
    ends: IndexArray = field(default_factory=lambda: NO_ROWS)
    # The rows that a flag marks as an end, and each row's episode if a column gives it.
    flagged: IndexArray = field(default_factory=lambda: NO_ROWS)
    ids: Array | None = None
    # How many rows of an unfinished last episode were left out, if the file was cut short.
    unfinished: int | None = None


@lru_cache(maxsize=4096)
def is_known(mapped: tuple[str, ...], title: str) -> bool:
    """Whether a column of this name would be one of ours, by its usual name or by `map`."""
    numbered = _NUMBERED.fullmatch(title)
    names = [title, numbered["stem"]] if numbered else [title]
    is_mapped = any(aliases.members(theirs, names) for theirs in mapped)
    return is_mapped or any(map(aliases.is_usual, names))


def _respelt(name: str) -> str:
    """Return `Next_Obs` for `Next Obs`. A name that is none of the usual ones stays as it is."""
    joined = re.sub(r"[ -]+", "_", name)
    return joined if aliases.is_usual(joined) else name


@lru_cache(maxsize=16)  # Every file of a folder asks the same.
def _plan(
    titles: tuple[str, ...], pairs: tuple[tuple[str, str], ...]
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Return the columns that make each array, and our name for the arrays that have one."""
    given = dict(pairs)
    by_name = _titles_by_name(list(titles), given)
    roles: dict[str, str] = {}
    for ours, theirs in aliases.with_aliases(by_name, given).items():
        if paths.root_of(ours) in aliases.STEP_ROOTS:
            roles |= dict.fromkeys(aliases.members(theirs, by_name), paths.root_of(ours))
    return by_name, roles


def steps_of(table: Table, options: FlatOptions) -> Steps:
    titles, roles = _plan(tuple(table.columns), tuple(options.map.items()))
    # Where a row is a whole episode, its lists differ in length from row to row.
    ragged = {roles[n] for n in roles if isinstance(table.columns[titles[n][0]].values, list)}
    has_row_per_episode = len(ragged - {"next_observations"}) > 1

    arrays: dict[str, Any] = {}
    first_empty: dict[str, str] = {}
    checked: dict[str, dict[str, Column]] = defaultdict(dict)
    for name, members in titles.items():
        columns = {title: table.columns[title] for title in members}
        role = roles.get(name)
        if role and not has_row_per_episode and (role in END_FLAGS or options.wants(role)):
            columns = {title: _as_numbers(table, title) for title in members}
            _require_no_gap(table, name, tuple(members), role)
            checked[role] |= columns
        arrays |= _arrays_of(name, columns, role)

    without_action = _all_empty(list(checked["actions"].values()), table.rows)
    for role, columns in checked.items():
        for title, column in columns.items():
            if column.first_empty is None:
                continue
            if role in END_FLAGS and not options.has_dummy_rows:
                _require_flags(table, title, _all_empty([column], table.rows) & ~without_action)
            place = f"{table.name}: {table.place(column.first_empty)}: {title}"
            first_empty.setdefault(role, place)
    ids, numbers = _ids_and_step_numbers(table)
    steps = Steps(
        arrays,
        table.rows,
        first_empty,
        np.flatnonzero(without_action),
        _ends(table, ids, numbers),
        np.concatenate([_flagged_rows(checked[role], options) for role in END_FLAGS]),
        ids,
    )
    return _whole_episodes(table, steps, numbers) if table.is_cut else steps


def _flagged_rows(flags: dict[str, Column], options: FlatOptions) -> IndexArray:
    rows = [NO_ROWS]
    for title, column in flags.items():
        if _is_one_number(column):
            is_inverted = aliases.flag_name(title, options.map) in aliases.NOT_DONE
            rows.append(np.flatnonzero(np.equal(column.values, 0 if is_inverted else 1)))
    return np.concatenate(rows)


def _arrays_of(name: str, columns: dict[str, Column], role: str | None) -> dict[str, Any]:
    """Return the one array that these columns make, or else an array for each."""
    values = {title: column.values for title, column in columns.items()}
    title, first = next(iter(columns.items()))
    if name in (title, _respelt(title)):
        is_gapped_flag = role in END_FLAGS and first.first_empty is not None
        return {name: np.nan_to_num(first.values) if is_gapped_flag else first.values}
    if all(map(_is_one_number, columns.values())):
        return {name: np.stack(list(values.values()), axis=1)}
    if role:  # Such as a camera in each of `obs_0` and `obs_1`.
        return {f"{name}/{title}": each for title, each in values.items()}
    return values


def _all_empty(columns: list[Column], rows: int) -> BoolArray:
    """Per row: whether its cells in all these columns are empty."""
    if not columns or any(column.first_empty is None for column in columns):
        return np.zeros(rows, bool)
    flags = [np.isnan(column.values).reshape(rows, -1).all(axis=1) for column in columns]
    result: BoolArray = np.all(flags, axis=0)
    return result


def _ids_and_step_numbers(table: Table) -> tuple[Array | None, Array | None]:
    ids = numbers = None
    for title, column in table.columns.items():
        if is_id(title):
            _require_sound(table, title, column)
            ids = np.asarray(column.values)
        elif aliases.spelling(title) in aliases.STEP_NUMBERS and _is_one_number(column):
            numbers = np.asarray(column.values)
    return ids, numbers


def _ends(table: Table, ids: Array | None, numbers: Array | None) -> IndexArray:
    """A header that comes again starts a new recording, unless the rows show that one goes on."""
    starts = np.array([row for row in table.restarts if row < table.rows], np.int64)
    if len(starts) == 0:
        return NO_ROWS
    goes_on = np.zeros(len(starts), bool)
    if numbers is not None:
        goes_on = numbers[starts] > numbers[starts - 1]
    elif ids is not None and (ids[starts] != ids[0]).any():
        # Recordings that all start with the same episode number each count on their own.
        goes_on = ids[starts] == ids[starts - 1]
    return starts[~goes_on] - 1


def _whole_episodes(table: Table, steps: Steps, numbers: Array | None) -> Steps:
    """Leave out the episode that was being written when the file was cut short."""
    ends, ids = [steps.ends, steps.flagged], steps.ids
    if ids is not None:
        ends.append(np.flatnonzero(ids[1:] != ids[:-1]))
    elif numbers is not None:
        ends.append(np.flatnonzero(numbers[1:] < numbers[:-1]))
    rows = int(np.concatenate(ends).max(initial=-1)) + 1
    if rows == 0:
        raise DataError(
            f"{table.name} is cut short in its first episode. To keep those steps, delete its last "
            "line."
        )
    return replace(
        steps,
        arrays={name: values[:rows] for name, values in steps.arrays.items()},
        rows=rows,
        without_action=steps.without_action[steps.without_action < rows],
        ends=steps.ends[steps.ends < rows - 1],
        ids=None if ids is None else ids[:rows],
        unfinished=steps.rows - rows,
    )


def _titles_by_name(titles: list[str], given: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the columns that make each array: {"obs": ["obs_0", "obs_1"], "r": ["r"]}.

    Columns that `map` names are left for it to join, and so are their `next_` twins.
    """
    mapped = set()
    for theirs in given.values():
        for title in aliases.members(theirs, titles):
            mapped |= {title, f"next_{title}"}
    numbered: dict[str, dict[str, int]] = defaultdict(dict)
    for title in titles:
        match = _NUMBERED.fullmatch(title)
        if match and title not in mapped and not title.isdigit():
            numbered[_respelt(match["stem"])][title] = int(match["number"])

    vectors = {}
    stems: dict[str, str] = {}
    for stem, numbers in numbered.items():
        # `s2` alone is a name, and so is `reward_2` beside `reward`.
        is_vector = len(numbers) > 1 or max(numbers.values()) <= 1
        if is_vector and stem not in titles and len({*numbers.values()}) == len(numbers):
            vectors[stem] = sorted(numbers, key=numbers.__getitem__)
            stems |= dict.fromkeys(numbers, stem)
    result: dict[str, list[str]] = {}
    for title in titles:
        if title in stems:
            result[stems[title]] = vectors[stems[title]]
        else:
            name = _respelt(title)
            result[title if title in mapped or name in titles else name] = [title]
    return result


def _require_no_gap(table: Table, name: str, titles: tuple[str, ...], role: str) -> None:
    """A column that was deleted by mistake must not just make the vector narrower."""
    numbers = [int(match["number"]) for match in map(_NUMBERED.fullmatch, titles) if match]
    for index, (before, after) in enumerate(pairwise(numbers)):
        if after != before + 1:
            raise DataError(
                f"{table.name} has {titles[index]} and then {titles[index + 1]}, so a column of "
                f"{name} seems to be missing. If none is, name them: "
                + Setting("map", {role: ",".join(titles)})
            )


def _is_one_number(column: Column) -> bool:
    values = column.values
    return isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf"


def _as_numbers(table: Table, title: str) -> Column:
    column = as_numbers(table.columns[title])
    _require_sound(table, title, column)
    return column


def _require_sound(table: Table, title: str, column: Column) -> None:
    if column.spoilt:
        row, fault = column.spoilt
        raise DataError(f"{table.name}: {table.place(row)}: {title} " + fault + ".")


def _require_flags(table: Table, title: str, is_empty: BoolArray) -> None:
    if is_empty.any():
        raise DataError(
            "{name}: {place}: {title} is empty, and a flag must be 0 or 1. Fill it in. If each "
            "episode's last row holds only the final observation, use {final}.",
            name=table.name,
            place=table.place(int(is_empty.argmax())),
            title=title,
            final=Setting("last_row", "final"),
        )
