"""Reads a folder's tables, arrays, pictures and videos as streams."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError, Setting, listing, log, suggestion
from offlinekit.base.types import Array, IndexArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import Form, Meaning
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.files import file_tree, hdf5_tree
from offlinekit.formats.arrays.frames import FileContents
from offlinekit.formats.format import Probe
from offlinekit.formats.streams.layout import (
    COMMANDED,
    Files,
    are_stamped,
    number_of,
    pictures_in,
    recordings_in,
)
from offlinekit.formats.streams.options import FolderOptions
from offlinekit.formats.streams.recordings import Recording, read_recordings
from offlinekit.formats.streams.stream import SECOND, Stream, Streams, Ticks
from offlinekit.formats.streams.survey import UnchosenError, entry_of
from offlinekit.formats.tables.cells import Table, as_numbers
from offlinekit.formats.tables.files import Nested, read_table
from offlinekit.formats.tables.listing import is_table
from offlinekit.formats.tables.names import is_known
from offlinekit.formats.tables.options import TableOptions
from offlinekit.formats.tables.times import is_time, nanoseconds
from offlinekit.storage.hdf5.guards import is_hdf5
from offlinekit.storage.hdf5.tree import Hdf5File
from offlinekit.storage.inputs import InputFile
from offlinekit.storage.media.pictures import PictureFrames
from offlinekit.storage.numpy.trees import flatten

_NUMBERING = re.compile(r"[\s_.:\-/]?\[?\d+\]?$")
# These columns count rows, and are no values.
_COUNTERS = ("", "index", "frame", "frame_index", "frame_id", "seq", *aliases.STEP_NUMBERS)
_ROLES = ("observations", "actions", "rewards", *paths.FLAGS)
_TEXT_COLUMNS = ("language", "instruction", "task")


def read(probe: Probe[FolderOptions]) -> Dataset:
    recordings = []
    for name, files in recordings_in(probe.path.absolute()):
        where = f"{probe.name.rstrip('/')}/{name}" if name else probe.name
        recordings.append(_Folder(name or probe.base_name, where, files, probe.options))
    if not recordings:
        raise DataError(f"{probe.name}: it holds no tables or arrays. Check the path.")
    return read_recordings(
        recordings, Source(probe.base_name, "streams"), probe.options, probe.name
    )


@dataclass
class _File:
    """The rows of one table, file of arrays or camera. A camera has one column, with no title."""

    name: str
    columns: dict[str, Field]
    rows: int
    times: IndexArray | None = None
    # Of a video: when each frame is shown.
    shown: IndexArray | None = None

    @property
    def is_camera(self) -> bool:
        return "" in self.columns

    @property
    def titles(self) -> list[str]:
        """The columns that hold values."""
        numeric = (title for title, column in self.columns.items() if column.is_numeric)
        return [title for title in numeric if self.is_camera or title.lower() not in _COUNTERS]

    def stream(self, titles: list[str]) -> Stream:
        assert self.times is not None
        is_whole = len(titles) == len(self.titles)
        name = self.name if is_whole else f"{self.name}.{_NUMBERING.sub('', titles[0])}"
        parts = [self.columns[title] for title in titles]
        if len(parts) == 1:
            return Stream(name, self.times, parts[0])
        blocks = [part[:].reshape(self.rows, -1) for part in parts]
        names = []
        for title, block in zip(titles, blocks, strict=True):
            width = block.shape[1]
            names += [title] if width == 1 else [f"{title}[{index}]" for index in range(width)]
        meaning = Meaning(names=tuple(names), forms=_forms(names))
        return Stream(
            name, self.times, views.with_description(ArrayField(np.hstack(blocks)), meaning)
        )


def _forms(names: list[str]) -> tuple[Form, ...]:
    """Four columns such as qx, qy, qz, qw say that they are a quaternion, and in which order."""
    forms = [Form()] * len(names)
    for first in range(len(names) - 3):
        four = [name.lower() for name in names[first : first + 4]]
        order = "".join(name[-1:] for name in four)
        if order in ("xyzw", "wxyz") and len({name[:-1] for name in four}) == 1:
            forms[first : first + 4] = [Form(rotation=f"quat-{order}")] * 4
    return tuple(forms)


# For each field: the columns that it takes of each file.
_Choice = dict[str, list[tuple[_File, list[str]]]]


class _Folder(Recording):
    def __init__(self, name: str, where: str, files: Files, options: FolderOptions) -> None:
        super().__init__(name, where, [*files.tables.values(), *files.cameras.values()])
        self.found, self.options = files, options

    def streams(self) -> Streams:
        tables = []
        for name, path in self.found.tables.items():
            tables += self._tables(name, path)
        cameras, unread = self._cameras()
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

    def _tables(self, name: str, path: Path) -> list[_File]:
        where = f"{self.where}: {path.name}"
        options = TableOptions(encoding=self.options.encoding, decimal=self.options.decimal)
        columns: dict[str, Field | Array] = {}
        if is_table(path):
            table = read_table(path, where, _is_looked_for, options)
            if isinstance(table, Nested):
                raise DataError(f"{where} is no table. Give each line one object.")
            columns = _arrays_of(table)
        elif is_hdf5(path):
            columns, _ = flatten(hdf5_tree(Hdf5File(path, self.options.allow_links).root), where)
        else:
            columns, _ = flatten(file_tree(InputFile(path, where), name, options), where)

        # Arrays of other lengths, in one file, are other streams.
        by_rows: dict[int, dict[str, Field]] = {}
        for title, values in columns.items():
            if values.shape and len(values):
                field = values if isinstance(values, Field) else ArrayField(values)
                by_rows.setdefault(len(field), {})[title or "index"] = field
        return [_timed(_File(name, fields, rows), where) for rows, fields in by_rows.items()]

    def _cameras(self) -> tuple[list[_File], list[str]]:
        """Return the cameras that are wanted, and the fields of the others, which stay shut."""
        cameras, unread, given = [], [], self.options.map
        for name, path in self.found.cameras.items():
            field = next((ours for ours in given if given[ours] == name), f"observations/{name}")
            if self.options.wants(field) and given.get(field) != "":
                cameras.append(self._camera(name, path))
            else:
                unread.append(field)
        return cameras, unread

    def _camera(self, name: str, path: Path) -> _File:
        where = f"{self.where}: {path.name}"
        if not path.is_dir():
            from offlinekit.storage.media.video import Frames, read_header

            video = read_header(path, where)
            clip = Frames(video, video.frames)
            shown = np.rint((clip.times - clip.times[0]) * SECOND).astype(np.int64)
            return _File(name, {"": clip}, len(clip), shown=shown)
        pictures = pictures_in(path)
        frames = PictureFrames.like_first(FileContents(pictures), where)
        if frames is None:
            raise DataError(f"{where}: {pictures[0].name} is no JPEG or PNG file. Copy it again.")
        camera = _File(name, {"": frames}, len(frames))
        if are_stamped(pictures):
            kind = float if "." in number_of(pictures[0]) else int
            camera.times = nanoseconds(np.array([kind(number_of(each)) for each in pictures]))
        return camera

    def _choice(self, files: list[_File], unread: list[str]) -> _Choice:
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

    def _named(self, name: str, files: list[_File]) -> list[tuple[_File, list[str]]]:
        """A name is a file's, a column's, or `FILE.COLUMN`. A column's may be a glob or a stem."""
        whole = [(file, file.titles) for file in files if file.name == name and file.titles]
        found = []
        for file in files:
            pattern = name.removeprefix(f"{file.name}.")
            titles = [
                title
                for title in file.titles
                if title == pattern or fnmatchcase(title, pattern) or _stem(title) == pattern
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

    def _clock(self, files: list[_File], choice: _Choice) -> _File | None:
        name = self.options.clock
        if name is None:
            return None
        return choice[name][0][0] if name in choice else self._named(name, files)[0][0]

    def _give_times(self, used: list[_File], files: list[_File]) -> str | None:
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

    def _borrowed(self, file: _File, timed: list[_File]) -> IndexArray | None:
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

    def _unpaired(self, files: list[_File]) -> DataError:
        counts = listing(f"{file.name} has {file.rows:,}" for file in files)
        untimed = next(file for file in reversed(files) if file.times is None)
        return DataError(
            f"{self.where}: its rows cannot be paired, as {untimed.name} has no times, and "
            f"{counts}. Give each table a timestamp column, and each camera a table such as "
            f"{untimed.name}_timestamps.csv; or leave a camera out with " + Setting("drop") + "."
        )


def _arrays_of(table: Table) -> dict[str, Field | Array]:
    arrays: dict[str, Field | Array] = {}
    for title, column in table.columns.items():
        first = column.values[0]
        is_dates = is_time(title) and isinstance(first, str) and ":" in first
        column = column if is_dates else as_numbers(column)
        if column.spoilt and not is_dates:
            row, fault = column.spoilt
            raise DataError(f"{table.name}: {table.place(row)}: {title} " + fault + ".")
        if is_time(title) and column.first_empty is not None:
            place = table.place(column.first_empty)
            raise DataError(
                f"{table.name}: {place}: {title} is empty. Fill it in, or delete the row."
            )
        if isinstance(column.values, np.ndarray):
            arrays[title] = column.values
    return arrays


def _is_looked_for(title: str) -> bool:
    return is_time(title) or is_known((), title)


def _stem(title: str) -> str:
    return _NUMBERING.sub("", title) or title


def _timed(file: _File, where: str) -> _File:
    """Take a file's times out of its columns."""
    for title, column in file.columns.items():
        if aliases.spelling(title) in aliases.EPISODE_IDS and len(set(column[:].flat)) > 1:
            raise DataError(
                f"{where}: {title} changes, but a recording is one episode. Give each a folder, or "
                "read the table alone."
            )
    titles = [title for title in file.columns if is_time(title.rpartition("/")[2])]
    if len(file.columns) == 1 and not titles and is_time(file.name.rpartition("_")[2]):
        titles = list(file.columns)
    if not titles:
        return file
    values = file.columns[titles[0]][:].reshape(file.rows, -1)[:, 0]
    times = nanoseconds(values, titles[0].rpartition("/")[2])
    if times is None:
        raise DataError(
            f"{where}: {titles[0]} has a cell that is no time, or does not show its unit. Fill in "
            "every cell, and call it timestamp_s, timestamp_ms, timestamp_us or timestamp_ns."
        )
    columns = {title: column for title, column in file.columns.items() if title not in titles}
    return replace(file, columns=columns, times=times)


def _usual_fields(file: _File, titles: list[str]) -> dict[str, list[str]]:
    """Return the columns of each field, by the names of the columns or else of the file."""
    if file.is_camera:
        return {f"observations/{file.name}": titles} if titles else {}
    stems: dict[str, list[str]] = {}
    for title in titles:
        stems.setdefault(_stem(title), []).append(title)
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
        # A flag that is set at every end, or at none, does not say how this episode ended.
        is_done = aliases.spelling(theirs) in (*aliases.DONE, *aliases.NOT_DONE)
        if paths.root_of(ours) in _ROLES and not is_done:
            roles[ours] = aliases.members(theirs, stems)
    return {role: names for role, names in roles.items() if names}


def _texts(tables: list[_File]) -> dict[str, str]:
    for table in tables:
        for title, column in table.columns.items():
            if title.lower() in _TEXT_COLUMNS and column.kind == "text":
                return {"language": str(column[0])}
    return {}


def _unchosen(where: str, files: list[_File], choice: _Choice) -> UnchosenError:
    entries = []
    for file in files:
        times = np.zeros(file.rows, np.int64) if file.times is None else np.sort(file.times)
        members = [] if file.is_camera else list(dict.fromkeys(map(_stem, file.titles)))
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
