"""Writes an HDF5 group for each episode, as Minari and robomimic keep them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from offlinekit.base import runner
from offlinekit.base.types import Array, IndexArray
from offlinekit.dataset.dataset import Dataset, Final
from offlinekit.fields import views
from offlinekit.fields.field import Field
from offlinekit.storage.blocks import PIECE_BYTES
from offlinekit.storage.hdf5.writer import ArrayLayout, Hdf5Writer, NewGroup, Prepared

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


class _Stretch(NamedTuple):
    """Consecutive steps of one episode, ready to be written."""

    episode: int
    start: int
    steps: int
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
    holder = out.file.require_group(parent).id
    lengths = dataset.lengths.tolist()
    is_large = any(column[:1].nbytes > _LARGE_COLUMN_BYTES for column in dataset.columns.values())
    layouts = {member: ArrayLayout(member.field, compression) for member in members}
    prepare = partial(_stretches_of, dataset.offsets, layouts)
    blocks = runner.in_threads(prepare, _blocks(dataset.offsets, members), "Writing")
    for stretch in chain.from_iterable(blocks):
        episode = stretch.episode
        if stretch.start == 0:
            group = NewGroup(holder, names[episode], large_attributes=is_large)
            returned: dict[str, list[Array]] = {name: [] for name in stretch.returned}
            for member, layout in layouts.items():
                for name in member.names:
                    group.create(name, lengths[episode] + member.extra_rows(name, episode), layout)
        for name, values in stretch.arrays.items():
            group.write(name, stretch.start, values)
        for name, rows in stretch.returned.items():
            returned[name].append(rows)
        if stretch.is_last:
            yield group, {name: np.concatenate(parts) for name, parts in returned.items()}
        out.check()


def _blocks(offsets: IndexArray, members: Sequence[Member]) -> list[tuple[int, int]]:
    """Cut the rows into blocks of a bounded size, and with a bounded number of episodes."""
    rows = max(1, PIECE_BYTES // sum(member.field.row_bytes for member in members))
    cuts = np.union1d(np.arange(0, offsets[-1], rows), offsets[::_MOST_EPISODES_PER_BLOCK])
    return list(pairwise(np.union1d(cuts, offsets[-1]).tolist()))


def _stretches_of(
    offsets: IndexArray, layouts: Mapping[Member, ArrayLayout], block: tuple[int, int]
) -> list[_Stretch]:
    """Read and compress a block of rows, as a stretch for each episode that it touches."""
    stretches = []
    for episode, low, high in views.overlaps(offsets, *block):
        is_last = offsets[episode] + high == offsets[episode + 1]
        stretches.append(_Stretch(episode, low, high - low, is_last, {}, {}))
    for member, layout in layouts.items():
        _add_member(stretches, member, layout, *block)
    return stretches


def _add_member(
    stretches: list[_Stretch], member: Member, layout: ArrayLayout, start: int, stop: int
) -> None:
    """Give each stretch of a block its arrays of one member."""
    if member.after and not stretches[-1].is_last:
        stop += 1  # The block ends inside an episode, and `after` needs the row that follows.
    rows = member.field.read(start, stop)

    needs_finals = bool(member.after or member.whole)
    first = stretches[0].episode
    ending = sum(stretch.is_last for stretch in stretches)
    if needs_finals and member.final and member.final.known[first : first + ending].any():
        finals = member.final.values.read(first, first + ending)

    at = 0
    for index, stretch in enumerate(stretches):
        steps = stretch.steps
        values = rows[at : at + steps] if stretch.is_last else rows[at:]
        at += steps
        if member.is_returned:
            stretch.returned[member.names[0]] = values[:steps]
        if needs_finals and stretch.is_last:
            last = finals[index : index + 1] if member.has_final(stretch.episode) else values[-1:]
            values = np.concatenate([values, last])
        prepared = layout.prepare(values)
        for name in member.names:
            low = int(name == member.after)
            extra = member.extra_rows(name, stretch.episode) if stretch.is_last else 0
            stretch.arrays[name] = prepared[low : low + steps + extra]
