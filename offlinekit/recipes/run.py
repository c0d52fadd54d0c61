"""Runs a recipe: the same stages as the commands, with no files in between."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from offlinekit import io
from offlinekit.base.call import INPUT, Call
from offlinekit.base.messages import (
    DataError,
    Message,
    OfflinekitError,
    Setting,
    UsageError,
    log,
    spelled,
    spelling_for,
)
from offlinekit.base.options import Option, add_documented_arguments, checked, documented_arguments
from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset, Input
from offlinekit.formats.canonical.holders import as_if_at, reads_holders
from offlinekit.formats.canonical.shard_writer import resuming
from offlinekit.formats.format import InapplicableOptionError
from offlinekit.inspection.stats import pooled
from offlinekit.measure.files import write_json
from offlinekit.recipes.file import read_recipe, shipped
from offlinekit.recipes.plan import Step, key_of, plan
from offlinekit.storage import outputs
from offlinekit.storage.inputs import InputFile
from offlinekit.storage.media.codecs import ImageCodec


@checked
def run(
    recipe: PathLike,
    output: PathLike,
    parameters: Mapping[str, Any] | None = None,
    *,
    seed: Annotated[int, Option("N", least=0)] = 0,
    imports: Annotated[Sequence[str], Option("MODULE")] = (),
    image_codec: ImageCodec = None,
    thin: bool = False,
    tags: Annotated[Mapping[str, str], Option("KEY=VALUE")] = {},
    shard_size: Annotated[str | None, Option("SIZE")] = None,
    resume: bool = False,
) -> list[Path]:
    """Run a recipe, and return the paths of its outputs. They appear together or not at all.

    Args:
        recipe: A TOML file, or the name of one that ships with offlinekit.
        output: The folder to write into.
        parameters: The recipe's parameters by name, and any step's option as `STEP.OPTION`. An
            input may be a dataset or a dict of arrays, and a `function` a function.
        seed: The seed of every step that names none.
        imports: Let the recipe name functions of these modules.
    """
    outputs.require_not_input(output, ())
    loaded = read_recipe(recipe)
    steps = plan(loaded, parameters or {}, seed, imports)
    if seed and not any(map(_draws, steps)):
        message = "{name}: no step draws at random, so {seed} changes nothing."
        log.info(Message(message, name=loaded.name, seed=Setting("seed")))

    shared = {"image_codec": image_codec, "thin": thin, "shard_size": shard_size, "resume": resume}
    targets, savings = {}, {}
    for step in steps:
        if step.output:
            targets[step] = Path(output, step.output)
            savings[step] = step.saving_with(shared | {"tags": tags})
    is_thin = any(saving.get("thin") for saving in savings.values())
    resumed = [target for step, target in targets.items() if savings[step].get("resume")]

    running = _Running(loaded.name, steps)
    with resuming(*resumed), outputs.together() as batch:
        for step in steps:
            result = running.do(step)
            if is_thin and step in targets and _may_hold(result, savings[step]):
                # Later steps go on from this output, so that thin ones can refer to it.
                running.write(step, targets[step], savings.pop(step) | {"thin": False})
                written = batch.ready[-1]
                running.results[step] = as_if_at(io.open(written.temporary), written.place)
        for target in targets.values():
            outputs.require_not_input(target, running.read)
        for step, saving in savings.items():
            running.write(step, targets[step], saving)
    for target in targets.values():
        log.info(f"Wrote {target}.")
    return list(targets.values())


add_documented_arguments(run, documented_arguments(io.save))


def _draws(step: Step) -> bool:
    return "seed" in step.call.to_json()["options"]


def _may_hold(result: Any, saving: Mapping[str, Any]) -> bool:
    """Whether a step's output will be a canonical file or folder that needs no other."""
    return isinstance(result, Dataset) and not (saving.get("thin") and reads_holders(result))


