"""The criteria that `select` and `mask` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias, TypedDict

import numpy as np

from offlinekit.core.absorbing import ends_in_loop
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, counted, listing
from offlinekit.core.expressions import Expression
from offlinekit.core.indices import Indices, indices, parse_indices
from offlinekit.core.parameters import Option
from offlinekit.core.types import TEXT, BoolArray, IndexArray
from offlinekit.stages.toolkit import step_rules
from offlinekit.stages.toolkit.sizes import Size
from offlinekit.statistics.per_episode import real_lengths
from offlinekit.statistics.variables import Variables

EPISODE_CRITERIA = ("mask", "episodes", "where", "top", "sample")
STEP_CRITERIA = ("stop_at_success", "drop_idle", "where_step", "first", "last", "stride")


@dataclass(frozen=True, eq=False)
class Chosen:
    """A bool per episode; or, where single steps were chosen, a bool per step."""

    flags: BoolArray
    by_step: bool


Expressed: TypeAlias = Annotated[str | None, Option("EXPR", check=Expression.parse)]
Sized: TypeAlias = Annotated[str | int | float | None, Option("SIZE", check=Size.parse)]
Steps: TypeAlias = Annotated[int | None, Option("K", least=1)]


class Criteria(TypedDict, total=False):
    """Each acts within what the ones before it left. A stage gets them all, set or not.

    Args:
        mask: Start from this mask. With several, from what they share.
        episodes: Episodes by position, as in 0:200 or 3,7,-1. From Python also a slice, a range, a
            list of positions, or a boolean for each episode.
        where: Episodes for which this expression holds.
        top: The best episodes: 25, 10%, or a budget of steps: 5000steps, 10%steps.
        by: What `top` ranks by.
        discount: The discount of discounted_return.
        sample: Episodes at random; sizes as for `top`.
        stop_at_success: Steps up to each episode's first success.
        drop_idle: DROID: steps that are not idle, by movement_enabled (the default) or by openpi's
            rule.
        where_step: Steps for which this expression holds.
        first: This many steps from the start of each episode.
        last: This many steps from the end of each episode.
        stride: Every K-th step. Self-loops stay.
        random_offset: Start each episode's `stride` at random.
        invert: All that the criteria did not choose, within `mask`.
        seed: The seed of random draws.
    """

    mask: Annotated[Sequence[str], Option("NAME")]
    episodes: Annotated[Indices | None, Option("A:B", check=parse_indices)]
    where: Expressed
    top: Sized
    by: Annotated[str, Option("EXPR", check=Expression.parse, needs=("top",), default="return")]
    discount: Annotated[float, Option("G", least=0, most=1, default=0.99)]
    sample: Sized
    stop_at_success: bool
    drop_idle: Annotated[Literal["movement", "openpi"] | bool | None, Option(bare="movement")]
    where_step: Expressed
    first: Steps
    last: Steps
    stride: Steps
    random_offset: Annotated[bool, Option(needs=("stride",))]
    invert: bool
    seed: Annotated[int, Option("N", least=0, default=0)]


def check_criteria(given: Mapping[str, Any], *, need_some: bool = True) -> None:
    texts = [value for value in given.values() if isinstance(value, str)]
    if "discount" in given and not any("discounted_return" in text for text in texts):
        raise UsageError("--discount goes with discounted_return, as in --by discounted_return.")
    if need_some and not given.keys() & {*EPISODE_CRITERIA, *STEP_CRITERIA}:
        raise UsageError("Give a criterion, such as --mask, --episodes, --where or --top.")


def is_random(criteria: Criteria) -> bool:
    return criteria["sample"] is not None or criteria["random_offset"]


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def choose(dataset: Dataset, criteria: Criteria) -> Chosen:
    episodes, step_mask = _masked(criteria, dataset)
    narrowing = {
        name for name in (*EPISODE_CRITERIA[1:], *STEP_CRITERIA) if _is_set(criteria.get(name))
    }
    flags = np.zeros(dataset.episodes, bool)
    flags[_episodes(criteria, dataset, np.flatnonzero(episodes))] = True
    within, by_step = episodes, step_mask is not None or bool(narrowing & {*STEP_CRITERIA})
    if by_step:
        within = np.repeat(episodes, dataset.lengths) & (True if step_mask is None else step_mask)
        flags = _steps(criteria, dataset, np.repeat(flags, dataset.lengths) & within)
    if criteria["invert"]:
        # With nothing but a mask to go by, it is the mask that is inverted.
        flags = within & ~flags if narrowing else ~flags
    if not flags.any():
        noun = "step" if by_step else "episode"
        raise DataError(
            f"{dataset.name}: the criteria choose none of its {counted(len(flags), noun)}"
            f"{f' ({within.sum():,} in the mask)' if criteria['mask'] else ''}. "
            "Loosen them; `info` shows the range of returns and lengths."
        )
    return Chosen(flags, by_step)


def _masked(criteria: Criteria, dataset: Dataset) -> tuple[BoolArray, BoolArray | None]:
    episodes, step_mask = np.ones(dataset.episodes, bool), None
    for name in criteria["mask"]:
        if name in dataset.episode_masks:
            episodes &= dataset.episode_masks[name]
        elif name in dataset.step_masks:
            flags = step_rules.read_flags(dataset.step_masks[name])
            step_mask = flags if step_mask is None else step_mask & flags
        else:
            names = listing([*dataset.episode_masks, *dataset.step_masks])
            raise DataError(
                f"{dataset.name}: there is no mask {name!r}. Its masks: {names}. "
                "Make one with `offlinekit mask`."
            )
    if step_mask is not None:
        episodes &= np.logical_or.reduceat(step_mask, dataset.first_rows)
    return episodes, step_mask


def _episodes(criteria: Criteria, dataset: Dataset, left: IndexArray) -> IndexArray:
    variables = Variables(dataset, criteria["discount"])
    if criteria["episodes"] is not None:
        left = left[
            np.unique(
                indices(criteria["episodes"], "--episodes", len(left), "episodes", dataset.name)
            )
        ]
    if criteria["where"] is not None:
        left = left[variables.episodes_where(criteria["where"], "--where")[left]]
    if criteria["top"] is not None:
        left = _front(
            _ranked(criteria, variables, left), Size.parse(criteria["top"], "--top"), dataset
        )
    if criteria["sample"] is not None:
        shuffled = np.random.default_rng(criteria["seed"]).permutation(left)
        left = _front(shuffled, Size.parse(criteria["sample"], "--sample"), dataset)
    return left


def _ranked(criteria: Criteria, variables: Variables, left: IndexArray) -> IndexArray:
    """Best first. Ties go to the earlier episode; NaN and missing values come last."""
    values, missing = variables.per_episode(criteria["by"], "--by")
    if values.dtype == TEXT:
        raise UsageError(f"--by needs a number per episode, and {criteria['by']} is text.")
    unranked = (missing | (values != values))[left]
    # Ranks, unlike negated values, are exact for every dtype.
    ranks = np.unique(values[left], return_inverse=True)[1]
    return left[np.argsort(np.where(unranked, 1, -ranks), kind="stable")]


def _steps(criteria: Criteria, dataset: Dataset, kept: BoolArray) -> BoolArray:
    """A self-loop is no step: it stays if the step before it does, whatever the stride."""
    loops = dataset.last_rows[ends_in_loop(dataset)]
    loops = loops[kept[loops]]
    entered = kept[loops - 1] & ~np.isin(loops, dataset.first_rows)
    kept[loops] = False
    if criteria["stop_at_success"]:
        kept = step_rules.until_success(kept, dataset)
    if criteria["drop_idle"] is not None:
        kept &= step_rules.active(dataset, str(criteria["drop_idle"]))
    if criteria["where_step"] is not None:
        test = Variables(dataset, criteria["discount"]).steps_where(
            criteria["where_step"], "--where-step"
        )
        kept = step_rules.where(kept, test, dataset.offsets)
    if criteria["first"] is not None:
        kept = step_rules.first(kept, dataset, criteria["first"])
    if criteria["last"] is not None:
        kept = step_rules.last(kept, dataset, criteria["last"])
    loops = loops[kept[loops - 1] | ~entered]
    if criteria["stride"] is not None:
        stride = min(criteria["stride"], 1 << 31)
        spread = stride if criteria["random_offset"] else 1
        offsets = np.random.default_rng([criteria["seed"], 1]).integers(
            spread, size=dataset.episodes
        )
        kept = step_rules.strided(kept, dataset, stride, offsets)
    kept[loops] = True
    return kept


def _front(ordered: IndexArray, size: Size, dataset: Dataset) -> IndexArray:
    """Return the first of some episodes, in file order."""
    return np.sort(ordered[: size.count(real_lengths(dataset)[ordered], dataset.name)])
