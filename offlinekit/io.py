"""Datasets from files and to files."""

import os
import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, TypeVar, overload

from numpy.typing import ArrayLike

from offlinekit.base import runner
from offlinekit.base.call import INPUT, Call, Operation
from offlinekit.base.docstrings import add_documented_arguments, documented_arguments
from offlinekit.base.messages import Message, Setting, UsageError, listing, log
from offlinekit.base.options import Arguments, Option, checked, parameters_of
from offlinekit.base.types import Array, Json, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import join
from offlinekit.fields.field import Field
from offlinekit.formats import provenance, record, registry, seal
from offlinekit.formats.canonical import holders
from offlinekit.formats.canonical.plan import planned
from offlinekit.formats.canonical.shard_writer import DEFAULT_SIZE, resuming, write_shards
from offlinekit.formats.canonical.writer import write_file
from offlinekit.formats.export import Compression, export_arrays, where_present, write_export
from offlinekit.formats.format import ReadOptions
from offlinekit.formats.provenance import is_recipe as is_recipe
from offlinekit.storage.blocks import read_whole
from offlinekit.storage.cluster import connected
from offlinekit.storage.inputs import decode_text, parse_json
from offlinekit.storage.media.codecs import ImageCodec
from offlinekit.storage.outputs import atomic_file, require_not_input, write_on_worker

if TYPE_CHECKING:
    from offlinekit.measure.files import StoredStatistics

# A recipe is made of all that is built on this module, so it is found by name, as a plug-in is.
_RECIPE_READER = "offlinekit.recipes.run:open_recipe"
# The formats that a name with such an ending may have, the usual one first. "offlinekit" is the
# canonical one.
_HDF5 = ("offlinekit", "dice", "d4rl", "robomimic")
_PROMISED: dict[str, tuple[str, ...]] = {
    ".npz": ("dice", "dppo"),
    ".zarr": ("zarr",),
    ".hdf5": _HDF5,
    ".h5": _HDF5,
    **dict.fromkeys((".csv", ".tsv", ".xlsx", ".parquet", ".json", ".jsonl", ".toml"), ()),
    **dict.fromkeys((".npy", ".pkl", ".pickle", ".pt", ".pth", ".tfrecord", ".mp4", ".html"), ()),
}

# A dataset, or the path or id of one.
Data: TypeAlias = Dataset | PathLike
OnError: TypeAlias = Literal["stop", "skip"]
Function = TypeVar("Function", bound=Any)


def as_list(data: Data | Sequence[Data] | Mapping[str, Any]) -> list[Data]:
    """Return one input or several as a list. A dict of arrays becomes a dataset."""
    if isinstance(data, Iterable) and not isinstance(data, Dataset | str | Mapping):
        return [_one_input(each) for each in data]
    return [_one_input(data)]


def _one_input(data: object) -> Data:
    if isinstance(data, Mapping):
        return from_arrays(data)
    if isinstance(data, Dataset | str | os.PathLike):
        return data
    raise UsageError(
        f"An input is a dataset, a path, an id or a dict of arrays, not {type(data).__name__}."
    )


def takes_reading_options(function: Function) -> Function:
    """Add the reading options to a docstring. They are explained once, in `ReadOptions`."""
    own = "A format's own reading options, such as `qlearning`: see `offlinekit convert --help`."
    add_documented_arguments(function, documented_arguments(ReadOptions) | {"options": own})
    return function


def reading_arguments(**options: Any) -> Arguments:
    """Check the reading options, a format's own among them."""
    return registry.reading_parameters().bind(options)


def given_reading(**options: Any) -> dict[str, Any]:
    """Return the reading options that are not at their defaults."""
    return reading_arguments(**options).chosen


def convert_operation() -> Operation:
    """Return `convert` as a command or a recipe has it: `open`, with the reading options."""
    return Operation("convert", registry.reading_parameters(), _read_inputs, takes_several=True)


def _read_inputs(call: Call) -> Dataset:
    if not call.inputs[INPUT]:
        raise UsageError("Name at least one input.")
    parts = []
    for source in call.inputs[INPUT]:
        if is_recipe(source):
            allowed = call.options.chosen.get("imports", ())
            source = pkgutil.resolve_name(_RECIPE_READER)(source, allowed)
        if isinstance(source, Dataset):
            parts.append(registry.narrowed(source, call.options))
        else:
            parts.append(registry.read(source, call.options))
    return join(parts)


