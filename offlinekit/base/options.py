"""A function's options, read from its signature and its docstring.

An option is declared once, as a keyword parameter with a type and a line under `Args:`. Its flag,
its help, its recipe key and its place in the history all come from that:

    type                 shell              Python also takes
    bool                 --strict           "true"
    int, float           --limit 5          "5"
    Literal["a", "b"]    --style a
    Sequence[X]          --keep a --keep b  one item alone
    Mapping[str, X]      --scale rewards=2  "rewards=2", or a list of such
    anything else        --top 10%          (the function gets the text, or Python's own value)

A union is read as its first member. `Annotated[int, Option(least=1)]` says more, and
`**criteria: Unpack[Criteria]` takes in a `TypedDict` of options that several functions share.
"""

import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cache, cached_property, wraps
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    Union,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
    runtime_checkable,
)

import numpy as np

from offlinekit.base.docstrings import (
    add_documented_arguments,
    documented_arguments,
)
from offlinekit.base.messages import (
    Message,
    Setting,
    UsageError,
    flag_of,
    require_choice,
    suggestion,
)
from offlinekit.base.types import Json

Given = ParamSpec("Given")
Result = TypeVar("Result")
Class = TypeVar("Class", bound=type[Any])

# Commands, or the steps of a recipe, have these of their own, so no function can declare them.
RESERVED_OPTIONS = {"output", "json", "help", "jobs", "scheduler", "quiet", "debug", "tag"}
RESERVED_OPTIONS |= {"input", "command", "when"}
# The default of an option that must be given.
REQUIRED = inspect.Parameter.empty
# The history lists the values of an array up to this size, and gives a digest of a larger one.
_MOST_LISTED_VALUES = 1000


@dataclass(frozen=True)
class Option:
    """What a type cannot say of an option: `Annotated[int, Option("N", least=1)]`.

    Args:
        metavar: What stands for its value in help.
        least: The smallest number that it takes.
        most: The largest.
        needs: Other options, without one of which it would be ignored, and so is refused.
        used_by: Other options, without one of which it is ignored, and let pass: a seed has
            those that draw. With one of them the history has it, even at its default.
        check: Gets each value and the option's `Setting`, and raises `UsageError` for a bad one.
        parse: Like `check`, but gets the whole value, and returns what the function is to get.
        bare: What the flag means with no value, and `True` from Python.
        default: The default, for an option in a `TypedDict`, which has no place for one.
        recorded: Whether the history has it. Those that only say where things are stay out.
        needless_elsewhere: For a format's reading option: why other formats can do without it.
            They then give this as a note, where they would refuse the option.
        takes_statistics: Whether a recipe may give it a `stats` step, and the shell `-`.
        is_condition: Whether it is an expression that may be given several times. All must hold.
    """

    metavar: str = ""
    least: float | None = None
    most: float | None = None
    needs: tuple[str, ...] = ()
    check: Callable[[Any, Setting], object] | None = None
    parse: Callable[[Any, Setting], object] | None = None
    bare: str | None = None
    default: Any = None
    recorded: bool = True
    needless_elsewhere: str = ""
    takes_statistics: bool = False
    used_by: tuple[str, ...] = ()
    is_condition: bool = False


class UnknownOptionError(UsageError, TypeError):
    """A call names an option that there is not. Python's own error for that is a TypeError."""


@runtime_checkable
class _Data(Protocol):
    """Tells the type `Dataset`, which is defined further up the tree, from all others."""

    def iter_episodes(self) -> object: ...


