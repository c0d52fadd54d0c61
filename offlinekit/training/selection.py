"""The episodes, steps and fields that a trainer asks for, from one or several datasets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Integral
from typing import Literal, TypeAlias, TypedDict, TypeVar, get_args

import numpy as np

from offlinekit import io
from offlinekit.base.messages import DataError, UsageError, counted, require_choice, suggestion
from offlinekit.base.types import TEXT, Array, IndexArray, Json, PathLike
from offlinekit.dataset import take as subsets
from offlinekit.dataset.dataset import Dataset, variables_of
from offlinekit.dataset.join import combine
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.reduce import whole_returns
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.measure.columns import spread, statistics
from offlinekit.measure.variables import Variables
from offlinekit.stages.normalize import normalize
from offlinekit.stages.padding import padded
from offlinekit.stages.select import select
from offlinekit.training.access import Cache
from offlinekit.training.batches import Keys, action_paths, as_list, chosen_paths

Sources: TypeAlias = io.Data | Sequence[io.Data] | Mapping[str, Array]
Method: TypeAlias = Literal["standard", "min-max", "quantile", "return-range", "none"]
Mask = TypeVar("Mask")

_USUAL_FIELDS = ("rewards", *paths.END_MARKS)
# The name of the step mask that `step_mask` and `where_step` make together.
_CHOSEN = "chosen"


@dataclass(frozen=True, eq=False)
class Selected:
    """The chosen episodes and fields of all the inputs, end to end."""

    dataset: Dataset
    # The same, input by input, without those of which nothing is chosen.
    parts: Sequence[Dataset]
    input_count: int
    labels: tuple[str, ...]
    # Per episode: the input it came from, the place of its label in `labels`, and its number
    # among all the inputs' episodes, chosen or not.
    inputs: IndexArray
    label_ids: IndexArray
    numbers: IndexArray
    # The parts before `pad` and `per_source` made them alike.
    own_parts: Sequence[Dataset]

    @property
    def step_mask(self) -> Field | None:
        """Which steps are chosen, unless all are."""
        return self.dataset.step_masks.get(_CHOSEN)


class SelectionOptions(TypedDict, total=False):
    """The options of `Selection`, for type checkers."""

    observations: Keys
    actions: Keys
    fields: Keys
    columns: Keys
    mask: str | None
    where: str | None
    step_mask: str | None
    where_step: str | None
    self_loops: bool
    labels: Sequence[str] | None
    positions: bool
    normalize: Mapping[str, Method] | None
    stats: Json | PathLike | None
    per_source: bool
    pad: bool
    scale_images: bool
    cache: Cache | None


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The options that `Windows`, `Transitions` and the samplers share.

    Args:
        observations: Fields, groups or globs, with or without `observations/`. A group comes as
            nested dicts. Default: all but text.
        actions: The same for actions. A group's members are joined, in the order given.
        fields: The other fields to give. Default: `rewards`, `terminals`, `timeouts` and
            `absorbing`, where there are any.
        columns: Episode columns to give, such as `language`: one value an item. Where only some
            episodes have a column of numbers, `missing` says which items lack it.
        mask: Use only the episodes of this episode mask.
        where: Use only the episodes for which this expression holds, such as `"return > 100"`.
        step_mask: An item's own step is always one of this step mask, though it may reach others.
        where_step: The same by an expression, such as `"step < length - 1"`.
        self_loops: Whether the self-loops that `absorb` added count as steps.
        labels: A label for each of several datasets. Batches have it as a one-hot `label_id`.
        positions: Add each item's `episode` in the source, and its `step` in that episode.
        normalize: A method of the `normalize` stage for each field, group or glob. The figures
            are those of the chosen steps.
        stats: Other figures for `normalize`: a statistics file, or another object's `.stats`.
        per_source: Let each of several datasets have a normalization of its own: the one that it
            came with and, with `normalize`, one by its own figures.
        pad: Fill observations and actions that a dataset lacks, or has fewer columns of, with
            zeros. A batch's `infos/real` then says what is real.
        scale_images: Give uint8 images as float32 from 0 to 1.
        cache: What is held in memory: everything, all but images (`low_dim`), or nothing.
    """

    observations: Keys = None
    actions: Keys = None
    fields: Keys = None
    columns: Keys = None
    mask: str | None = None
    where: str | None = None
    step_mask: str | None = None
    where_step: str | None = None
    self_loops: bool = True
    labels: Sequence[str] | None = None
    positions: bool = False
    normalize: Mapping[str, Method] | None = None
    stats: Json | PathLike | None = None
    per_source: bool = False
    pad: bool = False
    scale_images: bool = False
    cache: Cache | None = "low_dim"

    def __post_init__(self) -> None:
        require_choice("cache", self.cache or "none", get_args(Cache))
        for option in ("mask", "step_mask", "where", "where_step"):
            if not isinstance(getattr(self, option), str | None):
                what = "name" if option.endswith("mask") else "expression"
                raise UsageError(
                    f"{option} takes one {what}. Combine several with offlinekit.select."
                )
        example = 'as in normalize={"actions": "min-max"}'
        if self.stats is not None and not self.normalize:
            raise UsageError(f"stats goes with normalize, {example}.")
        if self.stats is not None and self.per_source:
            raise UsageError(
                "stats are one set of figures, and per_source needs one for each dataset. Give "
                "datasets that offlinekit.normalize has prepared, and leave out normalize."
            )
        if self.normalize and self.pad and not self.per_source:
            raise UsageError(
                "The zeros of pad would count in the figures of normalize. Add per_source=True."
            )
        if self.normalize and not isinstance(self.normalize, Mapping):
            raise UsageError(f"normalize takes a method for each field or group, {example}.")
        for pattern, method in (self.normalize or {}).items():
            require_choice(f"normalize[{pattern!r}]", method, get_args(Method))

    @property
    def step_rule(self) -> str:
        """How steps are chosen, for messages: `step_mask='moving'`. Empty if all steps are."""
        given = {"step_mask": self.step_mask, "where_step": self.where_step}
        return " and ".join(f"{name}={text!r}" for name, text in given.items() if text is not None)

    def paths_in(self, dataset: Dataset) -> tuple[list[str], list[str], list[str]]:
        """Return the observations, the actions and the other fields that a batch has."""
        observations = chosen_paths(dataset, "observations", self.observations)
        actions = action_paths(dataset, self.actions)
        real = [
            paths.REAL + path for path in (*observations, *actions) if paths.REAL + path in dataset
        ]
        return observations, actions, list(dict.fromkeys([*self._other_paths(dataset), *real]))

    def _other_paths(self, dataset: Dataset) -> list[str]:
        if self.fields is None:
            return [path for path in _USUAL_FIELDS if path in dataset]
        named = dict.fromkeys(
            path
            for pattern in as_list(self.fields, "fields")
            for path in paths.matching(dataset.fields, pattern, dataset.name)
        )
        return [path for path in named if paths.root_of(path) not in ("observations", "actions")]

    def episode_columns(self, dataset: Dataset) -> dict[str, Array]:
        """Return the episode columns to give, under their paths in a batch."""
        chosen = {}
        for name in as_list(self.columns or [], "columns"):
            # A source's own columns are under `attrs/`, and expressions too know them without it.
            path = name if name in dataset.columns else f"attrs/{name}"
            if path not in dataset.columns:
                raise DataError(
                    f"{dataset.name}: there is no episode column {name!r}. "
                    f"{suggestion(name, dataset.columns)}"
                )
            chosen[path] = dataset.columns[path]
            if chosen[path].dtype != TEXT and path in dataset.missing:
                chosen[f"missing/{path}"] = dataset.missing[path]
        return chosen

    def apply(
        self, source: Sources, also: Callable[[Dataset], list[str]] | None = None
    ) -> Selected:
        """Open the inputs, and join the chosen part of each.

        Args:
            also: For `relative`: returns fields of an input that are needed, though no batch has
                them. With `per_source`, the caller then normalizes each input itself.
        """
        sources = io.as_list(source)
        if not sources:
            raise UsageError("Name at least one input.")
        wholes = [io.open(each) for each in sources]
        chosen = [self._episodes(whole) for whole in wholes]
        # With padding, a name need be in only one of the inputs.
        every_field = {path: field for whole in wholes for path, field in whole.fields.items()}
        parts = []
        for whole, episodes in zip(wholes, chosen, strict=True):
            if len(episodes):
                named = replace(whole, variables=variables_of(every_field)) if self.pad else whole
                used = [*chain(*self.paths_in(named)), *(also(whole) if also else [])]
                parts.append(self._part(whole, episodes, used))
        if not parts:
            raise DataError(
                f"{' + '.join(whole.name for whole in wholes)}: where={self.where!r} holds for "
                "none of the episodes. See their returns and lengths with `info`."
            )
        if self.per_source and not also:
            parts = [self.by_own_figures(part, parts) for part in parts]
        alike = padded(parts) if self.pad else parts
        inputs = np.repeat(np.arange(len(wholes)), [len(episodes) for episodes in chosen])
        first_numbers = views.offsets_of([whole.episodes for whole in wholes])
        numbers = first_numbers[inputs] + np.concatenate(chosen)

        # Ids come from all episodes, so that they mean the same under every mask.
        texts = [text for each in self._labels(wholes) for text in each]
        ids = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        label_ids = np.array([ids[texts[number]] for number in numbers] if ids else [], np.int64)
        return Selected(
            combine(alike, per_source=self.per_source),
            alike,
            len(wholes),
            tuple(ids),
            inputs,
            label_ids,
            numbers,
            parts,
        )

    def _episodes(self, dataset: Dataset) -> IndexArray:
        chosen = np.ones(dataset.episodes, bool)
        if self.mask is not None:
            chosen &= _named_mask(dataset, "mask", self.mask, dataset.episode_masks)
            if not chosen.any():
                raise DataError(
                    f"{dataset.name}: the mask {self.mask!r} holds none of its "
                    f"{counted(dataset.episodes, 'episode')}. Choose another mask."
                )
        if self.where is not None:
            chosen &= Variables(dataset).episodes_where(self.where, "where")
        return np.flatnonzero(chosen)

    def _step_masks(self, dataset: Dataset) -> dict[str, Field]:
        tests = []
        if self.step_mask is not None:
            tests.append(_named_mask(dataset, "step_mask", self.step_mask, dataset.step_masks))
        if self.where_step is not None:
            tests.append(Variables(dataset).steps_where(self.where_step, "where_step"))
        if not tests:
            return {}
        return {_CHOSEN: views.Mapped(np.logical_and, *tests) if len(tests) > 1 else tests[0]}

    def _part(self, dataset: Dataset, episodes: IndexArray, used: list[str]) -> Dataset:
        """Unused fields go before the inputs are joined, so they need agree only in the others."""
        step_masks = self._step_masks(dataset)
        # `WeightedSampler` may have to work the weights out again from the rewards.
        weighing = ("sample_weights", "rewards") if "sample_weights" in dataset else ()
        used = [path for path in (*used, *paths.END_MARKS, *weighing) if path in dataset]
        part = replace(
            dataset.with_fields(used), metadata={}, episode_masks={}, step_masks=step_masks
        )
        return subsets.take_episodes(part, episodes)

    def by_own_figures(
        self, part: Dataset, parts: Sequence[Dataset], amend: Callable[[Json], Json] | None = None
    ) -> Dataset:
        """Normalize one input by its chosen steps, in those of the fields that it has.

        Args:
            amend: Gets its statistics, and returns those to use.
        """
        methods = self.normalize or {}
        for pattern in methods:
            paths.matching((path for each in parts for path in each.fields), pattern, part.name)
        own = {
            pattern: method
            for pattern, method in methods.items()
            if any(paths.matches(path, pattern) for path in part.fields)
        }
        if not own:
            return part
        stats = None
        if _CHOSEN in part.step_masks:
            stats = of_chosen_steps(select(part, mask=_CHOSEN), part)
        if amend:
            stats = amend(stats or of_chosen_steps(part, part))
        return normalize(part, field=own, stats=stats)

    def _labels(self, wholes: Sequence[Dataset]) -> list[Array]:
        """Per input, each episode's label: the one given, its own, or else the input's number."""
        if self.labels is not None:
            labels = as_list(self.labels, "labels")
            require_one_each("labels", len(labels), len(wholes))
            return [np.full(w.episodes, text, TEXT) for w, text in zip(wholes, labels, strict=True)]
        if len(wholes) == 1 and "label" not in wholes[0].columns:
            return []
        texts = []
        for number, whole in enumerate(wholes):
            default = np.full(whole.episodes, str(number), TEXT)
            own = whole.columns.get("label", default)
            texts.append(np.where(whole.missing.get("label", False), default, own))
        return texts