def open_statistics(source: Any) -> "StoredStatistics":
    """Read a statistics file or a pipe, or take what `stats` returned."""
    from offlinekit.measure.files import StoredStatistics

    if provenance.is_stream(source):
        name = provenance.name_of_stream(source)
        return StoredStatistics(parse_json(decode_text(provenance.read_stream(source)), name), name)
    if isinstance(source, str | os.PathLike):
        provenance.watch(source)
    return StoredStatistics.of(source)


def tagged(dataset: Dataset, tags: Mapping[str, str]) -> Dataset:
    if not tags:
        return dataset
    manifest = replace(dataset.manifest, tags={**dataset.manifest.tags, **tags})
    return replace(dataset, manifest=manifest)


def export_operation() -> Operation:
    """Return `export` as a command or a recipe has it. Its result is the dataset to write."""
    return Operation(
        "export",
        registry.export_parameters(),
        perform=lambda call: open(call.inputs[INPUT]),
        check=registry.writer_options,
        gives="nothing",
    )


@takes_reading_options
def open(
    source: Data | Sequence[Data] | Mapping[str, Any],
    *,
    format: str | None = None,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    limit: int | None = None,
    on_error: OnError = "stop",
    allow_links: Sequence[PathLike] = (),
    fps: float | None = None,
    **options: Any,
) -> Dataset:
    """Open a file, folder or dataset id of any supported format. Rows are read when asked for.

    Args:
        source: A path, an id such as `hopper-medium-v2`, a recipe (a `.toml` file, or `-` for
            standard input), or a list of them, which are joined.
    """
    options |= {"format": format, "keep": keep, "drop": drop, "limit": limit, "fps": fps}
    options |= {"on_error": on_error, "allow_links": allow_links}
    return _read_inputs(convert_operation().bind(as_list(source), options))


@takes_reading_options
def load(
    source: Data,
    *,
    fields: Iterable[str] | None = None,
    format: str | None = None,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    limit: int | None = None,
    on_error: OnError = "stop",
    allow_links: Sequence[PathLike] = (),
    fps: float | None = None,
    **options: Any,
) -> dict[str, Array]:
    """Read a dataset into memory, as a dict of arrays with a row per step, keyed by path.

    Beside the fields it has `next_observations` and `has_next`. Where `has_next` is false the next
    observation is unknown, and the row is repeated.

    Args:
        source: A dataset, a path or an id.
        fields: Names or globs of the fields to read. Default: all.
    """
    from offlinekit.formats.arrays.memory import with_episode_ends

    options |= {"format": format, "keep": keep, "drop": drop, "limit": limit, "fps": fps}
    dataset = open(source, on_error=on_error, allow_links=allow_links, **options)
    return with_episode_ends(read_whole(dataset.transitions(fields)), dataset.last_rows)


@takes_reading_options
def from_arrays(
    arrays: Mapping[str, Any],
    lengths: ArrayLike | None = None,
    *,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    limit: int | None = None,
    fps: float | None = None,
    **options: Any,
) -> Dataset:
    """Make a dataset of arrays with a row per step. They get the names and rules that files get.

    NumPy arrays are not copied, so leave them as they are while the dataset is in use.

    Args:
        arrays: A mapping, nested or not, of anything that NumPy can make an array of. What
            `offlinekit.load` returns is one.
        lengths: The steps of each episode. Default: what the flags and next observations show.
    """
    from offlinekit.formats.arrays import memory

    arguments = reading_arguments(keep=keep, drop=drop, limit=limit, fps=fps, **options)
    return registry.read_memory(partial(memory.from_arrays, arrays, lengths), arguments)


@takes_reading_options
def from_episodes(
    episodes: Iterable[Mapping[str, Any]],
    *,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    limit: int | None = None,
    on_error: OnError = "stop",
    fps: float | None = None,
    **options: Any,
) -> Dataset:
    """Make a dataset of episodes. They are taken one at a time, and kept in a temporary file.

    Args:
        episodes: Any iterable of mappings, each with an episode's arrays of T rows. Observations
            and infos may have T+1. A single value, such as `success`, becomes an episode column.
    """
    from offlinekit.formats.arrays import memory

    options |= {"keep": keep, "drop": drop, "limit": limit, "fps": fps}
    arguments = reading_arguments(on_error=on_error, **options)
    return registry.read_memory(partial(memory.from_episodes, episodes), arguments)


