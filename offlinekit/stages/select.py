"""Keep some episodes, or some steps, by the criteria that `select` and `mask` share."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeAlias, TypedDict, TypeGuard, Unpack

import numpy as np

from offlinekit.base.messages import DataError, Message, Setting, UsageError, counted, listing, log
from offlinekit.base.options import Option
from offlinekit.base.types import TEXT, BoolArray, IndexArray, PathLike
from offlinekit.dataset import splits
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.reduce import counts_in_figures, real_lengths
from offlinekit.dataset.take import take, take_episodes
from offlinekit.edits.affine import Affine, composed
from offlinekit.fields import views
from offlinekit.fields.choices import Indices, Size, indices, parse_indices
from offlinekit.measure.syntax import Expression
from offlinekit.measure.variables import OF_REWARDS, Variables, classes_of
from offlinekit.stages import idle, lists, steps
from offlinekit.stages.stage import stage

_EPISODE_CRITERIA = ("episodes", "where", "top", "ranks", "sample")
_STEP_CRITERIA = (
    "stop_at_success",
    "trim_idle",
    "drop_idle",
    "where_step",
    "first",
    "last",
    "stride",
    "sample_steps",
)

Condition: TypeAlias = Annotated[
    str | None, Option("EXPR", check=Expression.parse, is_condition=True)
]
Positions: TypeAlias = Annotated[Indices | None, Option("A:B", check=parse_indices)]
Sized: TypeAlias = Annotated[str | int | float | None, Option("SIZE", check=Size.parse)]
Steps: TypeAlias = Annotated[int | None, Option("K", least=1)]


def _is_file(episodes: object) -> TypeGuard[PathLike]:
    """Text that could be positions is taken for those, even if a file has that name."""
    if isinstance(episodes, str):
        return not re.fullmatch(r"[-\d\s:,]*", episodes)
    return isinstance(episodes, os.PathLike)


def _check_episodes(episodes: Any, option: Setting) -> None:
    if not _is_file(episodes):
        parse_indices(episodes, option)
    elif not os.path.isfile(episodes):
        raise UsageError(
            option + f": {os.fspath(episodes)[:200]!r} is neither a file nor a list of positions "
            "such as 0:3,6 or -1."
        )


class Criteria(TypedDict, total=False):
    """Each acts within what the ones before it left. A stage gets them all, set or not.

    Args:
        mask: Start from this mask. With several, from what they share.
        episodes: Episodes by position, as in 0:200 or 3,7,-1; or a file of their numbers or names,
            as `info --episodes` lists them. From Python also a slice, a range, a list of positions,
            or a boolean for each episode.
        where: Episodes for which this expression holds. With several, all of them.
        top: The best episodes: 25, 10%, all, or a budget of steps: 5000steps, 10%steps.
        ranks: Episodes by rank, the best being 0: 1::5 is every fifth from the second best.
        by: What `top` and `ranks` rank by.
        discount: The discount of discounted_return.
        sample: Episodes at random; sizes as for `top`.
        per: Apply `top`, `ranks` and `sample` to each value of this expression by itself, such as
            each task. A size is then the most that each gives.
        stop_at_success: Steps up to each episode's first success.
        trim_idle: Steps from each episode's first motion to its last. It stays one episode.
        drop_idle: Steps at which the robot is not idle: by DROID's movement_enabled (the default),
            by motion of the observations, or by the rule of openpi or of openvla.
        idle_field: What to watch for those, in place of the rule's own choice: a field, group or
            glob, or an expression such as observations/state[0:7].
        idle_threshold: A smaller change, or for openvla a smaller action, is idle. Default: for
            motion, by each column's own noise; 0.001 for openpi; 0.0001 for openvla.
        idle_steps: By motion and by openpi's rule, a pause of fewer steps stays.
        where_step: Steps for which this expression holds. With several, all of them.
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
    episodes: Annotated[Indices | PathLike | None, Option("A:B|FILE", check=_check_episodes)]
    where: Condition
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
    trim_idle: bool
    drop_idle: Annotated[idle.IdleRule | bool | None, Option(bare="movement")]
    idle_field: Annotated[str | None, Option("FIELD", needs=("trim_idle", "drop_idle"))]
    idle_threshold: Annotated[float | None, Option("X", least=0, needs=("trim_idle", "drop_idle"))]
    idle_steps: Annotated[int, Option("K", least=1, default=idle.SHORTEST_PAUSE)]
    where_step: Condition
    first: Steps
    last: Steps
    stride: Steps
    random_offset: Annotated[bool, Option(needs=("stride",))]
    sample_steps: Sized
    invert: bool
    seed: Annotated[
        int,
        Option(
            "N", least=0, default=0, used_by=("sample", "random_offset", "sample_steps", "split")
        ),
    ]


