"""Keep some episodes, or some steps."""

from typing import Unpack

import numpy as np

from offlinekit.base.messages import log
from offlinekit.dataset import take as subsets
from offlinekit.dataset.dataset import Dataset
from offlinekit.stages.criteria import Criteria, check_criteria, choose, is_random
from offlinekit.stages.stage import stage
from offlinekit.stages.steps import runs_of


@stage(check=check_criteria)
def select(dataset: Dataset, /, **criteria: Unpack[Criteria]) -> Dataset:
    """Keep the episodes or steps that meet the criteria, in file order.

    Each criterion acts within what the ones above it left. Each run of kept steps becomes an
    episode, whose final observation is the row that followed it. An expression may use return,
    discounted_return, length, terminated, max_reward, min_reward and any episode column; for steps,
    any field and step too; and total(x), ever(x) and the like reduce a field over an episode.

    Args:
        dataset: A dataset, a path or an id.

    Examples:
        offlinekit select hopper.hdf5 -o best.hdf5 --top 10%
        offlinekit select hopper.hdf5 -o long.hdf5 --where 'return > 100 and length >= 50'
        offlinekit select droid.hdf5 -o moving.hdf5 --where success --drop-idle
    """
    chosen = choose(dataset, criteria)
    if chosen.by_step:
        result = subsets.take(dataset, *runs_of(chosen.flags, dataset.offsets))
    else:
        result = subsets.take_episodes(dataset, np.flatnonzero(chosen.flags))
    _point_to_other_stages(criteria)
    return result.recording("select", seed=criteria["seed"] if is_random(criteria) else None)


def _point_to_other_stages(criteria: Criteria) -> None:
    if (stride := criteria["stride"] or 1) > 1:
        log.info(
            "--stride makes an episode of each step that it keeps. For whole episodes at a lower "
            f"rate, use `resample --every {stride}`."
        )
    if criteria["drop_idle"] == "openpi":
        log.warning(
            "openpi only limits where a chunk of actions may start, and its chunks run on into the "
            "steps that this deletes. For its chunks, use `mask --name moving --drop-idle openpi`."
        )
