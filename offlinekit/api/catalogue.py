"""The datasets that are known by id."""

from fnmatch import fnmatchcase

from offlinekit.core.types import Json
from offlinekit.formats import registry


def list_datasets(
    pattern: str | None = None, *, local: bool = False, remote: bool = False
) -> list[Json]:
    """Return the D4RL and Minari ids, as dicts of `id`, `format` and `path` (None if not local).

    `pattern` is a part of an id, or a glob over it, in any case. `local` keeps the datasets that
    are on this machine. Only `remote` uses the network, to ask Minari's server for its ids.
    """
    wanted = (pattern or "").lower()
    return [
        {"id": id, "format": owner, "path": path and str(path)}
        for owner in registry.WITH_IDS
        for id, path in registry.module(owner).listed_ids(remote=remote).items()
        if (wanted in id.lower() or fnmatchcase(id.lower(), wanted)) and (path or not local)
    ]
