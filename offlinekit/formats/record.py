"""The record of an export: what its format cannot say, so that reading it gives the dataset back.

It has the manifest, each field's own name and meaning, the ends of episodes, the masks, the episode
columns, and final values that the format has no place for. A format's reader finds the rows as in
any file of its kind, and `read` then puts the rest back. `formats.seal` stores the record.
"""

import base64
import glob
import json
import zlib
from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, Setting, listing, log
from offlinekit.base.types import TEXT, Array, IndexArray, Json, PathLike
from offlinekit.dataset.dataset import Dataset, Final, Variable, origin_columns, variables_of
from offlinekit.dataset.manifest import Manifest, Source
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.take import part_of
from offlinekit.edits.edit import Unrecorded
from offlinekit.fields import paths, views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import Meaning
from offlinekit.formats import seal
from offlinekit.formats.format import Format, LeftOut, Probe, ReadOptions, Written

# A column up to this size is always recorded. A larger one only if the format cannot hold it.
_SMALL_BYTES = 64 << 10
# Nothing larger is recorded, but for what tells the episodes apart.
_LARGEST_BYTES = 16 << 20
# Opening an export checks this much of it against its digests. `verify_inputs` checks all of it.
_CHECKED_BYTES = 256 << 20
# Among a source's `details`: the format of the export through which it was last read.
READ_AS = "read_as"
_AS_METADATA = f"attrs/{seal.ATTRIBUTE}"
# Any other reading option asks for a reading of its own, and so sets the record aside.
_PLAIN_OPTIONS = [option.name for option in fields(ReadOptions)]


# Arrays as JSON


def packed(values: Array) -> Json:
    """Return an array as short JSON. A list of numbers would take megabytes for a large dataset."""
    values = np.asarray(values)
    if values.dtype.kind in "OU":
        dtype, content = "text", json.dumps(values.ravel().tolist(), default=_as_latin).encode()
    else:
        dtype, content = values.dtype.str, values.tobytes()
    data = base64.b64encode(zlib.compress(content, 1)).decode()
    return {"dtype": dtype, "shape": list(values.shape), "data": data}


def _as_latin(value: bytes) -> Json:
    return {"bytes": value.decode("latin-1")}


def _from_latin(value: Json) -> bytes:
    return str(value["bytes"]).encode("latin-1")


def unpacked(stored: Json) -> Array:
    data = base64.b64decode(stored["data"])
    content = zlib.decompressobj().decompress(data, limits.MAX_LOADED_BYTES)
    if stored["dtype"] == "text":
        values = np.array(json.loads(content, object_hook=_from_latin), TEXT)
    else:
        values = np.frombuffer(content, stored["dtype"]).copy()
    return values.reshape(stored["shape"])


def _size(values: Array) -> int:
    return sum(map(len, values.flat)) if values.dtype == TEXT else values.nbytes


def _all_packed(arrays: Mapping[str, Array]) -> Json:
    return {name: packed(values) for name, values in arrays.items()}


def _all_unpacked(stored: Json) -> dict[str, Array]:
    return {name: unpacked(values) for name, values in stored.items()}


# Writing


def of(dataset: Dataset, written: Written, lost: LeftOut, mask_arrays: Collection[str]) -> Json:
    """Return the record of a dataset that was written so.

    Args:
        lost: All that the format's own arrays lack.
        mask_arrays: The names of the arrays that were made of step masks.
    """
    if written.order is not None:
        dataset = part_of(dataset, written.order)
    essential = [*origin_columns(np.zeros(0)), "expert", "source_weight"]
    columns = _recorded(dataset.columns, lost.columns)
    columns |= {
        name: packed(dataset.columns[name]) for name in essential if name in dataset.columns
    }
    # Without these, self-loops and padding would be taken for data.
    marks = [path for path in dataset.fields if path == "absorbing" or path.startswith(paths.REAL)]
    unwritten = [path for path in marks if path not in written.paths.values()]
    return {
        "dataset": dataset.to_json(),
        "lengths": packed(dataset.lengths),
        "arrays": {
            stored: _entry(dataset, path, is_final_lost=path in lost.finals)
            for stored, path in written.paths.items()
        },
        "derived": list(written.derived),
        "mask_arrays": list(mask_arrays),
        "flags": {name: packed(views.true_rows(dataset[name])) for name in paths.FLAGS},
        "marks": {path: _packed_bits(dataset[path]) for path in unwritten},
        "columns": columns,
        "missing": _all_packed(dataset.missing),
        "episode_masks": _all_packed(dataset.episode_masks),
        "step_masks": {name: _packed_bits(mask) for name, mask in dataset.step_masks.items()},
        "metadata": _recorded(dataset.metadata, lost.metadata),
        "notes": written.notes,
    }


