"""Minari datasets: every layout and storage in, HDF5 out."""

from pathlib import Path
from typing import Annotated

from offlinekit.base.options import Option
from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.export import Carried, Compression
from offlinekit.formats.format import Format, Holds, Probe, Written
from offlinekit.formats.minari.layout import MinariOptions, detect


def read(probe: Probe[MinariOptions]) -> Dataset:
    from offlinekit.formats.minari import reader

    return reader.read(probe)


def open_id(
    text: str,
    options: MinariOptions,
    *,
    refresh: Annotated[bool, Option(recorded=False)] = False,
) -> Dataset | None:
    from offlinekit.formats.minari import ids

    return ids.open_id(text, options, refresh)


def list_ids(remote: bool) -> dict[str, Path | None]:
    from offlinekit.formats.minari import ids

    return ids.listed_ids(remote)


def write(
    dataset: Dataset,
    target: PathLike,
    *,
    compression: Compression = "auto",
    dataset_id: Annotated[str | None, Option("ID")] = None,
    field: Carried = {},
) -> Written:
    """Write a dataset's folder, in HDF5 storage.

    Args:
        dataset_id: minari: its id. Default: from the output's path.
    """
    from offlinekit.formats.minari import writer

    return writer.write(dataset, target, compression, dataset_id, field)


FORMAT = Format(
    "minari",
    detect,
    read,
    write,
    options=MinariOptions,
    open_id=open_id,
    list_ids=list_ids,
    tried=20,
    holds=Holds(
        final_observations=True,
        final_infos=True,
        columns=True,
        metadata=True,
        timeouts_at_terminals=True,
    ),
)
