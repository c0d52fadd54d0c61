"""Lower the rate of steps, and keep episodes whole.

Each column is merged by a rule that follows from its `Form`, so that the new steps move a robot as
far as the old ones did.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, Setting, UsageError, log
from offlinekit.base.options import Option
from offlinekit.base.types import Array, FloatArray, IndexArray, Json
from offlinekit.dataset import derived, timing
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.change import assign
from offlinekit.dataset.dataset import Dataset, End, Variable
from offlinekit.dataset.manifest import Source
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.reduce import source_steps
from offlinekit.dataset.weights import with_shares_kept
from offlinekit.edits.columns import Relative
from offlinekit.edits.edit import Unrecorded
from offlinekit.edits.log import Restated
from offlinekit.fields import paths, spaces, views
from offlinekit.fields.columns import some_columns, split_columns
from offlinekit.fields.field import Field, Route
from offlinekit.fields.meaning import CHANGED, Form, Meaning, column_count
from offlinekit.measure.columns import edited_differences
from offlinekit.stages.stage import stage

Rule: TypeAlias = Literal["first", "last", "sum", "mean", "min", "max"]

_OPERATIONS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
# Keeps 3 * (10 / 3) from being rounded down to 9.
_SLACK = 1e-9
_RULE = Setting("rule")
# Row numbers take more memory than narrow rows do, so only this many are worked out at a time.
_ROWS_AT_ONCE = 1 << 16


def _check(given: Mapping[str, Any]) -> None:
    if ("every" in given) == ("fps" in given):
        raise UsageError("Give either " + Setting("every") + " or " + Setting("fps") + ".")
    if given.get("fps", 1) <= 0:
        raise UsageError(Setting("fps") + " must be above 0.")


@stage(check=_check)
def resample(
    dataset: Dataset,
    /,
    *,
    every: Annotated[int | None, Option("K", least=1, most=1 << 31)] = None,
    fps: Annotated[float | None, Option("F")] = None,
    rule: Annotated[Mapping[str, Rule], Option("FIELD=RULE")] = {},
) -> Dataset:
    """Merge each few steps into one, and keep episodes whole.

    A new step has the observation of the first step that it covers, the sum of their rewards, and a
    flag if any of them has it. Its action is the sum of changes, the last of targets, the mean of
    rates, and else the first. An episode's last step may cover fewer.

    Args:
        dataset: A dataset, a path or an id.
        every: Merge this many steps into one.
        fps: Or go down to this many steps per second, from the rate that each source records.
        rule: How to merge a field, group or glob, or some columns, as in actions[0:6]=sum for
            actions that are not known as deltas. A later one wins.

    Examples:
        offlinekit resample droid.hdf5 -o slow.hdf5 --fps 5
        offlinekit resample arm.hdf5 -o out.hdf5 --every 3 --rule 'actions[0:6]=sum'
    """
    refuse_if_absorbed(dataset, "resample it")
    dataset.require_episodes("Resampling")
    sources = dataset.manifest.sources
    ratios = np.full(len(sources), float(every or 1))
    if fps is not None:
        used = np.unique(dataset.columns["source"])
        ratios[used] = [_ratio(sources[number], fps, dataset.name) for number in used]
    of_episodes = ratios[dataset.columns["source"]]
    steps = _NewSteps(dataset, of_episodes)
    result = replace(
        dataset,
        lengths=steps.lengths,
        step_masks={name: _Picked(mask, steps) for name, mask in dataset.step_masks.items()},
        columns=_columns(dataset, steps.lengths, of_episodes),
        manifest=replace(dataset.manifest, sources=tuple(map(_slower, sources, ratios.tolist()))),
    )
    given, merged, rules = _given_rules(dataset, rule), {}, {}
    for path in dataset.variables:
        rebased = _rebased_differences(dataset, path, given.get(path, {}))
        rules[path] = _rules(dataset, path, given.get(path, {}), rebased)
        merged[path] = _merged(dataset, path, rules[path], rebased, steps)
    result = result.with_variables(merged)
    if rules.get("rewards", ["sum"]) != ["sum"]:
        result = _with_other_returns(result)
    result = _with_next_actions(dataset, _derived_again(result, rules), rules)
    return with_shares_kept(dataset, result)


def _ratio(source: Source, fps: float, where: str) -> float:
    """Return how many of a source's steps make one at the rate `fps`."""
    if source.fps is None:
        raise DataError(
            f"{where}: its source {source.name} does not say how many steps it has per second. "
            "Use "
            + Setting("every")
            + ", or first state the rate with "
            + Setting("fps", 30, stage="convert")
            + "."
        )
    if source.fps < fps:
        raise DataError(
            f"{where}: its source {source.name} has {source.fps:g} steps per second, and no steps "
            "are made up. Give " + Setting("fps") + f" {source.fps:g} or less."
        )
    ratio = source.fps / fps
    if abs(ratio - round(ratio)) > _SLACK:
        log.info(
            f"{source.name}: from {source.fps:g} to {fps:g} per second, a new step covers "
            f"{int(ratio)} or {int(ratio) + 1} old ones."
        )
    return ratio


