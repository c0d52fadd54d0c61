"""Puts a user's own values in a dataset: an array, or what an expression gives."""

import os
import re
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from offlinekit.base.messages import DataError, Setting, UsageError, log
from offlinekit.base.types import TEXT, Array, BoolArray, PathLike
from offlinekit.dataset.change import assign, assign_column
from offlinekit.dataset.dataset import Dataset, Final, Variable
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_flags, blank, cast_checked, differing_rows, held
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import CHANGED
from offlinekit.measure.variables import Variables
from offlinekit.stages import lists
from offlinekit.storage.inputs import InputFile
from offlinekit.storage.numpy.files import open_arrays

# A name that starts so stands for an episode column.
COLUMN = "episodes/"
_NUMBER_COLUMNS = {"expert": bool, "success": bool, "source_weight": float}
_TEXT_COLUMNS = ("label", "task", "language")
_FLOAT_FIELDS = ("rewards", "returns_to_go", "sample_weights")
# The fields in which LeRobot, GR00T, RLDS and DROID keep the instruction of each step.
_INSTRUCTION = re.compile(r"/(language|(natural_)?language_instruction(_\d)?|task_description)$")
_EMBEDDED_INSTRUCTION = re.compile(r"(language|lang|instruction)_emb(edding)?(_\d)?$")
_COMPUTE = Setting("compute")


def field_path(name: str) -> str:
    """Return the field that a user's name stands for. One of no known kind is under infos."""
    path = name if paths.root_of(name) in paths.ROOTS else f"infos/{name}"
    paths.require_field_name(path)
    return path


def attached_path(name: str) -> str:
    """Return where values called `name` go: a field, a flag, or `episodes/` and a column."""
    if name in paths.FLAGS:
        return name
    if not name.startswith(COLUMN):
        return field_path(name)
    name = name.removeprefix(COLUMN).removeprefix("attrs/")
    paths.require_plain_name(name, "column")
    return COLUMN + (name if name in (*_NUMBER_COLUMNS, *_TEXT_COLUMNS) else f"attrs/{name}")


def is_next_observation(name: str) -> bool:
    return paths.is_under(name, "next_observations")


def with_attached(dataset: Dataset, name: str, given: PathLike | ArrayLike | Field) -> Dataset:
    """Add an array, or the one in a file, as a field, a flag, a column or next observations."""
    if isinstance(given, str | os.PathLike) and lists.is_table(given):
        return _with_labels(dataset, name, given)
    if isinstance(given, str | os.PathLike):
        source = InputFile(given)
        field, origin = _only_array(source), source.name
        dataset = replace(dataset, inputs=(*dataset.inputs, source))
    else:
        origin = f"The array for {name}"
        field = given if isinstance(given, Field) else _own_copy(given, origin)
    path = attached_path(name)
    is_column = path.startswith(COLUMN)
    rows, noun = (dataset.episodes, "episode") if is_column else (dataset.steps, "step")
    if len(field) != rows:
        raise DataError(
            f"{origin} has {len(field):,} rows, but {dataset.name} has {rows:,} {noun}s. "
            f"Give one row per {noun}, in the order in which offlinekit.load gives them."
        )
    if is_next_observation(name):
        return _with_next(dataset, name.removeprefix("next_"), field, origin)
    if path in paths.FLAGS:
        return with_flag(dataset, path, views.Mapped(partial(as_flags, where=origin), field))
    if is_column:
        return with_column(dataset, path.removeprefix(COLUMN), field[:], origin)
    return assign(dataset, path, Variable(_fitted(field, path, origin)))


def _with_labels(dataset: Dataset, name: str, file: PathLike) -> Dataset:
    """Add a table's column as an episode column. An empty cell changes nothing."""
    if paths.root_of(name) in paths.ROOTS:
        raise DataError(
            f"{file}: a table gives a value for each episode, and {name} has one for each step. "
            "Save those with numpy.save, or name a column such as episodes/quality."
        )
    column = attached_path(COLUMN + name.removeprefix(COLUMN)).removeprefix(COLUMN)
    title = column.removeprefix("attrs/")
    values, is_empty = lists.labels(dataset, file, title, as_text=column in _TEXT_COLUMNS)
    if is_empty.all():
        raise DataError(f"{file}: its column {title} is empty. Fill it in, and save the file.")
    dataset = replace(dataset, inputs=(*dataset.inputs, InputFile(file)))
    return with_some_of_column(dataset, column, values, f"{file}: {title}", is_empty)


def _own_copy(values: ArrayLike, origin: str) -> Field:
    """The dataset is read later, by when the caller may have changed their array."""
    try:
        array = held(values).copy()
    except ValueError as error:
        raise DataError(f"{origin} cannot be used: {error}. Give numbers or text.") from error
    if not array.shape:
        raise DataError(f"{origin} is a single value. Give one row per step or episode.")
    return ArrayField(array)


