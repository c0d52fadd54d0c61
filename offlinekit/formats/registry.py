"""The formats, by name: finding an input's, and handing it the options that are its own."""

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

from offlinekit.base.messages import DataError, Setting, UsageError, counted, listing, log, warn
from offlinekit.base.options import (
    REQUIRED,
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
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.take import take_episodes
from offlinekit.formats import export, provenance, record, seal
from offlinekit.formats.format import Format, InapplicableOptionError, Probe, ReadOptions
from offlinekit.storage import outputs
from offlinekit.storage.inputs import NamedInput, read_json, reading
from offlinekit.storage.remote import is_address, open_remote

# These bring their own manifest. Any other format is foreign: reading it starts a new one.
_WITH_MANIFEST = ("offlinekit", "dice")
# In a folder that `run` wrote: see `runs_in`.
RUNS_FILE = ".offlinekit-runs.json"
# These say where episodes end. Readers of arrays take them; any other dataset is cut afterwards.
_CUTTING = ("boundaries", "jump_distance", "max_episode_steps")
# The reading options that change a dataset which is open already.
_NARROWING = ("keep", "drop", "limit", "fps", "qlearning_if_d4rl", *_CUTTING)
_MOST_LISTED, _MOST_ALIKE = 50, 5
_ENDINGS_OF_PARTS = (".npz", ".npy", ".pkl", ".pt", ".hdf5", ".h5", ".csv", ".parquet")


@cache
def formats() -> dict[str, Format]:
    """Return every format, in the order in which they are asked whether a file is theirs."""
    found = _built_in() | plug_ins()
    return dict(sorted(found.items(), key=lambda item: item[1].tried))


def _built_in() -> dict[str, Format]:
    found = {}
    for module in pkgutil.iter_modules([os.path.dirname(__file__)]):
        # Each package here is a format, but for the one that puts their datasets together.
        if module.ispkg and module.name != "assemble":
            for member in vars(import_module(f"offlinekit.formats.{module.name}")).values():
                if isinstance(member, Format):
                    found[member.name] = member
    return found


@cache
def plug_ins() -> dict[str, Format]:
    built_in = _built_in()
    return load_plugins("offlinekit.formats", built_in, partial(_plug_in, [*built_in.values()]))


def _plug_in(built_in: list[Format], name: str, format: Any) -> Format:
    if not isinstance(format, Format):
        raise TypeError("it is not an offlinekit.extend.Format")
    if format.name != name:
        raise ValueError(f"its entry point must have the format's name, {format.name}")
    # Every command takes the reading options, so a fault in one would stop them all.
    others = _all_options(built_in)
    for option, parameter in _all_options([format]).items():
        is_unlike = option in others and others[option].annotation != parameter.annotation
        if option in RESERVED_OPTIONS or option == "to" or is_unlike:
            raise TypeError(f"its option {option} means something else already")
        if parameter.default is REQUIRED:
            raise TypeError(f"its option {option} has no default")
    return replace(format, detect=format.detect and _Guarded(name, format.detect))


def _all_options(some: Iterable[Format]) -> dict[str, Parameter]:
    owners: list[Callable[..., Any] | None] = []
    for format in some:
        owners += [format.options, format.read, format.open_id, format.write]
    return _options_of(owners)


class _Guarded:
    """A plug-in's `detect` sees every input, and must not stop the reading of others' formats."""

    def __init__(self, name: str, detect: Callable[[Probe[Any]], bool]) -> None:
        self.name, self.detect = name, detect

    def __call__(self, probe: Probe[Any]) -> bool:
        try:
            return self.detect(probe)
        except Exception as error:
            warn(
                "broken-plug-in",
                f"{probe.name}: the plug-in {self.name} cannot tell whether this is its format "
                f"({type(error).__name__}: {error}), so it is passed over.",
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
    owners: list[Callable[..., Any] | None] = [ReadOptions]
    for format in formats().values():
        owners += [format.options, format.read, format.open_id]
    found = _options_of(owners)
    found["format"] = found["format"].among(readable())
    help = "Import this module: it registers a gym:ENV_ID, or has a function that a recipe names."
    found["imports"] = replace(found["imports"], help=help)
    return Parameters("open", found.values())


@cache
def export_parameters() -> Parameters:
    """Return `to`, and then the options of every format's writer."""
    help = "The format to write. Default: as the output's name says, or else the source's own."
    to = Parameter("to", str, None, help, Option())
    found = _options_of([export.SharedOptions, *(format.write for format in formats().values())])
    return Parameters("export", [to.among(writable()), *found.values()])


def formats_that_read_with(option: str) -> list[str]:
    """Return the formats that have a reading option of their own. None, if all have it."""
    if option in parameters_of(ReadOptions) or option in ("imports", *_CUTTING):
        return []
    return sorted(name for name in formats() if option in _reading_options_of(name))


@cache
def _reading_options_of(name: str) -> dict[str, Parameter]:
    format = formats()[name]
    return _options_of([format.options, format.read, format.open_id])


def formats_that_write_with(option: str) -> list[str]:
    """As `formats_that_read_with`, for an option of `export`."""
    return sorted(name for name, each in formats().items() if option in _options_of([each.write]))


def read(source: PathLike, arguments: Arguments) -> Dataset:
    """Open a path, a URL or a dataset id. `arguments` are bound by `reading_parameters`."""
    name = os.fspath(source)
    if os.path.isdir(name) and "format" not in arguments.given:
        name = dataset_of_run(name)
    provenance.watch(name)
    with reading(name), outputs.at_once():
        if os.path.exists(name) or is_address(name):
            dataset = _read_place(name, arguments)
        else:
            format, dataset = _read_id(name, arguments)
            _report_skipped(dataset)
            dataset = _cut(dataset, format, arguments)
            dataset = _finished(dataset, _applicable(arguments, format, name), {"id": name})
    for each in dataset.inputs:
        provenance.watch_all(each.files)  # Those of an id, and those that the input refers to.
    if os.path.exists(name):
        dataset = replace(dataset, inputs=(*dataset.inputs, NamedInput(name)))
    return dataset


def _read_place(name: str, arguments: Arguments) -> Dataset:
    probe, commit = _probe(name, arguments)
    format = _format_of(probe, arguments)
    assert format.read is not None
    arguments = _applicable(arguments, format, probe.name).without("imports")
    read_rows = partial(format.read, **_own(format.read, arguments))
    exported = record.read(format, probe, arguments.given, read_rows)
    dataset = exported or read_rows(probe)
    dataset = _cut(dataset, format, arguments)
    # A canonical file goes on with its history, unless that no longer tells all that was done.
    goes_on = format.name == "offlinekit" and "accept_edits" not in arguments.given
    origin = None if goes_on else _origin(name, probe)
    if origin and not exported and format.name not in _WITH_MANIFEST:
        _report_skipped(dataset)
        # A folder may grow between the shards that are made of it, so only a file has one digest.
        digest = origin.get("digest") if probe.path.is_file() else None
        dataset = _with_details(dataset, commit=commit, input_digest=digest)
    return _finished(dataset, arguments, origin)


def _with_details(dataset: Dataset, **details: str | None) -> Dataset:
    """Note in each source which version of the input it is, as far as that is known."""
    known = {key: value for key, value in details.items() if value}
    sources = [replace(each, details=each.details | known) for each in dataset.manifest.sources]
    return replace(dataset, manifest=replace(dataset.manifest, sources=tuple(sources)))


def dataset_of_run(folder: str) -> str:
    """Return the dataset in a folder that `run` wrote. Any other folder is a dataset itself."""
    names = []
    for run in runs_in(folder):
        names += run["datasets"]
    if not names:
        usual = os.path.join(folder, "dataset.hdf5")
        if os.path.isfile(usual) and has_manifest(usual):
            raise DataError(f"{folder}: this folder holds outputs of offlinekit. Name one: {usual}")
        return folder
    chosen = ["dataset.hdf5"] if "dataset.hdf5" in names else names
    paths = [os.path.join(folder, name) for name in chosen]
    if len(paths) > 1:
        raise DataError(
            f"{folder}: a recipe wrote several datasets here. Name one: {listing(paths)}"
        )
    log.info(f"{folder}: a recipe wrote this folder, and its dataset is {chosen[0]}.")
    return paths[0]


def runs_in(folder: PathLike) -> list[dict[str, list[str]]]:
    """Return, for each run of a recipe into a folder, its `outputs`, and which are `datasets`."""
    path = os.path.join(folder, RUNS_FILE)
    if not os.path.isfile(path):
        return []
    runs: list[dict[str, list[str]]] = read_json(path)
    with reading(path):
        for run in runs:
            for name in (*run["outputs"], *run["datasets"]):
                if os.path.isabs(name) or ".." in Path(name).parts or not Path(name).parts:
                    raise DataError(f"{path}: {name!r} is not inside its folder. Delete this file.")
    return runs


def _origin(name: str, probe: Probe) -> Json:
    """Return what the history says of an input. An address may hold a secret, but for the Hub's."""
    if name.startswith("hf://"):
        return {"id": name}
    if is_address(name) and probe.path.is_dir():
        return {"name": probe.base_name, "from": "a server"}
    return provenance.fingerprint(probe.path) | {"name": probe.base_name}


def _probe(name: str, arguments: Arguments) -> tuple[Probe, str | None]:
    """Return an input's probe and, on the Hub, its commit.

    Of a remote folder, fetch what the first format to recognise it needs, or else all.
    """
    if not is_address(name):
        return Probe(name, ReadOptions()), None
    remote = open_remote(name)
    needed = None
    for format in _candidates(arguments):
        if needed is None and format.files_needed:
            needed = format.files_needed(remote, _options_for(format, arguments))
    names = list(remote.names if needed is None else needed)
    # An export's record is of all its files, so it is of no use for a part of them.
    is_whole = arguments.given.keys().isdisjoint(("limit", "keep", "drop"))
    if is_whole and seal.NAME in remote.names and seal.NAME not in names:
        names.append(seal.NAME)
    return Probe(remote.fetch(names), ReadOptions(), remote.where, remote.base_name), remote.commit


def _candidates(arguments: Arguments) -> list[Format]:
    """Return the format that the user named, or else all."""
    named = arguments.chosen.get("format")
    return [formats()[named]] if named else list(formats().values())


def read_memory(read: Callable[[Any], Dataset], arguments: Arguments) -> Dataset:
    """Call a reader of what Python hands in, with the options that a file of arrays gets."""
    format = formats()["arrays"]
    arguments = _applicable(arguments, format, "arrays")
    dataset = read(_options_for(format, arguments))
    _report_skipped(dataset)
    return _finished(dataset, arguments, {"name": dataset.name, "from": "Python"})


def _finished(dataset: Dataset, arguments: Arguments, origin: Json | None) -> Dataset:
    """Do what all readers leave to be done.

    Args:
        origin: What the history is to say was read, if anything.
    """
    stamp = " ".join(each.stamp for each in dataset.inputs) if dataset.inputs else None
    sources = tuple(replace(each, stamp=stamp) for each in dataset.manifest.sources)
    dataset = replace(dataset, manifest=replace(dataset.manifest, sources=sources))
    if origin is None and not _is_narrowed(arguments):
        return dataset
    return _converted(dataset, arguments, origin)


def narrowed(dataset: Dataset, arguments: Arguments) -> Dataset:
    """Apply the reading options to a dataset that is open already, as to a canonical file."""
    if arguments.given:
        arguments = _applicable(arguments, formats()["offlinekit"], dataset.name)
    if not _is_narrowed(arguments):
        return dataset
    options = ReadOptions(**_own(ReadOptions, arguments))
    dataset = _cut(dataset.choosing(options.keep, options.drop), formats()["offlinekit"], arguments)
    return _converted(dataset, arguments)


def _cut(dataset: Dataset, format: Format, arguments: Arguments) -> Dataset:
    """Cut episodes further, by the options that the format's own reader did not take."""
    taken = _options_of([format.options])
    given = arguments.chosen
    options = {name: given[name] for name in _CUTTING if name in given and name not in taken}
    if not options:
        return dataset
    from offlinekit.formats.arrays.options import FlatOptions
    from offlinekit.formats.arrays.recut import recut

    return recut(dataset, FlatOptions(**options))


def _is_narrowed(arguments: Arguments) -> bool:
    return any(name in arguments.given for name in _NARROWING)


def _converted(dataset: Dataset, arguments: Arguments, origin: Json | None = None) -> Dataset:
    """Apply the options that are the same for all formats, and put the call in the history."""
    options = ReadOptions(**_own(ReadOptions, arguments))
    if "qlearning_if_d4rl" in arguments.given:
        from offlinekit.formats.d4rl.published import as_published

        dataset = as_published(dataset)
    if options.limit and options.limit < dataset.episodes:
        # The pieces of one episode count as one, as they do for `select`.
        episodes = np.flatnonzero(Wholes(dataset).of_episode < options.limit)
        dataset = take_episodes(dataset, episodes)
    if options.fps:
        dataset = replace(dataset, manifest=dataset.manifest.with_fps(options.fps, dataset.name))
    if origin is None:
        arguments = arguments.without("imports").without("format")
    entry = provenance.entry_of("convert", reading_parameters(), arguments)
    if origin:
        entry["input"] = origin
    manifest = replace(dataset.manifest, history=(*dataset.manifest.history, entry))
    return replace(dataset, manifest=manifest)


def has_manifest(path: PathLike) -> bool:
    """Whether a file or folder says what was done to it, as a canonical file does."""
    if provenance.is_recipe(path):
        return True
    name = os.fspath(path)
    with reading(name):
        probe, _ = _probe(name, reading_parameters().bind({}))
        has_own = any(_detects(formats()[format], probe) for format in _WITH_MANIFEST)
        return has_own or record.applies(probe.path)


def manifest_of(path: PathLike) -> Json | None:
    """Return the manifest of a canonical file or an export, or None if it has none."""
    name = os.fspath(path)
    with reading(name):
        stored = seal.record_of(name)
        if stored:
            manifest: Json = stored["dataset"]
            return manifest
        probe, _ = _probe(name, reading_parameters().bind({}))
        if not _detects(formats()["offlinekit"], probe):
            return None
    return read(name, reading_parameters().bind({})).manifest.to_json()


def _detects(format: Format, probe: Probe[Any]) -> bool:
    return bool(format.read and format.detect and format.detect(probe))


def _options_for(format: Format, arguments: Arguments) -> Any:
    """Return what `probe.options` is to this format."""
    return format.options(**_own(format.options, arguments))


def _own(owner: Callable[..., Any] | None, arguments: Arguments) -> dict[str, Any]:
    known = _options_of([owner])
    return {name: value for name, value in arguments.chosen.items() if name in known}


def _applicable(arguments: Arguments, format: Format, where: str) -> Arguments:
    """Refuse the options that mean nothing to this format, rather than ignore them."""
    # Those that say how to fetch an id are let pass: a path has just nothing to fetch.
    fetchers = [each.open_id for each in formats().values()]
    known = _options_of([format.options, format.read, *fetchers])
    for name in sorted(arguments.given):
        if name in known or name in _CUTTING:
            continue
        option = f"{where}: " + Setting(name)
        reason = reading_parameters()[name].option.needless_elsewhere
        if not reason:
            is_canonical = format.name == "offlinekit"
            kind = "a canonical file" if is_canonical else f"the {format.name} format"
            raise InapplicableOptionError(option + f" does not apply to {kind}.", name)
        log.info(option + f" is not needed: {reason}.")
        arguments = arguments.without(name)
    return arguments


def _format_of(probe: Probe[Any], arguments: Arguments) -> Format:
    """Return an input's format, and leave that format's options in the probe."""
    if not probe.path.is_dir() and not probe.head:
        problem = "the file is empty" if probe.path.is_file() else "this is not a regular file"
        raise DataError(f"{probe.name}: {problem}. Record, copy or download it again.")
    for format in _candidates(arguments):
        probe.format, probe.options = format.name, _options_for(format, arguments)
        if "format" in arguments.given or _detects(format, probe):
            return format
    raise _unrecognised(probe)


def _report_skipped(dataset: Dataset) -> None:
    skipped: list[Json] = []
    for source in dataset.manifest.sources:
        skipped += source.skipped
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
        alike = entries[_MOST_ALIKE:]
        if alike:
            lines.append(f"  and likewise {listing(each['episode'] for each in alike)}")
    if unlisted:
        lines.append(f"  and {unlisted:,} more, which the manifest lists")
    if skipped:
        heading = f"{dataset.name}: left out {counted(len(skipped), 'bad episode')}:"
        warn("skipped-episodes", "\n".join([heading, *lines]), at_end=True)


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
        "{name}: this {kind} is in no format that offlinekit reads ({known}). Check the path, or "
        "name one with {format}.",
        name=probe.name,
        kind="folder" if probe.path.is_dir() else "file",
        known=", ".join(readable()),
        format=Setting("format"),
    )


def _read_id(name: str, arguments: Arguments) -> tuple[Format, Dataset]:
    for format in _candidates(arguments):
        if format.open_id:
            own = _own(format.open_id, arguments)
            dataset = format.open_id(name, _options_for(format, arguments), **own)
            if dataset:
                return format, dataset
    if Path(name).suffix:
        raise DataError(f"{name}: there is no such file or folder. Check the path.")
    known: list[str] = []
    for format in _candidates(arguments):
        if format.list_ids:
            known += format.list_ids(False)
    near = " or ".join(get_close_matches(name, known, n=3))
    advice = f"Did you mean {near}?" if near else "Check the path, or see `offlinekit list`."
    raise DataError(f"{name}: there is no such file, folder or dataset id. {advice}")


def writer_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check the options of an export, `to` among them, and return those that its writer gets."""
    arguments = export_parameters().bind(options)
    to = arguments.values["to"]
    if to is None:
        return {}  # The source will tell, and they are checked then.
    own = _own(formats()[to].write, arguments) | _own(export.SharedOptions, arguments)
    for name in arguments.given:
        if name != "to" and name not in own:
            raise UsageError(Setting(name) + " does not apply to " + Setting("to", to) + ".")
    return own
