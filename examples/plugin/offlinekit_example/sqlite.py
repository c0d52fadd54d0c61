"""Steps in an SQLite database: a row each, with the observation and the action as JSON."""

import json
import sqlite3
from contextlib import closing
from os import PathLike

from offlinekit import Dataset
from offlinekit.extend import Format, Probe, output_file, read_arrays

COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


def detect(probe: Probe) -> bool:
    return probe.head.startswith(b"SQLite format 3")


def read(probe: Probe, *, table: str = "steps") -> Dataset:
    """Read the steps of one table.

    Args:
        table: sqlite: the table that holds the steps.
    """
    with closing(sqlite3.connect(probe.path)) as database:
        query = f"SELECT {', '.join(COLUMNS)} FROM {_quoted(table)} ORDER BY rowid"
        rows = [map(json.loads, row) for row in database.execute(query)]
    columns = map(list, zip(*rows, strict=True))
    return read_arrays(probe, dict(zip(COLUMNS, columns, strict=True)))


def write(dataset: Dataset, target: str | PathLike[str]) -> None:
    with output_file(dataset, target) as path, closing(sqlite3.connect(path)) as database, database:
        database.execute(f"CREATE TABLE steps ({' TEXT, '.join(COLUMNS)} TEXT)")
        for episode in dataset.iter_episodes():
            columns = (map(json.dumps, episode[name].tolist()) for name in COLUMNS)
            rows = zip(*columns, strict=True)
            database.executemany("INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?)", rows)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


FORMAT = Format("sqlite", detect=detect, read=read, write=write)
