"""Turns a recipe into checked steps. Every mistake in the file shows here, before any work."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeAlias

from offlinekit import io
from offlinekit.base.messages import DataError, UsageError, flag_of, keyword_of, spelled, suggestion
from offlinekit.base.options import parameters_of, text_of
from offlinekit.base.types import Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.recipes.commands import Command, command_named
from offlinekit.recipes.file import Recipe

# An earlier step, a path or id, or a dataset that `run` was given.
Source: TypeAlias = "Step | str | Dataset"

_PLACEHOLDER = re.compile(r"\{([\w-]+)\}")


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    command: Command
    # As the recipe gives them, less the inputs; and those not at their defaults, as text.
    options: Mapping[str, Any]
    written: Json
    # By key: `input`, and the options that take datasets or statistics.
    inputs: Mapping[str, Sequence[Source]]
    output: str | None
    # The options of `save`, for a step that gives a dataset.
    saving: Mapping[str, Any]
    # The reading options whose keys end in `?`: only for the formats that take them.
    optional: Collection[str] = ()

    @property
    def needs(self) -> list["Step"]:
        return [each for group in self.inputs.values() for each in group if isinstance(each, Step)]


def plan(
    recipe: Recipe, settings: Mapping[str, Any], seed: int = 0, imports: Collection[str] = ()
) -> list[Step]:
    """Return the steps that lead to an output, in order.

    `settings` holds parameters, and options as `STEP.KEY`. `imports` are the modules whose
    functions the recipe may name.
    """
    planner = _Planner(recipe.values(settings), seed, imports)
    for name, keys in recipe.steps.items():
        overrides = {
            key.partition(".")[2]: value
            for key, value in settings.items()
            if key.startswith(f"{name}.")
        }
        try:
            planner.add(name, _by_keyword(keys), _by_keyword(overrides))
        except UsageError as error:
            fault = spelled(error.message, "recipe")
            raise DataError(f"{recipe.name}: step {name}: {fault}") from error
    needed = {step for step in planner.steps if step.output}
    if not needed:
        raise DataError(f'{recipe.name}: no step writes anything. Give one an output = "NAME".')
    for step in reversed(planner.steps):
        needed.update(step.needs if step in needed else ())
    return [step for step in planner.steps if step in needed]


class _Planner:
    def __init__(self, parameters: Mapping[str, Any], seed: int, imports: Collection[str]) -> None:
        self.parameters, self.seed, self.imports = parameters, seed, imports
        self.steps: list[Step] = []
        # What each step's name stands for. One that is switched off stands for its input.
        self.named: dict[str, Sequence[Source]] = {}
        # The default input: the latest step that gave a dataset.
        self.latest: Sequence[Source] = []

    def add(self, name: str, own: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        optional = {key[:-1] for key in own if key.endswith("?")} - {*overrides}
        keys = {key.removesuffix("?"): value for key, value in own.items()} | {**overrides}
        if not re.fullmatch(r"\w[\w-]*", name):
            raise UsageError("a step's name may hold only letters, digits, - and _.")
        command = command_named(str(keys.pop("command", name)))
        gives_dataset = command.gives == "a dataset"
        saving_keys = list(parameters_of(io.save)) if gives_dataset else []
        _require_known(keys, command, saving_keys)
        if optional and command.name != "convert":
            raise UsageError("only a reading option, in a convert step, may end in ?.")

        inputs = self._inputs(command, keys)
        when = keys.pop("when", True)
        conditions = when if isinstance(when, list) and when else [when]
        is_on = all(map(_is_on, [self._filled("when", each) for each in conditions]))
        keys = {key: self._filled(key, value) for key, value in keys.items()}
        keys = {key: value for key, value in keys.items() if not _is_blank(value)}
        output = self._output(keys.pop("output", None), command)
        if not is_on:
            if output and gives_dataset:
                raise UsageError(
                    "a step with an output cannot be off. Write it in a step of its own."
                )
            self.named[name] = inputs.get("input", []) if gives_dataset else []
            self.latest = self.named[name] or self.latest
            return

        saving = {key: keys.pop(key) for key in saving_keys if key in keys}
        saving = parameters_of(io.save).bind(saving).given
        options = ({"seed": self.seed} if "seed" in command.parameters else {}) | keys
        self._require_imported(command, options)
        _require_inputs(command, inputs)
        given = command.bind(inputs.get("input", ()), options | as_options(command, inputs)).given
        written = {key: value for key, value in given.items() if key not in inputs}
        step = Step(name, command, options, written, inputs, output, saving, optional)
        if twin := next((each for each in self.steps if _repeats(step, each)), None):
            self.named[name] = [twin]
            return
        self.steps.append(step)
        self.named[name] = [step]
        self.latest = [step] if gives_dataset else self.latest

    def _inputs(self, command: Command, keys: dict[str, Any]) -> dict[str, list[Source]]:
        """Take out of `keys` those that name inputs."""
        of_datasets = ["input", *(n for n, p in command.parameters.items() if p.takes_datasets)]
        of_statistics = [n for n, p in command.parameters.items() if p.option.takes_statistics]
        named = [key for key in (*of_datasets, *of_statistics) if key in keys]
        inputs = {key: self._sources(key, keys.pop(key)) for key in named}
        if not inputs.keys() & (of_datasets if command.takes_several else ["input"]):
            inputs["input"] = list(self.latest)
        return inputs

    def _sources(self, key: str, written: Any) -> list[Source]:
        sources: list[Source] = []
        for each in written if isinstance(written, list) else [written]:
            # References are read before parameters are filled in, so a path may start with @.
            if isinstance(each, str) and each.startswith("@"):
                if each[1:] not in self.named:
                    known = suggestion(each, (f"@{name}" for name in self.named))
                    raise UsageError(f"{key}: {each} is not an earlier step. {known}")
                sources += self.named[each[1:]]
                continue
            if isinstance(each, str) and each in self.named and not os.path.exists(each):
                raise UsageError(f'{key}: {each} is a step, not a file. Write "@{each}".')
            filled = self._filled(key, each)
            for source in filled if isinstance(filled, list | tuple) else [filled]:
                if isinstance(source, Dataset):
                    sources.append(source)
                elif isinstance(source, Mapping) and isinstance(each, str):
                    sources.append(io.from_arrays(source))  # A parameter, given from Python.
                elif path := text_of(source, key):
                    sources.append(os.path.expanduser(path))
        return sources

    def _filled(self, key: str, value: Any) -> Any:
        """Put parameters in for their `{names}`. One that stands alone keeps its type."""
        if isinstance(value, list):
            filled = (self._filled(key, item) for item in value)
            return [item for item in filled if not _is_blank(item)]
        if isinstance(value, dict):
            return {self._filled(key, k): self._filled(key, item) for k, item in value.items()}
        if not isinstance(value, str):
            return value
        for name in _PLACEHOLDER.findall(value):
            if name not in self.parameters:
                raise UsageError(
                    f"{key}: {{{name}}} is no parameter. {suggestion(name, self.parameters)}"
                )
        if whole := _PLACEHOLDER.fullmatch(value):
            return self.parameters[whole[1]]
        return _PLACEHOLDER.sub(lambda match: text_of(self.parameters[match[1]], key), value)

    def _output(self, output: Any, command: Command) -> str | None:
        if output is None:
            if command.gives == "nothing":
                raise UsageError('an export needs an output = "NAME".')
            return None
        path = PurePath(text_of(output, "output"))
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

    def _require_imported(self, command: Command, options: Mapping[str, Any]) -> None:
        """Recipes get passed around as data, so one cannot run code unless its user says so."""
        for key, value in options.items():
            parameter = command.parameters[key]
            if not parameter.takes_function:
                continue
            values = parameter.convert(value)
            values = values.values() if parameter.form == "pairs" else values
            for named in [values] if parameter.form == "single" else values:
                module = named.partition(":")[0] if isinstance(named, str) else None
                if module is not None and module not in self.imports:
                    raise UsageError(
                        f"{parameter.flag} names code in the module {module!r}, and a recipe runs "
                        f"only code that you allow. If you trust it, add --import {module}"
                    )


def _repeats(step: Step, earlier: Step) -> bool:
    """Whether a step would only compute the same statistics again, as when one between is off."""
    is_same = (step.inputs, step.written) == (earlier.inputs, earlier.written)
    return (
        step.command.gives == earlier.command.gives == "statistics" and is_same and not step.output
    )


def as_options(command: Command, inputs: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Return the inputs that a command takes as options, such as `expert` and `stats`."""
    return {
        key: group if command.parameters[key].form == "list" else group[0]
        for key, group in inputs.items()
        if key != "input" and group
    }


