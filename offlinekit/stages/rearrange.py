"""The edits that move columns about: slice, rotation, pad, join and rename."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import numpy as np

from offlinekit.base.messages import DataError, listing, log, suggestion
from offlinekit.base.types import Array, Json, Shape
from offlinekit.dataset.change import Draft
from offlinekit.dataset.dataset import Dataset, Final
from offlinekit.edits.columns import Join, Pad, Rename, Rotate, Slice
from offlinekit.edits.edit import Affine, PerSource, side_by_side
from offlinekit.edits.pictures import PictureEdit
from offlinekit.edits.rotations import WIDTHS, Form
from offlinekit.fields import paths, spaces, views
from offlinekit.fields.columns import Columns, some_columns
from offlinekit.fields.dtypes import promoted
from offlinekit.fields.field import Field, joined_description
from offlinekit.fields.meaning import Meaning, column_count
from offlinekit.fields.paths import REAL

_NUMBERS = {3: "three", 4: "four", 6: "six"}
_NAMES = {
    "euler": ["euler0", "euler1", "euler2"],
    "axis-angle": ["rx", "ry", "rz"],
    "quat-xyzw": ["qx", "qy", "qz", "qw"],
    "quat-wxyz": ["qw", "qx", "qy", "qz"],
    "6d": [f"rot6d_{i}" for i in range(6)],
}


def slice_columns(draft: Draft, path: str, chosen: Columns) -> None:
    """Keep some columns of the last axis, in the order given."""
    field, columns = draft.fields[path], _columns(draft, path, chosen, "--slice")
    if columns == list(range(field.row_shape[-1])):
        return
    step, space = Slice(path, field.row_shape, tuple(columns)), draft.spaces.get(path)
    if space is not None:
        space = spaces.like([space], *map(step.apply, spaces.bounds(space, field.row_shape)))
    move_transforms(draft, path, columns, "--slice")
    draft.move_real_mask(path, columns)
    draft.change(step, field.description.of_columns(columns), space)


def _columns(draft: Draft, path: str, chosen: Columns, option: str) -> list[int]:
    where, field = f"{draft.name}: {path}", draft.fields[path]
    if not field.row_shape:
        raise DataError(
            f"{where} is one value per step, so {option} finds no columns. Leave it out."
        )
    return some_columns(field, chosen, option, where)


def move_transforms(draft: Draft, path: str, columns: Sequence[int | None], option: str) -> None:
    """Rewrite a field's transforms for its new columns: each an old one, or None if it is new."""
    shape = draft.fields[path].row_shape or (1,)
    is_new = np.array([column is None for column in columns])
    old = [column or 0 for column in columns]

    def move(numbers: Array, unchanged: float) -> Array:
        if numbers.ndim == 0 and not is_new.any():
            return numbers
        return np.where(is_new, unchanged, np.broadcast_to(numbers, shape)[..., old])

    _warn_of_picture_edits(draft, path, option)
    kept = [step for step in draft.steps[path] if not isinstance(step, PictureEdit)]
    draft.steps[path] = [s.of_columns(move) if isinstance(s, Affine) else s for s in kept]


def _warn_of_picture_edits(draft: Draft, path: str, option: str) -> None:
    """Without `raw`, evaluation takes rows as the file has them, and these are no whole frames."""
    if any(isinstance(step, PictureEdit) for step in draft.steps[path]):
        log.warning(
            f"{draft.name}: after {option}, Normalizer replays the picture edits of {path} only "
            "with raw=True."
        )


def require_not_normalized(draft: Draft, path: str, option: str) -> None:
    if not all(step.is_edit for step in draft.steps[path]):
        raise DataError(
            f"{draft.name}: {path} has been normalized, so it no longer holds positions or angles. "
            f"Use {option} first."
        )


