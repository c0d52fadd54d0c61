"""`normalize`: (x - offset) / scale, recorded so that evaluation can do the same."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offlinekit.core import paths
from offlinekit.core.absorbing import refuse_if_absorbed
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, listing, require_choice
from offlinekit.core.feedback import log
from offlinekit.core.options import Options, indices, parse_indices
from offlinekit.core.transforms import Affine, affines, from_normalization
from offlinekit.core.types import FloatArray
from offlinekit.stages.toolkit.fields import (
    mapped_monotonic,
    matching_changeable,
    warn_if_stale,
    with_transforms,
)
from offlinekit.statistics import per_column, per_episode
from offlinekit.statistics.scaling import METHODS, offset_and_scale
from offlinekit.statistics.stored import StoredStatistics

_DEFAULT = {"observations": "standard"}


@dataclass(frozen=True, kw_only=True)
class Normalize(Options):
    """Compute `(x - offset) / scale` on fields and their final values.

    `field` maps a field, group or glob to a method; a later entry wins. The figures are the
    dataset's own, unless `stats` gives a statistics file or its content.
    """

    field: Mapping[str, str] = dataclasses.field(default_factory=dict)
    stats: Any = None
    eps: float = 0.0
    leave: Mapping[str, str] = dataclasses.field(default_factory=dict)
    clip: float | None = None
    inverse: bool = False

    def check(self) -> None:
        for pattern, method in self.field.items():
            require_choice(f"--field {pattern}", method or "standard", (*METHODS, "none"))
        for columns in self.leave.values():
            parse_indices(columns, "--leave")
        self.require_at_least(0, "eps")
        if self.clip is not None and self.clip <= 0:
            raise UsageError("--clip must be above 0: results are clipped to between -C and C.")
        if self.inverse and self.stats is None and self.given().keys() & {"eps", "leave", "clip"}:
            raise UsageError("--inverse undoes what the file records, and takes only --field.")

    def __call__(self, dataset: Dataset) -> Dataset:
        refuse_if_absorbed(dataset, "undo its normalization" if self.inverse else "normalize it")
        stored = self.stats
        if stored is not None and not isinstance(stored, StoredStatistics):
            stored = StoredStatistics.of(stored)
        result = (
            dataset if stored is None else replace(dataset, inputs=dataset.inputs + stored.inputs)
        )
        if self.inverse and stored is None:
            result = self._undo_recorded(result)
        else:
            methods = self._methods(dataset)
            for pattern in self.leave:
                paths.matching(methods, pattern, f"{dataset.name}: --leave")
            for path, method in methods.items():
                affine = self._affine(dataset, path, method, stored)
                result = _undo(result, affine) if self.inverse else _apply(result, affine)
        warn_if_stale(dataset, result)
        options = {**self.given(), "stats": stored and stored.digest}
        return result.recording("normalize", **options)

    def _methods(self, dataset: Dataset) -> dict[str, str]:
        methods = {}
        for pattern, method in (self.field or _DEFAULT).items():
            for path in matching_changeable(dataset, pattern):
                kind, is_named = dataset[path].kind, bool(self.field) and path == pattern
                if kind in ("float", "integer") or (is_named and kind != "text"):
                    methods[path] = method or "standard"
        methods = {path: method for path, method in methods.items() if method != "none"}
        if not methods:
            raise DataError(
                f"{dataset.name}: {listing(self.field or _DEFAULT)} holds nothing to normalize. "
                "Text never is, and an image or bool field only if --field names it exactly."
            )
        return methods

    def _affine(
        self, dataset: Dataset, path: str, method: str, stored: StoredStatistics | None
    ) -> Affine:
        offset, scale = offset_and_scale(method, _figures(dataset, path, method, stored), self.eps)
        shape = dataset[path].row_shape
        left = np.zeros(shape[-1:], bool)
        for pattern, columns in self.leave.items():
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
        if self.clip is not None:
            bound = np.where(left, np.inf, self.clip) if left.any() else np.array(self.clip)
            clip = -bound, bound
        return Affine(path, method, offset, scale, self.eps if method == "standard" else 0.0, clip)

    def _undo_recorded(self, dataset: Dataset) -> Dataset:
        """Undo each field's transforms back to its first normalization; all, if it has none."""
        recorded = affines(dataset.manifest)
        named = [p for f in self.field for p in paths.matching(dataset.fields, f, dataset.name)]
        chosen = named or [affine.field for affine in recorded if not affine.is_edit]
        undone = {path: affines(dataset.manifest, path) for path in chosen}
        undone = {
            path: from_normalization(steps) or steps for path, steps in undone.items() if steps
        }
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
