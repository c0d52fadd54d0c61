"""Runs a recipe: the same stages as the commands, with no files in between."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from offlinekit import io
from offlinekit.base.messages import (
    DataError,
    OfflinekitError,
    UsageError,
    flag_of,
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
from offlinekit.recipes.file import read_recipe
from offlinekit.recipes.plan import Step, as_options, plan
from offlinekit.storage import outputs as atomic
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
    atomic.require_not_input(output, ())
    loaded = read_recipe(recipe)
    steps = plan(loaded, parameters or {}, seed, imports)

    targets = {step: Path(output, step.output) for step in steps if step.output}
    shared = {"image_codec": image_codec, "thin": thin, "shard_size": shard_size, "resume": resume}
    savings: dict[Step, dict[str, Any]] = {
        step: {**step.saving, **{key: value for key, value in shared.items() if value}}
        | {"tags": {**step.saving.get("tags", {}), **tags}}
        for step in targets
    }
    is_thin = any(saving.get("thin") for saving in savings.values())

    results: dict[Step, Any] = {}
    read: list[Input] = [InputFile(recipe)] if os.path.isfile(recipe) else []
    resumed = (target for step, target in targets.items() if savings[step].get("resume"))
    with resuming(*resumed), atomic.together() as batch:
        for step in steps:
            with _in_step(loaded.name, step):
                inputs = _opened_inputs(step, results)
                results[step] = result = _result(step, inputs, steps)
                values = (result, *(each for group in inputs.values() for each in group))
                read += [i for value in values if isinstance(value, Dataset) for i in value.inputs]
                if is_thin and step in targets and _may_hold(result, savings[step]):
                    # Later steps go on from this output, so that thin ones can refer to it.
                    _write(step, result, targets[step], savings.pop(step) | {"thin": False})
                    written = batch.ready[-1]
                    results[step] = as_if_at(io.open(written.temporary), written.place)
        if seed and not any(_has_drawn(step, result) for step, result in results.items()):
            log.info(f"{loaded.name}: no step draws at random, so --seed changes nothing.")
        for target in targets.values():
            atomic.require_not_input(target, read)
        for step, saving in savings.items():
            with _in_step(loaded.name, step):
                _write(step, results[step], targets[step], saving)
    for target in targets.values():
        log.info(f"Wrote {target}.")
    return list(targets.values())


add_documented_arguments(run, documented_arguments(io.save))


@contextmanager
def _in_step(recipe: str, step: Step) -> Iterator[None]:
    """Have messages spell options as keys, and errors name the step."""
    where = f"{recipe}: step {step.name}"
    try:
        with spelling_for("recipe"):
            yield
    except InapplicableOptionError as error:
        key = flag_of(error.option).removeprefix("--")
        fact = spelled(error.fact, "recipe")
        raise DataError(f"{where}: {fact} Read it without, by --set {step.name}.{key}=") from error
    except OfflinekitError as error:
        kind = next(k for k in (DataError, UsageError, OfflinekitError) if isinstance(error, k))
        raise kind(f"{where}: {spelled(error.message, 'recipe')}") from error


def _may_hold(result: Any, saving: Mapping[str, Any]) -> bool:
    """Whether a step's output will be a canonical file or folder that needs no other."""
    return isinstance(result, Dataset) and not (saving.get("thin") and reads_holders(result))


def _opened_inputs(step: Step, results: Mapping[Step, Any]) -> dict[str, list[Any]]:
    """Return, by key, the step's datasets and statistics. `convert` opens its own."""
    opened: dict[str, list[Any]] = {}
    for key, group in step.inputs.items():
        values = [results[each] if isinstance(each, Step) else each for each in group]
        is_dataset = key == "input" or step.command.parameters[key].takes_datasets
        opened[key] = (
            [io.open(each) for each in values]
            if is_dataset and step.command.name != "convert"
            else values
        )
    return opened


def _result(step: Step, inputs: Mapping[str, list[Any]], steps: list[Step]) -> Any:
    if step.command.name == "stats" and not step.output:
        options = step.command.parameters.bind(step.options).values
        return pooled(inputs["input"], **options, only=_fields_used(step, steps))
    options = {**step.options, **as_options(step.command, inputs)}
    if step.optional:
        return io.open([_read(each, options, step.optional) for each in inputs["input"]])
    return step.command.call(inputs.get("input", ()), options)


def _read(source: io.Data, options: Mapping[str, Any], optional: Collection[str]) -> Dataset:
    """Open one input, without those of the `optional` options that its format does not take."""
    try:
        return io.open(source, **options)
    except InapplicableOptionError as error:
        if error.option not in optional or error.option not in options:
            raise
        log.info(f"{error.fact} It is read without.")
        return _read(source, {k: v for k, v in options.items() if k != error.option}, optional)


def _fields_used(statistics: Step, steps: list[Step]) -> list[str]:
    """Return patterns of the fields whose statistics are used, so that no others are read."""
    patterns: list[str] = []
    for user in (step for step in steps if statistics in step.needs):
        is_known = user.command.name == "normalize"
        patterns += user.written.get("field", ["observations"]) if is_known else ["*"]
    return patterns


def _has_drawn(step: Step, result: Any) -> bool:
    """A stage records its seed if it draws anything."""
    if "seed" not in step.command.parameters:
        return False
    return "seed" in result.manifest.history[-1]["options"]


def _write(step: Step, result: Any, target: Path, saving: Mapping[str, Any]) -> None:
    if step.command.gives == "a dataset":
        io.save(result, target, **saving)
    elif step.command.gives == "statistics":
        write_json(result, target)
    else:
        io.export(result, target, **step.options)
