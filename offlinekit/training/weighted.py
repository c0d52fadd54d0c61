"""Batches drawn by fixed weights: the file's own, and one for each dataset."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, Unpack

import numpy as np

from offlinekit.base.messages import DataError, UsageError, require_choice
from offlinekit.base.types import TEXT, FloatArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import with_joint_sample_weights
from offlinekit.dataset.weights import at_unit_scale, source_weights, with_source_weights
from offlinekit.fields import views
from offlinekit.training.batches import Keys, as_list
from offlinekit.training.items import Items
from offlinekit.training.samplers import Draw, SamplerOptions, UniformSampler
from offlinekit.training.selection import Selected, Sources, require_one_each
from offlinekit.training.signatures import with_options_of
from offlinekit.training.sum_tree import as_weights

Stored: TypeAlias = Literal["sample_weights", "source_weight"]

_MADE_BY = {"sample_weights": "derive --sample-weights", "source_weight": "mix --weight"}


@with_options_of(UniformSampler)
class WeightedSampler(UniformSampler):
    """Batches in which an item's chance is in proportion to its weight. Zero is never drawn.

    The weight is the product of the stored weights and of the dataset's entry in `weights`. A
    window weighs what its step t does.

    Args:
        by: Which stored weights count: `sample_weights`, from `derive`, and `source_weight`, from
            `mix`. Default: those that there are.
        weights: One number for each dataset of a list.
        balance: Divide each dataset by its size first, so that `weights` are the datasets' shares
            of a batch, on average. For exact shares, see `MixedSampler`.
    """

    def __init__(
        self,
        source: Sources | Items,
        batch_size: int = 256,
        *,
        by: Stored | Sequence[Stored] | None = None,
        weights: Sequence[float] | None = None,
        balance: bool = False,
        **options: Unpack[SamplerOptions],
    ) -> None:
        super().__init__(source, batch_size, **options)
        dataset, selected = self.data.dataset, self.data.selected
        stored = _stored_names(dataset, by)
        if not (stored or balance) and weights is None:
            raise DataError(
                f"{dataset.name}: there are no weights to draw by. Give `weights`, or store some "
                f"with `{'` or `'.join(_MADE_BY.values())}`."
            )
        if balance and selected.input_count == 1:
            raise UsageError("balance needs a list of datasets. For one file, use `mix --balance`.")

        if selected.input_count > 1 and weights is None and not balance:
            dataset = _with_joint_weights(selected, stored)
            stored = _stored_names(dataset, by)

        # A draw takes two steps: a group of items by its mass, then one of its members. A group is
        # an episode, which saves memory, unless weights vary from row to row.
        self._by_row = "sample_weights" in stored
        counts, inputs = np.diff(self.data.index.episode_offsets), selected.inputs
        per_item = _episode_weights(dataset) if "source_weight" in stored else np.ones(len(counts))
        if self._by_row:
            masses = np.repeat(per_item, counts) * _row_weights(dataset, self.data.index.rows)
            inputs = np.repeat(inputs, counts)
        else:
            masses = per_item * counts

        per_input = np.ones(selected.input_count)
        if weights is not None:
            per_input = as_weights(weights, "weights").ravel()
            require_one_each("weights", len(per_input), selected.input_count)
        if balance:
            totals = np.bincount(inputs, masses, selected.input_count)
            per_input = per_input / np.where(totals > 0, totals, 1.0)
        masses *= per_input[inputs]
        if not masses.any():
            raise DataError(f"{dataset.name}: every weight is 0, so nothing can be drawn.")
        self._cumulative = np.cumsum(masses / masses.max())

    def choose(self, rng: np.random.Generator, count: int) -> Draw:
        # Every point is below the total, and a group of no mass covers no point.
        points = rng.random(count) * self._cumulative[-1]
        groups = self._cumulative.searchsorted(points, "right")
        if self._by_row:
            return {"indices": groups}
        offsets = self.data.index.episode_offsets
        return {"indices": rng.integers(offsets[groups], offsets[groups + 1])}


def _stored_names(dataset: Dataset, by: Keys) -> list[str]:
    present = [name for name in _MADE_BY if name in dataset or name in dataset.columns]
    names = present if by is None else as_list(by, "by")
    for name in names:
        require_choice("by", name, _MADE_BY)
        if name not in present:
            raise DataError(f"{dataset.name}: there is no {name}. Add it with `{_MADE_BY[name]}`.")
    return names


def _with_joint_weights(selected: Selected, stored: list[str]) -> Dataset:
    """Each input's stored weights are relative to that input. Make them compare, as `mix` does."""
    dataset = selected.dataset
    if "source_weight" in stored:
        scaled = [source_weights(at_unit_scale(part)) for part in selected.parts]
        dataset = with_source_weights(dataset, np.concatenate(scaled))
    if "sample_weights" in stored:
        dataset = with_joint_sample_weights(dataset, selected.parts)
    return dataset


def _row_weights(dataset: Dataset, rows: views.Runs) -> FloatArray:
    field, where = dataset["sample_weights"], f"{dataset.name}: sample_weights"
    if field.row_shape not in ((), (1,)) or field.dtype == TEXT:
        raise DataError(f"{where} is not one number per step. Make it with `derive`.")
    return as_weights(views.take(field, rows)[:].ravel(), where, DataError)


def _episode_weights(dataset: Dataset) -> FloatArray:
    return as_weights(source_weights(dataset), f"{dataset.name}: episodes/source_weight", DataError)
