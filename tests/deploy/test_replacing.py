"""Replacing a deployment never leaves its port dead, and never stops another recipe's."""

import json
import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from llmdeploy.deploy import records
from llmdeploy.deploy.changes import name_clash
from llmdeploy.deploy.planning import plan_deployment
from llmdeploy.plans.saved import plan_as_json, save_plan
from tests.kit.processes import COMMAND, environment, raw, run, server, until


@pytest.fixture
def recipes(model_file, free_port, tmp_path, monkeypatch):
    """The paths a/recipe.yaml and b/recipe.yaml. Neither states a name, so both get "recipe"."""
    monkeypatch.setenv("LLMDEPLOY_STATE", str(tmp_path / "state"))
    serving = f"{{context: 64, parallel: 1, port: {free_port}}}"
    paths = [tmp_path / folder / "recipe.yaml" for folder in "ab"]
    for path, model in zip(paths, ("tiny-llama", "tiny-qwen3"), strict=True):
        path.parent.mkdir()
        path.write_text(f"model: {{source: {model_file(model)}}}\nserving: {serving}\n")
    yield paths
    if records.find_record("recipe"):
        run("destroy", "recipe")


def wait_for_served_plan():
    """Waits until the deployment answers a request, and returns the plan that it runs."""
    until(lambda: records.find_record("recipe").status()["state"] == "running", 300)
    record = records.find_record("recipe")
    assert raw(record, "POST", "/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200
    return json.loads(record.plan_file.read_text())


def interrupt_apply(recipe, setting, condition, signal_number, **env):
    """Starts `apply --detach`, and signals it as soon as `condition()` holds.

    The signal goes to its whole process tree, and also to its group, as a terminal's does.
    """
    command = [*COMMAND, "apply", recipe, "--detach", "--set", setting]
    with subprocess.Popen(command, env=environment(**env), start_new_session=True) as process:
        until(condition, 300)
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.send_signal(signal_number)
        os.killpg(process.pid, signal_number)


def test_an_interrupted_replacement_leaves_a_version_serving(recipes):
    a, b = recipes
    assert run("apply", a, "--detach").returncode == 0
    first = records.find_record("recipe")
    refused = run("apply", b, "--detach")
    assert refused.returncode == 2 and str(a) in refused.stderr and "--replace" in refused.stderr
    assert records.find_record("recipe") == first

    # The record becomes one of an older release, which lacks the recipe's path.
    path = records.deployment_folder("recipe") / "record.json"
    path.write_text(first.model_dump_json(exclude={"origin"}))
    interrupt_apply(a, "serving.queue=7", lambda: not first.process(), signal.SIGKILL)
    assert wait_for_served_plan()["serving"]["queue"] == 7

    # Nobody is left to see the new version fail.
    second = records.find_record("recipe")
    broken = {"XLA_FLAGS": "--no-such-flag"}
    interrupt_apply(a, "serving.queue=8", lambda: not second.process(), signal.SIGINT, **broken)
    assert wait_for_served_plan()["serving"]["queue"] == 7
    assert "Restoring the old one" in records.log_file("recipe").read_text()

    # `destroy` does not wait for a replacement, and nothing of it comes back.
    interrupt_apply(
        a, "serving.queue=9", lambda: records.switcher_process("recipe"), signal.SIGTERM
    )
    assert run("destroy", "recipe").returncode == 0 and not records.all_records()


def test_only_a_default_name_clashes(recipes, tmp_path):
    a, b = recipes
    running = plan_deployment(str(a), [])
    record = records.DeploymentRecord(
        name="recipe", run="0", pid=1, rank=0, identity="", memory={}, origin=running.origin
    )
    records.deployment_folder("recipe").mkdir(parents=True)
    record.plan_file.write_text(plan_as_json(running.plan))

    def clashes(path, *settings):
        return bool(name_clash(record, plan_deployment(str(path), list(settings))))

    link = tmp_path / "link"
    link.symlink_to(a.parent)
    assert clashes(b) and not clashes(b, "name=recipe")
    assert not clashes(a, "serving.port=1") and not clashes(link / "recipe.yaml")
    for recipe, expected in ((a, False), (b, True)):
        saved = tmp_path / "p.json"
        save_plan(plan_deployment(str(recipe), ["serving.queue=1"]).plan, saved)
        assert clashes(saved) == expected
    b.write_text(b.read_text() + "name: recipe\n")
    assert not clashes(b)


def test_a_server_in_the_foreground_is_planned_around(recipes):
    a, b = recipes
    capacity = plan_deployment(str(b), []).plan.memory["host"].capacity
    with server(a) as process:
        used = plan_deployment(str(a), []).alone.memory["host"].total
        assert plan_deployment(str(b), []).plan.memory["host"].capacity == capacity - used
        process.kill()
    assert plan_deployment(str(b), []).plan.memory["host"].capacity == capacity
