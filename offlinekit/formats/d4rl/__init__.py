"""D4RL: one HDF5 file of flat arrays."""

from offlinekit.formats.d4rl.reader import detect, read
from offlinekit.formats.d4rl.writer import write

__all__ = ["detect", "read", "write"]


def open_id(text: str, options: object) -> None:
    return None


def known_ids() -> list[str]:
    return []
