"""What all samplers share: a seeded stream of batches for one process, which can be resumed."""

import io
import math
import os
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, Setting, UsageError
from offlinekit.base.options import Option, scalar
from offlinekit.base.types import Array
from offlinekit.training.batches import Batch

Seed: TypeAlias = Annotated[int, Option(least=0)]
BatchCount: TypeAlias = Annotated[int | None, Option(least=1)]
Rank: TypeAlias = Annotated[int | None, Option(least=0)]
WorldSize: TypeAlias = Annotated[int | None, Option(least=1)]
# All that is random about one batch. Any process that fetches it gets the same arrays.
Draw: TypeAlias = dict[str, Any]
# It holds only numbers, text, bytes, lists and dicts, which `torch.load` takes by default.
State: TypeAlias = dict[str, Any]

# More draws than any `DataLoader` makes ahead of the batch that is being trained on.
_REMEMBERED_DRAWS = 1024
# The rank and the number of processes, as torchrun, Slurm's srun and Open MPI give them.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)


def _launched_as() -> tuple[int | None, int]:
    """Return this process's rank, if it is known, and the number of processes of its job."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for rank_name, size_name in _LAUNCHERS:
        rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
        if size.isdecimal():
            return int(rank) if rank.isdecimal() else None, int(size)
    return None, 1


def _place_in_job(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if world_size == 1 and rank is None:
        return 0, 1
    launched_rank, launched_size = _launched_as()
    rank = launched_rank if rank is None else rank
    world_size = world_size or launched_size
    if rank is None and world_size > 1:
        raise UsageError(
            f"This is one of {world_size} processes, and RANK does not say which. Give rank=, or "
            "world_size=1 for all to draw the same batches."
        )
    if (rank or 0) >= world_size:
        raise UsageError(f"rank must be below world_size, {world_size}, not {rank}. Give both.")
    return rank or 0, world_size


def loader_worker() -> Any:
    """Return PyTorch's description of this `DataLoader` worker, or None outside of one."""
    loading = sys.modules.get("torch.utils.data")
    return loading and loading.get_worker_info()


def require_main_process(changing: str) -> None:
    if loader_worker():
        raise UsageError(
            f"A DataLoader's workers would never see {changing}. Draw in the main process: "
            "DataLoader(sampler, sampler=sampler.draws, batch_size=None, ...)."
        )


