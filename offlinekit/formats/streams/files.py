"""Opens one file of a recording: a table, arrays, a video or a folder of pictures."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import Array, IndexArray
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import Form, Meaning
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.files import file_tree, hdf5_tree
from offlinekit.formats.arrays.frames import FileContents
from offlinekit.formats.streams.layout import (
    are_stamped,
    number_of,
    pictures_in,
)
from offlinekit.formats.streams.options import FolderOptions
from offlinekit.formats.streams.stream import SECOND, Stream
from offlinekit.formats.tables.cells import Table, as_numbers
from offlinekit.formats.tables.files import Nested, read_table
from offlinekit.formats.tables.listing import is_table
from offlinekit.formats.tables.names import is_known
from offlinekit.formats.tables.times import is_time, nanoseconds
from offlinekit.storage.hdf5.guards import is_hdf5
from offlinekit.storage.hdf5.tree import Hdf5File
from offlinekit.storage.inputs import InputFile
from offlinekit.storage.media.pictures import PictureFrames
from offlinekit.storage.numpy.trees import flatten

_NUMBERING = re.compile(r"[\s_.:\-/]?\[?\d+\]?$")
# These columns count rows, and are no values.
_COUNTERS = ("", "index", "frame", "frame_index", "frame_id", "seq", *aliases.STEP_NUMBERS)


@dataclass
class File:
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


def open_table(name: str, path: Path, where: str, options: FolderOptions) -> list[File]:
    where, options = f"{where}: {path.name}", replace(options, drop=())
    columns: dict[str, Field | Array] = {}
    if is_table(path):
        table = read_table(path, where, _is_looked_for, options)
        if isinstance(table, Nested):
            raise DataError(f"{where} is no table. Give each line one object.")
        columns = _arrays_of(table)
    elif is_hdf5(path):
        columns, _ = flatten(hdf5_tree(Hdf5File(path, options.allow_links).root), where)
    else:
        columns, _ = flatten(file_tree(InputFile(path, where), name, options), where)

    # Arrays of other lengths, in one file, are other streams.
    by_rows: dict[int, dict[str, Field]] = {}
    for title, values in columns.items():
        if values.shape and len(values):
            field = values if isinstance(values, Field) else ArrayField(values)
            by_rows.setdefault(len(field), {})[title or "index"] = field
    return [File(name, fields, rows) for rows, fields in by_rows.items()]


def open_camera(name: str, path: Path, where: str) -> File:
    where = f"{where}: {path.name}"
    if not path.is_dir():
        from offlinekit.storage.media.video import Frames, read_header

        video = read_header(path, where)
        clip = Frames(video, video.frames)
        shown = np.rint((clip.times - clip.times[0]) * SECOND).astype(np.int64)
        return File(name, {"": clip}, len(clip), shown=shown)
    pictures = pictures_in(path)
    frames = PictureFrames.like_first(FileContents(pictures), where)
    if frames is None:
        raise DataError(f"{where}: {pictures[0].name} is no JPEG or PNG file. Copy it again.")
    camera = File(name, {"": frames}, len(frames))
    if are_stamped(pictures):
        kind = float if "." in number_of(pictures[0]) else int
        camera.times = nanoseconds(np.array([kind(number_of(each)) for each in pictures]))
    return camera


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


def stem_of(title: str) -> str:
    return _NUMBERING.sub("", title) or title


def with_times(file: File, where: str) -> File:
    """Take a file's times out of its columns."""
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