@dataclass(frozen=True)
class Parameter:
    """One option of a function."""

    name: str
    annotation: Any
    default: Any
    help: str
    option: Option

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    @cached_property
    def setting(self) -> Setting:
        return Setting(self.name)

    @cached_property
    def form(self) -> Literal["switch", "single", "list", "pairs"]:
        first = _members(self.annotation)[0]
        if first is bool:
            return "switch"
        if get_origin(first) is Sequence:
            return "list"
        if get_origin(first) is Mapping:
            return "pairs"
        return "single"

    @cached_property
    def value_types(self) -> list[Any]:
        """The types that one value may have: an item of a list, or the value of a pair."""
        members = _members(self.annotation)
        if self.form in ("list", "pairs"):
            return _members(get_args(members[0])[-1])
        return members

    @cached_property
    def choices(self) -> list[str]:
        choices: list[str] = []
        for kind in self.value_types:
            if get_origin(kind) is Literal:
                choices += get_args(kind)
        return choices

    @property
    def takes_only_choices(self) -> bool:
        return get_origin(self.value_types[0]) is Literal

    @cached_property
    def takes_datasets(self) -> bool:
        classes = [kind for kind in self.value_types if type(kind) is type]
        return any(issubclass(kind, _Data) for kind in classes)

    @property
    def is_input(self) -> bool:
        """Whether it names what another command may have made: datasets, or statistics."""
        return self.takes_datasets or self.option.takes_statistics

    @property
    def takes_paths(self) -> bool:
        return any(get_origin(kind) is os.PathLike for kind in self.value_types)

    @property
    def takes_function(self) -> bool:
        return any(Callable in (kind, get_origin(kind)) for kind in self.value_types)

    @cached_property
    def _scalar_type(self) -> type | None:
        """bool, int or float, if it takes nothing else but some choices."""
        kinds = [kind for kind in self.value_types if get_origin(kind) is not Literal]
        if kinds in ([bool], [int], [float]):
            kind: type = kinds[0]
            return kind
        return None

    def among(self, choices: Sequence[str]) -> "Parameter":
        """Return this parameter with choices that are only known once plug-ins are loaded."""
        return replace(self, annotation=Literal[*choices])

    def each(self, value: Any) -> list[Any]:
        """Return what a converted value holds: itself, a list's items, or the values of pairs."""
        if self.form == "pairs":
            return list(value.values())
        return list(value) if self.form == "list" else [value]

    def convert(self, value: Any) -> Any:
        """Return a value, or the text for one, as the function is to get it."""
        if self.option.bare and isinstance(value, bool):
            value = self.option.bare if value else None
        if self.option.is_condition and isinstance(value, list | tuple):
            value = self._all_of(value)
        if value is None and self.default is not REQUIRED:
            return self.default
        if self.form == "pairs":
            pairs = _pairs(value, self.setting)
            value = {key: self._convert_one(item) for key, item in pairs.items()}
        elif self.form == "list":
            value = tuple(self._convert_one(item) for item in _items(value))
        else:
            value = self._convert_one(value)
        if self.option.parse:
            return self.option.parse(value, self.setting)
        return value

    def _all_of(self, conditions: Sequence[Any]) -> Any:
        # Each is checked by itself, so that a bracket in one cannot close in the next.
        texts = [self._convert_one(each) for each in conditions]
        if len(texts) <= 1:
            return texts[0] if texts else None
        return " and ".join(f"({text})" for text in texts)

    def _convert_one(self, value: Any) -> Any:
        if isinstance(value, str) and value in self.choices:
            return value
        if self.takes_only_choices:
            value = text_of(value, self.setting)
            require_choice(self.setting, value, self.choices)
        elif self.value_types == [str]:
            value = text_of(value, self.setting)
        elif self._scalar_type:
            value = scalar(value, self._scalar_type, self.setting)
            self._require_in_range(value)
        if self.option.check:
            self.option.check(value, self.setting)
        return value

    def _require_in_range(self, value: float) -> None:
        least, most = self.option.least, self.option.most
        if most is not None and not (least or 0) <= value <= most:
            limits = f"between {least or 0} and {most}"
            raise UsageError(self.setting + f" must lie {limits}, not {value}.")
        if least is not None and value < least:
            raise UsageError(self.setting + f" must be at least {least}, not {value}.")

    def written(self, value: Any, converted: Any) -> Any:
        """Return a value as a recipe would hold it: in numbers, text, lists and dicts."""
        if converted is None:
            return None
        if self.is_input:
            return "..." if self.each(converted) else None
        if self.option.parse:
            return list(converted) if self.form == "list" else converted
        if self.form == "pairs":
            # As they were typed: 10 stays "10", where the function gets 10.0.
            pairs = {} if value is None else _pairs(value, self.setting)
            return {key: _described(item) for key, item in pairs.items()}
        items = self.each(converted)
        if not self._scalar_type:
            items = [_described(_as_positions(item)) for item in items]
        return items if self.form == "list" else items[0]

    @cached_property
    def written_default(self) -> Any:
        return REQUIRED if self.default is REQUIRED else self.written(self.default, self.default)


