"""Slice, join, rename, resize, scale, clip, cast, describe or drop fields."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import numpy as np

from offlinekit.base.messages import DataError, UsageError, log
from offlinekit.base.options import Option, number, text_of
from offlinekit.base.types import FloatArray, IndexArray
from offlinekit.dataset import timing
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.change import Draft, changed_fields, warn_if_stale
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.columns import Cast
from offlinekit.edits.edit import Clip, Linear
from offlinekit.edits.rotations import WIDTHS, Form, require_convention
from offlinekit.fields import paths, spaces
from offlinekit.fields.columns import Columns, check_columns, columns_by_field, split_columns
from offlinekit.fields.dtypes import cast_checked
from offlinekit.fields.field import dtype_name
from offlinekit.fields.meaning import column_count, possible_kinds
from offlinekit.stages import actions, pictures, rearrange
from offlinekit.stages.pictures import Direction, Geometry, parse_rectangle, parse_size
from offlinekit.stages.stage import stage

_WIDEST = 65_536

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
    require_convention(given.get("euler", "xyz"), "--euler")
    for name in (*given.get("join", {}), *given.get("rename", {}).values()):
        paths.require_field_name(name)
    for bounds in given.get("clip", {}).values():
        _clip_bounds(bounds)
    if flags := {*given.get("rename", {}), *given.get("drop", ())} & {*paths.END_MARKS}:
        raise UsageError(f"{min(flags)} cannot be renamed or dropped: it marks how episodes end.")


def _forms(given: Texts, option: str) -> tuple[Form, Form]:
    """Parse `FROM:TO`."""
    names = re.split("[:,]", text_of(given, option))
    forms = [form for name in names for form in WIDTHS if form == name.strip()]
    if len(names) != 2 or len({*forms}) != 2:
        raise UsageError(
            f"{option} takes two forms, as in actions=euler:6d, not {given!r}. Choose from "
            f"{', '.join(WIDTHS)}."
        )
    return forms[0], forms[1]


@stage(check=_check)
def edit(
    dataset: Dataset,
    /,
    *,
    kind: Annotated[Mapping[str, Kind], Option("NAME=KIND")] = {},
    slice: Annotated[Mapping[str, Columns], Option("NAME=COLUMNS", check=check_columns)] = {},
    delta: Annotated[Mapping[str, str], Option("NAME[=STATE]")] = {},
    wrap: Annotated[
        Mapping[str, Columns], Option("NAME=COLUMNS", needs=("delta",), check=check_columns)
    ] = {},
    rotation: Annotated[Mapping[str, Texts], Option("NAME=FROM:TO", check=_forms)] = {},
    rot6d: Annotated[Mapping[str, Columns], Option("NAME[=A:B]")] = {},
    euler: Annotated[str, Option("AXES", needs=("rot6d", "rotation"))] = "xyz",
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
    pad: Annotated[Mapping[str, int], Option("NAME=WIDTH", least=1, most=_WIDEST)] = {},
    names: Annotated[Mapping[str, Texts], Option("NAME=A,B")] = {},
    units: Annotated[Mapping[str, Texts], Option("NAME=UNIT[,UNIT]")] = {},
    keep: Annotated[Sequence[str], Option("GLOB")] = (),
    drop: Annotated[Sequence[str], Option("GLOB")] = (),
) -> Dataset:
    """Slice, join, rename, resize, scale, clip, cast, describe or drop fields.

    No step or episode comes or goes. The edits apply in the order in which they are listed, and
    most take a field, a group or a glob. Final values, column names, spaces and the recorded
    normalization follow. A ? after most names, as in --drop 'infos?', means "if it is there".

    Args:
        dataset: A dataset, a path or an id.
        kind: Say whether a field holds pictures, where its shape misleads.
        slice: Keep these columns, by number or name, as in observations=0:27 or actions=x,y.
        delta: Subtract the state at the same step, as in 'actions[0:6]=observations/pose', or with
            no state the action before.
        wrap: Which of those columns are angles, whose differences lie between -pi and pi.
        rotation: Write a rotation in another form, as in 'actions[3:6]=euler:axis-angle'. The
            forms are euler, axis-angle, quat-xyzw, quat-wxyz and 6d.
        rot6d: Replace three Euler angles by the first two rows of their matrix.
        euler: The convention of Euler angles, as in SciPy: xyz is about fixed axes, as in DROID.
        crop: Keep W by H pixels of each frame: from X and Y at the top left, or else the middle.
        flip: Turn frames upside down (vertical), mirror them (horizontal), or both.
        resize: Scale frames to W by H pixels. They are stretched, unless :pad or :crop keeps their
            proportions. Add :nearest for labels, which must not be blended.
        swap_red_blue: Turn BGR frames into RGB, or the reverse.
        join: Put fields or groups side by side, in place of them. 'A,B or C' takes the first list
            whose fields are all there.
        rename: Rename a field or group.
        scale: Multiply by this. As for --shift and --clip, 'actions[-1]' means only that column.
        shift: Then add this.
        clip: Clip to LOW:HIGH, or from Python (low, high). One number C means -C:C.
        cast: Change the type. Values that do not fit are an error.
        pad: Add columns of zeros, up to this width.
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
    for pattern, declared in _present(draft, kind).items():
        _set_kind(draft, pattern, declared)

    for path, columns in _each(draft, slice):
        rearrange.slice_columns(draft, path, columns)
    actions.make_deltas(draft, delta, wrap)
    for key, forms in rotation.items():
        for path, numbers in _columns_of(draft, key, "--rotation").items():
            chosen = ":" if numbers is None else numbers
            rearrange.rotate(draft, path, chosen, _forms(forms, "--rotation"), euler, "--rotation")
    for path, columns in _each(draft, rot6d):
        rearrange.rotate(draft, path, _or_all(columns), ("euler", "6d"), euler, "--rot6d")

    for pattern, rectangle in _present(draft, crop).items():
        pictures.crop(draft, pattern, rectangle)
    for pattern, direction in _present(draft, flip).items():
        pictures.flip(draft, pattern, direction)
    for pattern, size in _present(draft, resize).items():
        pictures.resize(draft, pattern, size)
    for pattern in _present(draft, dict.fromkeys(swap_red_blue)):
        pictures.swap_red_blue(draft, pattern)

    for target, parts in join.items():
        rearrange.join(draft, target, _choices(parts, target))
    rearrange.rename(draft, _present(draft, rename))

    scales, shifts = _numbers(draft, scale, "--scale", 1.0), _numbers(draft, shift, "--shift", 0.0)
    for path in scales | shifts:
        _scale(draft, path, scales.get(path, np.ones(())), shifts.get(path, np.zeros(())))
    for key, bounds in clip.items():
        low, high = _clip_bounds(bounds)
        highs = _numbers(draft, {key: high}, "--clip", np.inf)
        for path, lows in _numbers(draft, {key: low}, "--clip", -np.inf).items():
            _clip(draft, path, lows, highs[path])
    for path, dtype in _each(draft, cast):
        _cast(draft, path, np.dtype(dtype))
    for path, width in _each(draft, pad):
        rearrange.pad(draft, path, width)

    for pattern, texts in _present(draft, names).items():
        _set_names(draft, pattern, _as_list(texts))
    for pattern, texts in _present(draft, units).items():
        _set_units(draft, pattern, _as_list(texts))

    result = draft.finished()
    dropped = list(_present(draft, dict.fromkeys(drop)))
    if keep or dropped:
        result = result.with_fields(paths.choose(result.fields, keep, dropped, result.name))

    if result is dataset:
        return dataset
    _require_sound(dataset, result)
    timing.warn_if_a_step_late(dataset, (p for p in rename if rename[p] == "rewards"), "rewards")
    if "rewards" in (*join, *rename.values()) or scales.get("rewards") == 0:
        result = replace(result, manifest=result.manifest.with_rewards_changed())
    warn_if_stale(dataset, result)
    has_euler = rot6d or any("euler" in _forms(each, "--rotation") for each in rotation.values())
    return result.recording("edit", euler=euler if has_euler else None)


