"""`apply` and `assign`: the two ways to change the values of a dataset's fields.

Both keep a field's final values, meaning and mask of real values true, add to the edit log, and
derive again what depends on the field. Other fields stay the same objects, so that they need not be
decoded or copied.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import Array, BoolArray, Shape
from offlinekit.dataset import derived
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.dataset import Dataset, End, Final, Variable
from offlinekit.dataset.manifest import Shares
from offlinekit.dataset.weights import with_shares_kept
from offlinekit.edits.affine import Affine, Undo
from offlinekit.edits.columns import Cast, Join, Relative, Rename
from offlinekit.edits.edit import Edit, Transform, Unrecorded, side_by_side
from offlinekit.edits.pictures import Crop, Resize
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import cast_checked, promoted
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import CHANGED, Meaning
from offlinekit.fields.paths import REAL


def apply(dataset: Dataset, *edits: Edit) -> Dataset:
    """Return a dataset with these edits done, in order.

    Give all that are known at once: each call takes time for every field that there is. A derived
    field that is edited in the same call as its source is taken to be wanted so, and stops
    following it.
    """
    if not edits:
        return dataset
    editing = _Editing(dataset)
    for edit in edits:
        editing.do(edit)
    manifest = dataset.manifest.with_edits(*editing.log)
    result = replace(dataset, variables=editing.variables, manifest=manifest)
    return _with_followers(dataset, result, editing.changed, edits)


def assign(
    dataset: Dataset, path: str, variable: Variable, *, edits: Sequence[Edit] | None = None
) -> Dataset:
    """Add a field, or put new values in the place of one and forget all about the old.

    Args:
        dataset: The dataset, which is not changed.
        path: The field's name, such as `rewards` or `infos/cost`.
        variable: Its rows, with any final values. Padding stays padding if the columns stay.
        edits: What the log is to say. Default: that the values came in a way that cannot be
            replayed. Give none if the field's transforms still hold, as for sums of its rows.
    """
    _require_place(dataset, path, variable.rows)
    if not variable.meaning.origin.is_derived and path not in paths.END_MARKS:
        variable = variable.described(origin=CHANGED)
    before = dataset.variables.get(path)
    if before and before.real is not None and variable.real is None:
        variable = _with_padding_of(before.real, variable, f"{dataset.name}: {path}", path)
    if edits is None:
        edits = _unrecorded(dataset, path)
    result = replace(
        dataset,
        variables={**dataset.variables, path: variable},
        manifest=dataset.manifest.with_edits(*edits),
    )
    twin = derived.twin_of(dataset, path)
    if twin:
        result = _with_next_rows(result, path, twin)
    return _with_followers(dataset, result, {path}, ())


def assign_column(
    dataset: Dataset, name: str, values: Array, lacking: BoolArray | None = None
) -> Dataset:
    """Add or replace an episode column, of which the episodes `lacking` have no value."""
    missing = {other: flags for other, flags in dataset.missing.items() if other != name}
    if lacking is not None and lacking.any():
        missing[name] = lacking.copy()
    manifest = dataset.manifest
    if name == "source_weight":
        manifest = replace(manifest, shares=Shares())  # A user's own weights balance nothing.
    columns = {**dataset.columns, name: values}
    return replace(dataset, columns=columns, missing=missing, manifest=manifest)


def described(dataset: Dataset, changes: dict[str, dict[str, Any]]) -> Dataset:
    """State more of what some fields mean, and change no value. `changes` is by field."""
    variables = {}
    for path, own in changes.items():
        for each in filter(None, (path, derived.twin_of(dataset, path))):
            variable = dataset.variable(each).described(**own)
            if variable.rows is not dataset[each]:
                variables[each] = variable
    return dataset.with_variables(variables) if variables else dataset


def mapped(dataset: Dataset, path: str, function: Callable[[Array], Array]) -> Dataset:
    """Put a function of a field's rows in its place. Nothing is computed until it is read.

    The function is also applied to the field's final values and, for actions, to `next_actions`.
    Column names stay if the rows keep their shape. Units, forms, the space and recorded transforms
    may no longer hold, and are dropped.

    Args:
        dataset: The dataset, which is not changed.
        path: The field.
        function: Takes a block of any number of rows, none included, and returns as many. It must
            treat each row on its own, and not write into the block.
    """
    before = dataset.variable(path)
    changeable(dataset, path)  # Refuses flags and next actions.
    meaning = Meaning(timing=before.meaning.timing, origin=CHANGED)
    if views.Mapped(function, before.rows).row_shape == before.rows.row_shape:
        meaning = replace(meaning, kind=before.meaning.kind, names=before.meaning.names)
    variable = replace(before.mapped(function, meaning), real=None)
    twin = derived.twin_of(dataset, path)
    if twin is None:
        return assign(dataset, path, variable)
    # The twin has rows that the field has lost, where an episode was cut.
    others = dataset.with_fields(each for each in dataset.variables if each != twin)
    following = dataset.variable(twin).mapped(function, meaning)
    return assign(others, path, variable).with_variables({twin: following})


def changeable(dataset: Dataset, pattern: str) -> list[str]:
    """Return the fields that a pattern covers, of those whose values a stage may change."""
    if pattern in dataset:
        found = [pattern]
    else:
        found = paths.matching(dataset.fields, pattern, dataset.name)
    result = []
    for path in found:
        is_twin = derived.twin_of(dataset, path.removeprefix("next_")) == path
        if path not in paths.END_MARKS and not is_twin:
            result.append(path)
    if not result:
        raise DataError(
            f"{dataset.name}: {pattern} cannot be changed by itself: flags never are, and "
            "next_actions changes with actions. Leave it out."
        )
    return result


class _Editing:
    """The variables of a dataset, part of the way through some edits."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.variables = dataset, dict(dataset.variables)
        self.log: list[Edit] = []
        # The fields that have other values than they had.
        self.changed: set[str] = set()

    def do(self, edit: Edit) -> None:
        match edit:
            case Transform():
                edit = self._transform(edit)
            case Relative():
                self._subtract(edit)
            case Join():
                self._join(edit)
            case Rename():
                self._rename(edit)
            case _:
                raise TypeError(f"{type(edit).__name__} is no edit that can be applied")
        self.log.append(edit)

    def _variable(self, path: str) -> Variable:
        return self.variables.get(path) or self.dataset.variable(path)

    def _final(self, path: str) -> Final:
        """Return a field's final values; where it has none, its last rows stand in."""
        variable = self._variable(path)
        if variable.final:
            return variable.final
        last = views.take(variable.rows, self.dataset.last_rows)
        return Final(last, np.zeros(self.dataset.episodes, bool))

    def _twin(self, path: str) -> str | None:
        twin = self.variables.get(f"next_{path}")
        is_twin = twin is not None and twin.rows.shape == self._variable(path).rows.shape
        return f"next_{path}" if is_twin else None

    def _transform(self, edit: Transform) -> Transform:
        """Returns the edit as the log is to have it."""
        path, before = edit.field, self._variable(edit.field)
        sets_size = isinstance(edit, Resize | Crop)
        if sets_size and views.Mapped(edit.apply, before.rows).shape == before.rows.shape:
            # The frames stay encoded, and evaluation still resizes those of another size.
            return edit
        holds_integers = before.rows.dtype.kind in "iu"
        if isinstance(edit, Affine) and paths.root_of(path) == "actions" and holds_integers:
            edit = replace(edit, integers=before.rows.dtype.name)

        meaning = edit.describe(before.rows)
        keeps_rule = meaning.origin.is_derived and isinstance(edit, Affine | Undo | Cast)
        if not keeps_rule:
            meaning = replace(meaning, origin=CHANGED)
        function = self._function_of(edit)
        twin = self._twin(path)
        if twin:
            self.variables[twin] = self.variables[twin].mapped(
                function, replace(meaning, space=None)
            )
        after = before.mapped(function, meaning)
        if before.real is not None and before.real.row_shape:
            after = replace(after, real=self._moved_mask(edit, before.real))
        self.variables[path] = after
        self.changed.add(path)
        return edit

    def _function_of(self, edit: Transform) -> Callable[[Array], Array]:
        if not isinstance(edit, Cast):
            return edit.apply
        where = f"{self.dataset.name}: {edit.field}"
        return partial(cast_checked, dtype=np.dtype(edit.dtype), where=where)

    def _moved_mask(self, edit: Transform, mask: Field) -> Field:
        if type(edit).on_real is Transform.on_real:
            return mask
        self.log.append(Unrecorded(REAL + edit.field, "an edit of the field that it describes"))
        return views.Mapped(edit.on_real, mask)

    def _subtract(self, edit: Relative) -> None:
        before, state = self._variable(edit.field), self._variable(edit.state).rows
        meaning = replace(edit.describe(before.rows, state), origin=CHANGED)
        subtracted = partial(views.Mapped, edit.subtract, description=meaning)
        if edit.state == edit.field:
            state_after, state = before.rows, _previous_rows(self.dataset, before.rows)
        else:
            state_after = self.dataset.with_variables(self.variables).successors(edit.state)
        twin = self._twin(edit.field)
        after = replace(before, rows=subtracted(before.rows, state))
        if before.final:
            of_state = self._final(edit.state)
            values = subtracted(before.final.values, of_state.values)
            after = replace(after, final=Final(values, before.final.known & of_state.known))
        self.variables[edit.field] = after
        self.changed.add(edit.field)
        if twin:
            # Where an episode was cut, only the twin still has the action that came next.
            following = self.dataset.with_variables(self.variables).successors(edit.field)
            cut = _cut_rows(self.dataset)
            known = views.take(subtracted(self.variables[twin].rows, state_after), cut)
            self.variables[twin] = Variable(views.Patched(following, cut, known))

    def _join(self, edit: Join) -> None:
        parts = [self._variable(path) for path in edit.parts]
        meaning = replace(edit.describe(*(part.rows for part in parts)), origin=CHANGED)
        joint = Variable(self._side_by_side(edit, [part.rows for part in parts], meaning))
        if any(part.final for part in parts):
            finals = [self._final(path) for path in edit.parts]
            values = self._side_by_side(edit, [final.values for final in finals], meaning)
            known = np.logical_and.reduce([final.known for final in finals])
            joint = replace(joint, final=Final(values, known))
        if any(part.real is not None for part in parts):
            joint = replace(joint, real=views.Mapped(side_by_side, *map(real_values, parts)))
            self.log.append(Unrecorded(REAL + edit.field, "an edit of the field that it describes"))

        twins = [self._twin(path) for path in edit.parts]
        following = [self.variables[twin].rows for twin in twins if twin]
        for path in (*edit.parts, *filter(None, twins)):
            self.variables.pop(path, None)
        self.variables[edit.field] = joint
        self.changed.add(edit.field)
        if len(following) == len(parts) and paths.root_of(edit.field) == "actions":
            rows = self._side_by_side(edit, following, replace(meaning, space=None))
            self.variables[f"next_{edit.field}"] = Variable(rows)

    def _side_by_side(self, edit: Join, fields: list[Field], meaning: Meaning) -> Field:
        dtype = np.result_type(*edit.dtypes)
        alike = [
            promoted(field, dtype, f"{self.dataset.name}: {path}")
            for path, field in zip(edit.parts, fields, strict=True)
        ]
        return views.Mapped(side_by_side, *alike, description=meaning)

    def _rename(self, edit: Rename) -> None:
        new = dict(zip(edit.old, edit.new, strict=True))
        variables = {}
        for path, variable in self.variables.items():
            name = new.get(path, path)
            if variable.meaning.origin.source in new:
                origin = variable.meaning.origin
                variable = variable.described(origin=origin._replace(source=new[origin.source]))
            if variable.real is not None and new.get(REAL + path, REAL + name) != REAL + name:
                variables[new[REAL + path]] = Variable(variable.real)
                variable = replace(variable, real=None)
            variables[name] = variable
        self.variables = variables
        self.changed = {new.get(path, path) for path in self.changed}


