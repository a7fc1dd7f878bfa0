"""The life of a detached server: its start, its replacement and its end."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil

import llmdeploy
from llmdeploy.deploy import records
from tests.kit.processes import raw, run, until


def status():
    """Returns the one row of `llmdeploy status`."""
    (row,) = json.loads(run("status", "--json").stdout)
    return SimpleNamespace(**row)


def served_context():
    _, props = raw(status(), "GET", "/props")
    return props["default_generation_settings"]["n_ctx"]


def test_a_deployment_starts_once_drains_when_replaced_and_is_restored(recipe, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        # Two commands at once start one server.
        results = list(pool.map(lambda _: run("apply", recipe, "--detach"), range(2)))
        first = status()
        for result in results:
            assert (result.returncode, result.stdout.strip()) == (0, first.url)
        assert sum("nothing to do" in result.stderr for result in results) == 1
        assert (first.name, first.state) == ("my/model 1", "running")
        assert "would change nothing" in run("plan", recipe).stdout

        # Planning takes the server into account, and a plan that does not fit leaves it alone.
        change = "--set", "serving.context=1900"
        assert "serving.context: 2000 -> 1900" in run("plan", recipe, *change).stdout
        other_plan = json.loads(run("plan", recipe, "--json", "--set", "name=other").stdout)
        whole_capacity = llmdeploy.plan(recipe).memory["host"].capacity
        assert other_plan["memory"]["host"]["capacity"] == whole_capacity - first.memory["host"]
        assert run("apply", recipe, "-d", "--set", "serving.cache_tokens=100m").returncode == 3
        assert status() == first

        # A request in flight finishes before the replacement.
        long_request = {"prompt": "a", "ignore_eos": True, "n": 2}
        response = pool.submit(raw, first, "POST", "/v1/completions", long_request)
        until(lambda: "llmdeploy_requests_running 1" in raw(first, "GET", "/metrics")[1])
        assert run("apply", recipe, "-d", *change).returncode == 0
        assert response.result()[1]["usage"]["completion_tokens"] > 3900
    assert served_context() == 1900 and status().pid != first.pid

    # A version that fails to start gives way to the old one.
    failed = run("apply", recipe, "-d", "--set", "profile=emulated", XLA_FLAGS="--no-such-flag")
    assert failed.returncode == 1
    assert "failed to start" in failed.stderr and "restored" in failed.stderr
    assert served_context() == 1900
    assert "nothing to do" in run("apply", recipe, "-d", *change).stderr
    assert "Serving my/model 1" in run("logs", first.name).stdout

    process = psutil.Process(status().pid)
    assert run("destroy", first.name).returncode == 0 and (tmp_path / "m.gguf").exists()
    assert not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    assert run("status", "--json").stdout.strip() == "[]"
    assert run("destroy", first.name).returncode == 2


def test_a_killed_deployment_is_stopped_and_its_reused_pid_is_left_alone(recipe):
    assert run("apply", recipe, "-d").returncode == 0
    os.kill(status().pid, signal.SIGKILL)
    until(lambda: status().state == "stopped")
    with subprocess.Popen(["sleep", "100"]) as stranger:
        records.find_record("my/model 1").model_copy(update={"pid": stranger.pid}).save()
        assert status().pid is None and run("destroy", "my/model 1").returncode == 0
        assert stranger.poll() is None
        stranger.kill()
