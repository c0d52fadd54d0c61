"""Compute (x - offset) / scale on fields, and record how."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from offlinekit.core import paths
from offlinekit.core.absorbing import refuse_if_absorbed
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, listing
from offlinekit.core.feedback import log
from offlinekit.core.indices import Indices, indices, parse_indices
from offlinekit.core.parameters import Option
from offlinekit.core.transforms import Affine, affines, from_normalization
from offlinekit.core.types import FloatArray, PathLike
from offlinekit.stages.toolkit.fields import (
    mapped_monotonic,
    matching_changeable,
    warn_if_stale,
    with_transforms,
)
from offlinekit.stages.toolkit.stage import stage
from offlinekit.statistics import per_column, per_episode
from offlinekit.statistics.scaling import offset_and_scale
from offlinekit.statistics.stored import StoredStatistics

_DEFAULT = {"observations": "standard"}


Method: TypeAlias = Literal["standard", "min-max", "quantile", "return-range", "none", ""]


def _check(given: Mapping[str, Any]) -> None:
    if given.get("clip", 1) <= 0:
        raise UsageError("--clip must be above 0: results are clipped to between -C and C.")
    if "inverse" in given and "stats" not in given and given.keys() & {"eps", "leave", "clip"}:
        raise UsageError("--inverse undoes what the file records, and takes only --field.")


@stage(check=_check)
def normalize(
    dataset: Dataset,
    /,
    *,
    field: Annotated[Mapping[str, Method], Option("NAME[=METHOD]")] = {},
    stats: Annotated[
        PathLike | Mapping[str, Any] | None, Option("FILE", takes_statistics=True)
    ] = None,
    eps: Annotated[float, Option("E", least=0)] = 0.0,
    leave: Annotated[Mapping[str, Indices], Option("NAME=COLUMNS", check=parse_indices)] = {},
    clip: Annotated[float | None, Option("C")] = None,
    inverse: bool = False,
) -> Dataset:
    """Compute (x - offset) / scale on fields and their final values, and record how.

        standard      offset = mean, scale = std + eps
        min-max       min and max go to -0.999999 and 0.999999
        quantile      q01 and q99 go to -1 and 1
        return-range  offset = 0, scale = (max return - min return) / 1000
        none          exempts a field from an earlier group or glob

    A constant column gets scale 1. A group or glob skips images, bool and text.

    Args:
        dataset: A dataset, a path or an id.
        field: A field, group or glob, and its method; a later one wins. Default:
            observations=standard.
        stats: Use these statistics, not the dataset's own: a file, what `offlinekit.stats`
            returned, or in the shell - for standard input.
        eps: Added to std.
        leave: Leave these columns alone, as in actions=-1.
        clip: Clip the normalized columns to between -C and C.
        inverse: Undo the normalization that the dataset records.

    Examples:
        offlinekit normalize mixed.hdf5 -o normalized.hdf5 --eps 1e-3
        offlinekit normalize demo.hdf5 -o out.hdf5 --stats stats.json --field actions=min-max
    """
    refuse_if_absorbed(dataset, "undo its normalization" if inverse else "normalize it")
    stored = None if stats is None else StoredStatistics.of(stats)
    result = replace(dataset, inputs=dataset.inputs + stored.inputs) if stored else dataset
    if inverse and stored is None:
        result = _undo_recorded(result, field)
    else:
        methods = _methods(dataset, field)
        for pattern in leave:
            paths.matching(methods, pattern, f"{dataset.name}: --leave")
        for path, method in methods.items():
            affine = _affine(dataset, path, method, stored, eps, leave, clip)
            result = _undo(result, affine) if inverse else _apply(result, affine)
    warn_if_stale(dataset, result)
    return result.recording("normalize", stats=stored and stored.digest)


def _methods(dataset: Dataset, field: Mapping[str, str]) -> dict[str, str]:
    methods = {}
    for pattern, method in (field or _DEFAULT).items():
        for path in matching_changeable(dataset, pattern):
            kind, is_named = dataset[path].kind, bool(field) and path == pattern
            if kind in ("float", "integer") or (is_named and kind != "text"):
                methods[path] = method or "standard"
    methods = {path: method for path, method in methods.items() if method != "none"}
    if not methods:
        raise DataError(
            f"{dataset.name}: {listing(field or _DEFAULT)} holds nothing to normalize. "
            "Text never is, and an image or bool field only if --field names it exactly."
        )
    return methods


def _affine(
    dataset: Dataset,
    path: str,
    method: str,
    stored: StoredStatistics | None,
    eps: float,
    leave: Mapping[str, Indices],
    limit: float | None,
) -> Affine:
    offset, scale = offset_and_scale(method, _figures(dataset, path, method, stored), eps)
    shape = dataset[path].row_shape
    left = np.zeros(shape[-1:], bool)
    for pattern, columns in leave.items():
        if paths.matches(path, pattern):
            where = f"{dataset.name}: {path}"
            left.reshape(-1)[indices(columns, "--leave", left.size, "columns", where)] = True
    if left.any():
        offset, scale = np.where(left, 0.0, offset), np.where(left, 1.0, scale)
    if not (np.isfinite(offset).all() and np.isfinite(scale).all()):
        raise DataError(
            f"{stored.name if stored else dataset.name}: a column of {path} has no finite "
            "figures to normalize by. Leave it alone with --leave, or find the cause with "
            "`check`."
        )
    clip = None
    if limit is not None:
        bound = np.where(left, np.inf, limit) if left.any() else np.array(limit)
        clip = -bound, bound
    return Affine(path, method, offset, scale, eps if method == "standard" else 0.0, clip)


def _undo_recorded(dataset: Dataset, field: Mapping[str, str]) -> Dataset:
    """Undo each field's transforms back to its first normalization; all, if it has none."""
    recorded = affines(dataset.manifest)
    named = [p for f in field for p in paths.matching(dataset.fields, f, dataset.name)]
    chosen = named or [affine.field for affine in recorded if not affine.is_edit]
    undone = {path: affines(dataset.manifest, path) for path in chosen}
    undone = {path: from_normalization(steps) or steps for path, steps in undone.items() if steps}
    if not undone:
        raise DataError(
            f"{dataset.name}: it records no normalization to undo. "
            "Give the statistics that were used with --stats."
        )
    for steps in undone.values():
        for affine in reversed(steps):
            dataset = _undo(dataset, affine)
    log.info(f"Undid the normalization of {listing(undone)}.")
    return dataset