class Sampler(ABC):
    """A stream of batches, each made in two steps: a quick `draw`, then a `fetch` that reads."""

    def __init__(
        self,
        items: int,
        batch_size: int,
        seed: int,
        batches: int | None,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        self.batch_size = scalar(batch_size, int, Setting("batch_size"))
        if self.batch_size < 1:
            raise UsageError(f"batch_size must be at least 1, not {batch_size}.")
        self.item_count, self._batches = items, batches
        self.rank, self.world_size = _place_in_job(rank, world_size)
        self._seed, self._drawn = seed, 0
        self._rng = np.random.default_rng(seed)
        self._worker_seed: int | None = None
        # The generator's state before each of the latest `draws`, by the number drawn until then.
        self._earlier: deque[tuple[int, Mapping[str, Any]]] = deque(maxlen=_REMEMBERED_DRAWS)
        # How many had been drawn when the latest pass began, and whether the next pass finishes it.
        self._pass_start: int | None = None
        self._is_resumed = False

    @abstractmethod
    def draw(self, rng: np.random.Generator, count: int) -> Draw:
        """Decide what a batch of `count` items holds."""

    @abstractmethod
    def fetch(self, draw: Draw) -> Batch:
        """Read the batch that was drawn."""

    def next_draw(self) -> Draw:
        # Each worker has a copy of the generator, and so would draw what the others do.
        worker = loader_worker()
        if self.world_size > 1:
            # Seeded by the batch's number, so that one rank's saved state serves every rank.
            place = self.rank, self._drawn, worker.seed if worker else 0
            self._rng = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=place))
        elif worker and worker.seed != self._worker_seed:
            self._worker_seed = worker.seed
            self._rng = np.random.default_rng([int(self._rng.integers(2**63)), worker.seed])
        self._drawn += 1
        return self.draw(self._rng, self.batch_size)

    def sample(self) -> Batch:
        """Return the next batch. Its `indices` say which items of `data` it holds."""
        return self.fetch(self.next_draw())

    @property
    def draws(self) -> "Draws":
        """For a `DataLoader`'s `sampler`: its workers then only read what is drawn here."""
        return Draws(self)

    def __len__(self) -> int:
        return self._batches or math.ceil(self.item_count / (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[Batch]:
        for _ in self.new_pass():
            yield self.sample()

    def new_pass(self) -> range:
        """Start a pass, or go on with the one in which a state was saved. Returns its batches."""
        is_inside = self._pass_start is not None and self._drawn - self._pass_start < len(self)
        if self._pass_start is None or not (self._is_resumed and is_inside):
            self._pass_start = self._drawn
        self._is_resumed = False
        return range(self._drawn - self._pass_start, len(self))

    def remembered_draw(self) -> Draw:
        self._earlier.append((self._drawn, self._rng.bit_generator.state))
        return self.next_draw()

    def state_dict(self, after: int | None = None) -> State:
        """Return all that decides the next batches, to keep in a checkpoint.

        Args:
            after: How many batches have been trained on in all. Give it with a `DataLoader`, which
                draws some ahead. Default: as many as have been drawn.
        """
        states = dict(self._earlier) | {self._drawn: self._rng.bit_generator.state}
        drawn = self._drawn if after is None else after
        if drawn not in states:
            raise UsageError(
                f"after is {after:,}, but this sampler has drawn {self._drawn:,} batches. Count "
                "them from the start of the run, and give a DataLoader sampler=sampler.draws."
            )
        return {
            "sampler": self._identity(),
            "drawn": drawn,
            "pass_start": None if self._pass_start is None else min(self._pass_start, drawn),
            "generator": dict(states[drawn]),
            "contents": self.contents(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where a sampler with the same data and options was. Any rank's state will do.

        Args:
            state: What its `state_dict` returned.
        """
        ours, theirs = self._identity(), state.get("sampler", {})
        for key, value in ours.items():
            if theirs.get(key) != value:
                raise DataError(
                    f"This state is of a sampler whose {key} is {theirs.get(key)}, not {value}. "
                    "Make the sampler as it was made then."
                )
        self.restore(state["contents"])
        self._rng.bit_generator.state = state["generator"]
        self._drawn, self._pass_start, self._is_resumed = state["drawn"], state["pass_start"], True
        self._earlier.clear()

    def _identity(self) -> State:
        return {
            "class": type(self).__name__,
            "number of items": self.item_count,
            "batch_size": self.batch_size,
            "seed": self._seed,
        }

    def contents(self) -> State:
        """Return what changes in this kind of sampler, beside its random numbers."""
        return {}

    def restore(self, contents: State) -> None:  # noqa: B027
        """Take back what `contents` returned."""

    def __getitem__(self, key: int | Draw) -> Batch:
        """For a `DataLoader`. Any number gives a new batch, so that no epoch repeats another."""
        return self.fetch(key) if isinstance(key, dict) else self.sample()


@dataclass(frozen=True)
class Draws:
    """The draws of one pass over a sampler, made anew for each pass."""

    sampler: Sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Draw]:
        # A pass starts only with its first draw: a `DataLoader` makes iterators that it never uses.
        for _ in self.sampler.new_pass():
            yield self.sampler.remembered_draw()


def as_bytes(values: Array) -> bytes:
    """Return an array in the form that a `State` can hold."""
    file = io.BytesIO()
    np.save(file, values, allow_pickle=False)
    return file.getvalue()


def from_bytes(stored: bytes) -> Array:
    values: Array = np.load(io.BytesIO(stored), allow_pickle=False)
    return values
