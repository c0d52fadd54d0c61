"""Files and folders on servers, which are read through copies in a cache."""

import os
import re
from pathlib import Path

from offlinekit.storage.remote.base import Remote
from offlinekit.storage.remote.copies import cache_folder


def is_address(text: str) -> bool:
    return re.match(r"(s3|gs|https?)://|hf://datasets/", text) is not None


def is_download(path: Path) -> bool:
    """Whether a file lies in our cache or in the Hub's, from which it may go at any time."""
    place = Path(os.path.realpath(path))
    if place.is_relative_to(cache_folder().resolve()):
        return True
    return re.search(r"/datasets--[^/]+/(snapshots|blobs)/", place.as_posix()) is not None


def open_remote(address: str) -> Remote:
    """List what is at an address. Its files are downloaded only by `Remote.fetch`."""
    if address.startswith("hf://"):
        from offlinekit.storage.remote.hub import HubFiles

        return HubFiles(address)
    from offlinekit.storage.remote.stores import StoredFiles

    return StoredFiles(address)
