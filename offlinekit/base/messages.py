"""How the library tells the user things without printing: errors, a log and a progress hook.

A message names the file, the place, the cause and the fix. Where it names an option it holds a
`Setting`, which each interface spells in its own way:

    raise DataError("{fault}\\nUse {skip}.", fault=fault, skip=Setting("on_error", "skip"))

    shell            Python           recipe
    --on-error skip  on_error="skip"  on-error = "skip"

All other text, such as a file's name, is shown as it is.
"""

import importlib
import json
import logging
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from string import Formatter
from types import ModuleType
from typing import Any, Literal, NamedTuple, Self, TypeAlias

Interface: TypeAlias = Literal["shell", "python", "recipe"]

# Python reserves `from` and `import`, and a keyword that takes several is plural.
_FLAGS = {"format": "--from", "imports": "--import", "tags": "--tag", "parameters": "--set"}
_KEYWORDS = {flag: keyword for keyword, flag in _FLAGS.items()}
# In Python these are given to a function that sets them for a `with` block.
_CONTEXTS = {"jobs": "workers", "scheduler": "workers", "overwrite": "writing", "sync": "writing"}
# These belong to whoever runs a recipe, and are no keys in it.
_OF_RUN = ("parameters", "imports", "shard_size", "resume", *_CONTEXTS)


def flag_of(keyword: str) -> str:
    """Return the shell's name for an option: `--on-error` for `on_error`."""
    return _FLAGS.get(keyword, f"--{keyword.replace('_', '-')}")


def keyword_of(flag: str) -> str:
    """Return Python's name for a flag, or for a recipe's key."""
    key = flag.lstrip("-")
    return _KEYWORDS.get(f"--{key}", key.replace("-", "_"))


class Mention(NamedTuple):
    """An option as a message holds it. See `Setting`."""

    name: str
    value: Any
    stage: str | None

    def spelled(self, interface: Interface) -> str:
        if interface == "python":
            return self._in_python()
        if interface == "recipe" and self.name not in _OF_RUN:
            return self._in_recipe()
        return self._in_shell()

    def _in_shell(self) -> str:
        flag = flag_of(self.name)
        if self.value is None or self.value is True:
            words = flag
        else:
            words = " ".join(f"{flag} {_shell_word(each)}" for each in self.values())
        return f"`{self.stage} {words}`" if self.stage else words

    def _in_python(self) -> str:
        function = _CONTEXTS.get(self.name, self.stage)
        if self.value is None:
            return f"{function}({self.name}=...)" if function else f"`{self.name}`"
        value = "True" if self.value is True else _literal(self.value)
        return f"{function}({self.name}={value})" if function else f"{self.name}={value}"

    def _in_recipe(self) -> str:
        key = flag_of(self.name).removeprefix("--")
        if self.value is None:
            words = f"`{key}`"
        elif isinstance(self.value, Mapping):
            words = f"{key} = {_literal(self.values())}"
        else:
            words = f"{key} = {_literal(self.value)}"
        return f"{words} in a step of {self.stage}" if self.stage else words

    def values(self) -> list[Any]:
        """Return what follows the flag, each time that it is given."""
        if not isinstance(self.value, Mapping):
            return _as_list(self.value)
        pairs = []
        for key, value in self.value.items():
            pairs += [f"{key}={each}" for each in _as_list(value)]
        return pairs


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _shell_word(value: object) -> str:
    return shlex.quote(str(value))


def _literal(value: object) -> str:
    """Quote text, but not a capital letter, which stands for a number."""
    if isinstance(value, str) and len(value) == 1 and value.isupper():
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


