"""From a table's columns to named arrays: `obs_0, obs_1` become `obs`, and ours must be sound."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, Setting
from offlinekit.fields import paths
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.aliases import END_FLAGS
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.tables.cells import Column, as_numbers
from offlinekit.formats.tables.files import Table

_NUMBERED = re.compile(r"(?P<stem>.*?[^\s_.:\-/\[])[\s_.:\-/]?\[?(?P<number>\d{1,9})\]?")


@dataclass(frozen=True, eq=False)
class Steps:
    """A table's arrays, under the names that the `arrays` format is to see."""

    # Of JSON that is no table: whatever it holds, and no rows.
    arrays: Any
    rows: int
    # For `observations`, `actions` and `rewards`: where the first empty cell is, if there is one.
    first_empty: dict[str, str]


def is_known(given: Mapping[str, str], title: str) -> bool:
    """Whether a column of this name would be one of ours, by its usual name or by `--map`."""
    numbered = _NUMBERED.fullmatch(title)
    names = [title, numbered["stem"]] if numbered else [title]
    is_mapped = any(aliases.members(theirs, names) for theirs in given.values())
    return is_mapped or any(map(aliases.is_usual, names))


def _respelt(name: str) -> str:
    """Return `Next_Obs` for `Next Obs`. A name that is none of the usual ones stays as it is."""
    joined = re.sub(r"[ -]+", "_", name)
    return joined if aliases.is_usual(joined) else name


def steps_of(table: Table, options: FlatOptions) -> Steps:
    titles = _titles_by_name(list(table.columns), options.map)
    roles = {
        name: paths.root_of(ours)
        for ours, theirs in aliases.with_aliases(titles, options.map).items()
        for name in aliases.members(theirs, titles)
        if paths.root_of(ours) in {*aliases.FLAT_ROOTS} - {"infos"}
    }
    # Where a row is a whole episode, its lists differ in length from row to row.
    ragged = [n for n in roles if isinstance(table.columns[titles[n][0]].values, list)]
    has_row_per_episode = len({roles[name] for name in ragged} - {"next_observations"}) > 1

    steps = Steps({}, table.rows, {})
    for name, members in titles.items():
        columns = {title: table.columns[title] for title in members}
        role = roles.get(name)
        if role and not has_row_per_episode and (role in END_FLAGS or options.wants(role)):
            columns = {title: as_numbers(column) for title, column in columns.items()}
            for title, column in columns.items():
                _require_sound(table, title, column, role, options)
                if column.first_empty is not None:
                    place = f"{table.name}: {table.place(column.first_empty)}: {title}"
                    steps.first_empty.setdefault(role, place)
            _require_no_gap(table, name, members, role)
        values = [column.values for column in columns.values()]
        if _respelt(members[0]) == name or members == [name]:
            is_gapped_flag = role in END_FLAGS and columns[members[0]].first_empty is not None
            steps.arrays[name] = np.nan_to_num(values[0]) if is_gapped_flag else values[0]
        elif all(map(_is_one_number, columns.values())):
            steps.arrays[name] = np.stack(values, axis=1)
        elif role:  # Such as a camera in each of `obs_0` and `obs_1`.
            steps.arrays.update({f"{name}/{t}": column.values for t, column in columns.items()})
        else:
            steps.arrays.update(zip(members, values, strict=True))
    return steps


def _titles_by_name(titles: list[str], given: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the columns that make each array: {"obs": ["obs_0", "obs_1"], "r": ["r"]}.

    Columns that `--map` names are left for it to join, and so are their `next_` twins.
    """
    mapped = {title for theirs in given.values() for title in aliases.members(theirs, titles)}
    mapped |= {f"next_{title}" for title in mapped}
    numbered: dict[str, dict[str, int]] = defaultdict(dict)
    for title in titles:
        if title not in mapped and not title.isdigit() and (match := _NUMBERED.fullmatch(title)):
            numbered[_respelt(match["stem"])][title] = int(match["number"])

    vectors = {}
    for stem, numbers in numbered.items():
        # `s2` alone is a name, and so is `reward_2` beside `reward`.
        is_vector = len(numbers) > 1 or max(numbers.values()) <= 1
        if is_vector and stem not in titles and len({*numbers.values()}) == len(numbers):
            vectors[stem] = sorted(numbers, key=numbers.__getitem__)
    stems = {title: stem for stem, members in vectors.items() for title in members}
    result: dict[str, list[str]] = {}
    for title in titles:
        if title in stems:
            result[stems[title]] = vectors[stems[title]]
        else:
            name = _respelt(title)
            result[title if title in mapped or name in titles else name] = [title]
    return result


def _require_no_gap(table: Table, name: str, titles: list[str], role: str) -> None:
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


def _require_sound(
    table: Table, title: str, column: Column, role: str, options: FlatOptions
) -> None:
    if column.spoilt:
        row, fault = column.spoilt
        raise DataError(f"{table.name}: {table.place(row)}: {title} {fault}.")
    if role in END_FLAGS and column.first_empty is not None and not options.has_dummy_rows:
        raise DataError(
            f"{table.name}: {table.place(column.first_empty)}: {title} is empty, and a flag must "
            "be 0 or 1. Fill it in. If each episode's last row holds only the final observation, "
            "use " + Setting("last_row", "final") + "."
        )
