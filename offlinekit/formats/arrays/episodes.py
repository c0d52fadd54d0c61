"""Reads a source that keeps each episode apart, as a tree of its own.

One episode alone cannot tell some things: whether a `goal` of 3 numbers beside 3 steps is a field,
or whether a first action of zero is a placeholder. So a few episodes settle the conventions of the
source, and every episode is then read by those.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, OfflinekitError, counted, listing, log
from offlinekit.dataset.dataset import Dataset, Input
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.formats.arrays import aliases, axes
from offlinekit.formats.arrays import names as naming
from offlinekit.formats.arrays import order as marks
from offlinekit.formats.arrays import rows as end_rows
from offlinekit.formats.arrays import rows as vector_envs
from offlinekit.formats.arrays.advice import UnknownNamesError
from offlinekit.formats.arrays.aliases import FLAT_ROOTS
from offlinekit.formats.arrays.flat import read_recordings
from offlinekit.formats.arrays.names import NamedArrays
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble import ArrayEpisode, Episodes, assemble
from offlinekit.formats.assemble.breaks import leads_to
from offlinekit.storage.inputs import InputFile, reading
from offlinekit.storage.numpy.trees import flatten, items_of, stacked, unwrapped

_SAMPLED_EPISODES = 4
_COMPARED_ROWS = 4096
_LARGEST_COLUMN_BYTES = 64 << 10
_CUT_ADVICE = "To cut it at its flags, use --boundaries flags"
_OR_ENVS = "; if each part is only one step of a vector environment, --axes steps,envs"


class _NotPerStepError(OfflinekitError):
    """The arrays named in `args` fitted the sampled episodes by chance. No episode is at fault."""


class _SeveralEpisodesError(OfflinekitError):
    """What was taken for an episode is several. To skip it as a bad episode would lose data."""


@dataclass(frozen=True, eq=False)
class _Conventions:
    """What holds for all the episodes of a source."""

    options: FlatOptions
    # The source's name for each of ours.
    mapping: Mapping[str, str]
    # Whether `options.first_row` was told from the values, so that each episode must bear it out.
    is_guess: bool = False
    # The arrays that describe a whole episode, and those that would be too large to keep as such.
    constant: set[str] = field(default_factory=set)
    large: set[str] = field(default_factory=set)
    # The rows of an array and of the observations, where neither varied in the sample.
    unproven: dict[str, tuple[int, int]] = field(default_factory=dict)


class EpisodeTrees(Episodes):
    """Episodes that are each a tree, under any names. A subclass need only implement `tree`.

    Args:
        where: How messages refer to the source.
        names: The name of each episode's file or group.
        shared: What the source holds beside its episodes. It becomes metadata.
    """

    # Set by `read_episodes`.
    conventions: _Conventions

    def __init__(
        self, where: str, names: Sequence[str], shared: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(where, names)
        self.shared = shared or {}

    @abstractmethod
    def tree(self, index: int) -> Any:
        """Return an episode as a dict of arrays, or as a list of steps."""

    def named(self, index: int, options: FlatOptions) -> NamedArrays:
        where = self.place(index)
        tree = as_dict(self.tree(index), where)
        if (key := axes.steps_member(tree, options.map)) is not None:
            tree = {name: value for name, value in tree.items() if name != key} | stacked(tree[key])
        return naming.name_arrays(tree, options, where, self.where)

    def open(self, index: int) -> ArrayEpisode:
        conventions = self.conventions
        try:
            named = _as_one_episode(self.named(index, conventions.options), conventions.options)
        except UnknownNamesError:
            if not (usual := conventions.mapping.get("observations")):
                raise
            # Other names for this one alone would lose all the rest.
            raise DataError(f"{self.place(index)} has no {usual}, as the others have.") from None
        _hold_to(conventions, named)
        fields, singles, steps = named.fields, named.singles, named.steps
        if "rewards" in singles:
            singles["attrs/rewards"] = singles.pop("rewards")
        if "episode_terminals" in fields:
            fields[f"infos/{named.mapping['episode_terminals']}"] = fields.pop("episode_terminals")
        if "has_next" in fields and not fields.pop("has_next")[-1:].all():
            for path in named.under("next_observations"):
                del fields[path]

        is_field = {name: name not in conventions.constant for name in fields}
        shapes = {name: (steps,) if is_field.get(name) else () for name in fields | singles}
        per_step, others = naming.sort_arrays(shapes, steps)
        arrays = fields | singles
        return ArrayEpisode(
            {path: arrays[name] for path, name in per_step.items()},
            {path: arrays[name] for path, name in others.items()},
            steps,
        )


def as_dict(tree: Any, where: str) -> Mapping[Any, Any]:
    """Return a dict of fields. The fields of a list of tuples are named 0, 1, 2 and so on."""
    tree = unwrapped(tree)
    if isinstance(tree, Mapping):
        return tree
    rows = items_of(tree)
    if rows and all(isinstance(row, Mapping) for row in rows):
        return stacked(rows)
    if rows and all(isinstance(row, tuple | list) for row in rows):
        return stacked([dict(enumerate(row)) for row in rows])
    if rows and all(isinstance(row, np.ndarray) for row in rows):
        return dict(enumerate(rows))
    held = "nothing" if rows == [] else f"a {type(tree).__name__} with no named arrays"
    raise DataError(f"{where} holds {held}. Save a dict of arrays, or a list of such dicts.")


def read_episodes(
    episodes: EpisodeTrees, source: Source, options: FlatOptions, inputs: tuple[Input, ...] = ()
) -> Dataset:
    """Make a dataset of episodes. With `--boundaries flags` or the like, each may be several."""
    where = episodes.where
    # Lengths that `--map` named have been used to find the episodes.
    given = {o: t for o, t in options.map.items() if o not in aliases.EPISODE_LENGTHS}
    options = replace(options, map=given)
    sample = _sample(episodes, options)
    has_envs = options.axes == "steps,envs" and any(vector_envs.count_envs(n) > 1 for n in sample)
    if has_envs or options.autoreset or options.boundaries == "flags":
        dataset = _read_as_recordings(episodes, source, options, inputs)
    else:
        options.refuse_boundaries(where, "arrays that keep each episode apart")
        try:
            dataset = _assemble(episodes, sample, source, options, inputs)
        except _SeveralEpisodesError as error:
            raise DataError(error.message) from None
    shared, faults = flatten(episodes.shared, where)
    for name, fault in faults.items():
        log.warning(f"{where}: left out {name}: {fault}.")
    metadata = {name: np.asarray(array) for name, array in shared.items()}
    return replace(dataset, metadata={**dataset.metadata, **metadata})


def _sample(episodes: EpisodeTrees, options: FlatOptions) -> list[NamedArrays]:
    """Return a few episodes from all over the source, but for bad ones: the scan reports those."""
    count, sample, unknown = len(episodes.names), [], []
    indices = np.unique(np.linspace(0, count - 1, min(count, _SAMPLED_EPISODES)).astype(int))
    for index in indices.tolist():
        try:
            with reading(episodes.where):
                sample.append(episodes.named(index, options))
        except UnknownNamesError as error:
            unknown.append(error)
        except DataError:
            pass
    if len(unknown) == len(indices) > 0 and options.on_error == "stop":
        raise unknown[0]
    return sample


def _read_as_recordings(
    episodes: EpisodeTrees, source: Source, options: FlatOptions, inputs: tuple[Input, ...]
) -> Dataset:
    parts, skipped = [], []
    files: list[InputFile] = []
    for index, name in enumerate(episodes.names):
        try:
            with reading(episodes.place(index)):
                files += map(InputFile, episodes.files(index))
                parts.append(episodes.named(index, options))
        except DataError as error:
            if options.on_error == "stop":
                raise
            reason = error.message.removeprefix(episodes.place(index)).lstrip(":, ")
            skipped.append({"episode": name, "reason": reason})
    if not parts:
        raise DataError(f"{episodes.where}: none of its parts can be read. Check the path.")
    size = source.size + sum(file.size for file in files)
    source = replace(source, size=size, skipped=tuple(skipped))
    return read_recordings(parts, episodes.where, source, options, (*inputs, *files))


def _assemble(
    episodes: EpisodeTrees,
    sample: list[NamedArrays],
    source: Source,
    options: FlatOptions,
    inputs: tuple[Input, ...],
) -> Dataset:
    where, sound = episodes.where, []
    for named in sample:
        with suppress(DataError), reading(where):
            sound.append(_as_one_episode(named, options))
            _require_no_break(named, options)
    conventions = episodes.conventions = _conventions_of(sound, options, where)
    dataset = None
    while dataset is None:
        try:
            dataset = assemble(episodes, source, options, inputs)
        except _NotPerStepError as found:
            conventions.constant.update(found.args)

    constant, large = conventions.constant, conventions.large
    if left_out := sorted(constant & large):
        log.warning(f"{where}: left out {listing(left_out)}: too large, with no row per step.")
    names = [*sound[0].fields] if sound else []
    known = (*FLAT_ROOTS, "metadata", "has_next")
    if moved := [n for n in names if paths.root_of(n) not in known and n not in constant]:
        log.info(f"{where}: kept {listing(moved)} under infos.")
    if kept := sorted(constant - large):
        log.info(f"{where}: kept {listing(kept)} as episode columns, having no row per step.")
    if "has_next" not in names:  # With it, the episodes came from a dataset, and are right.
        _warn_if_miscut(dataset, options)
    return dataset


def _warn_if_miscut(dataset: Dataset, options: FlatOptions) -> None:
    terminals = views.true_rows(dataset["terminals"])
    run_ends = np.setdiff1d(terminals, terminals - 1, assume_unique=True)
    if len(inner := np.setdiff1d(run_ends, dataset.last_rows)):
        is_even = np.ptp(dataset.lengths) == 0 and dataset.episodes > 1
        log.warning(
            f"{dataset.name}: {counted(len(inner), 'terminal')} inside episodes. If those end "
            f"episodes too, use --boundaries flags{_OR_ENVS if is_even else ''}."
        )
    elif dataset.steps == dataset.episodes > _SAMPLED_EPISODES and not options.axes:
        log.warning(
            f"{dataset.name}: every episode has one step. Confirm that with --axes "
            "episodes,steps, or if these are the steps of one environment, use --axes steps,envs."
        )


def _as_one_episode(named: NamedArrays, options: FlatOptions) -> NamedArrays:
    """Settle an episode's axes and flags, and refuse it if it turns out to be several."""
    if options.axes == "steps,envs":
        vector_envs.drop_env_axis(named)
    vector_envs.refuse_env_axis(named)
    naming.spread_episode_flags(named, np.array([named.steps]))
    naming.settle_terminals(named, options.map)
    if marks.marks_several(named):
        message = f"{named.where} holds several episodes. {_CUT_ADVICE}{_OR_ENVS}."
        raise (_SeveralEpisodesError if options.on_error == "stop" else DataError)(message)
    return named


