"""Quantizing whole GGUF files, and converting safetensors."""

import json
import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import snapshot_download

import llmdeploy
from llmdeploy import InputError
from llmdeploy.checkpoint.conversion.rope import add_llama3_divisors
from llmdeploy.checkpoint.folders import LocalFolder
from llmdeploy.checkpoint.hf_config import read_hf_config
from llmdeploy.checkpoint.mixes import FLOAT_TYPES, MIX_BASE_TYPES
from llmdeploy.quantize import convert
from tests.kit.checkpoints import write_safetensors
from tests.kit.editing import rewrite


def plan_for(source, **quantization):
    return llmdeploy.plan({"model": {"source": source}, "quantization": quantization})


def converted_file(plan):
    folder, header = convert.prepare_gguf(plan)
    return folder.fetch(next(iter(header.tensors.values())).file)


def tensor_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def tensor_values(path):
    tensors = gguf.GGUFReader(path).tensors
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}


@pytest.fixture(scope="module")
def smollm2_safetensors(smollm2):
    patterns = ["*.json", "*.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))


@pytest.mark.parametrize("mix", [mix for mix in MIX_BASE_TYPES if mix not in FLOAT_TYPES])
@pytest.mark.parametrize("model", ["tiny-qwen35moe", "tiny-gemma4"])
def test_a_mix_has_llama_quantizes_types_and_no_more_error(
    model_file, llama_cpp, model, mix, tmp_path
):
    source = model_file(model)
    theirs = tmp_path / "theirs.gguf"
    command = [llama_cpp("llama-quantize"), source, theirs, mix]
    subprocess.run(command, check=True, capture_output=True)
    ours = converted_file(plan_for(source, weights=mix))
    matrices = {name: values for name, values in tensor_values(source).items() if values.ndim > 1}

    def total_error(path):
        restored = tensor_values(path)
        return sum(
            ((restored[name] - exact) ** 2).sum() / (exact**2).sum()
            for name, exact in matrices.items()
        )

    assert tensor_types(ours) == tensor_types(theirs)
    assert total_error(ours) <= 1.05 * total_error(theirs)


@pytest.mark.quick
def test_overrides_win_and_the_result_is_cached(tiny):
    overrides = [{"match": "blk.*.attn_v.weight", "type": "f16"}]
    plan = plan_for(tiny, weights="q4_k_m", overrides=overrides)
    path = converted_file(plan)
    types = tensor_types(path)
    names = ("blk.2.attn_v", "blk.0.attn_q", "output", "output_norm")
    assert [types[f"{name}.weight"] for name in names] == ["F16", "Q4_K", "Q6_K", "F32"]

    mtime = path.stat().st_mtime_ns
    tiny.with_name("neighbour.json").write_text("{}")
    assert converted_file(plan).stat().st_mtime_ns == mtime

    assert not plan_for(path, weights="Q4_K_M").source.convert
    with pytest.raises(InputError, match="already quantized"):
        plan_for(path, weights="Q4_0")
    requantized = converted_file(plan_for(path, weights="Q4_0", requantize=True))
    assert tensor_types(requantized)["blk.0.attn_q.weight"] == "Q4_0"
    with pytest.raises(InputError, match="quantization.weights: .* did you mean 'Q8_0'"):
        plan_for(tiny, weights="Q8_O")


@pytest.mark.quick
def test_a_failed_conversion_leaves_no_model_behind(tiny, tmp_path):
    broken = {"blk.2.ffn_up.weight": np.full((768, 256), np.nan, np.float32)}
    source = rewrite(tiny, tmp_path / "nan.gguf", tensors=broken)
    with pytest.raises(InputError, match="blk.2.ffn_up.weight holds NaN"):
        converted_file(plan_for(source, weights="Q8_0"))
    leftovers = Path(os.environ["LLMDEPLOY_CACHE"]).glob("models/nan*")
    assert [path.suffix for path in leftovers] == [".lock"]


def write_qwen3_checkpoint(folder, tensors):
    """Writes the tensors of tiny-qwen3, which have GGUF's names, as Hugging Face would."""
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 3)
    modules = ["input_layernorm", "post_attention_layernorm"]
    modules += [f"self_attn.{part}_proj" for part in "qkvo"]
    modules += [f"self_attn.{part}_norm" for part in "qk"]
    modules += [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    hf_names = ["model.embed_tokens", "model.norm"]
    hf_names += [f"model.layers.{layer}.{module}" for layer in range(3) for module in modules]
    renamed = {f"{name}.weight": tensors[f"{name_map.get_name(name)}.weight"] for name in hf_names}
    write_safetensors(folder / "model.safetensors", renamed)

    config = {
        "model_type": "qwen3",
        "hidden_size": 256,
        "intermediate_size": 768,
        "num_hidden_layers": 3,
        "head_dim": 64,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "rope_theta": 1e6,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = {
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]},
        "pre_tokenizer": {  # This is SmolLM2's.
            "type": "Sequence",
            "pretokenizers": [
                {"type": "Digits", "individual_digits": True},
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
            ],
        },
        "added_tokens": [],
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.quick
def test_qwen3_in_safetensors_gives_the_tensors_of_its_gguf(model_file, tmp_path):
    original = model_file("tiny-qwen3")
    write_qwen3_checkpoint(tmp_path, tensor_values(original))
    plan = plan_for(tmp_path)
    assert plan.model.layers == plan_for(original).model.layers
    converted = converted_file(plan)
    assert tensor_types(converted) == tensor_types(original)
    np.testing.assert_equal(tensor_values(converted), tensor_values(original))


def test_a_safetensors_folder_runs_here_and_in_llama_cpp(smollm2_safetensors, request):
    recipe = {
        "model": {"source": smollm2_safetensors},
        "quantization": {"weights": "Q4_0"},
        "serving": {"context": 64, "parallel": 1},
    }
    prompt = "One, two, three,"
    with llmdeploy.load(recipe) as llm:
        assert "".join(llm.generate(prompt, max_tokens=4, temperature=0)) == " four, five,"
    program = request.getfixturevalue("llama_cpp")("llama-completion")
    command = [program, "-m", converted_file(llm.plan), "-p", prompt]
    command += ["-n", "4", "--temp", "0", "-no-cnv"]
    result = subprocess.run(
        command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL
    )
    assert result.stdout.strip() == "One, two, three, four, five,"


def test_llama3_rope_scaling_becomes_divisors(smollm2_safetensors, tmp_path, tiny):
    config = json.loads((smollm2_safetensors / "config.json").read_text())
    scaling = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64}
    config |= {"rope_theta": 1e4, "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = {}
    add_llama3_divisors(read_hf_config(LocalFolder(tmp_path)), tensors)
    divisors = tensors["rope_freqs.weight"].read(None, 0).view(np.float32)
    np.testing.assert_allclose(divisors, tensor_values(tiny)["rope_freqs.weight"], rtol=1e-6)
