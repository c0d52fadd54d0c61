"""Opens a canonical file. It checks the structure; `check` reads the values and digests too."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from offlinekit.core import paths
from offlinekit.core.dataset import Dataset, End, Final, origin_columns
from offlinekit.core.description import Description, default_kind
from offlinekit.core.errors import DataError
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.manifest import Manifest
from offlinekit.core.types import Array, Json, Shape
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.manifest_rules import manifest_faults
from offlinekit.storage.digests import digest_of_lines
from offlinekit.storage.files import parse_json, reading
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.hdf5.tree import Group, Leaf

Value = TypeVar("Value")


def stored_manifest(root: Group) -> Json:
    """Return the manifest as it is stored, with its digests, refusing a newer format."""
    attrs = root.attrs(lambda name: name in ("format", "format_version", "manifest"))
    if len(attrs) < 3 or str(attrs["format"]) != layout.FORMAT:
        raise broken(
            root.where, "the attributes format, format_version and manifest are not all set"
        )
    require_version(attrs["format_version"].tolist(), root.where)
    manifest: Json = parse_json(str(attrs["manifest"]), f"{root.where}: manifest")
    return manifest


def manifest_change(root: Group) -> str | None:
    """Return a message if the manifest is not the one that was written."""
    attrs = root.attrs(lambda name: name in ("manifest", "manifest_digest"))
    if str(attrs.get("manifest_digest")) in ("None", digest_of_lines([str(attrs["manifest"])])):
        return None
    return (
        f"{root.where}: the manifest no longer matches its digest, so the normalization that it "
        "records may be wrong. Unless you edited it, make the file again."
    )


def require_version(version: Any, where: str) -> None:
    if not isinstance(version, int) or version < 1:
        raise broken(where, f"format_version is {version!r}")
    if version > layout.FORMAT_VERSION:
        raise DataError(
            f"{where}: this is format version {version}, and this offlinekit reads up to version "
            f"{layout.FORMAT_VERSION}. Upgrade offlinekit to read it."
        )


def broken(where: str, fault: str) -> DataError:
    return DataError(
        f"{where}: not a valid canonical file: {fault}. Make it again from its source."
    )


def read_file(root: Group) -> Dataset:
    stored = stored_manifest(root)
    with reading(f"{root.where}: manifest"):
        manifest = Manifest.from_json(stored)
        entries = {entry["path"]: entry for entry in stored["fields"]}
        digests = {path: entry["digest"] for path, entry in entries.items()}
        order, recorded = list(digests), {**digests, **stored["arrays"]}
    leaves = root.leaves()
    for path in (*recorded, layout.LENGTH, *paths.FLAGS):
        if path not in leaves:
            raise broken(root.where, f"{path} is missing")

    lengths = leaves[layout.LENGTH].load()
    if lengths.ndim != 1 or lengths.dtype != np.int64 or len(lengths) == 0 or lengths.min() < 1:
        raise broken(root.where, f"{layout.LENGTH} must be int64, with each at least 1")
    # Fields that a user added with h5py come after those in the manifest.
    order = [
        path for path in dict.fromkeys([*order, *leaves]) if paths.root_of(path) in paths.ROOTS
    ]
    _require_shapes(leaves, order, int(lengths.sum()), len(lengths))
    with reading(f"{root.where}: manifest"):
        for path, fault in manifest_faults(stored, leaves):
            raise broken(root.where, f"{path} {fault}")
    if message := manifest_change(root):
        log.warning(message)

    def lazy(path: str) -> Field:
        field = field_of(leaves[path])
        field.recorded_digest = recorded.get(path)
        if entry := entries.get(path.removeprefix(layout.FINAL)):
            field.description = _description(entry, field)
        return field

    def loaded(prefix: str) -> dict[str, Array]:
        return {name: leaf.load() for name, leaf in _below(leaves, prefix).items()}

    reserved = (layout.FINAL, layout.HAS_FINAL, layout.MISSING)
    columns = {
        name: leaf[:]
        for name, leaf in _below(leaves, layout.COLUMNS).items()
        if not leaf.path.startswith(reserved) and leaf.path != layout.LENGTH
    }
    _require_origins(columns, manifest, root.where)
    known = loaded(layout.HAS_FINAL)
    return Dataset(
        name=root.file.name,
        fields={path: lazy(path) for path in order},
        lengths=lengths,
        columns=columns,
        manifest=manifest,
        finals={path: Final(lazy(layout.FINAL + path), known[path]) for path in known},
        missing=loaded(layout.MISSING),
        episode_masks=loaded(layout.EPISODE_MASKS),
        step_masks={n: lazy(leaf.path) for n, leaf in _below(leaves, layout.STEP_MASKS).items()},
        metadata=loaded(layout.METADATA),
        inputs=(root.file,),
    )


def _description(entry: Json, field: Field) -> Description:
    """The manifest gives every field a kind. It was declared only if the shape does not give it."""
    description = Description.from_json(entry)
    is_default = description.kind == default_kind(field.row_shape, field.dtype)
    return replace(description, kind=None) if is_default else description


def _below(leaves: Mapping[str, Value], prefix: str) -> dict[str, Value]:
    return {p.removeprefix(prefix): leaf for p, leaf in leaves.items() if p.startswith(prefix)}


def _require_shapes(
    leaves: Mapping[str, Leaf], fields: list[str], steps: int, episodes: int
) -> None:
    flags = (layout.HAS_FINAL, layout.MISSING, layout.EPISODE_MASKS, layout.STEP_MASKS)
    for path, leaf in leaves.items():
        per_step = path in fields or path.startswith(layout.STEP_MASKS)
        if not (per_step or path.startswith((layout.COLUMNS, layout.EPISODE_MASKS))):
            continue
        is_flag = path in (*paths.FLAGS, "absorbing") or path.startswith(flags)
        row_shape: Shape = () if is_flag or path == "rewards" else leaf.shape[1:]
        dtype = np.dtype(bool) if is_flag else leaf.dtype
        for prefix, twin in ((layout.FINAL, layout.HAS_FINAL), (layout.HAS_FINAL, layout.FINAL)):
            name = path.removeprefix(prefix)
            if name != path and (name not in fields or twin + name not in leaves):
                raise broken(leaf.file.name, f"{path} needs {name} and {twin}{name} beside it")
        if path.startswith(layout.FINAL):
            field = leaves[path.removeprefix(layout.FINAL)]
            row_shape, dtype = field.shape[1:], field.dtype
        expected = (steps if per_step else episodes, *row_shape)
        if (leaf.shape, leaf.dtype) != (expected, dtype):
            raise broken(
                leaf.file.name, f"{path} is {leaf.dtype} {leaf.shape}, not {dtype} {expected}"
            )


def _require_origins(columns: Mapping[str, Array], manifest: Manifest, where: str) -> None:
    for name, model in origin_columns(np.zeros(0)).items():
        if name not in columns or (columns[name].dtype, columns[name].ndim) != (model.dtype, 1):
            raise broken(where, f"episodes/{name} must be there, with one {model.dtype} each")
    for name, count in (("source", len(manifest.sources)), ("end", len(End))):
        if columns[name].min() < 0 or columns[name].max() >= count:
            raise broken(where, f"episodes/{name} must lie between 0 and {count - 1}")
