"""What differs between two sets of arrays, where first, and by how much."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from offlinekit.core import paths
from offlinekit.core.errors import DataError, counted, listing
from offlinekit.core.fields import ArrayField, Field, dtype_name
from offlinekit.core.types import TEXT, Array, Json
from offlinekit.inspection.diff.sides import Side, aliases
from offlinekit.inspection.diff.values import Mismatch, Tally, Tolerance, tallies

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
    names = [p for p in a | b if (p in a and p in b) or p in first.arrays or p in second.arrays]
    if not names:
        raise DataError(
            f"{where}: there is nothing to compare. Check the files, --keep and --drop."
        )

    shared = [path for path in names if path in a and path in b]
    pairs = {p: (_rows(a[p]), _rows(b[p])) for p in shared if _comparable(a[p], b[p])}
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
    if retyped := [f"{p} ({_types(a[p], b[p])})" for p in pairs if a[p].dtype != b[p].dtype]:
        notes.append(f"compared by value, in different types: {listing(retyped)}.")
    return {
        "same": not found,
        "compared": len(names),
        "largest_tolerated": max((tally.tolerated for tally in results.values()), default=0.0),
        "differences": found,
        "notes": notes,
    }


def _rows(values: Field | Array) -> Field:
    return values if isinstance(values, Field) else ArrayField(np.atleast_1d(values))


def _comparable(a: Field | Array, b: Field | Array) -> bool:
    """Whether their rows can be set side by side: (N,) and (N, 1) can."""
    first, second = ([size for size in each.shape[1:] if size != 1] for each in (a, b))
    return first == second and (a.dtype == TEXT) == (b.dtype == TEXT)


def _types(a: Field | Array, b: Field | Array) -> str:
    return f"{dtype_name(a.dtype)} against {dtype_name(b.dtype)}"


def _entry(path: str, kind: str, message: str, **details: object) -> Json:
    return {"path": path, "kind": kind, "message": message, **details}


def _of_form(path: str, a: Field | Array, b: Field | Array) -> Iterator[Json]:
    if (a.dtype == TEXT) != (b.dtype == TEXT):
        yield _entry(path, "type", f"{_types(a, b)}.", a=dtype_name(a.dtype), b=dtype_name(b.dtype))
    if a.shape != b.shape:
        message = f"shape {a.shape} against {b.shape}"
        if _comparable(a, b) and (rows := min(len(_rows(a)), len(_rows(b)))):
            message += f"; compared the {counted(rows, 'row')} that both have"
        yield _entry(path, "shape", f"{message}.", a=list(a.shape), b=list(b.shape))


def _of_values(path: str, tally: Tally, first: Side, second: Side) -> Json:
    a, b = first.everything[path], second.everything[path]
    total = min(math.prod(a.shape), math.prod(b.shape))

    def located(mismatch: Mismatch | None) -> Json | None:
        if mismatch is None:
            return None
        index = mismatch.index if a.shape else ()
        place = first.place(path, index) or second.place(path, index)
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
    place = ", ".join(f"{key} {located[key]:,}" for key in ("episode", "step") if key in located)
    return f"{located['index']}" + (f" ({place})" if place else "")


def _shown(value: object) -> str:
    if not isinstance(value, str) or value in ("nan", "inf", "-inf"):
        return str(value)
    return f'"{value[:_LONGEST_TEXT]}{"..." if len(value) > _LONGEST_TEXT else ""}"'
