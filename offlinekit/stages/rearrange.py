"""Builds and checks the edits that move columns about: slice, rotation, pad, join and rename."""

from collections import Counter
from collections.abc import Mapping, Sequence

from offlinekit.base.messages import DataError, Setting, listing, log, suggestion, warn
from offlinekit.dataset import derived, timing
from offlinekit.dataset.change import apply, assign
from offlinekit.dataset.dataset import Dataset, Variable
from offlinekit.edits.columns import Join, Pad, Rename, Rotate, Slice
from offlinekit.edits.rotations import WIDTHS, Form
from offlinekit.fields import paths, views
from offlinekit.fields.columns import Columns, some_columns
from offlinekit.fields.meaning import column_count
from offlinekit.fields.paths import REAL
from offlinekit.stages import targets

_NUMBERS = {3: "three", 4: "four", 6: "six"}
_RADIANS_IN_A_DEGREE = 0.017453292519943295


def sliced(dataset: Dataset, path: str, chosen: Columns) -> Dataset:
    """Keep some columns of the last axis, in the order given."""
    shape, columns = dataset[path].row_shape, _columns(dataset, path, chosen, Setting("slice"))
    if columns == list(range(shape[-1])):
        return dataset
    return apply(dataset, Slice(path, shape, tuple(columns)))


def _columns(dataset: Dataset, path: str, chosen: Columns, option: str) -> list[int]:
    where, field = f"{dataset.name}: {path}", dataset[path]
    if not field.row_shape:
        raise DataError(
            f"{where} is one value per step, so " + option + " finds no columns. Leave it out."
        )
    return some_columns(field, chosen, option, where)


def require_not_normalized(dataset: Dataset, path: str, option: str) -> None:
    if not all(step.is_edit for step in dataset.manifest.transforms_of(path)):
        raise DataError(
            f"{dataset.name}: {path} has been normalized, so it no longer holds positions or "
            "angles. Use " + option + " first."
        )


def require_radians(dataset: Dataset, path: str, columns: Sequence[int]) -> None:
    if any(dataset[path].description.unit_of(i).lower().startswith("deg") for i in columns):
        chosen = f"{path}[{','.join(map(str, columns))}]"
        raise DataError(
            "{name}: the angles in {path} are in degrees, not radians. First convert them, with "
            "{scale}.",
            name=dataset.name,
            path=path,
            scale=Setting("scale", {chosen: _RADIANS_IN_A_DEGREE}, stage="edit"),
        )


def rotated(
    dataset: Dataset,
    path: str,
    chosen: Columns,
    forms: tuple[Form, Form],
    euler: str | None,
    option: str,
) -> Dataset:
    """Write the rotation in some adjacent columns in another form.

    Args:
        forms: The form that it has, and the one that it is to have.
        euler: The convention of Euler angles. Default: the one that the columns state, or xyz.
        option: The keyword of the option that asked for it.
    """
    field, columns = dataset[path], _columns(dataset, path, chosen, Setting(option))
    (source, target), first = forms, columns[0]
    are_adjacent = columns == list(range(first, first + WIDTHS[source]))
    if field.kind != "float" or len(field.row_shape) != 1 or not are_adjacent:
        span = f"3:{3 + WIDTHS[source]}"
        example = {path: span} if option == "rot6d" else {f"{path}[{span}]": f"{source}:{target}"}
        raise DataError(
            "{name}: {option} needs {count} adjacent float columns of {path}, whose rows are "
            "{field.dtype} {field.row_shape}. Name them, as in {example}",
            name=dataset.name,
            option=Setting(option),
            count=_NUMBERS[WIDTHS[source]],
            path=path,
            field=field,
            example=Setting(option, example),
        )
    require_not_normalized(dataset, path, Setting(option))
    require_radians(dataset, path, columns)
    stated = field.description.form_of(first)
    axes = stated.axes if source == "euler" else ""
    is_other_form = stated.rotation not in ("", "angle", source)
    if is_other_form or (euler and axes and euler != axes):
        raise DataError(
            "{name}: column {column} of {path} has the form {stated!r}, not {asked!r}. Convert "
            "from that form or, if it is wrong, first state the right one with {form}.",
            name=dataset.name,
            column=field.column_label(first),
            path=path,
            stated=str(stated._replace(motion="")),
            asked=source if is_other_form else f"euler {euler}",
            form=Setting("form", stage="edit"),
        )
    convention = euler or axes or "xyz"
    return apply(dataset, Rotate(path, field.row_shape, first, source, target, convention))


def padded(dataset: Dataset, path: str, width: int) -> Dataset:
    """Add columns of zeros, up to `width`. A scalar becomes a vector."""
    shape = dataset[path].row_shape
    if len(shape) > 1 or column_count(shape) > width:
        raise DataError(
            f"{dataset.name}: the rows of {path} have the shape {shape}, so they cannot be padded "
            f"to {width:,} columns. Give " + Setting("pad") + " a vector, and at least its width."
        )
    return dataset if shape == (width,) else apply(dataset, Pad(path, shape, width))


