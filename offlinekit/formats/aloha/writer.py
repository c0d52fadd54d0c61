"""Writes `episode_0.hdf5`, `episode_1.hdf5` and so on, as ACT's loader expects them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError, Setting, listing, log
from offlinekit.base.types import Json, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths, views
from offlinekit.fields.field import ArrayField, Field, origins
from offlinekit.formats import export as exporting
from offlinekit.formats import seal
from offlinekit.formats.aloha.layout import (
    CAMERAS,
    JPEG_LENGTHS,
    QPOS,
    QVEL,
    TrueColours,
    path_of,
    swap_red_and_blue,
)
from offlinekit.formats.export import Part, write_parts
from offlinekit.formats.format import LeftOut, Written
from offlinekit.storage.hdf5.writer import hdf5_output
from offlinekit.storage.media.codecs import Codec
from offlinekit.storage.media.pictures import encode_jpeg, files_of
from offlinekit.storage.outputs import atomic_folder

_RESERVED = ("observations", "action", "reward", "terminal", "metadata", JPEG_LENGTHS)
_PART_BYTES = 64 << 20
# HDF5 holds an attribute of up to 64 KiB.
_LARGEST_ATTRIBUTE_BYTES = 60_000


def write(
    dataset: Dataset,
    target: PathLike,
    compression: str,
    carried: Mapping[str, str],
    jpeg_quality: int | None,
) -> Written:
    own = _own_arrays(dataset, carried, is_lossy=jpeg_quality is not None)
    arrays = exporting.with_moved(own, dataset, carried, reserved=[JPEG_LENGTHS])
    _require_writable(dataset, arrays, is_lossy=jpeg_quality is not None)
    columns, too_large = [], []
    for name in exporting.own_columns(dataset):
        if dataset.columns[name][:1].nbytes <= _LARGEST_ATTRIBUTE_BYTES:
            columns.append(name)
        else:
            too_large.append(name)
    steps = _PART_BYTES // sum(field.row_bytes for field in arrays.values())
    stand_ins = {}
    if QVEL not in arrays and QVEL not in carried:
        stand_ins[QVEL] = views.Constant(arrays[QPOS].shape, 0, np.float32)
        log.info(f"{QVEL} is all zeros. ACT's loader needs the array, but does not use it.")
    # Unless `sim` is set, ACT's loader takes actions a row early, to make up for ALOHA's own delay.
    is_sim = any(source.format != "aloha" for source in dataset.manifest.sources)
    with atomic_folder(target, dataset.inputs, "an ALOHA export", seal.is_unchanged) as folder:
        writer = _Writer(folder, arrays | stand_ins, columns, is_sim, compression, jpeg_quality)
        write_parts(dataset, writer, steps)
    lost_fields = exporting.unwritten(dataset, [*arrays.values(), *own.values()])
    return Written(
        exporting.paths_of(dataset, {path_of(name): field for name, field in arrays.items()}),
        derived=list(stand_ins),
        left_out=LeftOut(fields=lost_fields, columns=too_large),
    )


def _require_writable(dataset: Dataset, arrays: Mapping[str, Field], *, is_lossy: bool) -> None:
    for name in ("action", QPOS):
        if name not in arrays:
            raise DataError(
                "{where}: ALOHA's files need {name}. Say which field that is, with {field}. There "
                "are {known}.",
                where=dataset.name,
                name=name,
                field=Setting("field", {name: "FIELD"}),
                known=listing(dataset.fields),
            )
    for name in paths.under(arrays, CAMERAS):
        if is_lossy and not _is_camera(arrays[name]):
            raise DataError(
                "{where}: {quality} needs uint8 frames of shape (H, W, 3), which {name} is not. "
                "Leave it out with {field}",
                where=dataset.name,
                quality=Setting("jpeg_quality"),
                name=name,
                field=Setting("field", {name: ""}),
            )


def _is_camera(field: Field) -> bool:
    return field.kind == "image" and field.dtype == np.uint8 and field.row_shape[2:] == (3,)


def _positions(dataset: Dataset) -> str | None:
    """Return the observation that is written as qpos: one of a usual name, or the only vector."""
    observations = dataset.paths("observations")
    vectors = [p for p in observations if dataset[p].is_numeric and len(dataset[p].row_shape) == 1]
    for path in (QPOS, "observations/state"):
        if path in vectors:
            return path
    return vectors[0] if len(vectors) == 1 else None


def _observation_name(path: str, field: Field, *, is_lossy: bool) -> str:
    inner = path.removeprefix("observations").lstrip("/")
    # All that is under `images` would become JPEG, which depth and labels must not.
    if _is_camera(field) and not (is_lossy and Codec("jpeg").objection(path, field)):
        camera = inner.removeprefix("images/").replace("/", "_")
        return f"{CAMERAS}/{camera or 'top'}"
    if is_lossy:
        inner = inner.removeprefix("images/")
    return f"observations/{inner or 'state'}"


def _own_arrays(
    dataset: Dataset, carried: Mapping[str, str], *, is_lossy: bool
) -> dict[str, Field]:
    """Return the arrays of each file, unless `--field` says otherwise."""
    arrays, positions = exporting.robot_arrays(dataset, carried), _positions(dataset)
    for path in dataset.paths("observations"):
        field = dataset[path]
        name = QPOS if path == positions else _observation_name(path, field, is_lossy=is_lossy)
        while name in arrays:
            name += "_"
        arrays[name] = field
    for path in dataset.paths("infos"):
        name = path.removeprefix("infos/")
        is_taken = paths.root_of(name) in (*arrays, *_RESERVED)
        arrays[path if is_taken else name] = dataset[path]
    return arrays


@dataclass(frozen=True, eq=False)
class _Writer:
    """Writes the files of one part. It may run in another process."""

    folder: Path
    arrays: Mapping[str, Field]
    columns: list[str]
    is_sim: bool
    compression: str
    jpeg_quality: int | None

    def __call__(self, part: Part) -> None:
        for episode in range(part.dataset.episodes):
            arrays = self._arrays_of(part, episode)
            path = self.folder / f"episode_{part.first_episode + episode}.hdf5"
            with hdf5_output(path, self.compression) as out:
                out.write_fields(arrays)
                out.file.require_group(CAMERAS)
                out.file.attrs.update(self._attributes(part.dataset, episode, arrays))

    def _arrays_of(self, part: Part, episode: int) -> dict[str, Field]:
        where = slice(episode, episode + 1)
        first_row = part.first_row + part.dataset.first_rows[where]
        rows = views.Runs(first_row, part.dataset.lengths[where])
        arrays = {name: views.take(field, rows) for name, field in self.arrays.items()}
        cameras = {name: arrays[name] for name in paths.under(arrays, CAMERAS)}
        if self.jpeg_quality:
            files = {name: _encoded(each, self.jpeg_quality) for name, each in cameras.items()}
        else:
            files = {name: _recorded_files(each) for name, each in cameras.items()}
        # A file is compressed in all its cameras, or in none.
        if files and all(files.values()):
            arrays |= _padded(files)
        return arrays

    def _attributes(self, dataset: Dataset, episode: int, arrays: Mapping[str, Field]) -> Json:
        attributes: Json = {"sim": self.is_sim}
        for name in self.columns:
            is_missing = name in dataset.missing and dataset.missing[name][episode]
            if not is_missing:
                attributes[name.removeprefix("attrs/")] = dataset.columns[name][episode]
        if JPEG_LENGTHS in arrays or "compress" in attributes:
            attributes["compress"] = JPEG_LENGTHS in arrays
        return attributes


def _encoded(frames: Field, quality: int) -> list[bytes]:
    """ACT decodes with OpenCV and takes the result for RGB, so red and blue go in swapped."""
    files = []
    for block in frames.blocks():
        files += [encode_jpeg(frame, quality) for frame in swap_red_and_blue(block)]
    return files


def _recorded_files(frames: Field) -> list[bytes]:
    """Return the JPEG files that ALOHA recorded an episode's frames as, or none."""
    _, origin, rows = next(origins(frames, np.arange(len(frames))))
    if not isinstance(origin, TrueColours) or len(rows) < len(frames):
        return []
    return files_of(origin.below[0], rows, Codec("jpeg"))


def _padded(by_camera: Mapping[str, list[bytes]]) -> dict[str, Field]:
    """Return each camera's files as rows that are padded with zeros, and all their lengths."""
    files = dict(sorted(by_camera.items()))
    lengths = np.array([list(map(len, encoded)) for encoded in files.values()], np.float32)
    longest = int(lengths.max())
    arrays: dict[str, Field] = {JPEG_LENGTHS: ArrayField(lengths)}
    for name, encoded in files.items():
        padded = np.array(encoded, f"S{longest}").view(np.uint8)
        arrays[name] = ArrayField(padded.reshape(len(encoded), longest))
    return arrays