def of_chosen_steps(steps: Dataset, whole: Dataset, fields: list[str] | None = None) -> Json:
    """Return statistics of some `steps` of `whole`. The returns stay those of its episodes."""
    returns = spread(whole_returns(Wholes(whole))) if "rewards" in whole else None
    return statistics(steps, fields) | {"returns": returns}


def _named_mask(dataset: Dataset, option: str, name: str, masks: Mapping[str, Mask]) -> Mask:
    if name in masks:
        return masks[name]
    kind, other = ("episode", "step_mask") if option == "mask" else ("step", "mask")
    is_other_kind = name in dataset.episode_masks or name in dataset.step_masks
    advice = f"Give it as {other}={name!r}." if is_other_kind else suggestion(str(name), masks)
    raise DataError(f"{dataset.name}: there is no {kind} mask {name!r}. {advice}")


def require_one_each(option: str, given: int, count: int, noun: str = "dataset") -> None:
    if given != count:
        raise UsageError(
            f"{option} has {counted(given, 'value')} for {counted(count, noun)}. "
            "Give one for each, in order."
        )


def whole_number(option: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{option} must be a whole number, at least {least}, not {value!r}.")
    return int(value)


def fraction(option: str, value: object) -> float:
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    if not is_number or not 0 <= (number := float(np.asarray(value))) <= 1:
        raise UsageError(f"{option} must be a number from 0 to 1, not {value!r}.")
    return number