def _require_no_break(named: NamedArrays, options: FlatOptions) -> None:
    """Refuse next observations that show resets. The scan would only say to drop them."""
    wanted = {path: field for path, field in named.fields.items() if options.wants(path)}
    if options.on_error == "stop" and paths.under(wanted, "next_observations") and _is_sound(named):
        rows = np.arange(min(named.steps - 1, _COMPARED_ROWS))
        if len(resets := rows[~leads_to(wanted, rows, rows + 1)]) and len(resets) < len(rows):
            raise _SeveralEpisodesError(
                f"{named.where} holds several episodes: its next observation at row {resets[0]:,} "
                f"is not the row after. {_CUT_ADVICE}; if the next observations are what is "
                "wrong, --drop next_observations."
            )


def _conventions_of(sample: list[NamedArrays], options: FlatOptions, where: str) -> _Conventions:
    mapping = {
        ours: Counter(n.mapping[ours] for n in sample if ours in n.mapping).most_common(1)[0][0]
        for ours in dict.fromkeys(ours for named in sample for ours in named.mapping)
    }
    if sample:
        replace(sample[0], where=where, mapping=mapping).report(options.map)
    settled = end_rows.settle_options([(n, np.array([n.steps])) for n in sample], options, where)
    conventions = _Conventions(settled, mapping, is_guess=settled.first_row != options.first_row)

    sound = [n for n in sample if _is_sound(n)]
    ours = set(FLAT_ROOTS) - {"infos"}
    for name in {name for n in sound for name in n.fields if paths.root_of(name) not in ours}:
        having = [(named.fields[name], named) for named in sound if name in named.fields]
        sizes = {(len(values), len(named.observations)) for values, named in having}
        misfits = sum(len(values) - named.steps not in (0, 1) for values, named in having)
        ignores_length = len(sizes) > 1 and len({rows for rows, _ in sizes}) == 1
        if ignores_length or 2 * misfits >= len(sound):
            conventions.constant.add(name)
        elif len(sizes) == 1:
            conventions.unproven[name] = sizes.pop()
        if any(len(values) * values.row_bytes > _LARGEST_COLUMN_BYTES for values, _ in having):
            conventions.large.add(name)
    return conventions


