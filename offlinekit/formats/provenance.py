"""What a result was made from: for its history, and for `--if-changed`.

The history names each input by a fingerprint, which is the same wherever the input lies.
`--if-changed` needs no such thing, and must not read: it watches the inputs' sizes and times.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import xxhash

from offlinekit.base.messages import DataError, UsageError
from offlinekit.base.options import Arguments, Parameter, Parameters
from offlinekit.base.types import Json, PathLike, strict_json
from offlinekit.dataset import history
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.dtypes import as_text
from offlinekit.storage.inputs import digest_of_lines, identity_of, reading
from offlinekit.storage.remote import is_address

if TYPE_CHECKING:
    from offlinekit.measure.files import StoredStatistics

# A fingerprint reads at most this much, in pieces, from at most so many files.
_SAMPLED_BYTES, _PIECE_BYTES, _SAMPLED_FILES = 8 << 20, 16 << 10, 128
# A recipe or statistics are far smaller. More than this in a pipe is data.
_MOST_PIPED_BYTES = 64 << 20

_streams: ContextVar[dict[str, bytes] | None] = ContextVar("streams", default=None)
_watched: ContextVar[dict[str, str] | None] = ContextVar("watched", default=None)


def fingerprint(path: PathLike) -> Json:
    """Return the name, size and digest of a file or folder.

    The digest covers the names and sizes of all the visible files, and 8 MiB of their bytes,
    evenly spread. So it takes no longer for a large input, and is of every byte of a small one.
    """
    with reading(os.fspath(path)):
        files = visible_files(path)
        sizes = [os.path.getsize(file) for file in files.values()]
        lines = [f"{name} {size}" for name, size in zip(files, sizes, strict=True)]
        sampled = _spread(list(files.values()), _SAMPLED_FILES)
        is_small = sum(sizes) <= _SAMPLED_BYTES
        for file in sampled:
            budget = _SAMPLED_BYTES if is_small else _SAMPLED_BYTES // len(sampled)
            lines.append(_digest_of_samples(file, budget))
    name = as_text(os.path.basename(os.path.abspath(path)))
    return {"name": name, "size": sum(sizes), "digest": digest_of_lines(lines)}


def visible_files(path: PathLike) -> dict[str, str]:
    """Return the files in a folder by their paths from it, in order. A file itself is under ""."""
    top = os.path.join(path, "")
    if not os.path.isdir(path):
        return {"": os.fspath(path)}
    found = {}
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            file = os.path.join(folder, name)
            if not name.startswith(".") and os.path.isfile(file):
                found[file.removeprefix(top)] = file
    return dict(sorted(found.items()))


def _spread(items: Any, most: int) -> list[Any]:
    """Return at most `most` of the items, evenly spread from the first to the last."""
    if len(items) <= most:
        return list(items)
    return [items[place * (len(items) - 1) // (most - 1)] for place in range(most)]


def _digest_of_samples(path: str, budget: int) -> str:
    state = xxhash.xxh3_128()
    try:
        with open(path, "rb", buffering=0) as file:
            starts = range(0, os.fstat(file.fileno()).st_size, _PIECE_BYTES)
            for start in _spread(starts, budget // _PIECE_BYTES):
                state.update(os.pread(file.fileno(), _PIECE_BYTES, start))
    except OSError:
        return "unreadable"  # If the reader needs this file, it says so itself.
    return state.hexdigest()


def entry_of(operation: str, parameters: Parameters, arguments: Arguments) -> Json:
    """Return a call's entry in the history, less the datasets that it takes.

    `files` has those that its options name, and `unrepeatable` the options whose values no recipe
    can hold.
    """
    options = parameters.for_history(arguments.given)
    files, unrepeatable = [], []
    for name in options:
        parameter, value = parameters[name], arguments.values[name]
        for key, path in named_files(parameter, value).items():
            watch(path)
            files.append({"option": name, "key": key, **fingerprint(path)})
        if name in arguments.given and not _is_repeatable(parameter, value, arguments.given[name]):
            unrepeatable.append(name)
    entry: Json = {"stage": operation, "options": strict_json(options)}
    # A stored manifest has its keys sorted, and of two pairs the later one may win.
    for name, value in options.items():
        if isinstance(value, dict) and list(value) != sorted(value):
            entry.setdefault("order", {})[name] = list(value)
    if files:
        entry["files"] = files
    if unrepeatable:
        entry["unrepeatable"] = unrepeatable
    return entry


def named_files(parameter: Parameter, value: Any) -> dict[str | int, PathLike]:
    """Return the files that an option names: by their keys for pairs, or else by their places."""
    if not parameter.takes_paths or value is None:
        return {}
    items = value.items() if parameter.form == "pairs" else enumerate(parameter.each(value))
    return {key: item for key, item in items if _is_path(item) and os.path.isfile(item)}


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_repeatable(parameter: Parameter, value: Any, written: Any) -> bool:
    for item in parameter.each(value):
        if parameter.takes_function and callable(item) and not _is_importable(item):
            return False
        if parameter.takes_paths and parameter.form == "pairs" and not _is_path(item):
            return False
    # An array that is too large to list stands as its type, shape and digest.
    if re.search(r"array \S+ \([\d, ]*\) [0-9a-f]{32}", str(written)):
        return False
    try:
        parameter.convert(written)
    except UsageError:
        return False
    return True


def _is_importable(function: Any) -> bool:
    module = getattr(function, "__module__", "__main__")
    found = getattr(sys.modules.get(module), getattr(function, "__qualname__", ""), None)
    return module != "__main__" and found is function


def with_record(figures: Json, parts: Sequence[Dataset], options: Json) -> Json:
    """Return statistics that say how they were made, as a dataset does.

    The digest shows later whether the figures are still those that the history led to.
    """
    from offlinekit.measure.files import StoredStatistics

    entry = {"stage": "stats", "options": strict_json(options)}
    histories = [part.manifest.history for part in parts]
    entries = [*histories[0], entry] if len(parts) == 1 else history.joined(entry, histories)
    record = {"history": list(entries), "digest": StoredStatistics.of(figures).digest}
    tags: dict[str, str] = {}
    for part in parts:
        tags |= part.manifest.tags
    return figures | record | ({"tags": tags} if tags else {})


def origin_of_statistics(stored: "StoredStatistics", before: history.History) -> Json:
    """Return what the history of a stage says of the statistics that it took."""
    theirs = stored.content.get("history")
    if isinstance(theirs, list) and stored.content.get("digest") == stored.digest:
        return history.for_statistics(theirs, before)
    if stored.inputs:
        return {"input": fingerprint(stored.name)}
    origin = {"name": f"the statistics {stored.digest}", "from": "Python or a pipe"}
    return {"input": origin}


# Pipes


def is_stream(source: object) -> bool:
    """Whether an input is `-`, or the name that a shell gives to `<(...)`."""
    if not isinstance(source, str):
        return False
    return source in ("-", "/dev/stdin") or source.startswith(("/dev/fd/", "/proc/self/fd/"))


def is_recipe(source: object) -> bool:
    """Whether an input is a recipe: a pipe, or a file named `.toml`. Nothing is opened."""
    if not isinstance(source, str | os.PathLike):
        return False
    return is_stream(source) or os.fspath(source).lower().endswith(".toml")


def name_of_stream(source: str) -> str:
    return "standard input" if source == "-" else source


@contextmanager
def keeping_streams() -> Iterator[None]:
    """A pipe can be read only once. Inside this block it gives the same bytes each time."""
    kept = _streams.get()
    token = _streams.set({} if kept is None else kept)
    try:
        yield
    finally:
        _streams.reset(token)


def read_stream(source: str) -> bytes:
    watch(source)
    return _content_of(source)


def _content_of(source: str) -> bytes:
    kept = _streams.get()
    if kept is None:
        return _drained(source)
    if source not in kept:
        kept[source] = _drained(source)
    return kept[source]


def _drained(source: str) -> bytes:
    name = name_of_stream(source)
    if source == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("- stands for a pipe, and there is none. For a file called -, give ./-")
    with reading(name):
        if source == "-":
            content = sys.stdin.buffer.read(_MOST_PIPED_BYTES + 1)
        else:
            with open(source, "rb") as file:
                content = file.read(_MOST_PIPED_BYTES + 1)
    if not content.strip():
        raise DataError(f"{name} is empty: the command before failed. Its own message says why.")
    is_utf_16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    if len(content) > _MOST_PIPED_BYTES or (b"\0" in content and not is_utf_16):
        raise DataError(f"{name}: a pipe carries a recipe, not data. Name the file itself.")
    return content


# Watching


@contextmanager
def watching() -> Iterator[dict[str, str]]:
    """Collect all that is read inside this block, each with the stamp that it had beforehand."""
    stamps: dict[str, str] = {}
    token = _watched.set(stamps)
    try:
        yield stamps
    finally:
        _watched.reset(token)


def watch(source: PathLike) -> None:
    """Say that a file, folder, pipe, id or URL is about to be read."""
    watch_all([source])


def watch_all(sources: Iterable[PathLike]) -> None:
    """As `watch`. The sources are not gone through unless someone is watching."""
    stamps = _watched.get()
    if stamps is None:
        return
    for path in sources:
        source = os.fspath(path)
        if source not in stamps:
            stamps[source] = stamp(source)


def stamp(source: str) -> str:
    """Return text that changes whenever a source does. No file is opened."""
    if is_stream(source):
        return xxhash.xxh3_128_hexdigest(_content_of(source))
    if is_address(source):
        return os.urandom(8).hex()  # Only its server knows, so it always counts as changed.
    try:
        files = visible_files(source)
        return digest_of_lines(f"{key} {identity_of(os.stat(file))}" for key, file in files.items())
    except OSError:
        return "absent"
