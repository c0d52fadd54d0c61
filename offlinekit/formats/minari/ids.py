"""Datasets by id: those under Minari's root folder, and those that Minari can download."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from offlinekit.core import limits
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, suggestion
from offlinekit.formats.minari import layout
from offlinekit.formats.minari.reader import read
from offlinekit.formats.minari.remote import download, remote_ids
from offlinekit.formats.options import ReadOptions
from offlinekit.formats.probe import Probe


def open_id(text: str, options: ReadOptions, refresh: bool) -> Dataset | None:
    if not layout.DATASET_ID.fullmatch(text):
        return None
    folder = layout.root_folder() / text
    is_local = layout.data_folder(folder) is not None
    # With no namespace, an unknown id is more likely a mistyped path or D4RL id than Minari's.
    if not is_local and "/" not in text and options.format != "minari":
        return None
    if not is_local or refresh:
        try:
            download(text)
        except DataError as error:
            known = known_ids()
            near = f"\n{suggestion(text, known)}" if known and not is_local else ""
            lead = "" if is_local else "there is no such file, folder or local dataset id, and "
            raise DataError(
                f"{text}: {lead}it cannot be downloaded: {error.message}{near}"
            ) from error
    return read(Probe(folder, options, text))


def known_ids() -> list[str]:
    return list(listed_ids())


def listed_ids(remote: bool = False) -> dict[str, Path | None]:
    """Return each id's folder; with `remote`, also the ids that are only on Minari's server."""
    root = layout.root_folder()
    ids: dict[str, Path | None] = {id: root / id for id in _local_ids(root, "")}
    if remote:
        try:
            ids = dict.fromkeys(remote_ids()) | ids
        except DataError as error:
            raise DataError(
                f"Minari's remote datasets cannot be listed: {error.message}"
            ) from error
    return dict(sorted(ids.items()))


def _local_ids(folder: Path, prefix: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    place = os.path.realpath(folder)
    if place in above or len(above) > limits.MAX_NESTING:
        return
    with suppress(OSError):
        for child in folder.iterdir():
            if layout.DATASET_ID.fullmatch(prefix + child.name) and layout.data_folder(child):
                yield prefix + child.name
            elif child.is_dir() and not child.name.startswith("."):
                yield from _local_ids(child, f"{prefix}{child.name}/", (*above, place))
