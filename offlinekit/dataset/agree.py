"""Whether datasets may be joined: their fields, meanings, scales and rates must agree."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offlinekit.base.messages import DataError, Message, Setting, listing, log, warn
from offlinekit.dataset import derived
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.affine import Affine, PerSource, from_normalization
from offlinekit.edits.edit import Edit, Transform
from offlinekit.edits.log import Restated
from offlinekit.fields import paths
from offlinekit.fields.dtypes import common_dtype
from offlinekit.fields.field import Field, disagreement, dtype_name
from offlinekit.fields.meaning import RECORDED, column_count, conflicting_column

# What is trained on. Any other field that the inputs disagree on is left out.
TRAINED_ON = ("observations", "actions", "rewards")
# Clocks that are meant to run alike are stated or measured a little apart, as 29.97 and 30 are.
_RATE_TOLERANCE = 0.01


class Advice(NamedTuple):
    """How a refusal names the ways out, in the options of whoever is joining."""

    per_source: str
    pad: str
    # Given the fields that only some parts have, returns how to leave them out.
    drop: Callable[[list[str]], str]
    stats: str


OF_MIX = Advice(
    per_source=Setting("per_source", True, stage="mix"),
    pad=Setting("pad", True, stage="mix"),
    drop=lambda fields: Setting("drop", fields[:4], stage="mix"),
    stats=Setting("stats"),
)


def made_to_agree(
    parts: Sequence[Dataset], *, per_source: bool, advice: Advice = OF_MIX
) -> list[Dataset]:
    """Return the parts with the same fields and standing transforms, or refuse.

    Args:
        per_source: Let each keep its own scales, rate and forms.
    """
    names = [part.name for part in parts]
    if len(set(names)) < len(names):  # A refusal must tell them apart.
        parts = [replace(p, name=f"{p.name} (input {n})") for n, p in enumerate(parts, 1)]
    _require_same_style(parts)
    _require_same_masks(parts)
    shared = _shared_fields(parts, advice)
    parts = [part.with_fields(shared) for part in parts]
    if not per_source:
        _require_same_rate(parts, advice)
    restated: list[Edit] = []
    for path in shared:
        distinct = _with_distinct_meanings(parts, path)
        _require_same_discount(distinct, path)
        if not per_source:
            _require_same_forms(distinct, path, advice)
        chains = [part.manifest.transforms_of(path) for part in parts]
        if any(chain != chains[0] for chain in chains):
            restated.append(Restated(path, _common_transforms(parts, path, per_source, advice)))
    return [
        replace(part, name=name, manifest=part.manifest.with_edits(*restated))
        for part, name in zip(parts, names, strict=True)
    ]


def _shared_fields(parts: Sequence[Dataset], advice: Advice) -> list[str]:
    """Return the fields that all the parts have, and have alike."""
    shared = []
    left_out: dict[str, list[str]] = {}
    for path in dict.fromkeys(path for part in parts for path in part.variables):
        is_needed = paths.root_of(path) in TRAINED_ON
        lacking = next((part for part in parts if path not in part), None)
        if lacking is not None:
            if is_needed:
                raise _lacks(parts, lacking, paths.root_of(path), advice)
            if path == "sample_weights":
                raise DataError(
                    "{name} has no sample_weights, which other inputs have. Leave them out with "
                    "{drop}, and run `derive` on the mixture.",
                    name=lacking.name,
                    drop=Setting("drop", path, stage="mix"),
                )
            left_out.setdefault(f"missing from {lacking.name}", []).append(path)
            continue
        difference = _difference(parts, path)
        if difference is None:
            shared.append(path)
        elif is_needed:
            raise DataError(f"{path} {difference}. " + _how_to_make_alike(parts, path, advice))
        else:
            left_out.setdefault(f"it {difference}", []).append(path)
    for reason, names in left_out.items():
        warn("join-leaves-out-extras", f"Left out {listing(names)}: {reason}.")
    return shared


def _lacks(parts: Sequence[Dataset], lacking: Dataset, root: str, advice: Advice) -> DataError:
    everything = dict.fromkeys(path for part in parts for path in part.paths(root))
    absent = [path for path in everything if path not in lacking]
    owner = next(part for part in parts if absent[0] in part)
    partial = [path for path in everything if not all(path in part for part in parts)]
    if len(partial) == len(everything) and all(part.paths(root) for part in parts):
        return DataError(
            f"{owner.name} has {listing(owner.paths(root))} but {lacking.name} has "
            f"{listing(lacking.paths(root))}. Make their {root} alike with `edit` first."
        )
    return DataError(
        "{owner} has {absent}, but {lacking} does not. Fill in zeros with {pad}, leave it out with "
        "{drop}, or give fields that are the same thing one name with {rename}.",
        owner=owner.name,
        absent=listing(path for path in absent if path in owner),
        lacking=lacking.name,
        pad=advice.pad,
        drop=advice.drop(partial),
        rename=Setting("rename", stage="edit"),
    )


def _how_to_make_alike(parts: Sequence[Dataset], path: str, advice: Advice) -> str:
    fields = [part[path] for part in parts]
    are_vectors = all(len(field.row_shape) <= 1 and field.is_numeric for field in fields)
    if are_vectors and len({field.row_shape for field in fields}) > 1:
        return Message(
            "Make them alike with `edit` first, or widen the narrower with {pad}.",
            pad=advice.pad,
        )
    return "Make them alike with `edit` first."


def _with_distinct_meanings(parts: Sequence[Dataset], path: str) -> list[Dataset]:
    """Return the first part to have each meaning of a field."""
    distinct: list[Dataset] = []
    for part in parts:
        if all(other[path].description != part[path].description for other in distinct):
            distinct.append(part)
    return distinct


def _pairs(parts: Sequence[Dataset]) -> list[tuple[Dataset, Dataset]]:
    """A part that states nothing agrees with all, so each has to meet every other one."""
    return [(first, second) for place, second in enumerate(parts) for first in parts[:place]]


def _difference(parts: Sequence[Dataset], path: str) -> str | None:
    """Return why a field of these parts cannot be joined, in words that follow its name."""
    first = parts[0]
    for other in parts[1:]:
        if not _can_join(first[path], other[path]):
            return (
                f"is {_describe(first[path])} in {first.name} but "
                f"{_describe(other[path])} in {other.name}"
            )
    for one, other in _pairs(_with_distinct_meanings(parts, path)):
        conflict = disagreement(one[path], other[path])
        if conflict:
            return f"is described differently in {one.name} and {other.name}: {conflict}"
    return None


def _can_join(first: Field, second: Field) -> bool:
    # Pixels of different types are in different units, so promoting them would mislead.
    if "image" in (first.kind, second.kind) and first.dtype != second.dtype:
        return False
    same_shape = first.row_shape == second.row_shape
    return same_shape and common_dtype([first.dtype, second.dtype]) is not None


def _describe(field: Field) -> str:
    return f"{dtype_name(field.dtype)} of shape {field.row_shape}"


def _require_same_forms(parts: Sequence[Dataset], path: str, advice: Advice) -> None:
    for one, other in _pairs(parts):
        ours, theirs = one[path], other[path]
        count = column_count(ours.row_shape)
        column = conflicting_column(ours.description, theirs.description, count)
        if column is None:
            column = _lone_change(one, other, path)
        if column is None:
            column = _lone_change(other, one, path)
        if column is None:
            continue
        forms = [str(each.description.form_of(column)) or "not stated" for each in (ours, theirs)]
        raise DataError(
            "Column {column} of {path} has the form {forms[0]!r} in {one} but {forms[1]!r} in "
            "{other}. Give them one form with {delta} or {rotation}. If they have one already, "
            "state it with {form}. For robots that are meant to differ, use {per_source}.",
            column=ours.column_label(column),
            path=path,
            forms=forms,
            one=one.name,
            other=other.name,
            delta=Setting("delta", stage="edit"),
            rotation=Setting("rotation", stage="edit"),
            form=Setting("form", stage="edit"),
            per_source=advice.per_source,
        )


def _lone_change(edited: Dataset, other: Dataset, path: str) -> int | None:
    """Return a column that an edit made a difference of in one part, and maybe not the other."""
    meaning, others = edited[path].description, other.variables[path]
    if meaning.origin == RECORDED or meaning.forms is None:
        return None
    if not any(edit.type == "relative" for edits in edited.manifest.logs for edit in edits):
        return None
    for column, form in enumerate(meaning.forms):
        is_lone = form.is_change and not others.meaning.form_of(column).motion
        if is_lone and not _is_only_padding(other, path, column):
            return column
    return None


def _is_only_padding(part: Dataset, path: str, column: int) -> bool:
    real = part.variables[path].real
    if real is None:
        return False
    # Padding is the same throughout an episode.
    flags = real.take(part.first_rows)
    return not (flags[..., column] if real.row_shape else flags).any()


def _require_same_discount(parts: Sequence[Dataset], path: str) -> None:
    names = {}
    for part in parts:
        origin = part[path].description.origin
        if origin.rule == derived.TO_GO:
            names[origin.setting] = part.name
    if len(names) > 1:
        found = [f"{discount:g} in {name}" for discount, name in names.items()]
        raise DataError(
            "{path} has the discount {found[0]} but {found[1]}. Derive it again in one of them, "
            "with the other's {discount}.",
            path=path,
            found=found,
            discount=Setting("discount"),
        )


def _require_same_rate(parts: Sequence[Dataset], advice: Advice) -> None:
    """A part that is a mixture of several rates was made so on purpose, and agrees with any."""
    names: dict[float, str] = {}
    for part in parts:
        used = np.flatnonzero(np.bincount(part.columns["source"]))
        rates = {part.manifest.sources[number].fps for number in used}
        stated = [rate for rate in rates if rate]
        if stated and math.isclose(min(stated), max(stated), rel_tol=_RATE_TOLERANCE):
            names.setdefault(min(stated), part.name)
    if names and not math.isclose(min(names), max(names), rel_tol=_RATE_TOLERANCE):
        slow, fast = min(names), max(names)
        raise DataError(
            "{fast_name} has {fast:g} steps per second, but {slow_name} has {slow:g}. Bring the "
            "faster down with {resample}. For robots that are meant to differ, use {per_source}.",
            fast_name=names[fast],
            fast=fast,
            slow_name=names[slow],
            slow=slow,
            resample=Setting("fps", int(slow) if slow == int(slow) else slow, stage="resample"),
            per_source=advice.per_source,
        )


def _require_same_masks(parts: Sequence[Dataset]) -> None:
    """A mask that an input lacks would leave all of that input out, wherever the mask is used."""
    masks = [{**part.episode_masks, **part.step_masks} for part in parts]
    names = dict.fromkeys(name for each in masks for name in each)
    for part, own in zip(parts, masks, strict=True):
        lacking = [name for name in names if name not in own]
        if lacking:
            raise DataError(
                "{name} lacks the masks {lacking}, which other inputs have, so none of it would be "
                "in them. Make them in it too, with `mask`, or leave them out with {drop}.",
                name=part.name,
                lacking=listing(lacking),
                drop=Setting("drop", [f"masks/{name}" for name in lacking[:4]], stage="mix"),
            )


def _require_same_style(parts: Sequence[Dataset]) -> None:
    first, *styles = (part.manifest.absorbing_style or "none" for part in parts)
    for part, style in zip(parts[1:], styles, strict=True):
        if style != first:
            raise DataError(
                f"The absorbing style of observations is {first} in {parts[0].name} but {style} "
                f"in {part.name}. Mix first, and absorb the mixture."
            )


def _common_transforms(
    parts: Sequence[Dataset], path: str, per_source: bool, advice: Advice
) -> tuple[Transform, ...]:
    """Return the transforms of a mixture's field, where those of its parts differ.

    Edits that came before any normalization are what made the parts alike, and are not among them.
    """
    first = parts[0]
    common = from_normalization(first.manifest.transforms_of(path))
    for part in parts[1:]:
        if from_normalization(part.manifest.transforms_of(path)) == common:
            if not per_source:
                _require_same_scale(first, part, path, advice)
        elif per_source:
            log.info(f"Each source keeps its own normalization of {path}.")
            return (PerSource(path),)
        else:
            raise DataError(
                "{path} is normalized differently in {first} and {other}. Mix first and normalize "
                "the mixture, give both the same {stats}, or let each keep its own with "
                "{per_source}.",
                path=path,
                first=first.name,
                other=part.name,
                stats=advice.stats,
                per_source=advice.per_source,
            )
    return tuple(common)


def _require_same_scale(one: Dataset, other: Dataset, path: str, advice: Advice) -> None:
    """A scale in one part alone may have brought it to the other's unit, or taken it away."""
    ours, theirs = _scalings(one, path), _scalings(other, path)
    if ours == theirs:
        return
    for step in (*ours, *theirs):
        # Absorbing may have added a column since.
        shape = np.broadcast_shapes(step.offset.shape, step.scale.shape) or one[path].row_shape
        for column in np.flatnonzero(step.moved_columns(shape)).tolist():
            if not all(part[path].description.unit_of(column) for part in (one, other)):
                raise DataError(
                    "{path} was scaled or shifted differently in {one} and {other}. Do the same "
                    "to both. If that brought them to one unit, state it in both with {units}. For "
                    "scales that are meant to differ, use {per_source}.",
                    path=path,
                    one=one.name,
                    other=other.name,
                    units=Setting("units", {path: "UNIT"}, stage="edit"),
                    per_source=advice.per_source,
                )


def _scalings(part: Dataset, path: str) -> list[Affine]:
    """Return the scales and shifts that came before any normalization."""
    steps = part.manifest.affines(path)
    edits = steps[: len(steps) - len(from_normalization(steps))]
    return [step for step in edits if step.method == "scale"]
