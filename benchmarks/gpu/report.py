"""Tables that are rewritten on disk with every result, so that a run cut short still counts."""

import json
import sys
import threading
import time
import traceback
from collections import defaultdict
from contextlib import contextmanager

from llmdeploy.errors import LlmdeployError
from llmdeploy.runner.workers import OutOfTime
from llmdeploy.storage import atomic_write

# The titles of the tables that every run may have.
CASES = "Cases"
FAILURES = "Failures"
MODELS = "Models"
SERVING = "Serving"
STAGES = "Stages"
_MAX_PROBLEM_CHARS = 160  # in the table; failures.log has the whole text


class Report:
    """`tables` maps a title to rows by name, and a row maps a column's name to a value."""

    def __init__(self, folder):
        self.folder = folder
        self.start_time = time.monotonic()
        self.tables = defaultdict(dict, {CASES: {}, FAILURES: {}, STAGES: {}})
        self._lock = threading.Lock()
        self._write("failures.log", "")

    def add_rows(self, table, rows):
        """The cells of each row are merged into any earlier row of that name."""
        with self._lock:
            for name, cells in rows.items():
                self.tables[table].setdefault(name, {}).update(cells)
            self._write("results.json", json.dumps(self.tables, indent=1))
            self._write("report.md", "\n".join(map(self.markdown, self.tables)))

    def add_failure(self, name, problem):
        with (self.folder / "failures.log").open("a") as log:
            log.write(f"## {name}\n{problem}\n\n")
        first_line = str(problem).partition("\n")[0]
        self.add_rows(FAILURES, {name: {"problem": first_line[:_MAX_PROBLEM_CHARS]}})

    @contextmanager
    def stage(self, name):
        """Times the block. Whatever goes wrong inside is recorded, and the run goes on."""
        start = time.monotonic()
        print(f"[{start - self.start_time:.0f} s] {name}", file=sys.stderr, flush=True)
        try:
            yield
            outcome = "done"
        except OutOfTime:
            outcome = "out of time"
        except LlmdeployError as error:
            outcome = "failed"
            self.add_failure(name, error)
        except Exception as error:
            outcome = "failed"
            self.add_failure(name, f"{error!r}\n{traceback.format_exc()}")
        self.add_rows(STAGES, {name: {"s": time.monotonic() - start, "outcome": outcome}})

    def markdown(self, table, max_rows=None):
        rows = self.tables[table]
        if not rows:
            return ""
        columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
        lines = [["", *columns], ["---"] * (len(columns) + 1)]
        for name, cells in list(rows.items())[:max_rows]:
            lines.append([name, *(_format_cell(cells.get(column)) for column in columns)])
        return f"## {table}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def _write(self, name, text):
        with atomic_write(self.folder / name) as temporary:
            temporary.write_text(text)


def _format_cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value).replace("|", "/")
