"""The criteria that `select` and `mask` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeAlias, TypedDict

import numpy as np

from offlinekit.base.messages import DataError, UsageError, counted, listing, log
from offlinekit.base.options import Option
from offlinekit.base.types import TEXT, BoolArray, IndexArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.reduce import real_lengths
from offlinekit.edits.affine import Affine, composed
from offlinekit.fields import views
from offlinekit.fields.choices import Indices, Size, indices, parse_indices
from offlinekit.measure.syntax import Expression
from offlinekit.measure.variables import Variables, classes_of
from offlinekit.stages import steps as idle
from offlinekit.stages import steps as step_rules

_EPISODE_CRITERIA = {"episodes", "where", "top", "ranks", "sample"}
_STEP_CRITERIA = {
    *("stop_at_success", "drop_idle", "where_step"),
    *("first", "last", "stride", "sample_steps"),
}

Expressed: TypeAlias = Annotated[str | None, Option("EXPR", check=Expression.parse)]
Positions: TypeAlias = Annotated[Indices | None, Option("A:B", check=parse_indices)]
Sized: TypeAlias = Annotated[str | int | float | None, Option("SIZE", check=Size.parse)]
Steps: TypeAlias = Annotated[int | None, Option("K", least=1)]


class Criteria(TypedDict, total=False):
    """Each acts within what the ones before it left. A stage gets them all, set or not.

    Args:
        mask: Start from this mask. With several, from what they share.
        episodes: Episodes by position, as in 0:200 or 3,7,-1. From Python also a slice, a range, a
            list of positions, or a boolean for each episode.
        where: Episodes for which this expression holds.
        top: The best episodes: 25, 10%, all, or a budget of steps: 5000steps, 10%steps.
        ranks: Episodes by rank, the best being 0: 1::5 is every fifth from the second best.
        by: What `top` and `ranks` rank by.
        discount: The discount of discounted_return.
        sample: Episodes at random; sizes as for `top`.
        per: Apply `top`, `ranks` and `sample` to each value of this expression by itself, such as
            each task. A size is then the most that each gives.
        stop_at_success: Steps up to each episode's first success.
        drop_idle: Steps at which the robot is not idle: by DROID's movement_enabled (the default),
            by motion of the observations, or by the rule of openpi or of openvla.
        idle_field: What that rule looks at, in place of its own choice: a field, group or glob, or
            an expression such as observations/state[0:7].
        idle_threshold: A smaller change, or for openvla a smaller action, is idle. Default: 0.001,
            and 0.0001 for openvla.
        idle_steps: By motion and by openpi's rule, a pause of fewer steps stays.
        where_step: Steps for which this expression holds.
        first: This many steps from the start of each episode.
        last: This many steps from the end of each episode.
        stride: Every K-th step, each as an episode of its own. Self-loops stay. To lower the rate
            of whole episodes, use the resample stage.
        random_offset: Start each episode's `stride` at random.
        sample_steps: Steps at random, from all episodes together: 500, 10% or all.
        invert: All that the criteria did not choose, within `mask`.
        seed: The seed of random draws.
    """

    mask: Annotated[Sequence[str], Option("NAME")]
    episodes: Positions
    where: Expressed
    top: Sized
    ranks: Positions
    by: Annotated[
        str, Option("EXPR", check=Expression.parse, needs=("top", "ranks"), default="return")
    ]
    discount: Annotated[float, Option("G", least=0, most=1, default=0.99)]
    sample: Sized
    per: Annotated[
        str | None, Option("EXPR", check=Expression.parse, needs=("top", "ranks", "sample"))
    ]
    stop_at_success: bool
    drop_idle: Annotated[idle.IdleRule | bool | None, Option(bare="movement")]
    idle_field: Annotated[str | None, Option("FIELD", needs=("drop_idle",))]
    idle_threshold: Annotated[float | None, Option("X", least=0, needs=("drop_idle",))]
    idle_steps: Annotated[int, Option("K", least=1, default=idle.SHORTEST_PAUSE)]
    where_step: Expressed
    first: Steps
    last: Steps
    stride: Steps
    random_offset: Annotated[bool, Option(needs=("stride",))]
    sample_steps: Sized
    invert: bool
    seed: Annotated[int, Option("N", least=0, default=0, recorded=False)]


@dataclass(frozen=True, eq=False)
class Chosen:
    """A bool per episode; or, where single steps were chosen, a bool per step."""

    flags: BoolArray
    by_step: bool

    @property
    def noun(self) -> str:
        return "step" if self.by_step else "episode"


def check_criteria(given: Mapping[str, Any], *, need_some: bool = True) -> None:
    texts = [value for value in given.values() if isinstance(value, str)]
    if "discount" in given and not any("discounted_return" in text for text in texts):
        raise UsageError("--discount goes with discounted_return, as in --by discounted_return.")
    if "idle_steps" in given and given.get("drop_idle") not in ("motion", "openpi"):
        raise UsageError("--idle-steps goes with --drop-idle motion or --drop-idle openpi.")
    if "idle_threshold" in given and given["drop_idle"] == "movement":
        raise UsageError("--idle-threshold goes with a rule that measures, as --drop-idle motion.")
    if need_some and not given.keys() & {"mask", *_EPISODE_CRITERIA, *_STEP_CRITERIA}:
        raise UsageError("Give a criterion, such as --mask, --episodes, --where or --top.")


def is_random(criteria: Criteria) -> bool:
    return bool(_given(criteria) & {"sample", "random_offset", "sample_steps"})


def _given(criteria: Criteria) -> set[str]:
    return {name for name, value in criteria.items() if value is not None and value is not False}


def choose(dataset: Dataset, criteria: Criteria) -> Chosen:
    """Apply the criteria. Choosing nothing is an error."""
    given = _given(criteria)
    within, step_mask = _masked(dataset, criteria["mask"])
    flags = np.zeros(dataset.episodes, bool)
    flags[_episodes(dataset, np.flatnonzero(within), criteria)] = True
    by_step = step_mask is not None or bool(given & _STEP_CRITERIA)
    if by_step:
        within = np.repeat(within, dataset.lengths)
        if step_mask is not None:
            within &= step_mask
        flags = _steps(dataset, np.repeat(flags, dataset.lengths) & within, criteria)
    if criteria["invert"]:
        # With nothing but a mask to go by, it is the mask that is inverted.
        flags = within & ~flags if given & (_EPISODE_CRITERIA | _STEP_CRITERIA) else ~flags
    chosen = Chosen(flags, by_step)
    if not flags.any():
        in_mask = f" ({within.sum():,} in the mask)" if criteria["mask"] else ""
        raise DataError(
            f"{dataset.name}: the criteria choose none of its {counted(len(flags), chosen.noun)}"
            f"{in_mask}. Loosen them; `info` shows the range of returns and lengths."
        )
    return chosen


def _masked(dataset: Dataset, names: Sequence[str]) -> tuple[BoolArray, BoolArray | None]:
    """Return the episodes that the masks share and, if any is a step mask, the steps."""
    episodes, steps = np.ones(dataset.episodes, bool), None
    for name in names:
        if name in dataset.episode_masks:
            episodes &= dataset.episode_masks[name]
        elif name in dataset.step_masks:
            flags = step_rules.read_flags(dataset.step_masks[name])
            steps = flags if steps is None else steps & flags
        else:
            known = listing([*dataset.episode_masks, *dataset.step_masks])
            raise DataError(
                f"{dataset.name}: there is no mask {name!r}. Its masks: {known}. "
                "Make one with `offlinekit mask`."
            )
    if steps is not None:
        episodes &= np.logical_or.reduceat(steps, dataset.first_rows)
    return episodes, steps


def _episodes(dataset: Dataset, left: IndexArray, criteria: Criteria) -> IndexArray:
    """Narrow down the episodes `left`, which stay in file order."""
    if (positions := criteria["episodes"]) is not None:
        left = left[
            np.unique(indices(positions, "--episodes", len(left), "episodes", dataset.name))
        ]
    if (condition := criteria["where"]) is not None:
        variables = Variables(dataset, criteria["discount"])
        left = left[variables.episodes_where(condition, "--where")[left]]
    if criteria["top"] is not None or criteria["ranks"] is not None:
        left = _by_rank(dataset, left, criteria)
    if (size := criteria["sample"]) is not None:
        shuffled = np.random.default_rng(criteria["seed"]).permutation(left)
        lengths = real_lengths(dataset)[shuffled]
        taken = _front(dataset, shuffled, lengths, Size.parse(size, "--sample"), None, criteria)
        _warn_if_parted(Wholes(dataset), shuffled[taken], shuffled[~taken], "--sample")
        left = np.sort(shuffled[taken])
    return left


def _by_rank(dataset: Dataset, left: IndexArray, criteria: Criteria) -> IndexArray:
    """Apply `top` and `ranks`. Ties go to the earlier; NaN and missing values come last."""
    variables = Variables(_with_plain_rewards(dataset), criteria["discount"], rounds_sums=False)
    score = variables.per_episode(criteria["by"], "--by")
    if score.values.dtype == TEXT:
        raise UsageError(f"--by needs a number per episode, and {criteria['by']} is text.")
    # Sort by place among the distinct scores: negating the scores themselves could overflow.
    places = np.unique(score.values, return_inverse=True)[1]
    keys = np.where(score.missing | np.isnan(score.values), 1, -places)

    # A function over whole episodes, such as `total`, ranks those. Any other score ranks pieces.
    wholes, expression = Wholes(dataset), variables.parse(criteria["by"], "--by")
    is_shared = np.array_equal(keys, keys[wholes.first_pieces][wholes.of_episode])
    candidates = wholes.of_episode[left] if expression.calls and is_shared else left
    is_first = np.diff(candidates, prepend=-1) > 0
    firsts, candidates = np.flatnonzero(is_first), is_first.cumsum() - 1
    ranked = np.argsort(keys[left[firsts]], kind="stable")

    lengths = np.add.reduceat(real_lengths(dataset)[left], firsts)[ranked]
    size = None if criteria["top"] is None else Size.parse(criteria["top"], "--top")
    is_ahead = _front(dataset, left[firsts][ranked], lengths, size, criteria["ranks"], criteria)
    is_taken = np.isin(candidates, ranked[is_ahead])
    if not variables.has_warned and "length" not in expression.variables:
        _warn_if_parted(wholes, left[is_taken], left[~is_taken], "ranking")
    return left[is_taken]


def _with_plain_rewards(dataset: Dataset) -> Dataset:
    """Take back the offset that `normalize` subtracted from rewards, for the sake of ranking.

    Subtracting the mean reward from each step costs a long episode more than a short one.
    """
    by_source = dataset.manifest.affines_by_source("rewards")
    shifts = np.array([_normalization_offset(steps) for steps in by_source])
    if not shifts.any():
        return dataset
    if any(step.clip and not step.is_edit for steps in by_source for step in steps):
        log.warning(
            f"{dataset.name}: `normalize` clipped the rewards, which can change the ranks of "
            "episodes. Rank them before normalizing."
        )
    per_step = views.per_step(shifts[dataset.columns["source"]], dataset.offsets)
    rewards = views.Mapped(np.add, dataset["rewards"], per_step)
    return dataset.with_rows({"rewards": rewards})


def _normalization_offset(steps: Sequence[Affine]) -> float:
    """Return what `normalize` subtracted, on the scale that the values have after all the steps."""
    places = (place for place, step in enumerate(steps) if not step.is_edit)
    return float(sum(steps[place].offset / composed(steps[place:])[1] for place in places))


def _front(
    dataset: Dataset,
    ordered: IndexArray,
    lengths: IndexArray,
    size: Size | None,
    ranks: Indices | None,
    criteria: Criteria,
) -> BoolArray:
    """Return which of these episodes are among the first `size`, and there at `ranks`."""
    groups, is_taken = [np.arange(len(ordered))], np.zeros(len(ordered), bool)
    if (per := criteria["per"]) is not None:
        key = Variables(dataset, criteria["discount"]).per_episode(per, "--per", single=False)
        classes = classes_of(key).clip(min=-1)[ordered]
        by_class = np.argsort(classes, kind="stable")
        groups = np.split(by_class, np.flatnonzero(np.diff(classes[by_class])) + 1)
        size = size and replace(size, is_ceiling=True)
    for group in groups:
        if size is not None:
            group = group[: size.of_episodes(lengths[group], dataset.name)]
        if ranks is not None:
            group = group[indices(ranks, "--ranks", len(group), "ranked episodes", dataset.name)]
        is_taken[group] = True
    return is_taken


def _warn_if_parted(wholes: Wholes, taken: IndexArray, others: IndexArray, what: str) -> None:
    if len(wholes) == wholes.dataset.episodes:
        return
    parted = np.intersect1d(wholes.of_episode[taken], wholes.of_episode[others])
    if len(parted):
        log.warning(
            f"{wholes.dataset.name}: {what} takes pieces of episodes one by one, and took only "
            f"some of those of {counted(len(parted), 'episode')}. For whole episodes, choose them "
            "before the `select` that cut them."
        )


def _steps(dataset: Dataset, kept: BoolArray, criteria: Criteria) -> BoolArray:
    """Narrow down the steps `kept`.

    A self-loop is no step, so no rule counts or tests it: it stays if the step that enters it does,
    whatever the stride. Only a `where_step` that names `absorbing` decides for itself.
    """
    offsets = dataset.offsets
    loops = dataset.last_rows[dataset.ends_in_loop]
    loops = loops[kept[loops]]
    is_entered = kept[loops - 1] & ~np.isin(loops, dataset.first_rows)
    kept[loops] = False
    if criteria["stop_at_success"]:
        kept = step_rules.until_success(kept, dataset)
    if (rule := criteria["drop_idle"]) is not None:
        settings = criteria["idle_field"], criteria["idle_threshold"], criteria["idle_steps"]
        active = idle.active(dataset, str(rule), *settings)
        if rule == "motion" and active.all():
            log.info("No step is idle. If some column never rests, name others with --idle-field.")
        kept &= active
    if (condition := criteria["where_step"]) is not None:
        variables = Variables(dataset, criteria["discount"])
        test = variables.steps_where(condition, "--where-step")
        kept = step_rules.where(kept, test, offsets)
        if "absorbing" in variables.parse(condition, "--where-step").variables:
            loops = loops[test.take(loops)]
            is_entered = np.zeros(len(loops), bool)
    if (count := criteria["first"]) is not None:
        kept = step_rules.first(kept, offsets, count)
    if (count := criteria["last"]) is not None:
        kept = step_rules.last(kept, offsets, count)
    loops = loops[kept[loops - 1] | ~is_entered]
    if (stride := criteria["stride"]) is not None:
        stride = min(stride, 1 << 31)
        rng = np.random.default_rng([criteria["seed"], 1])
        phases = rng.integers(stride if criteria["random_offset"] else 1, size=dataset.episodes)
        kept = step_rules.strided(kept, offsets, stride, phases)
    if (size := criteria["sample_steps"]) is not None:
        count = Size.parse(size, "--sample-steps").of(int(kept.sum()), "steps", dataset.name)
        kept = step_rules.sampled(kept, count, np.random.default_rng([criteria["seed"], 3]))
        loops = loops[kept[loops - 1] & ~np.isin(loops, dataset.first_rows)]
    kept[loops] = True
    return kept
