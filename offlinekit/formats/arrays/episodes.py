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

from offlinekit.base.messages import DataError, OfflinekitError, counted, listing, log
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths, views
from offlinekit.formats.arrays import axes, envs, order, rows, steps
from offlinekit.formats.arrays.advice import UnknownNamesError
from offlinekit.formats.arrays.aliases import FLAT_ROOTS, STEP_ROOTS
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.names import NamedArrays, name_arrays
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble import ArrayEpisode, Episodes
from offlinekit.formats.assemble.breaks import among, leads_to
from offlinekit.storage.inputs import reading
from offlinekit.storage.numpy.trees import items_of, stacked, unwrapped

_SAMPLED_EPISODES = 4
_COMPARED_ROWS = 4096
_LARGEST_COLUMN_BYTES = 64 << 10
_CUT_AT_FLAGS = Reading("each of its flags ends an episode", boundaries="flags")
_ENV_STEPS = Reading("each part is only one step of a vector environment", axes="steps,envs")


class EpisodeTrees(ABC):
    """Episodes that are each a tree, under any names. A subclass need only implement `tree`.

    Args:
        where: How messages refer to the source.
        names: The name of each episode's file or group.
        shared: What the source holds beside its episodes. It becomes metadata.
    """

    def __init__(
        self, where: str, names: Sequence[str], shared: Mapping[str, Any] | None = None
    ) -> None:
        self.where, self.names, self.shared = where, names, shared or {}

    @abstractmethod
    def tree(self, index: int) -> Any:
        """Return an episode as a dict of arrays, or as a list of steps."""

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
    # The arrays that describe a whole episode, and those that would be too large to keep as such.
    constant: set[str] = field(default_factory=set)
    large: set[str] = field(default_factory=set)
    # The rows of an array and of the observations, where neither varied in the sample.
    unproven: dict[str, tuple[int, int]] = field(default_factory=dict)


class NotPerStepError(OfflinekitError):
    """The array that `message` names fitted the sampled episodes by chance. None is at fault."""


class SeveralEpisodesError(OfflinekitError):
    """What was taken for an episode is several. To skip it as a bad episode would lose data."""


def sample_of(trees: EpisodeTrees, options: FlatOptions) -> list[NamedArrays]:
    """Return a few episodes from all over the source, but for bad ones: the scan reports those."""
    count = len(trees.names)
    indices = np.linspace(0, count - 1, min(count, _SAMPLED_EPISODES)).astype(int)
    sample, unknown = [], []
    for index in indices.tolist():
        try:
            with reading(trees.where):
                sample.append(trees.named(index, options))
        except UnknownNamesError as error:
            unknown.append(error)
        except DataError:
            pass
    if unknown and len(unknown) == len(indices) and options.on_error == "stop":
        raise unknown[0]
    return sample


def infer_conventions(sample: list[NamedArrays], options: FlatOptions, where: str) -> Conventions:
    """Return what some episodes show of all."""
    episodes = []
    for named in sample:
        with suppress(DataError), reading(where):
            _settle_episode(named, options)
            episodes.append(named)
            _require_no_break(named, options)
    if not episodes:
        return Conventions(options)

    mapping = _usual_mapping(episodes)
    replace(episodes[0], where=where, mapping=mapping).report(options.map)
    parts = [(named, np.array([named.steps])) for named in episodes]
    settled = rows.infer_dummy_rows(parts, options, where)
    is_guess = settled.first_row != options.first_row
    conventions = Conventions(settled, mapping, is_guess, list(episodes[0].fields))
    _sort_extras([named for named in episodes if _is_sound(named)], conventions)
    return conventions


def _usual_mapping(episodes: list[NamedArrays]) -> dict[str, str]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for named in episodes:
        for ours, theirs in named.mapping.items():
            counts[ours][theirs] += 1
    return {ours: names.most_common(1)[0][0] for ours, names in counts.items()}


def _sort_extras(episodes: list[NamedArrays], conventions: Conventions) -> None:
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
        if ignores_length or 2 * misfits >= len(episodes):
            conventions.constant.add(name)
        elif len(own_rows) == 1:
            conventions.unproven[name] = own_rows.pop(), observed_rows.pop()


def _is_sound(named: NamedArrays) -> bool:
    return named.steps > 0 and len(named.observations) - named.steps in (0, 1)


def _settle_episode(named: NamedArrays, options: FlatOptions) -> None:
    """Settle an episode's axes and flags, and refuse it if it turns out to be several."""
    if options.axes == "steps,envs":
        envs.drop_env_axis(named)
    envs.refuse_env_axis(named)
    steps.settle_flags(named, np.array([named.steps]), options)
    if order.marks_several(named):
        advice = _CUT_AT_FLAGS.advice + " " + _ENV_STEPS.advice
        kind = SeveralEpisodesError if options.on_error == "stop" else DataError
        raise kind(f"{named.where} holds several episodes. " + advice)


def _require_no_break(named: NamedArrays, options: FlatOptions) -> None:
    """Refuse next observations that show resets. The scan would only say to drop them."""
    wanted = {path: values for path, values in named.fields.items() if options.wants(path)}
    if options.on_error == "skip" or not paths.under(wanted, "next_observations"):
        return
    if not _is_sound(named):
        return
    compared = np.arange(min(named.steps - 1, _COMPARED_ROWS))
    resets = compared[~leads_to(wanted, compared, compared + 1)]
    if 0 < len(resets) < len(compared):
        raise SeveralEpisodesError(
            "{where} holds several episodes: its next observation at row {row:,} is not the row "
            "after. {cut} {drop}",
            where=named.where,
            row=resets[0],
            cut=Reading("that is so", boundaries="flags").advice,
            drop=Reading("the next observations are wrong", drop="next_observations").advice,
        )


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
        _settle_episode(named, options)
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


def review(dataset: Dataset, conventions: Conventions) -> None:
    """Say where the extra arrays went, and check what only all the episodes together can show."""
    where, constant = dataset.name, conventions.constant
    left_out = sorted(constant & conventions.large)
    if left_out:
        log.warning(f"{where}: left out {listing(left_out)}: too large, with no row per step.")
    known = (*FLAT_ROOTS, "metadata", "has_next")
    extras = [name for name in conventions.names if paths.root_of(name) not in known]
    moved = [name for name in extras if name not in constant]
    if moved:
        log.info(f"{where}: kept {listing(moved)} under infos.")
    columns = sorted(constant - conventions.large)
    if columns:
        log.info(f"{where}: kept {listing(columns)} as episode columns, having no row per step.")
    # With `has_next`, the episodes came from a dataset, and are right.
    if "has_next" not in conventions.names:
        _check_cuts(dataset, conventions.options)


def _check_cuts(dataset: Dataset, options: FlatOptions) -> None:
    terminals = views.true_rows(dataset["terminals"])
    run_ends = terminals[~among(terminals + 1, terminals)]
    inner = run_ends[~among(run_ends, dataset.last_rows)]
    if len(inner):
        readings = [_CUT_AT_FLAGS]
        if np.ptp(dataset.lengths) == 0 and dataset.episodes > 1:
            readings.append(_ENV_STEPS)
        fact = f"it has {counted(len(inner), 'terminal')} inside episodes"
        log.warning(DoubtError(dataset.name, fact, *readings).message)
    elif dataset.steps == dataset.episodes > _SAMPLED_EPISODES and not options.axes:
        doubt = DoubtError(
            dataset.name,
            "every episode has one step",
            Reading("these are the steps of one environment", axes="steps,envs"),
            Reading("they are episodes", axes="episodes,steps"),
        )
        log.warning(doubt.message)
