"""Minari datasets: every layout and storage in, HDF5 out."""

from offlinekit.formats.minari.layout import detect
from offlinekit.formats.minari.reader import read


def open_id(text: str, options: object) -> None:
    return None


def known_ids() -> list[str]:
    return []


__all__ = ["detect", "known_ids", "open_id", "read"]
