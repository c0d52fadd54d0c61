"""Slice, join, rename, resize, scale, clip, cast, describe or drop fields."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import numpy as np

from offlinekit.core import paths, spaces
from offlinekit.core.absorbing import refuse_if_absorbed
from offlinekit.core.dataset import Dataset
from offlinekit.core.description import column_count
from offlinekit.core.dtypes import cast_checked
from offlinekit.core.errors import DataError, UsageError
from offlinekit.core.feedback import log
from offlinekit.core.parameters import Option, number
from offlinekit.core.transforms import Clip, Linear
from offlinekit.stages.toolkit import pictures, rearrange
from offlinekit.stages.toolkit.columns import Columns, check_columns
from offlinekit.stages.toolkit.draft import Draft
from offlinekit.stages.toolkit.fields import changed_fields, warn_if_stale
from offlinekit.stages.toolkit.pictures import Direction, Geometry, parse_rectangle, parse_size
from offlinekit.stages.toolkit.stage import stage

Argument = TypeVar("Argument")
# C for -C to C; or (low, high), or "LOW:HIGH", where either may be left out.
Bounds: TypeAlias = str | float | tuple[float | None, float | None]
# A list, or one text with commas between its members.
Texts: TypeAlias = str | Sequence[str]
Kind: TypeAlias = Literal["image", "float", "integer"]
Dtype: TypeAlias = Literal[
    "float16", "float32", "float64", "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64", "bool",
]  # fmt: skip


def _check(given: Mapping[str, Any]) -> None:
    if not given:
        raise UsageError("Give an edit, such as --drop, --join or --clip.")
    for columns in given.get("rot6d", {}).values():
        check_columns(_or_all(columns), "--rot6d")
    rearrange.require_convention(given.get("euler", "xyz"), "--euler")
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
    kind: Annotated[Mapping[str, Kind], Option("NAME=KIND")] = {},
    slice: Annotated[Mapping[str, Columns], Option("NAME=COLUMNS", check=check_columns)] = {},
    rot6d: Annotated[Mapping[str, Columns], Option("NAME[=A:B]")] = {},
    euler: Annotated[str, Option("AXES", needs=("rot6d",))] = "xyz",
    crop: Annotated[Mapping[str, Geometry], Option("NAME=WxH[+X+Y]", check=parse_rectangle)] = {},
    flip: Annotated[Mapping[str, Direction], Option("NAME=DIRECTION")] = {},
    resize: Annotated[Mapping[str, Geometry], Option("NAME=WxH[:pad|crop]", check=parse_size)] = {},
    swap_red_blue: Annotated[Sequence[str], Option("NAME")] = (),
    join: Annotated[Mapping[str, Texts], Option("NAME[=A,B]")] = {},
    rename: Annotated[Mapping[str, str], Option("OLD=NEW")] = {},
    scale: Annotated[Mapping[str, float], Option("NAME=K")] = {},
    shift: Annotated[Mapping[str, float], Option("NAME=B")] = {},
    clip: Annotated[Mapping[str, Bounds], Option("NAME=LOW:HIGH")] = {},
    cast: Annotated[Mapping[str, Dtype | type[np.generic]], Option("NAME=DTYPE")] = {},
    names: Annotated[Mapping[str, Texts], Option("NAME=A,B")] = {},
    units: Annotated[Mapping[str, Texts], Option("NAME=UNIT[,UNIT]")] = {},
    keep: Annotated[Sequence[str], Option("GLOB")] = (),
    drop: Annotated[Sequence[str], Option("GLOB")] = (),
) -> Dataset:
    """Slice, join, rename, resize, scale, clip, cast, describe or drop fields.

    No step or episode comes or goes. The edits apply in the order in which they are listed, and
    most take a field, a group or a glob. Final values, column names, spaces and the recorded
    normalization follow.

    Args:
        dataset: A dataset, a path or an id.
        kind: Say whether a field holds pictures, where its shape misleads.
        slice: Keep these columns, by number or name, as in observations=0:27 or actions=x,y.
        rot6d: Replace three Euler angles by the first two rows of their matrix.
        euler: Their convention, as in SciPy: xyz is about fixed axes, as DROID's are.
        crop: Keep W by H pixels of each frame: from X and Y at the top left, or else the middle.
        flip: Turn frames upside down (vertical), mirror them (horizontal), or both.
        resize: Scale frames to W by H pixels. They are stretched, unless :pad or :crop keeps their
            proportions. Add :nearest for labels, which must not be blended.
        swap_red_blue: Turn BGR frames into RGB, or the reverse.
        join: Put fields or groups side by side, in place of them.
        rename: Rename a field or group.
        scale: Multiply by this.
        shift: Then add this.
        clip: Clip to LOW:HIGH, or from Python (low, high). One number C means -C:C.
        cast: Change the type. Values that do not fit are an error.
        names: Name the columns that a field has after the edits above.
        units: State their unit, or one for each.
        keep: Keep only these fields.
        drop: Drop these fields.

    Examples:
        offlinekit edit ant.hdf5 -o out.hdf5 --slice observations=0:27 --clip actions=0.99999
        offlinekit edit maze.hdf5 -o out.hdf5 --join observations=observations,infos/goal
        offlinekit edit antmaze.hdf5 -o out.hdf5 --scale rewards=10 --shift rewards=-5
        offlinekit edit robot.hdf5 -o out.hdf5 --resize observations=224x224:pad
    """
    draft = Draft(dataset)
    for pattern, declared in kind.items():
        for path in draft.changeable(pattern):
            _describe(draft, path, kind=declared)

    for path, columns in _each(draft, slice):
        rearrange.slice_columns(draft, path, columns)
    for path, columns in _each(draft, rot6d):
        rearrange.rot6d(draft, path, _or_all(columns), euler)

    for pattern, rectangle in crop.items():
        pictures.crop(draft, pattern, rectangle)
    for pattern, direction in flip.items():
        pictures.flip(draft, pattern, direction)
    for pattern, size in resize.items():
        pictures.resize(draft, pattern, size)
    for pattern in swap_red_blue:
        pictures.swap_red_blue(draft, pattern)

    for target, parts in join.items():
        rearrange.join(draft, target, _as_list(parts or target))
    rearrange.rename(draft, rename)

    scales, shifts = dict(_each(draft, scale)), dict(_each(draft, shift))
    for path in scales | shifts:
        _scale(draft, path, scales.get(path, 1.0), shifts.get(path, 0.0))
    for path, bounds in _each(draft, clip):
        _clip(draft, path, *_clip_bounds(bounds))
    for path, dtype in _each(draft, cast):
        _cast(draft, path, np.dtype(dtype))

    for pattern, texts in names.items():
        _name(draft, pattern, _as_list(texts))
    for pattern, texts in units.items():
        _set_units(draft, pattern, _as_list(texts))

    result = draft.finished()
    if keep or drop:
        result = result.with_fields(paths.choose(result.fields, keep, drop, result.name))

    if result is dataset:
        return dataset
    _require_sound(dataset, result)
    if "rewards" in (*join, *rename.values()) or scales.get("rewards") == 0:
        result = replace(result, manifest=result.manifest.with_rewards_changed())
    warn_if_stale(dataset, result)
    return result.recording("edit", euler=euler if rot6d else None)


def _or_all(columns: Columns) -> Columns:
    return ":" if isinstance(columns, str) and not columns else columns


def _as_list(texts: Texts) -> list[str]:
    return [str(text).strip() for text in (texts.split(",") if isinstance(texts, str) else texts)]


def _each(draft: Draft, edits: Mapping[str, Argument]) -> Iterator[tuple[str, Argument]]:
    """Yield each numeric field that an edit covers, with the edit's argument."""
    for pattern, argument in edits.items():
        chosen = draft.numeric(pattern)
        if not chosen:
            raise DataError(
                f"{draft.name}: {pattern} holds no numbers to edit. Text never is, and an image "
                "or bool field only if it is named exactly."
            )
        draft.warn_of_doubtful_images(sorted({*draft.changeable(pattern)} - {*chosen} - {*edits}))
        yield from ((path, argument) for path in chosen)


