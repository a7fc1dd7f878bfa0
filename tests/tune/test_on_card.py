"""Every call of every kind of plan can be counted, timed and checked."""

from collections import Counter

import pytest

import llmdeploy
from llmdeploy.runner.kernel_check.op_call import OpCall
from llmdeploy.runner.kernel_check.plan_calls import step_calls
from llmdeploy.runner.kernel_check.random_inputs import RandomInputs
from llmdeploy.runner.kernel_check.shrinking import small_versions
from llmdeploy.tune import on_card
from llmdeploy.tune.command import count_calls
from llmdeploy.tune.roofline import minimum_work
from tests.kit import make_gguf, projectors

pytestmark = pytest.mark.gpu_kernels


def make_plan(path, *settings, profile="h100", **model):
    serving = {"context": 256, "parallel": 2}
    recipe = {"model": {"source": path, **model}, "profile": profile, "serving": serving}
    return llmdeploy.plan(recipe, settings)


TWO_CARDS = "profile.gpus.0.count=2"


PLANS = [
    *((name, []) for name in make_gguf.TINY),
    ("tiny-qwen35-mtp", ["serving.speculative.type=mtp"]),
    ("tiny-llama", [TWO_CARDS, "split=tensor"]),
    ("tiny-qwen35moe", [TWO_CARDS, "split=layer"]),
    ("tiny-deepseek2", [TWO_CARDS, "split=expert"]),
    ("tiny-gpt-oss", ["placement=[{match: '*_exps.weight', to: host}]"]),
    ("tiny-qwen3moe", ["placement=[{match: '*down_exps.weight', to: cpu}]"]),
]


def assert_ready_to_measure(plan, calls):
    """Every call gets inputs of its own shapes, to be timed with and to be checked with."""
    for call in calls:
        chain = on_card.CallChain(plan.kernels, call)
        shared, copies = chain.make_inputs()
        assert OpCall.create(call.operation, shared | {chain.copied_name: copies[0]}) == chain.call
        assert minimum_work(call).roofline_seconds(plan.profile) > 0
        for _, small in small_versions(plan.kernels, call):
            inputs = RandomInputs(small)
            assert (
                OpCall.create(call.operation, inputs.initial_arguments | inputs.step_arguments(1))
                == small
            )


@pytest.mark.parametrize(("name", "settings"), PLANS, ids=str)
def test_every_architecture_split_and_placement(model_file, name, settings):
    plan = make_plan(model_file(name), *settings)
    call_counts = count_calls(plan, [1, 64])
    mixer_counts = [
        n for call, n in call_counts.items() if call.num_tokens == 1 and call.state_name
    ]
    assert sum(mixer_counts) >= len(plan.model.layers)
    assert_ready_to_measure(plan, call_counts)


def test_calls_are_counted_in_each_layer_and_only_on_gpus(model_file):
    def operations(*settings):
        plan = make_plan(model_file("tiny-gpt-oss"), *settings)
        return Counter(call.operation for call in step_calls(plan, plan.capacity.steps[0]))

    assert operations() == {"take_rows": 1, "project": 13, "attend": 4, "fused_moe": 4}
    on_cpu = "placement=[{match: '*_exps.weight', layers: 1-3, to: cpu}]"
    assert operations(on_cpu)["fused_moe"] == 1


def test_a_projector_is_tuned_too(model_file, tmp_path):
    model = model_file("tiny-gemma4")
    vision = projectors.TINY[projectors.GEMMA]
    projector = projectors.write(tmp_path / "projector.gguf", vision, 256)
    plan = make_plan(model, "serving.context=1k", projector=str(projector))
    text_only = plan.model_copy(update={"projector": None})
    projector_calls = count_calls(plan).keys() - count_calls(text_only).keys()
    assert {call.operation for call in projector_calls} == {"project", "attend", "feed_forward"}
    assert_ready_to_measure(plan, projector_calls)
