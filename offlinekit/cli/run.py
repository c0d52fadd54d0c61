"""Run a recipe: a whole preparation, with no files in between."""

import json
from typing import Any

import click

import offlinekit
from offlinekit.base.messages import OfflinekitError, UsageError, flag_of
from offlinekit.base.options import parameters_of
from offlinekit.cli.command import Command, flags_of, json_option, require_pairs, subcommand
from offlinekit.cli.terminal import plain, print_json
from offlinekit.recipes.file import Parameter, Recipe, read_recipe, shipped
from offlinekit.recipes.plan import Step, plan
from offlinekit.recipes.text import commands


class _Run(Command):
    """`run RECIPE --help` also shows that recipe's parameters."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            typed, *_ = self.make_parser(ctx).parse_args(list(args))
            ctx.meta["recipe"] = typed.get("recipe")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name = ctx.meta.get("recipe")
        if isinstance(name, str):
            try:
                recipe = read_recipe(name)
            except OfflinekitError as error:
                ctx.fail(plain(error.message))
            rows = []
            for key, each in recipe.parameters.items():
                default = "Required." if each.default is None else f"Default: {_default_of(each)}."
                text = f"{each.help} {default}"
                rows.append((plain(f"--set {key}=..."), plain(text.strip())))
            with formatter.section(f"The recipe {plain(name)}"):
                formatter.write_text("\n\n".join(map(plain, recipe.description.split("\n"))))
                formatter.write_paragraph()
                formatter.write_dl(rows or [("", "It has no parameters.")])
        super().format_options(ctx, formatter)


@subcommand("run", cluster=True, writes=True, kind=_Run, options=flags_of(offlinekit.run))
@click.argument("recipe", required=False, metavar="RECIPE")
@click.option("-o", "--output", metavar="DIR", help="The folder to write into.")
@click.option(
    "--set",
    "settings",
    callback=require_pairs,
    multiple=True,
    metavar="KEY=VALUE",
    help="Set a parameter, or STEP.OPTION. Repeat a key to give a list.",
)
@click.option("--dry-run", is_flag=True, help="Print the same pipeline as shell commands.")
@click.option("--list", "describe", is_flag=True, help="Describe the shipped recipes, or RECIPE.")
@json_option
def command(
    recipe: str | None,
    output: str | None,
    settings: tuple[str, ...],
    dry_run: bool,
    describe: bool,
    as_json: bool,
    options: dict[str, Any],
) -> None:
    """Run a recipe: a whole preparation, with no files in between.

    RECIPE is a TOML file, - for a pipe, or the name of one that ships with offlinekit. With a
    RECIPE, --help also shows its parameters.

    Examples:
        offlinekit run --list
        offlinekit run smodice --set expert=hopper-expert-v2 --set offline=hopper-random-v2 -o out
    """

    if describe:
        _describe(recipe, as_json)
        return
    if recipe is None or output is None:
        raise click.UsageError("Give a RECIPE and -o DIR, or --list to see the recipes.")
    parameters = _parameters(settings)
    given = parameters_of(offlinekit.run).bind(options).given
    seed, imports = given.pop("seed", 0), given.pop("imports", ())
    steps = plan(read_recipe(recipe), parameters, seed, imports)
    _require_effect(recipe, steps, seed, given)
    if not dry_run:
        written = offlinekit.run(recipe, output, parameters, **options)
        if as_json:
            print_json({"outputs": [str(path) for path in written]})
        return
    lines = commands(steps, output, given)
    if as_json:
        print_json({"commands": lines})
    else:
        click.echo("\n".join(lines))


def _require_effect(recipe: str, steps: list[Step], seed: int, saving: dict[str, Any]) -> None:
    """Refuse an option that would change nothing. A sweep would give one set under many names."""
    if seed and not any(step.call.written.get("seed") == seed for step in steps):
        raise UsageError(
            f"{recipe}: no step draws at random, so --seed has no effect. Leave it out."
        )
    written = [step for step in steps if step.output]
    for name in saving:
        if name == "tags" and any(step.stores_tags for step in written):
            continue
        if not any(step.operation.gives == "a dataset" for step in written):
            raise UsageError(
                f"{recipe} writes no canonical file, so {flag_of(name)} has no effect. "
                "Leave it out."
            )


def _default_of(parameter: Parameter) -> str:
    if parameter.default is None:
        return "(required)"
    return json.dumps(parameter.default, default=str, ensure_ascii=False)


def _parameters(settings: tuple[str, ...]) -> dict[str, Any]:
    """A key that is set several times gives a list."""
    lists: dict[str, list[str]] = {}
    for text in settings:
        key, _, value = text.partition("=")
        lists.setdefault(key.strip(), []).append(value.strip())
    return {key: values[0] if len(values) == 1 else values for key, values in lists.items()}


def _describe(name: str | None, as_json: bool) -> None:
    from offlinekit.cli.tables import heading, print_table  # Its library is slow to import.

    paths = shipped() if name is None else {name: name}
    recipes = {key: read_recipe(path) for key, path in paths.items()}
    if as_json:
        print_json({key: _described(recipe) for key, recipe in recipes.items()})
    elif name is None:
        print_table("", [(key, each.description.split("\n")[0]) for key, each in recipes.items()])
        click.echo("\nFor one recipe's parameters: offlinekit run --list RECIPE")
    else:
        heading(name, f": {recipes[name].description}")
        parameters = recipes[name].parameters
        rows = [(key, _default_of(each), each.help) for key, each in parameters.items()]
        print_table("Parameters", rows, ("name", "default", ""))


def _described(recipe: Recipe) -> dict[str, Any]:
    parameters = {key: vars(parameter) for key, parameter in recipe.parameters.items()}
    return {"description": recipe.description, "parameters": parameters}
