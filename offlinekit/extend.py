"""The toolkit for a stage or a format of your own. See docs/extending.md.

Like the names in `offlinekit` itself, these keep working in later releases.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.options import Option
from offlinekit.base.types import PathLike
from offlinekit.dataset import take
from offlinekit.dataset.change import mapped
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields.choices import Indices, indices
from offlinekit.formats.arrays import memory
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble import ArrayEpisode, Episodes, assemble
from offlinekit.formats.format import Format, Holds, LeftOut, Probe, Written
from offlinekit.stages.attach import with_attached
from offlinekit.stages.stage import stage
from offlinekit.storage.inputs import InputFile
from offlinekit.storage.outputs import atomic_file, atomic_folder

__all__ = [
    "ArrayEpisode",
    "Episodes",
    "Format",
    "Holds",
    "LeftOut",
    "Option",
    "Probe",
    "Setting",
    "Written",
    "mapped",
    "output_file",
    "output_folder",
    "read_arrays",
    "read_episodes",
    "stage",
    "take_episodes",
    "with_values",
]


def with_values(dataset: Dataset, name: str, values: ArrayLike) -> Dataset:
    """Return a dataset with one field or episode column added or replaced.

    Args:
        dataset: The dataset, which is not changed.
        name: A field, such as `rewards` or `infos/cost`; or `episodes/NAME` for an episode column.
        values: A row for each step, or for each episode.
    """
    return with_attached(dataset, name, values)


def take_episodes(dataset: Dataset, episodes: Indices) -> Dataset:
    """Return a dataset of some episodes, with their masks and episode columns. No row is read.

    Args:
        dataset: The dataset, which is not changed.
        episodes: Their positions, in the order wanted, and perhaps repeated; or a boolean for each.
    """
    chosen = indices(episodes, "take_episodes", dataset.episodes, "episodes", dataset.name)
    if len(chosen) == 0:
        raise DataError(f"{dataset.name}: no episode would be left. Choose at least one.")
    return take.take_episodes(dataset, np.asarray(chosen))


def read_arrays(
    probe: Probe, arrays: Mapping[str, Any], lengths: ArrayLike | None = None
) -> Dataset:
    """Finish a format's `read` with arrays that have a row per step, as `from_arrays` takes them.

    Args:
        probe: What `read` was given. Its options are applied, and its files are never overwritten.
        arrays: By name, nested or not.
        lengths: The steps of each episode. Default: what the flags and next observations show.
    """
    return _as_read_from(probe, memory.from_arrays(arrays, lengths, _flat(probe), probe.name))


def read_episodes(probe: Probe, episodes: Iterable[Mapping[str, Any]] | Episodes) -> Dataset:
    """Finish a format's `read` with its episodes, as `from_episodes` takes them.

    Args:
        probe: What `read` was given. Its options are applied, and its files are never overwritten.
        episodes: Any iterable of mappings, which is consumed once into a temporary file. Or an
            `Episodes`, whose episodes are opened when they are needed, on any core.
    """
    if isinstance(episodes, Episodes):
        return _as_read_from(probe, assemble(episodes, Source("", ""), probe.options))
    return _as_read_from(probe, memory.from_episodes(episodes, _flat(probe), probe.name))


def _flat(probe: Probe) -> FlatOptions:
    known = (each.name for each in fields(FlatOptions) if hasattr(probe.options, each.name))
    return FlatOptions(**{name: getattr(probe.options, name) for name in known})


def _as_read_from(probe: Probe, dataset: Dataset) -> Dataset:
    found = sorted(probe.path.rglob("*")) if probe.path.is_dir() else [probe.path]
    files = [InputFile(path) for path in found if path.is_file()]
    (source,) = dataset.manifest.sources
    size = sum(file.size for file in files)
    source = replace(source, name=probe.base_name, format=probe.format, size=size)
    manifest = replace(dataset.manifest, sources=(source,))
    return replace(dataset, manifest=manifest, inputs=(*dataset.inputs, *files))


def output_file(dataset: Dataset, target: PathLike) -> AbstractContextManager[Path]:
    """Give a `with` block the path to write. The file becomes `target` only if the block ends well.

    Args:
        dataset: What is written. A target that is one of its files is refused.
        target: The path that the format's `write` was given.
    """
    return atomic_file(target, dataset.inputs)


def output_folder(
    dataset: Dataset, target: PathLike, is_replaceable: Callable[[Path], bool]
) -> AbstractContextManager[Path]:
    """Give a `with` block an empty folder, which becomes `target` only if the block ends well.

    Args:
        dataset: What is written. A target that holds one of its files is refused.
        target: The path that the format's `write` was given.
        is_replaceable: Says whether a folder that is there already is an earlier export that has
            not changed, and nothing else. It is asked where offlinekit cannot tell by itself.
    """
    return atomic_folder(target, dataset.inputs, "an earlier export", is_replaceable)
