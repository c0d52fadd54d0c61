"""Slice, join, rename, resize, scale, clip, cast, describe or drop fields."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, Message, Setting, UsageError, warn
from offlinekit.base.options import Option, number, text_of
from offlinekit.base.types import FloatArray
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.change import apply, changeable, described
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.affine import Clip, Linear
from offlinekit.edits.columns import Cast
from offlinekit.edits.edit import Edit
from offlinekit.edits.rotations import WIDTHS, Form, require_convention
from offlinekit.fields import meaning, paths, spaces
from offlinekit.fields.columns import Columns, check_columns
from offlinekit.fields.field import dtype_name
from offlinekit.stages import pictures, rearrange, targets
from offlinekit.stages.deltas import with_deltas
from offlinekit.stages.pictures import Direction, Geometry, parse_rectangle, parse_size
from offlinekit.stages.stage import stage
from offlinekit.stages.targets import each_numeric, present

_WIDEST = 65_536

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
        examples = Message(", ").join(map(Setting, ("drop", "join", "clip")))
        raise UsageError("Give an edit, such as " + examples + ".")
    for columns in given.get("rot6d", {}).values():
        check_columns(_or_all(columns), Setting("rot6d"))
    require_convention(given.get("euler", "xyz"), Setting("euler"))
    for name in (*given.get("join", {}), *given.get("rename", {}).values()):
        paths.require_field_name(name)
    for bounds in given.get("clip", {}).values():
        _clip_bounds(bounds)
    for name in (*given.get("rename", {}), *given.get("drop", ())):
        if name in paths.END_MARKS:
            raise UsageError(f"{name} cannot be renamed or dropped: it marks how episodes end.")


def _form(given: Texts, option: str) -> meaning.Form:
    """Parse the words of a form, such as `euler,absolute`."""
    try:
        return meaning.Form.parse(" ".join(_as_list(given)))
    except ValueError as error:
        raise UsageError(
            option + f" cannot be {given!r}: {error}. Give one of {', '.join(meaning.ROTATIONS)}, "
            f"or one of {', '.join(meaning.MOTIONS)}, or one of each."
        ) from error


def _forms(given: Texts, option: str) -> tuple[Form, Form]:
    """Parse `FROM:TO`."""
    names = re.split("[:,]", text_of(given, option))
    forms = [form for name in names for form in WIDTHS if form == name.strip()]
    if len(names) != 2 or len({*forms}) != 2:
        raise UsageError(
            option + f" takes two forms, as in actions=euler:6d, not {given!r}. Choose from "
            f"{', '.join(WIDTHS)}."
        )
    return forms[0], forms[1]


@stage(check=_check)
def edit(
    dataset: Dataset,
    /,
    *,
    kind: Annotated[Mapping[str, Kind], Option("NAME=KIND")] = {},
    form: Annotated[Mapping[str, Texts], Option("NAME=FORM[,FORM]", check=_form)] = {},
    slice: Annotated[Mapping[str, Columns], Option("NAME=COLUMNS", check=check_columns)] = {},
    delta: Annotated[Mapping[str, str], Option("NAME[=STATE]")] = {},
    wrap: Annotated[
        Mapping[str, Columns], Option("NAME=COLUMNS", needs=("delta",), check=check_columns)
    ] = {},
    rotation: Annotated[Mapping[str, Texts], Option("NAME=FROM:TO", check=_forms)] = {},
    rot6d: Annotated[Mapping[str, Columns], Option("NAME[=A:B]")] = {},
    euler: Annotated[str | None, Option("AXES", needs=("rot6d", "rotation"))] = None,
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
    most take a field, a group or a glob. Final values, column names, spaces, derived fields and the
    recorded normalization follow. A ? after most names, as in --drop 'infos?', means "if it is
    there".

    Args:
        dataset: A dataset, a path or an id.
        kind: Say whether a field holds pictures, where its shape misleads.
        form: Say what columns hold, as in 'actions[3:6]=euler,absolute'. A form is angle or a form
            of `rotation`, and absolute, per-step, per-second or from-state.
        slice: Keep these columns, by number or name, as in observations=0:27 or actions=x,y.
        delta: Subtract the state at the same step, as in 'actions[0:6]=observations/pose', or with
            no state the action before.
        wrap: Wrap the differences of these columns to between -pi and pi, as those of columns that
            are known as angles are anyway.
        rotation: Write a rotation in another form, as in 'actions[3:6]=euler:axis-angle'. The
            forms are euler, axis-angle, quat-xyzw, quat-wxyz and 6d.
        rot6d: Replace three Euler angles by the first two rows of their matrix.
        euler: The convention of Euler angles, as in SciPy: xyz is about fixed axes, as in DROID.
            Default: the one that the columns state, or xyz.
        crop: Keep W by H pixels of each frame: from X and Y at the top left, or else the middle.
        flip: Turn frames upside down (vertical), mirror them (horizontal), or both.
        resize: Scale frames to W by H pixels. They are stretched, unless :pad or :crop keeps their
            proportions. Add :nearest for labels, which must not be blended.
        swap_red_blue: Turn BGR frames into RGB, or the reverse.
        join: Put fields or groups side by side, in place of them. 'A,B or C' takes the first list
            whose fields are all there; 'only C' needs C to be a single field.
        rename: Rename a field or group.
        scale: Multiply by this. As for `shift` and `clip`, 'actions[-1]' means only that column.
        shift: Then add this.
        clip: Clip to LOW:HIGH, or from Python (low, high). One number C means -C:C.
        cast: Change the type. Values that do not fit are an error.
        pad: Add columns of zeros, up to this width.
        names: Name the columns that a field has after the edits above.
        units: State their unit, or one for each.
        keep: Keep only these fields.
        drop: Drop these fields, or with masks/NAME a mask.

    Examples:
        offlinekit edit ant.hdf5 -o out.hdf5 --slice observations=0:27 --clip actions=0.99999
        offlinekit edit maze.hdf5 -o out.hdf5 --join observations=observations,infos/goal
        offlinekit edit antmaze.hdf5 -o out.hdf5 --scale rewards=10 --shift rewards=-5
        offlinekit edit robot.hdf5 -o out.hdf5 --resize observations=224x224:pad
    """
    result = _with_forms(_with_kinds(dataset, kind), form)
    for path, columns in each_numeric(result, slice):
        result = rearrange.sliced(result, path, columns)
    result = with_deltas(result, delta, wrap)
    result = _with_rotations(result, rotation, rot6d, euler)

    for pattern, rectangle in present(result, crop).items():
        result = pictures.cropped(result, pattern, rectangle)
    for pattern, direction in present(result, flip).items():
        result = pictures.flipped(result, pattern, direction)
    for pattern, size in present(result, resize).items():
        result = pictures.resized(result, pattern, size)
    for pattern in present(result, dict.fromkeys(swap_red_blue)):
        result = pictures.with_red_and_blue_swapped(result, pattern)

    # A field that has to make room for a join is dropped then, and need not be there at the end.
    before_joins = result
    making_room = list(present(result, dict.fromkeys(drop)))
    for target, parts in join.items():
        result = rearrange.joined(result, target, _choices(parts, target), making_room)
    gone = [
        each for each in drop if targets.has(before_joins, each) and not targets.has(result, each)
    ]
    result = rearrange.renamed(result, present(result, rename))

    result = apply(result, *_scalings(result, scale, shift))
    result = apply(result, *_clips(result, clip))
    result = apply(result, *_casts(result, cast))
    for path, width in each_numeric(result, pad):
        result = rearrange.padded(result, path, width)
    result = _with_units(_with_names(result, names), units)

    dropped = list(present(result, {each: None for each in drop if each not in gone}))
    if keep or dropped:
        result = result.choosing(keep, dropped)
    _require_sound(dataset, result)
    return result


