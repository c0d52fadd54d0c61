"""`infer_layout`: works out how a tree of home-made arrays is to be read.

The questions come in this order, and each has a module of its own:

    trees, axes   Are the episodes kept apart, or end to end? What are the leading axes?
    names         Which arrays are the observations, actions, rewards and flags?
    buffers       Which slots are filled, and which is the oldest?
    envs, order   In what order did the rows happen? Do marks give the episodes?
    rows          Is an episode's first or last row no step?
    flags         Are the flags right?
    boundaries    Where do episodes that lie end to end stop?
    episodes      What holds for all the episodes that are kept apart?

Each takes what the user or the source states, and then what the data proves. Where several readings
remain, a `DoubtError` holds them. The answers are lazy views, so a `Layout` copies no rows.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, Setting, listing, log, warn
from offlinekit.base.types import TEXT, Array, BoolArray, IndexArray, Json
from offlinekit.dataset.columns import column_path, join_columns
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_text, common_dtype, promoted
from offlinekit.fields.field import Field
from offlinekit.formats.arrays import axes, buffers, envs, episodes, order, rows, steps, trees
from offlinekit.formats.arrays.advice import check_unnamed
from offlinekit.formats.arrays.aliases import (
    END_FLAGS,
    EPISODE_IDS,
    EPISODE_LENGTHS,
    FLAT_ROOTS,
    STEP_ROOTS,
    spelling,
)
from offlinekit.formats.arrays.boundaries import infer_cuts
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.episodes import ConventionalEpisodes, Conventions, EpisodeTrees
from offlinekit.formats.arrays.flags import FlatSteps
from offlinekit.formats.arrays.names import NamedArrays, name_arrays, spread_episode_flags
from offlinekit.formats.arrays.options import BoundaryHints, FlatOptions
from offlinekit.formats.arrays.order import Recordings
from offlinekit.formats.assemble.breaks import NO_ROWS, leads_to, union
from offlinekit.formats.assemble.episodic import skipped_entry
from offlinekit.formats.assemble.flat import Cuts
from offlinekit.formats.format import InapplicableOptionError
from offlinekit.storage.inputs import InputFile, reading
from offlinekit.storage.numpy.trees import flatten

# While parts are read as one, this info says which of them each row came from.
_PART = "%part"
# In what `load` returns, a terminal whose next observation is the following row ends nothing.
_AS_LOADED = BoundaryHints(
    "timeouts", continuous=True, reason="has_next and next_observations show the other ends"
)


@dataclass(frozen=True, eq=False)
class Known:
    """What a format or a caller knows of flat arrays, so that it need not be inferred."""

    # The steps of each episode.
    lengths: IndexArray | None = None
    # Rows that end an episode whatever the flags say, such as the last of each file.
    ends: IndexArray = field(default_factory=lambda: NO_ROWS)
    hints: BoundaryHints = field(default_factory=BoundaryHints)
    # Which rows hold data, if they are a library's buffer.
    rings: Sequence[buffers.Ring] = ()
    # The index of a part that was taken for an episode, and turned out to hold several.
    several_in: int | None = None


@dataclass(frozen=True, eq=False)
class Apart:
    """The layout of episodes that are opened one at a time, all by the same conventions."""

    episodes: ConventionalEpisodes
    metadata: Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class EndToEnd:
    """The layout of episodes that lie end to end.

    Attributes:
        fields: By our paths, with a row per step, in the order in which the steps happened.
        cuts: Their episodes.
        rule: Which flags ended those.
        finals: For each info that had T+1 rows, the last of each episode.
        columns: What has a value for each episode. `missing` says which episodes lack one.
        metadata: All the rest.
        files: Where the arrays came in parts: the files of those, and which parts were `skipped`.
    """

    fields: Mapping[str, Field]
    cuts: Cuts
    rule: str
    finals: Mapping[str, Field]
    columns: Mapping[str, Array]
    metadata: Mapping[str, Array]
    files: tuple[InputFile, ...] = ()
    skipped: tuple[Json, ...] = ()
    missing: Mapping[str, BoolArray] = field(default_factory=dict)


Layout: TypeAlias = Apart | EndToEnd


def infer_layout(tree: Any, options: FlatOptions, where: str, known: Known) -> Layout:
    """Return the layout of nested dicts and lists, of `EpisodeTrees`, or of flat `NamedArrays`."""
    if isinstance(tree, EpisodeTrees):
        return _layout_of_parts(tree, options, known)
    if isinstance(tree, NamedArrays):
        return _layout_of_flat(tree, options, known)

    buffer = buffers.buffer_in(tree, where)
    if buffer is None:
        tree = trees.unboxed(buffers.without_next_group(tree, where), options, where)
        buffer = buffers.buffer_in(tree, where)
    if buffer is not None:
        return _layout_of_buffer(buffer, options, where, known)

    is_open = known.lengths is None and options.axes is None
    if is_open and axes.is_vector_env(tree, options, where):
        options = replace(options, axes="steps,envs")
    else:
        listed = tree if known.lengths is None else {**tree, "episode_lengths": known.lengths}
        parts = trees.episodes_in(listed, options, where)
        if parts is not None:
            return _layout_of_parts(parts, options, known)
    named = name_arrays(episodes.as_dict(tree, where), options, where)
    _check_no_other_episodes(named, options)
    return _layout_of_flat(named, options, known)


def _layout_of_buffer(
    buffer: buffers.Buffer, options: FlatOptions, where: str, known: Known
) -> EndToEnd:
    options = replace(options, axes="steps,envs" if buffer.has_env_axis else "steps")
    named = name_arrays(buffer.arrays, options, where)
    # A library stores true final observations. In a small world, one may equal the next start.
    hints = BoundaryHints(continuous=named.has_successors)
    return _layout_of_flat(named, options, Known(known.lengths, hints=hints, rings=buffer.rings))


def _check_no_other_episodes(named: NamedArrays, options: FlatOptions) -> None:
    """Mapping the observations to `obs_0` or `ep_0/obs` picks one episode, seldom on purpose."""
    theirs = options.map.get("observations", "")
    if options.axes or theirs.isdigit() or not trees.is_numbered(theirs):
        return
    siblings = re.sub(r"\d+", r"\\d+", re.escape(theirs))
    others = [name for name in named.fields if re.fullmatch(siblings, name)]
    actions = options.map.get("actions", "")
    is_level = all(len(named.fields[name]) == len(named.observations) for name in others)
    # `cam_0` beside `cam_1` is one of two cameras, if the actions are not numbered too.
    if not others or (is_level and named.under("actions") and not trees.is_numbered(actions)):
        return
    group, _, inner = theirs.partition("/")
    unnumbered = inner if inner and trees.is_numbered(group) else trees.split_number(theirs)[0]
    raise DoubtError(
        named.where,
        f"{theirs} alone would be the observations, and not {listing(others)}",
        Reading("each is an episode", map={"observations": unnumbered}),
        Reading("only that one is wanted", axes="steps"),
    )


def _layout_of_parts(parts: EpisodeTrees, options: FlatOptions, known: Known) -> Layout:
    """Each part is an episode, a batch of episodes, or a stretch of a longer run."""
    has_several = parts.are_recordings
    if known.several_in is not None:
        unbatched = trees.unbatched(parts, known.several_in, options)
        has_several = unbatched is None
        parts = unbatched or parts
    if parts.has_used_lengths:
        given = {ours: name for ours, name in options.map.items() if ours not in EPISODE_LENGTHS}
        options = replace(options, map=given)
    sample = episodes.sample_of(parts, options)
    if options.axes == "steps,envs" and not parts.has_used_lengths:
        has_several |= any(envs.count_envs(named) > 1 for named in sample.values())
    if has_several or options.resets_itself or options.boundaries == "flags":
        layout = _layout_of_recordings(parts, options)
        return replace(layout, metadata={**layout.metadata, **_shared_values(parts)})

    options.refuse_rings(parts.where, "arrays that keep each episode apart")
    if options.axes == "steps,envs" and parts.has_used_lengths:
        options = replace(options, axes="episodes,steps")  # The axes have been turned round.
    conventions = episodes.infer_conventions(sample, options, parts.where)
    return Apart(ConventionalEpisodes(parts, conventions), _shared_values(parts))


def _shared_values(parts: EpisodeTrees) -> dict[str, Array]:
    arrays, faults = flatten(parts.shared, parts.where)
    for name, fault in faults.items():
        warn("left-out-extra", f"{parts.where}: left out {name}: {fault}.")
    return {name: np.asarray(array) for name, array in arrays.items()}


def _layout_of_recordings(parts: EpisodeTrees, options: FlatOptions) -> EndToEnd:
    """Flat arrays that come in several parts, such as a file for each rollout."""
    sound: dict[str, NamedArrays] = {}
    skipped = []
    files: list[InputFile] = []
    for index, name in enumerate(parts.names):
        try:
            with reading(parts.place(index)):
                files += [InputFile(path) for path in parts.files(index)]
                sound[name] = _recording(parts.named(index, options), len(sound), options)
        except DataError as error:
            if options.on_error == "stop":
                raise
            listed = ConventionalEpisodes(parts, Conventions(options))
            skipped.append(skipped_entry(listed, index, error.message))
    if not sound:
        raise DataError(f"{parts.where}: none of its parts can be read. Check the path.")

    pieces = list(sound.values())
    replace(pieces[0], where=parts.where).report(options.map)
    named = _joined(pieces, parts.where)
    check_unnamed(named.fields, named.mapping, named.steps, named.where)
    recordings = _recordings_of(pieces, named, options)
    is_marked = "episode_terminals" in named.fields or order.marks_among(named.fields, {})
    if options.boundaries == "flags" and is_marked:
        options = replace(options, boundaries="auto")  # So that the marks count too.
    layout = _layout_of_rows(named, recordings, options, Known())
    layout = _with_values_of_parts(layout, sound, parts.where)
    return replace(layout, files=tuple(files), skipped=tuple(skipped))


def _recording(part: NamedArrays, number: int, options: FlatOptions) -> NamedArrays:
    """Settle all that counts from a part's own first row, so that it can be joined to others."""
    buffers.unwind(part, buffers.infer_rings(part, options))
    marks = order.marks_among(part.fields, options.map)
    lengths = None
    if any(len(part.fields[name]) != part.steps for name in marks):
        lengths = order.stated_lengths(part, options, Recordings())
    spread_episode_flags(part, lengths)
    if lengths is not None:
        part.fields["episode_terminals"] = _flags_at_ends(lengths)
    if options.is_vector_env:
        envs.split_final_row(part)
    part.fields[_PART] = views.Constant((part.steps,), number, np.int64)
    return part


