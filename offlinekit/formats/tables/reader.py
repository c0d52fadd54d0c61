"""Hands tables to the `arrays` format: one file as flat arrays, and a folder as its parts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, counted, listing, log, warn
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields.dtypes import as_text
from offlinekit.formats.arrays import aliases, axes
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.episodes import EpisodeTrees
from offlinekit.formats.arrays.reader import read_tree
from offlinekit.formats.format import Probe
from offlinekit.formats.tables.extras import with_rate, with_tasks
from offlinekit.formats.tables.files import Nested, read_table
from offlinekit.formats.tables.listing import tables_in
from offlinekit.formats.tables.names import Steps, is_known, steps_of
from offlinekit.formats.tables.options import TableOptions
from offlinekit.formats.tables.times import is_time
from offlinekit.storage.inputs import InputFile

# Gets a table's path, and returns more arrays that go with its rows.
Beside = Callable[[Path], dict[str, Any]]


def read(probe: Probe[TableOptions], beside: Beside | None = None) -> Dataset:
    where, options, source = probe.name, probe.options, Source(probe.base_name, "tables")
    if probe.path.is_dir():
        folder = _Folder(probe.path, where, options, beside)
        tables, names = list(folder.tables.values()), list(folder.tables)
        assemble = partial(_read_folder, folder, source)
    else:
        file = InputFile(probe.path, where)
        tables, names = [_steps_in(options, file)], [probe.base_name]
        assemble = partial(_read_file, file, tables[0], source)
    dataset = _with_rows_without_action(assemble, tables, options)
    for root in ("observations", "actions", "rewards"):
        place = next((t.first_empty[root] for t in tables if root in t.first_empty), None)
        if place and _holds_nan(dataset, root):
            warn("empty-cells", f"{place} is empty, and such cells are NaN. Find all with `check`.")
    dataset = with_tasks(_noting_cuts(dataset, tables, names))
    return dataset if options.fps else with_rate(dataset)


def _noting_cuts(dataset: Dataset, tables: list[Steps], names: list[str]) -> Dataset:
    """List as skipped the last episode of each file that was cut short."""
    (source,) = dataset.manifest.sources
    for table, name in zip(tables, names, strict=True):
        if table.unfinished is not None:
            reason = f"it is cut short, after {counted(table.unfinished, 'step')}"
            entry = {"episode": f"the last of {name}", "reason": reason}
            source = replace(source, skipped=(*source.skipped, entry))
    return replace(dataset, manifest=replace(dataset.manifest, sources=(source,)))


def _read_file(file: InputFile, steps: Steps, source: Source, options: TableOptions) -> Dataset:
    source = replace(source, size=file.size)
    return read_tree(
        steps.arrays,
        name=file.name,
        source=source,
        options=options,
        inputs=(file,),
        ends=steps.ends,
    )


def _with_rows_without_action(
    assemble: Callable[[TableOptions], Dataset], tables: list[Steps], options: TableOptions
) -> Dataset:
    """Where each episode's last or first row has no action, that row is only an observation."""
    gapped = [table for table in tables if len(table.without_action)]
    if not gapped or options.first_row or options.last_row or options.autoreset:
        return assemble(options)
    if any(table.without_action[-1] == table.rows - 1 for table in gapped):
        guess, which = replace(options, last_row="final"), "last"
        readings = [
            Reading("each episode's last row holds only the final observation", last_row="final"),
            Reading("those rows are steps", last_row="step"),
        ]
    elif any(table.without_action[0] == 0 for table in gapped):
        guess, which = replace(options, first_row="placeholder"), "first"
        readings = [
            Reading("each episode's first row holds only an observation", first_row="placeholder"),
            Reading("those rows are steps", first_row="step"),
        ]
    else:
        return assemble(options)
    with suppress(DataError):
        dataset = assemble(guess)
        count = sum(len(table.without_action) for table in gapped)
        if (dataset.episodes == count or options.limit) and not _holds_nan(dataset, "actions"):
            log.info(f"{dataset.name}: each episode's {which} row has no action, and is no step.")
            return dataset
    fact = f"it is empty, as in some episodes' {which} rows but not in those alone or in all"
    raise DoubtError(gapped[0].first_empty["actions"], fact, *readings)


def _holds_nan(dataset: Dataset, root: str) -> bool:
    for path in dataset.paths(root):
        field = dataset[path]
        if field.dtype.kind == "f" and any(np.isnan(block).any() for block in field.blocks()):
            return True
    return False


def _steps_in(options: TableOptions, file: InputFile) -> Steps:
    table = read_table(
        file.path, file.name, partial(is_known, tuple(options.map.values())), options
    )
    if isinstance(table, Nested):
        return Steps(table.tree)
    values = {title: column.values for title, column in table.columns.items()}
    firsts = {title: rows[0] for title, rows in values.items()}
    if axes.steps_member(firsts, options.map) is not None:  # Each row is an episode.
        return Steps([{k: v[row] for k, v in values.items()} for row in range(table.rows)])
    return steps_of(table, options)


def _steps_or_fault(options: TableOptions, file: InputFile) -> Steps | str:
    try:
        return _steps_in(options, file)
    except DataError as error:
        return error.message


