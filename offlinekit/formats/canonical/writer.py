"""Writes a canonical file, with its manifest and digests."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import Array, Json
from offlinekit.base.version import __version__
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import FORMAT_VERSION
from offlinekit.fields import views
from offlinekit.fields.field import Field, origins
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.digests import (
    BlockDigests,
    Checked,
    chunk_digests,
    rows_per_block,
)
from offlinekit.formats.canonical.frames import picture_group, video_groups
from offlinekit.formats.canonical.layout import FieldGroup
from offlinekit.formats.canonical.plan import Plan
from offlinekit.formats.canonical.thin import thin_group
from offlinekit.storage.hdf5.writer import Hdf5Writer, filter_for, hdf5_output
from offlinekit.storage.inputs import Digest, digest_of_array, digest_of_lines
from offlinekit.storage.media.pictures import PICTURE_ENCODINGS
from offlinekit.storage.scratch import ByteSpool

# Encoded frames are only read, hashed and written, so larger pieces would just take memory.
_COPIED_BYTES = 2 << 20


class Written(NamedTuple):
    """The digests of a new file: its manifest's, and those that this has, by path."""

    manifest_digest: str
    digests: Mapping[str, str]


def write_file(dataset: Dataset, path: Path, plan: Plan) -> Written:
    """Write to `path` as it is. The caller makes the output atomic."""
    require_readable(dataset)
    groups = _groups(dataset, plan, ByteSpool(path.parent))
    arrays = {**dataset.fields, **layout.side_arrays(dataset)}
    arrays = {name: field for name, field in arrays.items() if name not in groups}
    with hdf5_output(path, plan.compression) as out:
        hashes = _Hashes(arrays, plan.compression, _carried(dataset, arrays, plan))
        by_source = _SourceDigests(dataset)

        def observe(name: str, start: int, rows: Array) -> None:
            hashes.add_rows(name, start, rows)
            by_source.add_rows(name, start, rows)

        out.write_fields(
            arrays, observe, unobserved=hashes.carried, chunk_observer=hashes.add_chunks
        )
        hashes.write_tables(out)
        digests = hashes.digests() | _write_groups(out, groups)
        for key in sorted(dataset.metadata):
            out.write_array(layout.METADATA + key, dataset.metadata[key])
            digests[layout.METADATA + key] = digest_of_array(dataset.metadata[key])

        manifest = _manifest(by_source.noted(digests), digests)
        text = json.dumps(manifest, sort_keys=True, allow_nan=False)
        written = Written(digest_of_lines([text]), digests)
        out.file.attrs["format"] = layout.FORMAT
        out.file.attrs["format_version"] = FORMAT_VERSION
        out.file.attrs["manifest"] = text
        out.file.attrs["manifest_digest"] = written.manifest_digest
    return written


def require_readable(dataset: Dataset) -> None:
    """Refuse to write what would be past the limits of reading."""
    size = sum(values.nbytes for values in dataset.metadata.values())
    if size > limits.MAX_LOADED_BYTES:
        raise DataError(
            f"{dataset.name}: the metadata of its sources comes to over 1 GiB, which could not be "
            "read again. Join fewer inputs, or remove the large arrays from their metadata."
        )
    for path, field in dataset.fields.items():
        if field.is_numeric and field.row_bytes > limits.MAX_ROW_BYTES:
            raise DataError(
                f"{dataset.name}: a row of {path} takes over 256 MiB, which could not be read "
                "again. Leave it out with " + Setting("drop", path) + "."
            )
    in_groups = [layout.FINAL + path for path in dataset.fields]
    for path in (*in_groups, *(layout.METADATA + key for key in dataset.metadata)):
        if path.count("/") >= limits.MAX_NESTING:
            raise DataError(
                f"{dataset.name}: {path[-60:]} would be nested over {limits.MAX_NESTING} deep, "
                "which could not be read again. Give it a shorter path."
            )


def _groups(dataset: Dataset, plan: Plan, spool: ByteSpool) -> dict[str, FieldGroup]:
    """Return, by path in the file, the fields and final values that are not stored as arrays."""
    bulk = layout.bulk_arrays(dataset)
    groups = {path: thin_group(bulk[path], plan.holders) for path in plan.thin}
    for path, codec in plan.codecs.items():
        places = layout.with_finals(dataset, path)
        if codec.name in PICTURE_ENCODINGS:
            made = [picture_group(field, codec, spool) for field in places.values()]
        else:
            made = video_groups(dataset, path, codec, spool, cuts_clips=plan.cuts_clips)
        groups |= zip(places, made, strict=True)
    return groups


