"""Reads the saved plans in `tests/stored/`. Those of format 1 were written by release 0.2.0."""

import gzip
import json
from pathlib import Path

from llmdeploy.plans.saved import read_plan

STORED = Path(__file__).parents[1] / "stored"


def stored_json(name):
    data = (STORED / name).read_bytes()
    if name.endswith(".gz"):
        data = gzip.decompress(data)
    return json.loads(data)


def open_as_plan(data, folder):
    """Writes JSON data to `plan.json` in the folder, and opens that as a saved plan."""
    path = folder / "plan.json"
    path.write_text(json.dumps(data))
    return read_plan(path)
