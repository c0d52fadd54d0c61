"""Which fields and columns an option of `edit` or `normalize` is aimed at."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np

from offlinekit.base.messages import DataError, Setting, log
from offlinekit.base.types import IndexArray
from offlinekit.dataset.change import changeable
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths, spaces
from offlinekit.fields.columns import columns_by_field, split_columns
from offlinekit.fields.field import Field

Argument = TypeVar("Argument")


def has(dataset: Dataset, pattern: str) -> bool:
    """Whether a name, group or glob covers any field or, under `masks`, any mask."""
    known = dataset.mask_paths if paths.root_of(pattern) == "masks" else dataset.fields
    return any(paths.matches(path, pattern) for path in known)


def present(dataset: Dataset, given: Mapping[str, Argument]) -> dict[str, Argument]:
    """Resolve each `NAME?`, which means NAME if it is there. As a glob that matches, it stays."""
    result = {}
    for pattern, argument in given.items():
        if not pattern.endswith("?") or has(dataset, pattern):
            result[pattern] = argument
        elif has(dataset, pattern[:-1]):
            result[pattern[:-1]] = argument
    return result


def numeric(dataset: Dataset, pattern: str) -> list[str]:
    """Return the fields to do arithmetic on. Images and bool count only if named exactly."""
    result = []
    for path in changeable(dataset, pattern):
        field = dataset[path]
        if field.kind in ("float", "integer") or (path == pattern and field.is_numeric):
            result.append(path)
    return result


def each_numeric(dataset: Dataset, given: Mapping[str, Argument]) -> list[tuple[str, Argument]]:
    """Return each numeric field that an option covers, with the option's argument for it."""
    result = []
    for pattern, argument in present(dataset, given).items():
        chosen = numeric(dataset, pattern)
        skipped = [p for p in changeable(dataset, pattern) if p not in chosen and p not in given]
        refuse_doubtful_images(dataset, skipped)
        if not chosen:
            raise DataError(
                f"{dataset.name}: {pattern} holds no numbers to edit. Text never is, and an image "
                "or bool field only if it is named exactly."
            )
        result += [(path, argument) for path in chosen]
    return result


def columns_of(dataset: Dataset, key: str, option: str) -> Mapping[str, IndexArray | None]:
    """Return the fields that `NAME` or `NAME[COLUMNS]` covers, with any columns that it chooses."""
    pattern, chosen = split_columns(key, dataset.fields)
    fields = dict(each_numeric(dataset, {pattern: None}))
    if chosen is None:
        return fields
    return columns_by_field(dataset.fields, pattern, list(fields), chosen, option, dataset.name)


def refuse_doubtful_images(dataset: Dataset, skipped: Iterable[str]) -> None:
    """Fields are skipped for being images, so that must not rest on their shape alone."""
    for path in skipped:
        field = dataset[path]
        if _is_doubtful_image(field):
            raise DataError(
                "{name}: the rows {shape} of {path} are shaped like an image, which would be "
                "skipped. If it holds no pictures, first use {numbers}. If it does, use {image}.",
                name=dataset.name,
                shape=field.row_shape,
                path=path,
                numbers=Setting("kind", {path: _kind_of_numbers(field)}, stage="edit"),
                image=Setting("kind", {path: "image"}, stage="edit"),
            )


def _kind_of_numbers(field: Field) -> str:
    return "float" if field.dtype.kind == "f" else "integer"


def _is_doubtful_image(field: Field) -> bool:
    """Whether only its shape makes it an image, and it may as well hold tokens or a grid."""
    if field.kind != "image" or field.description.kind or field.dtype in (np.uint8, np.uint16):
        return False
    return len(field.row_shape) == 2 or field.row_shape[field.channel_axis or 0] not in (1, 3, 4)


def holds_discrete_actions(dataset: Dataset, path: str) -> bool:
    """Whether a field holds the numbers of choices, on which arithmetic means nothing.

    Its space says so, or it has one integer per step.
    """
    if paths.root_of(path) != "actions":
        return False
    field = dataset[path]
    is_one_integer = field.kind == "integer" and field.row_shape in ((), (1,))
    return is_one_integer or spaces.is_discrete(field.description.space)


def note_discrete(dataset: Dataset, path: str, done: str) -> None:
    log.info(
        f"{dataset.name}: {path} is discrete, so it is not {done}. If its values are amounts, "
        "first use " + Setting("cast", {path: "float32"}, stage="edit") + "."
    )
