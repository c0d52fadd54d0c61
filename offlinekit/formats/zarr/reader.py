"""Reads a replay buffer: `action` is the action, and most other arrays are observations."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, Setting, counted, listing, warn
from offlinekit.base.types import Array, FloatArray, IndexArray, Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field, walk
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays import names as naming
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble import ArrayEpisode, Episodes, assemble
from offlinekit.formats.format import Probe, RemoteFolder
from offlinekit.formats.rates import even_rate
from offlinekit.formats.zarr.cameras import Cameras
from offlinekit.formats.zarr.layout import ARRAY_FILES, ENDS, ZarrOptions, path_of
from offlinekit.formats.zarr.store import Store, ZarrField

# Zarr leaves out a chunk of nothing but zeros. For these, that is too common to be worth a word.
_OFTEN_ZERO = ("rewards", *paths.FLAGS)
_MOST_GAPS = 100_000


def read(probe: Probe[ZarrOptions]) -> Dataset:
    where, options = probe.name, probe.options
    store = Store(probe.path, where)
    ends = _episode_ends(store)
    fields: Mapping[str, Field]
    if probe.record:
        fields = {
            path_of(node.removeprefix("data/")): ZarrField(store, node) for node in _nodes(store)
        }
    else:
        fields = _fields(store, options)
    longer = [path for path, field in fields.items() if len(field) > ends[-1]]
    if longer:
        warn(
            "zarr-unfinished-episode",
            f"{where}: left out the rows from {ends[-1]:,} on of {listing(longer)}, which are in "
            "no episode. A recording that was interrupted leaves such rows.",
        )

    columns, metadata = _columns_and_metadata(store, len(ends))
    gaps = _missing_chunks(store, fields, options, int(ends[: options.limit][-1]))
    if options.missing_chunks == "zeros":
        gaps = []
    if gaps and options.on_error == "stop":
        raise DoubtError(
            where,
            f"it lacks {counted(len(gaps), 'chunk')}, first {gaps[0][0]}",
            Reading("they were lost and cannot be copied again", on_error="skip"),
            Reading("Zarr left them out for being all zeros", missing_chunks="zeros"),
        )
    times = _first_times(fields, ends)
    episodes = _Slices(where, fields, columns, ends, gaps, Cameras(probe.path, times, where))
    details = _details(store, fields)
    fps = even_rate(np.diff(times))
    source = Source(probe.base_name, "zarr", size=store.size, fps=fps, details=details)
    dataset = assemble(episodes, source, options, (store,))
    return replace(dataset, metadata=metadata)


def _columns_and_metadata(store: Store, episodes: int) -> tuple[dict[str, Array], dict[str, Array]]:
    """An array under `meta` is a column if it has a row for each episode."""
    columns, metadata = {}, {}
    for node in store.arrays_in("meta"):
        if node == ENDS:
            continue
        values, name = _loaded(store, node), node.removeprefix("meta/")
        if values.shape[:1] == (episodes,):
            columns[name] = values
        else:
            metadata[name] = values
    return columns, metadata


def _details(store: Store, fields: Mapping[str, Field]) -> Json:
    """Return what an export needs to store each array as it was."""
    keys, compressors = {}, {}
    for path, field in fields.items():
        if isinstance(field, ZarrField):
            keys[path] = field.node.removeprefix("data/")
            described = store.description(field.node)
            if "compressor" in described:  # As in version 2, which is what exports are.
                compressors[field.node] = described["compressor"]
    return {"keys": keys, "compressors": compressors}


def _first_times(fields: Mapping[str, Field], ends: IndexArray) -> FloatArray:
    """Return the first episode's Unix times, as diffusion_policy's recorder stamps them."""
    clock = fields.get("infos/timestamp")
    if clock is None or clock.row_shape or clock.dtype != np.float64:
        return np.empty(0)
    times = clock[: int(ends[0])]
    return times if ((times > 1e9) & (times < 1e10)).all() else np.empty(0)


def files_needed(remote: RemoteFolder, options: ZarrOptions) -> Iterable[str]:
    descriptions = (*ARRAY_FILES, ".zgroup", ".zattrs")
    names = [n for n in remote.names if n.endswith(descriptions) or n.startswith("meta/")]
    folder = remote.fetch(names)
    store = Store(folder, folder.name)
    rows = int(_episode_ends(store)[: options.limit][-1])
    wanted = [field for path, field in _fields(store, options).items() if options.wants(path)]
    for stored in _stored_in(wanted):
        names += [name for name, _, _ in stored.chunk_files(rows)]
    return names


def _stored_in(fields: Iterable[Field]) -> list[ZarrField]:
    """Return the store's arrays that these fields are made of, each once."""
    stored = {}
    for field in fields:
        for part in walk(field):
            if isinstance(part, ZarrField):
                stored[part.node] = part
    return list(stored.values())


def _loaded(store: Store, node: str) -> Array:
    array = store.array(node)
    if array.nbytes > limits.MAX_LOADED_BYTES:
        raise DataError(f"{store.where}: {node} is over 1 GiB, the limit for metadata. Remove it.")
    return ZarrField(store, node)[:] if array.shape else np.asarray(array[()])


def _episode_ends(store: Store) -> IndexArray:
    if ENDS not in store.arrays_in("meta"):
        raise DataError(
            f"{store.where}: this Zarr store has no {ENDS}, so it is no replay buffer. For another "
            "layout, open its arrays with zarr in Python, and pass them to offlinekit.from_arrays."
        )
    ends = _loaded(store, ENDS)
    if ends.shape == (0,):
        raise DataError(f"{store.where}: there are no episodes in it. Record or download it again.")
    is_list = ends.ndim == 1 and ends.dtype.kind in "iu"
    if not is_list or (np.diff(ends.astype(np.int64), prepend=0) < 0).any() or ends[-1] == 0:
        raise DataError(
            f"{store.where}: {ENDS} is not a running total of steps, so a file of it may be lost. "
            "Copy or download it again."
        )
    return ends.astype(np.int64)


