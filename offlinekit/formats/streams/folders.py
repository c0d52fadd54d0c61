"""Reads a folder's tables, arrays, pictures and videos as streams."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy as np

from offlinekit.base.messages import DataError, Setting, listing, log, suggestion
from offlinekit.base.types import IndexArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.recut import recut
from offlinekit.formats.format import InapplicableOptionError, Probe
from offlinekit.formats.streams.files import File, open_camera, open_table, stem_of, with_times
from offlinekit.formats.streams.layout import (
    COMMANDED,
    Files,
    recordings_in,
)
from offlinekit.formats.streams.options import FolderOptions
from offlinekit.formats.streams.recordings import Recording, read_recordings
from offlinekit.formats.streams.stream import SECOND, Streams, Ticks
from offlinekit.formats.streams.survey import UnchosenError, entry_of
from offlinekit.formats.tables import reader as tables_reader
from offlinekit.formats.tables.listing import tables_in
from offlinekit.formats.tables.times import is_time

_ROLES = ("observations", "actions", "rewards", *paths.FLAGS)
_TEXT_COLUMNS = ("language", "instruction", "task")


def read(probe: Probe[FolderOptions]) -> Dataset:
    recordings = []
    for name, files in recordings_in(probe.path.absolute()):
        where = f"{probe.name.rstrip('/')}/{name}" if name else probe.name
        recordings.append(_Folder(name or probe.base_name, where, files, probe.options))
    if not recordings:
        raise DataError(f"{probe.name}: it holds no tables or arrays. Check the path.")
    options, tables = probe.options, [path for each in recordings for path in each.tables]
    if tables == tables_in(probe.path.absolute()):
        first = _first_sound(recordings)
        if first and first.goes_by_row(options):
            return _read_by_row(probe, recordings, first)
    for name in ("axes", "autoreset", "first_row", "last_row", "filled_rows", "oldest_row"):
        if getattr(options, name):
            fact = f"{probe.name}: " + Setting(name) + " does not apply to streams."
            raise InapplicableOptionError(fact, name)
    dataset = read_recordings(recordings, Source(probe.base_name, "streams"), options, probe.name)
    return recut(dataset, options)


class _Opened(NamedTuple):
    """One recording, whose files are opened once to decide how all are read."""

    found: Files
    tables: list[File]
    cameras: list[File]

    def goes_by_row(self, options: FolderOptions) -> bool:
        """Whether it is one table with a frame for each row, and no other steps are asked for."""
        asks_for_steps = options.clock or options.align or options.max_age is not None
        if len(self.found.tables) > 1 or asks_for_steps:
            return False
        table, *others = self.tables
        fit = (each.times is None and 0 <= each.rows - table.rows <= 1 for each in self.cameras)
        return all(fit) and not others and not (options.fps and any(map(is_time, table.columns)))

    @property
    def stems(self) -> list[str]:
        """What its columns are called: each alone, and numbered ones together."""
        titles = [title for file in self.tables for title in file.columns]
        return list(dict.fromkeys([*map(stem_of, titles), *titles]))


def _first_sound(recordings: list["_Folder"]) -> _Opened | None:
    for recording in recordings:
        with suppress(DataError):  # Reading it will say what is wrong.
            tables = recording.open_tables()
            if tables:
                cameras, _ = recording.open_cameras()
                return _Opened(recording.found, tables, cameras)
    return None


def _read_by_row(
    probe: Probe[FolderOptions], recordings: list["_Folder"], first: _Opened
) -> Dataset:
    """One table and a frame for each row need no lining up. It keeps its flags and episodes."""
    options = probe.options
    cameras = {name: f"observations/{name}" for name in first.found.cameras}
    names = {field: name for name, field in cameras.items() if name not in options.map.values()}
    # Beside cameras, observations are a group.
    usual = aliases.with_aliases(first.stems, options.map)
    for root in ("observations", "next_observations"):
        if usual.get(root):
            names[f"{root}/state"] = usual[root]
    given = {field: name for field, name in options.map.items() if f"{field}/state" not in names}
    by_table = {each.tables[0]: each for each in recordings}

    def frames(table: Path) -> dict[str, Field]:
        own = by_table[table]
        opened = (open_camera(name, path, own.where) for name, path in own.found.cameras.items())
        return {camera.name: camera.columns[""] for camera in opened}

    probe.options = replace(options, map=names | given)
    dataset = tables_reader.read(probe, frames)
    shown = next((each.shown for each in first.cameras if each.shown is not None), None)
    if shown is None or options.fps or dataset.manifest.sources[0].fps:
        return dataset
    rate = round(Ticks(shown).rate, 2)
    return replace(dataset, manifest=dataset.manifest.with_fps(rate, dataset.name))


# For each field: the columns that it takes of each file.
_Choice = dict[str, list[tuple[File, list[str]]]]


class _Folder(Recording):
    def __init__(self, name: str, where: str, files: Files, options: FolderOptions) -> None:
        super().__init__(name, where, [*files.tables.values(), *files.cameras.values()])
        self.found, self.options = files, options
        self.tables = list(files.tables.values())

    def open_tables(self) -> list[File]:
        files = []
        for name, path in self.found.tables.items():
            files += open_table(name, path, self.where, self.options)
        return files

    def streams(self) -> Streams:
        tables = [with_times(file, f"{self.where}: {file.name}") for file in self.open_tables()]
        cameras, unread = self.open_cameras()
        for table in tables:
            _require_one_episode(table, self.where)
        files = [*tables, *cameras]
        choice = self._choice(files, unread)
        used = {file.name: file for parts in choice.values() for file, _ in parts}
        clock = self._clock(files, choice)
        times = self._give_times([*used.values(), *filter(None, [clock])], files)
        fields = {}
        for field, parts in choice.items():
            fields[field] = [file.stream(titles) for file, titles in parts]
        ticks = Ticks(np.sort(clock.times)) if clock and clock.times is not None else None
        return Streams(fields, times, ticks, _texts(tables), tuple(unread))

    def open_cameras(self) -> tuple[list[File], list[str]]:
        """Return the cameras that are wanted, and the fields of the others, which stay shut."""
        cameras, unread, given = [], [], self.options.map
        for name, path in self.found.cameras.items():
            field = next((ours for ours in given if given[ours] == name), f"observations/{name}")
            if self.options.wants(field) and given.get(field) != "":
                cameras.append(open_camera(name, path, self.where))
            else:
                unread.append(field)
        return cameras, unread

    def _choice(self, files: list[File], unread: list[str]) -> _Choice:
        """Take the fields that `map` names, and then those whose names are usual."""
        given, choice = self.options.map, {}
        for path, names in given.items():
            if names and self.options.wants(path):
                choice[path] = [part for n in names.split(",") for part in self._named(n, files)]
            elif names:
                unread.append(path)
        taken = {(file.name, t) for parts in choice.values() for file, ts in parts for t in ts}
        stated = {
            paths.root_of(path) for path, parts in choice.items() if not parts[0][0].is_camera
        }
        stated |= {path for path in given if path not in choice}

        unknown = []
        for file in files:
            titles = [title for title in file.titles if (file.name, title) not in taken]
            usual = _usual_fields(file, titles)
            if titles and not usual and len(titles) == len(file.titles):
                unknown.append(file.name)
            for path, columns in usual.items():
                if not self.options.wants(path):
                    unread.append(path)
                elif file.is_camera or paths.root_of(path) not in stated:
                    choice.setdefault(path, []).append((file, columns))
        if not given and (unknown or "actions" not in [*choice, *unread]):
            raise _unchosen(self.where, files, choice)
        if unknown:
            log.info(
                f"{self.where}: {listing(unknown)} is in no "
                + Setting("map")
                + ", and is not read."
            )
        if "observations" in choice and len(paths.under(choice, "observations")) > 1:
            choice = {
                ("observations/state" if p == "observations" else p): choice[p] for p in choice
            }
        return choice

    def _named(self, name: str, files: list[File]) -> list[tuple[File, list[str]]]:
        """A name is a file's, a column's, or `FILE.COLUMN`. A column's may be a glob or a stem."""
        whole = [(file, file.titles) for file in files if file.name == name and file.titles]
        found = []
        for file in files:
            pattern = name.removeprefix(f"{file.name}.")
            titles = [
                title
                for title in file.titles
                if title == pattern or fnmatchcase(title, pattern) or stem_of(title) == pattern
            ]
            found += [(file, titles)] if titles and not file.is_camera else []
        if len(whole or found) == 1:
            return whole or found
        if found:
            choices = listing(f"{file.name}.{name}" for file, _ in found)
            raise DataError(f"{self.where}: several files have {name}. Say which: {choices}.")
        known = [file.name for file in files]
        known += [f"{file.name}.{title}" for file in files for title in file.titles if title]
        raise DataError(f"{self.where} has no stream {name}. {suggestion(name, known)}")

    def _clock(self, files: list[File], choice: _Choice) -> File | None:
        name = self.options.clock
        if name is None:
            return None
        return choice[name][0][0] if name in choice else self._named(name, files)[0][0]

    def _give_times(self, used: list[File], files: list[File]) -> str | None:
        """A file without times has those of another with as many rows, or else goes by row."""
        timed = [file for file in files if file.times is not None]
        untimed = [file for file in used if file.times is None]
        if timed:
            for file in untimed:
                file.times = self._borrowed(file, timed)
            return "timestamps"

        rows = min(file.rows for file in used)
        # A camera may have one more frame, from after the last step.
        if any(file.rows > rows + file.is_camera for file in used):
            raise self._unpaired(used)
        shown = next((file.shown for file in used if file.shown is not None), None)
        for file in used:
            file.columns = {title: views.first_rows(c, rows) for title, c in file.columns.items()}
            file.rows, file.times = rows, np.arange(rows) if shown is None else shown[:rows]
        return None if shown is None or self.options.fps else "times of the video"

    def _borrowed(self, file: File, timed: list[File]) -> IndexArray | None:
        alike = [other for other in timed if other.rows == file.rows]
        # As in wrist_timestamps.csv, beside wrist.mp4.
        alike = [other for other in alike if other.name.startswith(file.name)] or alike
        if alike and all(np.array_equal(other.times, alike[0].times) for other in alike):  # type: ignore[arg-type]
            return alike[0].times
        starts = [abs(other.times[0]) for other in timed if other.times is not None]
        # Times that count from the start of the recording are on a video's clock.
        if file.shown is not None and not alike and min(starts) < SECOND / 10:
            return file.shown
        raise self._unpaired([file, *timed])

    def _unpaired(self, files: list[File]) -> DataError:
        counts = listing(f"{file.name} has {file.rows:,}" for file in files)
        untimed = next(file for file in reversed(files) if file.times is None)
        return DataError(
            f"{self.where}: its rows cannot be paired, as {untimed.name} has no times, and "
            f"{counts}. Give each table a timestamp column, and each camera a table such as "
            f"{untimed.name}_timestamps.csv; or leave a camera out with " + Setting("drop") + "."
        )


