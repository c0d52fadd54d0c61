"""Figures about datasets."""

from collections.abc import Sequence
from dataclasses import dataclass

from offlinekit import io
from offlinekit.core import paths
from offlinekit.core.absorbing import real_fields
from offlinekit.core.combine import combine
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import require_choice
from offlinekit.core.options import Options
from offlinekit.core.types import Json, PathLike
from offlinekit.formats.robomimic.statistics import ACTION_METHODS, robomimic_statistics
from offlinekit.inspection.summary import summary
from offlinekit.stages.select import Select
from offlinekit.statistics.per_column import statistics
from offlinekit.statistics.stored import write_json


def info(dataset: io.Data) -> Json:
    """Return what `offlinekit info --json` prints: fields, episodes, returns, masks and history."""
    return summary(io.open(dataset))


@dataclass(frozen=True, kw_only=True)
class Stats(Options):
    mask: Sequence[str] = ()
    layout: str = "offlinekit"
    action_method: str = "min-max"

    def check(self) -> None:
        require_choice("--layout", self.layout, ("offlinekit", "robomimic"))
        require_choice("--action-method", self.action_method, ACTION_METHODS)
        self.require_beside("action_method", "layout")

    def __call__(self, parts: Sequence[Dataset], only: Sequence[str] = ()) -> Json:
        """`only` limits the fields to those that some patterns match."""
        # Each input is masked apart, so that one which lacks the mask is an error.
        dataset = combine([Select(mask=self.mask)(part) if self.mask else part for part in parts])
        if self.layout == "offlinekit":
            fields = [path for path in dataset.fields if paths.is_kept(path, only, ())]
            return statistics(dataset, fields)
        from offlinekit.formats.robomimic import exported_keys

        real, keys = real_fields(dataset), exported_keys(dataset)
        observations, actions = (
            {keys[path]: real[path] for path in dataset.paths(root) if real[path].kind != "text"}
            for root in ("observations", "actions")
        )
        return robomimic_statistics(observations, actions, self.action_method)


def stats(
    dataset: io.Data | Sequence[io.Data],
    *,
    mask: str | Sequence[str] = (),
    layout: str = "offlinekit",
    action_method: str = "min-max",
    output: PathLike | None = None,
) -> Json:
    """Return per-column statistics, pooled over several datasets; and write them if asked."""
    compute = Stats(mask=mask, layout=layout, action_method=action_method)
    parts = [io.open(each) for each in io.as_list(dataset)]
    figures = compute(parts)
    if output is not None:
        write_json(figures, output, (source for part in parts for source in part.inputs))
    return figures