@checked
def save(
    dataset: Data | Mapping[str, Any],
    output: PathLike,
    *,
    compression: Compression = "auto",
    image_codec: ImageCodec = None,
    thin: bool = False,
    tags: Annotated[Mapping[str, str], Option("KEY=VALUE")] = {},
    shard_size: Annotated[str | None, Option("SIZE")] = None,
    resume: bool = False,
) -> None:
    """Write a canonical file. It replaces `output` only once it is whole.

    Args:
        dataset: A dataset, a path, an id, or a dict of arrays as `from_arrays` takes.
        output: Where to write.
        compression: With auto, images get gzip and the rest none.
        image_codec: Store images as jpeg[:QUALITY], png, h264[:CRF] or av1[:CRF]; as they arrive
            (copy); or as pixels. Default: copy.
        thin: Do not copy large unchanged fields: refer to the canonical input that holds them.
        tags: Record these in the manifest.
        shard_size: Write a folder of shards of this size: 512MB, or 10000steps.
        resume: Write shards, keeping those of an earlier run.
    """
    dataset = tagged(open(dataset), tags)
    require_fitting_name(output, "offlinekit", dataset)
    record.verify_inputs(dataset)
    as_shards = bool(shard_size or resume or runner.current().cluster)
    place = Path(os.path.realpath(output))
    folder = place if as_shards else place.parent
    dataset, plan = planned(dataset, folder, compression, image_codec, is_thin=thin)
    if as_shards:
        write_shards(dataset, output, plan, shard_size or DEFAULT_SIZE, resume=resume)
    else:
        with atomic_file(output, dataset.inputs, is_ours=is_unchanged) as path:
            write_file(dataset, path, plan)


def is_unchanged(path: Path) -> bool:
    """Whether a canonical file or an export is just as offlinekit wrote it. All of it is read."""
    return seal.is_unchanged(path) or holders.is_unchanged(path)


def require_fitting_name(output: PathLike, format: str, dataset: Dataset | None = None) -> None:
    """Refuse a name whose ending promises another format than the one that is written."""
    ending = _ending_of(output)
    promised = _PROMISED.get(ending)
    # A plug-in's format may be any of those.
    if promised is None or format in promised or format in registry.plug_ins():
        return
    if dataset:
        require_not_input(output, dataset.inputs)  # The graver mistake is the one to report.
    kind = "a canonical file" if format == "offlinekit" else f"the {format} format"
    fix: str = "Name it .hdf5" if format in _HDF5 else "Name it without that"
    usual = format_of_name(output)
    if usual:
        fix = f"{fix}, or use " + Setting("to", usual, stage="export")
    raise UsageError(f"{output}: {ending} promises another format than {kind}. " + fix + ".")


def _ending_of(output: PathLike) -> str:
    return Path(output).suffix.lower()


@takes_reading_options
def convert(
    source: Data | Sequence[Data],
    output: PathLike,
    *,
    format: str | None = None,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    limit: int | None = None,
    on_error: OnError = "stop",
    allow_links: Sequence[PathLike] = (),
    fps: float | None = None,
    compression: Compression = "auto",
    image_codec: str | None = None,
    thin: bool = False,
    tags: Mapping[str, str] = {},
    shard_size: str | None = None,
    resume: bool = False,
    **options: Any,
) -> None:
    """Convert logs of any supported format to a canonical file: `open`, then `save`.

    Args:
        source: A path, an id, or a list of them, which are joined.
    """
    options |= {"format": format, "keep": keep, "drop": drop, "limit": limit, "fps": fps}
    with resuming(*([output] if resume else [])):
        dataset = open(source, on_error=on_error, allow_links=allow_links, **options)
    save(
        dataset,
        output,
        compression=compression,
        image_codec=image_codec,
        thin=thin,
        tags=tags,
        shard_size=shard_size,
        resume=resume,
    )


add_documented_arguments(convert, documented_arguments(save))


