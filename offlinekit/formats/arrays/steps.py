"""The one way from named arrays to fields with a row per step. Nothing here is inferred.

Flat arrays go through it once, with the lengths of all their episodes. Episodes that are kept apart
go through it one by one, each time that they are opened.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import Array, IndexArray
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats.arrays import names, rows
from offlinekit.formats.arrays.aliases import STEP_ROOTS
from offlinekit.formats.arrays.names import NamedArrays
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble.breaks import NO_ROWS


class Steps(NamedTuple):
    """A source's arrays by their paths in a dataset.

    Attributes:
        fields: Those with T rows for each episode of T steps, or with T+1.
        others: Those that describe a whole episode, or the whole source.
        without_next: The rows whose stored next observation is only a stand-in.
    """

    fields: dict[str, Field]
    others: dict[str, Field | Array]
    without_next: IndexArray


def settle_flags(named: NamedArrays, lengths: IndexArray | None, options: FlatOptions) -> None:
    """Give the flags a row per step, and our meaning. `lengths` are the episodes', if known."""
    names.spread_episode_flags(named, lengths)
    names.settle_terminals(named, options.map)


def has_rows_to_drop(named: NamedArrays, options: FlatOptions) -> bool:
    """Whether dummy rows make the actions as long as the observations."""
    return options.has_dummy_rows and len(named.observations) == named.steps > 0


def steps_of(
    named: NamedArrays, lengths: IndexArray, options: FlatOptions, constant: Collection[str]
) -> Steps:
    """Take out the rows that are no steps, and give every array its path.

    Args:
        named: Arrays whose flags are settled. They are changed in place.
        lengths: The rows of actions that each episode has.
        options: They say which rows are dummies.
        constant: The arrays that have rows, but not one for each step.
    """
    if has_rows_to_drop(named, options):
        rows.drop_dummy_rows(named, lengths, options)
    without_next = NO_ROWS
    if len(named.fields.get("has_next", ())) == named.steps > 0:
        without_next = views.true_rows(views.Mapped(np.logical_not, named.flags("has_next")))
        del named.fields["has_next"]

    for name in list(named.singles):
        if paths.root_of(name) not in STEP_ROOTS:
            continue
        if options.wants(name):
            raise DataError(f"{named.where}: {name} is a single value, where one per step belongs.")
        # This stand-in is there for `drop` to match.
        del named.singles[name]
        named.fields[name] = views.Constant((named.steps,), 0, np.uint8)
    fields, others = named.by_path(constant)
    return Steps(fields, others, without_next)
