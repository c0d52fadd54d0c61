"""Sampling weights, and how they stay true when datasets are joined or cut.

A step is drawn in proportion to the product of two weights. The episode column `source_weight`
comes from `mix`, and the field `sample_weights` from `derive`. Either may be relative to the
dataset that it was made for, and then means something else beside other data.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offlinekit.base.messages import DataError, listing, log
from offlinekit.base.types import Array, FloatArray, IndexArray
from offlinekit.dataset import history
from offlinekit.dataset import reduce as per_episode
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.history import History
from offlinekit.dataset.join import combine
from offlinekit.dataset.pieces import Wholes
from offlinekit.fields import views
from offlinekit.measure.resets import state_of

TEMPERATURE = 0.1


def sample_weights(dataset: Dataset, score: str, temperature: float) -> FloatArray:
    """Return the chance of each of an episode's steps: exp(score scaled to 0-1 / temperature).

    The score is the `return`, or the `advantage`: the residual of a linear fit of the return on
    the first observation. The chances of all steps add up to 1.
    """
    wholes = Wholes(dataset)
    wholes.warn_of(wholes.lack_steps, "the return behind sample_weights")
    scores = per_episode.whole_returns(wholes)
    states = _first_states(wholes) if score == "advantage" else np.empty((len(wholes), 0))
    is_finite = np.isfinite(scores) & np.isfinite(states).all(axis=1)
    if not is_finite.all():
        raise DataError(
            f"{dataset.name}: episode {wholes.first_pieces[is_finite.argmin()]} holds NaN or "
            "infinity, so it cannot be weighed. Find such values with `check`, and leave the "
            "episodes out with `select`."
        )
    if score == "advantage":
        scores = _residuals(scores, states)
    scaled = (scores - scores.max()) / (np.ptp(scores) or 1.0)
    weights: FloatArray = np.exp(scaled / temperature)[wholes.of_episode]
    return weights / float((weights * dataset.lengths).sum())


def _first_states(wholes: Wholes) -> FloatArray:
    dataset = wholes.dataset
    state = state_of(dataset[path] for path in dataset.paths("observations"))
    if state is None:
        raise DataError(
            f"{dataset.name}: advantage weights need observations that are not images or text. "
            "Use --sample-weights return."
        )
    return state.take(dataset.first_rows[wholes.first_pieces])


def _residuals(returns: FloatArray, states: FloatArray) -> FloatArray:
    inputs = np.column_stack([states, np.ones(len(states))])
    residuals: FloatArray = returns - inputs @ np.linalg.lstsq(inputs, returns)[0]
    # A perfect fit leaves only rounding error, which must not be blown up into weights.
    is_noise = np.ptp(residuals) <= 1e-9 * np.abs(returns).max()
    return np.zeros_like(residuals) if is_noise else residuals


def source_weights(dataset: Dataset) -> FloatArray:
    """Return each episode's `source_weight`, or 1 where it has none."""
    stored = dataset.columns.get("source_weight", np.ones(dataset.episodes))
    return np.where(dataset.missing.get("source_weight", False), 1.0, stored)


def with_source_weights(dataset: Dataset, weights: FloatArray) -> Dataset:
    missing = {name: flags for name, flags in dataset.missing.items() if name != "source_weight"}
    return replace(dataset, columns={**dataset.columns, "source_weight": weights}, missing=missing)


def join(parts: Sequence[Dataset]) -> Dataset:
    """Join datasets as `combine` does, with weights that compare across all of them."""
    if len(parts) == 1:
        return parts[0]
    warn_of_partial_masks(parts)
    return with_joint_sample_weights(combine([at_unit_scale(part) for part in parts]), parts)


def warn_of_partial_masks(parts: Sequence[Dataset]) -> None:
    """A mask is false in an input that lacks it, so `train` would hold none of that input."""
    masks = [{**part.episode_masks, **part.step_masks} for part in parts]
    names = dict.fromkeys(name for each in masks for name in each)
    for part, own in zip(parts, masks, strict=True):
        if lacking := [name for name in names if name not in own]:
            log.warning(
                f"{part.name} lacks masks that other inputs have, so none of it is in "
                f"{listing(lacking)}. To include it, make the masks again on the mixture."
            )


def at_unit_scale(part: Dataset) -> Dataset:
    """Return an input whose steps weigh 1 on average, if `mix --balance` made its weights.

    Those are 1 / size, and would vanish beside the weight of 1 that a new input's steps have.
    """
    if "source_weight" not in part.columns or not _balances(part.manifest.history).are_shares:
        return part
    weights = source_weights(part)
    return with_source_weights(part, weights / (np.average(weights, weights=part.lengths) or 1.0))


