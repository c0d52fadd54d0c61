"""Changes to one field that keep its final values, its space and its transforms true."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from offlinekit.core import paths, spaces, views
from offlinekit.core.dataset import Dataset, Final
from offlinekit.core.errors import DataError
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.transforms import Absorbing, Transform
from offlinekit.core.types import Array, Json

_FROM_REWARDS = ("returns_to_go", "sample_weights")


def mapped(dataset: Dataset, path: str, function: Callable[[Array], Array]) -> Dataset:
    """Apply a function of rows to a field, its final values, and its twin in `next_actions`."""
    finals = dict(dataset.finals)
    if path in finals:
        finals[path] = Final(views.Mapped(function, finals[path].values), finals[path].known)
    changed = [path, f"next_{path}"] if follows(dataset, f"next_{path}") else [path]
    fields = {**dataset.fields, **{each: views.Mapped(function, dataset[each]) for each in changed}}
    return replace(dataset, fields=fields, finals=finals)


def follows(dataset: Dataset, path: str) -> bool:
    """Whether `path` holds next actions, and so changes only as its actions do."""
    actions = dataset.fields.get(path.removeprefix("next_")) if path.startswith("next_") else None
    return actions is not None and path in dataset and dataset[path].shape == actions.shape


def matching_changeable(dataset: Dataset, pattern: str) -> list[str]:
    """Return the fields that a pattern covers, of those whose values a stage may change."""
    found = paths.matching(dataset.fields, pattern, dataset.name)
    if changeable := [p for p in found if p not in paths.END_MARKS and not follows(dataset, p)]:
        return changeable
    raise DataError(
        f"{dataset.name}: {pattern} cannot be changed by itself: flags never are, and next_actions "
        "changes with actions. Leave it out."
    )


def with_field(dataset: Dataset, path: str, field: Field) -> Dataset:
    """Add a field, or put new values in the place of one, forgetting all about the old."""
    if taken := paths.clash([*dataset.fields, path]):
        raise DataError(
            f"{dataset.name}: {path} does not fit, as {taken} would be both an array and a group. "
            "Choose another name, or drop what is there."
        )
    manifest = dataset.manifest.about({*dataset.fields} - {path})
    return replace(
        dataset,
        fields={**dataset.fields, path: field},
        finals={name: final for name, final in dataset.finals.items() if name != path},
        manifest=manifest.with_rewards_changed() if path == "rewards" else manifest,
    )


def with_space(dataset: Dataset, path: str, space: Json | None) -> Dataset:
    others = {name: each for name, each in dataset.manifest.spaces.items() if name != path}
    manifest = replace(dataset.manifest, spaces=others | ({path: space} if space else {}))
    return replace(dataset, manifest=manifest)


def mapped_monotonic(dataset: Dataset, path: str, function: Callable[[Array], Array]) -> Dataset:
    """As `mapped`, for a function that keeps or reverses each column's order: bounds map too."""
    space, field = dataset.manifest.spaces.get(path), dataset[path]
    if space is not None:
        ends = np.stack(spaces.bounds(space, field.row_shape))
        with np.errstate(over="ignore"):
            ends = function(ends.astype(np.result_type(field.dtype, np.float32)))
        space = spaces.box(ends.min(axis=0), ends.max(axis=0))
    return with_space(mapped(dataset, path, function), path, space)


def with_transforms(dataset: Dataset, *added: Transform, without: str | None = None) -> Dataset:
    """Record transforms, after dropping those of the field `without`. Absorbing stays last."""
    kept = [step for step in dataset.manifest.transforms if step.field != without]
    transforms = sorted([*kept, *added], key=lambda step: isinstance(step, Absorbing))
    return replace(dataset, manifest=replace(dataset.manifest, transforms=tuple(transforms)))


def warn_if_stale(before: Dataset, after: Dataset) -> None:
    """Warn of a derived field that was computed from values which have now changed."""
    changed = {path for path in after.fields if after[path] is not before.fields.get(path)}
    sources = {derived: "rewards" for derived in _FROM_REWARDS if derived in after}
    sources |= {path: path.removeprefix("next_") for path in after.paths("next_actions")}
    for derived, root in sources.items():
        if root in changed and derived not in changed:
            log.warning(
                f"{after.name}: {derived} was derived from the {root} as they were before this "
                "stage. Derive it again if it should follow them."
            )
