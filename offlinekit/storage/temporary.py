"""The owner of every temporary file or folder that has a name.

Each is removed when its `with` block ends, or by `discard_all` if the process must leave at once.
Meanwhile the process holds a lock on it. So a later run can tell what a killed one left behind, and
`sweep` removes that.
"""

import atexit
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

SUFFIX = ".offlinekit-partial"

# Those of this process. A forked child must leave its parent's alone.
_ours: set[Path] = set()
os.register_at_fork(after_in_child=_ours.clear)

# For each folder that is `lent`: a file that exists for as long as the folder is wanted.
loans: dict[Path, Path] = {}

# These stop other processes that write into our folders, before `discard_all` removes those.
before_discarding: list[Callable[[], None]] = []
os.register_at_fork(after_in_child=before_discarding.clear)

_until_exit = ExitStack()
atexit.register(_until_exit.close)


def name_beside(place: Path) -> Path:
    """Return a new hidden name in the folder of `place`."""
    return place.with_name(f".{place.name[:40]}.{os.urandom(6).hex()}{SUFFIX}")


@contextmanager
def beside(place: Path, *, is_folder: bool = False, is_private: bool = False) -> Iterator[Path]:
    """Yield an empty file or folder beside `place`. To keep it, rename it inside the block."""
    while True:
        path = name_beside(place)
        with _removed_afterwards(path):
            if is_folder:
                path.mkdir(0o700 if is_private else 0o777)
            else:
                path.touch(0o600 if is_private else 0o666, exist_ok=False)
            # Another run's sweep can take a new file in the instant before it is locked.
            with _locked(path) as is_locked:
                if is_locked:
                    yield path
                    return


@contextmanager
def private(name: str, *, is_folder: bool = False) -> Iterator[Path]:
    """Yield an empty file or folder under `TMPDIR`, which only this user can read."""
    from tempfile import gettempdir

    folder = Path(gettempdir())
    sweep(folder)
    with beside(folder / name, is_folder=is_folder, is_private=True) as path:
        yield path


def until_exit(name: str, folder: Path | None = None) -> Path:
    """Return an empty file that lives as long as this process: in `folder`, or else `private`."""
    return _until_exit.enter_context(beside(folder / name) if folder else private(name))


@contextmanager
def lent(folder: Path) -> Iterator[None]:
    """Let the workers of a cluster write into a temporary folder.

    If this process gives it up, a task that is still running may make it again. So each task is
    sent the `loans`, and ends with `remove_abandoned`.
    """
    with beside(folder) as loans[folder]:
        try:
            yield
        finally:
            del loans[folder]


def remove_abandoned(loans_of_client: Mapping[Path, Path]) -> None:
    for folder, token in loans_of_client.items():
        with suppress(OSError):  # In doubt, it stays.
            if token.name not in os.listdir(token.parent):
                _remove(folder)


@contextmanager
def adopted(path: Path) -> Iterator[Path]:
    """As `beside`, for what was given a name from `name_beside`."""
    with _removed_afterwards(path), _locked(path):
        yield path


@contextmanager
def _removed_afterwards(path: Path) -> Iterator[None]:
    _ours.add(path)
    try:
        yield
    finally:
        if path in _ours:
            _remove(path)


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    descriptor = lock(path, shared=True)
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            os.close(descriptor)


def lock(path: Path, *, if_unsupported: bool = True, shared: bool = False) -> int | None:
    """Return a descriptor that holds a lock on `path`; None if it is gone or someone else has it.

    Args:
        if_unsupported: Whether to go on as if locked, on a file system that has no locks.
        shared: Such a lock keeps a sweep off too, but lets HDF5 open the file.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        is_locked = True
    except BlockingIOError:
        is_locked = False
    except OSError:
        is_locked = if_unsupported
    if is_locked and path.exists():
        return descriptor
    os.close(descriptor)
    return None


def sweep(folder: Path) -> None:
    """Remove a folder's temporary files that no living run has locked."""
    for path in list(folder.glob(f".*{SUFFIX}")):
        if path in _ours:
            continue
        with suppress(OSError):
            descriptor = lock(path, if_unsupported=False)
            if descriptor is not None:
                _remove(path)
                os.close(descriptor)


def discard_all() -> None:
    """Remove all that this process has. For a signal handler that is about to exit."""
    for stop in before_discarding:
        stop()
    for path in [*loans.values(), *_ours]:
        if path in _ours:
            _remove(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
    _ours.discard(path)
