"""A recipe's steps as shell commands that give the same arrays."""

import os
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from offlinekit.base.messages import flag_of
from offlinekit.recipes.plan import Source, Step


def commands(steps: list[Step], folder: str, saving: Mapping[str, Any]) -> list[str]:
    """Return a line per step. Results that are no output go to `folder/steps`.

    `saving` has the options of `save` that hold for every canonical output.
    """

    def path(source: Source) -> str:
        if isinstance(source, Step):
            ending = "json" if source.command.gives == "statistics" else "hdf5"
            source = os.path.join(folder, source.output or f"steps/{source.name}.{ending}")
        return f"./{source}" if str(source).startswith("-") else str(source)

    lines = []
    for step in steps:
        inputs = {key: [path(source) for source in group] for key, group in step.inputs.items()}
        words = ["offlinekit", step.command.name, *inputs.pop("input", ())]
        words += _arguments(inputs | step.written)
        if step.command.gives == "a dataset" and step.output:
            tags = {**step.saving.get("tags", {}), **saving.get("tags", {})}
            words += _arguments({**step.saving, **saving, "tags": tags})
        lines.append(" ".join(map(_quoted, [*words, "-o", path(step)])))
    return lines


def _arguments(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = flag_of(name)
        if value is True:
            yield flag
            continue
        if isinstance(value, tuple):  # One value of several parts, such as a width and a height.
            value = ",".join(map(str, value))
        elif isinstance(value, Mapping):
            value = [f"{key}={item}" for key, item in value.items()]
        for text in map(str, value if isinstance(value, list) else [value]):
            yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _quoted(word: str) -> str:
    """Spell a tab or an escape code as bash's $'...' does, so that the line is safe to print."""
    if word.isprintable():
        return shlex.quote(word)
    codes = (f"\\x{byte:02x}" for byte in os.fsencode(word))
    letters = (chr(byte) for byte in os.fsencode(word))
    kept = (
        c if c.isascii() and c.isalnum() else code for c, code in zip(letters, codes, strict=True)
    )
    return f"$'{''.join(kept)}'"
