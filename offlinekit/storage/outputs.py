"""Outputs that appear whole or not at all, and never harm another file.

An output is written beside its target under a temporary name, and then renamed into place. The run
holds a lock on it meanwhile, so that a later run can tell what a killed one left, and remove that.
"""

import errno
import fcntl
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
from typing import TYPE_CHECKING

from offlinekit.base import runner
from offlinekit.base.messages import DataError, UsageError
from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Input

if TYPE_CHECKING:
    from offlinekit.base.runner import Cluster

SUFFIX = ".offlinekit-partial"

# This process's temporary files and folders.
_unfinished: set[Path] = set()
os.register_at_fork(after_in_child=_unfinished.clear)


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
    if outer := _batch.get():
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
            f"{os.fspath(target)!r} is not the name of a file, and this output is one file. "
            f"Give --output one, such as {os.path.join(target, 'NAME')}."
        )
    with output_errors(target):
        place = require_not_input(target, inputs)
        if place.exists() and not place.is_file():
            kind = "a folder" if place.is_dir() else "not a regular file"
            raise DataError(f"{target}: this is {kind}. Name a file as the output.")
        with _held_back(target, place, _create_file) as temporary:
            yield temporary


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
        with _held_back(target, place, Path.mkdir) as temporary:
            yield temporary
            checked_folder(target, (), kind, is_kind)
            if place.exists():
                _inherit(temporary, place)


@contextmanager
def working_file(place: Path) -> Iterator[Path]:
    """As `atomic_file`, for a file in a folder of our own. It is never held back."""
    with _temporary(place, _create_file) as temporary:
        yield temporary
        temporary.replace(place)


def write_on_worker(cluster: "Cluster", write: Callable[[str], object], target: PathLike) -> None:
    """Have one worker call `write(target)`. This process then puts what it wrote in place."""
    _require_not_dash(target)
    # The worker has another working folder. Joining keeps a trailing slash, as `abspath` does not.
    (outputs,) = cluster.map(partial(_write_aside, write), [os.path.join(os.getcwd(), target)])
    with together() as batch, output_errors(target):
        for output in outputs:
            _unfinished.add(output.temporary)
            batch.cleanup.callback(_remove, output.temporary)
            if (descriptor := lock(output.temporary, shared=True)) is not None:
                batch.cleanup.callback(os.close, descriptor)
            batch.ready.append(output)
            _sweep(output.place.parent)


def _write_aside(write: Callable[[str], object], target: str) -> list[_Output]:
    batch = Batch(sweeps=False)
    with _collecting(batch), batch.cleanup:
        write(target)
        # Under a new name each escapes the cleanup of this batch.
        return [
            _Output(each.name, each.temporary.rename(_temporary_name(each.place)), each.place)
            for each in batch.ready
        ]


def discard_unfinished() -> None:
    """Remove this process's temporary outputs. For a signal handler that is about to exit."""
    for path in list(_unfinished):
        _remove(path)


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
        return is_place(folder) or (folder != folder.parent and is_within_place(folder.parent))

    def would_be_lost(file: Path) -> bool:
        if not is_folder:
            return is_place(file)
        # If the input is a symbolic link, neither it nor the file that it leads to may go.
        return is_within_place(file.parent.resolve()) or is_within_place(file.resolve())

    if any(would_be_lost(file) for source in inputs for file in source.files):
        relation = "holds an input" if is_folder else "is an input"
        raise DataError(
            f"{target}: this {relation}, and an input is never changed. Name another output."
        )
    return place


def _require_not_dash(target: PathLike) -> None:
    if target == "-":
        raise UsageError(
            "--output takes the name of a file or folder: nothing is written to standard output. "
            "For a file called -, give ./-"
        )


def checked_folder(
    target: PathLike, inputs: Iterable[Input], kind: str, is_kind: Callable[[Path], bool]
) -> Path:
    """Return where a folder output goes, having made sure that nothing else would be lost."""
    place = require_not_input(target, inputs)
    if place.exists() and not (place.is_dir() and (not any(place.iterdir()) or is_kind(place))):
        raise DataError(
            f"{target}: this exists and is not {kind}, so it is not replaced. "
            "Name another output, or remove it yourself."
        )
    return place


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
        if old.is_dir() == new.is_dir():
            # A folder stays writable, or we could neither move it nor remove it.
            new.chmod(stat.S_IMODE(status.st_mode) | (stat.S_IRWXU if new.is_dir() else added))
            os.chown(new, -1, status.st_gid)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Make a hard link; or a copy, on a file system that has none."""
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(source, target, follow_symlinks=False)


# Temporary names


@contextmanager
def _held_back(target: PathLike, place: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    with together() as batch:
        for other in batch.ready:
            if place.is_relative_to(other.place) or other.place.is_relative_to(place):
                raise DataError(
                    f"{target} and {other.name} lead to the same place, so one would replace the "
                    "other. Remove the link between them, or name another output."
                )
        place.parent.mkdir(parents=True, exist_ok=True)
        if batch.sweeps:
            _sweep(place.parent)
        temporary = batch.cleanup.enter_context(_temporary(place, create))
        # Private data stays private while it is being written, too.
        _copy_permissions(place, temporary, added=stat.S_IRUSR | stat.S_IWUSR)
        yield temporary
        _copy_permissions(place, temporary)
        batch.ready.append(_Output(os.fspath(target), temporary, place))


def _create_file(path: Path) -> None:
    path.touch(exist_ok=False)


@contextmanager
def _temporary(place: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    descriptor = None
    try:
        # Another run's sweep can take a new file in the instant before it is locked.
        while descriptor is None:
            path = _temporary_name(place)
            _unfinished.add(path)
            create(path)
            descriptor = lock(path, shared=True)
        yield path
    finally:
        _remove(path)
        if descriptor is not None:
            os.close(descriptor)


def _temporary_name(place: Path) -> Path:
    return place.with_name(f".{place.name[:40]}.{os.urandom(6).hex()}{SUFFIX}")


def lock(path: Path, *, if_unsupported: bool = True, shared: bool = False) -> int | None:
    """Return a descriptor that holds a lock on `path`; None if it is gone or someone else has it.

    On a file system with no locks, `if_unsupported` says whether to go on as if locked. A
    `shared` lock keeps other runs off too, but lets HDF5 open the file, as a thin recipe does.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        locked = True
    except OSError as error:
        locked = if_unsupported and not isinstance(error, BlockingIOError)
    if locked and path.exists():
        return descriptor
    os.close(descriptor)
    return None


def _sweep(folder: Path) -> None:
    """Remove the temporary outputs that no living run has locked."""
    for path in set(folder.glob(f".*{SUFFIX}")) - _unfinished:
        with suppress(OSError):
            if (descriptor := lock(path, if_unsupported=False)) is not None:
                _remove(path)
                os.close(descriptor)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
    _unfinished.discard(path)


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
        aside = place.rename(_temporary_name(place))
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


runner.before_leaving.append(discard_unfinished)
