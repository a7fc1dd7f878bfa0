"""The parts of checking and tuning that need no Pallas, on the gemm kernels."""

import pytest

import llmdeploy
from llmdeploy.tune.command import count_calls
from llmdeploy.tune.on_card import check_call, time_call
from llmdeploy.tune.roofline import minimum_work
from tests.kit import micro_models

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("operation", ["project", "attend"])
def test_a_call_is_checked_and_each_program_is_timed_once(tmp_path, operation):
    model = micro_models.write("tiny-llama", tmp_path / "micro.gguf")
    recipe = {"model": {"source": model}, "profile": "emulated", "kernels": "gemm"}
    plan = llmdeploy.plan(recipe, ["serving.context=64", "serving.parallel=1"])
    call = next(call for call in count_calls(plan, [1]) if call.operation == operation)
    assert check_call(plan.kernels, call) is None
    timing = time_call(plan.kernels, call, timed_programs=())
    assert timing.seconds > 0 and minimum_work(call).roofline_seconds(plan.profile) > 0
    assert time_call(plan.kernels, call, timed_programs=[timing.program_digest]).seconds is None
