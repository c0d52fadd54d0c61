"""Figures about datasets."""

from collections.abc import Sequence
from typing import Annotated, Literal

from offlinekit import io
from offlinekit.core import paths
from offlinekit.core.absorbing import real_fields
from offlinekit.core.combine import combine
from offlinekit.core.dataset import Dataset
from offlinekit.core.parameters import Option, checked
from offlinekit.core.types import Json, PathLike
from offlinekit.formats.robomimic.statistics import robomimic_statistics
from offlinekit.stages.select import select
from offlinekit.statistics.per_column import statistics
from offlinekit.statistics.stored import write_json


@checked
def stats(
    dataset: io.Data | Sequence[io.Data],
    *,
    mask: Annotated[Sequence[str], Option("NAME")] = (),
    layout: Literal["offlinekit", "robomimic"] = "offlinekit",
    action_method: Annotated[
        Literal["min-max", "standard", "none"], Option(needs=("layout",))
    ] = "min-max",
    output: PathLike | None = None,
) -> Json:
    """Return each column's mean, std, range and quantiles, as a statistics file holds them.

    Args:
        dataset: A dataset, a path or an id. Several are pooled.
        mask: Cover only this mask.
        layout: With robomimic: offsets and scales as that trainer keeps them.
        action_method: With that layout: how actions are scaled.
        output: Also write them here, as JSON.
    """
    parts = [io.open(each) for each in io.as_list(dataset)]
    figures = pooled(parts, mask, layout, action_method)
    if output is not None:
        write_json(figures, output, (source for part in parts for source in part.inputs))
    return figures


def pooled(
    parts: Sequence[Dataset],
    mask: Sequence[str],
    layout: str,
    action_method: str,
    only: Sequence[str] = (),
) -> Json:
    """`only` limits the fields to those that some patterns match. A recipe uses it."""
    # Each input is masked apart, so that one which lacks the mask is an error.
    dataset = combine([select(part, mask=mask) if mask else part for part in parts])
    if layout == "offlinekit":
        fields = [path for path in dataset.fields if paths.is_kept(path, only, ())]
        return statistics(dataset, fields)
    from offlinekit.formats.robomimic import exported_keys

    real, keys = real_fields(dataset), exported_keys(dataset)
    observations, actions = (
        {keys[path]: real[path] for path in dataset.paths(root) if real[path].kind != "text"}
        for root in ("observations", "actions")
    )
    return robomimic_statistics(observations, actions, action_method)
