"""`select`: keep some episodes, or some steps."""

from dataclasses import dataclass

import numpy as np

from offlinekit.core import subsets
from offlinekit.core.dataset import Dataset
from offlinekit.stages.toolkit.criteria import Criteria
from offlinekit.stages.toolkit.step_rules import runs_of


@dataclass(frozen=True, kw_only=True)
class Select(Criteria):
    """Keep the episodes or steps that meet the criteria, in file order.

    Each run of kept steps becomes an episode, whose final observation is the row that followed it.
    """

    def check(self) -> None:
        super().check()
        self.require_some()

    def __call__(self, dataset: Dataset) -> Dataset:
        chosen = self.choose(dataset)
        if chosen.by_step:
            result = subsets.take_pieces(dataset, *runs_of(chosen.flags, dataset.offsets))
        else:
            result = subsets.take_episodes(dataset, np.flatnonzero(chosen.flags))
        return result.recording("select", **self.recorded())
