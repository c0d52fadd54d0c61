"""Add absorbing states. This stage comes last."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from offlinekit.base.messages import DataError, Setting, counted, listing
from offlinekit.base.types import IndexArray
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.change import apply
from offlinekit.dataset.dataset import Dataset, Final, Variable
from offlinekit.dataset.derived import sums_to_go
from offlinekit.dataset.take import take, with_steps
from offlinekit.edits.columns import Absorbing, Cast
from offlinekit.fields import paths, spaces, views
from offlinekit.fields.dtypes import blank
from offlinekit.fields.field import Field, dtype_name
from offlinekit.stages.stage import stage


class Style(NamedTuple):
    """How one paper's code flags the row that enters the absorbing state, and the self-loop."""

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
        dataset: A dataset, a path or an id. Its observations must be one flat array. Integers
            become float32.
        style: Which paper's flags and action the added row has.
        inner_terminals: At a terminal inside an episode, end it there or go on. Default: refuse.

    Examples:
        offlinekit absorb normalized.hdf5 -o absorbed.hdf5 --style valuedice
    """
    refuse_if_absorbed(dataset, "absorb it again")
    _require_flat(dataset)
    dataset = _with_indicator(_without_inner_terminals(dataset, inner_terminals), Absorbing(style))
    loops = STYLES[style]
    if loops:
        dataset = _with_loops(dataset, loops)
    return dataset


def _without_inner_terminals(dataset: Dataset, choice: str | None) -> Dataset:
    terminals = views.true_rows(dataset["terminals"])
    inner = terminals[~views.positions(dataset.last_rows, terminals)[1]]
    if len(inner) == 0 or choice == "ignore":
        return dataset
    episodes, first = np.unique(dataset.episode_of(inner), return_index=True)
    if choice is None:
        raise DataError(
            "{name}: terminals is set before the end of {episodes}, first at step {step} of "
            "episode {episode}. Use {stop} to end episodes there, or ignore to go on past them.",
            name=dataset.name,
            episodes=counted(len(episodes), "episode"),
            step=inner[0] - dataset.first_rows[episodes[0]],
            episode=episodes[0],
            stop=Setting("inner_terminals", "stop"),
        )
    stops = dataset.offsets[1:].copy()
    stops[episodes] = inner[first] + 1
    return take(dataset, dataset.first_rows, stops)


def _require_flat(dataset: Dataset) -> None:
    field = dataset.fields.get("observations")
    if field is None or len(field.row_shape) != 1 or not field.is_numeric:
        found = (
            listing(dataset.paths("observations"), 4)
            if field is None
            else f"{dtype_name(field.dtype)} {field.shape}"
        )
        raise DataError(
            f"{dataset.name}: absorbing states need observations as one flat array of numbers, not "
            f"{found}. First make one with " + Setting("join", "observations", stage="edit") + "."
        )


def _with_indicator(dataset: Dataset, step: Absorbing) -> Dataset:
    field = dataset["observations"]
    if field.kind != "float":
        dataset = apply(dataset, Cast("observations", field.dtype.name, "float32"))
    return apply(dataset, step)


def _with_loops(dataset: Dataset, style: Style) -> Dataset:
    """Repeat the last row of each terminated episode, and make the copy its self-loop.

    No real step changes, so the edit log and what is derived from the rewards stay as they are.
    """
    is_terminated = dataset["terminals"].take(dataset.last_rows)
    steps = views.Runs.repeating_last(dataset.offsets, is_terminated)
    result = with_steps(dataset, steps, dataset.lengths + is_terminated)
    loops = result.last_rows[is_terminated]
    entering = loops - 1
    variables = {**result.variables, "absorbing": Variable(views.flags_at(loops, result.steps))}

    def fill(path: str, rows: IndexArray, value: object) -> None:
        if path in variables:
            filled = views.filled(variables[path].rows, rows, value)
            variables[path] = replace(variables[path], rows=filled)

    state = np.append(np.zeros(result["observations"].shape[1] - 1), 1)
    fill("observations", loops, state)
    fill("timeouts", entering, False)
    fill("terminals", entering, style.entering_is_terminal)
    fill("terminals", loops, style.loop_is_terminal)
    fill("rewards", loops, 0)
    sums = sums_to_go(result)
    for path, summed in sums.items():
        fill(path, loops, 0)
        # What is summed, such as a cost, is no more incurred there than a reward is.
        fill(summed, loops, 0)
    for path in paths.under(result.finals, "infos"):
        # With T+1 rows, the row after the last real step says what that step led to.
        rows, final = variables[path].rows, result.finals[path]
        ended = np.flatnonzero(is_terminated & final.known)
        if len(ended):
            rows = views.Patched(rows, result.last_rows[ended], views.take(final.values, ended))
        if path in sums.values():
            final = replace(final, values=views.filled(final.values, ended, 0))
        variables[path] = replace(variables[path], rows=rows, final=final)
    for path in [] if style.copies_action else result.paths("actions"):
        zero = blank(result[path].dtype)
        fill(path, loops, zero)
        fill(f"next_{path}", np.stack([entering, loops], axis=1).ravel(), zero)
        variables[path] = replace(variables[path], rows=_allowing_zero(variables[path].rows))

    if is_terminated.any():
        final = dataset.final("observations")
        values = views.filled(final.values, np.flatnonzero(is_terminated), state)
        final = Final(values, final.known | is_terminated)
        variables["observations"] = replace(variables["observations"], final=final)
    return replace(result, variables=variables)


def _allowing_zero(rows: Field) -> Field:
    """Widen an action's space, if need be, to hold the self-loop's action."""
    space = rows.description.space
    low, high = spaces.bounds(space, rows.row_shape)
    if (low > 0).any() or (high < 0).any():
        return views.described(rows, space=spaces.like([space], low.clip(max=0), high.clip(min=0)))
    return rows
