"""Being replaced by `arrays.options`."""

from offlinekit.formats.arrays.options import BoundaryHints

__all__ = ["BoundaryHints"]
