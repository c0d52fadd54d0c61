"""TorchRL's episode data (TED)."""

from offlinekit.base.types import Array, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.field import Field
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.export import Carried
from offlinekit.formats.format import Format, Holds, Probe, Written


def detect(probe: Probe[FlatOptions]) -> bool:
    """A buffer that TorchRL saved has the TensorDict in its folder `storage`."""
    return is_export(probe) or (probe.path / "storage/next/meta.json").is_file()


def read(probe: Probe[FlatOptions]) -> Dataset:
    from offlinekit.formats.ted import reader

    return reader.read(probe)


def write(
    dataset: Dataset, target: PathLike, *, split_trajs: bool = False, field: Carried = {}
) -> Written:
    """Write a folder of memory-mapped tensors.

    Args:
        split_trajs: ted: pad episodes to one length, with a mask.
    """
    from offlinekit.formats.ted import writer

    return writer.write(dataset, target, split_trajs, field)


def is_export(probe: Probe) -> bool:
    return all((probe.path / name).is_file() for name in ("meta.json", "next/meta.json"))


def stored_arrays(probe: Probe) -> dict[str, Field | Array]:
    """Return an export's tensors, by path."""
    from offlinekit.formats.ted.reader import tensors

    return {**tensors(probe.path)}


FORMAT = Format(
    "ted",
    detect,
    read,
    write,
    FlatOptions,
    tried=22,
    holds=Holds(final_observations=True, final_infos=True, timeouts_at_terminals=True),
)
