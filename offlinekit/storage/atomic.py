"""Outputs that appear whole or not at all.

An output is written beside its target under a temporary name, and renamed into place. The run holds
a lock on it, so that a later run can tell the leavings of a killed one and sweep them away.
"""

import errno
import fcntl
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from offlinekit.core.dataset import Input
from offlinekit.core.errors import DataError
from offlinekit.core.types import PathLike

SUFFIX = ".offlinekit-partial"

_unfinished: set[Path] = set()
os.register_at_fork(after_in_child=_unfinished.clear)


@contextmanager
def atomic_file(
    target: PathLike, inputs: Iterable[Input] = (), *, sweep: bool = True
) -> Iterator[Path]:
    """Yield the path of an empty file, which becomes `target` if the block ends well.

    Do not `sweep` a folder that several machines write to: their locks may not be shared.
    """
    with output_errors(target):
        place = require_not_input(target, inputs)
        if place.exists() and not place.is_file():
            kind = "a folder" if place.is_dir() else "not a regular file"
            raise DataError(f"{target}: this is {kind}. Name a file as the output.")
        with _temporary(place, lambda path: path.touch(exist_ok=False), sweep) as temporary:
            yield temporary
            temporary.replace(place)


@contextmanager
def atomic_folder(
    target: PathLike, inputs: Iterable[Input], kind: str, is_kind: Callable[[Path], bool]
) -> Iterator[Path]:
    """Yield an empty folder, which becomes `target` if the block ends well.

    An existing `target` is replaced only if it is empty or `is_kind` says it is such a dataset.
    """
    with output_errors(target):
        place = checked_folder(target, inputs, kind, is_kind)
        with _temporary(place, Path.mkdir, sweep=True) as temporary:
            yield temporary
            checked_folder(target, (), kind, is_kind)
            replace_folder(temporary, place)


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


def replace_folder(new: Path, place: Path) -> None:
    """Put `new` at `place`, and remove what was there."""
    try:
        new.rename(place)
        return
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
    old = _temporary_name(place)
    _unfinished.add(old)
    if _exchange(new, place):
        with suppress(FileNotFoundError):  # Another run may have swept it already.
            new.rename(old)
    else:
        place.rename(old)
        new.rename(place)
    _remove(old)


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


def require_not_input(target: PathLike, inputs: Iterable[Input]) -> Path:
    """Return where an output really goes, having made sure that no input is there."""
    place = Path(os.path.realpath(target))
    if place.exists():
        for file in (file for source in inputs for file in source.files):
            if Path(os.path.realpath(file)).is_relative_to(place):
                relation = "holds an input" if place.is_dir() else "is an input"
                raise DataError(
                    f"{target}: this {relation}, and an input is never changed. "
                    "Name another output."
                )
    return place


@contextmanager
def _temporary(place: Path, create: Callable[[Path], None], sweep: bool) -> Iterator[Path]:
    place.parent.mkdir(parents=True, exist_ok=True)
    if sweep:
        _sweep(place.parent)
    descriptor = None
    try:
        # Another run's sweep can take a new file in the instant before it is locked.
        while descriptor is None:
            path = _temporary_name(place)
            _unfinished.add(path)
            create(path)
            descriptor = lock(path)
        yield path
    finally:
        _remove(path)
        if descriptor is not None:
            os.close(descriptor)


def _temporary_name(place: Path) -> Path:
    return place.with_name(f".{place.name[:40]}.{os.urandom(6).hex()}{SUFFIX}")


def lock(path: Path, *, if_unsupported: bool = True) -> int | None:
    """Return a descriptor that holds a lock on `path`; None if it is gone or someone else has it.

    On a file system with no locks, `if_unsupported` says whether to go on as if locked.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        locked = True
    except OSError as error:
        locked = if_unsupported and not isinstance(error, BlockingIOError)
    if locked and path.exists():
        return descriptor
    os.close(descriptor)
    return None


def _sweep(folder: Path) -> None:
    for path in folder.glob(f".*{SUFFIX}"):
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


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    import ctypes

    library = ctypes.CDLL(None)
    one, other = os.fsencode(first), os.fsencode(second)
    swap, here = 2, -100  # RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS; AT_FDCWD.
    if sys.platform == "darwin":
        return bool(library.renamex_np(one, other, swap) == 0)
    return hasattr(library, "renameat2") and library.renameat2(here, one, here, other, swap) == 0
