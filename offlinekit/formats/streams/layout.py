"""Finds the recordings in a folder, and the file or folder of each of their streams."""

import gzip
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from offlinekit.base.messages import DataError
from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_text
from offlinekit.formats.tables.listing import is_table
from offlinekit.formats.tables.times import is_time

_ARRAYS = (".npy", ".npz", ".h5", ".hdf5")
_PICTURES = (".jpg", ".jpeg", ".png")
_VIDEOS = (".mp4", ".mov")
# A picture's number or time is the last in its name.
_NUMBER = re.compile(r"(\d+(\.\d+)?)(?=\D*$)")
# No counter reaches this many digits, and a clock's seconds have them.
_STAMP_DIGITS = 10
# What training runs leave beside their logs.
_NO_CAMERA = re.compile(r"plot|fig|eval|rl-video|checkpoint", re.IGNORECASE)
_TEXTS = (".csv", ".tsv", ".jsonl", ".ndjson")
_HEADER_BYTES, _MOST_LINES_ABOVE = 1 << 16, 20
_OBSERVED = re.compile("obs|state|joint|follower", re.IGNORECASE)
COMMANDED = re.compile("action|command|cmd|target|leader", re.IGNORECASE)


class Files(NamedTuple):
    """One recording, by the names of its streams. A camera is a video, or a folder of pictures."""

    tables: dict[str, Path]
    cameras: dict[str, Path]


def has_streams(folder: Path) -> bool:
    """Whether a folder holds more than the formats `tables` and `arrays` would read rightly."""
    for _, files in recordings_in(folder):
        has_table = any(map(is_table, files.tables.values()))
        for camera in files.cameras.values():
            if has_table or not camera.is_dir() or are_stamped(pictures_in(camera)):
                return True
        tables = {name: path for name, path in files.tables.items() if is_table(path)}
        headers = [*filter(None, map(_timed_header, tables.values()))] if len(tables) > 1 else []
        # Tables with the same columns, such as train.csv and valid.csv, are mostly episodes.
        are_twins = all(any(map(role.search, tables)) for role in (_OBSERVED, COMMANDED))
        return len(headers if are_twins else set(headers)) > 1
    return False


def recordings_in(folder: Path) -> Iterator[tuple[str, Files]]:
    """Yield the name and the files of each. A folder that is one recording has no name."""
    entries = _listing(folder)
    tables = list(filter(_holds_numbers, entries))
    inner = [(as_text(entry.name), entry) for entry in entries if entry.is_dir()]
    for name, entry in inner:
        # With episodes in folders, a table beside them is a summary.
        if not tables or re.search(r"\d", name):
            files = _files_of(_listing(entry))
            if files.tables and not _is_series(files.tables):
                tables = []
                yield name, files
    if not _is_series(map(_stem, tables)):
        if tables:
            yield "", _files_of(entries)
        return
    # episode_0.csv, with episode_0.mp4 or episode_0_wrist/ beside it.
    for name in dict.fromkeys(re.sub(r"(?<=\d)\D*$", "", _stem(table)) for table in tables):
        own = [entry for entry in entries if re.match(re.escape(name) + r"(?!\d)", entry.name)]
        yield name, _files_of(own, name)


def _files_of(entries: list[Path], prefix: str = "") -> Files:
    def name_of(entry: Path, default: str) -> str:
        return _stem(entry).removeprefix(prefix).strip("_-. ") or default

    tables = {name_of(entry, "table"): entry for entry in entries if _holds_numbers(entry)}
    cameras = {}
    for entry in entries:
        if _NO_CAMERA.search(entry.name):
            continue
        if _is_camera(entry):
            cameras[name_of(entry, "camera")] = entry
        elif entry.is_dir():  # Such as videos/wrist.mp4, or images/wrist/.
            for inner in filter(_is_camera, _listing(entry)):
                if not _NO_CAMERA.search(inner.name) and "episode" not in inner.name:
                    name = _stem(inner)
                    cameras[f"{entry.name}_{name}" if name in cameras else name] = inner
    return Files(tables, cameras)


def _listing(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*"), key=lambda entry: paths.natural_key(entry.name))


def _stem(path: Path) -> str:
    return as_text(path.name.partition(".")[0])


def _holds_numbers(path: Path) -> bool:
    return is_table(path) or (path.suffix.lower() in _ARRAYS and path.is_file())


def _is_series(names: Iterable[str]) -> bool:
    """Whether all are numbered, and some differ only in their number."""
    patterns = [re.sub(r"\d+", "0", name) for name in names]
    return len(set(patterns)) < len(patterns) and all("0" in pattern for pattern in patterns)


def _is_camera(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in _VIDEOS
    return len(pictures_in(path)) > 1


def pictures_in(folder: Path) -> list[Path]:
    """Return a folder's pictures in the order of their numbers, if they are one series."""
    files = [file for file in folder.glob("[!.]*") if file.suffix.lower() in _PICTURES]
    if len({_NUMBER.sub("/", file.stem) for file in files}) != 1 or not number_of(files[0]):
        return []
    return sorted(files, key=lambda file: (float(number_of(file)), file.name))


def number_of(picture: Path) -> str:
    match = _NUMBER.search(picture.stem)
    return match[0] if match else ""


def are_stamped(pictures: list[Path]) -> bool:
    """Whether their numbers are times."""
    number = number_of(pictures[0])
    return "." in number or len(number.lstrip("0")) >= _STAMP_DIGITS


def _timed_header(table: Path) -> tuple[str, ...]:
    """Return the words of the line that names a column of times, or none if no early line does."""
    if not table.name.lower().removesuffix(".gz").endswith(_TEXTS):
        from offlinekit.formats.tables.files import Nested, read_table
        from offlinekit.formats.tables.options import TableOptions

        with suppress(DataError):  # Whichever format reads it will say what is wrong.
            read = read_table(table, table.name, is_time, TableOptions())
            if not isinstance(read, Nested) and any(map(is_time, read.columns)):
                return tuple(read.columns)
        return ()
    with gzip.open(table) if table.suffix == ".gz" else open(table, "rb") as file:
        # Only ASCII words are looked for, and UTF-16 differs from that by its zeros.
        lines = file.read(_HEADER_BYTES).replace(b"\0", b"").decode("latin-1").splitlines()
    for line in lines[:_MOST_LINES_ABOVE]:
        words = tuple(re.findall(r"[A-Za-z]\w*", line))
        if any(map(is_time, words)):
            return words
    return ()
