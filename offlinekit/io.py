"""Datasets from files and to files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields as dataclass_fields
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from offlinekit.core import paths
from offlinekit.core.combine import combine
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import UsageError, suggestion
from offlinekit.core.types import Array, PathLike
from offlinekit.formats import registry
from offlinekit.formats.canonical.shard_writer import DEFAULT_SIZE, write_shards
from offlinekit.formats.canonical.writer import write_file
from offlinekit.formats.exporting import WriteOptions
from offlinekit.formats.options import ReadOptions
from offlinekit.storage import runner
from offlinekit.storage.atomic import atomic_file, require_not_input
from offlinekit.storage.blocks import read_whole
from offlinekit.storage.cluster import connected

# A dataset, or the path or id of one.
Data: TypeAlias = Dataset | PathLike


def as_list(data: Data | Sequence[Data]) -> list[Data]:
    return [data] if isinstance(data, Dataset | str | os.PathLike) else list(data)


def open(source: Data | Sequence[Data], **options: Any) -> Dataset:
    """Open a file, folder or dataset id of any supported format, lazily. Several are joined.

    The options are those of the `convert` command, with underscores: `qlearning=True`,
    `drop=["infos"]`. `--from` is `format` and `--import` is `imports`.
    """
    known = [option.name for option in dataclass_fields(ReadOptions)]
    for name in options.keys() - known:
        raise UsageError(f"{name} is not a reading option. {suggestion(name, known)}")
    sources = as_list(source)
    if not sources:
        raise UsageError("Name at least one input.")
    if options and any(isinstance(each, Dataset) for each in sources):
        raise UsageError("Reading options apply to paths, not to a dataset that is already open.")
    reading = ReadOptions(**options)
    return combine([s if isinstance(s, Dataset) else registry.read(s, reading) for s in sources])


def load(source: Data, *, fields: Iterable[str] | None = None, **options: Any) -> dict[str, Array]:
    """Read a dataset into memory, as a dict of arrays with a row per step, keyed by path.

    Beside the fields (all, or those that `fields` names or matches) it has `next_observations` and
    `has_next`. Where that is false the successor is unknown, and the row is repeated.
    """
    dataset = open(source, **options)
    patterns = ["*"] if fields is None else [fields] if isinstance(fields, str) else fields
    chosen = [p for each in patterns for p in paths.matching(dataset.fields, each, dataset.name)]
    observations = paths.under(chosen, "observations")
    arrays = read_whole(
        {path: dataset[path] for path in chosen}
        | {f"next_{path}": dataset.successors(path) for path in observations}
    )
    has_next = np.ones(dataset.steps, bool)
    has_next[dataset.last_rows] = dataset.has_final(observations or None)
    return {**arrays, "has_next": has_next}


def save(
    dataset: Data,
    output: PathLike,
    *,
    compression: str = "auto",
    tags: Mapping[str, str] | None = None,
    shard_size: str | None = None,
    resume: bool = False,
) -> None:
    """Write a canonical file. It replaces `output` only once it is whole.

    With `shard_size` (such as "512MB"), `resume`, or a scheduler, it is a folder of shards.
    """
    dataset = open(dataset)
    _refuse_numpy_name(output, dataset)
    all_tags = {**dataset.manifest.tags, **{str(k): str(v) for k, v in (tags or {}).items()}}
    dataset = replace(dataset, manifest=replace(dataset.manifest, tags=all_tags))
    if shard_size or resume or runner.current().cluster:
        write_shards(dataset, output, compression, str(shard_size or DEFAULT_SIZE), resume=resume)
    else:
        with atomic_file(output, dataset.inputs) as path:
            write_file(dataset, path, compression)


def _refuse_numpy_name(output: PathLike, dataset: Dataset) -> None:
    if os.fspath(output).lower().endswith((".npz", ".npy")):
        require_not_input(output, dataset.inputs)  # The graver mistake is the one to report.
        raise UsageError(f"{output}: only `export --to dice` writes NumPy's format. Name it .hdf5.")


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
    dataset = open(dataset)
    if to != "dice":
        _refuse_numpy_name(output, dataset)
    options = WriteOptions(compression, split_trajs, dataset_id)
    write = partial(registry.write, dataset, to=to, options=options)
    if cluster := runner.current().cluster:
        # One worker writes it all, so that the data does not pass through this process.
        list(cluster.map(write, [os.path.abspath(output)]))
    else:
        write(output)


@contextmanager
def workers(jobs: int | None = None, scheduler: str | None = None) -> Iterator[None]:
    """Do the work inside this block on `jobs` cores (default: all), or through a Dask scheduler.

    `scheduler` is an address, a scheduler file or "local". Results are the same either way.
    """
    connection = connected(scheduler, jobs) if scheduler else nullcontext()
    with connection as cluster, runner.running(jobs, cluster):
        yield
