"""D4RL: one HDF5 file of flat arrays, by its path or by its id."""

from offlinekit.formats.d4rl.ids import known_ids, listed_ids, open_id
from offlinekit.formats.d4rl.reader import detect, read
from offlinekit.formats.d4rl.writer import write

__all__ = ["detect", "known_ids", "listed_ids", "open_id", "read", "write"]
