"""Writes a folder of shards, in a way that can be resumed.

Shards are written into `OUT.unfinished`, each under a fingerprint of all that went into it. When
all are there they are linked into a new folder with its index, which takes the output's name.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from offlinekit.core import subsets
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, counted
from offlinekit.core.feedback import log
from offlinekit.core.types import PathLike
from offlinekit.formats.canonical.fingerprints import fingerprints
from offlinekit.formats.canonical.plan import Plan
from offlinekit.formats.canonical.shards import INDEX, INDEX_FORMAT, Shard, is_shard_folder
from offlinekit.formats.canonical.writer import write_file
from offlinekit.storage import atomic, runner
from offlinekit.storage.digests import digest_of_file
from offlinekit.storage.files import stamp_of

DEFAULT_SIZE = "512MB"
_KIND = "a folder of shards"
# In a finished folder: each shard's record, for a later `--resume`.
_RECORDS = ".resume.json"
_UNITS = {
    "": 1,
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "kib": 2**10,
    "mib": 2**20,
    "gib": 2**30,
}


def write_shards(
    dataset: Dataset, output: PathLike, plan: Plan, size: str, *, resume: bool
) -> None:
    """`size` is that of a shard before compression, such as `512MB`, or else `10000steps`."""
    spans = _spans(dataset, size)
    with atomic.output_errors(output), atomic.together() as batch:
        place = atomic.checked_folder(output, dataset.inputs, _KIND, _holds_only_shards)
        workspace = batch.cleanup.enter_context(_workspace(place, resume=resume))
        keys = fingerprints(dataset, spans, str(plan))
        if resume:
            _adopt(place, workspace)
        done = {key: shard for key in keys if (shard := _finished(workspace, key))}
        if resume:
            log.info(f"{output}: keeping {len(done):,} of {counted(len(keys), 'shard')}.")
        tasks = [(key, span) for key, span in zip(keys, spans, strict=True) if key not in done]
        write = partial(_write_shard, dataset, workspace, plan)
        written = runner.anywhere(write, tasks, "Writing shards", holds_gil=True)
        done |= {key: shard for (key, _), shard in zip(tasks, written, strict=True)}
        with atomic.atomic_folder(output, (), _KIND, _holds_only_shards) as folder:
            _publish(dataset, plan, {key: done[key] for key in keys}, workspace, folder)


def _spans(dataset: Dataset, size: str) -> list[tuple[int, int]]:
    """Return each shard's range of episodes. The number of workers has no say in it."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*([a-z]*)", size.strip().lower())
    if not match or match[2] not in (*_UNITS, "steps") or float(match[1]) == 0:
        raise UsageError(f"--shard-size takes a size such as 512MB or 10000steps, not {size!r}.")
    row_bytes = sum(field.row_bytes for field in dataset.fields.values())
    steps = float(match[1]) * (1 if match[2] == "steps" else _UNITS[match[2]] / row_bytes)
    starts = np.flatnonzero(np.diff(dataset.first_rows // max(1, int(steps)), prepend=-1))
    return list(pairwise([*starts.tolist(), dataset.episodes]))


def _holds_only_shards(folder: Path) -> bool:
    names = (path.name for path in folder.iterdir() if not path.name.startswith("."))
    return is_shard_folder(folder) and all(
        re.fullmatch(rf"{INDEX}|shard-\d+\.hdf5", n) for n in names
    )


@contextmanager
def _workspace(place: Path, *, resume: bool) -> Iterator[Path]:
    """It is kept when the run fails, if a shard was finished."""
    workspace = place.with_name(f"{place.name}.unfinished")
    workspace.mkdir(parents=True, exist_ok=True)
    if (descriptor := atomic.lock(workspace)) is None:
        raise DataError(f"{place}: another run is writing these shards. Let it finish, or stop it.")
    try:
        if not resume:
            _clear(workspace)
        yield workspace
        _clear(workspace)
    finally:
        with suppress(OSError):
            workspace.rmdir()
        os.close(descriptor)


def _clear(workspace: Path) -> None:
    """Remove our own files alone, in case a user has a folder of this name."""
    for path in workspace.iterdir():
        if re.fullmatch(rf"[0-9a-f]{{32}}\.(hdf5|json)|\..*{atomic.SUFFIX}", path.name):
            path.unlink(missing_ok=True)


def _write_shard(
    dataset: Dataset, workspace: Path, plan: Plan, task: tuple[str, tuple[int, int]]
) -> Shard:
    key, span = task
    part, target = subsets.take_episodes(dataset, np.arange(*span)), workspace / f"{key}.hdf5"
    with atomic.working_file(target) as path:
        write_file(part, path, plan)
        shard = Shard(
            target.name, part.episodes, part.steps, path.stat().st_size, digest_of_file(path)
        )
    _record(workspace, key, {"shard": vars(shard), "stamp": stamp_of(target.stat())})
    return shard


def _record(workspace: Path, key: str, record: object) -> None:
    with atomic.working_file(workspace / f"{key}.json") as path:
        path.write_text(json.dumps(record))


def _finished(workspace: Path, key: str) -> Shard | None:
    """Return a shard that an earlier run finished, unless it has changed since."""
    path = workspace / f"{key}.hdf5"
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(path.with_suffix(".json").read_text())
        shard = Shard(**record["shard"])
        if stamp_of(path.stat()) == record["stamp"] or digest_of_file(path) == shard.digest:
            return shard
    return None


def _adopt(place: Path, workspace: Path) -> None:
    """Offer the shards of an earlier, finished output to this run."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        for key, record in json.loads((place / _RECORDS).read_text()).items():
            source = place / Path(record["shard"]["name"]).name
            if (
                re.fullmatch("[0-9a-f]{32}", key)
                and source.exists()
                and not _finished(workspace, key)
            ):
                _link(source, workspace / f"{key}.hdf5")
                _record(workspace, key, record)


def _link(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)  # This file system has no hard links.


def _publish(
    dataset: Dataset, plan: Plan, shards: dict[str, Shard], workspace: Path, folder: Path
) -> None:
    records = {}
    for number, (key, shard) in enumerate(shards.items()):
        path = folder / f"shard-{number:05}.hdf5"
        _link(workspace / f"{key}.hdf5", path)
        records[key] = {"shard": {**vars(shard), "name": path.name}, "stamp": stamp_of(path.stat())}
    (folder / _RECORDS).write_text(json.dumps(records))
    index = {
        "format": INDEX_FORMAT,
        **plan.index_entries(),
        "episodes": dataset.episodes,
        "steps": dataset.steps,
        "shards": [record["shard"] for record in records.values()],
        "manifest": dataset.manifest.to_json(),
    }
    (folder / INDEX).write_text(json.dumps(index, indent=1, sort_keys=True, allow_nan=False) + "\n")
