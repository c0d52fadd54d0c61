"""Refuse a dataset of which something does not hold."""

from typing import Annotated

import numpy as np

from offlinekit.base.messages import DataError, Setting, counted
from offlinekit.base.options import Option
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import views
from offlinekit.measure.syntax import Expression
from offlinekit.measure.variables import Variables
from offlinekit.stages.stage import stage


@stage
def require(
    dataset: Dataset,
    /,
    *,
    every_step: Annotated[str, Option("EXPR", check=Expression.parse)] = "true",
    because: Annotated[str, Option("TEXT")] = "",
) -> Dataset:
    """Pass a dataset on as it is, or refuse it if an assumption does not hold.

    A recipe or a pipe checks with this what its method takes for granted. Held-out episodes are not
    looked at.

    Args:
        dataset: A dataset, a path or an id.
        every_step: An expression that must be true at every step.
        because: What to tell the user if it is not.

    Examples:
        offlinekit require maze.hdf5 -o out.hdf5 --every-step 'reward == 0 or reward == 1'
    """
    holds = Variables(dataset).steps_where(every_step, Setting("every_step"))
    rows = views.true_rows(views.Mapped(np.logical_not, holds))
    rows = rows[dataset.counted[dataset.episode_of(rows)]]
    if len(rows) == 0:
        return dataset
    episode = dataset.episode_of(rows[0])
    step = rows[0] - dataset.first_rows[episode]
    fact = (
        f"{dataset.name}: {every_step!r} does not hold at {counted(len(rows), 'step')}, first at "
        f"step {step} of episode {episode}."
    )
    raise DataError(f"{fact} {because}" if because else fact)
