"""What a step of a recipe can be: a stage, or one of `convert`, `stats` and `export`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from offlinekit import io
from offlinekit.base.messages import require_choice
from offlinekit.base.options import Arguments, Parameters, parameters_of
from offlinekit.formats import registry as formats
from offlinekit.inspection.stats import stats
from offlinekit.stages import registry as stages


@dataclass(frozen=True)
class Command:
    name: str
    parameters: Parameters
    # Gets the inputs and the options, and checks them with no data at hand.
    bind: Callable[[Sequence[object], Mapping[str, Any]], Arguments]
    # Gets the same, and returns the step's result. That of an export is the dataset to write.
    call: Callable[[Sequence[Any], Mapping[str, Any]], Any]
    takes_several: bool = False
    gives: Literal["a dataset", "statistics", "nothing"] = "a dataset"


def command_named(name: str) -> Command:
    if name == "convert":
        return Command(
            name,
            formats.reading_parameters(),
            lambda inputs, options: io.reading_arguments(**options),
            lambda inputs, options: io.open(inputs, **options),
            takes_several=True,
        )
    if name == "stats":
        known = Parameters(name, [p for p in parameters_of(stats).values() if p.name != "output"])
        return Command(
            name,
            known,
            lambda inputs, options: known.bind(options),
            lambda inputs, options: stats(inputs, **options),
            takes_several=True,
            gives="statistics",
        )
    if name == "export":
        return Command(
            name,
            formats.export_parameters(),
            _bind_export,
            lambda inputs, options: io.open(inputs),
            gives="nothing",
        )
    if (stage := stages.find(name)) is None:
        require_choice("command", name, ["convert", *stages.names(), "stats", "export"])
    assert stage is not None
    return Command(name, stage.parameters, stage.bind, stage, stage.takes_several)


def _bind_export(inputs: Sequence[object], options: Mapping[str, Any]) -> Arguments:
    formats.writer_options(options)
    return formats.export_parameters().bind(options)
