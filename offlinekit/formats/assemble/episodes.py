"""What a format that stores each episode apart provides. `assemble` does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offlinekit.base.messages import DataError
from offlinekit.base.types import Array
from offlinekit.dataset.columns import column_path
from offlinekit.fields import paths
from offlinekit.fields.dtypes import held
from offlinekit.fields.field import ArrayField, Field
from offlinekit.storage.media.pictures import recognised

# An episode's length is the number of rows of the first of these that it has.
_TELLING_LENGTH = ("actions", "rewards", "next_observations", *paths.FLAGS, "observations")


class IncompleteError(DataError):
    """An episode lacks a part that its format does not promise, such as one camera's video.

    It is left out and listed, whatever `on_error` says.
    """


class Episode(ABC):
    """One open episode of T steps. `ArrayEpisode` is the simple kind.

    An episode is opened once to be checked, and again whenever its rows are read. Then only
    `array` is called, so a format with many arrays can save time by opening each when asked.
    Any method may raise `DataError`, which marks the episode as bad.
    """

    @abstractmethod
    def length(self) -> int:
        """Return T. It must not depend on `keep` and `drop`."""

    @abstractmethod
    def paths(self) -> Iterable[str]:
        """Return the paths of its arrays, such as `observations/camera` and `actions`."""

    @abstractmethod
    def array(self, path: str) -> Field:
        """Return an array of T rows, or of T+1 whose last is the value after the last step."""

    def columns(self) -> Mapping[str, Any]:
        """Return its episode columns: `success`, `seed`, `task`, `language` or `attrs/<name>`."""
        return {}


class ArrayEpisode(Episode):
    """An episode that is given as a mapping of arrays.

    Args:
        arrays: By path: `observations`, `actions`, `rewards`, `terminals`, `timeouts`,
            `next_observations`, or a name under one of those or under `infos`. Each has T rows.
            Observations and infos may have T+1, ending with the value after the last step.
            A `Field` is read only when its rows are needed, and may describe its columns.
            Rows that are JPEG or PNG files become frames.
        columns: Values that describe the whole episode. `success`, `seed`, `task` and `language`
            become the episode columns of those names, and any other goes under `attrs/`.
        length: T. Default: the rows of the actions, or else of the rewards, flags or observations.
    """

    def __init__(
        self,
        arrays: Mapping[str, Field | ArrayLike],
        columns: Mapping[str, ArrayLike] | None = None,
        length: int | None = None,
    ) -> None:
        self._arrays, self._columns, self._length = arrays, columns or {}, length

    def length(self) -> int:
        if self._length is not None:
            return self._length
        for root in _TELLING_LENGTH:
            for path in paths.under(self._arrays, root):
                shape = self.array(path).shape
                if shape and shape[0]:
                    return shape[0]
        return 0

    def paths(self) -> Iterable[str]:
        return self._arrays

    def array(self, path: str) -> Field:
        array = self._arrays[path]
        if isinstance(array, Field):
            return array
        frames = recognised(array, path) if isinstance(array, np.ndarray | list | tuple) else None
        return ArrayField(held(array)) if frames is None else frames

    def columns(self) -> dict[str, Array]:
        columns = {}
        for name, value in self._columns.items():
            path, values = column_path(name, held(value)[None])
            columns[path] = values[0]
        return columns


class Episodes(ABC):
    """The episodes of one source. A subclass need only implement `open`.

    It is pickled to be used in other processes, so it should hold paths, not open files.

    Args:
        where: How messages refer to the source: its path, as the user gave it.
        names: The name of each episode's file or group within the source. They become the
            episode column `name`, so they should not include folders outside the source.
    """

    # How many episodes a worker checks at a time. About 50 ms of work is best.
    batch_size = 32
    # How many episodes stay open between reads.
    most_open = 4

    def __init__(self, where: str, names: Sequence[str]) -> None:
        self.where, self.names = where, names

    @abstractmethod
    def open(self, index: int) -> Episode:
        """Open an episode, or raise `DataError` if it is bad. It is closed by being dropped.

        Args:
            index: Its position in `names`.
        """

    def place(self, index: int) -> str:
        """Return how messages refer to an episode, such as `run7/main_data.hdf5: episode_12`."""
        return f"{self.where}: {self.names[index]}"

    def files(self, index: int) -> Iterable[Path]:
        """Return the files that belong to this episode alone.

        No output may replace them, and a resumed run notices when they change.
        """
        return ()

    def at_break(self, index: int) -> None:  # noqa: B027  For most sources, it is simply bad.
        """Hear that an episode's next observations do not follow it. It then counts as bad."""

    def close(self) -> None:  # noqa: B027  Most sources keep nothing open.
        """Let go of whatever is kept open. A later `open` must still work."""
