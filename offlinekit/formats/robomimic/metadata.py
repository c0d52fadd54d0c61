"""What a file holds beside its demos: attributes, `env_args` among them, and other arrays.

An attribute of `data` is the metadata of that name; one of the root is under `attrs/`. An array
under `metadata` has its path from there, and any other array is under `file/`.
"""

import json
from collections.abc import Container, Mapping
from typing import Any

import h5py
import numpy as np

from offlinekit.core import paths
from offlinekit.core.combine import source_metadata
from offlinekit.core.dataset import Dataset
from offlinekit.core.dtypes import as_text
from offlinekit.core.feedback import log
from offlinekit.core.types import TEXT, Array
from offlinekit.formats.robomimic.columns import json_object
from offlinekit.storage.hdf5.tree import Group
from offlinekit.storage.hdf5.writer import Hdf5Writer

_ROBOSUITE, _GYM = 1, 2
# HDF5 limits an attribute to 64 KiB, but for variable-length text.
_LARGEST_ATTRIBUTE_BYTES = 32 << 10


def read_metadata(root: Group, data: Group, demos: Container[str]) -> dict[str, Array]:
    def skip(path: str) -> bool:
        return path == "mask" or (path.startswith("data/") and path[len("data/") :] in demos)

    metadata = {f"attrs/{paths.escape(name)}": value for name, value in root.attrs().items()}
    for path, leaf in root.leaves(skip).items():
        if leaf.is_plain:
            is_ours = path.startswith("metadata/")
            metadata[path.removeprefix("metadata/") if is_ours else f"file/{path}"] = leaf.load()
        else:
            log.warning(f"{root.where}: left out {path}, of type {leaf.stored_dtype}.")
    for name, value in data.attrs(lambda name: name != "total").items():
        key = paths.escape(name)
        while paths.under(metadata, key):
            key += "_"
        metadata[key] = value
    return metadata


def env_name(metadata: Mapping[str, Array]) -> str | None:
    """Return it from `env_args`, or from the `env_info` of a file straight from robosuite."""
    found = (json_object(metadata.get(key)).get("env_name") for key in ("env_args", "env_info"))
    return next((name for name in found if isinstance(name, str) and name), None)


def write_metadata(out: Hdf5Writer, dataset: Dataset) -> None:
    attrs = out.file["data"].attrs
    for key, value in sorted(dataset.metadata.items()):
        group, _, name = key.rpartition("/")
        if group in ("", "attrs") and value.nbytes <= _LARGEST_ATTRIBUTE_BYTES and name != "total":
            _set(out.file.attrs if group else attrs, paths.unescape(name), value)
        elif _is_elsewhere_in_file(key):
            out.write_array(key.removeprefix("file/"), value)
        else:
            out.write_array(f"metadata/{key}", value)
    attrs["total"] = dataset.steps
    attrs["env_args"] = _env_args(dataset)
    if "num_demos" in attrs:
        attrs["num_demos"] = dataset.episodes


def _is_elsewhere_in_file(key: str) -> bool:
    # robomimic takes everything under `data` for a demo.
    root, *inner = key.split("/")
    return root == "file" and bool(inner) and inner[0] not in ("data", "mask", "metadata")


def _set(attrs: Any, name: str, value: Array) -> None:
    attrs.create(name, value, dtype=h5py.string_dtype() if value.dtype == TEXT else None)


def _env_args(dataset: Dataset) -> str:
    used = np.unique(dataset.columns["source"]).tolist()
    each = [_source_env_args(dataset, source) for source in used]
    if len(set(each)) > 1:
        log.warning(
            "The sources differ in their environments, and robomimic has one env_args: it is that "
            f"of {dataset.manifest.sources[used[0]].name}. Train with rollouts off."
        )
    return each[0]


def _source_env_args(dataset: Dataset, source: int) -> str:
    metadata = source_metadata(dataset, source)
    if json_object(metadata.get("env_args")):
        return as_text(metadata["env_args"].item())
    kwargs = json_object(metadata.get("env_info"))
    name = kwargs.pop("env_name", None)
    kind = _ROBOSUITE if name else _GYM
    name = name or dataset.manifest.sources[source].env_id or "unknown"
    return json.dumps({"env_name": name, "type": kind, "env_kwargs": kwargs})