def real_values(variable: Variable) -> Field:
    """Return, for every value of a field, whether it is real and no padding of `mix --pad`."""
    mask = variable.real or views.Constant((len(variable.rows),), True, bool)
    return views.Mapped(partial(_for_each_value, variable.rows.row_shape), mask)


def _for_each_value(row_shape: Shape, mask: Array) -> Array:
    """Turn a flag for each row, or for each of its values, into the latter."""
    return np.broadcast_to(mask.T, (*row_shape[::-1], len(mask))).T


def _previous_rows(dataset: Dataset, field: Field) -> Field:
    """Return the row before each. An episode's first has itself, so that its difference is 0."""
    starts = np.repeat(dataset.first_rows, 2)
    lengths = np.stack([np.ones_like(dataset.lengths), dataset.lengths - 1], axis=1).ravel()
    return views.take(field, views.Runs(starts, lengths))


def _cut_rows(dataset: Dataset) -> Array:
    """Return the last rows of the episodes whose next step a stage cut away."""
    return dataset.last_rows[np.flatnonzero(dataset.columns["end"] == End.CUT)]


def _require_place(dataset: Dataset, path: str, rows: Field) -> None:
    if paths.root_of(path) not in paths.END_MARKS:
        paths.require_field_name(path)
    if rows.shape[:1] != (dataset.steps,):
        raise DataError(
            f"{dataset.name}: the new {path} has the shape {rows.shape}, but there are "
            f"{dataset.steps:,} steps. Give one row for each."
        )
    taken = None if path in dataset else paths.clash([*dataset.fields, path])
    if taken:
        raise DataError(
            f"{dataset.name}: {path} does not fit, as {taken} would be both an array and a group. "
            "Choose another name, or drop what is there."
        )
    if paths.root_of(path) in ("observations", "rewards"):
        refuse_if_absorbed(dataset, f"change its {path}")