def _with_values_of_parts(
    layout: EndToEnd, parts: Mapping[str, NamedArrays], where: str
) -> EndToEnd:
    """Give each episode the name and the single values, such as an instruction, of its part."""
    fields = dict(layout.fields)
    numbers = fields.pop(f"infos/{_PART}").take(layout.cuts.last_rows)
    values = []
    for name, part in parts.items():
        own = {"name": np.array([as_text(name)], TEXT)}
        for key, value in part.singles.items():
            path, column = column_path(key.removeprefix("metadata/"), value[None])
            own[path] = column
        values.append(own)
    columns, missing = join_columns(values, [1] * len(values), where)
    return replace(
        layout,
        fields=fields,
        columns={**{path: each[numbers] for path, each in columns.items()}, **layout.columns},
        missing={path: each[numbers] for path, each in missing.items()},
    )


def _joined(parts: Sequence[NamedArrays], where: str) -> NamedArrays:
    by_name: dict[str, list[Field]] = {}
    for part in parts:
        for name, values in part.fields.items():
            by_name.setdefault(name, []).append(values)

    whole = NamedArrays(where, parts[0].mapping)
    for name, fields in by_name.items():
        dtype = common_dtype(each.dtype for each in fields)
        is_alike = len({each.row_shape for each in fields}) == 1
        if len(fields) == len(parts) and is_alike and dtype is not None:
            pieces = [promoted(each, dtype, f"{where}: {name}") for each in fields]
            whole.fields[name] = views.concatenate(pieces)
        elif paths.root_of(name) in STEP_ROOTS or fields[0].kind == "image":
            raise DataError(
                f"{where}: not every part has {name}, in the same shape. Convert them one by one."
            )
        else:
            warn(
                "left-out-extra",
                f"{where}: left out {name}: not every part has it, in the same shape.",
            )
    return whole


