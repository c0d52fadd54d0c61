"""Writes an RLDS folder. Each shard is a part of one split, and is written by one worker."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError, Message, Setting, UsageError, listing, log
from offlinekit.base.types import TEXT, BoolArray, IndexArray, Json, PathLike
from offlinekit.dataset import splits as sides
from offlinekit.dataset.dataset import Dataset, Variable
from offlinekit.dataset.join import source_metadata
from offlinekit.dataset.reduce import terminated
from offlinekit.dataset.take import part_of
from offlinekit.fields import paths, views
from offlinekit.fields.field import BLOCK_BYTES, Field
from offlinekit.fields.meaning import RECORDED
from offlinekit.formats import export as exporting
from offlinekit.formats import seal
from offlinekit.formats.export import Part, write_parts
from offlinekit.formats.format import LeftOut, Written
from offlinekit.formats.rlds import records
from offlinekit.formats.rlds.features import STEPS, Feature, features_in, tree_of
from offlinekit.formats.rlds.folder import OUR_KEY, TEMPLATE, shard_name
from offlinekit.formats.rlds.index import LANGUAGE_KEYS
from offlinekit.formats.rlds.layout import DROID_KEY, FEATURES, INFO, METADATA, SOURCE_FEATURES
from offlinekit.formats.rlds.reader import field_numbers
from offlinekit.storage.media import pictures
from offlinekit.storage.media.codecs import Codec
from offlinekit.storage.numpy.trees import path_of
from offlinekit.storage.outputs import atomic_folder

_VERSION = "1.0.0"
_NAMES = {"observations": "observation", "actions": "action", "rewards": "reward"}
_FLAGS = ("is_first", "is_last", "is_terminal")
# OpenVLA and Octo look for `val`, so a mask of one of these names becomes that.
_LIKE_VAL = ("valid", "validation")
# Of decoded rows. Frames take about a tenth of that, so most shards are smaller.
_SHARD_BYTES = 256 << 20
_MOST_SHARDS = 2048


@dataclass(frozen=True)
class _Native:
    """What sources in RLDS said of themselves, so that an export changes nothing else.

    Attributes:
        language: The key of the instruction.
        features: By key.
    """

    language: str | None
    features: Mapping[str, Feature]
    splits: Sequence[str]

    @classmethod
    def of(cls, dataset: Dataset) -> "_Native":
        sources = dataset.manifest.sources
        tree = source_metadata(dataset, 0).get(SOURCE_FEATURES)
        if tree is None or any(source.format != "rlds" for source in sources):
            return cls(None, {}, ())
        features = {each.key: each for each in features_in(json.loads(str(tree)))}
        return cls(
            next((key for key in LANGUAGE_KEYS if key in features), None),
            features,
            sources[0].details.get("splits", ()),
        )

    def column_key(self, column: str) -> str | None:
        for key, feature in self.features.items():
            name = path_of(key.removeprefix("episode_metadata/"))
            if not feature.is_per_step and name == column.removeprefix("attrs/"):
                return key
        return None

    def only_implies(self, column: str) -> bool:
        """DROID states success by the path of each episode, which is written back."""
        return column == "success" and DROID_KEY in self.features and not self.column_key(column)

    def in_place_of(self, ours: Feature, *, is_changed: bool) -> Feature:
        """Return the source's own feature, with its class and its notes, if that holds the same."""
        theirs = self.features.get(ours.key)
        if theirs is None or theirs.node is None or not theirs.is_readable:
            return ours
        if (theirs.shape, theirs.dtype, theirs.is_image) != (ours.shape, ours.dtype, ours.is_image):
            return ours
        # A list of floats rounds to float32, which does no harm to what was read from one.
        if is_changed and theirs.dtype == np.float64:
            return ours
        if ours.is_image:
            stated = theirs.node["image"].get("encodingFormat")
            return replace(ours, node=theirs.node) if stated in (None, ours.encoding) else ours
        return theirs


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
    final_row: bool | None,
) -> Written:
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
    native = _Native.of(dataset)
    if final_row is None:
        conventions = {source.details.get("last_row") for source in dataset.manifest.sources}
        final_row = bool(native.features) and conventions == {"final"}
    own = _own_steps(dataset, native)
    stored = _as_stored(dataset, own, carried)
    plan = _plan(stored, name, codec, final_row, native)
    splits = _splits(dataset, native)
    row_bytes = sum(field.row_bytes for field in stored.fields.values())
    steps = max(_SHARD_BYTES // row_bytes, dataset.steps // _MOST_SHARDS)

    with atomic_folder(target, dataset.inputs, "an RLDS export", seal.is_unchanged) as root:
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
            METADATA: {OUR_KEY: _notes(stored, final_row)},
        }
        for file_name, content in files.items():
            (folder / file_name).write_text(json.dumps(content, indent=2), "ascii")
    _note_limits(stored, plan)
    order = np.concatenate([np.flatnonzero(is_in) for is_in in splits.values()])
    is_in_order = (np.diff(order) > 0).all()
    written = _as_read(dataset, stored, own, plan, splits)
    return written if is_in_order else replace(written, order=order)


