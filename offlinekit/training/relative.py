"""Action chunks as offsets from the state at their window's own step, as openpi has them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from offlinekit.base.messages import DataError, UsageError
from offlinekit.base.types import Array, IndexArray, Json, strict_json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import combine
from offlinekit.edits.affine import from_normalization
from offlinekit.edits.columns import Relative
from offlinekit.edits.edit import Edit, Transform
from offlinekit.fields import paths, views
from offlinekit.measure.chunks import chunk_rows
from offlinekit.measure.columns import figures_of
from offlinekit.measure.files import StoredStatistics
from offlinekit.stages.deltas import relative_step
from offlinekit.stages.padding import padded
from offlinekit.training.access import Cache, for_random_access
from offlinekit.training.selection import Selected, Selection


def relative_steps(dataset: Dataset, relative: Mapping[str, str]) -> list[Relative]:
    """Return the steps that the option `relative` stands for."""
    if not isinstance(relative, Mapping):
        raise UsageError('relative takes a state for each action: {"actions": "observations"}.')
    steps = [relative_step(dataset, key, state, "relative") for key, state in relative.items()]
    for step in steps:
        if not (
            paths.is_under(step.field, "actions") and paths.is_under(step.state, "observations")
        ):
            raise UsageError(
                f"relative subtracts an observation from an action, not {step.state} from "
                f"{step.field}. For changes from step to step, see `edit --delta`."
            )
        for path in step.inputs:
            if from_normalization(dataset.manifest.transforms_of(path)):
                raise DataError(
                    f"{dataset.name}: {path} is normalized, so {step.state} cannot be subtracted "
                    f"from {step.field}. Give the data as it was before, and `normalize=` here."
                )
    return steps


def with_chunk_figures(
    stats: Json,
    dataset: Dataset,
    steps: Sequence[Relative],
    starts: views.Runs,
    offsets: IndexArray,
) -> Json:
    """Return statistics in which the actions' figures are those of all rows of all the chunks."""
    figures, described = dict(stats["fields"]), dict(stats["describes"])
    for path in dict.fromkeys(step.field for step in steps):
        own = [step for step in steps if step.field == path]
        figures[path] = strict_json(figures_of(chunk_rows(dataset, path, starts, offsets, own)))
        described[path] = described[path] | {"relative": _stored(own, path)}
    return stats | {"fields": figures, "describes": described}


def require_same_steps(
    selection: Selection, normalized: Dataset, raw: Dataset, steps: Sequence[Relative] = ()
) -> None:
    """Refuse given figures that are of absolute actions for relative ones, or the reverse."""
    if selection.stats is None:
        return
    stored = StoredStatistics.of(selection.stats)
    for path in (path for path in raw.paths("actions") if _added(raw, normalized, path)):
        theirs = stored.content.get("describes", {}).get(path, {}).get("relative", [])
        if _columns(theirs) != _columns(_stored(steps, path)):
            raise DataError(
                f"{stored.name}: the figures of {path} were taken with another `relative` than "
                "this. Give the `.stats` of windows that have the same."
            )


def _added(raw: Dataset, normalized: Dataset, path: str) -> list[Transform]:
    return normalized.manifest.transforms_of(path)[len(raw.manifest.transforms_of(path)) :]


def _stored(steps: Sequence[Relative], path: str) -> list[Json]:
    return [strict_json(step.to_json()) for step in steps if step.field == path]


def _columns(stored: list[Json]) -> list[object]:
    return [(step["columns"], step["state"], step["state_columns"]) for step in stored]


class RelativeChunks:
    """Subtracts the state from chunks of raw actions, and then normalizes them.

    Args:
        raw: The data before `Windows` normalized it.
        normalized: The data after.
    """

    def __init__(
        self, raw: Dataset, normalized: Dataset, steps: Sequence[Relative], cache: Cache
    ) -> None:
        self._steps = steps
        self._states = for_random_access({step.state: raw[step.state] for step in steps}, cache)
        self._normalizations = {path: _added(raw, normalized, path) for path in normalized.fields}
        actions = {step.field: raw[step.field] for step in steps}
        # What to read: all is normalized but those actions, which can be only once they are chunks.
        self.dataset = normalized.with_rows(actions)

    @property
    def all_steps(self) -> list[Edit]:
        """All that is done to the raw data, in order."""
        return [*self._steps, *(step for each in self._normalizations.values() for step in each)]

    def apply(self, path: str, chunks: Array, rows: IndexArray) -> Array:
        """Return chunks of a field, one for each of the rows, as a batch has them."""
        own = [step for step in self._steps if step.field == path]
        if not own:
            return chunks
        # In float64, since a small difference of large numbers is about to be scaled up.
        values = chunks.astype(np.float64)
        for step in own:
            state = self._states[step.state][rows]
            has_time_axis = chunks.ndim > np.ndim(rows) + 1
            values = step.subtract(
                values, np.expand_dims(state, np.ndim(rows)) if has_time_axis else state
            )
        for normalization in self._normalizations[path]:
            values = normalization.apply(values)
        return values.astype(np.result_type(chunks.dtype, np.float32))


class ChunksBySource:
    """As `RelativeChunks`, where each input has its own columns and its own figures.

    Args:
        starts: The row at which each chunk starts.
        offsets: The steps of a chunk, counted from there. With no axis, it is one action.
    """

    def __init__(
        self,
        selection: Selection,
        selected: Selected,
        relative: Mapping[str, str],
        starts: views.Runs,
        offsets: IndexArray,
    ) -> None:
        raw = selected.own_parts
        self._edges = views.offsets_of([part.steps for part in raw])
        rows = starts.between(0, len(starts))
        normalized, self._parts = [], []
        for part, (low, high) in zip(raw, pairwise(self._edges), strict=True):
            steps = [replace(s, per_step=offsets.ndim == 0) for s in relative_steps(part, relative)]
            own = rows[(low <= rows) & (rows < high)] - low
            # An input whose episodes are too short for any window still needs some figures.
            runs = views.Runs.of_rows(own if len(own) else np.arange(part.steps))
            amend = partial(
                with_chunk_figures, dataset=part, steps=steps, starts=runs, offsets=offsets.ravel()
            )
            recorded = replace(part, manifest=part.manifest.with_edits(*steps))
            normalized.append(selection.by_own_figures(recorded, raw, amend))
            chunks = RelativeChunks(part, normalized[-1], steps, selection.cache or "none")
            self._parts.append(chunks)
        self._actions = {step.field for step in steps}
        own_parts = [each.dataset for each in self._parts]
        alike = padded(own_parts) if selection.pad else own_parts
        self.dataset = combine(alike, per_source=True)

    def apply(self, path: str, chunks: Array, rows: IndexArray) -> Array:
        """Return chunks of a field, one for each of the rows, as a batch has them."""
        if path not in self._actions:
            return chunks
        each = chunks.reshape(np.size(rows), *chunks.shape[np.ndim(rows) :])
        result = each.astype(np.result_type(chunks.dtype, np.float32))
        for number, places, own_rows in views.split_rows(self._edges, np.ravel(rows)):
            part = self._parts[number]
            real = slice(part.dataset[path].shape[1])
            result[places, ..., real] = part.apply(path, each[places, ..., real], own_rows)
        return result.reshape(chunks.shape)
