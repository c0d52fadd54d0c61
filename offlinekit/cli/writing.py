"""The options of the commands that write a dataset."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import offlinekit
from offlinekit.cli.shared import Callback, json_option, pairs_option, stacked

if TYPE_CHECKING:
    from offlinekit.core.dataset import Dataset

output_option = click.option("-o", "--output", required=True, metavar="OUT", help="Where to write.")
compression_option = click.option(
    "--compression",
    type=click.Choice(["auto", "none", "gzip", "lzf"]),
    default="auto",
    help="Default auto: gzip for images, none for the rest.",
)
tag_option = pairs_option("--tag", "tags", metavar="KEY=VALUE", help="Record this in the manifest.")
shard_options = stacked(
    click.option(
        "--shard-size",
        metavar="SIZE",
        help="Write a folder of shards of this size: 512MB, or 10000steps.",
    ),
    click.option("--resume", is_flag=True, help="Write shards, keeping those of an earlier run."),
)


def writes(callback: Callable[..., "Dataset"]) -> Callback:
    """Add the output options to a command that returns a dataset, and save what it returns."""

    @functools.wraps(callback)
    def run(output: str, as_json: bool, **arguments: Any) -> None:
        names = ("compression", "tags", "shard_size", "resume")
        options = {name: arguments.pop(name) for name in names}
        dataset = callback(**arguments)
        offlinekit.save(dataset, output, **options)
        report_written(dataset, output, as_json)

    return stacked(output_option, compression_option, tag_option, shard_options, json_option)(run)


def report_written(dataset: "Dataset", output: str, as_json: bool) -> None:
    from offlinekit.cli.terminal import print_json
    from offlinekit.core.errors import counted
    from offlinekit.core.feedback import log

    steps, episodes = dataset.steps, dataset.episodes
    log.info(f"Wrote {output}, from {counted(steps, 'step')} in {counted(episodes, 'episode')}.")
    if as_json:
        print_json({"output": output, "steps": steps, "episodes": episodes})
