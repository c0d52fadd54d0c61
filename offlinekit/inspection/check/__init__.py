"""Faults in a dataset's values and episodes. Those of a file's layout are in `formats`."""

from collections.abc import Collection
from functools import partial

from offlinekit.core.dataset import Dataset
from offlinekit.inspection.check import duplicates, ends, values
from offlinekit.inspection.check.findings import Finding, attempt

# Each search, with the codes that it gives.
_SEARCHES = (
    (ends.misplaced_flags, ["broken-format"]),
    (values.bad_values, ["not-finite", "unreadable"]),
    (values.constant_columns, ["constant-column"]),
    (values.actions_out_of_space, ["action-out-of-space"]),
    (ends.doubtful_resets, ["state-jump", "no-reset"]),
    (ends.time_limit_terminals, ["time-limit-terminal"]),
    (ends.unflagged_tails, ["unflagged-tail"]),
    (duplicates.repeats, ["duplicate-episodes", "split-leak"]),
)


def findings_of(dataset: Dataset, ignore: Collection[str] = ()) -> list[Finding]:
    """Run every search, but those that could only give codes in `ignore`."""
    return [
        finding
        for search, codes in _SEARCHES
        if not {*codes} <= {*ignore}
        for finding in attempt(partial(search, dataset), "unreadable")
    ]
