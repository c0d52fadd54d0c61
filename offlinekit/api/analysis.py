"""Figures about datasets."""

from collections.abc import Sequence

from offlinekit.analysis.statistics import statistics
from offlinekit.analysis.summary import summary
from offlinekit.api import files
from offlinekit.core.types import Json


def info(dataset: files.Data) -> Json:
    """Return what `offlinekit info --json` prints: fields, episodes, returns, masks and history."""
    return summary(files.open(dataset))


def stats(dataset: files.Data | Sequence[files.Data]) -> Json:
    """Return per-column statistics, pooled if there are several datasets."""
    return statistics(files.open(dataset))
