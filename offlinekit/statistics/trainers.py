"""Statistics in the layouts in which openpi, OpenVLA and Octo load them.

These trainers know of one vector of actions and one of state, so groups are joined in order.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from offlinekit.core import views
from offlinekit.core.dataset import Dataset
from offlinekit.core.edits import Relative
from offlinekit.core.errors import DataError
from offlinekit.core.fields import Field, joined_description
from offlinekit.core.manifest import strict_json
from offlinekit.core.transforms import absorbing_style, side_by_side
from offlinekit.core.types import BoolArray, IndexArray, Json
from offlinekit.statistics.chunks import chunk_rows
from offlinekit.statistics.per_column import figures_of, warn_of_bad_values

_STATE = "observations/state"
_RANGE = ("mean", "std", "min", "max")


def openpi(
    dataset: Dataset, starts: IndexArray, horizon: int, relative: Sequence[Relative]
) -> Json:
    """Return `norm_stats.json`: of the state at each start, and of every row of every chunk."""
    chunks = [
        chunk_rows(dataset, path, starts, range(horizon), [r for r in relative if r.field == path])
        for path in _action_paths(dataset)
    ]
    vectors = {"actions": _vector(chunks)}
    if (state := _state(dataset)) is not None:
        vectors = {"state": views.take(state, starts)} | vectors
    names = {name: name for name in ("mean", "std", "q01", "q99")}
    return {
        "norm_stats": {key: _figures(dataset, key, rows, names) for key, rows in vectors.items()}
    }


def openvla(dataset: Dataset, is_normalized: BoolArray) -> Json:
    """Return one dataset's entry in `dataset_statistics.json`."""
    entry = _entry(dataset, {"q01": "q01", "q99": "q99"})
    entry["action"]["mask"] = is_normalized.tolist()
    return entry


def octo(dataset: Dataset) -> Json:
    """Return what Octo takes as `dataset_statistics`. It calls the quantiles p01 and p99."""
    return _entry(dataset, {"p01": "q01", "p99": "q99"})


def action_vector(dataset: Dataset) -> Field:
    return _vector([dataset[path] for path in _action_paths(dataset)])


def _entry(dataset: Dataset, quantiles: Mapping[str, str]) -> Json:
    actions, state = action_vector(dataset), _state(dataset)
    # OpenVLA takes zeros in the shape of the actions where there is no state.
    state = views.Constant(actions.shape, 0, np.float32) if state is None else state
    names = {name: name for name in _RANGE} | dict(quantiles)
    return {
        "action": _figures(dataset, "actions", actions, names),
        "proprio": _figures(dataset, "the state", state, names),
        "num_transitions": dataset.steps,
        "num_trajectories": dataset.episodes,
    }


def _action_paths(dataset: Dataset) -> list[str]:
    if absorbing_style(dataset.manifest):
        raise DataError(
            f"{dataset.name}: this --layout is for trainers that know no absorbing states. Give "
            "the data as it was before `absorb`."
        )
    if found := [path for path in dataset.paths("actions") if dataset[path].is_numeric]:
        return found
    raise DataError(f"{dataset.name}: there are no actions, which this --layout needs.")


def _state(dataset: Dataset) -> Field | None:
    """Return `observations/state`, or else all the observations but images and text."""
    paths = dataset.paths(_STATE) or dataset.paths("observations")
    parts = [dataset[path] for path in paths if dataset[path].kind in ("float", "integer", "bool")]
    return _vector(parts) if parts else None


def _vector(parts: list[Field]) -> Field:
    return views.Mapped(side_by_side, *parts, description=joined_description(parts))


def _figures(dataset: Dataset, label: str, rows: Field, names: Mapping[str, str]) -> Json:
    """`names` maps the trainer's name for each figure to ours."""
    figures = figures_of(rows)
    warn_of_bad_values(dataset.name, label, rows, figures)
    result: Json = strict_json({theirs: figures[ours] for theirs, ours in names.items()})
    return result
