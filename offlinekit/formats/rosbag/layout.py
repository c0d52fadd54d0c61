"""Finds the bags in a folder, and the files of each. Detection uses it, so it opens none."""

import re
from collections import defaultdict
from pathlib import Path

from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_text

METADATA = "metadata.yaml"
# ROS 1 calls a bag `.active` until its recorder has closed it.
_STORAGE = re.compile(r"(?P<stem>[^.].*?)\.(bag(\.active)?|(mcap|db3)(\.zstd)?)")
_PART = re.compile(r"(?P<bag>.+)_\d+")
_MOST_DEPTH = 3


def bags_in(path: Path, depth: int = _MOST_DEPTH) -> dict[str, list[Path]]:
    """Return the files of each bag, by its name within `path`.

    Numbered files that lie loose are each listed as a bag: only their times show if they are one.
    """
    if not path.is_dir():
        return {as_text(path.name): [path]} if _STORAGE.fullmatch(path.name) else {}
    entries = sorted(path.glob("[!.]*"), key=lambda entry: paths.natural_key(entry.name))
    files = [entry for entry in entries if _STORAGE.fullmatch(entry.name) and entry.is_file()]
    if files and (path / METADATA).is_file() and not any(map(is_ros1, files)):
        return {"": [path / METADATA, *files]}
    bags = {as_text(file.name): [file] for file in files}
    for folder in entries if depth > 1 else ():
        if folder.is_dir():
            for name, inner in bags_in(folder, depth - 1).items():
                bags[f"{as_text(folder.name)}/{name}".rstrip("/")] = inner
    return bags


def is_ros1(file: Path) -> bool:
    return file.name.endswith((".bag", ".bag.active"))


def series_in(bags: dict[str, list[Path]]) -> list[list[str]]:
    """Return the names of the loose files that are numbered as the parts of a split bag are."""
    series = defaultdict(list)
    for name, (file, *others) in bags.items():
        storage = _STORAGE.fullmatch(file.name)
        part = storage and not others and _PART.fullmatch(storage["stem"])
        if part:
            # `rosbag record --split` puts the time at which each part began before its number.
            series[file.parent, re.sub(r"\d{4}(-\d\d){5}$", "", part["bag"])].append(name)
    return [names for names in series.values() if len(names) > 1]