def _recordings_of(
    parts: Sequence[NamedArrays], whole: NamedArrays, options: FlatOptions
) -> Recordings:
    """Return where a part does not go on in the next one."""
    if options.is_vector_env and whole.has_successors:
        return Recordings()  # Rollouts often go on in the next part. A break shows where not.
    ends = np.cumsum([part.steps for part in parts])[:-1] - 1
    if whole.has_successors and len(whole.observations) == whole.steps:
        return Recordings(ends[~leads_to(whole.fields, ends, ends + 1)])
    for name, ids in whole.fields.items():
        if spelling(name) in EPISODE_IDS and ids.shape == (whole.steps,):
            firsts = ids.take(np.append(0, ends + 1))
            # Parts that all start with the same id each count on their own.
            if (firsts != firsts[0]).any():
                ends = ends[ids.take(ends) != firsts[1:]]
            break
    flags = whole.under(*paths.FLAGS).values()
    if options.autoreset == "next-step" and any(flag.take(ends).any() for flag in flags):
        raise DataError(
            f"{whole.where}: a part of it ends in a flag, and only next observations could show "
            "whether the next part begins with the reset. Join the parts into one set of arrays."
        )
    return Recordings(ends)


def _layout_of_flat(named: NamedArrays, options: FlatOptions, known: Known) -> EndToEnd:
    if options.axes == "episodes,steps":
        option = Setting("axes", options.axes)
        fact = f"{named.where}: " + option + " does not apply to arrays with a row per step."
        raise InapplicableOptionError(fact, "axes")
    named.report(options.map)
    check_unnamed(named.fields, named.mapping, named.steps, named.where)
    recordings = buffers.unwind(named, buffers.infer_rings(named, options, known.rings))
    if len(known.ends):
        recordings = Recordings(known.ends[known.ends < named.steps - 1])
    return _layout_of_rows(named, recordings, options, known)


