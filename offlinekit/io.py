"""Datasets from files and to files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, overload

from numpy.typing import ArrayLike

from offlinekit.base import runner
from offlinekit.base.call import INPUT, Call, Operation
from offlinekit.base.messages import Setting, UsageError
from offlinekit.base.options import (
    Arguments,
    Option,
    add_documented_arguments,
    checked,
    documented_arguments,
)
from offlinekit.base.types import Array, Json, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import join
from offlinekit.fields.field import Field
from offlinekit.formats import registry
from offlinekit.formats.canonical.plan import planned
from offlinekit.formats.canonical.shard_writer import DEFAULT_SIZE, resuming, write_shards
from offlinekit.formats.canonical.writer import write_file
from offlinekit.formats.export import Compression, where_present, write_export
from offlinekit.formats.format import ReadOptions
from offlinekit.storage.blocks import read_whole
from offlinekit.storage.cluster import connected
from offlinekit.storage.media.codecs import ImageCodec
from offlinekit.storage.outputs import atomic_file, require_not_input, write_on_worker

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
        if isinstance(source, Dataset):
            parts.append(registry.narrowed(source, call.options))
        else:
            parts.append(registry.read(source, call.options))
    return join(parts)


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
        source: A path, an id such as `hopper-medium-v2`, or a list of them, which are joined.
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
    dataset = open(dataset)
    _refuse_numpy_name(output, dataset)
    all_tags = {**dataset.manifest.tags, **tags}
    dataset = replace(dataset, manifest=replace(dataset.manifest, tags=all_tags))
    as_shards = bool(shard_size or resume or runner.current().cluster)
    place = Path(os.path.realpath(output))
    folder = place if as_shards else place.parent
    dataset, plan = planned(dataset, folder, compression, image_codec, is_thin=thin)
    if as_shards:
        write_shards(dataset, output, plan, shard_size or DEFAULT_SIZE, resume=resume)
    else:
        with atomic_file(output, dataset.inputs) as path:
            write_file(dataset, path, plan)


def _refuse_numpy_name(output: PathLike, dataset: Dataset) -> None:
    if os.fspath(output).lower().endswith((".npz", ".npy")):
        require_not_input(output, dataset.inputs)  # The graver mistake is the one to report.
        raise UsageError(
            "{output}: only {dice} writes NumPy's format. Name it .hdf5.",
            output=output,
            dice=Setting("to", "dice", stage="export"),
        )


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
    dataset: Data, output: PathLike, *, to: str, compression: Compression = "auto", **options: Any
) -> None: ...
@overload
def export(dataset: Data, *, to: str, **options: Any) -> dict[str, Array]: ...
def export(
    dataset: Data,
    output: PathLike | None = None,
    *,
    to: str,
    compression: Compression = "auto",
    **options: Any,
) -> dict[str, Array] | None:
    """Write another tool's format, and warn of what that format cannot hold.

    Args:
        dataset: A dataset, a path or an id.
        output: Where to write. With none, the arrays of a dice or d4rl export are returned.
        to: The format, such as dice, d4rl, minari, robomimic or ted.
        compression: With auto, images get gzip and the rest none.
        options: The format's own, such as `field`: see `offlinekit export --help`.
    """
    own = registry.writer_options({"to": to, "compression": compression, **options})
    dataset = open(dataset)
    if "field" in own:
        own["field"] = where_present(dataset, own["field"])
    if output is None:
        own.pop("compression", None)
        return _exported_arrays(dataset, to, own)
    if to != "dice":
        _refuse_numpy_name(output, dataset)
    write = partial(_write, dataset, to, own)
    cluster = runner.current().cluster
    if cluster and not registry.formats()[to].writes_in_parts:
        # One worker writes it all, so that the data does not pass through this process.
        write_on_worker(cluster, write, output)
    else:
        write(output)
    return None


def _exported_arrays(dataset: Dataset, to: str, options: Mapping[str, Any]) -> dict[str, Array]:
    arrays_of = registry.formats()[to].arrays
    if arrays_of is None:
        raise UsageError(f"The {to} format is more than a dict of arrays. Give an output.")
    arrays = arrays_of(dataset, **options)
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
