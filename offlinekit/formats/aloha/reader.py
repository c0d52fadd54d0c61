"""Reads the files as home-made arrays, which they are but for their JPEG frames."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from offlinekit.base.messages import DataError, log
from offlinekit.base.types import Array
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats.aloha import CAMERAS, AlohaOptions
from offlinekit.formats.arrays.episodes import read_episodes
from offlinekit.formats.arrays.files import FileEpisodes, array_files, hdf5_tree
from offlinekit.formats.arrays.reader import read_tree
from offlinekit.formats.format import Probe
from offlinekit.storage.inputs import reading


def read(probe: Probe[AlohaOptions]) -> Dataset:
    name, options, source = probe.name, probe.options, Source(probe.base_name, "aloha")
    if not probe.path.is_dir():
        root = probe.require_hdf5()
        _report_colours(tree := hdf5_tree(root), options, name)
        source, tree = replace(source, size=root.file.size), _in_true_colours(tree, options)
        return read_tree(tree, name=name, source=source, options=options, inputs=(root.file,))

    # ACT leaves its statistics and checkpoints in the same folder.
    files = [p for p in array_files(probe.path.absolute()) if p.suffix.lower() in (".hdf5", ".h5")]
    if not files:
        raise DataError(f"{name}: it holds no episode_N.hdf5 files. Check the path.")
    episodes = _Recordings(name, files, options)
    dataset = read_episodes(episodes, source, options)
    with reading(name):
        _report_colours(episodes.stored(int(dataset.columns["source_episode"][0])), options, name)
    return dataset


class _Recordings(FileEpisodes):
    options: AlohaOptions

    def __init__(self, where: str, files: list[Path], options: AlohaOptions) -> None:
        super().__init__(where, {file.name: file for file in files}, options)

    def stored(self, index: int) -> Any:
        return super().tree(index)

    def tree(self, index: int) -> Any:
        return _in_true_colours(self.stored(index), self.options)


def _jpeg_cameras(tree: Mapping[str, Any]) -> dict[str, Field]:
    cameras = {path: tree[path] for path in paths.under(tree, CAMERAS)}
    return {
        path: frames
        for path, frames in cameras.items()
        if isinstance(frames, Field) and frames.encoding == "jpeg" and frames.row_shape[2:] == (3,)
    }


def _is_swapped(tree: Mapping[str, Any], options: AlohaOptions) -> bool:
    """ALOHA's recorder hands RGB pixels to OpenCV's encoder, which takes them for BGR."""
    if options.jpeg_order:
        return options.jpeg_order == "bgr"
    return "compress_len" in tree or bool(tree.get("metadata/attrs/compress"))


def _in_true_colours(tree: Mapping[str, Any], options: AlohaOptions) -> dict[str, Any]:
    swapped = _jpeg_cameras(tree) if _is_swapped(tree, options) else {}
    if "metadata/attrs/language" in tree:  # As our export stores the instruction.
        tree = {path.replace("metadata/attrs/language", "language"): v for path, v in tree.items()}
    # The lengths are in an order of cameras that is not stored, and a JPEG shows its own end.
    return {path: value for path, value in tree.items() if path != "compress_len"} | {
        path: views.Mapped(swap_red_and_blue, frames, description=frames.description)
        for path, frames in swapped.items()
    }


def swap_red_and_blue(frames: Array) -> Array:
    swapped = frames.copy()
    # A channel at a time is several times as fast as a copy of `frames[..., ::-1]`.
    swapped[..., 0], swapped[..., 2] = frames[..., 2], frames[..., 0]
    return swapped


def _report_colours(tree: Mapping[str, Any], options: AlohaOptions, where: str) -> None:
    if options.jpeg_order or not _jpeg_cameras(tree):
        return
    if _is_swapped(tree, options):
        log.info(
            f"{where}: its JPEG frames have red and blue swapped, as ALOHA's recorder leaves them, "
            "so they are decoded and put right. If that looks wrong, use --jpeg-order rgb."
        )
    else:
        log.info(
            f"{where}: its JPEG frames are read as they are. If red and blue come out swapped, "
            "use --jpeg-order bgr."
        )
