"""The criteria that `select` and `mask` share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from offlinekit.core.absorbing import ends_in_loop
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, counted, listing, require_choice
from offlinekit.core.expressions import Expression
from offlinekit.core.options import Options, flag, indices, parse_indices
from offlinekit.core.types import TEXT, BoolArray, IndexArray, Json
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


@dataclass(frozen=True, kw_only=True)
class Criteria(Options):
    """Each acts within what the ones before it left, in the order in which they stand here."""

    mask: Sequence[str] = ()
    episodes: str | None = None
    where: str | None = None
    top: str | None = None
    by: str = "return"
    discount: float = 0.99
    sample: str | None = None
    stop_at_success: bool = False
    drop_idle: str | None = None
    where_step: str | None = None
    first: int | None = None
    last: int | None = None
    stride: int | None = None
    random_offset: bool = False
    invert: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        rule: object = self.drop_idle
        if isinstance(rule, bool):
            object.__setattr__(self, "drop_idle", "movement" if rule else None)
        super().__post_init__()

    def check(self) -> None:
        for name in ("where", "by", "where_step"):
            if getattr(self, name) is not None:
                Expression.parse(getattr(self, name), flag(name))
        for name in ("top", "sample"):
            if getattr(self, name) is not None:
                Size.parse(getattr(self, name), flag(name))
        if self.episodes is not None:
            parse_indices(self.episodes, "--episodes")
        if self.drop_idle is not None:
            require_choice("--drop-idle", self.drop_idle, step_rules.IDLE_RULES)
        if not 0 <= self.discount <= 1:
            raise UsageError(f"--discount must lie between 0 and 1, not {self.discount}.")
        if self.discount != 0.99 and not self._uses("discounted_return"):
            raise UsageError(
                "--discount goes with discounted_return, as in --by discounted_return."
            )
        self.require_at_least(1, "first", "last", "stride")
        self.require_at_least(0, "seed")
        self.require_beside("by", "top")
        self.require_beside("random_offset", "stride")

    def _uses(self, variable: str) -> bool:
        return any(variable in value for value in self.given().values() if isinstance(value, str))

    def require_some(self) -> None:
        if not self.given().keys() & {*EPISODE_CRITERIA, *STEP_CRITERIA}:
            raise UsageError("Give a criterion, such as --mask, --episodes, --where or --top.")

    def recorded(self) -> Json:
        """The options for the history, with the seed wherever it matters."""
        is_random = self.given().keys() & {"sample", "random_offset", "split"}
        return self.given() | ({"seed": self.seed} if is_random else {})

    def choose(self, dataset: Dataset) -> Chosen:
        episodes, step_mask = self._masked(dataset)
        narrowing = self.given().keys() & {*EPISODE_CRITERIA[1:], *STEP_CRITERIA}
        flags = np.zeros(dataset.episodes, bool)
        flags[self._episodes(dataset, np.flatnonzero(episodes))] = True
        within, by_step = episodes, step_mask is not None or bool(narrowing & {*STEP_CRITERIA})
        if by_step:
            within = np.repeat(episodes, dataset.lengths) & (
                True if step_mask is None else step_mask
            )
            flags = self._steps(dataset, np.repeat(flags, dataset.lengths) & within)
        if self.invert:
            # With nothing but a mask to go by, it is the mask that is inverted.
            flags = within & ~flags if narrowing else ~flags
        if not flags.any():
            noun = "step" if by_step else "episode"
            raise DataError(
                f"{dataset.name}: the criteria choose none of its {counted(len(flags), noun)}"
                f"{f' ({within.sum():,} in the mask)' if self.mask else ''}. "
                "Loosen them; `info` shows the range of returns and lengths."
            )
        return Chosen(flags, by_step)

    def _masked(self, dataset: Dataset) -> tuple[BoolArray, BoolArray | None]:
        episodes, step_mask = np.ones(dataset.episodes, bool), None
        for name in self.mask:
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

    def _episodes(self, dataset: Dataset, left: IndexArray) -> IndexArray:
        variables = Variables(dataset, self.discount)
        if self.episodes is not None:
            left = left[
                np.unique(indices(self.episodes, "--episodes", len(left), "episodes", dataset.name))
            ]
        if self.where is not None:
            left = left[variables.episodes_where(self.where, "--where")[left]]
        if self.top is not None:
            left = _front(self._ranked(variables, left), Size.parse(self.top, "--top"), dataset)
        if self.sample is not None:
            shuffled = np.random.default_rng(self.seed).permutation(left)
            left = _front(shuffled, Size.parse(self.sample, "--sample"), dataset)
        return left

    def _ranked(self, variables: Variables, left: IndexArray) -> IndexArray:
        """Best first. Ties go to the earlier episode; NaN and missing values come last."""
        values, missing = variables.per_episode(self.by, "--by")
        if values.dtype == TEXT:
            raise UsageError(f"--by needs a number per episode, and {self.by} is text.")
        unranked = (missing | (values != values))[left]
        # Ranks, unlike negated values, are exact for every dtype.
        ranks = np.unique(values[left], return_inverse=True)[1]
        return left[np.argsort(np.where(unranked, 1, -ranks), kind="stable")]

    def _steps(self, dataset: Dataset, kept: BoolArray) -> BoolArray:
        """A self-loop is no step: it stays if the step before it does, whatever the stride."""
        loops = dataset.last_rows[ends_in_loop(dataset)]
        loops = loops[kept[loops]]
        entered = kept[loops - 1] & ~np.isin(loops, dataset.first_rows)
        kept[loops] = False
        if self.stop_at_success:
            kept = step_rules.until_success(kept, dataset)
        if self.drop_idle is not None:
            kept &= step_rules.active(dataset, self.drop_idle)
        if self.where_step is not None:
            test = Variables(dataset, self.discount).steps_where(self.where_step, "--where-step")
            kept = step_rules.where(kept, test, dataset.offsets)
        if self.first is not None:
            kept = step_rules.first(kept, dataset, self.first)
        if self.last is not None:
            kept = step_rules.last(kept, dataset, self.last)
        loops = loops[kept[loops - 1] | ~entered]
        if self.stride is not None:
            stride = min(self.stride, 1 << 31)
            spread = stride if self.random_offset else 1
            offsets = np.random.default_rng([self.seed, 1]).integers(spread, size=dataset.episodes)
            kept = step_rules.strided(kept, dataset, stride, offsets)
        kept[loops] = True
        return kept


def _front(ordered: IndexArray, size: Size, dataset: Dataset) -> IndexArray:
    """Return the first of some episodes, in file order."""
    return np.sort(ordered[: size.count(real_lengths(dataset)[ordered], dataset.name)])