def _require_one_episode(file: File, where: str) -> None:
    for title, column in file.columns.items():
        name = aliases.spelling(title)
        if name in (*aliases.EPISODE_IDS, *aliases.DONE):
            values = column[:].reshape(file.rows, -1)[:, 0]
            changes = np.count_nonzero(values[1:] != values[:-1])
            if changes > (name in aliases.DONE):
                raise DataError(
                    f"{where}: {title} shows that {file.name} holds several episodes, but a "
                    "recording is one. Give each a folder, or read the table alone."
                )


def _usual_fields(file: File, titles: list[str]) -> dict[str, list[str]]:
    """Return the columns of each field, by the names of the columns or else of the file."""
    if file.is_camera:
        return {f"observations/{file.name}": titles} if titles else {}
    stems: dict[str, list[str]] = {}
    for title in titles:
        stems.setdefault(stem_of(title), []).append(title)
    roles = _roles(stems)
    own = next(iter(_roles({file.name: []})), None)
    if own and titles and roles.keys() <= {own}:
        return {own: [t for each in stems.values() for t in sorted(each, key=paths.natural_key)]}
    fields = {}
    for role, names in roles.items():
        fields[role] = [t for name in names for t in sorted(stems.pop(name), key=paths.natural_key)]
    if own and own not in fields and stems:
        return fields | {own: [title for columns in stems.values() for title in columns]}
    return fields and fields | {f"infos/{stem}": columns for stem, columns in stems.items()}


