"""Click's flags and help, made from a function's signature and docstring."""

import inspect
import re
import textwrap
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import click

from offlinekit.base.options import Parameter, docstring_sections


class Flags:
    """The flags for some options of a function. Click only collects their text: the function
    converts and checks it, as it does for a recipe.
    """

    def __init__(self, parameters: Iterable[Parameter], *, hidden: bool = False) -> None:
        self.parameters = {parameter.name: parameter for parameter in parameters}
        self.hidden = hidden

    def without(self, names: Collection[str]) -> "Flags":
        kept = (each for name, each in self.parameters.items() if name not in names)
        return Flags(kept, hidden=self.hidden)

    def options(self, group: str) -> list[click.Option]:
        """Click hands each value over under the name `<group>__<option>`."""
        return [self._option(each, group) for each in self.parameters.values()]

    def _option(self, parameter: Parameter, group: str) -> click.Option:
        settings: dict[str, Any] = {"multiple": parameter.form in ("list", "pairs")}
        if parameter.form == "switch":
            settings["is_flag"] = True
        elif parameter.takes_only_choices and parameter.form != "pairs":
            settings["type"] = click.Choice(parameter.choices)
        else:
            usual = "KEY=VALUE" if parameter.form == "pairs" else parameter.name.upper()
            settings["metavar"] = parameter.option.metavar or usual
        if parameter.option.bare:
            settings |= {"is_flag": False, "flag_value": parameter.option.bare}
        if parameter.form == "pairs" and "[" not in settings["metavar"]:
            settings["callback"] = require_pairs
        return click.Option(
            [parameter.flag, f"{group}__{parameter.name}"],
            required=parameter.default is inspect.Parameter.empty,
            help=self._help(parameter),
            hidden=self.hidden,
            **settings,
        )

    def _help(self, parameter: Parameter) -> str:
        text, default = with_flags(parameter.help, self.parameters), parameter.default
        is_plain = isinstance(default, str | int | float) and not isinstance(default, bool)
        return f"{text} Default: {default}." if is_plain and default != "" else text

    def given(self, group: str, values: dict[str, Any]) -> dict[str, Any]:
        """Take this group's values out of those that click collected, and return those typed."""
        context, typed = click.get_current_context(), {}
        for name, parameter in self.parameters.items():
            key = f"{group}__{name}"
            value = values.pop(key)
            if context.get_parameter_source(key) is click.core.ParameterSource.COMMANDLINE:
                typed[name] = True if parameter.form == "switch" else value
        return typed


def require_pairs(context: click.Context, option: click.Parameter, texts: Any) -> Any:
    for text in texts:
        key, equals, _ = text.partition("=")
        if not equals or not key.strip():
            raise click.BadParameter(f"{text!r} is not of the form {option.metavar}.")
    return texts


def with_flags(text: str, parameters: Mapping[str, Parameter]) -> str:
    """A docstring says `top` where help says --top."""
    return re.sub(
        r"`(\w+)`",
        lambda name: parameters[name[1]].flag if name[1] in parameters else name[0],
        text,
    )


def help_of(documented: object, parameters: Mapping[str, Parameter]) -> str:
    """Return a docstring's description and examples. Indented paragraphs keep their lines."""
    sections = docstring_sections(documented)
    paragraphs = [*sections[""].split("\n\n"), sections.get("Examples", "")]
    return "\n\n".join(
        f"\b\n{textwrap.dedent(text)}" if text.startswith(" ") else with_flags(text, parameters)
        for text in paragraphs
        if text
    )
