"""Tables with a row per step: CSV, TSV, JSON and Parquet, as one file or a folder."""

import re
from pathlib import Path

from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.format import Format, Probe

# Hidden files include the `._name.csv` that macOS leaves beside each file.
_TABLE_NAME = re.compile(
    r"[^.].*\.((csv|tsv|jsonl|ndjson)(\.gz)?|parquet|pq|feather)", re.IGNORECASE
)


def tables_in(folder: Path) -> list[Path]:
    """Return a folder's tables in natural order. If it has none, those of its numbered folders."""
    numbered = [path for path in folder.glob("[!.]*/") if re.search(r"\d", path.name)]
    found = (
        list(filter(_is_table, folder.iterdir()))
        or [path for inner in numbered for path in inner.iterdir() if _is_table(path)]
        # Most JSON files hold settings, so only a series of them is taken for episodes.
        or list(folder.glob("*[0-9]*.json"))
    )
    visible = (path for path in found if not path.name.startswith("."))
    return sorted(visible, key=lambda path: (paths.natural_key(str(path).lower()), path))


def _is_table(path: Path) -> bool:
    return bool(_TABLE_NAME.fullmatch(path.name)) and not path.is_dir()


def detect(probe: Probe[FlatOptions]) -> bool:
    if probe.path.is_dir():
        return bool(tables_in(probe.path))
    if probe.head.startswith(b"version https://git-lfs"):
        return False
    # In a folder, files with these endings are mostly something else.
    is_named = probe.path.name.lower().endswith((".json", ".json.gz", ".txt", ".dat"))
    return is_named or probe.head.startswith((b"PAR1", b"ARROW1")) or _is_table(probe.path)


def read(probe: Probe[FlatOptions]) -> Dataset:
    from offlinekit.formats.tables import reader

    return reader.read(probe)


# After `arrays`: a folder of arrays often has a table of results beside them.
FORMAT = Format("tables", detect=detect, read=read, options=FlatOptions, tried=95)
