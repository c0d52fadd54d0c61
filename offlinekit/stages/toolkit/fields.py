"""Putting new values in a field, and noticing what that leaves out of date."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.absorbing import refuse_if_absorbed
from offlinekit.core.dataset import Dataset, Final
from offlinekit.core.description import Description
from offlinekit.core.edits import Unrecorded
from offlinekit.core.errors import DataError
from offlinekit.core.feedback import log
from offlinekit.core.fields import ArrayField, Field
from offlinekit.core.paths import REAL
from offlinekit.core.transforms import of_field
from offlinekit.core.types import Array
from offlinekit.stages.toolkit.draft import Draft


def with_field(
    dataset: Dataset, path: str, values: Field | Array, final: Final | None = None
) -> Dataset:
    """Add a field, or put new values in the place of one and forget all about the old.

    Args:
        dataset: The dataset, which is not changed.
        path: The field's name, such as `rewards` or `infos/cost`.
        values: A row for each step.
        final: Its value after each episode's last step, where it has one.
    """
    field = values if isinstance(values, Field) else ArrayField(np.asarray(values))
    if paths.root_of(path) not in paths.END_MARKS:
        paths.require_field_name(path)
    if field.shape[:1] != (dataset.steps,):
        raise DataError(
            f"{dataset.name}: the new {path} has the shape {field.shape}, but there are "
            f"{dataset.steps:,} steps. Give one row for each."
        )
    if taken := paths.clash([*dataset.fields, path]):
        raise DataError(
            f"{dataset.name}: {path} does not fit, as {taken} would be both an array and a group. "
            "Choose another name, or drop what is there."
        )
    finals = {name: each for name, each in dataset.finals.items() if name != path}
    result = replace(
        _forgetting(dataset, path),
        fields={**dataset.fields, path: field},
        finals=finals | ({path: final} if final else {}),
    )
    return _without_unfit_mask(result, path)


def _without_unfit_mask(dataset: Dataset, path: str) -> Dataset:
    """Drop a field's mask from `mix --pad`, if the field now has other columns."""
    mask = dataset.fields.get(REAL + path)
    if mask is None or mask.row_shape in ((), dataset[path].row_shape):
        return dataset
    log.warning(
        f"{dataset.name}: left out {REAL}{path}, which is of the columns that {path} had. "
        "Change each input before `mix --pad`."
    )
    return dataset.with_fields(each for each in dataset.fields if each != REAL + path)


def mapped(dataset: Dataset, path: str, function: Callable[[Array], Array]) -> Dataset:
    """Put a function of a field's rows in its place. Nothing is computed until it is read.

    The function is also applied to the field's final values and, for actions, to `next_actions`.
    Column names stay if the rows keep their shape. Units, the space and recorded transforms may no
    longer hold, and are dropped.

    Args:
        dataset: The dataset, which is not changed.
        path: The field.
        function: Takes a block of any number of rows, none included, and returns as many. It must
            treat each row on its own, and not write into the block.
    """
    field = dataset[path]
    if of_field(dataset.manifest, path):
        log.warning(
            f"{dataset.name}: {path} is changed in a way that cannot be recorded, so Normalizer no "
            "longer replays what was done to it before. Change it before `edit` and `normalize`."
        )
    description = Description(timing=field.description.timing)
    if views.Mapped(function, field).row_shape == field.row_shape:
        description = replace(field.description, units=None)
    draft = Draft(_forgetting(dataset, path))
    for each in draft.changeable(path):
        draft.remake(each, function, description, space=None)
    return _without_unfit_mask(draft.finished(), path)


def _forgetting(dataset: Dataset, path: str) -> Dataset:
    """Drop the space and transforms of a field that is about to get other values."""
    if paths.root_of(path) in ("observations", "rewards"):
        refuse_if_absorbed(dataset, f"change its {path}")
    manifest = dataset.manifest.about({*dataset.fields} - {path})
    if path == "rewards":
        manifest = manifest.with_rewards_changed()
    # A name that was never in use simply stands for one more raw field.
    steps = {id(step): step for source in manifest.sources for step in source.edits}.values()
    was_used = path in dataset or any(path in (*step.inputs, *step.outputs) for step in steps)
    if was_used and path not in paths.END_MARKS:
        manifest = manifest.with_edits(Unrecorded(path, "`derive`, `apply` or a plug-in"))
    return replace(dataset, manifest=manifest)


def changed_fields(before: Dataset, after: Dataset) -> set[str]:
    """Return the fields whose values a stage may have changed. A new description is no change."""

    def values_of(field: Field | None) -> Field | None:
        return values_of(field.below[0]) if isinstance(field, views.Described) else field

    return {p for p in after.fields if values_of(after[p]) is not values_of(before.fields.get(p))}


def derived_from(dataset: Dataset) -> dict[str, str]:
    """Return the field from which each derived one was computed: `{"returns_to_go": "rewards"}`."""
    sources = {path: "rewards" for path in ("returns_to_go", "sample_weights") if path in dataset}
    sources |= {path: path.removeprefix("next_") for path in dataset.paths("next_actions")}
    sums = {p: p.removesuffix("_to_go") for p in dataset.paths("infos") if p.endswith("_to_go")}
    return sources | {path: summed for path, summed in sums.items() if summed in dataset}


def warn_if_stale(before: Dataset, after: Dataset) -> None:
    """Warn of a derived field that was computed from values which have now changed."""
    changed = changed_fields(before, after)
    if moved := {*after.paths("actions")} - {*before.fields}:
        # Once renamed or joined, actions no longer take their next_actions through later stages.
        changed |= moved | {*before.paths("actions")} - {*after.fields}
    for derived, source in derived_from(after).items():
        if source in changed and derived not in changed:
            log.warning(
                f"{after.name}: {derived} was derived from the {source} as they were before this "
                "stage. Derive it again if it should follow them."
            )
