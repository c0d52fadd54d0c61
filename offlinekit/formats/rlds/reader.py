"""Reads an RLDS folder: gives its features our names, and each record its arrays."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, listing, log, warn
from offlinekit.base.types import TEXT, Array, IndexArray, Json
from offlinekit.dataset.columns import column_path
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import held
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import Meaning
from offlinekit.formats import droid_meanings
from offlinekit.formats import record as export_record
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.names import renamed, with_own_names
from offlinekit.formats.assemble import Episode, Episodes, assemble
from offlinekit.formats.format import Probe
from offlinekit.formats.rlds import records
from offlinekit.formats.rlds.features import STEPS, Feature
from offlinekit.formats.rlds.folder import Folder, Shard
from offlinekit.formats.rlds.index import LANGUAGE_KEYS, Record, index_shard
from offlinekit.formats.rlds.layout import (
    DROID_KEY,
    FEATURES,
    INFO,
    METADATA,
    SOURCE_FEATURES,
    RldsOptions,
)
from offlinekit.storage.inputs import InputFile, reading
from offlinekit.storage.media.pictures import BYTES, PictureFrames, recognised
from offlinekit.storage.numpy.trees import path_of

_NAMES = {
    "observations": "observation",
    "actions": "action",
    "rewards": "reward",
    "terminals": "is_terminal",
}
# The record is the episode, and real datasets leave these unset.
_BOUNDARY_FLAGS = ("is_first", "is_last")
_READABLE = "only tensors, text and frames that have one shape are read"


class _Entry(NamedTuple):
    shard: Shard
    # None if the shard is missing.
    file: InputFile | None
    # Where the episode is, or else what is wrong with it.
    record: Record | str


def read(probe: Probe[RldsOptions]) -> Dataset:
    where, options = probe.name, probe.options
    records.crc_library()
    folder = Folder.at(probe.path)
    episodes = _Records(folder, options, probe.record)
    if episodes.left_out:
        log.info(f"{where}: left out {listing(episodes.left_out)}, as {_READABLE}.")
    described = (folder.path / name for name in (INFO, FEATURES, METADATA))
    inputs = tuple(InputFile(path) for path in described if path.is_file())
    fps = folder.notes.get("fps")
    source = Source(
        folder.name,
        "rlds",
        size=sum(file.size for file in inputs),
        fps=float(fps) if isinstance(fps, int | float) and fps > 0 else None,
        details={
            "last_row": episodes.last_row,
            "splits": list(dict.fromkeys(shard.split for shard in folder.shards)),
        },
    )
    dataset = assemble(episodes, source, options, inputs)
    is_stated = options.last_row or "last_row" in folder.notes
    if episodes.last_row == "step" and not is_stated:
        _refuse_if_last_rows_may_be_final(dataset, folder.name)

    if any(feature.key == DROID_KEY for feature in folder.features):
        dataset = _as_droid(dataset)

    splits = np.array([episodes.entries[i].shard.split for i in dataset.columns["source_episode"]])
    masks = {paths.escape(name): splits == name for name in dict.fromkeys(splits.tolist())}
    return replace(
        dataset, episode_masks=masks, metadata={SOURCE_FEATURES: held(json.dumps(folder.tree))}
    )


def _as_droid(dataset: Dataset) -> Dataset:
    """DROID's sets hold the arrays of its raw logs, and tell success only by each log's path."""
    described = {}
    for path, field in dataset.fields.items():
        raw_path = path.replace("infos/action_dict/", "actions/")
        meaning = droid_meanings.meaning_of(raw_path, field.row_shape)
        if meaning.forms and not meaning.misfit(field.row_shape, field.dtype):
            described[path] = views.with_description(field, meaning)
    columns = dict(dataset.columns)
    files = [str(file) for file in columns.get("attrs/file_path", ())]
    if files and all("/success/" in file or "/failure/" in file for file in files):
        columns.setdefault("success", np.array(["/success/" in file for file in files]))
    (source,) = dataset.manifest.sources
    source = replace(source, fps=source.fps or droid_meanings.CONTROL_RATE)
    manifest = replace(dataset.manifest, sources=(source,))
    return replace(dataset.with_rows(described), columns=columns, manifest=manifest)


def _refuse_if_last_rows_may_be_final(dataset: Dataset, name: str) -> None:
    """The files do not say what a last row is. It is a step, unless something speaks against it."""
    if _are_last_rows_empty(dataset):
        fact = "the last action and reward of every episode are zero"
    elif _does_discount_end_early(dataset):
        fact = "the discount is 0 on the row before each terminal last one"
    elif name.startswith("rlu_"):
        fact = "it is named as the sets of RL Unplugged are"
    else:
        return
    raise DoubtError(
        dataset.name,
        fact,
        Reading("last rows hold only the final observation, as RLDS specifies", last_row="final"),
        Reading("they are steps", last_row="step"),
    )


def _are_last_rows_empty(dataset: Dataset) -> bool:
    chosen = dataset.paths("actions") + dataset.paths("rewards")
    fields = [dataset[path] for path in chosen if dataset[path].is_numeric]

    def are_zero(rows: IndexArray) -> bool:
        return not any(np.nan_to_num(field.take(rows)).any() for field in fields)

    if not dataset.paths("actions"):
        return False
    # Looking at a few episodes first spares most datasets a pass over them all.
    return are_zero(dataset.last_rows[:4]) and are_zero(dataset.last_rows)


def _does_discount_end_early(dataset: Dataset) -> bool:
    """A discount of 0 belongs to the step that leads to a terminal state."""
    discount = dataset.fields.get("infos/discount")
    if discount is None or not discount.is_numeric:
        return False
    last = dataset.last_rows[dataset["terminals"].take(dataset.last_rows) & (dataset.lengths > 2)][
        :32
    ]
    return (
        len(last) > 0 and not discount.take(last - 1).any() and bool(discount.take(last - 2).all())
    )


def _indexed(
    folder: Path, features: list[Feature], task: tuple[Shard, int | None]
) -> list[Record | str]:
    shard, wanted = task
    if not (folder / shard.name).is_file():
        return [f"is missing, with its {shard.episodes:,} episodes. Download it."]
    return index_shard(features, InputFile(folder / shard.name), shard.episodes, wanted)


def _entries(
    folder: Folder, features: list[Feature], limit: int | None
) -> tuple[list[_Entry], list[str]]:
    """Check the shards that hold the first `limit` episodes. Returns their records, and names."""
    tasks, entries, names = list(folder.first_shards(limit)), [], []
    index = partial(_indexed, folder.path.absolute(), features)
    indexed = runner.anywhere(index, tasks, "Checking shards", holds_gil=True)
    for (shard, _), found in zip(tasks, indexed, strict=True):
        path = folder.path / shard.name
        file = InputFile(path) if path.is_file() else None
        for number, record in enumerate(found):
            entries.append(_Entry(shard, file, record))
            names.append(f"{shard.name}#{number}" if file else shard.name)
        if len(found) > max(1, shard.episodes):
            warn(
                "rlds-shard-length",
                f"{path} has {len(found):,} episodes; {INFO} says {shard.episodes:,}.",
            )
    return entries, names


def _last_row(folder: Folder, options: RldsOptions) -> str:
    is_tfds_d4rl = folder.name.startswith("d4rl_") and not folder.notes
    if is_tfds_d4rl and options.last_row != "step":
        return "d4rl"
    return str(options.last_row or folder.notes.get("last_row", "step"))


class _Records(Episodes):
    """The records of all shards.

    Attributes:
        last_row: `step`, `final`, or `d4rl`. TFDS's D4RL sets end some episodes in a dummy row,
            which has no action, and an observation from elsewhere in the file.
        language: The number of the feature that holds the instruction, if one does.
        numbers: The number of the feature that holds each of our fields.
        left_out: The keys of the extras that cannot be read.
        lengths: For an export of ours, the steps of each episode.
    """

    batch_size = 64

    def __init__(self, folder: Folder, options: RldsOptions, record: Json | None) -> None:
        features = folder.features
        self.lengths = export_record.lengths_of(record) if record else None
        self.entries, names = _entries(folder, features, options.limit)
        super().__init__(str(folder.path), names)
        self.features, self.last_row = features, _last_row(folder, options)

        readable = {each.key: number for number, each in enumerate(features) if each.is_readable}
        spoken = (readable[key] for key in LANGUAGE_KEYS if key in readable)
        self.language = next((number for number in spoken if features[number].dtype == TEXT), None)
        sound = (entry.record for entry in self.entries if isinstance(entry.record, Record))
        # An instruction that never changes within an episode needs only the episode column.
        needs_field = record or any(each.language_varies for each in sound)
        numbers = field_numbers(
            features, None if needs_field else self.language, options.map, self.where
        )
        self.numbers = {}
        for path, number in numbers.items():
            if features[number].is_readable or not path.startswith("infos/"):
                self.numbers[path] = number
        unread = [each for n, each in enumerate(features) if n not in self.numbers.values()]
        self.left_out = [each.key for each in unread if not each.is_readable]

        self.meanings = {}
        with reading(str(folder.path / METADATA)):
            for key, entry in folder.notes.get("fields", {}).items():
                self.meanings[key] = replace(Meaning.from_json(entry), kind=entry.get("kind"))

    def open(self, index: int) -> Episode:
        _, file, record = self.entries[index]
        if file is None or isinstance(record, str):
            raise DataError(f"{self.place(index)} {record}")
        return _Episode(self, file, record, index)

    def place(self, index: int) -> str:
        return f"{self.where}/{self.names[index]}"

    def files(self, index: int) -> Iterable[Path]:
        file = self.entries[index].file
        return file.files if file else ()

    def close(self) -> None:
        for file in {entry.file for entry in self.entries if entry.file}:
            file.close()


def field_numbers(
    features: list[Feature], left_out: int | None, given: Mapping[str, str], where: str
) -> dict[str, int]:
    """Return the number of the feature that holds each of our fields."""
    numbers = {}
    for number, feature in enumerate(features):
        if feature.is_per_step and number != left_out:
            numbers[path_of(feature.key.removeprefix(f"{STEPS}/"))] = number
    own = dict(_NAMES)
    if "reward" not in numbers or features[numbers["reward"]].shape not in ((), (1,)):
        del own["rewards"]

    result = {}
    for name, path in renamed(numbers, with_own_names(own, numbers, given), where).items():
        if path in _BOUNDARY_FLAGS:
            continue
        if path == "infos" or paths.root_of(path) not in (*_NAMES, "timeouts", "infos"):
            path = f"infos/{path}"
        if path in result:
            path += "_"
        result[path] = numbers[name]
    if not paths.under(result, "observations"):
        raise DataError(
            f"{where}: its {STEPS} have no observation, among {listing(numbers)}. Name one with "
            + Setting("map", {"observations": "NAME"})
            + "."
        )
    return result


class _Episode(Episode):
    def __init__(self, source: _Records, file: InputFile, record: Record, index: int) -> None:
        self.source, self.file, self.record = source, file, record
        self.index, self.where = index, source.place(index)
        self._arrays: dict[str, Field] = {}

    def length(self) -> int:
        return self.record.rows - self._has_dummy_row

    @cached_property
    def _has_dummy_row(self) -> bool:
        if self.record.rows == 0:
            return False
        if self.source.lengths is not None and self.index < len(self.source.lengths):
            return bool(self.record.rows > self.source.lengths[self.index])
        if self.source.last_row == "d4rl":
            return not self._rows_of(self.source.numbers["actions"])[-1].any()
        return self.source.last_row == "final"

    def paths(self) -> Iterable[str]:
        found = []
        for path, number in self.source.numbers.items():
            start, stop = self.record.spans[number]
            if start < stop or not self.source.features[number].is_readable:
                found.append(path)
        return found

    def array(self, path: str) -> Field:
        feature = self.source.features[self.source.numbers[path]]
        if not feature.is_readable:
            raise DataError(
                f"{self.where}: {feature.key} cannot be read, as {_READABLE}. To go on without it, "
                "use " + Setting("drop", path) + "."
            )
        if path not in self._arrays:
            field = self._rows_of(self.source.numbers[path])
            has_final = paths.root_of(path) == "observations" and self.source.last_row == "final"
            if self._has_dummy_row and path in paths.FLAGS:
                # A flag is set on the row of the state that the step led to.
                field = views.take(field, np.arange(1, len(field)))
            elif self._has_dummy_row and not has_final:
                field = views.first_rows(field, self.length())
            self._arrays[path] = field
        return self._arrays[path]

    def columns(self) -> dict[str, Array]:
        values = {}
        for number, feature in enumerate(self.source.features):
            stored = b"" if feature.is_per_step else self.stored(number)
            if stored:
                name = path_of(feature.key.removeprefix("episode_metadata/"))
                values[name] = feature.decode(stored, 1)
        if self.source.language is not None:
            texts = records.byte_strings(self.stored(self.source.language))
            if texts and texts[0]:
                values["language"] = np.array(texts[:1], TEXT)
        named = (column_path(name, held(column)) for name, column in values.items())
        return {path: column[0] for path, column in named}

    def stored(self, number: int, most: int | None = None) -> bytes:
        return self.record.stored(self.file, number, most)

    def _rows_of(self, number: int) -> Field:
        feature = self.source.features[number]
        where = f"{self.where}: {feature.key}"
        if feature.is_image and feature.is_ragged:  # A clip in each step.
            count, rows = feature.shape[0], np.arange(self.record.rows)
            frames = self._frames(number, replace(feature, shape=feature.shape[1:]), where, count)
            return views.Mapped(
                _as_clips, *(views.take(frames, rows * count + k) for k in range(count))
            )
        if feature.is_image:
            return self._frames(number, feature, where)
        values = feature.decode(self.stored(number), self.record.rows)
        found = recognised(values, where) if feature.encoding == "string" else None
        field = ArrayField(held(values)) if found is None else found
        meaning = self.source.meanings.get(feature.key)
        if meaning is None or meaning.misfit(field.row_shape, field.dtype):
            return field
        if meaning.kind == field.kind:
            meaning = replace(meaning, kind=field.description.kind)
        return views.with_description(field, meaning)

    def _frames(self, number: int, feature: Feature, where: str, per_step: int = 1) -> Field:
        files, shape = _Files(self.file, self.record, number, per_step), feature.shape
        if -1 in shape or len(shape) != 3:
            first = PictureFrames.like_first(files, where)
            if first is None:
                raise DataError(
                    f"{where} is neither JPEG nor PNG. Leave it out with " + Setting("drop") + "."
                )
            shape = (*first.row_shape, 1)[:3]
        head = self.stored(number, most=48)
        encoding = "png" if b"\x89PNG" in head[:12] else "jpeg"
        stored_channels = _png_channels(head) if encoding == "png" else None
        if feature.dtype == np.uint8 and shape[2] == 3 and stored_channels in (1, 2, 4):
            # TFDS stores a file as it was given, and decodes it to the declared channels.
            as_stored = (*shape[:2], stored_channels)
            return views.Mapped(
                _as_rgb,
                PictureFrames(files, "png", as_stored, feature.dtype, where),
                description=Meaning(kind="image"),
            )
        if feature.dtype != np.float32:
            return PictureFrames(files, encoding, shape, feature.dtype, where)
        # The four bytes of each float are stored as the channels of a PNG.
        packed = PictureFrames(files, encoding, (*shape[:2], 4), np.dtype(np.uint8), where)
        return views.Mapped(_as_floats, packed, description=Meaning(kind="image"))


def _png_channels(head: bytes) -> int | None:
    """Return the channels that the first file of a list states, unless it has a palette."""
    colour_type = head[head.index(b"\x89PNG") + 25 :][:1]
    return {b"\0": 1, b"\4": 2, b"\2": 3, b"\6": 4}.get(colour_type)


def _as_rgb(frames: Array) -> Array:
    """Leave out the alpha, and repeat grey."""
    return frames[..., :3] if frames.shape[-1] == 4 else frames[..., [0, 0, 0]]


def _as_clips(*frames: Array) -> Array:
    return np.stack(frames, axis=1)


def _as_floats(frames: Array) -> Array:
    return frames.view(np.float32)


class _Files(Field):
    """The image files of one camera in one episode. They are read together, when first wanted."""

    description = BYTES

    def __init__(self, file: InputFile, record: Record, number: int, per_step: int) -> None:
        self._read = partial(record.stored, file, number)
        self.shape, self.dtype = (record.rows * per_step,), TEXT

    @cached_property
    def _files(self) -> Array:
        return np.fromiter(records.byte_strings(self._read()), TEXT, len(self))

    def read(self, start: int, stop: int) -> Array:
        return self._files[start:stop]

    def take(self, rows: IndexArray) -> Array:
        return self._files[rows]
