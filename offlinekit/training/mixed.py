"""Batches that take an exact number of rows from each of several samplers."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from offlinekit import io
from offlinekit.base.messages import DataError, UsageError, counted, listing
from offlinekit.base.types import IndexArray
from offlinekit.edits.affine import Affine, from_normalization
from offlinekit.training.batches import Batch, map_arrays
from offlinekit.training.items import Items
from offlinekit.training.samplers import (
    Draw,
    Sampler,
    UniformSampler,
    require_main_process,
)
from offlinekit.training.selection import require_one_each
from offlinekit.training.sum_tree import as_weights

# Given a count, returns a batch of that many rows: the `sample` of a replay buffer, say.
BatchFunction: TypeAlias = Callable[[int], Mapping[str, Any]]

# What these arrays hold in the rows of a part that has none of its own.
_STAND_INS = {"indices": np.int64(-1), "importance_weights": np.float32(1)}


class MixedSampler(Sampler):
    """Batches with exact shares from several parts, such as RLPD's offline and online halves.

    The parts' rows are spread evenly through a batch, so that a slice of it has the same shares.
    With two equal shares, the first part has the even rows and the second the odd ones. A batch has
    the arrays that all the parts give, and `part`, each row's place in `parts`.

    Args:
        parts: Each is a sampler, which draws by its own rule but with the size and seed given
            here; `Windows`, `Transitions` or a source, to draw from uniformly; or a function that
            returns a batch of as many rows as it is asked for, such as a replay buffer's `sample`.
        batch_size: The number of rows in a batch.
        shares: A number for each part, in proportion to which it has rows. They are rounded once,
            to `counts`. Default: equal shares.
        per_source: Let the parts be normalized differently, as different robots are.
        seed: The same seed gives the same batches.
        batches: How many batches one pass gives. Default: enough to cover the data once.
    """

    def __init__(
        self,
        parts: Sequence[UniformSampler | Items | io.Data | BatchFunction],
        batch_size: int = 256,
        *,
        shares: Sequence[float] | None = None,
        per_source: bool = False,
        seed: int = 0,
        batches: int | None = None,
    ) -> None:
        if not isinstance(parts, list | tuple) or not parts:
            raise UsageError("parts takes a list of samplers, datasets or functions.")
        self.parts = [
            part if isinstance(part, Sampler) or callable(part) else UniformSampler(part)
            for part in parts
        ]
        samplers = [part for part in self.parts if isinstance(part, Sampler)]
        super().__init__(max(1, sum(s.item_count for s in samplers)), batch_size, seed, batches)
        self._shares = as_weights(np.ones(len(parts)) if shares is None else shares, "shares")
        require_one_each("shares", self._shares.size, len(parts), "part")
        self.counts = self._counts(self.batch_size)

        data = [part.data for part in samplers if isinstance(part, UniformSampler)]
        if not per_source:
            _require_same_scale(data)
        # A place of `label_id` must mean the same in every row.
        self._left_out = {"label_id"} if len({each.labels for each in data}) > 1 else set()

    def _counts(self, size: int) -> tuple[int, ...]:
        """Round the shares down, and give the rows that are left to the largest remainders."""
        if not self._shares.any():
            raise UsageError("Every share is 0, so nothing can be drawn.")
        exact = self._shares.ravel() * size / self._shares.sum()
        counts = np.floor(exact).astype(np.int64)
        counts[np.argsort(counts - exact, kind="stable")[: size - counts.sum()]] += 1
        if len(starved := np.flatnonzero((counts == 0) & (exact > 0))):
            raise UsageError(
                f"Part {starved[0]} would have none of a batch's {counted(size, 'row')}. "
                "Give it a larger share, or use larger batches."
            )
        return tuple(counts.tolist())

    def draw(self, rng: np.random.Generator, count: int) -> Draw:
        counts = self.counts if count == self.batch_size else self._counts(count)
        draws = {}
        for place, (part, rows) in enumerate(zip(self.parts, counts, strict=True)):
            if rows and isinstance(part, Sampler):
                draws[place] = part.draw(rng, rows)
            elif rows and callable(part):
                require_main_process("the rows that a replay buffer gains")
                draws[place] = dict(part(rows))
        return {"counts": counts, "draws": draws}

    def fetch(self, draw: Draw) -> Batch:
        counts, batches = draw["counts"], {}
        for place, own in draw["draws"].items():
            part = self.parts[place]
            batches[place] = part.fetch(own) if isinstance(part, Sampler) else dict(own)
            batches[place]["part"] = np.full(counts[place], place)
        for name, value in _STAND_INS.items():
            if any(name in batch for batch in batches.values()):
                for place, batch in batches.items():
                    batch.setdefault(name, np.full(counts[place], value))
        first, *others = batches.values()
        shared = [n for n in first if n not in self._left_out and all(n in b for b in others)]
        if "observations" not in shared:
            raise DataError("A part's batch has no `observations`. Give it arrays under our names.")
        if "discounts" not in shared and any("discounts" in batch for batch in batches.values()):
            raise DataError(
                "Only some parts have `discounts`, so the rows of a batch would need different "
                "targets. Give each part an n_step, if only of 1, or have its function return them."
            )
        order = _spread_evenly(counts)
        return {
            name: _joined(name, {place: b[name] for place, b in batches.items()}, counts, order)
            for name in shared
        }

    def split(self, batch: Batch) -> list[Batch]:
        """Return each part's rows as a batch of its own: the expert and the union batch, say.

        Args:
            batch: One of this sampler's batches.
        """
        places = range(len(self.parts))
        return [map_arrays(itemgetter(batch["part"] == place), batch) for place in places]


def _spread_evenly(counts: Sequence[int]) -> IndexArray:
    """Return an order for the parts' rows, laid end to end, that spreads each over the whole."""
    fractions = [(np.arange(count) + 0.5) / count for count in counts if count]
    return np.argsort(np.concatenate(fractions), kind="stable")


def _joined(name: str, parts: Mapping[int, Any], counts: Sequence[int], order: IndexArray) -> Any:
    """Join one array, or one dict of arrays, of each part."""
    (_, first), *others = parts.items()
    for place, values in others:
        if _form(values) != _form(first):
            raise DataError(
                f"{name} has {_form(first)} in one part but {_form(values)} in part {place}. "
                "Give the parts the same fields and options."
            )
    if isinstance(first, Mapping):
        return {
            key: _joined(f"{name}/{key}", {p: v[key] for p, v in parts.items()}, counts, order)
            for key in first
        }
    for place, values in parts.items():
        if np.shape(values)[:1] != (counts[place],):
            raise DataError(
                f"Part {place} was asked for {counted(counts[place], 'row')}, but its {name} has "
                f"shape {np.shape(values)}. Return as many rows as are asked for."
            )
    return np.concatenate(list(parts.values())).take(order, axis=0)


def _form(values: Any) -> str:
    if isinstance(values, Mapping):
        return f"the members {listing(sorted(values), most=len(values))}"
    return f"rows of shape {np.shape(values)[1:]}"


def _require_same_scale(data: Sequence[Items]) -> None:
    for one, other in pairwise(data):
        for path in (path for path in one.reader.paths if path in other.reader.paths):
            if _normalization(one, path) != _normalization(other, path):
                raise DataError(
                    f"{path} is normalized differently in {one.dataset.name} and "
                    f"{other.dataset.name}. Normalize the data once and draw both parts from that, "
                    "or give one the other's figures: stats=other.data.stats. For different "
                    "robots, add per_source=True."
                )


def _normalization(data: Items, path: str) -> list[Affine]:
    return from_normalization(data.dataset.manifest.affines(path))
