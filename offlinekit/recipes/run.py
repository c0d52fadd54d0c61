"""Runs a recipe: the same stages as the commands, with no files in between."""

import fnmatch
import glob
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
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
from offlinekit.base.options import Option, checked
from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset, Input
from offlinekit.formats.canonical.holders import as_if_at, reads_holders
from offlinekit.formats.canonical.shard_writer import resuming
from offlinekit.formats.format import InapplicableOptionError
from offlinekit.formats.provenance import keeping_streams
from offlinekit.formats.registry import RUNS_FILE, runs_in
from offlinekit.measure.files import write_json
from offlinekit.recipes.file import Recipe, read_recipe
from offlinekit.recipes.plan import PLACEHOLDER, Step, key_of, plan, plan_dataset
from offlinekit.storage import outputs, temporary
from offlinekit.storage.inputs import NamedInput
from offlinekit.storage.media.codecs import ImageCodec

# The recipes that are being read as inputs, each inside the one before.
_opening: ContextVar[tuple[str, ...]] = ContextVar("opening", default=())


@checked
@keeping_streams()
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
        imports: Let the recipe name functions and environments of these modules.
        image_codec: For every canonical output: store images as jpeg[:QUALITY], png, h264[:CRF] or
            av1[:CRF]; as they arrive (copy); or as pixels. Default: copy.
        thin: Let canonical outputs refer to large unchanged fields, and not copy them.
        tags: Record these in every output.
        shard_size: Write each canonical output as shards of this size: 512MB, or 10000steps.
        resume: Write shards, keeping those of an earlier run.
    """
    outputs.require_not_input(output, ())
    loaded = read_recipe(recipe)
    steps = plan(loaded, parameters or {}, seed, imports)
    shared = {"image_codec": image_codec, "thin": thin, "shard_size": shard_size, "resume": resume}
    targets, savings = {}, {}
    for step in steps:
        if step.output:
            targets[step] = Path(output, step.output)
            savings[step] = step.saving_with(shared | {"tags": tags})
    is_thin = any(saving.get("thin") for saving in savings.values())
    resumed = [target for step, target in targets.items() if savings[step].get("resume")]

    running = _Running(loaded, steps, imports)
    running.read += _named_in(parameters or {})
    with resuming(*resumed), outputs.together() as batch:
        for step in steps:
            result = running.do(step, is_written=step in targets)
            if is_thin and step in targets and _may_hold(result, savings[step]):
                # Later steps go on from this output, so that thin ones can refer to it.
                running.write(step, targets[step], savings.pop(step) | {"thin": False})
                holder = batch.ready[-1]
                running.results[step] = as_if_at(io.open(holder.temporary), holder.place)
        for target in targets.values():
            outputs.require_not_input(target, running.read)
        for step, saving in savings.items():
            running.write(step, targets[step], saving)
        written = _names_written(Path(output), targets, batch)
        stale = _replace_earlier_run(Path(output), written, running.read)
    for path in stale:
        log.info(f"Removed {path}, which an earlier run wrote beside these.")
    for name in written:
        log.info(f"Wrote {Path(output, name)}.")
    return [Path(output, name) for name in written]


def _named_in(parameters: Mapping[str, Any]) -> Iterator[Input]:
    """Yield the files that the user named: none is replaced, even if its step is off."""
    for value in parameters.values():
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, str | os.PathLike) and os.path.isfile(each):
                yield NamedInput(each)


def _names_written(folder: Path, steps: Iterable[Step], batch: outputs.Batch) -> dict[str, Step]:
    """Return the outputs by their names in the folder. One with `{split}` stands for several."""
    top = folder.resolve()
    ready = [os.path.relpath(each.place, top) for each in batch.ready]
    names: dict[str, Step] = {}
    for step in steps:
        name = str(step.output)
        if step.operation.name == "export" and "{split}" in name:
            pattern = glob.escape(name).replace("{split}", "*")
            names |= dict.fromkeys(fnmatch.filter(ready, pattern), step)
        else:
            names[name] = step
    return names


def _replace_earlier_run(folder: Path, written: dict[str, Step], inputs: list[Input]) -> list[Path]:
    """List this run's outputs in its folder, and return what goes with the run that it replaces.

    The outputs of one run belong together, as a dataset and its statistics do. So once any of them
    is replaced, the rest would mislead. A run that shares no output with this one stays.
    """
    names = list(written)
    datasets = [name for name, step in written.items() if step.operation.name != "stats"]
    runs, stale = [], []
    for earlier in runs_in(folder):
        if set(earlier["outputs"]).isdisjoint(names):
            runs.append(earlier)
        else:
            stale += [folder / name for name in earlier["outputs"] if name not in names]
    stale = [path for path in stale if path.exists() and _may_go(path, folder, names, inputs)]
    for path in stale:
        outputs.remove_with_batch(path, None, io.is_unchanged)
    runs.append({"outputs": names, "datasets": datasets})
    with outputs.atomic_file(folder / RUNS_FILE, (), "a list of outputs", lambda _: True) as path:
        path.write_text(json.dumps(sorted(runs, key=lambda run: run["outputs"]), indent=1) + "\n")
    return stale


def _may_go(path: Path, folder: Path, names: list[str], inputs: list[Input]) -> bool:
    """Not if this run reads it, writes into it, or it leads out of the folder by a link."""
    try:
        place = outputs.require_not_input(path, inputs)
    except DataError:
        return False
    holds_output = any((folder / name).is_relative_to(path) for name in names)
    return place.is_relative_to(folder.resolve()) and not holds_output


@keeping_streams()
def open_recipe(source: PathLike, imports: Collection[str]) -> Dataset:
    """Return the last dataset of a recipe that has nothing left to set. Nothing is written."""
    place = os.path.realpath(source)
    if place in _opening.get():
        raise DataError(f"{source}: this recipe is its own input. Save each under its own name.")
    recipe = read_recipe(source)
    steps = plan_dataset(recipe, imports)
    running = _Running(recipe, steps, imports)
    token = _opening.set((*_opening.get(), place))
    try:
        for step in steps:
            running.do(step, is_written=False)
    finally:
        _opening.reset(token)
    dataset: Dataset = running.results[steps[-1]]
    inputs = {id(each): each for each in (*dataset.inputs, *running.read)}
    return replace(dataset, inputs=tuple(inputs.values()))


def _may_hold(result: Any, saving: Mapping[str, Any]) -> bool:
    """Whether a step's output will be a canonical file or folder that needs no other."""
    return isinstance(result, Dataset) and not (saving.get("thin") and reads_holders(result))


