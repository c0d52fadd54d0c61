"""`edit`: change fields. No step or episode comes or goes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from offlinekit.core import paths, spaces
from offlinekit.core.absorbing import refuse_if_absorbed
from offlinekit.core.dataset import Dataset
from offlinekit.core.dtypes import cast_checked
from offlinekit.core.errors import DataError, UsageError, require_choice
from offlinekit.core.options import Options, flag, number, parse_indices
from offlinekit.core.transforms import Affine
from offlinekit.core.types import Array
from offlinekit.stages.toolkit import rearrange
from offlinekit.stages.toolkit.fields import (
    mapped,
    mapped_monotonic,
    matching_changeable,
    warn_if_stale,
    with_space,
    with_transforms,
)
from offlinekit.stages.toolkit.rotations import require_convention

_INTEGERS = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_DTYPES = ("float16", "float32", "float64", *_INTEGERS, "bool")


@dataclass(frozen=True, kw_only=True)
class Edit(Options):
    """Change fields. The edits apply in the order in which they stand here.

    Each maps a field, or for most a group or glob, to its argument. Final values, spaces and the
    recorded normalization follow.
    """

    slice: Mapping[str, str] = field(default_factory=dict)
    rot6d: Mapping[str, str] = field(default_factory=dict)
    euler: str = "xyz"
    join: Mapping[str, str] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)
    scale: Mapping[str, str] = field(default_factory=dict)
    shift: Mapping[str, str] = field(default_factory=dict)
    clip: Mapping[str, str] = field(default_factory=dict)
    cast: Mapping[str, str] = field(default_factory=dict)
    keep: Sequence[str] = ()
    drop: Sequence[str] = ()

    def check(self) -> None:
        if not self.given():
            raise UsageError("Give an edit, such as --drop, --join or --clip.")
        for columns in self.slice.values():
            parse_indices(columns, "--slice")
        for columns in self.rot6d.values():
            parse_indices(columns or ":", "--rot6d")
        require_convention(self.euler)
        self.require_beside("euler", "rot6d")
        for name in (*self.join, *self.rename.values()):
            paths.require_field_name(name)
        for name in {*self.rename, *self.drop} & {*paths.END_MARKS}:
            raise UsageError(f"{name} cannot be renamed or dropped: it marks how episodes end.")
        for option in ("scale", "shift"):
            for text in getattr(self, option).values():
                number(text, flag(option))
        for text in self.clip.values():
            _clip_bounds(text)
        for dtype in self.cast.values():
            require_choice("--cast", dtype, _DTYPES)

    def __call__(self, dataset: Dataset) -> Dataset:
        result = dataset
        for path, columns in _each(result, self.slice):
            result = rearrange.slice_columns(result, path, columns)
        for path, columns in _each(result, self.rot6d):
            result = rearrange.rot6d(result, path, columns, self.euler)
        for target, parts in self.join.items():
            result = rearrange.join(
                result, target, [p.strip() for p in (parts or target).split(",")]
            )
        result = rearrange.rename(result, dict(self.rename))
        scales, shifts = dict(_each(result, self.scale)), dict(_each(result, self.shift))
        for path in scales | shifts:
            result = _scaled(result, path, float(scales.get(path, 1)), float(shifts.get(path, 0)))
        for path, text in _each(result, self.clip):
            result = _clipped(result, path, *_clip_bounds(text))
        for path, dtype in _each(result, self.cast):
            result = _cast(result, path, np.dtype(dtype))
        result = result.with_fields(paths.choose(result.fields, self.keep, self.drop, result.name))
        return self._finished(dataset, result)

    def _finished(self, before: Dataset, after: Dataset) -> Dataset:
        for root in ("observations", "rewards"):
            if any(after[path] is not before.fields.get(path) for path in after.paths(root)):
                refuse_if_absorbed(before, f"edit its {root}")
        rewards = after.fields.get("rewards")
        if rewards is not None and (rewards.row_shape or rewards.kind == "text"):
            raise DataError(
                f"{after.name}: rewards would not be one number per step. Edit another field."
            )
        if "rewards" in (*self.join, *self.rename.values()):
            after = replace(after, manifest=after.manifest.with_rewards_changed())
        warn_if_stale(before, after)
        return after.recording(
            "edit", **self.given() | ({"euler": self.euler} if self.rot6d else {})
        )


def _each(dataset: Dataset, edits: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each numeric field that an edit covers. A group or glob skips images and bool."""
    for pattern, argument in edits.items():
        kinds = {path: dataset[path].kind for path in matching_changeable(dataset, pattern)}
        numeric = ("float", "integer", *(("image", "bool") if pattern in kinds else ()))
        if not (chosen := [path for path, kind in kinds.items() if kind in numeric]):
            raise DataError(
                f"{dataset.name}: {pattern} holds no numbers to edit. Text never is, and an image "
                "or bool field only if it is named exactly."
            )
        yield from ((path, argument) for path in chosen)


