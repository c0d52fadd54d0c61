"""An input that is about to be read, with the first looks at it that all formats share."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Generic

from offlinekit.core.dtypes import as_text
from offlinekit.core.errors import DataError
from offlinekit.core.types import PathLike
from offlinekit.formats.options import ReadOptions
from offlinekit.storage.files import reading
from offlinekit.storage.hdf5.opening import is_hdf5
from offlinekit.storage.hdf5.tree import Group, Hdf5File

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Options = TypeVar("Options", bound=ReadOptions, default=ReadOptions, covariant=True)
else:  # A type variable has no default before Python 3.13.
    from typing import TypeVar

    Options = TypeVar("Options")


class Probe(Generic[Options]):
    """A file or folder that is about to be read.

    Args:
        path: Where it is.
        options: The reading options.
        name: How messages refer to it. Default: the path as it was given.
        base_name: The name that goes into the manifest. Default: the last part of the path.
    """

    def __init__(
        self,
        path: PathLike,
        options: Options,
        name: str | None = None,
        base_name: str | None = None,
    ) -> None:
        self.path, self.options = Path(path), options
        self.name = name or os.fspath(path)
        self.base_name = base_name or as_text(os.path.basename(os.path.abspath(path)))
        # The name of the format that is asked about it.
        self.format = ""

    @cached_property
    def head(self) -> bytes:
        """The first bytes of a file; none for a folder."""
        if not self.path.is_file():
            return b""
        with reading(self.name), open(self.path, "rb") as file:
            return file.read(64)

    @cached_property
    def hdf5(self) -> Group | None:
        """The root group, if this is an HDF5 file."""
        if not (self.head and is_hdf5(self.path)):
            return None
        return Hdf5File(self.path, self.options.allow_links, self.name).root

    def has(self, *names: str) -> bool:
        """Whether this is an HDF5 file with something at each of these paths."""
        return self.hdf5 is not None and all(_holds(self.hdf5, name) for name in names)

    def require_hdf5(self) -> Group:
        if self.hdf5 is None:
            raise DataError(f"{self.name}: this is not an HDF5 file. Check --from and the path.")
        return self.hdf5


def _holds(group: Group, path: str) -> bool:
    name, _, rest = path.partition("/")
    if name not in group or not rest:
        return name in group
    return isinstance(member := group[name], Group) and _holds(member, rest)