def _only_array(file: InputFile) -> Field:
    arrays = list(open_arrays(file).values())
    if len(arrays) != 1 or not arrays[0].shape:
        raise DataError(f"{file.name}: this is not one array of rows. Save yours with numpy.save.")
    return arrays[0] if isinstance(arrays[0], Field) else ArrayField(arrays[0])


def _with_next(dataset: Dataset, path: str, following: Field, origin: str) -> Dataset:
    """Take the final values from next observations. Their other rows must be the next rows."""
    field = dataset[path]
    if following.row_shape != field.row_shape or following.is_numeric != field.is_numeric:
        raise DataError(
            f"{origin} is {following.dtype} {following.shape}, but {path} is {field.dtype} "
            f"{field.shape}. Give the value of {path} after each step."
        )
    finals = cast_checked(following.take(dataset.last_rows), field.dtype, origin)
    final = Final(ArrayField(finals), np.ones(dataset.episodes, bool))
    result = assign(dataset, path, replace(dataset.variable(path), final=final), edits=())
    successors = result.successors(path)
    for start, stop in following.spans():
        given = following.read(start, stop).astype(field.dtype)
        rows, _ = differing_rows(given, successors.read(start, stop))
        if len(rows):
            row = start + rows[0]
            raise DataError(
                f"{origin}: row {row:,} is not row {row + 1:,} of {path}, though both are in "
                f"episode {dataset.episode_of(row)}. Attach the {path} that they follow too, or "
                f"keep these apart as infos/next_{path}."
            )
    return result


def check_computed(name: str, text: str) -> None:
    if not text.strip():
        example = Setting("compute", {name: "step"})
        raise UsageError(_COMPUTE + f" needs an expression for {name}, as in " + example)
    attached_path(name)


def with_computed(
    dataset: Dataset, name: str, text: str, discount: float, seed: int, *, sets_next: bool = True
) -> Dataset:
    """Add what an expression gives as a field, a flag or an episode column.

    Args:
        sets_next: Whether an observation's next values are computed with it. If not, they stay.
    """
    path = attached_path(name)
    variables = Variables(dataset, discount, seed=(seed, path))
    if is_next_observation(name):
        return _with_computed_next(dataset, name.removeprefix("next_"), variables, text)
    origin = f"{dataset.name}: the computed {name}"
    if path in paths.FLAGS:
        return with_flag(dataset, path, variables.steps_where(text, _COMPUTE, of_outcome=True))
    if path.startswith(COLUMN):
        value = variables.per_episode(text, _COMPUTE, single=False)
        return with_column(dataset, path.removeprefix(COLUMN), value.values, origin, value.missing)

    named = variables.parse(text, _COMPUTE).variables
    is_observation = paths.is_under(path, "observations")
    # What is made of a reward tells of the same step as that does.
    uses_reward = "reward" in named or "rewards" in named
    of_outcome = path == "rewards" or (uses_reward and not is_observation)
    field = _fitted(variables.per_step(text, _COMPUTE, of_outcome=of_outcome), path, origin)
    if field.is_numeric and path in dataset and dataset[path].dtype.kind == "f":
        field = views.cast(field, dataset[path].dtype)
    elif path in _FLOAT_FIELDS and field.dtype.kind != "f":
        field = views.cast(field, np.float32)
    # An expression that only names a field passes its meaning on, but not how it was derived.
    field = views.described(field, origin=CHANGED, space=None)

    # An info has a timing, and final values, only by being made of infos that have them.
    used = [each for each in named if each in dataset]
    is_of_infos = all(paths.is_under(each, "infos") for each in (path, *used))
    timings = {dataset[each].description.timing for each in used}
    if any(each.startswith(("after_infos/", "next_infos/")) for each in named):
        timings.add("after")
    if is_of_infos and len(timings) == 1:
        field = views.described(field, timing=timings.pop())
    final = variables.final(text, _COMPUTE) if is_of_infos or is_observation else None
    if not sets_next:
        final = dataset.finals.get(path)
    if final is not None:
        final = Final(views.cast(final.values, field.dtype), final.known)
    return assign(dataset, path, Variable(field, final))


def _with_computed_next(dataset: Dataset, path: str, variables: Variables, text: str) -> Dataset:
    """Only independent transitions have next observations that are not also the next rows."""
    if not dataset.is_independent or dataset.steps != dataset.episodes:
        raise DataError(
            f"{dataset.name}: next_{path} are the next rows of {path}, and cannot be set by "
            f"themselves. Compute {path}, and they follow. To part the two, use "
            + Setting("independent", True)
            + "."
        )
    variable, values = dataset.variable(path), variables.per_step(text, _COMPUTE)
    if values.shape != variable.rows.shape or values.is_numeric != variable.rows.is_numeric:
        raise DataError(
            f"{dataset.name}: the computed next_{path} is {values.dtype} {values.shape}, but "
            f"{path} is {variable.rows.dtype} {variable.rows.shape}. Compute the two alike."
        )
    where = f"{dataset.name}: the computed next_{path}"
    values = views.Mapped(partial(cast_checked, dtype=variable.rows.dtype, where=where), values)
    return assign(dataset, path, replace(variable, final=Final(values, dataset.has_final([path]))))


