"""The command of a stage, whether built in or a plug-in's."""

import sys
from typing import Any

import click

from offlinekit import io
from offlinekit.cli.command import (
    flags_of,
    json_option,
    output_option,
    reading_flags,
    save,
    subcommand,
)
from offlinekit.cli.flags import Flags
from offlinekit.dataset.dataset import Dataset
from offlinekit.stages.stage import Stage


def command_of(stage: Stage) -> click.Command:
    @subcommand(
        stage.name,
        documented=stage.function,
        options=Flags(stage.parameters.values()),
        saving=flags_of(io.save),
        reading=reading_flags(),
    )
    @click.argument(
        "sources",
        nargs=-1 if stage.takes_several else 1,
        metavar="[IN]..." if stage.takes_several else "IN",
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
        paths = io.as_list(sources)
        stage.bind(paths, options)  # A mistake in the options must not wait for a long scan.

        def make() -> Dataset:
            inputs = [io.open(path, **reading) for path in paths]
            for name, value in options.items():
                if stage.parameters[name].takes_datasets:
                    opened = [io.open(path, **reading) for path in io.as_list(value)]
                    options[name] = opened if isinstance(value, tuple) else opened[0]
                elif stage.parameters[name].option.takes_statistics and value == "-":
                    options[name] = _statistics_from_standard_input()
            return stage(inputs, options)

        save(make, output, saving, as_json)

    return command


def _statistics_from_standard_input() -> object:
    from offlinekit.measure.files import StoredStatistics
    from offlinekit.storage.inputs import decode_text, parse_json

    content = parse_json(decode_text(sys.stdin.buffer.read()), "standard input")
    return StoredStatistics(content, "standard input")