def _require_sound(before: Dataset, after: Dataset) -> None:
    changed = changed_fields(before, after)
    for root in ("observations", "rewards"):
        if paths.under(changed, root):
            refuse_if_absorbed(before, f"edit its {root}")
    rewards = after.fields.get("rewards")
    if rewards is not None and (rewards.row_shape or not rewards.is_numeric):
        raise DataError(
            f"{after.name}: rewards would not be one number per step. Edit another field."
        )


def _scale(draft: Draft, path: str, scale: float, shift: float) -> None:
    if draft.holds_discrete_actions(path):
        if not (scale.is_integer() and shift.is_integer()):
            draft.note_discrete(path, "scaled or shifted by a fraction")
            return
        # A shift alone is how choices that are numbered from 1 come to be numbered from 0.
        if scale != 1:
            _warn_of_other_choices(draft, path, "--scale")
    if scale == 0 and path != "rewards":
        raise UsageError(f"--scale {path}=0 would erase the field. Use --drop for that.")
    draft.apply(Linear.of(path, scale, shift))


def _clip_bounds(bounds: Bounds) -> tuple[float, float]:
    ends: Sequence[Any] = [bounds]
    if isinstance(bounds, str):
        ends = [end.strip() or None for end in re.split("[:,]", bounds)]
    elif isinstance(bounds, tuple | list):
        ends = bounds
    if len(ends) == 1:
        ends = -number(ends[0], "--clip"), ends[0]
    if len(ends) == 2:
        low = -np.inf if ends[0] in (None, -np.inf) else number(ends[0], "--clip")
        high = np.inf if ends[1] in (None, np.inf) else number(ends[1], "--clip")
        if low <= high:
            return low, high
    raise UsageError(f"--clip takes LOW:HIGH, or one bound above 0, not {bounds!r}.")


