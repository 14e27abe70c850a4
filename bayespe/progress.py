"""A progress bar on standard error that appears only once a job has proved long."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_PATIENCE = 1.0


@contextmanager
def progress_bar(description: str, total: int, enabled: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the amount done."""
    began = time.monotonic()
    shown: list[Any] = []
    with ExitStack() as stack:

        def update(done: int) -> None:
            if enabled and not shown and time.monotonic() - began > _PATIENCE:
                from rich.console import Console
                from rich.progress import Progress

                bar = stack.enter_context(Progress(console=Console(stderr=True), redirect_stdout=False))
                shown.append((bar, bar.add_task(description, total=total)))
            for bar, task in shown:
                bar.update(task, completed=done)

        yield update
        if shown:
            update(total)
