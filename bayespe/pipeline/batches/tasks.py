"""Runs tasks here, on a concurrent.futures executor, or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

import cloudpickle

from bayespe.errors import InputError
from bayespe.model.read import read, resolve
from bayespe.model.spec import Spec

#: Tasks that wait or run at one time, so that memory does not grow with their number.
_IN_FLIGHT = 256


class Portable:
    """A model and whatever goes with it, in a form that plain pickle can send. Each worker reads the model once."""

    def __init__(
        self, model: Any, data: Mapping[str, Any] | None = None, extras: Any = None, spec: Spec | None = None
    ) -> None:
        self.model, self.data, self.extras = model if callable(model) else resolve(model), data, extras
        if spec is not None:
            self.spec = spec

    @cached_property
    def spec(self) -> Spec:
        return read(self.model, self.data)

    @cached_property
    def _packed(self) -> bytes:
        return cloudpickle.dumps((self.model, self.data, self.extras))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (self._packed,)


@lru_cache(maxsize=4)
def _unpacked(packed: bytes) -> Portable:
    job = Portable(*cloudpickle.loads(packed))
    job.__dict__["_packed"] = packed
    return job


def run_tasks(
    function: Callable[..., Any], tasks: Iterable[tuple[Any, ...]], executor: Any
) -> Iterator[tuple[int, Any]]:
    """Yields the number and the result of each task as it ends. Dask itself reruns the tasks of a worker that dies."""
    numbered = enumerate(tasks)
    if executor is None:
        yield from ((number, function(*task)) for number, task in numbered)
        return
    if hasattr(executor, "get_executor"):
        executor = executor.get_executor(pure=False)
    if not hasattr(executor, "submit"):
        raise InputError(
            f"executor must be a concurrent.futures executor or a Dask Client, not a {type(executor).__name__}."
        )
    running: dict[Future[Any], int] = {}
    try:
        while True:
            running |= {
                executor.submit(function, *task): number for number, task in islice(numbered, _IN_FLIGHT - len(running))
            }
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    finally:
        for future in running:
            future.cancel()
