"""Reads and extends the sections of a docstring, such as `Args:`."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any


def docstring_sections(documented: object) -> dict[str, str]:
    """Split a docstring at lines such as `Args:`. What comes before the first has the key ""."""
    text = inspect.cleandoc(documented.__doc__ or "")
    titles = r"^(Args|Attributes|Returns|Raises|Examples):\n"
    first, *rest = re.split(titles, text, flags=re.MULTILINE)
    sections = {"": first.strip()}
    for title, body in zip(rest[::2], rest[1::2], strict=True):
        sections[title] = body.rstrip()
    return sections


def documented_arguments(documented: object) -> dict[str, str]:
    """Return the text of each entry under `Args:`; for a class, under those of its bases too."""
    helps: dict[str, str] = {}
    for each in reversed(getattr(documented, "__mro__", [documented])):
        section = docstring_sections(each).get("Args", "")
        _, *entries = re.split(r"^    \**(\w+): ", section, flags=re.MULTILINE)
        for name, text in zip(entries[::2], entries[1::2], strict=True):
            helps[name] = " ".join(text.split())
    return helps


def add_documented_arguments(function: Callable[..., Any], helps: Mapping[str, str]) -> None:
    """Add to `Args:` the parameters that are explained elsewhere."""
    sections = docstring_sections(function)
    lines = [sections["Args"]] if "Args" in sections else []
    explained = re.findall(r"^    \**(\w+): ", "".join(lines), flags=re.MULTILINE)
    helps = {**helps, **documented_arguments(function)}
    for name in inspect.signature(function).parameters:
        if name not in explained and helps.get(name):
            lines.append(f"    {name}: {helps[name]}")
    if lines:
        sections["Args"] = "\n".join(lines)
        titled = (f"{title}:\n{text}" if title else text for title, text in sections.items())
        function.__doc__ = "\n\n".join(titled)