def _clip(draft: Draft, path: str, low: float, high: float) -> None:
    """Bounds such as 0.99999 are meant for continuous actions, and would merge integer ones."""
    is_discrete = draft.holds_discrete_actions(path)
    are_integers = paths.root_of(path) == "actions" and draft.fields[path].kind == "integer"
    if (is_discrete or are_integers) and any(bound != np.floor(bound) for bound in (low, high)):
        draft.note_discrete(path, "clipped to a fraction")
        return
    if is_discrete:
        _warn_of_other_choices(draft, path, "--clip")
    draft.apply(Clip.of(path, low, high))


def _warn_of_other_choices(draft: Draft, path: str, option: str) -> None:
    log.warning(
        f"{draft.name}: {path} is discrete, and {option} makes other choices of its values. "
        "Leave it out if it was meant for continuous actions."
    )


def _cast(draft: Draft, path: str, dtype: np.dtype[Any]) -> None:
    field, space = draft.fields[path], draft.spaces.get(path)
    stays_discrete = spaces.is_discrete(space) and dtype.kind in "iu"
    if field.dtype == dtype and (stays_discrete or not spaces.is_discrete(space)):
        return
    if space and not stays_discrete:
        ends = np.stack(spaces.bounds(space, field.row_shape))
        with np.errstate(over="ignore"):
            space = spaces.box(*ends.astype(dtype if dtype.kind == "f" else ends.dtype))
    checked = partial(cast_checked, dtype=dtype, where=f"{draft.name}: {path}")
    draft.remake(path, checked, field.description, space)


def _name(draft: Draft, pattern: str, names: list[str]) -> None:
    """An empty name leaves its column unnamed, and a lone one drops all the names."""
    for name in filter(None, names):
        if (
            names.count(name) > 1
            or not name.isprintable()
            or re.fullmatch(r"[-+\d:.]*|.*,.*", name)
        ):
            raise UsageError(
                f"--names cannot call a column {name!r}. Give each a name of its own, which is no "
                "number and has no comma."
            )
    for path in draft.changeable(pattern):
        if any(names):
            _require_one_per_column(draft, path, names, "--names")
        _describe(draft, path, names=names)


def _set_units(draft: Draft, pattern: str, units: list[str]) -> None:
    for path in draft.changeable(pattern):
        if len(units) > 1:
            _require_one_per_column(draft, path, units, "--units")
        _describe(draft, path, units=units if len(units) != 1 else units[0] or None)


def _require_one_per_column(draft: Draft, path: str, texts: list[str], option: str) -> None:
    if len(texts) != (columns := column_count(draft.fields[path].row_shape)):
        raise DataError(
            f"{draft.name}: {option} gives {len(texts):,} for {path}, which has {columns:,} "
            "columns after the other edits. Give one for each."
        )


def _describe(draft: Draft, path: str, **changes: Any) -> None:
    try:
        draft.describe(path, **changes)
    except ValueError as error:
        raise DataError(
            f"{draft.name}: {path}, whose rows are {draft.fields[path].dtype} "
            f"{draft.fields[path].row_shape}, {error}. Name another field or kind."
        ) from error
