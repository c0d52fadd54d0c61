"""TorchRL's episode data (TED)."""

from offlinekit.formats.ted.writer import write

__all__ = ["write"]
