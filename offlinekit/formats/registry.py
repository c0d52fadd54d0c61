"""The formats, by name: each module here that has a `FORMAT`, and those of plug-ins."""

import inspect
import os
import pkgutil
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, UsageError, counted, listing, log
from offlinekit.base.options import (
    RESERVED_OPTIONS,
    Arguments,
    Option,
    Parameter,
    Parameters,
    parameters_of,
)
from offlinekit.base.plugins import load_plugins
from offlinekit.base.types import Json, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.take import take_episodes
from offlinekit.formats.format import Format, InapplicableOptionError, Probe, ReadOptions
from offlinekit.storage import outputs as atomic
from offlinekit.storage.inputs import reading
from offlinekit.storage.remote import is_address, open_remote

# What several formats share. These are no formats, and are not imported until one needs them.
_SHARED = ("assemble", "export")
_WITH_MANIFEST = ("offlinekit", "dice")
_MOST_LISTED, _MOST_ALIKE = 50, 5
_ENDINGS_OF_PARTS = (".npz", ".npy", ".pkl", ".pt", ".hdf5", ".h5", ".csv", ".parquet")


@cache
def formats() -> dict[str, Format]:
    """Return every format, in the order in which they are asked whether a file is theirs."""
    names = (module.name for module in pkgutil.iter_modules([os.path.dirname(__file__)]))
    modules = [import_module(f"offlinekit.formats.{name}") for name in names if name not in _SHARED]
    members = (member for module in modules for member in vars(module).values())
    found = {member.name: member for member in members if isinstance(member, Format)}
    found |= load_plugins("offlinekit.formats", found, partial(_plug_in, [*found.values()]))
    return dict(sorted(found.items(), key=lambda item: item[1].tried))


def _plug_in(built_in: list[Format], name: str, format: Any) -> Format:
    if not isinstance(format, Format):
        raise TypeError("it is not an offlinekit.extend.Format")
    if format.name != name:
        raise ValueError(f"its entry point must have the format's name, {format.name}")
    # Every command takes the reading options, so a fault in one would stop them all.
    others = _options_of(owner for each in built_in for owner in _declarers(each))
    for option, parameter in _options_of(_declarers(format)).items():
        is_unlike = option in others and others[option].annotation != parameter.annotation
        if option in RESERVED_OPTIONS or option == "to" or is_unlike:
            raise TypeError(f"its option {option} means something else already")
        if parameter.default is inspect.Parameter.empty:
            raise TypeError(f"its option {option} has no default")
    return replace(format, detect=format.detect and _Guarded(name, format.detect))


def _declarers(format: Format) -> list[Callable[..., Any] | None]:
    return [format.options, format.read, format.open_id, format.write]


class _Guarded:
    """A plug-in's `detect` sees every input, and must not stop the reading of others' formats."""

    def __init__(self, name: str, detect: Callable[[Probe[Any]], bool]) -> None:
        self.name, self.detect = name, detect

    def __call__(self, probe: Probe[Any]) -> bool:
        try:
            return self.detect(probe)
        except Exception as error:
            log.warning(
                f"{probe.name}: the plug-in {self.name} cannot tell whether this is its format "
                f"({type(error).__name__}: {error}), so it is passed over."
            )
            return False


def readable() -> list[str]:
    return [name for name, format in formats().items() if format.read]


def writable() -> list[str]:
    return [name for name, format in formats().items() if format.write]


def _options_of(owners: Iterable[Callable[..., Any] | None]) -> dict[str, Parameter]:
    """Where several declare an option, the first that explains it is taken."""
    found: dict[str, Parameter] = {}
    for owner in filter(None, owners):
        for name, parameter in parameters_of(owner).items():
            if name not in found or not found[name].help:
                found[name] = parameter
    return found


@cache
def reading_parameters() -> Parameters:
    """Return the options that all formats have, and then each format's own."""
    owners = (owner for f in formats().values() for owner in (f.options, f.read, f.open_id))
    found = _options_of([ReadOptions, *owners])
    return Parameters("open", [*(found | {"format": found["format"].among(readable())}).values()])


@cache
def export_parameters() -> Parameters:
    """Return `to`, and then the options of every format's writer."""
    to = Parameter("to", str, inspect.Parameter.empty, "The format to write.", Option())
    found = _options_of(format.write for format in formats().values())
    return Parameters("export", [to.among(writable()), *found.values()])


