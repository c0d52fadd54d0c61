"""A dataset whose fields are being changed, one at a time.

Putting new values in a field, and noticing what that leaves out of date.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, log
from offlinekit.base.types import Array, Json
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.dataset import Dataset, Final
from offlinekit.edits.columns import Fill, Unrecorded
from offlinekit.edits.edit import Absorbing, Affine, Step, Transform, by_field, of_field
from offlinekit.fields import paths, spaces, views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import UNSTATED, Meaning, column_count
from offlinekit.fields.paths import REAL


class Draft:
    """Changes fields so that all that is known of each stays true, and then makes a dataset.

    That is a field's final values, description, space and recorded transforms and, for actions,
    its twin in `next_actions`. A change takes the same time however many fields there are. Other
    fields stay the same objects, so that they need not be decoded or copied.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.original, self.name = dataset, dataset.name
        self.fields, self.finals = dict(dataset.fields), dict(dataset.finals)
        self.spaces = dict(dataset.manifest.spaces)
        # What was done to each field, in order. Absorbing is not among them.
        self.steps = by_field(dataset.manifest)
        # All that is done here, for each source's `edits`.
        self.done: list[Step] = []

    def finished(self) -> Dataset:
        """Return the changed dataset, or the original itself if nothing has changed."""
        manifest = self.original.manifest
        if self.fields == self.original.fields and not self.done:
            return self.original
        absorbing = (step for step in manifest.transforms if isinstance(step, Absorbing))
        manifest = replace(
            manifest.with_edits(*self.done),
            spaces=self.spaces,
            transforms=tuple(chain(*self.steps.values(), absorbing)),
        )
        return replace(self.original, fields=self.fields, finals=self.finals, manifest=manifest)

    def affines(self, path: str) -> list[Affine]:
        """Return a field's normalizations, scales and clips."""
        return [step for step in self.steps[path] if isinstance(step, Affine)]

    def has(self, pattern: str) -> bool:
        """Whether a name, group or glob covers any field."""
        return any(paths.matches(path, pattern) for path in self.fields)

    def changeable(self, pattern: str) -> list[str]:
        """Return the fields that a pattern covers, of those whose values a stage may change."""
        is_exact = pattern in self.fields
        found = [pattern] if is_exact else paths.matching(self.fields, pattern, self.name)
        if changeable := [p for p in found if p not in paths.END_MARKS and not self._is_twin(p)]:
            return changeable
        raise DataError(
            f"{self.name}: {pattern} cannot be changed by itself: flags never are, and "
            "next_actions changes with actions. Leave it out."
        )

    def numeric(self, pattern: str) -> list[str]:
        """Return the fields to do arithmetic on. Images and bool count only if named exactly."""
        return [
            path
            for path in self.changeable(pattern)
            if self.fields[path].kind in ("float", "integer")
            or (path == pattern and self.fields[path].is_numeric)
        ]

    def warn_of_doubtful_images(self, skipped: Iterable[str]) -> None:
        for path in skipped:
            if _is_doubtful_image(field := self.fields[path]):
                kind = "float" if field.dtype.kind == "f" else "integer"
                log.warning(
                    f"{self.name}: {path} is skipped, as its rows {field.row_shape} are shaped "
                    "like an image. If it holds no pictures, first use "
                    f"`edit --kind {path}={kind}`."
                )

    def holds_discrete_actions(self, path: str) -> bool:
        """Whether a field holds the numbers of choices, on which arithmetic means nothing.

        Its space says so, or it has one integer per step.
        """
        if paths.root_of(path) != "actions":
            return False
        field = self.fields[path]
        is_one_integer = field.kind == "integer" and field.row_shape in ((), (1,))
        return is_one_integer or spaces.is_discrete(self.spaces.get(path))

    def note_discrete(self, path: str, done: str) -> None:
        log.info(
            f"{self.name}: {path} is discrete, so it is not {done}. If its values are amounts, "
            f"first use `edit --cast {path}=float32`."
        )

    def describe(self, path: str, **changes: Any) -> None:
        """Change what a field says of itself, and no value. Raises ValueError if it cannot be."""
        for each in self._with_twin(path):
            self.fields[each] = views.described(self.fields[each], **changes)

    def remake(
        self,
        path: str,
        function: Callable[[Array], Array],
        description: Meaning,
        space: Json | None,
    ) -> None:
        """Put a function of a field's rows in its place. The caller sees to its `steps`."""
        for each in self._with_twin(path):
            self.fields[each] = views.Mapped(function, self.fields[each], description=description)
        if final := self.finals.get(path):
            values = views.Mapped(function, final.values, description=description)
            self.finals[path] = Final(values, final.known)
        if space is None:
            self.spaces.pop(path, None)
        else:
            self.spaces[path] = space

    def change(self, step: Transform, description: Meaning, space: Json | None) -> None:
        """Apply a step that changes the columns or frames of a field, and note it as done."""
        self.remake(step.field, step.apply, description, space)
        self.done.append(step)

    def move_real_mask(
        self, path: str, columns: Sequence[int | None], *, new_are_real: bool = False
    ) -> None:
        """Keep a field's mask from `mix --pad` true of its columns: each an old one, or None."""
        if (mask := self.fields.get(REAL + path)) is not None and mask.row_shape:
            moved = partial(_mask_of_columns, tuple(columns), new_are_real)
            self.fields[REAL + path] = views.Mapped(moved, mask)
            self.done.append(Unrecorded(REAL + path, "an edit of the field that it describes"))

    def fill(self, path: str, row: Array, description: Meaning = UNSTATED) -> None:
        """Add a field that has the same row at every step."""
        field = views.Constant((self.original.steps, *row.shape), row, row.dtype)
        self.fields[path] = views.with_description(field, description)
        values = row.ravel()[:1] if (row == row.flat[0]).all() else row.ravel()
        self.done.append(Fill(path, row.shape, row.dtype.name, tuple(values.tolist())))

    def apply(self, step: Affine) -> None:
        """Apply a normalization, scale or clip, and record it."""
        dtype = self.fields[step.field].dtype
        if paths.root_of(step.field) == "actions" and dtype.kind in "iu":
            step = replace(step, integers=dtype.name)
        self._rescale(step, step.apply, step.apply)
        self.steps[step.field].append(step)
        self.done.append(step)

    def invert(self, step: Affine) -> None:
        """Apply the inverse of one. The caller sees to the field's `steps`."""
        # Bounds may be infinite, so they are not rounded to integers.
        self._rescale(step, step.invert, replace(step, integers=None).invert)
        self.done.append(step.inverse())

    def _rescale(
        self, step: Affine, on_values: Callable[[Array], Array], on_bounds: Callable[[Array], Array]
    ) -> None:
        field, space = self.fields[step.field], self.spaces.get(step.field)
        if space is not None:
            # Each column's order is kept or reversed, so its bounds map to its new bounds.
            ends = np.stack(spaces.bounds(space, field.row_shape))
            with np.errstate(over="ignore", invalid="ignore"):
                ends = on_bounds(ends.astype(np.result_type(field.dtype, np.float32)))
            space = spaces.box(ends.min(axis=0), ends.max(axis=0))
        self.remake(step.field, on_values, _with_units_left(field, step), space)

    def _with_twin(self, path: str) -> list[str]:
        return [path, f"next_{path}"] if self._is_twin(f"next_{path}") else [path]

    def _is_twin(self, path: str) -> bool:
        """Whether a field holds next actions, and so changes only as its actions do."""
        if not path.startswith("next_") or path not in self.fields:
            return False
        actions = self.fields.get(path.removeprefix("next_"))
        return actions is not None and actions.shape == self.fields[path].shape


def _mask_of_columns(columns: Sequence[int | None], new_are_real: bool, mask: Array) -> Array:
    is_new = [column is None for column in columns]
    return np.where(is_new, new_are_real, mask[:, [column or 0 for column in columns]])


def _is_doubtful_image(field: Field) -> bool:
    """Whether only its shape makes it an image, and it may as well hold tokens or a grid."""
    if field.kind != "image" or field.description.kind or field.dtype in (np.uint8, np.uint16):
        return False
    return len(field.row_shape) == 2 or field.row_shape[field.channel_axis or 0] not in (1, 3, 4)


def _with_units_left(field: Field, step: Affine) -> Meaning:
    """Only the columns that are neither shifted nor scaled are still in their units."""
    is_unchanged = (step.offset == 0) & (step.scale == 1)
    if field.description.units is None or is_unchanged.all():
        return field.description
    columns = column_count(field.row_shape)
    by_column = np.broadcast_to(is_unchanged, field.row_shape).reshape(-1, columns).T
    units = tuple(
        field.description.unit_of(i) if by_column[i].all() else "" for i in range(columns)
    )
    return replace(field.description, units=units)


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
    description = Meaning(timing=field.description.timing)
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
