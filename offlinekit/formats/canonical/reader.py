"""Opens a canonical file. It checks the structure; `check` reads the values and digests too."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from offlinekit.base.messages import DataError, log
from offlinekit.base.types import Array, IndexArray, Json, Shape
from offlinekit.dataset.dataset import Dataset, End, Final, origin_columns, variables_of
from offlinekit.dataset.manifest import FORMAT_VERSION, Manifest
from offlinekit.edits.log import misfits, parse_transform
from offlinekit.fields import paths, spaces
from offlinekit.fields.field import Field, Location
from offlinekit.fields.meaning import Meaning
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.frames import encoded_field
from offlinekit.formats.canonical.layout import THIN, FieldGroup, broken
from offlinekit.formats.canonical.thin import Holder, HolderOpener, holders_named, thin_field
from offlinekit.formats.canonical.upgrade import upgraded
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.hdf5.tree import Group, Leaf, load_all
from offlinekit.storage.inputs import digest_of_lines, parse_json, reading
from offlinekit.storage.media.pictures import ByteRows, holds_byte_rows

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


def manifest_digest(root: Group) -> str:
    """Return the digest of the manifest as it now stands."""
    return digest_of_lines([str(root.attrs(lambda name: name == "manifest").get("manifest"))])


def manifest_change(root: Group) -> str | None:
    """Return a message if the manifest is not the one that was written."""
    recorded = root.attrs(lambda name: name == "manifest_digest").get("manifest_digest")
    if recorded is None or str(recorded) == manifest_digest(root):
        return None
    return (
        f"{root.where}: the manifest no longer matches its digest, so the normalization that it "
        "records may be wrong. Unless you edited it, make the file again."
    )


def require_version(version: Any, where: str) -> None:
    if not isinstance(version, int) or version < 1:
        raise broken(where, f"format_version is {version!r}")
    if version > FORMAT_VERSION:
        raise DataError(
            f"{where}: this is format version {version}, and this offlinekit reads up to version "
            f"{FORMAT_VERSION}. Upgrade offlinekit to read it."
        )


class StoredFile:
    """The arrays of a canonical file, as its manifest lists them. No holder is opened.

    Attributes:
        digests: What the manifest records, by path.
        leaves: Every HDF5 array, members of groups included.
        groups: The encoded and thin fields, and their final values.
        forms: The shape and dtype of every array as a reader sees it. A group is one array.
    """

    def __init__(self, root: Group) -> None:
        self.root, self.manifest = root, stored_manifest(root)
        with reading(f"{root.where}: manifest"):
            self._entries = {entry["path"]: entry for entry in self.manifest["fields"]}
            self.digests: dict[str, str] = {
                **{path: entry["digest"] for path, entry in self._entries.items()},
                **self.manifest["arrays"],
            }
        self.leaves = root.leaves()
        parents = {path.rpartition("/")[0] for path in self.leaves}
        self.groups = {
            path: FieldGroup.read(root.group(path))
            for path in self.digests
            if path in parents and path.removeprefix(layout.FINAL) in self._entries
        }
        self.forms: dict[str, Field | FieldGroup] = {
            path: ByteRows(leaf, is_padded=False) if self._is_bytes(path, leaf) else leaf
            for path, leaf in self.leaves.items()
            if path.rpartition("/")[0] not in self.groups
        }
        self.forms |= self.groups
        self._digest = manifest_digest(root)

    @cached_property
    def newest_manifest(self) -> Json:
        """The manifest as the newest version has it."""
        with reading(f"{self.root.where}: manifest"):
            return upgraded(self.manifest, self.forms)

    @cached_property
    def _meanings(self) -> dict[str, Meaning]:
        spaces = self.manifest["spaces"]
        with reading(f"{self.root.where}: manifest"):
            entries = {entry["path"]: entry for entry in self.newest_manifest["fields"]}
            return {path: Meaning.from_json(entries[path], spaces.get(path)) for path in entries}

    def _is_bytes(self, path: str, leaf: Leaf) -> bool:
        return path.removeprefix(layout.FINAL) in self._entries and holds_byte_rows(leaf)

    @property
    def field_paths(self) -> list[str]:
        """The per-step fields. Any that a user added with h5py come after those in the manifest."""
        listed = dict.fromkeys([*self._entries, *self.forms])
        return [path for path in listed if paths.root_of(path) in paths.ROOTS]

    def is_thin(self, path: str) -> bool:
        return path in self.groups and self.groups[path].encoding == THIN

    def own_field(self, path: str) -> Field:
        """Return an array whose rows are in this very file."""
        form = self.forms[path]
        if isinstance(form, FieldGroup):
            with self._naming(path):
                where = f"{self.root.where}: {path}"
                field = encoded_field(form, self.digests.get(f"{path}/data"), where)
        else:
            field = field_of(form) if isinstance(form, Leaf) else form
            field.recorded_digest = self.digests.get(path)
        if path in self.digests:
            field.location = Location(self.root.file.path, self._digest, path)
        return self._described(field, path)

    def own_fields(self) -> dict[str, Field]:
        """Return the fields and final values that a thin file can find here."""
        listed = (path for path in self.forms if path.removeprefix(layout.FINAL) in self._entries)
        return {path: self.own_field(path) for path in listed if not self.is_thin(path)}

    def thin_field(self, path: str, open_holder: HolderOpener) -> tuple[Field, list[Holder]]:
        """Return an array whose rows are in other files, having opened those."""
        holders, arrays = [], []
        with self._naming(path):
            for relative, digest, array in holders_named(self.groups[path]):
                holder = open_holder(self.root.file, relative, digest)
                if array not in holder.arrays:
                    raise ValueError(f"names {array} in {relative}, which does not hold it")
                holders.append(holder)
                arrays.append(holder.arrays[array])
            field = thin_field(self.groups[path], arrays, holders)
        return self._described(field, path), holders

    def _described(self, field: Field, path: str) -> Field:
        field.description = self._meanings.get(path.removeprefix(layout.FINAL), field.description)
        return field

    @contextmanager
    def _naming(self, path: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise broken(self.root.where, f"{path} {error}") from error


def read_file(root: Group, open_holder: HolderOpener) -> Dataset:
    file = StoredFile(root)
    lengths = _checked_lengths(file)
    with reading(f"{root.where}: manifest"):
        manifest = Manifest.from_json(file.newest_manifest)
    message = manifest_change(root)
    if message:
        log.warning(message)

    holders: dict[Holder, None] = {}

    def lazy(path: str) -> Field:
        if not file.is_thin(path):
            return file.own_field(path)
        field, its_holders = file.thin_field(path, open_holder)
        holders.update(dict.fromkeys(its_holders))
        return field

    def loaded(prefix: str) -> dict[str, Array]:
        return load_all(_below(file.leaves, prefix))

    reserved = (layout.FINAL, layout.HAS_FINAL, layout.MISSING)
    columns = {
        name: leaf[:]
        for name, leaf in _below(file.leaves, layout.COLUMNS).items()
        if not leaf.path.startswith(reserved) and leaf.path != layout.LENGTH
    }
    _require_origins(columns, manifest, root.where)
    known = loaded(layout.HAS_FINAL)
    fields = {path: lazy(path) for path in file.field_paths}
    finals = {path: Final(lazy(layout.FINAL + path), known[path]) for path in known}
    step_masks = _below(file.leaves, layout.STEP_MASKS)
    return Dataset(
        name=root.file.name,
        variables=variables_of(fields, finals),
        lengths=lengths,
        columns=columns,
        manifest=manifest,
        missing=loaded(layout.MISSING),
        episode_masks=loaded(layout.EPISODE_MASKS),
        step_masks={name: lazy(leaf.path) for name, leaf in step_masks.items()},
        metadata=loaded(layout.METADATA),
        inputs=(root.file, *(each for holder in holders for each in holder.inputs)),
    )


def _checked_lengths(file: StoredFile) -> IndexArray:
    """Return the episodes' lengths, having made sure that all the arrays fit them."""
    where = file.root.where
    for path in (*file.digests, layout.LENGTH, *paths.FLAGS):
        if path not in file.leaves and path not in file.groups:
            raise broken(where, f"{path} is missing")
    lengths = file.leaves[layout.LENGTH].load()
    if lengths.ndim != 1 or lengths.dtype != np.int64 or len(lengths) == 0 or lengths.min() < 1:
        raise broken(where, f"{layout.LENGTH} must be int64, with each at least 1")
    _require_shapes(file, int(lengths.sum()), len(lengths))
    with reading(f"{where}: manifest"):
        for path, fault in manifest_faults(file.manifest, file.forms):
            raise broken(where, f"{path} {fault}")
    return lengths


