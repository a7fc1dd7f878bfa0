"""The settings of config.json and of sentence-transformers: kept, or else refused by name."""

import numpy as np
import pytest

from llmdeploy import InputError
from llmdeploy.checkpoint.source import locate_source
from tests.kit.checkpoints import write_json, write_safetensors
from tests.kit.makers_models import MODELS, YARN

pytestmark = pytest.mark.quick

MATRIX = np.zeros((4, 256), np.float32)
DECODER = {"model.embed_tokens.weight": MATRIX}
ENCODER = {
    "bert.embeddings.word_embeddings.weight": MATRIX,
    "bert.embeddings.position_ids": np.zeros((1, 4), np.int64),
    "bert.pooler.dense.weight": MATRIX,
}
BERT = MODELS["bert"].config | {"model_type": "bert"}


def header_of(folder, config, tensors, files=None):
    write_safetensors(folder / "model.safetensors", tensors)
    for name, value in ({"config.json": config} | (files or {})).items():
        write_json(folder / name, value)
    return locate_source(str(folder), None, None).header()


def modules(*kinds):
    paths = ["", *map(str, range(1, len(kinds) + 1))]
    types = [f"sentence_transformers.models.{kind}" for kind in ("Transformer", *kinds)]
    pairs = zip(paths, types, strict=True)
    return {"modules.json": [{"path": path, "type": kind} for path, kind in pairs]}


@pytest.mark.parametrize(
    ("name", "model_type", "change", "message"),
    [
        ("qwen3", "qwen3", {"quantization_config": {"quant_method": "fp8"}}, "quantized as fp8"),
        ("qwen3", "qwen3", {"rope_scaling": {"type": "dynamic"}}, "rope_type 'dynamic'"),
        ("qwen3", "qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", "qwen3", {"hidden_size": "wide"}, "hidden_size"),
        ("qwen3", "olmo", {}, "model_type 'olmo'"),
        ("qwen3", "mistral", {"sliding_window": 128}, "sliding_window"),
        ("qwen3-moe", "qwen3_moe", {"norm_topk_prob": None}, "norm_topk_prob"),
        ("qwen3-moe", "qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma3", "gemma3_text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gpt-oss", "gpt_oss", {"swiglu_limit": 10}, "swiglu_limit"),
        ("deepseek-v3", "deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek-v3", "deepseek_v3", {"rope_scaling": YARN}, "attention_factor"),
        ("nemotron-h", "nemotron_h", {"time_step_limit": [0, 1]}, "time_step_limit"),
        ("bert", "bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
    ],
)
def test_a_setting_that_gguf_would_lose_is_refused(tmp_path, name, model_type, change, message):
    config = MODELS[name].config | {"model_type": model_type} | change
    with pytest.raises(InputError, match=f"config.json: .*{message}"):
        header_of(tmp_path, config, DECODER)


def test_both_spellings_of_rope_give_the_same_settings(tmp_path):
    config = MODELS["qwen3"].config | {"model_type": "qwen3"}
    older_scaling = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    older = header_of(tmp_path, config | {"rope_theta": 5, "rope_scaling": older_scaling}, DECODER)
    parameters = older_scaling | {"type": None, "rope_type": "yarn", "rope_theta": 5}
    newer = header_of(tmp_path, config | {"rope_parameters": parameters}, DECODER)
    assert older.metadata == newer.metadata
    assert older.metadata["qwen3.rope.freq_base"] == 5
    assert older.metadata["qwen3.rope.scaling.type"] == "yarn"


def test_a_missing_expert_is_named(tmp_path):
    config = MODELS["qwen3-moe"].config | {"model_type": "qwen3_moe"}
    experts = {f"model.layers.0.mlp.experts.{i}.up_proj.weight": MATRIX for i in (0, 2)}
    with pytest.raises(InputError, match="blk.0.ffn_up_exps.weight lacks the expert 1"):
        header_of(tmp_path, config, DECODER | experts)


@pytest.mark.parametrize("pooling", [{"pooling_mode_cls_token": True}, {"pooling_mode": "cls"}])
def test_a_sentence_transformers_folder_gives_its_pooling_and_its_length(tmp_path, pooling):
    files = modules("Pooling", "Normalize") | {
        "1/config.json": pooling,
        "sentence_bert_config.json": {"max_seq_length": 128},
    }
    header = header_of(tmp_path, BERT, ENCODER, files)
    assert header.metadata["bert.pooling_type"] == 2
    assert header.metadata["sentence_transformers.max_seq_length"] == 128
    assert list(header.tensors) == ["token_embd.weight"]
    assert set(files) < set(header.files)  # A change to any of them makes a new conversion.


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"1/config.json": {"pooling_mode": ["mean", "max"]}}, "mean and max"),
        ({"1/config.json": {"include_prompt": False}}, "include_prompt"),
        ({"sentence_bert_config.json": {"do_lower_case": True}}, "do_lower_case"),
        (modules("Pooling", "Dense"), "Pooling, Dense are not supported"),
    ],
)
def test_what_would_change_an_embedding_is_refused(tmp_path, files, message):
    files = modules("Pooling") | {"1/config.json": {"pooling_mode": "mean"}} | files
    with pytest.raises(InputError, match=message):
        header_of(tmp_path, BERT, ENCODER, files)


def test_a_logit_score_module_makes_qwen3_a_reranker(tmp_path):
    config = MODELS["qwen3"].config | {"model_type": "qwen3"}
    files = modules("LogitScore") | {
        "tokenizer.json": {"model": {"vocab": {"yes": 3, "no": 1}}},
        "1/config.json": {"true_token_id": 3, "false_token_id": 1},
    }
    header = header_of(tmp_path, config, DECODER, files)
    assert header.metadata["qwen3.pooling_type"] == 4
    assert header.tensors["cls.output.weight"].shape == (2, 256)
    with pytest.raises(InputError, match="true_token_id 2"):
        header_of(tmp_path, config, DECODER, files | {"1/config.json": {"true_token_id": 2}})