def _steps_of(old_steps: Array, ratios: FloatArray) -> IndexArray:
    """Return how many new steps it takes to cover some old ones."""
    return np.asarray(np.ceil(old_steps / ratios - _SLACK / ratios), np.int64)


class _NewSteps:
    """Which old rows each new step covers. That is worked out when asked, to take no memory."""

    def __init__(self, dataset: Dataset, ratios: FloatArray) -> None:
        self._old, self._ratios = dataset.offsets, ratios
        self.lengths = _steps_of(dataset.lengths, ratios)
        self._new = views.offsets_of(self.lengths)
        # No new step covers more old ones than this.
        self.most = int(np.minimum(np.ceil(ratios - _SLACK), dataset.lengths).max())

    def __len__(self) -> int:
        return int(self._new[-1])

    def starts(self, steps: IndexArray) -> IndexArray:
        """Return each new step's first old row. The step after the last starts at the end."""
        episodes = views.spread(
            np.arange(len(self.lengths)), self._new, steps.clip(max=len(self) - 1)
        )
        skipped = ((steps - self._new[episodes]) * self._ratios[episodes] + _SLACK).astype(np.int64)
        return np.asarray(np.minimum(self._old[episodes] + skipped, self._old[episodes + 1]))


class _Picked(Field):
    """The first old row of each new step, or the last. Frames stay encoded."""

    def __init__(self, base: Field, steps: _NewSteps, *, last: bool = False) -> None:
        self.below, self.steps, self.shift = (base,), steps, int(last)
        self.shape, self.dtype = (len(steps), *base.row_shape), base.dtype
        self.description, self.encoding = base.description, base.encoding

    def read(self, start: int, stop: int) -> Array:
        return self.take(np.arange(start, stop))

    def take(self, rows: IndexArray) -> Array:
        if len(rows) <= _ROWS_AT_ONCE:
            return self.below[0].take(self._old_rows(rows))
        parts = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
        return np.concatenate([self.take(part) for part in parts])

    def route(self, rows: IndexArray) -> list[Route]:
        return [Route(np.arange(len(rows)), self.below[0], self._old_rows(rows))]

    def _old_rows(self, rows: IndexArray) -> IndexArray:
        return self.steps.starts(rows + self.shift) - self.shift


def _slower(source: Source, ratio: float) -> Source:
    limit = source.step_limit and int(_steps_of(np.array(source.step_limit), np.array(ratio)))
    return replace(source, fps=source.fps and round(source.fps / ratio, 9), step_limit=limit)


def _columns(dataset: Dataset, lengths: IndexArray, ratios: FloatArray) -> dict[str, Array]:
    """Count the columns that hold step numbers in the new steps."""
    columns, wholes = dict(dataset.columns), Wholes(dataset)
    # Pieces are laid out again from the gaps between them, so that none overlaps the next.
    gaps = columns["first_step"] - np.roll(columns["first_step"] + dataset.lengths, 1)
    gaps[wholes.first_pieces] = columns["first_step"][wholes.first_pieces]
    ends = np.cumsum(_steps_of(gaps, ratios) + lengths)
    earlier = np.append(0, ends)[wholes.first_pieces][wholes.of_episode]
    columns["first_step"] = ends - earlier - lengths
    if "segments" in columns:
        ends_at_last_step = columns["segments"][:, -1] == dataset.lengths - 1
        last = (lengths - ends_at_last_step)[:, None]
        columns["segments"] = np.minimum(_steps_of(columns["segments"], ratios[:, None]), last)
    return columns


