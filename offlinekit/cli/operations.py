"""The commands that read datasets and write one: `convert`, `export`, and every stage."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import click

from offlinekit import io
from offlinekit.base.call import Operation
from offlinekit.base.messages import counted, log
from offlinekit.base.options import parameters_of
from offlinekit.cli.command import (
    Flags,
    flags_of,
    json_option,
    output_option,
    reading_flags,
    subcommand,
)
from offlinekit.cli.terminal import print_json
from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.canonical.shard_writer import resuming
from offlinekit.stages import registry as stages


def command_named(name: str) -> click.Command | None:
    if name == "convert":
        return _convert()
    if name == "export":
        return _export()
    operation = stages.find(name)
    return _stage(operation) if operation else None


def _convert() -> click.Command:
    @subcommand(
        "convert", cluster=True, saving=flags_of(io.save), reading=reading_flags(listed=True)
    )
    @click.argument("sources", nargs=-1, required=True, metavar="IN...")
    @output_option
    @json_option
    def command(
        sources: tuple[str, ...],
        output: str,
        as_json: bool,
        saving: dict[str, Any],
        reading: dict[str, Any],
    ) -> None:
        """Convert logs of any supported format to a canonical file.

        IN is a file, a folder or a dataset id; several are joined in order. The options from --from
        on are the reading options, which say how to read it. The other commands take them too.

        Examples:
            offlinekit convert hopper_medium-v2.hdf5 -o hopper.hdf5
            offlinekit convert D4RL/door/human-v2 -o door.hdf5 --drop infos
            offlinekit convert droid/ -o droid.hdf5 --image-size 128x128 --on-error skip
        """
        call = io.convert_operation().bind(sources, reading)
        _save(call.run, output, saving, as_json)

    return command


def _export() -> click.Command:
    operation = io.export_operation()

    @subcommand(
        "export",
        cluster=True,
        options=Flags(operation.parameters.values()),
        reading=reading_flags(),
    )
    @click.argument("source", metavar="IN")
    @output_option
    @json_option
    def command(
        source: str, output: str, as_json: bool, options: dict[str, Any], reading: dict[str, Any]
    ) -> None:
        """Write another tool's format, and say what that loses.

        dice is HDF5, or NumPy's format if OUT ends in .npz. minari and ted are folders.

        Examples:
            offlinekit export mixture.hdf5 -o train.npz --to dice
            offlinekit export door.hdf5 -o ~/.minari/datasets/mine/door-v0 --to minari
        """
        operation.bind([source], options)  # A mistake in these must not wait for a long scan.
        dataset = io.open(source, **reading)
        io.export(dataset, output, **options)
        log.info(f"Wrote {output}.")
        if as_json:
            print_json({"output": output, "steps": dataset.steps, "episodes": dataset.episodes})

    return command


def _stage(operation: Operation) -> click.Command:
    @subcommand(
        operation.name,
        documented=operation.documented,
        options=Flags(operation.parameters.values()),
        saving=flags_of(io.save),
        reading=reading_flags(),
    )
    @click.argument(
        "sources",
        nargs=-1 if operation.takes_several else 1,
        metavar="[IN]..." if operation.takes_several else "IN",
    )
    @output_option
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
            if operation.takes_dataset_as(role):
                return io.open(path, **reading)
            return _statistics_from_standard_input() if path == "-" else path

        call = operation.bind(io.as_list(sources), options)
        _save(lambda: call.with_inputs(opened).run(), output, saving, as_json)

    return command


def _statistics_from_standard_input() -> object:
    from offlinekit.measure.files import StoredStatistics
    from offlinekit.storage.inputs import decode_text, parse_json

    content = parse_json(decode_text(sys.stdin.buffer.read()), "standard input")
    return StoredStatistics(content, "standard input")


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
