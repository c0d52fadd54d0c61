"""Writes a group per episode, with h5py's low-level calls: the cost is per object made."""

from collections.abc import Mapping
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import deflate
import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5p, h5s, h5t

from offlinekit.core import views
from offlinekit.core.fields import Field
from offlinekit.core.types import TEXT, Array, BoolArray, IndexArray, Shape
from offlinekit.formats.minari import layout
from offlinekit.storage import runner
from offlinekit.storage.digests import raw_bytes
from offlinekit.storage.hdf5.writer import Hdf5Writer
from offlinekit.storage.pieces import PIECE_BYTES

_GZIP_LEVEL = 4
_CHUNK_BYTES = 256 << 10
_EPISODES_PER_PIECE = 500
_SMALL_ATTRIBUTE_BYTES = 30_000


class Member(NamedTuple):
    """An array of every episode: its steps, and then its final value where it `has_final`."""

    steps: Field
    finals: Field | None
    has_final: BoolArray


class Attribute(NamedTuple):
    values: Array
    missing: BoolArray


class _Part(NamedTuple):
    """Some steps of one episode. An array whose frames are deflated here comes as their streams."""

    episode: int
    start: int
    is_last: bool
    arrays: dict[str, Array | list[bytearray]]


def write_episodes(
    out: Hdf5Writer,
    offsets: IndexArray,
    members: Mapping[str, Member],
    attributes: Mapping[str, Attribute],
    padded: Mapping[str, BoolArray],
    compression: str,
) -> None:
    """Write `episode_0`, `episode_1`, ... Threads read ahead, a bounded stretch of steps each."""
    filters = {name: _filter(member.steps, compression) for name, member in members.items()}
    by_frame = {n for n in members if filters[n] == "gzip" and members[n].steps.kind == "image"}
    rows = max(1, PIECE_BYTES // sum(member.steps.row_bytes for member in members.values()))
    cuts = np.union1d(np.arange(0, offsets[-1], rows), offsets[::_EPISODES_PER_PIECE])
    pieces = list(pairwise(np.union1d(cuts, offsets[-1]).tolist()))
    is_large = any(a.values[:1].nbytes > _SMALL_ATTRIBUTE_BYTES for a in attributes.values())
    root, lengths = out.file["/"].id, np.diff(offsets).tolist()
    for parts in runner.in_threads(partial(_read, offsets, members, by_frame), pieces, "Writing"):
        for episode, start, is_last, arrays in parts:
            if start == 0:
                made = h5g.create(root, f"episode_{episode}".encode(), gcpl=_group_list(is_large))
                group = _EpisodeGroup(made, episode, lengths[episode], members, filters)
            group.write(start, arrays)
            if is_last:
                given = {
                    n: a.values[episode] for n, a in attributes.items() if not a.missing[episode]
                }
                repeated = [path for path, where in padded.items() if where[episode]]
                group.finish(given | ({layout.PADDED: repeated} if repeated else {}))
            out.check()


def _filter(field: Field, compression: str) -> str | None:
    if field.dtype == TEXT or 0 in field.shape or compression == "none":
        return None
    if compression == "auto":
        return "gzip" if field.kind == "image" else None
    return compression


def _read(
    offsets: IndexArray, members: Mapping[str, Member], by_frame: set[str], piece: tuple[int, int]
) -> list[_Part]:
    start, stop = piece
    spans = views.overlaps(offsets, start, stop)
    parts = [_Part(e, low, offsets[e] + high == offsets[e + 1], {}) for e, low, high in spans]
    first, ending = parts[0].episode, sum(part.is_last for part in parts)
    for name, member in members.items():
        steps, at = member.steps.read(start, stop), 0
        finals = member.finals.read(first, first + ending) if member.finals and ending else steps
        for index, (part, (_, low, high)) in enumerate(zip(parts, spans, strict=True)):
            values, at = steps[at : at + high - low], at + high - low
            if part.is_last and member.has_final[part.episode]:
                values = np.concatenate([values, finals[index : index + 1]])
            values = np.ascontiguousarray(values)
            part.arrays[name] = list(map(_deflated, values)) if name in by_frame else values
    return parts


def _deflated(frame: Array) -> bytearray:
    return deflate.zlib_compress(raw_bytes(frame), _GZIP_LEVEL)


class _EpisodeGroup:
    def __init__(
        self,
        group: Any,
        episode: int,
        length: int,
        members: Mapping[str, Member],
        filters: Mapping[str, str | None],
    ) -> None:
        self._own = {"id": episode, "total_steps": length}
        self._groups = {"": group}
        self._group("infos")  # Minari expects it, even if empty.
        self._arrays, self._shapes = {}, {}
        self._rewards: list[Array] = []
        for path, (field, _, has_final) in members.items():
            shape = (length + int(has_final[episode]), *field.row_shape)
            rows = 1 if field.kind == "image" else max(1, _CHUNK_BYTES // field.row_bytes)
            chunk = (min(rows, shape[0]), *shape[1:]) if filters[path] else None
            parent, _, name = path.rpartition("/")
            self._shapes[path] = shape
            self._arrays[path] = h5d.create(
                self._group(parent),
                name.encode(),
                _types(field.dtype)[0],
                _space(shape),
                _array_list(chunk, filters[path]),
                _link_list(name.isascii()),
            )

    def _group(self, path: str) -> Any:
        if path not in self._groups:
            parent, _, name = path.rpartition("/")
            lists = _link_list(name.isascii()), _group_list(False)
            self._groups[path] = h5g.create(self._group(parent), name.encode(), *lists)
        return self._groups[path]

    def write(self, start: int, arrays: Mapping[str, Array | list[bytearray]]) -> None:
        for path, values in arrays.items():
            array, shape = self._arrays[path], self._shapes[path]
            corner = (0,) * (len(shape) - 1)
            if isinstance(values, list):
                for row, stream in enumerate(values, start):
                    array.write_direct_chunk((row, *corner), stream)
            elif values.size:
                memory = space = h5s.ALL
                if values.shape != shape:
                    memory, space = h5s.create_simple(values.shape), array.get_space()
                    space.select_hyperslab((start, *corner), values.shape)
                array.write(memory, space, values, _types(values.dtype)[1])
        self._rewards.append(np.asarray(arrays["rewards"], np.float64))

    def finish(self, attributes: Mapping[str, Any]) -> None:
        for name, value in {**self._own, **self._statistics(), **attributes}.items():
            values = np.asarray(value, TEXT if isinstance(value, str | list) else None, order="C")
            stored, memory = _types(values.dtype)
            attribute = h5a.create(self._groups[""], name.encode(), stored, _space(values.shape))
            if values.size:
                attribute.write(values, memory)

    def _statistics(self) -> dict[str, Any]:
        rewards = np.concatenate(self._rewards)
        if not np.isfinite(rewards).all():
            return {}
        return {f"rewards_{name}": getattr(rewards, name)() for name in layout.REWARD_STATISTICS}


@cache
def _types(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Return HDF5's types for values in the file and in memory."""
    dtype = h5py.string_dtype() if dtype == TEXT else dtype
    return h5t.py_create(dtype, logical=True), h5t.py_create(dtype)


@lru_cache(256)
def _space(shape: Shape) -> Any:
    return h5s.create_simple(shape)


@cache
def _link_list(is_ascii: bool) -> Any:
    properties = h5p.create(h5p.LINK_CREATE)
    properties.set_char_encoding(h5t.CSET_ASCII if is_ascii else h5t.CSET_UTF8)
    return properties


@cache
def _group_list(has_large_attributes: bool) -> Any:
    properties = h5p.create(h5p.GROUP_CREATE)
    properties.set_obj_track_times(False)
    if has_large_attributes:
        # This chooses the newer kind of header: the older holds no attribute past 64 KiB.
        properties.set_attr_creation_order(h5p.CRT_ORDER_TRACKED)
    return properties


@lru_cache(64)
def _array_list(chunk: Shape | None, filter: str | None) -> Any:
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    if chunk:
        properties.set_chunk(chunk)
    if filter == "gzip":
        properties.set_deflate(_GZIP_LEVEL)
    elif filter:
        properties.set_filter(h5py.h5z.FILTER_LZF, h5py.h5z.FLAG_OPTIONAL)
    return properties
