"""What the writers of other tools' formats share.

Writes an output of many files on all cores, or on the workers of a cluster.

Writes an HDF5 group per episode, as Minari and robomimic keep them.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, UsageError, counted, listing, log, suggestion
from offlinekit.base.options import Option
from offlinekit.base.types import Array, IndexArray
from offlinekit.dataset.dataset import Dataset, Final
from offlinekit.dataset.take import part_of
from offlinekit.edits.edit import side_by_side
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.storage.blocks import PIECE_BYTES
from offlinekit.storage.hdf5.writer import ArrayLayout, Hdf5Writer, NewGroup, Prepared

# Every dataset has these, and an export has no use for them.
_BOOKKEEPING = ("initial", "end", "source", "source_episode", "first_step", "name")


Compression: TypeAlias = Literal["auto", "none", "gzip", "lzf"]
# The arrays that an export carries beside its own: each one's name, and a field or an expression.
Carried: TypeAlias = Annotated[Mapping[str, str], Option("OUT=FIELD")]


def where_present(dataset: Dataset, carried: Mapping[str, str]) -> dict[str, str]:
    """Resolve each `OUT=FIELD?`, which asks for a field only if the dataset has it."""
    optional = {name: text[:-1] for name, text in carried.items() if text.endswith("?")}
    absent = {name for name, path in optional.items() if not dataset.paths(path)}
    return {name: text for name, text in {**carried, **optional}.items() if name not in absent}


def carried_fields(
    dataset: Dataset, carried: Mapping[str, str], reserved: Collection[str] = ()
) -> dict[str, Field]:
    """Return what `--field OUT=FIELD` names, by OUT. A group brings each of its members."""
    from offlinekit.measure.variables import Variables

    fields: dict[str, Field] = {}
    for name, text in carried.items():
        for part in name.split("/"):
            paths.require_plain_name(part, "field")
        if name in reserved or paths.is_under(name, "metadata"):
            raise UsageError(
                f"--field cannot name an array {name}, which the format has a use for."
            )
        if members := dataset.paths(text):
            fields |= {name + path.removeprefix(text): dataset[path] for path in members}
            if paths.is_under(text, "infos") and text in dataset.finals:
                log.info(
                    f"{name} holds {text} from before each step. For what the step led to, as a "
                    f"cost is, use --field {name}=after_{text}"
                )
        elif text:
            fields[name] = Variables(dataset).per_step(text, "--field")
    return fields


def with_carried(
    own: Mapping[str, Field], carried: Collection[str], fields: Mapping[str, Field], where: str
) -> dict[str, Field]:
    """Return a format's own arrays, less those that `--field` names, with its `fields` added."""
    for name in carried:
        if not paths.under([*own, *fields], name):
            raise DataError(
                f"{where}: the export has no {name} to leave out. {suggestion(name, own)}"
            )
    kept = {n: each for n, each in own.items() if not any(paths.is_under(n, c) for c in carried)}
    if taken := paths.clash([*kept, *fields]):
        raise DataError(
            f"{where}: {taken} would be both an array and a group. Choose another name."
        )
    return {**kept, **fields}


def with_moved(
    own: Mapping[str, Field],
    dataset: Dataset,
    carried: Mapping[str, str],
    reserved: Collection[str] = (),
) -> dict[str, Field]:
    """As `with_carried`, but a camera that `--field` names is renamed, and not stored twice."""
    fields = carried_fields(dataset, carried, reserved)
    cameras = [field for field in fields.values() if field.kind == "image"]
    arrays = with_carried(own, carried, fields, dataset.name)
    return {name: f for name, f in arrays.items() if name in fields or f not in cameras}