def _roles(stems: Mapping[str, list[str]]) -> dict[str, list[str]]:
    found = aliases.with_aliases(stems, {})
    roles = {}
    for ours, theirs in found.items():
        is_inverted = aliases.spelling(theirs) in aliases.NOT_DONE
        if paths.root_of(ours) in _ROLES and not is_inverted:
            roles[ours] = aliases.members(theirs, stems)
    return {role: names for role, names in roles.items() if names}


def _texts(tables: list[File]) -> dict[str, str]:
    for table in tables:
        for title, column in table.columns.items():
            if title.lower() in _TEXT_COLUMNS and column.kind == "text":
                return {"language": str(column[0])}
    return {}


def _unchosen(where: str, files: list[File], choice: _Choice) -> UnchosenError:
    entries = []
    for file in files:
        times = np.zeros(file.rows, np.int64) if file.times is None else np.sort(file.times)
        members = [] if file.is_camera else list(dict.fromkeys(map(stem_of, file.titles)))
        kind = "camera" if file.is_camera else "table"
        entries.append(entry_of(file.name, kind, [Ticks(times)], members))
    tables = [file.name for file in files if file.titles and not file.is_camera]
    commands = [name for name in tables if COMMANDED.search(name)]
    others = [name for name in tables if name not in commands]
    suggested = {}
    if "observations" not in choice and others:
        suggested["observations/state"] = ",".join(others)
    if "actions" not in choice:
        suggested["actions"] = ",".join(commands) or "FILE.COLUMN"
    return UnchosenError(where, entries, suggested or {f"infos/{tables[-1]}": tables[-1]})
