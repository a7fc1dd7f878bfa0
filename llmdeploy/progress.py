"""Progress on standard error: a bar on a terminal, a line at each end elsewhere."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

log = logging.getLogger("llmdeploy")
_SECONDS_BETWEEN_LINES = 5


@contextmanager
def stage(
    title: str, total: float | None, counted: bool = False
) -> Iterator[Callable[[float], None]]:
    """Yields a function that reports so much more work done. Silent unless the log is on.

    Work that is `counted` in items also gets a line now and then where there is no terminal.
    """
    console, started = Console(stderr=True), time.monotonic()
    shown = console.is_terminal and log.isEnabledFor(logging.INFO)
    if not shown:
        log.info("%s ...", title)
    columns = (
        TextColumn(title, markup=False),
        BarColumn(),
        MofNCompleteColumn() if counted else TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=total)
    told = started

    def advance(amount: float) -> None:
        nonlocal told
        bar.advance(task, amount)
        if counted and not shown and time.monotonic() > told + _SECONDS_BETWEEN_LINES:
            told = time.monotonic()
            log.info("%s: %d%s", title, bar.tasks[0].completed, f" of {total}" if total else "")

    with bar if shown else nullcontext():
        yield advance
    log.info("%s took %.1f s", title, time.monotonic() - started)
