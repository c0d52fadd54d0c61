"""TorchRL's episode data (TED)."""

from offlinekit.base.types import Array, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.field import Field
from offlinekit.formats.export import Carried
from offlinekit.formats.format import Format, Holds, LeftOut, Probe


def write(
    dataset: Dataset, target: PathLike, *, split_trajs: bool = False, field: Carried = {}
) -> LeftOut:
    """Write a folder of memory-mapped tensors.

    Args:
        split_trajs: ted: pad episodes to one length, with a mask.
    """
    from offlinekit.formats.ted import files

    return files.write(dataset, target, split_trajs, field)


def is_export(probe: Probe) -> bool:
    return all((probe.path / name).is_file() for name in ("meta.json", "next/meta.json"))


def stored_arrays(probe: Probe) -> dict[str, Field | Array]:
    """Return an export's tensors, by path."""
    from offlinekit.formats.ted.files import ted_arrays

    return ted_arrays(probe.path)


FORMAT = Format(
    "ted",
    write=write,
    holds=Holds(final_observations=True, final_infos=True, timeouts_at_terminals=True),
)
