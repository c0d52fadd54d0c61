"""Seeded random batches. A sampler says which items are drawn; the items say what is fetched."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, TypeAlias, Unpack

import numpy as np
from numpy.typing import ArrayLike

from offlinekit.base.messages import DataError, Message, Setting, UsageError, listing
from offlinekit.base.options import Option, with_options_of
from offlinekit.base.types import TEXT, Array, FloatArray, IndexArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import with_joint_sample_weights
from offlinekit.dataset.take import take
from offlinekit.dataset.weights import at_unit_scale, source_weights
from offlinekit.fields import views
from offlinekit.training.batches import Batch, map_arrays
from offlinekit.training.goals import Goal, Hindsight
from offlinekit.training.items import Items, chosen_steps
from offlinekit.training.selection import CHOSEN, Sources, require_one_each
from offlinekit.training.stream import (
    BatchCount,
    Draw,
    Rank,
    Sampler,
    Seed,
    State,
    WorldSize,
    as_bytes,
    from_bytes,
    require_main_process,
)
from offlinekit.training.sum_tree import SumTree, as_weights
from offlinekit.training.transitions import TransitionOptions, Transitions

Stored: TypeAlias = Literal["sample_weights", "source_weight"]

_MADE_BY = {
    "sample_weights": Setting("sample_weights", stage="derive"),
    "source_weight": Setting("weight", stage="mix"),
}


class SamplerOptions(TransitionOptions, total=False):
    """The options of `UniformSampler`, for type checkers."""

    seed: int
    batches: int | None
    rank: int | None
    world_size: int | None
    goals: Mapping[str, Goal] | None


@with_options_of(Transitions)
class UniformSampler(Sampler):
    """Batches in which every item is as likely as any other, drawn with replacement.

    The items are transitions or windows. A subclass is another rule for choosing among them.

    Args:
        source: `Windows` or `Transitions`; or a path, a dataset id, a `Dataset` or a list of them,
            to make `Transitions` of with the options from `n_step` on.
        batch_size: The number of items in a batch.
        seed: The same seed gives the same batches.
        batches: How many batches one pass gives. Default: enough for all the processes together
            to cover the data once.
        rank: Which process of a distributed job this is. Each draws its own batches. Default:
            what `torch.distributed`, torchrun, srun or mpirun says.
        world_size: How many processes the job has. Default: likewise.
        goals: A `Goal` for each name under which batches are to have one.
    """

    def __init__(
        self,
        source: Sources | Items,
        batch_size: int = 256,
        *,
        seed: Seed = 0,
        batches: BatchCount = None,
        rank: Rank = None,
        world_size: WorldSize = None,
        goals: Mapping[str, Goal] | None = None,
        **options: Unpack[TransitionOptions],
    ) -> None:
        if isinstance(source, Items) and options:
            raise UsageError(
                f"Give {listing(options)} to {type(source).__name__}, not to the sampler."
            )
        self.data = source if isinstance(source, Items) else Transitions(source, **options)
        super().__init__(len(self.data), batch_size, seed, batches, rank, world_size)
        self._hindsight = Hindsight(self.data, goals) if goals else None

    def choose(self, rng: np.random.Generator, count: int) -> Draw:
        """Return the `indices` of the items, and any other arrays that go into the batch."""
        return {"indices": rng.integers(len(self.data), size=count)}

    def draw(self, rng: np.random.Generator, count: int) -> Draw:
        chosen = self.choose(rng, count)
        return chosen | {"goal_seed": rng.integers(2**63)} if self._hindsight else chosen

    def fetch(self, draw: Draw) -> Batch:
        chosen = dict(draw)
        rows, episodes = self.data.index.locate(chosen["indices"])
        if self._hindsight is None:
            return self.data.cast(self.data.fetch(rows, episodes) | chosen)
        rng = np.random.default_rng(chosen.pop("goal_seed"))
        return self.data.cast(self._hindsight.fetch(rows, episodes, rng) | chosen)


@with_options_of(UniformSampler)
class PrioritizedSampler(UniformSampler):
    """Prioritized replay (Schaul et al., 2016): item i has chance P(i) ~ `priority ** alpha`.

    Every priority starts at 1, and one of 0 is never drawn. A batch's `importance_weights` are
    `(least P / P(i)) ** beta`, the least being over all items that can be drawn.

    Args:
        alpha: How much priorities count: 0 is uniform, and 1 in proportion.
        beta: How fully the importance weights undo that. It may be changed between batches.
    """

    def __init__(
        self,
        source: Sources | Items,
        batch_size: int = 256,
        *,
        alpha: Annotated[float, Option(least=0)] = 0.6,
        beta: Annotated[float, Option(least=0)] = 0.4,
        **options: Unpack[SamplerOptions],
    ) -> None:
        self._alpha, self.beta = alpha, beta
        super().__init__(source, batch_size, **options)
        self._tree = SumTree(np.ones(len(self.data)))

    def update(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of some items.

        Args:
            indices: A batch's `indices`.
            priorities: One for each, or one for all: say, the absolute TD errors plus 1e-6.
        """
        values: FloatArray = as_weights(priorities, "priorities")
        self._tree.update(indices, np.where(values > 0, values**self._alpha, 0.0))

    def contents(self) -> State:
        return {"priorities": as_bytes(self._tree[np.arange(len(self._tree))]), "beta": self.beta}

    def restore(self, contents: State) -> None:
        self._tree, self.beta = SumTree(from_bytes(contents["priorities"])), contents["beta"]

    def choose(self, rng: np.random.Generator, count: int) -> Draw:
        require_main_process("updated priorities")
        indices = self._tree.sample(count, rng)
        weights = (self._tree.smallest / self._tree[indices]) ** self.beta
        return {"indices": indices, "importance_weights": weights.astype(np.float32)}


