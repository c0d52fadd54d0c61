"""The stages, by name: our own, and those of plug-ins.

It imports no stage until one is asked for, so that `offlinekit --help` stays quick.
"""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from offlinekit.base.plugins import load_plugins

if TYPE_CHECKING:
    from offlinekit.base.call import Operation

# Each is the function of its name, in the module of its name.
BUILT_IN = (
    "absorb",
    "apply",
    "clean",
    "derive",
    "edit",
    "mask",
    "mix",
    "normalize",
    "require",
    "resample",
    "select",
)
# The commands that are not stages. No plug-in may take one of their names.
WRITING_COMMANDS = ("convert", "export", "run")
LOOKING_COMMANDS = ("list", "info", "stats", "check", "diff", "report", "recipe", "verify")
OTHER_COMMANDS = (*WRITING_COMMANDS, *LOOKING_COMMANDS)


@cache
def plug_ins() -> dict[str, "Operation"]:
    found = load_plugins("offlinekit.stages", [*BUILT_IN, *OTHER_COMMANDS], _operation_of)
    return {operation.name: operation for operation in found.values()}


def names() -> list[str]:
    return [*BUILT_IN, *plug_ins()]


def find(name: str) -> "Operation | None":
    if name in BUILT_IN:
        module = import_module(f"offlinekit.stages.{name}")
        return _operation_of(name, getattr(module, name))
    return plug_ins().get(name)


def _operation_of(name: str, function: Any) -> "Operation":
    operation: Operation | None = getattr(function, "operation", None)
    if operation is None:
        raise TypeError("it is not a function with the decorator offlinekit.extend.stage")
    if operation.name != name.replace("_", "-"):
        raise ValueError(f"its entry point must have the function's name, {operation.name}")
    return operation
