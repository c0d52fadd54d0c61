"""Where the episodes of antmaze v0, v1 and eval end.

Their collector reset only at its step limit, which it noticed one step late. v0's timeouts are out
of step with those resets. The ant's jumps show most of them, but a maze's cells are 4 wide, so it
often starts again close to where it was.
"""

import numpy as np

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import IndexArray

# No step moves the ant this far in x and y. D4RL's own checker uses the same distance.
JUMP_DISTANCE = 5.0
# The collector's default. Which limit the published umaze files were made with is not recorded.
_DEFAULT_STEP_LIMIT = 1000


def find_resets(
    step_limit: int, where: str, jumps: IndexArray, timeouts: IndexArray, steps: int
) -> IndexArray:
    """Return the last row of each episode, by the first account that explains every jump."""
    periods = (step_limit + 1, _DEFAULT_STEP_LIMIT + 1)
    regular = [np.arange(period - 1, steps - 1, period) for period in periods]
    flagged = [timeouts] if len(timeouts) else []
    # With no jump to go by, nothing speaks against the file's own flags.
    for last_rows in [*regular, *flagged] if len(jumps) else [*flagged, *regular]:
        if np.isin(jumps, last_rows).all():
            return last_rows
    raise DataError(
        "{where}: the ant's jumps fall neither on the timeouts nor every {period:,} rows, as "
        "in D4RL's files, so its resets are not known. Cut at the timeouts with {timeouts}. To "
        "cut wherever the ant moves further than a distance, use {jumps} with {option}.",
        where=where,
        period=periods[0],
        timeouts=Setting("boundaries", "timeouts"),
        jumps=Setting("boundaries", "jumps"),
        option=Setting("jump_distance"),
    )
