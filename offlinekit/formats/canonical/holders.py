"""Opens canonical files and folders, and finds the holders that thin ones name."""

import os
import weakref
from collections.abc import Hashable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError, Message, Setting
from offlinekit.dataset.dataset import Dataset, Input
from offlinekit.fields.field import Field, Location, origins, walk
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.reader import StoredFile, read_file
from offlinekit.formats.canonical.shards import INDEX, Folder, is_shard_folder
from offlinekit.formats.canonical.thin import HeldArray
from offlinekit.storage.hdf5.guards import is_hdf5
from offlinekit.storage.hdf5.tree import Group, Hdf5File
from offlinekit.storage.inputs import InputFile, identity_of
from offlinekit.storage.remote import is_download


@dataclass(frozen=True)
class Opener:
    """How canonical files are to be opened. The readers are handed it, to open holders in turn.

    Attributes:
        accepts_edits: Whether to take what is stored as it is, and check no digest.
        moved: More places where holders may be.
    """

    accepts_edits: bool = False
    moved: tuple[Path, ...] = ()

    def file(self, root: Group) -> Dataset:
        return read_file(StoredFile(root, accepts_edits=self.accepts_edits), self)

    def folder(self, path: Path, name: str) -> Dataset:
        return self.dataset_of(Folder(path, name, self))

    def dataset_of(self, folder: Folder) -> Dataset:
        """Open a folder of shards: as a holder for later thin files, or with holders of its own."""
        dataset = folder.dataset()
        inputs = dict.fromkeys(dataset.inputs)
        for relative in folder.holders:
            inputs.update(dict.fromkeys(self.inputs_for(folder.index_file, relative)))
        if not (folder.holders or self.accepts_edits or is_download(folder.path)):
            for path, field in layout.bulk_arrays(dataset).items():
                field.location = Location(folder.path.absolute(), folder.digest_of(path), path)
        return replace(dataset, inputs=tuple(inputs))

    def inputs_for(self, thin: InputFile, relative: str) -> list[Input]:
        return [HolderPlace(path) for path in (_place_of(thin, relative), *self.moved)]

    def held(self, thin: InputFile, wanted: HeldArray) -> tuple[Field, object]:
        name = os.path.normpath(os.path.join(os.path.dirname(thin.name), wanted.holder))
        places = [(path, os.path.relpath(path)) for path in self.moved]
        places.append((_place_of(thin, wanted.holder), name))
        faults = []
        for path, its_name in places:
            if not _main_file(path).is_file():
                faults.append((its_name, Message("is missing")))
                continue
            try:
                holder = self._holder_at(path, its_name)
                array = holder.find(wanted)
            except DataError as error:
                faults.append((its_name, Message("cannot be opened ({error})", error=error)))
                continue
            if array is not None:
                return array, holder
            faults.append((its_name, Message(f"has changed since, or has another {wanted.array}")))
        raise DataError(
            "{thin} is thin, and {holder}, which holds some of its rows, {fault}. Put back the one "
            "that it was made from, or say where that now is with {moved}. Or make {thin} again.",
            thin=thin.name,
            holder=faults[0][0],
            fault=faults[0][1],
            moved=Setting("holder", "PATH"),
        )

    def _holder_at(self, path: Path, name: str) -> "_Holder":
        key = path, self, identity_of(_main_file(path).stat())
        holder = _in_use.get(key)
        if holder is None:
            holder = _in_use[key] = _Holder(path, name, self)
        return holder


def _place_of(thin: InputFile, relative: str) -> Path:
    """A thin file that is a link, as in DVC or git-annex, may mean either of its two folders."""
    beside_target = thin.path.resolve().parent / relative
    if beside_target.exists():
        return Path(os.path.normpath(beside_target))
    return thin.path.parent / relative


def _main_file(path: Path) -> Path:
    return path / INDEX if path.is_dir() else path


class _Holder:
    """An open file or folder of shards, in which thin fields find their arrays."""

    def __init__(self, path: Path, name: str, opener: Opener) -> None:
        self.path, self._opener = path, opener
        self._found: dict[str, Field] = {}
        self._stored: Folder | StoredFile
        self.inputs: tuple[Input, ...] = ()
        if path.is_dir():
            self._stored = Folder(path, name, opener)
        else:
            file = Hdf5File(path, name=name)
            self._stored = StoredFile(file.root, accepts_edits=opener.accepts_edits)
            self.inputs = (file,)

    def find(self, wanted: HeldArray) -> Field | None:
        """Return the array if it is the one that was named. Version 2 named the whole holder."""
        stored, path = self._stored, wanted.array
        if isinstance(stored, StoredFile):
            is_same = wanted.digest in (stored.digests.get(path), stored.manifest_digest)
            if not (is_same and stored.holds(path)):
                return None
            if path not in self._found:
                self._found[path] = stored.own_field(path)
            return self._found[path]
        if stored.holders or wanted.digest != stored.digest_of(path):
            return None
        if not self._found:
            dataset = self._opener.dataset_of(stored)
            self._found, self.inputs = layout.bulk_arrays(dataset), dataset.inputs
        return self._found.get(path)


# Each shard of a thin folder names the same holders, which are opened once while any is in use.
_in_use: weakref.WeakValueDictionary[Hashable, _Holder] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_in_use.clear)


@dataclass(frozen=True)
class HolderPlace:
    """Where a holder may be. It counts as an input, whether or not it has been opened."""

    path: Path
    # The thin file has the digests of all that it takes from there, so its own stamp is enough.
    stamp = ""

    @property
    def files(self) -> list[Path]:
        if self.path.is_dir():
            return sorted(self.path.glob("[!.]*"))
        return [self.path] if self.path.exists() else []

    def close(self) -> None:
        for holder in list(_in_use.values()):
            if holder.path == self.path:
                for each in holder.inputs:
                    each.close()


def is_unchanged(path: Path) -> bool:
    """Whether this is a canonical file or folder that is just as it was written.

    It reads all of it. A changed manifest or index raises DataError.
    """
    if path.is_dir():
        return is_shard_folder(path) and Folder(path, str(path), Opener()).is_unchanged()
    if not is_hdf5(path):
        return False
    with closing(Hdf5File(path)) as file:
        if not layout.is_canonical(file.root):
            return False
        stored = StoredFile(file.root)
        has_same_arrays = {*stored.leaves, *stored.groups} == stored.digests.keys()
        return has_same_arrays and not any(stored.changes())


def reads_holders(dataset: Dataset) -> bool:
    """Whether any of a dataset's fields is read from a canonical file or folder."""
    first_row = np.zeros(1, np.int64)
    for field in dataset.fields.values():
        # A shard that is not open yet shows what is under it only when asked for a row.
        first = next(origins(field, first_row, stop_at=lambda each: each.location is not None))
        if any(each.location for each in (first.field, *walk(field))):
            return True
    return False


def as_if_at(dataset: Dataset, place: Path) -> Dataset:
    """Have thin files refer to a newly opened output by `place`, the name that it will be given."""
    for field in layout.bulk_arrays(dataset).values():
        if field.location:
            field.location = field.location._replace(path=place)
    return replace(dataset, name=os.path.relpath(place))