def _with_padding_of(mask: Field, variable: Variable, where: str, path: str) -> Variable:
    if variable.is_masked_by(mask):
        return replace(variable, real=mask)
    raise DataError(
        "{where} has padding in some of its columns, and the new values have other columns. Change "
        "each input before {pad}, or take all the values for real with {drop}.",
        where=where,
        pad=Setting("pad", True, stage="mix"),
        drop=Setting("drop", REAL + path, stage="edit"),
    )


def _unrecorded(dataset: Dataset, path: str) -> list[Edit]:
    """A name that was never in use simply stands for one more raw field, which needs no edit."""
    was_used = path in dataset
    for log in dataset.manifest.logs:
        was_used = was_used or any(path in (*edit.inputs, *edit.outputs) for edit in log)
    if path in paths.END_MARKS or not (was_used or path == "rewards"):
        return []
    return [Unrecorded(path, "`derive`, `apply` or a plug-in")]


def _with_next_rows(dataset: Dataset, path: str, twin: str) -> Dataset:
    is_cut = dataset.columns["end"] == End.CUT
    is_lost = is_cut & ~dataset.has_final([path]) & ~dataset["terminals"].take(dataset.last_rows)
    if is_lost.any():
        raise _cannot_follow(dataset, twin, path)
    return dataset.with_variables({twin: Variable(dataset.successors(path))})


