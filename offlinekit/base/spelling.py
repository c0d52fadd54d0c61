"""Spells the options in a message as its reader would type them.

Messages are written once, with flags. The shell shows them as they are. Python and recipes get:

    written               Python                  recipe
    --top                 `top`                   `top`
    --on-error skip       on_error="skip"         on-error = "skip"
    --map actions=acs     map={"actions": "acs"}  map = ["actions=acs"]
    `edit --join`         edit(join=...)          `join` in a step of edit

A whole shell command, and text in quotes, stay as they are.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import TypeAlias

# Python reserves `from` and `import`.
_KEYWORDS = {"--from": "format", "--import": "imports", "--tag": "tags"}
_FLAGS = {keyword: flag for flag, keyword in _KEYWORDS.items()}
_SHELL_ONLY = ("--debug", "--json", "--help", "--dry-run", "--list")
_OF_WORKERS = ("--jobs", "--scheduler")
# These belong to whoever runs a recipe, and are no keys in it.
_OF_RUN = ("--set", "--import", "--shard-size", "--resume", *_OF_WORKERS)

_FLAG = r"--[a-z][a-z0-9]*(?:-[a-z0-9]+)*(?=[ `)]|[.,:;](?: |$)|$)"
_WORD = r"'[^'\n]*'|[^\s`]*?(?:\.\.\.)?(?=[.,:;)]?(?:[\s`]|$))"
_PLACES = re.compile(
    r"(?:^ +|`|: )(?:offlinekit|pip|git) [a-z][^`\n]*"
    rf"|(?<![^\s(])'[^'\n]*'(?!\w)|(?<![^\s(`])(?:(?<=`)(?P<stage>[a-z-]+) )?(?={_FLAG})",
    re.MULTILINE,
)
_OPTION = re.compile(rf" ?(?P<flag>{_FLAG})(?: (?P<word>{_WORD}))?", re.MULTILINE)
# After a flag, a plain word is taken for prose unless it is one of these or of the flag's choices.
_VALUE_WORDS = {"all", "none", "local", "observations", "actions", "rewards", "infos"}

# Each flag in a row of them, with the values that it is given there.
Mentioned: TypeAlias = dict[str, list[str]]
# The value of a switch, such as --strict.
_SET = "\0"

_switches: set[str] = set()
_choices: dict[str, set[str]] = {}


def flag_of(keyword: str) -> str:
    return _FLAGS.get(keyword, f"--{keyword.replace('_', '-')}")


def keyword_of(flag: str) -> str:
    """Return Python's name for a flag, or for a recipe's key."""
    key = flag.lstrip("-")
    return _KEYWORDS.get(f"--{key}", key.replace("-", "_"))


def declare(flag: str, *, is_switch: bool, choices: Iterable[str]) -> None:
    """Say what may follow a flag, so that its value is told from the rest of a sentence."""
    if is_switch:
        _switches.add(flag)
    _choices.setdefault(flag, set()).update(choices)


def for_python(message: str) -> str:
    return _respelled(message, _in_python, _SHELL_ONLY)


def for_recipe(message: str) -> str:
    return _respelled(message, _in_recipe, (*_SHELL_ONLY, *_OF_RUN))


def _respelled(
    message: str, spell: Callable[[Mentioned, str | None], str], left_alone: tuple[str, ...]
) -> str:
    parts, done = [], 0
    for place in _PLACES.finditer(message) if "--" in message else ():
        is_kept = bool(place[0]) and not place["stage"]
        if is_kept or place.start() < done:
            continue
        mentioned, stop = _mentioned_at(message, place.end())
        if any(flag in left_alone for flag in mentioned):
            continue
        start = place.start()
        if message[start - 1 : start] == message[stop : stop + 1] == "`":
            start, stop = start - 1, stop + 1
        parts += [message[done:start], spell(mentioned, place["stage"])]
        done = stop
    return "".join([*parts, message[done:]])


def _mentioned_at(message: str, start: int) -> tuple[Mentioned, int]:
    """Read a row of flags and their values. Return them, and where they end."""
    mentioned: Mentioned = {}
    while match := _OPTION.match(message, start):
        flag, word = match["flag"], match["word"]
        values = mentioned.setdefault(flag, [])
        if flag in _switches and word != "takes":
            values.append(_SET)
            start = match.end("flag")
        elif word and _is_value(flag, word):
            values.append(word.strip("'"))
            start = match.end()
        else:
            start = match.end("flag")
    return mentioned, start


def _is_value(flag: str, word: str) -> bool:
    if word.startswith(("--", "(")):
        return False
    is_plain = word.isalpha() and word.islower()
    return not is_plain or word in _VALUE_WORDS or word in _choices.get(flag, ())


def _in_python(mentioned: Mentioned, stage: str | None) -> str:
    arguments = []
    for flag, values in mentioned.items():
        keyword = "parameters" if flag == "--set" else keyword_of(flag)
        if _SET in values:
            argument = f"{keyword}=True"
        elif values and all(re.match(r"[^\s=]+=(?!=)", value) for value in values):
            argument = f"{keyword}={_literal(dict(value.split('=', 1) for value in values))}"
        elif values:
            argument = f"{keyword}={_literal(values if len(values) > 1 else values[0])}"
        else:
            argument = f"{keyword}=..." if stage or flag in _OF_WORKERS else f"`{keyword}`"
        arguments.append(f"workers({argument})" if flag in _OF_WORKERS else argument)
    return f"{stage}({', '.join(arguments)})" if stage else ", ".join(arguments)


def _in_recipe(mentioned: Mentioned, stage: str | None) -> str:
    keys = []
    for flag, values in mentioned.items():
        key = flag.removeprefix("--")
        if _SET in values:
            keys.append(f"{key} = true")
        elif len(values) == 1 and "=" not in values[0]:
            keys.append(f"{key} = {_literal(values[0])}")
        elif values:
            keys.append(f"{key} = {_literal(values)}")
        else:
            keys.append(f"`{key}`")
    return ", ".join(keys) + (f" in a step of {stage}" if stage else "")


def _literal(value: object) -> str:
    """Quote text, but not a number, nor a letter that stands for one."""
    is_number = isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d+)?(e-?\d+)?|[A-Z]", value)
    return str(value) if is_number else json.dumps(value, ensure_ascii=False)
