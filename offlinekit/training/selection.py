"""The part of one or several datasets that a trainer asks for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from dataclasses import fields as dataclass_fields
from numbers import Integral
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from offlinekit import io
from offlinekit.core import paths, subsets
from offlinekit.core.combine import combine
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, counted, require_choice, suggestion
from offlinekit.core.types import TEXT, Array, IndexArray
from offlinekit.statistics.scaling import METHODS
from offlinekit.training.access import CACHES
from offlinekit.training.batches import Keys, action_paths, as_list, chosen_paths

Sources: TypeAlias = io.Data | Sequence[io.Data]
Mask = TypeVar("Mask")

_USUAL_FIELDS = ("rewards", *paths.END_MARKS)


@dataclass(frozen=True, eq=False)
class Selected:
    """The chosen episodes and fields of all the inputs, end to end."""

    dataset: Dataset
    # Per episode: the index of the input it came from, and of its label.
    inputs: IndexArray
    label_ids: IndexArray
    labels: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The options that `Windows` and `Transitions` share. See docs/training.md."""

    observations: Keys = None
    actions: Keys = None
    fields: Keys = None
    mask: str | None = None
    step_mask: str | None = None
    self_loops: bool = True
    labels: Sequence[str] | None = None
    normalize: Mapping[str, str] | None = None
    stats: Any = None
    scale_images: bool = False
    cache: str | None = "low_dim"

    def __post_init__(self) -> None:
        require_choice("cache", self.cache or "none", CACHES)
        example = 'as in normalize={"actions": "min-max"}'
        for option, name in (("mask", self.mask), ("step_mask", self.step_mask)):
            if not isinstance(name, str | None):
                raise UsageError(
                    f"{option} takes one name. Combine several with offlinekit.select."
                )
        if self.stats is not None and not self.normalize:
            raise UsageError(f"stats goes with normalize, {example}.")
        if self.normalize and not isinstance(self.normalize, Mapping):
            raise UsageError(f"normalize takes a method for each field or group, {example}.")
        for pattern, method in (self.normalize or {}).items():
            require_choice(f"normalize[{pattern!r}]", method, (*METHODS, "none"))

    @classmethod
    def of(cls, options: Mapping[str, Any], others: Sequence[str] = ()) -> Self:
        """`others` are the caller's own options, to be suggested for a name that is unknown."""
        known = [option.name for option in dataclass_fields(cls)]
        for name in options.keys() - known:
            raise UsageError(f"{name} is not an option. {suggestion(name, [*known, *others])}")
        return cls(**options)

    def other_paths(self, dataset: Dataset) -> list[str]:
        """Return the fields to give beside observations and actions."""
        if self.fields is None:
            return [path for path in _USUAL_FIELDS if path in dataset]
        known, name = dataset.fields, dataset.name
        named = (
            p for key in as_list(self.fields, "fields") for p in paths.matching(known, key, name)
        )
        return [
            p for p in dict.fromkeys(named) if paths.root_of(p) not in ("observations", "actions")
        ]

    def __call__(self, source: Sources) -> Selected:
        sources = [source] if isinstance(source, Dataset | str | os.PathLike) else list(source)
        if not sources:
            raise UsageError("Name at least one input.")
        wholes = [io.open(each) for each in sources]
        episodes = [self._episodes(whole) for whole in wholes]
        parts = [self._part(*pair) for pair in zip(wholes, episodes, strict=True)]
        inputs = np.repeat(np.arange(len(parts)), [part.episodes for part in parts])

        # Ids come from all episodes, so that they mean the same under every mask.
        texts = self._labels(wholes)
        ids = {text: id for id, text in enumerate(dict.fromkeys(t for each in texts for t in each))}
        kept = [each[chosen] for each, chosen in zip(texts, episodes, strict=False)]
        label_ids = np.array([ids[text] for each in kept for text in each], np.int64)
        return Selected(combine(parts), inputs, label_ids, tuple(ids))

    def _episodes(self, dataset: Dataset) -> IndexArray:
        if self.mask is None:
            return np.arange(dataset.episodes)
        flags = _named_mask(dataset, "mask", self.mask, dataset.episode_masks)
        if not flags.any():
            raise DataError(
                f"{dataset.name}: the mask {self.mask!r} holds none of its "
                f"{counted(dataset.episodes, 'episode')}. Choose another mask."
            )
        return np.flatnonzero(flags)

    def _part(self, dataset: Dataset, episodes: IndexArray) -> Dataset:
        """Unused fields go first, so that inputs need agree only in what is read."""
        if self.step_mask is not None:
            _named_mask(dataset, "step_mask", self.step_mask, dataset.step_masks)
        used = [
            *chosen_paths(dataset, "observations", self.observations),
            *action_paths(dataset, self.actions),
            *self.other_paths(dataset),
            *(path for path in (*paths.END_MARKS, "sample_weights") if path in dataset),
        ]
        masks = {name: mask for name, mask in dataset.step_masks.items() if name == self.step_mask}
        part = replace(dataset.with_fields(used), metadata={}, step_masks=masks)
        return subsets.take_episodes(part, episodes)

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


def _named_mask(dataset: Dataset, option: str, name: str, masks: Mapping[str, Mask]) -> Mask:
    if name in masks:
        return masks[name]
    kind, other = ("episode", "step_mask") if option == "mask" else ("step", "mask")
    is_other_kind = name in dataset.episode_masks or name in dataset.step_masks
    advice = f"Give it as {other}={name!r}." if is_other_kind else suggestion(str(name), masks)
    raise DataError(f"{dataset.name}: there is no {kind} mask {name!r}. {advice}")


def require_one_each(option: str, given: int, inputs: int) -> None:
    if given != inputs:
        raise UsageError(
            f"{option} has {counted(given, 'value')} for {counted(inputs, 'dataset')}. "
            "Give one for each, in order."
        )


def whole_number(option: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{option} must be a whole number, at least {least}, not {value!r}.")
    return int(value)
