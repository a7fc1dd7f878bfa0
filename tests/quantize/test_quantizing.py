import json
import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st

import llmdeploy
from llmdeploy import InputError
from llmdeploy.checkpoint.folders import LocalFolder
from llmdeploy.checkpoint.mixes import FALLBACKS, FLOATS, MIXES
from llmdeploy.checkpoint.safetensors_header import read_config
from llmdeploy.quantize import convert
from llmdeploy.quantize.quantizer import quantize
from pallas_kernels.formats import FORMATS
from tests.kit.editing import rewrite


def plan(source, **quantization):
    return llmdeploy.plan({"model": {"source": source}, "quantization": quantization})


def converted(made):
    folder, header = convert.runnable(made)
    return folder.fetch(next(iter(header.tensors.values())).file)


@pytest.fixture(scope="module")
def hub_folder(smollm2):
    wanted = ["*.json", "*.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted))


def tensors_of(path):
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: (t.tensor_type.name, gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


def types_of(tensors):
    return {name: kind for name, (kind, _) in tensors.items()}


@given(
    st.sampled_from([name for name in FALLBACKS if name not in FLOATS]),
    st.integers(0, 999),
    st.sampled_from([0.02, 1, 300]),
)
def test_the_gguf_package_reads_back_what_was_quantized(name, seed, size):
    rng, fmt = np.random.default_rng(seed), FORMATS[name]
    values = np.float32(size * rng.standard_normal((rng.integers(4, 40), 512)))
    values[0], values[1], values[2] = 0, size, -np.abs(values[2])
    back = gguf.dequantize(quantize(values, fmt), gguf.GGMLQuantizationType[name])
    assert not back[0].any()
    errors = np.linalg.norm(back - values, axis=1)[1:] / np.linalg.norm(values, axis=1)[1:]
    assert errors.max() < (0.95 if name == "TQ2_0" else 2 / 2**fmt.codes.bits)  # it is ternary


@pytest.mark.parametrize("mix", [mix for mix in MIXES if mix not in FLOATS])
@pytest.mark.parametrize("name", ["tiny-qwen35moe", "tiny-gemma4"])
def test_a_mix_has_llama_quantizes_types_and_no_more_error(
    model_file, llama_cpp, name, mix, tmp_path
):
    source, out = model_file(name), tmp_path / "theirs.gguf"
    subprocess.run([llama_cpp("llama-quantize"), source, out, mix], check=True, capture_output=True)
    exact, ours, theirs = map(tensors_of, (source, converted(plan(source, weights=mix)), out))

    matrices = {name: w for name, (_, w) in exact.items() if w.ndim > 1}

    def error(made):
        return sum(((made[n][1] - w) ** 2).sum() / (w**2).sum() for n, w in matrices.items())

    assert types_of(ours) == types_of(theirs)
    assert error(ours) <= 1.05 * error(theirs)


def test_overrides_win_and_the_result_is_cached(tiny):
    made = plan(tiny, weights="q4_k_m", overrides=[{"match": "blk.*.attn_v.weight", "type": "f16"}])
    path = converted(made)
    types = types_of(tensors_of(path))
    names = ("blk.2.attn_v", "blk.0.attn_q", "output", "output_norm")
    assert [types[f"{name}.weight"] for name in names] == ["F16", "Q4_K", "Q6_K", "F32"]
    written = path.stat().st_mtime_ns
    tiny.with_name("neighbour.json").write_text("{}")
    assert converted(made).stat().st_mtime_ns == written
    assert not plan(path, weights="Q4_K_M").source.convert
    with pytest.raises(InputError, match="already quantized"):
        plan(path, weights="Q4_0")
    again = converted(plan(path, weights="Q4_0", requantize=True))
    assert types_of(tensors_of(again))["blk.0.attn_q.weight"] == "Q4_0"
    with pytest.raises(InputError, match="quantization.weights: .* did you mean 'Q8_0'"):
        plan(tiny, weights="Q8_O")


def test_qwen3_in_safetensors_gives_the_tensors_of_its_gguf(model_file, hub_folder, tmp_path):
    expected, names = tensors_of(model_file("tiny-qwen3")), {}
    for theirs, (_, ours) in gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 3).mapping.items():
        if theirs.startswith("model."):
            names.setdefault(f"{ours}.weight", f"{theirs}.weight")
    header, data = {}, b""
    for name, (_, values) in expected.items():
        place = [len(data), len(data) + values.nbytes]
        header[names[name]] = {"dtype": "F32", "shape": values.shape, "data_offsets": place}
        data += values.tobytes()
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 3, "head_dim": 64}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "rope_theta": 1e6}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3"} | sizes | heads))
    tokenizer = json.loads((hub_folder / "tokenizer.json").read_text())
    tokenizer["model"] |= {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": []}))
    made = plan(tmp_path)
    assert made.model.layers == plan(model_file("tiny-qwen3")).model.layers
    np.testing.assert_equal(tensors_of(converted(made)), expected)


def test_a_failed_conversion_leaves_no_model_behind(tiny, tmp_path):
    broken = {"blk.2.ffn_up.weight": np.full((768, 256), np.nan, np.float32)}
    with pytest.raises(InputError, match="blk.2.ffn_up.weight holds NaN"):
        converted(plan(rewrite(tiny, tmp_path / "nan.gguf", tensors=broken), weights="Q8_0"))
    assert [p.suffix for p in Path(os.environ["LLMDEPLOY_CACHE"]).glob("models/nan*")] == [".lock"]


def test_a_safetensors_folder_runs_here_and_in_llama_cpp(hub_folder, request):
    recipe = {
        "model": {"source": hub_folder},
        "quantization": {"weights": "Q4_0"},
        "serving": {"context": 64, "parallel": 1},
    }
    with llmdeploy.load(recipe) as llm:
        assert (
            "".join(llm.generate("One, two, three,", max_tokens=4, temperature=0)) == " four, five,"
        )
    program = request.getfixturevalue("llama_cpp")("llama-completion")
    command = [
        program,
        "-m",
        converted(llm.plan),
        "-p",
        "One, two, three,",
        "-n",
        "4",
        "--temp",
        "0",
        "-no-cnv",
    ]
    printed = subprocess.run(
        command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL
    )
    assert printed.stdout.strip() == "One, two, three, four, five,"


def test_llama3_rope_scaling_becomes_divisors(hub_folder, tmp_path, tiny):
    scaling = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64}
    config = json.loads((hub_folder / "config.json").read_text()) | {
        "rope_theta": 1e4,
        "rope_scaling": scaling,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (expected,) = (t.data for t in gguf.GGUFReader(tiny).tensors if t.name == "rope_freqs.weight")
    np.testing.assert_allclose(
        read_config(LocalFolder(tmp_path)).rope_divisors(), expected, rtol=1e-6
    )