def with_joint_sample_weights(mixture: Dataset, parts: Sequence[Dataset]) -> Dataset:
    """Derive `sample_weights` again, over the mixture: each input's add up to 1 by themselves."""
    settings = {_derived_by(part.manifest.history) for part in parts}
    if "sample_weights" not in mixture or len(parts) == 1 or settings == {None}:
        return mixture
    if len(settings) == 1 and (setting := settings.pop()) and "rewards" in mixture:
        log.info("Derived sample_weights again, over all the inputs together.")
        field = views.per_step(sample_weights(mixture, *setting), mixture.offsets)
        derived = replace(mixture, fields={**mixture.fields, "sample_weights": field})
        return with_balance_kept(mixture, derived)
    log.warning(
        "Left out sample_weights: each input's are relative to that input, and they cannot be "
        "derived again by one rule. Run `derive` on the mixture."
    )
    return mixture.with_fields(path for path in mixture.fields if path != "sample_weights")


def _derived_by(stages: History) -> tuple[str, float] | None:
    """Return the score and temperature of `sample_weights`, or None if they are a user's own."""
    for entry in reversed(list(history.entries(stages))):
        if entry["stage"] == "derive" and "sample_weights" in (options := entry["options"]):
            return options["sample_weights"], options.get("temperature", TEMPERATURE)
        if "sample_weights" in history.given_by_user(entry):
            break
    return None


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
        np.multiply, mixture["sample_weights"], views.per_step(factors, mixture.offsets)
    )
    return replace(mixture, fields={**mixture.fields, "sample_weights": scaled})


def with_balance_kept(before: Dataset, after: Dataset) -> Dataset:
    """Give the inputs of a `mix --balance` the shares that they had before some steps went."""
    found = _balances(before.manifest.history)
    is_balanced = found.edges and "source_weight" in before.columns
    if not is_balanced or found.sources != len(before.manifest.sources):
        return after
    sources = after.columns["source"]
    old = np.bincount(before.columns["source"], _masses(before), found.sources)
    new = np.bincount(sources, _masses(after), found.sources)
    factors = np.ones(found.sources)
    for edges in found.edges:
        inside, starts = slice(edges[0], edges[-1]), edges[:-1] - edges[0]
        left = np.add.reduceat((new * factors)[inside], starts)
        had = np.add.reduceat(old[inside], starts)
        shares = np.where(left > 0, had, 0.0)
        wanted = shares / (shares.sum() or 1.0) * left.sum()
        factors[inside] *= np.repeat(
            np.where(left > 0, wanted / _nonzero(left), 1.0), np.diff(edges)
        )
    if np.allclose(factors, 1.0, rtol=1e-12, atol=0):
        return after
    log.info("Scaled source_weight, so that the balanced inputs keep their shares.")
    return with_source_weights(after, source_weights(after) * factors[sources])


def _masses(dataset: Dataset) -> FloatArray:
    """Return the weight of all the steps of each episode together."""
    if "sample_weights" not in dataset:
        return source_weights(dataset) * dataset.lengths
    sums: FloatArray = per_episode.reduce_episodes(
        dataset["sample_weights"], dataset.offsets, np.add
    )
    return source_weights(dataset) * sums


def _nonzero(divisors: Array) -> FloatArray:
    return np.where(divisors > 0, divisors, 1.0)


class _Balances(NamedTuple):
    """What a history tells of the runs of `mix --balance` whose weights still stand."""

    sources: int = 1
    # For each run, inner ones first: the source at which each input starts, and then their end.
    edges: tuple[IndexArray, ...] = ()
    # Whether the weights are still shares of a batch, and not about 1 per step.
    are_shares: bool = False


def _balances(stages: History) -> _Balances:
    found = _Balances()
    for entry in stages:
        if "episodes/source_weight" in history.given_by_user(entry):
            found = _Balances(found.sources)
        if "inputs" not in entry:
            continue
        inputs = [
            found if place == entry.get("continues") else _balances(earlier)
            for place, earlier in enumerate(entry["inputs"])
        ]
        starts = views.offsets_of([each.sources for each in inputs])
        edges = [e + start for each, start in zip(inputs, starts, strict=False) for e in each.edges]
        if entry["options"].get("balance"):
            found = _Balances(int(starts[-1]), (*edges, starts), are_shares=True)
        else:
            are_shares = len(inputs) == 1 and inputs[0].are_shares
            found = _Balances(int(starts[-1]), tuple(edges), are_shares)
    return found
