"""Datasets on the Hugging Face Hub, through huggingface_hub and its own cache."""

import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote

from offlinekit.base.messages import (
    Advance,
    DataError,
    OfflinekitError,
    UsageError,
    counted,
    import_extra,
    log,
    progress,
)
from offlinekit.storage.download import Result, ServerError, asked
from offlinekit.storage.remote.base import Remote, for_each, is_safe


def _hub(module: str = "") -> ModuleType:
    return import_extra(f"huggingface_hub.{module}".rstrip("."), "hf", "Reading from hf://")


class HubFiles(Remote):
    """`hf://datasets/OWNER/NAME[@REVISION][/PATH]`. All its files come from one commit."""

    def __init__(self, address: str) -> None:
        match = re.fullmatch(r"hf://datasets/([-.\w]+/([-.\w]+))(?:@([^/]+))?(/.*)?", address)
        if not match:
            raise UsageError(f"{address}: give a dataset as hf://datasets/OWNER/NAME.")
        self._repository, self._inner = match[1], (match[4] or "").strip("/")
        self.where, self.base_name = address, self._inner.rpartition("/")[2] or match[2]
        if not hasattr(_hub(), "get_cached_repo_tree"):
            raise OfflinekitError(
                f"Reading from hf:// needs a newer huggingface_hub than {_hub().__version__}. "
                'Install it from a clone of offlinekit with: pip install ".[hf]"'
            )
        revision = unquote(match[3] or "main")
        self._snapshot = _from_hub(lambda: self._snapshot_of(revision), address)
        self.names = _names_inside(self._inner, self._files())
        if not self.names:
            raise DataError(f"{address}: there is no such file or folder. Check the address.")

    def _snapshot_of(self, revision: str) -> Path:
        """Have the library settle the commit and list it. With no network, it uses its cache."""
        try:
            with _hub("utils").disable_progress_bars():
                folder = _hub().snapshot_download(
                    self._repository,
                    repo_type="dataset",
                    revision=revision,
                    allow_patterns=".gitattributes",  # It insists on a file, and all have this.
                )
        except _hub("errors").IncompleteSnapshotError as error:
            folder = error.snapshot_path
        return Path(folder)

    def _files(self) -> list[str]:
        try:
            commit = self._snapshot.name
            tree = _hub().get_cached_repo_tree(
                self._repository, repo_type="dataset", revision=commit
            )
            return [file.path for file in tree]
        except _hub("errors").CachedRepoTreeNotFoundError:
            log.warning(
                f"{self.where}: the Hub is not reached, and the cache does not say whether its "
                "copy is whole. Open it once with the network on to make sure."
            )
            cached = (path for path in self._snapshot.rglob("*") if path.is_file())
            return [path.relative_to(self._snapshot).as_posix() for path in cached]

    def fetch(self, names: Iterable[str]) -> Path:
        root = self._snapshot / self._inner
        absent = [name for name in self._among_ours(names) if not (root / name).exists()]
        if absent:
            log.info(f"{self.where}: downloading {counted(len(absent), 'file')} to {root}.")
            # The library draws a bar for each file, which suits only a single one.
            label = "Downloading" if len(absent) > 1 else ""
            quiet = _hub("utils").disable_progress_bars() if label else nullcontext()
            with quiet, progress(label, len(absent), "file") as advance:
                for_each(partial(self._download, advance), absent)
        return root

    def _download(self, advance: Advance, name: str) -> None:
        file = f"{self._inner}/{name}".strip("/")
        options = {"repo_type": "dataset", "revision": self._snapshot.name}
        request = partial(_hub().hf_hub_download, self._repository, file, **options)
        _from_hub(request, self._place(name))
        advance(1)


def _names_inside(inner: str, files: list[str]) -> list[str]:
    """Return `Remote.names` for the file or folder `inner` of a repository."""
    if inner in files:
        return [""]
    prefix = f"{inner}/" if inner else ""
    names = [file.removeprefix(prefix) for file in files if file.startswith(prefix)]
    return sorted(filter(is_safe, names))


def _from_hub(request: Callable[[], Result], where: str) -> Result:
    if _hub().is_offline_mode():
        try:
            return request()
        except _hub("errors").LocalEntryNotFoundError as error:
            raise DataError(
                f"{where}: this is not in the cache, and the Hub is not asked. "
                "Unset HF_HUB_OFFLINE."
            ) from error
    try:
        return asked(request, where)
    except ServerError as error:
        fix = "Check the connection, and run this again"
        if error.is_refusal:
            fix = "Check the address; for a private or gated dataset, run `hf auth login`"
        raise DataError(f"{where}: cannot be downloaded: {error}. {fix}.") from error