def _figures(
    dataset: Dataset, path: str, method: str, stored: StoredStatistics | None
) -> Callable[[str], FloatArray]:
    field = dataset[path]
    if method == "return-range":
        if stored:
            return stored.of_returns
        spread = per_column.spread(per_episode.returns(dataset))
        return lambda name: np.array(spread[name], np.float64)
    if stored:
        return lambda name: stored.figure(path, name, field)
    figures = per_column.figures_of(field, quantiles=method == "quantile")
    per_column.warn_of_bad_values({path: figures}, dataset.name)
    return lambda name: per_column.broadcastable(figures[name], field)


def _apply(dataset: Dataset, affine: Affine) -> Dataset:
    return with_transforms(mapped_monotonic(dataset, affine.field, affine.apply), affine)


def _undo(dataset: Dataset, affine: Affine) -> Dataset:
    path = affine.field
    if affine.clip is not None:
        log.warning(
            f"{dataset.name}: {path} was clipped, and what that cut off does not come back."
        )
    recorded = affines(dataset.manifest, path)
    if recorded and recorded[-1] == affine:
        recorded.pop()
    else:
        recorded.append(Affine(path, "inverse", -affine.offset / affine.scale, 1 / affine.scale))
    return with_transforms(mapped_monotonic(dataset, path, affine.invert), *recorded, without=path)
