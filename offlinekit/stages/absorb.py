"""Add absorbing states. This stage comes last."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from offlinekit.core import spaces, subsets, views
from offlinekit.core.absorbing import refuse_if_absorbed
from offlinekit.core.dataset import Dataset, Final
from offlinekit.core.dtypes import blank
from offlinekit.core.errors import DataError, counted, listing
from offlinekit.core.transforms import Absorbing
from offlinekit.core.types import Array, IndexArray
from offlinekit.stages.toolkit.fields import mapped, with_space
from offlinekit.stages.toolkit.stage import stage


class Style(NamedTuple):
    entering_is_terminal: bool
    loop_is_terminal: bool
    copies_action: bool


STYLES = {
    "smodice": Style(True, True, True),
    "valuedice": Style(False, True, False),
    "dac": Style(True, False, False),
    "indicator": None,
}


@stage
def absorb(
    dataset: Dataset,
    /,
    *,
    style: Literal["smodice", "valuedice", "dac", "indicator"] = "smodice",
    inner_terminals: Literal["stop", "ignore"] | None = None,
) -> Dataset:
    """Make termination a state, as DAC and the DICE methods expect. This stage comes last.

    Observations (N, D) become (N + K, D + 1): each of the K terminated episodes gains one row, the
    absorbing state [0, ..., 0, 1], which leads to itself with reward 0. That row is the self-loop.

        style      terminals on the entering row, the loop   the loop's action
        smodice    1, 1                                      copied
        valuedice  0, 1                                      zero
        dac        1, 0                                      zero
        indicator  adds the column only

    Args:
        dataset: A dataset, a path or an id. Its observations must be one flat float array.
        style: Which paper's flags and action the added row has.
        inner_terminals: At a terminal inside an episode, end it there or go on. Default: refuse.

    Examples:
        offlinekit absorb normalized.hdf5 -o absorbed.hdf5 --style valuedice
    """
    refuse_if_absorbed(dataset, "absorb it again")
    _require_flat_floats(dataset)
    dataset = _with_indicator(_without_inner_terminals(dataset, inner_terminals))
    if loops := STYLES[style]:
        dataset = _with_loops(dataset, loops)
    transforms = (*dataset.manifest.transforms, Absorbing(style))
    dataset = replace(dataset, manifest=replace(dataset.manifest, transforms=transforms))
    return dataset.recording("absorb", style=style)


def _without_inner_terminals(dataset: Dataset, choice: str | None) -> Dataset:
    terminals = views.true_rows(dataset["terminals"])
    inner = terminals[~np.isin(terminals, dataset.last_rows)]
    if len(inner) == 0 or choice == "ignore":
        return dataset
    episodes, first = np.unique(dataset.episode_of(inner), return_index=True)
    if choice is None:
        raise DataError(
            f"{dataset.name}: terminals is set before the end of "
            f"{counted(len(episodes), 'episode')}, first at step "
            f"{inner[0] - dataset.first_rows[episodes[0]]} of episode {episodes[0]}. Use "
            "--inner-terminals stop to end episodes there, or ignore to go on past them."
        )
    stops = dataset.offsets[1:].copy()
    stops[episodes] = inner[first] + 1
    return subsets.take_pieces(dataset, dataset.first_rows, stops)


def _require_flat_floats(dataset: Dataset) -> None:
    field = dataset.fields.get("observations")
    if field is None or len(field.row_shape) != 1 or field.kind != "float":
        found = (
            listing(dataset.paths("observations"), 4)
            if field is None
            else f"{field.dtype} {field.shape}"
        )
        raise DataError(
            f"{dataset.name}: absorbing states need observations as one flat float array, not "
            f"{found}. Make one with `edit --join` or `edit --cast` first."
        )


def _padded(observations: Array) -> Array:
    result = np.zeros((len(observations), observations.shape[1] + 1), observations.dtype)
    result[:, :-1] = observations
    return result


def _with_indicator(dataset: Dataset) -> Dataset:
    space = dataset.manifest.spaces.get("observations")
    low, high = spaces.bounds(space, dataset["observations"].row_shape)
    widened = spaces.box(np.append(low.clip(max=0), 0), np.append(high.clip(min=0), 1))
    return with_space(mapped(dataset, "observations", _padded), "observations", space and widened)


def _with_loops(dataset: Dataset, style: Style) -> Dataset:
    ends = dataset["terminals"].take(dataset.last_rows)
    # Each episode, then its last row again if that is terminal.
    starts = np.stack([dataset.first_rows, dataset.last_rows], axis=1).ravel()
    runs = views.Runs(starts, np.stack([dataset.lengths, ends], axis=1).ravel())
    result = subsets.take_rows(dataset, runs, dataset.lengths + ends)
    loops: IndexArray = result.last_rows[ends]
    state = np.append(np.zeros(result["observations"].shape[1] - 1), 1)

    fields = {**result.fields, "absorbing": views.flags_at(loops, result.steps)}
    changes: list[tuple[str, IndexArray, object]] = [
        ("observations", loops, state),
        ("timeouts", loops - 1, False),
    ]
    changes += [("rewards", loops, 0)] if "rewards" in result else []
    changes += [("terminals", loops - 1, style.entering_is_terminal)]
    changes += [("terminals", loops, style.loop_is_terminal)]
    for path in [] if style.copies_action else result.paths("actions"):
        changes.append((path, loops, blank(result[path].dtype)))
        result = _with_zero_in_space(result, path)
    for path, rows, value in changes:
        fields[path] = views.filled(fields[path], rows, value)

    finals = dict(result.finals)
    if ends.any():
        final = dataset.final("observations")
        values = views.filled(final.values, np.flatnonzero(ends), state)
        finals["observations"] = Final(values, final.known | ends)
    return replace(result, fields=fields, finals=finals)


def _with_zero_in_space(dataset: Dataset, path: str) -> Dataset:
    low, high = spaces.bounds(dataset.manifest.spaces.get(path), dataset[path].row_shape)
    if (low <= 0).all() and (high >= 0).all():
        return dataset
    return with_space(dataset, path, spaces.box(low.clip(max=0), high.clip(min=0)))
