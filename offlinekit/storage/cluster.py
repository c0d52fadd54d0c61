"""Runs tasks on the workers of a Dask scheduler. They must share a file system with the client."""

import logging
import os
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Message, OfflinekitError, Setting, import_extra, log
from offlinekit.base.runner import Result, Task
from offlinekit.base.version import __version__
from offlinekit.storage.cache import LruCache

_CONNECT_SECONDS = 10
# A batch job starts the scheduler and the client together.
_SCHEDULER_FILE_SECONDS = 60
# Up to this much in all, a function travels with each task, which leaves Dask free to place them.
_INLINE_BYTES = 4 << 20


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
                result, messages = futures.pop().result()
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
            for level, message in messages:
                log.log(level, message)
            yield result

    def _submit(self, function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Any]:
        import cloudpickle

        # As bytes, so that Dask does not search them for tasks. As the result of a task, and not
        # scattered, so that it can be made again when a worker dies.
        payload, key = cloudpickle.dumps(function), os.urandom(16).hex()
        if len(payload) * len(tasks) > _INLINE_BYTES:
            payload = self._client.submit(bytes, payload, key=f"offlinekit-function-{key}")
        submit = partial(self._client.submit, _work, __version__, key, payload)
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
            cluster = distributed.LocalCluster(
                n_workers=jobs or runner.available_cores(),
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            )
            where = {"address": stack.enter_context(cluster)}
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
            log.warning(f"{address} has no workers yet. Waiting for one.")
            client.wait_for_workers(1)
        yield DaskCluster(client)


def _wait_for_scheduler_file(path: str) -> None:
    deadline = time.monotonic() + _SCHEDULER_FILE_SECONDS
    if not os.path.isfile(path):
        log.warning(f"{path} is not there yet. Waiting for a scheduler to write it.")
    while not os.path.isfile(path):
        if time.monotonic() > deadline:
            raise OfflinekitError(
                f"{path}: no scheduler has written this file. "
                "Start one with `dask scheduler --scheduler-file`, or check the path."
            )
        time.sleep(0.1)


# On a worker: the latest functions, so that each is unpickled once and not for every task.
_functions: LruCache[Callable[[Any], Any]] = LruCache(2)


@contextmanager
def _collecting_log() -> Iterator[list[tuple[int, str]]]:
    """Collect the level and text of what this thread logs, for the client to show."""
    thread = threading.get_ident()
    collected: list[tuple[int, str]] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            is_plain = not isinstance(record.msg, Message)
            collected.append((record.levelno, record.getMessage() if is_plain else record.msg))
        return True

    # Ahead of the filter that spells a message's options: only the client knows how to.
    log.filters.insert(0, collect)
    try:
        yield collected
    finally:
        log.removeFilter(collect)


def _work(version: str, key: str, payload: bytes, task: bytes) -> tuple[Any, list[tuple[int, str]]]:
    """Run one task on a worker. Returns its result, and the level and text of what it logged."""
    if version != __version__:
        raise OfflinekitError(
            f"A worker has offlinekit {__version__}, and the client {version}. Install the same on "
            "all."
        )
    with _collecting_log() as messages, runner.running(jobs=1):
        function = _functions.get(key, lambda: pickle.loads(payload))
        return function(pickle.loads(task)), messages
