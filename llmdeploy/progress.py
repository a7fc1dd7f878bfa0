"""llmdeploy's logger, and progress reports on standard error."""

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
def progress_stage(
    title: str, total: float | None, counted: bool = False
) -> Iterator[Callable[[float], None]]:
    """Reports on a long piece of work, and yields a function that adds to the amount done.

    A terminal gets a progress bar. Any other stream gets a line at the start and one at the end.
    Nothing is shown unless the log's level includes INFO.

    With `counted`, the amounts are items. The bar then shows "3/10" instead of a percentage, and
    a stream that is no terminal also gets the count every few seconds.
    """
    console = Console(stderr=True)
    start_time = time.monotonic()
    show_bar = console.is_terminal and log.isEnabledFor(logging.INFO)
    if not show_bar:
        log.info("%s ...", title)
    columns = (
        TextColumn(title, markup=False),
        BarColumn(),
        MofNCompleteColumn() if counted else TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=total)
    last_line_time = start_time

    def advance(amount: float) -> None:
        nonlocal last_line_time
        bar.advance(task, amount)
        if counted and not show_bar and time.monotonic() > last_line_time + _SECONDS_BETWEEN_LINES:
            last_line_time = time.monotonic()
            log.info("%s: %d%s", title, bar.tasks[0].completed, f" of {total}" if total else "")

    with bar if show_bar else nullcontext():
        yield advance
    log.info("%s took %.1f s", title, time.monotonic() - start_time)
