"""An input of `check` or `diff`: taken as a dataset, or as the arrays that it stores."""

from contextlib import suppress
from typing import Any

from offlinekit import io
from offlinekit.base.messages import DataError, UsageError, log
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.dtypes import held
from offlinekit.fields.field import Field
from offlinekit.formats import canonical, dice, ted
from offlinekit.formats.format import Probe, ReadOptions
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.hdf5.tree import Group, Leaf
from offlinekit.storage.inputs import reading
from offlinekit.storage.media.pictures import PictureFrames, recognised
from offlinekit.storage.numpy.files import container_of, open_arrays
from offlinekit.storage.numpy.trees import Arrays


class Input:
    """A dataset, a path or an id, with the reading options that were given for it."""

    def __init__(self, data: io.Data, options: dict[str, Any]) -> None:
        if len(given := io.as_list(data)) != 1:
            raise UsageError("Give one input. To join several, open them with offlinekit.open.")
        (data,) = given
        self.data, self.options = data, options
        links = ReadOptions(allow_links=options.get("allow_links", ()))
        self.probe = None if isinstance(data, Dataset) else Probe(data, links)
        # Whether it needs no conversion: it is open already, or in the canonical format.
        self.is_ours = self.probe is None or is_canonical(self.probe)

    @property
    def is_export(self) -> bool:
        """Whether it is a dice or ted export, and no option says to read it as a dataset."""
        if self.probe is None or self.options.get("format"):
            return False
        with reading(self.probe.name):
            return dice.is_export(self.probe) or ted.is_export(self.probe)

    @property
    def is_foreign_file(self) -> bool:
        return self.probe is not None and not self.is_ours and self.probe.path.is_file()

    def stored_arrays(self) -> Arrays | None:
        """Return every array as it is stored, by path; None if this is no plain file of arrays."""
        if (probe := self.probe) is None:
            return None
        if probe.hdf5 is not None:
            return _hdf5_arrays(probe.hdf5)
        with reading(probe.name):
            if ted.is_export(probe):
                return ted.stored_arrays(probe)
            container = container_of(probe.name) if probe.path.is_file() else None
        if container is None:
            return None
        arrays, stem = open_arrays(probe.name), probe.path.stem
        # A lone array is named after its file, and two files have different names.
        return {"array": arrays[stem]} if [*arrays] == [stem] and container != "npz" else arrays


def is_canonical(probe: Probe) -> bool:
    """A file that cannot be opened at all is not."""
    with suppress(DataError, OSError):
        return canonical.detect(probe)
    return False


def _hdf5_arrays(root: Group) -> Arrays:
    arrays: Arrays = {}
    for path, leaf in root.leaves().items():
        if (byte_rows := _as_bytes(leaf)) is not None:
            arrays[path] = byte_rows
        elif leaf.is_plain:
            arrays[path] = field_of(leaf) if leaf.shape else held(leaf.load())
        else:
            log.warning(f"{root.where}: left out {path}, of type {leaf.stored_dtype}.")
    return arrays


def _as_bytes(leaf: Leaf) -> Field | None:
    """Return strings that are no text, such as JPEG files, as their bytes."""
    found = recognised(leaf, leaf.where) if leaf.stored_dtype.kind in "SVO" else None
    return found.files if isinstance(found, PictureFrames) else found