def with_flag(dataset: Dataset, name: str, flags: Field) -> Dataset:
    """Replace `terminals` or `timeouts`. An episode that is left with neither gets a timeout."""
    dataset = assign(dataset, name, Variable(flags))
    timeouts = views.true_rows(dataset["timeouts"])
    inner = np.setdiff1d(timeouts, dataset.last_rows)
    if len(inner):
        raise DataError(
            f"{dataset.name}: the new timeouts is true inside episode "
            f"{dataset.episode_of(inner[0])}, but only a last step can time out. Set "
            "it on last steps alone: in an expression, add 'and last_step'."
        )
    unflagged = dataset.last_rows[~dataset["terminals"].take(dataset.last_rows)]
    rows = views.flags_at(np.union1d(timeouts, unflagged), dataset.steps)
    return assign(dataset, "timeouts", Variable(rows))


def with_some_of_column(
    dataset: Dataset, name: str, values: Array, origin: str, lacking: BoolArray | None
) -> Dataset:
    """As `with_column`, where the episodes `lacking` keep any value that they have."""
    old = dataset.columns.get(name)
    if lacking is None or old is None:
        return with_column(dataset, name, values, origin, lacking)
    if old.shape == values.shape and (old.dtype == TEXT) == (values.dtype == TEXT):
        values = np.where(lacking, old.T, values.T).T
        lacking = lacking & dataset.missing.get(name, False)
    return with_column(dataset, name, values, origin, lacking)


def with_column(
    dataset: Dataset, name: str, values: Array, origin: str, lacking: BoolArray | None = None
) -> Dataset:
    """Add or replace an episode column, which the episodes `lacking` have no value of."""
    taken = paths.clash([*dataset.columns, name])
    if taken:
        raise DataError(f"{dataset.name}: {taken} is a group of columns. Choose another name.")
    values = values.copy()
    if lacking is not None and lacking.any():
        values[lacking] = blank(values.dtype)
    field = ArrayField(values)
    if name in _NUMBER_COLUMNS:
        numbers = _single_numbers(field, name, origin)[:]
        values = cast_checked(numbers, np.dtype(_NUMBER_COLUMNS[name]), origin)
    elif name in _TEXT_COLUMNS and (field.is_numeric or field.row_shape):
        raise DataError(
            f"{origin} is {field.dtype} {field.shape}, but {name} is one text per episode."
        )
    result = assign_column(dataset, name, values, lacking)
    return _with_instruction(dataset, result, name) if name in ("language", "task") else result


def _with_instruction(before: Dataset, after: Dataset, column: str) -> Dataset:
    """Put the instructions that are new in every field that trainers read one from."""
    if column == "task" and "language" in after.columns:
        return after  # A task only stands in for an instruction where there is none.
    texts = after.columns[column]
    is_new = ~after.missing.get(column, np.zeros(after.episodes, bool))
    if column in before.columns:
        is_new &= texts != before.columns[column]
    if not is_new.any():
        return after
    rows = np.flatnonzero(np.repeat(is_new, after.lengths))
    for path, variable in after.variables.items():
        if _EMBEDDED_INSTRUCTION.search(path):
            raise DataError(
                "{name}: {path} is made of the old instructions, and a trainer may read it in "
                "place of the new. First leave it out with {drop}, and attach it anew afterwards "
                "if it is needed.",
                name=after.name,
                path=path,
                drop=Setting("drop", path, stage="edit"),
            )
        if variable.rows.kind != "text" or not _INSTRUCTION.search(path):
            continue
        shaped = np.broadcast_to(texts, (*variable.rows.row_shape[::-1], len(texts))).T
        new = views.take(views.per_step(shaped, after.offsets), rows)
        final = variable.final
        if final:
            episodes = np.flatnonzero(is_new)
            values = views.Patched(final.values, episodes, ArrayField(shaped[episodes]))
            final = Final(values, final.known)
        after = assign(
            after, path, Variable(views.Patched(variable.rows, rows, new), final), edits=()
        )
        log.info(f"Put the new instructions in {path} too.")
    return after


def _fitted(field: Field, path: str, origin: str) -> Field:
    return _single_numbers(field, path, origin) if path in (*_FLOAT_FIELDS, "timesteps") else field


def _single_numbers(field: Field, name: str, origin: str) -> Field:
    if field.row_shape not in ((), (1,)) or not field.is_numeric:
        raise DataError(
            f"{origin} is {field.dtype} {field.shape}, but {name} is one number per row. "
            "Give it shape (N,)."
        )
    return views.reshape_rows(field, ())
