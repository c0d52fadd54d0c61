"""Episode columns from a demo's attributes, and back."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from offlinekit.core import paths
from offlinekit.core.dataset import Dataset
from offlinekit.core.types import TEXT, Array, Json
from offlinekit.formats.exporting import own_columns
from offlinekit.formats.robomimic.layout import DEMO_NAME

# Where the relatives keep an instruction: an attribute, and its key if that holds JSON.
_INSTRUCTIONS = (("ep_meta", "lang"), ("language_instruction", None), ("language", None))


def json_object(value: Array | None) -> Json:
    """Return the JSON object that an attribute holds. Anything else counts as an empty one."""
    try:
        parsed = json.loads(value.item()) if value is not None else None
    except (TypeError, ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def columns_of(values: Mapping[str, Array]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, value in values.items():
        if name == "success" and value.shape == () and value.item() in (0, 1):
            columns[name] = bool(value)
        elif name == "seed" and value.shape == () and value.dtype.kind in "iu" and value >= 0:
            columns[name] = np.uint64(value.item())
        elif name == "task" and value.shape == () and value.dtype == TEXT:
            columns[name] = value
        elif name != "num_samples":
            columns[f"attrs/{name}"] = value
    for name, key in _INSTRUCTIONS:
        if name in values and values[name].shape == ():
            text = json_object(values[name]).get(key) if key else values[name].item()
            if isinstance(text, str) and text:
                columns.setdefault("language", text)
    return columns


def demo_values(dataset: Dataset) -> tuple[dict[str, str], list[str]]:
    """Return the column for each attribute name, and the columns whose name is taken.

    The instructions of a single robomimic file are still in the attribute that they came from.
    """
    is_one_native_file = [source.format for source in dataset.manifest.sources] == ["robomimic"]
    chosen: dict[str, str] = {}
    lost = []
    for column in sorted(own_columns(dataset), key=lambda name: paths.is_under(name, "attrs")):
        name = column.removeprefix("attrs/")
        if column == DEMO_NAME or (column == "language" and is_one_native_file):
            continue
        if column == "language" and "attrs/ep_meta" not in dataset.columns:
            name = "ep_meta"
        if name == "num_samples" or name in chosen:
            lost.append(column)
        else:
            chosen[name] = column
    return chosen, lost


def stored_value(name: str, column: str, value: Any) -> Any:
    if (name, column) == ("ep_meta", "language"):
        return json.dumps({"lang": value})
    # The relatives write seeds as Python's integers, which h5py stores as int64.
    return int(value) if column == "seed" else value
