"""Outputs that appear whole or not at all, and never harm another file.

There is one way to replace an output, be it a file or a folder. It is written beside its target
under a temporary name (see `temporary`), waits for the others of its `Batch`, and is then synced
and renamed into place (see `placing`).

There is one rule for what it may replace: nothing, or an output of ours that has not changed since
we wrote it. Anything else may be someone's only recording, and needs `overwrite`. An input is never
replaced.
"""

import errno
import filecmp
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, UsageError, counted
from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Input
from offlinekit.storage import marks, placing, temporary
from offlinekit.storage.inputs import NamedInput

# The kind of a canonical file, and of any export that is one file.
DATASET = "a dataset"

# Says from a file's or folder's content that we wrote it, and that it has not changed since. It is
# asked only where there is no mark to tell (see `marks`), so it may take the time to hash.
IsOurs: TypeAlias = Callable[[Path], bool]

runner.before_leaving.append(temporary.discard_all)


class _Policy(NamedTuple):
    overwrite: bool = False
    sync: bool = True


_policy: ContextVar[_Policy] = ContextVar("policy", default=_Policy())  # noqa: B039 - Immutable.


@contextmanager
def writing(*, overwrite: bool | None = None, sync: bool | None = None) -> Iterator[None]:
    """Say how the outputs inside this block are put in place. None keeps the outer block's choice.

    Args:
        overwrite: Replace a file or folder that offlinekit did not write, or that has changed since
            it did. An input is never replaced. Default: False.
        sync: Wait until each output is on the disk, so that a power cut loses neither it nor the
            one that it replaces. Default: True. Turn it off for scratch work.
    """
    outer = _policy.get()
    token = _policy.set(
        _Policy(
            outer.overwrite if overwrite is None else overwrite,
            outer.sync if sync is None else sync,
        )
    )
    try:
        yield
    finally:
        _policy.reset(token)


def is_syncing() -> bool:
    return _policy.get().sync


@dataclass(frozen=True)
class _Output:
    """A file or folder that is whole, and waits under a temporary name."""

    # As the user gave it, for messages.
    name: str
    temporary: Path
    place: Path
    kind: str


@dataclass
class Batch:
    """Outputs that are put in place together.

    Attributes:
        keeps_unchanged: Set this to leave an earlier output as it is, with its time, where the new
            one has the same bytes. `unchanged` then lists those places.
    """

    ready: list[_Output] = field(default_factory=list)
    # Unwound once they are all in place, or have been given up.
    cleanup: ExitStack = field(default_factory=ExitStack)
    keeps_unchanged: bool = False
    unchanged: list[Path] = field(default_factory=list)
    # Earlier outputs that go when these come.
    stale: list[Path] = field(default_factory=list)
    # The folders whose lists of names change.
    parents: set[Path] = field(default_factory=set)
    # On a worker of a cluster: the client's temporary folder, in which to write.
    on_loan: Path | None = None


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
        _commit(batch)


@contextmanager
def at_once() -> Iterator[None]:
    """Hold nothing back inside this block, even within `together`. For downloads."""
    with _collecting(None), writing(overwrite=False):
        yield


@contextmanager
def _collecting(batch: Batch | None) -> Iterator[None]:
    token = _batch.set(batch)
    try:
        yield
    finally:
        _batch.reset(token)


@contextmanager
def atomic_file(
    target: PathLike,
    inputs: Iterable[Input] = (),
    kind: str = DATASET,
    is_ours: IsOurs | None = None,
) -> Iterator[Path]:
    """Yield the path of an empty file, which becomes `target` if the block ends well.

    Args:
        kind: What is written, such as "a report". It replaces only an output of the same kind.
    """
    if os.path.basename(target) in ("", ".", "..") and not os.path.isdir(target):
        raise UsageError(
            "{name!r} is not the name of a file, and this output is one file. "
            "Give {output} one, such as {example}.",
            name=os.fspath(target),
            output=Setting("output"),
            example=os.path.join(target, "NAME"),
        )
    inputs = list(inputs)
    with output_errors(target):
        place = require_not_input(target, inputs)
        if place.exists() and not place.is_file():
            found = "a folder" if place.is_dir() else "not a regular file"
            raise DataError(f"{target}: this is {found}. Name a file as the output.")
        if kind == DATASET:
            _require_outside(target, place, inputs)
        with _replacing(target, place, kind, is_ours, is_folder=False) as path:
            yield path


