"""Options that read the same from Python, the command line and a recipe."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from types import UnionType
from typing import Any, get_args, get_origin

import numpy as np

from offlinekit.core.errors import DataError, UsageError
from offlinekit.core.types import IndexArray, Json


@dataclass(frozen=True)
class Options:
    """A frozen set of options, each named as its flag is. It fails when built, not when used.

    Values are converted to their annotated types: one item serves for a sequence, and text of the
    form `KEY=VALUE` for a mapping. Subclasses add their own rules in `check`.
    """

    def __post_init__(self) -> None:
        for option in fields(self):
            value = converted(getattr(self, option.name), option.type, flag(option.name))
            object.__setattr__(self, option.name, value)
        self.check()

    def check(self) -> None:
        """Raise UsageError if the options make no sense, whatever the data."""

    def given(self) -> Json:
        """Return the options that differ from their defaults."""
        default = {
            option.name: option.default_factory()
            if callable(option.default_factory)
            else option.default
            for option in fields(self)
        }
        return {
            name: getattr(self, name) for name in default if getattr(self, name) != default[name]
        }

    def require_at_least(self, least: float, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value < least:
                raise UsageError(f"{flag(name)} must be at least {least}, not {value}.")

    def require_beside(self, name: str, *needed: str) -> None:
        """Refuse an option that would be ignored without one of some others."""
        given = self.given()
        if name in given and not given.keys() & {*needed}:
            raise UsageError(f"{flag(name)} goes with {' or '.join(map(flag, needed))}.")


def flag(name: str) -> str:
    return "--" + {"format": "from", "imports": "import"}.get(name, name).replace("_", "-")


def converted(value: Any, kind: Any, option: str) -> Any:
    """Return `value` as the type `kind`; of a union, its first member."""
    if isinstance(kind, UnionType):
        if value is None and type(None) in get_args(kind):
            return None
        kind = get_args(kind)[0]
    if get_origin(kind) is Mapping:
        return _as_mapping(value, option)
    if get_origin(kind) is Sequence:
        return tuple(converted(item, get_args(kind)[0], option) for item in _as_list(value))
    if kind is str:
        return _as_text(value, option)
    if kind is bool:
        if (word := str(value).strip().lower()) not in ("true", "false"):
            raise UsageError(f"{option} takes true or false, not {value!r}.")
        return word == "true"
    if kind is float:
        return number(value, option)
    if kind is int:
        if isinstance(value, Integral) and not isinstance(value, bool):
            return int(value)
        if not number(value, option).is_integer():
            raise UsageError(f"{option} takes a whole number, not {value!r}.")
        return int(float(value))
    return value


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range | np.ndarray) else [value]


def _as_text(value: Any, option: str) -> str:
    if isinstance(value, slice):
        value = ":".join("" if x is None else str(x) for x in (value.start, value.stop, value.step))
    if isinstance(value, list | tuple | range | np.ndarray):
        return ",".join(_as_text(item, option) for item in value)
    if isinstance(value, type) and issubclass(value, np.generic):
        value = np.dtype(value)
    if isinstance(value, bool) or not isinstance(value, str | Real | os.PathLike | np.dtype):
        raise UsageError(f"{option} takes text or a number, not {value!r}.")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _as_mapping(value: Any, option: str) -> dict[str, str]:
    """A bare `KEY` has the value "", which each option reads in its own way."""
    if isinstance(value, Mapping):
        return {str(key): _as_text(item, option) for key, item in value.items()}
    result: dict[str, str] = {}
    for text in _as_list(value):
        key, _, item = (part.strip() for part in _as_text(text, option).partition("="))
        if not key or key in result:
            raise UsageError(f"{option} {text}: {f'{key} is given twice' if key else 'no name'}.")
        result[key] = item
    return result


def number(value: Any, option: str) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise UsageError(f"{option} takes a number, such as 0.5, not {value!r}.")


def parse_indices(text: str, option: str) -> list[slice | int]:
    """Parse a list such as `0:3,6,-1`, whose members mean what they do in Python."""
    whole = r"\s*(-?\d{1,18})?\s*"
    parts: list[slice | int] = []
    for part in text.split(","):
        match = re.fullmatch(rf"{whole}(:{whole}(?::{whole})?)?", part)
        if not match or not part.strip() or (match[4] and int(match[4]) < 1):
            raise UsageError(f"{option}: {text!r} is not a list of indices such as 0:3,6 or -1.")
        start, stop, step = (x and int(x) for x in match.group(1, 3, 4))
        parts.append(slice(start, stop, step) if match[2] else int(match[1]))
    return parts


def indices(text: str, option: str, count: int, noun: str, where: str) -> IndexArray:
    """Return the indices that `text` lists. Unlike Python's, a slice may not pass the end."""
    chosen = []
    for part in parse_indices(text, option):
        bounds = (part.start, part.stop) if isinstance(part, slice) else (part, part + 1)
        if any(bound is not None and abs(bound) > count for bound in bounds):
            raise DataError(
                f"{where}: {option} asks for {text}, but there are {count:,} {noun}. Ask for fewer."
            )
        chosen.append(np.atleast_1d(np.arange(count)[part]))
    return np.concatenate(chosen)
