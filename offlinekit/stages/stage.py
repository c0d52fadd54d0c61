"""`@stage`: makes a command, a recipe step and a public function of one typed function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, cast, overload

from offlinekit import io
from offlinekit.base.messages import flag_of
from offlinekit.base.options import (
    RESERVED_OPTIONS,
    Arguments,
    Parameters,
    parameters_of,
    show_options,
)
from offlinekit.base.types import strict_json
from offlinekit.dataset.dataset import Dataset

Given = ParamSpec("Given")
Variadic = TypeVar("Variadic", bound="_TakesSeveral")
# Gets the options that differ from their defaults, and raises UsageError if they do not fit.
Check: TypeAlias = Callable[[Mapping[str, Any]], None]


class _TakesSeveral(Protocol):
    def __call__(self, *datasets: Dataset) -> Dataset: ...


@dataclass(frozen=True)
class Stage:
    name: str
    function: Callable[..., Dataset]
    parameters: Parameters
    check: Check | None
    # Whether it is declared as `(*datasets, ...)`, rather than `(dataset, /, ...)`.
    takes_several: bool

    def bind(self, inputs: Sequence[object], options: Mapping[str, Any]) -> Arguments:
        """Check a call before any data is opened, as a recipe does for all its steps."""
        arguments = self.parameters.bind(options)
        if self.check:
            given = {name: arguments.values[name] for name in arguments.given}
            self.check(given | ({"datasets": inputs} if self.takes_several else {}))
        return arguments

    def __call__(self, inputs: Sequence[io.Data], options: Mapping[str, Any]) -> Dataset:
        arguments = self.bind(inputs, options)
        datasets = [io.open(each) for each in inputs]
        values = dict(arguments.values)
        for name in (name for name in arguments.given if self.parameters[name].takes_datasets):
            is_list = self.parameters[name].form == "list"
            values[name] = tuple(map(io.open, values[name])) if is_list else io.open(values[name])
        result = self.function(*datasets, **values)
        if not isinstance(result, Dataset):
            raise TypeError(f"The stage {self.name} gave {type(result).__name__}, not a Dataset.")
        if any(result is each for each in datasets):
            return result  # It found nothing to do, which leaves no trace in the history.
        return self._recorded(result, datasets, self.parameters.for_history(arguments.given))

    def _recorded(self, result: Dataset, inputs: list[Dataset], given: dict[str, Any]) -> Dataset:
        """Put the options in the history, beneath any that the stage recorded itself."""
        history = result.manifest.history
        last = history[-1] if history else {}
        is_inherited = any(last is entry for each in inputs for entry in each.manifest.history[-1:])
        if is_inherited or last.get("stage") != self.name:
            last = {"stage": self.name, "options": {}}
        else:
            history = history[:-1]
        entry = {**last, "options": {**strict_json(given), **last["options"]}}
        return replace(result, manifest=replace(result.manifest, history=(*history, entry)))


class _Decorator:
    def __init__(self, check: Check | None) -> None:
        self.check = check

    @overload
    def __call__(self, function: Variadic) -> Variadic: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(
        self, function: Callable[Concatenate[Dataset, Given], Dataset]
    ) -> Callable[Concatenate[io.Data, Given], Dataset]: ...
    def __call__(self, function: Callable[..., Dataset]) -> Callable[..., Dataset]:
        parameters = parameters_of(function)
        first, *others = inspect.signature(function).parameters.values()
        positional = [other.name for other in others if other.kind < other.KEYWORD_ONLY]
        if not all(name in parameters for name in positional):
            raise TypeError(f"{function.__name__} must take (dataset, /, *, options).")
        for name in parameters:
            if name in RESERVED_OPTIONS or name in parameters_of(io.save):
                raise TypeError(f"{function.__name__}: every stage has {flag_of(name)} already.")
        name = function.__name__.replace("_", "-")
        declared = Stage(name, function, parameters, self.check, first.kind is first.VAR_POSITIONAL)

        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Dataset:
            if declared.takes_several:
                return declared(arguments, options)
            if not 1 <= len(arguments) <= 1 + len(positional):
                raise TypeError(f"{function.__name__}() takes one dataset, then its options.")
            return declared(
                arguments[:1], dict(zip(positional, arguments[1:], strict=False), **options)
            )

        show_options(call, parameters)
        signature = inspect.signature(call)
        shown = [first.replace(annotation=io.Data), *list(signature.parameters.values())[1:]]
        vars(call).update(__signature__=signature.replace(parameters=shown), stage=declared)
        return call


@overload
def stage(function: Variadic, /) -> Variadic: ...  # type: ignore[overload-overlap]
@overload
def stage(
    function: Callable[Concatenate[Dataset, Given], Dataset], /
) -> Callable[Concatenate[io.Data, Given], Dataset]: ...
@overload
def stage(*, check: Check) -> _Decorator: ...
def stage(function: Any = None, /, *, check: Check | None = None) -> Any:
    """Make a stage of a function from a dataset, and keyword options, to a dataset.

    The result also takes a path in place of the dataset, checks its options, takes text for any of
    them, and records them in the history. Its command and its help come from the types and the
    docstring.

    Args:
        function: `(dataset, /, *, options)`, or `(*datasets, options)`.
        check: Gets a dict of the options that differ from their defaults, before any data is
            opened, and raises `UsageError` if they do not fit together.
    """
    return _Decorator(check) if function is None else cast(Any, _Decorator(check))(function)
