"""Outputs that appear whole or not at all, and never harm another file.

There is one way to replace an output, be it a file or a folder. It is written beside its target
under a temporary name (see `temporary`), waits for the others of its `Batch`, and is then
renamed into place.
"""

import errno
import os
import shutil
import signal
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from offlinekit.base.messages import DataError, Setting, UsageError
from offlinekit.base.runner import Cluster, before_leaving
from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Input
from offlinekit.storage import temporary

before_leaving.append(temporary.discard_all)


@dataclass(frozen=True)
class _Output:
    """A file or folder that is whole, and waits under a temporary name."""

    # As the user gave it, for messages.
    name: str
    temporary: Path
    place: Path


@dataclass
class Batch:
    """Outputs that are put in place together."""

    ready: list[_Output] = field(default_factory=list)
    # Unwound once they are all in place, or have been given up.
    cleanup: ExitStack = field(default_factory=ExitStack)
    # Whether to remove what killed runs left. A worker of a cluster must not: the locks of other
    # machines may not reach it.
    sweeps: bool = True


_batch: ContextVar[Batch | None] = ContextVar("batch", default=None)


@contextmanager
def together() -> Iterator[Batch]:
    """Hold back the outputs written inside this block, and put them all in place if it ends well.

    A block inside another joins the outer one.
    """
    outer = _batch.get()
    if outer:
        yield outer
        return
    batch = Batch()
    with _collecting(batch), batch.cleanup:
        yield batch
        with _signals_postponed():
            _put_in_place(batch.ready)


def at_once() -> AbstractContextManager[None]:
    """Hold nothing back inside this block, even within `together`. For downloads."""
    return _collecting(None)


@contextmanager
def _collecting(batch: Batch | None) -> Iterator[None]:
    token = _batch.set(batch)
    try:
        yield
    finally:
        _batch.reset(token)


@contextmanager
def atomic_file(target: PathLike, inputs: Iterable[Input] = ()) -> Iterator[Path]:
    """Yield the path of an empty file, which becomes `target` if the block ends well."""
    if os.path.basename(target) in ("", ".", "..") and not os.path.isdir(target):
        raise UsageError(
            "{name!r} is not the name of a file, and this output is one file. "
            "Give {output} one, such as {example}.",
            name=os.fspath(target),
            output=Setting("output"),
            example=os.path.join(target, "NAME"),
        )
    with output_errors(target):
        place = require_not_input(target, inputs)
        if place.exists() and not place.is_file():
            kind = "a folder" if place.is_dir() else "not a regular file"
            raise DataError(f"{target}: this is {kind}. Name a file as the output.")
        with _replacing(target, place, is_folder=False) as path:
            yield path


@contextmanager
def atomic_folder(
    target: PathLike, inputs: Iterable[Input], kind: str, is_kind: Callable[[Path], bool]
) -> Iterator[Path]:
    """Yield an empty folder, which becomes `target` if the block ends well.

    An existing `target` is replaced only if it is empty, or `is_kind` says that it is `kind` ("a
    TED dataset") and holds no other visible file. Its hidden files, such as `.git`, are kept.
    """
    with output_errors(target):
        place = checked_folder(target, inputs, kind, is_kind)
        with _replacing(target, place, is_folder=True) as folder:
            yield folder
            # Files may have been put there meanwhile.
            checked_folder(target, (), kind, is_kind)
            if place.exists():
                _inherit(folder, place)


@contextmanager
def _replacing(target: PathLike, place: Path, *, is_folder: bool) -> Iterator[Path]:
    """Yield an empty file or folder, which takes `place` when its batch ends."""
    with together() as batch:
        for other in batch.ready:
            if place.is_relative_to(other.place) or other.place.is_relative_to(place):
                raise DataError(
                    f"{target} and {other.name} lead to the same place, so one would replace the "
                    "other. Remove the link between them, or name another output."
                )
        place.parent.mkdir(parents=True, exist_ok=True)
        if batch.sweeps:
            temporary.sweep(place.parent)
        path = batch.cleanup.enter_context(temporary.beside(place, is_folder=is_folder))
        # Private data stays private while it is being written, too.
        _copy_permissions(place, path, added=stat.S_IRUSR | stat.S_IWUSR)
        yield path
        _copy_permissions(place, path)
        batch.ready.append(_Output(os.fspath(target), path, place))


@contextmanager
def working_file(place: Path) -> Iterator[Path]:
    """As `atomic_file`, for a file in a folder of our own. It is never held back."""
    with temporary.beside(place) as path:
        yield path
        path.replace(place)


def write_on_worker(cluster: Cluster, write: Callable[[str], object], target: PathLike) -> None:
    """Have one worker call `write(target)`. This process then puts what it wrote in place."""
    _require_not_dash(target)
    # The worker has another working folder. Joining keeps a trailing slash, as `abspath` does not.
    absolute = os.path.join(os.getcwd(), target)
    (outputs,) = cluster.map(partial(_write_aside, write), [absolute])
    with together() as batch, output_errors(target):
        for output in outputs:
            batch.cleanup.enter_context(temporary.adopted(output.temporary))
            batch.ready.append(output)
            temporary.sweep(output.place.parent)


def _write_aside(write: Callable[[str], object], target: str) -> list[_Output]:
    batch = Batch(sweeps=False)
    with _collecting(batch), batch.cleanup:
        write(target)
        outputs = []
        for output in batch.ready:
            # Under a new name it escapes the cleanup of this batch.
            aside = output.temporary.rename(temporary.name_beside(output.place))
            outputs.append(_Output(output.name, aside, output.place))
        return outputs