@with_options_of(UniformSampler)
class DiceSampler(UniformSampler):
    """Uniform transitions with their `experts` flags, and as many `initial_observations`.

    Those are drawn on their own, from the episodes that start at a reset and have a chosen step.
    The arrays that the `dice` export has are float32 here too, but for pixels.
    """

    _FLOATS = ("observations", "actions", "next_observations", "rewards", "terminals")

    def __init__(
        self,
        source: Sources | Transitions,
        batch_size: int = 256,
        **options: Unpack[SamplerOptions],
    ) -> None:
        if isinstance(source, Items) and not isinstance(source, Transitions):
            raise UsageError("DICE batches hold single steps. Give a path or Transitions.")
        super().__init__(source, batch_size, **options)
        dataset = self.data.dataset
        self._experts = dataset.columns.get("expert", np.zeros(dataset.episodes, bool))
        self._initial = _initial_episodes(self.data)

    def choose(self, rng: np.random.Generator, count: int) -> Draw:
        return super().choose(rng, count) | {"initial_episodes": rng.choice(self._initial, count)}

    def fetch(self, draw: Draw) -> Batch:
        data, batch = self.data, super().fetch(draw)
        initial = batch.pop("initial_episodes")
        _, episodes = data.index.locate(batch["indices"])
        floats = {name: batch[name] for name in self._FLOATS if name in batch}
        floats["experts"] = self._experts[episodes]
        floats["initial_observations"] = data.reader.observations_at(
            data.dataset.first_rows[initial], initial
        )
        return batch | data.cast(map_arrays(_as_float32, floats))


def _initial_episodes(data: Items) -> IndexArray:
    dataset = data.dataset
    dataset.require_episodes("An initial observation")
    is_chosen = np.diff(chosen_steps(dataset).episode_offsets) > 0
    episodes = np.flatnonzero(dataset.columns["initial"] & is_chosen)
    if len(episodes) == 0:
        raise DataError(
            f"{dataset.name}: none of the chosen episodes starts at a reset, so there are no "
            "initial observations. Keep the first piece of some episodes."
        )
    return episodes


