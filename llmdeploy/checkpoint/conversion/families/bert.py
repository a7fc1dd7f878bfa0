"""BERT, XLM-RoBERTa and Nomic BERT, as embedding models and as classifiers."""

from llmdeploy.checkpoint.conversion.declaration import Conversion, Settings, Tensors
from llmdeploy.checkpoint.conversion.rope import read_rope
from llmdeploy.checkpoint.conversion.settings import model_sizes
from llmdeploy.checkpoint.conversion.tensors import gated_mlp_names
from llmdeploy.checkpoint.hf_config import HfConfig

_POSITIONS = "position_embd.weight"
_EMBEDDING_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
}
_BERT_NAMES = _EMBEDDING_NAMES | {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    "pooler.dense": "cls",
    "classifier": "cls.output",
    "classifier.dense": "cls",
    "classifier.out_proj": "cls.output",
}
_NOMIC_NAMES = {
    **_EMBEDDING_NAMES,
    "emb_ln": "token_embd_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "norm1": "attn_output_norm",
    "mlp.fc11": "ffn_up",
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
    "norm2": "layer_output_norm",
    # Transformers has other names for the same.
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "attn_output_norm",
    **gated_mlp_names("mlp"),
    "post_mlp_layernorm": "layer_output_norm",
}
# This maps transformers' keys to those of Nomic's own code.
_NOMIC_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
    "max_position_embeddings": "max_trained_positions",
}


def _is_classifier(config: HfConfig) -> bool:
    classes = config.items("architectures", str, [])
    return any(name.endswith("ForSequenceClassification") for name in classes)


def _encoder_settings(config: HfConfig) -> Settings:
    config.require("is_decoder", False)
    return model_sizes(config) | {
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
        "attention.causal": False,
    }


def _first_position(config: HfConfig) -> int:
    """RoBERTa counts positions from after the id of its padding token."""
    return 0 if config.get("model_type") == "bert" else 1 + config.size("pad_token_id", 0)


def _bert_settings(config: HfConfig) -> Settings:
    config.require("hidden_act", "gelu")
    config.require("position_embedding_type", "absolute")
    settings = _encoder_settings(config)
    settings["context_length"] -= _first_position(config)
    if _is_classifier(config):
        labels = config.section("id2label").values or {"0": "LABEL_0", "1": "LABEL_1"}
        settings["classifier.output_labels"] = [
            str(labels.get(str(index))) for index in range(len(labels))
        ]
    return settings


def _finish_bert(config: HfConfig, tensors: Tensors) -> None:
    if _POSITIONS in tensors:
        positions = tensors[_POSITIONS]
        tensors[_POSITIONS] = positions.take_rows(
            range(_first_position(config), positions.shape[0])
        )
    if not _is_classifier(config):
        # Embeddings use neither the pooler nor the head that predicts masked tokens.
        for name in [
            name for name in tensors if name.startswith(("lm_head.", "cls.weight", "cls.bias"))
        ]:
            del tensors[name]


def _nomic_settings(config: HfConfig) -> Settings:
    config.require("activation_function", "swiglu")
    config.require("hidden_act", "silu")
    config.require("rotary_emb_fraction", 1)
    config.require("rotary_emb_scale_base")
    config.require("moe_every_n_layers", 0)
    for key in ("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"):
        config.require(key, False)
    config = config.with_defaults({key: config.get(own) for key, own in _NOMIC_KEYS.items()})
    config = config.with_defaults({"max_position_embeddings": 2048, "rope_theta": 1000})
    rope = read_rope(config)
    rope.require("rope_type", "default")
    return _encoder_settings(config) | {"rope.freq_base": rope.number("rope_theta")}


CONVERSIONS = (
    Conversion(
        architecture="bert",
        model_types=("bert", "xlm-roberta"),
        defaults={"max_position_embeddings": 512, "pad_token_id": 1},
        read_settings=_bert_settings,
        names=_BERT_NAMES,
        finish=_finish_bert,
    ),
    Conversion(
        architecture="nomic-bert",
        model_types=("nomic_bert",),
        read_settings=_nomic_settings,
        names=_NOMIC_NAMES,
        fusions={"attn_qkv": ("attn_q", "attn_k", "attn_v")},
    ),
)
