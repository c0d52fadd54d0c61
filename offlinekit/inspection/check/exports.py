"""Faults in the exports that have no episodes to read back: `dice` and `ted`."""

from collections.abc import Iterator, Mapping

import numpy as np

from offlinekit.core.errors import counted
from offlinekit.core.fields import ArrayField, Field
from offlinekit.core.types import Array
from offlinekit.inspection.check.findings import Finding
from offlinekit.inspection.check.values import not_finite, search

_PER_ROW = ("actions", "next_observations", "rewards", "terminals", "experts")


def export_findings(arrays: Mapping[str, Field | Array]) -> Iterator[Finding]:
    fields = {
        path: values if isinstance(values, Field) else ArrayField(np.atleast_1d(values))
        for path, values in arrays.items()
    }
    rows = len(fields["observations"]) if "observations" in fields else None
    for path in (p for p in _PER_ROW if p in fields and rows not in (None, len(fields[p]))):
        message = (
            f"{path} has {counted(len(fields[path]), 'row')} but observations has {rows:,}; "
            "in a dice export they are of one length. Export it again."
        )
        yield Finding("broken-format", message, path)
    for path, hits in search(fields, not_finite).items():
        if isinstance(hits, Finding):
            yield hits
        else:
            message = (
                f"{path} holds {counted(hits.count, 'NaN or infinite value')}; the first is "
                f"{hits.value} in row {hits.row:,}{hits.column}. "
                "To find the episode, check the dataset that it was exported from."
            )
            yield Finding("not-finite", message, path, count=hits.count)
