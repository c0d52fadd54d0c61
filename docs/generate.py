"""Writes commands.md from the commands' help, and api.md from the docstrings. Run `make docs`."""

import inspect
import textwrap
from copy import copy
from pathlib import Path
from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import click

import offlinekit
import offlinekit.extend
import offlinekit.training
from offlinekit.base.docstrings import docstring_sections, documented_arguments
from offlinekit.base.messages import flag_of
from offlinekit.cli.main import cli

COMMANDS = """\
# Commands

This page is generated from `--help` by `make docs`. An option is explained where it first appears.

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

`Data` is a `Dataset`, a path or an id. A parameter is explained where it first appears, or with its
command. It also takes its command-line text, such as `clip="actions=-1:1"`.
"""
MODULES = (offlinekit, offlinekit.training, offlinekit.extend)
# These come first in their modules, since others share their parameters.
FIRST = ("open", "save", "Transitions", "Windows", "UniformSampler")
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
    "UniformSampler": ("sample", "state_dict", "load_state_dict"),
    **dict.fromkeys(("WeightedSampler", "DiceSampler", "Pairs"), ("sample",)),
    "ReplayBuffer": ("add", "sample"),
    "PrioritizedSampler": ("sample", "update"),
    "MixedSampler": ("sample", "split"),
}


def commands():
    root = click.Context(cli, info_name="offlinekit", terminal_width=100, **cli.context_settings)
    sections, explained_by = [COMMANDS], {}
    for name in cli.list_commands(root):
        command = copy(cli.get_command(root, name))
        context = click.Context(command, root, name)
        own, shared = [], {}
        for option in command.params:
            row = option.get_help_record(context) if isinstance(option, click.Option) else None
            first = explained_by.setdefault(row, name) if row else name
            if first == name:
                own.append(option)
            else:
                shared.setdefault(first, []).append(option.opts[-1])
        command.params, command.epilog, command.add_help_option = own, None, False
        sections.append(f"## {name}\n\n```text\n{command.get_help(context)}\n```\n")
        sections += _references(shared, "#")
    return "\n".join(sections)


def _references(shared, page):
    """Return a paragraph that says where each of these options is explained, if there are any."""
    sentences = []
    for owner, names in shared.items():
        anchor = owner.lower().replace(".", "")
        sentences.append(f"As for [`{owner}`]({page}{anchor}): `{'`, `'.join(names)}`.")
    return [" ".join(sentences) + "\n"] if sentences else []


def public_objects():
    """Yield each public function, class and method, with its module and its name."""
    for module in MODULES:
        names = [name for name in FIRST if name in module.__all__]
        names += sorted(set(module.__all__) - {*FIRST, "__version__"}, key=str.lower)
        for name in names:
            found = getattr(module, name)
            yield module, name, found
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
    parts, heading, shown, explained_by = [API], None, [], {}
    for module, name, documented in public_objects():
        if documented in shown:
            continue  # A method that is inherited.
        shown.append(documented)
        if module is not heading:
            heading = module
            parts.append(f"## {module.__name__}\n")
        parts.append(f"{'####' if '.' in name else '###'} `{name}`\n")
        sections = docstring_sections(documented)
        is_stage = hasattr(documented, "operation")
        # The command of a stage has the whole of its description.
        parts.append((sections[""].split("\n\n")[0] if is_stage else sections[""]) + "\n")
        flags = _flags_of(name) if module is offlinekit else []
        parts += _parameters(name, documented, flags, explained_by)
        for title in ("Attributes", "Returns"):
            if title in sections:
                parts.append(f"{title}:\n\n```text\n{textwrap.dedent(sections[title])}\n```\n")
    return "\n".join(parts)


def _flags_of(name):
    command = cli.get_command(click.Context(cli), name)
    return [option.opts[-1] for option in command.params] if command else []


def _parameters(name, documented, flags, explained_by):
    """Return a table of the parameters that are explained nowhere else, and where the rest are."""
    helps = documented_arguments(documented)
    rows, shared, of_command = [], {}, []
    for each in parameters_of(documented):
        row = _row(each, helps.get(each.name, ""))
        is_option = each.kind is each.KEYWORD_ONLY
        if is_option and row in explained_by:
            shared.setdefault(explained_by[row], []).append(each.name)
        elif is_option and flag_of(each.name) in flags:
            of_command.append(each.name)
        else:
            explained_by.setdefault(row, name)
            rows.append(row)
    header = ["| parameter | type | default | |", "|---|---|---|---|"]
    table = ["\n".join([*header, *rows, ""])] if rows else []
    command = _references({name: of_command}, "commands.md#") if of_command else []
    return [*table, *command, *_references(shared, "#")]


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
