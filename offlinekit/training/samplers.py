"""Seeded random batches of transitions or windows."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from offlinekit.core.errors import DataError, UsageError, listing
from offlinekit.core.types import Array
from offlinekit.training.batches import Batch, map_arrays
from offlinekit.training.items import Items
from offlinekit.training.selection import Sources, whole_number
from offlinekit.training.transitions import Transitions

# All that is random about one batch: `indices`, and whatever else the sampler draws.
Draw: TypeAlias = dict[str, Array]


def loader_worker() -> Any:
    """Return PyTorch's description of this `DataLoader` worker, or None outside of one."""
    loading = sys.modules.get("torch.utils.data")
    return loading and loading.get_worker_info()


class UniformSampler:
    """Batches in which every item is as likely as any other, drawn with replacement.

    `source` is `Windows`, `Transitions`, or what to make `Transitions` of with the other `options`.
    One pass over the sampler gives `batches` new batches: by default, as many items as there are.
    """

    def __init__(
        self,
        source: Sources | Items,
        batch_size: int = 256,
        *,
        seed: int = 0,
        batches: int | None = None,
        **options: Any,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size)
        self._seed = whole_number("seed", seed, least=0)
        self._batches = None if batches is None else whole_number("batches", batches)
        if isinstance(source, Items) and options:
            raise UsageError(
                f"Give {listing(options)} to {type(source).__name__}, not to the sampler."
            )
        self.data = source if isinstance(source, Items) else Transitions(source, **options)
        self._rng = np.random.default_rng(self._seed)
        self._worker_seed: int | None = None

    def sample(self) -> Batch:
        """Return the next batch. Its `indices` say which items of `data` it holds."""
        return self._fetch(self._next_draw())

    @property
    def draws(self) -> "Draws":
        """For a `DataLoader`'s `sampler`: its workers then only read what is drawn here."""
        return Draws(self)

    def __len__(self) -> int:
        return self._batches or -(-len(self.data) // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._fetch, self.draws)

    def __getitem__(self, key: int | Draw) -> Batch:
        """For a `DataLoader`. Any number gives a new batch, so that no epoch repeats another."""
        return self._fetch(key) if isinstance(key, dict) else self.sample()

    def _next_draw(self) -> Draw:
        # Each worker has a copy of the generator, and so would draw what the others do.
        if (worker := loader_worker()) and worker.seed != self._worker_seed:
            self._worker_seed = worker.seed
            self._rng = np.random.default_rng([int(self._rng.integers(2**63)), worker.seed])
        return self._draw(self._rng)

    def _draw(self, rng: np.random.Generator) -> Draw:
        return {"indices": rng.integers(len(self.data), size=self.batch_size)}

    def _fetch(self, draw: Draw) -> Batch:
        return self.data[draw["indices"]] | draw


@dataclass(frozen=True)
class Draws:
    sampler: UniformSampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Draw]:
        return (self.sampler._next_draw() for _ in range(len(self)))


class DiceSampler(UniformSampler):
    """Uniform transitions with their `experts` flags, and as many `initial_observations`.

    Those are drawn on their own, from the episodes that start at a reset. The arrays that the
    `dice` export has are float32 here too, but for pixels.
    """

    _FLOATS = ("observations", "actions", "next_observations", "rewards", "terminals")

    def __init__(
        self, source: Sources | Transitions, batch_size: int = 256, **options: Any
    ) -> None:
        if isinstance(source, Items) and not isinstance(source, Transitions):
            raise UsageError("DICE batches hold single steps. Give a path or Transitions.")
        super().__init__(source, batch_size, **options)
        dataset = self.data._dataset
        self._initial = np.flatnonzero(dataset.columns["initial"])
        self._experts = dataset.columns.get("expert", np.zeros(dataset.episodes, bool))
        if len(self._initial) == 0:
            raise DataError(
                f"{dataset.name}: none of the chosen episodes starts at a reset, so there are no "
                "initial observations. Keep the first piece of some episodes."
            )

    def _draw(self, rng: np.random.Generator) -> Draw:
        return super()._draw(rng) | {"episodes": rng.choice(self._initial, self.batch_size)}

    def _fetch(self, draw: Draw) -> Batch:
        data, indices, initial = self.data, draw["indices"], draw["episodes"]
        batch = super()._fetch({"indices": indices})
        floats = {name: batch[name] for name in self._FLOATS if name in batch}
        floats["experts"] = self._experts[data._dataset.episode_of(data._rows.at(indices))]
        floats["initial_observations"] = data._observe(data._dataset.first_rows[initial], initial)
        return batch | {name: map_arrays(_as_float32, values) for name, values in floats.items()}


def _as_float32(values: Array) -> Array:
    is_pixels = values.dtype == np.uint8 and values.ndim > 2
    return values if is_pixels or values.dtype == object else values.astype(np.float32, copy=False)
