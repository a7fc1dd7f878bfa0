"""Our conversion of each family's safetensors, against that of llama.cpp's own script."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest

from llmdeploy import InputError
from llmdeploy.checkpoint.conversion.registry import CONVERSIONS, find_converted_module
from llmdeploy.checkpoint.folders import LocalFolder
from llmdeploy.checkpoint.gguf_header import read_gguf
from llmdeploy.checkpoint.safetensors_header import read_tensor_infos
from llmdeploy.checkpoint.source import locate_source
from llmdeploy.checkpoint.tensor_types import choose_tensor_types
from llmdeploy.quantize.gguf_writer import write_gguf
from llmdeploy.spec.recipe import Quantization
from tests.kit.makers_models import MODELS

GRANITE_SHARED = {"expert_shared_feed_forward_length"}
MAMBA = {"conv_kernel", "group_count", "inner_size", "state_size", "time_step_rank"}
# We keep these settings and tensors, which llama.cpp's script loses, or we leave out idle ones.
DIFFERENCES = {
    "qwen3-yarn-factor": {"rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"},
    **{name: {"attention.scale"} for name in ("gemma3", "gemma3-linear", "gemma3-27b")},
    "gemma3-scalar": {"attention.scale", "attention.sliding_window_pattern"},
    "deepseek-v2-lite": {"expert_group_count", "expert_group_used_count"},
    "granite-4": GRANITE_SHARED | {f"ssm.{key}" for key in MAMBA},
    "granite-hybrid": GRANITE_SHARED,
    **{name: {"attention.layer_norm_rms_epsilon"} for name in MODELS if "nemotron" in name},
    "bert-reranker": {"pooling_type", "cls.weight", "cls.bias"},
    "xlm-roberta-reranker": {"pooling_type"},
}


def header_of(path):
    return read_gguf(LocalFolder(path.parent), path.name)


def values_of(path):
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: gguf.dequantize(each.data, each.tensor_type).ravel() for each in tensors}


def settings_of(header):
    """With the defaults filled in, and without what is 0 or repeats a shape."""
    prefix = f"{header.architecture}."
    settings = {
        key.removeprefix(prefix): np.asarray(value).tolist()
        for key, value in header.metadata.items()
        if key.startswith(prefix) and not key.endswith("vocab_size")
    }
    head_dim = settings["embedding_length"] // settings["attention.head_count"]
    head_dim = settings.setdefault("attention.key_length", head_dim)
    settings.setdefault("attention.value_length", head_dim)
    settings.setdefault("rope.dimension_count", head_dim)
    if isinstance(settings.get("attention.head_count_kv"), int):
        settings["attention.head_count_kv"] = [settings["attention.head_count_kv"]]
        settings["attention.head_count_kv"] *= settings["block_count"]
    return {key: value for key, value in settings.items() if value is False or value}


def convert(folder, path):
    source = locate_source(str(folder), None, None)
    header = source.header()
    types = {name: info.type for name, info in header.tensors.items()}
    write_gguf(path, source, header, types=types, num_threads=2)
    return header


@pytest.mark.parametrize("name", MODELS)
def test_a_conversion_is_that_of_llama_cpp(made_model, name, tmp_path):
    made = made_model(name)
    theirs = header_of(made.gguf)
    their_values = values_of(made.gguf)
    # Transformers saves no MTP layer.
    for folder in [made.folder] if MODELS[name].mtp else [made.folder, made.resaved_folder]:
        path = tmp_path / "ours.gguf"
        planned = convert(folder, path)
        ours = header_of(path)
        assert ours.architecture == theirs.architecture
        shapes = [{key: info.shape for key, info in h.tensors.items()} for h in (ours, theirs)]
        assert {key: info.shape for key, info in planned.tensors.items()} == shapes[0]
        our_facts = settings_of(ours) | shapes[0]
        their_facts = settings_of(theirs) | shapes[1]
        keys = our_facts.keys() | their_facts.keys()
        different = {key for key in keys if our_facts.get(key) != their_facts.get(key)}
        assert different == DIFFERENCES.get(name, set())
        our_values = values_of(path)
        for key, expected in their_values.items():
            assert np.allclose(our_values[key], expected, rtol=1e-5, atol=0), key
        template = "tokenizer.chat_template.rerank"
        assert ours.metadata.get(template) == theirs.metadata.get(template)


def test_every_conversion_has_a_model(made_model):
    made = {header_of(made_model(name).gguf).architecture for name in MODELS}
    assert made == {conversion.architecture for conversion in CONVERSIONS}


@pytest.mark.parametrize(
    "name", ["bert", "nomic-bert", "gemma-embedding", "gemma4-e", "lfm2", "granite-hybrid"]
)
def test_a_mix_has_llama_quantizes_types(made_model, llama_cpp, name, tmp_path):
    source = made_model(name).gguf
    path = tmp_path / "theirs.gguf"
    command = [llama_cpp("llama-quantize"), source, path, "Q4_K_M"]
    subprocess.run(command, check=True, capture_output=True)
    ours = choose_tensor_types(
        header_of(source), Quantization(), mix="Q4_K_M", is_safetensors=False
    )
    assert ours == {key: info.type for key, info in header_of(path).tensors.items()}


@pytest.mark.parametrize("name", ["llama-3.1", "phi3", "qwen3.5-moe", "granite-hybrid", "glm-dsa"])
def test_a_module_is_found_in_llama_cpps_file(made_model, name):
    made = made_model(name)
    base = header_of(made.gguf)
    converted = values_of(made.gguf)
    data = (made.folder / "model.safetensors").read_bytes()
    not_found = set()
    for key, info in read_tensor_infos(LocalFolder(made.folder), "model.safetensors").items():
        if len(info.shape) != 2:
            continue
        found = find_converted_module(base, key.removesuffix(".weight"))
        if found is None:
            not_found.add("experts" if ".experts." in key else key.split(".")[-2])
            continue
        weight = np.frombuffer(data, np.float32, info.nbytes // 4, info.offset).reshape(info.shape)
        if found.row_order is not None:
            weight = weight[found.row_order]
        if found.column_order is not None:
            weight = weight[:, found.column_order]
        assert np.array_equal(weight.ravel(), converted[found.tensor]), key
    assert not_found <= {"experts", "kv_b_proj", "input_linear"}


def test_any_value_in_a_config_converts_or_is_refused(made_model, tmp_path):
    rng = np.random.default_rng(0)
    values = [None, 0, -1, 1, 3, 0.5, "x", True, [], [1], {}, {"a": 1}]
    num_refused = 0
    for name in MODELS:
        made = made_model(name)
        folder = tmp_path / name
        shutil.copytree(
            made.folder, folder, copy_function=lambda a, b: (tmp_path / b).symlink_to(a)
        )
        (folder / "config.json").unlink()
        for _ in range(20):
            config = json.loads((made.resaved_folder / "config.json").read_text())
            section = config.get("text_config", config)
            if rng.random() < 0.2:
                section = section.get("rope_parameters", section)
            section[str(rng.choice(list(section)))] = values[rng.integers(len(values))]
            (folder / "config.json").write_text(json.dumps(config))
            try:
                locate_source(str(folder), None, None).header()
            except InputError:
                num_refused += 1
    assert num_refused > len(MODELS)
