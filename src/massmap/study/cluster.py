"""Running tasks with Dask, which does all scheduling and retrying."""

import logging
import os
import signal
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from multiprocessing import resource_tracker
from queue import Empty, SimpleQueue
from typing import Any

import dask
from distributed import Client, Future, LocalCluster, get_worker
from threadpoolctl import threadpool_limits

from massmap.utils.errors import InputError
from massmap.utils.threads import count_available_cores, set_threads

_RETRY_COUNT = 2
_CONNECT_TIMEOUT_SECONDS = 15
_POLL_SECONDS = 5.0  # between checks that the cluster has a worker
_WORKER_TIMEOUT_SECONDS = 120.0  # for lost workers to be replaced
# Dask's default makes glibc free each map's memory and page it in again: a third slower.
_WORKER_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": 2**28,
    "MALLOC_MMAP_THRESHOLD_": 2**25,
    "OMP_NUM_THREADS": 1,
    "OPENBLAS_NUM_THREADS": 1,
    "MKL_NUM_THREADS": 1,
}


class Workers(ExitStack):
    """Dask workers that start when the first task needs them, and stop when this context ends.

    Args:
        scheduler: A user's client, or a scheduler's address. By default the workers are local.
        count: The number of local workers; by default there is one for each core.
    """

    def __init__(self, scheduler: Client | str | None = None, count: int | None = None):
        super().__init__()
        self._scheduler, self._worker_count = scheduler, count
        self._had_workers = False

    @property
    def is_started(self) -> bool:
        """Whether any task has needed the workers yet."""
        return "client" in vars(self)

    @cached_property
    def client(self) -> Client:
        """The Dask client, which is connected on first use."""
        if isinstance(self._scheduler, Client):
            return self._scheduler
        if self._scheduler is None:
            cluster = self.enter_context(_start_local_cluster(self._worker_count))
            return self.enter_context(Client(cluster, set_as_default=False))
        try:
            client = Client(self._scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except OSError, ValueError:
            raise InputError(
                f"no Dask scheduler answers at {self._scheduler}; check the address, as "
                "tcp://HOST:PORT"
            ) from None
        return self.enter_context(client)

    def map_unordered[T](
        self, function: Callable[[Any, Any], T], shared: Any, items: Sequence[Any]
    ) -> Iterator[tuple[int, T | Exception]]:
        """Yield each index as it finishes, with ``function(shared, item)`` or its exception.

        Earlier items start first. `shared` is sent once to each worker.
        """
        if not items:
            return
        submit = partial(self.client.submit, pure=False, retries=_RETRY_COUNT)
        with warnings.catch_warnings():
            # Scattered data would be lost with its worker, and each of these is sent only once.
            warnings.filterwarnings("ignore", "Sending large graph")
            shared_future = submit(_OpaqueArgument(shared).unwrap)
            run = partial(submit, _run_single_threaded, function, shared_future)
            futures = {run(_OpaqueArgument(item), priority=-i): i for i, item in enumerate(items)}
        try:
            for future in self._iterate_completed(list(futures)):
                try:
                    result = future.result()
                except Exception as error:
                    result = error
                yield futures.pop(future), result
                future.release()
        finally:
            for future in futures:
                future.release()

    def map[T](
        self, function: Callable[[Any, Any], T], shared: Any, items: Sequence[Any]
    ) -> list[T]:
        """Return ``function(shared, item)`` for each item, in order; raise the first failure."""
        results = {}
        for i, outcome in self.map_unordered(function, shared, items):
            if isinstance(outcome, Exception):
                raise outcome
            results[i] = outcome
        return [results[i] for i in range(len(items))]

    @contextmanager
    def subscribe(self, callback: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Yield a function that a task may call on its worker, to trigger `callback` here."""
        topic = f"massmap-{uuid.uuid4().hex}"
        self.client.subscribe_topic(topic, lambda event: callback())
        try:
            yield partial(_publish_event, topic)
        finally:
            self.client.unsubscribe_topic(topic)

    def _iterate_completed(self, futures: list[Future]) -> Iterator[Future]:
        """Yield each future as it finishes, and log a warning while the cluster has no worker.

        A batch queue may delay the first workers for hours, so the timeout applies only after them.
        """
        finished: SimpleQueue[Future] = SimpleQueue()
        for future in futures:
            future.add_done_callback(finished.put)
        pending_count = len(futures)
        wait_start = None  # the time since which the cluster has had no worker
        while pending_count:
            try:
                future = finished.get(timeout=_POLL_SECONDS)
            except Empty:
                if not self.client.nthreads():
                    wait_start = self._check_worker_timeout(wait_start)
                    continue
            else:
                pending_count -= 1
                yield future
            self._had_workers = True
            wait_start = None

    def _check_worker_timeout(self, wait_start: float | None) -> float:
        """Return the start time of the wait for a worker; raise InputError on its timeout."""
        if wait_start is None:
            logging.getLogger("massmap").warning("The Dask cluster has no worker; waiting for one.")
            return time.monotonic()
        if self._had_workers and time.monotonic() - wait_start > _WORKER_TIMEOUT_SECONDS:
            raise InputError(
                "the Dask cluster's workers were lost, and none has reconnected; finished work is "
                "cached, so start new workers and run the same command again"
            )
        return wait_start


@contextmanager
def _preserve_environment() -> Iterator[None]:
    previous = os.environ.copy()
    try:
        yield
    finally:
        for name in os.environ.keys() - previous.keys():
            del os.environ[name]
        os.environ.update(previous)


@contextmanager
def _start_local_cluster(worker_count: int | None) -> Iterator[LocalCluster]:
    """Start single-threaded worker processes, which listen on loopback only."""
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ": _WORKER_ENVIRONMENT}),
        ExitStack() as stack,
    ):
        # Dask sets the workers' variables in this process, which would keep it to one core.
        with _block_sigint(), _preserve_environment():
            cluster = LocalCluster(
                n_workers=worker_count or count_available_cores(),
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,
                silence_logs=logging.CRITICAL,
            )
            stack.enter_context(cluster)
        yield cluster


@contextmanager
def _block_sigint() -> Iterator[None]:
    """Block SIGINT in the processes started here, so that only this one handles it."""
    resource_tracker.ensure_running()  # starting it later would unblock the signal
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class _OpaqueArgument:
    """A wrapper that keeps Dask from searching a large argument for futures."""

    def __init__(self, content: Any):
        self._content = content

    def unwrap(self) -> Any:
        return self._content


def _publish_event(topic: str) -> None:
    get_worker().log_event(topic, "")


def _run_single_threaded[T](
    function: Callable[[Any, Any], T], shared: Any, item: _OpaqueArgument
) -> T:
    set_threads(1)
    threadpool_limits(1)
    return function(shared, item.unwrap())