def robot_arrays(dataset: Dataset) -> dict[str, Field]:
    """Return `action` as one array, and `reward` and `terminal` if the dataset has any."""
    arrays = {}
    if actions := [dataset[p] for p in dataset.paths("actions") if dataset[p].is_numeric]:
        is_vector = len(actions) == 1 and len(actions[0].row_shape) == 1
        arrays["action"] = actions[0] if is_vector else views.Mapped(side_by_side, *actions)
        if len(actions) > 1:
            log.info(f"action is {listing(dataset.paths('actions'), len(actions))}, side by side.")
    if "rewards" in dataset:
        arrays["reward"] = dataset["rewards"]
    if len(views.true_rows(dataset["terminals"])):
        arrays["terminal"] = dataset["terminals"]
    return arrays


def report_unwritten(
    target: str, dataset: Dataset, fields: Iterable[Field], columns: Collection[str]
) -> None:
    """For a format with no final values or masks: warn of those, and of what else is not written.

    `fields` and `columns` are those that were written, or that the user left out.
    """
    used = {id(part) for field in fields for part in (field, *field.below)}
    unused = (path for path, field in dataset.fields.items() if id(field) not in used)
    report_lost(
        target,
        {
            "the fields (unless --field names them)": (p for p in unused if p not in paths.FLAGS),
            "the last value of": (p for p, final in dataset.finals.items() if final.known.any()),
            "the episode columns": (name for name in own_columns(dataset) if name not in columns),
            "the masks": [*dataset.episode_masks, *dataset.step_masks],
        },
    )


def own_columns(dataset: Dataset) -> list[str]:
    """Return the episode columns that hold data, rather than offlinekit's bookkeeping."""
    return [name for name in dataset.columns if name not in _BOOKKEEPING]


def report_lost(target: str, lost: Mapping[str, Iterable[str]]) -> None:
    """Warn of what a format has no place for, given as names by kind: {"masks": [...], ...}."""
    named = {kind: list(names) for kind, names in lost.items()}
    if parts := [f"{kind} {listing(names, 6)}" for kind, names in named.items() if names]:
        log.warning(f"The {target} format has no place for: {'; '.join(parts)}.")


def report_padded(rows: int, how: str = "repeats the observation") -> None:
    if rows:
        log.warning(f"Padded {counted(rows, 'row')} with no known successor: the next one {how}.")


def closing_timeouts(dataset: Dataset) -> Field:
    """Return `timeouts`, also set on last rows that no other flag ends: `dac` self-loops."""
    last = dataset.last_rows
    unflagged = ~dataset["terminals"].take(last) & ~dataset["timeouts"].take(last)
    return views.filled(dataset["timeouts"], last[unflagged], True)


Result = TypeVar("Result")


@dataclass(frozen=True)
class Part:
    """Consecutive whole episodes of a dataset, and where they come in it.

    Attributes:
        dataset: Those episodes alone.
        number: This part's number, from 0.
        count: How many parts there are.
        first_episode: The number of its first episode in the whole.
        first_row: The number of its first step in the whole.
    """

    dataset: Dataset
    number: int
    count: int
    first_episode: int
    first_row: int


def first_episodes(dataset: Dataset, steps: int) -> list[int]:
    """Return where parts start: at the first episode at or after each multiple of `steps`."""
    starts: list[int] = np.flatnonzero(np.diff(dataset.first_rows // steps, prepend=-1)).tolist()
    return starts


def write_parts(dataset: Dataset, write: Callable[[Part], Result], steps: int) -> list[Result]:
    """Call `write` on each part of about `steps` steps, and return its results in order.

    The parts do not depend on the number of workers. `write` and its results must be picklable. It
    must name its files by absolute paths, and may be called again for a part whose worker died.
    """
    spans = list(pairwise([*first_episodes(dataset, max(1, steps)), dataset.episodes]))
    tasks = [(number, *span) for number, span in enumerate(spans)]
    work = partial(_write_part, dataset, write, len(tasks))
    return list(runner.anywhere(work, tasks, "Writing", holds_gil=True))


def _write_part(
    dataset: Dataset, write: Callable[[Part], Result], count: int, task: tuple[int, int, int]
) -> Result:
    number, start, stop = task
    episodes = part_of(dataset, np.arange(start, stop))
    return write(Part(episodes, number, count, start, int(dataset.offsets[start])))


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
