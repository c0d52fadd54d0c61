"""Writes a group per episode, with its arrays and attributes."""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from offlinekit.core import views
from offlinekit.core.fields import Field
from offlinekit.core.types import Array, BoolArray, IndexArray
from offlinekit.formats.minari import layout
from offlinekit.storage import runner
from offlinekit.storage.blocks import PIECE_BYTES
from offlinekit.storage.hdf5.objects import NewGroup, Storage
from offlinekit.storage.hdf5.writer import Hdf5Writer

_EPISODES_PER_PIECE = 500


class Member(NamedTuple):
    """An array of every episode: its steps, and then its final value where it `has_final`."""

    steps: Field
    finals: Field | None
    has_final: BoolArray


class Attribute(NamedTuple):
    values: Array
    missing: BoolArray


class _Part(NamedTuple):
    """Some steps of one episode. Its arrays are ready to be written."""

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
    storages = {name: Storage(member.steps, compression) for name, member in members.items()}
    rows = max(1, PIECE_BYTES // sum(member.steps.row_bytes for member in members.values()))
    cuts = np.union1d(np.arange(0, offsets[-1], rows), offsets[::_EPISODES_PER_PIECE])
    pieces = list(pairwise(np.union1d(cuts, offsets[-1]).tolist()))
    large = any(attribute.values[:1].nbytes > 30_000 for attribute in attributes.values())
    root, lengths = out.file["/"].id, np.diff(offsets).tolist()
    for parts in runner.in_threads(partial(_read, offsets, members, storages), pieces, "Writing"):
        for episode, start, is_last, arrays in parts:
            if start == 0:
                group, rewards = NewGroup(root, f"episode_{episode}", large_attributes=large), []
                group.group("infos")  # Minari expects it, even if empty.
                for name, member in members.items():
                    length = lengths[episode] + int(member.has_final[episode])
                    group.create(name, length, storages[name])
            for name, values in arrays.items():
                group.write(name, start, values)
            rewards.append(np.asarray(arrays["rewards"], np.float64))
            if is_last:
                given = _attributes_of(episode, np.concatenate(rewards), attributes, padded)
                for name, value in given.items():
                    group.set_attribute(name, value)
            out.check()


def _attributes_of(
    episode: int,
    rewards: Array,
    attributes: Mapping[str, Attribute],
    padded: Mapping[str, BoolArray],
) -> dict[str, Any]:
    values: dict[str, Any] = {"id": episode, "total_steps": len(rewards)}
    if np.isfinite(rewards).all():
        values |= {f"rewards_{name}": getattr(rewards, name)() for name in layout.REWARD_STATISTICS}
    if repeated := [path for path, where in padded.items() if where[episode]]:
        values[layout.PADDED] = repeated
    return values | {n: a.values[episode] for n, a in attributes.items() if not a.missing[episode]}


def _read(
    offsets: IndexArray,
    members: Mapping[str, Member],
    storages: Mapping[str, Storage],
    piece: tuple[int, int],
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
            part.arrays[name] = storages[name].prepare(values)
    return parts