def _below(leaves: Mapping[str, Value], prefix: str) -> dict[str, Value]:
    return {p.removeprefix(prefix): leaf for p, leaf in leaves.items() if p.startswith(prefix)}


def _require_shapes(file: StoredFile, steps: int, episodes: int) -> None:
    forms, fields, where = file.forms, set(file.field_paths), file.root.where
    flags = (layout.HAS_FINAL, layout.MISSING, layout.EPISODE_MASKS, layout.STEP_MASKS)
    for path, form in forms.items():
        per_step = path in fields or path.startswith(layout.STEP_MASKS)
        if not (per_step or path.startswith((layout.COLUMNS, layout.EPISODE_MASKS))):
            continue
        is_flag = path in paths.END_MARKS or path.startswith(flags)
        row_shape: Shape = () if is_flag or path == "rewards" else form.shape[1:]
        dtype = np.dtype(bool) if is_flag else form.dtype
        for prefix, twin in ((layout.FINAL, layout.HAS_FINAL), (layout.HAS_FINAL, layout.FINAL)):
            name = path.removeprefix(prefix)
            if name != path and (name not in fields or twin + name not in forms):
                raise broken(where, f"{path} needs {name} and {twin}{name} beside it")
        if path.startswith(layout.FINAL):
            field = forms[path.removeprefix(layout.FINAL)]
            row_shape, dtype = field.shape[1:], field.dtype
        expected = (steps if per_step else episodes, *row_shape)
        if (form.shape, form.dtype) != (expected, dtype):
            raise broken(where, f"{path} is {form.dtype} {form.shape}, not {dtype} {expected}")


