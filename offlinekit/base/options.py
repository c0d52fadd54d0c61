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
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cache, cached_property, wraps
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    ParamSpec,
    TypeVar,
    Union,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np

from offlinekit.base import spelling
from offlinekit.base.messages import UsageError, require_choice, suggestion
from offlinekit.base.types import Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.dtypes import as_array

Given = ParamSpec("Given")
Result = TypeVar("Result")

# Commands, or the steps of a recipe, have these of their own, so no function can declare them.
RESERVED_OPTIONS = {"output", "json", "help", "jobs", "scheduler", "quiet", "debug", "tag"}
RESERVED_OPTIONS |= {"input", "command", "when"}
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
        check: Gets each value and the flag, and raises `UsageError` for a bad one.
        parse: Like `check`, but gets the whole value, and returns what the function is to get.
        bare: What the flag means with no value, and `True` from Python.
        default: The default, for an option in a `TypedDict`, which has no place for one.
        recorded: Whether the history has it. Those that only say where things are stay out.
        needless_elsewhere: For a format's reading option: why other formats can do without it.
            They then give this as a note, where they would refuse the option.
        takes_statistics: Whether a recipe may give it a `stats` step, and the shell `-`.
    """

    metavar: str = ""
    least: float | None = None
    most: float | None = None
    needs: tuple[str, ...] = ()
    check: Callable[[Any, str], object] | None = None
    parse: Callable[[Any, str], object] | None = None
    bare: str | None = None
    default: Any = None
    recorded: bool = True
    needless_elsewhere: str = ""
    takes_statistics: bool = False


@dataclass(frozen=True)
class Parameter:
    """One option of a function."""

    name: str
    annotation: Any
    # `inspect.Parameter.empty` if it must be given.
    default: Any
    help: str
    option: Option

    @property
    def flag(self) -> str:
        return spelling.flag_of(self.name)

    @cached_property
    def form(self) -> Literal["switch", "single", "list", "pairs"]:
        first = _members(self.annotation)[0]
        if first is bool:
            return "switch"
        origin = get_origin(first)
        return "list" if origin is Sequence else "pairs" if origin is Mapping else "single"

    @cached_property
    def value_types(self) -> list[Any]:
        """The types that one value may have: an item of a list, or the value of a pair."""
        members = _members(self.annotation)
        return _members(get_args(members[0])[-1]) if self.form in ("list", "pairs") else members

    @property
    def choices(self) -> list[str]:
        literals = (kind for kind in self.value_types if get_origin(kind) is Literal)
        return [choice for literal in literals for choice in get_args(literal)]

    @property
    def takes_only_choices(self) -> bool:
        return get_origin(self.value_types[0]) is Literal

    @property
    def takes_datasets(self) -> bool:
        return Dataset in self.value_types

    @property
    def takes_function(self) -> bool:
        return any(Callable in (kind, get_origin(kind)) for kind in self.value_types)

    def among(self, choices: Sequence[str]) -> "Parameter":
        """Return this parameter with choices that are only known once plug-ins are loaded."""
        return replace(self, annotation=Literal[*choices])

    def convert(self, value: Any) -> Any:
        """Return a value, or the text for one, as the function is to get it."""
        if self.option.bare and isinstance(value, bool):
            value = self.option.bare if value else None
        if value is None and self.default is not inspect.Parameter.empty:
            return self.default
        if self.form == "pairs":
            value = {key: self._one(item) for key, item in _pairs(value, self.flag).items()}
        elif self.form == "list":
            value = tuple(self._one(item) for item in _items(value))
        else:
            value = self._one(value)
        return self.option.parse(value, self.flag) if self.option.parse else value

    def _one(self, value: Any) -> Any:
        kind, flag, option = self.value_types[0], self.flag, self.option
        if isinstance(value, str) and value in self.choices:
            return value
        if self.takes_only_choices:
            require_choice(flag, text_of(value, flag), self.choices)
        if self.takes_only_choices or self.value_types == [str]:
            value = text_of(value, flag)
        elif kind in (bool, int, float) and self._is_only(kind):
            value = scalar(value, kind, flag)
            if option.most is not None and not (option.least or 0) <= value <= option.most:
                raise UsageError(
                    f"{flag} must lie between {option.least or 0} and {option.most}, not {value}."
                )
            if option.least is not None and value < option.least:
                raise UsageError(f"{flag} must be at least {option.least}, not {value}.")
        if option.check:
            option.check(value, flag)
        return value

    def _is_only(self, kind: type) -> bool:
        return all(each is kind or get_origin(each) is Literal for each in self.value_types)

    def written(self, value: Any, converted: Any) -> Any:
        """Return a value as a recipe would hold it: in numbers, text, lists and dicts."""
        if self.takes_datasets or self.option.takes_statistics:
            return None if converted is None or (self.form == "list" and not converted) else "..."
        if converted is None or self.option.parse:
            return list(converted) if self.form == "list" else converted
        if self.form == "pairs":
            # As they were typed: 10 stays "10", where the function gets 10.0.
            pairs = {} if value is None else _pairs(value, self.flag)
            return {key: _described(item) for key, item in pairs.items()}
        is_scalar = any(self._is_only(kind) for kind in (bool, int, float))
        items = converted if self.form == "list" else [converted]
        described = [item if is_scalar else _described(item) for item in items]
        return described if self.form == "list" else described[0]


@dataclass(frozen=True)
class Arguments:
    """The options of one call, once they are checked."""

    # Every option's value, as the function is to get it.
    values: dict[str, Any]
    # Those that differ from their defaults, as `Parameter.written` gives them.
    given: Json


class Parameters(Mapping[str, Parameter]):
    """The options of a function or dataclass, by name, in order. Get them from `parameters_of`."""

    def __init__(self, owner: str, parameters: Sequence[Parameter]) -> None:
        self.owner = owner
        self._by_name = {parameter.name: parameter for parameter in parameters}
        for each in parameters:
            spelling.declare(each.flag, is_switch=each.form == "switch", choices=each.choices)

    def __getitem__(self, name: str) -> Parameter:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def bind(self, options: Mapping[str, Any]) -> Arguments:
        """Convert and check some options. No data is looked at."""
        for name in options:
            if name not in self:
                raise TypeError(f"{self.owner}() has no option {name!r}. {suggestion(name, self)}")
        values, given = {}, {}
        for name, parameter in self.items():
            default = parameter.default
            if name not in options:
                if default is inspect.Parameter.empty:
                    raise UsageError(f"{parameter.flag} is needed. {parameter.help}")
                values[name] = default
                continue
            values[name] = parameter.convert(options[name])
            written = parameter.written(options[name], values[name])
            if default is inspect.Parameter.empty or written != parameter.written(default, default):
                given[name] = written
        for name in given:
            needs = self[name].option.needs
            if needs and not any(needed in given for needed in needs):
                others = " or ".join(map(spelling.flag_of, needs))
                raise UsageError(f"{self[name].flag} goes with {others}.")
        return Arguments(values, given)

    def for_history(self, given: Json) -> Json:
        """A manifest holds no folders, so of a path it keeps the last part."""
        recorded = {}
        for name, value in given.items():
            parameter = self[name]
            is_input = parameter.takes_datasets or parameter.option.takes_statistics
            if is_input or not parameter.option.recorded:
                continue
            is_path = any(get_origin(kind) is os.PathLike for kind in parameter.value_types)
            if is_path and parameter.form == "pairs":
                value = {key: os.path.basename(item) for key, item in value.items()}
            elif is_path and parameter.form == "list":
                value = [os.path.basename(item) for item in value]
            elif is_path:
                value = os.path.basename(value)
            recorded[name] = value
        return recorded


@cache
def parameters_of(function: Callable[..., Any]) -> Parameters:
    """Return a function's keyword-only parameters and any after a `/`, or a dataclass's fields."""
    function = inspect.unwrap(function)
    helps = documented_arguments(function)
    found = []
    listed = inspect.signature(function, eval_str=True).parameters.values()
    takes_any = is_dataclass(function) or any(each.kind is each.POSITIONAL_ONLY for each in listed)
    for each in listed:
        if each.kind is each.KEYWORD_ONLY or (
            takes_any and each.kind is each.POSITIONAL_OR_KEYWORD
        ):
            default = {} if repr(each.default) == "<factory>" else each.default
            found.append(_parameter(each.name, each.annotation, default, helps))
        elif get_origin(each.annotation) is Unpack:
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
    helps = documented_arguments(group)
    for name, annotation in get_type_hints(group, include_extras=True).items():
        parameter = _parameter(name, annotation, None, helps)
        unset = {"switch": False, "list": (), "pairs": {}}.get(parameter.form)
        default = parameter.option.default
        yield replace(parameter, default=unset if default is None else default)


def _members(annotation: Any) -> list[Any]:
    if get_origin(annotation) in (Union, UnionType):
        return [member for member in get_args(annotation) if member is not NoneType]
    return [annotation]


def docstring_sections(documented: object) -> dict[str, str]:
    """Split a docstring at lines such as `Args:`. What comes before the first has the key ""."""
    text = inspect.cleandoc(documented.__doc__ or "")
    first, *rest = re.split(
        r"^(Args|Attributes|Returns|Raises|Examples):\n", text, flags=re.MULTILINE
    )
    return {"": first.strip()} | dict(zip(rest[::2], map(str.rstrip, rest[1::2]), strict=True))


def documented_arguments(documented: object) -> dict[str, str]:
    """Return the text of each entry under `Args:`; for a class, under those of its bases too."""
    helps: dict[str, str] = {}
    for each in reversed(getattr(documented, "__mro__", [documented])):
        section = docstring_sections(each).get("Args", "")
        _, *entries = re.split(r"^    \**(\w+): ", section, flags=re.MULTILINE)
        texts = (" ".join(text.split()) for text in entries[1::2])
        helps |= dict(zip(entries[::2], texts, strict=True))
    return helps


def checked(function: Callable[Given, Result]) -> Callable[Given, Result]:
    """Convert and check a public function's options before each call."""
    parameters = parameters_of(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Result:
        own = {name: kwargs.pop(name) for name in parameters if name in kwargs}
        return function(*args, **kwargs, **parameters.bind(own).values)

    show_options(call, parameters)
    return call


def show_options(function: Callable[..., Any], parameters: Parameters) -> None:
    """Have `help()` list shared options one by one, and show types without their `Option`."""
    signature = inspect.signature(function, eval_str=True)
    listed = list(signature.parameters.values())
    others = [each for each in listed if each.name not in parameters]
    kinds = {each.name: each.kind for each in listed}
    options = [
        inspect.Parameter(
            name,
            kinds.get(name, inspect.Parameter.KEYWORD_ONLY),
            default=each.default,
            annotation=each.annotation,
        )
        for name, each in parameters.items()
    ]
    kept = (each for each in others if get_origin(each.annotation) is not Unpack)
    ordered = sorted([*kept, *options], key=lambda each: each.kind)
    vars(function)["__signature__"] = signature.replace(parameters=ordered)
    add_documented_arguments(function, {name: each.help for name, each in parameters.items()})


def add_documented_arguments(function: Callable[..., Any], helps: Mapping[str, str]) -> None:
    """Add to `Args:` the parameters that are explained elsewhere."""
    sections, explained = docstring_sections(function), documented_arguments(function)
    names = [name for name in inspect.signature(function).parameters if name not in explained]
    if added := "".join(f"\n    {name}: {helps[name]}" for name in names if helps.get(name)):
        sections["Args"] = (sections.get("Args", "") + added).lstrip("\n")
        titled = (f"{title}:\n{text}" if title else text for title, text in sections.items())
        function.__doc__ = "\n\n".join(titled)


def scalar(value: Any, kind: type, flag: str) -> Any:
    """Return a value, or the text for one, as a bool, an int or a float."""
    if kind is bool:
        word = str(value).strip().lower()
        if word not in ("true", "false"):
            raise UsageError(f"{flag} takes true or false, not {value!r}.")
        return word == "true"
    if kind is float:
        return number(value, flag)
    # Not by way of a float, which would round a large seed.
    if re.fullmatch(r"\s*-?\d{1,100}\s*", str(value)) and isinstance(value, Integral | str):
        return int(value)
    if not number(value, flag, "a whole number").is_integer():
        raise UsageError(f"{flag} takes a whole number, not {value!r}.")
    return int(float(value))


def number(value: Any, flag: str, wanted: str = "a number, such as 0.5") -> float:
    """Return a finite number, given one or its text."""
    try:
        if not isinstance(value, bool) and math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise UsageError(f"{flag} takes {wanted}, not {value!r}.")


def text_of(value: Any, flag: str) -> str:
    """Return a value as the shell would spell it: `slice(0, 3)` as `0:3`, `[1, 2]` as `1,2`."""
    if isinstance(value, slice):
        bounds = (value.start, value.stop, value.step)
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    if isinstance(value, list | tuple | range | np.ndarray):
        return ",".join(text_of(item, flag) for item in value)
    if isinstance(value, type) and issubclass(value, np.generic):
        value = np.dtype(value)
    if isinstance(value, bool) or not isinstance(value, str | Real | os.PathLike | np.dtype):
        raise UsageError(f"{flag} takes text or a number, not {value!r}.")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _described(value: Any) -> str:
    """Return text that tells a value from others, for those that the shell cannot spell too."""
    if callable(value) and not isinstance(value, type):
        named = value if hasattr(value, "__qualname__") else type(value)
        return f"{named.__module__}:{named.__qualname__}"
    is_list = isinstance(value, list | tuple | range)
    if is_list and len(value) <= _MOST_LISTED_VALUES:
        return ",".join("" if item is None else _described(item) for item in value)
    if is_list or (hasattr(value, "__array__") and not isinstance(value, type | np.generic)):
        array = as_array(value)
        if array.ndim == 1 and array.dtype.kind in "iu" and len(array) <= _MOST_LISTED_VALUES:
            return text_of(array, "")
        import hashlib  # Loading OpenSSL would slow the start of every command.

        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        digest = hashlib.blake2b(content, digest_size=16).hexdigest()
        return f"array {array.dtype} {array.shape} {digest}"
    try:
        return text_of(value, "")
    except UsageError:
        return str(value)


def _items(value: Any) -> list[Any]:
    is_several = isinstance(value, list | tuple | range | set | frozenset | np.ndarray)
    return list(value) if is_several or isinstance(value, Iterator) else [value]


def _pairs(value: Any, flag: str) -> dict[str, Any]:
    """A bare `KEY` has the value "", which each option reads in its own way."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    pairs = {}
    for text in _items(value):
        key, _, item = (part.strip() for part in text_of(text, flag).partition("="))
        if not key or key in pairs:
            fault = f"{key!r} is given twice" if key else f"{text!r} has no name before its ="
            raise UsageError(f"{flag}: {fault}.")
        pairs[key] = item
    return pairs
