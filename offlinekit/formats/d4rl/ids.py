"""Opens D4RL's datasets by id, from D4RL's own cache, which a download fills."""

import hashlib
import os
from functools import partial
from pathlib import Path
from urllib.parse import quote

import h5py

from offlinekit.base.messages import DataError, Setting, warn
from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.d4rl import catalogue, files
from offlinekit.formats.format import Probe
from offlinekit.storage.hdf5.guards import is_hdf5

HOST = "http://rail.eecs.berkeley.edu/datasets/offline_rl"
# Unofficial, so it is used unasked only for a file whose sum is known.
FALLBACK_MIRROR = "https://huggingface.co/datasets/imone/D4RL/resolve/main"
MIRROR_VARIABLE = "OFFLINEKIT_D4RL_MIRROR"


def known_ids() -> list[str]:
    return sorted(catalogue.entries())


def listed_ids() -> dict[str, Path | None]:
    """Return every id, with its file if that is in the cache. The catalogue needs no network."""
    places = {id: _cached(catalogue.entries()[id]) for id in known_ids()}
    return {id: path if os.path.isfile(path) else None for id, path in places.items()}


def open_id(text: str, options: FlatOptions, refresh: bool, mirror: str | None) -> Dataset | None:
    entry = catalogue.entries().get(text)
    if entry is None:
        return None
    path = _cached(entry)
    if refresh or not path.exists():
        _download(entry, path, mirror)
    try:
        Probe(path, options).require_hdf5()
    except DataError as error:
        # D4RL downloads straight to the final name, so its cache can hold half a file.
        raise DataError(
            "{error}\nTo download {id} again, add {refresh}.",
            error=error,
            id=text,
            refresh=Setting("refresh", True),
        ) from error
    return files.read(Probe(path, options, text), entry)


def _cached(entry: catalogue.Entry) -> Path:
    folder = os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets"
    return Path(folder).expanduser().absolute() / entry.file_name


def urls_of(entry: catalogue.Entry, mirror: str | None) -> list[str]:
    """Return the addresses to try. A mirror may be one flat folder, or keep the host's folders."""
    if mirror:
        return [f"{mirror.rstrip('/')}/{quote(path)}" for path in (entry.file_name, entry.path)]
    return [f"{HOST}/{entry.path}", *([_fallback_url(entry)] if entry.sha256 else [])]


def _fallback_url(entry: catalogue.Entry) -> str:
    return f"{FALLBACK_MIRROR}/{quote(entry.file_name)}"


def _download(entry: catalogue.Entry, path: Path, mirror: str | None) -> None:
    from offlinekit.storage.download import download

    mirror = mirror or os.environ.get(MIRROR_VARIABLE)
    elsewhere = "name another host with " + Setting("mirror", "URL")
    if not (mirror or entry.sha256):
        unofficial = Setting("mirror", FALLBACK_MIRROR)
        elsewhere = (
            "take an unofficial copy, which no published sum vouches for, with " + unofficial
        )
    advice = f"Try again, save the file as {path} yourself, or " + elsewhere
    if path.exists():
        advice = f"{path} is as it was. Try again, or " + elsewhere
    download(urls_of(entry, mirror), path, partial(_fault_of, entry), advice)


def _fault_of(entry: catalogue.Entry, path: Path, url: str) -> str | None:
    """Say why a downloaded file is not this dataset; None if nothing shows that."""
    if not is_hdf5(path):
        return "the server sent something that is not an HDF5 file"
    try:
        # The download holds this file's lock.
        with h5py.File(path, locking=False) as file:
            if "observations" not in file:
                return "the server sent an HDF5 file with no observations"
    except (OSError, KeyError, RuntimeError):
        return "the server sent an HDF5 file that is cut short or damaged"
    if entry.sha256 is None:
        return None
    with open(path, "rb") as stream:
        found = hashlib.file_digest(stream, "sha256").hexdigest()
    if found == entry.sha256:
        return None
    fault = f"its SHA-256 is {found}, and the published one is {entry.sha256}"
    if entry.sum_may_be_outdated and url != _fallback_url(entry):
        warn("outdated-sum", f"{url}: {fault}. It is kept: D4RL may have replaced this file since.")
        return None
    return fault
