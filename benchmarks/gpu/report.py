"""Tables that are rewritten on disk with every result, so that a run cut short still counts."""

import json
import sys
import threading
import time
import traceback
from collections import defaultdict
from contextlib import contextmanager

from llmdeploy.errors import LlmdeployError
from llmdeploy.runner.kernel_check.workers import OutOfTime
from llmdeploy.storage import replacing

CASES, FAILURES, STAGES = "Cases", "Failures", "Stages"


class Report:
    def __init__(self, folder):
        self.folder, self.began = folder, time.monotonic()
        self.tables = defaultdict(dict, {CASES: {}, FAILURES: {}, STAGES: {}})
        self._lock = threading.Lock()
        self.write("failures.log", "")

    def put(self, table, rows):
        """`rows` maps a name to cells. They are merged into any row of that name."""
        with self._lock:
            for name, cells in rows.items():
                self.tables[table].setdefault(name, {}).update(cells)
            self.write("results.json", json.dumps(self.tables, indent=1))
            self.write("report.md", "\n".join(map(self.markdown, self.tables)))

    def fail(self, subject, problem):
        with (self.folder / "failures.log").open("a") as log:
            log.write(f"## {subject}\n{problem}\n\n")
        self.put(FAILURES, {subject: {"problem": str(problem).partition("\n")[0][:160]}})

    @contextmanager
    def stage(self, name):
        """Whatever goes wrong inside is recorded, and the run goes on."""
        start, outcome = time.monotonic(), "done"
        print(f"[{start - self.began:.0f} s] {name}", file=sys.stderr, flush=True)
        try:
            yield
        except OutOfTime:
            outcome = "out of time"
        except Exception as error:
            outcome = "failed"
            self.fail(name, error if isinstance(error, LlmdeployError) else _traced(error))
        self.put(STAGES, {name: {"s": time.monotonic() - start, "outcome": outcome}})

    def markdown(self, table, most=None):
        if not (rows := self.tables[table]):
            return ""
        columns = list(dict.fromkeys(name for cells in rows.values() for name in cells))
        lines = [["", *columns], ["---"] * (len(columns) + 1)]
        for name, cells in list(rows.items())[:most]:
            lines.append([name, *(_shown(cells.get(column)) for column in columns)])
        return f"## {table}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def write(self, name, text):
        with replacing(self.folder / name) as partial:
            partial.write_text(text)


def _traced(error):
    return f"{error!r}\n{''.join(traceback.format_exception(error))}"


def _shown(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value).replace("|", "/")
