"""A plan that fills a card fits it, also beside other programs and other deployments."""

import json
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest

import llmdeploy
from llmdeploy.deploy import records
from llmdeploy.deploy.planning import memory_by_pool, plan_deployment
from llmdeploy.planner.occupancy import beside_others, plan_here
from llmdeploy.plans.saved import plan_as_json
from llmdeploy.runner.machine_check import allocator_settings
from llmdeploy.spec.loading import load_recipe
from tests.kit import gpu_machine, processes
from tests.kit.gpu_machine import CARDS, MIB, RTX_4090, SETTINGS

CUDA_CONTEXT_MIB = 520  # CUDA takes this outside XLA's pool.
MARGIN_MIB = 200
UNKNOWN_PID = 1  # This is no deployment's process.


@pytest.fixture
def install_cards(tmp_path, monkeypatch):
    return gpu_machine.card_installer(tmp_path, monkeypatch)


@pytest.fixture
def big_recipe(tmp_path, model_file):
    return gpu_machine.write_big_recipe(tmp_path, model_file)


@pytest.fixture
def start_deployment():
    """Starts an idle process, records it as a deployment, and returns its pid."""
    with ExitStack() as stack:

        def start(name, gpu_mib, ready=True):
            memory = {"gpu:0": gpu_mib * MIB}
            record = records.DeploymentRecord(
                name=name, run="1", pid=1, rank=0, identity="", memory=memory
            )
            records.deployment_folder(name).mkdir(parents=True)
            if ready:
                record.ready_file.touch()
            # A deployment's process is recognized by having its plan file open.
            with record.plan_file.open("w") as plan_file:
                command = [sys.executable, "-c", "import sys; sys.stdin.read()"]
                process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=plan_file)
            stack.enter_context(process)
            record.model_copy(update={"pid": process.pid}).save()
            return process.pid

        yield start


def gpu_capacity(plan):
    return plan.memory["gpu:0"].capacity


def assert_runs_on(plan, card):
    """XLA's pool must hold the plan's arrays, and leave room for CUDA's context and the code."""
    fraction = float(allocator_settings(plan, 0, {})["XLA_CLIENT_MEM_FRACTION"])
    xla_pool_mib = fraction * (card.total - card.reserved)
    planned = plan.memory["gpu:0"]
    arrays_mib = (planned.weights + planned.cache + planned.scratch) / MIB
    assert plan.fits
    assert xla_pool_mib >= arrays_mib + MARGIN_MIB
    assert xla_pool_mib + CUDA_CONTEXT_MIB + MARGIN_MIB <= card.free


@pytest.mark.quick
@pytest.mark.parametrize("detected", [False, True], ids=["built-in profile", "detected profile"])
@pytest.mark.parametrize("name", CARDS)
def test_a_plan_that_fills_a_card_fits_it(install_cards, model_file, name, detected):
    card = CARDS[name]
    install_cards(card)
    recipe = {"model": {"source": model_file("llama-3-8b", layers=2)}, "serving": {"context": 2048}}
    profile = "auto" if detected else name
    plan = llmdeploy.plan(recipe, [f"profile={profile}", "profile.host.memory=64 GiB"])

    pool = plan.memory["gpu:0"]
    unused = pool.capacity - pool.total
    full_pool = pool.model_copy(update={"cache": pool.cache + unused})
    full_plan = plan.model_copy(update={"memory": plan.memory | {"gpu:0": full_pool}})
    assert_runs_on(full_plan, card)
    assert full_pool.total / MIB > 0.99 * card.free


