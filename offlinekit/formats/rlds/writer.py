"""Writes an RLDS folder. Each shard is a part of one split, and is written by one worker."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError, Message, Setting, UsageError, listing, log
from offlinekit.base.types import TEXT, BoolArray, Json, PathLike
from offlinekit.dataset.dataset import Dataset, Variable
from offlinekit.dataset.take import part_of
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import default_kind
from offlinekit.formats import export as exporting
from offlinekit.formats.export import Part, write_parts
from offlinekit.formats.format import LeftOut
from offlinekit.formats.rlds import records
from offlinekit.formats.rlds.features import STEPS, Feature, tree_of
from offlinekit.formats.rlds.folder import OUR_KEY, TEMPLATE, shard_name
from offlinekit.formats.rlds.layout import FEATURES, INFO, METADATA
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

# A field, and the start and stop of some of its rows.
_Stretch = tuple[Field, int, int]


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
) -> LeftOut:
    records.crc_library()
    codec = Codec.parse(image_codec or "copy")
    if codec.name not in ("copy", "jpeg", "png"):
        raise UsageError(
            "RLDS holds frames as JPEG or PNG. Use {jpeg} or {png}.",
            jpeg=Setting("image_codec", "jpeg"),
            png=Setting("image_codec", "png"),
        )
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
            described.append(_split_entry(split, counts))
        version = place.name if is_version else _VERSION
        files = {
            INFO: {"name": name, "version": version, "fileFormat": "tfrecord", "splits": described},
            FEATURES: tree_of(plan.features.values()),
            METADATA: {OUR_KEY: _notes(stored, plan)},
        }
        for file_name, content in files.items():
            (folder / file_name).write_text(json.dumps(content, indent=2), "ascii")
    _note_limits(stored, plan)
    return LeftOut(
        finals=[] if final_row else list(dataset.finals),
        episode_masks=[mask for mask in dataset.episode_masks if mask not in _SPLITS],
    )


def _split_entry(name: str, shards: list[tuple[int, int]]) -> Json:
    """Return what `dataset_info.json` says of a split, given each shard's episodes and bytes."""
    return {
        "name": name,
        "filepathTemplate": TEMPLATE,
        "shardLengths": [str(episodes) for episodes, _ in shards],
        "numBytes": str(sum(size for _, size in shards)),
    }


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
    chosen = exporting.carried_fields(dataset, carried, _FLAGS)
    steps = exporting.with_carried(_own_steps(dataset), carried, chosen, dataset.name)
    if not paths.under(steps, "observation"):
        raise DataError(
            f"{dataset.name}: " + Setting("field") + " leaves no observation. Keep at least one."
        )

    finals = {id(dataset[path]): final for path, final in dataset.finals.items()}
    variables = {flag: dataset.variables[flag] for flag in paths.FLAGS}
    for key, field in sorted(steps.items()):
        final = finals.get(id(field)) if paths.root_of(key) == "observation" else None
        variables[f"observations/{key}"] = Variable(field, final)
    return replace(dataset, variables=variables, step_masks={})


def _own_steps(dataset: Dataset) -> dict[str, Field]:
    """Return the keys of a step, unless `--field` says otherwise."""
    steps = {}
    for path, field in dataset.fields.items():
        if path not in paths.FLAGS:
            steps[_step_key(path)] = field
    if not paths.under(steps, "discount"):
        goes_on = views.Mapped(np.logical_not, dataset["terminals"])
        steps["discount"] = views.cast(goes_on, np.float32)
    spoken = next((name for name in ("language", "task") if name in dataset.columns), None)
    if spoken and not paths.under(steps, "language_instruction"):
        steps["language_instruction"] = views.per_step(dataset.columns[spoken], dataset.offsets)
    return steps


def _step_key(path: str) -> str:
    root, slash, rest = path.partition("/")
    if root in _NAMES:
        return _NAMES[root] + slash + rest
    is_taken = paths.root_of(rest) in (*_NAMES.values(), *_FLAGS, "")
    return rest if root == "infos" and not is_taken else path


def _picture_codec(path: str, field: Field, asked: Codec) -> Codec | None:
    """Return how a field is stored as pictures, or None if it is to be plain numbers."""
    if field.kind != "image":
        return None
    if asked.name == "copy":
        asked = Codec("jpeg" if field.encoding == "jpeg" else "png")
    for codec in (asked, Codec("png")):
        # Frames that are copied lose nothing, whatever their name says that they are.
        if codec.copies(field) or not codec.objection(path, field):
            return codec
    return None


def _plan(stored: Dataset, name: str, asked: Codec, final_row: bool) -> _Plan:
    features, codecs = {}, {}
    for path in stored.paths("observations"):
        field, key = stored[path], f"{STEPS}/{path.removeprefix('observations/')}"
        codec = _picture_codec(path, field, asked)
        if codec:
            codecs[path] = codec
            features[path] = Feature(key, (*field.row_shape, 1)[:3], field.dtype, codec.name)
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
                    "2 GiB, which one RLDS record cannot hold. Use "
                    + Setting("image_codec", "jpeg")
                    + ", or smaller frames."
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
            encoded[feature.key] = _encoded(feature, plan.codecs.get(name), stretches)
    return encoded


def _encoded(feature: Feature, codec: Codec | None, stretches: list[_Stretch]) -> bytes:
    if codec is None:
        parts = [field.read(start, stop) for field, start, stop in stretches]
        return feature.encode(np.concatenate(parts))
    files = []
    for field, start, stop in stretches:
        # Frames that must be encoded are decoded a block at a time, as an episode's may not fit.
        step = stop - start if codec.copies(field) else field.block_rows
        for first in range(start, stop, step):
            files += pictures.files_of(field, np.arange(first, min(first + step, stop)), codec)
    return records.bytes_feature(files)


def _final_row(dataset: Dataset, path: str, episode: int) -> _Stretch:
    """Return where a field's extra row is: its final value, zeros, or its last row again."""
    field, stop = dataset[path], int(dataset.offsets[episode + 1])
    if path in dataset.finals and dataset.finals[path].known[episode]:
        return dataset.finals[path].values, episode, episode + 1
    is_observed = paths.is_under(path, "observations/observation")
    if is_observed or field.kind == "image" or not field.is_numeric:
        return field, stop - 1, stop
    return views.Constant((1, *field.row_shape), 0, field.dtype), 0, 1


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


def _note_limits(stored: Dataset, plan: _Plan) -> None:
    has_final = stored.has_final(stored.paths("observations/observation"))
    if plan.final_row:
        exporting.report_padded(int((~has_final).sum()))
    elif has_final.any():
        log.info("To keep the final observations, add " + Setting("final_row", True) + ".")
    raw = [f.key for f in plan.features.values() if f.is_per_step and f.dtype == np.float64]
    if raw:
        log.info(
            Message(
                "Kept {keys} as exact float64, which TFDS decodes but the loaders of OpenVLA and "
                "Octo do not. For those, make them float32 first, with {cast}.",
                keys=listing(raw),
                cast=Setting("cast", stage="edit"),
            )
        )