def _clip_bounds(text: str) -> tuple[float, float]:
    """Parse `LOW:HIGH`, where either may be left out, or `C` for `-C:C`."""
    first, colon, second = text.partition(":")
    if colon:
        low = number(first, "--clip") if first.strip() else -np.inf
        high = number(second, "--clip") if second.strip() else np.inf
    else:
        low, high = -number(text, "--clip"), number(text, "--clip")
    if low > high:
        raise UsageError(f"--clip takes LOW:HIGH, or one bound above 0, not {text!r}.")
    return low, high


def _scaled(dataset: Dataset, path: str, scale: float, shift: float) -> Dataset:
    if scale == 0 and path != "rewards":
        raise UsageError(f"--scale {path}=0 would erase the field. Use --drop for that.")
    result = mapped_monotonic(dataset, path, partial(_times_plus, scale, shift))
    if scale == 0:
        return replace(result, manifest=result.manifest.with_rewards_changed())
    return with_transforms(
        result, Affine(path, "scale", np.array(-shift / scale), np.array(1 / scale))
    )


def _times_plus(scale: float, shift: float, values: Array) -> Array:
    result = np.multiply(values, scale, dtype=np.float64) + shift
    return np.asarray(result, np.float64 if values.dtype == np.float64 else np.float32)


def _clipped(dataset: Dataset, path: str, low: float, high: float) -> Dataset:
    bounds = np.array(low), np.array(high)
    affine = Affine(path, "clip", np.zeros(()), np.ones(()), clip=bounds)
    field = dataset[path]
    if field.dtype.kind in "iu" and all(bound == np.floor(bound) for bound in (low, high)):
        # As floats, large integers would be rounded.
        least, most = np.iinfo(field.dtype).min, np.iinfo(field.dtype).max
        if low <= most and high >= least:
            whole = partial(_between, int(max(low, least)), int(min(high, most)))
            return with_transforms(mapped_monotonic(dataset, path, whole), affine)
    return with_transforms(mapped_monotonic(dataset, path, affine.apply), affine)


def _between(low: int, high: int, values: Array) -> Array:
    return np.asarray(values.clip(low, high))


def _cast(dataset: Dataset, path: str, dtype: np.dtype[Any]) -> Dataset:
    if dataset[path].dtype == dtype:
        return dataset
    space = dataset.manifest.spaces.get(path)
    if space and (space["type"] == "Box" or dtype.kind not in "iu"):
        ends = np.stack(spaces.bounds(space, dataset[path].row_shape))
        with np.errstate(over="ignore"):
            space = spaces.box(*ends.astype(dtype if dtype.kind == "f" else ends.dtype))
    checked = partial(cast_checked, dtype=dtype, where=f"{dataset.name}: {path}")
    return with_space(mapped(dataset, path, checked), path, space)