@pytest.mark.parametrize("profile", [pytest.param("auto", marks=pytest.mark.quick), "rtx-4090"])
def test_a_plan_leaves_other_programs_their_memory(install_cards, big_recipe, profile):
    card = replace(RTX_4090, processes={UNKNOWN_PID: 3000}, unlisted=700)
    install_cards(card)
    settings = [f"profile={profile}", *SETTINGS]
    desired = plan_deployment(big_recipe, settings)
    assert_runs_on(desired.plan, card)
    assert gpu_capacity(desired.plan) / MIB > card.free - 400
    assert desired.plan.notices[-1] == "Other programs hold 3.61 GiB of gpu:0."
    assert plan_here(load_recipe(big_recipe, settings)) == desired.plan

    # The plan for an empty machine cannot start here.
    with pytest.raises(llmdeploy.MachineError, match="other programs hold 3.61 GiB"):
        allocator_settings(desired.alone, 0, {})
    assert not beside_others(desired.alone, None).fits

    # A detached server reads its saved plan a moment later, when the desktop has grown a little.
    install_cards(replace(card, unlisted=800))
    assert beside_others(desired.plan, None).fits
    assert plan_deployment(big_recipe, settings).identity() == desired.identity()


def test_the_command_line_says_what_other_programs_hold(install_cards, big_recipe):
    install_cards(replace(RTX_4090, unlisted=4096))
    settings = processes.settings("profile=rtx-4090", *SETTINGS)
    result = processes.run("plan", big_recipe, "--json", *settings)
    assert result.returncode == 0
    assert "Other programs hold 4.00 GiB of gpu:0" in result.stderr
    assert json.loads(result.stdout)["memory"]["gpu:0"]["capacity"] < (RTX_4090.total - 4096) * MIB


def test_a_plan_for_another_card_ignores_this_one(install_cards, big_recipe):
    install_cards(replace(RTX_4090, name="NVIDIA GeForce RTX 4060", total=8188, unlisted=2000))
    desired = plan_deployment(big_recipe, ["profile=rtx-4090", *SETTINGS])
    assert desired.plan.memory["gpu:0"] == desired.alone.memory["gpu:0"]


@pytest.mark.parametrize(
    ("ready", "driver_lists_pid", "allocated_mib"),
    [(True, True, 5900), (True, False, 5900), (False, True, 5900), (False, True, 0)],
)
def test_a_deployment_is_counted_once(
    install_cards, start_deployment, big_recipe, ready, driver_lists_pid, allocated_mib
):
    pid = start_deployment("other", gpu_mib=6000, ready=ready)
    listed_pid = pid if driver_lists_pid else UNKNOWN_PID
    install_cards(replace(RTX_4090, processes={listed_pid: allocated_mib}))
    desired = plan_deployment(big_recipe, SETTINGS)
    assert gpu_capacity(desired.alone) - gpu_capacity(desired.plan) == 6000 * MIB
    assert desired.plan.notices[-1] == "Other deployments (other) hold 5.86 GiB of gpu:0."
    # The new deployment's own process checks the plan again, and knows of no other deployments.
    assert beside_others(desired.plan, None, []).fits


@pytest.mark.parametrize("driver_lists_pid", [True, False])
def test_a_replaced_deployment_gives_its_memory_back(
    install_cards, start_deployment, big_recipe, driver_lists_pid
):
    install_cards(RTX_4090)
    planned_mib = memory_by_pool(plan_deployment(big_recipe, SETTINGS).plan, 0)["gpu:0"] // MIB
    pid = start_deployment("big", gpu_mib=planned_mib)
    listed_pid = pid if driver_lists_pid else UNKNOWN_PID
    install_cards(replace(RTX_4090, processes={listed_pid: planned_mib - 100}))

    replacement = plan_deployment(big_recipe, SETTINGS)
    assert replacement.plan.memory["gpu:0"] == replacement.alone.memory["gpu:0"]
    addition = plan_deployment(big_recipe, SETTINGS, replacing=False)
    assert gpu_capacity(addition.plan) < 2000 * MIB


def test_a_saved_plan_does_not_make_room_for_a_deployment_twice(
    install_cards, start_deployment, big_recipe, tmp_path
):
    pid = start_deployment("other", gpu_mib=6000)
    install_cards(replace(RTX_4090, processes={pid: 5900}))
    saved = tmp_path / "plan.json"
    saved.write_text(plan_as_json(plan_deployment(big_recipe, SETTINGS).plan))
    assert plan_deployment(str(saved), []).plan.fits
