"""The episodes, steps and fields that a trainer asks for, from one or several datasets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Annotated, Literal, NamedTuple, TypeAlias, TypedDict

import numpy as np

from offlinekit import io
from offlinekit.base.messages import DataError, Message, Setting, UsageError, counted, suggestion
from offlinekit.base.options import Option
from offlinekit.base.types import TEXT, Array, BoolArray, IndexArray, Json, PathLike
from offlinekit.dataset import splits
from offlinekit.dataset.agree import Advice
from offlinekit.dataset.dataset import Dataset, variables_of
from offlinekit.dataset.join import combine
from offlinekit.dataset.take import take_episodes
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.measure.variables import Variables
from offlinekit.stages.padding import padded
from offlinekit.training.batches import Keys, action_paths, as_list, chosen_paths

Sources: TypeAlias = io.Data | Sequence[io.Data] | Mapping[str, Array]
Method: TypeAlias = Literal["standard", "min-max", "quantile", "return-range", "none"]
FloatType: TypeAlias = Literal["float16", "float32", "float64"]
Cache: TypeAlias = Literal["all", "low_dim", "none"]

_USUAL_FIELDS = ("rewards", *paths.END_MARKS)
# The name of the step mask that `step_mask` and `where_step` make together.
CHOSEN = "chosen"


def _how_to_leave_out(fields: list[str]) -> str:
    root = paths.root_of(fields[0])
    if root == "rewards":
        return Setting("fields", list(paths.FLAGS))
    if fields == [root]:
        return Setting(root, [])
    return Message("{option}, by naming only the others", option=Setting(root))


# How a refusal to join datasets names the ways out, in these options.
ADVICE = Advice(
    per_source=Setting("per_source", True),
    pad=Setting("pad", True),
    drop=_how_to_leave_out,
    stats="figures (stats=other.stats; for a sampler, other.data.stats)",
)


class Input(NamedTuple):
    """One of the sources."""

    # All its episodes, with only the fields that are needed.
    dataset: Dataset
    # Per episode: whether `where` holds for it, and whether items come from it.
    matches: BoolArray
    is_served: BoolArray

    def part(self, chosen: BoolArray) -> Dataset:
        """Return some episodes. Without its masks, no stage looks for a side of them."""
        return take_episodes(replace(self.dataset, episode_masks={}), np.flatnonzero(chosen))


class Selected(NamedTuple):
    """The chosen episodes and fields of all the inputs."""

    # All of them, end to end.
    dataset: Dataset
    # Input by input, before they were padded and joined. An input that gave nothing has no part.
    parts: Sequence[Dataset]
    sources: Sequence[Input]
    labels: tuple[str, ...]
    # Per episode: the input it came from, the place of its label in `labels`, and its number
    # among all the inputs' episodes, chosen or not.
    inputs: IndexArray
    label_ids: IndexArray
    numbers: IndexArray

    @property
    def input_count(self) -> int:
        return len(self.sources)

    @property
    def step_mask(self) -> Field | None:
        """Which steps are chosen, unless all are."""
        return self.dataset.step_masks.get(CHOSEN)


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
    dtype: FloatType | None
    cache: Cache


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
        mask: Use the episodes of this episode mask, or `all`. Default: the training side.
        where: Use only the episodes for which this expression holds, such as `"return > 100"`.
        step_mask: An item's own step is always one of this step mask, though it may reach others.
        where_step: The same by an expression, such as `"step < length - 1"`.
        self_loops: Whether the self-loops that `absorb` added count as steps.
        labels: A label for each of several datasets. Batches have it as a one-hot `label_id`.
        positions: Add each item's `episode` in the source, and its `step` in that episode.
        normalize: A method of the `normalize` stage for each field, group or glob. The figures
            are those of the chosen steps, and always of the training side.
        stats: Other figures for `normalize`: a statistics file, or another object's `.stats`.
        per_source: Let each of several datasets keep its own scales, rate and forms, as different
            robots do. `normalize` then takes each one's own figures.
        pad: Fill observations, actions and rewards that a dataset lacks, or has fewer columns of,
            with zeros. A batch's `infos/real` then says what is real.
        scale_images: Give uint8 images as float32 from 0 to 1.
        dtype: The dtype of all the floats in a batch. Default: each keeps its own.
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
    stats: Annotated[
        Json | PathLike | None, Option(needs=("normalize",), takes_statistics=True)
    ] = None
    per_source: bool = False
    pad: bool = False
    scale_images: bool = False
    dtype: FloatType | None = None
    cache: Cache = "low_dim"

    def __post_init__(self) -> None:
        if self.stats is not None and self.per_source:
            raise UsageError(
                "stats are one set of figures, and per_source needs one for each dataset. Give "
                "datasets that offlinekit.normalize has prepared, and leave out normalize."
            )

    @property
    def step_rule(self) -> str:
        """How steps are chosen, for messages: `step_mask='moving'`. Empty if all steps are."""
        return _spelled({"step_mask": self.step_mask, "where_step": self.where_step})

    def paths_in(self, dataset: Dataset) -> tuple[list[str], list[str], list[str]]:
        """Return the observations, the actions and the other fields that a batch has."""
        observations = chosen_paths(dataset, "observations", self.observations)
        actions = action_paths(dataset, self.actions)
        others = self._other_paths(dataset)
        for path in (*observations, *actions, *paths.under(others, "rewards")):
            if paths.REAL + path in dataset:
                others.append(paths.REAL + path)
        return observations, actions, list(dict.fromkeys(others))

    def _other_paths(self, dataset: Dataset) -> list[str]:
        if self.fields is None:
            return [path for path in _USUAL_FIELDS if path in dataset]
        named = []
        for pattern in as_list(self.fields, "fields"):
            named += paths.matching(dataset.fields, pattern, dataset.name)
        return [path for path in named if paths.root_of(path) not in ("observations", "actions")]

    def episode_columns(self, dataset: Dataset) -> dict[str, Array]:
        """Return the episode columns to give, under their paths in a batch."""
        chosen = {}
        for name in as_list(self.columns or [], "columns"):
            # A source's own columns are under `attrs/`.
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
            also: Returns more fields of an input that are needed, though no batch has them.
        """
        wholes = [io.open(each) for each in io.as_list(source)]
        if not wholes:
            raise UsageError("Name at least one input.")
        every_field: dict[str, Field] = {}
        for whole in wholes:
            every_field |= whole.fields
        are_weighted = all("sample_weights" in whole for whole in wholes)

        sources = []
        for whole in splits.with_sides_of_all(wholes):
            # With padding, a name need be in only one of the inputs.
            named = replace(whole, variables=variables_of(every_field)) if self.pad else whole
            used = list(chain(*self.paths_in(named)))
            if also:
                used += also(whole)
            if are_weighted:
                # `WeightedSampler` may have to derive the weights again, over all the inputs.
                used.append("rewards")
            sources.append(self._input(whole, used, is_alone=len(wholes) == 1))
        self._refuse_leaks(sources)

        parts = [each.part(each.is_served) for each in sources if each.is_served.any()]
        if not parts:
            rules = {"mask": self.mask, "where": self.where}
            raise DataError(
                f"{' + '.join(whole.name for whole in wholes)}: {_spelled(rules)} holds for none "
                "of the episodes. See their masks, returns and lengths with `info`."
            )
        numbers = np.flatnonzero(np.concatenate([each.is_served for each in sources]))
        inputs = np.repeat(np.arange(len(wholes)), [whole.episodes for whole in wholes])[numbers]
        labels, label_ids = self._labels(wholes, numbers)
        return Selected(self.joined(parts), parts, sources, labels, inputs, label_ids, numbers)

    def fitted(self, source: Input) -> BoolArray:
        """Per episode: whether figures are taken from it. That is never one that is held out."""
        dataset = source.dataset
        if not splits.is_split(dataset) or self.mask is None:
            return source.is_served
        training = splits.side(
            dataset, splits.fitting_mask(dataset, self.mask), "Taking figures from"
        )
        is_other_side = self.mask == splits.ALL or splits.is_held_out(self.mask)
        if is_other_side or not (training & source.is_served).any():
            return training & source.matches
        return training & source.is_served

    def _refuse_leaks(self, sources: Sequence[Input]) -> None:
        """Have `join` refuse an input that trains on a copy of what another holds out."""
        if len(sources) == 1 or self.mask == splits.ALL:
            return
        names = splits.held_out_masks(sources[0].dataset)
        if not names:
            return
        parts = []
        for dataset, matches, _ in sources:
            masks = dataset.episode_masks
            kept = {
                name: masks[name] for name in masks if name in names or splits.is_training(name)
            }
            if matches.any():
                part = replace(dataset, episode_masks=kept)
                parts.append(take_episodes(part, np.flatnonzero(matches)))
        if parts:
            self.joined(parts)

    def joined(self, parts: Sequence[Dataset]) -> Dataset:
        """Join the parts of the inputs as `mix` does, but leave their weights as they are."""
        if self.pad:
            parts = padded(parts)
        if not all("sample_weights" in part for part in parts):
            # They are kept only for `WeightedSampler`, which looks for them in each part.
            parts = [_without_weights(part) for part in parts]
        return combine(parts, per_source=self.per_source, advice=ADVICE)

    def _input(self, whole: Dataset, used: list[str], *, is_alone: bool) -> Input:
        """Unused fields go before the inputs are joined, so they need agree only in the others."""
        matches = np.ones(whole.episodes, bool)
        if self.where is not None:
            matches = Variables(whole).episodes_where(self.where, Setting("where"))
        is_served = self._side(whole, is_alone) & matches
        kept = [path for path in (*used, *paths.END_MARKS, "sample_weights") if path in whole]
        dataset = replace(whole.with_fields(kept), metadata={}, step_masks=self._step_masks(whole))
        return Input(dataset, matches, is_served)

    def _side(self, whole: Dataset, is_alone: bool) -> BoolArray:
        if self.mask in whole.step_masks:
            raise DataError(
                f"{whole.name}: {self.mask!r} is a step mask. Give it as step_mask={self.mask!r}."
            )
        if self.mask in splits.held_out_masks(whole) and not is_alone:
            # In a list, an input need hold nothing out.
            flags = whole.episode_masks[str(self.mask)]
            if not flags.any():
                return flags
        return splits.side(whole, self.mask, "Drawing from")

    def _step_masks(self, dataset: Dataset) -> dict[str, Field]:
        tests = []
        if self.step_mask is not None:
            tests.append(_step_mask(dataset, self.step_mask))
        if self.where_step is not None:
            tests.append(Variables(dataset).steps_where(self.where_step, Setting("where_step")))
        if not tests:
            return {}
        return {CHOSEN: views.Mapped(np.logical_and, *tests) if len(tests) > 1 else tests[0]}

    def _labels(
        self, wholes: Sequence[Dataset], numbers: IndexArray
    ) -> tuple[tuple[str, ...], IndexArray]:
        """Return the distinct labels, and the place among them of each chosen episode's.

        An episode has the label that was given for its input, its own, or else its input's number.
        """
        texts: list[str] = []
        if self.labels is not None:
            require_one_each("labels", len(self.labels), len(wholes))
            for whole, label in zip(wholes, self.labels, strict=True):
                texts += [label] * whole.episodes
        elif len(wholes) > 1 or "label" in wholes[0].columns:
            for number, whole in enumerate(wholes):
                default = np.full(whole.episodes, str(number), TEXT)
                own = whole.columns.get("label", default)
                texts += np.where(whole.missing.get("label", False), default, own).tolist()
        else:
            return (), np.empty(0, np.int64)
        # Places come from all episodes, so that they mean the same under every mask.
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        return tuple(places), np.array([places[texts[number]] for number in numbers], np.int64)


def _without_weights(part: Dataset) -> Dataset:
    return part.with_fields(path for path in part.variables if path != "sample_weights")


def _spelled(options: Mapping[str, str | None]) -> str:
    return " and ".join(f"{name}={text!r}" for name, text in options.items() if text is not None)


def _step_mask(dataset: Dataset, name: str) -> Field:
    if name in dataset.step_masks:
        return dataset.step_masks[name]
    advice = suggestion(name, dataset.step_masks)
    if name in dataset.episode_masks:
        advice = f"Give it as mask={name!r}."
    raise DataError(f"{dataset.name}: there is no step mask {name!r}. {advice}")


def require_one_each(option: str, given: int, count: int, noun: str = "dataset") -> None:
    if given != count:
        raise UsageError(
            f"{option} has {counted(given, 'value')} for {counted(count, noun)}. "
            "Give one for each, in order."
        )