@dataclass(frozen=True, eq=False)
class Chosen:
    """A bool per episode; or, where single steps were chosen, a bool per step."""

    flags: BoolArray
    by_step: bool
    # With `trim_idle`: the steps that it alone would keep.
    untrimmed: BoolArray | None = None

    @property
    def noun(self) -> str:
        return "step" if self.by_step else "episode"


def check_criteria(given: Mapping[str, Any], *, need_some: bool = True) -> None:
    texts = [value for value in given.values() if isinstance(value, str)]
    if "discount" in given and not any("discounted_return" in text for text in texts):
        raise UsageError(
            "{discount} goes with discounted_return, as in {by}.",
            discount=Setting("discount"),
            by=Setting("by", "discounted_return"),
        )
    rule = "motion" if "trim_idle" in given else given.get("drop_idle")
    if "idle_steps" in given and rule not in ("motion", "openpi"):
        raise UsageError(
            "{option} goes with {trim}, {motion} or {openpi}.",
            trim=Setting("trim_idle", True),
            option=Setting("idle_steps"),
            motion=Setting("drop_idle", "motion"),
            openpi=Setting("drop_idle", "openpi"),
        )
    if "idle_threshold" in given and rule == "movement":
        raise UsageError(
            "{option} goes with a rule that measures, as {motion}.",
            option=Setting("idle_threshold"),
            motion=Setting("drop_idle", "motion"),
        )
    if need_some and not _has_any(given, "mask", *_EPISODE_CRITERIA, *_STEP_CRITERIA):
        usual = Message(", ").join(map(Setting, ("mask", "episodes", "where")))
        raise UsageError("Give a criterion, such as " + usual + " or " + Setting("top") + ".")


@stage(check=check_criteria)
def select(dataset: Dataset, /, **criteria: Unpack[Criteria]) -> Dataset:
    """Keep the episodes or steps that meet the criteria, in file order.

    Each criterion acts within what the ones above it left. Each run of kept steps becomes an
    episode, whose final observation is the row that followed it. Positions, ranks and samples count
    such pieces of one episode as one. An expression may use return, discounted_return, length,
    terminated, max_reward, min_reward and any episode column; for steps, any field and step too;
    and total(x), ever(x) and the like reduce a field over an episode.

    Args:
        dataset: A dataset, a path or an id.

    Examples:
        offlinekit select hopper.hdf5 -o best.hdf5 --top 10%
        offlinekit select hopper.hdf5 -o long.hdf5 --where 'return > 100 and length >= 50'
        offlinekit select droid.hdf5 -o moving.hdf5 --where success --drop-idle
    """
    chosen = choose(dataset, criteria)
    if chosen.by_step:
        starts, stops = steps.runs_of(chosen.flags, dataset.offsets)
        result = take(dataset, starts, stops)
        if chosen.untrimmed is not None and not criteria["invert"]:
            result = idle.with_ends_of(dataset, result, stops, chosen.untrimmed)
    else:
        result = take_episodes(dataset, np.flatnonzero(chosen.flags))
    _point_to_other_stages(criteria)
    return result


def _point_to_other_stages(criteria: Criteria) -> None:
    if criteria["stride"] not in (None, 1):
        log.info(
            Message(
                "{stride} makes an episode of each step that it keeps. For whole episodes at a "
                "lower rate, use {resample}.",
                stride=Setting("stride"),
                resample=Setting("every", criteria["stride"], stage="resample"),
            )
        )
    if criteria["drop_idle"] == "openpi":
        log.info(
            "openpi only limits where a chunk of actions may start, and its chunks run on into the "
            "steps that this deletes. For its chunks, use "
            + Setting("drop_idle", "openpi", stage="mask")
            + "."
        )


