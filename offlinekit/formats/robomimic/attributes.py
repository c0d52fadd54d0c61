"""What a file holds beside its steps, read and written: demos' attributes, and the file's own.

A demo's attribute is an episode column. An attribute of `data`, such as `env_args`, is the metadata
of that name, and one of the root is under `attrs/`. An array under `metadata` has its path from
there, and any other array outside the demos is under `file/`.
"""

import json
import math
from collections.abc import Container, Mapping
from typing import Any

import h5py
import numpy as np

from offlinekit.base.messages import log, warn
from offlinekit.base.types import TEXT, Array, Json
from offlinekit.dataset.columns import column_path
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import source_metadata
from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_text
from offlinekit.formats.export import own_columns, used_sources
from offlinekit.formats.robomimic.layout import DEMO_NAME
from offlinekit.storage.hdf5.tree import Group, load_all
from offlinekit.storage.hdf5.writer import Hdf5Writer

# The values of `type` in `env_args`.
ROBOSUITE, GYM = 1, 2

# Where the relatives keep a demo's instruction: an attribute, and its key if that holds JSON.
_INSTRUCTIONS = (("ep_meta", "lang"), ("language_instruction", None), ("language", None))
# HDF5 limits an attribute to 64 KiB, unless it is variable-length text.
_LARGEST_ATTRIBUTE_BYTES = 32 << 10


