"""The commands that read datasets and write one: `convert`, `export`, and every stage."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import click

from offlinekit import io
from offlinekit.base.call import Call, Operation
from offlinekit.base.messages import Message, Setting, UsageError, counted, log
from offlinekit.base.options import parameters_of
from offlinekit.cli.command import (
    OUTPUT,
    Flags,
    flags_of,
    json_option,
    output_option,
    reading_flags,
    subcommand,
    tag_flag,
)
from offlinekit.cli.terminal import print_json, print_whole
from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.canonical.shard_writer import resuming
from offlinekit.formats.provenance import is_stream
from offlinekit.formats.registry import formats_that_write_with
from offlinekit.stages import registry as stages
from offlinekit.storage.inputs import NamedInput
from offlinekit.storage.outputs import atomic_file, together

_output_or_recipe = click.option(
    "-o",
    "--output",
    required=True,
    metavar="OUT",
    help="Where to write. - prints the recipe so far, for a pipe, and NAME.toml saves it.",
)


def command_named(name: str) -> click.Command | None:
    if name == "convert":
        return _convert()
    if name == "export":
        return _export()
    operation = stages.find(name)
    return _stage(operation) if operation else None


def _convert() -> click.Command:
    @subcommand(
        "convert",
        cluster=True,
        writes=True,
        saving=flags_of(io.save, OUTPUT),
        reading=reading_flags(listed=True),
    )
    @click.argument("sources", nargs=-1, required=True, metavar="IN...")
    @_output_or_recipe
    @json_option
    def command(
        sources: tuple[str, ...],
        output: str,
        as_json: bool,
        saving: dict[str, Any],
        reading: dict[str, Any],
    ) -> None:
        """Convert logs of any supported format to a canonical file.

        IN is a file, a folder, a dataset id, or a recipe (- for a pipe); several are joined in
        order. The other commands take the reading options too, a format's own among them.

        Examples:
            offlinekit convert hopper_medium-v2.hdf5 -o hopper.hdf5
            offlinekit convert D4RL/door/human-v2 -o door.hdf5 --drop infos
            offlinekit convert droid/ -o droid.hdf5 --image-size 128x128 --on-error skip
        """
        call = io.convert_operation().bind(sources, reading)
        if _asks_for_recipe(output):
            _write_recipe(call, output, {}, saving, as_json)
        else:
            _save(call.run, output, saving, as_json)

    return command


def _export() -> click.Command:
    operation = io.export_operation()

    @subcommand(
        "export",
        cluster=True,
        writes=True,
        options=Flags(operation.parameters.values(), formats=formats_that_write_with),
        saving=tag_flag(),
        reading=reading_flags(),
    )
    @click.argument("source", metavar="IN")
    @output_option
    @json_option
    def command(
        source: str,
        output: str,
        as_json: bool,
        options: dict[str, Any],
        saving: dict[str, Any],
        reading: dict[str, Any],
    ) -> None:
        """Write another tool's format, and say what that loses.

        dice is HDF5, or NumPy's format if OUT ends in .npz. d4rl and robomimic are HDF5, and the
        others are folders.

        Examples:
            offlinekit export mixture.hdf5 -o train.npz
            offlinekit export door.hdf5 -o ~/.minari/datasets/mine/door-v0 --to minari
        """
        if output == "-":
            raise UsageError("export ends a pipe, so give -o a name. For a file called -, give ./-")
        # A mistake in these must not wait for a long scan.
        to = options.get("to") or io.format_of_name(output)
        operation.bind([source], options | {"to": to})
        if to and not os.path.exists(output):  # One that exists may be an input, which is worse.
            io.require_fitting_name(output, to)
        dataset = io.open(source, **reading)
        with together() as batch:
            io.export(dataset, output, **options, **saving)
        # There is one for each side, if the name has {split} in it.
        for name in [each.name for each in batch.ready] if "{split}" in output else [output]:
            log.info(f"Wrote {name}.")
        if as_json:
            print_json({"output": output, "steps": dataset.steps, "episodes": dataset.episodes})

    return command


def _stage(operation: Operation) -> click.Command:
    @subcommand(
        operation.name,
        writes=True,
        documented=operation.documented,
        options=Flags(operation.parameters.values()),
        saving=flags_of(io.save, OUTPUT),
        reading=reading_flags(),
    )
    @click.argument(
        "sources",
        nargs=-1 if operation.takes_several else 1,
        metavar="[IN]..." if operation.takes_several else "IN",
    )
    @_output_or_recipe
    @json_option
    def command(
        sources: str | tuple[str, ...],
        output: str,
        as_json: bool,
        options: dict[str, Any],
        saving: dict[str, Any],
        reading: dict[str, Any],
    ) -> None:
        def opened(role: str, path: str) -> object:
            return io.open(path, **reading) if operation.takes_dataset_as(role) else path

        call = operation.bind(io.as_list(sources), options)
        _require_all_used(call)
        if _asks_for_recipe(output):
            _write_recipe(call, output, reading, saving, as_json)
        else:
            _save(lambda: call.with_inputs(opened).run(), output, saving, as_json)

    return command


def _require_all_used(call: Call) -> None:
    """A sweep over seeds that change nothing would give one set under many names."""
    parameters = call.operation.parameters
    for name in call.options.given:
        if not parameters.is_used(name, call.options.given):
            users = [each for each in parameters[name].option.used_by if each in parameters]
            others = Message(" or ").join(map(Setting, users))
            raise UsageError(Setting(name) + " has no effect without " + others + ". Leave it out.")


def _asks_for_recipe(output: str) -> bool:
    return output == "-" or output.lower().endswith(".toml")


def _write_recipe(
    call: Call, output: str, reading: Mapping[str, Any], saving: Mapping[str, Any], as_json: bool
) -> None:
    from offlinekit.recipes.pipe import recipe_so_far
    from offlinekit.recipes.text import is_as_printed

    if as_json:
        raise UsageError("--json tells of data that was written, and this writes a recipe.")
    text = recipe_so_far(call, reading, saving)
    if output == "-":
        print_whole(text)
        return
    named = []
    for group in call.inputs.values():
        named += [NamedInput(source) for source in group if not is_stream(source)]
    with atomic_file(output, named, "a recipe", is_as_printed) as path:
        path.write_text(text, encoding="utf-8")
    log.info(f"Wrote {output}, a recipe.")


def _save(
    make: Callable[[], Dataset], output: str, saving: Mapping[str, Any], as_json: bool
) -> None:
    given = parameters_of(io.save).bind(saving).given  # A mistake must not wait for a long scan.
    with resuming(*([output] if "resume" in given else [])):
        dataset = make()
        io.save(dataset, output, **saving)
    steps, episodes = dataset.steps, dataset.episodes
    log.info(f"Wrote {output}: {counted(steps, 'step')} in {counted(episodes, 'episode')}.")
    if as_json:
        print_json({"output": output, "steps": steps, "episodes": episodes})
