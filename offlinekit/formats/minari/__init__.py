"""Minari datasets: every layout and storage in, HDF5 out."""

from offlinekit.formats.minari.ids import known_ids, listed_ids, open_id
from offlinekit.formats.minari.layout import detect
from offlinekit.formats.minari.reader import read
from offlinekit.formats.minari.writer import write

__all__ = ["detect", "known_ids", "listed_ids", "open_id", "read", "write"]