class _Running:
    """A recipe part of the way through its steps. Datasets stay lazy until they are written."""

    def __init__(self, recipe: Recipe, steps: list[Step], imports: Collection[str]) -> None:
        self.recipe, self.steps, self.imports = recipe, steps, imports
        self.results: dict[Step, Any] = {}
        # All that the steps read from, which no output may replace.
        self.read: list[Input] = [NamedInput(recipe.name)] if recipe.origin == "file" else []

    def do(self, step: Step, *, is_written: bool) -> Any:
        with self._in_step(step):
            call = step.call.with_inputs(lambda role, source: self._opened(step, role, source))
            if step.operation.name == "stats":
                result = self._statistics(call, () if is_written else self._fields_used(step))
            else:
                result = io.tagged(self._dataset(step, call), step.saving.get("tags", {}))
                if "image_codec" in step.saving and not is_written:
                    result = _encoded(result, step.saving["image_codec"])
        self.results[step] = self._noted(result)
        return result

    def _opened(self, step: Step, role: str, source: Any) -> Any:
        if isinstance(source, Step):
            return self.results[source]
        if not step.operation.takes_dataset_as(role):
            return source
        if io.is_recipe(source):
            return self._noted(open_recipe(source, self.imports))
        # `convert` opens its own, with its options.
        return source if step.operation.name == "convert" else self._noted(io.open(source))

    def _dataset(self, step: Step, call: Call) -> Dataset:
        if step.optional:
            return io.open([_read(call, source, step.optional) for source in call.inputs[INPUT]])
        dataset: Dataset = call.run()
        return dataset

    def _statistics(self, call: Call, only: Sequence[str]) -> Any:
        from offlinekit.inspection.stats import pooled

        return pooled(call.inputs[INPUT], **call.keywords, only=only)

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
                tags = {**result.get("tags", {}), **saving["tags"]} if step.stores_tags else {}
                write_json(result | {"tags": tags} if tags else result, target)
            else:
                io.export(result, target, **step.call.options.chosen, **saving)

    @contextmanager
    def _in_step(self, step: Step) -> Iterator[None]:
        """Have errors name the step, and messages spell options as the user wrote them."""
        where, origin = f"{self.recipe.name}: step {step.name}: ", self.recipe.origin
        try:
            with nullcontext() if origin == "pipe" else spelling_for("recipe"):
                yield
        except InapplicableOptionError as error:
            if origin == "pipe" or _opening.get():
                raise DataError(where + error.message) from error
            unset = Setting("parameters", {f"{step.name}.{key_of(error.option)}": ""})
            fact = spelled(error.fact, "recipe")
            raise DataError(f"{where}{fact} Read it without, by " + unset) from error
        except OfflinekitError as error:
            message = error.message
            if origin == "shipped":
                message = _as_overrides(message, step) + _parameters_of(self.recipe, step)
            elif origin == "file":
                message = spelled(message, "recipe")
            raise _kind_of(error)(where + message) from error


def _encoded(dataset: Dataset, codec: str) -> Dataset:
    """Return a dataset as a file with this codec would give it back: its frames may differ."""
    path = temporary.until_exit("encoded.hdf5")
    with outputs.at_once(), outputs.writing(sync=False):
        io.save(dataset, path, image_codec=codec)
    encoded = io.open(path)
    return replace(encoded, name=dataset.name, inputs=(*encoded.inputs, *dataset.inputs))


def _kind_of(error: OfflinekitError) -> type[OfflinekitError]:
    for kind in (DataError, UsageError):
        if isinstance(error, kind):
            return kind
    return OfflinekitError


def _parameters_of(recipe: Recipe, step: Step) -> str:
    """Return a line that names the parameters on which a step's options depend, if any."""
    if step.operation.name == "convert":
        return ""  # The fault is in the input.
    switches = [name for name, each in recipe.parameters.items() if isinstance(each.default, bool)]
    names: list[str] = []
    for key, value in recipe.steps[step.name].items():
        found = PLACEHOLDER.findall(str(value))
        if key == "when":  # A switch that turns the step off is a way out too.
            names += [name for name in found if name in switches]
        elif key not in (INPUT, "output"):
            names += found
    settings = [Setting("parameters", {name: "..."}) for name in dict.fromkeys(names)]
    return "\nThis step takes " + Message(", ").join(settings) if settings else ""


def _as_overrides(message: str, step: Step) -> str:
    """Advise `--set STEP.KEY=VALUE` in place of a key, as nobody edits a shipped recipe."""
    if not isinstance(message, Message):
        return message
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
        values = ["true"] if part.value is True else part.values()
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
