"""Decides which shards of an earlier run `--resume` may keep.

A shard is kept if it was written with the same settings, its episodes still follow one another
somewhere in the dataset, and they hold the same values. The values are simply compared, so it does
not matter what made them. Only frames are too costly for that: they count as the same if their
stamp is, which says from which rows of which files they come (see `Field.stamp`).
"""

import io
import json
import pickle
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError
from offlinekit.base.types import TEXT, Array, IndexArray, strict_json
from offlinekit.base.version import __version__
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import source_metadata
from offlinekit.fields import views
from offlinekit.fields.field import Field, origins
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.holders import Opener
from offlinekit.formats.canonical.shards import Shard, Slices
from offlinekit.formats.canonical.writer import Written
from offlinekit.storage.blocks import pieces_of
from offlinekit.storage.hdf5.tree import Hdf5File
from offlinekit.storage.inputs import digest_of_array, digest_of_file, digest_of_lines

# Rows this large are stamped like frames, whatever their kind.
_WIDE_ROW_BYTES = 4 << 10
# These columns count from the start of the inputs, so they change when episodes are added before.
_NUMBERING = ("source", "source_episode")
# These keys describe a source as a whole, and change when it grows.
_OF_WHOLE_SOURCE = ("size", "skipped", "details", "digest")


@dataclass(frozen=True)
class Record:
    """What is noted of a shard when it is written.

    Attributes:
        path: Where the shard now is.
        digests: Those of its fields and final values, by path.
        settings: See `settings_of`.
        start: The number of its first episode, in the dataset for which it was written or kept.
        first_episode: What identifies that episode wherever it comes.
        stamps: By path, those of its arrays of frames.
        is_outdated: Whether its numbering, list of columns or metadata is of an earlier dataset.
    """

    path: Path
    shard: Shard
    digests: dict[str, str]
    settings: str
    start: int
    first_episode: str
    stamps: dict[str, str]
    is_outdated: bool = False

    @property
    def stop(self) -> int:
        return self.start + self.shard.episodes


def record_of(part: Dataset, start: int, path: Path, settings: str, written: Written) -> Record:
    """Describe the shard at `path`, which holds `part`."""
    size, digest = path.stat().st_size, digest_of_file(path)
    shard = Shard(path.name, part.episodes, part.steps, size, digest, written.manifest_digest)
    digests = {array: written.digests[array] for array in layout.bulk_arrays(part)}
    return Record(path, shard, digests, settings, start, _episode_ids(part)[0], _stamps(part))


def settings_of(dataset: Dataset, *options: object) -> str:
    """Return a digest of the facts that all the shards of an output share, and of its `options`.

    What made the values is no part of it, since they are compared. Nor are the sources, so one
    more input changes nothing here: a kept shard's own are compared too.
    """
    manifest = dataset.to_json()
    for key in ("sources", "edits", "shares", "history"):
        manifest.pop(key, None)
    return digest_of_lines([__version__, *map(str, options), json.dumps(manifest, sort_keys=True)])


def still_good(dataset: Dataset, records: Sequence[Record]) -> list[Record]:
    """Return the records of the shards to keep, each with its new start. None overlaps another."""
    if not records:
        return []
    starts = defaultdict(list)
    for number, episode in enumerate(_episode_ids(dataset)):
        starts[episode].append(number)
    candidates = []
    for record in records:
        found = starts.get(record.first_episode)
        if found:
            # An episode may come more than once. Others are mostly added, which moves it back.
            start = found[min(bisect_left(found, record.start), len(found) - 1)]
            if start + record.shard.episodes <= dataset.episodes:
                candidates.append(replace(record, start=start))
    verify = partial(_verified, Slices(dataset))
    good = runner.anywhere(verify, candidates, "Comparing shards", holds_gil=True)
    kept: list[Record] = []
    for record in sorted(filter(None, good), key=lambda each: (each.start, each.is_outdated)):
        if not kept or record.start >= kept[-1].stop:
            kept.append(record)
    return kept


def _episode_ids(dataset: Dataset) -> list[str]:
    """Name each episode by its source, its file or group there (or else its number), and step."""
    columns = dataset.columns
    sources = [source.name for source in dataset.manifest.sources]
    names = columns["name"].tolist() if "name" in columns else [""] * dataset.episodes
    numbers = (columns[name].tolist() for name in (*_NUMBERING, "first_step"))
    return [
        f"{sources[source]} {name or number} {step}"
        for name, source, number, step in zip(names, *numbers, strict=True)
    ]


