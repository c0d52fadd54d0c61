"""Reads a flat source: one whose episodes lie end to end, in arrays with a row per step.

The rows are first put in the order in which they happened, and rid of those that are no steps.
Then `assembly` finds the episodes in them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, listing, log
from offlinekit.base.types import Array, IndexArray
from offlinekit.dataset.columns import column_path
from offlinekit.dataset.dataset import Dataset, Final, Input, variables_of
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import common_dtype, promoted
from offlinekit.fields.field import Field
from offlinekit.formats.arrays import names as naming
from offlinekit.formats.arrays import order as buffers
from offlinekit.formats.arrays import order as marks
from offlinekit.formats.arrays import rows as end_rows
from offlinekit.formats.arrays import rows as vector_envs
from offlinekit.formats.arrays.aliases import END_FLAGS, FLAT_ROOTS
from offlinekit.formats.arrays.names import NamedArrays
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble.boundaries import BoundaryHints, Recordings
from offlinekit.formats.assemble.breaks import NO_ROWS, union
from offlinekit.formats.assemble.flat import flat_dataset
from offlinekit.formats.format import InapplicableOptionError, Probe
from offlinekit.storage.hdf5.fields import cached_field_of, field_of
from offlinekit.storage.hdf5.tree import Leaf
from offlinekit.storage.media.pictures import recognised
from offlinekit.storage.numpy.trees import Arrays

# In what `load` returns, a terminal whose next observation is the following row ends nothing.
_AS_LOADED = BoundaryHints(
    "timeouts", continuous=True, reason="has_next and next_observations show the other ends"
)


def array_of(leaf: Leaf, *, cached: bool = False) -> Field | Array:
    """Return an HDF5 array as a field, or as a single value if it has no rows.

    One that is not numbers, text or pictures comes as an empty array of a type that is refused.
    """
    if (frames := recognised(leaf, leaf.where)) is not None:
        return frames
    if not leaf.is_plain:
        return np.empty(0, "V1")
    return (cached_field_of if cached else field_of)(leaf) if leaf.shape else leaf.load()


def read_flat_hdf5(
    probe: Probe[FlatOptions], source: Source, hints: BoundaryHints | None = None
) -> Dataset:
    """Read an HDF5 file that is laid out as D4RL's are."""
    root = probe.require_hdf5()
    arrays: Arrays = {f"metadata/attrs/{paths.escape(k)}": v for k, v in root.attrs().items()}
    # D4RL's `virtual/` holds slices of the arrays that are read anyway.
    leaves, faults = root.leaves(skip=lambda path: path == "virtual"), {}
    for path, leaf in leaves.items():
        # Finding boundaries, statistics and final values each pass over these.
        is_read_again = paths.root_of(path) in ("observations", "actions", "rewards")
        if (array := array_of(leaf, cached=is_read_again)).dtype.kind == "V":
            faults[path] = f"it is of type {leaf.stored_dtype}"
        else:
            arrays[path] = array
    named = naming.name_flattened(arrays, faults, probe.options, probe.name)
    source = replace(source, size=root.file.size)
    return read_steps(named, source, probe.options, (root.file,), hints=hints)


def read_steps(
    named: NamedArrays,
    source: Source,
    options: FlatOptions,
    inputs: tuple[Input, ...] = (),
    *,
    hints: BoundaryHints | None = None,
    lengths: IndexArray | None = None,
    rings: Sequence[buffers.Ring] = (),
    ends: IndexArray = NO_ROWS,
) -> Dataset:
    """Make a dataset of flat arrays.

    Args:
        named: The arrays. They are changed in place.
        source: What the manifest is to say of them.
        options: The reading options.
        inputs: The files that they are read from.
        hints: What is known of their boundaries.
        lengths: The rows of each episode, if the caller knows them.
        rings: Which rows hold data, if they are a library's buffer.
        ends: Rows that end an episode whatever the flags say, such as the last of each file.
    """
    if options.axes == "episodes,steps":
        fact = f"{named.where}: --axes episodes,steps does not apply to arrays with a row per step."
        raise InapplicableOptionError(fact, "axes")
    named.report(options.map)
    recordings = buffers.unwind(named, options, rings)
    if len(ends):
        recordings = Recordings(ends[ends < named.steps - 1])
    return _read(named, recordings, source, options, inputs, hints or BoundaryHints(), lengths)


