"""`@stage`: makes a command, a recipe step and a public function of one typed function."""

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from offlinekit import io
from offlinekit.base.call import INPUT, Call, Check, Operation
from offlinekit.base.messages import flag_of
from offlinekit.base.options import RESERVED_OPTIONS, parameters_of, show_options
from offlinekit.base.types import Json
from offlinekit.dataset import history
from offlinekit.dataset.dataset import Dataset, Input
from offlinekit.formats import provenance
from offlinekit.storage.inputs import NamedInput

Given = ParamSpec("Given")
Variadic = TypeVar("Variadic", bound="_TakesSeveral")


class _TakesSeveral(Protocol):
    def __call__(self, *datasets: Dataset) -> Dataset: ...


def _perform(function: Callable[..., Dataset], call: Call) -> Dataset:
    """Open a stage's inputs, run it, and put the call in the history of its result."""
    operation = call.operation
    entry = provenance.entry_of(operation.name, operation.parameters, call.options)
    call = call.with_inputs(partial(_opened, operation))
    result = function(*call.inputs[INPUT], **call.keywords)
    if not isinstance(result, Dataset):
        raise TypeError(f"The stage {operation.name} gave {type(result).__name__}, not a Dataset.")
    provenance.watch_all(_code_of(function, call))
    if any(result is each for each in call.inputs[INPUT]):
        return result  # It found nothing to do, which leaves no trace.
    manifest = replace(result.manifest, history=_history_after(call, entry))
    return replace(result, manifest=manifest, inputs=_all_inputs(result, call))


def _opened(operation: Operation, role: str, given: Any) -> Any:
    return io.open(given) if operation.takes_dataset_as(role) else io.open_statistics(given)


def _all_inputs(result: Dataset, call: Call) -> tuple[Input, ...]:
    """No output may replace what a call names, even if none of its rows is in the result."""
    inputs = list(result.inputs)
    for group in call.inputs.values():
        for opened in group:
            inputs += opened.inputs
    for name, value in call.options.chosen.items():
        files = provenance.named_files(call.operation.parameters[name], value)
        inputs += map(NamedInput, files.values())
    return tuple({id(each): each for each in inputs}.values())


def _code_of(function: Callable[..., Dataset], call: Call) -> Iterator[str]:
    """Yield the files of a stage's own code, and of the functions that its options name."""
    modules = [function.__module__]
    for name, value in call.options.chosen.items():
        parameter = call.operation.parameters[name]
        if parameter.takes_function:
            modules += [str(each).partition(":")[0] for each in parameter.each(value)]
    for module in modules:
        file = getattr(sys.modules.get(module), "__file__", None)
        if file:
            yield file


def _history_after(call: Call, entry: Json) -> tuple[Json, ...]:
    """Stages that this one used are not recorded: the call alone makes the result again."""
    roles, histories = [], []
    for role, group in call.inputs.items():
        if call.operation.takes_dataset_as(role):
            roles += [role] * len(group)
            histories += [dataset.manifest.history for dataset in group]
    is_plain = roles == [INPUT] and not call.operation.takes_several
    for role, group in call.inputs.items():
        if not call.operation.takes_dataset_as(role):
            origin = provenance.origin_of_statistics(group[0], histories[0] if is_plain else ())
            entry.setdefault("statistics", {})[role] = origin
    if is_plain:
        return (*histories[0], entry)
    if any(role != INPUT for role in roles):
        entry["roles"] = roles
    return history.joined(entry, histories)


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
        operation = Operation(
            name=function.__name__.replace("_", "-"),
            parameters=parameters,
            perform=partial(_perform, function),
            check=self.check,
            takes_several=first.kind is first.VAR_POSITIONAL,
            documented=function,
        )

        @wraps(function)
        def public(*arguments: Any, **options: Any) -> Any:
            if operation.takes_several:
                return operation.bind(arguments, options).run()
            if not 1 <= len(arguments) <= 1 + len(positional):
                raise TypeError(f"{function.__name__}() takes one dataset, then its options.")
            by_position = zip(positional, arguments[1:], strict=False)
            return operation.bind(arguments[:1], dict(by_position, **options)).run()

        show_options(public, parameters)
        signature = inspect.signature(public)
        _, *options = signature.parameters.values()
        shown = signature.replace(parameters=[first.replace(annotation=io.Data), *options])
        vars(public).update(__signature__=shown, operation=operation)
        return public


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
