"""The transforms that evaluation must replay, as the manifest keeps them, in order.

    {"type": "normalize", "field": PATH, "method": NAME, "offset": ..., "scale": ...,
     "eps": 0.0, "clip": null or [low, high]}
    {"type": "absorb", "style": NAME}

Offsets, scales and clip bounds are numbers or nested lists that broadcast against one row of the
field as it now stands, less any indicator column: a stage that renames, slices or joins fields
rewrites them to match. A null bound does not clip.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import dropwhile
from typing import Self

import numpy as np

from offlinekit.core.manifest import Manifest, strict_json
from offlinekit.core.types import Array, FloatArray, Json

# Few enough to stay in the cache, and enough that threads seldom trade the GIL.
_TILE_VALUES = 1 << 16


@dataclass(frozen=True, eq=False)
class Affine:
    """`clip((x - offset) / scale)` on one field."""

    field: str
    method: str
    offset: FloatArray
    scale: FloatArray
    eps: float = 0.0
    clip: tuple[FloatArray, FloatArray] | None = None

    @property
    def is_edit(self) -> bool:
        """Whether it came from `edit`, with the user's own numbers, and not from statistics."""
        return self.method in ("scale", "clip")

    def apply(self, values: Array) -> Array:
        """Compute in float64; give float32, or float64 if the values were."""
        rows = np.broadcast_shapes(self.offset.shape, self.scale.shape)
        if values.ndim != len(rows) + 1 or values.shape[1:] != rows or values.size < _TILE_VALUES:
            shifted = np.subtract(values, self.offset, dtype=np.float64)
            return np.asarray(self._clipped(shifted / self.scale), _result_dtype(values))
        # NumPy is slow to broadcast along short rows, so the figures are repeated down a tile.
        step = _TILE_VALUES // values[0].size + 1
        offset, scale, work = np.empty((3, step, *rows))
        offset[:], scale[:] = self.offset, self.scale
        result = np.empty(values.shape, _result_dtype(values))
        for start in range(0, len(values), step):
            tile = work[: len(values) - start]
            tile[:] = values[start : start + step]
            tile -= offset[: len(tile)]
            tile /= scale[: len(tile)]
            result[start : start + step] = self._clipped(tile)
        return result

    def _clipped(self, values: Array) -> Array:
        return values if self.clip is None else values.clip(*self.clip)

    def invert(self, values: Array) -> Array:
        result = np.multiply(values, self.scale, dtype=np.float64) + self.offset
        return np.asarray(result, _result_dtype(values))

    def to_json(self) -> Json:
        result: Json = strict_json({"type": "normalize", **vars(self)})
        return result

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        clip = None
        if stored.get("clip") is not None:
            low, high = (np.array(bound, np.float64) for bound in stored["clip"])
            clip = np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
        offset, scale = (np.array(stored[key], np.float64) for key in ("offset", "scale"))
        return cls(stored["field"], stored["method"], offset, scale, stored["eps"], clip)


def _result_dtype(values: Array) -> type[np.floating]:
    return np.float64 if values.dtype == np.float64 else np.float32


def affines(manifest: Manifest, field: str | None = None) -> list[Affine]:
    """Return the normalizations applied so far, in order: all, or those of one field."""
    return [
        Affine.from_json(transform)
        for transform in manifest.transforms
        if transform["type"] == "normalize" and field in (None, transform["field"])
    ]


def from_normalization(steps: Iterable[Affine]) -> list[Affine]:
    """Return one field's steps from the first that is no edit."""
    return list(dropwhile(lambda step: step.is_edit, steps))


def composed(steps: Iterable[Affine]) -> tuple[FloatArray, FloatArray]:
    """Return the one offset and scale that do what `steps` do in turn, clipping aside."""
    offset, scale = np.zeros(()), np.ones(())
    for step in steps:
        offset, scale = offset + scale * step.offset, scale * step.scale
    return offset, scale


def absorbing_style(manifest: Manifest) -> str | None:
    styles = (entry["style"] for entry in manifest.transforms if entry["type"] == "absorb")
    return next(styles, None)
