"""The options that say how to read an input. `convert` lists them; every command takes them."""

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, TypeAlias

import click

import offlinekit
from offlinekit.cli.shared import Callback, Decorator, given, pairs_option, stacked

if TYPE_CHECKING:
    from offlinekit.core.dataset import Dataset

# Opens one input, or several as one, with the reading options that the user gave.
Read: TypeAlias = Callable[[Any], "Dataset"]

FORMATS = ("offlinekit", "d4rl", "minari", "robomimic", "droid", "arrays")


def _options(hidden: bool) -> dict[str, Decorator]:
    option = functools.partial(click.option, hidden=hidden)
    return {
        "format": option(
            "--from",
            "format",
            type=click.Choice(FORMATS),
            help="The input's format. Default: told from its content.",
        ),
        "keep": option("--keep", multiple=True, metavar="GLOB", help="Read only these fields."),
        "drop": option("--drop", multiple=True, metavar="GLOB", help="Do not read these fields."),
        "limit": option(
            "--limit", type=int, metavar="N", help="Read at most the first N episodes."
        ),
        "on_error": option(
            "--on-error",
            type=click.Choice(["stop", "skip"]),
            help="Stop at a bad episode (the default), or leave it out and list it.",
        ),
        "boundaries": option(
            "--boundaries",
            type=click.Choice(["auto", "flags", "timeouts", "jumps"]),
            help="Flat files: where episodes end. Default auto.",
        ),
        "jump_distance": option(
            "--jump-distance",
            type=click.FloatRange(0),
            metavar="D",
            help="With --boundaries jumps: a step longer than D is a jump. Default: estimated.",
        ),
        "max_episode_steps": option(
            "--max-episode-steps",
            type=click.IntRange(1),
            metavar="N",
            help="Flat files with no timeouts: end an episode after N steps.",
        ),
        "qlearning": option(
            "--qlearning", is_flag=True, help="Flat files: keep what d4rl.qlearning_dataset keeps."
        ),
        "map": pairs_option(
            "--map",
            metavar="FIELD=NAME",
            help="Read FIELD from the array NAME; with no NAME, ignore the input's FIELD.",
            hidden=hidden,
        ),
        "cameras": option(
            "--cameras",
            multiple=True,
            metavar="ROLES",
            help="DROID: the videos to read, as wrist,ext1,ext2 or wrist_right; or all, or none.",
        ),
        "image_size": option("--image-size", metavar="WxH", help="DROID: resize frames to this."),
        "language": option(
            "--language", metavar="FILE", help="DROID: a JSON file of instructions."
        ),
        "refresh": option("--refresh", is_flag=True, help="Dataset ids: download it again."),
        "mirror": option("--mirror", metavar="URL", help="D4RL ids: download from here."),
        "imports": option(
            "--import",
            "imports",
            multiple=True,
            metavar="MODULE",
            help="gym:ENV_ID: first import this module, which registers it.",
        ),
        "allow_links": option(
            "--allow-links",
            multiple=True,
            metavar="FOLDER",
            help="Follow HDF5 links into this folder too.",
        ),
    }


def reads(*, listed: bool = False, without: Collection[str] = ()) -> Decorator:
    """Add the reading options. The command receives them as one argument, `read`."""
    options = {name: add for name, add in _options(not listed).items() if name not in without}

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def run(**arguments: Any) -> Any:
            values = {name: arguments.pop(name) for name in options}
            return callback(read=functools.partial(offlinekit.open, **given(values)), **arguments)

        return stacked(*options.values())(run)

    return decorate
