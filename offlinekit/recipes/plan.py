"""Turns a recipe into checked steps. Every mistake in the file shows here, before any work."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import PurePath
from typing import Any

from offlinekit.core.errors import DataError, UsageError, require_choice, suggestion
from offlinekit.core.options import Options, converted, flag
from offlinekit.core.types import Json
from offlinekit.formats import registry
from offlinekit.formats.exporting import WriteOptions
from offlinekit.formats.options import ReadOptions
from offlinekit.inspection.stats import Stats
from offlinekit.recipes.file import Recipe
from offlinekit.stages.absorb import Absorb
from offlinekit.stages.derive import Derive
from offlinekit.stages.edit import Edit
from offlinekit.stages.mask import Mask
from offlinekit.stages.mix import Mix
from offlinekit.stages.normalize import Normalize
from offlinekit.stages.select import Select
from offlinekit.storage.hdf5.compression import COMPRESSIONS


@dataclass(frozen=True)
class Export(WriteOptions):
    to: str = ""

    def check(self) -> None:
        require_choice("--to", self.to, registry.WRITABLE)
        require_choice("--compression", self.compression, COMPRESSIONS)


@dataclass(frozen=True)
class Saving(Options):
    """The options of a step whose output is a canonical file."""

    compression: str = "auto"
    tag: Mapping[str, str] = field(default_factory=dict)

    def check(self) -> None:
        require_choice("--compression", self.compression, COMPRESSIONS)


COMMANDS: dict[str, type[Options]] = {
    "convert": ReadOptions,
    "select": Select,
    "mask": Mask,
    "mix": Mix,
    "edit": Edit,
    "derive": Derive,
    "normalize": Normalize,
    "absorb": Absorb,
    "stats": Stats,
    "export": Export,
}
_PLACEHOLDER = re.compile(r"\{([\w-]+)\}")


@dataclass(frozen=True)
class Step:
    name: str
    command: str
    options: Options
    # By key (`input`, `expert`, `offline`, `stats`): earlier steps, or paths.
    inputs: Mapping[str, Sequence["Step | str"]]
    output: str | None
    saving: Saving

    @property
    def gives_dataset(self) -> bool:
        return self.command not in ("stats", "export")

    @property
    def needs(self) -> list["Step"]:
        return [each for group in self.inputs.values() for each in group if isinstance(each, Step)]


def plan(recipe: Recipe, settings: Mapping[str, Any], seed: int = 0) -> list[Step]:
    """Return the steps that lead to an output, in order. `settings` may hold `STEP.KEY` too."""
    planner = _Planner(recipe.values(settings), seed)
    for name, keys in recipe.steps.items():
        overrides = {
            k.partition(".")[2]: v for k, v in settings.items() if k.startswith(f"{name}.")
        }
        try:
            planner.add(name, keys, overrides)
        except UsageError as error:
            raise DataError(f"{recipe.name}: step {name}: {error}") from error
    needed = {step.name for step in planner.steps if step.output}
    if not needed:
        raise DataError(f'{recipe.name}: no step writes anything. Give one an output = "NAME".')
    for step in reversed(planner.steps):
        needed |= {each.name for each in step.needs if step.name in needed}
    return [step for step in planner.steps if step.name in needed]


class _Planner:
    def __init__(self, parameters: Mapping[str, Any], seed: int) -> None:
        self.parameters, self.seed = parameters, seed
        self.steps: list[Step] = []
        # What each name stands for: a step that is switched off hands on its input.
        self.named: dict[str, Sequence[Step | str]] = {}
        self.latest: Sequence[Step | str] = []

    def add(self, name: str, written: Json, overrides: Json) -> None:
        if not re.fullmatch(r"\w[\w-]*", name):
            raise UsageError("a step's name may hold only letters, digits, - and _.")
        keys = {_option_name(key): value for key, value in (*written.items(), *overrides.items())}
        command = str(keys.pop("command", name))
        require_choice("command", command, COMMANDS)
        input_keys = [
            "input",
            *{"mix": ["expert", "offline"], "normalize": ["stats"]}.get(command, []),
        ]
        saving_keys = [] if command in ("stats", "export") else ["compression", "tag"]
        option_keys = [option.name for option in fields(COMMANDS[command])]
        _require_known(keys, command, [*input_keys, *option_keys, *saving_keys, "output", "when"])

        inputs = {key: self._inputs(key, keys.pop(key)) for key in input_keys if key in keys}
        if not inputs.keys() & {"input", "expert", "offline"}:
            inputs["input"] = list(self.latest)
        keys = {key: self._filled(key, value) for key, value in keys.items()}
        is_on = _is_on(keys.pop("when", True))
        keys = {key: value for key, value in keys.items() if value != ""}
        output = self._output(keys.pop("output", None), command)
        if not is_on:
            if output and saving_keys:
                raise UsageError(
                    "a step with an output cannot be off. Write it in a step of its own."
                )
            self.named[name] = inputs.get("input", []) if saving_keys else []
            self.latest = self.named[name] or self.latest
            return

        saving = Saving(**{key: keys.pop(key) for key in saving_keys if key in keys})
        options = COMMANDS[command](**({"seed": self.seed} if "seed" in option_keys else {}) | keys)
        step = Step(name, command, options, inputs, output, saving)
        _require_inputs(step)
        self.steps.append(step)
        self.named[name] = [step]
        self.latest = [step] if step.gives_dataset else self.latest

    def _inputs(self, key: str, written: Any) -> list[Step | str]:
        inputs: list[Step | str] = []
        for each in written if isinstance(written, list) else [written]:
            # References are read before parameters are filled in, so a path may start with @.
            if isinstance(each, str) and each.startswith("@"):
                if each[1:] not in self.named:
                    known = suggestion(each, (f"@{name}" for name in self.named))
                    raise UsageError(f"{key}: {each} is not an earlier step. {known}")
                inputs += self.named[each[1:]]
            elif isinstance(each, str) and each in self.named and not os.path.exists(each):
                raise UsageError(f'{key}: {each} is a step, not a file. Write "@{each}".')
            else:
                paths = converted(self._filled(key, each), Sequence[str], key)
                inputs += [os.path.expanduser(path) for path in paths if path]
        return inputs

    def _filled(self, key: str, value: Any) -> Any:
        """Put parameters in for their `{names}`. One that stands alone keeps its type."""
        if isinstance(value, list):
            return [each for item in value if (each := self._filled(key, item)) != ""]
        if isinstance(value, dict):
            return {
                self._filled(key, name): self._filled(key, item) for name, item in value.items()
            }
        if not isinstance(value, str):
            return value
        for name in _PLACEHOLDER.findall(value):
            if name not in self.parameters:
                raise UsageError(
                    f"{key}: {{{name}}} is no parameter. {suggestion(name, self.parameters)}"
                )
        if whole := _PLACEHOLDER.fullmatch(value):
            return self.parameters[whole[1]]
        return _PLACEHOLDER.sub(lambda match: converted(self.parameters[match[1]], str, key), value)

    def _output(self, output: Any, command: str) -> str | None:
        if output is None:
            if command == "export":
                raise UsageError('an export needs an output = "NAME".')
            return None
        path = PurePath(converted(output, str, "output"))
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in str(path):
            raise UsageError(f"output: {output!r} must be a name inside the output folder.")
        for step in self.steps:
            if step.output and (
                path.is_relative_to(step.output) or PurePath(step.output).is_relative_to(path)
            ):
                raise UsageError(
                    f"output: step {step.name} writes {step.output}. Choose another name."
                )
        return str(path)


def _option_name(key: str) -> str:
    name = key.lstrip("-").replace("-", "_")
    return {"from": "format", "import": "imports"}.get(name, name)


def _is_on(when: Any) -> bool:
    return str(when).strip().lower() not in ("", "false", "no", "off", "none", "0", "0.0", "[]")


def _require_known(keys: Json, command: str, known: list[str]) -> None:
    for key in keys:
        if key not in known:
            spelled = [flag(name)[2:] for name in dict.fromkeys(known)]
            name = flag(key)[2:]
            raise UsageError(f"{name} is not an option of {command}. {suggestion(name, spelled)}")


def _require_inputs(step: Step) -> None:
    for key, group in step.inputs.items():
        for each in group:
            if isinstance(each, Step) and not (
                each.command == "stats" if key == "stats" else each.gives_dataset
            ):
                wanted = "statistics" if key == "stats" else "a dataset"
                raise UsageError(
                    f"{key}: @{each.name} is {each.command}, which does not give {wanted}."
                )
    counts = [len(step.inputs.get(key, ())) for key in ("input", "expert", "offline")]
    if isinstance(step.options, Mix):
        step.options.check_inputs(*counts)
    elif counts[0] == 0 or (counts[0] > 1 and step.command not in ("convert", "stats")):
        raise UsageError(f'input: {step.command} takes one, not {counts[0]}: a path, or "@STEP".')
    if len(step.inputs.get("stats", ())) > 1:
        raise UsageError("stats: give one step or file.")
    if step.command == "convert" and step.needs and step.options != ReadOptions():
        raise UsageError("input: reading options apply to files. Use `edit` on an earlier step.")
