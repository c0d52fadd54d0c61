"""A recipe's steps as shell commands that give the same arrays."""

import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from offlinekit.core.options import Options, flag
from offlinekit.recipes.plan import Step


def commands(steps: list[Step], folder: str, tags: Mapping[str, str]) -> list[str]:
    """Return a line per step. Results that are no output go to `folder/steps`."""

    def path(source: Step | str) -> str:
        if isinstance(source, Step):
            between = f"steps/{source.name}.{'json' if source.command == 'stats' else 'hdf5'}"
            source = os.path.join(folder, source.output or between)
        return f"./{source}" if source.startswith("-") else source

    lines = []
    for step in steps:
        words = ["offlinekit", step.command, *map(path, step.inputs.get("input", ()))]
        for key in (key for key in step.inputs if key != "input"):
            words += [word for source in step.inputs[key] for word in (flag(key), path(source))]
        words += _arguments(step.options)
        if step.gives_dataset and step.output:
            words += _arguments(replace(step.saving, tag={**step.saving.tag, **tags}))
        lines.append(shlex.join([*words, "-o", path(step)]))
    return lines


def _arguments(options: Options) -> Iterator[str]:
    # Not `options.given()`, which a subclass may narrow to what a manifest can hold.
    for name, value in Options.given(options).items():
        if value is True:
            yield flag(name)
            continue
        for text in _texts(name, value):
            yield from [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]


def _texts(name: str, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    if name == "image_size":
        return ["x".join(map(str, value))]
    return [str(item) for item in (value if isinstance(value, tuple) else [value])]