@contextmanager
def atomic_folder(
    target: PathLike, inputs: Iterable[Input], kind: str, is_ours: IsOurs | None = None
) -> Iterator[Path]:
    """Yield an empty folder, which becomes `target` if the block ends well.

    The hidden files of a folder that it replaces, such as `.git`, are kept.

    Args:
        kind: What is written, such as "a TED dataset".
    """
    with output_errors(target):
        place = _place_of_folder(target, list(inputs))
        with _replacing(target, place, kind, is_ours, is_folder=True) as folder:
            yield folder


@contextmanager
def _replacing(
    target: PathLike, place: Path, kind: str, is_ours: IsOurs | None, *, is_folder: bool
) -> Iterator[Path]:
    """Yield an empty file or folder, which takes `place` when its batch ends."""
    _require_replaceable(target, place, kind, is_ours)
    earlier = _state_of(place)
    with together() as batch:
        for other in batch.ready:
            if place.is_relative_to(other.place) or other.place.is_relative_to(place):
                raise DataError(
                    f"{target} and {other.name} lead to the same place, so one would replace the "
                    "other. Remove the link between them, or name another output."
                )
        path = _new_temporary(batch, place, is_folder=is_folder)
        # Private data stays private while it is being written, too.
        _copy_permissions(place, path, added=stat.S_IRUSR | stat.S_IWUSR)
        yield path
        # Writing can take hours, and meanwhile someone may have recorded there.
        if _state_of(place) != earlier:
            _require_replaceable(target, place, kind, is_ours)
        if is_syncing():
            placing.start_writing_back(placing.contents_of(path))
        batch.ready.append(_Output(os.fspath(target), path, place, kind))


def _new_temporary(batch: Batch, place: Path, *, is_folder: bool) -> Path:
    if batch.on_loan:
        # A worker sweeps nothing: the locks of other machines may not reach it.
        beside = batch.on_loan / place.name
        return batch.cleanup.enter_context(temporary.beside(beside, is_folder=is_folder))
    for parent in place.parents:
        batch.parents.add(parent)
        if parent.exists():
            break
    place.parent.mkdir(parents=True, exist_ok=True)
    temporary.sweep(place.parent)
    path = batch.cleanup.enter_context(temporary.beside(place, is_folder=is_folder))
    if is_folder and runner.current().cluster:
        batch.cleanup.enter_context(temporary.lent(path))
    return path


@contextmanager
def working_file(place: Path) -> Iterator[Path]:
    """As `atomic_file`, for a file in a folder of our own. It is neither held back nor synced."""
    with temporary.beside(place) as path:
        yield path
        path.replace(place)


def remove_with_batch(path: Path, kind: str | None, is_ours: IsOurs | None = None) -> None:
    """Have an earlier output go when those of this batch come, by the rule for replacing one.

    Args:
        kind: None for an output of any kind.
    """
    with together() as batch, output_errors(path):
        _require_replaceable(path, path, kind, is_ours)
        if path.exists():
            batch.stale.append(path)
            batch.parents.add(path.parent)


def write_on_worker(
    cluster: runner.Cluster, write: Callable[[str], object], target: PathLike
) -> None:
    """Have one worker call `write(target)`. This process then puts what it wrote in place."""
    _require_not_dash(target)
    # The worker has another working folder. Joining keeps a trailing slash, as `abspath` does not.
    absolute = os.path.join(os.getcwd(), target)
    with together() as batch, output_errors(target):
        # The worker writes inside a folder of ours, so whichever of us dies, nothing stays.
        folder = _new_temporary(batch, Path(os.path.realpath(absolute)), is_folder=True)
        task = partial(_write_inside, folder, _policy.get(), write)
        (outputs,) = cluster.map(task, [absolute])
        batch.ready += outputs


def _write_inside(
    folder: Path, policy: _Policy, write: Callable[[str], object], target: str
) -> list[_Output]:
    batch = Batch(on_loan=folder)
    with _collecting(batch), writing(**policy._asdict()), batch.cleanup:
        write(target)
        outputs = []
        for output in batch.ready:
            # Under a new name it escapes the cleanup of this batch.
            kept = output.temporary.rename(temporary.name_beside(folder / output.place.name))
            outputs.append(replace(output, temporary=kept))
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


def _require_outside(target: PathLike, place: Path, inputs: Iterable[Input]) -> None:
    for source in inputs:
        if not isinstance(source, NamedInput):
            continue
        folder = source.path.resolve()
        if place.is_relative_to(folder):
            raise DataError(
                f"{target}: this is inside the input {source.name}, where it would be taken for "
                f"part of the recording. Write it elsewhere, such as {folder.parent / place.name}."
            )


def checked_folder(
    target: PathLike, inputs: Iterable[Input], kind: str, is_ours: IsOurs | None = None
) -> Path:
    """Return where a folder output goes, having made sure that nothing would be lost."""
    place = _place_of_folder(target, list(inputs))
    _require_replaceable(target, place, kind, is_ours)
    return place


