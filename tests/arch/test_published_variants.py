"""What published files hold and the tiny models do not, against llama.cpp."""

import gguf
import numpy as np
import pytest

import llmdeploy
from llmdeploy.quantize.convert import prepare_gguf
from pallas_kernels.heads import CACHE_TYPES
from tests.kit import oracle
from tests.kit.editing import rewrite, stored_tensors
from tests.kit.logits import kl_divergence, random_tokens, recipe
from tests.kit.reference import Reference

LAYERS = range(3)


def renamed(path, old, new):
    fields = gguf.GGUFReader(path).fields
    own = {key: field.contents() for key, field in fields.items() if key.startswith(f"{old}.")}
    return {"general.architecture": new} | {key.replace(old, new, 1): v for key, v in own.items()}


def without(tensors, *words):
    return {name: None for name in tensors if any(word in name for word in words)}


def random_like(rows, rng, mean=0.0):
    return np.float32(rng.normal(mean, 0.2, rows))


def qwen2(path, tensors, rng):
    biases = {
        f"blk.{i}.attn_{n}.bias": random_like(256 if n == "q" else 128, rng)
        for i in LAYERS
        for n in "qkv"
    }
    return renamed(path, "llama", "qwen2"), biases | without(tensors, "rope_freqs")


def mixtral(path, tensors, rng):
    settings = renamed(path, "qwen3moe", "llama") | {"llama.feed_forward_length": 256}
    return settings, without(tensors, "q_norm", "k_norm")


def llama_with_yarn_and_scales(path, tensors, rng):
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
    scales = {
        f"blk.{i}.{n}.scale": random_like(1, rng, 1) for i in LAYERS for n in ("attn_v", "ffn_up")
    }
    return {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}, scales


def llama_with_fused_qkv(path, tensors, rng):
    fused = {
        f"blk.{i}.attn_qkv.weight": np.vstack([tensors[f"blk.{i}.attn_{n}.weight"] for n in "qkv"])
        for i in LAYERS
    }
    return {"llama.rope.scaling.factor": 2.0}, without(
        tensors, "attn_q.", "attn_k.", "attn_v."
    ) | fused


def qwen35_with_scales(path, tensors, rng):
    return {}, {
        f"blk.{n}.scale": random_like(1, rng, 2) for n in ("3.attn_q", "0.attn_qkv", "1.ssm_out")
    }


def dense_gemma4(path, tensors, rng):
    sparse = without(tensors, "_exps", "gate_inp", "_norm_1", "_norm_2")
    return {f"gemma4.expert_{key}": 0 for key in ("count", "used_count")}, sparse


def deepseek_with_fused_experts_and_softmax(path, tensors, rng):
    halves = {i: [tensors[f"blk.{i}.ffn_{n}_exps.weight"] for n in ("gate", "up")] for i in (2, 3)}
    fused = {
        f"blk.{i}.ffn_gate_up_exps.weight": np.concatenate(both, 1) for i, both in halves.items()
    }
    settings = {
        "expert_gating_func": 1,
        "expert_weights_norm": False,
        "rope.scaling.yarn_log_multiplier": 0.0707,
    }
    return {f"deepseek2.{k}": v for k, v in settings.items()}, without(
        tensors, "gate_exps", "ffn_up_exps"
    ) | fused


@pytest.mark.parametrize(
    ("base", "variant"),
    [
        ("tiny-llama", qwen2),
        ("tiny-llama", llama_with_yarn_and_scales),
        ("tiny-llama", llama_with_fused_qkv),
        ("tiny-qwen3moe", mixtral),
        ("tiny-qwen35", qwen35_with_scales),
        ("tiny-gemma4", dense_gemma4),
        ("tiny-deepseek2", deepseek_with_fused_experts_and_softmax),
    ],
)
def test_a_variant_gives_llama_cpps_logits(model_file, llama_cpp, tmp_path, base, variant):
    llama_cpp("llama-results")
    source, tokens = model_file(base), random_tokens(40)
    path = rewrite(
        source,
        tmp_path / "variant.gguf",
        *variant(source, stored_tensors(source), np.random.default_rng(0)),
    )
    with llmdeploy.load(recipe(path, "cpu", context=64, parallel=1)) as llm:
        difference = np.abs(llm.logits(tokens) - oracle.logits(path, tokens)).max()
    assert difference < (0.01 if "gemma" in base else 1e-3)  # llama.cpp's GELU goes through float16


@pytest.mark.parametrize("name", ["tiny-qwen3", "tiny-deepseek2", "tiny-qwen35", "tiny-gemma4"])
def test_the_fast_path_is_as_close_to_exact_as_llama_cpps(model_file, llama_cpp, name):
    llama_cpp("llama-results")
    settings = recipe(model_file(name), "cpu", context=256, parallel=1)
    with llmdeploy.load(settings, ["quantization.weights=Q4_K_M"]) as llm:
        tokens = random_tokens(200)
        folder, header = prepare_gguf(llm.plan)
        path = folder.fetch(header.tensors["token_embd.weight"].file)
        exact = Reference(path).logits(tokens)
        theirs = oracle.logits(path, tokens, dequantize=False, ubatch=1)
        # Medians, since a flipped expert is rare and large in both.
        ours, peer = (kl_divergence(exact, x, np.median) for x in (llm.logits(tokens), theirs))
    assert 0 < ours <= 1.5 * peer


@pytest.mark.parametrize(
    ("name", "cache_type"),
    list(
        zip(
            ["tiny-qwen3", "tiny-gpt-oss", "tiny-qwen35", "tiny-deepseek2", "tiny-gemma4"],
            CACHE_TYPES,
            strict=True,
        )
    ),
)
def test_a_cache_type_gives_the_same_on_the_cpu_and_reference_kernels(model_file, name, cache_type):
    results = []
    for kernels in ("xla", "cpu"):
        with llmdeploy.load(
            recipe(model_file(name), kernels, cache_type, context=64, parallel=1)
        ) as llm:
            results.append(llm.logits(random_tokens(64)))
    assert kl_divergence(*results, np.median) < 2e-3


def test_suppressed_tokens_are_never_drawn(tiny, tmp_path):
    settings = {"tokenizer.ggml.suppress_tokens": [i for i in range(384) if i != 120]}
    with llmdeploy.load(
        recipe(rewrite(tiny, tmp_path / "x.gguf", settings), "cpu", context=16, parallel=1)
    ) as llm:
        assert "".join(llm.generate("a", max_tokens=4)) == "xxxx"