def _or_all(columns: Columns) -> Columns:
    return ":" if isinstance(columns, str) and not columns else columns


def _as_list(texts: Texts) -> list[str]:
    return [str(text).strip() for text in (texts.split(",") if isinstance(texts, str) else texts)]


def _choices(parts: Texts, target: str) -> list[list[str]]:
    """Parse `A,B or C`. With no parts, a field or group is joined in its own place."""
    lists = parts.split(" or ") if isinstance(parts, str) else [parts]
    return [[name for name in _as_list(each) if name] or [target] for each in lists]


def _require_sound(before: Dataset, after: Dataset) -> None:
    for edit in after.manifest.sources[0].edits[len(before.manifest.sources[0].edits) :]:
        for path in edit.outputs:
            root = paths.root_of(path)
            if root in ("observations", "rewards"):
                refuse_if_absorbed(before, f"edit its {root}")
    rewards = after.fields.get("rewards")
    if rewards is not None and (rewards.row_shape or not rewards.is_numeric):
        raise DataError(
            f"{after.name}: rewards would not be one number per step. Edit another field."
        )


def _with_rotations(
    dataset: Dataset, rotation: Mapping[str, Texts], rot6d: Mapping[str, Columns], euler: str | None
) -> Dataset:
    for key, given in rotation.items():
        forms = _forms(given, Setting("rotation"))
        for path, numbers in targets.columns_of(dataset, key, Setting("rotation")).items():
            chosen = ":" if numbers is None else numbers
            dataset = rearrange.rotated(dataset, path, chosen, forms, euler, "rotation")
    for path, columns in each_numeric(dataset, rot6d):
        dataset = rearrange.rotated(
            dataset, path, _or_all(columns), ("euler", "6d"), euler, "rot6d"
        )
    return dataset


