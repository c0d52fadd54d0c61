"""Files and folders on servers, which are read through copies in a cache."""

import re

from offlinekit.storage.remote.base import Remote


def is_address(text: str) -> bool:
    return re.match(r"(s3|gs|https?)://|hf://datasets/", text) is not None


def open_remote(address: str) -> Remote:
    """List what is at an address. Its files are downloaded only by `Remote.fetch`."""
    if address.startswith("hf://"):
        from offlinekit.storage.remote.hub import HubFiles

        return HubFiles(address)
    from offlinekit.storage.remote.stores import StoredFiles

    return StoredFiles(address)
