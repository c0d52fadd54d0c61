"""Episodes and their labels, from a file that a person wrote or changed in a spreadsheet.

An episode is given by its number or its name, as `info --episodes` lists them.
"""

import os
import re
from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError, counted, listing, log, suggestion
from offlinekit.base.types import TEXT, Array, BoolArray, IndexArray, PathLike
from offlinekit.checks.finding import file_of
from offlinekit.dataset.dataset import Dataset

_TABLE_ENDINGS = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods")
# The titles of the columns that say which episode a row is about.
_NUMBER_TITLES, _NAME_TITLES = ("episode", "episodes", "episode_index"), ("file", "name")
_NUMBER = re.compile(r"(-?\d{1,12})(?:[.,]0{1,2})?")
_RANGE = re.compile(r"(\d{1,12}) ?(:|-|\N{EN DASH}) ?(\d{1,12})")
# How a comment, a row of totals and a row of units start.
_NO_EPISODE = re.compile(r"#.*|(totals?|sum|mean|average):?|-+|\[.*\]", re.IGNORECASE)


def is_table(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and Path(given).suffix.lower() in _TABLE_ENDINGS


def listed_episodes(dataset: Dataset, file: PathLike) -> IndexArray:
    """Return the episodes of a plain list, or those that a table has a row for."""
    rows, names = _rows_of(file), _Names(dataset, file)
    table = _Table.of(rows, names)
    if table is not None:
        episodes = table.episodes
    else:
        _refuse_thousands(rows, file)
        cells = [cell for row in rows for cell in _before_comment(row) if cell]
        episodes = []
        for place, cell in enumerate(cells):
            is_title = place == 0 and len(cells) > 1 and not re.search(r"\d", cell)
            if not is_title or names.has(cell) or not _NUMBER.fullmatch(cells[1]):
                episodes += names.episodes_of(cell)
    if not episodes:
        raise DataError(f"{file} lists no episodes. Give a number or a name on each line.")
    log.info(f"{file} lists {counted(len(set(episodes)), 'episode')}.")
    return np.unique(episodes)


def labels(
    dataset: Dataset, file: PathLike, name: str, *, as_text: bool
) -> tuple[Array, BoolArray]:
    """Return a table's column as a value for each episode, and which episodes it leaves empty."""
    from offlinekit.formats.tables.cells import STRINGS, Marks, marks_shown, parse_cells

    table = _Table.of(_rows_of(file), _Names(dataset, file))
    if table is None:
        raise DataError(
            f"{file} has no column called episode or file, to say which episode each row is "
            "about. Start from what `offlinekit info --episodes --csv` prints."
        )
    texts = np.full(dataset.episodes, "", STRINGS)
    for episode, text in zip(table.episodes, table.column(name), strict=True):
        if texts[episode] and text and texts[episode] != text:
            raise DataError(
                f"{file} gives episode {episode} both {texts[episode]!r} and {text!r} as its "
                f"{name}. Keep one of the two rows."
            )
        texts[episode] = text or texts[episode]
    is_empty = texts == ""
    if as_text or is_empty.all():
        return texts.astype(TEXT), is_empty

    is_filled = ~is_empty
    # The file's other numbers, such as the returns, show its decimal mark too.
    shown = marks_shown([cell for row in table.rows for cell in row], commas_separate=False)
    marks = Marks(usual=shown.pop() if len(shown) == 1 else None, commas_separate=False)
    column = parse_cells(texts[is_filled], marks)
    if column.spoilt:
        row, fault = column.spoilt
        raise DataError(f"{file}: {name} of episode {np.flatnonzero(is_filled)[row]} {fault}.")
    if isinstance(column.values, list) or column.values.dtype == TEXT:
        return texts.astype(TEXT), is_empty
    values = np.zeros((dataset.episodes, *column.values.shape[1:]), column.values.dtype)
    values[is_filled] = column.values
    # A cell such as n/a has given NaN, the one value that differs from itself.
    return values, is_empty | (values != values).reshape(len(values), -1).all(axis=1)


def _rows_of(file: PathLike) -> list[list[str]]:
    from offlinekit.formats.tables.sheets import read_rows

    try:
        rows = read_rows(Path(file))
    except DataError as error:
        if not isinstance(error.__cause__, UnicodeError):
            raise
        raise DataError(f"{file} is not in UTF-8. Save it as CSV UTF-8, or as .xlsx.") from error
    # Excel may start with its delimiter, and text from a chat comes between fences.
    return [row for row in rows if not row[0].lower().startswith(("sep=", "```"))]


def _before_comment(row: list[str]) -> list[str]:
    cells = []
    for cell in row:
        text, *comment = re.split(r"(?:^|\s)#", cell, maxsplit=1)
        cells.append(text.strip())
        if comment:
            break
    return cells


def _refuse_thousands(rows: list[list[str]], file: PathLike) -> None:
    """In a file with one number on a line, `1,200` may be one episode or two."""
    if not any(len(row) == 1 and _NUMBER.fullmatch(row[0]) for row in rows):
        return
    for row in rows:
        if re.fullmatch(r"[1-9]\d?,\d{3}", ",".join(row)):
            raise DataError(
                f"{file}: {','.join(row)} may be one episode or two. Write it with no comma, or "
                "on two lines."
            )


class _Names:
    """Finds the episodes that a cell stands for."""

    def __init__(self, dataset: Dataset, file: PathLike) -> None:
        self.dataset, self.file = dataset, file
        self._episodes: dict[str, list[int]] = {}
        own = dataset.columns.get("name")
        for episode in range(dataset.episodes):
            spellings = {file_of(dataset, episode)}
            if own is not None and own[episode]:
                spellings |= {str(own[episode]), os.path.splitext(str(own[episode]))[0]}
            for spelling in spellings:
                self._episodes.setdefault(spelling, []).append(episode)

    def has(self, cell: str) -> bool:
        return bool(self.named(cell))

    def named(self, cell: str) -> list[int]:
        """Return the episodes of this name: one, or the pieces of one."""
        name = cell.replace("\\", "/").removeprefix("./").rstrip("/")
        for spelling in (cell, name, os.path.splitext(name)[0]):
            if spelling in self._episodes:
                return self._episodes[spelling]
        return []

    def numbered(self, cell: str) -> list[int] | None:
        """Return the episodes of `3`, of `3:6`, which stops before 6, or of `3-5`."""
        count = self.dataset.episodes
        number, span = (
            _NUMBER.fullmatch(cell.replace("\N{MINUS SIGN}", "-")),
            _RANGE.fullmatch(cell),
        )
        if number:
            start = int(number[1]) + (count if int(number[1]) < 0 else 0)
            stop = start + 1
        elif span:
            start, stop = int(span[1]), int(span[3]) + (span[2] != ":")
        else:
            return None
        return list(range(start, stop)) if 0 <= start < stop <= count else []

    def episodes_of(self, cell: str) -> list[int]:
        by_name, by_number = self.named(cell), self.numbered(cell)
        if by_name and by_number and by_name != by_number:
            raise DataError(
                f"{self.file}: {cell} is the number of one episode of {self.dataset.name}, and "
                "the name of another. Say which is meant by a first line: episode, or name."
            )
        if by_name or by_number:
            return by_name or by_number or []
        if by_number is None and len(cell.split()) > 1 and all(map(self._is_known, cell.split())):
            return [episode for word in cell.split() for episode in self.episodes_of(word)]
        raise self.unknown(cell)

    def _is_known(self, cell: str) -> bool:
        return self.has(cell) or self.numbered(cell) is not None

    def unknown(self, cell: str) -> DataError:
        hint = f"Its numbers run from 0 to {self.dataset.episodes - 1:,}."
        if self.numbered(cell) is None:
            hint = suggestion(cell, self._episodes)
        return DataError(f"{self.file}: {self.dataset.name} has no episode {cell!r}. {hint}")


class _Table:
    """Rows below a header that has a column of episodes' numbers or names."""

    def __init__(self, titles: list[str], rows: list[list[str]], names: _Names) -> None:
        self.titles, self._names = titles, names
        self.rows: list[list[str]] = []
        self.episodes: list[int] = []
        for row in rows:
            cells = [*map(_unguarded, row), *[""] * (len(titles) - len(row))]
            is_header = list(map(_title, row)) == titles
            if is_header or _NO_EPISODE.fullmatch(cells[0]):
                continue
            if any(cells[len(titles) :]):
                raise DataError(
                    f"{names.file}: the row {listing(row, 3)} has more cells than the header. "
                    "Put quotes around any cell that holds a comma."
                )
            episodes = self._episodes_of(dict(zip(titles, cells, strict=False)))
            self.episodes += episodes
            self.rows += [cells] * len(episodes)

    @classmethod
    def of(cls, rows: list[list[str]], names: _Names) -> "_Table | None":
        for place, row in enumerate(rows):
            titles = list(map(_title, row))
            if any(title in (*_NUMBER_TITLES, *_NAME_TITLES) for title in titles):
                return cls(titles, rows[place + 1 :], names)
        return None

    def _episodes_of(self, cells: dict[str, str]) -> list[int]:
        names = self._names
        number = next(filter(None, map(cells.get, _NUMBER_TITLES)), "")
        name = next(filter(None, map(cells.get, _NAME_TITLES)), "")
        if not number and not name:
            raise DataError(
                f"{names.file}: the row {listing(filter(None, cells.values()), 3)} does not say "
                "which episode it is about. Give its number, or delete the row."
            )
        by_number = names.numbered(number) if number else None
        episodes = names.named(number or name) if by_number is None else by_number
        if not episodes:
            raise names.unknown(number or name)
        if by_number and len(by_number) == 1:
            self._require_same(by_number[0], name, cells.get("length", ""))
        return episodes

    def _require_same(self, episode: int, name: str, length: str) -> None:
        """Numbers change when episodes are left out, which a row's name or length may show."""
        dataset, named = self._names.dataset, self._names.named(name)
        is_other = bool(named) and episode not in named
        if length.isdecimal():
            is_other |= int(length) != dataset.lengths[episode] - dataset.ends_in_loop[episode]
        if is_other:
            raise DataError(
                f"{self._names.file}: its episode {episode} has another name or length than "
                f"episode {episode} of {dataset.name}. Use the dataset that the table was made of, "
                "or delete the column episode, to go by the names."
            )

    def column(self, name: str) -> list[str]:
        title = _title(name)
        if title == "language" and title not in self.titles:
            title = "instruction"  # As `info` calls it.
        if self.titles.count(title) != 1:
            fault = "several columns" if title in self.titles else "no column"
            known = suggestion(title, filter(None, self.titles))
            raise DataError(f"{self._names.file} has {fault} called {name}. {known}")
        return [row[self.titles.index(title)] for row in self.rows]


def _title(cell: str) -> str:
    return "_".join(cell.lstrip("\ufeff# ").lower().split())


def _unguarded(cell: str) -> str:
    """`info` puts a quote before text that a spreadsheet would take for a formula."""
    return re.sub(r"^'(?=\s*[=+\-@])", "", cell)