def _given_rules(dataset: Dataset, given: Mapping[str, str]) -> dict[str, dict[int, str]]:
    """Return the user's rules by field and column."""
    rules: dict[str, dict[int, str]] = {}
    for key, rule in given.items():
        pattern, chosen = split_columns(key, dataset.fields)
        for path in paths.matching(dataset.fields, pattern, dataset.name):
            field, where = dataset[path], f"{dataset.name}: {path}"
            is_amount = field.kind in ("float", "integer", "bool")
            if path in paths.FLAGS or (rule in _OPERATIONS and not is_amount):
                if path == pattern:
                    raise DataError(f"{where} cannot be merged by {rule}. Leave out its " + _RULE)
                continue
            columns = list(range(column_count(field.row_shape)))
            if chosen is not None:
                columns = some_columns(field, chosen, _RULE, where)
            rules.setdefault(path, {}).update(dict.fromkeys(columns, rule))
    return rules


def _rebased_differences(dataset: Dataset, path: str, given: Mapping[int, str]) -> list[Relative]:
    """Return the edits that subtracted a state from actions, if neither has changed since.

    Their targets can be had back, so a new step can have its last target less its first state.
    """
    if paths.root_of(path) != "actions":
        return []
    by_source = []
    for edits in dataset.manifest.logs:
        found = []
        for place, edit in enumerate(edits):
            if not isinstance(edit, Relative) or edit.field != path or edit.state == path:
                continue
            later = [each for each in edits[place + 1 :] if not _is_beside(each, edit)]
            is_changed = any(each.concerns(edit.inputs) for each in later)
            has_rule = any(column in given for column in edit.columns)
            if edit.state in dataset and not is_changed and not has_rule:
                found.append(edit)
        by_source.append(found)
    return by_source[0] if all(found == by_source[0] for found in by_source) else []


def _is_beside(other: object, edit: Relative) -> bool:
    """Whether an edit makes differences of other columns of the same field."""
    if not isinstance(other, Relative) or other.field != edit.field:
        return False
    return set(other.columns).isdisjoint(edit.columns)


def _rules(
    dataset: Dataset, path: str, given: Mapping[int, str], rebased: list[Relative]
) -> list[str]:
    """Return the rule of each of a field's columns, or one rule if they all have it."""
    known = dict(given)
    for edit in rebased:
        known |= dict.fromkeys(edit.columns, "last")
    field, usual = dataset[path], _usual_rule(dataset, path)
    is_stated = field.description.forms or field.description.units
    follows_form = is_stated and paths.root_of(path) in ("actions", "infos")
    rules = []
    for column in range(column_count(field.row_shape)):
        if column in known:
            rules.append(known[column])
        elif follows_form:
            rules.append(_rule_of_form(dataset, path, column) or usual)
        else:
            rules.append(usual)
    if "sum" in rules:
        _require_summable(dataset, path, np.array(rules) == "sum")
    return rules[:1] if len(set(rules)) == 1 else rules or [usual]


def _usual_rule(dataset: Dataset, path: str) -> str:
    if path in paths.FLAGS:
        return "max"
    if path == "rewards" or path in derived.sums_to_go(dataset).values():
        return "sum"
    if path == timing.success_path(dataset):
        return "max"
    return "last" if dataset[path].description.timing == "after" else "first"


def _is_per_step(meaning: Meaning, column: int) -> bool:
    return meaning.form_of(column).motion == "per-step" or meaning.unit_of(column).endswith("/step")


def _rule_of_form(dataset: Dataset, path: str, column: int) -> str | None:
    """Return the rule that keeps the motion in a column, if its form asks for one."""
    meaning = dataset[path].description
    form = meaning.form_of(column)
    if not form.is_change and not _is_per_step(meaning, column):
        is_action = paths.root_of(path) == "actions"
        return {"absolute": "last", "per-second": "mean"}.get(form.motion) if is_action else None
    is_edited = column in edited_differences(dataset, path)
    if is_edited and form.motion == "from-state":
        fault = "is a target less a state, and one of the two has changed or gone since"
        raise _needs_rule(dataset, path, column, fault, "Resample before `edit`")
    # An edit subtracts column by column, which a sum undoes exactly. Small turns that a source
    # recorded add up nearly as they compose, but only if they are written as angles.
    if not is_edited and form.rotation in ("quat-xyzw", "quat-wxyz", "6d"):
        fault = f"is part of a turn in the form {form.rotation}, which cannot be summed"
        advice = "First make it axis-angle with " + Setting("rotation", stage="edit")
        raise _needs_rule(dataset, path, column, fault, advice)
    return "sum"


