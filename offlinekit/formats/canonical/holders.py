"""Opens the files and folders that thin files name, and makes sure that they are the same ones."""

import os
import weakref
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.field import Location, origins, walk
from offlinekit.formats.canonical import layout, reader, shards
from offlinekit.formats.canonical.thin import Holder, holder_fault
from offlinekit.storage.hdf5.tree import Hdf5File
from offlinekit.storage.inputs import InputFile, digest_of_file, read_json, reading, stamp_of

# Each shard of a thin folder names the same holders, which are opened once while any is in use.
_in_use: weakref.WeakValueDictionary[Hashable, Holder] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_in_use.clear)


def open_holder(thin: InputFile, relative: str, digest: str) -> Holder:
    """Open the holder that the file `thin` names, refusing one that is missing or has changed."""
    # A thin file that is a link, as in DVC or git-annex, may mean either of its two folders.
    places = [folder / relative for folder in (thin.path.resolve().parent, thin.path.parent)]
    path = Path(os.path.normpath(places[0])) if places[0].exists() else places[1]
    name = os.path.normpath(os.path.join(os.path.dirname(thin.name), relative))
    main_file = path / shards.INDEX if path.is_dir() else path
    if not main_file.is_file():
        raise holder_fault(thin.name, name, "is missing")
    key = path, digest, stamp_of(main_file.stat())
    holder = _in_use.get(key)
    if holder is not None:
        return holder
    try:
        holder = _open_folder(path, name, digest) if path.is_dir() else _open(path, name, digest)
    except DataError as error:
        fault = f"cannot be opened ({str(error).rstrip('.')})"
        raise holder_fault(thin.name, name, fault) from error
    if holder is None:
        raise holder_fault(thin.name, name, "has changed since")
    _in_use[key] = holder
    return holder


def _open(path: Path, name: str, digest: str) -> Holder | None:
    file = Hdf5File(path, name=name)
    if reader.manifest_digest(file.root) != digest:
        return None
    return Holder(reader.StoredFile(file.root).own_fields(), (file,))


def _open_folder(folder: Path, name: str, digest: str) -> Holder | None:
    if digest_of_file(folder / shards.INDEX) != digest or _listed_holders(folder, name):
        return None
    dataset = read_folder(folder, name)
    return Holder(layout.bulk_arrays(dataset), dataset.inputs)


def read_folder(folder: Path, name: str) -> Dataset:
    """Open a folder of shards, as a holder for later thin files or with the holders of its own."""
    dataset, index = shards.read_shards(folder, name, open_holder), folder / shards.INDEX
    listed = _listed_holders(folder, name)
    if listed:
        file = InputFile(index, os.path.join(name, shards.INDEX))
        holders = tuple(open_holder(file, relative, digest) for relative, digest in listed)
        inputs = (*dataset.inputs, *(each for holder in holders for each in holder.inputs))
        return replace(dataset, inputs=tuple(dict.fromkeys(inputs)))
    digest = digest_of_file(index)
    for path, field in layout.bulk_arrays(dataset).items():
        field.location = Location(folder.absolute(), digest, path)
    return dataset


def _listed_holders(folder: Path, name: str) -> list[tuple[str, str]]:
    with reading(f"{name}/{shards.INDEX}"):
        listed = read_json(folder / shards.INDEX).get("holders", ())
        return [(str(holder["path"]), str(holder["digest"])) for holder in listed]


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
