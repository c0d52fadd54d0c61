"""Options that several classes share are declared once, and still show in each one's help."""

import inspect
import textwrap
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from offlinekit.base.messages import UsageError, suggestion
from offlinekit.base.options import docstring_sections, documented_arguments

Class = TypeVar("Class", bound=type[Any])


def with_options_of(owner: type[Any]) -> Callable[[Class], Class]:
    """Decorate a class whose `**options` are handed on to `owner`.

    Its signature and the `Args:` at the end of its docstring then list those options, and an
    unknown one is refused with the nearest name. Type checkers cannot see this, so `**options` is
    also annotated with a TypedDict of the same names.
    """

    def decorate(cls: Class) -> Class:
        initialize = cls.__init__
        declared = inspect.signature(initialize)
        parameters = {p.name: p for p in declared.parameters.values() if p.kind != p.VAR_KEYWORD}
        for name, parameter in inspect.signature(owner).parameters.items():
            if parameter.kind == parameter.KEYWORD_ONLY:
                parameters.setdefault(name, parameter)

        @wraps(initialize)
        def checked(self: Any, *arguments: Any, **options: Any) -> None:
            if unknown := [name for name in options if name not in parameters]:
                advice = suggestion(unknown[0], list(parameters)[1:])
                raise UsageError(f"{unknown[0]} is not an option. {advice}")
            initialize(self, *arguments, **options)

        vars(checked)["__signature__"] = declared.replace(parameters=list(parameters.values()))
        checked.__annotations__ = {n: p.annotation for n, p in parameters.items() if n != "self"}
        cls.__init__ = checked

        helps = documented_arguments(owner) | documented_arguments(cls)
        lines = [f"    {name}: {helps[name]}" for name in parameters if name in helps]
        wrapped = (
            textwrap.fill(line, 96, subsequent_indent=" " * 8, break_on_hyphens=False)
            for line in lines
        )
        cls.__doc__ = "\n".join([docstring_sections(cls)[""], "", "Args:", *wrapped])
        return cls

    return decorate
