"""Datasets from files and to files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields as dataclass_fields
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from offlinekit.core import paths
from offlinekit.core.combine import combine
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import UsageError, suggestion
from offlinekit.core.fields import Field
from offlinekit.core.types import Array, PathLike
from offlinekit.formats import table
from offlinekit.formats.canonical.writer import write_file
from offlinekit.formats.common.exporting import WriteOptions
from offlinekit.formats.common.options import ReadOptions
from offlinekit.storage import runner
from offlinekit.storage.atomic import atomic_file
from offlinekit.storage.pieces import Span, pieces_of

# A dataset, or the path or id of one.
Data: TypeAlias = Dataset | PathLike


def open(source: Data | Sequence[Data], **options: Any) -> Dataset:
    """Open a file, folder or dataset id of any supported format, lazily. Several are joined.

    The options are those of the `convert` command, with underscores: `qlearning=True`,
    `drop=["infos"]`. `--from` is `format` and `--import` is `imports`.
    """
    known = [option.name for option in dataclass_fields(ReadOptions)]
    for name in options.keys() - known:
        raise UsageError(f"{name} is not a reading option. {suggestion(name, known)}")
    sources = [source] if isinstance(source, Dataset | str | os.PathLike) else list(source)
    if not sources:
        raise UsageError("Name at least one input.")
    if options and any(isinstance(each, Dataset) for each in sources):
        raise UsageError("Reading options apply to paths, not to a dataset that is already open.")
    reading = ReadOptions(**options)
    return combine([s if isinstance(s, Dataset) else table.read(s, reading) for s in sources])


def load(source: Data, *, fields: Iterable[str] | None = None, **options: Any) -> dict[str, Array]:
    """Read a dataset into memory, as a dict of arrays with a row per step, keyed by path.

    Beside the fields (all, or those that `fields` names or matches) it has `next_observations` and
    `has_next`. Where that is false the successor is unknown, and the row is repeated.
    """
    dataset = open(source, **options)
    patterns = ["*"] if fields is None else [fields] if isinstance(fields, str) else fields
    chosen = [p for each in patterns for p in paths.matching(dataset.fields, each, dataset.name)]
    observations = paths.under(chosen, "observations")
    arrays = _read_whole(
        {path: dataset[path] for path in chosen}
        | {f"next_{path}": dataset.successors(path) for path in observations}
    )
    has_next = np.ones(dataset.steps, bool)
    has_next[dataset.last_rows] = dataset.has_final(observations or None)
    return {**arrays, "has_next": has_next}


def _read_whole(fields: Mapping[str, Field]) -> dict[str, Array]:
    arrays = {path: field.empty(len(field)) for path, field in fields.items()}

    def fill(piece: list[Span]) -> None:
        for path, start, stop in piece:
            arrays[path][start:stop] = fields[path].read(start, stop)

    list(runner.in_threads(fill, pieces_of(fields), "Loading"))
    return arrays


def save(
    dataset: Data,
    output: PathLike,
    *,
    compression: str = "auto",
    tags: Mapping[str, str] | None = None,
) -> None:
    """Write a canonical file. It replaces `output` only once it is whole."""
    dataset = open(dataset)
    all_tags = {**dataset.manifest.tags, **{str(k): str(v) for k, v in (tags or {}).items()}}
    dataset = replace(dataset, manifest=replace(dataset.manifest, tags=all_tags))
    with atomic_file(output, dataset.inputs) as path:
        write_file(dataset, path, compression)


def convert(source: Data | Sequence[Data], output: PathLike, **options: Any) -> None:
    """`open` with these options, then `save`."""
    save(open(source, **options), output)


def export(
    dataset: Data,
    output: PathLike,
    *,
    to: str,
    compression: str = "auto",
    split_trajs: bool = False,
    dataset_id: str | None = None,
) -> None:
    """Write another tool's format: `dice`, `d4rl`, `minari`, `robomimic` or `ted`."""
    table.write(open(dataset), output, to, WriteOptions(compression, split_trajs, dataset_id))


@contextmanager
def workers(jobs: int | None = None) -> Iterator[None]:
    """Do the work inside this block on `jobs` cores. The default is all; results are the same."""
    with runner.running(jobs):
        yield