def _needs_rule(dataset: Dataset, path: str, column: int, fault: str, advice: str) -> DataError:
    return DataError(
        "{name}: column {column} of {path} {fault}. {advice}, or say how to merge it with {rule}.",
        name=dataset.name,
        column=dataset[path].column_label(column),
        path=path,
        fault=fault,
        advice=advice,
        rule=_RULE,
    )


def _require_summable(dataset: Dataset, path: str, is_summed: Array) -> None:
    """A scale holds for sums too. A shift or a clip does not."""
    for affine in chain.from_iterable(dataset.manifest.affines_by_source(path)):
        offset, _, low, high = affine.numbers
        is_spoiled = (offset != 0) | np.isfinite(low) | np.isfinite(high)
        if (is_spoiled & is_summed).any():
            raise DataError(
                f"{dataset.name}: {path} has been shifted or clipped, so its sums would be on no "
                "known scale. Resample before `edit` and `normalize`, or use "
                + Setting("rule", {path: "mean"})
            )


def _merged(
    dataset: Dataset,
    path: str,
    rules: list[str],
    rebased: list[Relative],
    steps: _NewSteps,
) -> Variable:
    """Return a field at the new rate."""
    old = dataset.variables[path]
    field, final = old.rows, old.final
    if rules == ["first"]:
        rows: Field = _Picked(field, steps)
    else:
        if paths.is_under(path, "infos") and final:
            # Merge what the steps led to, which leaves out the row of the reset.
            field = views.described(timing.after_step(dataset, path), timing="after")
        if not paths.is_under(path, "observations"):
            final = None
        rows = (
            _Picked(field, steps, last=True) if rules == ["last"] else _Merged(field, steps, rules)
        )
    for edit in rebased:
        state = dataset[edit.state]
        ends = _Picked(state, steps, last=True), _Picked(state, steps)
        rows = views.Mapped(partial(_rebased, edit), rows, *ends, description=rows.description)
    meaning = _with_true_rates(rows.description, np.resize(rules, column_count(rows.row_shape)))
    if "sum" in rules or "mean" in rules:
        meaning = replace(meaning, space=_space(field, rules, steps.most))
    if rebased or "sum" in rules or "mean" in rules:
        meaning = replace(meaning, origin=CHANGED)
    if final:
        final = replace(final, values=views.cast(final.values, rows.dtype))
    real = None if old.real is None else _Picked(old.real, steps)
    return Variable(views.with_description(rows, meaning), final, real)


def _rebased(edit: Relative, differences: Array, old_state: Array, new_state: Array) -> Array:
    return edit.subtract(edit.add(differences, old_state), new_state)


def _with_true_rates(meaning: Meaning, rules: Array) -> Meaning:
    """A change per step that is not summed is no longer one, and is not in a unit per step."""
    if not meaning.forms and not meaning.units:
        return meaning
    forms = [meaning.form_of(column) for column in range(len(rules))]
    units = [meaning.unit_of(column) for column in range(len(rules))]
    lost = [i for i, rule in enumerate(rules) if rule != "sum" and _is_per_step(meaning, i)]
    for column in lost:
        forms[column], units[column] = Form(), ""
    return replace(meaning, forms=tuple(forms), units=tuple(units)) if lost else meaning


def _space(field: Field, rules: list[str], most: int) -> Json | None:
    """Return the space of a field in whose summed columns up to `most` rows are added up."""
    space = field.description.space
    if space is None:
        return None
    low, high = spaces.bounds(space, field.row_shape)
    times = np.where(np.array(rules) == "sum", most, 1).squeeze()
    return spaces.box(np.minimum(low, low * times), np.maximum(high, high * times))


