"""Writes an RLDS folder. Each shard is a part of one split, and is written by one worker."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError, UsageError, listing, log
from offlinekit.base.types import TEXT, BoolArray, Json, PathLike
from offlinekit.dataset.dataset import Dataset, Variable
from offlinekit.dataset.take import part_of
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import default_kind
from offlinekit.formats import export as exporting
from offlinekit.formats.export import Part, write_parts
from offlinekit.formats.rlds import FEATURES, INFO, METADATA, records
from offlinekit.formats.rlds.features import STEPS, Feature, tree_of
from offlinekit.formats.rlds.folder import OUR_KEY, TEMPLATE, shard_name
from offlinekit.storage.media import pictures
from offlinekit.storage.media.codecs import Codec
from offlinekit.storage.outputs import atomic_folder

_VERSION = "1.0.0"
_NAMES = {"observations": "observation", "actions": "action", "rewards": "reward"}
_FLAGS = ("is_first", "is_last", "is_terminal")
# The masks that become splits. OpenVLA and Octo look for `val`.
_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
# Of decoded rows. Frames take about a tenth of that, so most shards are smaller.
_SHARD_BYTES = 256 << 20
_MOST_SHARDS = 2048


@dataclass(frozen=True)
class _Plan:
    """How every record is written.

    Attributes:
        features: By the path of the field or the name of the column in the dataset that is written.
        codecs: For those fields that are stored as pictures.
    """

    name: str
    features: Mapping[str, Feature]
    codecs: Mapping[str, Codec]
    final_row: bool


def write(
    dataset: Dataset,
    target: PathLike,
    carried: Mapping[str, str],
    image_codec: str | None,
    final_row: bool,
) -> None:
    records.crc_library()
    codec = Codec.parse(image_codec or "copy")
    if codec.name not in ("copy", "jpeg", "png"):
        raise UsageError("RLDS holds frames as JPEG or PNG. Use --image-codec jpeg or png.")
    place = Path(target).absolute()
    is_version = re.fullmatch(r"\d+\.\d+\.\d+", place.name) is not None
    name = _dataset_name(place.parent.name if is_version else place.name)
    stored = _as_stored(dataset, carried)
    plan = _plan(stored, name, codec, final_row)
    splits = _splits(dataset)
    row_bytes = sum(field.row_bytes for field in stored.fields.values())
    steps = max(_SHARD_BYTES // row_bytes, dataset.steps // _MOST_SHARDS)

    with atomic_folder(target, dataset.inputs, "an RLDS export", _is_export) as root:
        folder = root.absolute() if is_version else root.absolute() / _VERSION
        folder.mkdir(exist_ok=True)
        described = []
        for split, is_in in splits.items():
            episodes = part_of(stored, np.flatnonzero(is_in))
            counts = write_parts(episodes, partial(_write_shard, folder, plan, split), steps)
            described.append(
                {
                    "name": split,
                    "filepathTemplate": TEMPLATE,
                    "shardLengths": [str(count) for count, _ in counts],
                    "numBytes": str(sum(size for _, size in counts)),
                }
            )
        version = place.name if is_version else _VERSION
        files = {
            INFO: {"name": name, "version": version, "fileFormat": "tfrecord", "splits": described},
            FEATURES: tree_of(plan.features.values()),
            METADATA: {OUR_KEY: _notes(stored, plan)},
        }
        for file_name, content in files.items():
            (folder / file_name).write_text(json.dumps(content, indent=2), "ascii")
    _report(dataset, stored, plan)


def _dataset_name(folder_name: str) -> str:
    """TFDS takes lower case letters, digits and underscores, with a letter first."""
    name = re.sub(r"[^a-z0-9]+", "_", folder_name.lower()).strip("_")
    return name if name[:1].isalpha() else f"data_{name}".rstrip("_")


def _is_export(folder: Path) -> bool:
    visible = [path for path in folder.iterdir() if not path.name.startswith(".")]
    if [path.name for path in visible] == [_VERSION] and visible[0].is_dir():
        folder, visible = visible[0], list(visible[0].iterdir())
    is_ours = (folder / METADATA).is_file() and OUR_KEY.encode() in (folder / METADATA).read_bytes()
    return is_ours and all(
        path.name in (INFO, FEATURES, METADATA) or re.search(r"\.tfrecord-\d+-of-\d+$", path.name)
        for path in visible
    )


def _as_stored(dataset: Dataset, carried: Mapping[str, str]) -> Dataset:
    """Return the dataset with just what is written, so that parts of it can be taken.

    Each key of a step is a field under `observations/`, whatever it holds. `terminals` stays.
    """
    own: dict[str, Field] = {}
    for path, field in dataset.fields.items():
        root, _, rest = path.partition("/")
        if root in _NAMES:
            own[_NAMES[root] + path.removeprefix(root)] = field
        elif path not in paths.FLAGS:
            is_free = root == "infos" and paths.root_of(rest) not in (*_NAMES.values(), *_FLAGS, "")
            own[rest if is_free else path] = field
    if not paths.under(own, "discount"):
        own["discount"] = views.cast(views.Mapped(np.logical_not, dataset["terminals"]), np.float32)
    spoken = next((name for name in ("language", "task") if name in dataset.columns), None)
    if spoken and not paths.under(own, "language_instruction"):
        own["language_instruction"] = views.per_step(dataset.columns[spoken], dataset.offsets)
    chosen = exporting.carried_fields(dataset, carried, _FLAGS)
    steps = exporting.with_carried(own, carried, chosen, dataset.name)
    if not paths.under(steps, "observation"):
        raise DataError(f"{dataset.name}: --field leaves no observation. Keep at least one.")

    finals = {id(dataset[path]): final for path, final in dataset.finals.items()}
    variables = {flag: dataset.variables[flag] for flag in paths.FLAGS}
    for key, field in sorted(steps.items()):
        final = finals.get(id(field)) if paths.root_of(key) == "observation" else None
        variables[f"observations/{key}"] = Variable(field, final)
    return replace(dataset, variables=variables, step_masks={})


def _plan(stored: Dataset, name: str, codec: Codec, final_row: bool) -> _Plan:
    features, codecs = {}, {}
    for path in stored.paths("observations"):
        field, key = stored[path], f"{STEPS}/{path.removeprefix('observations/')}"
        asked = (
            codec if codec.name != "copy" else Codec("jpeg" if field.encoding == "jpeg" else "png")
        )
        # Frames that are copied lose nothing, whatever their name says that they are.
        fitting = (
            each
            for each in (asked, Codec("png"))
            if field.kind == "image" and (each.copies(field) or not each.objection(path, field))
        )
        if chosen := next(fitting, None):
            codecs[path] = chosen
            features[path] = Feature(key, (*field.row_shape, 1)[:3], field.dtype, chosen.name)
        else:
            features[path] = Feature.for_values(key, field.row_shape, field.dtype, field.kind)
    for flag in _FLAGS:
        features[flag] = Feature(f"{STEPS}/{flag}", (), np.dtype(bool), "none")
    for column in exporting.own_columns(stored):
        if column != "language":
            values, key = stored.columns[column], column.removeprefix("attrs/")
            key = f"episode_metadata/{column if key in stored.columns else key}"
            kind = "text" if values.dtype == TEXT else "float"
            features[column] = Feature.for_values(key, values.shape[1:], values.dtype, kind)
    return _Plan(name, features, codecs, final_row)


def _splits(dataset: Dataset) -> dict[str, BoolArray]:
    """Episodes that are in no split go into `train`, or into `other` if that is a mask."""
    splits: dict[str, BoolArray] = {}
    for mask, split in _SPLITS.items():
        if mask in dataset.episode_masks:
            splits[mask if split in splits else split] = dataset.episode_masks[mask]
    rest = ~np.any([np.zeros(dataset.episodes, bool), *splits.values()], axis=0)
    splits = {**splits, "other": rest} if "train" in splits else {"train": rest, **splits}
    return {name: is_in for name, is_in in splits.items() if is_in.any()}


def _write_shard(folder: Path, plan: _Plan, split: str, part: Part) -> tuple[int, int]:
    """Return the number of episodes, and the bytes of their Examples."""
    dataset, size = part.dataset, 0
    with open(folder / shard_name(plan.name, split, part.number, part.count), "wb") as file:
        for episode in range(dataset.episodes):
            example = records.example_of(_features_of(dataset, episode, plan))
            if len(example) > records.MOST_RECORD_BYTES:
                raise DataError(
                    f"{dataset.name}: an episode of {dataset.lengths[episode]:,} steps takes over "
                    "2 GiB, which one RLDS record cannot hold. Use --image-codec jpeg, or smaller "
                    "frames."
                )
            records.write_record(file, example)
            size += len(example)
    return dataset.episodes, size


def _features_of(dataset: Dataset, episode: int, plan: _Plan) -> dict[str, bytes]:
    start, stop = dataset.offsets[episode : episode + 2].tolist()
    rows = np.arange(stop - start + plan.final_row)
    terminals = dataset["terminals"].read(start, stop)
    flags = {
        "is_first": rows == 0,
        "is_last": rows == rows[-1],
        # With a final row, the flag marks the state that the step led to.
        "is_terminal": np.append(False, terminals) if plan.final_row else terminals,
    }
    encoded = {}
    for name, feature in plan.features.items():
        if not feature.is_per_step:
            encoded[feature.key] = feature.encode(dataset.columns[name][episode : episode + 1])
        elif name in flags:
            encoded[feature.key] = feature.encode(flags[name])
        else:
            stretches = [(dataset[name], start, stop)]
            if plan.final_row:
                stretches.append(_final_row(dataset, name, episode))
            if name in plan.codecs:
                files = (f for each in stretches for f in _pictures(plan.codecs[name], *each))
                encoded[feature.key] = records.bytes_feature(files)
            else:
                parts = [field.read(low, high) for field, low, high in stretches]
                encoded[feature.key] = feature.encode(np.concatenate(parts))
    return encoded


def _final_row(dataset: Dataset, path: str, episode: int) -> tuple[Field, int, int]:
    """Return where a field's extra row is: its final value, zeros, or its last row again."""
    field, stop = dataset[path], int(dataset.offsets[episode + 1])
    if path in dataset.finals and dataset.finals[path].known[episode]:
        return dataset.finals[path].values, episode, episode + 1
    is_observed = paths.is_under(path, "observations/observation")
    if is_observed or field.kind == "image" or not field.is_numeric:
        return field, stop - 1, stop
    return views.Constant((1, *field.row_shape), 0, field.dtype), 0, 1