def _or_all(columns: Columns) -> Columns:
    return ":" if isinstance(columns, str) and not columns else columns


def _as_list(texts: Texts) -> list[str]:
    return [str(text).strip() for text in (texts.split(",") if isinstance(texts, str) else texts)]


def _choices(parts: Texts, target: str) -> list[list[str]]:
    """Parse `A,B or C`. With no parts, a field or group is joined in its own place."""
    lists = parts.split(" or ") if isinstance(parts, str) else [parts]
    return [[name for name in _as_list(each) if name] or [target] for each in lists]


def _present(draft: Draft, edits: Mapping[str, Argument]) -> dict[str, Argument]:
    """Resolve each `NAME?`, which means NAME if it is there. As a glob that matches, it stays."""
    present = {}
    for pattern, argument in edits.items():
        if not pattern.endswith("?") or draft.has(pattern):
            present[pattern] = argument
        elif draft.has(pattern[:-1]):
            present[pattern[:-1]] = argument
    return present


def _each(draft: Draft, edits: Mapping[str, Argument]) -> Iterator[tuple[str, Argument]]:
    """Yield each numeric field that an edit covers, with the edit's argument."""
    for pattern, argument in _present(draft, edits).items():
        chosen = draft.numeric(pattern)
        if not chosen:
            raise DataError(
                f"{draft.name}: {pattern} holds no numbers to edit. Text never is, and an image "
                "or bool field only if it is named exactly."
            )
        draft.warn_of_doubtful_images(sorted({*draft.changeable(pattern)} - {*chosen} - {*edits}))
        yield from ((path, argument) for path in chosen)


