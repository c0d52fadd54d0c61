"""Turns a recipe into checked steps. Every mistake in the file shows here, before any work."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import PurePath
from typing import Any, TypeAlias

from offlinekit import io
from offlinekit.base.call import INPUT, Call, Operation
from offlinekit.base.messages import (
    DataError,
    Setting,
    UsageError,
    flag_of,
    keyword_of,
    listing,
    require_choice,
    spelled,
    suggestion,
)
from offlinekit.base.options import Parameters, parameters_of, text_of
from offlinekit.dataset.dataset import Dataset
from offlinekit.recipes.file import Recipe
from offlinekit.stages import registry as stages
from offlinekit.storage.inputs import parse_json

# An earlier step, a path or id, a dataset that `run` was given, or statistics.
Source: TypeAlias = "Step | str | Dataset | Mapping[str, Any]"

PLACEHOLDER = re.compile(r"\{([\w-]+)\}")


@dataclass(frozen=True, eq=False)
class Step:
    """A call with a name, whose inputs may be earlier steps.

    Attributes:
        output: Where its result is written, inside the output folder.
        saving: The options of `save`. A step that gives no dataset has only `tags`.
        optional: The reading options whose keys end in `?`: only for the formats that take them.
    """

    name: str
    call: Call
    output: str | None
    saving: Mapping[str, Any]
    optional: Collection[str] = ()

    @property
    def operation(self) -> Operation:
        return self.call.operation

    @property
    def needs(self) -> list["Step"]:
        steps = []
        for group in self.call.inputs.values():
            steps += [each for each in group if isinstance(each, Step)]
        return steps

    def saving_with(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        """Return its options of `save`, beneath those that are set for the whole run."""
        saving = dict(self.saving)
        if self.output and self.operation.gives == "a dataset":
            saving |= {key: value for key, value in shared.items() if value}
        if self.output and self.stores_tags:
            saving["tags"] = {**self.saving.get("tags", {}), **shared.get("tags", {})}
        return saving

    @property
    def stores_tags(self) -> bool:
        """The statistics of a trainer have no place for them."""
        return not (self.operation.name == "stats" and "layout" in self.call.written)


@cache
def operation_named(name: str) -> Operation:
    """Return what a step can be: a stage, or one of `convert`, `stats` and `export`."""
    if name == "convert":
        return io.convert_operation()
    if name == "export":
        return io.export_operation()
    if name == "stats":
        from offlinekit.inspection.stats import stats

        options = [each for each in parameters_of(stats).values() if each.name != "output"]
        return Operation(
            name,
            Parameters(name, options),
            perform=lambda call: stats(call.inputs[INPUT], **call.options.chosen),
            takes_several=True,
            gives="statistics",
        )
    operation = stages.find(name)
    if operation is None:
        require_choice("command", name, ["convert", *stages.names(), "stats", "export"])
    assert operation is not None
    return operation


def key_of(keyword: str) -> str:
    """Return a recipe's name for an option: `on-error` for `on_error`."""
    return flag_of(keyword).removeprefix("--")


def plan(
    recipe: Recipe, settings: Mapping[str, Any], seed: int = 0, imports: Collection[str] = ()
) -> list[Step]:
    """Return the steps that lead to an output, in order.

    `settings` holds parameters, and options as `STEP.KEY`. `imports` are the modules whose
    functions the recipe may name.
    """
    steps = _planned(recipe, settings, seed, imports).steps
    written = [step for step in steps if step.output]
    if not written:
        raise DataError(f'{recipe.name}: no step writes anything. Give one an output = "NAME".')
    return _leading_to(written, steps)


def plan_dataset(recipe: Recipe, imports: Collection[str] | None) -> list[Step]:
    """Return the steps of a recipe that is an input: those that lead to its last dataset.

    With `imports` None it may name any module, for a caller that does not run it.
    """
    for name, parameter in recipe.parameters.items():
        if parameter.default is None:
            raise DataError(
                f"{recipe.name}: a recipe is an input only if nothing is left to set, and {name} "
                "has no default. Give it one, or use `offlinekit run`."
            )
    planner = _planned(recipe, {}, 0, imports)
    written = [step for step in planner.steps if step.output and step.operation.name != "stats"]
    if len(written) > 1:
        raise DataError(
            f"{recipe.name}: this recipe makes several datasets, so it is no one input: "
            f"{listing(step.output for step in written)}. Use `offlinekit run`."
        )
    last: Sequence[Source] = written or planner.latest
    if written and written[0].operation.name == "export":
        last = written[0].call.inputs[INPUT]
    if len(last) == 1 and isinstance(last[0], Step):
        return _leading_to([last[0]], planner.steps)
    if not last:
        raise DataError(f"{recipe.name}: no step of this recipe gives a dataset.")
    step = Step("convert", operation_named("convert").bind(last, {}), None, {})
    return _leading_to([step], [*planner.steps, step])


def _leading_to(ends: list[Step], steps: list[Step]) -> list[Step]:
    needed = set(ends)
    for step in reversed(steps):
        if step in needed:
            needed.update(step.needs)
    return [step for step in steps if step in needed]


