"""Reads a recipe file, and gives its parameters their values."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from offlinekit.base.messages import DataError, Setting, UsageError, suggestion
from offlinekit.base.options import scalar
from offlinekit.base.types import Json, PathLike
from offlinekit.formats.provenance import is_stream, name_of_stream, read_stream, watch
from offlinekit.storage.inputs import decode_text, read_text

_PACKAGE = Path(__file__).parents[1]
# Inside the package when it is installed from a wheel; beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_SECTIONS = ("format_version", "description", "parameters", "steps")
FORMAT_VERSION = 1
# A recipe that offlinekit printed has both, so one that was cut short is told from a whole one.
FIRST_LINE, LAST_LINE = "# An offlinekit recipe.", "# End of the recipe"


@dataclass(frozen=True)
class Parameter:
    help: str = ""
    # None if it must be set.
    default: Any = None


@dataclass(frozen=True)
class Recipe:
    name: str
    # Where it came from. The options in its messages are spelt as its reader wrote them.
    origin: Literal["file", "shipped", "pipe"]
    description: str
    parameters: Mapping[str, Parameter]
    steps: Mapping[str, Json]

    def values(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return every parameter's value. Text is read as the type of the parameter's default."""
        for name in settings:
            step, dot, _ = name.partition(".")
            if name not in self.parameters and not (dot and step in self.steps):
                raise UsageError(
                    f"{self.name} has no parameter {name!r}. {suggestion(name, self.parameters)}"
                )
        values: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            if name in settings:
                value = settings[name]
            else:
                # A default such as "{expert}" is the value of that earlier parameter.
                earlier = {f"{{{other}}}": value for other, value in values.items()}
                value = earlier.get(str(parameter.default), parameter.default)
            values[name] = self._converted(name, value)
        return values

    def _converted(self, name: str, value: Any) -> Any:
        parameter = self.parameters[name]
        text = value.strip() if isinstance(value, str) else None
        if value is None or (text == "" and parameter.default is None):
            setting = Setting("parameters", {name: "..."})
            raise UsageError(f"{self.name} needs " + setting + f" {parameter.help}".rstrip())
        kind = type(parameter.default)
        if kind is int and text == "all":
            return value
        return scalar(value, kind, f"The parameter {name}") if kind in (bool, int, float) else value


def shipped() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in CONFIGS.glob("*.toml")))


def read_recipe(recipe: PathLike) -> Recipe:
    """Read a file or a pipe, or the recipe of that name that ships with offlinekit."""
    name = os.fspath(recipe)
    origin: Literal["file", "shipped", "pipe"]
    if is_stream(recipe):
        origin, text, name = "pipe", decode_text(read_stream(name)), name_of_stream(name)
    elif os.path.isfile(name):
        watch(name)
        origin, text = "file", read_text(name)
    elif name in shipped():
        watch(shipped()[name])
        origin, text = "shipped", read_text(shipped()[name])
    else:
        raise DataError(f"{name}: there is no such recipe or file. {suggestion(name, shipped())}")
    _require_whole(text, name, is_piped=origin == "pipe")
    try:
        content = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise DataError(
            f"{name}: this is not valid TOML: {error}. Text needs straight quotes, and a backslash "
            "needs 'single' ones."
        ) from error
    version = content.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise DataError(
            f"{name}: this is recipe version {version}, and this offlinekit reads version "
            f"{FORMAT_VERSION}. Upgrade offlinekit to run it."
        )
    for key in content:
        if key not in _SECTIONS:
            raise DataError(f"{name}: {key} is no part of a recipe. {suggestion(key, _SECTIONS)}")
    steps, parameters = content.get("steps"), content.get("parameters", {})
    if not (steps and isinstance(steps, dict) and all(isinstance(s, dict) for s in steps.values())):
        raise DataError(f"{name}: it has no steps of the right form. Start each with [steps.NAME].")
    if not isinstance(parameters, dict):
        raise DataError(f"{name}: parameters must be a table. Start it with [parameters].")
    known = {
        key: _parameter(value, f"{name}: parameter {key}") for key, value in parameters.items()
    }
    return Recipe(name, origin, str(content.get("description", "")), known, steps)


def _require_whole(text: str, name: str, *, is_piped: bool) -> None:
    is_printed = text.startswith(FIRST_LINE) or FIRST_LINE.startswith(text)
    if is_printed and f"\n{LAST_LINE}" not in text:
        raise DataError(
            f"{name}: this recipe is cut short, so the command before failed. "
            + ("Its own message says why." if is_piped else "Make the file again.")
        )
    if is_piped and text.lstrip().startswith("{"):
        raise DataError(f"{name}: this is JSON, and an input has to be a recipe, as -o - prints.")


def _parameter(value: Any, where: str) -> Parameter:
    if not isinstance(value, dict):
        return Parameter(default=value)
    for key in value:
        if key not in ("help", "default"):
            raise DataError(f"{where}: {key} is not known. A parameter has only help and default.")
    return Parameter(str(value.get("help", "")), value.get("default"))
