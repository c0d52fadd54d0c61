"""What differs between two sets of arrays, where first, and by how much."""

import math
from collections.abc import Iterator, Mapping, Sequence

from offlinekit.base.messages import DataError, counted, listing
from offlinekit.base.types import TEXT, Json
from offlinekit.checks.finding import column_name, noted, type_name
from offlinekit.fields import paths
from offlinekit.fields.field import Field, disagreement
from offlinekit.inspection.diff.mismatches import Mismatch, Tally, Tolerance, tallies
from offlinekit.inspection.diff.sides import Side, Values, aliases, as_field

_LONGEST_TEXT = 60


def differences(
    first: Side, second: Side, tolerance: Tolerance, keep: Sequence[str], drop: Sequence[str]
) -> Json:
    """Return what `diff --json` prints: see docs/checking.md."""
    where = f"{first.name} and {second.name}"
    known = [name for side in (first, second) for path in side.everything for name in aliases(path)]
    for pattern in (*keep, *drop):
        paths.matching(dict.fromkeys(known), pattern, where)
    first, second = first.only(keep, drop), second.only(keep, drop)
    a, b = first.everything, second.everything
    shared = a.keys() & b.keys()
    # An extra that only one side has is no difference.
    names = [p for p in a | b if p in shared or p in first.arrays or p in second.arrays]
    if not names:
        raise DataError(
            f"{where}: there is nothing to compare. Check the files, --keep and --drop."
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

    notes = [
        f"not compared, being only in {side.name}: {listing(alone)}."
        for side in (first, second)
        if (alone := [path for path in side.extras if path not in names])
    ]
    notes += _notes_on_pairs(pairs)
    return {
        "same": not found,
        "compared": len(names),
        "largest_tolerated": max((tally.tolerated for tally in results.values()), default=0.0),
        "differences": found,
        "notes": notes,
    }


def _notes_on_pairs(pairs: Mapping[str, tuple[Field, Field]]) -> list[str]:
    """Say how the two sides hold or describe an array differently. That is no difference."""
    retyped, recoded, redescribed = [], [], []
    for path, (a, b) in pairs.items():
        if a.dtype != b.dtype:
            retyped.append(noted(path, _types(a, b)))
        if a.encoding != b.encoding:
            recoded.append(
                noted(path, f"{a.encoding or 'pixels'} against {b.encoding or 'pixels'}")
            )
        if a.row_shape == b.row_shape and (conflict := disagreement(a, b)):
            redescribed.append(noted(path, conflict))
    notes = {
        "compared by value, in different types": retyped,
        "compared by their pixels, in different encodings": recoded,
        "compared by value, though described differently": redescribed,
    }
    return [f"{text}: {listing(arrays)}." for text, arrays in notes.items() if arrays]


def _comparable(a: Values, b: Values) -> bool:
    """Whether their rows can be set side by side: (N,) and (N, 1) can."""
    first, second = ([size for size in each.shape[1:] if size != 1] for each in (a, b))
    return first == second and _same_sort(a, b)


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
        if _comparable(a, b) and (rows := min(len(as_field(a)), len(as_field(b)))):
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
        if (
            len(a.shape) > 1
            and a.shape[1:] == b.shape[1:]
            and (name := column_name(a, index) or column_name(b, index))
        ):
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