class Message(str):
    """Text that holds the options it names. As a plain string it has them as the shell's flags.

    `Message("Use {how}.", how=Setting("pad"))` fills a template as `str.format` does. A value that
    is itself a message or an error keeps its options, and so does `+`. An f-string does not.
    """

    parts: tuple[str | Mention, ...]

    def __new__(cls, template: str = "", /, **values: object) -> Self:
        if not values:
            return cls._of(_parts_of(template))
        parts: list[str | Mention] = []
        formatter = Formatter()
        for text, name, style, conversion in formatter.parse(template):
            parts.append(text)
            if name is None:
                continue
            value, _ = formatter.get_field(name, (), values)
            if isinstance(value, Message | OfflinekitError):
                parts += _parts_of(value)
            else:
                parts.append(format(formatter.convert_field(value, conversion), style or ""))
        return cls._of(parts)

    @classmethod
    def _of(cls, parts: Iterable[str | Mention]) -> Self:
        parts = tuple(parts)
        message = str.__new__(cls, _spelled(parts, "shell"))
        message.parts = parts
        return message

    def spelled(self, interface: Interface) -> str:
        """Return the text with its options as they are typed there."""
        return _spelled(self.parts, interface)

    def __add__(self, other: str) -> "Message":
        return Message._of([*self.parts, *_parts_of(other)])

    def __radd__(self, other: str) -> "Message":
        return Message._of([*_parts_of(other), *self.parts])

    def join(self, texts: Iterable[str]) -> "Message":
        """As `str.join`: `Message(" or ").join(settings)`."""
        parts: list[str | Mention] = []
        for number, text in enumerate(texts):
            if number:
                parts += self.parts
            parts += _parts_of(text)
        return Message._of(parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return Message._of, (self.parts,)


class Setting(Message):
    """An option that a message names, perhaps with a value: `Setting("on_error", "skip")`.

    Args:
        name: Its keyword in Python.
        value: As Python would give it: True for a switch, a list for an option that is repeated,
            and a dict for `KEY=VALUE` pairs. Default: only the option is named.
        stage: The stage or command that it belongs to, if that is not the one that is running.
    """

    def __new__(cls, name: str, value: object = None, *, stage: str | None = None) -> Self:
        return cls._of([Mention(name, value, stage)])


def _parts_of(text: "str | OfflinekitError") -> tuple[str | Mention, ...]:
    if isinstance(text, OfflinekitError):
        text = text.message
    return text.parts if isinstance(text, Message) else (text,)


def _spelled(parts: Iterable[str | Mention], interface: Interface) -> str:
    return "".join(part if isinstance(part, str) else part.spelled(interface) for part in parts)


def spelled(message: str, interface: Interface) -> str:
    """Return a message, or any other text, as an interface shows it."""
    return message.spelled(interface) if isinstance(message, Message) else message


class OfflinekitError(Exception):
    """Base of every error that offlinekit raises on purpose.

    Given keywords, its text is a template that they fill, as for `Message`.
    """

    def __init__(self, text: str = "", /, **values: object) -> None:
        # PyTorch's DataLoader raises a worker's error again by the keyword `message`.
        if not text and "message" in values:
            text = str(values.pop("message"))
        super().__init__(Message(text, **values) if values else text)

    @property
    def message(self) -> str:
        """The text, with any options that it holds."""
        text: str = self.args[0]
        return text

    def __str__(self) -> str:
        return spelled(self.message, "python")


class DataError(OfflinekitError):
    """The data is unreadable, or cannot give what was asked of it. Exit status 1."""


class UsageError(OfflinekitError):
    """An option is wrong whatever the data. Exit status 2."""


def listing(names: Iterable[object], most: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    texts = [text if text.isprintable() else repr(text)[1:-1] for text in map(str, names)]
    if len(texts) > most:
        return f"{', '.join(texts[:most])} and {len(texts) - most:,} more"
    return ", ".join(texts) or "none"


def counted(count: int, noun: str) -> str:
    """Return "1 episode" or "2,000 episodes"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of the `known` names, or else lists them."""
    from difflib import get_close_matches

    names = list(known)
    near = get_close_matches(name, names, n=3)
    if near:
        return f"Did you mean {' or '.join(near)}?"
    return f"Available: {listing(names)}."


def require_choice(option: str, value: str, choices: Iterable[str]) -> None:
    """Refuse a value that is not one of an option's choices."""
    known = list(choices)
    if value not in known:
        choices = ", ".join(filter(None, known))
        raise UsageError(option + f" cannot be {value!r}. Choose from {choices}.")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OfflinekitError(
            f"{purpose} needs {module}, which does not import ({error}).\n"
            f"Install the extra [{extra}] with: pip install {_requirements(extra) or module}"
        ) from error


def _requirements(extra: str) -> str:
    """Return an extra's packages, which pip finds wherever offlinekit itself came from."""
    from importlib import metadata

    words = []
    for distribution in metadata.distributions(name="offlinekit"):
        for line in distribution.requires or ():
            requirement, _, condition = line.partition(";")
            if condition.replace('"', "'").endswith(f"extra == '{extra}'"):
                words.append(f'"{requirement.strip()}"')
    return " ".join(dict.fromkeys(words))


# `log.info` says what was chosen; `warn` says what the user may want to act on.
log = logging.getLogger("offlinekit")

_interface: ContextVar[Interface | None] = ContextVar("interface", default=None)


def _spell_options(record: logging.LogRecord) -> bool:
    """Give Python's handlers keywords in place of flags. The shell's takes `for_shell`."""
    message = record.getMessage() if record.args or not isinstance(record.msg, str) else record.msg
    interface = _interface.get()
    if interface:
        message = spelled(message, interface)
    vars(record)["for_shell"] = spelled(message, "shell")
    record.msg, record.args = spelled(message, "python"), ()
    return True


log.addFilter(_spell_options)


def warn(concern: str, message: str, *, at_end: bool = False) -> None:
    """Tell of something that the user can act on, beside a result that is right.

    Args:
        concern: Which warning this is. `base.concerns` declares them all.
        at_end: Whether the shell shows it once the work is done, where it is not scrolled away.
    """
    log.warning(message, extra={"concern": concern, "at_end": at_end})


@contextmanager
def spelling_for(interface: Interface) -> Iterator[None]:
    """Spell the options in this block's notes and warnings for an interface, whoever listens."""
    token = _interface.set(interface)
    try:
        yield
    finally:
        _interface.reset(token)


Advance: TypeAlias = Callable[[int], object]
ProgressBar: TypeAlias = Callable[[str, int | None, str], AbstractContextManager[Advance]]

_progress_bar: ContextVar[ProgressBar | None] = ContextVar("progress_bar", default=None)


def progress(label: str, total: int | None, unit: str) -> AbstractContextManager[Advance]:
    """Open a progress bar, if anyone draws them; call the result with each amount done."""
    bar = _progress_bar.get()
    return bar(label, total, unit) if bar and label else nullcontext(lambda amount: None)


@contextmanager
def showing_progress(bar: ProgressBar) -> Iterator[None]:
    """Have `bar` draw the progress of the work inside this block."""
    token = _progress_bar.set(bar)
    try:
        yield
    finally:
        _progress_bar.reset(token)