def _as_read(
    dataset: Dataset,
    stored: Dataset,
    own: Mapping[str, Field],
    plan: _Plan,
    splits: Mapping[str, BoolArray],
) -> Written:
    """Return how the fields that reading will find stand to the dataset's."""
    features, names = list(plan.features.values()), list(plan.features)
    found = {}
    for path, number in field_numbers(features, None, {}, dataset.name).items():
        if names[number] not in _FLAGS:
            found[path] = stored[names[number]]
    fields = exporting.paths_of(dataset, found)
    held_finals = [
        path for read, path in fields.items() if plan.final_row and not read.startswith("infos/")
    ]
    masks = dataset.episode_masks
    as_splits = [name for name in masks if _is_among(masks[name], splits.values())]
    left_out = LeftOut(
        finals=[path for path in dataset.finals if path not in held_finals],
        episode_masks=[name for name in masks if name not in as_splits],
        metadata=[key for key in dataset.metadata if not key.endswith(SOURCE_FEATURES)],
    )
    derived = [
        path for path, field in found.items() if path not in fields and field in own.values()
    ]
    return Written(fields, derived, left_out)


def _is_among(mask: BoolArray, masks: Iterable[BoolArray]) -> bool:
    return any(np.array_equal(mask, each) for each in masks)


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


def _as_stored(dataset: Dataset, own: Mapping[str, Field], carried: Mapping[str, str]) -> Dataset:
    """Return the dataset with just what is written, so that parts of it can be taken.

    Each key of a step is a field under `observations/`, whatever it holds. `terminals` stays.
    """
    chosen = exporting.carried_fields(dataset, carried, _FLAGS)
    steps = exporting.with_carried(own, carried, chosen, dataset.name)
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


def _own_steps(dataset: Dataset, native: _Native) -> dict[str, Field]:
    """Return the keys of a step, unless `--field` says otherwise."""
    steps = {}
    for path, field in dataset.fields.items():
        if path not in paths.FLAGS:
            steps[_step_key(path)] = field
    if not native.features and not paths.under(steps, "discount"):
        goes_on = views.Mapped(np.logical_not, dataset["terminals"])
        steps["discount"] = views.cast(goes_on, np.float32)

    key = (native.language or "language_instruction").removeprefix(f"{STEPS}/")
    if paths.under(steps, key) or paths.clash([*steps, key]):
        return steps
    by_step = steps.get("language")
    if by_step is not None and by_step.kind == "text":  # As LeRobot's are, where they change.
        steps[key] = steps.pop("language")
    elif "language" in dataset.columns or "task" in dataset.columns:
        texts = dataset.columns.get("language", dataset.columns.get("task"))
        steps[key] = views.per_step(np.asarray(texts), dataset.offsets)
    elif native.language or not native.features:  # OpenVLA's loader needs the key.
        steps[key] = views.Constant((dataset.steps,), "", TEXT)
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


