"""Tables with a row per step: CSV, TSV, JSON, Parquet and workbooks, as one file or a folder."""

from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.format import Format, Probe
from offlinekit.formats.tables.listing import is_table, tables_in
from offlinekit.formats.tables.options import TableOptions


def detect(probe: Probe[TableOptions]) -> bool:
    if probe.path.is_dir():
        return bool(tables_in(probe.path))
    if probe.head.startswith(b"version https://git-lfs"):
        return False
    # In a folder, files with these endings are mostly something else.
    is_named = probe.path.name.lower().endswith((".json", ".json.gz", ".txt", ".dat"))
    return is_named or probe.head.startswith((b"PAR1", b"ARROW1")) or is_table(probe.path)


def read(probe: Probe[TableOptions]) -> Dataset:
    from offlinekit.formats.tables import reader

    return reader.read(probe)


# After `arrays`: a folder of arrays often has a table of results beside them.
FORMAT = Format("tables", detect=detect, read=read, options=TableOptions, tried=95)
