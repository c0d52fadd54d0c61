"""Run a recipe: a whole preparation, with no files in between."""

import json
from typing import Any

import click

import offlinekit
from offlinekit.base.options import parameters_of
from offlinekit.cli.command import flags_of, json_option, require_pairs, subcommand
from offlinekit.cli.terminal import print_json
from offlinekit.recipes.file import Recipe, read_recipe, shipped
from offlinekit.recipes.plan import plan
from offlinekit.recipes.shell import commands


@subcommand("run", cluster=True, options=flags_of(offlinekit.run))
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

    RECIPE is a TOML file, or the name of one that ships with offlinekit.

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
    if not dry_run:
        written = offlinekit.run(recipe, output, parameters, **options)
        if as_json:
            print_json({"outputs": [str(path) for path in written]})
        return

    given = parameters_of(offlinekit.run).bind(options).given
    steps = plan(read_recipe(recipe), parameters, given.pop("seed", 0), given.pop("imports", ()))
    lines = commands(steps, output, given)
    if as_json:
        print_json({"commands": lines})
    else:
        click.echo("\n".join(lines))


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
        rows = []
        for key, each in recipes[name].parameters.items():
            shown = "(required)" if each.default is None else json.dumps(each.default, default=str)
            rows.append((key, shown, each.help))
        print_table("Parameters", rows, ("name", "default", ""))


def _described(recipe: Recipe) -> dict[str, Any]:
    parameters = {key: vars(parameter) for key, parameter in recipe.parameters.items()}
    return {"description": recipe.description, "parameters": parameters}