def joined(
    dataset: Dataset, target: str, choices: Sequence[Sequence[str]], dropped: Sequence[str]
) -> Dataset:
    """Put fields side by side, flattened, as the field `target`, which replaces them.

    The parts are those of the first of the `choices` whose every pattern matches something. A
    group or glob stands for its members in order, less images and text. `target/*` asks for the
    members of a group if there is one, so a plain array of any shape stays as it is.

    Args:
        dropped: Patterns of the fields that may be lost by making room for `target`.
    """
    patterns = _chosen(dataset, target, choices)
    if target in dataset:
        is_flat = len(dataset[target].row_shape) == 1 and dataset[target].is_numeric
        if patterns == [f"{target}/*"] or (patterns == [target] and is_flat):
            return dataset
    parts = _parts(dataset, patterns)
    dataset = _with_room(dataset, target, parts, dropped)
    log.info(f"Joined {listing(parts, 40)} as {target}, in that order.")

    lacking = [path for path in parts if path not in dataset.finals]
    if 0 < len(lacking) < len(parts):
        warn(
            "join-lacks-final-values",
            f"{dataset.name}: {listing(lacking)} has no value after an episode's last step, so "
            f"the final values of {target} are marked as stand-ins.",
        )
    shapes = tuple(dataset[path].row_shape for path in parts)
    dtypes = tuple(dataset[path].dtype.name for path in parts)
    return apply(dataset, Join(target, tuple(parts), shapes, dtypes))


def _chosen(dataset: Dataset, target: str, choices: Sequence[Sequence[str]]) -> list[str]:
    """Return the first list whose fields are all there. `only NAME` must be a single field."""
    for patterns in choices:
        names = [pattern.removeprefix("only ") for pattern in patterns]
        if not all(targets.has(dataset, name) for name in names):
            continue
        if names == list(patterns) or len(_parts(dataset, names)) == 1:
            return names
    if not choices[-1][0].startswith("only "):
        return list(choices[-1])  # The name that is lacking gets its own message.
    numeric = [
        path for path in dataset.paths(paths.root_of(target)) if dataset[path].kind != "image"
    ]
    raise DataError(
        f"{dataset.name}: it has none of the lists of fields that may make {target}. Name its own, "
        f"from {listing(numeric, 40)}."
    )


def _parts(dataset: Dataset, patterns: Sequence[str]) -> list[str]:
    parts = []
    for pattern in patterns:
        for path in paths.matching(dataset.fields, pattern, dataset.name):
            if path == pattern or dataset[path].kind in ("float", "integer", "bool"):
                parts.append(path)
    if not parts or any(not dataset[path].is_numeric or path in paths.END_MARKS for path in parts):
        raise DataError(
            "{name}: {join} takes numeric fields other than the flags, and {patterns} is not "
            "that. Name the fields one by one.",
            name=dataset.name,
            join=Setting("join"),
            patterns=listing(patterns),
        )
    return parts


def _with_room(dataset: Dataset, target: str, parts: list[str], dropped: Sequence[str]) -> Dataset:
    """Leave out the fields that are in the way of `target`, if the user lets them go."""
    lost = [
        path
        for path in dataset.variables
        if path not in parts and (paths.is_under(path, target) or paths.is_under(target, path))
    ]
    if not lost:
        return dataset
    # To name some vectors of a group is to leave out the others. Cameras and text are never parts.
    skipped = [path for path in lost if dataset[path].kind in ("image", "text", "bytes")]
    unasked = [path for path in skipped if paths.is_kept(path, (), dropped)]
    if unasked:
        targets.refuse_doubtful_images(dataset, unasked)
        raise DataError(
            "{name}: the joined {target} would take the place of {lost}. Leave that out with "
            "{drop}, or join into a member, as in {member}.",
            name=dataset.name,
            target=target,
            lost=listing(unasked),
            drop=Setting("drop", unasked[:4]),
            member=Setting("join", {f"{paths.root_of(target)}/joined": ",".join(parts[:2])}),
        )
    log.info(f"{dataset.name}: the joined {target} takes the place of {listing(lost)}.")
    gone = {*lost, *(derived.twin_of(dataset, path) for path in lost)}
    return dataset.with_fields(path for path in dataset.variables if path not in gone)


def renamed(dataset: Dataset, names: Mapping[str, str]) -> Dataset:
    """Rename fields or groups, all at once, so that two can swap."""
    new: dict[str, str] = {}
    for old, name in names.items():
        members = dataset.paths(old)
        if not members:
            raise DataError(
                f"{dataset.name}: there is no {old!r} to rename. {suggestion(old, dataset.fields)}"
            )
        new |= {path: name + path.removeprefix(old) for path in members}
    # A field's next rows and its mask of real values go with it, unless they are named themselves.
    for path, name in list(new.items()):
        if REAL + path in dataset:
            new.setdefault(REAL + path, REAL + name)
        twin = derived.twin_of(dataset, path)
        if twin:
            is_action = paths.root_of(name) == "actions"
            new.setdefault(twin, f"next_{name}" if is_action else f"infos/{twin}")
    _require_distinct(dataset, [new.get(path, path) for path in dataset.fields])

    moved = {old: name for old, name in new.items() if old != name}
    for path, name in moved.items():
        if name == "rewards" and paths.is_under(path, "infos") and path in dataset.finals:
            # A reward is what the step led to, and the first row of such an info is the reset's.
            after = views.described(timing.after_step(dataset, path), timing=None)
            dataset = assign(dataset, path, Variable(after), edits=())
    return apply(dataset, Rename("", tuple(moved), tuple(moved.values()))) if moved else dataset


def _require_distinct(dataset: Dataset, names: list[str]) -> None:
    repeated = [path for path, uses in Counter(names).items() if uses > 1]
    taken = repeated[0] if repeated else paths.clash(names)
    if taken:
        raise DataError(
            "{name}: {rename} would make {taken} stand for two things. Drop or rename what has "
            "that name now.",
            name=dataset.name,
            rename=Setting("rename"),
            taken=taken,
        )