def rotate(
    draft: Draft, path: str, chosen: Columns, forms: tuple[Form, Form], euler: str, option: str
) -> None:
    """Write the rotation in some adjacent columns in another form."""
    field, columns = draft.fields[path], _columns(draft, path, chosen, option)
    (source, target), first, count = forms, columns[0], field.row_shape[-1]
    stop = first + WIDTHS[source]
    if field.kind != "float" or len(field.row_shape) != 1 or columns != list(range(first, stop)):
        span = f"3:{3 + WIDTHS[source]}"
        example = f"{path}={span}" if option == "--rot6d" else f"'{path}[{span}]={source}:{target}'"
        raise DataError(
            f"{draft.name}: {option} needs {_NUMBERS[WIDTHS[source]]} adjacent float columns of "
            f"{path}, whose rows are {field.dtype} {field.row_shape}. Name them, as in {option} "
            f"{example}"
        )
    require_not_normalized(draft, path, option)
    require_radians(draft, path, columns)
    space = draft.spaces.get(path)
    if space is not None:
        bound = np.full(WIDTHS[target], np.pi if WIDTHS[target] == 3 else 1.0)
        low, high = spaces.bounds(space, field.row_shape)
        space = spaces.box(
            np.r_[low[:first], -bound, low[stop:]], np.r_[high[:first], bound, high[stop:]]
        )
    moved = [*range(first), *[None] * WIDTHS[target], *range(stop, count)]
    move_transforms(draft, path, moved, option)
    # Padding is in the last columns, so a rotation is real if its last one is.
    draft.move_real_mask(path, [stop - 1 if column is None else column for column in moved])
    step = Rotate(path, field.row_shape, first, source, target, euler)
    draft.change(step, _described_after(step, field.description), space)


def require_radians(draft: Draft, path: str, columns: Sequence[int]) -> None:
    if any(draft.fields[path].description.unit_of(i).lower().startswith("deg") for i in columns):
        chosen = ",".join(map(str, columns))
        raise DataError(
            f"{draft.name}: the angles in {path} are in degrees, not radians. First convert them, "
            f"with `edit --scale '{path}[{chosen}]=0.017453292519943295'`."
        )


def _described_after(step: Rotate, before: Meaning) -> Meaning:
    """`left_roll`, `left_pitch` and `left_yaw` become `left_rot6d_0` to `left_rot6d_5`."""
    columns = range(step.shape[0])
    names, units = [*map(before.name_of, columns)], [*map(before.unit_of, columns)]
    replaced = slice(step.first, step.first + WIDTHS[step.source])
    stems = {re.sub(r"(rot6d_)?[^\W_]*$", "", name) for name in names[replaced]}
    stem = stems.pop() if len(stems) == 1 else ""
    names[replaced] = [stem + name if before.names else "" for name in _NAMES[step.target]]
    is_angle = WIDTHS[step.target] == 3 and before.units is not None
    units[replaced] = ["rad" if is_angle else ""] * WIDTHS[step.target]
    return replace(before, names=tuple(names), units=tuple(units))


def pad(draft: Draft, path: str, width: int) -> None:
    """Add columns of zeros, up to `width`. A scalar becomes a vector."""
    field, space = draft.fields[path], draft.spaces.get(path)
    count = column_count(field.row_shape)
    if len(field.row_shape) > 1 or count > width:
        raise DataError(
            f"{draft.name}: the rows of {path} have the shape {field.row_shape}, so they cannot be "
            f"padded to {width:,} columns. Give --pad a vector, and at least its width."
        )
    if field.row_shape == (width,):
        return
    step, added = Pad(path, field.row_shape, width), [""] * (width - count)
    if space is not None:
        space = spaces.like([space], *map(step.apply, spaces.bounds(space, field.row_shape)))
    moved = [*range(count), *[None] * len(added)]
    move_transforms(draft, path, moved, "--pad")
    draft.move_real_mask(path, moved)
    before = field.description
    names, units = ((*map(of, range(count)), *added) for of in (before.name_of, before.unit_of))
    draft.change(step, replace(before, names=names, units=units), space)


