"""Sources that keep each episode apart, as a tree of its own.

One episode alone cannot tell some things: whether a `goal` of 3 numbers beside 3 steps is a field,
or whether a first action of zero is a placeholder. So a few episodes settle the `Conventions` of
the source, and every episode is then read by those.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base.messages import (
    DataError,
    OfflinekitError,
    Setting,
    counted,
    listing,
    log,
    warn,
)
from offlinekit.dataset.dataset import Dataset, Variable
from offlinekit.fields import paths, views
from offlinekit.formats.arrays import axes, envs, flags, order, rows, steps
from offlinekit.formats.arrays.advice import UnknownNamesError, check_unnamed
from offlinekit.formats.arrays.aliases import EPISODE_LENGTHS, FLAT_ROOTS, STEP_ROOTS
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.evidence import Move, move_after
from offlinekit.formats.arrays.names import NamedArrays, name_arrays
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble import ArrayEpisode, Episodes
from offlinekit.formats.assemble.breaks import among, union
from offlinekit.storage.inputs import reading
from offlinekit.storage.numpy.trees import items_of, stacked, unwrapped

_SAMPLED_EPISODES = 4
_LARGEST_COLUMN_BYTES = 64 << 10


class EpisodeTrees(ABC):
    """Episodes that are each a tree, under any names. A subclass need only implement `tree`.

    Args:
        where: How messages refer to the source.
        names: The name of each episode's file or group.
        shared: What the source holds beside its episodes. It becomes metadata.
    """

    # Whether only the shapes said that these are episodes, so that each could be a step.
    may_be_steps = False
    # Whether the lengths of padded episodes were used to find them.
    has_used_lengths = False
    # Whether the caller said that each is one episode, which only a reset in it disproves.
    are_stated = False
    # Whether a part is known to hold several episodes, or only a stretch of one.
    are_recordings = False

    def __init__(
        self, where: str, names: Sequence[str], shared: Mapping[str, Any] | None = None
    ) -> None:
        self.where, self.names, self.shared = where, names, shared or {}

    @abstractmethod
    def tree(self, index: int) -> Any:
        """Return an episode as a dict of arrays, or as a list of steps."""

    def whole(self, index: int) -> Any:
        """Return all that is stored for an episode, though that may turn out to be several."""
        return self.tree(index)

    def place(self, index: int) -> str:
        """Return how messages refer to an episode."""
        return f"{self.where}: {self.names[index]}"

    def files(self, index: int) -> Iterable[Path]:
        """Return the files that belong to this episode alone."""
        return ()

    def named(self, index: int, options: FlatOptions) -> NamedArrays:
        """Return an episode's arrays under our names."""
        where = self.place(index)
        tree = dict(as_dict(self.tree(index), where))
        key = axes.steps_member(tree, options.map)
        if key is not None:
            tree |= stacked(tree.pop(key))
        return name_arrays(tree, options, where, self.where)


def as_dict(tree: Any, where: str) -> Mapping[Any, Any]:
    """Return a dict of fields. The fields of a list of tuples are named 0, 1, 2 and so on."""
    tree = unwrapped(tree)
    if isinstance(tree, Mapping):
        return tree
    items = items_of(tree)
    if items and all(isinstance(item, Mapping) for item in items):
        return stacked(items)
    if items and all(isinstance(item, tuple | list) for item in items):
        return stacked([dict(enumerate(item)) for item in items])
    if items and all(isinstance(item, np.ndarray) for item in items):
        return dict(enumerate(items))
    held = "nothing" if items == [] else f"a {type(tree).__name__} with no named arrays"
    raise DataError(f"{where} holds {held}. Save a dict of arrays, or a list of such dicts.")


@dataclass(frozen=True, eq=False)
class Conventions:
    """What holds for all the episodes of a source."""

    # The user's options, with the dummy rows that the sample shows.
    options: FlatOptions
    # The source's name for each of ours.
    mapping: Mapping[str, str] = field(default_factory=dict)
    # Whether `options.first_row` was told from the values, so that each episode must bear it out.
    is_guess: bool = False
    # The arrays of the first sound episode.
    names: Sequence[str] = ()
    # The steps of each sampled episode, and whether it ends in a terminal.
    sampled: list[tuple[int, bool]] = field(default_factory=list)
    # The arrays that describe a whole episode, and those that would be too large to keep as such.
    constant: set[str] = field(default_factory=set)
    large: set[str] = field(default_factory=set)
    # The rows of an array and of the observations, where neither varied in the sample.
    unproven: dict[str, tuple[int, int]] = field(default_factory=dict)


