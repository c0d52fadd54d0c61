"""D4RL: one HDF5 file of flat arrays, by its path or by its id."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from offlinekit.base.options import Option
from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.field import Field
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.export import Carried, Compression
from offlinekit.formats.format import Format, Holds, Probe, Written


def detect(probe: Probe[FlatOptions]) -> bool:
    if probe.hdf5 is None:
        return False
    from offlinekit.formats.d4rl import files

    return files.detect(probe)


def read(probe: Probe[FlatOptions]) -> Dataset:
    from offlinekit.formats.d4rl import files

    return files.read(probe)


def open_id(
    text: str,
    options: FlatOptions,
    *,
    refresh: Annotated[bool, Option(recorded=False)] = False,
    mirror: Annotated[str | None, Option("URL", recorded=False)] = None,
    imports: Annotated[Sequence[str], Option("MODULE")] = (),
) -> Dataset | None:
    """Open a D4RL id, or `gym:ENV_ID`.

    Args:
        refresh: Dataset ids: download it again.
        mirror: D4RL ids: download from here.
        imports: gym:ENV_ID: first import this module, which registers it.
    """
    if text.startswith("gym:"):
        from offlinekit.formats.d4rl.gym_envs import read_env

        return read_env(text.removeprefix("gym:"), options, imports)
    from offlinekit.formats.d4rl import ids

    return ids.open_id(text, options, refresh, mirror)


def list_ids(remote: bool) -> dict[str, Path | None]:
    from offlinekit.formats.d4rl import ids

    return ids.listed_ids()


def arrays(dataset: Dataset, *, field: Carried = {}) -> dict[str, Field]:
    from offlinekit.formats.d4rl import files

    return files.arrays_of(dataset, field)


def write(
    dataset: Dataset, target: PathLike, *, compression: Compression = "auto", field: Carried = {}
) -> Written:
    from offlinekit.formats.d4rl import files

    return files.write(dataset, target, compression, field)


FORMAT = Format(
    "d4rl",
    detect,
    read,
    write,
    FlatOptions,
    open_id,
    list_ids,
    arrays=arrays,
    tried=10,
    holds=Holds(final_observations=True, metadata=True, timeouts_at_terminals=True),
)
