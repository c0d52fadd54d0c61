"""Add absorbing states. This stage comes last."""

from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from offlinekit.base.messages import DataError, counted, listing
from offlinekit.base.types import IndexArray
from offlinekit.dataset import take as subsets
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.change import Draft, derived_from
from offlinekit.dataset.dataset import Dataset, Final
from offlinekit.dataset.weights import with_balance_kept
from offlinekit.edits.edit import Absorbing
from offlinekit.fields import paths, spaces, views
from offlinekit.fields.dtypes import blank, cast_checked
from offlinekit.fields.field import dtype_name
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
    if loops := STYLES[style]:
        dataset = _with_loops(dataset, loops)
    return dataset.recording("absorb", style=style)


def _without_inner_terminals(dataset: Dataset, choice: str | None) -> Dataset:
    terminals = views.true_rows(dataset["terminals"])
    inner = terminals[~views.positions(dataset.last_rows, terminals)[1]]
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
    return with_balance_kept(dataset, subsets.take_pieces(dataset, dataset.first_rows, stops))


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
            f"{found}. First make one with `edit --join observations`."
        )


def _with_indicator(dataset: Dataset, step: Absorbing) -> Dataset:
    draft = Draft(dataset)
    field, space = dataset["observations"], draft.spaces.get("observations")
    if space is not None:
        low, high = spaces.bounds(space, field.row_shape)
        space = spaces.box(np.append(low.clip(max=0), 0), np.append(high.clip(min=0), 1))
    if field.kind != "float":
        where = f"{dataset.name}: observations"
        as_floats = partial(cast_checked, dtype=np.dtype(np.float32), where=where)
        draft.remake("observations", as_floats, field.description, space)
    description, columns = field.description, range(field.shape[1])
    description = replace(
        description,
        names=description.names and (*description.names, "absorbing"),
        units=(*map(description.unit_of, columns), ""),
    )
    draft.change(step, description, space)
    draft.move_real_mask("observations", [*columns, None], new_are_real=True)
    result = draft.finished()
    transforms = (*result.manifest.transforms, step)
    return replace(result, manifest=replace(result.manifest, transforms=transforms))


def _with_loops(dataset: Dataset, style: Style) -> Dataset:
    """Repeat the last row of each terminated episode, and make the copy its self-loop."""
    is_terminated = dataset["terminals"].take(dataset.last_rows)
    starts = np.stack([dataset.first_rows, dataset.last_rows], axis=1).ravel()
    lengths = np.stack([dataset.lengths, is_terminated], axis=1).ravel()
    result = subsets.take_rows(
        dataset, views.Runs(starts, lengths), dataset.lengths + is_terminated
    )
    loops = result.last_rows[is_terminated]
    entering = loops - 1
    draft = Draft(result)
    draft.fields["absorbing"] = views.flags_at(loops, result.steps)

    def fill(path: str, rows: IndexArray, value: object) -> None:
        if path in draft.fields:
            draft.fields[path] = views.filled(draft.fields[path], rows, value)

    state = np.append(np.zeros(result["observations"].shape[1] - 1), 1)
    fill("observations", loops, state)
    fill("timeouts", entering, False)
    fill("terminals", entering, style.entering_is_terminal)
    fill("terminals", loops, style.loop_is_terminal)
    fill("rewards", loops, 0)
    sums = {path: each for path, each in derived_from(result).items() if path.endswith("_to_go")}
    for path, summed in sums.items():
        fill(path, loops, 0)
        # What is summed, such as a cost, is no more incurred there than a reward is.
        fill(summed, loops, 0)
    for path in paths.under(result.finals, "infos"):
        # With T+1 rows, the row after the last real step says what that step led to.
        final = result.finals[path]
        ended = np.flatnonzero(is_terminated & final.known)
        outcomes = views.take(final.values, ended)
        if len(ended):
            draft.fields[path] = views.Patched(
                draft.fields[path], result.last_rows[ended], outcomes
            )
        if path in sums.values():
            draft.finals[path] = replace(final, values=views.filled(final.values, ended, 0))
    for path in [] if style.copies_action else result.paths("actions"):
        zero = blank(result[path].dtype)
        fill(path, loops, zero)
        fill(f"next_{path}", np.stack([entering, loops], axis=1).ravel(), zero)
        _allow_zero(draft, path)

    if is_terminated.any():
        final = dataset.final("observations")
        values = views.filled(final.values, np.flatnonzero(is_terminated), state)
        draft.finals["observations"] = Final(values, final.known | is_terminated)
    return draft.finished()


def _allow_zero(draft: Draft, path: str) -> None:
    """Widen an action's space, if need be, to hold the self-loop's action."""
    space = draft.spaces.get(path)
    low, high = spaces.bounds(space, draft.fields[path].row_shape)
    if (low > 0).any() or (high < 0).any():
        draft.spaces[path] = spaces.like([space], low.clip(max=0), high.clip(min=0))
