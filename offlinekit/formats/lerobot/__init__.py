"""LeRobot datasets: versions 2.0, 2.1 and 3.0 in, 2.1 and 3.0 out."""

from collections.abc import Iterable

from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.export import Carried
from offlinekit.formats.format import Format, Holds, Probe, ReadOptions, RemoteFolder, Written
from offlinekit.formats.lerobot.layout import INFO_FILE
from offlinekit.storage.media.codecs import ImageCodec


def detect(probe: Probe) -> bool:
    return (probe.path / INFO_FILE).is_file()


def read(probe: Probe) -> Dataset:
    from offlinekit.formats.lerobot import reader

    return reader.read(probe)


def files_needed(remote: RemoteFolder, options: ReadOptions) -> Iterable[str] | None:
    if INFO_FILE not in remote.names:
        return None
    from offlinekit.formats.lerobot import reader

    return reader.files_needed(remote, options)


def write(
    dataset: Dataset,
    target: PathLike,
    training: Dataset,
    *,
    image_codec: ImageCodec = None,
    field: Carried = {},
) -> Written:
    """Write a folder in version 3.0.

    Args:
        image_codec: lerobot: store cameras as av1[:CRF] or h264[:CRF] video, or in the tables as
            png or jpeg[:QUALITY]; copy keeps JPEG frames too. Default: video and PNG are copied,
            and other frames become av1, or h264 in lerobot-v2.
    """
    from offlinekit.formats.lerobot import writer

    return writer.write(dataset, target, training, writer.Version3, image_codec, field)


def write_v2(
    dataset: Dataset,
    target: PathLike,
    training: Dataset,
    *,
    image_codec: ImageCodec = None,
    field: Carried = {},
) -> Written:
    """Write a folder in version 2.1, which openpi and GR00T read."""
    from offlinekit.formats.lerobot import writer

    return writer.write(dataset, target, training, writer.Version2, image_codec, field)


def _has_own_splits(dataset: Dataset) -> bool:
    """LeRobot's trainer reads every episode, so only a source's own splits are written back."""
    from offlinekit.formats.lerobot import recorded

    return bool(recorded.own_splits(dataset))


_HOLDS = Holds(
    final_infos=True, columns=True, metadata=True, splits=_has_own_splits, statistics=True
)
FORMAT = Format(
    "lerobot",
    detect,
    read,
    write,
    files_needed=files_needed,
    writes_in_parts=True,
    tried=15,
    holds=_HOLDS,
)
FORMAT_V2 = Format("lerobot-v2", write=write_v2, writes_in_parts=True, holds=_HOLDS)
