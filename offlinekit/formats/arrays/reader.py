"""Tells how a home-made source is laid out, and hands it to the reader of that layout."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from offlinekit.core import paths
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError
from offlinekit.core.manifest import Source
from offlinekit.formats.arrays import folders, layouts, loading
from offlinekit.formats.arrays.episodes import read_episodes
from offlinekit.formats.arrays.naming import has_observations
from offlinekit.formats.arrays.transitions import read_transitions
from offlinekit.formats.flat.aliases import DICE_MARK
from offlinekit.formats.flat.options import FlatOptions
from offlinekit.formats.probe import Probe
from offlinekit.storage.files import InputFile
from offlinekit.storage.hdf5.tree import Group
from offlinekit.storage.numpy.reader import container_of


def detect(probe: Probe[FlatOptions]) -> bool:
    if probe.path.is_dir():
        return bool(folders.array_files(probe.path) or folders.episode_folders(probe.path))
    if (root := probe.hdf5) is not None:
        given = probe.options.map
        return bool(given or has_observations(root.names(), {}) or _episode_groups(root, {}))
    return container_of(probe.path) is not None


def read(probe: Probe[FlatOptions]) -> Dataset:
    options, source = probe.options, Source(probe.base_name, "arrays")
    if probe.path.is_dir():
        if episodes := folders.episodes_in(probe):
            return read_episodes(episodes, probe, source)
        files, tree = loading.open_files(folders.field_files(probe.path), options)
    elif (root := probe.hdf5) is not None:
        files = (root.file,)
        if groups := _episode_groups(root, options.map):
            grouped = loading.Hdf5Episodes(root.file, groups)
            return read_episodes(grouped, probe, replace(source, size=root.file.size), files)
        tree = loading.hdf5_tree(root, retained=True)
    else:
        file = InputFile(probe.path, probe.name)
        files, tree = (file,), loading.file_tree(file, probe.path.stem, options)
    return _read_tree(tree, probe, replace(source, size=sum(f.size for f in files)), files)


def _read_tree(
    tree: Any, probe: Probe[FlatOptions], source: Source, files: tuple[InputFile, ...]
) -> Dataset:
    if isinstance(tree, Mapping) and DICE_MARK in tree and probe.options.format is None:
        raise DataError(
            f"{probe.name}: this is a dice export, which has lost its timeouts and some last rows. "
            "Use the file that it was exported from, or read its rows as they are: --from arrays."
        )
    if episodes := layouts.episodes_in(tree, probe.options.map, probe.name):
        return read_episodes(episodes, probe, source, files)
    return read_transitions(layouts.as_dict(tree, probe.name), probe, source, files)


def _episode_groups(root: Group, given: Mapping[str, str]) -> list[str]:
    """Return the groups at the root that are named alike, if the first holds observations."""
    if has_observations(root.names(), given):
        return []
    names = sorted(filter(folders.is_numbered, root.names()), key=paths.natural_key)
    first = root[names[0]] if names else None
    return names if isinstance(first, Group) and has_observations(first.names(), given) else []