class _Folder(EpisodeTrees):
    """The tables of a folder. Parsing costs too much to repeat, so all are kept in memory."""

    def __init__(
        self, folder: Path, where: str, options: TableOptions, beside: Beside | None
    ) -> None:
        found = tables_in(folder)
        if not found:
            raise DataError(f"{where}: it holds no tables, such as CSV files.")
        names = [as_text(path.relative_to(folder)) for path in found]
        self.inputs = tuple(
            InputFile(path, f"{where.rstrip('/')}/{name}")
            for path, name in zip(found, names, strict=True)
        )
        results = runner.in_processes(
            partial(_steps_or_fault, options), self.inputs, "Reading tables"
        )
        # The files that can be read, by name.
        self.tables: dict[str, Steps] = {}
        # By name: a recording's file, and its arrays or else what is wrong with the file.
        self._parts: dict[str, tuple[InputFile, Any]] = {}
        for name, file, steps in zip(names, self.inputs, results, strict=True):
            if isinstance(steps, str):
                self._parts[name] = file, DataError(steps)
                continue
            if beside:
                steps = replace(steps, arrays=steps.arrays | beside(file.path))
            self.tables[name] = steps
            for number, arrays in enumerate(_recordings(steps), 1):
                self._parts[name if number == 1 else f"{name} ({number})"] = file, arrays
        super().__init__(where, list(self._parts))
        self.are_recordings = _are_recordings(list(self.tables.values()), options)
        if self.are_recordings:
            self._reject_other_columns()

    def _reject_other_columns(self) -> None:
        """The files are to be joined, so those whose columns are not those of most are bad."""
        titles = {}
        for name, (_, arrays) in self._parts.items():
            if isinstance(arrays, dict):
                titles[name] = frozenset(arrays)
        ((usual, _),) = Counter(titles.values()).most_common(1)
        for name, own in titles.items():
            if own != usual:
                file, _ = self._parts[name]
                differing = listing(sorted(own ^ usual))
                fault = f"{file.name} has other columns than most files: it differs in {differing}."
                self._parts[name] = file, DataError(fault)

    def tree(self, index: int) -> Any:
        _, arrays = self._parts[self.names[index]]
        if isinstance(arrays, DataError):
            raise DataError(arrays.message)
        return arrays

    def place(self, index: int) -> str:
        return f"{self.where.rstrip('/')}/{self.names[index]}"

    def files(self, index: int) -> Iterable[Path]:
        file, _ = self._parts[self.names[index]]
        return file.files


def _are_recordings(tables: list[Steps], options: TableOptions) -> bool:
    """Whether some file holds several episodes, or only a stretch of one."""
    # Both an episode's last step and a row for its final observation may be flagged.
    last_rows = (
        2 if options.last_row == "final" or any(len(t.without_action) for t in tables) else 1
    )
    if any((table.flagged < table.rows - last_rows).any() for table in tables):
        return True
    ids = [table.ids for table in tables if table.ids is not None]
    # Files that all start with the same episode number each count on their own.
    if all(each[0] == ids[0][0] for each in ids):
        return False
    return any(before[-1] == after[0] for before, after in pairwise(ids))


def _recordings(steps: Steps) -> list[Any]:
    """Return the arrays of each recording that was appended to a file."""
    if len(steps.ends) == 0:
        return [steps.arrays]
    recordings = []
    for start, stop in pairwise([0, *(steps.ends + 1), steps.rows]):
        recordings.append({name: values[start:stop] for name, values in steps.arrays.items()})
    return recordings


def _read_folder(folder: _Folder, source: Source, options: TableOptions) -> Dataset:
    tree: Any = _file_per_field(folder, options)
    if tree is None:
        tree = folder
    else:
        source = replace(source, size=sum(file.size for file in folder.inputs))
    return read_tree(tree, name=folder.where, source=source, options=options, inputs=folder.inputs)


def _file_per_field(folder: _Folder, options: TableOptions) -> dict[str, Any] | None:
    """Return the arrays in `observations.csv` and its like; by episode, if each has a folder."""
    places: dict[str, dict[str, int]] = defaultdict(dict)
    for index, name in enumerate(folder.names):
        places[Path(name).parent.name][Path(name).name.partition(".")[0]] = index
    if not all(aliases.are_field_names(files, options.map) for files in places.values()):
        return None
    trees: dict[str, Any] = defaultdict(dict)
    for episode, files in places.items():
        for field, index in files.items():
            trees[episode] |= _arrays_in(field, folder.tree(index))
    return trees[""] if "" in trees else dict(trees)


def _arrays_in(field: str, columns: Any) -> dict[str, Any]:
    """Return the field that a file holds, and any times beside it, which are no part of it."""
    if not isinstance(columns, dict):
        return {field: columns}
    arrays, parts = {}, {}
    for name, values in columns.items():
        if is_time(name) and len(columns) > 1:
            arrays[f"{field}_times"] = {name: values}
        elif name != "index":
            parts[name] = values
    if len(parts) == 1:
        return arrays | {field: next(iter(parts.values()))}
    # Columns that have no names are joined. Named ones stay a group.
    return arrays | {
        field: np.column_stack([*parts.values()]) if "".join(parts).isdigit() else parts
    }
