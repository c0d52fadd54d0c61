"""Opens files as trees, and tells what the files of a folder or the groups of a file stand for."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, OfflinekitError, listing, warn
from offlinekit.base.types import Array
from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_text
from offlinekit.fields.field import Field
from offlinekit.formats.arrays import axes, buffers, trees
from offlinekit.formats.arrays.aliases import ALIASES, are_field_names, has_observations
from offlinekit.formats.arrays.episodes import EpisodeTrees, SeveralEpisodesError, as_dict
from offlinekit.formats.arrays.frames import frames_in
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.arrays.trees import is_numbered
from offlinekit.storage.hdf5.fields import cached_field_of, field_of
from offlinekit.storage.hdf5.guards import is_hdf5
from offlinekit.storage.hdf5.tree import Group, Hdf5File, Leaf, load_all
from offlinekit.storage.inputs import InputFile, reading
from offlinekit.storage.media.pictures import recognised
from offlinekit.storage.numpy.files import open_tree
from offlinekit.storage.numpy.trees import leaves, unwrapped

_PICKLES = (".pkl", ".pickle", ".p")
_ENDINGS = (
    *(".npy", ".npz", ".h5", ".hdf5", ".pt", ".pth", ".pbz2", ".joblib"),
    *(ending + packing for ending, packing in product(_PICKLES, ("", ".gz", ".bz2", ".xz"))),
)

# Where an episode is: in one file, in a file for each field, or in a file for each step.
_Place: TypeAlias = Path | Mapping[str, Path] | list[Path]


def file_tree(file: InputFile, name: str, options: FlatOptions) -> Any:
    """Open an `.npy`, `.npz`, pickle or torch file. A lone array goes by `name`."""
    tree = open_tree(file, partial(_is_dropped, options))
    return {name: tree} if isinstance(tree, Field | np.ndarray) else tree


def _is_dropped(options: FlatOptions, name: str) -> bool:
    path = "infos" if name in ALIASES["infos"] else f"infos/{name}"
    return any(paths.matches(path, pattern) for pattern in options.drop)


def open_fields(
    named: Mapping[str, Path], options: FlatOptions
) -> tuple[dict[str, Any], tuple[InputFile, ...]]:
    """Open files that each hold one field."""
    files = {name: InputFile(path, os.fspath(path)) for name, path in named.items()}
    tree = {name: open_tree(file, partial(_is_dropped, options)) for name, file in files.items()}
    return tree, tuple(files.values())


def array_of(leaf: Leaf, *, cached: bool = False) -> Field | Array:
    """Return an HDF5 array as a field, or as a single value if it has no rows.

    One that is not numbers, text or pictures comes as an empty array of a type that is refused.
    """
    frames = recognised(leaf, leaf.where)
    if frames is not None:
        return frames
    if not leaf.is_plain:
        return np.empty(0, "V1")
    if not leaf.shape:
        return leaf.load()
    return cached_field_of(leaf) if cached else field_of(leaf)


def hdf5_tree(group: Group, *, cached: bool = False) -> dict[str, Any]:
    """With `cached`, small compressed arrays are inflated once, however often they are read."""
    tree: dict[str, Any] = {}
    for path, leaf in group.leaves().items():
        is_table = leaf.shape and not leaf.is_plain and leaf.stored_dtype.names
        if is_table and leaf.stored_bytes <= limits.MAX_LOADED_BYTES:
            tree[path] = unwrapped(leaf.stored())
        else:
            tree[path] = array_of(leaf, cached=cached)
    return tree | {f"metadata/attrs/{name}": value for name, value in group.attrs().items()}


class Hdf5Episodes(EpisodeTrees):
    """Episodes in one HDF5 file, each a group or some numbered arrays.

    Args:
        places: By episode, the name of its group, or those of its arrays by field.
        parent: The group that holds them, if that is not the root.
    """

    def __init__(
        self,
        root: Group,
        where: str,
        places: Mapping[str, str | Mapping[str, str]],
        parent: str = "",
    ) -> None:
        self.file, self.places, self.parent = root.file, [*places.values()], parent
        used: set[str] = set()
        for place in self.places:
            used.update([place] if isinstance(place, str) else place.values())
        others = root.leaves(skip=lambda path: path.removeprefix(f"{parent}/") in used)
        shared = {f"attrs/{name}": value for name, value in root.attrs().items()}
        shared |= load_all({path: leaf for path, leaf in others.items() if leaf.is_plain})
        super().__init__(where, [*places], shared)

    def tree(self, index: int) -> Any:
        place, root = self.places[index], self.file.root
        holder = root.group(self.parent) if self.parent else root
        if isinstance(place, str):
            return hdf5_tree(holder.group(place))
        nodes = {field: holder[name] for field, name in place.items()}
        return {
            field: array_of(node) if isinstance(node, Leaf) else hdf5_tree(node)
            for field, node in nodes.items()
        }


def episodes_in_hdf5(root: Group, options: FlatOptions, where: str) -> Hdf5Episodes | None:
    """Find numbered groups or numbered arrays, at the root or in its only group."""
    holder, parent = root, ""
    names = [*root.names()]
    if has_observations(names, options.map):
        return None
    if not any(map(is_numbered, names)):
        groups = [name for name in names if isinstance(root[name], Group) and name != "metadata"]
        if len(groups) != 1:
            return None
        parent = groups[0]
        holder = root.group(parent)
        names = list(holder.names())
        if has_observations(names, options.map):
            return None

    numbered = sorted(filter(is_numbered, names), key=paths.natural_key)
    firsts = [holder[name] for name in numbered[:2]]
    contents = [frozenset(node.names()) for node in firsts if isinstance(node, Group)]
    is_named = any(has_observations(each, options.map) for each in contents)
    arrays = trees.numbered_arrays(names, partial(_shape_in, holder), options)
    is_split = any(axes.names_observations(each, options.map) for each in arrays.values())
    if is_named or (len(contents) == 2 and contents[0] == contents[1] and not is_split):
        return Hdf5Episodes(root, where, dict(zip(numbered, numbered, strict=True)), parent)
    return Hdf5Episodes(root, where, arrays, parent) if arrays else None


def _shape_in(group: Group, name: str) -> tuple[int, ...]:
    node = group[name]
    return node.shape if isinstance(node, Leaf) else ()


def _listing(folder: Path) -> list[Path]:
    # Hidden files include the `._name.npy` that macOS leaves beside each file.
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(visible, key=lambda path: (paths.natural_key(path.name.lower()), path.name))


def array_files(folder: Path) -> list[Path]:
    """Return the files of arrays in a folder, in natural order."""
    named = [path for path in _listing(folder) if path.name.lower().endswith(_ENDINGS)]
    return [path for path in named if not path.is_dir()]


def field_files(files: Sequence[Path], options: FlatOptions) -> dict[str, Path]:
    """Return the files that may each hold one field, by its name.

    Those are the `.npy` files; or if none is the observations', pickles or torch files that are.
    """
    arrays = {path.stem: path for path in files if path.suffix.lower() == ".npy"}
    endings = (*_PICKLES, ".pt", ".pth")
    others = {path.stem: path for path in files if path.suffix.lower() in endings}
    are_others = not has_observations(arrays, options.map) and are_field_names(others, options.map)
    return others if are_others else arrays


def episode_folders(folder: Path) -> list[Path]:
    """Return the folders in this one that are numbered, or else that all hold the same one file."""
    folders = [path for path in _listing(folder) if path.is_dir()]
    numbered = [path for path in folders if is_numbered(path.name)]
    if any(array_files(path) for path in numbered):
        others = [path for path in folders if path not in numbered]
        first = _file_names(numbered[0])
        alike = [path for path in others if first and _file_names(path) == first]
        return (
            [path for path in folders if path in numbered or path in alike] if alike else numbered
        )
    contents = {path: _file_names(path) for path in folders}
    holders = [path for path in folders if contents[path]]
    if len(holders) > 1 and len({contents[path] for path in holders}) == 1:
        return [] if is_numbered(contents[holders[0]][0]) else holders
    return []


def _file_names(folder: Path) -> tuple[str, ...]:
    return tuple(path.name for path in array_files(folder))


def with_frames(tree: Any, folder: Path, where: str) -> Any:
    """Add each folder of numbered frames in `folder` to a tree, as an array of that name."""
    found = {}
    for path in _listing(folder):
        frames = frames_in(_listing(path)) if path.is_dir() else None
        if frames is not None:
            found[as_text(path.name)] = frames
    return {**as_dict(tree, where), **found} if found else tree


class FileEpisodes(EpisodeTrees):
    """Episodes in a folder."""

    def __init__(self, where: str, places: Mapping[str, _Place], options: FlatOptions) -> None:
        super().__init__(where, [as_text(name) for name in places])
        self.places, self.options = [*places.values()], options
        # For each episode, the folder that may hold folders of its frames.
        self.frame_folders: Mapping[int, Path] = {}

    def whole(self, index: int) -> Any:
        place, where = self.places[index], self.place(index)
        tree: Any
        if isinstance(place, Mapping):
            tree, _ = open_fields(place, self.options)
        elif isinstance(place, list):
            tree = self._steps_in(place, where)
        elif is_hdf5(place):
            tree = hdf5_tree(Hdf5File(place, self.options.allow_links).root)
        else:
            name, _ = trees.split_number(place.stem)
            tree = file_tree(InputFile(place), name, self.options)
        if index in self.frame_folders:
            return with_frames(tree, self.frame_folders[index], where)
        return tree

    def tree(self, index: int) -> Any:
        place, where = self.places[index], self.place(index)
        if not isinstance(place, Path):
            return self.whole(index)
        with reading(str(place)):
            tree = self.whole(index)
        # In a dict that names its observations, the first axis is steps. Any other may be a list.
        is_plain = axes.names_observations(tree, self.options.map)
        inner = None
        if not is_plain or self.options.axes == "episodes,steps":
            tree = trees.unboxed(tree, self.options, where)
            inner = trees.episodes_in(tree, self.options, where)
        if buffers.buffer_in(tree, where):
            pattern = Path(self.where, "*" if place.name == self.names[index] else "*/*")
            raise _holds_several(where, f"{pattern}{place.suffix}")
        if inner and len(inner.names) > 1:
            raise SeveralEpisodesError(str(index))
        return inner.tree(0) if inner else tree

    def _steps_in(self, files: list[Path], where: str) -> list[Any]:
        """Read a folder with a file for each step, unless each turns out to be an episode."""
        if len({re.sub(r"\d+", "0", file.name) for file in files}) != 1:
            largest = max(files, key=os.path.getsize).name
            raise DataError(
                f"{where} holds {listing(file.name for file in files)}. Name the "
                "file that holds each episode, as in: offlinekit convert "
                f"{self.where.rstrip('/')}/*/{largest} -o converted.hdf5"
            )
        steps = []
        for file in files:
            tree = None if is_hdf5(file) else file_tree(InputFile(file), "array", self.options)
            if not (isinstance(tree, Mapping) and axes.is_step(tree, self.options, where)):
                raise _holds_several(where, f"{self.where.rstrip('/')}/*/*{file.suffix}")
            steps.append({name: _in_memory(value) for name, value in tree.items()})
        return steps

    def place(self, index: int) -> str:
        is_path = not self.names[index].startswith("episode ")
        return f"{self.where.rstrip('/')}{'/' if is_path else ': '}{self.names[index]}"

    def files(self, index: int) -> Iterable[Path]:
        place = self.places[index]
        if isinstance(place, Mapping):
            place = list(place.values())
        own = place if isinstance(place, list) else [place]
        folder = self.frame_folders.get(index)
        return own + sorted(folder.glob("*/*")) if folder else own


def _in_memory(value: Any) -> Any:
    return value[:] if isinstance(value, Field) else value


def _holds_several(where: str, pattern: str) -> DataError:
    return DataError(
        f"{where} holds several episodes. Name the files themselves as inputs, as in: "
        f"offlinekit convert {pattern} -o converted.hdf5"
    )


def episodes_in_folder(folder: Path, options: FlatOptions, where: str) -> FileEpisodes | None:
    """Return the episodes of a folder in natural order; None if it has a file per field."""
    files = array_files(folder)
    fields = field_files(files, options)
    if has_observations(fields, options.map):
        _check_ignored(where, files, fields.values(), options)
        return None

    numbered = trees.by_number(fields)
    names = set(chain.from_iterable(numbered.values()))
    places: dict[str, _Place] = {}
    if len(names) > 1 and (has_observations(names, options.map) or _are_alike(numbered.values())):
        used = []
        for episode, stems in numbered.items():
            places[episode] = {name: fields[stem] for name, stem in stems.items()}
            used += [fields[stem] for stem in stems.values()]
        _check_ignored(where, files, used, options)
        return FileEpisodes(where, places, options)

    folders = episode_folders(folder)
    if folders and len(files) == 1 and _names_observations(files[0], options):
        folders = [path for path in folders if frames_in(_listing(path)) is None]
    if folders and not any(is_numbered(file.stem) for file in files):
        places = {path.name: _files_of_episode(path, options) for path in folders}
        _check_ignored(where, [*files, *_files_below(folder, folders)], (), options)
        episodes = FileEpisodes(where, places, options)
        episodes.frame_folders = dict(enumerate(folders))
        return episodes
    if not files:
        raise DataError(f"{where}: it holds no .npy, .npz, pickle or HDF5 files. Check the path.")
    if 1 < len(fields) == len(files) and not numbered and _is_bare(files[0]):
        return None

    episodes = FileEpisodes(where, {path.name: path for path in files}, options)
    # The frames of `ep_3.npz` may lie in `ep_3/wrist`, and those of a lone file in `wrist`.
    own = {index: path.with_suffix("") for index, path in enumerate(files)}
    own = {index: path for index, path in own.items() if path.is_dir()}
    episodes.frame_folders = own or ({0: folder} if len(files) == 1 else {})
    _check_ignored(where, _files_below(folder, own.values()), (), options)
    return episodes


def _files_below(folder: Path, used: Collection[Path]) -> list[Path]:
    """Return the first file of arrays in each folder that is neither used nor one of frames."""
    found = []
    for path in _listing(folder):
        if path.is_dir() and path not in used and frames_in(_listing(path)) is None:
            found += array_files(path)[:1]
    return found


def first_episode_files(names: Sequence[str], count: int) -> list[str] | None:
    """Return a remote folder's files, less those of the episodes after the first `count`.

    That is only known where each episode is a file or a folder, and their names differ only in a
    number. For any other folder the result is None.
    """
    arrays = [name for name in names if name.lower().endswith(_ENDINGS) and name[0] != "."]
    episodes = {name.partition("/")[0] for name in arrays}
    if len({re.sub(r"\d+", "0", name) for name in episodes}) != 1:
        return None
    ordered = sorted(episodes, key=lambda name: (paths.natural_key(name.lower()), name))
    # With fewer than two, it might not be taken for a folder of episodes.
    later = set(ordered[max(count, 2) :])
    return [name for name in names if name.partition("/")[0] not in later]


def _are_alike(episodes: Collection[Mapping[str, str]]) -> bool:
    return len(episodes) > 1 and len({frozenset(episode) for episode in episodes}) == 1


def _is_bare(path: Path) -> bool:
    """Whether a file holds a lone array, as a field's file does, and not a dict."""
    return isinstance(open_tree(InputFile(path)), Field | np.ndarray)


