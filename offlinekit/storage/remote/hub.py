"""Datasets on the Hugging Face Hub, through huggingface_hub and its own cache."""

import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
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
    warn,
)
from offlinekit.storage.download import Result, ServerError, asked
from offlinekit.storage.outputs import working_file
from offlinekit.storage.remote.base import Remote, for_each, is_safe

# A revision is one part of the address, except for the Hub's own `refs/pr/1` and `refs/convert/X`.
_ADDRESS = re.compile(
    r"hf://datasets/([-.\w]+/([-.\w]+))(?:@(refs/pr/\d+|refs/convert/[^/]+|[^/]+))?(/.*)?"
)


def _hub(module: str = "") -> ModuleType:
    return import_extra(f"huggingface_hub.{module}".rstrip("."), "hf", "Reading from hf://")


class HubFiles(Remote):
    """`hf://datasets/OWNER/NAME[@REVISION][/PATH]`. All its files come from one commit."""

    def __init__(self, address: str) -> None:
        match = _ADDRESS.fullmatch(address)
        if not match:
            raise UsageError(f"{address}: give a dataset as hf://datasets/OWNER/NAME.")
        self._repository, self._inner = match[1], (match[4] or "").strip("/")
        self.where, self.base_name = address, self._inner.rpartition("/")[2] or match[2]
        if not hasattr(_hub(), "get_cached_repo_tree"):
            raise OfflinekitError(
                f"Reading from hf:// needs a newer huggingface_hub than {_hub().__version__}. "
                "Upgrade it with: pip install --upgrade huggingface_hub"
            )
        revision = unquote(match[3] or "main")
        self._snapshot = self._snapshot_of(revision)
        self.commit = self._snapshot.name
        self.names = _names_inside(self._inner, self._files())
        if not self.names:
            raise DataError(f"{address}: there is no such file or folder. Check the address.")

    def _snapshot_of(self, revision: str) -> Path:
        """Return the folder of the commit that a revision stands for."""
        if _hub().is_offline_mode():
            return _from_hub(partial(self._folder, revision, cached_only=True), self.where)
        earlier = None
        with suppress(_hub("errors").LocalEntryNotFoundError):
            earlier = self._folder(revision, cached_only=True)
        try:
            request = partial(self._current_folder, revision)
            return asked(request, self.where, has_copy=earlier is not None)
        except ServerError as error:
            # A Hub that answers is only busy or unwilling, and may well have a newer commit.
            if earlier is None or error.status is not None:
                raise _cannot_download(self.where, error) from error
            warn(
                "earlier-copy",
                f"{self.where}: reading the earlier copy, of commit {earlier.name[:12]}, as the "
                f"Hub is not reached: {error}.",
            )
            return earlier

    def _current_folder(self, revision: str) -> Path:
        """Left to itself, the library answers from its cache in silence if the Hub fails."""
        commit = revision
        if not re.fullmatch("[0-9a-f]{40}", revision):
            commit = _hub().repo_info(self._repository, repo_type="dataset", revision=revision).sha
        folder = self._folder(commit, cached_only=False)
        if self._listed(commit) is None:
            raise ServerError("the Hub does not list its files", status=503)
        if commit != revision:
            # By this the library finds the commit when it has no network.
            with suppress(OSError):
                ref = folder.parent.parent / "refs" / revision
                ref.parent.mkdir(parents=True, exist_ok=True)
                with working_file(ref) as path:
                    path.write_text(commit)
        return folder

    def _folder(self, revision: str, *, cached_only: bool) -> Path:
        """Have the library find a commit's folder. Unless `cached_only`, it also lists it."""
        try:
            with _hub("utils").disable_progress_bars():
                folder = _hub().snapshot_download(
                    self._repository,
                    repo_type="dataset",
                    revision=revision,
                    allow_patterns=".gitattributes",  # It insists on a file, and all have this.
                    local_files_only=cached_only,
                )
        except _hub("errors").IncompleteSnapshotError as error:
            folder = error.snapshot_path
        return Path(folder)

    def _listed(self, commit: str) -> list[str] | None:
        """Return a commit's files, if the cache has the Hub's list of them."""
        try:
            tree = _hub().get_cached_repo_tree(
                self._repository, repo_type="dataset", revision=commit
            )
        except _hub("errors").CachedRepoTreeNotFoundError:
            return None
        return [file.path for file in tree]

    def _files(self) -> list[str]:
        files = self._listed(self._snapshot.name)
        if files is not None:
            return files
        if (self._snapshot / self._inner).is_file():
            return [self._inner]
        raise DataError(
            f"{self.where}: the Hub is not reached, and the cache does not say whether its copy is "
            "whole. Open it once with the network on; or, to read just the files that are there, "
            f"name {self._snapshot / self._inner}"
        )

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
        raise _cannot_download(where, error) from error


def _cannot_download(where: str, error: ServerError) -> DataError:
    if error.is_refusal:
        fix = "Check the address; for a private or gated dataset, run `hf auth login`"
    else:
        fix = "Run this again later, or set HF_HUB_OFFLINE=1 to read what the cache has"
    return DataError(f"{where}: cannot be downloaded: {error}. {fix}.")