def _plan(stored: Dataset, name: str, asked: Codec, final_row: bool, native: _Native) -> _Plan:
    features, codecs = {}, {}
    for path in stored.paths("observations"):
        field, key = stored[path], f"{STEPS}/{path.removeprefix('observations/')}"
        codec = _picture_codec(path, field, asked)
        if codec:
            codecs[path] = codec
            features[path] = Feature(key, (*field.row_shape, 1)[:3], field.dtype, codec.name)
        else:
            features[path] = Feature.for_values(key, field.row_shape, field.dtype, field.kind)
        is_changed = field.description.origin != RECORDED
        features[path] = native.in_place_of(features[path], is_changed=is_changed)
    for flag in _FLAGS:
        ours = Feature(f"{STEPS}/{flag}", (), np.dtype(bool), "none")
        features[flag] = native.in_place_of(ours, is_changed=False)
    for column in exporting.own_columns(stored):
        if column != "language" and not native.only_implies(column):
            values, short = stored.columns[column], column.removeprefix("attrs/")
            usual = f"episode_metadata/{column if short in stored.columns else short}"
            key = native.column_key(column) or usual
            kind = "text" if values.dtype == TEXT else "float"
            ours = Feature.for_values(key, values.shape[1:], values.dtype, kind)
            features[column] = native.in_place_of(ours, is_changed=True)
    return _Plan(name, features, codecs, final_row)


def _splits(dataset: Dataset, native: _Native) -> dict[str, BoolArray]:
    """Return each split's episodes. One that is in several masks goes to the first held-out one."""
    masks = dataset.episode_masks
    if sides.has_folds(dataset):  # One side was chosen, or all were.
        names = [name for name in sides.held_out_masks(dataset) if masks[name].all()][:1]
    else:
        names = [*sides.held_out_masks(dataset), *(name for name in native.splits if name in masks)]
    splits: dict[str, BoolArray] = {}
    left = np.ones(dataset.episodes, bool)
    for name in names:
        is_like_val = name in _LIKE_VAL and name not in native.splits
        split = re.sub(r"\W", "_", name, flags=re.ASCII)
        if is_like_val and "val" not in (*masks, *splits):
            split = "val"
        splits[split] = splits.get(split, False) | (masks[name] & left)
        left = left & ~masks[name]
    if sides.TRAIN not in splits:
        splits[sides.TRAIN] = left & masks.get(sides.TRAIN, True)
    splits["other"] = splits.get("other", False) | (left & ~splits[sides.TRAIN])
    # They come in the order of their first episodes, which keeps a source's own.
    used = [name for name in splits if splits[name].any()]
    return {name: splits[name] for name in sorted(used, key=lambda name: splits[name].argmax())}


def _write_shard(folder: Path, plan: _Plan, split: str, part: Part) -> tuple[int, int]:
    """Return the number of episodes, and the bytes of their Examples."""
    dataset, size = part.dataset, 0
    with open(folder / shard_name(plan.name, split, part.number, part.count), "wb") as file:
        for example, length in zip(_examples(dataset, plan), dataset.lengths, strict=True):
            if len(example) > records.MOST_RECORD_BYTES:
                raise DataError(
                    f"{dataset.name}: an episode of {length:,} steps takes over "
                    "2 GiB, which one RLDS record cannot hold. Use "
                    + Setting("image_codec", "jpeg")
                    + ", or smaller frames."
                )
            records.write_record(file, example)
            size += len(example)
    return dataset.episodes, size


