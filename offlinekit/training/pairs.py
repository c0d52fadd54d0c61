"""Two windows and which of them is preferred, to learn a reward from."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from offlinekit.base.messages import DataError, UsageError, listing
from offlinekit.base.options import Option, with_options_of
from offlinekit.base.types import Array, FloatArray, IndexArray, PathLike
from offlinekit.training.batches import Batch
from offlinekit.training.stream import BatchCount, Draw, Rank, Sampler, Seed, WorldSize
from offlinekit.training.windows import Windows

_COLUMNS = ("first_episode", "first_step", "second_episode", "second_step", "preference")


@with_options_of()
class Pairs(Sampler):
    """Batches of two windows, `first` and `second`, and a `preference` between them.

    That is 0 where the first is preferred, 1 where the second is, and 0.5 for a tie. Unless it
    comes from `preferences`, the window whose real steps have the larger sum of rewards wins.

    Args:
        windows: The segments that are compared.
        batch_size: The number of pairs in a batch.
        count: Draw and label this many pairs once, and make all batches of those: a budget of
            feedback. Default: each batch has new pairs.
        tie: Sums that differ by no more than this are a tie. They are taken before `normalize`.
        noise: The chance that a label is replaced by either of the other two.
        preferences: Given pairs: a table such as a CSV file, or a dict of arrays, with the columns
            first_episode, first_step, second_episode, second_step and preference.
        seed: The same seed gives the same pairs, labels and batches.
        batches: How many batches one pass gives. Default: enough to cover the pairs once.
        rank: Which process of a distributed job this is, as for `UniformSampler`.
        world_size: How many processes the job has.
    """

    def __init__(
        self,
        windows: Windows,
        batch_size: int = 256,
        *,
        count: Annotated[int | None, Option(least=1)] = None,
        tie: Annotated[float, Option(least=0)] = 0.0,
        noise: Annotated[float, Option(least=0, most=1)] = 0.0,
        preferences: PathLike | Mapping[str, Any] | None = None,
        seed: Seed = 0,
        batches: BatchCount = None,
        rank: Rank = None,
        world_size: WorldSize = None,
    ) -> None:
        if not isinstance(windows, Windows):
            raise UsageError("Pairs compares windows. Give it Windows(source, seq_length=...).")
        if preferences is not None and (count or tie):
            raise UsageError(
                "preferences gives the pairs and their labels. Leave out count and tie."
            )
        self.data, self._tie, self._noise = windows, tie, noise
        # Apart from the batches' generator, and the same for every rank.
        rng = np.random.default_rng(np.random.SeedSequence(seed).spawn(1)[0])
        self._pairs: Draw | None = None
        if preferences is not None:
            self._pairs = self._given(preferences, rng)
        elif "rewards" not in windows.reader.others:
            raise DataError(
                f"{windows.dataset.name}: the windows have no rewards to be compared by. Have them "
                "among the `fields`, or give `preferences`."
            )
        elif count:
            self._pairs = self._new(rng, count)
        items = len(windows) if self._pairs is None else len(self._pairs["preference"])
        super().__init__(items, batch_size, seed, batches, rank, world_size)

    @property
    def table(self) -> dict[str, Array]:
        """The pairs of `count` or `preferences`, in the columns that `preferences` takes."""
        if self._pairs is None:
            raise UsageError("Each batch has new pairs. For a fixed set of them, give `count`.")
        first, second = (self.data.positions_of(self._pairs[side]) for side in ("first", "second"))
        return dict(zip(_COLUMNS, (*first, *second, self._pairs["preference"]), strict=True))

    def _new(self, rng: np.random.Generator, count: int) -> Draw:
        first, second = rng.integers(len(self.data), size=(2, count))
        lead = self.data.returns_of(second) - self.data.returns_of(first)
        if np.isnan(lead).any():
            raise DataError(
                f"{self.data.dataset.name}: its rewards hold NaN, so windows cannot be compared. "
                "Find them with `check`."
            )
        labels = np.where(np.abs(lead) <= self._tie, 0.5, lead > 0)
        return {"first": first, "second": second, "preference": self._with_noise(labels, rng)}

    def _given(self, preferences: PathLike | Mapping[str, Any], rng: np.random.Generator) -> Draw:
        name, columns = "preferences", preferences
        if not isinstance(columns, Mapping):
            name, columns = os.fspath(columns), _read_columns(columns)
        lacking = [title for title in _COLUMNS if title not in columns]
        if lacking:
            raise DataError(f"{name} has no column {lacking[0]}. It needs {listing(_COLUMNS)}.")
        *places, labels = (np.asarray(columns[title], np.float64) for title in _COLUMNS)
        if labels.ndim != 1 or not labels.size or any(x.shape != labels.shape for x in places):
            raise DataError(f"{name}: each column must have one number for each pair.")
        is_sound = (labels >= 0) & (labels <= 1) & (np.mod(places, 1) == 0).all(axis=0)
        if not is_sound.all():
            raise DataError(
                f"{name}: pair {is_sound.argmin() + 1} needs whole numbers for its episodes and "
                "steps, and a preference from 0 (the first) to 1 (the second). Mend or remove it."
            )
        numbers: IndexArray = np.array(places, np.int64)
        return {
            "first": self.data.indices_at(numbers[0], numbers[1]),
            "second": self.data.indices_at(numbers[2], numbers[3]),
            "preference": self._with_noise(labels, rng),
        }

    def _with_noise(self, labels: FloatArray, rng: np.random.Generator) -> Array:
        if self._noise:
            others = (np.rint(2 * labels) + rng.integers(1, 3, len(labels))) % 3 / 2
            labels = np.where(rng.random(len(labels)) < self._noise, others, labels)
        return labels.astype(np.float32)

    def draw(self, rng: np.random.Generator, count: int) -> Draw:
        if self._pairs is None:
            return self._new(rng, count)
        chosen = rng.integers(self.item_count, size=count)
        return {name: values[chosen] for name, values in self._pairs.items()}

    def fetch(self, draw: Draw) -> Batch:
        batch = {side: self.data[draw[side]] for side in ("first", "second")}
        return batch | self.data.cast({"preference": draw["preference"]})


def _read_columns(path: PathLike) -> dict[str, Any]:
    # Only those who give a file pay for importing the readers of tables.
    from offlinekit.formats.tables.cells import Table, as_numbers
    from offlinekit.formats.tables.files import read_table
    from offlinekit.formats.tables.options import TableOptions

    def spelling(title: str) -> str:
        return title.lower().replace(" ", "_")

    name = os.fspath(path)
    table = read_table(Path(path), name, lambda title: spelling(title) in _COLUMNS, TableOptions())
    if not isinstance(table, Table):
        return dict(table.tree) if isinstance(table.tree, Mapping) else {}
    columns = {}
    for title, column in table.columns.items():
        if spelling(title) not in _COLUMNS:
            continue
        column = as_numbers(column)
        if column.spoilt or np.asarray(column.values).dtype.kind not in "biuf":
            row, fault = column.spoilt or (0, "holds text, and must hold numbers")
            raise DataError(f"{name}: {table.place(row)}: {title} {fault}.")
        columns[spelling(title)] = column.values
    return columns