def _files_of_episode(folder: Path, options: FlatOptions) -> _Place:
    files = array_files(folder)
    fields = field_files(files, options)
    if has_observations(fields, options.map):
        return fields
    if len(files) == 1:
        return files[0]
    return fields or files or {}


def _check_ignored(
    where: str, files: list[Path], used: Iterable[Path], options: FlatOptions
) -> None:
    """Refuse to pass over a file that holds steps. Any other, such as statistics, is named."""
    read = set(used)
    ignored = [path for path in files if path not in read]
    for path in ignored:
        if _names_observations(path, options):
            raise DataError(
                f"{where}: {path.parent.name}/{path.name} holds observations, but it does not lie "
                "as the other episodes do. Move it out of the folder, and name it as another input."
            )
    if ignored:
        names = listing(path.name for path in ignored)
        warn("ignored-files", f"{where}: ignored {names}, which is not named as the rest are.")


def _names_observations(path: Path, options: FlatOptions) -> bool:
    """Whether a file holds observations. One that cannot be read, as a checkpoint, has none."""
    try:
        with reading(str(path)):
            if is_hdf5(path):
                return has_observations(
                    Hdf5File(path, options.allow_links).root.names(), options.map
                )
            tree = file_tree(InputFile(path), trees.split_number(path.stem)[0], options)
    except OfflinekitError:
        return False
    first = tree[0] if isinstance(tree, list) and tree else tree
    if not axes.names_observations(first, options.map):
        return False
    # A dict of statistics has a dict, or one row, under that name.
    observed = axes.by_our_names(leaves(first, str(path)), options.map).get("observations")
    return isinstance(tree, list) or len(axes.shape_of(observed)) > 1
