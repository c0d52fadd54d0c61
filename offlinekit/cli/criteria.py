"""The options that `select` and `mask` share. They act in the order in which they stand."""

import click

from offlinekit.cli.shared import seed_option, stacked

criteria = stacked(
    click.option("--mask", multiple=True, metavar="NAME", help="Start from this mask."),
    click.option("--episodes", metavar="A:B", help="Episodes by position, as in 0:200 or 3,7,-1."),
    click.option("--where", metavar="EXPR", help="Episodes for which EXPR holds."),
    click.option(
        "--top",
        metavar="SIZE",
        help="The best episodes: 25, 10%, or a budget: 5000steps, 10%steps.",
    ),
    click.option("--by", metavar="EXPR", help="What --top ranks by. Default return."),
    click.option("--discount", type=float, metavar="G", help="Of discounted_return. Default 0.99."),
    click.option("--sample", metavar="SIZE", help="Episodes at random; sizes as for --top."),
    click.option(
        "--stop-at-success", is_flag=True, help="Steps up to each episode's first success."
    ),
    click.option(
        "--drop-idle",
        type=click.Choice(["movement", "openpi"]),
        is_flag=False,
        flag_value="movement",
        help="DROID: steps that are not idle, by movement_enabled (the default) or openpi's rule.",
    ),
    click.option("--where-step", metavar="EXPR", help="Steps for which EXPR holds."),
    click.option("--first", type=int, metavar="K", help="The first K steps of each episode."),
    click.option("--last", type=int, metavar="K", help="The last K steps of each episode."),
    click.option("--stride", type=int, metavar="K", help="Every K-th step. Self-loops stay."),
    click.option("--random-offset", is_flag=True, help="Start each episode's --stride at random."),
    click.option(
        "--invert", is_flag=True, help="All that the criteria did not choose, within --mask."
    ),
    seed_option,
)
