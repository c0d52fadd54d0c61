"""D4RL's normalized score."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offlinekit import io
from offlinekit.base.messages import DataError, listing


def normalized_score(source: io.Data, returns: ArrayLike) -> Any:
    """Return `100 * (returns - random) / (expert - random)`, by the file's reference scores.

    Args:
        source: A dataset whose sources record reference scores, as D4RL's do.
        returns: One return or an array of them, in the environment's own rewards.
    """
    dataset = io.open(source)
    references = {
        (each.ref_min_score, each.ref_max_score): each.name
        for each in dataset.manifest.sources
        if each.ref_min_score is not None and each.ref_max_score is not None
    }
    if len(references) > 1:
        raise DataError(
            f"{dataset.name}: its sources {listing(references.values())} have different reference "
            "scores. Give the one whose task is evaluated."
        )
    low, high = next(iter(references), (0.0, 0.0))
    if not high > low:
        raise DataError(
            f"{dataset.name}: it records no reference scores. They come with D4RL's datasets, "
            "under their own file names or ids, and with Minari's where the metadata has them."
        )
    scores = 100 * (np.asarray(returns, np.float64) - low) / (high - low)
    return scores if scores.ndim else float(scores)
