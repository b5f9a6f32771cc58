"""The thread pool. The kernels release the GIL, so its threads run in parallel."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_thread_count = ContextVar("thread_count", default=1)  # of the enclosing `map_in_threads`; an executor has none


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _get_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Returns the cached pool. `process_id` is in the cache key because a forked process inherits no threads."""
    return ThreadPoolExecutor(thread_count, "spark_bw")


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item], threads: int | None) -> Iterable[Result]:
    """Returns the results in the order of `items`. `function` can use the idle threads with `map_in_idle_threads`."""
    threads = threads or count_cores()

    def run_item(item: Item) -> Result:
        token = _thread_count.set(threads)
        try:
            return function(item)
        finally:
            _thread_count.reset(token)

    if min(threads, len(items)) < 2:
        return map(run_item, items)
    return _get_pool(threads, os.getpid()).map(run_item, items)


def map_in_idle_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Maps on this thread and on any idle ones of the enclosing `map_in_threads`. It never waits for a busy pool."""
    threads = _thread_count.get()
    if min(threads, len(items)) < 2:
        return list(map(function, items))
    results: dict[int, Result] = {}
    pending = enumerate(items)

    def run_pending() -> None:
        for index, item in pending:
            results[index] = function(item)

    futures = [_get_pool(threads, os.getpid()).submit(run_pending) for _ in range(min(threads, len(items)) - 1)]
    try:
        run_pending()
    finally:
        list(pending)  # after an error or an interrupt, no further item starts
        for future in futures:
            if not future.cancel():
                future.result()
    return [results[index] for index in range(len(items))]
