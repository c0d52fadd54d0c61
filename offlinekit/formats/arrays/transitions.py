"""Reads arrays in which the episodes lie end to end."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from offlinekit.core import limits, paths, views
from offlinekit.core.dataset import Dataset, Final, Input
from offlinekit.core.errors import DataError, listing
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.manifest import Source
from offlinekit.core.types import Array, IndexArray
from offlinekit.formats.arrays import naming, placeholders
from offlinekit.formats.flat import aliases
from offlinekit.formats.flat.assembly import FLAT_ROOTS, flat_dataset
from offlinekit.formats.flat.boundaries import union
from offlinekit.formats.flat.options import FlatOptions
from offlinekit.formats.flat.renaming import sort_arrays
from offlinekit.formats.probe import Probe


def read_transitions(
    tree: Mapping[Any, Any], probe: Probe[FlatOptions], source: Source, inputs: tuple[Input, ...]
) -> Dataset:
    where, options = probe.name, probe.options
    named = naming.name_arrays(tree, options, where)
    named.report(where, options)
    fields = named.fields
    stated = None if "episode_terminals" in options.map else _stated_lengths(named, where)
    naming.settle_flags(named, stated, options.map, where)
    lengths = _flagged_lengths(named, where) if stated is None else stated
    if placeholders.are_present([placeholders.signs_of(named, lengths, options.map)], named, where):
        placeholders.drop(named, lengths)
        stated = lengths = lengths - 1
    if stated is not None:
        fields["episode_terminals"] = views.flags_at(stated.cumsum()[stated > 0] - 1, named.steps)
    last_values = _split_last_rows(named, lengths)

    shapes = {name: array.shape for name, array in named.arrays.items()}
    per_step, others = sort_arrays(shapes, {}, where)
    for name in per_step.keys() & named.singles.keys():
        raise DataError(f"{where}: {name} is a single value, where one per step belongs.")
    if moved := [name for path, name in per_step.items() if path != name]:
        log.info(f"{where}: kept {listing(moved)} under infos.")
    dataset = flat_dataset(
        {path: fields[name] for path, name in per_step.items()},
        name=where,
        source=source,
        options=options,
        inputs=inputs,
    )

    values = {path: _loaded(named, name, where) for path, name in others.items()}
    count = dataset.episodes  # With `--limit`, only the first ones.
    if not np.array_equal(dataset.lengths, lengths[:count]):
        return replace(dataset, metadata=values)
    finals = {
        path: Final(views.first_rows(last_values[name], count), np.ones(count, bool))
        for path, name in per_step.items()
        if name in last_values and path in dataset
    }
    columns = dict(
        naming.as_column(path, values.pop(path)[:count])
        for path, name in others.items()
        if stated is not None and path == name and shapes[name][:1] == (len(lengths),)
    )
    return replace(
        dataset,
        finals={**finals, **dataset.finals},
        columns={**dataset.columns, **columns},
        metadata=values,
    )


def _loaded(named: naming.Named, name: str, where: str) -> Array:
    if name in named.singles:
        return named.singles[name]
    if len(field := named.fields[name]) * field.row_bytes > limits.MAX_LOADED_BYTES:
        raise DataError(
            f"{where}: {name} is over 1 GiB, and does not have a row per step, so it would have to "
            "be held in memory. Remove it from the file."
        )
    return np.asarray(field)


def _stated_lengths(named: naming.Named, where: str) -> IndexArray | None:
    """Return the lengths of the episodes, where an array other than the flags gives them."""
    steps, fields = named.steps, named.fields
    for name in ("indices", *aliases.EPISODE_MARKS):
        if name not in fields or fields[name].row_shape not in ((), (1,)):
            continue
        stops = _stops(name, np.asarray(fields[name]).ravel(), named, where)
        if stops is not None and stops[-1] == steps and (np.diff(stops, prepend=0) > 0).all():
            log.info(f"{where}: {name} says where the episodes end.")
            if name not in aliases.EPISODE_IDS and name != "is_first":
                del fields[name]
            return np.diff(stops, prepend=0).astype(np.int64)
        if name != "indices":
            log.warning(f"{where}: ignored {name}, which does not fit the {steps:,} steps.")
    return None


def _stops(name: str, values: Array, named: naming.Named, where: str) -> Array | None:
    """Return the row after each episode's last, by what an array of this name holds."""
    steps = named.steps
    if name in aliases.EPISODE_IDS:
        changes = np.flatnonzero(values[1:] != values[:-1]) + 1
        if len(values) == steps and 2 * len(np.unique(values)) <= len(changes):
            log.warning(
                f"{where}: {name} keeps coming back to earlier episodes, and each run of rows is "
                "read as one. If the rows of several environments alternate, sort them by it."
            )
        return np.append(changes, steps) if len(values) == steps else None
    if values.dtype.kind not in "biuf":
        return None
    if name == "indices":
        # The imitation library's split points. So common a name needs its T+1 observations too.
        return np.append(values, steps) if named.observed == steps + len(values) + 1 else None
    if len(values) == 0:
        return None
    if name in aliases.EPISODE_LENGTHS:
        return values.cumsum()
    if len(values) == steps and np.isin(values, (0, 1)).all():
        rows = np.flatnonzero(values) + (name in aliases.EPISODE_ENDS)
        return union(rows[rows > 0], np.array([steps]))
    return values if name in aliases.EPISODE_ENDS else np.append(values[values > 0], steps)


def _flagged_lengths(named: naming.Named, where: str) -> IndexArray:
    steps = named.steps
    rows = [
        views.true_rows(naming.flags_of(named.fields[flag], f"{where}: {flag}"))
        for flag in (*paths.FLAGS, "episode_terminals")
        if flag in named.fields and len(named.fields[flag]) == steps
    ]
    return np.diff(union(*rows, np.array([steps - 1])), prepend=-1)


def _split_last_rows(named: naming.Named, lengths: IndexArray) -> dict[str, Field]:
    """Give a row per step to each array that has T+1 rows per episode.

    Observations gain next observations by it. Of the other arrays, this returns the last rows.
    """
    fields, last_values = named.fields, {}
    starts = views.offsets_of(lengths + 1)
    for name, field in list(fields.items()):
        root = paths.root_of(name)
        may_be_longer = root in ("observations", "infos") or root not in (*FLAT_ROOTS, "metadata")
        if not (may_be_longer and len(lengths) and len(field) == starts[-1]):
            continue
        fields[name] = views.take(field, views.Runs(starts[:-1], lengths))
        if root == "observations":
            following = views.take(field, views.Runs(starts[:-1] + 1, lengths))
            fields.setdefault(f"next_{name}", following)
        else:
            last_values[name] = views.take(field, starts[1:] - 1)
    return last_values
