"""Makes a dataset of per-step arrays in which the episodes lie end to end."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import TEXT, Array, BoolArray, IndexArray
from offlinekit.dataset.dataset import (
    Dataset,
    Final,
    Input,
    Variable,
    origin_columns,
    variables_of,
)
from offlinekit.dataset.manifest import Manifest, Source
from offlinekit.dataset.take import COUNTS_EMPTY_EPISODES, take
from offlinekit.fields import paths, spaces, views
from offlinekit.fields.dtypes import promoted
from offlinekit.fields.field import Field
from offlinekit.formats.assemble.breaks import Comparison
from offlinekit.formats.format import ReadOptions


@dataclass(frozen=True, eq=False)
class Cuts:
    """Where the episodes of flat arrays end, and how.

    Attributes:
        last_rows: (E,) The last row of each episode. Any rows after the last of these are unread.
        end: (E,) Why each ends there: a value of `End`.
        is_timeout: (E,) Whether its last row is a timeout.
        is_initial: (E,) Whether it starts at a reset.
        has_final: (E,) Whether the next observation in its last row is real, and no stand-in.
        terminals: The rows that lead to a terminal state. They need not end an episode.
        comparison: The stored next observations, which give the final values.
    """

    last_rows: IndexArray
    end: Array
    is_timeout: BoolArray
    is_initial: BoolArray
    has_final: BoolArray
    terminals: IndexArray
    comparison: Comparison

    @property
    def lengths(self) -> IndexArray:
        return np.diff(self.last_rows, prepend=-1)

    @property
    def steps(self) -> int:
        return int(self.last_rows[-1]) + 1


def assemble_flat(
    arrays: Mapping[str, Field],
    cuts: Cuts,
    where: str,
    source: Source,
    options: ReadOptions,
    inputs: tuple[Input, ...] = (),
) -> Dataset:
    """Return arrays with a row per step as a lazy dataset.

    Args:
        arrays: By our paths. The flags are made anew from `cuts`.
        cuts: Their episodes.
        where: How messages refer to them.
        source: What the manifest should say of them.
        options: `keep` and `drop` are applied here.
        inputs: The files that they are read from.
    """
    chosen = options.choose(arrays, where)
    fields = {}
    for path in chosen:
        if paths.root_of(path) in paths.ROOTS:
            fields[path] = views.first_rows(arrays[path], cuts.steps)
    if paths.under(fields, "rewards"):
        fields["rewards"] = _rewards(fields, where)
    fields["terminals"] = views.flags_at(cuts.terminals, cuts.steps)
    fields["timeouts"] = views.flags_at(cuts.last_rows[cuts.is_timeout], cuts.steps)

    variables = variables_of(fields)
    for path in cuts.comparison.successors:
        if f"next_{path}" in chosen and cuts.has_final.any():
            variables[path] = _with_final(fields[path], path, cuts, where)
    if cuts.comparison.successors:
        details = {**source.details, "largest_next_difference": cuts.comparison.tolerated}
        source = replace(source, details=details)
    columns = origin_columns(cuts.end) | {"initial": cuts.is_initial}
    return Dataset(where, variables, cuts.lengths, columns, Manifest((source,)), inputs=inputs)


def _with_final(rows: Field, path: str, cuts: Cuts, where: str) -> Variable:
    """Give observations the next observation at each episode's last row as their final value."""
    stored = cuts.comparison.at(path, cuts.last_rows)
    dtype = np.result_type(rows.dtype, stored.dtype)
    rows = promoted(rows, dtype, f"{where}: {path}")
    values = promoted(stored, dtype, f"{where}: next_{path}")
    unknown = np.flatnonzero(~cuts.has_final)
    if len(unknown):
        values = views.Patched(values, unknown, views.take(rows, cuts.last_rows[unknown]))
    return Variable(rows, Final(values, cuts.has_final))


def _rewards(fields: Mapping[str, Field], where: str) -> Field:
    rewards = fields.get("rewards")
    if rewards is None or rewards.row_shape not in ((), (1,)) or rewards.dtype == TEXT:
        raise DataError(
            "{where}: rewards must be one number per step, and this is not. Name the right array "
            "with {name}, or leave them out with {drop}.",
            where=where,
            name=Setting("map", {"rewards": "NAME"}),
            drop=Setting("drop", "rewards"),
        )
    return views.reshape_rows(rewards, ())


def as_qlearning(dataset: Dataset) -> Dataset:
    """Keep the rows that `d4rl.qlearning_dataset` keeps, each with the row that follows it."""
    fields = {path: _in_float32(path, field) for path, field in dataset.fields.items()}
    loses_last_row = np.array(dataset["timeouts"].take(dataset.last_rows))
    loses_last_row[-1] = True
    stops = dataset.offsets[1:] - loses_last_row
    kept = stops > dataset.first_rows
    if not kept.any():
        raise DataError(
            "{name}: {option} drops each timeout row and the last row, which leaves no steps. "
            "Convert without it.",
            name=dataset.name,
            option=Setting("qlearning"),
        )
    (source,) = dataset.manifest.sources
    source = replace(source, details={**source.details, COUNTS_EMPTY_EPISODES: True})
    manifest = replace(dataset.manifest, sources=(source,))
    whole = replace(dataset.with_rows(fields), manifest=manifest)
    pieces = take(whole, dataset.first_rows[kept], stops[kept])

    # After a terminal, the following row is another episode's: a stand-in, not a final value.
    following = views.Runs.of_rows(stops[kept])
    finals = {
        path: Final(views.take(fields[path], following), loses_last_row[kept])
        for path in (*dataset.paths("observations"), *dataset.paths("actions"))
    }
    return replace(
        pieces,
        variables=variables_of(pieces.fields, finals),
        columns={**pieces.columns, "end": dataset.columns["end"][kept]},
        manifest=manifest,
    )


def _in_float32(path: str, field: Field) -> Field:
    """Cast what `qlearning_dataset` casts, but for pictures."""
    root = paths.root_of(path)
    if root not in ("observations", "actions", "rewards"):
        return field
    if field.kind == "image" or not field.is_numeric:
        return field
    if root == "actions" and field.kind == "integer":
        # The cast would hide that these actions are choices, so their space says it.
        space = field.description.space or spaces.of_choices(field.blocks())
        field = views.described(field, space=space)
    return views.cast(field, np.float32)