@contextmanager
def output_errors(target: PathLike) -> Iterator[None]:
    """Report the system's refusals as errors about the output."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space, or write elsewhere" if full else "Name a place you can write to"
        raise DataError(
            f"{target}: cannot be written: {error.strerror or error}. {fix}; "
            "any earlier output is as it was."
        ) from error


# What an output may replace


def require_not_input(target: PathLike, inputs: Iterable[Input]) -> Path:
    """Return where an output really goes, having made sure that no input is at or under it.

    Files are compared, not their names: on some disks `Data.hdf5` is `data.hdf5`.
    """
    _require_not_dash(target)
    place = Path(os.path.realpath(target))
    if not place.exists():
        return place
    status, is_folder = place.stat(), place.is_dir()

    def is_place(path: str | Path) -> bool:
        return os.path.exists(path) and os.path.samestat(os.stat(path), status)

    @cache
    def is_within_place(folder: Path) -> bool:
        if is_place(folder):
            return True
        return folder != folder.parent and is_within_place(folder.parent)

    def would_be_lost(file: Path) -> bool:
        if not is_folder:
            return is_place(file)
        # If the input is a symbolic link, neither it nor the file that it leads to may go.
        return is_within_place(file.parent.resolve()) or is_within_place(file.resolve())

    for source in inputs:
        if any(map(would_be_lost, source.files)):
            relation = "holds an input" if is_folder else "is an input"
            raise DataError(
                f"{target}: this {relation}, and an input is never changed. Name another output."
            )
    return place


def _require_not_dash(target: PathLike) -> None:
    if target == "-":
        raise UsageError(
            "{output} takes the name of a file or folder: nothing is written to standard output. "
            "For a file called -, give ./-",
            output=Setting("output"),
        )


def checked_folder(
    target: PathLike, inputs: Iterable[Input], kind: str, is_kind: Callable[[Path], bool]
) -> Path:
    """Return where a folder output goes, having made sure that nothing else would be lost."""
    place = require_not_input(target, inputs)
    if not place.exists():
        return place
    if place.is_dir():
        is_empty = not any(place.iterdir())
        if is_empty or is_kind(place):
            return place
    raise DataError(
        f"{target}: this exists and is not {kind}, so it is not replaced. "
        "Name another output, or remove it yourself."
    )


def _inherit(new: Path, old: Path) -> None:
    """Give a folder the hidden files of the one that it replaces, and its files' permissions.

    They are linked, not moved, so that the old folder is whole until the moment of the swap.
    """
    for path in old.iterdir():
        twin = new / path.name
        is_folder = path.is_dir() and not path.is_symlink()
        if path.name.startswith(".") and not os.path.lexists(twin):
            new.mkdir(parents=True, exist_ok=True)
            if is_folder:
                shutil.copytree(path, twin, symlinks=True, copy_function=link_or_copy)
            else:
                link_or_copy(path, twin)
            continue
        if is_folder:
            _inherit(twin, path)
        _copy_permissions(path, twin)


def _copy_permissions(old: Path, new: Path, *, added: int = 0) -> None:
    # There may be no old one; and some file systems have no groups or modes.
    with suppress(OSError):
        status = old.stat()
        if old.is_dir() != new.is_dir():
            return
        if new.is_dir():
            added = stat.S_IRWXU  # Or we could neither move it nor remove it.
        new.chmod(stat.S_IMODE(status.st_mode) | added)
        os.chown(new, -1, status.st_gid)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Make a hard link; or a copy, on a file system that has none."""
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(source, target, follow_symlinks=False)


# Putting outputs in place


def _put_in_place(outputs: list[_Output]) -> None:
    """Rename every output. If one rename fails, those before it are undone."""
    with ExitStack() as undo:
        for output in outputs:
            with output_errors(output.name):
                if output is outputs[-1] and output.temporary.is_file():
                    output.temporary.replace(output.place)
                elif _swap(output.temporary, output.place):
                    undo.callback(_swap, output.temporary, output.place)
                else:
                    undo.callback(output.place.rename, output.temporary)
        undo.pop_all()


def _swap(new: Path, place: Path) -> bool:
    """Put `new` at `place`. If something was there, it is now at `new`, and the result is true."""
    if not place.exists():
        try:
            new.rename(place)
            return False
        except OSError as error:
            # Another run may have just put its own folder there.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
    if not _exchange(new, place):
        aside = place.rename(temporary.name_beside(place))
        try:
            new.rename(place)
        except OSError:
            aside.rename(place)
            raise
        with suppress(FileNotFoundError):  # Another run has swept it already.
            aside.rename(new)
    return True


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, where the system can."""
    import ctypes

    library = ctypes.CDLL(None)
    one, other = os.fsencode(first), os.fsencode(second)
    swap, here = 2, -100  # RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS; AT_FDCWD.
    if sys.platform == "darwin":
        return bool(library.renamex_np(one, other, swap) == 0)
    return hasattr(library, "renameat2") and library.renameat2(here, one, here, other, swap) == 0


@contextmanager
def _signals_postponed() -> Iterator[None]:
    """Answer Ctrl-C or a kill only after this block."""
    caught: list[int] = []
    handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                # None is a handler that was set outside Python, which could not be put back.
                if signal.getsignal(number) is not None:
                    handlers[number] = signal.signal(number, lambda got, _: caught.append(got))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for got in caught:
            signal.raise_signal(got)
