"""Safetensors folders that could load as another model than the one that was meant."""

import json

import pytest

import llmdeploy
from llmdeploy import InputError
from llmdeploy.checkpoint.source import locate_source

pytestmark = pytest.mark.quick


@pytest.fixture
def folder(tmp_path):
    """A checkpoint whose only tensor is the embedding."""
    entry = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}
    header = json.dumps({"model.embed_tokens.weight": entry}).encode()
    header_length = len(header).to_bytes(8, "little")
    (tmp_path / "model.safetensors").write_bytes(header_length + header + bytes(16))
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = {"model_type": "llama"} | dict.fromkeys(sizes, 2)
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_a_single_file_wins_over_a_stale_index(folder):
    index = {"weight_map": {"model.embed_tokens.weight": "model-00001-of-00001.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    header = locate_source(str(folder), None, None).header()
    assert header.tensors["token_embd.weight"].file == "model.safetensors"
    assert "config.json" in header.files  # Saved plans pin these files.


def test_naming_another_safetensors_file_does_not_run_the_one_beside_it(folder):
    with pytest.raises(InputError, match="tuned.safetensors"):
        llmdeploy.plan({"model": {"source": folder / "tuned.safetensors"}})


def test_a_missing_lm_head_is_not_replaced_by_the_embedding(folder):
    config = json.loads((folder / "config.json").read_text())
    config["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="lacks lm_head.weight"):
        llmdeploy.plan({"model": {"source": folder}})
