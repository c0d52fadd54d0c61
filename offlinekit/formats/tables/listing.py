"""Which files of a folder are tables. Detection uses it, so it imports nothing heavy."""

import re
from pathlib import Path

from offlinekit.fields import paths

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
# Hidden files include the `._name.csv` of macOS, and Excel's `~$name.xlsx` beside an open file.
_TABLE_NAME = re.compile(
    r"(?!\.|~\$).*\.((csv|tsv|jsonl|ndjson)(\.gz)?|parquet|pq|feather|xls[xm]?|ods)", re.IGNORECASE
)


def tables_in(folder: Path) -> list[Path]:
    """Return a folder's tables in natural order. If it has none, those of its numbered folders."""
    found = list(filter(is_table, folder.iterdir()))
    if not found:
        for inner in folder.glob("[!.]*/"):
            if re.search(r"\d", inner.name):
                found += filter(is_table, inner.iterdir())
    # Most JSON files hold settings, so only a series of them is taken for episodes.
    found = found or list(folder.glob("*[0-9]*.json"))
    visible = (path for path in found if not path.name.startswith("."))
    return sorted(visible, key=lambda path: (paths.natural_key(str(path).lower()), path))


def is_table(path: Path) -> bool:
    return bool(_TABLE_NAME.fullmatch(path.name)) and not path.is_dir()