def _examples(dataset: Dataset, plan: _Plan) -> Iterator[bytes]:
    """Yield each episode's Example. They are read and encoded a block of episodes at a time."""
    fields, offsets = _stored_rows(dataset, plan)
    keys = [feature.key for feature in plan.features.values()]
    kinds = [feature.list_kind for feature in plan.features.values()]
    rows = BLOCK_BYTES // sum(field.row_bytes for field in fields.values())
    for first, last in views.blocks_of_parts(offsets, rows):
        start, stop = int(offsets[first]), int(offsets[last])
        edges, lists = offsets[first : last + 1] - start, []
        for name, feature in plan.features.items():
            if not feature.is_per_step:
                values = dataset.columns[name][first:last]
                lists.append(feature.encode(values, np.arange(len(values) + 1)))
            elif name in plan.codecs:
                files = _files(fields[name], start, stop, plan.codecs[name])
                lists.append(records.byte_lists(files, edges))
            else:
                lists.append(feature.encode(fields[name].read(start, stop), edges))
        for contents in zip(*lists, strict=True):
            yield records.example_of(zip(keys, kinds, contents, strict=True))


def _files(frames: Field, start: int, stop: int, codec: Codec) -> list[bytes]:
    # Frames that must be encoded are decoded a block at a time, as an episode's may not fit.
    step = stop - start if codec.copies(frames) else frames.block_rows
    files = []
    for first in range(start, stop, step):
        files += pictures.files_of(frames, np.arange(first, min(first + step, stop)), codec)
    return files


def _stored_rows(dataset: Dataset, plan: _Plan) -> tuple[dict[str, Field], IndexArray]:
    """Return the fields and flags with any final rows put in, and where their episodes start."""
    # With no row added, the last step's own observation is the final one, and nothing is made up.
    is_longer = plan.final_row & (terminated(dataset) | _has_final(dataset))
    offsets = views.offsets_of(dataset.lengths + is_longer)
    terminals = views.true_rows(dataset["terminals"])
    if plan.final_row:
        # The flag then marks the state that the step led to.
        terminals = terminals + 1 + (offsets - dataset.offsets)[dataset.episode_of(terminals)]
    flagged = {"is_first": offsets[:-1], "is_last": offsets[1:] - 1, "is_terminal": terminals}
    fields = {name: views.flags_at(rows, int(offsets[-1])) for name, rows in flagged.items()}
    for path in dataset.paths("observations"):
        fields[path] = _with_final_rows(dataset, path, is_longer)
    return fields, offsets


def _with_final_rows(dataset: Dataset, path: str, is_longer: BoolArray) -> Field:
    """Give some episodes one more row of a field: its final value, zeros, or its last row again."""
    field = views.take(dataset[path], views.Runs.repeating_last(dataset.offsets, is_longer))
    last_rows = (dataset.lengths + is_longer).cumsum() - 1
    is_observed = paths.is_under(path, "observations/observation")
    if field.is_numeric and not (is_observed or field.kind == "image"):
        field = views.filled(field, last_rows[is_longer], 0)
    final = dataset.final(path)
    known = np.flatnonzero(is_longer & final.known)
    if len(known):
        field = views.Patched(field, last_rows[known], views.take(final.values, known))
    return field


def _has_final(stored: Dataset) -> BoolArray:
    """Per episode: whether the last successor is known. An instruction needs none."""
    observed = stored.paths("observations/observation")
    return stored.has_final(path for path in observed if stored[path].kind != "text")


def _notes(stored: Dataset, final_row: bool) -> Json:
    """Return what reading needs even if the folder is changed, and its record no longer holds."""
    rates = {source.fps for source in stored.manifest.sources}
    return {
        "last_row": "final" if final_row else "step",
        "fps": rates.pop() if len(rates) == 1 else None,
    }


def _note_limits(stored: Dataset, plan: _Plan) -> None:
    if not plan.final_row and _has_final(stored).any():
        log.info("To write the final observations, add " + Setting("final_row", True) + ".")
    raw = [
        f.key
        for f in plan.features.values()
        if f.is_per_step and f.dtype == np.float64 and f.encoding != "none"
    ]
    if raw:
        log.info(
            Message(
                "Kept {keys} as exact float64, which TFDS decodes but the loaders of OpenVLA and "
                "Octo do not. For those, make them float32 first, with {cast}.",
                keys=listing(raw),
                cast=Setting("cast", stage="edit"),
            )
        )
