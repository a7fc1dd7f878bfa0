"""Trials pass right kernels and catch wrong ones, with the kernels in the emulator."""

import jax
import pytest

from llmdeploy.runner.kernel_check.trials import make_trials
from llmdeploy.tune.search import with_route
from tests.runner.kernel_check.plans import emulated_plan, first_call

pytestmark = pytest.mark.gpu_kernels


def run_trials(kernels, call):
    """Returns what is wrong with each of the call's trials, or None."""
    cpu = jax.devices("cpu")[0]
    return [trial.find_problem(trial.compile(cpu), cpu) for trial in make_trials(kernels, call)]


@pytest.mark.parametrize(
    ("name", "setting", "operation", "tokens"),
    [
        ("tiny-gemma4", "quantization.kv_cache=q4_0", "attend", 4),
        ("tiny-deepseek2", "split=expert", "fused_moe", 1),
        ("tiny-deepseek2", "split=tensor", "project_heads", 1),
        ("tiny-qwen35-mtp", "serving.speculative.type=mtp", "delta_rule", 4),
    ],
)
def test_right_kernels_pass(model_file, name, setting, operation, tokens):
    plan = emulated_plan(model_file(name), setting)
    assert not any(run_trials(plan.kernels, first_call(plan, operation, tokens)))


def test_a_cache_that_is_not_written_is_found(tiny, monkeypatch):
    from pallas_kernels.mosaic.ops import MosaicOps

    attend = MosaicOps.attend

    def attend_without_writing(self, qkv, cache, heads, metadata, sinks, norms):
        return attend(self, qkv, cache, heads, metadata, sinks, norms)[0], cache

    plan = emulated_plan(tiny)
    call = first_call(plan, "attend", 4)
    monkeypatch.setattr(MosaicOps, "attend", attend_without_writing)
    assert "differs from the reference" in run_trials(plan.kernels, call)[0]


def test_dependent_launch_is_checked_behind_another_kernel(tiny):
    plan = emulated_plan(tiny)
    call = first_call(plan, "project", 1)
    dependent_launch = with_route(plan.kernels, call, "matvec with dependent launch")
    for kernels, launches in ((plan.kernels, 1), (dependent_launch, 2)):
        (trial,) = make_trials(kernels, call)
        assert trial.compile(jax.devices("cpu")[0]).as_text().count("custom-call(") == launches
    assert run_trials(dependent_launch, call) == [None]


def test_a_large_mlp_is_checked_in_halves(tiny, monkeypatch):
    monkeypatch.setattr("llmdeploy.runner.kernel_check.shrinking._MAX_WHOLE_MLP_BYTES", 0)
    plan = emulated_plan(tiny)
    assert run_trials(plan.kernels, first_call(plan, "feed_forward", 1)) == [None, None]