def join(draft: Draft, target: str, choices: Sequence[Sequence[str]]) -> None:
    """Put fields side by side, flattened, as the field `target`, which replaces them.

    The parts are those of the first of the `choices` whose every pattern matches something. A
    group or glob stands for its members in order, less images and text. `target/*` asks for the
    members of a group if there is one, so a plain array of any shape stays as it is.
    """
    patterns = next((each for each in choices if all(map(draft.has, each))), choices[-1])
    only_members = list(patterns) == [f"{target}/*"]
    if (whole := draft.fields.get(target)) is not None:
        is_flat = len(whole.row_shape) == 1 and whole.is_numeric
        if only_members or (list(patterns) == [target] and is_flat):
            return
    dataset = draft.finished()
    parts = _parts(dataset, patterns)
    replaced = {p for p in dataset.fields if paths.is_under(p, target) or paths.is_under(target, p)}
    if lost := sorted(replaced - {*parts}):
        # A join that is written to take any input is meant to leave things out.
        say = log.info if only_members or len(choices) > 1 else log.warning
        say(f"{draft.name}: the joined {target} takes the place of {listing(lost)}.")
        draft.warn_of_doubtful_images(lost)
    for path in parts:
        _warn_of_picture_edits(draft, path, "--join")
    log.info(f"Joined {listing(parts, 40)} as {target}, in that order.")

    shapes = [dataset[path].row_shape for path in parts]
    space = _joint_space([draft.spaces.get(path) for path in parts], shapes)
    # The first transforms of all the parts become one, then their second ones, and so on.
    rounds = list(zip_longest(*map(draft.affines, parts)))
    differs_by_source = any(isinstance(s, PerSource) for path in parts for s in draft.steps[path])
    for path in {*parts, *replaced}:
        for known in (draft.fields, draft.finals, draft.spaces, draft.steps):
            known.pop(path, None)
        draft.fields.pop(REAL + path, None)
    draft.fields[target] = _joint_field(dataset, parts, dataset.__getitem__)
    if any(REAL + path in dataset and REAL + path not in parts for path in parts):
        masks = (_real_values(dataset, path) for path in parts)
        draft.fields[REAL + target] = views.Mapped(side_by_side, *masks)
    draft.steps[target] = [_joint_affine(target, steps, shapes) for steps in rounds]
    if differs_by_source:
        draft.steps[target] = [PerSource(target)]
    dtypes = tuple(dataset[path].dtype.name for path in parts)
    draft.done.append(Join(target, tuple(parts), tuple(shapes), dtypes))
    if any(path in dataset.finals for path in parts):
        draft.finals[target] = _joint_final(dataset, target, parts)
    if space is not None:
        draft.spaces[target] = space


def _parts(dataset: Dataset, patterns: Sequence[str]) -> list[str]:
    parts = [
        path
        for pattern in patterns
        for path in paths.matching(dataset.fields, pattern, dataset.name)
        if path == pattern or dataset[path].kind in ("float", "integer", "bool")
    ]
    if not parts or any(not dataset[path].is_numeric or path in paths.END_MARKS for path in parts):
        raise DataError(
            f"{dataset.name}: --join takes numeric fields other than the flags, and "
            f"{listing(patterns)} is not that. Name the fields one by one."
        )
    return parts


def _real_values(dataset: Dataset, path: str) -> Field:
    """Return, for every value of a field, whether it is real and no padding of `mix --pad`."""
    mask = dataset.fields.get(REAL + path) or views.Constant((dataset.steps,), True, bool)
    return views.Mapped(partial(_for_each_value, dataset[path].row_shape), mask)


def _for_each_value(row_shape: Shape, mask: Array) -> Array:
    """Turn a flag for each row, or for each of its values, into the latter."""
    return np.broadcast_to(mask.T, (*row_shape[::-1], len(mask))).T


def _joint_field(dataset: Dataset, parts: list[str], rows_of: Callable[[str], Field]) -> Field:
    dtype = np.result_type(*{dataset[path].dtype for path in parts})
    alike = [promoted(rows_of(path), dtype, f"{dataset.name}: {path}") for path in parts]
    return views.Mapped(side_by_side, *alike, description=_joint_description(dataset, parts))