def _has_any(criteria: Mapping[str, Any], *names: str) -> bool:
    values = map(criteria.get, names)
    return any(value is not None and value is not False for value in values)


def choose(dataset: Dataset, criteria: Criteria) -> Chosen:
    """Apply the criteria. Choosing nothing is an error."""
    for name in ("stop_at_success", "first", "last", "stride"):
        if _has_any(criteria, name):
            dataset.require_episodes(Setting(name))
    within, step_mask = _masked(dataset, criteria["mask"])
    flags = np.zeros(dataset.episodes, bool)
    flags[_episodes(dataset, np.flatnonzero(within), criteria)] = True
    by_step = step_mask is not None or _has_any(criteria, *_STEP_CRITERIA)
    untrimmed = idle.trimmed(dataset, _watch(criteria)) if criteria["trim_idle"] else None
    if by_step:
        within = np.repeat(within, dataset.lengths)
        if step_mask is not None:
            within &= step_mask
        flags = _steps(dataset, np.repeat(flags, dataset.lengths) & within, criteria, untrimmed)
    if criteria["invert"]:
        # With nothing but a mask to go by, it is the mask that is inverted.
        is_narrowed = _has_any(criteria, *_EPISODE_CRITERIA, *_STEP_CRITERIA)
        flags = within & ~flags if is_narrowed else ~flags
    chosen = Chosen(flags, by_step, untrimmed)
    if not flags.any():
        in_mask = f" ({within.sum():,} in the mask)" if criteria["mask"] else ""
        raise DataError(
            f"{dataset.name}: the criteria choose none of its {counted(len(flags), chosen.noun)}"
            f"{in_mask}. Loosen them; `info` shows the range of returns and lengths."
        )
    return chosen


def _masked(dataset: Dataset, names: Sequence[str]) -> tuple[BoolArray, BoolArray | None]:
    """Return the episodes that the masks share and, if any is a step mask, the steps."""
    episodes, rows = np.ones(dataset.episodes, bool), None
    for name in names:
        if name in dataset.episode_masks:
            episodes &= dataset.episode_masks[name]
        elif name in dataset.step_masks:
            flags = steps.read_flags(dataset.step_masks[name])
            rows = flags if rows is None else rows & flags
        elif name != splits.ALL:
            known = listing([*dataset.episode_masks, *dataset.step_masks])
            raise DataError(
                f"{dataset.name}: there is no mask {name!r}. Its masks: {known}. "
                "Make one with `offlinekit mask`."
            )
    if rows is not None:
        episodes &= np.logical_or.reduceat(rows, dataset.first_rows)
    return episodes, rows


class _Candidates:
    """The episodes that are left, with those that are pieces of one counted as one candidate."""

    def __init__(self, dataset: Dataset, left: IndexArray, *, joins_pieces: bool = True) -> None:
        joins_pieces = joins_pieces and not dataset.is_independent
        wholes = Wholes(dataset).of_episode[left] if joins_pieces else left
        is_first = np.diff(wholes, prepend=-1) > 0
        self._left, self._numbers = left, is_first.cumsum() - 1
        # The first episode of each candidate, and the steps of them all.
        self.firsts = left[is_first]
        self.lengths = np.add.reduceat(real_lengths(dataset)[left], np.flatnonzero(is_first))

    def __len__(self) -> int:
        return len(self.firsts)

    def episodes_of(self, candidates: IndexArray) -> IndexArray:
        """Return the episodes of these candidates, in file order."""
        is_chosen = np.zeros(len(self), bool)
        is_chosen[candidates] = True
        episodes: IndexArray = self._left[is_chosen[self._numbers]]
        return episodes