def read(source: PathLike, arguments: Arguments) -> Dataset:
    """Open a path, a URL or a dataset id. `arguments` are bound by `reading_parameters`."""
    name = os.fspath(source)
    with reading(name), atomic.at_once():
        if os.path.exists(name) or is_address(name):
            probe = _downloaded(name, arguments) if is_address(name) else Probe(name, ReadOptions())
            format = _format_of(probe, arguments)
            arguments = applicable(arguments, format, probe.name)
            dataset = format.read(probe, **_own(format.read, arguments))  # type: ignore[misc]
        else:
            dataset, arguments = _read_id(name, arguments)
    return converted(dataset, arguments)


def _downloaded(address: str, arguments: Arguments) -> Probe:
    """Fetch what the first format to recognise a remote folder needs of it, or else all."""
    remote = open_remote(address)
    needed: Iterable[str] | None = None
    for format in formats().values():
        if (
            needed is None
            and format.files_needed
            and arguments.values["format"] in (None, format.name)
        ):
            needed = format.files_needed(remote, options_for(format, arguments))
    path = remote.fetch(remote.names if needed is None else needed)
    return Probe(path, ReadOptions(), remote.where, remote.base_name)


def read_memory(read: Callable[[Any], Dataset], arguments: Arguments) -> Dataset:
    """Call a reader of what Python hands in, with the options that a file of arrays gets."""
    format = formats()["arrays"]
    arguments = applicable(arguments, format, "arrays")
    return converted(read(options_for(format, arguments)), arguments)


def converted(dataset: Dataset, arguments: Arguments) -> Dataset:
    """Finish what a reader gave. Reading a foreign format counts as `convert` in the history."""
    stamp = " ".join(each.stamp for each in dataset.inputs) if dataset.inputs else None
    sources = tuple(replace(each, stamp=stamp) for each in dataset.manifest.sources)
    dataset = replace(dataset, manifest=replace(dataset.manifest, sources=sources))
    if dataset.manifest.history:
        return _limited(dataset, arguments) if _is_narrowed(arguments) else dataset
    _report_skipped(dataset)
    return _limited(dataset, arguments)


def narrowed(dataset: Dataset, arguments: Arguments) -> Dataset:
    """Apply the reading options to a dataset that is open already, as to a canonical file."""
    if arguments.given:
        arguments = applicable(arguments, formats()["offlinekit"], dataset.name)
    if not _is_narrowed(arguments):
        return dataset
    options = ReadOptions(**_own(ReadOptions, arguments))
    return _limited(dataset.choosing(options.keep, options.drop), arguments)


def _is_narrowed(arguments: Arguments) -> bool:
    return bool(arguments.given.keys() & {"keep", "drop", "limit", "fps"})


def _limited(dataset: Dataset, arguments: Arguments) -> Dataset:
    limit = arguments.values["limit"]
    if limit and limit < dataset.episodes:
        dataset = take_episodes(dataset, np.arange(limit))
    if fps := arguments.values["fps"]:
        dataset = replace(dataset, manifest=dataset.manifest.with_fps(fps, dataset.name))
    return dataset.recording("convert", **reading_parameters().for_history(arguments.given))


def records_its_history(path: PathLike) -> bool:
    """Whether a file or folder has a manifest: it is canonical, or a dice export that has one."""
    name = os.fspath(path)
    with reading(name):
        defaults = reading_parameters().bind({})
        probe = _downloaded(name, defaults) if is_address(name) else Probe(name, ReadOptions())
        return any(detect(probe) for each in _WITH_MANIFEST if (detect := formats()[each].detect))


def options_for(format: Format, arguments: Arguments) -> Any:
    """Return what `probe.options` is to this format."""
    return format.options(**_own(format.options, arguments))


def _own(owner: Callable[..., Any] | None, arguments: Arguments) -> dict[str, Any]:
    known = _options_of([owner])
    return {name: arguments.values[name] for name in arguments.given if name in known}


