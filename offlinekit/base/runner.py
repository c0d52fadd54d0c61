"""Hands out blocks of work: to threads, to processes, or to the workers of a cluster.

Results always come back in the order of the tasks, so what is computed never depends on how.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from offlinekit.base.messages import DataError, Setting, UsageError, progress

Task = TypeVar("Task")
Result = TypeVar("Result")

# Each thread holds a few blocks, and a single writer cannot keep up with more of them.
_MOST_THREADS = 16
# How long a forked process whose parent has gone may take to notice.
_LEAVING_SECONDS = 1

# What a process does if it has to leave at once, such as removing its temporary files.
before_leaving: list[Callable[[], None]] = []


class Cluster(Protocol):
    """Workers on other machines: see `storage.cluster`."""

    @property
    def workers(self) -> int: ...

    def map(self, function: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[Result]:
        """Send `function` to the workers once, and yield its result for each task, in order."""


@dataclass(frozen=True)
class Runner:
    """Where work is done: on `jobs` cores of this machine, and on a cluster if there is one."""

    jobs: int
    cluster: Cluster | None = None

    @property
    def workers(self) -> int:
        return self.cluster.workers if self.cluster else self.jobs


_runner: ContextVar[Runner | None] = ContextVar("runner", default=None)


def current() -> Runner:
    return _runner.get() or Runner(available_cores())


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def running(jobs: int | None = None, cluster: Cluster | None = None) -> Iterator[None]:
    """Run the work inside this block on `jobs` cores (default: all), or on a cluster."""
    if jobs is not None and jobs < 1:
        raise UsageError(Setting("jobs") + f" must be at least 1, not {jobs}.")
    token = _runner.set(Runner(jobs or available_cores(), cluster))
    try:
        yield
    finally:
        _runner.reset(token)


def in_processes(
    function: Callable[[Task], Result], tasks: Sequence[Task], label: str = ""
) -> Iterator[Result]:
    """Run tasks in forks of this process, if it can have them. For work that holds the GIL."""
    jobs = min(current().jobs, len(tasks))
    if jobs > 1 and _can_fork():
        return _with_progress(_in_forks(function, tasks, jobs), label, len(tasks))
    return in_threads(function, tasks, label)


def in_threads(
    function: Callable[[Task], Result], tasks: Sequence[Task], label: str = ""
) -> Iterator[Result]:
    """Run tasks in threads, only a few ahead of the caller, so that results may be large.

    As in `in_processes` and `anywhere`, a `label` gives the work a progress bar.
    """
    threads = min(current().jobs, _MOST_THREADS, len(tasks))
    if threads <= 1:
        return _with_progress(map(function, tasks), label, len(tasks))
    pool = ThreadPoolExecutor(threads, initializer=_work_alone)
    return _with_progress(_ordered(pool, function, tasks, ahead=threads + 1), label, len(tasks))


def anywhere(
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    label: str = "",
    *,
    holds_gil: bool = False,
) -> Iterator[Result]:
    """Run tasks with small results: on the cluster if there is one, else on this machine.

    There it uses threads, or processes for work that `holds_gil`, as every call into h5py does.
    """
    cluster = current().cluster
    if cluster:
        return _with_progress(cluster.map(function, tasks), label, len(tasks))
    if holds_gil:
        return in_processes(function, tasks, label)
    return in_threads(function, tasks, label)


def _work_alone() -> None:
    """Make this thread do any work that it hands out itself, rather than start more threads."""
    _runner.set(Runner(1))


def _ordered(
    pool: Executor, function: Callable[[Task], Result], tasks: Iterable[Task], ahead: int
) -> Iterator[Result]:
    """As `pool.map`, but with at most `ahead` results waiting."""
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _with_progress(results: Iterable[Result], label: str, total: int) -> Iterator[Result]:
    with progress(label, total, "block") as advance:
        for result in results:
            yield result
            advance(1)


def _can_fork() -> bool:
    import multiprocessing

    # Only a fork starts fast enough to pay, and needs no guard in the user's main module.
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def _in_forks(
    function: Callable[[Task], Result], tasks: Sequence[Task], jobs: int
) -> Iterator[Result]:
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        jobs, multiprocessing.get_context("fork"), _start_process, (function,)
    )
    try:
        yield from _ordered(pool, _call_inherited, tasks, ahead=4 * jobs)
    except BrokenProcessPool as error:
        raise DataError(
            "A reading process died, from lack of memory or on a badly damaged file. "
            "Run again with {alone} to tell which.",
            alone=Setting("jobs", 1),
        ) from error


# In a forked process: the function of its tasks. The fork brings it along, so it is never pickled.
_inherited: Callable[[Any], Any]


def _start_process(function: Callable[[Any], Any]) -> None:
    import multiprocessing
    import signal

    global _inherited
    _inherited = function
    _work_alone()
    # The parent answers signals; its children follow it out, however it goes.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _leave)
    working_thread = threading.get_ident()

    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            # The working thread must do the cleaning, or it might start a file behind our back.
            signal.pthread_kill(working_thread, signal.SIGTERM)
            time.sleep(_LEAVING_SECONDS)
            _leave()

    threading.Thread(target=follow_parent, daemon=True).start()


def _leave(*signal_and_frame: object) -> None:
    for clean_up in before_leaving:
        clean_up()
    os._exit(1)


def _call_inherited(task: Any) -> Any:
    return _inherited(task)