def _by_keyword(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {keyword_of(key): value for key, value in keys.items()}


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value


def _is_on(when: Any) -> bool:
    return str(when).strip().lower() not in ("", "false", "no", "off", "none", "0", "0.0", "[]")


def _require_known(keys: Collection[str], command: Command, saving_keys: list[str]) -> None:
    known = ["input", *command.parameters, *saving_keys, "output", "when"]
    for key in keys:
        if key not in known:
            wrong, *others = (flag_of(name).removeprefix("--") for name in (key, *known))
            raise UsageError(
                f"{wrong} is not an option of {command.name}. {suggestion(wrong, others)}"
            )


def _require_inputs(command: Command, inputs: Mapping[str, Sequence[Source]]) -> None:
    for key, group in inputs.items():
        parameter = command.parameters.get(key)
        wanted = "statistics" if parameter and parameter.option.takes_statistics else "a dataset"
        for each in group:
            if isinstance(each, Step) and each.command.gives != wanted:
                raise UsageError(
                    f"{key}: @{each.name} is {each.command.name}, which does not give {wanted}."
                )
        if parameter and parameter.form != "list" and len(group) > 1:
            raise UsageError(f"{key}: give one step or file.")
    count = len(inputs.get("input", ()))
    has_others = command.takes_several and any(inputs.values())
    if count != 1 and not has_others:
        raise UsageError(f'input: {command.name} takes one, not {count}: a path, or "@STEP".')
