"""The formats, by name. Each is imported only when it is tried.

A format that can be read has `detect(probe)` and `read(probe)`; one that can be written has
`write(dataset, target, options)`. One that knows datasets by id has `open_id(text, options)`, which
gives None for text that is not one of its ids, and `known_ids()`.
"""

import os
from dataclasses import replace
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np

from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, counted, listing, require_choice
from offlinekit.core.feedback import log
from offlinekit.core.subsets import take_episodes
from offlinekit.core.types import PathLike
from offlinekit.formats.exporting import WriteOptions
from offlinekit.formats.options import ReadOptions
from offlinekit.formats.probe import Probe
from offlinekit.storage.files import reading

# In the order in which they are tried: the more particular first.
READABLE = ("offlinekit", "d4rl", "minari", "robomimic", "droid", "arrays")
WRITABLE = ("dice", "d4rl", "minari", "robomimic", "ted")
WITH_IDS = ("d4rl", "minari")

_MOST_LISTED = 50


def module(name: str) -> ModuleType:
    return import_module(f"offlinekit.formats.{'canonical' if name == 'offlinekit' else name}")


def read(source: PathLike, options: ReadOptions) -> Dataset:
    """Open a file, a folder or a dataset id. Reading a foreign format counts as `convert`."""
    if options.format is not None:
        require_choice("--from", options.format, READABLE)
    name = os.fspath(source)
    with reading(name):
        dataset = _read_path(name, options) if os.path.exists(name) else _read_id(name, options)
    if options.limit and options.limit < dataset.episodes:
        dataset = take_episodes(dataset, np.arange(options.limit))
    stamp = " ".join(each.stamp for each in dataset.inputs) if dataset.inputs else None
    sources = tuple(replace(each, stamp=stamp) for each in dataset.manifest.sources)
    dataset = replace(dataset, manifest=replace(dataset.manifest, sources=sources))
    is_canonical = bool(dataset.manifest.history)
    if not is_canonical:
        _report_skipped(dataset)
    elif not (options.keep or options.drop or options.limit):
        return dataset
    return dataset.recording("convert", **options.given())


def _report_skipped(dataset: Dataset) -> None:
    skipped = [entry for source in dataset.manifest.sources for entry in source.skipped]
    lines = [f"  {entry['episode']}: {entry['reason']}" for entry in skipped[:_MOST_LISTED]]
    if len(skipped) > _MOST_LISTED:
        lines.append(f"  and {len(skipped) - _MOST_LISTED:,} more, which the manifest lists")
    if skipped:
        heading = f"{dataset.name}: left out {counted(len(skipped), 'bad episode')}:"
        log.warning("\n".join([heading, *lines]), extra={"at_end": True})


def _read_path(name: str, options: ReadOptions) -> Dataset:
    probe = Probe(name, options)
    if not probe.path.is_dir() and not probe.head:
        problem = "the file is empty" if probe.path.is_file() else "this is not a regular file"
        raise DataError(f"{name}: {problem}. Record, copy or download it again.")
    chosen = options.format or next((f for f in READABLE if module(f).detect(probe)), None)
    if chosen is None:
        raise _unrecognised(probe)
    dataset: Dataset = module(chosen).read(probe)
    return dataset


def _unrecognised(probe: Probe) -> DataError:
    if probe.hdf5 is not None:
        return DataError(
            f"{probe.name}: HDF5 in no known layout; it holds {listing(probe.hdf5.names())}. "
            "If those are flat arrays, name them: --map observations=NAME --map actions=NAME."
        )
    if probe.head.startswith(b"version https://git-lfs"):
        return DataError(
            f"{probe.name}: this is a Git LFS pointer, not the data. Run: git lfs pull"
        )
    return DataError(
        f"{probe.name}: this {'folder' if probe.path.is_dir() else 'file'} is in no format "
        f"that offlinekit reads ({', '.join(READABLE)}). Check the path, or name one with --from."
    )


def _read_id(name: str, options: ReadOptions) -> Dataset:
    owners = [module(owner) for owner in WITH_IDS if options.format in (None, owner)]
    for owner in owners:
        dataset: Dataset | None = owner.open_id(name, options)
        if dataset is not None:
            return dataset
    if Path(name).suffix:
        raise DataError(f"{name}: there is no such file or folder. Check the path.")
    near = get_close_matches(name, [id for owner in owners for id in owner.known_ids()], n=3)
    advice = (
        f"Did you mean {' or '.join(near)}?"
        if near
        else "Check the path, or see `offlinekit list`."
    )
    raise DataError(f"{name}: there is no such file, folder or dataset id. {advice}")


def write(dataset: Dataset, target: PathLike, to: str, options: WriteOptions) -> None:
    require_choice("--to", to, WRITABLE)
    module(to).write(dataset, target, options)
