"""Shares work on large arrays among the cores. NumPy lets go of the interpreter while it computes."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from itertools import batched, chain, islice
from typing import Any

from threadpoolctl import ThreadpoolController

from bayespe.numbers import Array

#: More threads would only wait for the interpreter.
_MOST_THREADS = 4
_NAME = "bayespe"
_LOCK = threading.Lock()
#: The limit that is in force, once for each block that is inside it.
_limits: list[Any] = []


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def single_blas() -> Iterator[None]:
    """Our threads have the cores, so BLAS gets none of its own. The last block to end restores the user's setting."""
    with _LOCK:
        _limits.append(_limits[0] if _limits else _pools().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _LOCK:
            limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()


def in_parts(rows: Array, size: int) -> list[Array]:
    """Consecutive rows, with about so many elements in each part."""
    step = max(1, size // max(rows[:1].size, 1))
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def side_by_side[T, R](function: Callable[[T], R], items: Iterable[T], *, threaded: bool = True) -> list[R]:
    """``map``. The items are made in this thread, a few at a time. The first runs alone, and so fills any caches."""
    if not threaded:
        return list(map(function, items))
    rest = iter(items)
    found, ahead = list(map(function, islice(rest, 1))), list(islice(rest, 2))
    if (
        len(ahead) < 2
        or threading.current_thread().name.startswith(_NAME)
        or (threads := min(available_cores(), _MOST_THREADS)) == 1
    ):
        return found + list(map(function, chain(ahead, rest)))
    with single_blas(), ThreadPoolExecutor(threads, _NAME) as pool:
        for batch in batched(chain(ahead, rest), 4 * threads):
            found += [x.result() for x in [pool.submit(copy_context().run, function, item) for item in batch]]
    return found
