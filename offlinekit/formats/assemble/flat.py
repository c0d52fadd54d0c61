"""Makes a dataset of per-step arrays that have our names, with the episodes end to end."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from offlinekit.base.messages import DataError, log
from offlinekit.base.types import TEXT, IndexArray
from offlinekit.dataset import take as subsets
from offlinekit.dataset.dataset import Dataset, End, Final, Input, origin_columns, variables_of
from offlinekit.dataset.manifest import Manifest, Source
from offlinekit.fields import paths, spaces, views
from offlinekit.fields.dtypes import as_flags, promoted
from offlinekit.fields.field import Field
from offlinekit.formats.arrays.aliases import ALIASES, END_FLAGS, NOT_DONE
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble.boundaries import (
    BoundaryHints,
    FlatSteps,
    Recordings,
    choose_rule,
    find_boundaries,
)
from offlinekit.formats.assemble.breaks import NO_ROWS, among, compare, union


def flat_dataset(
    arrays: Mapping[str, Field],
    *,
    name: str,
    source: Source,
    options: FlatOptions,
    inputs: tuple[Input, ...],
    hints: BoundaryHints,
    recordings: Recordings,
    without_next: IndexArray,
    terminals_name: str,
) -> Dataset:
    """Find the episodes in `arrays`, whose paths are under `FLAT_ROOTS`, and apply the options.

    `without_next` are the rows whose stored next observation is only a stand-in.
    """
    steps = _flat_steps(arrays, name, options, recordings, without_next, terminals_name)
    rule = choose_rule(steps, options, hints)
    flagged = steps.flagged(rule.name)
    if options.limit and options.limit < len(flagged) and not options.qlearning:
        # Other cuts only add episodes, so the first ones lie within these rows.
        steps = steps.first(int(flagged[options.limit - 1]) + 1)
    comparison = compare(steps.fields, union(flagged, steps.dead_ends))
    last_rows, end = find_boundaries(steps, rule, comparison.breaks, options, hints)
    _warn_of_unused_ends(steps.fields, last_rows, name)

    chosen = options.choose(arrays, name)
    fields = {path: steps.fields[path] for path in chosen if paths.root_of(path) in paths.ROOTS}
    if paths.under(fields, "rewards"):
        fields["rewards"] = _rewards(fields, name)
    truncated = ~among(last_rows, steps.terminals) | among(last_rows, steps.flagged("timeouts"))
    fields["terminals"] = views.flags_at(steps.terminals, steps.count)
    fields["timeouts"] = views.flags_at(last_rows[truncated], steps.count)

    finals = {}
    known = ~among(last_rows, without_next)
    for path, stored in comparison.successors.items():
        if f"next_{path}" in chosen and known.any():
            dtype = np.result_type(fields[path].dtype, stored.dtype)
            fields[path] = promoted(fields[path], dtype, f"{name}: {path}")
            values = promoted(comparison.at(path, last_rows), dtype, f"{name}: next_{path}")
            if len(unknown := np.flatnonzero(~known)):
                last_values = views.take(fields[path], last_rows[unknown])
                values = views.Patched(values, unknown, last_values)
            finals[path] = Final(values, known)

    lengths = np.diff(last_rows, prepend=-1)
    columns = origin_columns(end)
    details = {**source.details, "boundaries": rule.name}
    if steps.has_successors:
        details["largest_next_difference"] = comparison.tolerated
        # At a cut by the step limit, the next observations show that there was no reset.
        columns["initial"][1:] = end[:-1] != End.STEP_LIMIT
    columns["initial"] &= ~among(last_rows - lengths + 1, recordings.mid_episode)
    if options.qlearning:
        details[subsets.COUNTS_EMPTY_EPISODES] = True
    step_limit = options.max_episode_steps or source.step_limit
    manifest = Manifest((replace(source, details=details, step_limit=step_limit),))
    dataset = Dataset(name, variables_of(fields, finals), lengths, columns, manifest, inputs=inputs)
    return _as_qlearning(dataset, last_rows[truncated]) if options.qlearning else dataset


def _flat_steps(
    arrays: Mapping[str, Field],
    name: str,
    options: FlatOptions,
    recordings: Recordings,
    without_next: IndexArray,
    terminals_name: str,
) -> FlatSteps:
    count = _common_length(arrays, name)
    fields = dict(arrays)
    for path in paths.under(arrays, "next_observations"):
        if options.qlearning:  # D4RL's function ignores them.
            del fields[path]
        else:
            _require_twin(arrays, path, name)
    terminals, timeouts, episode_terminals = (_flag_rows(arrays, flag, name) for flag in END_FLAGS)
    return FlatSteps(
        name,
        count,
        fields,
        NO_ROWS if terminals is None else terminals,
        timeouts,
        episode_terminals,
        union(recordings.last_rows(count), without_next),
        recordings.is_vector_env,
        terminals_name,
    )


def _common_length(arrays: Mapping[str, Field], name: str) -> int:
    first = paths.under(arrays, "observations")[0]
    steps = len(arrays[first])
    for path, field in arrays.items():
        if len(field) == steps:
            continue
        fix = "Every per-step array needs one row per step: save the file again."
        if {len(arrays[name]) for name in ("actions", "rewards") if name in arrays} == {steps - 1}:
            fix = (
                "If a vector environment gave them, use --autoreset next-step where the row after "
                "each flag only resets, or --autoreset same-step where it is a step."
            )
        raise DataError(f"{name}: {path} has {len(field):,} rows but {first} has {steps:,}. {fix}")
    if steps == 0:
        raise DataError(f"{name}: the file has no steps. Record or download it again.")
    return steps


def _require_twin(arrays: Mapping[str, Field], path: str, name: str) -> None:
    """Next observations must be like their observations."""
    stored, twin = arrays[path], arrays.get(observed := path.removeprefix("next_"))
    if twin is None or (twin.shape, twin.dtype == TEXT) != (stored.shape, stored.dtype == TEXT):
        raise DataError(
            f"{name}: {path}, of shape {stored.shape}, has no {observed} of that shape and "
            "type. Ignore the next observations with --map next_observations="
        )


def _flag_rows(arrays: Mapping[str, Field], flag: str, name: str) -> IndexArray | None:
    if not paths.under(arrays, flag):
        return None
    if flag not in arrays:
        raise DataError(f"{name}: {flag} is a group, not an array of flags. Name them with --map.")
    return views.true_rows(views.Mapped(partial(as_flags, where=f"{name}: {flag}"), arrays[flag]))


def _warn_of_unused_ends(arrays: Mapping[str, Field], last_rows: IndexArray, name: str) -> None:
    """Done flags beside terminals and timeouts are only infos, but may know of more ends."""
    for path in paths.under(arrays, "infos"):
        theirs, flags = path.removeprefix("infos/"), arrays[path]
        is_inverted = theirs.lower() in NOT_DONE
        if not (is_inverted or theirs.lower() in ALIASES["episode_terminals"]):
            continue
        if flags.row_shape not in ((), (1,)) or flags.dtype == TEXT:
            continue
        # A name this short may as well be a distance.
        if theirs.lower() == "d" and not all(np.isin(b, (0, 1)).all() for b in flags.blocks()):
            continue
        rows = views.true_rows(views.Mapped(np.logical_not, flags) if is_inverted else flags)
        if len(inner := rows[~among(rows, last_rows)]):
            state, fix = "set", f"use --map episode_terminals={theirs}"
            if is_inverted:
                state, fix = "0", "save its inverse as episode_terminals."
            log.warning(
                f"{name}: {theirs} is {state} inside an episode, first at row {inner[0]:,}. "
                f"If it ends episodes, {fix}"
            )


def _rewards(fields: Mapping[str, Field], name: str) -> Field:
    rewards = fields.get("rewards")
    if rewards is None or rewards.row_shape not in ((), (1,)) or rewards.dtype == TEXT:
        raise DataError(
            f"{name}: rewards must be one number per step, and this is not. "
            "Name the right array with --map rewards=NAME, or leave them out with --drop rewards."
        )
    return views.reshape_rows(rewards, ())


def _as_qlearning(dataset: Dataset, timeouts: IndexArray) -> Dataset:
    """Keep the rows that `d4rl.qlearning_dataset` keeps, each with the row that follows it."""
    fields = dict(dataset.fields)
    for path, field in dataset.fields.items():
        # The cast below would hide that integer actions are choices, so their space says it.
        if paths.root_of(path) == "actions" and field.kind == "integer":
            space = field.description.space or spaces.of_choices(field.blocks())
            field = views.described(field, space=space)
        is_cast = paths.root_of(path) in ("observations", "actions", "rewards")
        if is_cast and field.is_numeric and field.kind != "image":
            fields[path] = views.cast(field, np.float32)
    loses_last_row = among(dataset.last_rows, timeouts)
    loses_last_row[-1] = True
    stops = dataset.offsets[1:] - loses_last_row
    kept = stops > dataset.first_rows
    if not kept.any():
        raise DataError(
            f"{dataset.name}: --qlearning drops each timeout row and the last row, "
            "which leaves no steps. Convert without it."
        )
    pieces = subsets.take(dataset.with_rows(fields), dataset.first_rows[kept], stops[kept])
    # After a terminal, the following row is another episode's: a stand-in, not a final value.
    following = views.Runs.of_rows(stops[kept])
    finals = {
        path: Final(views.take(fields[path], following), loses_last_row[kept])
        for path in (*dataset.paths("observations"), *dataset.paths("actions"))
    }
    columns = {**pieces.columns, "end": dataset.columns["end"][kept]}
    return replace(
        pieces,
        variables=variables_of(pieces.fields, finals),
        columns=columns,
        manifest=dataset.manifest,
    )
