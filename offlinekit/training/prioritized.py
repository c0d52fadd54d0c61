"""Prioritized replay (Schaul et al., 2016) over a fixed dataset."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offlinekit.core.errors import UsageError
from offlinekit.core.types import FloatArray
from offlinekit.training.items import Items
from offlinekit.training.samplers import Draw, UniformSampler, loader_worker
from offlinekit.training.selection import Sources
from offlinekit.training.sum_tree import SumTree, as_weights


class PrioritizedSampler(UniformSampler):
    """Item i is drawn with chance P(i) in proportion to `priority ** alpha`; 0 is never drawn.

    Every priority starts at 1. A batch's `importance_weights` are `(least P / P(i)) ** beta`, the
    least being over all items that can be drawn. `beta` may be changed between batches.
    """

    def __init__(
        self,
        source: Sources | Items,
        batch_size: int = 256,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        **options: Any,
    ) -> None:
        self._alpha, self.beta = float(as_weights(alpha, "alpha")), float(as_weights(beta, "beta"))
        super().__init__(source, batch_size, **options)
        self._tree = SumTree(np.ones(len(self.data)))

    def update(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of a batch's `indices`: say, to its absolute TD errors plus 1e-6."""
        values: FloatArray = as_weights(priorities, "priorities")
        self._tree.update(indices, np.where(values > 0, values**self._alpha, 0.0))

    def _draw(self, rng: np.random.Generator) -> Draw:
        if loader_worker():
            raise UsageError(
                "A DataLoader's workers would never see updated priorities. Draw in the main "
                "process: DataLoader(sampler, sampler=sampler.draws, batch_size=None, ...)."
            )
        indices = self._tree.sample(self.batch_size, rng)
        weights = (self._tree.smallest / self._tree[indices]) ** self.beta
        return {"indices": indices, "importance_weights": weights.astype(np.float32)}
