"""Tables with a row per step: CSV, TSV, JSON Lines and Parquet, as one file or a folder."""

import re
from pathlib import Path

from offlinekit.core import paths
from offlinekit.core.dataset import Dataset
from offlinekit.formats.flat.options import FlatOptions
from offlinekit.formats.format import Format
from offlinekit.formats.probe import Probe

# Hidden files include the `._name.csv` that macOS leaves beside each file.
_TABLE_NAME = re.compile(r"[^.].*\.((csv|tsv|jsonl|ndjson)(\.gz)?|parquet|pq)", re.IGNORECASE)


def tables_in(folder: Path) -> list[Path]:
    """Return a folder's tables in natural order. If it has none, those of its numbered folders."""
    found = list(filter(_is_table, folder.iterdir()))
    if not found:
        numbered = (path for path in folder.glob("[!.]*/") if re.search(r"\d", path.name))
        found = [path for inner in numbered for path in inner.iterdir() if _is_table(path)]
    return sorted(found, key=lambda path: (paths.natural_key(str(path).lower()), path))


def _is_table(path: Path) -> bool:
    return bool(_TABLE_NAME.fullmatch(path.name)) and not path.is_dir()


def detect(probe: Probe[FlatOptions]) -> bool:
    if probe.path.is_dir():
        return bool(tables_in(probe.path))
    if probe.path.suffix.lower() == ".json":
        return re.match(rb"\s*\[\s*{", probe.head) is not None
    is_pointer = probe.head.startswith(b"version https://git-lfs")
    return probe.head.startswith(b"PAR1") or (_is_table(probe.path) and not is_pointer)


def read(probe: Probe[FlatOptions]) -> Dataset:
    from offlinekit.formats.tables import reader

    return reader.read(probe)


# After `arrays`: a folder of arrays often has a table of results beside them.
FORMAT = Format("tables", detect=detect, read=read, options=FlatOptions, tried=95)
