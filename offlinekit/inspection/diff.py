"""`diff`: are these two the same? If not, what differs, where first, and by how much?"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Annotated, Any

from offlinekit import io
from offlinekit.base.messages import DataError, Setting, UsageError, counted, listing
from offlinekit.base.options import Option, checked
from offlinekit.base.types import TEXT, Json, PathLike
from offlinekit.checks.finding import column_name, noted, type_name
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths
from offlinekit.fields.field import Field, disagreement
from offlinekit.fields.meaning import column_count, conflicting_column
from offlinekit.formats import seal
from offlinekit.inspection.info import origin_text
from offlinekit.inspection.inputs import Input, Side, Values, aliases, as_field
from offlinekit.inspection.mismatches import Mismatch, Tally, Tolerance, tallies

_LONGEST_TEXT = 60


@io.takes_reading_options
@checked
def diff(
    first: io.Data,
    second: io.Data,
    *,
    atol: Annotated[float, Option("X", least=0)] = 0.0,
    rtol: Annotated[float, Option("X", least=0)] = 0.0,
    arrays: bool = False,
    format: str | None = None,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    limit: int | None = None,
    on_error: io.OnError = "stop",
    allow_links: Sequence[PathLike] = (),
    **options: Any,
) -> Json:
    """Return what `offlinekit diff --json` prints: `same`, and the `differences`.

    The reading options are for whichever inputs are in a foreign format.

    Args:
        first: A dataset, a path or an id.
        second: Likewise.
        atol: The absolute tolerance.
        rtol: The tolerance relative to the second.
        arrays: Compare the stored arrays, and find no episodes. So it is for a dice export.
        keep: Compare only these.
        drop: Do not compare these.
    """
    options |= {"format": format, "limit": limit}
    options = io.given_reading(on_error=on_error, allow_links=allow_links, **options)
    inputs = [Input(each, options) for each in (first, second)]
    # A ted export has names and shapes of its own, so as it is stored it is only like another.
    is_one_ted = sum(each.is_ted for each in inputs) == 1
    as_stored = arrays or (any(each.is_export for each in inputs) and not is_one_ted)
    a, b = _stored_sides(inputs, options, arrays=arrays) if as_stored else _read_sides(inputs)
    result = _differences(a, b, Tolerance(atol, rtol), keep, drop)
    if result["same"] and not as_stored and all(each.is_foreign_file for each in inputs):
        result["notes"].append(
            "compared as read, with flags completed and next observations merged, so the files "
            "may store them differently. To compare the stored arrays, use "
            + Setting("arrays", True)
            + "."
        )
    return result


def _stored_sides(inputs: list[Input], options: dict[str, Any], *, arrays: bool) -> list[Side]:
    """Take each input as its stored arrays or, if it is no plain file, as its transitions."""
    sides, is_any_read = [], False
    for each in inputs:
        stored = each.stored_arrays() if arrays or each.is_export or not each.is_ours else None
        if each.probe and stored is not None:
            sides.append(Side(each.probe.name, stored))
        else:
            dataset = io.open(each.data, **({} if each.is_ours else options))
            sides.append(Side.of_transitions(dataset))
            is_any_read = True
    unused = [name for name in options if name != "allow_links"]
    if unused and not is_any_read:
        raise UsageError(Setting(unused[0]) + " does not apply to stored arrays.")
    return sides


def _read_sides(inputs: list[Input]) -> list[Side]:
    """Take each input as a dataset. The options go to the foreign ones, or else to both."""
    is_any_foreign = not all(each.is_ours for each in inputs)
    opened, formats = [], []
    for each in inputs:
        options = {} if each.is_ours and is_any_foreign else each.options
        dataset = io.open(each.data, **options)
        opened.append(dataset)
        formats.append(_foreign_format(each, dataset))
    return [Side.of_dataset(dataset, whole=formats[0] == formats[1]) for dataset in opened]


def _foreign_format(given: Input, dataset: Dataset) -> str | None:
    """An export reads back with the sources that it was made from, but may hold less than they."""
    if given.is_ours:
        return None
    is_export = given.probe is not None and seal.record_of(given.probe.path) is not None
    return "export" if is_export else dataset.manifest.sources[0].format


def _differences(
    first: Side, second: Side, tolerance: Tolerance, keep: Sequence[str], drop: Sequence[str]
) -> Json:
    """Return what `diff --json` prints: see docs/checking.md."""
    where = f"{first.name} and {second.name}"
    known = dict.fromkeys(chain(*map(aliases, first.everything | second.everything)))
    for pattern in (*keep, *drop):
        paths.matching(known, pattern, where)  # Refuses one that matches nothing.
    first, second = first.only(keep, drop), second.only(keep, drop)
    a, b = first.everything, second.everything
    shared = a.keys() & b.keys()
    # An extra that only one side has is no difference.
    compared = {*shared, *first.arrays, *second.arrays}
    names = [path for path in a | b if path in compared]
    if not names:
        raise DataError(
            "{where}: there is nothing to compare. Check the files, {keep} and {drop}.",
            where=where,
            keep=Setting("keep"),
            drop=Setting("drop"),
        )

    comparable = [path for path in names if path in shared and _comparable(a[path], b[path])]
    pairs = {path: (as_field(a[path]), as_field(b[path])) for path in comparable}
    results = tallies(pairs, tolerance)
    found = []
    for path in names:
        if path not in shared:
            side, holder = ("a", first) if path in a else ("b", second)
            found.append(_entry(path, f"only-in-{side}", f"only in {holder.name}."))
            continue
        found += _of_form(path, a[path], b[path])
        if path in results and results[path].count:
            found.append(_of_values(path, results[path], first, second))

    notes = []
    for each in (first, second):
        alone = [path for path in each.extras if path not in compared]
        if alone:
            notes.append(f"not compared, being only in {each.name}: {listing(alone)}.")
    return {
        "same": not found,
        "compared": len(names),
        "largest_tolerated": max((tally.tolerated for tally in results.values()), default=0.0),
        "differences": found,
        "notes": notes + _notes_on_pairs(pairs),
    }


def _notes_on_pairs(pairs: Mapping[str, tuple[Field, Field]]) -> list[str]:
    """Say how the two sides hold or describe an array differently. That is no difference."""
    retyped, recoded, redescribed = [], [], []
    for path, (a, b) in pairs.items():
        if a.dtype != b.dtype:
            retyped.append(noted(path, _types(a, b)))
        if a.encoding != b.encoding:
            encodings = f"{a.encoding or 'pixels'} against {b.encoding or 'pixels'}"
            recoded.append(noted(path, encodings))
        conflict = _other_meaning(a, b) if a.row_shape == b.row_shape else None
        if conflict:
            redescribed.append(noted(path, conflict))
    notes = {
        "compared by value, in different types": retyped,
        "compared by their pixels, in different encodings": recoded,
        "compared by value, though described differently": redescribed,
    }
    return [f"{text}: {listing(arrays)}." for text, arrays in notes.items() if arrays]


def _other_meaning(a: Field, b: Field) -> str | None:
    """Return the first thing that two fields of one row shape both state, but differently."""
    conflict = disagreement(a, b)
    if conflict:
        return conflict
    ours, theirs = a.description, b.description
    column = conflicting_column(ours, theirs, column_count(a.row_shape))
    if column is not None:
        forms = f"{ours.form_of(column)} against {theirs.form_of(column)}"
        return f"the form {forms} in column {a.column_label(column)}"
    if ours.origin.is_derived and theirs.origin.is_derived and ours.origin != theirs.origin:
        return f"{origin_text(ours.origin)} against {origin_text(theirs.origin)}"
    return None


def _comparable(a: Values, b: Values) -> bool:
    """Whether their rows can be set side by side: (N,) and (N, 1) can."""
    return _long_sides(a) == _long_sides(b) and _same_sort(a, b)


def _long_sides(values: Values) -> list[int]:
    return [size for size in values.shape[1:] if size != 1]


def _same_sort(a: Values, b: Values) -> bool:
    """Numbers of any type compare with each other, but text only with text and bytes with bytes."""
    return TEXT not in (a.dtype, b.dtype) or type_name(a) == type_name(b)


def _types(a: Values, b: Values) -> str:
    return f"{type_name(a)} against {type_name(b)}"


def _entry(path: str, kind: str, message: str, **details: object) -> Json:
    return {"path": path, "kind": kind, "message": message, **details}


def _of_form(path: str, a: Values, b: Values) -> Iterator[Json]:
    if not _same_sort(a, b):
        yield _entry(path, "type", f"{_types(a, b)}.", a=type_name(a), b=type_name(b))
    if a.shape != b.shape:
        message = f"shape {a.shape} against {b.shape}"
        rows = min(len(as_field(a)), len(as_field(b)))
        if rows and _comparable(a, b):
            message += f"; compared the {counted(rows, 'row')} that both have"
        yield _entry(path, "shape", f"{message}.", a=list(a.shape), b=list(b.shape))


def _of_values(path: str, tally: Tally, first: Side, second: Side) -> Json:
    a, b = first[path], second[path]
    total = min(math.prod(a.shape), math.prod(b.shape))

    def located(mismatch: Mismatch | None) -> Json | None:
        if mismatch is None:
            return None
        index = mismatch.index if a.shape else ()
        place = first.place(path, index) or second.place(path, index)
        if len(a.shape) > 1 and a.shape[1:] == b.shape[1:]:
            name = column_name(a, index) or column_name(b, index)
            if name:
                place |= {"column": name}
        gap = mismatch.gap if math.isfinite(mismatch.gap) else None
        return {"index": list(index), **place, "a": mismatch.a, "b": mismatch.b, "difference": gap}

    start, largest = located(tally.first) or {}, located(tally.largest)
    message = f"{_shown(start['a'])} against {_shown(start['b'])}"
    if start["index"]:
        verb = "differs, at" if tally.count == 1 else "differ, first at"
        message = f"{tally.count:,} of {counted(total, 'value')} {verb} {_at(start)}: {message}"
    if largest and a.dtype != bool:
        message += f". The largest difference is {largest['difference']:.3g}"
        message += f", at {_at(largest)}" if largest != start else ""
    return _entry(
        path, "values", f"{message}.", count=tally.count, total=total, first=start, largest=largest
    )


def _at(located: Json) -> str:
    """Return `[40, 6] (episode 1, step 12, gripper)`."""
    place = [f"{key} {located[key]:,}" for key in ("episode", "step") if key in located]
    if "column" in located:
        place.append(located["column"])
    return noted(str(located["index"]), ", ".join(place))


def _shown(value: object) -> str:
    if not isinstance(value, str) or value in ("nan", "inf", "-inf"):
        return str(value)
    return f'"{value[:_LONGEST_TEXT]}{"..." if len(value) > _LONGEST_TEXT else ""}"'
