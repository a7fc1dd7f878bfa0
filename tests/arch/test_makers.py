"""Every architecture against transformers, on tiny models that llama.cpp's script has converted."""

import math

import numpy as np
import pytest

import llmdeploy
from llmdeploy.arch.registry import MODEL_FAMILIES
from llmdeploy.checkpoint.folders import LocalFolder
from llmdeploy.checkpoint.safetensors_header import read_tensor_infos
from llmdeploy.images.loading import PromptImage
from tests.kit.editing import header_of, rewrite
from tests.kit.logits import generate_greedy, recipe
from tests.kit.makers_models import (
    IMAGE_GRID,
    IMAGE_START,
    MODELS,
    TOKENS,
    WITH_PROJECTOR,
    random_pixels,
)
from tests.kit.steps import step_outputs

CONTEXT = 192
LANGUAGE_MODELS = [name for name, model in MODELS.items() if model.output == "logits"]
POOLING_MODELS = [name for name in MODELS if name not in LANGUAGE_MODELS]
# Each has a block, or a use of one, that the test kit's own tiny models lack.
NEW_BLOCKS = [
    "smollm3", "ministral3", "phi3-window", "phi4-mini", "qwen3-next", "gemma4-e-wide",
    "glm4-moe-air", "minimax-m2", "granite-moe", "granite-hybrid-moe", "nemotron-h-moe", "lfm2-moe",
    "deepseek32", "glm-dsa-shared",
]  # fmt: skip


def source_of(name, made):
    return made.folder if MODELS[name].lost_in_gguf else made.gguf


