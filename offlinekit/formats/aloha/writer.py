"""Writes `episode_0.hdf5`, `episode_1.hdf5` and so on, as ACT's loader expects them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError, listing, log
from offlinekit.base.types import Array, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths, views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.formats import export as exporting
from offlinekit.formats.aloha import CAMERAS, QPOS
from offlinekit.formats.aloha.reader import swap_red_and_blue
from offlinekit.formats.export import Part, write_parts
from offlinekit.storage.hdf5.writer import hdf5_output
from offlinekit.storage.inputs import read_text
from offlinekit.storage.media.codecs import Codec
from offlinekit.storage.media.pictures import encode_jpeg
from offlinekit.storage.outputs import atomic_folder

# This file shows an export from a recording, which must never be replaced. It lists the files.
_MARK = ".offlinekit-export"
_PART_BYTES = 64 << 20
# HDF5 holds an attribute of up to 64 KiB.
_LARGEST_ATTRIBUTE_BYTES = 60_000


def write(
    dataset: Dataset,
    target: PathLike,
    compression: str,
    carried: Mapping[str, str],
    jpeg_quality: int | None,
) -> None:
    own = _own_arrays(dataset, is_lossy=jpeg_quality is not None)
    arrays = exporting.with_moved(own, dataset, carried, reserved=["compress_len"])
    for name in ("action", QPOS):
        if name not in arrays:
            raise DataError(
                f"{dataset.name}: ALOHA's files need {name}. Say which field that is, with --field "
                f"{name}=FIELD. There are {listing(dataset.fields)}."
            )
    cameras = paths.under(arrays, CAMERAS)
    if jpeg_quality and (others := [name for name in cameras if not _is_camera(arrays[name])]):
        raise DataError(
            f"{dataset.name}: --jpeg-quality needs uint8 frames of shape (H, W, 3), which "
            f"{others[0]} is not. Leave it out with --field {others[0]}="
        )
    columns = [
        name
        for name in exporting.own_columns(dataset)
        if dataset.columns[name][:1].nbytes <= _LARGEST_ATTRIBUTE_BYTES
    ]
    steps = _PART_BYTES // sum(field.row_bytes for field in arrays.values())
    with atomic_folder(target, dataset.inputs, "an earlier ALOHA export", _is_export) as folder:
        (folder / _MARK).write_text("".join(f"episode_{n}.hdf5\n" for n in range(dataset.episodes)))
        write_parts(dataset, _Writer(folder, arrays, columns, compression, jpeg_quality), steps)
    exporting.report_unwritten("aloha", dataset, [*arrays.values(), *own.values()], columns)
    if "observations/qvel" not in arrays:
        log.warning(
            "ACT's loader opens observations/qvel, though it does not use it, and there is none. "
            "Name a stand-in with --field observations/qvel=FIELD."
        )


def _is_camera(field: Field) -> bool:
    return field.kind == "image" and field.dtype == np.uint8 and field.row_shape[2:] == (3,)


def _own_arrays(dataset: Dataset, *, is_lossy: bool) -> dict[str, Field]:
    """Return the arrays of each file, unless `--field` says otherwise."""
    arrays = exporting.robot_arrays(dataset)
    observations = dataset.paths("observations")
    vectors = [p for p in observations if dataset[p].is_numeric and len(dataset[p].row_shape) == 1]
    likely = (QPOS, "observations/state", *(vectors if len(vectors) == 1 else ()))
    positions = next((path for path in likely if path in vectors), None)
    for path in observations:
        field, inner = dataset[path], path.removeprefix("observations").lstrip("/")
        if path == positions:
            name = QPOS
        elif _is_camera(field) and not (is_lossy and Codec("jpeg").objection(path, field)):
            name = f"{CAMERAS}/{inner.removeprefix('images/').replace('/', '_') or 'top'}"
        else:
            # All that is under `images` would become JPEG, which depth and labels must not.
            name = (
                f"observations/{(inner.removeprefix('images/') if is_lossy else inner) or 'state'}"
            )
        while name in arrays:
            name += "_"
        arrays[name] = field
    for path in dataset.paths("infos"):
        name = path.removeprefix("infos/")
        is_taken = paths.root_of(name) in (*arrays, "observations", "compress_len")
        arrays[path if is_taken else name] = dataset[path]
    return arrays


@dataclass(frozen=True, eq=False)
class _Writer:
    """Writes the files of one part. It may run in another process."""

    folder: Path
    arrays: Mapping[str, Field]
    columns: list[str]
    compression: str
    jpeg_quality: int | None

    def __call__(self, part: Part) -> None:
        dataset = part.dataset
        for episode in range(dataset.episodes):
            where = slice(episode, episode + 1)
            rows = views.Runs(part.first_row + dataset.first_rows[where], dataset.lengths[where])
            arrays = {name: views.take(field, rows) for name, field in self.arrays.items()}
            if self.jpeg_quality and (cameras := paths.under(arrays, CAMERAS)):
                arrays |= _compressed({name: arrays[name] for name in cameras}, self.jpeg_quality)
            path = self.folder / f"episode_{part.first_episode + episode}.hdf5"
            with hdf5_output(path, self.compression) as out:
                out.write_fields(arrays)
                out.file.require_group(CAMERAS)
                out.file.attrs["sim"] = False
                for name in self.columns:
                    if not (name in dataset.missing and dataset.missing[name][episode]):
                        out.file.attrs[name.removeprefix("attrs/")] = dataset.columns[name][episode]
                if "compress_len" in arrays or "compress" in out.file.attrs:
                    out.file.attrs["compress"] = "compress_len" in arrays


def _compressed(cameras: Mapping[str, Field], quality: int) -> dict[str, Field]:
    """Return each frame as a JPEG that is padded with zeros, and the lengths of them all.

    ACT decodes them with OpenCV and takes the result for RGB, so red and blue go in swapped.
    """
    files = {
        name: [
            encode_jpeg(f, quality) for block in field.blocks() for f in swap_red_and_blue(block)
        ]
        for name, field in sorted(cameras.items())
    }
    lengths = np.array([[*map(len, each)] for each in files.values()], np.float32)
    longest = int(lengths.max())
    arrays: dict[str, Array] = {"compress_len": lengths}
    for name, each in files.items():
        arrays[name] = np.array(each, f"S{longest}").view(np.uint8).reshape(len(each), longest)
    return {name: ArrayField(values) for name, values in arrays.items()}


def _is_export(folder: Path) -> bool:
    """Whether a folder holds an earlier export and nothing else."""
    visible = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    return (folder / _MARK).is_file() and visible <= {*read_text(folder / _MARK).split()}
