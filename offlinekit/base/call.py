"""A call of an operation: what a command, a step of a recipe and an entry of the history all are.

    offlinekit select a.hdf5 --top 10%      [steps.select]       select("a.hdf5", top="10%")
                                            input = "a.hdf5"
                                            top = "10%"

Each of these goes through `Operation.bind`, and becomes the same `Call`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

from offlinekit.base.options import Arguments, Parameters
from offlinekit.base.types import Json

# The role of the inputs that are given by position. Any other role is an option, such as `expert`.
INPUT = "input"
# Gets the options that differ from their defaults, and raises UsageError if they do not fit.
Check: TypeAlias = Callable[[Mapping[str, Any]], object]


@dataclass(frozen=True, eq=False)
class Operation:
    """What can be called: a stage, `convert`, `stats` or `export`.

    Attributes:
        name: Its name as a command.
        parameters: Its options.
        perform: Gets a `Call`, and returns the result. That of an export is the dataset to write.
        check: Looks at the options together. With `takes_several` they include `datasets`.
        takes_several: Whether it takes any number of inputs by position, rather than one.
        gives: What a later step of a recipe can take from it.
        documented: Whose docstring describes it.
    """

    name: str
    parameters: Parameters
    perform: Callable[["Call"], Any]
    check: Check | None = None
    takes_several: bool = False
    gives: Literal["a dataset", "statistics", "nothing"] = "a dataset"
    documented: object = None

    def bind(self, inputs: Sequence[object], options: Mapping[str, Any]) -> "Call":
        """Convert and check the options of a call. No input is opened."""
        arguments = self.parameters.bind(options)
        if self.check:
            positional = {"datasets": inputs} if self.takes_several else {}
            self.check(arguments.chosen | positional)
        by_role = {INPUT: list(inputs)}
        for name in arguments.given:
            parameter = self.parameters[name]
            if parameter.is_input:
                by_role[name] = parameter.each(arguments.values[name])
        return Call(self, by_role, arguments)

    def takes_dataset_as(self, role: str) -> bool:
        """Whether the inputs of a role are datasets. If not, they are statistics."""
        return role == INPUT or self.parameters[role].takes_datasets

    def as_options(self, inputs: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        """Return the inputs that it takes as options, such as `expert` and `stats`."""
        options = {}
        for role, group in inputs.items():
            if role != INPUT and group:
                options[role] = tuple(group) if self.parameters[role].form == "list" else group[0]
        return options


@dataclass(frozen=True, eq=False)
class Call:
    """An operation with its inputs and its checked options.

    Attributes:
        inputs: By role. Each is a path, an id, a dataset, statistics, or a step of a recipe.
    """

    operation: Operation
    inputs: Mapping[str, Sequence[Any]]
    options: Arguments

    @property
    def keywords(self) -> dict[str, Any]:
        """Every option's value, with the inputs that are given as options."""
        return self.options.values | self.operation.as_options(self.inputs)

    @property
    def written(self) -> Json:
        """The options that differ from their defaults, less the inputs, as a recipe holds them."""
        given, parameters = self.options.given, self.operation.parameters
        own = [name for name in given if name not in self.inputs]
        return {name: given[name] for name in own if parameters.is_used(name, given)}

    def with_inputs(self, function: Callable[[str, Any], Any]) -> Self:
        """Return this call with `function(role, input)` in the place of each input."""
        inputs = {}
        for role, group in self.inputs.items():
            inputs[role] = [function(role, each) for each in group]
        return replace(self, inputs=inputs)

    def run(self) -> Any:
        return self.operation.perform(self)
