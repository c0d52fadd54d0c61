"""Writes an HDF5 group per episode, as Minari and robomimic keep them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from offlinekit.core import views
from offlinekit.core.dataset import Dataset, Final
from offlinekit.core.fields import Field
from offlinekit.core.types import Array, IndexArray
from offlinekit.storage import runner
from offlinekit.storage.blocks import PIECE_BYTES
from offlinekit.storage.hdf5.objects import ArrayLayout, NewGroup, Prepared
from offlinekit.storage.hdf5.writer import Hdf5Writer

_MOST_EPISODES_PER_BLOCK = 500
# Columns become attributes. One over 64 KiB needs a kind of group that is slower to read.
_LARGE_COLUMN_BYTES = 30_000


@dataclass(frozen=True, eq=False)
class Member:
    """A field, and the arrays that are made of it in each episode of T steps.

    Row T is the field's final value, or row T-1 again where that is not known. Each row is read
    and compressed once, even if it goes into both `obs` and `next_obs`.

    Attributes:
        before: The name for rows 0 to T-1.
        after: The name for rows 1 to T.
        whole: The name for rows 0 to T.
        pads: If false, `whole` ends at row T-1 in an episode whose final value is not known.
        is_returned: Whether `write_episodes` also hands the rows 0 to T-1 to its caller.
    """

    field: Field
    before: str | None = None
    after: str | None = None
    whole: str | None = None
    final: Final | None = None
    pads: bool = True
    is_returned: bool = False

    @property
    def names(self) -> list[str]:
        return [name for name in (self.before, self.after, self.whole) if name]

    def has_final(self, episode: int) -> bool:
        return self.final is not None and bool(self.final.known[episode])

    def extra_rows(self, name: str, episode: int) -> int:
        """Return 1 if the array of this name has T+1 rows, and 0 if it has T."""
        return int(name == self.whole and (self.pads or self.has_final(episode)))


class _Part(NamedTuple):
    """Consecutive steps of one episode."""

    episode: int
    start: int
    is_last: bool
    arrays: dict[str, Prepared]
    returned: dict[str, Array]


def write_episodes(
    out: Hdf5Writer,
    dataset: Dataset,
    parent: str,
    names: Sequence[str],
    members: Sequence[Member],
    compression: str,
) -> Iterator[tuple[NewGroup, dict[str, Array]]]:
    """Write each episode's arrays, and then yield its group for the caller to finish.

    With the group come the episode's rows of the members that are `is_returned`, by name. Threads
    read ahead by a bounded number of steps, so an episode need not fit in memory.

    Args:
        parent: The path of the group that holds the episodes.
        names: The name of each episode's group.
    """
    holder, offsets = out.file.require_group(parent).id, dataset.offsets
    lengths = dataset.lengths.tolist()
    is_large = any(column[:1].nbytes > _LARGE_COLUMN_BYTES for column in dataset.columns.values())
    layouts = {member: ArrayLayout(member.field, compression) for member in members}
    prepare = partial(_prepare, offsets, layouts)
    for parts in runner.in_threads(prepare, _blocks(offsets, members), "Writing"):
        for part in parts:
            episode = part.episode
            if part.start == 0:
                group = NewGroup(holder, names[episode], large_attributes=is_large)
                returned = []
                for member, layout in layouts.items():
                    for name in member.names:
                        rows = lengths[episode] + member.extra_rows(name, episode)
                        group.create(name, rows, layout)
            for name, values in part.arrays.items():
                group.write(name, part.start, values)
            returned.append(part.returned)
            if part.is_last:
                yield group, {n: np.concatenate([r[n] for r in returned]) for n in part.returned}
            out.check()


def _blocks(offsets: IndexArray, members: Sequence[Member]) -> list[tuple[int, int]]:
    """Cut the rows into stretches of a bounded size, and with a bounded number of episodes."""
    rows = max(1, PIECE_BYTES // sum(member.field.row_bytes for member in members))
    cuts = np.union1d(np.arange(0, offsets[-1], rows), offsets[::_MOST_EPISODES_PER_BLOCK])
    return list(pairwise(np.union1d(cuts, offsets[-1]).tolist()))


def _prepare(
    offsets: IndexArray, layouts: Mapping[Member, ArrayLayout], block: tuple[int, int]
) -> list[_Part]:
    start, stop = block
    spans = views.overlaps(offsets, start, stop)
    parts = [_Part(e, low, offsets[e] + high == offsets[e + 1], {}, {}) for e, low, high in spans]
    first, ending = parts[0].episode, sum(part.is_last for part in parts)
    for member, layout in layouts.items():
        # `after` needs the row that follows the block, if the block ends inside an episode.
        rows = member.field.read(start, stop + bool(member.after and not parts[-1].is_last))
        needs_finals = bool(member.after or member.whole)
        if needs_finals and member.final and member.final.known[first : first + ending].any():
            finals = member.final.values.read(first, first + ending)
        at = 0
        for index, (part, (_, low, high)) in enumerate(zip(parts, spans, strict=True)):
            steps = high - low
            values = rows[at : at + steps] if part.is_last else rows[at:]
            at += steps
            if member.is_returned:
                part.returned[member.names[0]] = values[:steps]
            if needs_finals and part.is_last:
                last = finals[index : index + 1] if member.has_final(part.episode) else values[-1:]
                values = np.concatenate([values, last])
            prepared = layout.prepare(values)
            for name in member.names:
                low = int(name == member.after)
                extra = member.extra_rows(name, part.episode) if part.is_last else 0
                part.arrays[name] = prepared[low : low + steps + extra]
    return parts