def _recorded(arrays: Mapping[str, Array], lost: Collection[str]) -> Json:
    """An array that is too large gets None, and is later taken from the format if that has it."""
    recorded = {}
    for name, values in arrays.items():
        most = _LARGEST_BYTES if name in lost else _SMALL_BYTES
        recorded[name] = packed(values) if _size(np.asarray(values)) <= most else None
    return recorded


def _entry(dataset: Dataset, path: str, *, is_final_lost: bool) -> Json:
    field = dataset[path]
    entry: Json = {"path": path, "row_shape": list(field.row_shape), "dtype": field.dtype.str}
    final = dataset.finals.get(path)
    if final is not None:
        entry["has_final"] = packed(final.known)
        is_small = dataset.episodes * field.row_bytes <= _LARGEST_BYTES
        if is_final_lost and is_small and field.kind != "image":
            entry["final"] = packed(final.values.read(0, dataset.episodes))
    return entry


def _packed_bits(mask: Field) -> Json:
    return packed(np.packbits(mask.read(0, len(mask)), axis=0))


def _unpacked_bits(stored: Json, steps: int) -> Field:
    return ArrayField(np.unpackbits(unpacked(stored), axis=0, count=steps).astype(bool))


# Reading


def without_itself(dataset: Dataset) -> Dataset:
    """An HDF5 export that is read as any other file would have its record among its metadata."""
    metadata = {key: each for key, each in dataset.metadata.items() if key != _AS_METADATA}
    return replace(dataset, metadata=metadata)


def applies(path: PathLike) -> bool:
    """Whether this is an export that is read as the dataset that it was made of."""
    found = seal.find(path)
    return found is not None and "arrays" in found.record and not found.resized()


def most_arrays(probe: Probe[Any]) -> int:
    """An export has arrays for next rows and metadata too, so it may pass the limit on inputs."""
    return limits.MAX_FIELDS * (100 if probe.record else 1)


def lengths_of(record: Json) -> IndexArray:
    return unpacked(record["lengths"])


def as_stored(probe: Probe[Any], variables: Mapping[str, Variable], **others: Any) -> Dataset:
    """Return the rows of an export as a dataset, for a reader that need not find its episodes.

    Args:
        variables: All that was found. The flags are the record's.
        others: More parts of the dataset, such as its `inputs`.
    """
    assert probe.record is not None
    lengths = lengths_of(probe.record)
    for path, variable in variables.items():
        if len(variable.rows) != lengths.sum():
            raise _damaged(
                probe.name,
                probe.format,
                f"{path} no longer has the {lengths.sum():,} rows that it had",
            )
    flags = variables_of(_flags(probe.record, int(lengths.sum())))
    columns = origin_columns(np.zeros(len(lengths)))
    manifest = Manifest((Source(probe.base_name, probe.format),))
    return Dataset(probe.name, {**variables, **flags}, lengths, columns, manifest, **others)


