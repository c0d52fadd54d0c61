"""Writes a folder of shards, in a way that can be resumed.

Shards are written into the workspace `OUT.unfinished`, each with a record beside it (see `resume`).
When all are there they are linked into a new folder with its index, which takes the output's name.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, UsageError, counted, log
from offlinekit.base.types import Json, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import views
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.holders import is_unchanged
from offlinekit.formats.canonical.plan import Plan
from offlinekit.formats.canonical.resume import Record, record_of, settings_of, still_good
from offlinekit.formats.canonical.shards import (
    EPISODE_INDEX,
    INDEX,
    INDEX_FORMAT,
    Shard,
    Slices,
    holds_only_shards,
    index_digest,
    shard_name,
)
from offlinekit.formats.canonical.writer import require_readable, write_file
from offlinekit.storage import inputs, outputs
from offlinekit.storage.hdf5.writer import hdf5_output
from offlinekit.storage.inputs import digest_of_file, digest_of_lines
from offlinekit.storage.temporary import SUFFIX, lock

DEFAULT_SIZE = "512MB"
_KIND = "a folder of shards"
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}

# Notes for `--resume`: JSON with the `shards`' records, and the stamps of the `sound` episodes. A
# finished folder has one such file. The workspace has one for each shard, and one for the scan.
_NOTES = ".resume.json"
# Notes that are absent, damaged or of another release only mean that more is written again.
_UNREADABLE_NOTES = (OSError, ValueError, KeyError, TypeError)
_OWN_IN_WORKSPACE = re.compile(rf"[0-9a-f]{{32}}\.(hdf5|json)|{_NOTES}|\..*{SUFFIX}")


def write_shards(
    dataset: Dataset, output: PathLike, plan: Plan, size: str, *, resume: bool
) -> None:
    """`size` is that of a shard before compression, such as `512MB`, or else `10000steps`."""
    require_readable(dataset)
    steps = _steps_per_shard(dataset, size)
    # `--resume` is how a damaged folder is mended, so it may replace one that has changed.
    is_ours = holds_only_shards if resume else is_unchanged
    settings = settings_of(dataset, plan, size)
    with outputs.output_errors(output), outputs.together() as batch:
        place = outputs.checked_folder(output, dataset.inputs, _KIND, is_ours)
        outputs.require_not_input(_workspace_of(place), dataset.inputs)
        workspace = batch.cleanup.enter_context(_locked_workspace(place, resume=resume))
        sound = _sound_episodes(dataset)
        if sound:
            _write_notes(workspace / _NOTES, sound=sound)

        earlier = _earlier_records(place) if resume else []
        kept = still_good(dataset, [each for each in earlier if each.settings == settings])
        # A task that is run again, as on a cluster, writes to the same name.
        tasks = [(os.urandom(16).hex(), *span) for span in _spans_around(dataset, kept, steps)]
        if resume:
            total = counted(len(kept) + len(tasks), "shard")
            log.info(f"{output}: keeping {len(kept):,} of {total}.")
        write = partial(_write_shard, Slices(dataset), workspace, plan, settings)
        written = runner.anywhere(write, tasks, "Writing shards", holds_gil=True)
        records = sorted([*kept, *written], key=lambda record: record.start)

        with outputs.atomic_folder(output, (), _KIND, holds_only_shards) as folder:
            records = [_linked(each, folder / shard_name(n)) for n, each in enumerate(records)]
            _write_notes(folder / _NOTES, records, sound)
            _write_index(dataset, plan, records, folder)


@contextmanager
def resuming(*folders: PathLike) -> Iterator[None]:
    """Let the scans inside this block trust the episodes that runs into `folders` found sound."""
    sound: set[int] = set()
    for output in folders:
        place = Path(os.path.realpath(output))
        for folder in (place, _workspace_of(place)):
            with suppress(*_UNREADABLE_NOTES):
                sound.update(json.loads((folder / _NOTES).read_bytes())["sound"])
    token = inputs.sound_episodes.set(frozenset(sound))
    try:
        yield
    finally:
        inputs.sound_episodes.reset(token)


def _sound_episodes(dataset: Dataset) -> list[int]:
    """Return the stamps of the episodes that passed the scan, if that may have decoded frames."""
    if all(field.kind != "image" for field in dataset.fields.values()):
        return []
    sound = []
    for source in dataset.manifest.sources:
        if source.stamps is not None:
            sound += source.stamps[source.stamps != 0].tolist()
    return sound


def _steps_per_shard(dataset: Dataset, size: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*)\s*([a-z]*)", size.strip().lower())
    if not match or match[2] not in (*_UNITS, "steps") or float(match[1]) == 0:
        raise UsageError(
            Setting("shard_size") + f" takes a size such as 512MB or 10000steps, not {size!r}."
        )
    amount, unit = float(match[1]), match[2]
    if unit != "steps":
        amount *= _UNITS[unit] / sum(field.row_bytes for field in dataset.fields.values())
    return max(1, int(amount))


def _spans_around(dataset: Dataset, kept: list[Record], steps: int) -> list[tuple[int, int]]:
    """Return the range of episodes of each shard that is still to be written.

    Between the kept shards, the cuts are those of a fresh run: an interruption has no say in them.
    """
    cuts = {0, *(stop for _, stop in views.blocks_of_parts(dataset.offsets, steps))}
    is_kept = np.zeros(dataset.episodes, bool)
    for record in kept:
        is_kept[record.start : record.stop] = True
        cuts.update((record.start, record.stop))
    spans = pairwise(sorted(cuts))
    return [(start, stop) for start, stop in spans if not is_kept[start]]


def _write_shard(
    slices: Slices, workspace: Path, plan: Plan, settings: str, task: tuple[str, int, int]
) -> Record:
    name, start, stop = task
    part, path = slices.shard(start, stop), workspace / f"{name}.hdf5"
    # The pieces of one episode share a clip of video, and may lie in several shards.
    cuts_clips = _parts_pieces(slices.dataset, start) or _parts_pieces(slices.dataset, stop)
    with outputs.working_file(path) as temporary:
        written = write_file(part, temporary, replace(plan, cuts_clips=cuts_clips))
    record = record_of(part, start, path, settings, written)
    _write_notes(path.with_suffix(".json"), [record])
    return record


def _parts_pieces(dataset: Dataset, cut: int) -> bool:
    """Whether the episodes on both sides of a cut come from one episode of a source."""
    if cut in (0, dataset.episodes):
        return False
    columns = (dataset.columns[name] for name in ("source", "source_episode"))
    return all(column[cut - 1] == column[cut] for column in columns)


# The finished folder


def _linked(record: Record, path: Path) -> Record:
    outputs.link_or_copy(record.path.resolve(), path)
    shard = replace(record.shard, name=path.name)
    return replace(record, path=path, shard=shard)


def _write_index(dataset: Dataset, plan: Plan, records: list[Record], folder: Path) -> None:
    arrays = layout.side_arrays(dataset)
    in_shards = (layout.FINAL, layout.STEP_MASKS)
    with hdf5_output(folder / EPISODE_INDEX, "none") as out:
        out.write_fields({p: field for p, field in arrays.items() if not p.startswith(in_shards)})
        for key in sorted(dataset.metadata):
            out.write_array(layout.METADATA + key, dataset.metadata[key])
    # Shards number their own sources, so only `index.h5` can tell which of several is meant.
    is_required = len(dataset.manifest.sources) > 1 or any(each.is_outdated for each in records)
    whole_arrays = {}
    for path in layout.bulk_arrays(dataset):
        whole_arrays[path] = digest_of_lines(record.digests[path] for record in records)
    index = {
        "format": INDEX_FORMAT,
        **plan.index_entries(),
        "episodes": dataset.episodes,
        "steps": dataset.steps,
        "index_h5": {"digest": digest_of_file(folder / EPISODE_INDEX), "required": is_required},
        "shards": [asdict(record.shard) for record in records],
        "manifest": dataset.to_json(),
        "whole_arrays": whole_arrays,
    }
    index["index_digest"] = index_digest(index)
    (folder / INDEX).write_text(json.dumps(index, indent=1, sort_keys=True, allow_nan=False) + "\n")


# The workspace, and the notes


def _workspace_of(place: Path) -> Path:
    return place.parent / f"{place.name}.unfinished"


@contextmanager
def _locked_workspace(place: Path, *, resume: bool) -> Iterator[Path]:
    """It stays when the run fails, if it holds anything that a later one can use."""
    workspace = _workspace_of(place)
    workspace.mkdir(parents=True, exist_ok=True)
    descriptor = lock(workspace)
    if descriptor is None:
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
        if _OWN_IN_WORKSPACE.fullmatch(path.name):
            path.unlink(missing_ok=True)


def _write_notes(path: Path, records: Sequence[Record] = (), sound: Sequence[int] = ()) -> None:
    shards = [{**asdict(record), "path": record.path.name} for record in records]
    with outputs.working_file(path) as temporary:
        temporary.write_text(json.dumps({"shards": shards, "sound": sound}))


def _earlier_records(place: Path) -> list[Record]:
    """Return those of the finished output and of the workspace."""
    records = []
    for path in (place / _NOTES, *sorted(_workspace_of(place).glob("[!.]*.json"))):
        with suppress(*_UNREADABLE_NOTES):
            entries = json.loads(path.read_bytes())["shards"]
            records += [_record_from(entry, path.parent) for entry in entries]
    return records


def _record_from(entry: Json, folder: Path) -> Record:
    path, shard = folder / Path(entry["path"]).name, Shard(**entry["shard"])
    return replace(Record(**entry), path=path, shard=shard)
