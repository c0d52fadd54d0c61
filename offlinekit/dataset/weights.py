"""Sampling weights, and how they stay true when datasets are joined or cut.

A step is drawn in proportion to the product of two weights. The episode column `source_weight`
comes from `mix`, and the field `sample_weights` from `derive`. Either may be relative to the
dataset that it was made for, and then means something else beside other data.
"""

from dataclasses import replace

import numpy as np

from offlinekit.base.messages import log
from offlinekit.base.types import Array, FloatArray, IndexArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import views
from offlinekit.fields.reduce import reduce_episodes


def source_weights(dataset: Dataset) -> FloatArray:
    """Return each episode's `source_weight`, or 1 where it has none."""
    stored = dataset.columns.get("source_weight", np.ones(dataset.episodes))
    return np.where(dataset.missing.get("source_weight", False), 1.0, stored)


def with_source_weights(dataset: Dataset, weights: FloatArray) -> Dataset:
    missing = {name: flags for name, flags in dataset.missing.items() if name != "source_weight"}
    return replace(dataset, columns={**dataset.columns, "source_weight": weights}, missing=missing)


def at_unit_scale(part: Dataset) -> Dataset:
    """Return an input whose steps weigh 1 on average, if `mix --balance` made its weights.

    Those are 1 / size, and would vanish beside the weight of 1 that a new input's steps have.
    """
    if "source_weight" not in part.columns or not part.manifest.shares.are_fractions:
        return part
    weights = source_weights(part)
    return with_source_weights(part, weights / (np.average(weights, weights=part.lengths) or 1.0))


def balanced(mixture: Dataset, inputs: IndexArray) -> Dataset:
    """Give each input the same share of a batch. `inputs` numbers the input of each episode."""
    weights = source_weights(mixture)
    weights = weights / _nonzero(np.bincount(inputs, weights * mixture.lengths))[inputs]
    mixture = with_source_weights(mixture, weights)
    if "sample_weights" not in mixture or inputs[0] == inputs[-1]:
        return mixture
    # They may still favour steps inside an input, but no longer one input over another.
    factors = 1 / _nonzero(np.bincount(inputs, _masses(mixture)))[inputs] / mixture.steps
    scaled = views.Mapped(
        np.multiply,
        mixture["sample_weights"],
        views.per_step(factors, mixture.offsets),
        description=mixture["sample_weights"].description,
    )
    return mixture.with_rows({"sample_weights": scaled})


def with_shares_kept(before: Dataset, after: Dataset) -> Dataset:
    """Give the inputs of a `mix --balance` the shares that they had before their steps changed."""
    groups, count = before.manifest.shares.groups, len(before.manifest.sources)
    if not groups or "source_weight" not in before.columns:
        return after
    sources = after.columns["source"]
    old = np.bincount(before.columns["source"], _masses(before), count)
    new = np.bincount(sources, _masses(after), count)
    factors = np.ones(count)
    for edges in map(np.array, groups):
        inside, starts = slice(edges[0], edges[-1]), edges[:-1] - edges[0]
        had = np.add.reduceat(old[inside], starts)
        left = np.add.reduceat((new * factors)[inside], starts)
        # An input of which nothing is left gives up its share to the others.
        shares = np.where(left > 0, had, 0.0)
        wanted = shares / (shares.sum() or 1.0) * left.sum()
        by_input = np.where(left > 0, wanted / _nonzero(left), 1.0)
        factors[inside] *= np.repeat(by_input, np.diff(edges))
    if np.allclose(factors, 1.0, rtol=1e-12, atol=0):
        return after
    log.info("Scaled source_weight, so that the balanced inputs keep their shares.")
    return with_source_weights(after, source_weights(after) * factors[sources])


def _masses(dataset: Dataset) -> FloatArray:
    """Return the weight of all the steps of each episode together."""
    if "sample_weights" not in dataset:
        return source_weights(dataset) * dataset.lengths
    sums = reduce_episodes(dataset["sample_weights"], dataset.offsets, np.add)
    # What is held out must not sway the shares, so its steps count as their source's usual ones.
    sources, counted = dataset.columns["source"], dataset.counted
    steps = np.bincount(sources, dataset.lengths * counted)
    usual = np.bincount(sources, sums * counted) / _nonzero(steps)
    masses: FloatArray = np.where(counted, sums, usual[sources] * dataset.lengths)
    return source_weights(dataset) * masses


def _nonzero(divisors: Array) -> FloatArray:
    return np.where(divisors > 0, divisors, 1.0)