def json_object(value: Array | None) -> Json:
    """Return the JSON object that an attribute holds. Anything else counts as an empty one."""
    try:
        parsed = json.loads(value.item()) if value is not None else None
    except (TypeError, ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def columns_of(values: Mapping[str, Array]) -> dict[str, Any]:
    """Return the episode columns for a demo's attributes and small arrays."""
    columns: dict[str, Any] = {}
    for name, value in values.items():
        if name in ("success", "seed", "task"):
            path, column = column_path(name, value[None])
            columns[path] = column[0]
        elif name != "num_samples":
            columns[f"attrs/{name}"] = value
    for name, key in _INSTRUCTIONS:
        if name in values and values[name].shape == ():
            text = json_object(values[name]).get(key) if key else values[name].item()
            if isinstance(text, str) and text:
                columns.setdefault("language", text)
    return columns


def attribute_names(dataset: Dataset) -> tuple[dict[str, str], list[str]]:
    """Return the column to write under each name in a demo, and the columns whose name is taken."""
    # The instructions of a single robomimic file are still in the attribute that they came from.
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


def attribute_value(name: str, column: str, value: Any) -> Any:
    """Return one episode's value of a column, as it is stored under `name`."""
    if (name, column) == ("ep_meta", "language"):
        return json.dumps({"lang": value})
    # The relatives write seeds as Python's integers, which h5py stores as int64.
    return int(value) if column == "seed" else value


def read_metadata(root: Group, demos: Container[str], most: int) -> dict[str, Array]:
    def is_read_elsewhere(path: str) -> bool:
        return path == "mask" or (path.startswith("data/") and path.removeprefix("data/") in demos)

    metadata = {f"attrs/{paths.escape(name)}": value for name, value in root.attrs().items()}
    arrays = {}
    for path, leaf in root.leaves(is_read_elsewhere, most).items():
        if leaf.is_plain:
            is_ours = path.startswith("metadata/")
            arrays[path.removeprefix("metadata/") if is_ours else f"file/{path}"] = leaf
        else:
            log.info(f"{root.where}: left out {path}, of type {leaf.stored_dtype}.")
    metadata |= load_all(arrays)
    for name, value in root.group("data").attrs(lambda name: name != "total").items():
        key = paths.escape(name)
        while paths.under(metadata, key):
            key += "_"
        metadata[key] = value
    return metadata


def env_name(metadata: Mapping[str, Array]) -> str | None:
    """Return it from `env_args`, or from the `env_info` of a file straight from robosuite."""
    found = (json_object(metadata.get(key)).get("env_name") for key in ("env_args", "env_info"))
    return next((name for name in found if isinstance(name, str) and name), None)


def steps_per_second(metadata: Mapping[str, Array]) -> float | None:
    """Return robosuite's control frequency, or Isaac Lab's, if the file states it."""
    match json_object(metadata.get("env_args")) or json_object(metadata.get("env_info")):
        case {"env_kwargs": {"control_freq": int() | float() as rate}}:
            pass
        case {"control_freq": int() | float() as rate}:
            pass
        case {"sim_args": {"dt": float(seconds), "decimation": int(repeats)}} if seconds * repeats:
            rate = round(1 / (seconds * repeats), 6)
        case _:
            return None
    return float(rate) if 0 < rate < math.inf else None


def write_metadata(out: Hdf5Writer, dataset: Dataset) -> None:
    attrs = out.file["data"].attrs
    for key, value in sorted({**_shared_attributes(dataset), **dataset.metadata}.items()):
        group, _, name = key.rpartition("/")
        if _is_attribute(key, value):
            dtype = h5py.string_dtype() if value.dtype == TEXT else None
            (out.file.attrs if group else attrs).create(paths.unescape(name), value, dtype=dtype)
        elif _is_elsewhere_in_file(key):
            out.write_array(key.removeprefix("file/"), value)
        else:
            out.write_array(f"metadata/{key}", value)
    attrs["total"] = dataset.steps
    attrs["env_args"] = env_args(dataset)
    if "num_demos" in attrs:
        attrs["num_demos"] = dataset.episodes
    used = used_sources(dataset)
    if len({env_args(dataset, source) for source in used}) > 1:
        warn(
            "several-environments",
            "The sources differ in their environments, and robomimic has one env_args: it is that "
            f"of {dataset.manifest.sources[used[0]].name}. Train with rollouts off.",
        )


def _shared_attributes(dataset: Dataset) -> dict[str, Array]:
    """Return the attributes on which all sources agree. A merged file's tools look for them too."""
    first, *others = (source_metadata(dataset, source) for source in used_sources(dataset))
    shared = {key: value for key, value in first.items() if _is_attribute(key, value)}
    for other in others:
        for key in list(shared):
            if key not in other or not np.array_equal(other[key], shared[key]):
                del shared[key]
    return shared


def _is_attribute(key: str, value: Array) -> bool:
    group, _, name = key.rpartition("/")
    return group in ("", "attrs") and name != "total" and value.nbytes <= _LARGEST_ATTRIBUTE_BYTES


def _is_elsewhere_in_file(key: str) -> bool:
    # robomimic takes everything under `data` for a demo.
    root, *inner = key.split("/")
    return root == "file" and bool(inner) and inner[0] not in ("data", "mask", "metadata")


def env_args(dataset: Dataset, source: int | None = None) -> str:
    """Return a source's `env_args`, with every key that robomimic reads. Default: the first's."""
    source = used_sources(dataset)[0] if source is None else source
    metadata = source_metadata(dataset, source)
    stated, kwargs = (json_object(metadata.get(key)) for key in ("env_args", "env_info"))
    name = kwargs.pop("env_name", None)
    defaults = {
        "env_name": name or dataset.manifest.sources[source].env_id or "unknown",
        # robomimic's docs call this key `env_type`, but its code reads `type`.
        "type": stated.get("env_type", ROBOSUITE if name else GYM),
        "env_kwargs": kwargs,
    }
    old_rate, rate = steps_per_second(metadata), dataset.manifest.sources[source].fps
    if old_rate and rate and old_rate != rate:
        return json.dumps(_at_rate(defaults | stated, rate))
    if stated.keys() >= defaults.keys():
        return as_text(metadata["env_args"].item())
    return json.dumps(defaults | stated)


def _at_rate(arguments: Json, rate: float) -> Json:
    """Return `env_args` for data that `resample` has slowed, so that rollouts keep its pace."""
    stated = int(rate) if float(rate).is_integer() else rate
    match arguments:
        case {"env_kwargs": {"control_freq": _} as kwargs}:
            return arguments | {"env_kwargs": {**kwargs, "control_freq": stated}}
        case {"sim_args": {"dt": float(seconds), "decimation": _} as simulation}:
            repeats = round(1 / (seconds * rate))
            return arguments | {"sim_args": {**simulation, "decimation": repeats}}
    return arguments | {"control_freq": stated}
