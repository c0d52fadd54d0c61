"""Prepare data for offline reinforcement learning and imitation learning.

The names in `__all__`, `offlinekit.training` and `offlinekit.extend` are the public API; all else
is private. Each is imported on first use, so that the command line starts quickly.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from offlinekit.base.version import __version__

if TYPE_CHECKING:
    from offlinekit.base.messages import DataError, OfflinekitError, UsageError
    from offlinekit.dataset.dataset import Dataset
    from offlinekit.inspection.check import check
    from offlinekit.inspection.diff import diff
    from offlinekit.inspection.info import info
    from offlinekit.inspection.report import report
    from offlinekit.inspection.stats import stats
    from offlinekit.io import (
        convert,
        export,
        from_arrays,
        from_episodes,
        list_datasets,
        load,
        open,
        save,
        workers,
    )
    from offlinekit.recipes.record import recipe, verify
    from offlinekit.recipes.run import run
    from offlinekit.stages.absorb import absorb
    from offlinekit.stages.apply import apply
    from offlinekit.stages.clean import clean
    from offlinekit.stages.derive import derive
    from offlinekit.stages.edit import edit
    from offlinekit.stages.mask import mask
    from offlinekit.stages.mix import mix
    from offlinekit.stages.normalize import normalize
    from offlinekit.stages.require import require
    from offlinekit.stages.resample import resample
    from offlinekit.stages.select import select
    from offlinekit.storage.outputs import writing

# Why offlinekit cannot run on this system, if it cannot. It forks, and it locks files.
_UNSUPPORTED_SYSTEM = (
    ""
    if hasattr(os, "register_at_fork")
    else "offlinekit needs Linux or macOS. On Windows, use WSL."
)

# Any other name is a stage, in the module of that name.
_HOMES = {
    "io": (
        "open",
        "from_arrays",
        "from_episodes",
        "load",
        "save",
        "convert",
        "export",
        "list_datasets",
        "workers",
    ),
    "inspection.stats": ("stats",),
    "inspection.info": ("info",),
    "inspection.check": ("check",),
    "inspection.diff": ("diff",),
    "inspection.report": ("report",),
    "recipes.run": ("run",),
    "recipes.record": ("recipe", "verify"),
    "storage.outputs": ("writing",),
    "dataset.dataset": ("Dataset",),
    "base.messages": ("OfflinekitError", "DataError", "UsageError"),
}

__all__ = [
    "DataError",
    "Dataset",
    "OfflinekitError",
    "UsageError",
    "__version__",
    "absorb",
    "apply",
    "check",
    "clean",
    "convert",
    "derive",
    "diff",
    "edit",
    "export",
    "from_arrays",
    "from_episodes",
    "info",
    "list_datasets",
    "load",
    "mask",
    "mix",
    "normalize",
    "open",
    "recipe",
    "report",
    "require",
    "resample",
    "run",
    "save",
    "select",
    "stats",
    "verify",
    "workers",
    "writing",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'offlinekit' has no attribute {name!r}")
        if _UNSUPPORTED_SYSTEM:
            raise ImportError(_UNSUPPORTED_SYSTEM)
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"offlinekit.{home}"), name)
        return getattr(import_module(f"offlinekit.stages.{name}"), name)

    def __dir__():
        return __all__
