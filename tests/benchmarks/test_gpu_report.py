"""The GPU benchmark's report."""

import json

import pytest

from benchmarks.gpu.report import Report
from llmdeploy.runner.workers import OutOfTime

pytestmark = pytest.mark.quick


def test_each_stages_outcome_is_on_disk_at_once(tmp_path):
    report = Report(tmp_path)
    with report.stage("good"):
        pass
    with report.stage("late"):
        raise OutOfTime("no time was left")
    with report.stage("broken"):
        raise KeyError("missing")
    stages = json.loads((tmp_path / "results.json").read_text())["Stages"]
    assert [row["outcome"] for row in stages.values()] == ["done", "out of time", "failed"]
    assert "| broken | KeyError('missing') |" in (tmp_path / "report.md").read_text()
    assert "Traceback" in (tmp_path / "failures.log").read_text()
