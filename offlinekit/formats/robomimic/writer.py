"""Writes a robomimic file, and says what it has no place for."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import counted
from offlinekit.core.feedback import log
from offlinekit.core.types import Array, IndexArray, PathLike
from offlinekit.formats import exporting
from offlinekit.formats.robomimic.columns import demo_values, stored_value
from offlinekit.formats.robomimic.layout import DEMO_NAME
from offlinekit.formats.robomimic.members import Member, members_of, native_details
from offlinekit.formats.robomimic.metadata import write_metadata
from offlinekit.storage import runner
from offlinekit.storage.atomic import atomic_file
from offlinekit.storage.blocks import PIECE_BYTES
from offlinekit.storage.hdf5.objects import NewGroup, Storage
from offlinekit.storage.hdf5.writer import Hdf5Writer, hdf5_output

_EPISODES_PER_PIECE = 500


class _Part(NamedTuple):
    """Some steps of one episode, by array name, ready to be written."""

    episode: int
    start: int
    arrays: dict[str, Array | list[bytearray]]


def write_file(dataset: Dataset, target: PathLike, compression: str) -> None:
    members, names = members_of(dataset), _demo_names(dataset)
    columns, lost_columns = demo_values(dataset)
    with atomic_file(target, dataset.inputs) as path, hdf5_output(path, compression) as out:
        storages = {member: Storage(member.field, compression) for member in members}
        _write_demos(out, dataset, names, storages, columns)
        write_metadata(out, dataset)
        for name, mask in sorted(dataset.episode_masks.items()):
            # robomimic decodes these, so they must come back as bytes.
            out.write_array(f"mask/{name}", np.array(names, "S")[mask])
    _report(dataset, members, lost_columns)


def _demo_names(dataset: Dataset) -> list[str]:
    """A whole file keeps its names. Any other dataset is numbered from 0."""
    native = native_details(dataset) or {}
    if native.get("demos") == dataset.episodes and DEMO_NAME in dataset.columns:
        names: list[str] = dataset.columns[DEMO_NAME].tolist()
        matches = (re.fullmatch(r"demo_([0-9]{1,18})", name) for name in names)
        numbers = [int(match[1]) for match in matches if match]
        if len(numbers) == len(names) and all(a < b for a, b in pairwise(numbers)):
            return names
    return [f"demo_{number}" for number in range(dataset.episodes)]


def _write_demos(
    out: Hdf5Writer,
    dataset: Dataset,
    names: Sequence[str],
    storages: Mapping[Member, Storage],
    columns: Mapping[str, str],
) -> None:
    data, offsets = out.file.create_group("data").id, dataset.offsets
    rows = max(1, PIECE_BYTES // sum(member.field.row_bytes for member in storages))
    cuts = np.union1d(np.arange(0, dataset.steps, rows), offsets[::_EPISODES_PER_PIECE])
    pieces = list(pairwise(np.union1d(cuts, dataset.steps).tolist()))
    for parts in runner.in_threads(partial(_prepare, offsets, storages), pieces, "Writing"):
        for episode, start, arrays in parts:
            if start == 0:
                demo, length = NewGroup(data, names[episode]), int(dataset.lengths[episode])
                for member, storage in storages.items():
                    for name in member.names:
                        demo.create(name, length + (name == member.whole), storage)
                demo.set_attribute("num_samples", length)
                _write_values(demo, dataset, episode, columns)
            for name, values in arrays.items():
                demo.write(name, start, values)
            out.check()


def _prepare(
    offsets: IndexArray, storages: Mapping[Member, Storage], piece: tuple[int, int]
) -> list[_Part]:
    """Read and compress each row once, though it is both an observation and a next one."""
    start, stop = piece
    spans = views.overlaps(offsets, start, stop)
    parts = [_Part(episode, low, {}) for episode, low, _ in spans]
    first, is_cut = spans[0][0], stop < offsets[spans[-1][0] + 1]
    ended = len(spans) - int(is_cut)
    for member, storage in storages.items():
        looks_ahead = bool(member.after or member.whole)
        block = member.field.read(start, stop + int(looks_ahead and is_cut))
        known, finals = np.zeros(ended, bool), block
        if looks_ahead and member.final and member.final.known[first : first + ended].any():
            known = member.final.known[first : first + ended]
            finals = member.final.values.read(first, first + ended)
        at = 0
        for index, (part, (_, low, high)) in enumerate(zip(parts, spans, strict=True)):
            steps, ends = high - low, index < ended
            values, at = block[at : at + steps + (not ends)], at + steps
            if looks_ahead and ends:
                last = finals[index : index + 1] if known[index] else values[-1:]
                values = np.concatenate([values, last])
            rows = storage.prepare(values)
            for name, chosen in (
                (member.before, slice(steps)),
                (member.after, slice(1, None)),
                (member.whole, slice(steps + ends)),
            ):
                if name:
                    part.arrays[name] = rows[chosen]
    return parts


def _write_values(
    demo: NewGroup, dataset: Dataset, episode: int, columns: Mapping[str, str]
) -> None:
    """Columns become attributes, but for those that came from a demo's arrays."""
    arrays = (native_details(dataset) or {}).get("value_arrays", ())
    for name, column in columns.items():
        if column in dataset.missing and dataset.missing[column][episode]:
            continue
        value: Any = stored_value(name, column, dataset.columns[column][episode])
        group, _, inner = name.rpartition("/")
        if name in arrays:
            demo.set_array(name, value)
        elif group == "datagen_info":
            demo.set_attribute(paths.unescape(inner), value, of=group)
        else:
            demo.set_attribute(paths.unescape(name), value)


def _report(dataset: Dataset, members: list[Member], lost_columns: list[str]) -> None:
    if any(member.after for member in members):
        exporting.report_padded(int((~dataset.has_final()).sum()))
    timeouts = dataset["timeouts"].take(dataset.last_rows)
    both = int((timeouts & dataset["terminals"].take(dataset.last_rows)).sum())
    if cut := int(timeouts.sum()) - both:
        log.info(
            f"robomimic has no timeouts: `dones` marks terminal states only, so it stays 0 at the "
            f"end of {counted(cut, 'episode')}."
        )
    carried = [member.final for member in members]
    others = (path for path in dataset.finals if paths.root_of(path) != "observations")
    exporting.report_lost(
        "robomimic",
        {
            "the episode columns": lost_columns,
            "the step masks": dataset.step_masks,
            "the last value of": (path for path in others if dataset.finals[path] not in carried),
            "the timeout of": [f"{counted(both, 'episode')} that also terminated"] if both else [],
        },
    )
    if absent := [name for name in ("actions", "rewards") if not dataset.paths(name)]:
        log.warning(
            f"There are no {' or '.join(absent)} to write. Leave them out of robomimic's "
            "dataset_keys, or it fills in zeros."
        )
