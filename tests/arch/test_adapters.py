"""LoRA adapters, against PEFT and against the same change made to the model's own weights."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

import llmdeploy
from llmdeploy import InputError
from llmdeploy.plans.model_identity import model_identity
from llmdeploy.plans.saved import read_plan, save_plan
from tests.kit.editing import header_of, rewrite, stored_tensors
from tests.kit.logits import generate_greedy, random_tokens, recipe
from tests.kit.makers_models import TOKENS
from tests.kit.reference import Reference
from tests.kit.steps import step_outputs


def with_adapters(model, *adapters, kernels="cpu"):
    keys = recipe(model, kernels, context=192, parallel=1)
    keys["model"]["adapters"] = list(adapters)
    return keys


def write_adapter(path, model, names, rank, seed=0):
    """Its alpha is 2. Returns its path, and what it adds to each matrix."""
    header = header_of(model)
    rng = np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, header.architecture)
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 2)
    changes = {}
    for name in names:
        *stack, rows, columns = header.tensors[name].shape
        a = rng.standard_normal((*stack, rank, columns), np.float32) * columns**-0.5
        b = rng.standard_normal((*stack, rows, rank), np.float32) * 0.2
        writer.add_tensor(f"{name}.lora_a", a)
        writer.add_tensor(f"{name}.lora_b", b)
        changes[name] = 2 / rank * b @ a
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path, changes


@pytest.mark.parametrize(
    ("name", "suffix"),
    [("llama-3.1", "lora"), ("llama-3.1", "lora.gguf"), ("phi3", "lora"), ("qwen3.5", "lora")],
)
def test_logits_are_pefts(made_model, name, suffix):
    made = made_model(name)
    expected = np.load(f"{made.folder}.lora.npy")
    plan = llmdeploy.plan(with_adapters(made.gguf, {"source": f"{made.folder}.{suffix}"}))
    error = np.abs(step_outputs(plan, TOKENS) - expected).max()
    assert error < 0.01 * np.abs(made.output - expected).max()


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("tiny-qwen3moe", {"profile": "emulated", "split": "tensor"}),
        ("tiny-qwen3moe", {"profile": "emulated", "split": "expert"}),
        ("tiny-deepseek2", {"profile": "emulated", "split": "layer", "gpu_layers": 2}),
        ("tiny-qwen35", {}),
        ("tiny-gemma4", {}),
    ],
    ids=["tensor split", "expert split", "latent attention", "delta net", "gemma4"],
)
def test_two_adapters_equal_their_sum_in_the_weights(model_file, tmp_path, name, keys):
    model = model_file(name)
    specs = llmdeploy.plan(recipe(model)).model.tensors.values()
    matrices = [spec.name for spec in specs if spec.is_matrix and not spec.is_table]
    first, first_changes = write_adapter(tmp_path / "a.gguf", model, matrices[::2], rank=40, seed=1)
    second, changes = write_adapter(tmp_path / "b.gguf", model, matrices[1:], rank=3, seed=2)
    stored = stored_tensors(model)
    summed = {
        name: stored[name] + first_changes.get(name, 0) - 0.5 * changes.get(name, 0)
        for name in matrices
        if stored[name].dtype == np.float32
    }
    tokens = random_tokens(20)
    expected = Reference(rewrite(model, tmp_path / "sum.gguf", tensors=summed)).logits(tokens)[-1]

    adapters = {"source": first}, {"source": second, "scale": -0.5}
    save_plan(llmdeploy.plan(with_adapters(model, *adapters) | keys), tmp_path / "plan.json")
    with llmdeploy.load(tmp_path / "plan.json") as llm:
        np.testing.assert_allclose(generate_greedy(llm, tokens, 1).logits[0], expected, atol=0.02)
        for pool, actual in llm.memory().items():
            assert actual["weights"] == llm.plan.memory[pool].weights
            assert actual["scratch"] <= llm.plan.memory[pool].scratch


def test_an_adapter_applies_to_a_model_that_is_quantized_first(tiny, tmp_path):
    name = "blk.1.ffn_up.weight"
    adapter, changes = write_adapter(tmp_path / "a.gguf", tiny, [name], rank=2)
    summed = rewrite(
        tiny, tmp_path / "sum.gguf", tensors={name: stored_tensors(tiny)[name] + changes[name]}
    )
    tokens = random_tokens(20)
    expected = Reference(summed).logits(tokens)
    plan = llmdeploy.plan(with_adapters(tiny, {"source": adapter}), ["quantization.weights=F16"])
    error = np.abs(step_outputs(plan, tokens) - expected).max()
    assert error < 0.05 * np.abs(Reference(tiny).logits(tokens) - expected).max()


@pytest.mark.quick
def test_an_adapter_is_found_beside_its_recipe_and_pinned(tiny, tmp_path):
    write_adapter(tmp_path / "style.gguf", tiny, ["blk.0.attn_q.weight"], rank=4)
    path = tmp_path / "recipe.yaml"
    path.write_text(f"model: {{source: {tiny}, adapters: [{{source: style.gguf}}]}}")
    plan = llmdeploy.plan(path)
    assert model_identity(plan) != model_identity(llmdeploy.plan({"model": {"source": tiny}}))
    save_plan(plan, tmp_path / "plan.json")
    assert read_plan(tmp_path / "plan.json").adapters == plan.adapters
    write_adapter(tmp_path / "style.gguf", tiny, ["blk.0.attn_q.weight"], rank=4, seed=1)
    with pytest.raises(InputError, match=r"style\.gguf has changed"):
        llmdeploy.load(tmp_path / "plan.json")


@pytest.mark.quick
def test_what_is_no_adapter_of_this_model_is_refused(tiny, model_file, tmp_path):
    other = model_file("tiny-qwen3")
    of_other, _ = write_adapter(tmp_path / "a.gguf", other, ["blk.0.attn_q.weight"], rank=4)
    of_table, _ = write_adapter(tmp_path / "b.gguf", tiny, ["token_embd.weight"], rank=4)
    for source, message in [
        (tiny, "adapters.0.source: .* is not a LoRA adapter"),
        (of_other, "is for qwen3 models"),
        (of_table, "token_embd.lora_a.weight is not supported"),
    ]:
        with pytest.raises(InputError, match=message):
            llmdeploy.plan(with_adapters(tiny, {"source": source}))


@pytest.mark.parametrize("setting", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_other_kinds_of_peft_adapter_are_refused(made_model, tmp_path, setting):
    made = made_model("llama-3.1")
    folder = shutil.copytree(f"{made.folder}.lora", tmp_path / "adapter")
    config = Path(folder, "adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    with pytest.raises(InputError, match=f"{next(iter(setting))} .* is not supported"):
        llmdeploy.plan(with_adapters(made.gguf, {"source": folder}))