@overload
def export(
    dataset: Data,
    output: PathLike,
    *,
    to: str | None = None,
    compression: Compression = "auto",
    tags: Mapping[str, str] = {},
    **options: Any,
) -> None: ...
@overload
def export(dataset: Data, *, to: str, **options: Any) -> dict[str, Array]: ...
def export(
    dataset: Data,
    output: PathLike | None = None,
    *,
    to: str | None = None,
    compression: Compression = "auto",
    tags: Mapping[str, str] = {},
    **options: Any,
) -> dict[str, Array] | None:
    """Write another tool's format, and say what that format cannot hold.

    Args:
        dataset: A dataset, a path or an id.
        output: Where to write. With none, the arrays of a dice or d4rl export are returned.
        to: The format, such as dice, d4rl, minari, robomimic or ted. Default: dice for a name that
            ends in `.npz`, zarr for `.zarr`, or else the format that the data was recorded in.
        compression: With auto, images get gzip and the rest none.
        tags: Record these in the manifest.
        options: The format's own, such as `field`: see `offlinekit export --help`.
    """
    options = {"to": to or format_of_name(output), "compression": compression, **options}
    registry.writer_options(options)  # A mistake in these must not wait for a long scan.
    dataset = tagged(open(dataset), parameters_of(save)["tags"].convert(tags))
    to = options["to"] = options["to"] or _own_format(dataset)
    own = registry.writer_options(options)
    if "field" in own:
        own["field"] = where_present(dataset, own["field"])
    if output is None:
        own.pop("compression", None)
        return _exported_arrays(dataset, to, own)
    require_fitting_name(output, to, dataset)
    parameters = registry.export_parameters()
    entry = provenance.entry_of("export", parameters, parameters.bind(options))
    manifest = replace(dataset.manifest, history=(*dataset.manifest.history, entry))
    write = partial(_write, replace(dataset, manifest=manifest), to, own)
    cluster = runner.current().cluster
    if cluster and not registry.formats()[to].writes_in_parts:
        # One worker writes it all, so that the data does not pass through this process.
        write_on_worker(cluster, write, output)
    else:
        write(output)
    return None


def format_of_name(output: PathLike | None) -> str | None:
    """Return the format to export, if the output's name says it."""
    promised = _PROMISED.get(_ending_of(output or ""), ())
    return promised[0] if promised and promised != _HDF5 else None


def _own_format(dataset: Dataset) -> str:
    """Return the format that all of a dataset's sources have, if it can be written."""
    formats: set[str] = set()
    for source in dataset.manifest.sources:
        is_older = str(source.details.get("codebase_version")).startswith("v2")
        recorded = "lerobot-v2" if source.format == "lerobot" and is_older else source.format
        # An export of ours has the sources of what it was made of.
        formats.add(source.details.get(record.READ_AS, recorded))
    own = min(formats)
    if len(formats) > 1 or own not in registry.writable():
        raise UsageError(
            "{name} was recorded as {formats}, so name the format to write with {to}: {known}.",
            name=dataset.name,
            formats=listing(sorted(formats)),
            to=Setting("to"),
            known=", ".join(registry.writable()),
        )
    log.info(
        Message(
            "Writing {own}, the source's own format. For another, use {to}.",
            own=own,
            to=Setting("to"),
        )
    )
    return own


def _exported_arrays(dataset: Dataset, to: str, options: Mapping[str, Any]) -> dict[str, Array]:
    format = registry.formats()[to]
    if format.arrays is None:
        raise UsageError(f"The {to} format is more than a dict of arrays. Give an output.")
    arrays = export_arrays(format, dataset, options)
    lazy = {name: array for name, array in arrays.items() if isinstance(array, Field)}
    return {**arrays, **read_whole(lazy)}


def _write(dataset: Dataset, to: str, options: Mapping[str, Any], output: PathLike) -> None:
    """A worker gets the format by its name."""
    write_export(registry.formats()[to], dataset, output, options)


def list_datasets(
    pattern: str | None = None, *, local: bool = False, remote: bool = False
) -> list[Json]:
    """Return the D4RL and Minari ids, as dicts of `id`, `format` and `path` (None if not local).

    Args:
        pattern: A part of an id, or a glob over it, in any letter case.
        local: Only the datasets that are on this machine.
        remote: Also ask Minari's server for its ids. Nothing else here uses the network.
    """
    wanted = (pattern or "").lower()
    entries = []
    for format in registry.formats().values():
        ids = format.list_ids(remote) if format.list_ids else {}
        for id, path in ids.items():
            matches = wanted in id.lower() or fnmatchcase(id.lower(), wanted)
            if matches and (path or not local):
                entries.append({"id": id, "format": format.name, "path": path and str(path)})
    return entries


@contextmanager
def workers(jobs: int | None = None, scheduler: str | None = None) -> Iterator[None]:
    """Set where the work inside a `with` block is done. The results are the same anywhere.

    Args:
        jobs: How many cores to use. Default: all.
        scheduler: A Dask scheduler's address or file, or "local" to start one.
    """
    connection = connected(scheduler, jobs) if scheduler else nullcontext()
    with connection as cluster, runner.running(jobs, cluster):
        yield
