"""`model.rope` and `model.pooling`, which change the settings that a file states."""

import pytest

import llmdeploy
from llmdeploy import InputError
from llmdeploy.plans.model_identity import model_identity
from llmdeploy.plans.saved import read_plan, save_plan

pytestmark = pytest.mark.quick


def plan_with(path, **model_keys):
    return llmdeploy.plan({"model": {"source": path, **model_keys}})


def test_scaling_lengthens_the_default_context_and_is_saved(model_file, tmp_path):
    path = model_file("tiny-qwen3")
    plan = plan_with(path, rope={"scaling": "yarn", "factor": 4})
    assert (plan.capacity.context, plan.notices) == (4 * 4096, ())
    assert plan.model.layers[0].blocks[0].rope.yarn.original_context_length == 4096
    assert model_identity(plan) != model_identity(plan_with(path))
    save_plan(plan, tmp_path / "plan.json")
    assert read_plan(tmp_path / "plan.json").model == plan.model


def test_a_files_yarn_can_be_turned_off(model_file):
    model = plan_with(model_file("tiny-gpt-oss"), rope={"scaling": "none"}).model
    rope = model.layers[0].blocks[0].rope
    assert (rope.yarn, rope.scaling_factor, rope.mscale) == (None, 1, 1)


def test_scaling_needs_a_factor(tiny):
    with pytest.raises(InputError, match="scaling: yarn needs a factor"):
        plan_with(tiny, rope={"scaling": "yarn"})


def test_a_language_model_can_pool_and_then_keeps_one_layers_cache(tiny):
    plan = plan_with(tiny, pooling="last")
    assert plan.model.pooling_head.output_size == 256
    assert len(plan.layers_with_state) == 1
    assert not plan.tensors["output.weight"].bytes
