"""The episodes, steps and fields that a trainer asks for, from one or several datasets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Annotated, Literal, NamedTuple, TypeAlias, TypedDict, TypeVar

import numpy as np

from offlinekit import io
from offlinekit.base.messages import DataError, Message, Setting, UsageError, counted, suggestion
from offlinekit.base.options import Option
from offlinekit.base.types import TEXT, Array, IndexArray, Json, PathLike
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
Cache: TypeAlias = Literal["all", "low_dim", "none"]
Mask = TypeVar("Mask")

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


class Selected(NamedTuple):
    """The chosen episodes and fields of all the inputs."""

    # All of them, end to end.
    dataset: Dataset
    # Input by input, before they were padded and joined. An input that gave nothing has no part.
    parts: Sequence[Dataset]
    input_count: int
    labels: tuple[str, ...]
    # Per episode: the input it came from, the place of its label in `labels`, and its number
    # among all the inputs' episodes, chosen or not.
    inputs: IndexArray
    label_ids: IndexArray
    numbers: IndexArray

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
        per_source: Let each of several datasets keep its own scales, rate and forms, as different
            robots do. `normalize` then takes each one's own figures.
        pad: Fill observations, actions and rewards that a dataset lacks, or has fewer columns of,
            with zeros. A batch's `infos/real` then says what is real.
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
    stats: Annotated[
        Json | PathLike | None, Option(needs=("normalize",), takes_statistics=True)
    ] = None
    per_source: bool = False
    pad: bool = False
    scale_images: bool = False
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
        given = {"step_mask": self.step_mask, "where_step": self.where_step}
        return " and ".join(f"{name}={text!r}" for name, text in given.items() if text is not None)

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
            also: Returns more fields of an input that are needed, though no batch has them.
        """
        wholes = [io.open(each) for each in io.as_list(source)]
        if not wholes:
            raise UsageError("Name at least one input.")
        chosen = [self._episodes(whole) for whole in wholes]
        every_field: dict[str, Field] = {}
        for whole in wholes:
            every_field |= whole.fields

        are_weighted = all("sample_weights" in whole for whole in wholes)
        parts = []
        for whole, episodes in zip(wholes, chosen, strict=True):
            if len(episodes) == 0:
                continue
            # With padding, a name need be in only one of the inputs.
            named = replace(whole, variables=variables_of(every_field)) if self.pad else whole
            used = list(chain(*self.paths_in(named)))
            if also:
                used += also(whole)
            if are_weighted:
                # `WeightedSampler` may have to derive the weights again, over all the inputs.
                used.append("rewards")
            parts.append(self._part(whole, episodes, used))
        if not parts:
            raise DataError(
                f"{' + '.join(whole.name for whole in wholes)}: where={self.where!r} holds for "
                "none of the episodes. See their returns and lengths with `info`."
            )

        inputs = np.repeat(np.arange(len(wholes)), [len(episodes) for episodes in chosen])
        first_numbers = views.offsets_of([whole.episodes for whole in wholes])
        numbers = first_numbers[inputs] + np.concatenate(chosen)
        labels, label_ids = self._labels(wholes, numbers)
        return Selected(self.joined(parts), parts, len(wholes), labels, inputs, label_ids, numbers)

    def joined(self, parts: Sequence[Dataset]) -> Dataset:
        """Join the parts of the inputs as `mix` does, but leave their weights as they are."""
        if self.pad:
            parts = padded(parts)
        if not all("sample_weights" in part for part in parts):
            # They are kept only for `WeightedSampler`, which looks for them in each part.
            parts = [_without_weights(part) for part in parts]
        return combine(parts, per_source=self.per_source, advice=ADVICE)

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
            chosen &= Variables(dataset).episodes_where(self.where, Setting("where"))
        return np.flatnonzero(chosen)

    def _step_masks(self, dataset: Dataset) -> dict[str, Field]:
        tests = []
        if self.step_mask is not None:
            tests.append(_named_mask(dataset, "step_mask", self.step_mask, dataset.step_masks))
        if self.where_step is not None:
            tests.append(Variables(dataset).steps_where(self.where_step, Setting("where_step")))
        if not tests:
            return {}
        return {CHOSEN: views.Mapped(np.logical_and, *tests) if len(tests) > 1 else tests[0]}

    def _part(self, dataset: Dataset, episodes: IndexArray, used: list[str]) -> Dataset:
        """Unused fields go before the inputs are joined, so they need agree only in the others."""
        step_masks = self._step_masks(dataset)
        kept = [*used, *paths.END_MARKS, "sample_weights"]
        part = dataset.with_fields(path for path in kept if path in dataset)
        part = replace(part, metadata={}, episode_masks={}, step_masks=step_masks)
        return take_episodes(part, episodes)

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