def read_recordings(
    parts: Sequence[NamedArrays],
    name: str,
    source: Source,
    options: FlatOptions,
    inputs: tuple[Input, ...],
) -> Dataset:
    """Read flat arrays that come in several parts, such as a file for each rollout."""
    replace(parts[0], where=name).report(options.map)
    is_automatic = options.autoreset or options.axes == "steps,envs"
    for part in parts:
        buffers.unwind(part, options)
        naming.spread_episode_flags(part)
        if is_automatic:
            vector_envs.split_final_row(part)
    named = _end_to_end(parts, name)
    ends = views.offsets_of([part.steps for part in parts])[1:-1] - 1
    if is_automatic and named.under("next_observations"):
        ends = NO_ROWS  # Rollouts often go on in the next part. A break shows where they do not.
    ends_in_flag = any(flag.take(ends).any() for flag in named.under(*paths.FLAGS).values())
    if options.autoreset == "next-step" and ends_in_flag:
        raise DataError(
            f"{name}: a part of it ends in a flag, and only next observations could show whether "
            "the next part begins with the reset. Join the parts into one set of arrays."
        )
    if options.boundaries == "flags" and marks.marks_among(named.fields, {}):
        options = replace(options, boundaries="auto")  # So that the marks count too.
    return _read(named, Recordings(ends), source, options, inputs, BoundaryHints(), None)


def _end_to_end(parts: Sequence[NamedArrays], name: str) -> NamedArrays:
    whole = NamedArrays(name, parts[0].mapping, singles=parts[0].singles)
    for path in dict.fromkeys(path for part in parts for path in part.fields):
        fields = [part.fields[path] for part in parts if path in part.fields]
        dtype = common_dtype(field.dtype for field in fields)
        is_alike = len({field.row_shape for field in fields}) == 1
        if len(fields) == len(parts) and is_alike and dtype is not None:
            pieces = [promoted(field, dtype, f"{name}: {path}") for field in fields]
            whole.fields[path] = views.concatenate(pieces)
        elif paths.root_of(path) in set(FLAT_ROOTS) - {"infos"}:
            raise DataError(
                f"{name}: not every part has {path}, in the same shape. Convert them one by one."
            )
        else:
            log.warning(f"{name}: left out {path}: not every part has it, in the same shape.")
    return whole


def _read(
    named: NamedArrays,
    recordings: Recordings,
    source: Source,
    options: FlatOptions,
    inputs: tuple[Input, ...],
    hints: BoundaryHints,
    stated: IndexArray | None,
) -> Dataset:
    """`stated` are the episodes' lengths, where something other than the flags gives them."""
    if options.axes == "steps,envs":
        recordings = vector_envs.separate_envs(named, recordings)
    else:
        vector_envs.refuse_env_axis(named)
    if options.axes is None and not options.qlearning:
        vector_envs.point_out_axis_of_one(named)
        if stated is None:
            recordings = marks.sort_rows(named, recordings)
    stated = _settle_flags(named, recordings, options, stated)
    where, fields = named.where, named.fields
    if "has_next" in fields and named.under("next_observations"):
        has_ends = "episode_terminals" in fields
        hints = replace(hints, continuous=True) if has_ends else _AS_LOADED

    if options.autoreset == "next-step":
        recordings, stated = vector_envs.undo_next_step(named, recordings), None
    elif options.autoreset == "same-step":
        vector_envs.undo_same_step(named, recordings)
    lengths = _flagged_lengths(named, recordings, options) if stated is None else stated
    options = end_rows.settle_options([(named, lengths)], options, where)
    if options.has_dummy_rows and len(named.observations) == named.steps:
        end_rows.drop_dummy_rows(named, lengths, options)
        recordings = recordings.without(lengths.cumsum() - 1)
        stated = lengths = lengths - 1
        _end_episodes_at(named, lengths)
    last_values = _split_final_rows(named, lengths)
    without_next = NO_ROWS
    if len(fields.get("has_next", ())) == named.steps > 0:
        without_next = views.true_rows(views.Mapped(np.logical_not, named.flags("has_next")))
        del fields["has_next"]

    shapes = {name: array.shape for name, array in (fields | named.singles).items()}
    per_step, others = naming.sort_arrays(shapes, len(named.observations))
    if singles := sorted(per_step.keys() & named.singles.keys()):
        raise DataError(f"{where}: {singles[0]} is a single value, where one per step belongs.")
    if moved := [name for path, name in per_step.items() if path != name]:
        log.info(f"{where}: kept {listing(moved)} under infos.")
    dataset = flat_dataset(
        {path: fields[name] for path, name in per_step.items()},
        name=where,
        source=source,
        options=options,
        inputs=inputs,
        hints=hints,
        recordings=recordings,
        without_next=without_next,
        terminals_name=named.mapping.get("terminals", "terminals"),
    )

    metadata = _loaded(named, others)
    count = dataset.episodes  # With `--limit`, only the first ones.
    if not np.array_equal(dataset.lengths, lengths[:count]):
        # The episodes were cut further, so values that are given per episode fit them no more.
        return replace(dataset, metadata=metadata)
    finals = {
        path: Final(views.first_rows(last_values[name], count), np.ones(count, bool))
        for path, name in per_step.items()
        if name in last_values and path in dataset
    }
    columns = dict(
        column_path(path, metadata.pop(path)[:count])
        for path, name in others.items()
        if stated is not None and path == name and shapes[name][:1] == (len(lengths),)
    )
    return replace(
        dataset,
        variables=variables_of(dataset.fields, {**finals, **dataset.finals}),
        columns={**dataset.columns, **columns},
        metadata=metadata,
    )


