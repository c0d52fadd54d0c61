"""`check`: is anything wrong with this data? It adds the faults of files to those of `findings`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any

from offlinekit import io
from offlinekit.base import runner
from offlinekit.base.messages import DataError
from offlinekit.base.options import Option, checked
from offlinekit.base.types import Json, PathLike
from offlinekit.checks import findings_in
from offlinekit.checks import values as numbers
from offlinekit.checks.finding import Code, Finding, verdict
from offlinekit.dataset.dataset import Dataset
from offlinekit.formats import canonical, dice
from offlinekit.formats.format import Probe, ReadOptions
from offlinekit.inspection.check.files import file_findings
from offlinekit.inspection.diff.sides import Side, as_field
from offlinekit.inspection.inputs import Input, is_canonical
from offlinekit.storage.hdf5.tree import Hdf5File


@io.takes_reading_options
@checked
def check(
    dataset: io.Data,
    *,
    strict: bool = False,
    ignore: Annotated[Sequence[Code], Option("CODE")] = (),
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
    source = Input(dataset, options)
    try:
        if source.is_export and (arrays := source.stored_arrays()):
            export = Side("", arrays).only(keep, drop)
            return verdict(_in_export(export), strict=strict, ignore=ignore)
        opened = io.open(dataset, **options)
    except DataError as error:
        if source.probe is None or not source.probe.path.exists():
            raise
        # No verdict is given on a file that was not read, so this cannot be ignored.
        return verdict(_why_unopened(source.probe, error))
    found = _in_files(_canonical_inputs(opened))
    # The other searches rely on what the manifest says.
    if any(finding.field == "manifest" for finding in found):
        return verdict(found)
    return verdict([*found, *findings_in(opened, ignore)], opened, strict=strict, ignore=ignore)


def _in_export(export: Side) -> Iterator[Finding]:
    arrays = {path: as_field(values) for path, values in export.arrays.items()}
    for path, fault in dice.uneven_arrays(arrays):
        yield Finding("broken-format", f"{path} {fault}. Export it again.", path)
    yield from numbers.bad_values_in_export(arrays)


def _in_files(stored: Sequence[Hdf5File]) -> list[Finding]:
    label = "Checking files" if len(stored) > 1 else ""
    return [finding for found in runner.anywhere(file_findings, stored, label) for finding in found]


def _canonical_inputs(dataset: Dataset) -> list[Hdf5File]:
    """Return the canonical files, shards included, from which a dataset reads."""
    hdf5 = {file.path: file for file in dataset.inputs if isinstance(file, Hdf5File)}
    return [file for path, file in hdf5.items() if is_canonical(Probe(path, ReadOptions()))]


def _why_unopened(probe: Probe, error: DataError) -> list[Finding]:
    if not is_canonical(probe):
        return [Finding.of_error("unreadable", error)]
    try:
        # If it opens with no options, then one of those was at fault, and not the file.
        canonical.read(probe)
    except DataError as fault:
        found = [Finding.of_error("broken-format", fault)]
        with suppress(DataError):
            found = _in_files(canonical.files_of(probe)) + found
        return found
    raise error