def _columns_of(draft: Draft, key: str, option: str) -> Mapping[str, IndexArray | None]:
    """Return the fields that `NAME` or `NAME[COLUMNS]` covers, with any columns that it chooses."""
    pattern, chosen = split_columns(key, draft.fields)
    fields = dict(_each(draft, {pattern: None}))
    return fields if chosen is None else columns_by_field(draft, pattern, [*fields], chosen, option)


def _numbers(
    draft: Draft, given: Mapping[str, float], option: str, unchanged: float
) -> dict[str, FloatArray]:
    """Return each field's number, or one per column where only some of them are chosen."""
    numbers: dict[str, FloatArray] = {}
    for key, value in given.items():
        for path, columns in _columns_of(draft, key, option).items():
            width = draft.fields[path].row_shape[-1:]
            if columns is None or not width:
                numbers[path] = np.array(value, np.float64)
            else:
                numbers[path] = np.full(width, numbers.get(path, unchanged), np.float64)
                numbers[path][columns] = value
    return numbers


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


def _scale(draft: Draft, path: str, scale: FloatArray, shift: FloatArray) -> None:
    if draft.holds_discrete_actions(path):
        if _has_fraction(scale, shift):
            draft.note_discrete(path, "scaled or shifted by a fraction")
            return
        # A shift alone is how choices that are numbered from 1 come to be numbered from 0.
        if (scale != 1).any():
            _warn_of_other_choices(draft, path, "--scale")
    if not scale.all() and path != "rewards":
        raise UsageError(f"--scale {path}=0 would erase values. Use --drop or --slice for that.")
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


def _clip(draft: Draft, path: str, low: FloatArray, high: FloatArray) -> None:
    """Bounds such as 0.99999 are meant for continuous actions, and would merge integer ones."""
    is_discrete = draft.holds_discrete_actions(path)
    are_integers = paths.root_of(path) == "actions" and draft.fields[path].kind == "integer"
    if (is_discrete or are_integers) and _has_fraction(low, high):
        draft.note_discrete(path, "clipped to a fraction")
        return
    if is_discrete:
        _warn_of_other_choices(draft, path, "--clip")
    draft.apply(Clip.of(path, low, high))


def _has_fraction(*numbers: FloatArray) -> bool:
    return any((each != np.floor(each)).any() for each in numbers)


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
    draft.done.append(Cast(path, field.dtype.name, dtype.name))


def _set_kind(draft: Draft, pattern: str, kind: Kind) -> None:
    """Of a group or glob, only the members that can be of that kind become so."""
    fields = {path: draft.fields[path] for path in draft.changeable(pattern)}
    kinds = {path: possible_kinds(field.row_shape, field.dtype) for path, field in fields.items()}
    able = [path for path in fields if kind in kinds[path]]
    if not able:
        path, field = next(iter(fields.items()))
        raise DataError(
            f"{draft.name}: {path}, whose rows are {dtype_name(field.dtype)} {field.row_shape}, "
            f"can be of the kind {' or '.join(kinds[path])}, not {kind}. An image has 2 or 3 axes, "
            "and --cast changes the dtype."
        )
    for path in able:
        draft.describe(path, kind=kind)


def _set_names(draft: Draft, pattern: str, names: list[str]) -> None:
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
        draft.describe(path, names=names)


def _set_units(draft: Draft, pattern: str, units: list[str]) -> None:
    for path in draft.changeable(pattern):
        if len(units) > 1:
            _require_one_per_column(draft, path, units, "--units")
        draft.describe(path, units=units if len(units) != 1 else units[0] or None)


def _require_one_per_column(draft: Draft, path: str, texts: list[str], option: str) -> None:
    if len(texts) != (columns := column_count(draft.fields[path].row_shape)):
        raise DataError(
            f"{draft.name}: {option} gives {len(texts):,} for {path}, which has {columns:,} "
            "columns after the other edits. Give one for each."
        )