class NotPerStepError(OfflinekitError):
    """The array that `message` names fitted the sampled episodes by chance. None is at fault."""


class SeveralEpisodesError(OfflinekitError):
    """What was taken for an episode is several. It is not at fault: the source is read anew.

    Its `message` is the episode's index.
    """


def sample_of(trees: EpisodeTrees, options: FlatOptions) -> dict[int, NamedArrays]:
    """Return a few episodes from all over the source, but for bad ones: the scan reports those."""
    count = len(trees.names)
    indices = np.linspace(0, count - 1, min(count, _SAMPLED_EPISODES)).astype(int)
    sample, unknown = {}, []
    for index in indices.tolist():
        try:
            with reading(trees.where):
                sample[index] = trees.named(index, options)
        except UnknownNamesError as error:
            unknown.append(error)
        except DataError:
            pass
    if unknown and len(unknown) == len(indices) and options.on_error == "stop":
        raise unknown[0]
    return sample


def infer_conventions(
    sample: Mapping[int, NamedArrays], options: FlatOptions, where: str
) -> Conventions:
    """Return what some episodes, by their indices, show of all."""
    episodes = []
    for index, named in sample.items():
        with suppress(DataError), reading(where):
            _settle_episode(named, index, options)
            episodes.append(named)
    if not episodes:
        return Conventions(options)

    mapping = _usual_mapping(episodes)
    replace(episodes[0], where=where, mapping=mapping).report(options.map)
    for named in episodes:
        # The episodes are known, so no array is taken for their ids.
        check_unnamed(named.fields, mapping | {"episode_ids": ""}, named.steps, where)
    parts = [(named, np.array([named.steps])) for named in episodes]
    settled = rows.infer_dummy_rows(parts, options, where)
    is_guess = settled.first_row != options.first_row
    conventions = Conventions(settled, mapping, is_guess, list(episodes[0].fields))
    sound = [named for named in episodes if _is_sound(named)]
    for named in sound:
        is_terminal = named.steps - 1 in named.flagged_rows("terminals")
        conventions.sampled.append((named.steps, is_terminal))
    _sort_extras(sound, conventions, where)
    return conventions


def _usual_mapping(episodes: list[NamedArrays]) -> dict[str, str]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for named in episodes:
        for ours, theirs in named.mapping.items():
            counts[ours][theirs] += 1
    return {ours: names.most_common(1)[0][0] for ours, names in counts.items()}


def _sort_extras(episodes: list[NamedArrays], conventions: Conventions, where: str) -> None:
    """Note which of the arrays that have none of our names describe a whole episode."""
    holders: dict[str, list[NamedArrays]] = defaultdict(list)
    for named in episodes:
        for name in named.fields:
            if paths.root_of(name) not in STEP_ROOTS:
                holders[name].append(named)

    for name, having in holders.items():
        own_rows, observed_rows, misfits = set(), set(), 0
        for named in having:
            values = named.fields[name]
            own_rows.add(len(values))
            observed_rows.add(len(named.observations))
            misfits += len(values) - named.steps not in (0, 1)
            if len(values) * values.row_bytes > _LARGEST_COLUMN_BYTES:
                conventions.large.add(name)
        ignores_length = len(own_rows) == 1 and len(observed_rows) > 1
        if not ignores_length and 2 * misfits < len(episodes):
            if len(own_rows) == 1:
                conventions.unproven[name] = own_rows.pop(), observed_rows.pop()
        elif having[0].fields[name].kind == "image" and not ignores_length:
            _require_dropped(name, having[0], conventions.options, where)
        else:
            conventions.constant.add(name)


def _require_dropped(name: str, named: NamedArrays, options: FlatOptions, where: str) -> None:
    """A camera that has a rate of its own must not vanish."""
    path = name if paths.root_of(name) == "infos" else f"infos/{name}"
    if options.wants(path):
        raise DataError(
            "{where}: {name} has {frames:,} frames for {steps:,} steps. Save a frame for each "
            "step, or leave it out with {drop}.",
            where=where,
            name=name,
            frames=len(named.fields[name]),
            steps=named.steps,
            drop=Setting("drop", path),
        )