def _as_float32(values: Array) -> Array:
    is_pixels = values.dtype == np.uint8 and values.ndim > 2
    return values if is_pixels or values.dtype == object else values.astype(np.float32, copy=False)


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
        by: Sequence[Stored] | Stored | None = None,
        weights: Annotated[Sequence[float] | None, Option(least=0)] = None,
        balance: bool = False,
        **options: Unpack[SamplerOptions],
    ) -> None:
        super().__init__(source, batch_size, **options)
        selected, name = self.data.selected, self.data.dataset.name
        stored = _stored_names(selected.parts, by)
        sets_shares = balance or weights is not None
        if not stored and not sets_shares:
            raise DataError(
                "{name}: there are no weights to draw by. Give `weights`, or store some "
                "with {how}.",
                name=name,
                how=Message(" or ").join(_MADE_BY.values()),
            )
        if balance and selected.input_count == 1:
            raise UsageError(
                "balance needs a list of datasets. For one file, use {mix}.",
                mix=Setting("balance", True, stage="mix"),
            )

        # A draw takes two steps: a group of items by its mass, then one of its members. A group is
        # an episode, which saves memory, unless weights vary from row to row.
        self._by_row = "sample_weights" in stored
        # Each input's stored weights are relative to that input. Unless the shares are given, they
        # are made to compare as `mix` makes them.
        compares = selected.input_count > 1 and not sets_shares
        counts, inputs = np.diff(self.data.index.episode_offsets), selected.inputs
        per_item = np.ones(len(counts))
        if "source_weight" in stored:
            per_item = np.concatenate([_episode_weights(part, compares) for part in selected.parts])
        if self._by_row:
            masses = np.repeat(per_item, counts) * _row_weights(self.data, compares)
            inputs = np.repeat(inputs, counts)
        else:
            masses = per_item * counts

        per_input = np.ones(selected.input_count)
        if weights is not None:
            require_one_each("weights", len(weights), selected.input_count)
            per_input = np.array(weights)
        if balance:
            totals = np.bincount(inputs, masses, selected.input_count)
            per_input = per_input / np.where(totals > 0, totals, 1.0)
        masses *= per_input[inputs]
        if not masses.any():
            raise DataError(f"{name}: every weight is 0, so nothing can be drawn.")
        self._cumulative = np.cumsum(masses / masses.max())

    def choose(self, rng: np.random.Generator, count: int) -> Draw:
        # Every point is below the total, and a group of no mass covers no point.
        points = rng.random(count) * self._cumulative[-1]
        groups = self._cumulative.searchsorted(points, "right")
        if self._by_row:
            return {"indices": groups}
        offsets = self.data.index.episode_offsets
        return {"indices": rng.integers(offsets[groups], offsets[groups + 1])}


def _stored_names(parts: Sequence[Dataset], by: Sequence[str] | None) -> Sequence[str]:
    """Return which stored weights count. A part with no `source_weight` weighs 1."""
    present = []
    for name in _MADE_BY:
        if any(name in part or name in part.columns for part in parts):
            present.append(name)
    names = present if by is None else by
    for name in names:
        lacking = [] if name in present else list(parts)
        if name == "sample_weights":
            lacking = [part for part in parts if name not in part]
        if lacking:
            raise DataError(
                "{where}: there is no {name}. Add it with {stage}, or leave it out with {by}.",
                where=lacking[0].name,
                name=name,
                stage=_MADE_BY[name],
                by=Setting("by", [other for other in names if other != name]),
            )
    return names


def _row_weights(data: Items, compares: bool) -> FloatArray:
    dataset = data.dataset
    if compares:
        dataset = with_joint_sample_weights(data.selected.dataset, data.selected.parts)
    field, where = dataset["sample_weights"], f"{dataset.name}: sample_weights"
    if field.row_shape not in ((), (1,)) or field.dtype == TEXT:
        raise DataError(f"{where} is not one number per step. Make it with `derive`.")
    return as_weights(views.take(field, data.index.rows)[:].ravel(), where, DataError)


def _episode_weights(part: Dataset, compares: bool) -> FloatArray:
    if compares:
        part = at_unit_scale(part)
    weights = source_weights(part)
    if CHOSEN in part.step_masks and part.manifest.shares.groups:
        # `take` knows what keeps a balanced mixture so, when only some of its steps are drawn.
        runs = chosen_steps(part)
        if len(runs):
            chosen = take(part, runs.starts, runs.stops)
            weights[part.episode_of(runs.starts)] = source_weights(chosen)
    return as_weights(weights, f"{part.name}: episodes/source_weight", DataError)