def _with_followers(
    before: Dataset, after: Dataset, changed: Collection[str], edits: Sequence[Edit]
) -> Dataset:
    """Derive again each field whose source is among those that have `changed`."""
    for path, variable in list(after.variables.items()):
        origin = variable.meaning.origin
        if origin.source not in changed or origin.source not in after:
            continue
        if path in changed:
            after = after.with_variables({path: variable.described(origin=CHANGED)})
            continue
        divisor = _divisor([edit for edit in edits if edit.field == origin.source])
        rows = _followed(after, path, divisor)
        if rows is variable.rows:
            continue
        after = _with_followers(before, after.with_rows({path: rows}), {path}, ())
        if path == "sample_weights":
            after = with_shares_kept(before, after)
    return after


def _divisor(edits: Sequence[Edit]) -> float | None:
    """Return the positive number that these edits divide a field by, if that is all they do."""
    divisor = 1.0
    for edit in edits:
        step = edit.undone.inverse() if isinstance(edit, Undo) else edit
        if isinstance(step, Cast):
            continue
        if not isinstance(step, Affine) or step.offset.any() or step.clip or step.scale.size > 1:
            return None
        divisor *= step.scale.item()
    return divisor if edits and divisor > 0 else None


def _followed(dataset: Dataset, path: str, divisor: float | None) -> Field:
    """Return a derived field's new rows. Give `divisor` if its source was only divided by that."""
    old, origin = dataset[path], dataset[path].description.origin
    if divisor and origin.rule != derived.TO_GO:
        return old  # Weights come from scores that are scaled to 0-1 in any case.
    if derived.lacks_steps(dataset, origin) or dataset.manifest.is_per_source(path):
        if not divisor or not dataset.manifest.keeps_sums(path):
            raise _cannot_follow(dataset, path, origin.source)
        scaling = Affine(path, "scale", np.zeros(()), np.array(divisor))
        return views.Mapped(scaling.apply, old, description=old.description)
    rows = derived.derived(dataset, origin)
    # Whatever was done to the derived field is done to its new values too.
    for step in dataset.manifest.affines(path):
        rows = views.Mapped(step.apply, rows, description=rows.description)
    return views.cast(rows, old.dtype) if old.dtype.kind == "f" else rows


def _cannot_follow(dataset: Dataset, path: str, source: str) -> DataError:
    return DataError(
        "{name}: {path} was derived from {source}, partly from steps or sources that it can no "
        "longer be worked out from, so it cannot follow this change. Change {source} before you "
        "derive it, or first leave it out with {drop}.",
        name=dataset.name,
        path=path,
        source=source,
        drop=Setting("drop", path, stage="edit"),
    )
