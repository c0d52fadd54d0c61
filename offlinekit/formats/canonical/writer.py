"""Writes a canonical file, with its manifest and digests."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from offlinekit.core.dataset import Dataset
from offlinekit.core.feedback import log
from offlinekit.core.types import Array, Json
from offlinekit.core.version import __version__
from offlinekit.formats.canonical import layout
from offlinekit.storage.digests import Digest, digest_of_array, digest_of_lines
from offlinekit.storage.hdf5.writer import hdf5_output


def write_file(dataset: Dataset, path: Path, compression: str = "auto") -> None:
    """Write to `path` as it is. The caller makes the output atomic."""
    digests = _Digests(dataset)
    with hdf5_output(path, compression) as writer:
        writer.write_fields(digests.arrays, digests.update)
        for key in sorted(dataset.metadata):
            writer.write_array(layout.METADATA + key, dataset.metadata[key])
        manifest = _manifest(dataset, digests)
        writer.file.attrs["format"] = layout.FORMAT
        writer.file.attrs["format_version"] = layout.version_needed(dataset)
        writer.file.attrs["manifest"] = text = json.dumps(manifest, sort_keys=True, allow_nan=False)
        writer.file.attrs["manifest_digest"] = digest_of_lines([text])
    _warn_of_changes(dataset, digests)


class _Digests:
    """Of every array, and of the rows of each source that has no digest yet."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.arrays = {**dataset.fields, **layout.side_arrays(dataset)}
        self.of_array = {path: Digest(field) for path, field in self.arrays.items()}
        sources = dataset.manifest.sources
        self.pending = [index for index, source in enumerate(sources) if source.digest is None]
        self._split = len(sources) > 1
        self._of_source: dict[int, dict[str, Digest]] = defaultdict(dict)

    def update(self, path: str, start: int, rows: Array) -> None:
        self.of_array[path].update(rows)
        if self.pending and self._split and path in self.dataset.fields:
            episodes = self.dataset.episode_of(np.arange(start, start + len(rows)))
            origins = self.dataset.columns["source"][episodes]
            for source in {*np.flatnonzero(np.bincount(origins)).tolist()} & {*self.pending}:
                digest = self._of_source[source].setdefault(path, Digest(self.arrays[path]))
                digest.update(rows[origins == source])

    def of_source(self, source: int) -> str:
        digests = self._of_source[source] if self._split else self.of_array
        fields = (path for path in self.dataset.fields if path in digests)
        return digest_of_lines(f"{path} {digests[path].hex()}" for path in fields)


def _manifest(dataset: Dataset, digests: _Digests) -> Json:
    sources = tuple(
        replace(source, digest=source.digest or digests.of_source(index))
        for index, source in enumerate(dataset.manifest.sources)
    )
    written = {path: digest.hex() for path, digest in digests.of_array.items()}
    return {
        **replace(dataset.manifest, sources=sources).to_json(),
        "version": __version__,
        "fields": [
            {
                **field.description.to_json(),
                "path": path,
                "kind": field.kind,
                "digest": written[path],
            }
            for path, field in dataset.fields.items()
        ],
        "arrays": {
            **{path: digest for path, digest in written.items() if path not in dataset.fields},
            **{layout.METADATA + key: digest_of_array(v) for key, v in dataset.metadata.items()},
        },
    }


def _warn_of_changes(dataset: Dataset, digests: _Digests) -> None:
    """A copy gets a fresh digest, which would otherwise hide damage to the original."""
    for path, field in digests.arrays.items():
        if field.recorded_digest not in (None, digests.of_array[path].hex()):
            log.warning(
                f"{dataset.name}: {path} no longer matches its digest: it was edited or damaged "
                "after it was written. Unless you edited it, make that file again."
            )