def _require_origins(columns: Mapping[str, Array], manifest: Manifest, where: str) -> None:
    for name, model in origin_columns(np.zeros(0)).items():
        if name not in columns or (columns[name].dtype, columns[name].ndim) != (model.dtype, 1):
            raise broken(where, f"episodes/{name} must be there, with one {model.dtype} each")
    for name, count in (("source", len(manifest.sources)), ("end", len(End))):
        if columns[name].min() < 0 or columns[name].max() >= count:
            raise broken(where, f"episodes/{name} must lie between 0 and {count - 1}")


def manifest_faults(
    manifest: Json, forms: Mapping[str, Field | FieldGroup]
) -> Iterator[tuple[str, str]]:
    """Yield what is at fault and how, such as ("manifest", "holds NaN")."""
    try:
        json.dumps(manifest, allow_nan=False)
    except ValueError:
        yield "manifest", "holds NaN or Infinity, which strict JSON does not have"
    for entry in manifest["fields"]:
        form = forms.get(entry["path"])
        if form is None:
            continue
        meaning = replace(Meaning.from_json(entry), kind=entry["kind"])
        cause = meaning.misfit(form.shape[1:], form.dtype)
        if cause:
            yield entry["path"], f"does not fit the manifest: it {cause}"
    for path, space in manifest["spaces"].items():
        try:
            if space["type"] != "Text":
                spaces.bounds(space, forms[path].shape[1:])
        except (KeyError, TypeError, ValueError):
            yield "manifest", f"has a space for {path} that fits no such field"
    steps = [parse_transform(stored) for stored in manifest["transforms"]]
    for number in misfits(steps, {path: form.shape[1:] for path, form in forms.items()}):
        yield "manifest", f"has a transform, number {number}, that does not fit the file"
    if not _is_history(manifest["history"]):
        yield "manifest", "has a history entry with no stage or no options"


def _is_history(entries: Any) -> bool:
    if not isinstance(entries, list):
        return False
    for entry in entries:
        if not isinstance(entry, dict):
            return False
        if not (isinstance(entry.get("stage"), str) and isinstance(entry.get("options"), dict)):
            return False
        if not all(map(_is_history, entry.get("inputs", ()))):
            return False
    return True
