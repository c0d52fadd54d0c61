"""Writes commands.md from the commands' help, and api.md from the docstrings. Run `make docs`."""

import inspect
import textwrap
from pathlib import Path
from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import click

import offlinekit
import offlinekit.extend
import offlinekit.training
from offlinekit.base.options import docstring_sections, documented_arguments
from offlinekit.cli.main import cli

COMMANDS = """\
# Commands

This page is generated from `--help` by `make docs`.

`IN` is a file or folder of any supported format, recognised by its content, a dataset id or URL, or
a [recipe](makefile.md#pipes): `-` for a pipe, or a `.toml` file. Results go to standard output;
notes, warnings and progress go to standard error. The exit status is 0 when done, 1 for bad data or
a failed check, and 2 for bad usage; `diff` and `verify` also give 2 when they cannot tell. An
option that would have no effect is refused, and so is one that is repeated and takes one value.
"""
API = """\
# Python API

This page is generated from the docstrings by `make docs`. [Python](python.md) is the guide to it.
Programs that use these names keep working in later releases. All else in the package is private.

`Data` is a `Dataset`, a path or an id. An option also takes its command-line text, such as
`clip="actions=-1:1"`, though a type checker knows only the types given here.
"""
MODULES = (offlinekit, offlinekit.training, offlinekit.extend)
# Of these classes, only some methods are public.
METHODS = {
    "Dataset": ("episode", "iter_episodes", "close"),
    "Probe": (),
    "Setting": (),
    "ArrayEpisode": (),
    "Episodes": ("open",),
    "Format": (),
    "Holds": (),
    "Written": (),
    "LeftOut": (),
    "Windows": ("trajectory",),
    "Transitions": (),
    **dict.fromkeys(("UniformSampler", "WeightedSampler", "DiceSampler"), ("sample",)),
    "PrioritizedSampler": ("sample", "update"),
    "MixedSampler": ("sample", "split"),
}


def commands():
    root = click.Context(cli, info_name="offlinekit", terminal_width=100, **cli.context_settings)
    sections = [COMMANDS]
    for name in cli.list_commands(root):
        command = cli.get_command(root, name)
        text = command.get_help(click.Context(command, root, name))
        sections.append(f"## {name}\n\n```text\n{text}\n```\n")
    return "\n".join(sections)


def public_objects():
    """Yield each public function, class and method, with its module and its name."""
    for module in MODULES:
        for name in sorted(module.__all__, key=str.lower):
            if name.startswith("_"):
                continue
            yield module, name, (found := getattr(module, name))
            if inspect.isclass(found) and not issubclass(found, Exception):
                members = dict(inspect.getmembers(found, callable))
                public = (member for member in members if not member.startswith("_"))
                for method in METHODS.get(name, public):
                    yield module, f"{name}.{method}", members[method]


def parameters_of(documented):
    if documented is offlinekit.Dataset or hasattr(documented, "with_traceback"):
        return []
    listed = inspect.signature(documented).parameters.values()
    return [each for each in listed if each.name != "self" and not each.name.startswith("_")]


def api():
    parts, heading = [API], None
    for module, name, documented in public_objects():
        if module is not heading:
            parts.append(f"## {(heading := module).__name__}\n")
        parts.append(f"{'####' if '.' in name else '###'} `{name}`\n")
        sections, helps = docstring_sections(documented), documented_arguments(documented)
        parts.append(sections[""] + "\n")
        if parameters := parameters_of(documented):
            rows = [_row(each, helps.get(each.name, "")) for each in parameters]
            parts.append(
                "\n".join(["| parameter | type | default | |", "|---|---|---|---|", *rows, ""])
            )
        for title in ("Attributes", "Returns"):
            if title in sections:
                parts.append(f"{title}:\n\n```text\n{textwrap.dedent(sections[title])}\n```\n")
    return "\n".join(parts)


def _row(parameter, text):
    stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
    default = "" if parameter.default is parameter.empty else f"`{parameter.default!r}`"
    cells = (f"`{stars}{parameter.name}`", f"`{type_text(parameter.annotation)}`", default, text)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def type_text(annotation):
    """Spell a type in the same way on every version of Python and NumPy."""
    origin, members = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, list):
        return f"[{', '.join(map(type_text, annotation))}]"
    if origin is Annotated:
        return type_text(members[0])
    if origin is Literal:
        return " | ".join(f'"{choice}"' for choice in members if choice != "")
    if origin in (Union, UnionType):
        names = [type_text(member) for member in members]
        if any(name.startswith(("_Supports", "ArrayLike")) for name in names):
            names = [name for name in names if name in ("PathLike", "Field")] + ["ArrayLike"]
            names += ["None"] if type(None) in members else []
        return " | ".join(dict.fromkeys(names)).replace("Dataset | str | PathLike", "Data")
    name = getattr(origin or annotation, "__name__", None) or getattr(
        annotation, "__forward_arg__", str(annotation)
    )
    name = {"NoneType": "None", "NDArray": "ndarray", "Ellipsis": "..."}.get(name, name)
    if not members or name in ("ndarray", "PathLike"):
        return name
    return f"{name}[{', '.join(map(type_text, members))}]"


PAGES = {"commands.md": commands, "api.md": api}

if __name__ == "__main__":
    for page, text in PAGES.items():
        Path(__file__).with_name(page).write_text(text())