def read(
    format: Format, probe: Probe[Any], given: Collection[str], read_rows: Callable[..., Dataset]
) -> Dataset | None:
    """Open an export as the dataset that it was made of, with the fields that are asked for.

    Args:
        given: The names of the reading options that the user gave.
        read_rows: The format's reader, which takes a probe.

    Returns:
        None if it is to be read as any file of its format: if it has no record, if another tool has
        worked on it since, or if an option such as `map` asks for that.
    """
    if any(name not in _PLAIN_OPTIONS for name in given):
        return None
    found = seal.find(probe.path)
    if found is None or "arrays" not in found.record:
        return None
    record = found.record
    if not record["format"].startswith(format.name):  # As lerobot-v2 does with lerobot.
        return None
    if not _is_as_written(found, probe):
        return None

    options, whole = probe.options, _episodes(record, probe.name)
    count = whole.episodes
    if options.limit:
        count = int((Wholes(whole).of_episode < options.limit).sum())
    # Frames can be slow to open, so the reader is told which cameras are not wanted.
    cameras = [entry["path"] for entry in record["dataset"]["fields"] if entry["kind"] == "image"]
    unread = {}
    for stored, entry in record["arrays"].items():
        if entry["path"] in cameras and not options.wants(entry["path"]):
            unread[stored] = entry["path"]
    plain = copy(probe)
    plain.record = record
    plain.options = replace(
        options,
        keep=(),
        drop=[glob.escape(stored) for stored in unread],
        limit=count if count < whole.episodes else None,
    )
    rows = read_rows(plain)
    if not np.array_equal(rows.lengths[:count], whole.lengths[:count]) or (
        rows.episodes > whole.episodes
    ):
        _note_plain_reading(probe, ["its episodes"])
        return None

    dataset = _restored(rows, part_of(whole, np.arange(rows.episodes)), record)
    if found.size > _CHECKED_BYTES and not options.accept_edits:
        dataset = replace(
            dataset, inputs=(*dataset.inputs, _Unchecked(found.path, probe.name, format.name))
        )
    drop = [each for each in options.drop if not _matches_only(each, unread.values(), dataset)]
    return dataset.choosing(options.keep, drop) if options.keep or drop else dataset


class _Unchecked:
    """Among a dataset's inputs: an export that was too large to be checked whole when opened."""

    files: tuple[Path, ...] = ()
    stamp = ""

    def __init__(self, path: Path, name: str, format: str) -> None:
        self.path, self.name, self.format = path, name, format
        self.is_sound = False

    def close(self) -> None:
        """Nothing is opened."""


def verify_inputs(dataset: Dataset) -> None:
    """Check the rest of any large export that a dataset reads, before an output is made of it."""
    for source in dataset.inputs:
        if isinstance(source, _Unchecked) and not source.is_sound:
            faults = seal.faults(source.path)
            if faults:
                raise _damaged(source.name, source.format, listing(faults, 3))
            source.is_sound = True


def _matches_only(pattern: str, unread: Collection[str], dataset: Dataset) -> bool:
    """Whether all that a pattern covers was left unread."""
    if any(paths.matches(path, pattern) for path in dataset.fields):
        return False
    return any(paths.matches(path, pattern) for path in unread)


def _is_as_written(found: seal.Seal, probe: Probe[Any]) -> bool:
    """Tools that work on a dataset add files or change their sizes. Other changes may be damage."""
    changed = found.resized()
    if not changed:
        changed = found.altered(_CHECKED_BYTES)
        if changed and not (probe.options.accept_edits or found.added()):
            what = listing(changed, 3) if found.path.is_dir() else "it"
            raise _damaged(probe.name, probe.format, f"{what} has changed since it was exported")
    if changed:
        _note_plain_reading(probe, changed)
    return not changed


def _damaged(name: str, format: str, fault: str) -> DataError:
    # Without its record, a dice export has no episodes, and is only rows.
    plain = Setting("format", "arrays") if format == "dice" else Setting("accept_edits", True)
    return DataError(
        "{name}: {fault}. If it is damaged, copy or export it again. If it was edited on purpose, "
        "read it as it now is with {plain}.",
        name=name,
        fault=fault,
        plain=plain,
    )


def _note_plain_reading(probe: Probe[Any], changed: Collection[str]) -> None:
    log.info(
        f"{probe.name}: {listing(changed, 3)} changed after it was exported, so it is read as any "
        f"{probe.format} dataset is, without its record."
    )


def _flags(record: Json, steps: int) -> dict[str, Field]:
    return {name: views.flags_at(unpacked(rows), steps) for name, rows in record["flags"].items()}


def _episodes(record: Json, name: str) -> Dataset:
    """Return all that the record holds, as a dataset whose observations are only stand-ins."""
    lengths = lengths_of(record)
    steps = int(lengths.sum())
    stand_in = views.Constant((steps,), 0, np.uint8)
    step_masks = {mask: _unpacked_bits(bits, steps) for mask, bits in record["step_masks"].items()}
    return Dataset(
        name,
        variables_of({"observations": stand_in, **_flags(record, steps)}),
        lengths,
        {name: unpacked(column) for name, column in record["columns"].items() if column},
        Manifest.from_json(record["dataset"]),
        missing=_all_unpacked(record["missing"]),
        episode_masks=_all_unpacked(record["episode_masks"]),
        step_masks=step_masks,
    )


