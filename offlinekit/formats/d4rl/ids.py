"""Opens D4RL's datasets by id, from D4RL's own cache, which a download fills."""

import os
from pathlib import Path
from urllib.parse import quote

import h5py

from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError
from offlinekit.formats.d4rl import catalogue, reader
from offlinekit.formats.options import ReadOptions
from offlinekit.formats.probe import Probe
from offlinekit.storage.files import reading
from offlinekit.storage.hdf5.opening import is_hdf5

HOST = "http://rail.eecs.berkeley.edu/datasets/offline_rl"
MIRROR_VARIABLE = "OFFLINEKIT_D4RL_MIRROR"
_GYM = "gym:"


def known_ids() -> list[str]:
    return sorted(catalogue.entries())


def listed_ids(remote: bool = False) -> dict[str, Path | None]:
    """Return every id, with its file if that is in the cache. The catalogue needs no network."""
    files = {id: _cached(catalogue.entries()[id]) for id in known_ids()}
    return {id: path if os.path.isfile(path) else None for id, path in files.items()}


def open_id(text: str, options: ReadOptions) -> Dataset | None:
    if text.startswith(_GYM):
        from offlinekit.formats.d4rl.gym_envs import read_env

        return read_env(text.removeprefix(_GYM), options)
    if (entry := catalogue.entries().get(text)) is None:
        return None
    path = _cached(entry)
    if options.refresh or not path.exists():
        _download(entry, path, options)
    try:
        Probe(path, options).require_hdf5()
    except DataError as error:
        # D4RL downloads straight to the final name, so its cache can hold half a file.
        raise DataError(f"{error}\nTo download {text} again, add --refresh.") from error
    return reader.read(Probe(path, options, text), entry)


def _cached(entry: catalogue.Entry) -> Path:
    folder = os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets"
    return Path(folder).expanduser().absolute() / entry.file_name


def urls_of(entry: catalogue.Entry, mirror: str | None) -> list[str]:
    """A mirror may be one flat folder, or keep the host's folders."""
    if not mirror:
        return [f"{HOST}/{entry.path}"]
    return [f"{mirror.rstrip('/')}/{quote(path)}" for path in (entry.file_name, entry.path)]


def _download(entry: catalogue.Entry, path: Path, options: ReadOptions) -> None:
    from offlinekit.storage.download import download

    urls = urls_of(entry, options.mirror or os.environ.get(MIRROR_VARIABLE))
    advice = f"Try again, name another host with --mirror URL, or save the file as {path}."
    if path.exists():
        advice = f"{path} is as it was. Try again, or name another host with --mirror URL."
    download(urls, path, _require_dataset, advice)


def _require_dataset(path: Path, url: str) -> None:
    if not is_hdf5(path):
        raise DataError(f"{url}: the server sent something that is not an HDF5 file.")
    # The download holds this file's lock.
    with reading(url), h5py.File(path, locking=False) as file:
        if "observations" not in file:
            raise DataError(f"{url}: the server sent an HDF5 file with no observations.")
