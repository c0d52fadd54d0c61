"""A recipe's steps as shell commands that give the same arrays."""

import os
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from offlinekit.base.call import INPUT
from offlinekit.base.messages import flag_of
from offlinekit.recipes.plan import Source, Step


def commands(steps: list[Step], folder: str, saving: Mapping[str, Any]) -> list[str]:
    """Return a line per step. Results that are no output go to `folder/steps`.

    `saving` has the options of `save` that hold for every canonical output.
    """

    def path(source: Source) -> str:
        if isinstance(source, Step):
            ending = "json" if source.operation.gives == "statistics" else "hdf5"
            source = os.path.join(folder, source.output or f"steps/{source.name}.{ending}")
        return f"./{source}" if str(source).startswith("-") else str(source)

    lines = []
    for step in steps:
        inputs = dict(step.call.with_inputs(lambda role, source: path(source)).inputs)
        words = ["offlinekit", step.operation.name, *inputs.pop(INPUT)]
        words += _arguments(inputs | step.call.written)
        if step.operation.gives == "a dataset" and step.output:
            words += _arguments(step.saving_with(saving))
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
    escaped = ""
    for byte in os.fsencode(word):
        escaped += chr(byte) if bytes([byte]).isalnum() else f"\\x{byte:02x}"
    return f"$'{escaped}'"
