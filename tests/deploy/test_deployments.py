"""Saved plans, and the life of a detached server."""

import json
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import llmdeploy
from llmdeploy.deploy import records
from llmdeploy.plans.saved import read_plan
from tests.kit.processes import raw, run, until

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def recipe(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMDEPLOY_STATE", str(tmp_path / "state"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shutil.copy(tiny, tmp_path / "m.gguf")
    serving = f"{{context: 2000, parallel: 1, port: {port}}}"
    (path := tmp_path / "r.yaml").write_text(
        f"name: my/model 1\nmodel: {{source: m.gguf}}\nserving: {serving}"
    )
    yield path
    for record in records.every_record():
        if process := record.process():
            process.kill()


def status():
    (row,) = json.loads(run("status", "--json").stdout)
    return SimpleNamespace(**row)


def context_served():
    return raw(status(), "GET", "/props")[1]["default_generation_settings"]["n_ctx"]


def test_a_deployment_converges_is_replaced_gently_and_is_restored(recipe, tiny, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(lambda _: run("apply", recipe, "--detach"), range(2)))
        first = status()
        assert [(done.returncode, done.stdout.strip()) for done in both] == [(0, first.url)] * 2
        assert sum("nothing to do" in done.stderr for done in both) == 1
        assert (first.name, first.state) == ("my/model 1", "running")
        assert "would change nothing" in run("plan", recipe).stdout

        change = "--set", "serving.context=1900"
        assert "serving.context: 2000 -> 1900" in run("plan", recipe, *change).stdout
        other = json.loads(run("plan", recipe, "--json", "--set", "name=other").stdout)["memory"][
            "host"
        ]
        assert (
            other["capacity"]
            == llmdeploy.plan(recipe).memory["host"].capacity - first.memory["host"]
        )
        assert run("apply", recipe, "-d", "--set", "serving.cache_tokens=100m").returncode == 3
        assert status() == first

        long = {"prompt": "a", "ignore_eos": True, "n": 2}
        answer = pool.submit(raw, first, "POST", "/v1/completions", long)
        until(lambda: "llmdeploy_requests_running 1" in raw(first, "GET", "/metrics")[1])
        assert run("apply", recipe, "-d", *change).returncode == 0
        assert answer.result()[1]["usage"]["completion_tokens"] > 3900
    assert context_served() == 1900 and status().pid != first.pid

    failed = run("apply", recipe, "-d", "--set", "profile=emulated", XLA_FLAGS="--no-such-flag")
    assert (
        failed.returncode == 1
        and "failed to start" in failed.stderr
        and "restored" in failed.stderr
    )
    assert (
        context_served() == 1900 and "nothing to do" in run("apply", recipe, "-d", *change).stderr
    )
    assert "Serving my/model 1" in run("logs", first.name).stdout

    process = psutil.Process(status().pid)
    assert run("destroy", first.name).returncode == 0 and (tmp_path / "m.gguf").exists()
    assert not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    assert (
        run("status", "--json").stdout.strip() == "[]"
        and run("destroy", first.name).returncode == 2
    )


def test_a_killed_deployment_is_stopped_and_its_reused_pid_is_left_alone(recipe):
    assert run("apply", recipe, "-d").returncode == 0
    os.kill(status().pid, signal.SIGKILL)
    until(lambda: status().state == "stopped")
    with subprocess.Popen(["sleep", "100"]) as stranger:
        records.find("my/model 1").model_copy(update={"pid": stranger.pid}).save()
        assert status().pid is None and run("destroy", "my/model 1").returncode == 0
        assert stranger.poll() is None
        stranger.kill()


def test_a_saved_plan_repeats_and_notices_a_changed_model(recipe, tmp_path):
    first, second = tmp_path / "a.json", tmp_path / "b.json"
    for seed, path in enumerate((first, second)):
        assert (
            run(
                "plan",
                recipe,
                "--out",
                path,
                "--set",
                "serving.mode=batch",
                PYTHONHASHSEED=str(seed),
            ).returncode
            == 0
        )
    assert first.read_bytes() == second.read_bytes()
    assert run("plan", recipe, "--out", recipe).returncode == 2 and "name:" in recipe.read_text()

    second.write_text(first.read_text().replace("\n", "\r\n"), "utf-8-sig")
    assert read_plan(second) == read_plan(first)
    done = run("apply", second, stdin=b'{"prompt": "a", "max_tokens": 1}')
    assert json.loads(done.stdout)["response"]["body"]["model"] == "my/model 1"

    with (tmp_path / "m.gguf").open("r+b") as model:
        model.seek(5_000_001)
        model.write(b"other")
    done = run("apply", first)
    assert done.returncode == 2 and "m.gguf has changed since" in done.stderr
    second.write_text(first.read_text().replace('"format": 1', '"format": 9'))
    assert "format 9" in run("apply", second).stderr


def test_what_format_1_stored_still_opens_whole():
    record = json.loads((STORED / "record-1.json").read_text())

    def holds(now, then):
        return (
            all(holds(now[key], value) for key, value in then.items())
            if isinstance(then, dict)
            else now == then
        )

    assert holds(records.Record.model_validate(record).model_dump(), record)
