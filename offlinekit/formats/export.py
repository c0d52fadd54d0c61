"""What the writers of other tools' formats share.

`write_export` runs a writer and reports what was lost. The rest is for the writers: the arrays that
`--field` names, an output in parts on all cores, and an HDF5 group for each episode.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import (
    DataError,
    Message,
    Setting,
    UsageError,
    counted,
    listing,
    log,
    suggestion,
)
from offlinekit.base.options import Option
from offlinekit.base.types import Array, IndexArray, PathLike
from offlinekit.dataset.dataset import Dataset, Final
from offlinekit.dataset.take import part_of
from offlinekit.edits.edit import side_by_side
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats.format import Format, Holds, LeftOut
from offlinekit.storage.blocks import PIECE_BYTES
from offlinekit.storage.hdf5.writer import ArrayLayout, Hdf5Writer, NewGroup, Prepared

# Every dataset has these, and an export has no use for them.
_BOOKKEEPING = ("initial", "end", "source", "source_episode", "first_step", "name")


Compression: TypeAlias = Literal["auto", "none", "gzip", "lzf"]
# The arrays that an export carries beside its own: each one's name, and a field or an expression.
Carried: TypeAlias = Annotated[Mapping[str, str], Option("OUT=FIELD")]


def write_export(
    format: Format, dataset: Dataset, target: PathLike, options: Mapping[str, Any]
) -> None:
    """Run a format's writer with its own options, and name what the format has no place for."""
    assert format.write is not None
    left_out = format.write(dataset, target, **options) or LeftOut()
    if format.holds is not None:
        lost = _lost(dataset, format.holds, left_out)
        _report_lost(format.name, format.holds, dataset, lost, options.get("field", {}))


def _lost(dataset: Dataset, holds: Holds, left_out: LeftOut) -> LeftOut:
    """Return all that an export lacks: what its writer left out, and the kinds that it cannot."""
    finals = []
    for path, final in dataset.finals.items():
        if path in left_out.fields or not final.known.any():
            continue
        is_observation = paths.is_under(path, "observations")
        has_place = holds.final_observations if is_observation else holds.final_infos
        if path in left_out.finals or not has_place:
            finals.append(path)
    return LeftOut(
        fields=left_out.fields,
        finals=finals,
        columns=left_out.columns if holds.columns else own_columns(dataset),
        episode_masks=left_out.episode_masks if holds.episode_masks else [*dataset.episode_masks],
        metadata=left_out.metadata if holds.metadata else [*dataset.metadata],
    )


def _report_lost(
    name: str, holds: Holds, dataset: Dataset, lost: LeftOut, carried: Mapping[str, str]
) -> None:
    """What may be trained on, or chooses what is, gets a warning. The extras get a note."""
    infos = paths.under(lost.fields, "infos")
    step_masks = [mask for mask in dataset.step_masks if f"masks/{mask}" not in carried.values()]
    trained_on = {
        "the fields": [path for path in lost.fields if path not in infos],
        "the masks": [*lost.episode_masks, *step_masks],
    }
    extras = {
        "the fields": infos,
        "the last value of": lost.finals,
        "the episode columns": lost.columns,
        "the metadata": lost.metadata,
    }
    last = dataset.last_rows
    both = int((dataset["terminals"].take(last) & dataset["timeouts"].take(last)).sum())
    if both and not holds.timeouts_at_terminals:
        extras["the timeout of"] = [f"{counted(both, 'episode')} that also terminated"]

    for say, by_kind in ((log.warning, trained_on), (log.info, extras)):
        parts = [f"{kind} {listing(names, 6)}" for kind, names in by_kind.items() if names]
        if not parts:
            continue
        message = f"The {name} format has no place for: {'; '.join(parts)}."
        if by_kind["the fields"]:
            message += " " + Setting("field") + " can add a field."
        say(message)