def _nodes(store: Store) -> list[str]:
    nodes = store.arrays_in("data")
    lost = store.undescribed()
    if lost:
        raise DataError(
            f"{store.where}: {lost} has chunks but no .zarray file, which some tools do not "
            "copy, as it is hidden. Copy the store again, or remove that folder."
        )
    if not nodes:
        raise DataError(f"{store.where}: it has no arrays under data. Copy or download it again.")
    return nodes


def _fields(store: Store, options: ZarrOptions) -> dict[str, Field]:
    """Return every array under `data` by our path. One that is not wanted is never opened."""
    keys = [node.removeprefix("data/") for node in _nodes(store)]
    arrays: dict[str, Field | Array] = {}
    faults = {}
    for key in keys:
        try:
            arrays[key] = ZarrField(store, f"data/{key}")
        except DataError:
            if options.wants(f"observations/{key}") and options.wants(f"infos/{key}"):
                raise
            faults[key] = "it was dropped"
    flat = FlatOptions(
        map=_with_observations(options.map, keys), keep=options.keep, drop=options.drop
    )
    named = naming.name_flattened(arrays, faults, flat, store.where)
    naming.settle_terminals(named, options.map)
    return named.by_path()[0]


def _with_observations(given: Mapping[str, str], keys: list[str]) -> dict[str, str]:
    """Unless the user chose the observations, they are all the arrays that have no other use."""
    mapping = dict(given)
    if paths.under(mapping, "observations"):
        return mapping
    usual = aliases.with_aliases(keys, mapping)
    taken = list(mapping.values())
    taken += [usual[path] for path in ("actions", *_OFTEN_ZERO) if path in usual]
    for key in keys:
        is_taken = any(paths.is_under(key, name) for name in taken)
        if not is_taken and not path_of(key).startswith("infos/"):
            mapping[f"observations/{key}"] = key
    return mapping


def _missing_chunks(
    store: Store, fields: Mapping[str, Field], options: ZarrOptions, rows: int
) -> list[tuple[str, int, int]]:
    """Return the name, first row and last row of each chunk that is needed and has no file."""
    wanted = [path for path in fields if options.wants(path) and path not in _OFTEN_ZERO]
    stored, gaps = _stored_in(fields[path] for path in wanted), []
    for array in stored:
        for name, first, last in array.chunk_files(rows):
            if name not in store.names:
                gaps.append((name, first, last))
            if len(gaps) > _MOST_GAPS:
                break
    declared = sum(min(rows, len(each)) * each.row_bytes for each in stored)
    is_hollow = declared > max(limits.UNQUESTIONED_BYTES, limits.MAX_INFLATION * store.size)
    if gaps and (is_hollow or len(gaps) > _MOST_GAPS):
        raise DataError(
            f"{store.where} lacks far too many chunks for them to be zeros, first {gaps[0][0]}. "
            "Copy or download it again, or leave that array out with " + Setting("drop") + "."
        )
    return gaps


class _Slices(Episodes):
    """Each episode is a stretch of rows of every array."""

    def __init__(
        self,
        where: str,
        fields: Mapping[str, Field],
        columns: Mapping[str, Array],
        ends: IndexArray,
        gaps: list[tuple[str, int, int]],
        cameras: Cameras,
    ) -> None:
        super().__init__(where, [f"episode {index}" for index in range(len(ends))])
        self.fields, self.columns, self.offsets = fields, columns, np.append(0, ends)
        self.cameras = cameras
        # A chunk that each episode lacks, for those that lack one.
        self.lacking = {}
        for name, first, last in gaps:
            for episode in range(*views.part_range(self.offsets, first, last + 1)):
                self.lacking[episode] = name

    def open(self, index: int) -> ArrayEpisode:
        start, stop = self.offsets[index : index + 2].tolist()
        if index in self.lacking:
            raise DataError(f"{self.place(index)} lacks the chunk {self.lacking[index]}.")
        short = [path for path, field in self.fields.items() if len(field) < stop]
        if short:
            raise DataError(f"{self.place(index)} ends at row {stop:,}, after {listing(short)} do.")
        rows = views.Runs(np.array([start]), np.array([stop - start]))
        arrays = {path: views.take(field, rows) for path, field in self.fields.items()}
        columns = {name: values[index] for name, values in self.columns.items()}
        return _Slice(arrays, columns, stop - start, self.cameras, index)

    def files(self, index: int) -> Iterable[Path]:
        files = (self.cameras.file(index, path) for path in self.cameras.names)
        return [file for file in files if file.is_file()]


class _Slice(ArrayEpisode):
    """One episode, whose videos are opened only if they are read."""

    def __init__(
        self,
        arrays: dict[str, Field],
        columns: Mapping[str, Array],
        steps: int,
        cameras: Cameras,
        number: int,
    ) -> None:
        super().__init__(arrays, columns, steps)
        self._opened, self._cameras, self._number = arrays, cameras, number

    def paths(self) -> Iterable[str]:
        return dict.fromkeys([*self._opened, *self._cameras.names])

    def array(self, path: str) -> Field:
        if path not in self._opened:
            self._opened[path] = self._cameras.frames(self._number, path, self.length())
        return self._opened[path]