def _settle_flags(
    named: NamedArrays, recordings: Recordings, options: FlatOptions, stated: IndexArray | None
) -> IndexArray | None:
    """Give the flags our meaning. Return the episodes' lengths, if they are stated."""
    if stated is not None and stated.sum() != named.steps:
        raise DataError(
            f"{named.where}: the lengths add up to {stated.sum():,}, but there are "
            f"{named.steps:,} steps."
        )
    if stated is None and "episode_terminals" not in options.map:
        stated = marks.stated_lengths(named, options.map, recordings.ends)
    naming.spread_episode_flags(named, stated)
    naming.settle_terminals(named, options.map)
    if stated is not None:
        _end_episodes_at(named, stated)
    return stated


def _end_episodes_at(named: NamedArrays, lengths: IndexArray) -> None:
    last_rows = lengths.cumsum()[lengths > 0] - 1
    named.fields["episode_terminals"] = views.flags_at(last_rows, int(lengths.sum()))


def _flagged_lengths(
    named: NamedArrays, recordings: Recordings, options: FlatOptions
) -> IndexArray:
    """Return the lengths that the episodes have if every flag ends one."""
    flagged = named.flagged_rows(*END_FLAGS)
    if options.last_row == "final":  # The last step and the final row may both be flagged.
        flagged = flagged[np.diff(flagged, append=named.steps + 1) > 1]
    return np.diff(union(flagged, recordings.last_rows(named.steps)), prepend=-1)


def _split_final_rows(named: NamedArrays, lengths: IndexArray) -> Mapping[str, Field]:
    """Give a row per step to each array that has T+1 rows for each episode of T steps.

    Observations gain next observations by it. Of the other arrays, this returns the final rows.
    """
    fields, last_values = named.fields, {}
    if any(len(field) != named.steps for field in named.under("actions", "rewards").values()):
        return {}  # They are refused, and the message must give the rows as they are.
    starts = views.offsets_of(lengths + 1)
    for name, field in list(fields.items()):
        root = paths.root_of(name)
        may_be_longer = root in ("observations", "infos") or root not in (*FLAT_ROOTS, "metadata")
        if not (may_be_longer and named.steps and len(field) == starts[-1]):
            continue
        fields[name] = views.take(field, views.Runs(starts[:-1], lengths))
        if root == "observations":
            following = views.take(field, views.Runs(starts[:-1] + 1, lengths))
            fields.setdefault(f"next_{name}", following)
        else:
            last_values[name] = views.take(field, starts[1:] - 1)
    return last_values


def _loaded(named: NamedArrays, names: Mapping[str, str]) -> dict[str, Array]:
    """Read the arrays that have no row per step. `names` has the name of each by its path."""
    everything = named.fields | named.singles
    arrays = {path: everything[name] for path, name in names.items()}
    sizes = {p: len(a) * a.row_bytes for p, a in arrays.items() if isinstance(a, Field)}
    if sum(sizes.values()) > limits.MAX_LOADED_BYTES:
        raise DataError(
            f"{named.where}: the arrays with no row per step are over 1 GiB in all, and would have "
            f"to be held in memory. Remove the largest, {max(sizes, key=sizes.__getitem__)}."
        )
    return {path: np.asarray(array) for path, array in arrays.items()}
