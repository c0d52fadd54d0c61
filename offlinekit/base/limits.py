"""Limits on what an input may declare. Each is far above real data; see docs/reference.md."""

from collections.abc import Hashable

MAX_STEPS = 2_000_000_000
MAX_ROW_BYTES = 256 << 20
MAX_FIELDS = 10_000
MAX_NESTING = 32
# For what is held whole in memory: all of an input's metadata, or a JSON or TOML file.
MAX_LOADED_BYTES = 1 << 30
# An input's arrays may declare this much in all, or MAX_INFLATION times its size if that is more.
UNQUESTIONED_BYTES = 256 << 20
MAX_INFLATION = 10_000
MAX_EXPRESSION_LENGTH = 2_000


class Tally:
    """A total of sizes, for a limit on a whole input. What is met again counts only once."""

    def __init__(self) -> None:
        self._sizes: dict[Hashable, int] = {}
        self._total = 0

    def add(self, key: Hashable, size: int) -> int:
        """Count `size` for `key`, in place of any earlier one. Returns the new total."""
        self._total += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        return self._total
