"""The stages, by name: each module beside this one, and those of plug-ins.

It imports no stage until one is asked for, so that `offlinekit --help` stays quick.
"""

import os
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from offlinekit.base.plugins import load_plugins

if TYPE_CHECKING:
    from offlinekit.stages.stage import Stage

FOLDER = os.path.dirname(__file__)
# The commands that are not stages. No plug-in may take one of their names.
OTHER_COMMANDS = ("convert", "export", "run", "list", "info", "stats", "check", "diff", "report")


def built_in() -> list[str]:
    """Each is the function of its name, in the module of its name."""
    return [
        "absorb",
        "apply",
        "clean",
        "derive",
        "edit",
        "mask",
        "mix",
        "normalize",
        "resample",
        "select",
    ]


@cache
def plug_ins() -> dict[str, "Stage"]:
    found = load_plugins("offlinekit.stages", [*built_in(), *OTHER_COMMANDS], _stage_of)
    return {stage.name: stage for stage in found.values()}


def names() -> list[str]:
    return [*built_in(), *plug_ins()]


def find(name: str) -> "Stage | None":
    if name in built_in():
        return _stage_of(name, getattr(import_module(f"offlinekit.stages.{name}"), name))
    return plug_ins().get(name)


def _stage_of(name: str, function: Any) -> "Stage":
    stage: Stage | None = getattr(function, "stage", None)
    if stage is None:
        raise TypeError("it is not a function with the decorator offlinekit.extend.stage")
    if stage.name != name.replace("_", "-"):
        raise ValueError(f"its entry point must have the function's name, {stage.name}")
    return stage