def _restored(rows: Dataset, episodes: Dataset, record: Json) -> Dataset:
    """Put together the rows that a reader found, and what the record says of their episodes."""
    variables, others = _variables(rows, record)
    variables |= {flag: episodes.variables[flag] for flag in paths.FLAGS}
    for path, bits in record["marks"].items():
        if path == "absorbing" or path.removeprefix(paths.REAL) in variables:
            variables[path] = Variable(_unpacked_bits(bits, rows.steps))
    # What was done to the dataset's fields says nothing of arrays that the export made of them.
    manifest = episodes.manifest.about(variables)
    manifest = manifest.with_edits(*(Unrecorded(path, "its export") for path in others))

    sources = [
        replace(s, details=s.details | {READ_AS: record["format"]}) for s in manifest.sources
    ]
    manifest = replace(manifest, sources=tuple(sources))

    columns = {}
    for name in record["columns"]:
        if name in episodes.columns:
            columns[name] = episodes.columns[name]
        elif name in rows.columns:
            columns[name] = rows.columns[name]
    metadata = {}
    for name, values in record["metadata"].items():
        if values or name in rows.metadata:
            metadata[name] = unpacked(values) if values else rows.metadata[name]
    return replace(
        episodes,
        variables=variables | others,
        columns=columns,
        missing={name: flags for name, flags in episodes.missing.items() if name in columns},
        manifest=manifest,
        metadata=metadata,
        inputs=rows.inputs,
    )


def _variables(rows: Dataset, record: Json) -> tuple[dict[str, Variable], dict[str, Variable]]:
    """Return the dataset's own fields under their own paths, and the other arrays as they are."""
    spaces = record["dataset"]["spaces"]
    meanings = {
        entry["path"]: Meaning.from_json(entry, spaces.get(entry["path"]))
        for entry in record["dataset"]["fields"]
    }
    own, stored_as, others = {}, {}, {}
    for stored, field in rows.fields.items():
        is_mask = stored.rpartition("/")[2] in record["mask_arrays"]
        if is_mask or stored in record["derived"] or stored in paths.FLAGS:
            continue
        entry = record["arrays"].get(stored)
        variable = Variable(field, rows.finals.get(stored))
        if entry and entry["path"] in own:
            continue  # `--field` wrote it a second time, under another name.
        if entry and _fits(field, entry):
            own[entry["path"]] = _as_it_was(variable, entry, meanings[entry["path"]], rows)
            stored_as[entry["path"]] = stored
        else:
            others[stored] = variable
    # `--field` may have put something else in a field's place, and that is what trainers get.
    for path in list(own):
        if any(paths.is_under(path, other) or paths.is_under(other, path) for other in others):
            others[stored_as[path]] = own.pop(path)
    order = [entry["path"] for entry in record["dataset"]["fields"]]
    return {path: own[path] for path in order if path in own}, others


def _fits(field: Field, entry: Json) -> bool:
    """Formats add and drop axes of one value. Rows of any other shape are not the field's own."""
    found, recorded = (
        [n for n in shape if n != 1] for shape in (field.row_shape, entry["row_shape"])
    )
    return found == recorded and (field.dtype == TEXT) == (np.dtype(entry["dtype"]) == TEXT)


def _as_it_was(found: Variable, entry: Json, meaning: Meaning, rows: Dataset) -> Variable:
    def restored(field: Field) -> Field:
        field = views.reshape_rows(field, tuple(entry["row_shape"]))
        if np.dtype(entry["dtype"]).kind in "biu":  # Floats may have lost digits on the way.
            field = views.cast(field, entry["dtype"])
        return views.with_description(field, meaning)

    field = restored(found.rows)
    if "has_final" not in entry:
        return Variable(field)
    known = unpacked(entry["has_final"])[: rows.episodes]
    if "final" in entry:
        values = ArrayField(unpacked(entry["final"])[: len(known)].astype(field.dtype))
        return Variable(field, Final(restored(values), known))
    if found.final is None:
        return Variable(field)
    return Variable(field, Final(restored(found.final.values), known & found.final.known))
