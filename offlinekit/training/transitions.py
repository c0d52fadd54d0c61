"""Single steps with their successors."""

from typing import Any

from offlinekit.core.errors import DataError, counted
from offlinekit.core.feedback import log
from offlinekit.core.types import IndexArray
from offlinekit.training.batches import Batch
from offlinekit.training.items import Items
from offlinekit.training.selection import Selection, Sources


class Transitions(Items):
    """Every step that can be bootstrapped from: it is terminal, or its successor is known.

    A terminal step with no known successor repeats its observation, and `has_next` is false. The
    options are those of `Windows` that do not shape a window.
    """

    def __init__(self, source: Sources, **options: Any) -> None:
        super().__init__(source, Selection.of(options))
        dataset = self._dataset
        skipped = ~(self._has_final | self._loops | dataset["terminals"].take(dataset.last_rows))
        self._index(dataset.first_rows, self._stops - skipped)
        if len(self) == 0:
            mask = self._selection.step_mask
            raise DataError(
                f"{dataset.name}: no step{f' of the mask {mask!r}' if mask else ''} is terminal or "
                "has a known next observation. Check the episode boundaries and masks with `info`."
            )
        if skipped.any():
            log.info(f"Skipping {counted(skipped.sum(), 'last row')} with no known successor.")
        self._load(finals=True)

    def _fetch(self, rows: IndexArray, episodes: IndexArray) -> Batch:
        return self._steps(rows, episodes, successors=True) | self._label_ids(episodes)
