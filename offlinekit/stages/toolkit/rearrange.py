"""The edits that move columns about: slice, rot6d, join and rename."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import zip_longest

import numpy as np

from offlinekit.core import paths, spaces, views
from offlinekit.core.dataset import Dataset, Final
from offlinekit.core.description import Description
from offlinekit.core.dtypes import promoted
from offlinekit.core.errors import DataError, UsageError, listing, suggestion
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field, joined_description
from offlinekit.core.transforms import Affine, PictureEdit, side_by_side
from offlinekit.core.types import Array, FloatArray, IndexArray, Json, Shape
from offlinekit.stages.toolkit.columns import Columns, chosen_columns
from offlinekit.stages.toolkit.draft import Draft


def slice_columns(draft: Draft, path: str, chosen: Columns) -> None:
    """Keep some columns of the last axis, in the order given."""
    field, columns = draft.fields[path], _columns(draft, path, chosen, "--slice")
    if np.array_equal(columns, np.arange(field.row_shape[-1])):
        return
    pick, space = partial(_pick, columns), draft.spaces.get(path)
    if space is not None:
        space = spaces.like([space], *map(pick, spaces.bounds(space, field.row_shape)))
    _warn_of_picture_edits(draft, path, "--slice")
    draft.steps[path] = [_sliced(step, field.row_shape, pick) for step in draft.affines(path)]
    draft.remake(path, pick, field.description.of_columns(columns.tolist()), space)


def _columns(draft: Draft, path: str, chosen: Columns, option: str) -> IndexArray:
    where, field = f"{draft.name}: {path}", draft.fields[path]
    if not field.row_shape:
        raise DataError(
            f"{where} is one value per step, so {option} finds no columns. Leave it out."
        )
    columns = chosen_columns(field, chosen, option, where)
    if len(columns) == 0:
        raise DataError(f"{where}: {option} names none of its {field.shape[-1]} columns.")
    return columns


def _pick(columns: IndexArray, values: Array) -> Array:
    return values[..., columns]


def _sliced(step: Affine, shape: Shape, pick: Callable[[Array], Array]) -> Affine:
    """Keep a transform's numbers for the columns that stay. One number serves for them all."""
    offset, scale, low, high = (
        pick(np.broadcast_to(numbers, shape)) if numbers.ndim else numbers
        for numbers in step.numbers
    )
    return replace(step, offset=offset, scale=scale, clip=step.clip and (low, high))


def _warn_of_picture_edits(draft: Draft, path: str, option: str) -> None:
    """Evaluation takes rows as the file has them, and these are no longer whole frames."""
    if any(isinstance(step, PictureEdit) for step in draft.steps[path]):
        log.warning(
            f"{draft.name}: after {option}, Normalizer no longer replays the picture edits of "
            f"{path}. Repeat them yourself at evaluation."
        )


def rot6d(draft: Draft, path: str, chosen: Columns, convention: str) -> None:
    """Replace three adjacent columns of Euler angles by the six of their rotation."""
    field, columns = draft.fields[path], _columns(draft, path, chosen, "--rot6d").tolist()
    if field.kind != "float" or len(field.row_shape) != 1 or np.diff(columns).tolist() != [1, 1]:
        raise DataError(
            f"{draft.name}: --rot6d needs three adjacent float columns of {path}, whose rows are "
            f"{field.dtype} {field.row_shape}. Name them, as in --rot6d {path}=3:6"
        )
    if draft.steps[path]:
        raise DataError(
            f"{draft.name}: {path} has been scaled, so it no longer holds angles. Use --rot6d "
            "first."
        )
    if any(field.description.unit_of(i) in ("deg", "degree", "degrees") for i in columns):
        raise DataError(
            f"{draft.name}: the angles in {path} are in degrees, and --rot6d takes radians. "
            "Convert them first, with `derive --compute` or `apply`."
        )
    first, space = columns[0], draft.spaces.get(path)
    if space is not None:
        low, high = spaces.bounds(space, field.row_shape)
        space = spaces.box(_spliced(low, first, -np.ones(6)), _spliced(high, first, np.ones(6)))
    function = partial(_with_6d, first, convention)
    draft.remake(path, function, _described_with_6d(field, first), space)


def _spliced(values: Array, first: int, six: Array) -> Array:
    """Put six columns in the place of the three from `first` on."""
    return np.concatenate([values[..., :first], six, values[..., first + 3 :]], axis=-1)


def _with_6d(first: int, convention: str, values: Array) -> Array:
    rotation = euler_to_6d(values[:, first : first + 3], convention).clip(-1, 1)
    return _spliced(values, first, rotation.astype(values.dtype))


