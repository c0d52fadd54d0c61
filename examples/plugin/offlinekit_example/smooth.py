from typing import Annotated

import numpy as np

import offlinekit
from offlinekit.extend import Option, stage, with_values


@stage
def smooth(
    dataset: offlinekit.Dataset,
    /,
    *,
    field: str = "rewards",
    window: Annotated[int, Option("N", least=1)] = 5,
) -> offlinekit.Dataset:
    """Replace a field by its mean over the last few steps of the episode.

    Args:
        dataset: A dataset, a path or an id.
        field: The field to smooth.
        window: How many steps each mean covers.

    Examples:
        offlinekit smooth hopper.hdf5 -o smoothed.hdf5 --field actions --window 3
    """
    means = []
    for episode in dataset.iter_episodes(field):
        values = episode[field]
        means += [values[max(0, t + 1 - window) : t + 1].mean(axis=0) for t in range(len(values))]
    return with_values(dataset, field, np.array(means))
