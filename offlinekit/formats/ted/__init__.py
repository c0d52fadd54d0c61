"""TorchRL's episode data (TED)."""

from offlinekit.core.dataset import Dataset
from offlinekit.core.types import PathLike
from offlinekit.formats.format import Format


def write(dataset: Dataset, target: PathLike, *, split_trajs: bool = False) -> None:
    """Write a folder of memory-mapped tensors.

    Args:
        split_trajs: ted: pad episodes to one length, with a mask.
    """
    from offlinekit.formats.ted import writer

    writer.write(dataset, target, split_trajs)


FORMAT = Format("ted", write=write)
