"""Finds the stages and formats that other packages add, by their entry points."""

import os
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

Plugin = TypeVar("Plugin")


def load_plugins(
    group: str, taken: Collection[str], accept: Callable[[str, Any], Plugin]
) -> dict[str, Plugin]:
    """Return what `accept` makes of each entry point's name and object, by name.

    One that fails to import, that `accept` raises an error for, or whose name is `taken`, gives a
    warning and is left out.
    """
    found: dict[str, Plugin] = {}
    for point in _entry_points(group):
        try:
            if point.name in taken or point.name in found:
                raise ValueError("that name is taken")
            found[point.name] = accept(point.name, point.load())
        except (Exception, SystemExit) as error:
            from offlinekit.base.messages import warn  # `--help` does without logging.

            package = point.dist.name if point.dist else point.module
            warn(
                "broken-plug-in",
                f"Left out the plug-in {point.name} ({point.value}): {type(error).__name__}: "
                f"{str(error).rstrip('.')}. Mend or uninstall the package {package}.",
            )
    return found


def _entry_points(group: str) -> list["EntryPoint"]:
    if not is_any_installed():
        return []
    from importlib.metadata import entry_points

    return sorted(entry_points(group=group), key=lambda point: point.name)


@cache
def is_any_installed() -> bool:
    """Importing importlib.metadata takes as long as importing click, so look before doing it."""
    return any(_holds_plug_in(folder or ".") for folder in sys.path)


def _holds_plug_in(folder: str) -> bool:
    try:
        names = os.listdir(folder)
    except OSError:
        return False
    for name in names:
        if not name.endswith("-info"):
            continue
        with suppress(OSError), open(os.path.join(folder, name, "entry_points.txt"), "rb") as file:
            if b"[offlinekit." in file.read():
                return True
    return False