class _Merged(Field):
    """Each row is made of the old rows that its step covers, by a rule for each column."""

    def __init__(self, base: Field, steps: _NewSteps, rules: list[str]) -> None:
        self.below, self.steps, self.rules = (base,), steps, rules
        self.shape, self.dtype = (len(steps), *base.row_shape), base.dtype
        if base.dtype.kind != "f" and ("sum" in rules or "mean" in rules):
            self.dtype = np.dtype(np.float64 if "mean" in rules else np.int64)
        self.description = base.description
        if self.dtype != base.dtype:
            self.description = replace(base.description, kind=None)
        # So many rows are made of about one block of the field.
        self._rows_at_once = max(1, min(base.block_rows // steps.most, _ROWS_AT_ONCE))

    def read(self, start: int, stop: int) -> Array:
        result = self.empty(stop - start)
        for low, high in pairwise([*range(start, stop, self._rows_at_once), stop]):
            edges = self.steps.starts(np.arange(low, high + 1))
            rows = self.below[0].read(int(edges[0]), int(edges[-1]))
            for rule in set(self.rules):
                is_chosen = np.array([each == rule for each in self.rules])
                merged = _merge(rule, rows, edges - edges[0])
                np.copyto(result[low - start : high - start], merged, "unsafe", where=is_chosen)
        return result


def _merge(rule: str, rows: Array, edges: IndexArray) -> Array:
    if rule in ("first", "last"):
        return rows[edges[:-1] if rule == "first" else edges[1:] - 1]
    if rule in ("sum", "mean"):
        rows = rows.astype(np.float64 if rows.dtype.kind == "f" or rule == "mean" else np.int64)
    merged: Array = _OPERATIONS[rule].reduceat(rows, edges[:-1])
    return (merged.T / np.diff(edges)).T if rule == "mean" else merged


def _with_other_returns(dataset: Dataset) -> Dataset:
    """Record that returns are no longer the sources'. Each reward is still on the scale it had."""
    manifest, sources = dataset.manifest, []
    change = Unrecorded("rewards", "`resample`")
    shared = Restated("rewards", tuple(manifest.transforms_of("rewards")))
    for source, own in zip(manifest.sources, manifest.affines_by_source("rewards"), strict=True):
        edits = (*source.edits, change, Restated("rewards", tuple(own)), shared)
        sources.append(replace(source, edits=edits))
    return replace(dataset, manifest=replace(manifest, sources=tuple(sources)))


def _derived_again(dataset: Dataset, rules: Mapping[str, list[str]]) -> Dataset:
    """Put right the fields that `derive` made of the old steps."""
    if "timesteps" in dataset:
        dataset = assign(dataset, "timesteps", Variable(source_steps(dataset)), edits=())
    terms = derived.sums_to_go(dataset)
    still_true, sources = {}, []
    for path, variable in dataset.variables.items():
        origin = variable.meaning.origin
        if path not in terms and not origin.is_derived:
            continue
        source = terms.get(path, origin.source)
        is_summed = rules.get(source, ["sum"]) == ["sum"]
        can_be_derived = origin.is_derived and source in dataset
        if path in terms:
            is_true = is_summed and origin.setting in (None, 1.0)
        else:
            # Weights by return stay in proportion, which must do if their steps are gone.
            is_true = is_summed and (not can_be_derived or derived.lacks_steps(dataset, origin))
        if is_true:
            still_true[path] = variable
        elif can_be_derived:
            sources.append(source)
        else:
            raise DataError(
                f"{dataset.name}: {path} was made of the old steps, and cannot be derived again. "
                "First leave it out with " + Setting("drop", path, stage="edit") + "."
            )
    # A field follows its source when that is assigned, unless its rule is set aside.
    aside = {path: variable.described(origin=CHANGED) for path, variable in still_true.items()}
    result = dataset.with_variables(aside)
    for source in dict.fromkeys(sources):
        result = assign(result, source, result.variables[source], edits=())
    return result.with_variables(still_true)


def _with_next_actions(old: Dataset, new: Dataset, rules: Mapping[str, list[str]]) -> Dataset:
    """Where an episode was cut, only the old `next_actions` has the action that came next."""
    cut = np.flatnonzero((old.columns["end"] == End.CUT) & ~old["terminals"].take(old.last_rows))
    for path in old.paths("actions"):
        twin = derived.twin_of(old, path)
        if twin is None:
            continue
        following = views.described(new.successors(path), space=None)
        if len(cut):
            if rules[path] != ["first"]:
                raise DataError(
                    f"{old.name}: the last of {twin} would be merged from steps that were cut "
                    "away. Resample before `select`, or first use "
                    + Setting("drop", twin, stage="edit")
                    + "."
                )
            lasts = views.take(old[twin], old.last_rows[cut])
            following = views.Patched(following, new.last_rows[cut], lasts)
        new = assign(new, twin, Variable(following), edits=())
    return new