def unwritten(dataset: Dataset, written: Iterable[Field]) -> list[str]:
    """Return the paths of the fields that are not among these, nor a part of one."""
    used: set[int] = set()
    for field in written:
        used.update(map(id, (field, *field.below)))
    fields = dataset.fields.items()
    return [path for path, field in fields if id(field) not in used and path not in paths.FLAGS]


def where_present(dataset: Dataset, carried: Mapping[str, str]) -> dict[str, str]:
    """Resolve each `OUT=FIELD?`, which asks for a field only if the dataset has it."""
    present = {}
    for name, text in carried.items():
        if not text.endswith("?"):
            present[name] = text
        elif dataset.paths(text[:-1]):
            present[name] = text[:-1]
    return present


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
                "{field} cannot name an array {name}, which the format has a use for.",
                field=Setting("field"),
                name=name,
            )
        members = dataset.paths(text)
        for path in members:
            fields[name + path.removeprefix(text)] = dataset[path]
        if text and not members:
            fields[name] = Variables(dataset).per_step(text, Setting("field"))
        if paths.is_under(text, "infos") and text in dataset.finals:
            log.info(
                Message(
                    "{name} holds {path} from before each step. For what the step led to, as a "
                    "cost is, use {after}",
                    name=name,
                    path=text,
                    after=Setting("field", {name: f"after_{text}"}),
                )
            )
    return fields


def with_carried(
    own: Mapping[str, Field], carried: Collection[str], fields: Mapping[str, Field], where: str
) -> dict[str, Field]:
    """Return a format's own arrays, less those that `--field` names, with its `fields` added."""
    kept = dict(own)
    for name in carried:
        if not paths.under([*own, *fields], name):
            raise DataError(
                f"{where}: the export has no {name} to leave out. {suggestion(name, own)}"
            )
        for replaced in paths.under(kept, name):
            del kept[replaced]
    taken = paths.clash([*kept, *fields])
    if taken:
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
    return {name: each for name, each in arrays.items() if name in fields or each not in cameras}


def robot_arrays(dataset: Dataset) -> dict[str, Field]:
    """Return `action` as one array, and `reward` and `terminal` if the dataset has any."""
    arrays = {}
    parts = [path for path in dataset.paths("actions") if dataset[path].is_numeric]
    if len(parts) == 1 and len(dataset[parts[0]].row_shape) == 1:
        arrays["action"] = dataset[parts[0]]
    elif parts:
        arrays["action"] = views.Mapped(side_by_side, *(dataset[path] for path in parts))
    if len(parts) > 1:
        log.info(f"action is {listing(parts, len(parts))}, side by side.")
    if "rewards" in dataset:
        arrays["reward"] = dataset["rewards"]
    if len(views.true_rows(dataset["terminals"])):
        arrays["terminal"] = dataset["terminals"]
    return arrays


def own_columns(dataset: Dataset) -> list[str]:
    """Return the episode columns that hold data, rather than offlinekit's bookkeeping."""
    return [name for name in dataset.columns if name not in _BOOKKEEPING]


def used_sources(dataset: Dataset) -> list[int]:
    """Return the numbers of the sources that still have an episode in the dataset."""
    used: list[int] = np.unique(dataset.columns["source"]).tolist()
    return used


def report_padded(rows: int, how: str = "repeats the observation") -> None:
    if rows:
        log.warning(f"Padded {counted(rows, 'row')} with no known successor: the next one {how}.")


def closing_timeouts(dataset: Dataset) -> Field:
    """Return `timeouts`, also set on last rows that no other flag ends: `dac` self-loops."""
    last = dataset.last_rows
    unflagged = ~dataset["terminals"].take(last) & ~dataset["timeouts"].take(last)
    return views.filled(dataset["timeouts"], last[unflagged], True)


def inner_terminals(dataset: Dataset) -> int:
    """Return how many terminals end no episode, as in antmaze."""
    terminals = views.true_rows(dataset["terminals"])
    return len(np.setdiff1d(terminals, dataset.last_rows, assume_unique=True))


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
