"""Runs tasks on the workers of a Dask scheduler. They must share a file system with the client."""

import logging
import os
import pickle
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Message, OfflinekitError, Setting, import_extra, log
from offlinekit.base.runner import Result, Task
from offlinekit.base.version import __version__
from offlinekit.storage import outputs, temporary
from offlinekit.storage.cache import LruCache

_CONNECT_SECONDS = 10
# A batch job starts the scheduler and the client together.
_SCHEDULER_FILE_SECONDS = 60
# With every worker gone, this is how long others have to join, as when a batch job is requeued.
_NO_WORKERS_SECONDS = 120
_POLL_SECONDS = 1.0
# Up to this much in all, a function travels with each task, which leaves Dask free to place them.
_INLINE_BYTES = 4 << 20


class _Client(NamedTuple):
    """What a worker must know of the process that it works for."""

    is_syncing: bool
    loans: dict[Path, Path]


class DaskCluster:
    """A `runner.Cluster` whose workers are those of a Dask client."""

    def __init__(self, client: Any) -> None:
        self._client = client

    @property
    def workers(self) -> int:
        return max(1, sum(self._client.nthreads().values()))

    def map(self, function: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[Result]:
        from distributed import KilledWorker

        with warnings.catch_warnings():
            # A function over 90,000 episodes is large by nature, and is sent only once.
            warnings.filterwarnings("ignore", "Sending large graph")
            futures = self._submit(function, tasks)[::-1]
        while futures:
            try:
                result, messages = self._result_of(futures.pop())
            except KilledWorker as error:
                raise DataError(
                    "Several workers died on the same task, from lack of memory or on a badly "
                    "damaged file. See their logs, then run again with {resume}.",
                    resume=Setting("resume", True),
                ) from error
            except (OSError, CancelledError) as error:
                raise OfflinekitError(
                    "The cluster failed: {error}. Check the scheduler, then run again with "
                    "{resume}.",
                    error=error,
                    resume=Setting("resume", True),
                ) from error
            for message in messages:
                log.log(message.level, message.text, extra=message.extra)
            yield result

    def _result_of(self, future: Any) -> Any:
        """Dask itself would wait for ever for a task that has no worker to run it."""
        alone_since = None
        while not future.done():
            with suppress(TimeoutError), self._client.as_current():
                import_module("distributed").wait([future], timeout=_POLL_SECONDS)
            if future.done() or self._client.nthreads():
                alone_since = None
            elif alone_since is None:
                alone_since = time.monotonic()
                log.info(f"Every worker is gone. Waiting {_NO_WORKERS_SECONDS} s for another.")
            elif time.monotonic() - alone_since > _NO_WORKERS_SECONDS:
                raise OfflinekitError(
                    "Every worker of the cluster is gone, and none has joined since. See their "
                    "logs, start others, and run this again: with {resume}, if it writes shards.",
                    resume=Setting("resume", True),
                )
        return future.result()

    def _submit(self, function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Any]:
        import cloudpickle

        # As bytes, so that Dask does not search them for tasks. As the result of a task, and not
        # scattered, so that it can be made again when a worker dies.
        payload, key = cloudpickle.dumps(function), os.urandom(16).hex()
        if len(payload) * len(tasks) > _INLINE_BYTES:
            payload = self._client.submit(bytes, payload, key=f"offlinekit-function-{key}")
        client = pickle.dumps(_Client(outputs.is_syncing(), dict(temporary.loans)))
        submit = partial(self._client.submit, _work, __version__, client, key, payload)
        return [
            submit(cloudpickle.dumps(task), key=(f"offlinekit-{key}", number))
            for number, task in enumerate(tasks)
        ]


@contextmanager
def connected(address: str, jobs: int | None) -> Iterator[DaskCluster]:
    """Connect to a scheduler, by address or scheduler file; or start one, if it is `local`."""
    distributed = import_extra("distributed", "dask", "A Dask scheduler")
    with ExitStack() as stack:
        where: dict[str, Any] = {"address": address}
        if address == "local":
            where = {"address": stack.enter_context(_local_cluster(distributed, jobs))}
        elif os.path.isfile(address) or address.lower().endswith(".json"):
            _wait_for_scheduler_file(address)
            where = {"scheduler_file": address}
        try:
            client = distributed.Client(**where, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise OfflinekitError(
                "{address}: no Dask scheduler answers there ({error}). "
                "Start one with `dask scheduler`, or use {local}.",
                address=address,
                error=error,
                local=Setting("scheduler", "local"),
            ) from error
        stack.callback(client.close)
        if not client.nthreads():
            log.info(f"{address} has no workers yet. Waiting for one.")
            client.wait_for_workers(1)
        yield DaskCluster(client)


@contextmanager
def _local_cluster(distributed: ModuleType, jobs: int | None) -> Iterator[Any]:
    with (
        temporary.private("dask", is_folder=True) as folder,
        import_module("dask").config.set({"temporary-directory": str(folder)}),
        distributed.LocalCluster(
            n_workers=jobs or runner.available_cores(),
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        stop = partial(_kill_workers, cluster)
        temporary.before_discarding.append(stop)
        try:
            yield cluster
        finally:
            temporary.before_discarding.remove(stop)


def _kill_workers(cluster: Any) -> None:
    """They would die a moment after this process, in mid-task, and leave what they had begun."""
    for nanny in list(cluster.workers.values()):
        process = nanny.pid
        if process:
            with suppress(OSError):
                os.kill(process, signal.SIGKILL)
                os.waitpid(process, 0)


def _wait_for_scheduler_file(path: str) -> None:
    deadline = time.monotonic() + _SCHEDULER_FILE_SECONDS
    if not os.path.isfile(path):
        log.info(f"{path} is not there yet. Waiting for a scheduler to write it.")
    while not os.path.isfile(path):
        if time.monotonic() > deadline:
            raise OfflinekitError(
                f"{path}: no scheduler has written this file. "
                "Start one with `dask scheduler --scheduler-file`, or check the path."
            )
        time.sleep(0.1)


# What `warn` adds to a record.
_OF_WARNINGS = ("concern", "at_end")


class _Logged(NamedTuple):
    level: int
    text: str
    extra: dict[str, Any]


# On a worker: the latest functions, so that each is unpickled once and not for every task.
_functions: LruCache[Callable[[Any], Any]] = LruCache(2)


@contextmanager
def _collecting_log() -> Iterator[list[_Logged]]:
    """Collect what this thread logs, for the client to show."""
    thread = threading.get_ident()
    collected: list[_Logged] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            text = record.msg if isinstance(record.msg, Message) else record.getMessage()
            extra = {key: value for key, value in vars(record).items() if key in _OF_WARNINGS}
            collected.append(_Logged(record.levelno, text, extra))
        return True

    # Ahead of the filter that spells a message's options: only the client knows how to.
    log.filters.insert(0, collect)
    try:
        yield collected
    finally:
        log.removeFilter(collect)


def _work(
    version: str, sender: bytes, key: str, payload: bytes, task: bytes
) -> tuple[Any, list[_Logged]]:
    """Run one task on a worker. Returns its result, and what it logged."""
    if version != __version__:
        raise OfflinekitError(
            f"A worker has offlinekit {__version__}, and the client {version}. Install the same on "
            "all."
        )
    client: _Client = pickle.loads(sender)
    try:
        with (
            _collecting_log() as messages,
            runner.running(jobs=1),
            outputs.writing(sync=client.is_syncing),
        ):
            function = _functions.get(key, lambda: pickle.loads(payload))
            return function(pickle.loads(task)), messages
    finally:
        temporary.remove_abandoned(client.loans)
