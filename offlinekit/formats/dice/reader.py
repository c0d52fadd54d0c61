"""Reads a dice export back as a dataset, with each self-loop at the end of its episode again."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import Array, Json
from offlinekit.dataset.dataset import Dataset, Final, origin_columns, variables_of
from offlinekit.dataset.manifest import Manifest
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import Meaning, default_kind
from offlinekit.formats.canonical.upgrade import upgraded
from offlinekit.formats.dice import manifest
from offlinekit.formats.format import Probe
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.inputs import InputFile, parse_json
from offlinekit.storage.numpy.files import open_arrays

_AS_ARRAYS = Setting("format", "arrays")


def read(probe: Probe) -> Dataset:
    stored = _stored_manifest(probe)
    file, arrays = _open(probe)
    episodes = {name: manifest.unpacked(text) for name, text in stored["episodes"].items()}
    steps, loops = episodes["steps"], episodes["loop"].astype(bool)
    transitions, total = int(steps.sum()), int(steps.sum() + loops.sum())
    for name in ("next_observations", *(entry["array"] for entry in stored["fields"])):
        if name not in arrays or len(arrays[name]) != total or (steps + loops).min() < 1:
            raise DataError(
                f"{probe.name}: {name} no longer has the {total:,} rows that were exported. "
                "Export it again, or read its rows as they are: " + _AS_ARRAYS + "."
            )

    # Each episode's transitions, and then its self-loop, from among those at the end of the file.
    starts = np.stack([views.offsets_of(steps)[:-1], transitions + loops.cumsum() - 1], axis=1)
    rows = views.Runs(starts.ravel(), np.stack([steps, loops], axis=1).ravel())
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
    text = manifest.stored_text(probe)
    if text is None:
        raise DataError(
            f"{probe.name}: this is no dice export with a manifest. Export it again, or read its "
            "rows as they are: " + _AS_ARRAYS + "."
        )
    stored: Json = parse_json(text, f"{probe.name}: manifest")
    if stored["format_version"] > manifest.FORMAT_VERSION:
        raise DataError(
            f"{probe.name}: its manifest is of version {stored['format_version']}, and this "
            f"offlinekit reads up to {manifest.FORMAT_VERSION}. Upgrade offlinekit to read it."
        )
    if not stored["is_whole"]:
        raise DataError(
            "{name}: {field} replaced or left out its observations, next observations or "
            "terminals, so its episodes cannot be rebuilt. Use the dataset that was exported.",
            name=probe.name,
            field=Setting("field"),
        )
    return stored


def _open(probe: Probe) -> tuple[InputFile, dict[str, Field]]:
    root = probe.hdf5
    if root is not None:
        leaves = root.leaves().items()
        return root.file, {path: field_of(leaf) for path, leaf in leaves if leaf.shape}
    file = InputFile(probe.path, probe.name)
    return file, {name: each for name, each in open_arrays(file).items() if isinstance(each, Field)}


def _restored(field: Field, entry: Json, space: Json | None) -> Field:
    """Whole numbers and flags were written as float32, which held them exactly."""
    dtype = np.dtype(entry["dtype"])
    field = field if dtype.kind == "f" else views.cast(field, dtype)
    if entry["kind"] in (None, default_kind(field.row_shape, field.dtype)):
        entry = entry | {"kind_is_stated": False}
    description = Meaning.from_json(entry, space)
    return views.with_description(field, replace(description, extra={}))


def _final(packed: Json, field: Field) -> Final:
    known = manifest.unpacked(packed["known"]) > 0
    values = manifest.unpacked(packed["values"]).astype(np.int32).view(np.float32)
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
