"""Runs a recipe: the same stages as the commands, with no files in between."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from offlinekit import io
from offlinekit.core.dataset import Dataset, Input
from offlinekit.core.errors import DataError, OfflinekitError
from offlinekit.core.feedback import log
from offlinekit.core.options import flag
from offlinekit.core.types import PathLike
from offlinekit.formats.options import InapplicableOptionError, ReadOptions
from offlinekit.inspection.stats import Stats
from offlinekit.recipes.file import read_recipe
from offlinekit.recipes.plan import Export, Step, plan
from offlinekit.stages.mix import Mix
from offlinekit.stages.normalize import Normalize
from offlinekit.statistics.stored import write_json
from offlinekit.storage.atomic import require_not_input
from offlinekit.storage.files import InputFile


def run(
    recipe: PathLike,
    output: PathLike,
    parameters: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    tags: Mapping[str, str] | None = None,
    shard_size: str | None = None,
    resume: bool = False,
) -> list[Path]:
    """Run a recipe file, or a shipped one by name, into the folder `output`. Returns what it wrote.

    Every step is set up before anything is written. The keywords are as for `save`.
    """
    loaded = read_recipe(recipe)
    steps = plan(loaded, parameters or {}, seed)
    results: dict[str, Any] = {}
    inputs: list[Input] = [InputFile(recipe)] if os.path.isfile(recipe) else []
    for step in steps:
        try:
            given = _inputs(step, results)
            results[step.name] = _result(step, given, steps)
        except InapplicableOptionError as error:
            off = "false" if getattr(step.options, error.option) is True else ""
            raise DataError(
                f"{loaded.name}: step {step.name}: {error.fact} Read it without, by "
                f"--set {step.name}.{flag(error.option).removeprefix('--')}={off}"
            ) from error
        except OfflinekitError as error:
            raise type(error)(f"{loaded.name}: step {step.name}: {error}") from error
        values = (results[step.name], *(each for group in given.values() for each in group))
        inputs += [
            source for value in values if isinstance(value, Dataset) for source in value.inputs
        ]

    targets = {step.name: Path(output, step.output) for step in steps if step.output}
    for target in targets.values():
        require_not_input(target, inputs)
    for step in (step for step in steps if step.output):
        result, target = results[step.name], targets[step.name]
        if isinstance(step.options, Export):
            io.export(result, target, **vars(step.options))
        elif isinstance(step.options, Stats):
            write_json(result, target)
        else:
            all_tags = {**step.saving.tag, **(tags or {})}
            io.save(
                result,
                target,
                compression=step.saving.compression,
                tags=all_tags,
                shard_size=shard_size,
                resume=resume,
            )
        log.info(f"Wrote {target}.")
    return list(targets.values())


def _inputs(step: Step, results: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return, by key, the step's datasets, opened; and its statistics."""
    reading = vars(step.options) if isinstance(step.options, ReadOptions) else {}

    def value(key: str, source: Step | str) -> Any:
        if isinstance(source, Step):
            return results[source.name]
        return source if key == "stats" else io.open(source, **reading)

    return {key: [value(key, source) for source in group] for key, group in step.inputs.items()}


def _result(step: Step, given: Mapping[str, list[Any]], steps: list[Step]) -> Any:
    """Return a step's dataset, or its statistics. An export's is the dataset that it will write."""
    options = step.options
    if isinstance(options, Mix):
        return options(*(given.get(key, ()) for key in ("input", "expert", "offline")))
    if isinstance(options, Stats):
        return options(given["input"], only=() if step.output else _normalized_with(step, steps))
    if isinstance(options, Normalize) and given.get("stats"):
        options = replace(options, stats=given["stats"][0])
    dataset = io.open(given["input"])
    return options(dataset) if callable(options) else dataset


def _normalized_with(statistics: Step, steps: list[Step]) -> list[str]:
    """Return the patterns of the fields whose statistics are used, so that no others are read."""
    users = (step.options for step in steps if any(need is statistics for need in step.needs))
    return [
        p for user in users if isinstance(user, Normalize) for p in user.field or ["observations"]
    ]
