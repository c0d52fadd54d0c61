"""`check`: is anything wrong with this data?

To the findings of `checks`, it adds what it asks of a canonical file beyond opening: the rules of
the layout, and the digests.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Annotated, Any

import numpy as np
from h5py import h5d, h5l

from offlinekit import io
from offlinekit.base import runner
from offlinekit.base.messages import DataError
from offlinekit.base.options import Option, checked
from offlinekit.base.types import TEXT, Array, Json, PathLike
from offlinekit.checks import findings_in
from offlinekit.checks.finding import Code, Finding, attempt, verdict
from offlinekit.checks.values import bad_values_in_export
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_text
from offlinekit.fields.field import Field
from offlinekit.formats import canonical, dice
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.reader import StoredFile, manifest_change, manifest_faults
from offlinekit.formats.format import Probe, ReadOptions
from offlinekit.inspection.inputs import Input, Side, as_field, is_canonical
from offlinekit.storage.blocks import Span, pieces_of
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.hdf5.tree import Group, Hdf5File
from offlinekit.storage.inputs import Digest, digest_of_array, reading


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
        arrays = source.stored_arrays() if source.is_export else None
        if arrays:
            export = Side("", arrays).only(keep, drop)
            return verdict(_in_export(export), strict=strict, ignore=ignore)
        opened = io.open(dataset, **options)
    except DataError as error:
        if source.probe is None or not source.probe.path.exists():
            raise
        # No verdict is given on a file that was not read, so this cannot be ignored.
        return verdict(_why_unopened(source.probe, error))
    found = _in_files(_canonical_inputs(opened))
    # The other searches rely on what the manifest says.
    if any(finding.field == "manifest" for finding in found):
        return verdict(found)
    return verdict([*found, *findings_in(opened, ignore)], opened, strict=strict, ignore=ignore)


def _in_export(export: Side) -> Iterator[Finding]:
    arrays = {path: as_field(values) for path, values in export.arrays.items()}
    for path, fault in dice.uneven_arrays(arrays):
        yield Finding("broken-format", f"{path} {fault}. Export it again.", path)
    yield from bad_values_in_export(arrays)


def _in_files(stored: Sequence[Hdf5File]) -> list[Finding]:
    label = "Checking files" if len(stored) > 1 else ""
    return list(chain.from_iterable(runner.anywhere(_in_file, stored, label)))


def _canonical_inputs(dataset: Dataset) -> list[Hdf5File]:
    """Return the canonical files, shards included, from which a dataset reads."""
    hdf5 = {file.path: file for file in dataset.inputs if isinstance(file, Hdf5File)}
    return [file for path, file in hdf5.items() if is_canonical(Probe(path, ReadOptions()))]


def _why_unopened(probe: Probe, error: DataError) -> list[Finding]:
    if not is_canonical(probe):
        return [Finding.of_error("unreadable", error)]
    try:
        # If it opens with no options, then one of those was at fault, and not the file.
        canonical.read(probe)
    except DataError as fault:
        found = [Finding.of_error("broken-format", fault)]
        with suppress(DataError):
            found = _in_files(canonical.files_of(probe)) + found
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


def _findings(file: Hdf5File) -> Iterator[Finding]:
    root = file.root
    for path in _links(root):
        yield _broken(root, path, "is a link")
    stored = StoredFile(root)
    message = manifest_change(root)
    if message:
        yield Finding("digest-mismatch", message, "manifest")
    yield from _changes(stored)
    with reading(root.where):
        faults = [*_layout_faults(stored), *manifest_faults(stored.manifest, stored.forms)]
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
    for path, form in stored.forms.items():
        if paths.root_of(path) in ("rewards", "absorbing") and ("/" in path or form.dtype == TEXT):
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


def _changes(stored: StoredFile) -> Iterator[Finding]:
    recorded = stored.digests
    found = _digests(stored)
    # A member that has changed is reported by itself, so here the attributes are what is checked.
    found |= {path: group.digest(path, recorded) for path, group in stored.groups.items()}
    for path, digest in found.items():
        if isinstance(digest, Finding):
            yield digest
        elif digest != recorded[path]:
            message = (
                f"{stored.root.where}: {path} no longer matches its digest: it was edited or "
                "damaged after it was written. Copy the file again, or make it again from its "
                "source."
            )
            yield Finding("digest-mismatch", message, path)


def _digests(stored: StoredFile) -> dict[str, str | Finding]:
    """Return the digest of each array that the manifest lists, or why it could not be read."""
    leaves = {path: stored.leaves[path] for path in stored.digests if path in stored.leaves}
    results: dict[str, str | Finding] = {}
    fields: dict[str, Field] = {}
    for path, leaf in leaves.items():
        try:
            if path.startswith(layout.METADATA):
                with reading(leaf.where):
                    results[path] = digest_of_array(leaf.load())
            else:
                fields[path] = stored.own_field(path) if path in stored.forms else field_of(leaf)
        except DataError as error:
            results[path] = Finding.of_error("digest-mismatch", error, path)
    digests = {path: Digest(field) for path, field in fields.items()}
    for piece in runner.in_threads(partial(_read, fields), pieces_of(fields), "Checking digests"):
        for path, block in piece:
            if isinstance(block, Finding):
                results.setdefault(path, block)
            else:
                digests[path].update(block)
    return {path: results[path] if path in results else digests[path].hex() for path in leaves}


def _read(fields: Mapping[str, Field], piece: list[Span]) -> list[tuple[str, Array | Finding]]:
    blocks: list[tuple[str, Array | Finding]] = []
    for path, start, stop in piece:
        try:
            blocks.append((path, fields[path].read(start, stop)))
        except DataError as error:
            blocks.append((path, Finding.of_error("digest-mismatch", error, path)))
    return blocks
