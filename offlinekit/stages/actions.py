"""Actions as differences: from the robot's state, or from the action before."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.change import Draft
from offlinekit.dataset.dataset import Dataset, Final
from offlinekit.edits.columns import Relative
from offlinekit.fields import paths, views
from offlinekit.fields.columns import Columns, some_columns, split_columns
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import column_count
from offlinekit.stages import rearrange


def relative_step(dataset: Dataset, key: str, state: str, option: str = "--relative") -> Relative:
    """Return the step that `actions[0:7]` and `observations/state[0:7]` stand for.

    With no columns for the actions, all of them change. With none for the state, it gives those
    of the same names if it has them all; else all its columns if there are as many as change; else
    those of the same numbers.
    """
    (path, chosen), (state_path, state_chosen) = (
        split_columns(text, dataset.fields) for text in (key, state)
    )
    field, state_field = dataset[path], dataset[state_path]
    where = f"{dataset.name}: {option}"
    for name, each, axes in ((path, field, (1,)), (state_path, state_field, (0, 1))):
        if each.kind != "float" or len(each.row_shape) not in axes:
            raise DataError(
                f"{where} takes vectors of floats, and the rows of {name} are {each.dtype} "
                f"{each.row_shape}. First use `edit --join {name}` or `edit --cast {name}=float32`."
            )
    columns = some_columns(field, chosen or ":", option, f"{dataset.name}: {path}")
    width = column_count(state_field.row_shape)
    if state_chosen is not None:
        theirs = some_columns(state_field, state_chosen, option, f"{dataset.name}: {state_path}")
    elif namesakes := _namesakes(field, columns, state_field):
        theirs = namesakes
    else:
        theirs = list(range(width)) if width == len(columns) and path != state_path else columns
    if len(theirs) != len(columns) or max(theirs) >= width or len({*columns}) < len(columns):
        raise DataError(
            f"{where} cannot pair {len(columns)} columns of {path} with those of {state_path}, "
            f"which has {width}. Choose as many of each, as in '{path}[0:3]={state_path}[0:3]'."
        )
    for ours, other in zip(columns, theirs, strict=True):
        units = field.description.unit_of(ours), state_field.description.unit_of(other)
        if all(units) and units[0] != units[1]:
            raise DataError(
                f"{where} would subtract {units[1]} from {units[0]}, in column "
                f"{field.column_label(ours)} of {path}. Choose columns that hold the same thing."
            )
    return Relative(path, tuple(columns), state_path, tuple(theirs), state_field.row_shape)


def _namesakes(field: Field, columns: list[int], state: Field) -> list[int] | None:
    """Return the state's column of the same name as each of `columns`, if it has one of each."""
    ours, theirs = field.description.names, state.description.names or ()
    if ours and all(ours[column] and theirs.count(ours[column]) == 1 for column in columns):
        return [theirs.index(ours[column]) for column in columns]
    return None


def make_deltas(draft: Draft, deltas: Mapping[str, str], wrap: Mapping[str, Columns]) -> None:
    """Do `edit --delta`, where `wrap` says which columns of each field are angles."""
    angles = {
        path: some_columns(draft.finished()[path], chosen, "--wrap", f"{draft.name}: {path}")
        for path, chosen in wrap.items()
    }
    changed: set[tuple[str, int]] = set()
    for key, state in deltas.items():
        dataset = draft.finished()
        refuse_if_absorbed(dataset, "make deltas")
        step = relative_step(dataset, key, state or key, "--delta")
        own_angles = tuple(i for i in step.columns if i in angles.get(step.field, ()))
        _subtract(draft, replace(step, angles=own_angles, per_step=True))
        changed |= {(step.field, column) for column in step.columns}
    for path, columns in angles.items():
        if others := [column for column in columns if (path, column) not in changed]:
            raise DataError(
                f"{draft.name}: --wrap names column {others[0]} of {path}, which --delta does not "
                "change. Name only columns that it does."
            )


def _subtract(draft: Draft, step: Relative) -> None:
    dataset, field = draft.finished(), draft.fields[step.field]
    for path in step.inputs:
        rearrange.require_not_normalized(draft, path, "--delta")
    rearrange.require_radians(draft, step.field, step.angles)
    if step.state != step.field:
        state = dataset[step.state]
    elif paths.root_of(step.field) == "actions" and step.field not in draft.finals:
        state = _previous_rows(dataset, field)
    else:
        raise DataError(
            f"{draft.name}: only actions can be a difference from the step before, and not "
            f"{step.field}. Name a state to subtract, as in --delta {step.field}=observations/state"
        )
    columns = [None if i in step.columns else i for i in range(field.row_shape[0])]
    rearrange.move_transforms(draft, step.field, columns, "--delta")
    subtracted = partial(views.Mapped, step.subtract, description=field.description)
    draft.fields[step.field] = subtracted(field, state)
    if step.field in draft.finals:
        values = subtracted(*(dataset.final(path).values for path in step.inputs))
        draft.finals[step.field] = Final(values, dataset.has_final(step.inputs))
    draft.spaces.pop(step.field, None)
    draft.done.append(step)


def _previous_rows(dataset: Dataset, field: Field) -> Field:
    """Return the row before each. An episode's first has itself, so that its difference is 0."""
    starts = np.repeat(dataset.first_rows, 2)
    lengths = np.stack([np.ones_like(dataset.lengths), dataset.lengths - 1], axis=1).ravel()
    return views.take(field, views.Runs(starts, lengths))
