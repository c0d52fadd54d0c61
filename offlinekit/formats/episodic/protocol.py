"""What a format that stores each episode apart provides. `episodic.assemble` does the rest."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from offlinekit.core.errors import DataError
from offlinekit.core.types import Array, Shape

Key = TypeVar("Key", contravariant=True)


class Gap(DataError):
    """An episode lacks what it need not have, such as a video. It is left out and listed."""


class Rows(Protocol):
    """An array that is read by slices of rows, in a held dtype (see `core.values.held`).

    A NumPy array, a `Field` and an HDF5 `Leaf` all are one. Reading must be thread-safe.
    """

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


class Episode(Protocol):
    """One open episode. Any method may raise DataError, which marks the episode as bad.

    It is opened once to be scanned, and again for each stretch of reading, when only `array` is
    called: so opening should do no more than it must. It is closed by being dropped.
    """

    def paths(self) -> Iterable[str]:
        """Our paths of all its per-step arrays, found without opening them.

        They lie under `paths.ROOTS` or `next_observations`. Flags are optional.
        """

    def array(self, path: str) -> Rows:
        """An array of T rows, or of T+1 whose last is the value after the last step."""

    def length(self) -> int:
        """T, the number of steps. It must not depend on `--keep` and `--drop`."""

    def columns(self) -> Mapping[str, Any]:
        """Its episode columns: `success`, `seed`, `task`, `language`, or `attrs/<name>`."""


class EpisodeReader(Protocol[Key]):
    """Opens episodes by key. Readers and keys are pickled, to be used in other processes."""

    # Episodes per task of the scan: about 50 ms of work.
    batch_size: int
    # How many episodes may be kept open at once.
    most_open: int

    def open(self, key: Key) -> Episode: ...

    def where(self, key: Key) -> str:
        """How a message refers to the episode, such as `run7/main_data.hdf5: episode 12`."""

    def label(self, key: Key) -> str:
        """Its name within the source, with no folder outside it. The manifest may record this."""

    def files(self, key: Key) -> Iterable[Path]:
        """The files that reading it depends on, but for one that holds all the episodes."""
