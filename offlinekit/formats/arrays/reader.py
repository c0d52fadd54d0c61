"""Tells how a home-made source is laid out, and hands it to the reader of that layout."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from offlinekit.base.messages import DataError, listing, log
from offlinekit.base.types import IndexArray
from offlinekit.dataset.dataset import Dataset, Input
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths
from offlinekit.formats.arrays import axes, files
from offlinekit.formats.arrays import trees as layouts
from offlinekit.formats.arrays import trees as libraries
from offlinekit.formats.arrays.aliases import DICE_MARK
from offlinekit.formats.arrays.episodes import as_dict, read_episodes
from offlinekit.formats.arrays.flat import read_steps
from offlinekit.formats.arrays.names import name_arrays
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble.boundaries import BoundaryHints
from offlinekit.formats.assemble.breaks import NO_ROWS
from offlinekit.formats.format import Probe
from offlinekit.storage.inputs import InputFile
from offlinekit.storage.numpy.files import container_of

_PATH_OF_FRAME = re.compile(r"\.(png|jpe?g|npy|npz|bmp|tiff?|webp|pt|mp4)$", re.IGNORECASE)


def detect(probe: Probe[FlatOptions]) -> bool:
    if probe.path.is_dir():
        return bool(files.array_files(probe.path) or files.episode_folders(probe.path))
    return probe.hdf5 is not None or container_of(probe.path) is not None


def read(probe: Probe[FlatOptions]) -> Dataset:
    dataset = _read(probe)
    for path in dataset.paths("observations"):
        first = dataset[path][:1].flat[0] if dataset[path].kind == "text" else ""
        if _PATH_OF_FRAME.search(first):
            log.warning(
                f"{probe.name}: {path} is text, the paths of files such as {first!r}, which are "
                "not read. To take those in, load them and use offlinekit.from_episodes in Python."
            )
    return dataset


def _read(probe: Probe[FlatOptions]) -> Dataset:
    name, options, source = probe.name, probe.options, Source(probe.base_name, "arrays")
    if probe.path.is_dir():
        folder = probe.path.absolute()
        if episodes := files.episodes_in_folder(folder, options, name):
            return read_episodes(episodes, source, options)
        inputs, tree = files.open_fields(
            files.field_files(files.array_files(folder), options), options
        )
    elif (root := probe.hdf5) is not None:
        inputs = (root.file,)
        if groups := files.episodes_in_hdf5(root, options, name):
            return read_episodes(groups, replace(source, size=root.file.size), options, inputs)
        tree = files.hdf5_tree(root, cached=True)
    else:
        inputs = (InputFile(probe.path, name),)
        tree = files.file_tree(inputs[0], probe.path.stem, options)
    if isinstance(tree, Mapping) and DICE_MARK in tree and options.format is None:
        raise DataError(
            f"{name}: this is a dice export, which has lost its timeouts and some last rows. "
            "Use the file that it was exported from, or read its rows as they are: --from arrays."
        )
    source = replace(source, size=sum(file.size for file in inputs))
    return read_tree(tree, name=name, source=source, options=options, inputs=inputs)


def read_tree(
    tree: Any,
    *,
    name: str,
    source: Source,
    options: FlatOptions,
    inputs: tuple[Input, ...] = (),
    lengths: IndexArray | None = None,
    ends: IndexArray = NO_ROWS,
) -> Dataset:
    """Make a dataset of nested dicts and lists of arrays, in any layout that this format knows.

    Args:
        tree: The data. A `Field` in it is read only when its rows are needed.
        name: How messages refer to it.
        source: What the manifest is to say of it.
        options: The reading options.
        inputs: The files that it is read from.
        lengths: The steps of each episode, if the caller knows them.
        ends: For flat arrays: rows that end an episode whatever the flags say.
    """
    buffer = libraries.buffer_in(tree, name)
    if buffer is None:
        tree = layouts.unboxed(libraries.without_next_group(tree, name), options, name)
        buffer = libraries.buffer_in(tree, name)
    if buffer is not None:
        tree = buffer.arrays
        options = replace(options, axes="steps,envs" if buffer.has_env_axis else "steps")
    elif lengths is None and options.axes is None and axes.is_vector_env(tree, options, name):
        options = replace(options, axes="steps,envs")
    else:
        listed = tree if lengths is None else {**tree, "episode_lengths": lengths}
        if episodes := layouts.episodes_in(listed, options, name):
            return read_episodes(episodes, source, options, inputs)
    named = name_arrays(as_dict(tree, name), options, name)
    _warn_of_other_episodes([*named.fields], options, name)
    if buffer is None:
        return read_steps(named, source, options, inputs, lengths=lengths, ends=ends)
    # A library stores true final observations. In a small world, one may equal the next start.
    hints = BoundaryHints(continuous="next_observations" in map(paths.root_of, named.fields))
    return read_steps(
        named, source, options, inputs, hints=hints, lengths=lengths, rings=buffer.rings
    )


def _warn_of_other_episodes(names: list[str], options: FlatOptions, where: str) -> None:
    """`--map observations=obs_0` or `=ep_0/obs` picks one episode, and is seldom meant to."""
    theirs = options.map.get("observations", "")
    if layouts.is_numbered(theirs) and not theirs.isdigit():
        siblings = re.sub(r"\d+", r"\\d+", re.escape(theirs))
        if others := [name for name in names if re.fullmatch(siblings, name)]:
            is_nested = layouts.is_numbered(paths.root_of(theirs)) and "/" in theirs
            field = theirs.partition("/")[2] if is_nested else layouts.split_number(theirs)[0]
            log.warning(
                f"{where}: {theirs} alone is read as the observations, and not {listing(others)}. "
                f"If each is an episode, leave out the number: --map observations={field}"
            )
