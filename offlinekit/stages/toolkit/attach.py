"""Adds a user's own array to a dataset."""

import os
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from offlinekit.core import paths, views
from offlinekit.core.dataset import Dataset
from offlinekit.core.dtypes import cast_checked, held
from offlinekit.core.errors import DataError
from offlinekit.core.fields import ArrayField, Field
from offlinekit.core.types import PathLike
from offlinekit.stages.toolkit.fields import with_field
from offlinekit.storage.files import InputFile
from offlinekit.storage.numpy.reader import open_arrays

_COLUMN = "episodes/"
_NUMBER_COLUMNS = {
    "expert": np.dtype(bool),
    "success": np.dtype(bool),
    "source_weight": np.dtype(float),
}
_TEXT_COLUMNS = ("label", "task", "language")


def attached_path(name: str) -> str:
    """Return where `--attach NAME=...` puts its array. A name of no known kind goes under infos."""
    if name.startswith(_COLUMN):
        name = name.removeprefix(_COLUMN).removeprefix("attrs/")
        paths.require_plain_name(name, "column")
        return _COLUMN + (name if name in (*_NUMBER_COLUMNS, *_TEXT_COLUMNS) else f"attrs/{name}")
    path = name if paths.root_of(name) in paths.ROOTS else f"infos/{name}"
    paths.require_field_name(path)
    return path


def with_attached(dataset: Dataset, name: str, given: PathLike | ArrayLike) -> Dataset:
    """Add an array, or the one in a file, as a field or as an episode column."""
    path = attached_path(name)
    if isinstance(given, str | os.PathLike):
        source = InputFile(given)
        field, file = _only_array(source), source.name
        dataset = replace(dataset, inputs=(*dataset.inputs, source))
    else:
        file = f"The array for {name}"
        field = _own_copy(given, file)
    is_column = path.startswith(_COLUMN)
    rows, noun = (dataset.episodes, "episode") if is_column else (dataset.steps, "step")
    if len(field) != rows:
        raise DataError(
            f"{file} has {len(field):,} rows, but {dataset.name} has {rows:,} {noun}s. "
            f"Give one row per {noun}, in the order in which offlinekit.load gives them."
        )
    column = path.removeprefix(_COLUMN)
    if (
        path in ("rewards", "returns_to_go", "sample_weights", "timesteps")
        or column in _NUMBER_COLUMNS
    ):
        field = _single_numbers(field, file, column)
    if not is_column:
        return with_field(dataset, path, field)
    if taken := paths.clash([*dataset.columns, column]):
        raise DataError(f"{dataset.name}: {taken} is a group of columns. Choose another name.")
    values = field[:]
    if column in _NUMBER_COLUMNS:
        values = cast_checked(values, _NUMBER_COLUMNS[column], file)
    elif column in _TEXT_COLUMNS and (field.kind != "text" or field.row_shape):
        raise DataError(
            f"{file} is {field.dtype} {field.shape}, but {column} is one text per episode."
        )
    missing = {other: flags for other, flags in dataset.missing.items() if other != column}
    return replace(dataset, columns={**dataset.columns, column: values}, missing=missing)


def _own_copy(values: ArrayLike, what: str) -> Field:
    """The dataset is read later, by when the caller may have changed their array."""
    try:
        array = held(np.asarray(values)).copy()
    except ValueError as error:
        raise DataError(f"{what} cannot be used: {error}. Give numbers or text.") from error
    if not array.shape:
        raise DataError(f"{what} is a single value. Give one row per step or episode.")
    return ArrayField(array)


def _only_array(file: InputFile) -> Field:
    arrays = list(open_arrays(file).values())
    if len(arrays) != 1 or not arrays[0].shape:
        raise DataError(f"{file.name}: this is not one array of rows. Save yours with numpy.save.")
    return arrays[0] if isinstance(arrays[0], Field) else ArrayField(arrays[0])


def _single_numbers(field: Field, file: str, name: str) -> Field:
    if field.row_shape not in ((), (1,)) or field.kind == "text":
        raise DataError(
            f"{file} is {field.dtype} {field.shape}, but {name} is one number per row. "
            "Give it shape (N,)."
        )
    return views.reshape_rows(field, ())