def applicable(arguments: Arguments, format: Format, where: str) -> Arguments:
    """Refuse the options that mean nothing to this format, rather than ignore them."""
    # Those that say how to fetch an id are let pass: a path has just nothing to fetch.
    known = _options_of([format.options, format.read, *(f.open_id for f in formats().values())])
    given = dict(arguments.given)
    for name in sorted(given.keys() - known.keys()):
        parameter = reading_parameters()[name]
        if not parameter.option.needless_elsewhere:
            kind = (
                "a canonical file" if format.name == "offlinekit" else f"the {format.name} format"
            )
            raise InapplicableOptionError(
                f"{where}: {parameter.flag} does not apply to {kind}.", name
            )
        log.info(f"{where}: {parameter.flag} is not needed: {parameter.option.needless_elsewhere}.")
        del given[name]
    return replace(arguments, given=given)


def _format_of(probe: Probe[Any], arguments: Arguments) -> Format:
    """Return an input's format, and leave that format's options in the probe."""
    if not probe.path.is_dir() and not probe.head:
        problem = "the file is empty" if probe.path.is_file() else "this is not a regular file"
        raise DataError(f"{probe.name}: {problem}. Record, copy or download it again.")
    named = arguments.values["format"]
    for format in [formats()[named]] if named else formats().values():
        probe.format, probe.options = format.name, options_for(format, arguments)
        if format.read and (named or (format.detect and format.detect(probe))):
            return format
    raise _unrecognised(probe)


def _report_skipped(dataset: Dataset) -> None:
    skipped = [entry for source in dataset.manifest.sources for entry in source.skipped]
    by_reason: dict[str, list[Json]] = defaultdict(list)
    for entry in skipped:  # Reasons that differ only in their numbers are given a few times.
        by_reason[re.sub(r"\d[\d,]*", "0", entry["reason"])].append(entry)
    lines: list[str] = []
    unlisted = 0
    for entries in by_reason.values():
        if len(lines) >= _MOST_LISTED:
            unlisted += len(entries)
            continue
        lines += [f"  {each['episode']}: {each['reason']}" for each in entries[:_MOST_ALIKE]]
        if alike := entries[_MOST_ALIKE:]:
            lines.append(f"  and likewise {listing(each['episode'] for each in alike)}")
    if unlisted:
        lines.append(f"  and {unlisted:,} more, which the manifest lists")
    if skipped:
        heading = f"{dataset.name}: left out {counted(len(skipped), 'bad episode')}:"
        log.warning("\n".join([heading, *lines]), extra={"at_end": True})


def _unrecognised(probe: Probe) -> DataError:
    if probe.head.startswith(b"version https://git-lfs"):
        return DataError(
            f"{probe.name}: this is a Git LFS pointer, not the data. Run: git lfs pull"
        )
    for ending in _ENDINGS_OF_PARTS if probe.path.is_dir() else ():
        if any(probe.path.glob(f"[!.]*/[!.]*{ending}")):
            return DataError(
                f"{probe.name}: its data seems to lie a folder further down. Name those folders as "
                f"inputs, as in: offlinekit convert {probe.name.rstrip('/')}/*/ -o converted.hdf5"
            )
    return DataError(
        f"{probe.name}: this {'folder' if probe.path.is_dir() else 'file'} is in no format "
        f"that offlinekit reads ({', '.join(readable())}). Check the path, or name one with --from."
    )


def _read_id(name: str, arguments: Arguments) -> tuple[Dataset, Arguments]:
    owners = [f for f in formats().values() if arguments.values["format"] in (None, f.name)]
    for format in owners:
        if format.open_id:
            own = _own(format.open_id, arguments)
            if dataset := format.open_id(name, options_for(format, arguments), **own):
                return dataset, applicable(arguments, format, name)
    if Path(name).suffix:
        raise DataError(f"{name}: there is no such file or folder. Check the path.")
    known = [id for format in owners if format.list_ids for id in format.list_ids(False)]
    if near := get_close_matches(name, known, n=3):
        advice = f"Did you mean {' or '.join(near)}?"
    else:
        advice = "Check the path, or see `offlinekit list`."
    raise DataError(f"{name}: there is no such file, folder or dataset id. {advice}")


def writer_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check the options of an export, `to` among them, and return those that its writer gets."""
    arguments = export_parameters().bind(options)
    to = arguments.values["to"]
    own = _own(formats()[to].write, arguments)
    if others := sorted(arguments.given.keys() - {"to", *own}):
        raise UsageError(f"{export_parameters()[others[0]].flag} does not apply to --to {to}.")
    return own
