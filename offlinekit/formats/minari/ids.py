"""Datasets by id: those under Minari's root folder, and those on its servers.

`minari.download_dataset` writes straight into the root folder, and later trusts whatever it finds
there. So the client behind it is given a temporary folder, and only a whole dataset is moved on.
"""

import io
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from offlinekit.base import limits
from offlinekit.base.messages import DataError, Setting, log, suggestion, warn
from offlinekit.dataset.dataset import Dataset
from offlinekit.formats import record
from offlinekit.formats.format import Format, Probe
from offlinekit.formats.minari import layout
from offlinekit.formats.minari.reader import read
from offlinekit.storage.inputs import read_json
from offlinekit.storage.outputs import atomic_folder

# An id may follow its server, as in hf://farama-minari/D4RL/door/human-v2.
_ADDRESS = re.compile(rf"(?:((?:hf|gcp)://[-.\w]+)/)?({layout.DATASET_ID.pattern})")
_CHECK = "Check the connection, and the id with `offlinekit list --remote`."


def open_id(text: str, options: layout.MinariOptions, refresh: bool) -> Dataset | None:
    match = _ADDRESS.fullmatch(text)
    if not match:
        return None
    remote, dataset_id = match.groups()
    folder = layout.root_folder() / dataset_id
    is_local = layout.data_folder(folder) is not None
    # With no namespace, an unknown id is more likely a mistyped path or D4RL id than Minari's.
    if not is_local and "/" not in text and options.format != "minari":
        return None
    if not is_local or refresh:
        try:
            _download(dataset_id, remote)
        except DataError as error:
            known = list(listed_ids())
            near = f"\n{suggestion(dataset_id, known)}" if known and not is_local else ""
            lead = "" if is_local else "there is no such file, folder or local dataset id, and "
            raise DataError(
                f"{text}: {lead}it cannot be downloaded: {error.message}{near}"
            ) from error
    elif remote:
        refreshing = Setting("refresh", True)
        log.info(f"{text}: reading the copy in {folder}. " + refreshing + " downloads it again.")
    probe = Probe(folder, options, text)
    probe.format = "minari"
    return record.read(Format("minari"), probe, (), read) or read(probe)


def listed_ids(remote: bool = False) -> dict[str, Path | None]:
    """Return each id's folder; with `remote`, also the ids that are only on Minari's server."""
    root = layout.root_folder()
    ids: dict[str, Path | None] = {id: root / id for id in _local_ids(root, "")}
    if remote:
        try:
            ids = dict.fromkeys(_remote_ids()) | ids
        except DataError as error:
            raise DataError(
                f"Minari's remote datasets cannot be listed: {error.message}"
            ) from error
    return dict(sorted(ids.items()))


def _local_ids(folder: Path, prefix: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """`above` has the real paths of the folders on the way here, so that a link cannot loop."""
    place = os.path.realpath(folder)
    if place in above or len(above) > limits.MAX_NESTING:
        return
    with suppress(OSError):
        for child in folder.iterdir():
            if layout.DATASET_ID.fullmatch(prefix + child.name) and layout.data_folder(child):
                yield prefix + child.name
            elif child.is_dir() and not child.name.startswith("."):
                yield from _local_ids(child, f"{prefix}{child.name}/", (*above, place))


def _remote_ids() -> list[str]:
    """Return the ids on the default server, or on `$MINARI_REMOTE`."""
    with _client(None) as client:
        return [id for id in client.list_datasets() if layout.DATASET_ID.fullmatch(id)]


def _download(dataset_id: str, remote: str | None) -> None:
    """Put a dataset under Minari's root and, as Minari does, those that it was combined from.

    Args:
        remote: A server such as `hf://farama-minari`. Default: Minari's, or `$MINARI_REMOTE`.
    """
    _download_one(dataset_id, remote)
    for part in _parts(dataset_id):
        if layout.data_folder(layout.root_folder() / part) is None:
            try:
                _download(part, remote)
            except DataError as error:
                warn(
                    "minari-part",
                    f"{dataset_id}: its part {part} cannot be downloaded: {error.message}",
                )


def _parts(dataset_id: str) -> list[str]:
    file = layout.find(layout.root_folder() / dataset_id / "data", layout.METADATA_FILE)
    match read_json(file) if file else None:
        case {"combined_datasets": list(ids)}:
            return [id for id in map(str, ids) if layout.DATASET_ID.fullmatch(id)]
    return []


def _download_one(dataset_id: str, remote: str | None) -> None:
    """An earlier copy is replaced only once the new one is whole."""
    root, namespaces = layout.root_folder(), layout.namespaces(dataset_id)
    log.info(f"{dataset_id}: asking Minari to download it to {root / dataset_id}.")
    try:
        with atomic_folder(root / dataset_id, (), "a Minari dataset", _has_data) as folder:
            fetched = folder / ".root"
            with _client(remote) as client:
                client.download_dataset(dataset_id, fetched)
            if layout.data_folder(fetched / dataset_id) is None:
                raise DataError(f"the server has no data for it. {_CHECK}")
            for entry in (fetched / dataset_id).iterdir():
                if not entry.name.startswith("."):  # The client's own cache.
                    entry.rename(folder / entry.name)
            for namespace in namespaces:
                _download_description(namespace, remote, fetched)
            shutil.rmtree(fetched)
        layout.mark_namespaces(dataset_id)
    finally:
        for namespace in namespaces:
            with suppress(OSError):  # This removes only one that a failed download left empty.
                (root / namespace).rmdir()


def _download_description(namespace: Path, remote: str | None, fetched: Path) -> None:
    file = namespace / layout.NAMESPACE_FILE
    if not (layout.root_folder() / file).exists():
        # A namespace need not be described, and its datasets are whole without that.
        with suppress(DataError), _client(remote) as client:
            client.download_namespace_metadata(namespace.as_posix(), fetched)
            shutil.copyfile(fetched / file, layout.root_folder() / file)


def _has_data(folder: Path) -> bool:
    return (folder / "data").is_dir()


@contextmanager
def _client(remote: str | None) -> Iterator[Any]:
    """Yield Minari's client for a server. Whatever it raises becomes a `DataError`."""
    if find_spec("minari") is None:
        raise DataError('that needs minari. Install it with: pip install "minari[hf]"')
    try:
        remotes = import_module("minari.storage.remotes")
        with redirect_stdout(io.StringIO()):  # Its messages would land among our results.
            yield remotes.get_cloud_storage(remote)
    except Exception as error:
        said = " ".join(str(error).split())[:300] or type(error).__name__
        raise DataError(f'Minari says "{said}" {_CHECK}') from error
