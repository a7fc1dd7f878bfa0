"""Files that would load, and then compute something else than their makers meant."""

import json

import numpy as np
import pytest
from gguf import GGUFWriter

import llmdeploy
from llmdeploy import InputError
from llmdeploy.checkpoint.folders import LocalFolder
from llmdeploy.checkpoint.source import locate_source
from llmdeploy.quantize.convert import prepare_gguf
from llmdeploy.quantize.hub_vocabulary import add_vocabulary
from tests.kit import projectors
from tests.kit.editing import rewrite, stored_tensors
from tests.kit.projectors import GEMMA

VALUES = "blk.1.attn_v.weight"


def plan(source, **quantization):
    return llmdeploy.plan({"model": {"source": source}, "quantization": quantization})


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("tiny-qwen3", {"prism.hadamard.version": 1}, "Hadamard-rotated"),
        ("tiny-deepseek2", {"deepseek2.attention.causal": False}, "attention.causal is False"),
    ],
)
def test_a_setting_that_changes_the_result_is_refused(
    model_file, tmp_path, name, settings, message
):
    with pytest.raises(InputError, match=message):
        plan(rewrite(model_file(name), tmp_path / "m.gguf", settings))


def test_a_projector_that_pools_otherwise_is_refused(model_file, tmp_path):
    projectors.write(tmp_path / "plain.gguf", projectors.TINY[GEMMA], 256)
    settings = {"clip.vision.projector.scale_factor": 2}
    projector = rewrite(tmp_path / "plain.gguf", tmp_path / "mmproj.gguf", settings)
    with pytest.raises(InputError, match="scale_factor must be 3"):
        llmdeploy.plan({"model": {"source": model_file("tiny-gemma4"), "projector": projector}})


@pytest.mark.parametrize(
    ("weights", "factor", "size"),
    [
        ("F16", 1e6, "large"),
        ("Q4_0", 1e7, "large"),
        ("Q4_K_M", 1e10, "large"),
        ("Q8_0", 1e-6, "small"),
    ],
)
def test_quantizing_never_saturates_in_silence(tiny, tmp_path, weights, factor, size):
    scaled = {VALUES: stored_tensors(tiny)[VALUES] * np.float32(factor)}
    path = rewrite(tiny, tmp_path / "m.gguf", tensors=scaled)
    with pytest.raises(InputError, match=f"{VALUES} are too {size} for"):
        prepare_gguf(plan(path, weights=weights))
    _, header = prepare_gguf(
        plan(path, weights=weights, overrides=[{"match": VALUES, "type": "BF16"}])
    )
    assert header.tensors[VALUES].type == "BF16"


def test_dead_rows_and_zero_tensors_are_quantized(tiny, tmp_path):
    tensors = stored_tensors(tiny)
    tensors[VALUES][:] = 0
    tensors["token_embd.weight"][100:] *= 1e-20
    path = rewrite(tiny, tmp_path / "m.gguf", tensors=tensors)
    assert prepare_gguf(plan(path, weights="Q8_0"))[1].tensors[VALUES].type == "Q8_0"


@pytest.fixture
def checkpoint(tmp_path):
    """A folder in safetensors, with only an embedding."""
    entry = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}
    header = json.dumps({"model.embed_tokens.weight": entry}).encode()
    (tmp_path / "model.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + bytes(16)
    )
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama"} | dict.fromkeys(sizes, 2))
    )
    return tmp_path


def test_a_single_file_wins_over_a_stale_index(checkpoint):
    index = {"weight_map": {"model.embed_tokens.weight": "model-00001-of-00001.safetensors"}}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    header = locate_source(str(checkpoint), None, None).header()
    assert header.tensors["token_embd.weight"].file == "model.safetensors"
    assert "config.json" in header.files  # so that saved plans pin it


def test_naming_another_safetensors_file_does_not_run_the_one_beside_it(checkpoint):
    with pytest.raises(InputError, match="tuned.safetensors"):
        plan(checkpoint / "tuned.safetensors")


def test_a_missing_head_is_not_replaced_by_the_embedding(checkpoint):
    config = json.loads((checkpoint / "config.json").read_text()) | {"tie_word_embeddings": False}
    (checkpoint / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="lacks lm_head.weight"):
        plan(checkpoint)


def test_a_normalizer_is_not_dropped(tmp_path):
    spec = {"model": {"type": "BPE"}, "normalizer": {"type": "Lowercase"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(InputError, match="normalizer Lowercase"):
        add_vocabulary(GGUFWriter(None, "llama"), LocalFolder(tmp_path), 2)
