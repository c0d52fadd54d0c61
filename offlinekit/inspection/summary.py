"""What `info` says of a dataset."""

import numpy as np

from offlinekit.core.dataset import Dataset, End
from offlinekit.core.fields import dtype_name
from offlinekit.core.manifest import strict_json
from offlinekit.core.types import FloatArray, Json
from offlinekit.inspection.naming import type_name
from offlinekit.statistics import per_episode
from offlinekit.statistics.per_column import spread

_MOST_BINS = 10


def summary(dataset: Dataset) -> Json:
    """Describe a dataset, reading nothing per step but its rewards, flags and masks."""
    returns = per_episode.returns(dataset) if "rewards" in dataset else None
    result: Json = strict_json(
        {
            "steps": dataset.steps,
            "episodes": dataset.episodes,
            "fields": {path: _field(dataset, path) for path in dataset.fields},
            "ends": _ends(dataset),
            "lengths": spread(per_episode.real_lengths(dataset)),
            "returns": None if returns is None else spread(returns),
            "returns_histogram": None if returns is None else _histogram(returns),
            "normalized_scores": None if returns is None else _scores(dataset, returns),
            "columns": {
                name: {
                    "shape": column.shape[1:],
                    "dtype": dtype_name(column.dtype),
                    "missing": np.sum(dataset.missing.get(name, 0)),
                }
                for name, column in dataset.columns.items()
            },
            "experts": np.sum(dataset.columns["expert"]) if "expert" in dataset.columns else None,
            "masks": _masks(dataset),
            "metadata": list(dataset.metadata),
            **dataset.manifest.to_json(),
        }
    )
    counts = np.bincount(dataset.columns["source"], minlength=len(result["sources"]))
    for source, count in zip(result["sources"], counts.tolist(), strict=True):
        source["episodes"] = count
    return result


def _field(dataset: Dataset, path: str) -> Json:
    field, description = dataset[path], dataset[path].description
    stated = {key: getattr(description, key) for key in ("names", "units", "timing")}
    return {
        "shape": field.row_shape,
        "dtype": type_name(field),
        "kind": field.kind,
        "finals": dataset.has_final([path]).sum(),
        **{key: value for key, value in (stated | {"encoding": field.encoding}).items() if value},
    }


def _ends(dataset: Dataset) -> Json:
    terminated = per_episode.terminated(dataset)
    causes = np.bincount(dataset.columns["end"], minlength=len(End))
    return {
        "terminal": terminated.sum(),
        "timeout": (~terminated).sum(),
        "causes": {end.name.lower(): causes[end] for end in End},
        "final_known": dataset.has_final().sum(),
    }


def _masks(dataset: Dataset) -> Json:
    return {
        "episodes": {
            name: {"episodes": mask.sum(), "steps": dataset.lengths[mask].sum()}
            for name, mask in dataset.episode_masks.items()
        },
        "steps": {
            name: {"steps": sum(int(block.sum()) for block in mask.blocks())}
            for name, mask in dataset.step_masks.items()
        },
    }


def _histogram(values: FloatArray) -> Json | None:
    """Return the edges and counts of up to ten equal bins; None if the values hardly differ."""
    finite = values[np.isfinite(values)]
    if len(finite) == 0 or np.isclose(finite.min(), finite.max(), rtol=1e-9, atol=1e-300):
        return None
    counts, edges = np.histogram(finite, min(_MOST_BINS, len(finite)))
    return {"edges": edges, "counts": counts}


def _scores(dataset: Dataset, returns: FloatArray) -> Json | None:
    """D4RL's 0-100 scores, if every source has references and the rewards are still its own."""
    references = [(s.ref_min_score, s.ref_max_score) for s in dataset.manifest.sources]
    low, high = np.array(references, np.float64)[dataset.columns["source"]].T
    if not (high > low).all() or not dataset.manifest.rewards_are_original:
        return None
    return spread(100 * (returns - low) / (high - low))
