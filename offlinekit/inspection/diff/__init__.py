"""`diff`: are these two the same? This module decides which arrays are set against which."""

from collections.abc import Sequence
from typing import Annotated, Any

from offlinekit import io
from offlinekit.base.messages import DataError, UsageError
from offlinekit.base.options import Option, checked
from offlinekit.base.spelling import flag_of
from offlinekit.base.types import Json, PathLike
from offlinekit.formats import robomimic, ted
from offlinekit.inspection.diff.differences import differences
from offlinekit.inspection.diff.mismatches import Tolerance
from offlinekit.inspection.diff.sides import Side
from offlinekit.inspection.inputs import Input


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
        arrays: Compare the stored arrays, and find no episodes. So it is for dice and ted exports.
        keep: Compare only these.
        drop: Do not compare these.
    """
    options |= {"format": format, "limit": limit}
    options = io.given_reading(on_error=on_error, allow_links=allow_links, **options)
    inputs = [Input(each, options) for each in (first, second)]
    as_stored = arrays or any(each.is_export for each in inputs)
    a, b = _stored_sides(inputs, options, arrays=arrays) if as_stored else _read_sides(inputs)
    result = differences(a, b, Tolerance(atol, rtol), keep, drop)
    if result["same"] and not as_stored and all(each.is_foreign_file for each in inputs):
        result["notes"].append(
            "compared as read, with flags completed and next observations merged, so the files "
            "may store them differently. To compare the stored arrays, use --arrays."
        )
    return result


def _stored_sides(inputs: list[Input], options: dict[str, Any], *, arrays: bool) -> list[Side]:
    """Take each input as its stored arrays or, if it is no plain file, as its transitions."""
    tensors = [each.probe.name for each in inputs if each.probe and ted.is_export(each.probe)]
    if len(tensors) == 1:
        raise DataError(
            f"{tensors[0]}: a ted export has names and shapes of its own, so it compares only with "
            "another. Export the other input --to ted, and compare the two."
        )
    sides, is_any_read = [], False
    for each in inputs:
        stored = each.stored_arrays() if arrays or each.is_export or not each.is_ours else None
        if each.probe and stored is not None:
            sides.append(Side(each.probe.name, stored))
        else:
            dataset = io.open(each.data, **({} if each.is_ours else options))
            sides.append(Side.of_transitions(dataset))
            is_any_read = True
    if not is_any_read and (unused := sorted(options.keys() - {"allow_links"})):
        raise UsageError(f"{flag_of(unused[0])} does not apply to stored arrays.")
    return sides


def _read_sides(inputs: list[Input]) -> list[Side]:
    """Take each input as a dataset. The options go to the foreign ones, or else to both."""
    is_any_foreign = not all(each.is_ours for each in inputs)
    opened = [
        io.open(each.data, **({} if each.is_ours and is_any_foreign else each.options))
        for each in inputs
    ]
    formats = [
        None if each.is_ours else dataset.manifest.sources[0].format
        for each, dataset in zip(inputs, opened, strict=True)
    ]
    sides = [Side.of_dataset(dataset, whole=formats[0] == formats[1]) for dataset in opened]
    if formats.count("robomimic") == 1:
        export = formats.index("robomimic")
        names = robomimic.paths_read_back(opened[1 - export])
        sides[export] = sides[export].named_like(sides[1 - export], names)
    return sides
