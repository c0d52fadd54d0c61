"""Action chunks as offsets from the state at their window's own step, as openpi has them.

One action has another value in each chunk that holds it, so no stage can store it. The raw actions
are read, and the edits are run on each batch.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from offlinekit.base.messages import DataError, Setting, UsageError
from offlinekit.base.types import Array, IndexArray, Json, strict_json
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.affine import from_normalization
from offlinekit.edits.columns import Relative
from offlinekit.edits.edit import Edit, Transform
from offlinekit.fields import paths, views
from offlinekit.measure.chunks import chunk_rows
from offlinekit.measure.columns import figures_of
from offlinekit.measure.files import StoredStatistics
from offlinekit.stages.deltas import relative_step
from offlinekit.training.reader import for_random_access
from offlinekit.training.selection import Cache


class Prepared(NamedTuple):
    """Episodes that share their figures, and what a loader does to them: subtract, then normalize.

    There is one for each input with `per_source`, and otherwise one for all.
    """

    raw: Dataset
    edits: list[Edit]


def relative_steps(dataset: Dataset, relative: Mapping[str, str]) -> list[Relative]:
    """Return the edits that the option `relative` stands for."""
    steps = [relative_step(dataset, key, state) for key, state in relative.items()]
    for step in steps:
        if (paths.root_of(step.field), paths.root_of(step.state)) != ("actions", "observations"):
            raise UsageError(
                "relative subtracts an observation from an action, not {step.state} from "
                "{step.field}. For changes from step to step, see {delta}.",
                step=step,
                delta=Setting("delta", stage="edit"),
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
    for path in stats["fields"]:
        own = [step for step in steps if step.field == path]
        if not own:
            continue
        real = None
        if dataset.variable(path).real is not None:
            real = chunk_rows(dataset, paths.REAL + path, starts, offsets)
        rows = chunk_rows(dataset, path, starts, offsets, own)
        figures[path] = strict_json(figures_of(rows, real=real))
        described[path] = described[path] | {"relative": strict_json(own)}
    return stats | {"fields": figures, "describes": described}


def require_same_steps(stored: StoredStatistics, path: str, steps: Sequence[Relative]) -> None:
    """Refuse given figures that are of absolute actions for relative ones, or the reverse."""
    theirs = stored.content.get("describes", {}).get(path, {}).get("relative", [])
    ours = strict_json([step for step in steps if step.field == path])
    if _subtractions(theirs) != _subtractions(ours):
        raise DataError(
            f"{stored.name}: the figures of {path} were taken with another `relative` than "
            "this. Give the `.stats` of windows that have the same."
        )


def _subtractions(stored: list[Json]) -> list[object]:
    keys = ("columns", "state", "state_columns", "angles")
    return [tuple(map(step.get, keys)) for step in stored]


class RelativeChunks:
    """Runs a loader's edits on chunks of raw actions.

    Attributes:
        paths: The fields of actions that are relative.
    """

    def __init__(self, groups: Sequence[Prepared], cache: Cache) -> None:
        self._edges = views.offsets_of([group.raw.steps for group in groups])
        self._edits = [group.edits for group in groups]
        # By group: its states, and how many columns of each field are its own and no padding.
        self._states, self._widths = [], []
        for raw, edits in groups:
            steps = [edit for edit in edits if isinstance(edit, Relative)]
            states = {step.state: raw[step.state] for step in steps}
            self._states.append(for_random_access(states, cache))
            self._widths.append({step.field: raw[step.field].shape[1] for step in steps})
        self.paths = list(self._widths[0])

    def apply(self, path: str, chunks: Array, rows: IndexArray) -> Array:
        """Return chunks of a field, one for each of the rows, as a batch has them."""
        if path not in self.paths:
            return chunks
        if len(self._edits) == 1:
            return self._edited(0, path, chunks, rows)
        each = chunks.reshape(np.size(rows), *chunks.shape[np.ndim(rows) :])
        result = each.astype(np.result_type(chunks.dtype, np.float32))
        for group, places, own_rows in views.split_rows(self._edges, np.ravel(rows)):
            own = slice(self._widths[group][path])
            result[places, ..., own] = self._edited(group, path, each[places, ..., own], own_rows)
        return result.reshape(chunks.shape)

    def _edited(self, group: int, path: str, chunks: Array, rows: IndexArray) -> Array:
        has_time_axis = chunks.ndim > np.ndim(rows) + 1
        # In float64, since a small difference of large numbers is about to be scaled up.
        values = chunks.astype(np.float64)
        for edit in self._edits[group]:
            if edit.field != path:
                continue
            if isinstance(edit, Relative):
                state = self._states[group][edit.state][rows]
                if has_time_axis:
                    state = np.expand_dims(state, np.ndim(rows))
                values = edit.subtract(values, state)
            elif isinstance(edit, Transform):
                values = edit.apply(values)
        return values.astype(np.result_type(chunks.dtype, np.float32))
