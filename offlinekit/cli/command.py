"""Makes a command: its flags and help from a function's options, and its way to report errors."""

import errno
import os
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import click

from offlinekit import io
from offlinekit.base.docstrings import docstring_sections
from offlinekit.base.messages import OfflinekitError, UsageError
from offlinekit.base.options import REQUIRED, Parameter, parameters_of
from offlinekit.cli.process import after_imports
from offlinekit.cli.terminal import print_json, say, talking
from offlinekit.formats import registry
from offlinekit.formats.format import ReadOptions
from offlinekit.formats.provenance import keeping_streams
from offlinekit.storage.outputs import writing

# The headings of help, in order. Those of the formats' own options come after them.
OWN, OUTPUT, READING, RUNNING = "Options", "Output", "Reading", "Running"


class Flag(click.Option):
    """An option that help lists under a heading."""

    def __init__(self, *args: Any, heading: str = OWN, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.heading = heading


json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as JSON.", cls=Flag, heading=RUNNING
)
output_option = click.option("-o", "--output", required=True, metavar="OUT", help="Where to write.")

_READS = "It also takes the reading options, such as --from and --limit: see `convert --help`."


class Flags:
    """The flags for some options of a function. Click only collects their text: the function
    converts and checks it, as it does for a recipe.

    Args:
        heading: Under which help lists them.
        formats: Gets an option's name, and returns the formats whose own it is, if any.
    """

    def __init__(
        self,
        parameters: Iterable[Parameter],
        *,
        hidden: bool = False,
        heading: str = OWN,
        formats: Callable[[str], list[str]] | None = None,
    ) -> None:
        self.parameters = {parameter.name: parameter for parameter in parameters}
        self.hidden, self.heading, self.formats = hidden, heading, formats

    def without(self, names: Collection[str]) -> "Flags":
        kept = (each for name, each in self.parameters.items() if name not in names)
        return Flags(kept, hidden=self.hidden, heading=self.heading, formats=self.formats)

    def options(self, group: str) -> list[click.Option]:
        """Click hands each value over under the name `<group>__<option>`."""
        return [self._option(each, group) for each in self.parameters.values()]

    def _option(self, parameter: Parameter, group: str) -> click.Option:
        is_repeatable = parameter.form in ("list", "pairs") or parameter.option.is_condition
        settings: dict[str, Any] = {"multiple": is_repeatable}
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
        formats = self.formats(parameter.name) if self.formats and not self.hidden else []
        return Flag(
            [parameter.flag, f"{group}__{parameter.name}"],
            required=parameter.default is REQUIRED,
            help=self._help(parameter),
            hidden=self.hidden,
            heading=_heading_of(formats) if formats else self.heading,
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


def _heading_of(formats: list[str]) -> str:
    if formats == ["offlinekit"]:
        return "Only for canonical files"
    return "For several formats" if len(formats) > 3 else f"Only for {', '.join(formats)}"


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
    shown = []
    for text in filter(None, paragraphs):
        if text.startswith(" "):
            shown.append(f"\b\n{textwrap.dedent(text)}")
        else:
            shown.append(with_flags(text, parameters))
    return "\n\n".join(shown)


def flags_of(function: Callable[..., Any], heading: str = OWN) -> Flags:
    """Return the flags for a function's own options: not for the reading options that it takes."""
    return Flags(parameters_of(function).values(), heading=heading).without(
        parameters_of(ReadOptions)
    )


def tag_flag() -> Flags:
    """For an output that is no canonical file: of the options of `save`, it takes only this."""
    return Flags([parameters_of(io.save)["tags"]], heading=OUTPUT)


def reading_flags(*, listed: bool = False) -> Flags:
    """Every command takes these, but only `convert` lists them."""
    return Flags(
        registry.reading_parameters().values(),
        hidden=not listed,
        heading=READING,
        formats=registry.formats_that_read_with,
    )


class Command(click.Command):
    """A command that drops nothing that was typed. Click keeps only the last of a repeated flag."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            *_, typed = self.make_parser(ctx).parse_args(list(args))
            for option, count in Counter(typed).items():
                is_single = isinstance(option, click.Option) and not option.is_flag
                if count > 1 and is_single and not option.multiple:
                    ctx.fail(f"{option.opts[-1]} is given {count} times, and takes one value.")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {OWN: [], OUTPUT: [], READING: [], RUNNING: []}
        for option in self.get_params(ctx):
            row = option.get_help_record(ctx) if isinstance(option, click.Option) else None
            if row:
                heading = RUNNING if "--help" in option.opts else getattr(option, "heading", OWN)
                sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def subcommand(
    name: str,
    *,
    cluster: bool = False,
    writes: bool = False,
    trouble: int = 1,
    documented: object = None,
    kind: type[Command] = Command,
    **groups: Flags,
) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command of a function.

    Args:
        name: What the user types.
        cluster: Whether it takes `--scheduler`.
        writes: Whether it has an `output`, and takes the flags that say how that is put in place.
        trouble: The exit status for bad data. It is 2 where 1 is an answer, as for `diff`.
        documented: Whose docstring is its help. Default: the function's.
        kind: The class of the command.
        groups: Sets of flags. Under each set's name the function gets a dict of the options that
            were typed. Where two sets have an option of one name, the first has the flag.
    """
    taken: dict[str, Any] = {}
    for group, flags in groups.items():
        groups[group] = flags.without(taken)
        taken |= groups[group].parameters

    def decorate(function: Callable[..., None]) -> click.Command:
        def run(
            quiet: bool, debug: bool, jobs: int | None, scheduler: str | None = None, **values: Any
        ) -> None:
            after_imports()
            before = click.get_current_context().find_root().params
            given = {group: flags.given(group, values) for group, flags in groups.items()}
            values |= given
            try:
                with talking(quiet or before["quiet"]), keeping_streams():
                    work = partial(_with_workers, function, jobs, scheduler)
                    if writes:
                        _write(name, work, **values)
                    else:
                        work(**values)
            except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
                raise
            except Exception as error:
                if debug or before["debug"]:
                    raise
                say(_message(error), "Error", "red")
                raise SystemExit(2 if isinstance(error, UsageError) else trouble) from None

        parameters = list(click.command(name)(function).params)
        for group, flags in groups.items():
            parameters += flags.options(group)
        if writes:
            parameters += _writing_options()
        return kind(
            name,
            callback=run,
            params=[*parameters, *_shared_options(cluster)],
            help=help_of(documented or function, taken),
            epilog=_READS if "reading" in groups and groups["reading"].hidden else None,
        )

    return decorate


def _with_workers(
    function: Callable[..., None], jobs: int | None, scheduler: str | None, /, **values: Any
) -> None:
    with io.workers(jobs, scheduler):
        function(**values)


def _write(
    name: str,
    work: Callable[..., None],
    /,
    overwrite: bool,
    no_sync: bool,
    if_changed: bool,
    **values: Any,
) -> None:
    output = values["output"]
    if output in (None, "-") or values.get("dry_run"):
        typed = {"--overwrite": overwrite, "--no-sync": no_sync, "--if-changed": if_changed}
        for flag in filter(typed.get, typed):
            raise UsageError(f"{flag} is about an output, and this writes none. Leave it out.")
    with writing(overwrite=overwrite, sync=not no_sync):
        if not if_changed:
            work(**values)
            return
        from offlinekit.cli.unchanged import run_if_changed

        typed = {key: value for key, value in values.items() if key != "as_json"}
        has_run = run_if_changed(partial(work, **values), name, typed, output)
        if values.get("as_json") and not has_run:
            print_json({"output": output, "up_to_date": True})


def _writing_options() -> list[click.Option]:
    helps = {
        "--if-changed": "Do nothing if neither the options nor the inputs have changed.",
        "--overwrite": "Replace what offlinekit did not write, or what has changed since.",
        "--no-sync": "Do not wait until the output is on the disk. For scratch work.",
    }
    return [Flag([flag], is_flag=True, help=text, heading=OUTPUT) for flag, text in helps.items()]


def _shared_options(cluster: bool) -> list[click.Option]:
    flag = partial(Flag, heading=RUNNING)
    help = "Hand the work to this Dask scheduler, or to a `local` one."
    return [
        *([flag(["--scheduler"], metavar="ADDRESS", help=help)] if cluster else []),
        flag(["--jobs"], type=click.IntRange(1), metavar="N", help="Cores to use. Default: all."),
        flag(["-q", "--quiet"], is_flag=True, help="Show only warnings and errors."),
        flag(["--debug"], is_flag=True, help="Show the traceback of an error."),
    ]


def _message(error: Exception) -> str:
    if isinstance(error, OfflinekitError):
        return error.message
    if isinstance(error, MemoryError):
        return "Out of memory. Try fewer --jobs, or leave out large fields with --drop."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        # Outputs report their own, so this is standard output. Python would try it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return f"Standard output cannot be written: {error.strerror}. Free some space."
    return (
        f"Unexpected {type(error).__name__}: {error}\n"
        "This is a fault in offlinekit, or in a plug-in. Run again with --debug, and report the "
        "traceback."
    )
