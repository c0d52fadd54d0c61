"""Hands tables to the `arrays` format: one file as it is, a folder as episodes or end to end."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, listing, log
from offlinekit.base.types import TEXT, Array
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields.dtypes import as_text
from offlinekit.formats.arrays import aliases, axes
from offlinekit.formats.arrays import names as naming
from offlinekit.formats.arrays import order as marks
from offlinekit.formats.arrays.aliases import END_FLAGS
from offlinekit.formats.arrays.episodes import EpisodeTrees
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.arrays.reader import read_tree
from offlinekit.formats.format import Probe
from offlinekit.formats.tables.files import Nested, read_table
from offlinekit.formats.tables.listing import tables_in
from offlinekit.formats.tables.names import Steps, is_known, steps_of
from offlinekit.storage.inputs import InputFile


def read(probe: Probe[FlatOptions]) -> Dataset:
    where, options, source = probe.name, probe.options, Source(probe.base_name, "tables")
    if probe.path.is_dir():
        folder = _Folder(probe.path, where, options)
        tables, dataset = list(folder.sound.values()), _read_folder(folder, source, options)
    else:
        file = InputFile(probe.path, where)
        tables = [_steps_in(options, file)]
        source = replace(source, size=file.size)
        dataset = read_tree(
            tables[0].arrays, name=where, source=source, options=options, inputs=(file,)
        )
    _warn_of_empty_cells(dataset, tables)
    return dataset


def _steps_in(options: FlatOptions, file: InputFile) -> Steps:
    table = read_table(file.path, file.name, partial(is_known, options.map))
    if isinstance(table, Nested):
        return Steps(table.tree, 0, {})
    values = {title: column.values for title, column in table.columns.items()}
    firsts = {title: rows[0] for title, rows in values.items()}
    if axes.steps_member(firsts, options.map) is not None:  # Each row is an episode.
        return Steps([{k: v[row] for k, v in values.items()} for row in range(table.rows)], 0, {})
    return steps_of(table, options)


def _steps_or_fault(options: FlatOptions, file: InputFile) -> Steps | str:
    try:
        return _steps_in(options, file)
    except DataError as error:
        return error.message


def _warn_of_empty_cells(dataset: Dataset, tables: list[Steps]) -> None:
    """Only those that are still there: `--last-row final` takes out the rows that have most."""
    for root in ("observations", "actions", "rewards"):
        place = next((t.first_empty[root] for t in tables if root in t.first_empty), None)
        floats = (dataset[p] for p in dataset.paths(root) if dataset[p].dtype.kind == "f")
        if place and any(np.isnan(block).any() for field in floats for block in field.blocks()):
            log.warning(
                f"{place} is empty, and such cells are read as NaN. If each episode's last row "
                "holds only the final observation, use " + Setting("last_row", "final") + "."
            )


class _Folder(EpisodeTrees):
    """The tables of a folder. Parsing costs too much to repeat, so all are kept in memory."""

    def __init__(self, folder: Path, where: str, options: FlatOptions) -> None:
        found = tables_in(folder)
        if not found:
            raise DataError(f"{where}: it holds no CSV, TSV, JSON Lines or Parquet files.")
        super().__init__(where, [as_text(path.relative_to(folder)) for path in found])
        self.inputs = tuple(InputFile(path, self.place(i)) for i, path in enumerate(found))
        parse = partial(_steps_or_fault, options)
        results = list(runner.in_processes(parse, self.inputs, "Reading tables"))
        self.sound = {i: steps for i, steps in enumerate(results) if isinstance(steps, Steps)}
        self.faults = {i: fault for i, fault in enumerate(results) if isinstance(fault, str)}

    def tree(self, index: int) -> Any:
        if index in self.faults:
            raise DataError(self.faults[index])
        return self.sound[index].arrays

    def place(self, index: int) -> str:
        return f"{self.where.rstrip('/')}/{self.names[index]}"

    def files(self, index: int) -> Iterable[Path]:
        return self.inputs[index].files


class _Outline(NamedTuple):
    """What one file of a folder says of its episodes."""

    has_several: bool = False
    ends_in_flag: bool = False
    # The episode column, if there is one.
    ids: Array | None = None


def _outline(folder: _Folder, index: int, options: FlatOptions) -> _Outline:
    with suppress(DataError):  # Reading it will say what is wrong.
        named = folder.named(index, options)
        naming.settle_terminals(named, options.map)
        flagged, last = named.flagged_rows(*END_FLAGS), named.steps - 1
        names = marks.marks_among(named.fields, options.map)
        numbered = (name for name in names if aliases.spelling(name) in aliases.EPISODE_IDS)
        ids = next((named.fields[name][:] for name in numbered), None)
        last_step = last - (options.last_row == "final")
        has_several = (flagged < last_step).any() or marks.marks_several(named)
        if ids is not None:
            has_several = (ids != ids[0]).any()
        return _Outline(bool(has_several), last in flagged, ids)
    return _Outline()


def _carries_on(outlines: list[_Outline]) -> list[bool]:
    """Return, for each file but the last, whether its last episode goes on in the next file."""
    ids = [outline.ids for outline in outlines if outline.ids is not None]
    # Files that all start with the same episode number each count on their own.
    if len(ids) < len(outlines) or all(np.array_equal(each[0], ids[0][0]) for each in ids):
        return [False] * (len(outlines) - 1)
    return [
        np.array_equal(before[-1], after[0]) and not outline.ends_in_flag
        for outline, (before, after) in zip(outlines, pairwise(ids), strict=False)
    ]


def _read_folder(folder: _Folder, source: Source, options: FlatOptions) -> Dataset:
    read = partial(read_tree, name=folder.where, options=options, inputs=folder.inputs)
    tree = _file_per_field(folder, options)
    if tree is not None:
        return read(tree, source=replace(source, size=sum(file.size for file in folder.inputs)))
    if not all(steps.rows for steps in folder.sound.values()):
        return read(folder, source=source)
    outlines = {index: _outline(folder, index, options) for index in folder.sound}
    has_several = any(outline.has_several for outline in outlines.values())
    is_cut_further = options.boundaries != "auto" or options.max_episode_steps
    if not outlines or not (
        has_several or is_cut_further or any(_carries_on([*outlines.values()]))
    ):
        return read(folder, source=source)

    _reject_other_columns(folder)
    if folder.faults and options.on_error == "stop":
        fault = folder.faults[min(folder.faults)]
        raise DataError(
            "{fault}\nUse {skip} to leave such files out.",
            fault=fault,
            skip=Setting("on_error", "skip"),
        )
    tables = list(folder.sound.values())
    last_rows = np.cumsum([table.rows for table in tables]) - 1
    carries_on = np.array([*_carries_on([outlines[index] for index in folder.sound]), True])
    skipped = tuple(
        {"episode": folder.names[i], "reason": fault.removeprefix(folder.place(i)).lstrip(": ")}
        for i, fault in sorted(folder.faults.items())
    )
    return read_tree(
        {name: _end_to_end([table.arrays[name] for table in tables]) for name in tables[0].arrays},
        name=folder.where,
        source=replace(source, size=sum(file.size for file in folder.inputs), skipped=skipped),
        options=options,
        inputs=folder.inputs,
        ends=last_rows[~carries_on],
    )


def _file_per_field(folder: _Folder, options: FlatOptions) -> dict[str, Any] | None:
    """Return the arrays in `observations.csv` and its like; by episode, if each has a folder."""
    places: dict[str, dict[str, int]] = defaultdict(dict)
    for index, name in enumerate(folder.names):
        places[Path(name).parent.name][Path(name).name.partition(".")[0]] = index
    if not all(aliases.are_field_names(files, options.map) for files in places.values()):
        return None
    trees = {
        episode: {field: _as_one_array(folder.tree(index)) for field, index in files.items()}
        for episode, files in places.items()
    }
    return trees.get("", trees)


def _as_one_array(columns: Any) -> Any:
    """Join columns that have no names. Named ones stay a group, as some may be times or ids."""
    if not isinstance(columns, dict):
        return columns
    parts = {name: values for name, values in columns.items() if name != "index"}
    if len(parts) == 1:
        return next(iter(parts.values()))
    return np.column_stack([*parts.values()]) if "".join(parts).isdigit() else parts


def _reject_other_columns(folder: _Folder) -> None:
    """Count as bad the files whose columns are not those of most."""
    forms = {index: frozenset(_forms(table.arrays)) for index, table in folder.sound.items()}
    ((usual, _),) = Counter(forms.values()).most_common(1)
    for index, form in forms.items():
        if form != usual:
            differing = sorted({name for name, _ in form ^ usual})
            folder.faults[index] = (
                f"{folder.place(index)} has other columns than most files: it differs in "
                f"{listing(differing)}."
            )
            del folder.sound[index]


def _forms(arrays: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    """Yield each name, with the shape of its rows if they are vectors."""
    for name, values in arrays.items():
        yield name, values.shape[1:] if isinstance(values, np.ndarray) else ()


def _end_to_end(parts: list[Any]) -> Any:
    if not all(isinstance(part, np.ndarray) for part in parts):
        return [row for part in parts for row in part]
    if any(part.dtype == TEXT for part in parts):
        # One file's notes may all be numbers, or all be empty.
        parts = [
            part if part.dtype == TEXT else np.where(part == part, part.astype(str), "")
            for part in parts
        ]
    return np.concatenate(parts)
