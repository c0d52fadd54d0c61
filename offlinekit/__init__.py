"""Prepare data for offline reinforcement learning and imitation learning.

The names in `__all__`, and `offlinekit.training`, are the public API; all else is private. Each is
imported on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from offlinekit.core.version import __version__

if TYPE_CHECKING:
    from offlinekit.api.catalogue import list_datasets
    from offlinekit.api.stages import absorb, derive, edit, mask, mix, normalize, select
    from offlinekit.core.dataset import Dataset
    from offlinekit.core.errors import DataError, OfflinekitError, UsageError
    from offlinekit.inspection.stats import info, stats
    from offlinekit.inspection.verify import check, diff, report
    from offlinekit.io import convert, export, load, open, save, workers
    from offlinekit.recipes.run import run

_HOMES = {
    "io": ("open", "load", "save", "convert", "export", "workers"),
    "inspection.stats": ("info", "stats"),
    "api.stages": ("normalize", "absorb", "mix", "mask", "select", "edit", "derive"),
    "api.catalogue": ("list_datasets",),
    "inspection.verify": ("check", "diff", "report"),
    "recipes.run": ("run",),
    "core.dataset": ("Dataset",),
    "core.errors": ("OfflinekitError", "DataError", "UsageError"),
}

__all__ = [
    "DataError",
    "Dataset",
    "OfflinekitError",
    "UsageError",
    "__version__",
    "absorb",
    "check",
    "convert",
    "derive",
    "diff",
    "edit",
    "export",
    "info",
    "list_datasets",
    "load",
    "mask",
    "mix",
    "normalize",
    "open",
    "report",
    "run",
    "save",
    "select",
    "stats",
    "workers",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"offlinekit.{home}"), name)
        raise AttributeError(f"module 'offlinekit' has no attribute {name!r}")

    def __dir__():
        return __all__
