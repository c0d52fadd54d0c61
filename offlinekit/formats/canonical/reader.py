"""Opens a canonical file. Its structure is checked at once, and its rows when they are read."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import Array, IndexArray, Json, Shape
from offlinekit.dataset.dataset import Dataset, End, Final, Input, origin_columns, variables_of
from offlinekit.dataset.manifest import FORMAT_VERSION, Manifest
from offlinekit.edits.log import misfits, parse_transform
from offlinekit.fields import paths, spaces
from offlinekit.fields.field import Field, Location
from offlinekit.fields.meaning import Meaning
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.digests import Checked, changed, require_digest, whole_digests
from offlinekit.formats.canonical.frames import encoded_field
from offlinekit.formats.canonical.layout import THIN, FieldGroup, broken
from offlinekit.formats.canonical.thin import Opener, Thin
from offlinekit.formats.canonical.upgrade import upgraded
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.hdf5.tree import Group, Leaf, load_all
from offlinekit.storage.inputs import digest_of_lines, parse_json, reading
from offlinekit.storage.media.pictures import ByteRows, holds_byte_rows
from offlinekit.storage.remote import is_download

Value = TypeVar("Value")

_ATTRIBUTES = ("format", "format_version", "manifest")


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

    Args:
        accepts_edits: Whether to take what is stored as it is, and check no digest.

    Attributes:
        manifest: As it is stored, in the file's own version.
        manifest_digest: Of the manifest as it now stands.
        is_manifest_changed: Whether that is not the one that was written.
        digests: What the manifest records, by path.
    """

    def __init__(self, root: Group, *, accepts_edits: bool = False) -> None:
        self.root, self.accepts_edits = root, accepts_edits
        attrs = root.attrs(lambda name: name in (*_ATTRIBUTES, "manifest_digest"))
        if any(name not in attrs for name in _ATTRIBUTES) or str(attrs["format"]) != layout.FORMAT:
            fault = "the attributes format, format_version and manifest are not all set"
            raise broken(root.where, fault)
        version = attrs["format_version"].tolist()
        require_version(version, root.where)

        self.manifest_digest = digest_of_lines([str(attrs["manifest"])])
        if "manifest_digest" in attrs:
            self.is_manifest_changed = str(attrs["manifest_digest"]) != self.manifest_digest
        else:
            self.is_manifest_changed = version >= 3  # The first files of version 1 have none.
        if self.is_manifest_changed and not accepts_edits:
            raise changed(root.where, "the manifest")

        self.manifest: Json = parse_json(str(attrs["manifest"]), f"{root.where}: manifest")
        with reading(f"{root.where}: manifest"):
            self._entries = {entry["path"]: entry for entry in self.manifest["fields"]}
            of_fields = {path: entry["digest"] for path, entry in self._entries.items()}
            self.digests: dict[str, str] = of_fields | self.manifest["arrays"]

    @cached_property
    def leaves(self) -> dict[str, Leaf]:
        """Every HDF5 array, members of groups included, but for the tables of digests."""
        return layout.leaves_of(self.root)

    @cached_property
    def groups(self) -> dict[str, FieldGroup]:
        """The encoded and thin fields, and their final values."""
        parents = {path.rpartition("/")[0] for path in self.leaves}
        listed = [path for path in self.digests if path in parents and self._is_bulk(path)]
        return {path: FieldGroup.read(self.root.group(path)) for path in listed}

    @cached_property
    def arrays(self) -> dict[str, Field | FieldGroup]:
        """The shape and dtype of every array as a reader sees it. A group is one array."""
        arrays: dict[str, Field | FieldGroup] = {}
        for path, leaf in self.leaves.items():
            if path.rpartition("/")[0] in self.groups:
                continue
            is_bytes = self._is_bulk(path) and holds_byte_rows(leaf)
            arrays[path] = ByteRows(leaf, is_padded=False) if is_bytes else leaf
        return arrays | self.groups

    @cached_property
    def newest_manifest(self) -> Json:
        """The manifest as the newest version has it."""
        with reading(f"{self.root.where}: manifest"):
            return upgraded(self.manifest, self.arrays)

    @cached_property
    def _meanings(self) -> dict[str, Meaning]:
        meanings = {}
        with reading(f"{self.root.where}: manifest"):
            for entry in self.newest_manifest["fields"]:
                space = self.manifest["spaces"].get(entry["path"])
                meanings[entry["path"]] = Meaning.from_json(entry, space)
        return meanings

    @cached_property
    def _may_hold(self) -> bool:
        """A download may be deleted from the cache at any time, so no thin file may rely on it."""
        return not (self.accepts_edits or is_download(self.root.file.path))

    def _is_bulk(self, path: str) -> bool:
        """Whether it is one of the manifest's fields, or the final values of one."""
        return path.removeprefix(layout.FINAL) in self._entries

    @property
    def field_paths(self) -> list[str]:
        """The per-step fields. Any that a user added with h5py come after those in the manifest."""
        listed = dict.fromkeys([*self._entries, *self.arrays])
        return [path for path in listed if paths.root_of(path) in paths.ROOTS]

    def is_thin(self, path: str) -> bool:
        return path in self.groups and self.groups[path].encoding == THIN

    def holds(self, path: str) -> bool:
        """Whether a thin file can find the rows of this field, or these final values, here."""
        return self._is_bulk(path) and path in self.arrays and not self.is_thin(path)

    def own_field(self, path: str) -> Field:
        """Return an array whose rows are in this very file."""
        stored = self.arrays[path]
        if isinstance(stored, FieldGroup):
            with self._naming(path):
                data = self._checked(field_of(stored.member("data", np.uint8)), f"{path}/data")
                field = encoded_field(stored, data, self.root.file, f"{self.root.where}: {path}")
            self._require_sound_group(path)
        else:
            field = self._checked(field_of(stored) if isinstance(stored, Leaf) else stored, path)
        if path in self.digests and self._may_hold:
            field.location = Location(self.root.file.path, self.digests[path], path)
        return self._described(field, path)

    def thin_field(self, path: str, opener: Opener) -> Thin:
        """Return an array whose rows are in other files, which are opened when it is read."""
        with self._naming(path):
            field = Thin(self.groups[path], self.root.file, path, opener)
        self._require_sound_group(path)
        self._described(field, path)
        return field

    def loaded(self, prefix: str) -> dict[str, Array]:
        """Return the arrays under a group, by their paths from it."""
        arrays = load_all(_below(self.leaves, prefix))
        for name, values in arrays.items():
            self.require_sound(prefix + name, values)
        return arrays

    def require_sound(self, path: str, values: Array) -> None:
        if not self.accepts_edits:
            require_digest(values, self.digests.get(path), self.root.where, path)

    def changes(self) -> Iterator[tuple[str, DataError]]:
        """Hash every array, and yield each that is not what was written, after its path."""
        where = self.root.where
        fields: dict[str, Field] = {}
        for path in self.digests:
            try:
                if path in self.groups:
                    # Its members are reported by themselves, so this checks its attributes.
                    if self.groups[path].digest(path, self.digests) != self.digests[path]:
                        raise changed(where, path)
                elif path.startswith(layout.METADATA) and path in self.leaves:
                    require_digest(self.leaves[path].load(), self.digests[path], where, path)
                elif path in self.leaves:
                    array = self.arrays.get(path)
                    leaf = self.leaves[path]
                    fields[path] = array if isinstance(array, ByteRows) else field_of(leaf)
            except DataError as error:
                yield path, error
        for path, found in whole_digests(fields).items():
            if found != self.digests[path]:
                yield path, found if isinstance(found, DataError) else changed(where, path)

    def _checked(self, field: Field, path: str) -> Field:
        if self.accepts_edits or path not in self.digests:
            return field
        return Checked(field, self.digests[path], self.root.file, path)

    def _require_sound_group(self, path: str) -> None:
        """Check all of a group but its `data`, which is checked as it is read."""
        if self.accepts_edits:
            return
        group = self.groups[path]
        if group.digest(path, self.digests) != self.digests[path]:
            raise changed(self.root.where, path)
        for name in group.members:
            if name != "data":
                self.require_sound(f"{path}/{name}", group.members[name][:])

    def _described(self, field: Field, path: str) -> Field:
        field.description = self._meanings.get(path.removeprefix(layout.FINAL), field.description)
        return field

    @contextmanager
    def _naming(self, path: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise broken(self.root.where, f"{path} {error}") from error


def read_file(file: StoredFile, opener: Opener) -> Dataset:
    lengths = _checked_lengths(file)
    with reading(f"{file.root.where}: manifest"):
        manifest = Manifest.from_json(file.newest_manifest)
    inputs: dict[Input, None] = {file.root.file: None}

    def lazy(path: str) -> Field:
        if not file.is_thin(path):
            return file.own_field(path)
        field = file.thin_field(path, opener)
        inputs.update(dict.fromkeys(field.inputs))
        return field

    columns = _columns(file, manifest)
    known = file.loaded(layout.HAS_FINAL)
    fields = {path: lazy(path) for path in file.field_paths}
    finals = {path: Final(lazy(layout.FINAL + path), known[path]) for path in known}
    step_masks = _below(file.leaves, layout.STEP_MASKS)
    return Dataset(
        name=file.root.file.name,
        variables=variables_of(fields, finals),
        lengths=lengths,
        columns=columns,
        manifest=manifest,
        missing=file.loaded(layout.MISSING),
        episode_masks=file.loaded(layout.EPISODE_MASKS),
        step_masks={name: lazy(layout.STEP_MASKS + name) for name in step_masks},
        metadata=file.loaded(layout.METADATA),
        inputs=tuple(inputs),
    )


def _below(leaves: Mapping[str, Value], prefix: str) -> dict[str, Value]:
    return {p.removeprefix(prefix): leaf for p, leaf in leaves.items() if p.startswith(prefix)}


def _checked_lengths(file: StoredFile) -> IndexArray:
    """Return the episodes' lengths, having made sure that all the arrays fit them."""
    where = file.root.where
    for path in (*file.digests, layout.LENGTH, *paths.FLAGS):
        if path not in file.leaves and path not in file.groups:
            raise broken(where, f"{path} is missing")
    lengths = file.leaves[layout.LENGTH].load()
    if lengths.ndim != 1 or lengths.dtype != np.int64 or len(lengths) == 0 or lengths.min() < 1:
        raise broken(where, f"{layout.LENGTH} must be int64, with each at least 1")
    file.require_sound(layout.LENGTH, lengths)
    _require_shapes(file, int(lengths.sum()), len(lengths))
    with reading(f"{where}: manifest"):
        for path, fault in manifest_faults(file.manifest, file.arrays):
            raise broken(where, f"{path} {fault}")
    return lengths


def _require_shapes(file: StoredFile, steps: int, episodes: int) -> None:
    fields, where = set(file.field_paths), file.root.where
    flags = (layout.HAS_FINAL, layout.MISSING, layout.EPISODE_MASKS, layout.STEP_MASKS)
    for path, array in file.arrays.items():
        is_per_step = path in fields or path.startswith(layout.STEP_MASKS)
        if not (is_per_step or path.startswith((layout.COLUMNS, layout.EPISODE_MASKS))):
            continue
        for prefix, twin in ((layout.FINAL, layout.HAS_FINAL), (layout.HAS_FINAL, layout.FINAL)):
            name = path.removeprefix(prefix)
            if name != path and (name not in fields or twin + name not in file.arrays):
                raise broken(where, f"{path} needs {name} and {twin}{name} beside it")

        # Final values are like their field. Any other array may have rows of its own kind.
        model = file.arrays[path.removeprefix(layout.FINAL)]
        row_shape: Shape = () if path == "rewards" else model.shape[1:]
        dtype = model.dtype
        if path in paths.END_MARKS or path.startswith(flags):
            row_shape, dtype = (), np.dtype(bool)
        expected = (steps if is_per_step else episodes, *row_shape)
        if (array.shape, array.dtype) != (expected, dtype):
            raise broken(where, f"{path} is {array.dtype} {array.shape}, not {dtype} {expected}")


def _columns(file: StoredFile, manifest: Manifest) -> dict[str, Array]:
    columns, where = {}, file.root.where
    reserved = (layout.FINAL, layout.HAS_FINAL, layout.MISSING)
    for name, leaf in _below(file.leaves, layout.COLUMNS).items():
        if not leaf.path.startswith(reserved) and leaf.path != layout.LENGTH:
            columns[name] = leaf[:]
    for name, model in origin_columns(np.zeros(0)).items():
        if name not in columns or (columns[name].dtype, columns[name].ndim) != (model.dtype, 1):
            raise broken(where, f"episodes/{name} must be there, with one {model.dtype} each")
    for name, count in (("source", len(manifest.sources)), ("end", len(End))):
        if columns[name].min() < 0 or columns[name].max() >= count:
            raise broken(where, f"episodes/{name} must lie between 0 and {count - 1}")
    for name, values in columns.items():
        file.require_sound(layout.COLUMNS + name, values)
    return columns


def manifest_faults(
    manifest: Json, arrays: Mapping[str, Field | FieldGroup]
) -> Iterator[tuple[str, str]]:
    """Yield what is at fault and how, such as ("manifest", "holds NaN")."""
    try:
        json.dumps(manifest, allow_nan=False)
    except ValueError:
        yield "manifest", "holds NaN or Infinity, which strict JSON does not have"
    for entry in manifest["fields"]:
        array = arrays.get(entry["path"])
        if array is None:
            continue
        meaning = replace(Meaning.from_json(entry), kind=entry["kind"])
        cause = meaning.misfit(array.shape[1:], array.dtype)
        if cause:
            yield entry["path"], f"does not fit the manifest: it {cause}"
    for path, space in manifest["spaces"].items():
        try:
            if space["type"] != "Text":
                spaces.bounds(space, arrays[path].shape[1:])
        except (KeyError, TypeError, ValueError):
            yield "manifest", f"has a space for {path} that fits no such field"
    steps = [parse_transform(stored) for stored in manifest["transforms"]]
    for number in misfits(steps, {path: array.shape[1:] for path, array in arrays.items()}):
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