def _layout_of_rows(
    named: NamedArrays, recordings: Recordings, options: FlatOptions, known: Known
) -> EndToEnd:
    """Put filled rows in order, take out those that are no steps, and find the episodes."""
    recordings = _put_in_order(named, recordings, options, known)
    stated = _stated_lengths(named, recordings, options, known)
    steps.settle_flags(named, stated, options)
    if stated is not None:
        named.fields["episode_terminals"] = _flags_at_ends(stated)
        mid_episode = union(recordings.mid_episode, order.after_gaps(named))
        recordings = replace(recordings, mid_episode=mid_episode)
    hints = known.hints
    if known.lengths is not None and not named.has_successors:
        hints = replace(hints, continuous=True)  # The caller has counted the steps.
    if "has_next" in named.fields and named.has_successors:
        has_ends = "episode_terminals" in named.fields
        hints = replace(hints, continuous=True) if has_ends else _AS_LOADED

    if options.autoreset == "next-step":
        recordings, stated = envs.undo_next_step(named, recordings), None
    elif options.autoreset == "same-step":
        envs.undo_same_step(named, recordings)
    row_counts = _flagged_lengths(named, recordings, options) if stated is None else stated
    if not (options.qlearning or options.resets_itself):
        order.check_step_numbers(named, row_counts)
    options = rows.infer_dummy_rows([(named, row_counts)], options, named.where)
    has_dummies = steps.has_rows_to_drop(named, options)
    lengths = row_counts - has_dummies
    found = steps.steps_of(named, row_counts, options, _not_per_step(named, lengths))
    fields = found.fields
    if has_dummies:
        recordings = recordings.without(row_counts.cumsum() - 1)
        fields["episode_terminals"] = _flags_at_ends(lengths)
    finals = _split_final_rows(fields, lengths)
    _report_extras(named, found)

    compared = dict(fields)
    if options.qlearning:  # D4RL's function ignores the next observations.
        ignored = paths.under(fields, "next_observations")
        compared = {path: fields[path] for path in fields if path not in ignored}
    # A source that has a second flag for its ends means what it says by the first.
    terminals_name = named.their_name("terminals")
    if "episode_terminals" in named.mapping and "timeouts" not in compared:
        compared["timeouts"] = views.flags_at(NO_ROWS, int(lengths.sum()))
    flat = FlatSteps.of(compared, named.where, recordings, found.without_next, terminals_name)
    cuts, rule = infer_cuts(flat, options, hints)

    metadata = _loaded(found.others, named.where)
    count = len(cuts.last_rows)  # With `limit`, only the first episodes.
    if options.qlearning or not np.array_equal(cuts.lengths, lengths[:count]):
        # The episodes are cut further, so values that are given per episode fit them no more.
        return EndToEnd(fields, cuts, rule.name, {}, {}, metadata)
    finals = {path: views.first_rows(values, count) for path, values in finals.items()}
    columns = {}
    if stated is not None or has_dummies:
        columns = _take_columns(metadata, named, len(lengths), count)
    return EndToEnd(fields, cuts, rule.name, finals, columns, metadata)


def _put_in_order(
    named: NamedArrays, recordings: Recordings, options: FlatOptions, known: Known
) -> Recordings:
    if options.axes == "steps,envs":
        return envs.separate_envs(named, recordings)
    envs.refuse_env_axis(named)
    if options.axes or options.qlearning:
        return recordings
    envs.point_out_axis_of_one(named)
    return order.sort_rows(named, recordings) if known.lengths is None else recordings