def _write_groups(out: Hdf5Writer, groups: Mapping[str, FieldGroup]) -> dict[str, str]:
    """Return the digests of the groups and of their members. A shared member is stored once."""
    members: dict[str, Field] = {}
    first_paths: dict[Field, str] = {}
    for path, group in groups.items():
        for key, member in group.members.items():
            members[f"{path}/{key}"] = member
            first_paths.setdefault(member, f"{path}/{key}")
    distinct = {path: member for member, path in first_paths.items()}
    hashes = _Hashes(distinct, "none")
    out.write_fields(distinct, hashes.add_rows, compression="none", piece_bytes=_COPIED_BYTES)
    hashes.write_tables(out)

    digests = hashes.digests()
    for path, member in members.items():
        first = first_paths[member]
        if path == first:
            continue
        digests[path] = digests[first]
        out.file[path] = out.file[first]
        if first in hashes.by_block:
            out.file[layout.BLOCK_DIGESTS + path] = out.file[layout.BLOCK_DIGESTS + first]
    for path, group in groups.items():
        out.file[path].attrs.update(group.attributes())
        digests[path] = group.digest(path, digests)
    return digests


def _is_gzip_image(field: Field, compression: str) -> bool:
    return field.kind == "image" and filter_for(field, compression) == "gzip"


def _carried(dataset: Dataset, arrays: Mapping[str, Field], plan: Plan) -> dict[str, str]:
    """Return the recorded digests of the gzip images that are copied whole from a canonical file.

    A digest is of the pixels, so making it again would mean inflating every frame.
    """
    sources, carried = dataset.manifest.sources, {}
    if len(sources) > 1 and any(source.digest is None for source in sources):
        return {}
    for path, field in arrays.items():
        if not _is_gzip_image(field, plan.compression):
            continue
        rows = np.arange(len(field))
        first = next(origins(field, rows, stop_at=lambda each: isinstance(each, Checked)))
        is_whole = len(first.field) == len(field) and np.array_equal(first.rows, rows)
        if is_whole and isinstance(first.field, Checked) and first.field.recorded_digest:
            carried[path] = first.field.recorded_digest
    return carried


class _Hashes:
    """Hashes arrays as they are written: each as a whole, and the larger ones in parts too.

    Args:
        carried: The digests that are known already. The rows of those arrays are not seen.
    """

    def __init__(
        self, arrays: Mapping[str, Field], compression: str, carried: Mapping[str, str] = {}
    ) -> None:
        self.carried = carried
        self._whole = {path: Digest(field) for path, field in arrays.items()}
        self.by_block: dict[str, BlockDigests] = {}
        self._by_chunk: dict[str, list[int]] = {}
        for path, field in arrays.items():
            if _is_gzip_image(field, compression):
                self._by_chunk[path] = []
            elif len(field) > rows_per_block(field) and 0 not in field.shape:
                self.by_block[path] = BlockDigests(field)

    def add_rows(self, path: str, start: int, rows: Array) -> None:
        self._whole[path].update(rows)
        if path in self.by_block:
            self.by_block[path].update(rows)

    def add_chunks(self, path: str, chunks: Sequence[bytes | bytearray]) -> None:
        if path in self._by_chunk:
            self._by_chunk[path] += chunk_digests(chunks)

    def write_tables(self, out: Hdf5Writer) -> None:
        for path, blocks in self.by_block.items():
            out.write_array(layout.BLOCK_DIGESTS + path, np.array(blocks.table(), np.uint64))
        for path, table in self._by_chunk.items():
            out.write_array(layout.CHUNK_DIGESTS + path, np.array(table, np.uint64))

    def digests(self) -> dict[str, str]:
        return {**{path: digest.hex() for path, digest in self._whole.items()}, **self.carried}


class _SourceDigests:
    """Hashes the rows of each source that has no digest yet."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        sources = dataset.manifest.sources
        # With a single source, its rows are the whole arrays.
        pending = {number for number, source in enumerate(sources) if source.digest is None}
        self._apart = pending if len(sources) > 1 else set()
        self._of_source: dict[int, dict[str, Digest]] = defaultdict(dict)

    def add_rows(self, path: str, start: int, rows: Array) -> None:
        dataset = self._dataset
        if not self._apart or path not in dataset.fields:
            return
        steps = np.arange(start, start + len(rows))
        sources = views.spread(dataset.columns["source"], dataset.offsets, steps)
        for source, places in views.grouped(sources):
            if source in self._apart:
                digest = self._of_source[source].setdefault(path, Digest(dataset[path]))
                digest.update(rows[places])

    def noted(self, digests: Mapping[str, str]) -> Dataset:
        """Return the dataset with a digest for every source, given all those of the file."""
        manifest = self._dataset.manifest
        sources = tuple(
            replace(source, digest=source.digest or self._digest_of(number, digests))
            for number, source in enumerate(manifest.sources)
        )
        return replace(self._dataset, manifest=replace(manifest, sources=sources))

    def _digest_of(self, source: int, digests: Mapping[str, str]) -> str:
        own = {path: digests[path] for path in self._dataset.fields}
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
