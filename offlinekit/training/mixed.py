"""Batches that take an exact number of rows from each of several samplers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Annotated, Any, TypeAlias

import numpy as np

from offlinekit import io
from offlinekit.base.messages import DataError, UsageError, counted, listing
from offlinekit.base.options import Option, with_options_of
from offlinekit.base.types import IndexArray
from offlinekit.dataset.agree import TRAINED_ON, made_to_agree
from offlinekit.fields import paths
from offlinekit.training.batches import Batch, map_arrays
from offlinekit.training.buffer import ReplayBuffer
from offlinekit.training.items import Items
from offlinekit.training.samplers import UniformSampler
from offlinekit.training.selection import ADVICE, require_one_each
from offlinekit.training.stream import (
    BatchCount,
    Draw,
    Rank,
    Sampler,
    Seed,
    State,
    WorldSize,
    require_main_process,
)

# Given a count, returns a batch of that many rows: the `sample` of a replay buffer, say.
BatchFunction: TypeAlias = Callable[[int], Mapping[str, Any]]

# What these arrays hold in the rows of a part that has none of its own.
_STAND_INS = {"indices": np.int64(-1), "importance_weights": np.float32(1)}
_ADVICE = ADVICE._replace(pad="pad=True, on one sampler that is given the list of them")


@with_options_of()
class MixedSampler(Sampler):
    """Batches with exact shares from several parts, such as RLPD's offline and online halves.

    The parts' rows are spread evenly through a batch, so that a slice of it has the same shares.
    With two equal shares, the first part has the even rows and the second the odd ones. A batch has
    the arrays that all the parts give, and `part`, each row's place in `parts`. The parts must
    agree in their observations, actions and rewards, as the inputs of `mix` must.

    Args:
        parts: Each is a sampler, which draws by its own rule but with the size and seed given
            here; a `ReplayBuffer`; `Windows`, `Transitions` or a source, to draw from uniformly; or
            a function that returns a batch of as many rows as it is asked for.
        batch_size: The number of rows in a batch.
        shares: A number for each part, in proportion to which it has rows. They are rounded once,
            to `counts`. Default: equal shares.
        per_source: Let each part keep its own scales, rate and forms, as different robots do.
        seed: The same seed gives the same batches.
        batches: How many batches one pass gives. Default: enough for all the processes together
            to cover the data once.
        rank: Which process of a distributed job this is. Each draws its own batches. Default:
            what `torch.distributed`, torchrun, srun or mpirun says.
        world_size: How many processes the job has. Default: likewise.
    """

    def __init__(
        self,
        parts: Sequence[Sampler | Items | io.Data | BatchFunction],
        batch_size: int = 256,
        *,
        shares: Annotated[Sequence[float] | None, Option(least=0)] = None,
        per_source: bool = False,
        seed: Seed = 0,
        batches: BatchCount = None,
        rank: Rank = None,
        world_size: WorldSize = None,
    ) -> None:
        if not isinstance(parts, list | tuple) or not parts:
            raise UsageError("parts takes a list of samplers, datasets or functions.")
        self.parts = [
            part
            if isinstance(part, Sampler) or callable(part)
            else UniformSampler(part, world_size=1)
            for part in parts
        ]
        samplers = [part for part in self.parts if isinstance(part, Sampler)]
        super().__init__(
            max(1, sum(s.item_count for s in samplers)), batch_size, seed, batches, rank, world_size
        )
        self._shares = np.ones(len(parts)) if shares is None else np.array(shares)
        require_one_each("shares", self._shares.size, len(parts), "part")
        self.counts = self._counts(self.batch_size)

        data = _items_in(samplers)
        _require_agreement(data, per_source)
        # A place of `label_id` must mean the same in every row.
        self._left_out = {"label_id"} if len({each.labels for each in data}) > 1 else set()

    def _counts(self, size: int) -> tuple[int, ...]:
        """Round the shares down, and give the rows that are left to the largest remainders."""
        if not self._shares.any():
            raise UsageError("Every share is 0, so nothing can be drawn.")
        exact = self._shares * size / self._shares.sum()
        counts = np.floor(exact).astype(np.int64)
        counts[np.argsort(counts - exact, kind="stable")[: size - counts.sum()]] += 1
        starved = np.flatnonzero((counts == 0) & (exact > 0))
        if len(starved):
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
        _require_in_all(batches)
        order, joined = _spread_evenly(counts), {}
        for name in next(iter(batches.values())):
            arrays = {place: batch[name] for place, batch in batches.items() if name in batch}
            if len(arrays) == len(batches) and name not in self._left_out:
                joined[name] = _joined(name, arrays, counts, order)
        return joined

    def contents(self) -> State:
        states = [part.state_dict() for part in self.parts if isinstance(part, Sampler)]
        return {"counts": list(self.counts), "parts": states}

    def restore(self, contents: State) -> None:
        if contents["counts"] != list(self.counts):
            raise DataError(
                f"This state is of a sampler whose counts are {contents['counts']}, not "
                f"{list(self.counts)}. Make the sampler as it was made then."
            )
        samplers = [part for part in self.parts if isinstance(part, Sampler)]
        for part, state in zip(samplers, contents["parts"], strict=True):
            part.load_state_dict(state)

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


def _items_in(samplers: Sequence[object]) -> list[Items]:
    """Return what some samplers draw from, however deeply they are mixed."""
    data = []
    for sampler in samplers:
        if isinstance(sampler, MixedSampler):
            data += _items_in(sampler.parts)
        elif isinstance(sampler, UniformSampler | ReplayBuffer):
            data.append(sampler.data)
    return data


def _require_agreement(data: Sequence[Items], per_source: bool) -> None:
    """Refuse parts that could not be joined into one dataset."""
    if len(data) < 2:
        return
    datasets = []
    for each in data:
        fields = [path for path in each.reader.paths if paths.root_of(path) in TRAINED_ON]
        # Each part may choose its steps in its own way.
        dataset = replace(each.dataset, step_masks={})
        datasets.append(dataset.with_fields(fields or dataset.paths("observations")))
    made_to_agree(datasets, per_source=per_source, advice=_ADVICE)
    first, *others = (each.reader.actions for each in data)
    for actions in others:
        if actions != first:
            raise DataError(
                f"One part joins its actions in the order {listing(first)}, and another in the "
                f"order {listing(actions)}. Give each the same `actions`."
            )


def _require_in_all(batches: Mapping[int, Batch]) -> None:
    """Other arrays are left out where a part lacks them, but no trainer can do without these."""
    for name in (*TRAINED_ON, "discounts"):
        lacking = [place for place, batch in batches.items() if name not in batch]
        if not lacking:
            continue
        if name == "observations":
            raise DataError("A part's batch has no `observations`. Give it arrays under our names.")
        if len(lacking) == len(batches):
            continue
        if name == "discounts":
            raise DataError(
                "Only some parts have `discounts`, so the rows of a batch would need different "
                "targets. Give each part an n_step, if only of 1, or have its function return them."
            )
        raise DataError(
            "Part {place} gives no `{name}`, but another does. Have it return them, or leave them "
            "out of the others with {how}.",
            place=lacking[0],
            name=name,
            how=ADVICE.drop([name]),
        )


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
        group = {}
        for key in first:
            members = {place: values[key] for place, values in parts.items()}
            group[key] = _joined(f"{name}/{key}", members, counts, order)
        return group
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
    array = np.asarray(values)
    # Pixels from 0 to 255 must not be promoted to lie beside those that `scale_images` gave.
    are_pixels = array.dtype == np.uint8 and array.ndim > 2
    return f"{'uint8 pixels' if are_pixels else 'rows'} of shape {array.shape[1:]}"
