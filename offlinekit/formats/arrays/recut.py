"""Cuts the episodes of a source that states them, where the user asks for more ends."""

from dataclasses import replace

import numpy as np

from offlinekit.base.messages import DataError, counted, log
from offlinekit.dataset.dataset import Dataset, End, Final
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.take import take
from offlinekit.fields import paths, views
from offlinekit.formats.arrays.boundaries import jumps_in, limit_cuts
from offlinekit.formats.arrays.options import BoundaryHints, FlatOptions
from offlinekit.formats.assemble.breaks import NO_ROWS, among, union


def recut(dataset: Dataset, options: FlatOptions) -> Dataset:
    """Apply `boundaries` and `max_episode_steps`. The ends that the source states all stay.

    The row after a terminal or a jump starts an episode of its own, so it is no final value.
    """
    resets = NO_ROWS
    if options.boundaries == "flags":
        resets = views.true_rows(dataset["terminals"])
    elif options.boundaries == "jumps":
        resets = jumps_in(dataset.fields, dataset.last_rows, dataset.name, options, BoundaryHints())
    resets = resets[~among(resets, dataset.last_rows)]
    if not len(resets) and not options.max_episode_steps:
        return dataset
    cuts = union(resets, dataset.last_rows)
    last_rows = union(cuts, limit_cuts(cuts, options.max_episode_steps))
    if len(last_rows) == dataset.episodes:
        return dataset
    _require_as_recorded(dataset)
    added = len(last_rows) - dataset.episodes
    log.info(f"{dataset.name}: cut at {counted(added, 'more end')}, as asked.")

    first_rows = np.append(0, last_rows[:-1] + 1)
    pieces = take(dataset, first_rows, last_rows + 1)
    is_reset, is_new = among(last_rows, resets), ~among(last_rows, dataset.last_rows)
    variables = dict(pieces.variables)
    for path, variable in pieces.variables.items():
        if variable.final is not None:
            stand_ins = views.take(variable.rows, last_rows[is_reset])
            values = views.Patched(variable.final.values, np.flatnonzero(is_reset), stand_ins)
            variables[path] = replace(
                variable, final=Final(values, variable.final.known & ~is_reset)
            )

    end = np.where(is_new, End.STEP_LIMIT, pieces.columns["end"]).astype(np.uint8)
    end[is_reset] = End.SOURCE if options.boundaries == "flags" else End.JUMP
    columns = {
        **pieces.columns,
        "end": end,
        "initial": pieces.columns["initial"] | among(first_rows, resets + 1),
        # Each is a whole episode from here on, and no piece of the one that the source stated.
        "source_episode": np.arange(len(last_rows)),
        "first_step": np.zeros(len(last_rows), np.int64),
    }
    return replace(pieces, variables=variables, columns=columns, manifest=dataset.manifest)


def _require_as_recorded(dataset: Dataset) -> None:
    """What stages made of the old episodes would not hold for the new ones."""
    made = [path for path in dataset.fields if paths.root_of(path) in (*paths.DERIVED, "absorbing")]
    made += [path for path, each in dataset.variables.items() if each.meaning.origin.is_derived]
    if made or Wholes(dataset).lack_steps.any():
        fact = f"has {made[0]}" if made else "has lost some steps"
        raise DataError(
            f"{dataset.name} {fact}, which depends on where its episodes end. Cut the data that it "
            "was made from, and run the later stages again."
        )
