"""`stats`: each column's figures, in our own layout or in that of a trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import PurePath
from typing import Annotated, Literal, TypeAlias

import numpy as np

from offlinekit import io
from offlinekit.base.messages import DataError, Setting, UsageError, listing, log
from offlinekit.base.options import Option, checked
from offlinekit.base.types import BoolArray, Json, PathLike
from offlinekit.dataset import splits
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import combine
from offlinekit.fields import paths
from offlinekit.fields.columns import Columns, check_columns, chosen_columns
from offlinekit.fields.field import walk
from offlinekit.formats import provenance
from offlinekit.measure import files
from offlinekit.measure.columns import statistics
from offlinekit.stages.deltas import relative_step
from offlinekit.stages.select import select

Layout: TypeAlias = Literal["offlinekit", "robomimic", "openpi", "openvla", "octo", "lerobot"]


@checked
def stats(
    dataset: io.Data | Sequence[io.Data],
    *,
    mask: Annotated[Sequence[str], Option("NAME")] = (),
    layout: Layout = "offlinekit",
    action_method: Annotated[
        Literal["min-max", "standard", "none"], Option(needs=("layout",))
    ] = "min-max",
    horizon: Annotated[int, Option("H", least=1, most=10_000)] = 1,
    relative: Annotated[Mapping[str, str], Option("NAME=STATE")] = {},
    name: Annotated[Sequence[str], Option("NAME")] = (),
    leave: Annotated[Columns | None, Option("COLUMNS", check=check_columns)] = None,
    frames: bool = False,
    output: PathLike | None = None,
) -> Json:
    """Return each column's mean, std, range and quantiles, as a statistics file holds them.

    Args:
        dataset: A dataset, a path or an id. Several are pooled.
        mask: Cover only this mask, or all. Default: the training side, where there is a split.
        layout: Our own, or as that trainer loads them.
        action_method: For robomimic: how actions are scaled.
        horizon: For openpi: the number of actions in a chunk.
        relative: For openpi: make chunks relative to the state at their first step, as in
            'actions[0:7]=observations/state'.
        name: For OpenVLA: the name of each input's entry. Default: that of its file.
        leave: For OpenVLA: the columns of the actions that it does not normalize, or none.
            Default: those whose names have gripper in them, or else the last.
        frames: Also decode JPEG, PNG and video frames, for the figures of their channels.
        output: Also write them here, as JSON.
    """
    parts = [io.open(each) for each in io.as_list(dataset)]
    figures = pooled(parts, mask, layout, action_method, horizon, relative, name, leave, frames)
    if output is not None:
        files.write_json(figures, output, chain.from_iterable(part.inputs for part in parts))
    return figures


def pooled(
    parts: Sequence[Dataset],
    mask: Sequence[str],
    layout: Layout,
    action_method: str,
    horizon: int,
    relative: Mapping[str, str],
    name: Sequence[str],
    leave: Columns | None,
    frames: bool,
    only: Sequence[str] = (),
) -> Json:
    """As `stats`. `only` limits the fields to those that some patterns match, for a recipe."""
    for option, is_given, its_layout in (
        ("action_method", action_method != "min-max", "robomimic"),
        ("horizon", horizon != 1, "openpi"),
        ("relative", bool(relative), "openpi"),
        ("name", bool(name), "openvla"),
        ("leave", leave is not None, "openvla"),
        ("frames", frames, "offlinekit"),
    ):
        if is_given and layout != its_layout:
            raise UsageError(Setting(option) + " goes with " + Setting("layout", its_layout) + ".")
    if layout == "openpi":
        return _for_openpi(parts, mask, horizon, relative)
    masked = []
    for part in parts:
        episodes, step_masks = _chosen_episodes(part, mask)
        masked.append(_unmasked(select(episodes, mask=step_masks) if step_masks else episodes))
    if layout == "openvla":
        return {
            key: files.openvla(part, _normalized_columns(part, leave))
            for key, part in zip(_entry_names(parts, name), masked, strict=True)
        }
    dataset = combine(masked)
    if layout == "octo":
        return files.octo(dataset)
    if layout == "robomimic":
        from offlinekit.formats.robomimic import statistics as robomimic

        return robomimic.statistics_of(dataset, action_method)
    if layout == "lerobot":
        from offlinekit.formats.lerobot import statistics as lerobot

        return lerobot.statistics_of(dataset)
    figures = statistics(dataset, _measured_fields(dataset, only, frames=frames))
    return provenance.with_record(figures, parts, _given(mask=list(mask), frames=frames))


def _given(**options: object) -> Json:
    return {name: value for name, value in options.items() if value}


def _chosen_episodes(part: Dataset, masks: Sequence[str]) -> tuple[Dataset, list[str]]:
    """Return the episodes that are in all the episode masks, and the names of the step masks.

    Each input is asked apart, so that one which lacks a mask is an error.
    """
    step_masks = [name for name in masks if name in part.step_masks]
    named = [name for name in masks if name not in step_masks]
    episodes = splits.on_side(part, named[0] if named else None, "Taking figures from")
    others = [name for name in named[1:] if name != splits.ALL]
    return (select(episodes, mask=others) if others else episodes), step_masks


def _unmasked(part: Dataset) -> Dataset:
    """The masks have done their work, and inputs that differ in them can still be pooled."""
    return replace(part, episode_masks={}, step_masks={})


def _measured_fields(dataset: Dataset, only: Sequence[str], *, frames: bool) -> list[str]:
    """Decoding takes far longer than all the rest, so it is done for frames that are asked for."""
    measured, left_out = [], []
    for path, field in dataset.fields.items():
        if not paths.is_kept(path, only, ()):
            continue
        is_encoded = field.kind == "image" and any(each.encoding for each in walk(field))
        if is_encoded and not (frames or path in only):
            left_out.append(path)
        else:
            measured.append(path)
    if left_out and not only:
        fact = f"The frames of {listing(left_out)} are not decoded. For their figures, use "
        log.info(fact + Setting("frames", True) + ".")
    return measured


def _for_openpi(
    parts: Sequence[Dataset], masks: Sequence[str], horizon: int, relative: Mapping[str, str]
) -> Json:
    """A step mask says where chunks start, and they read on past it, so it removes no rows."""
    chosen, allowed = [], []
    for part in parts:
        episodes, step_masks = _chosen_episodes(part, masks)
        may_start = np.ones(episodes.steps, bool)
        for mask in step_masks:
            may_start &= episodes.step_masks[mask][:]
        chosen.append(_unmasked(episodes))
        allowed.append(may_start)
    dataset, starts = combine(chosen), np.flatnonzero(np.concatenate(allowed))
    if len(starts) == 0:
        raise DataError(f"{dataset.name}: no step is in every " + Setting("mask") + ". Give fewer.")
    steps = [relative_step(dataset, key, state) for key, state in relative.items()]
    for step in steps:
        if not paths.is_under(step.field, "actions"):
            raise UsageError(Setting("relative") + f" is for actions, not {step.field}.")
    return files.openpi(dataset, starts, horizon, steps)


def _entry_names(parts: Sequence[Dataset], given: Sequence[str]) -> list[str]:
    names = list(given) or [_entry_name(PurePath(part.name)) for part in parts]
    if len(names) != len(parts) or len(set(names)) != len(names):
        raise UsageError(
            "{layout} has an entry for each input. Give each its own {name}.",
            layout=Setting("layout", "openvla"),
            name=Setting("name"),
        )
    return names


def _entry_name(place: PurePath) -> str:
    """An RLDS folder such as `bridge/1.0.0` is called by its parent."""
    is_version = place.name.replace(".", "").isdigit()
    return place.parent.name if is_version else place.stem


def _normalized_columns(dataset: Dataset, leave: Columns | None) -> BoolArray:
    actions = files.action_vector(dataset)
    is_normalized = np.ones(actions.shape[1], bool)
    if leave is None:
        names = actions.description.names or ()
        grippers = [column for column, name in enumerate(names) if "gripper" in name.lower()]
        is_normalized[grippers or [-1]] = False
    elif not (isinstance(leave, str) and leave == "none"):
        where = f"{dataset.name}: actions"
        is_normalized[chosen_columns(actions, leave, Setting("leave"), where)] = False
    return is_normalized