def _is_sound(named: NamedArrays) -> bool:
    return named.steps > 0 and len(named.observations) - named.steps in (0, 1)


def _hold_to(conventions: _Conventions, named: NamedArrays) -> None:
    """Read an episode as the others are read, or refuse it."""
    for ours, theirs in named.mapping.items():
        usual = conventions.mapping.get(ours, theirs)
        if ours != "infos" and theirs.lower() != usual.lower():
            raise DataError(
                f"{named.where} would take its {ours} from {theirs}, and other episodes from "
                f"{usual}. Name an array that all have: --map {ours}=NAME."
            )
    rows = len(named.observations)
    fixed = [
        name
        for name, (sampled, observed) in conventions.unproven.items()
        if name not in conventions.constant
        and rows != observed
        and len(named.fields.get(name, ())) == sampled
    ]
    if fixed and _is_sound(named):
        raise _NotPerStepError(*fixed)
    if conventions.is_guess and not end_rows.starts_with_zeros(named):
        raise DataError(
            f"{named.where} does not start with a placeholder action and reward, as other episodes "
            "do. To read all rows as they are, use --first-row step; to leave out every first "
            "action and reward, --first-row placeholder."
        )
    if conventions.options.has_dummy_rows and rows == named.steps > 0:
        end_rows.drop_dummy_rows(named, np.array([rows]), conventions.options)
        if rows == 1:
            raise DataError(f"{named.where} has no steps: its one row is only an observation.")
    for name in conventions.constant & conventions.large:
        named.fields.pop(name, None)
