"""Writes a canonical file, with its manifest and digests."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from offlinekit.base.messages import log
from offlinekit.base.types import Array, Json
from offlinekit.base.version import __version__
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import FORMAT_VERSION
from offlinekit.fields.field import Field, origins
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.frames import picture_group, video_groups
from offlinekit.formats.canonical.layout import FieldGroup
from offlinekit.formats.canonical.plan import Plan
from offlinekit.formats.canonical.thin import thin_group
from offlinekit.storage.hdf5.fields import GzipField
from offlinekit.storage.hdf5.writer import Hdf5Writer, filter_for, hdf5_output
from offlinekit.storage.inputs import Digest, digest_of_array, digest_of_lines
from offlinekit.storage.media.pictures import PICTURE_ENCODINGS
from offlinekit.storage.scratch import ByteSpool

# Encoded frames are only read, hashed and written, so larger pieces would just take memory.
_COPIED_BYTES = 2 << 20


def write_file(dataset: Dataset, path: Path, plan: Plan) -> None:
    """Write to `path` as it is. The caller makes the output atomic."""
    arrays = {**dataset.fields, **layout.side_arrays(dataset)}
    with hdf5_output(path, plan.compression) as out:
        groups = _groups(dataset, plan, ByteSpool(path.parent))
        arrays = {name: field for name, field in arrays.items() if name not in groups}
        rows = _RowDigests(
            dataset, arrays, {} if plan.rehashes else _carried(dataset, arrays, plan)
        )
        out.write_fields(arrays, rows.update, unobserved=rows.carried)
        digests = rows.results() | _write_groups(out, groups, dataset.name)
        for key in sorted(dataset.metadata):
            out.write_array(layout.METADATA + key, dataset.metadata[key])
            digests[layout.METADATA + key] = digest_of_array(dataset.metadata[key])
        manifest = _manifest(rows.with_source_digests(digests), digests)
        out.file.attrs["format"] = layout.FORMAT
        out.file.attrs["format_version"] = FORMAT_VERSION
        out.file.attrs["manifest"] = text = json.dumps(manifest, sort_keys=True, allow_nan=False)
        out.file.attrs["manifest_digest"] = digest_of_lines([text])
    _warn_of_changes(arrays, digests, dataset.name)


def _groups(dataset: Dataset, plan: Plan, spool: ByteSpool) -> dict[str, FieldGroup]:
    """Return, by path in the file, the fields and final values that are not stored as arrays."""
    bulk = layout.bulk_arrays(dataset)
    relative_paths = {path: relative for path, (relative, _) in plan.holders.items()}
    groups = {path: thin_group(bulk[path], relative_paths) for path in plan.thin}
    for path, codec in plan.codecs.items():
        places = layout.with_finals(dataset, path)
        if codec.name in PICTURE_ENCODINGS:
            made = [picture_group(field, codec, spool) for field in places.values()]
        else:
            made = video_groups(dataset, path, codec, spool)
        groups |= zip(places, made, strict=True)
    return groups


def _write_groups(out: Hdf5Writer, groups: Mapping[str, FieldGroup], name: str) -> dict[str, str]:
    """Return the digests of the groups and of their members. A shared member is stored once."""
    members: dict[str, Field] = {}
    first_paths: dict[Field, str] = {}
    for path, group in groups.items():
        for key, member in group.members.items():
            members[f"{path}/{key}"] = member
            first_paths.setdefault(member, f"{path}/{key}")
    distinct = {path: member for member, path in first_paths.items()}
    hashes = {path: Digest(member) for path, member in distinct.items()}
    out.write_fields(
        distinct,
        lambda path, _, rows: hashes[path].update(rows),
        compression="none",
        piece_bytes=_COPIED_BYTES,
    )

    digests = {path: hashes[first_paths[member]].hex() for path, member in members.items()}
    for path, member in members.items():
        if path not in distinct:
            out.file[path] = out.file[first_paths[member]]
    for path, group in groups.items():
        out.file[path].attrs.update(group.attributes())
        digests[path] = group.digest(path, digests)
    _warn_of_changes(distinct, digests, name)
    return digests


def _carried(dataset: Dataset, arrays: Mapping[str, Field], plan: Plan) -> dict[str, str]:
    """Return the recorded digests of the gzip images that are copied whole from a canonical file.

    A digest is of the pixels, so making it again would mean inflating every frame. Damage is not
    hidden by this: the copy fails `check` just as the original does.
    """
    sources, carried = dataset.manifest.sources, {}
    if len(sources) > 1 and any(source.digest is None for source in sources):
        return {}
    for path, field in arrays.items():
        if field.kind == "image" and filter_for(field, plan.compression) == "gzip":
            rows = np.arange(len(field))
            first = next(origins(field, rows))
            is_whole = len(first.field) == len(field) and np.array_equal(first.rows, rows)
            if is_whole and isinstance(first.field, GzipField) and first.field.recorded_digest:
                carried[path] = first.field.recorded_digest
    return carried


class _RowDigests:
    """Hashes each array as it is written, and the rows of each source that has no digest yet."""

    def __init__(
        self, dataset: Dataset, arrays: Mapping[str, Field], carried: Mapping[str, str]
    ) -> None:
        self.dataset, self.carried = dataset, carried
        self._of_array = {path: Digest(field) for path, field in arrays.items()}
        sources = dataset.manifest.sources
        # With a single source, its rows are the whole arrays.
        pending = {index for index, source in enumerate(sources) if source.digest is None}
        self._apart = pending if len(sources) > 1 else set()
        self._of_source: dict[int, dict[str, Digest]] = defaultdict(dict)

    def update(self, path: str, start: int, rows: Array) -> None:
        self._of_array[path].update(rows)
        if self._apart and path in self.dataset.fields:
            episodes = self.dataset.episode_of(np.arange(start, start + len(rows)))
            sources = self.dataset.columns["source"][episodes]
            for source in self._apart.intersection(np.flatnonzero(np.bincount(sources)).tolist()):
                digest = self._of_source[source].setdefault(path, Digest(self.dataset[path]))
                digest.update(rows[sources == source])

    def results(self) -> dict[str, str]:
        return {**{path: digest.hex() for path, digest in self._of_array.items()}, **self.carried}

    def with_source_digests(self, digests: Mapping[str, str]) -> Dataset:
        """Return the dataset with a digest for every source, given all those of the file."""
        sources = tuple(
            replace(source, digest=source.digest or self._source_digest(index, digests))
            for index, source in enumerate(self.dataset.manifest.sources)
        )
        return replace(self.dataset, manifest=replace(self.dataset.manifest, sources=sources))

    def _source_digest(self, source: int, digests: Mapping[str, str]) -> str:
        own = {path: digests[path] for path in self.dataset.fields}
        if source in self._apart:
            parts = self._of_source[source]
            if not parts:
                return digest_of_lines([])  # None of its rows are here.
            own |= {path: digest.hex() for path, digest in parts.items()}
        return digest_of_lines(f"{path} {digest}" for path, digest in own.items())


def _manifest(dataset: Dataset, digests: Mapping[str, str]) -> Json:
    stored = dataset.to_json()
    return stored | {
        "version": __version__,
        "fields": [entry | {"digest": digests[entry["path"]]} for entry in stored["fields"]],
        "arrays": {path: digest for path, digest in digests.items() if path not in dataset.fields},
    }


def _warn_of_changes(arrays: Mapping[str, Field], digests: Mapping[str, str], name: str) -> None:
    """A copy gets a fresh digest, which would otherwise hide damage to the original."""
    for path, field in arrays.items():
        if field.recorded_digest not in (None, digests[path]):
            log.warning(
                f"{name}: {path} no longer matches its digest: it was edited or damaged "
                "after it was written. Unless you edited it, make that file again."
            )