# Arithmetic


def _numbers(
    dataset: Dataset, given: Mapping[str, float], option: str, unchanged: float
) -> dict[str, FloatArray]:
    """Return each field's number, or one per column where only some of them are chosen."""
    numbers: dict[str, FloatArray] = {}
    for key, value in given.items():
        for path, columns in targets.columns_of(dataset, key, Setting(option)).items():
            width = dataset[path].row_shape[-1:]
            if columns is None or not width:
                numbers[path] = np.array(value, np.float64)
            else:
                numbers[path] = np.full(width, numbers.get(path, unchanged), np.float64)
                numbers[path][columns] = value
    return numbers


def _scalings(
    dataset: Dataset, scale: Mapping[str, float], shift: Mapping[str, float]
) -> list[Edit]:
    scales, shifts = _numbers(dataset, scale, "scale", 1.0), _numbers(dataset, shift, "shift", 0.0)
    edits: list[Edit] = []
    for path in scales | shifts:
        times, plus = scales.get(path, np.ones(())), shifts.get(path, np.zeros(()))
        if targets.holds_discrete_actions(dataset, path):
            if _has_fraction(times, plus):
                targets.note_discrete(dataset, path, "scaled or shifted by a fraction")
                continue
            # A shift alone is how choices that are numbered from 1 come to be numbered from 0.
            if (times != 1).any():
                _warn_of_other_choices(dataset, path, Setting("scale"))
        if not times.all() and path != "rewards":
            raise UsageError(
                "{scale} would erase values. Use {drop} or {slice} for that.",
                scale=Setting("scale", {path: 0}),
                drop=Setting("drop"),
                slice=Setting("slice"),
            )
        edits.append(Linear.of(path, times, plus))
    return edits


def _clip_bounds(bounds: Bounds) -> tuple[float, float]:
    ends: Sequence[Any] = [bounds]
    if isinstance(bounds, str):
        ends = [end.strip() or None for end in re.split("[:,]", bounds)]
    elif isinstance(bounds, tuple | list):
        ends = bounds
    if len(ends) == 1:
        ends = -number(ends[0], Setting("clip")), ends[0]
    if len(ends) == 2:
        low = -np.inf if ends[0] in (None, -np.inf) else number(ends[0], Setting("clip"))
        high = np.inf if ends[1] in (None, np.inf) else number(ends[1], Setting("clip"))
        if low <= high:
            return low, high
    raise UsageError(Setting("clip") + f" takes LOW:HIGH, or one bound above 0, not {bounds!r}.")


def _clips(dataset: Dataset, clip: Mapping[str, Bounds]) -> list[Edit]:
    edits: list[Edit] = []
    for key, bounds in clip.items():
        low, high = _clip_bounds(bounds)
        highs = _numbers(dataset, {key: high}, "clip", np.inf)
        for path, lows in _numbers(dataset, {key: low}, "clip", -np.inf).items():
            is_discrete = targets.holds_discrete_actions(dataset, path)
            are_integers = paths.root_of(path) == "actions" and dataset[path].kind == "integer"
            # Bounds such as 0.99999 are meant for continuous actions, and would merge integer ones.
            if (is_discrete or are_integers) and _has_fraction(lows, highs[path]):
                targets.note_discrete(dataset, path, "clipped to a fraction")
                continue
            if is_discrete:
                _warn_of_other_choices(dataset, path, Setting("clip"))
            edits.append(Clip.of(path, lows, highs[path]))
    return edits


def _has_fraction(*numbers: FloatArray) -> bool:
    return any((each != np.floor(each)).any() for each in numbers)