def _verified(slices: Slices, record: Record) -> Record | None:
    """Return the record, brought up to date, if its shard holds the episodes at its start."""
    part = slices.shard(record.start, record.stop)
    if part.steps != record.shard.steps or not _is_intact(record):
        return None
    try:
        stored = Opener().file(Hdf5File(record.path).root)
    except DataError:
        return None
    with stored:
        stamps = _stamps(part)
        proven = {path for path, stamp in stamps.items() if record.stamps.get(path) == stamp}
        new, old = _compared_arrays(part), _compared_arrays(stored)
        if _sources_of(part) != _sources_of(stored) or not _are_equal(new, old, proven):
            return None
    return replace(record, stamps=stamps, is_outdated=_outline(part) != _outline(stored))


def _is_intact(record: Record) -> bool:
    """A crash or a bad disk can spoil a file and leave its size and time, so it is hashed."""
    try:
        return digest_of_file(record.path) == record.shard.digest
    except OSError:
        return False


def _compared_arrays(part: Dataset) -> dict[str, Field]:
    """All but the numbering, and the columns that only episodes of other shards have."""
    absent = [name for name, flags in part.missing.items() if flags.all()]
    ignored = {layout.COLUMNS + name for name in (*_NUMBERING, *absent)}
    ignored |= {layout.MISSING + name for name in absent}
    arrays = {**part.fields, **layout.side_arrays(part)}
    return {path: field for path, field in arrays.items() if path not in ignored}


def _sources_of(part: Dataset) -> list[Any]:
    """Return, for each episode, the facts and the metadata of its source."""
    facts = {}
    for number in np.unique(part.columns["source"]).tolist():
        source = part.manifest.sources[number].to_json()
        source["edits"] = strict_json(part.manifest.sources[number].edits)
        metadata = source_metadata(part, number)
        facts[number] = (
            {key: value for key, value in source.items() if key not in _OF_WHOLE_SOURCE},
            {key: digest_of_array(values) for key, values in metadata.items()},
        )
    return [facts[number] for number in part.columns["source"].tolist()]


def _outline(part: Dataset) -> list[Any]:
    """What may differ between a kept shard and the index, which is then right."""
    return [
        [part.columns[name].tolist() for name in _NUMBERING],
        {name: (values.dtype, values.shape) for name, values in part.columns.items()},
        {key: digest_of_array(values) for key, values in part.metadata.items()},
    ]


def _are_equal(new: dict[str, Field], old: dict[str, Field], proven: set[str]) -> bool:
    if new.keys() != old.keys():
        return False
    for path, field in new.items():
        if (field.shape, field.dtype) != (old[path].shape, old[path].dtype):
            return False
    # Frames come last, so that none is decoded if anything else differs.
    narrow = {path: field for path, field in new.items() if not _is_wide(field)}
    wide = {path: field for path, field in new.items() if _is_wide(field) and path not in proven}
    for path, start, stop in chain(*pieces_of(narrow), *pieces_of(wide)):
        if not _same_values(new[path].read(start, stop), old[path].read(start, stop)):
            return False
    return True


def _same_values(first: Array, second: Array) -> bool:
    """Numbers are compared bit for bit, so that NaN equals NaN."""
    if first.dtype == TEXT:
        return bool((first == second).all())
    return first.tobytes() == second.tobytes()


# Stamps


def _is_wide(field: Field) -> bool:
    return field.kind == "image" or (field.is_numeric and field.row_bytes >= _WIDE_ROW_BYTES)


def _stamps(part: Dataset) -> dict[str, str]:
    wide = {path: field for path, field in layout.bulk_arrays(part).items() if _is_wide(field)}
    stamps = {path: _stamp(field, np.arange(len(field))) for path, field in wide.items()}
    return {path: stamp for path, stamp in stamps.items() if stamp}


def _stamp(field: Field, rows: IndexArray) -> str | None:
    """Follow rows down through any views to their files. None if something on the way is opaque."""
    lines: list[str | None] = []
    for places, origin, its_rows in origins(field, rows, _has_stamps):
        lines.append(digest_of_array(places))
        if isinstance(origin, views.Mapped):
            lines.append(_function_stamp(origin.function))
            lines += [_stamp(each, its_rows) for each in origin.below]
        else:
            spans = views.Runs.of_rows(its_rows).spans(0, len(its_rows))
            lines += [origin.stamp(start, stop) for start, stop in spans]
    return digest_of_lines(map(str, lines)) if all(lines) else None


def _has_stamps(field: Field) -> bool:
    return type(field).stamp is not Field.stamp


def _function_stamp(function: object) -> str | None:
    """Return a digest of one of our own functions with its arguments, such as a resize's size."""
    pickled = io.BytesIO()
    try:
        _OwnCodePickler(pickled).dump(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return digest_of_array(np.frombuffer(pickled.getvalue(), np.uint8))


class _OwnCodePickler(pickle.Pickler):
    """Refuses a user's functions and classes: their code can change while their names stay."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            package = value.__module__.partition(".")[0]
            if package not in ("offlinekit", "numpy", "builtins", "functools"):
                raise pickle.PicklingError(f"{value} is not ours")
        return NotImplemented