def _joint_description(dataset: Dataset, parts: list[str]) -> Meaning:
    """Return the description of the parts side by side.

    Where they share a column name, each has its own name before it: `left.x` and `right.x`. If any
    part is described, those with no names get them from their paths: `gripper`, `joints.0`.
    """
    stated = [dataset[path].description for path in parts]
    uses = Counter(name for each in stated for name in {*(each.names or ())})
    is_described = any(each.names or each.units for each in stated)
    fields = []
    for path in parts:
        field, names = dataset[path], dataset[path].description.names
        own = path.partition("/")[2].replace("/", ".") or path
        if names and any(name and uses[name] > 1 for name in names):
            field = views.described(field, names=[name and f"{own}.{name}" for name in names])
        elif not names and is_described and len(field.row_shape) < 2:
            numbered = [f"{own}.{i}" for i in range(column_count(field.row_shape))]
            field = views.described(field, names=numbered if len(numbered) > 1 else [own])
        fields.append(field)
    return joined_description(fields)


def _joint_final(dataset: Dataset, target: str, parts: list[str]) -> Final:
    if lacking := [path for path in parts if path not in dataset.finals]:
        log.warning(
            f"{dataset.name}: {listing(lacking)} has no value after an episode's last step, so "
            f"the final values of {target} are marked as stand-ins."
        )
    values = _joint_field(dataset, parts, lambda path: dataset.final(path).values)
    return Final(values, dataset.has_final(parts))


def _joint_space(parts: list[Json | None], shapes: list[Shape]) -> Json | None:
    if not any(parts):
        return None
    lows, highs = zip(*map(spaces.bounds, parts, shapes), strict=True)
    return spaces.like(parts, side_by_side(*lows, leading=0), side_by_side(*highs, leading=0))


def _joint_affine(target: str, steps: Sequence[Affine | None], shapes: list[Shape]) -> Affine:
    """Return one transform that does to each part's columns what its own does, if it has one."""
    unchanged = Affine(target, "", np.zeros(()), np.ones(()))
    offset, scale, low, high = (
        side_by_side(*map(np.broadcast_to, numbers, shapes), leading=0)
        for numbers in zip(*((step or unchanged).numbers for step in steps), strict=True)
    )
    real = [step for step in steps if step]
    method, eps = real[0].method, real[0].eps
    if any((step.method, step.eps) != (method, eps) for step in real):
        method, eps = "scale" if all(step.is_edit for step in real) else "joined", 0.0
    clip = (low, high) if any(step.clip for step in real) else None
    dtypes = [step.integers for step in real if step.integers]
    integers = np.result_type(*dtypes).name if len(dtypes) == len(steps) else None
    return Affine(target, method, offset, scale, eps, clip, integers=integers)


def rename(draft: Draft, names: Mapping[str, str]) -> None:
    """Rename fields or groups, all at once, so that two can swap."""
    new = {path: path for path in draft.fields}
    for old, name in names.items():
        members = paths.under(draft.fields, old)
        if not members:
            raise DataError(
                f"{draft.name}: there is no {old!r} to rename. {suggestion(old, draft.fields)}"
            )
        new |= {path: name + path.removeprefix(old) for path in members}
    # A mask from `mix --pad` goes with its field, unless it is given a name of its own.
    new |= {REAL + p: REAL + new[p] for p in new if new.get(REAL + p) == REAL + p}
    repeated = [path for path, uses in Counter(new.values()).items() if uses > 1]
    if taken := repeated[0] if repeated else paths.clash(new.values()):
        raise DataError(
            f"{draft.name}: --rename would make {taken} stand for two things. "
            "Drop or rename what has that name now."
        )
    draft.fields = {new[path]: field for path, field in draft.fields.items()}
    draft.finals = {new[path]: final for path, final in draft.finals.items()}
    draft.spaces = {new.get(path, path): space for path, space in draft.spaces.items()}
    steps = [replace(step, field=new[path]) for path in new for step in draft.steps[path]]
    draft.steps.clear()
    for step in steps:
        draft.steps[step.field].append(step)
    if moved := {old: name for old, name in new.items() if old != name}:
        draft.done.append(Rename("", tuple(moved), tuple(moved.values())))