@dataclass(frozen=True)
class Arguments:
    """The options of one call, once they are checked."""

    # Every option's value, as the function is to get it.
    values: dict[str, Any]
    # Those that differ from their defaults, as `Parameter.written` gives them.
    given: Json

    @property
    def chosen(self) -> dict[str, Any]:
        """Those that differ from their defaults, as the function is to get them."""
        return {name: self.values[name] for name in self.given}

    def without(self, name: str) -> "Arguments":
        """Return these as if one had not been given. Only `given` and `chosen` show that."""
        return replace(self, given={key: value for key, value in self.given.items() if key != name})


class Parameters(Mapping[str, Parameter]):
    """The options of a function or class, by name, in order. Get them from `parameters_of`."""

    def __init__(self, owner: str, parameters: Iterable[Parameter]) -> None:
        self.owner = owner
        self._by_name = {parameter.name: parameter for parameter in parameters}

    def __getitem__(self, name: str) -> Parameter:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def require_known(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self:
                advice = suggestion(name, self)
                raise UnknownOptionError(f"{self.owner}() has no option {name!r}. {advice}")

    def bind(self, options: Mapping[str, Any]) -> Arguments:
        """Convert and check some options. No data is looked at."""
        self.require_known(options)
        values, given = {}, {}
        for name, parameter in self.items():
            if name not in options:
                if parameter.default is REQUIRED:
                    raise UsageError(parameter.setting + f" is needed. {parameter.help}")
                values[name] = parameter.default
                continue
            values[name] = parameter.convert(options[name])
            written = parameter.written(options[name], values[name])
            if written != parameter.written_default:
                given[name] = written
        for name in given:
            needs = self[name].option.needs
            if needs and given.keys().isdisjoint(needs):
                others = Message(" or ").join(map(Setting, needs))
                raise UsageError(Setting(name) + " goes with " + others + ".")
        return Arguments(values, given)

    def is_used(self, name: str, given: Json) -> bool:
        """Whether an option has any effect beside the others that are given."""
        used_by = self[name].option.used_by
        return not used_by or not given.keys().isdisjoint(used_by)

    def for_history(self, given: Json) -> Json:
        """Return the options that decide a call's result, less its inputs."""
        recorded = {}
        for name, parameter in self.items():
            if parameter.is_input or not parameter.option.recorded or not self.is_used(name, given):
                continue
            if name in given:
                recorded[name] = _without_folders(parameter, given[name])
            elif parameter.option.used_by:
                recorded[name] = parameter.written_default
        return recorded


def _without_folders(parameter: Parameter, written: Any) -> Any:
    """A manifest holds no folders, so of a path it keeps the last part."""
    if not parameter.takes_paths:
        return written
    if parameter.form == "pairs":
        return {key: os.path.basename(path) for key, path in written.items()}
    if parameter.form == "list":
        return [os.path.basename(path) for path in written]
    return os.path.basename(written)


@cache
def parameters_of(function: Callable[..., Any]) -> Parameters:
    """Return the options of a function or class.

    They are its keyword-only parameters and any after a `/`, or a dataclass's fields.
    """
    function = inspect.unwrap(function)
    helps = documented_arguments(function)
    listed = inspect.signature(function, eval_str=True).parameters.values()
    kinds: list[object] = [inspect.Parameter.KEYWORD_ONLY]
    if is_dataclass(function) or any(each.kind is each.POSITIONAL_ONLY for each in listed):
        kinds.append(inspect.Parameter.POSITIONAL_OR_KEYWORD)
    found = []
    for each in listed:
        if each.kind in kinds:
            default = {} if repr(each.default) == "<factory>" else each.default
            found.append(_parameter(each.name, each.annotation, default, helps))
        elif get_origin(each.annotation) is Unpack and not inspect.isclass(function):
            found += _shared_parameters(*get_args(each.annotation))
    return Parameters(function.__name__, found)


def _parameter(name: str, annotation: Any, default: Any, helps: Mapping[str, str]) -> Parameter:
    option = Option()
    if annotation is inspect.Parameter.empty and type(default) in (bool, int, float, str):
        annotation = type(default)
    if get_origin(annotation) is Annotated:
        annotation, *notes = get_args(annotation)
        option = next((note for note in notes if isinstance(note, Option)), option)
    return Parameter(name, annotation, default, helps.get(name, ""), option)


def _shared_parameters(group: type) -> Iterator[Parameter]:
    """Yield the options of a `TypedDict`. One whose `Option` has no default is unset."""
    helps = documented_arguments(group)
    for name, annotation in get_type_hints(group, include_extras=True).items():
        parameter = _parameter(name, annotation, None, helps)
        default = parameter.option.default
        if default is None:
            default = {"switch": False, "list": (), "pairs": {}}.get(parameter.form)
        yield replace(parameter, default=default)


def _members(annotation: Any) -> list[Any]:
    if get_origin(annotation) in (Union, UnionType):
        return [member for member in get_args(annotation) if member is not NoneType]
    return [annotation]


def checked(function: Callable[Given, Result]) -> Callable[Given, Result]:
    """Convert and check a public function's options before each call."""
    parameters = parameters_of(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Result:
        own = {name: kwargs.pop(name) for name in parameters if name in kwargs}
        return function(*args, **kwargs, **parameters.bind(own).values)

    show_options(call, parameters)
    return call


_OPTIONS_OF_CLASSES: dict[type, Parameters] = {}


def with_options_of(*owners: type[Any]) -> Callable[[Class], Class]:
    """As `checked`, for a class whose `**options`, if it has any, are handed on to `owners`.

    Their options join its own, in its signature and its docstring too. `__init__` gets only those
    that were passed. Type checkers cannot see this, so annotate `**options` with a `TypedDict`.
    """

    def decorate(cls: Class) -> Class:
        initialize = cls.__init__
        declarers: list[Any] = [cls, *owners]
        found: dict[str, Parameter] = {}
        for each in declarers:
            for name, parameter in (_OPTIONS_OF_CLASSES.get(each) or parameters_of(each)).items():
                found.setdefault(name, parameter)
        parameters = _OPTIONS_OF_CLASSES[cls] = Parameters(cls.__name__, found.values())
        others = [name for name in inspect.signature(cls).parameters if name not in parameters]

        @wraps(initialize)
        def call(self: Any, *args: Any, **kwargs: Any) -> None:
            options = {name: value for name, value in kwargs.items() if name not in others}
            values = parameters.bind(options).values
            initialize(self, *args, **kwargs | {name: values[name] for name in options})

        show_options(call, parameters)
        cls.__init__ = call
        add_documented_arguments(cls, {name: each.help for name, each in parameters.items()})
        return cls

    return decorate


def show_options(function: Callable[..., Any], parameters: Parameters) -> None:
    """Have `help()` list shared options one by one, and show types without their `Option`."""
    signature = inspect.signature(function, eval_str=True)
    shown = {}
    for name, each in signature.parameters.items():
        if get_origin(each.annotation) is not Unpack:
            shown[name] = each
    for name, option in parameters.items():
        kind = shown[name].kind if name in shown else inspect.Parameter.KEYWORD_ONLY
        shown[name] = inspect.Parameter(
            name, kind, default=option.default, annotation=option.annotation
        )
    ordered = sorted(shown.values(), key=lambda each: each.kind)
    vars(function)["__signature__"] = signature.replace(parameters=ordered)
    add_documented_arguments(function, {name: each.help for name, each in parameters.items()})


def scalar(value: Any, kind: type, option: str) -> Any:
    """Return a value, or the text for one, as a bool, an int or a float."""
    if kind is bool:
        word = str(value).strip().lower()
        if word not in ("true", "false"):
            raise UsageError(option + f" takes true or false, not {value!r}.")
        return word == "true"
    if kind is float:
        return number(value, option)
    # Not by way of a float, which would round a large seed.
    if isinstance(value, Integral | str) and re.fullmatch(r"\s*-?\d{1,100}\s*", str(value)):
        return int(value)
    if not number(value, option, "a whole number").is_integer():
        raise UsageError(option + f" takes a whole number, not {value!r}.")
    return int(float(value))


def number(value: Any, option: str, wanted: str = "a number, such as 0.5") -> float:
    """Return a finite number, given one or its text."""
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if isinstance(value, bool) or not math.isfinite(result):
        raise UsageError(option + f" takes {wanted}, not {value!r}.")
    return result


def text_of(value: Any, option: str) -> str:
    """Return a value as the shell would spell it: `slice(0, 3)` as `0:3`, `[1, 2]` as `1,2`."""
    if isinstance(value, slice):
        bounds = (value.start, value.stop, value.step)
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    if isinstance(value, list | tuple | range | np.ndarray):
        return ",".join(text_of(item, option) for item in value)
    if isinstance(value, type) and issubclass(value, np.generic):
        value = np.dtype(value)
    if isinstance(value, bool) or not isinstance(value, str | Real | os.PathLike | np.dtype):
        raise UsageError(option + f" takes text or a number, not {value!r}.")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _as_positions(value: Any) -> Any:
    """A boolean for each episode or column chooses what their positions do, which can be typed."""
    if isinstance(value, np.ndarray):
        is_mask = value.ndim == 1 and value.dtype == bool
    else:
        is_mask = isinstance(value, list | tuple) and {*map(type, value)} <= {bool, np.bool_}
    return np.flatnonzero(value) if is_mask else value


def _described(value: Any) -> str:
    """Return text that tells a value from others, for those that the shell cannot spell too."""
    if callable(value) and not isinstance(value, type):
        named = value if hasattr(value, "__qualname__") else type(value)
        return f"{named.__module__}:{named.__qualname__}"
    is_list = isinstance(value, list | tuple | range)
    if is_list and len(value) <= _MOST_LISTED_VALUES:
        return ",".join("" if item is None else _described(item) for item in value)
    if is_list or (hasattr(value, "__array__") and not isinstance(value, type | np.generic)):
        return _described_array(value)
    try:
        return text_of(value, "")
    except UsageError:
        return str(value)


def _described_array(values: Any) -> str:
    import hashlib  # Loading OpenSSL would slow the start of every command.

    # In an array of text, each item would take the room of the longest.
    holds_text = isinstance(values, list | tuple) and isinstance(values[0], str)
    array = np.asarray(values, object if holds_text else None)
    if array.ndim == 1 and array.dtype.kind in "iu" and len(array) <= _MOST_LISTED_VALUES:
        return text_of(array, "")
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    digest = hashlib.blake2b(content, digest_size=16).hexdigest()
    return f"array {array.dtype} {array.shape} {digest}"


def _items(value: Any) -> list[Any]:
    is_several = isinstance(value, list | tuple | range | set | frozenset | np.ndarray | Iterator)
    return list(value) if is_several else [value]


def _pairs(value: Any, option: Setting) -> dict[str, Any]:
    """A bare `KEY` has the value "", which each option reads in its own way."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    pairs = {}
    for text in _items(value):
        key, _, item = text_of(text, option).partition("=")
        key = key.strip()
        if not key:
            raise UsageError(option + f": {text!r} has no name before its =.")
        if key in pairs:
            raise UsageError(option + f": {key!r} is given twice.")
        pairs[key] = item.strip()
    return pairs
