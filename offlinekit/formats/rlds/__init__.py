"""RLDS, as TensorFlow Datasets (TFDS) stores it: a folder of shards with a record per episode."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal

from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.arrays.options import NameMap
from offlinekit.formats.export import Carried
from offlinekit.formats.format import Format, Probe, ReadOptions, RemoteFolder
from offlinekit.storage.media.codecs import ImageCodec

INFO, FEATURES, METADATA = "dataset_info.json", "features.json", "metadata.json"
VERSION_GLOB = "[0-9]*.[0-9]*.[0-9]*"
# A folder with more members than this is no dataset's, so no time is spent looking into each.
_MOST_CONFIGS = 100


@dataclass(frozen=True)
class RldsOptions(ReadOptions):
    """The options that RLDS shares with flat files, where `FlatOptions` explains them."""

    map: NameMap = field(default_factory=dict)
    last_row: Literal["step", "final"] | None = None


def versions_at(path: Path) -> list[Path]:
    """Return the folders that hold shards: this one, or `[config/]1.0.0` below it."""
    if (path / FEATURES).is_file() and (path / INFO).is_file():
        return [path]
    if not path.is_dir() or any(islice(os.listdir(path), _MOST_CONFIGS, None)):
        return []
    found = [*path.glob(f"{VERSION_GLOB}/{INFO}"), *path.glob(f"[!.]*/{VERSION_GLOB}/{INFO}")]
    return sorted(info.parent for info in found)


def detect(probe: Probe[RldsOptions]) -> bool:
    return ".tfrecord" in probe.path.name if probe.path.is_file() else any(versions_at(probe.path))


def read(probe: Probe[RldsOptions]) -> Dataset:
    from offlinekit.formats.rlds import reader

    return reader.read(probe)


def files_needed(remote: RemoteFolder, options: RldsOptions) -> Iterable[str] | None:
    from offlinekit.formats.rlds import folder

    return folder.files_needed(remote, options.limit)


def write(
    dataset: Dataset,
    target: PathLike,
    *,
    field: Carried = {},
    image_codec: ImageCodec = None,
    final_row: bool = False,
) -> None:
    """Write a folder that TFDS loads, as `TARGET/1.0.0`.

    Args:
        image_codec: How frames are encoded. rlds: jpeg[:QUALITY] or png. Default: JPEG and PNG
            frames are copied, and others become PNG.
        final_row: rlds: end each episode with a row for its final observation, as the RLDS
            specification does. OpenVLA and Octo would take that row for a step.
    """
    from offlinekit.formats.rlds import writer

    writer.write(dataset, target, field, image_codec, final_row)


FORMAT = Format(
    "rlds",
    detect,
    read,
    write,
    options=RldsOptions,
    files_needed=files_needed,
    writes_in_parts=True,
    tried=34,
)