def _is_sound(named: NamedArrays) -> bool:
    return named.steps > 0 and len(named.observations) - named.steps in (0, 1)


def _settle_episode(named: NamedArrays, index: int, options: FlatOptions) -> None:
    """Settle an episode's axes, padding, order and flags, unless it turns out to be several."""
    if options.axes == "steps,envs":
        envs.drop_env_axis(named)
    _drop_padding(named, options)
    if not options.axes:
        order.reverse_if_newest_first(named)
    if order.marks_several(named):
        raise SeveralEpisodesError(str(index))
    envs.refuse_env_axis(named)
    lengths = np.array([named.steps])
    order.check_step_numbers(named, lengths)
    steps.settle_flags(named, lengths, options)


def _drop_padding(named: NamedArrays, options: FlatOptions) -> None:
    """Believe one episode's own length, or its mask of real steps."""
    for name in EPISODE_LENGTHS:
        stated = named.singles.get(name, named.fields.get(name))
        if stated is None or stated.shape not in ((), (1,), (named.steps,)):
            continue
        values, padded = np.asarray(stated), named.steps
        if values.dtype.kind not in "biuf" or not 0 < values.sum() < padded:
            continue
        count = int(values.sum())
        if values.size > 1 and not (values[:count] == 1).all():
            continue
        rest = named.observations[count + 1 :]
        if name in options.map or (rest == rest[-1:]).all():
            named.take(views.Runs(np.array([0]), np.array([count])), padded)
            named.take(views.Runs(np.array([0]), np.array([count + 1])), padded + 1)


class ConventionalEpisodes(Episodes):
    """Trees as the episodes that `assemble` takes, each read by the source's conventions."""

    def __init__(self, trees: EpisodeTrees, conventions: Conventions) -> None:
        super().__init__(trees.where, trees.names)
        self.trees, self.conventions = trees, conventions

    def place(self, index: int) -> str:
        return self.trees.place(index)

    def files(self, index: int) -> Iterable[Path]:
        return self.trees.files(index)

    def open(self, index: int) -> ArrayEpisode:
        conventions, options = self.conventions, self.conventions.options
        named = self._named(index)
        _settle_episode(named, index, options)
        _require_conventional(named, conventions)
        for name in conventions.constant & conventions.large:
            named.fields.pop(name, None)
        if "rewards" in named.singles:  # It is the episode's total.
            named.singles["attrs/rewards"] = named.singles.pop("rewards")

        count = named.steps - steps.has_rows_to_drop(named, options)
        found = steps.steps_of(named, np.array([named.steps]), options, conventions.constant)
        arrays = found.fields
        if "episode_terminals" in arrays:
            theirs = named.their_name("episode_terminals")
            arrays[f"infos/{theirs}"] = arrays.pop("episode_terminals")
        if count - 1 in found.without_next:
            for path in paths.under(arrays, "next_observations"):
                del arrays[path]
        return ArrayEpisode(arrays, found.others, count)

    def at_break(self, index: int) -> None:
        raise SeveralEpisodesError(str(index))

    def _named(self, index: int) -> NamedArrays:
        try:
            return self.trees.named(index, self.conventions.options)
        except UnknownNamesError:
            usual = self.conventions.mapping.get("observations")
            if not usual:
                raise
            # Other names for this one alone would lose all the rest.
            raise DataError(f"{self.place(index)} has no {usual}, as the others have.") from None


def _require_conventional(named: NamedArrays, conventions: Conventions) -> None:
    """Refuse an episode that cannot be read as the others are."""
    for ours, theirs in named.mapping.items():
        usual = conventions.mapping.get(ours, theirs)
        if ours != "infos" and theirs.lower() != usual.lower():
            raise DataError(
                f"{named.where} would take its {ours} from {theirs}, and other episodes from "
                f"{usual}. " + Reading("all have one array for it", map={ours: "NAME"}).advice
            )
    observed_rows = len(named.observations)
    for name, (own_rows, sampled_rows) in conventions.unproven.items():
        if name in conventions.constant or observed_rows == sampled_rows:
            continue
        if len(named.fields.get(name, ())) == own_rows and _is_sound(named):
            raise NotPerStepError(name)
    if conventions.is_guess and not rows.starts_with_zeros(named):
        fact = "does not start with a placeholder action and reward, as other episodes do."
        advice = rows.ALL_STEPS.advice + " " + rows.PLACEHOLDERS.advice
        raise DataError(f"{named.where} {fact} " + advice)
    if observed_rows == 1 and steps.has_rows_to_drop(named, conventions.options):
        raise DataError(f"{named.where} has no steps: its one row is only an observation.")


