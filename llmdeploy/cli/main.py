"""The `llmdeploy` command. Results go to standard output, and all else to standard error."""

import io
import json
import logging
import os
import signal
import sys
from contextlib import suppress
from typing import cast

import typer
from rich.console import Console

from llmdeploy.cli import deployments, import_export, performance, profiles, render
from llmdeploy.credentials import hide_from_process_list, redact_credentials
from llmdeploy.errors import LlmdeployError
from llmdeploy.progress import log
from llmdeploy.spec.recipe import json_schema

app = typer.Typer(
    help="Plan and serve quantized GGUF models from a recipe.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(performance.bench)
app.command()(performance.tune)
app.add_typer(deployments.commands)
app.add_typer(import_export.commands)
app.add_typer(profiles.commands, name="profile")


@app.command()
def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    print(json.dumps(json_schema(), indent=1))


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        render.show_message(record.getMessage(), prominent=record.levelno >= logging.WARNING)


def main() -> None:
    hide_from_process_list()
    for stream in (sys.stdout, sys.stderr):
        cast(io.TextIOWrapper, stream).reconfigure(encoding="utf-8", errors="backslashreplace")
    log.addHandler(_StderrHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    # SIGTERM becomes an exception, so that a half-written file is removed on the way out.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        app()  # It always raises, even if it succeeds.
    except (LlmdeployError, OSError) as error:
        # An OSError is not redacted yet, and may quote a URL that was taken for a path.
        message = redact_credentials(f"error: {error}")
        Console(stderr=True).print(message, markup=False, highlight=False, soft_wrap=True)
        status = error.status if isinstance(error, LlmdeployError) else 1
    except SystemExit as system_exit:
        if not system_exit.code or not isinstance(system_exit.code, int):
            raise
        status = system_exit.code
    # After a failure, the process ends at once. Python's own shutdown would wait for threads that
    # are still compiling, or for a host that is lost. All `finally` blocks have run by here.
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)
