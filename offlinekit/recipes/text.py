"""Calls as text: the TOML of a recipe, and shell commands that give the same arrays."""

import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from offlinekit.base.call import INPUT
from offlinekit.base.messages import UsageError, flag_of
from offlinekit.base.types import Json
from offlinekit.recipes.file import FIRST_LINE, LAST_LINE
from offlinekit.recipes.plan import PLACEHOLDER, Source, Step, key_of
from offlinekit.storage.inputs import digest_of_lines, read_text


class Raw(str):
    """Text that is to keep its meaning in a recipe: `@STEP`, or `{parameter}`."""


class RecipeText:
    """A recipe that is being written, step by step."""

    def __init__(self) -> None:
        self.parameters = _Tables()
        self.steps = _Tables()
        self.comments: list[str] = []

    def parameter(self, name: str, help: str, default: str | None = None) -> Raw:
        """Add a parameter, unless it has that very one, and return what stands for it."""
        table = {"help": help} if default is None else {"default": default, "help": help}
        return Raw(f"{{{self.parameters.add(name, table)}}}")

    def step(
        self, command: str, inputs: Mapping[str, Sequence[str]], options: Mapping[str, Any]
    ) -> Raw:
        """Add a step, unless it has that very one, and return what stands for its result."""
        table: Json = {"command": command}
        for role, group in inputs.items():
            sources = [self._held(role, _as_path(each)) for each in group]
            if sources:
                table[key_of(role)] = sources[0] if len(sources) == 1 else sources
        for name, value in options.items():
            table[key_of(name)] = self._held(name, value)
        return Raw(f"@{self.steps.add(command, table)}")

    def steps_of(self, step: Step) -> Raw:
        """Add a step of another recipe, after those that it needs. Its output is left out."""
        call = step.call.with_inputs(lambda role, source: self._source(source))
        options = {}
        for name, value in call.written.items():
            options[f"{name}?" if name in step.optional else name] = value
        for name, value in step.saving.items():
            if name in ("tags", "image_codec"):
                options[name] = value
        return self.step(step.operation.name, call.inputs, options)

    def _source(self, source: Source) -> str:
        if isinstance(source, Step):
            return self.steps_of(source)
        return json.dumps(source) if isinstance(source, Mapping) else str(source)

    def extend(self, step: str, **options: Any) -> None:
        """Give more options to the step that `@NAME` stands for."""
        for name, value in options.items():
            self.steps[step.removeprefix("@")][key_of(name)] = self._held(name, value)

    def _held(self, name: str, value: Any) -> Any:
        """Return a value in a form that a recipe gives back unchanged."""
        if isinstance(value, Raw):
            return str(value)
        if isinstance(value, Mapping):
            # Among pairs, empty text is a value.
            return {
                self._held(name, k): item and self._held(name, item) for k, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._held(name, item) for item in value]
        if not isinstance(value, str):
            return value
        if not value or re.search("[\ud800-\udfff]", value):
            raise UsageError(
                f"{key_of(name)}: a recipe cannot hold {value!r}, which is empty or not Unicode. "
                "Write this command's output to a file."
            )
        if not PLACEHOLDER.search(value):
            return value
        brace = self.parameter("brace", "Stands where a { would start a parameter.", "{")
        return PLACEHOLDER.sub(lambda match: brace + match[0][1:], value)

    def __str__(self) -> str:
        lines = [FIRST_LINE, *(f"# {_escaped(comment)}" for comment in self.comments)]
        if self.parameters:
            lines += ["", "[parameters]"]
            lines += [f"{name} = {_toml(table)}" for name, table in self.parameters.items()]
        for name, table in self.steps.items():
            lines += ["", f"[steps.{_toml_key(name)}]"]
            for key, value in table.items():
                if (key, value) != ("command", name):
                    lines.append(f"{_toml_key(key)} = {_toml(value)}")
        body = "\n".join([*lines, "", ""])
        return body + _last_line(body)


def _last_line(body: str) -> str:
    return f"{LAST_LINE} ({digest_of_lines([body])[:8]}).\n"


def is_as_printed(path: Path) -> bool:
    """Whether a file is a recipe that offlinekit wrote, and that nobody has edited."""
    text = read_text(path)
    body = text.rpartition(LAST_LINE)[0]
    return text == body + _last_line(body)


class _Tables(dict[str, Json]):
    """Steps or parameters by name. One that is added twice is there once."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def add(self, stem: str, table: Json) -> str:
        """Return a table's name. A new one gets `stem`, or `stem-2` and so on."""
        key = repr(table)
        while key not in self._names:
            self._counts[stem] += 1
            name = stem if self._counts[stem] == 1 else f"{stem}-{self._counts[stem]}"
            if name not in self:
                self[name], self._names[key] = table, name
        return self._names[key]


def _as_path(source: str) -> str:
    """In a recipe, @ starts a step and ~ the home folder."""
    return f"./{source}" if not isinstance(source, Raw) and source[:1] in ("@", "~") else source


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = [f"{_toml_key(key)} = {_toml(item)}" for key, item in value.items()]
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, bool | int | float):
        return repr(value).lower()
    text = str(value).replace("\\", "\\\\").replace('"', '\\"')
    return f'"{_escaped(text)}"'


def _toml_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _toml(key)


def _escaped(text: str) -> str:
    """Spell a line break or an escape code as TOML does, so that the text is safe to print."""
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)


def commands(steps: list[Step], folder: str, saving: Mapping[str, Any]) -> list[str]:
    """Return a shell command per step. Results that are no output go to `folder/steps`.

    `saving` has the options of `save` that hold for every output.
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
        words += _arguments(inputs | step.call.written | step.saving_with(saving))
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