def reviewed(dataset: Dataset, episodes: ConventionalEpisodes) -> Dataset:
    """Settle what only all the episodes together can show, and say where the extra arrays went."""
    conventions = episodes.conventions
    # With `has_next`, the episodes came from a dataset, and are right.
    if "has_next" not in conventions.names:
        _check_cuts(dataset, episodes)
        dataset = _with_time_limit(dataset, conventions)

    where, constant = dataset.name, conventions.constant
    left_out = sorted(constant & conventions.large)
    if left_out:
        fact = f"{where}: left out {listing(left_out)}: too large, with no row per step."
        warn("left-out-extra", fact)
    known = (*FLAT_ROOTS, "metadata", "has_next")
    extras = [name for name in conventions.names if paths.root_of(name) not in known]
    moved = [name for name in extras if name not in constant]
    if moved:
        log.info(f"{where}: kept {listing(moved)} under infos.")
    columns = sorted(constant - conventions.large)
    if columns:
        log.info(f"{where}: kept {listing(columns)} as episode columns, having no row per step.")
    return dataset


def _check_cuts(dataset: Dataset, episodes: ConventionalEpisodes) -> None:
    options = episodes.conventions.options
    terminals = views.true_rows(dataset["terminals"])
    is_each_one_step = dataset.steps == dataset.episodes > max(_SAMPLED_EPISODES, len(terminals))
    if is_each_one_step and episodes.trees.may_be_steps and not options.axes:
        raise DoubtError(
            dataset.name,
            "every episode has one step",
            Reading("these are the steps of one environment", axes="steps,envs"),
            Reading("they are episodes", axes="episodes,steps"),
        )

    run_ends = terminals[~among(terminals + 1, terminals)]
    inner = run_ends[~among(run_ends, dataset.last_rows)]
    if not len(inner) or options.boundaries == "timeouts":
        return
    if "next_observations" in map(paths.root_of, episodes.conventions.names):
        return  # The scan found that each is the row after.
    move = move_after(dataset.fields, inner, union(inner, dataset.last_rows))
    if move is Move.JUMPS:
        first = dataset.episode_of(inner[:1])[0]
        raise SeveralEpisodesError(str(dataset.columns["source_episode"][first]))
    # With T+1 observations, the source itself counts each as one episode.
    is_stated = episodes.trees.are_stated or dataset.has_final().all()
    if move is not Move.CONTINUES and not is_stated:
        readings = [
            Reading("each ends an episode", boundaries="flags"),
            Reading("the episodes go on after them", boundaries="timeouts"),
        ]
        if episodes.trees.may_be_steps and np.ptp(dataset.lengths) == 0:
            readings.append(
                Reading("each item is a step of several environments", axes="steps,envs")
            )
        fact = f"it has {counted(len(inner), 'terminal')} inside episodes"
        raise DoubtError(dataset.name, fact, *readings)


def _with_time_limit(dataset: Dataset, conventions: Conventions) -> Dataset:
    """Make timeouts of the terminals that a clock set."""
    mapping, options = conventions.mapping, conventions.options
    if "terminals" not in mapping or "timeouts" in mapping or "terminals" in options.map:
        return dataset
    is_terminal = dataset["terminals"].take(dataset.last_rows)
    lengths, ends = dataset.lengths, is_terminal
    if options.limit and options.limit < len(conventions.sampled):
        lengths, ends = (np.array(each) for each in zip(*conventions.sampled, strict=True))
    limit = flags.time_limit(lengths, ends, mapping["terminals"], dataset.name)
    if limit is None:
        return dataset
    timeouts = dataset.last_rows[is_terminal & (dataset.lengths == limit)]
    return dataset.with_variables(
        {
            "terminals": Variable(views.filled(dataset["terminals"], timeouts, False)),
            "timeouts": Variable(views.filled(dataset["timeouts"], timeouts, True)),
        }
    )