def error_of(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_logits_are_transformers(made_model, name):
    made = made_model(name)
    plan = llmdeploy.plan(recipe(source_of(name, made), context=CONTEXT, parallel=1))
    assert error_of(step_outputs(plan, TOKENS), made.output) < 1e-4


@pytest.mark.parametrize("name", POOLING_MODELS)
def test_embeddings_and_scores_are_transformers(made_model, name):
    made = made_model(name)
    keys = recipe(source_of(name, made), context=CONTEXT, parallel=1)
    plan = llmdeploy.plan(keys, ["quantization.weights=F32"])
    (actual,) = step_outputs(plan, TOKENS, chunk_tokens=CONTEXT, logit_rows=1)
    expected = made.output
    if MODELS[name].output == "embedding":
        actual = actual / np.linalg.norm(actual)
    elif len(expected) == 2:  # the logits of "yes" and "no"
        expected = np.exp(expected[0]) / np.exp(expected).sum()
    assert error_of(actual, expected) < 1e-4


@pytest.mark.parametrize("name", NEW_BLOCKS)
@pytest.mark.parametrize(
    "keys",
    [
        {"kernels": "cpu"},
        {"kernels": "gemm", "profile": "emulated"},
        {"kernels": "cpu", "profile": "emulated", "split": "tensor"},
        {"kernels": "cpu", "profile": "emulated", "split": "layer", "gpu_layers": 3},
    ],
    ids=["cpu", "gemm", "tensor split", "layer split"],
)
def test_the_engine_prefills_resumes_and_decodes(made_model, unchecked_kernels, name, keys):
    made = made_model(name)
    tolerance = 0.1 if keys["kernels"] == "gemm" else 1e-3  # float16 activations can change a route
    with llmdeploy.load(recipe(made.gguf, context=CONTEXT, parallel=1) | keys) as llm:
        # The second resumes from the prefix cache, and the third leaves one token to decode.
        for length in (128, 149, 129):
            result = generate_greedy(llm, TOKENS[:length], 1)
            assert error_of(result.logits[0], made.output[length - 1]) < tolerance
        assert result.output.num_cached_tokens >= 64
        for pool, actual in llm.memory().items():
            planned = llm.plan.memory[pool]
            assert (actual["weights"], actual["cache"]) == (planned.weights, planned.cache)
            assert actual["scratch"] <= planned.scratch


@pytest.mark.parametrize(
    "keys",
    [
        {"kernels": "gemm"},
        {"split": "tensor"},
        {"placement": [{"regex": "attn_[qkv]", "to": "cpu"}]},
    ],
    ids=["gemm", "tensor split", "placed"],
)
def test_the_engine_embeds_on_emulated_gpus(made_model, keys):
    made = made_model("gemma-embedding")
    keys = recipe(made.gguf, "cpu", context=CONTEXT) | {"profile": "emulated"} | keys
    with llmdeploy.load(keys) as llm:
        vectors = llm.embed([TOKENS[:70], TOKENS, TOKENS[:3]])
    assert vectors[1] @ made.output > 0.9999


@pytest.mark.gpu_kernels
@pytest.mark.parametrize("name", ["phi4-mini", "qwen3-next", "gemma4-e-wide", "minimax-m2"])
def test_the_pallas_kernels_give_transformers_logits(made_model, mosaic, name):
    made = made_model(name)
    keys = recipe(made.gguf, "pallas", "f16", context=CONTEXT, parallel=1) | {"profile": "rtx-3090"}
    (logits,) = step_outputs(llmdeploy.plan(keys), TOKENS[:3], 4, mosaic(), logit_rows=1)
    assert error_of(logits, made.output[2]) < 0.02


@pytest.mark.parametrize("name", WITH_PROJECTOR)
def test_logits_after_an_image_are_transformers(made_model, name):
    made = made_model(name)
    keys = recipe(made.gguf, "cpu", "f32", context=CONTEXT, parallel=1)
    keys["model"] |= {"projector": f"{made.folder}.mmproj.gguf", "image_tokens": 16}
    rows, columns = IMAGE_GRID
    image = PromptImage(random_pixels, columns, rows, digest=bytes(range(32)), start=IMAGE_START)
    prompt = TOKENS[:IMAGE_START] + image.ids() + TOKENS[IMAGE_START:]
    with llmdeploy.load(keys) as llm:
        (logits,) = generate_greedy(llm, prompt, 1, [image]).logits
    assert error_of(logits, np.load(f"{made.folder}.image.npy")) < 1e-4


def test_qwen3_nexts_first_files_have_one_input_matrix(made_model, tmp_path):
    """It is the checkpoint's own, as llama.cpp's script once left it."""
    made = made_model("qwen3-next")
    folder = LocalFolder(made.folder)
    tensors = {}
    for name, info in read_tensor_infos(folder, "model.safetensors").items():
        if name.endswith("in_proj_qkvz.weight"):
            path = folder.fetch(info.file)
            values = np.fromfile(path, np.float32, math.prod(info.shape), offset=info.offset)
            layer = f"blk.{name.split('.')[2]}"
            tensors[f"{layer}.ssm_in.weight"] = values.reshape(info.shape)
            tensors |= dict.fromkeys([f"{layer}.attn_qkv.weight", f"{layer}.attn_gate.weight"])
    path = rewrite(made.gguf, tmp_path / "model.gguf", tensors=tensors)
    plan = llmdeploy.plan(recipe(path, "cpu", context=CONTEXT, parallel=1))
    assert "blk.0.ssm_in.weight" in plan.tensors
    assert error_of(step_outputs(plan, TOKENS), made.output) < 1e-4


def test_a_recipe_can_add_yarn(made_model):
    """Both models have the same weights, as the same seed made them."""
    keys = recipe(made_model("qwen3").gguf, "cpu", context=CONTEXT, parallel=1)
    keys["model"]["rope"] = {"scaling": "yarn", "factor": 32, "original_context": 128}
    logits = step_outputs(llmdeploy.plan(keys), TOKENS)
    assert error_of(logits, made_model("qwen3-yarn").output) < 1e-4


def test_every_architecture_has_a_model_to_check(made_model):
    made = {header_of(made_model(name).gguf).architecture for name in MODELS}
    assert made == set(MODEL_FAMILIES)