def _episodes(dataset: Dataset, left: IndexArray, criteria: Criteria) -> IndexArray:
    """Narrow down the episodes `left`, which stay in file order."""
    episodes: Any = criteria["episodes"]
    if _is_file(episodes):
        left = np.intersect1d(left, lists.listed_episodes(dataset, episodes))
    elif episodes is not None:
        left = _by_position(dataset, left, episodes)
    if criteria["where"] is not None:
        variables = Variables(dataset, criteria["discount"])
        left = left[variables.episodes_where(criteria["where"], Setting("where"))[left]]
    if _has_any(criteria, "top", "ranks"):
        left = _by_rank(dataset, left, criteria)
    if criteria["sample"] is not None:
        candidates = _Candidates(dataset, left)
        shuffled = np.random.default_rng(criteria["seed"]).permutation(len(candidates))
        size = Size.parse(criteria["sample"], Setting("sample"))
        left = _front(dataset, candidates, shuffled, size, None, criteria)
    return left


def _by_position(dataset: Dataset, left: IndexArray, positions: Indices) -> IndexArray:
    """Numbers count whole episodes. Booleans are one for each piece, as a column has."""
    option = Setting("episodes")
    are_booleans = isinstance(parse_indices(positions, option), np.ndarray)
    candidates = _Candidates(dataset, left, joins_pieces=not are_booleans)
    if len(candidates) < len(left):
        log.info(
            Message(
                "{name}: {option} counts {count}, each with all its pieces. To choose pieces by "
                "their positions, use {where}.",
                name=dataset.name,
                option=option,
                count=counted(len(candidates), "whole episode"),
                where=Setting("where", "episode in [0, 1]"),
            )
        )
    chosen = indices(positions, option, len(candidates), "episodes", dataset.name)
    return candidates.episodes_of(chosen)


def _by_rank(dataset: Dataset, left: IndexArray, criteria: Criteria) -> IndexArray:
    """Apply `top` and `ranks`. Ties go to the earlier; NaN and missing values come last."""
    text, option = criteria["by"], Setting("by")
    expression = Variables(dataset).parse(text, option)
    uses_rewards = not expression.all_variables.isdisjoint({"reward", "rewards", *OF_REWARDS})
    plain = _with_plain_rewards(dataset) if uses_rewards else dataset
    variables = Variables(plain, criteria["discount"], rounds_sums=False)
    score = variables.per_episode(text, option)
    if score.values.dtype == TEXT:
        raise UsageError(option + f" needs a number per episode, and {text} is text.")
    # Sort by place among the distinct scores: negating the scores themselves could overflow.
    places = np.unique(score.values, return_inverse=True)[1]
    keys = np.where(score.missing | np.isnan(score.values), 1, -places)

    # Only a score that each piece has for itself, as `length` is, ranks pieces.
    wholes = Wholes(dataset)
    is_shared = np.array_equal(keys, keys[wholes.first_pieces][wholes.of_episode])
    is_of_wholes = is_shared and "length" not in expression.variables
    candidates = _Candidates(dataset, left, joins_pieces=is_of_wholes)
    ranked = np.argsort(keys[candidates.firsts], kind="stable")
    size = None if criteria["top"] is None else Size.parse(criteria["top"], Setting("top"))
    return _front(dataset, candidates, ranked, size, criteria["ranks"], criteria)


def _with_plain_rewards(dataset: Dataset) -> Dataset:
    """Take back the offset that `normalize` subtracted from rewards, for the sake of ranking.

    Subtracting the mean reward from each step costs a long episode more than a short one.
    """
    by_source = dataset.manifest.affines_by_source("rewards")
    shifts = np.array([_normalization_offset(affines) for affines in by_source])
    if any(map(_normalization_clips, by_source)):
        raise DataError(
            "{name}: `normalize` clipped the rewards, so they no longer give the episodes' ranks. "
            "Rank them before that. To rank by the clipped rewards, first use {compute}, and then "
            "{by}.",
            name=dataset.name,
            compute=Setting("compute", {"episodes/score": "return"}, stage="derive"),
            by=Setting("by", "attrs/score"),
        )
    if not shifts.any():
        return dataset
    per_step = views.per_step(shifts[dataset.columns["source"]], dataset.offsets)
    rewards = views.Mapped(np.add, dataset["rewards"], per_step)
    return dataset.with_rows({"rewards": rewards})


def _normalization_clips(affines: Sequence[Affine]) -> bool:
    return any(affine.clip and not affine.is_edit for affine in affines)