def _stated_lengths(
    named: NamedArrays, recordings: Recordings, options: FlatOptions, known: Known
) -> IndexArray | None:
    """Return the episodes' lengths, where something other than the flags gives them."""
    if known.lengths is not None and known.lengths.sum() != named.steps:
        raise DataError(
            f"{named.where}: the lengths add up to {known.lengths.sum():,}, but there are "
            f"{named.steps:,} steps."
        )
    if known.lengths is not None or "episode_terminals" in options.map:
        return known.lengths
    return order.stated_lengths(named, options, recordings)


def _flags_at_ends(lengths: IndexArray) -> Field:
    last_rows = lengths.cumsum()[lengths > 0] - 1
    return views.flags_at(last_rows, int(lengths.sum()))


def _flagged_lengths(
    named: NamedArrays, recordings: Recordings, options: FlatOptions
) -> IndexArray:
    """Return the lengths that the episodes have if every flag ends one."""
    flagged = named.flagged_rows(*END_FLAGS)
    if options.last_row == "final":  # The last step and the final row may both be flagged.
        flagged = flagged[np.diff(flagged, append=named.steps + 1) > 1]
    return np.diff(union(flagged, recordings.last_rows(named.steps)), prepend=-1)


def _not_per_step(named: NamedArrays, lengths: IndexArray) -> set[str]:
    """Return the arrays of unknown name that have neither T nor T+1 rows for each episode."""
    count = int(lengths.sum())
    names = set()
    for name, values in named.fields.items():
        is_unknown = paths.root_of(name) not in FLAT_ROOTS
        if is_unknown and len(values) not in (count, count + len(lengths)):
            names.add(name)
    return names


def _split_final_rows(fields: dict[str, Field], lengths: IndexArray) -> dict[str, Field]:
    """Give a row per step to each array that has T+1 rows for each episode of T steps.

    Observations gain next observations by it. Of the infos, this returns the final rows.
    """
    count = int(lengths.sum())
    stepped = [*paths.under(fields, "actions"), *paths.under(fields, "rewards")]
    if not count or any(len(fields[path]) != count for path in stepped):
        return {}  # They are refused, and the message must give the rows as they are.
    starts = views.offsets_of(lengths + 1)
    finals = {}
    for path, values in list(fields.items()):
        root = paths.root_of(path)
        if root not in ("observations", "infos") or len(values) != starts[-1]:
            continue
        fields[path] = views.take(values, views.Runs(starts[:-1], lengths))
        if root == "observations":
            following = views.take(values, views.Runs(starts[:-1] + 1, lengths))
            fields.setdefault(f"next_{path}", following)
        else:
            # The first row of each episode is from the reset.
            fields[path] = views.described(fields[path], timing="before")
            finals[path] = views.take(values, starts[1:] - 1)
    return finals


def _report_extras(named: NamedArrays, found: steps.Steps) -> None:
    unknown = [name for name in named.fields if paths.root_of(name) not in (*FLAT_ROOTS, _PART)]
    moved = [name for name in unknown if f"infos/{name}" in found.fields]
    if moved:
        log.info(f"{named.where}: kept {listing(moved)} under infos.")


def _loaded(arrays: Mapping[str, Field | Array], where: str) -> dict[str, Array]:
    """Read the arrays that have no row per step."""
    sizes = {}
    for path, array in arrays.items():
        if isinstance(array, Field):
            sizes[path] = len(array) * array.row_bytes
    if sum(sizes.values()) > limits.MAX_LOADED_BYTES:
        raise DataError(
            f"{where}: the arrays with no row per step are over 1 GiB in all, and would have to "
            f"be held in memory. Remove the largest, {max(sizes, key=sizes.__getitem__)}."
        )
    return {path: np.asarray(array) for path, array in arrays.items()}


def _take_columns(
    metadata: dict[str, Array], named: NamedArrays, episode_count: int, wanted: int
) -> dict[str, Array]:
    """Take what has a value per episode out of the metadata, and return the first `wanted`."""
    columns = {}
    for name in list(metadata):
        # What the source itself keeps under `metadata/` stays there.
        if name in named.fields and metadata[name].shape[:1] == (episode_count,):
            path, values = column_path(name, metadata.pop(name)[:wanted])
            columns[path] = values
    return columns