def _warn_of_other_choices(dataset: Dataset, path: str, option: str) -> None:
    warn(
        "discrete-actions-renumbered",
        f"{dataset.name}: {path} is discrete, and " + option + " makes other choices of its "
        "values. Leave it out if it was meant for continuous actions.",
    )


def _casts(dataset: Dataset, cast: Mapping[str, Dtype | type[np.generic]]) -> list[Edit]:
    edits: list[Edit] = []
    for path, given in dict(each_numeric(dataset, cast)).items():
        field, dtype = dataset[path], np.dtype(given)
        # A cast to floats is also how choices that are stored as floats become amounts.
        becomes_amounts = spaces.is_discrete(field.description.space) and dtype.kind not in "iu"
        if field.dtype != dtype or becomes_amounts:
            edits.append(Cast(path, field.dtype.name, dtype.name))
    return edits


# What a user states of a field


def _with_kinds(dataset: Dataset, given: Mapping[str, Kind]) -> Dataset:
    """Of a group or glob, only the members that can be of that kind become so."""
    changes: dict[str, dict[str, Any]] = {}
    for pattern, kind in present(dataset, given).items():
        fields = {path: dataset[path] for path in changeable(dataset, pattern)}
        kinds = {path: meaning.possible_kinds(f.row_shape, f.dtype) for path, f in fields.items()}
        able = [path for path in fields if kind in kinds[path]]
        if not able:
            path, field = next(iter(fields.items()))
            raise DataError(
                f"{dataset.name}: {path}, whose rows are {dtype_name(field.dtype)} "
                f"{field.row_shape}, can be of the kind {' or '.join(kinds[path])}, not {kind}. An "
                "image has 2 or 3 axes, and " + Setting("cast") + " changes the dtype."
            )
        changes |= {path: {"kind": kind} for path in able}
    return described(dataset, changes)


def _with_forms(dataset: Dataset, given: Mapping[str, Texts]) -> Dataset:
    """A form takes the place of the columns' rotation or motion. An empty one drops both."""
    for key, words in given.items():
        form = _form(words, Setting("form"))
        changes = {}
        for path, chosen in targets.columns_of(dataset, key, Setting("form")).items():
            field = dataset[path]
            count = meaning.column_count(field.row_shape)
            forms = [field.description.form_of(column) for column in range(count)]
            for column in range(count) if chosen is None else chosen.tolist():
                forms[column] = _restated(forms[column], form)
            changes[path] = {"forms": tuple(forms)}
        dataset = described(dataset, changes)
    return dataset


def _restated(before: meaning.Form, given: meaning.Form) -> meaning.Form:
    if not any(given):
        return given
    if given.rotation:
        before = before._replace(axes="")
    return before.updated(given)


def _with_names(dataset: Dataset, given: Mapping[str, Texts]) -> Dataset:
    """An empty name leaves its column unnamed, and a lone one drops all the names."""
    changes = {}
    for pattern, texts in present(dataset, given).items():
        names = _as_list(texts)
        for name in filter(None, names):
            is_number_or_list = re.fullmatch(r"[-+\d:.]*|.*,.*", name)
            if names.count(name) > 1 or not name.isprintable() or is_number_or_list:
                raise UsageError(
                    Setting("names") + f" cannot call a column {name!r}. Give each a name of its "
                    "own, which is no number and has no comma."
                )
        for path in changeable(dataset, pattern):
            if any(names):
                _require_one_per_column(dataset, path, names, Setting("names"))
            changes[path] = {"names": names}
    return described(dataset, changes)


def _with_units(dataset: Dataset, given: Mapping[str, Texts]) -> Dataset:
    changes: dict[str, dict[str, Any]] = {}
    for pattern, texts in present(dataset, given).items():
        units = _as_list(texts)
        for path in changeable(dataset, pattern):
            if len(units) > 1:
                _require_one_per_column(dataset, path, units, Setting("units"))
            changes[path] = {"units": units if len(units) != 1 else units[0] or None}
    return described(dataset, changes)


def _require_one_per_column(dataset: Dataset, path: str, texts: list[str], option: str) -> None:
    columns = meaning.column_count(dataset[path].row_shape)
    if len(texts) != columns:
        raise DataError(
            f"{dataset.name}: " + option + f" gives {len(texts):,} for {path}, which has "
            f"{columns:,} columns after the other edits. Give one for each."
        )
