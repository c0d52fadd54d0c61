"""Names each shard by all that goes into it, so that `--resume` knows which are still good."""

import json
import os

import numpy as np

from offlinekit.core.dataset import Dataset
from offlinekit.core.types import Json
from offlinekit.core.version import __version__
from offlinekit.storage.digests import digest_of_array, digest_of_lines


def fingerprints(dataset: Dataset, spans: list[tuple[int, int]], compression: str) -> list[str]:
    """Files count by their size and time of change, as they do for make. None is read."""
    manifest = {**dataset.manifest.to_json(), "sources": len(dataset.manifest.sources)}
    shared = [__version__, compression, json.dumps(manifest, sort_keys=True)]
    shared += [f"{path} {field.row_shape} {field.dtype}" for path, field in dataset.fields.items()]
    shared += [f"final {path}" for path in dataset.finals]
    shared += [f"{key} {digest_of_array(values)}" for key, values in dataset.metadata.items()]
    if not _only_converted(list(dataset.manifest.history)):
        # After a stage, any row may depend on any input.
        shared += [*(i.stamp for i in dataset.inputs), *_stamps(dataset, slice(None))]
    common = digest_of_lines(shared)

    columns = {"length": dataset.lengths, **dataset.columns}
    columns |= {f"missing {name}": flags for name, flags in dataset.missing.items()}
    return [
        digest_of_lines(
            [
                f"{common} {number}",
                *_stamps(dataset, slice(*span)),
                *(f"{n} {digest_of_array(values[slice(*span)])}" for n, values in columns.items()),
            ]
        )
        for number, span in enumerate(spans)
    ]


def _only_converted(history: list[Json]) -> bool:
    return all(
        entry["stage"] in ("convert", "concatenate", "encode")
        and all(map(_only_converted, entry.get("inputs", ())))
        for entry in history
    )


def _stamps(dataset: Dataset, episodes: slice) -> list[str]:
    origins, numbers = (dataset.columns[name][episodes] for name in ("source", "source_episode"))
    stamps = []
    for index in np.unique(origins).tolist():
        source = dataset.manifest.sources[index]
        # A source that is no file, such as a gym environment, cannot be known to be unchanged.
        stamps.append(
            f"{source.name} {os.urandom(8).hex() if source.stamp is None else source.stamp}"
        )
        if source.stamps is not None:
            stamps.append(digest_of_array(source.stamps[numbers[origins == index]]))
    return stamps
