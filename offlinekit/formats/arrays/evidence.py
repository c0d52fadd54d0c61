"""What the state shows of the step from one row to another: a reset, or an ordinary move."""

from collections.abc import Mapping
from enum import Enum, auto

import numpy as np

from offlinekit.base.types import IndexArray
from offlinekit.fields import paths
from offlinekit.fields.field import Field
from offlinekit.measure.resets import Motion, state_of

# This many rows are enough to judge by, so that no guess costs a pass over the file.
_SAMPLED_ROWS = 512
# A move of this many ordinary steps is a jump.
_JUMP = 3


class Move(Enum):
    """How the state moves after most of some rows."""

    JUMPS = auto()
    # As far as in any step. That is no proof: in a short game of cards, a reset looks the same.
    ORDINARY = auto()
    # Far less than it would to the start of another episode.
    CONTINUES = auto()
    # The observations are pictures or text, or they mostly stand still.
    UNKNOWN = auto()


def state_in(fields: Mapping[str, Field]) -> Field | None:
    """Return the observations as one vector, if any are numbers."""
    return state_of([fields[path] for path in paths.under(fields, "observations")])


def move_after(fields: Mapping[str, Field], rows: IndexArray, ends: IndexArray) -> Move:
    """Judge the step from each of `rows` to the row after it.

    Args:
        ends: The rows after which a reset is expected. They do not count as ordinary steps.
    """
    state = state_in(fields)
    if state is None:
        return Move.UNKNOWN
    rows = rows[rows < len(state) - 1][:_SAMPLED_ROWS]
    motion = Motion.of(state, ends)
    if not len(rows) or motion.ordinary == 0:
        return Move.UNKNOWN
    if np.median(motion.sizes(rows)) > _JUMP * motion.ordinary:
        return Move.JUMPS
    return Move.CONTINUES if motion.continues_after(rows).mean() >= 0.5 else Move.ORDINARY


def is_smooth(fields: Mapping[str, Field], ends: IndexArray) -> bool:
    """Whether the state moves so evenly that a reset would not pass for an ordinary step."""
    state = state_in(fields)
    return state is not None and bool(Motion.of(state, ends).smooth.any())
