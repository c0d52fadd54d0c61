"""RLDS, as TensorFlow Datasets (TFDS) stores it: a folder of shards with a record per episode."""

from collections.abc import Iterable

from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.splits import has_folds
from offlinekit.formats.export import Carried
from offlinekit.formats.format import Format, Holds, Probe, RemoteFolder, Written
from offlinekit.formats.rlds.layout import RldsOptions, versions_at
from offlinekit.storage.media.codecs import ImageCodec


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
    final_row: bool | None = None,
) -> Written:
    """Write a folder that TFDS loads, as `TARGET/1.0.0`.

    Args:
        image_codec: How frames are encoded. rlds: jpeg[:QUALITY] or png. Default: JPEG and PNG
            frames are copied, and others become PNG.
        final_row: rlds: end each episode with a row for its final observation, as the RLDS
            specification does. OpenVLA and Octo would take that row for a step. Default: only if
            the data was read from RLDS that has such rows.
    """
    from offlinekit.formats.rlds import writer

    return writer.write(dataset, target, field, image_codec, final_row)


def _has_one_split(dataset: Dataset) -> bool:
    """Folds would put an episode into several of TFDS's splits, so one side must be chosen."""
    return not has_folds(dataset)


FORMAT = Format(
    "rlds",
    detect,
    read,
    write,
    options=RldsOptions,
    files_needed=files_needed,
    writes_in_parts=True,
    tried=34,
    holds=Holds(
        final_observations=True,
        columns=True,
        episode_masks=True,
        metadata=True,
        splits=_has_one_split,
    ),
)