def _planned(
    recipe: Recipe, settings: Mapping[str, Any], seed: int, imports: Collection[str] | None
) -> "_Planner":
    planner = _Planner(recipe.values(settings), seed, imports, _texts_in(settings.values()))
    for name, keys in recipe.steps.items():
        overrides = {}
        for setting, value in settings.items():
            if setting.startswith(f"{name}."):
                overrides[setting.partition(".")[2]] = value
        try:
            planner.add(name, _by_keyword(keys), _by_keyword(overrides))
        except UsageError as error:
            fault = spelled(error.message, "recipe")
            raise DataError(f"{recipe.name}: step {name}: {fault}") from error
    return planner


def _texts_in(values: Iterable[Any]) -> set[str]:
    texts = set()
    for value in values:
        if isinstance(value, str):
            texts.add(value)
        elif isinstance(value, list | tuple):
            texts |= _texts_in(value)
    return texts


class _Planner:
    """Checks a recipe's steps one by one.

    Args:
        imports: The modules that the recipe may name.
        typed: What the user set. They need not allow an environment that they name themselves.
    """

    def __init__(
        self,
        parameters: Mapping[str, Any],
        seed: int,
        imports: Collection[str] | None,
        typed: Collection[str],
    ) -> None:
        self.parameters, self.seed, self.imports, self.typed = parameters, seed, imports, typed
        self.steps: list[Step] = []
        # What each step's name stands for. One that is switched off stands for its input.
        self.named: dict[str, Sequence[Source]] = {}
        # The default input: the latest step that gave a dataset.
        self.latest: Sequence[Source] = []

    def add(self, name: str, own: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        """Check a step's keys, with the user's `overrides` in the place of its `own`."""
        if not re.fullmatch(r"\w[\w-]*", name):
            raise UsageError("a step's name may hold only letters, digits, - and _.")
        keys = {key.removesuffix("?"): value for key, value in own.items()} | {**overrides}
        operation = operation_named(str(keys.pop("command", name)))
        gives_dataset = operation.gives == "a dataset"
        saving_keys = list(parameters_of(io.save)) if gives_dataset else ["tags"]
        _require_known(keys, operation, saving_keys)
        optional = [key for key in keys if f"{key}?" in own and key not in overrides]
        if optional and operation.name != "convert":
            raise UsageError("only a reading option, in a convert step, may end in ?.")

        inputs = self._inputs(operation, keys)
        is_on = self._holds(keys.pop("when", True))
        keys = {key: self._filled(key, value) for key, value in keys.items()}
        keys = {key: value for key, value in keys.items() if not _is_blank(value)}
        output = self._output(keys.pop("output", None), operation)
        if not is_on:
            if output and gives_dataset:
                raise UsageError(
                    "a step with an output cannot be off. Write it in a step of its own."
                )
            self.named[name] = inputs.get(INPUT, []) if gives_dataset else []
            self.latest = self.named[name] or self.latest
            return

        saving = {key: keys.pop(key) for key in saving_keys if key in keys}
        saving = parameters_of(io.save).bind(saving).given
        _require_inputs(operation, inputs)
        call = self._bound(operation, inputs.get(INPUT, ()), keys | operation.as_options(inputs))
        self._require_allowed(call, is_import_typed="imports" in overrides)
        self._append(Step(name, call, output, saving, optional))

    def _bound(self, operation: Operation, inputs: Sequence[Source], keys: dict[str, Any]) -> Call:
        """Give the run's seed to a step that names none, unless it refuses one as of no use."""
        call = operation.bind(inputs, keys)
        if self.seed and "seed" in operation.parameters and "seed" not in keys:
            with suppress(UsageError):
                return operation.bind(inputs, keys | {"seed": self.seed})
        return call

    def _append(self, step: Step) -> None:
        for earlier in self.steps:
            if _repeats(step, earlier):
                self.named[step.name] = [earlier]
                return
        self.steps.append(step)
        self.named[step.name] = [step]
        if step.operation.gives == "a dataset":
            self.latest = [step]

    def _holds(self, when: Any) -> bool:
        conditions = when if isinstance(when, list) and when else [when]
        results = []
        for each in conditions:
            # Only the recipe's own `not` counts, and none that a parameter brings.
            is_negated = isinstance(each, str) and each.startswith("not ")
            value = self._filled("when", each.removeprefix("not ") if is_negated else each)
            results.append(_is_on(value) != is_negated)
        return all(results)

    def _inputs(self, operation: Operation, keys: dict[str, Any]) -> dict[str, list[Source]]:
        """Take out of `keys` those that name inputs, and return the inputs by role."""
        roles = [INPUT, *(name for name, each in operation.parameters.items() if each.is_input)]
        inputs = {role: self._sources(role, keys.pop(role)) for role in roles if role in keys}
        for role, group in inputs.items():
            inputs[role] = [_as_input(each, operation.takes_dataset_as(role)) for each in group]
        if operation.takes_several:
            has_input = any(map(operation.takes_dataset_as, inputs))
        else:
            has_input = INPUT in inputs
        if not has_input:
            inputs[INPUT] = list(self.latest)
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
                is_parameter = isinstance(each, str)
                if isinstance(source, Dataset) or (isinstance(source, Mapping) and is_parameter):
                    sources.append(source)
                elif not _is_blank(source):
                    sources.append(os.path.expanduser(text_of(source, key)))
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
        # An export fills in the side of a split itself.
        known = ({"split": "{split}"} if key == "output" else {}) | {**self.parameters}
        for name in PLACEHOLDER.findall(value):
            if name not in known:
                raise UsageError(
                    f"{key}: {{{name}}} is no parameter. {suggestion(name, self.parameters)}"
                )
        if PLACEHOLDER.fullmatch(value):
            return known[value[1:-1]]
        return PLACEHOLDER.sub(lambda match: text_of(known[match[1]], key), value)

    def _output(self, output: Any, operation: Operation) -> str | None:
        if output is None:
            if operation.gives == "nothing":
                raise UsageError('an export needs an output = "NAME".')
            return None
        path = PurePath(text_of(output, "output"))
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in str(path):
            raise UsageError(f"output: {output!r} must be a name inside the output folder.")
        for step in self.steps:
            if step.output is None:
                continue
            if path.is_relative_to(step.output) or PurePath(step.output).is_relative_to(path):
                raise UsageError(
                    f"output: step {step.name} writes {step.output}. Choose another name."
                )
        return str(path)

    def _require_allowed(self, call: Call, *, is_import_typed: bool) -> None:
        """Recipes get passed around as data, so one cannot run code unless its user says so."""
        if self.imports is None:
            return
        for key, module, text in _named_modules(call):
            is_typed = is_import_typed if key == "imports" else text in self.typed
            if module not in self.imports and not is_typed:
                raise UsageError(
                    "{key} names code in the module {module!r}, and a recipe runs only code that "
                    "you allow. If you trust it, add {allow}",
                    key=f"`{key_of(key)}`",
                    module=module,
                    allow=Setting("imports", module),
                )


def _named_modules(call: Call) -> Iterator[tuple[str, str, str | None]]:
    """Yield each module that a call would import, its key, and any input that names it."""
    for name, value in call.options.chosen.items():
        parameter = call.operation.parameters[name]
        if parameter.takes_function or name == "imports":
            for text in parameter.each(value):
                if isinstance(text, str):
                    yield name, text.partition(":")[0], None
    for role, group in call.inputs.items():
        for source in group:
            module = gym_module(source) if isinstance(source, str) else None
            if module:
                yield role, module, source


def gym_module(source: str) -> str | None:
    """Return the module that Gymnasium imports for the input `gym:MODULE:ENV_ID`."""
    scheme, *rest = source.split(":")
    return rest[0] if scheme == "gym" and len(rest) > 1 else None


def _as_input(source: Source, is_dataset: bool) -> Source:
    """A dict of arrays becomes a dataset, and JSON the statistics that it holds."""
    if is_dataset:
        return io.from_arrays(source) if isinstance(source, Mapping) else source
    if isinstance(source, str) and source.startswith('{"'):
        figures: Mapping[str, Any] = parse_json(source, "the statistics in the recipe")
        return figures
    return source


def _repeats(step: Step, earlier: Step) -> bool:
    """Whether a step would only compute the same statistics again, as when one between is off."""
    if step.output or not step.operation.name == earlier.operation.name == "stats":
        return False
    return step.call.inputs == earlier.call.inputs and step.call.written == earlier.call.written


def _by_keyword(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {keyword_of(key): value for key, value in keys.items()}


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value


def _is_on(when: Any) -> bool:
    return str(when).strip().lower() not in ("", "false", "no", "off", "none", "0", "0.0", "[]")


def _require_known(keys: Collection[str], operation: Operation, saving_keys: list[str]) -> None:
    known = [INPUT, *operation.parameters, *saving_keys, "output", "when"]
    for key in keys:
        if key not in known:
            advice = suggestion(key_of(key), map(key_of, known))
            raise UsageError(f"{key_of(key)} is not an option of {operation.name}. {advice}")


def _require_inputs(operation: Operation, inputs: Mapping[str, Sequence[Source]]) -> None:
    for role, group in inputs.items():
        wanted = "a dataset" if operation.takes_dataset_as(role) else "statistics"
        for each in group:
            if isinstance(each, Step) and each.operation.gives != wanted:
                raise UsageError(
                    f"{role}: @{each.name} is {each.operation.name}, which does not give {wanted}."
                )
        if role != INPUT and operation.parameters[role].form != "list" and len(group) > 1:
            raise UsageError(f"{role}: give one step or file.")
    count = len(inputs.get(INPUT, ()))
    has_others = operation.takes_several and any(inputs.values())
    if count != 1 and not has_others:
        raise UsageError(f'input: {operation.name} takes one, not {count}: a path, or "@STEP".')
