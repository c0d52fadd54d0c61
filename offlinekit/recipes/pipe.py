"""A pipe carries a recipe, not data: each command adds its step, and the last one runs them all."""

import json
from collections.abc import Mapping
from typing import Any

from offlinekit import io
from offlinekit.base.call import INPUT, Call
from offlinekit.base.messages import Setting, UsageError
from offlinekit.base.options import parameters_of
from offlinekit.formats.provenance import is_stream
from offlinekit.measure.files import StoredStatistics
from offlinekit.recipes.file import read_recipe
from offlinekit.recipes.plan import plan_dataset
from offlinekit.recipes.text import RecipeText


def recipe_so_far(call: Call, reading: Mapping[str, Any], saving: Mapping[str, Any]) -> str:
    """Return the recipe of a command and of those before it. No data is opened.

    Args:
        call: The command, whose inputs are paths, ids and recipes.
        reading: The reading options that a stage was given for its inputs.
        saving: Its options of `save`.
    """
    saving = parameters_of(io.save).bind(saving).given
    for name in saving:
        if name not in ("tags", "image_codec"):
            raise UsageError(
                Setting(name) + " says how a file is stored, and this writes a recipe. Give it to "
                "the command that writes the data."
            )
    reading = io.reading_arguments(**reading).given
    text = RecipeText()

    def held(role: str, source: str) -> str:
        if not call.operation.takes_dataset_as(role):
            return _figures(source) if is_stream(source) else source
        options = dict(reading)
        if io.is_recipe(source):
            options.pop("imports", None)  # The last command has to allow them.
            source = text.steps_of(plan_dataset(read_recipe(source), imports=None)[-1])
        return text.step("convert", {INPUT: [source]}, options) if options else source

    inputs = call.with_inputs(held).inputs
    last = text.step(call.operation.name, inputs, call.written | saving)
    text.extend(last, output="dataset.hdf5")
    return str(text)


def _figures(source: str) -> str:
    """Statistics that came through a pipe go into the recipe, as they are in no file."""
    stored: StoredStatistics = io.open_statistics(source)
    return json.dumps(stored.content)
