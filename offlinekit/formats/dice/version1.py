"""Reads the dice exports of offlinekit 0.1.0, which have a manifest in place of a record.

In HDF5 it is the root attribute `manifest`. In an `.npz` it is stored in the archive but left out
of its list of members, and the archive's comment says where it lies.
"""

import base64
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import Array, IndexArray, Json
from offlinekit.dataset.dataset import Dataset, Final, origin_columns, variables_of
from offlinekit.dataset.manifest import Manifest
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import Meaning, default_kind
from offlinekit.formats.canonical.upgrade import upgraded
from offlinekit.formats.dice.reader import in_episodes, open_export
from offlinekit.formats.format import Probe
from offlinekit.storage.inputs import parse_json

_AS_ARRAYS = Setting("format", "arrays")
_COMMENT = re.compile(rb"offlinekit manifest: (\d{1,12}) bytes at (\d{1,18}), CRC (\d{1,10})")


def stored_text(probe: Probe) -> str | None:
    """Return an export's manifest, or None if it has none."""
    if probe.hdf5 is not None:
        text = str(probe.hdf5.attrs(lambda name: name == "manifest").get("manifest", ""))
        return text if '"format": "offlinekit-dice"' in text else None
    with zipfile.ZipFile(probe.path) as archive, open(probe.path, "rb") as file:
        place = _COMMENT.fullmatch(archive.comment)
        if not place:
            return None
        size, offset, checksum = map(int, place.groups())
        file.seek(offset)
        content = file.read(min(size, limits.MAX_LOADED_BYTES))
    # Another tool may have packed the archive again, and kept only the comment.
    return content.decode() if zlib.crc32(content) == checksum else None


def _unpacked(text: str) -> IndexArray:
    content = zlib.decompressobj().decompress(base64.b64decode(text), limits.MAX_LOADED_BYTES)
    return np.frombuffer(content, "<i8").astype(np.int64)


def read(probe: Probe) -> Dataset:
    stored = _stored_manifest(probe)
    file, arrays = open_export(probe)
    episodes = {name: _unpacked(text) for name, text in stored["episodes"].items()}
    steps, loops = episodes["steps"], episodes["loop"].astype(bool)
    total = int(steps.sum() + loops.sum())
    for name in ("next_observations", *(entry["array"] for entry in stored["fields"])):
        if name not in arrays or len(arrays[name]) != total or (steps + loops).min() < 1:
            raise DataError(
                f"{probe.name}: {name} no longer has the {total:,} rows that were exported. "
                "Export it again, or read its rows as they are: " + _AS_ARRAYS + "."
            )

    rows = in_episodes(steps, loops)
    last_rows = (steps + loops).cumsum() - 1
    forms = {entry["path"]: arrays[entry["array"]] for entry in stored["fields"]}
    record = upgraded(stored["dataset"] | {"fields": stored["fields"]}, forms)
    fields = {}
    for entry in record["fields"]:
        space = record.get("spaces", {}).get(entry["path"])
        fields[entry["path"]] = _restored(views.take(arrays[entry["array"]], rows), entry, space)
    fields["timeouts"] = views.flags_at(last_rows[episodes["timeout"] > 0], total)
    if stored["absorbing"]:
        fields["absorbing"] = views.flags_at(last_rows[loops], total)
    following = views.take(arrays["next_observations"], rows.at(last_rows))
    final = Final(views.cast(following, fields["observations"].dtype), episodes["has_final"] > 0)
    infos = {path: _final(each, fields[path]) for path, each in stored.get("finals", {}).items()}
    dataset = Dataset(
        probe.name,
        variables_of(fields, {"observations": final, **infos}),
        steps + loops,
        _columns(episodes),
        Manifest.from_json(record),
        inputs=(file,),
    )
    return dataset.with_fields(probe.options.choose(dataset.fields, probe.name))


def _stored_manifest(probe: Probe) -> Json:
    text = stored_text(probe)
    if text is None:
        raise DataError(
            f"{probe.name}: this is no dice export as it was written. Export it again, or read its "
            "rows as they are: " + _AS_ARRAYS + "."
        )
    stored: Json = parse_json(text, f"{probe.name}: manifest")
    if not stored["is_whole"]:
        raise DataError(
            "{name}: {field} replaced or left out its observations, next observations or "
            "terminals, so its episodes cannot be rebuilt. Use the dataset that was exported.",
            name=probe.name,
            field=Setting("field"),
        )
    return stored


def _restored(field: Field, entry: Json, space: Json | None) -> Field:
    """Whole numbers and flags were written as float32, which held them exactly."""
    dtype = np.dtype(entry["dtype"])
    field = field if dtype.kind == "f" else views.cast(field, dtype)
    if entry["kind"] in (None, default_kind(field.row_shape, field.dtype)):
        entry = entry | {"kind_is_stated": False}
    description = Meaning.from_json(entry, space)
    return views.with_description(field, replace(description, extra={}))


def _final(packed: Json, field: Field) -> Final:
    known = _unpacked(packed["known"]) > 0
    values = _unpacked(packed["values"]).astype(np.int32).view(np.float32)
    return Final(
        ArrayField(values.reshape(len(known), *field.row_shape).astype(field.dtype)), known
    )


def _columns(episodes: Mapping[str, Array]) -> dict[str, Array]:
    dtypes = {name: column.dtype for name, column in origin_columns(np.zeros(0)).items()}
    dtypes |= {"expert": np.dtype(bool)}
    columns = {
        name: episodes[name].astype(dtype) for name, dtype in dtypes.items() if name in episodes
    }
    if "source_weight" in episodes:
        # Only whole numbers are packed, so these are the bits of the floats.
        columns["source_weight"] = episodes["source_weight"].view(np.float64)
    return columns
