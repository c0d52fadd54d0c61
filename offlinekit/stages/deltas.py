"""Actions as differences: from the robot's state, or from the action before."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from offlinekit.base.messages import DataError, Setting
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.change import apply
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.columns import Relative
from offlinekit.fields import paths
from offlinekit.fields.columns import Columns, some_columns, split_columns
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import column_count
from offlinekit.stages.rearrange import require_not_normalized, require_radians

_DELTA, _WRAP, _RELATIVE = Setting("delta"), Setting("wrap"), Setting("relative")


def relative_step(dataset: Dataset, key: str, state: str, option: str = _RELATIVE) -> Relative:
    """Return the edit that makes chunks of actions relative to a state. See `_paired`."""
    step = _paired(dataset, key, state, option)
    _require_plain_angles(dataset, step.field, step.angles)
    return step


def with_deltas(
    dataset: Dataset, deltas: Mapping[str, str], wrap: Mapping[str, Columns]
) -> Dataset:
    """Do `edit --delta`, where `wrap` names more columns of each field that are angles."""
    named = {
        path: some_columns(dataset[path], chosen, _WRAP, f"{dataset.name}: {path}")
        for path, chosen in wrap.items()
    }
    changed: set[tuple[str, int]] = set()
    for key, state in deltas.items():
        refuse_if_absorbed(dataset, "make deltas")
        step = _paired(dataset, key, state or key, _DELTA)
        for path in step.inputs:
            require_not_normalized(dataset, path, _DELTA)
        _require_previous_rows(dataset, step)
        own = named.get(step.field, [])
        _require_plain_angles(dataset, step.field, [i for i in step.angles if i not in own])
        angles = tuple(i for i in step.columns if i in own or i in step.angles)
        require_radians(dataset, step.field, angles)
        dataset = apply(dataset, replace(step, angles=angles, per_step=True))
        changed |= {(step.field, column) for column in step.columns}
    for path, columns in named.items():
        others = [column for column in columns if (path, column) not in changed]
        if others:
            raise DataError(
                "{name}: {wrap} names column {column} of {path}, which {delta} does not change. "
                "Name only columns that it does.",
                name=dataset.name,
                wrap=_WRAP,
                column=others[0],
                path=path,
                delta=_DELTA,
            )
    return dataset


def _paired(dataset: Dataset, key: str, state: str, option: str) -> Relative:
    """Return the step that `actions[0:7]` and `observations/state[0:7]` stand for.

    With no columns for the actions, all of them change. With none for the state, it gives those
    of the same names if it has them all; else all its columns if there are as many as change; else
    those of the same numbers. Differences are wrapped in the columns that are known as angles.
    """
    (path, chosen), (state_path, state_chosen) = (
        split_columns(text, dataset.fields) for text in (key, state)
    )
    field, state_field = dataset[path], dataset[state_path]
    where = f"{dataset.name}: " + option
    for name, each, axes in ((path, field, (1,)), (state_path, state_field, (0, 1))):
        if each.kind != "float" or len(each.row_shape) not in axes:
            raise DataError(
                "{where} takes vectors of floats, and the rows of {name} are {field.dtype} "
                "{field.row_shape}. First use {join} or {cast}.",
                where=where,
                name=name,
                field=each,
                join=Setting("join", name, stage="edit"),
                cast=Setting("cast", {name: "float32"}, stage="edit"),
            )
    columns = some_columns(field, chosen or ":", option, f"{dataset.name}: {path}")
    width = column_count(state_field.row_shape)
    if state_chosen is not None:
        theirs = some_columns(state_field, state_chosen, option, f"{dataset.name}: {state_path}")
    elif _has_namesakes(field, columns, state_field):
        names = state_field.description.names or ()
        theirs = [names.index(field.description.name_of(column)) for column in columns]
    elif width == len(columns) and path != state_path:
        theirs = list(range(width))
    else:
        theirs = columns
    if len(theirs) != len(columns) or max(theirs) >= width or len({*columns}) < len(columns):
        raise DataError(
            where + f" cannot pair {len(columns)} columns of {path} with those of {state_path}, "
            f"which has {width}. Choose as many of each, as in '{path}[0:3]={state_path}[0:3]'."
        )
    for ours, other in zip(columns, theirs, strict=True):
        units = field.description.unit_of(ours), state_field.description.unit_of(other)
        if all(units) and units[0] != units[1]:
            raise DataError(
                where + f" would subtract {units[1]} from {units[0]}, in column "
                f"{field.column_label(ours)} of {path}. Choose columns that hold the same thing."
            )
    angles = [
        ours
        for ours, other in zip(columns, theirs, strict=True)
        if field.description.is_angle(ours) or state_field.description.is_angle(other)
    ]
    return Relative(
        path,
        tuple(columns),
        state_path,
        tuple(theirs),
        state_field.row_shape,
        tuple(angles),
        width=field.row_shape[0],
    )


def _has_namesakes(field: Field, columns: list[int], state: Field) -> bool:
    """Whether the state has one column of the same name as each of `columns`."""
    names = [field.description.name_of(column) for column in columns]
    return all(name and (state.description.names or ()).count(name) == 1 for name in names)


def _require_previous_rows(dataset: Dataset, step: Relative) -> None:
    if step.state == step.field:
        dataset.require_episodes("A difference from the step before")
    is_action = paths.root_of(step.field) == "actions" and step.field not in dataset.finals
    if step.state == step.field and not is_action:
        raise DataError(
            "{name}: only actions can be a difference from the step before, and not {path}. Name a "
            "state to subtract, as in {example}",
            name=dataset.name,
            path=step.field,
            example=Setting("delta", {step.field: "observations/state"}),
        )


def _require_plain_angles(dataset: Dataset, path: str, angles: Sequence[int]) -> None:
    """Differences are wrapped at pi, so a scale must not have left the unit of an angle unknown."""
    require_radians(dataset, path, angles)
    field = dataset[path]
    for step in dataset.manifest.affines(path):
        is_moved = step.moved_columns(field.row_shape)
        for column in angles:
            if step.is_edit and is_moved[column] and not field.description.unit_of(column):
                raise DataError(
                    "{name}: column {column} of {path} is an angle, and has been scaled. If it is "
                    "now in radians, say so with {units} or {wrap}. If not, scale it afterwards.",
                    name=dataset.name,
                    column=field.column_label(column),
                    path=path,
                    units=Setting("units", stage="edit"),
                    wrap=Setting("wrap", stage="edit"),
                )
