"""Ways to know that data is right: `check`, `diff` and `report`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

from offlinekit import io
from offlinekit.core import paths
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, require_choice
from offlinekit.core.feedback import log
from offlinekit.core.parameters import Option, checked
from offlinekit.core.types import Json, PathLike
from offlinekit.formats import canonical, robomimic
from offlinekit.formats.flat.aliases import DICE_MARK
from offlinekit.formats.options import ReadOptions
from offlinekit.formats.probe import Probe
from offlinekit.formats.ted.reader import is_ted
from offlinekit.inspection.check import findings_of
from offlinekit.inspection.check.exports import export_findings
from offlinekit.inspection.check.files import file_findings
from offlinekit.inspection.check.findings import CODES, Finding, verdict
from offlinekit.inspection.diff import differences
from offlinekit.inspection.diff.sides import Side
from offlinekit.inspection.diff.stored import is_export, stored_arrays
from offlinekit.inspection.diff.values import Tolerance
from offlinekit.inspection.report import page
from offlinekit.storage import runner
from offlinekit.storage.atomic import atomic_file
from offlinekit.storage.files import reading
from offlinekit.storage.hdf5.tree import Hdf5File


@io.takes_reading_options
@checked
def check(
    dataset: io.Data,
    *,
    strict: bool = False,
    ignore: Annotated[Sequence[str], Option("CODE")] = (),
    format: str | None = None,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    limit: int | None = None,
    on_error: io.OnError = "stop",
    allow_links: Sequence[PathLike] = (),
    **options: Any,
) -> Json:
    """Return what `offlinekit check --json` prints: `ok`, the counts, and the `findings`.

    A file that is too damaged to open gives a finding, not an exception. `ok` is false on an error.

    Args:
        dataset: A dataset, a path or an id.
        strict: Fail on warnings too.
        ignore: Leave out findings with this code.
    """
    options |= {"format": format, "keep": keep, "drop": drop, "limit": limit}
    options = io.given_reading(on_error=on_error, allow_links=allow_links, **options)
    ignored = list(ignore)
    for code in ignored:
        require_choice("--ignore", code, CODES)
    source = _Input(dataset, options)
    try:
        if source.is_export and (side := source.stored()):
            side = side.only(keep, drop)
            return verdict(export_findings(side.arrays), strict=strict, ignore=ignored)
        opened = io.open(dataset, **options)
    except DataError as error:
        if isinstance(dataset, Dataset) or not os.path.exists(dataset):
            raise
        # No verdict is given on a file that was not read, so this cannot be ignored.
        return verdict(_why_unopened(_probe(dataset, options), error))
    found = _of_files(_canonical_inputs(opened))
    # The other searches rely on what the manifest says.
    if any(finding.field == "manifest" for finding in found):
        return verdict(found)
    return verdict(found + findings_of(opened, ignored), strict=strict, ignore=ignored)


def _probe(path: PathLike, options: dict[str, Any]) -> Probe:
    return Probe(path, ReadOptions(allow_links=options.get("allow_links", ())))


def _is_canonical(probe: Probe) -> bool:
    with suppress(DataError, OSError):
        return canonical.detect(probe)
    return False


def _why_unopened(probe: Probe, error: DataError) -> list[Finding]:
    if not _is_canonical(probe):
        return [Finding.of_error("unreadable", error)]
    try:
        # If it opens with no options, then one of those was at fault, and not the file.
        canonical.read(probe)
    except DataError as fault:
        found = [Finding.of_error("broken-format", fault)]
        with suppress(DataError):
            found = _of_files(canonical.files_of(probe)) + found
        return found
    raise error


def _canonical_inputs(dataset: Dataset) -> list[Hdf5File]:
    """Return the canonical files, shards included, from which a dataset reads."""
    hdf5 = {file.path: file for file in dataset.inputs if isinstance(file, Hdf5File)}
    return [file for path, file in hdf5.items() if _is_canonical(_probe(path, {}))]


def _of_files(stored: Sequence[Hdf5File]) -> list[Finding]:
    label = "Checking files" if len(stored) > 1 else ""
    return [finding for found in runner.anywhere(file_findings, stored, label) for finding in found]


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
    tolerance = Tolerance(atol, rtol)
    inputs = [_Input(each, options) for each in (first, second)]
    as_stored = arrays or any(each.is_export for each in inputs)
    a, b = _stored_sides(inputs, options, arrays=arrays) if as_stored else _read_sides(inputs)
    result = differences(a, b, tolerance, keep, drop)
    if result["same"] and not as_stored and all(each.is_foreign_file for each in inputs):
        result["notes"].append(
            "compared as read, with flags completed and next observations merged, so the files "
            "may store them differently. To compare the stored arrays, use --arrays."
        )
    return result


def _stored_sides(inputs: list["_Input"], options: dict[str, Any], *, arrays: bool) -> list[Side]:
    ted = [each.probe.name for each in inputs if each.probe and is_ted(each.probe.path)]
    if len(ted) == 1:
        raise DataError(
            f"{ted[0]}: a ted export has names and shapes of its own, so it compares only with "
            "another. Export the other input --to ted, and compare the two."
        )
    stored = [each.stored() if arrays or not each.is_ours else None for each in inputs]
    if all(stored) and (unused := sorted(options.keys() - {"allow_links"})):
        raise UsageError(f"The reading option {unused[0]} does not apply to stored arrays.")
    return [
        side or Side.of_transitions(each.open()) for side, each in zip(stored, inputs, strict=True)
    ]


def _read_sides(inputs: list["_Input"]) -> list[Side]:
    # Where neither is foreign, opening them with the options refuses those.
    opened = [each.open(always=all(each.is_ours for each in inputs)) for each in inputs]
    formats = [
        None if each.is_ours else dataset.manifest.sources[0].format
        for each, dataset in zip(inputs, opened, strict=True)
    ]
    sides = [Side.of_dataset(dataset, whole=formats[0] == formats[1]) for dataset in opened]
    if formats.count("robomimic") == 1:
        export = formats.index("robomimic")
        names = _read_back_from_robomimic(opened[1 - export])
        sides[export] = sides[export].named_like(sides[1 - export], names)
    return sides


def _read_back_from_robomimic(dataset: Dataset) -> dict[str, str]:
    """Return the path under which each observation and action comes back from an export."""
    return {
        path: f"{'observations' if paths.is_under(path, 'observations') else 'infos'}/{key}"
        for path, key in robomimic.exported_keys(dataset).items()
    }


class _Input:
    """An input that may be taken as a dataset, or as the arrays it stores."""

    def __init__(self, data: io.Data, options: dict[str, Any]) -> None:
        self.data, self.options = data, options
        self.probe = None if isinstance(data, Dataset) else _probe(data, options)
        self.is_ours = self.probe is None or _is_canonical(self.probe)

    @property
    def is_export(self) -> bool:
        """Whether it is a dice or ted export, and no option says to read it as a dataset."""
        if self.probe is None or self.options.get("format"):
            return False
        with reading(self.probe.name):
            return is_export(self.probe.path, self.probe.hdf5, DICE_MARK)

    @property
    def is_foreign_file(self) -> bool:
        return self.probe is not None and not self.is_ours and self.probe.path.is_file()

    def stored(self) -> Side | None:
        if self.probe is None or (found := stored_arrays(self.probe.name, self.probe.hdf5)) is None:
            return None
        return Side(self.probe.name, found)

    def open(self, *, always: bool = False) -> Dataset:
        return io.open(self.data, **(self.options if always or not self.is_ours else {}))


@io.takes_reading_options
def report(
    dataset: io.Data | Sequence[io.Data],
    output: PathLike,
    *,
    format: str | None = None,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    limit: int | None = None,
    on_error: io.OnError = "stop",
    allow_links: Sequence[PathLike] = (),
    **options: Any,
) -> None:
    """Write one self-contained web page that shows a dataset.

    Args:
        dataset: A dataset, a path or an id. Several are shown as one mixture or, if they cannot be
            joined, one after another.
        output: Where to write.
    """
    options |= {"format": format, "keep": keep, "drop": drop, "limit": limit}
    options = io.given_reading(on_error=on_error, allow_links=allow_links, **options)
    parts = [io.open(each, **options) for each in io.as_list(dataset)]
    with atomic_file(output, [source for part in parts for source in part.inputs]) as path:
        parts = [replace(part, name=_without_folders(part.name)) for part in parts]
        try:
            parts = [io.open(parts)]
        except DataError as error:
            log.info(f"The inputs are shown apart, as they cannot be joined: {error.message}")
        checked = [(part, check(part)) for part in parts]
        for finding in (each for _, result in checked for each in result["findings"]):
            if finding["field"] == "manifest":
                raise DataError(finding["message"])
        path.write_bytes(page(checked).encode())


def _without_folders(name: str) -> str:
    """A page gets passed around, so like a manifest it keeps only a path's last part."""
    return os.path.basename(os.path.abspath(name)) if os.path.exists(name) else name