def _place_of_folder(target: PathLike, inputs: list[Input]) -> Path:
    place = require_not_input(target, inputs)
    if place.exists() and not place.is_dir():
        raise DataError(
            f"{target}: this exists and is not a folder, so it is not replaced. "
            "Name another output, or remove it yourself."
        )
    _require_outside(target, place, inputs)
    return place


def is_replaceable(place: Path, kind: str | None, is_ours: IsOurs | None = None) -> bool:
    """Whether nothing would be lost with what is there: it is empty, or ours and unchanged."""
    if not place.exists():
        return True
    if place.is_dir() and not any(place.iterdir()):
        return True
    if place.is_file() and place.stat().st_size == 0:
        return True
    if marks.is_marked(place, kind):
        return True
    try:
        return is_ours is not None and is_ours(place)
    except (DataError, OSError):
        return False


def _require_replaceable(
    target: PathLike, place: Path, kind: str | None, is_ours: IsOurs | None
) -> None:
    # One slip with `overwrite` must not take a whole project or home.
    is_precious = Path.cwd().is_relative_to(place) or Path.home().resolve().is_relative_to(place)
    if _policy.get().overwrite and not is_precious:
        return
    # Another run may put its own output there while this one looks.
    while True:
        earlier = _identity_of(place)
        if is_replaceable(place, kind, is_ours):
            return
        if _identity_of(place) == earlier:
            break
    fault = (
        f"{target}: this exists and is not {kind or 'an output'} as offlinekit left it, so it is "
        "not replaced: it may be a recording. Name another output"
    )
    if is_precious:
        raise DataError(f"{fault}.")
    what = f"all its {counted(len(marks.files_of(place)), 'file')}" if place.is_dir() else "it"
    raise DataError(f"{fault}, or use " + Setting("overwrite", True) + f" to lose {what}.")


def _identity_of(place: Path) -> int | None:
    return place.stat().st_ino if place.exists() else None


def _state_of(place: Path) -> str | None:
    with suppress(OSError):
        return marks.state_of(place)
    return None


# What an output takes over from the one that it replaces


def _inherit(new: Path, old: Path) -> None:
    """Give a folder the hidden files of the one that it replaces, and its files' permissions.

    They are linked, not moved, so that the old folder is whole until the moment of the swap.
    """
    for path in old.iterdir():
        twin = new / path.name
        is_folder = path.is_dir() and not path.is_symlink()
        if marks.is_users(path.name) and not os.path.lexists(twin):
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


def _commit(batch: Batch) -> None:
    outputs = []
    for output in batch.ready:
        with output_errors(output.name):
            if batch.keeps_unchanged and _is_unchanged(output):
                batch.unchanged.append(output.place)
                continue
            _finish(output)
        outputs.append(output)
    if not outputs and not batch.stale:
        return
    with placing.signals_postponed():
        _put_in_place(outputs, batch)
    if is_syncing():
        # The new names are there, so a failure could no longer be reported as "not written".
        with suppress(OSError):
            placing.sync(sorted(batch.parents))


def _finish(output: _Output) -> None:
    marks.mark(output.temporary, output.kind)
    if output.place.is_dir() and output.temporary.is_dir():
        _inherit(output.temporary, output.place)
    _copy_permissions(output.place, output.temporary)
    if is_syncing():
        placing.sync(placing.contents_of(output.temporary))


def _is_unchanged(output: _Output) -> bool:
    if not output.place.exists():
        return False
    new, old = marks.files_of(output.temporary), marks.files_of(output.place)
    if new.keys() != old.keys():
        return False
    # These notes hold the times of files, and are no part of the data.
    new.pop(marks.RESUME_NOTES, None)
    return all(filecmp.cmp(new[name], old[name], shallow=False) for name in new)


def _put_in_place(outputs: list[_Output], batch: Batch) -> None:
    """Rename every output, and take away the stale ones. If a rename fails, all are undone."""
    with ExitStack() as undo:
        for path in batch.stale:
            with output_errors(path):
                aside = path.rename(temporary.name_beside(path))
                undo.callback(aside.rename, path)
                batch.cleanup.enter_context(temporary.adopted(aside))
        for output in outputs:
            with output_errors(output.name):
                if output is outputs[-1] and output.temporary.is_file():
                    output.temporary.replace(output.place)
                elif placing.swap(output.temporary, output.place):
                    undo.callback(placing.swap, output.temporary, output.place)
                else:
                    undo.callback(output.place.rename, output.temporary)
        undo.pop_all()