def _pictures(codec: Codec, field: Field, start: int, stop: int) -> list[bytes]:
    """Frames that must be encoded are decoded a block at a time, as an episode's may not fit."""
    step = stop - start if codec.copies(field) else field.block_rows
    blocks = (np.arange(low, min(low + step, stop)) for low in range(start, stop, step))
    return [file for rows in blocks for file in pictures.files_of(field, rows, codec)]


def _notes(stored: Dataset, plan: _Plan) -> Json:
    rates = {source.fps for source in stored.manifest.sources}
    fields = {}
    for path in stored.paths("observations"):
        field = stored[path]
        has_other_kind = field.kind != default_kind(field.row_shape, field.dtype)
        if path not in plan.codecs and (field.description.to_json() or has_other_kind):
            fields[plan.features[path].key] = {"kind": field.kind, **field.description.to_json()}
    return {
        "last_row": "final" if plan.final_row else "step",
        "fps": rates.pop() if len(rates) == 1 else None,
        "fields": fields,
    }


def _report(dataset: Dataset, stored: Dataset, plan: _Plan) -> None:
    observed = stored.paths("observations/observation")
    known = stored.has_final(observed)
    if plan.final_row:
        exporting.report_padded(int((~known).sum()))
    elif known.any():
        log.info("Left out the final observations. To keep them, add --final-row.")
    last = dataset.last_rows
    both = dataset["terminals"].take(last) & dataset["timeouts"].take(last)
    exporting.report_lost(
        "rlds",
        {
            "masks": [*(m for m in dataset.episode_masks if m not in _SPLITS), *dataset.step_masks],
            "metadata": dataset.metadata,
            "the final values of": [p for p in dataset.finals if not p.startswith("observations")],
            "which episodes lack": [n for n, gaps in dataset.missing.items() if gaps.any()],
            "timeouts that are terminals too, as in episode": map(str, np.flatnonzero(both)[:1]),
        },
    )
    raw = [f.key for f in plan.features.values() if f.is_per_step and f.dtype == np.float64]
    if raw:
        log.info(
            f"Kept {listing(raw)} as exact float64, which TFDS decodes but the loaders of OpenVLA "
            "and Octo do not. For those, cast them to float32 with `edit` first."
        )
