"""Makes a dataset of flat arrays: episodes end to end, with only flags to tell them apart."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from offlinekit.core import paths, subsets, views
from offlinekit.core.dataset import Dataset, End, Final, Input, origin_columns
from offlinekit.core.dtypes import as_flags, promoted
from offlinekit.core.errors import DataError, listing
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.manifest import Manifest, Source
from offlinekit.core.types import TEXT, Array, IndexArray
from offlinekit.formats.flat import breaks
from offlinekit.formats.flat.aliases import ALIASES, NOT_DONE
from offlinekit.formats.flat.boundaries import (
    NO_ROWS,
    Evidence,
    Known,
    among,
    choose_rule,
    find_boundaries,
    flagged_by,
    union,
)
from offlinekit.formats.flat.options import FlatOptions

# Names that `flat_dataset` knows at the top level. Any other array belongs under `infos`.
FLAT_ROOTS = (
    *(root for root in paths.ROOTS if root != "absorbing"),
    "next_observations",
    "episode_terminals",
)


def flat_dataset(
    arrays: Mapping[str, Field],
    *,
    name: str,
    source: Source,
    options: FlatOptions,
    inputs: tuple[Input, ...] = (),
    metadata: Mapping[str, Array] | None = None,
    known: Known | None = None,
) -> Dataset:
    """Find the episodes in `arrays`, whose paths are under `FLAT_ROOTS`, and apply the options."""
    steps = _common_length(arrays, name)
    observations = {path: arrays[path] for path in paths.under(arrays, "observations")}
    following: Mapping[str, Field] = {} if options.qlearning else _following(arrays, name)
    terminals, timeouts, episode_terminals = (
        _flag_rows(arrays, flag, name) for flag in (*paths.FLAGS, "episode_terminals")
    )
    terminals, known = NO_ROWS if terminals is None else terminals, known or Known()
    evidence = Evidence(
        name, steps, observations, terminals, timeouts, episode_terminals, following
    )
    rule = choose_rule(evidence, options, known)
    flagged = flagged_by(evidence, rule.name)
    if options.limit and options.limit < len(flagged) and not options.qlearning:
        # Other cuts only add episodes, so the first ones lie within these rows.
        evidence = evidence.until(steps := int(flagged[options.limit - 1]) + 1)
        arrays = {path: views.first_rows(field, steps) for path, field in arrays.items()}
        terminals, timeouts, following = evidence.terminals, evidence.timeouts, evidence.following
    comparison = breaks.compare(
        evidence.observations, following, union(flagged, np.array([steps - 1]))
    )
    boundaries = find_boundaries(evidence, rule, comparison.breaks, options, known)
    last_rows = boundaries.last_rows

    _warn_of_unused_ends(arrays, last_rows, name)

    chosen = options.choose(arrays, name)
    fields = {path: arrays[path] for path in chosen if paths.root_of(path) in paths.ROOTS}
    if paths.under(fields, "rewards"):
        fields["rewards"] = _rewards(fields, name)
    truncated = ~among(last_rows, terminals)
    if timeouts is not None:
        truncated |= among(last_rows, timeouts)
    fields["terminals"] = views.flags_at(terminals, steps)
    fields["timeouts"] = views.flags_at(last_rows[truncated], steps)

    finals = {}
    for path in (path for path in following if f"next_{path}" in chosen):
        dtype = np.result_type(fields[path].dtype, following[path].dtype)
        fields[path] = promoted(fields[path], dtype, f"{name}: {path}")
        values = promoted(comparison.at(path, last_rows), dtype, f"{name}: next_{path}")
        finals[path] = Final(values, np.ones(len(last_rows), bool))

    columns = origin_columns(boundaries.end)
    details = {**source.details, "boundaries": rule.name}
    if following:
        details["largest_next_difference"] = comparison.tolerated
        # A cut at the step limit, where the next observations show no reset.
        columns["initial"][1:] = boundaries.end[:-1] != End.STEP_LIMIT
    step_limit = options.max_episode_steps or source.step_limit
    manifest = Manifest((replace(source, details=details, step_limit=step_limit),))
    lengths = np.diff(last_rows, prepend=-1)
    dataset = Dataset(
        name, fields, lengths, columns, manifest, finals, metadata=metadata or {}, inputs=inputs
    )
    return _as_qlearning(dataset, last_rows[truncated]) if options.qlearning else dataset


def _common_length(arrays: Mapping[str, Field], name: str) -> int:
    observations = paths.under(arrays, "observations")
    if not observations:
        raise DataError(
            f"{name}: there are no observations among {listing(arrays)}. "
            "Name them with --map observations=NAME."
        )
    steps = len(arrays[observations[0]])
    for path, field in arrays.items():
        if len(field) != steps:
            raise DataError(
                f"{name}: {path} has {len(field):,} rows but {observations[0]} has {steps:,}. "
                "Every per-step array needs one row per step: save the file again."
            )
    if steps == 0:
        raise DataError(f"{name}: the file has no steps. Record or download it again.")
    return steps


def _following(arrays: Mapping[str, Field], name: str) -> dict[str, Field]:
    """Return the stored next observations, by the path of their observations."""
    following = {
        p.removeprefix("next_"): arrays[p] for p in paths.under(arrays, "next_observations")
    }
    for path, field in following.items():
        twin = arrays.get(path)
        if (
            twin is None
            or twin.shape != field.shape
            or (twin.dtype == TEXT) != (field.dtype == TEXT)
        ):
            raise DataError(
                f"{name}: next_{path}, of shape {field.shape}, has no {path} of that shape and "
                "type. Ignore the next observations with --map next_observations="
            )
    return following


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
        if theirs.lower() == "d" and not all(
            np.isin(flags.read(*span), (0, 1)).all() for span in flags.spans()
        ):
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
    fields = {
        path: views.cast(field, np.float32)
        if paths.root_of(path) in ("observations", "actions", "rewards")
        and field.kind not in ("text", "image")
        else field
        for path, field in dataset.fields.items()
    }
    dropped = among(dataset.last_rows, timeouts)
    dropped[-1] = True
    stops = dataset.offsets[1:] - dropped
    kept = stops > dataset.first_rows
    if not kept.any():
        raise DataError(
            f"{dataset.name}: --qlearning drops each timeout row and the last row, "
            "which leaves no steps. Convert without it."
        )
    pieces = subsets.take_pieces(
        replace(dataset, fields=fields), dataset.first_rows[kept], stops[kept]
    )
    following = views.Runs.of_rows(stops[kept])
    return replace(
        pieces,
        finals={
            path: Final(views.take(fields[path], following), dropped[kept])
            for path in dataset.paths("observations")
        },
        columns={**pieces.columns, "end": dataset.columns["end"][kept]},
    )
