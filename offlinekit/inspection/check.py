"""`check`: is anything wrong with this data?

To the findings of `checks`, it adds what it asks of a canonical file beyond opening: the rules of
the layout, and the digests.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from h5py import h5d, h5l

from offlinekit import io
from offlinekit.base import runner
from offlinekit.base.messages import DataError, Message, Setting
from offlinekit.base.options import Option, checked
from offlinekit.base.types import TEXT, Json, PathLike
from offlinekit.checks import findings_in
from offlinekit.checks.finding import Code, Finding, attempt, verdict
from offlinekit.checks.values import bad_values_in_export
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_text
from offlinekit.formats import canonical, dice, seal
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.digests import ChangedError, changed
from offlinekit.formats.canonical.holders import HolderPlace
from offlinekit.formats.canonical.reader import StoredFile, manifest_faults
from offlinekit.formats.format import Probe
from offlinekit.inspection.inputs import Input, Side, as_field, is_canonical
from offlinekit.storage.hdf5.tree import Group, Hdf5File
from offlinekit.storage.inputs import reading


@io.takes_reading_options
@checked
def check(
    dataset: io.Data,
    *,
    strict: bool = False,
    ignore: Annotated[Sequence[Code], Option("CODE")] = (),
    format: str | None = None,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    limit: int | None = None,
    on_error: io.OnError = "stop",
    allow_links: Sequence[PathLike] = (),
    **options: Any,
) -> Json:
    """Return what `offlinekit check --json` prints: `ok`, the counts, and the `findings`.

    A file that is too damaged to open gives a finding, not an exception. `ok` is false on an error.

    Args:
        dataset: A dataset, a path or an id.
        strict: Fail on warnings too.
        ignore: Leave out findings with this code.
    """
    options |= {"format": format, "keep": keep, "drop": drop, "limit": limit}
    options = io.given_reading(on_error=on_error, allow_links=allow_links, **options)
    source = Input(dataset, options)
    try:
        if source.probe and not source.is_ours and not options.get("accept_edits"):
            found = list(_changes_to_export(source.probe))
            if found:
                return verdict(found)
        arrays = source.stored_arrays() if source.is_export else None
        if arrays:
            export = Side("", arrays).only(keep, drop)
            return verdict(_in_export(export), strict=strict, ignore=ignore)
        opened = io.open(source.data, **options)
    except DataError as error:
        if source.probe is None or not source.probe.path.exists():
            raise
        # No verdict is given on a file that was not read, so this cannot be ignored.
        return verdict(_why_unopened(source.probe, error))
    found = _in_files(_hdf5_inputs(opened), _in_file_if_canonical)
    # The other searches rely on what the manifest says.
    if any(finding.field == "manifest" for finding in found):
        return verdict(found)
    if any(finding.code == "digest-mismatch" for finding in found):
        # No row that fails its digest can be read as it was opened.
        if source.probe is None:
            return verdict(found)
        options["accept_edits"] = True
        opened = io.open(source.data, **options)
    return verdict([*found, *findings_in(opened, ignore)], opened, strict=strict, ignore=ignore)


def _changes_to_export(probe: Probe) -> Iterator[Finding]:
    for fault in seal.faults(probe.path):
        message = Message(
            "{name}: {fault}. Copy or export it again. If you changed it on purpose, check the "
            "rest with {accept}.",
            name=probe.name,
            fault=fault,
            accept=Setting("accept_edits", True),
        )
        yield Finding("digest-mismatch", message)


def _in_export(export: Side) -> Iterator[Finding]:
    arrays = {path: as_field(values) for path, values in export.arrays.items()}
    for path, fault in dice.uneven_arrays(arrays):
        yield Finding("broken-format", f"{path} {fault}. Export it again.", path)
    yield from bad_values_in_export(arrays)


def _in_files(
    stored: Sequence[Hdf5File], search: Callable[[Hdf5File], list[Finding]]
) -> list[Finding]:
    label = "Checking files" if len(stored) > 1 else ""
    return list(chain.from_iterable(runner.anywhere(search, stored, label, holds_gil=True)))


def _hdf5_inputs(dataset: Dataset) -> list[Hdf5File]:
    """Return the HDF5 files, shards included, from which a dataset reads."""
    files: dict[Path, Hdf5File] = {}
    for source in dataset.inputs:
        if isinstance(source, Hdf5File):
            files[source.path] = source
        elif isinstance(source, HolderPlace):
            for path in source.files:
                files.setdefault(path, Hdf5File(path, name=os.path.relpath(path)))
    return list(files.values())


def _why_unopened(probe: Probe, error: DataError) -> list[Finding]:
    if not is_canonical(probe):
        return [Finding.of_error("unreadable", error)]
    try:
        # If it opens with no options, then one of those was at fault, and not the file.
        canonical.read(probe)
    except DataError as fault:
        files = [Hdf5File(probe.path, name=probe.name)]
        if probe.path.is_dir():
            shards = sorted(probe.path.glob("shard-*.hdf5"))
            files = [Hdf5File(path, name=str(Path(probe.name, path.name))) for path in shards]
        found = _in_files(files, _in_file)
        if not any(finding.message == fault.message for finding in found):
            code: Code = "digest-mismatch" if isinstance(fault, ChangedError) else "broken-format"
            found.append(Finding.of_error(code, fault))
        return found
    raise error


# The names that each of these groups may hold.
_NAMES = {
    "": (*paths.ROOTS, "episodes", "masks", "metadata"),
    "masks/": ("episodes", "steps"),
    "episodes/": (
        *("length", "final", "has_final", "initial", "end", "source", "source_episode"),
        *("first_step", "expert", "label", "source_weight", "success", "seed", "task"),
        *("language", "segments", "name", "attrs", "missing"),
    ),
}
_COLUMN_TYPES = {"episodes/expert": np.dtype(bool), "episodes/seed": np.dtype(np.uint64)}


def _in_file(file: Hdf5File) -> list[Finding]:
    """Check one file, alone or a shard, whether or not it opens as a dataset."""
    return attempt(partial(_findings, file), "broken-format")


def _in_file_if_canonical(file: Hdf5File) -> list[Finding]:
    try:
        is_ours = layout.is_canonical(file.root)
    except DataError:
        return []  # The search through its rows reports that.
    return _in_file(file) if is_ours else []


def _findings(file: Hdf5File) -> Iterator[Finding]:
    root = file.root
    for path in _links(root):
        yield _broken(root, path, "is a link")
    stored = StoredFile(root, accepts_edits=True)
    if stored.is_manifest_changed:
        yield Finding.of_error("digest-mismatch", changed(root.where, "the manifest"), "manifest")
    for path, error in stored.changes():
        yield Finding.of_error("digest-mismatch", error, path)
    with reading(root.where):
        faults = [*_layout_faults(stored), *manifest_faults(stored.manifest, stored.arrays)]
    for path, fault in faults:
        yield _broken(root, path, fault)
    faulty = {path for path, _ in faults}
    for path in stored.leaves:
        if path in stored.digests or path in faulty:
            continue
        message = (
            f"{file.name}: {path} was added after the file was written, and has no digest. "
            "`convert` makes a copy in which it has one."
        )
        yield Finding("no-digest", message, path)


def _broken(root: Group, path: str, fault: str) -> Finding:
    return Finding.of_error("broken-format", layout.broken(root.where, f"{path} {fault}"), path)


def _links(root: Group) -> list[str]:
    found: list[str] = []

    def note(name: bytes, info: Any) -> None:
        if info.type != h5l.TYPE_HARD:
            found.append(as_text(name))

    with reading(root.where):
        root.id.links.visit(note, info=True)
    return found


def _layout_faults(stored: StoredFile) -> Iterator[tuple[str, str]]:
    # A thin or encoded field is stored as a group, but is one field.
    for path, array in stored.arrays.items():
        if paths.root_of(path) in ("rewards", "absorbing") and ("/" in path or array.dtype == TEXT):
            yield path, "is not one number per step"
    leaves = stored.leaves
    for path, leaf in leaves.items():
        for group, names in _NAMES.items():
            if path.startswith(group) and paths.root_of(path.removeprefix(group)) not in names:
                yield path, "has a name that is reserved (your own go under infos or metadata)"
        if leaf.plist.get_external_count() or leaf.plist.get_layout() == h5d.VIRTUAL:
            yield path, "is virtual or stored outside the file"
        if path in _COLUMN_TYPES and leaf.dtype != _COLUMN_TYPES[path]:
            yield path, f"is {leaf.dtype}, not {_COLUMN_TYPES[path]}"
        if path.startswith(layout.MISSING):
            column = layout.COLUMNS + path.removeprefix(layout.MISSING)
            if column not in leaves:
                yield path, f"needs {column} beside it"
        if path in ("episodes/first_step", "episodes/source_episode") and (leaf.load() < 0).any():
            yield path, "is negative"