def _normalization_offset(affines: Sequence[Affine]) -> float:
    """Return what `normalize` subtracted, on the scale that the values have after all of these."""
    total = 0.0
    for place, affine in enumerate(affines):
        if not affine.is_edit:
            _, scale = composed(affines[place:])
            total += float(affine.offset / scale)
    return total


def _front(
    dataset: Dataset,
    candidates: _Candidates,
    order: IndexArray,
    size: Size | None,
    ranks: Indices | None,
    criteria: Criteria,
) -> IndexArray:
    """Return the episodes of the first `size` candidates, or of those of them at `ranks`."""
    firsts = candidates.firsts[order]
    classes = np.zeros(len(order), np.int64)
    if criteria["per"] is not None:
        variables = Variables(dataset, criteria["discount"])
        key = variables.per_episode(criteria["per"], Setting("per"), single=False)
        classes = classes_of(key).clip(min=-1)[firsts] + 1
        size = size and replace(size, is_ceiling=True)
    sides = _sides(dataset)[firsts]
    if len(np.unique(sides)) > 1:
        log.info(f"{dataset.name} is split, so episodes are chosen within each side.")
    taken = []
    groups = views.grouped(sides * (classes.max(initial=0) + 1) + classes)
    for _, places in groups or [(0, order)]:
        group = order[places]
        # What is asked for is meant for the training side. A smaller one gives what it has.
        may_have_less = len(places) > 0 and sides[places[0]] > sides.min()
        if size is not None:
            own = replace(size, is_ceiling=True) if may_have_less else size
            group = group[: own.of_episodes(candidates.lengths[group], dataset.name)]
        if ranks is not None:
            chosen = indices(
                ranks,
                Setting("ranks"),
                len(group),
                "ranked episodes",
                dataset.name,
                may_pass_end=may_have_less,
            )
            group = group[chosen]
        taken.append(group)
    return candidates.episodes_of(np.concatenate(taken))


def _sides(dataset: Dataset) -> IndexArray:
    """Number the side of each episode. The training side is 0."""
    is_trained = counts_in_figures(dataset)
    sides = np.ones(dataset.episodes, np.int64)
    for number, name in enumerate(splits.held_out_masks(dataset), 2):
        sides[dataset.episode_masks[name] & (sides == 1)] = number
    sides[is_trained] = 0
    return sides


def _watch(criteria: Criteria) -> idle.Watch:
    return idle.Watch(criteria["idle_field"], criteria["idle_threshold"], criteria["idle_steps"])


def _steps(
    dataset: Dataset, kept: BoolArray, criteria: Criteria, untrimmed: BoolArray | None
) -> BoolArray:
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
        kept = steps.until_success(kept, dataset)
    if untrimmed is not None:
        kept &= untrimmed
    if criteria["drop_idle"] is not None:
        kept &= idle.active(dataset, str(criteria["drop_idle"]), _watch(criteria))
    if criteria["where_step"] is not None:
        text, option = criteria["where_step"], Setting("where_step")
        variables = Variables(dataset, criteria["discount"])
        test = variables.steps_where(text, option)
        kept = steps.where(kept, test, offsets)
        if "absorbing" in variables.parse(text, option).variables:
            loops = loops[test.take(loops)]
            is_entered = np.zeros(len(loops), bool)
    if criteria["first"] is not None:
        kept = steps.first(kept, offsets, criteria["first"])
    if criteria["last"] is not None:
        kept = steps.last(kept, offsets, criteria["last"])
    loops = loops[kept[loops - 1] | ~is_entered]
    if criteria["stride"] is not None:
        stride = min(criteria["stride"], 1 << 31)
        rng = np.random.default_rng([criteria["seed"], 1])
        phases = rng.integers(stride if criteria["random_offset"] else 1, size=dataset.episodes)
        kept = steps.strided(kept, offsets, stride, phases)
    if criteria["sample_steps"] is not None:
        size = Size.parse(criteria["sample_steps"], Setting("sample_steps"))
        count = size.of(int(kept.sum()), "steps", dataset.name)
        kept = steps.sampled(kept, count, np.random.default_rng([criteria["seed"], 3]))
        loops = loops[kept[loops - 1] & ~np.isin(loops, dataset.first_rows)]
    kept[loops] = True
    return kept
