"""Progress on standard error: a bar on a terminal, a line at each end elsewhere."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

log = logging.getLogger("llmdeploy")


@contextmanager
def stage(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that reports so much more work done. Silent unless the log is on."""
    console, started = Console(stderr=True), time.monotonic()
    shown = console.is_terminal and log.isEnabledFor(logging.INFO)
    if not shown:
        log.info("%s ...", title)
    columns = (
        TextColumn(title, markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=total)
    with bar if shown else nullcontext():
        yield lambda amount: bar.advance(task, amount)
    log.info("%s took %.1f s", title, time.monotonic() - started)