def _described_with_6d(field: Field, first: int) -> Description:
    """`left_roll`, `left_pitch` and `left_yaw` become `left_rot6d_0` to `left_rot6d_5`."""
    before, columns = field.description, range(field.row_shape[0])
    names, units = ([*map(text_of, columns)] for text_of in (before.name_of, before.unit_of))
    stems = {re.sub(r"[^\W_]*$", "", name) for name in names[first : first + 3]}
    prefix = stems.pop() if len(stems) == 1 else ""
    names[first : first + 3] = [f"{prefix}rot6d_{i}" if before.names else "" for i in range(6)]
    units[first : first + 3] = [""] * 6
    return replace(before, names=tuple(names), units=tuple(units))


def require_convention(convention: str, option: str) -> None:
    if not re.fullmatch("[xyz]{3}|[XYZ]{3}", convention) or re.search(r"(.)\1", convention):
        raise UsageError(
            f"{option} takes three axes, not {convention!r}: xyz for fixed axes, as DROID has, "
            "or XYZ for axes that turn with the body."
        )


def euler_to_6d(angles: Array, convention: str) -> FloatArray:
    """Return the first two rows of each rotation matrix: (N, 3) radians to (N, 6).

    The convention is SciPy's. For angles (a, b, c), `xyz` is Rz(c) Ry(b) Rx(a), and `XYZ` is
    Rx(a) Ry(b) Rz(c).
    """
    turns = [_about("xyz".index(axis), angles[:, i]) for i, axis in enumerate(convention.lower())]
    matrices: FloatArray = reduce(np.matmul, turns if convention.isupper() else turns[::-1])
    return matrices[:, :2].reshape(len(angles), 6)


def _about(axis: int, angles: Array) -> FloatArray:
    """Return the matrix of a turn about one axis, for each angle."""
    cos, sin = np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)
    after, before = (axis + 1) % 3, (axis + 2) % 3
    matrices = np.zeros((len(angles), 3, 3))
    matrices[:, axis, axis] = 1
    matrices[:, after, after] = matrices[:, before, before] = cos
    matrices[:, before, after], matrices[:, after, before] = sin, -sin
    return matrices


def join(draft: Draft, target: str, patterns: Sequence[str]) -> None:
    """Put fields side by side, flattened, as the field `target`, which replaces them.

    A group or glob stands for its members in order, less images and text. `target/*` asks for the
    members of a group if there is one, so a plain array of any shape stays as it is.
    """
    only_members = list(patterns) == [f"{target}/*"]
    if (whole := draft.fields.get(target)) is not None:
        is_flat = len(whole.row_shape) == 1 and whole.is_numeric
        if only_members or (list(patterns) == [target] and is_flat):
            return
    dataset = draft.finished()
    parts = _parts(dataset, patterns)
    replaced = {p for p in dataset.fields if paths.is_under(p, target) or paths.is_under(target, p)}
    if lost := sorted(replaced - {*parts}):
        say = log.info if only_members else log.warning
        say(f"{draft.name}: the joined {target} takes the place of {listing(lost)}.")
        draft.warn_of_doubtful_images(lost)
    for path in parts:
        _warn_of_picture_edits(draft, path, "--join")
    log.info(f"Joined {listing(parts, 40)} as {target}, in that order.")

    shapes = [dataset[path].row_shape for path in parts]
    space = _joint_space([draft.spaces.get(path) for path in parts], shapes)
    # The first transforms of all the parts become one, then their second ones, and so on.
    rounds = list(zip_longest(*map(draft.affines, parts)))
    for path in {*parts, *replaced}:
        for known in (draft.fields, draft.finals, draft.spaces, draft.steps):
            known.pop(path, None)
    draft.fields[target] = _joint_field(dataset, parts, dataset.__getitem__)
    draft.steps[target] = [_joint_affine(target, steps, shapes) for steps in rounds]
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


def _joint_field(dataset: Dataset, parts: list[str], rows_of: Callable[[str], Field]) -> Field:
    dtype = np.result_type(*{dataset[path].dtype for path in parts})
    alike = [promoted(rows_of(path), dtype, f"{dataset.name}: {path}") for path in parts]
    return views.Mapped(side_by_side, *alike, description=_joint_description(dataset, parts))


def _joint_description(dataset: Dataset, parts: list[str]) -> Description:
    """Where parts share a column name, each has its own before it: `left.x` and `right.x`."""
    uses = Counter(name for path in parts for name in {*(dataset[path].description.names or ())})
    fields = []
    for path in parts:
        field, names = dataset[path], dataset[path].description.names or ()
        if any(name and uses[name] > 1 for name in names):
            own = path.partition("/")[2].replace("/", ".") or path
            field = views.described(field, names=[name and f"{own}.{name}" for name in names])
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
