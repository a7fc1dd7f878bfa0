"""Checking the machine, and opening a plan's devices."""

import pytest

import llmdeploy
from llmdeploy.errors import InputError, MachineError
from llmdeploy.runner.backend import describe_devices, open_devices, start_platform
from llmdeploy.runner.machine_check import check_machine

pytestmark = pytest.mark.quick


def test_emulated_gpus_are_cpu_devices_of_their_own(tiny_recipe):
    plan = llmdeploy.plan(tiny_recipe, ["profile=emulated", "split=tensor"])
    devices = open_devices(plan)
    assert len(devices.gpus) == len(plan.profile.cards) and devices.cpu not in devices.gpus
    assert describe_devices(plan, devices).startswith(f"emulated ({len(devices.gpus)} x cpu)")


def test_a_backend_that_cannot_start_is_named():
    with pytest.raises(MachineError, match="JAX's absent backend failed to start"):
        start_platform("absent", rank=0)


def test_the_machine_check_refuses_an_open_coordinator(tiny_recipe):
    cluster = "profile.cluster={hosts: 2, coordinator: 'first:1', bandwidth: 10 GB/s}"
    with pytest.raises(InputError, match="could join as a host"):
        check_machine(llmdeploy.plan(tiny_recipe, ["profile=emulated", cluster]))
