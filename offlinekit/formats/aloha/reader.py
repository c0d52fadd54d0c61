"""Reads the files as home-made arrays, which they are but for their JPEG frames."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from offlinekit.base.messages import DataError, Setting, log
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths
from offlinekit.fields.field import Field
from offlinekit.formats.aloha.layout import (
    CAMERAS,
    JPEG_LENGTHS,
    AlohaOptions,
    TrueColours,
    path_of,
)
from offlinekit.formats.arrays.files import FileEpisodes, array_files, hdf5_tree
from offlinekit.formats.arrays.reader import read_tree
from offlinekit.formats.assemble import ArrayEpisode, Episodes, assemble
from offlinekit.formats.format import Probe
from offlinekit.storage.inputs import reading


def read(probe: Probe[AlohaOptions]) -> Dataset:
    name, options, source = probe.name, probe.options, Source(probe.base_name, "aloha")
    if not probe.path.is_dir():
        root = probe.require_hdf5()
        tree = hdf5_tree(root)
        _report_colours(tree, options, name)
        source = replace(source, size=root.file.size)
        tree = _with_language(_in_true_colours(tree, options))
        return read_tree(tree, name=name, source=source, options=options, inputs=(root.file,))

    # ACT leaves its statistics and checkpoints in the same folder.
    files = [p for p in array_files(probe.path.absolute()) if p.suffix.lower() in (".hdf5", ".h5")]
    if not files:
        raise DataError(f"{name}: it holds no episode_N.hdf5 files. Check the path.")
    episodes = _Recordings(name, files, options)
    if probe.record:
        return assemble(_Exported(episodes), source, options)
    dataset = read_tree(episodes, name=name, source=source, options=options)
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
        return _with_language(_in_true_colours(self.stored(index), self.options))


class _Exported(Episodes):
    """The files of an export. Its record says what they hold, so nothing is inferred."""

    def __init__(self, recordings: _Recordings) -> None:
        super().__init__(recordings.where, recordings.names)
        self._recordings = recordings

    def open(self, index: int) -> ArrayEpisode:
        arrays, columns = {}, {}
        tree = _in_true_colours(self._recordings.stored(index), self._recordings.options)
        for name, values in tree.items():
            if name.startswith("metadata/"):
                columns[name.removeprefix("metadata/attrs/")] = values
            else:
                arrays[path_of(name)] = values
        return ArrayEpisode(arrays, columns)

    def files(self, index: int) -> Iterable[Path]:
        return self._recordings.files(index)


def _jpeg_cameras(tree: Mapping[str, Any]) -> dict[str, Field]:
    cameras = {}
    for path in paths.under(tree, CAMERAS):
        frames = tree[path]
        if isinstance(frames, Field) and frames.encoding == "jpeg" and frames.row_shape[2:] == (3,):
            cameras[path] = frames
    return cameras


def _is_swapped(tree: Mapping[str, Any], options: AlohaOptions) -> bool:
    if options.jpeg_order:
        return options.jpeg_order == "bgr"
    return JPEG_LENGTHS in tree or bool(tree.get("metadata/attrs/compress"))


def _in_true_colours(tree: Mapping[str, Any], options: AlohaOptions) -> dict[str, Any]:
    result = dict(tree)
    # The lengths are in an order of cameras that is not stored, and a JPEG shows its own end.
    result.pop(JPEG_LENGTHS, None)
    if _is_swapped(tree, options):
        for path, frames in _jpeg_cameras(tree).items():
            result[path] = TrueColours(frames)
    return result


def _with_language(tree: dict[str, Any]) -> dict[str, Any]:
    if "metadata/attrs/language" in tree:  # As our export stores the instruction.
        tree["language"] = tree.pop("metadata/attrs/language")
    return tree


def _report_colours(tree: Mapping[str, Any], options: AlohaOptions, where: str) -> None:
    if options.jpeg_order or not _jpeg_cameras(tree):
        return
    if _is_swapped(tree, options):
        done = (
            "have red and blue swapped, as ALOHA's recorder leaves them, so they are decoded and "
            "put right. If that looks wrong"
        )
        other = Setting("jpeg_order", "rgb")
    else:
        done = "are read as they are. If red and blue come out swapped"
        other = Setting("jpeg_order", "bgr")
    log.info(f"{where}: its JPEG frames {done}, use " + other + ".")
