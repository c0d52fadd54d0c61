"""Batches drawn by fixed weights: the file's own, and one for each dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offlinekit.core import views
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, require_choice
from offlinekit.core.types import TEXT, FloatArray
from offlinekit.training.batches import Keys, as_list
from offlinekit.training.items import Items
from offlinekit.training.samplers import Draw, UniformSampler
from offlinekit.training.selection import Sources, require_one_each
from offlinekit.training.sum_tree import as_weights

_STORED = {"sample_weights": "derive --sample-weights", "source_weight": "mix --weight"}


class WeightedSampler(UniformSampler):
    """Batches in which an item's chance is in proportion to its weight. Zero is never drawn.

    The weight is the product of the stored weights that `by` names (by default, those there are)
    and of its dataset's entry in `weights`. With `balance`, each dataset is first divided by its
    size, so that `weights` are the datasets' shares of a batch. A window weighs what its step does.
    """

    def __init__(
        self,
        source: Sources | Items,
        batch_size: int = 256,
        *,
        by: Keys = None,
        weights: Sequence[float] | None = None,
        balance: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(source, batch_size, **options)
        dataset, inputs = self.data._dataset, self.data._selected.inputs
        stored = _stored_names(dataset, by)
        if not (stored or balance) and weights is None:
            raise DataError(
                f"{dataset.name}: there are no weights to draw by. Give `weights`, or store some "
                f"with `{'` or `'.join(_STORED.values())}`."
            )
        if balance and inputs[-1] == 0:
            raise UsageError("balance needs a list of datasets. For one file, use `mix --balance`.")

        # Items are drawn in two steps: a group by its mass, then one of its members. A group is an
        # episode, unless weights vary from row to row.
        offsets = self.data._episode_offsets()
        counts = np.diff(offsets)
        masses = counts * (_source_weights(dataset) if "source_weight" in stored else 1.0)
        self._offsets = None if "sample_weights" in stored else offsets
        if self._offsets is None:
            masses = np.repeat(masses / counts.clip(min=1), counts) * self._row_weights()
            inputs = np.repeat(inputs, counts)
        masses *= self._dataset_weights(weights, np.bincount(inputs, masses) if balance else None)[
            inputs
        ]
        if not masses.any():
            raise DataError(f"{dataset.name}: every weight is 0, so nothing can be drawn.")
        self._cumulative = np.cumsum(masses / masses.max())

    def _row_weights(self) -> FloatArray:
        dataset = self.data._dataset
        field, where = dataset["sample_weights"], f"{dataset.name}: sample_weights"
        if field.row_shape not in ((), (1,)) or field.dtype == TEXT:
            raise DataError(f"{where} is not one number per step. Make it with `derive`.")
        return as_weights(views.take(field, self.data._rows)[:].ravel(), where, DataError)

    def _dataset_weights(self, given: Sequence[float] | None, sizes: Any) -> FloatArray:
        count = int(self.data._selected.inputs[-1]) + 1
        weights = np.ones(count) if given is None else as_weights(given, "weights").ravel()
        require_one_each("weights", len(weights), count)
        if sizes is None:
            return weights
        sizes = np.pad(sizes, (0, count - len(sizes)))
        result: FloatArray = weights / np.where(sizes > 0, sizes, 1.0)
        return result

    def _draw(self, rng: np.random.Generator) -> Draw:
        # Every point is below the total, and a group of no mass covers no point.
        points = rng.random(self.batch_size) * self._cumulative[-1]
        groups = self._cumulative.searchsorted(points, "right")
        if self._offsets is None:
            return {"indices": groups}
        return {"indices": rng.integers(self._offsets[groups], self._offsets[groups + 1])}


def _stored_names(dataset: Dataset, by: Keys) -> list[str]:
    present = [name for name in _STORED if name in dataset or name in dataset.columns]
    names = present if by is None else as_list(by, "by")
    for name in names:
        require_choice("by", name, _STORED)
        if name not in present:
            raise DataError(f"{dataset.name}: there is no {name}. Add it with `{_STORED[name]}`.")
    return names


def _source_weights(dataset: Dataset) -> FloatArray:
    """An episode with no weight of its own has 1."""
    lacking = dataset.missing.get("source_weight", False)
    weights = np.where(lacking, 1.0, dataset.columns["source_weight"])
    return as_weights(weights, f"{dataset.name}: episodes/source_weight", DataError)