class _Running:
    """A recipe part of the way through its steps. Datasets stay lazy until they are written."""

    def __init__(self, recipe: str, steps: list[Step]) -> None:
        self.recipe, self.steps = recipe, steps
        self.results: dict[Step, Any] = {}
        # All that the steps read from, which no output may replace.
        self.read: list[Input] = [InputFile(recipe)] if os.path.isfile(recipe) else []

    def do(self, step: Step) -> Any:
        def opened(role: str, source: Any) -> Any:
            if isinstance(source, Step):
                return self.results[source]
            if step.operation.name == "convert" or not step.operation.takes_dataset_as(role):
                return source
            return self._noted(io.open(source))

        result: Any
        with self._in_step(step):
            call = step.call.with_inputs(opened)
            if step.operation.name == "stats" and not step.output:
                result = pooled(call.inputs[INPUT], **call.keywords, only=self._fields_used(step))
            elif step.optional:
                parts = [_read(call, source, step.optional) for source in call.inputs[INPUT]]
                result = io.open(parts)
            else:
                result = call.run()
        self.results[step] = self._noted(result)
        return result

    def _noted(self, result: Any) -> Any:
        if isinstance(result, Dataset):
            self.read += result.inputs
        return result

    def _fields_used(self, statistics: Step) -> list[str]:
        """Return patterns of the fields whose statistics are used, so that no others are read."""
        patterns: list[str] = []
        for step in self.steps:
            if statistics not in step.needs:
                continue
            if step.operation.name == "normalize":
                patterns += step.call.written.get("field", ["observations"])
            else:
                patterns.append("*")
        return patterns

    def write(self, step: Step, target: Path, saving: Mapping[str, Any]) -> None:
        result = self.results[step]
        with self._in_step(step):
            if step.operation.gives == "a dataset":
                io.save(result, target, **saving)
            elif step.operation.gives == "statistics":
                write_json(result, target)
            else:
                io.export(result, target, **step.call.options.chosen)

    @contextmanager
    def _in_step(self, step: Step) -> Iterator[None]:
        """Have messages spell options as keys, and errors name the step."""
        where = f"{self.recipe}: step {step.name}: "
        try:
            with spelling_for("recipe"):
                yield
        except InapplicableOptionError as error:
            unset = Setting("parameters", {f"{step.name}.{key_of(error.option)}": ""})
            fact = spelled(error.fact, "recipe")
            raise DataError(f"{where}{fact} Read it without, by " + unset) from error
        except OfflinekitError as error:
            is_shipped = self.recipe in shipped() and not os.path.isfile(self.recipe)
            message = _as_overrides(error.message, step) if is_shipped else None
            raise _kind_of(error)(where + (message or spelled(error.message, "recipe"))) from error


def _kind_of(error: OfflinekitError) -> type[OfflinekitError]:
    for kind in (DataError, UsageError):
        if isinstance(error, kind):
            return kind
    return OfflinekitError


def _as_overrides(message: str, step: Step) -> str | None:
    """Advise `--set STEP.KEY=VALUE` in place of a key, as nobody edits a shipped recipe."""
    if not isinstance(message, Message):
        return None
    texts: list[str] = []
    for part in message.parts:
        if isinstance(part, str):
            texts.append(part)
            continue
        is_own = part.stage in (None, step.operation.name)
        parameter = step.operation.parameters.get(part.name) if is_own else None
        # An override takes the place of all the step's values, which a list can repeat.
        present = step.call.written.get(part.name, ())
        if parameter is None or part.value is None or (present and parameter.form == "pairs"):
            texts.append(part.spelled("recipe"))
            continue
        values = ["true"] if part.value is True else part._values()
        if parameter.form == "list":
            values = [*present, *values]
        key = f"{step.name}.{key_of(part.name)}"
        texts.append(Setting("parameters", {key: values[0] if len(values) == 1 else values}))
    return Message().join(texts)


def _read(call: Call, source: io.Data, optional: Collection[str]) -> Dataset:
    """Open one input, without those of the `optional` options that its format does not take."""
    try:
        dataset: Dataset = replace(call, inputs={INPUT: [source]}).run()
    except InapplicableOptionError as error:
        if error.option not in optional:
            raise
        log.info(error.fact + " It is read without.")
        return _read(replace(call, options=call.options.without(error.option)), source, optional)
    return dataset
