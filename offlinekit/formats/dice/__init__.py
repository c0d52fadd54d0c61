"""The arrays that OptiDICE, SMODICE and their relatives train on."""

import zipfile
from collections.abc import Iterator, Mapping

from offlinekit.base.messages import counted
from offlinekit.base.types import Array, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.field import Field
from offlinekit.formats.arrays.aliases import DICE_MARK
from offlinekit.formats.export import Carried, Compression
from offlinekit.formats.format import Format, Holds, Probe, Written


def is_export(probe: Probe) -> bool:
    """Whether a file, HDF5 or `.npz`, is laid out as this export is."""
    if probe.hdf5 is not None:
        return DICE_MARK in probe.hdf5
    if not (probe.head.startswith(b"PK") and zipfile.is_zipfile(probe.path)):
        return False
    with zipfile.ZipFile(probe.path) as archive:
        return f"{DICE_MARK}.npy" in archive.namelist()


def uneven_arrays(arrays: Mapping[str, Field]) -> Iterator[tuple[str, str]]:
    """Yield each array that should have a row per observation and does not, with its fault."""
    rows = len(arrays["observations"]) if "observations" in arrays else None
    for name in ("actions", "next_observations", "rewards", "terminals", "experts"):
        if name in arrays and rows not in (None, len(arrays[name])):
            found = f"has {counted(len(arrays[name]), 'row')} but observations has {rows:,}"
            yield name, f"{found}; in a dice export they are of one length"


def detect(probe: Probe) -> bool:
    """Only an export with a record says where its episodes are, and so can be read back."""
    if not is_export(probe):
        return False
    from offlinekit.formats import seal
    from offlinekit.formats.dice import version1

    return seal.find(probe.path) is not None or version1.stored_text(probe) is not None


def read(probe: Probe) -> Dataset:
    from offlinekit.formats.dice import reader, version1

    return reader.read(probe) if probe.record else version1.read(probe)


def arrays(
    dataset: Dataset, training: Dataset, *, field: Carried = {}
) -> Mapping[str, Field | Array]:
    from offlinekit.formats.dice import writer

    return writer.Export(dataset, training, field).arrays


def write(
    dataset: Dataset,
    target: PathLike,
    training: Dataset,
    *,
    compression: Compression = "auto",
    field: Carried = {},
) -> Written:
    """Write HDF5, or `.npz` if the name ends so.

    Args:
        compression: With auto, images get gzip and the rest none.
        field: Also write the array OUT, of a field or an expression, as in
            costs=infos/costs or 'masks=not terminals'. With nothing after the =, leave OUT out.
    """
    from offlinekit.formats.dice import writer

    return writer.write(dataset, target, training, compression, field)


FORMAT = Format(
    "dice",
    detect,
    read,
    write,
    arrays=arrays,
    tried=5,
    holds=Holds(final_observations=True, statistics=True, columns=True, timeouts_at_terminals=True),
)
