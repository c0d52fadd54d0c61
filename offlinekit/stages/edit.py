"""Slice, join, rename, scale, clip, cast or drop fields."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import numpy as np

from offlinekit.core import paths, spaces
from offlinekit.core.absorbing import refuse_if_absorbed
from offlinekit.core.dataset import Dataset
from offlinekit.core.dtypes import cast_checked
from offlinekit.core.errors import DataError, UsageError
from offlinekit.core.indices import Indices, parse_indices
from offlinekit.core.parameters import Option, number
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
from offlinekit.stages.toolkit.stage import stage

Argument = TypeVar("Argument")
# C for -C to C; or (low, high), or "LOW:HIGH", where either may be left out.
Bounds: TypeAlias = str | float | tuple[float | None, float | None]
Dtype: TypeAlias = Literal[
    "float16", "float32", "float64", "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64", "bool",
]  # fmt: skip


def _check(given: Mapping[str, Any]) -> None:
    if not given:
        raise UsageError("Give an edit, such as --drop, --join or --clip.")
    for columns in given.get("rot6d", {}).values():
        parse_indices(_or_all(columns), "--rot6d")
    require_convention(given.get("euler", "xyz"))
    for name in (*given.get("join", {}), *given.get("rename", {}).values()):
        paths.require_field_name(name)
    for bounds in given.get("clip", {}).values():
        _clip_bounds(bounds)
    if flags := {*given.get("rename", {}), *given.get("drop", ())} & {*paths.END_MARKS}:
        raise UsageError(f"{min(flags)} cannot be renamed or dropped: it marks how episodes end.")


@stage(check=_check)
def edit(
    dataset: Dataset,
    /,
    *,
    slice: Annotated[Mapping[str, Indices], Option("NAME=COLUMNS", check=parse_indices)] = {},
    rot6d: Annotated[Mapping[str, Indices], Option("NAME[=A:B]")] = {},
    euler: Annotated[str, Option("AXES", needs=("rot6d",))] = "xyz",
    join: Annotated[Mapping[str, str | Sequence[str]], Option("NAME[=A,B]")] = {},
    rename: Annotated[Mapping[str, str], Option("OLD=NEW")] = {},
    scale: Annotated[Mapping[str, float], Option("NAME=K")] = {},
    shift: Annotated[Mapping[str, float], Option("NAME=B")] = {},
    clip: Annotated[Mapping[str, Bounds], Option("NAME=LOW:HIGH")] = {},
    cast: Annotated[Mapping[str, Dtype | type[np.generic]], Option("NAME=DTYPE")] = {},
    keep: Annotated[Sequence[str], Option("GLOB")] = (),
    drop: Annotated[Sequence[str], Option("GLOB")] = (),
) -> Dataset:
    """Slice, join, rename, scale, clip, cast or drop fields. No step or episode comes or goes.

    The edits apply in the order in which they are listed. Most take a field, a group or a glob.
    Final values, spaces and the recorded normalization follow.

    Args:
        dataset: A dataset, a path or an id.
        slice: Keep these columns, as in observations=0:27.
        rot6d: Replace three Euler angles by the first two rows of their matrix.
        euler: Their convention, as in SciPy: xyz is about fixed axes, as DROID's are.
        join: Put fields or groups side by side, in place of them.
        rename: Rename a field or group.
        scale: Multiply by this.
        shift: Then add this.
        clip: Clip to LOW:HIGH, or from Python (low, high). One number C means -C:C.
        cast: Change the type. Values that do not fit are an error.
        keep: Keep only these fields.
        drop: Drop these fields.

    Examples:
        offlinekit edit ant.hdf5 -o out.hdf5 --slice observations=0:27 --clip actions=0.99999
        offlinekit edit maze.hdf5 -o out.hdf5 --join observations=observations,infos/goal
        offlinekit edit antmaze.hdf5 -o out.hdf5 --scale rewards=10 --shift rewards=-5
    """
    result = dataset
    for path, columns in _each(result, slice):
        result = rearrange.slice_columns(result, path, columns)
    for path, columns in _each(result, rot6d):
        result = rearrange.rot6d(result, path, _or_all(columns), euler)
    for target, parts in join.items():
        named = (parts or target).split(",") if isinstance(parts, str) else parts
        result = rearrange.join(result, target, [name.strip() for name in named])
    result = rearrange.rename(result, dict(rename))
    scales, shifts = dict(_each(result, scale)), dict(_each(result, shift))
    for path in scales | shifts:
        result = _scaled(result, path, scales.get(path, 1.0), shifts.get(path, 0.0))
    for path, bounds in _each(result, clip):
        result = _clipped(result, path, *_clip_bounds(bounds))
    for path, dtype in _each(result, cast):
        result = _cast(result, path, np.dtype(dtype))
    result = result.with_fields(paths.choose(result.fields, keep, drop, result.name))

    _require_sound(dataset, result)
    if "rewards" in (*join, *rename.values()):
        result = replace(result, manifest=result.manifest.with_rewards_changed())
    warn_if_stale(dataset, result)
    return result.recording("edit", euler=euler if rot6d else None)


def _or_all(columns: Indices) -> Indices:
    return ":" if isinstance(columns, str) and not columns else columns


def _require_sound(before: Dataset, after: Dataset) -> None:
    for root in ("observations", "rewards"):
        if any(after[path] is not before.fields.get(path) for path in after.paths(root)):
            refuse_if_absorbed(before, f"edit its {root}")
    rewards = after.fields.get("rewards")
    if rewards is not None and (rewards.row_shape or rewards.kind == "text"):
        raise DataError(
            f"{after.name}: rewards would not be one number per step. Edit another field."
        )


def _each(dataset: Dataset, edits: Mapping[str, Argument]) -> Iterator[tuple[str, Argument]]:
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


def _clip_bounds(bounds: Bounds) -> tuple[float, float]:
    ends: Sequence[Any] = [bounds]
    if isinstance(bounds, str):
        ends = [end.strip() or None for end in re.split("[:,]", bounds)]
    elif isinstance(bounds, tuple | list):
        ends = bounds
    if len(ends) == 1:
        ends = -number(ends[0], "--clip"), ends[0]
    low = -np.inf if ends[0] in (None, -np.inf) else number(ends[0], "--clip")
    high = np.inf if ends[-1] in (None, np.inf) else number(ends[-1], "--clip")
    if len(ends) != 2 or low > high:
        raise UsageError(f"--clip takes LOW:HIGH, or one bound above 0, not {bounds!r}.")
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
