"""The tiny models that `makers.py` has transformers make, by their config.json.

Each config is spelled as its publisher spells it, and leaves the rest to transformers' defaults.
"""

# ruff: noqa: C408
import random
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

VOCAB_SIZE = 512
TOKENS = random.Random(0).choices(range(8, VOCAB_SIZE), k=150)
# These models get the further files of `makers_extras.py`.
WITH_ADAPTER = ("llama-3.1", "phi3", "qwen3.5")
WITH_PROJECTOR = ("qwen3-vl", "qwen3-vl-moe")
IMAGE_GRID = (3, 5)  # rows and columns of tokens
IMAGE_START = 140  # among TOKENS


def random_pixels() -> np.ndarray:
    shape = (32 * IMAGE_GRID[0], 32 * IMAGE_GRID[1], 3)
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@dataclass(frozen=True)
class TinyModel:
    model_class: str  # in transformers
    config: dict[str, Any]
    output: Literal["logits", "embedding", "scores"] = "logits"
    pooling: str | None = None  # with this, it is saved as a sentence-transformers folder
    dense_sizes: tuple[int, ...] = ()  # the outputs of that folder's Dense modules
    mtp: bool = False  # the checkpoint also holds an MTP layer, which transformers ignores
    mxfp4: bool = False  # its experts are stored so
    lost_in_gguf: str = ""  # what llama.cpp's converter drops; only the folder gives the output


def causal_lm(family: str, config: dict[str, Any], **options: Any) -> TinyModel:
    return TinyModel(f"{family}ForCausalLM", BASE | config, **options)


def multimodal(family: str, text: dict, vision: dict, **options: Any) -> TinyModel:
    config = {"text_config": BASE | text, "vision_config": vision}
    return TinyModel(f"{family}ForConditionalGeneration", config, **options)


def longrope(original_context: int, num_pairs: int) -> dict[str, Any]:
    scaling = {
        "type": "longrope",
        "short_factor": [1 + pair / 100 for pair in range(num_pairs)],
        "long_factor": [1 + pair / 2 for pair in range(num_pairs)],
    }
    return {"original_max_position_embeddings": original_context, "rope_scaling": scaling}


# fmt: off
SIZES = dict(vocab_size=VOCAB_SIZE, hidden_size=256, intermediate_size=512, num_hidden_layers=4,
             num_attention_heads=4, initializer_range=0.06, pad_token_id=0)
BASE = SIZES | dict(num_key_value_heads=2, max_position_embeddings=4096, bos_token_id=1,
                    eos_token_id=2)
HEAD = dict(head_dim=64)
YARN = dict(rope_type="yarn", factor=32.0, original_max_position_embeddings=128, beta_fast=32.0,
            beta_slow=1.0)
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
              original_max_position_embeddings=64)
MINISTRAL = YARN | dict(rope_theta=1e6, factor=64.0, original_max_position_embeddings=64,
                        mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)
PIXTRAL = dict(model_type="pixtral", hidden_size=32, intermediate_size=32, num_hidden_layers=1,
               num_attention_heads=1, head_dim=32, image_size=28, patch_size=14)

QWEN_MOE = dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=128,
                norm_topk_prob=True)
DELTA = dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=64,
             linear_value_head_dim=64, head_dim=256)
SHARED = dict(shared_expert_intermediate_size=128)
QWEN35 = DELTA | dict(rope_parameters=dict(
    rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10],
    mrope_interleaved=True))
QWEN_VL = dict(head_dim=128, rope_theta=5e6, rope_scaling=dict(
    rope_type="default", mrope_section=[24, 20, 20], mrope_interleaved=True))
QWEN_VISION = dict(depth=2, hidden_size=32, intermediate_size=32, num_heads=1, out_hidden_size=256,
                   num_position_embeddings=16, deepstack_visual_indexes=[0, 1])

GEMMA3 = HEAD | dict(num_hidden_layers=6, sliding_window=32, query_pre_attn_scalar=64)
SIGLIP = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1,
              image_size=224, patch_size=14)
GEMMA4 = HEAD | dict(num_hidden_layers=6, sliding_window=32, global_head_dim=128,
                     hidden_size_per_layer_input=0, final_logit_softcapping=30.0)
GEMMA4_E = GEMMA4 | dict(num_hidden_layers=9, hidden_size_per_layer_input=64,
                         vocab_size_per_layer_input=VOCAB_SIZE, num_kv_shared_layers=3,
                         layer_types=["sliding_attention", "sliding_attention",
                                      "full_attention"] * 3)

GPT_OSS = HEAD | dict(num_local_experts=8, num_experts_per_tok=4, sliding_window=32,
                      intermediate_size=192, rope_theta=1.5e5,
                      rope_scaling=YARN | dict(truncate=False))
ROUTED = dict(n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=128,
              n_shared_experts=1, routed_scaling_factor=2.5, norm_topk_prob=True, n_group=1,
              topk_group=1)
GLM4 = HEAD | ROUTED | dict(first_k_dense_replace=1, attention_bias=True,
                            partial_rotary_factor=0.5, num_nextn_predict_layers=0)
MLA = ROUTED | dict(num_key_value_heads=4, q_lora_rank=128, kv_lora_rank=512, qk_rope_head_dim=64,
                    qk_nope_head_dim=64, v_head_dim=64, first_k_dense_replace=1,
                    scoring_func="sigmoid", num_nextn_predict_layers=0)
DEEPSEEK = MLA | dict(n_group=4, topk_group=2,
                      rope_scaling=YARN | dict(mscale=1.0, mscale_all_dim=1.0))
# With few heads, all of a key's terms may be zero, and the top keys would be a tie.
INDEXER = dict(index_n_heads=32, index_head_dim=128, index_topk=48)

GRANITE = dict(embedding_multiplier=12.0, residual_multiplier=0.22, attention_multiplier=0.03,
               logits_scaling=2.0, rms_norm_eps=1e-5, tie_word_embeddings=True)
GRANITE_MOE = GRANITE | dict(num_local_experts=8, num_experts_per_tok=2, intermediate_size=128)
GRANITE_4 = GRANITE | dict(
    layer_types=["mamba", "mamba", "attention", "mamba"], position_embedding_type="nope",
    num_local_experts=0, num_experts_per_tok=0, shared_intermediate_size=512, rope_theta=1e4,
    mamba_n_heads=8, mamba_d_head=64, mamba_n_groups=1, mamba_d_state=128, mamba_d_conv=4,
    mamba_expand=2, mamba_chunk_size=32)
NEMOTRON = HEAD | dict(
    num_hidden_layers=6, hybrid_override_pattern="M-M*-M", mamba_num_heads=8, mamba_head_dim=64,
    n_groups=2, ssm_state_size=128, conv_kernel=4, chunk_size=32, layer_norm_epsilon=1e-5)
NEMOTRON_MOE = NEMOTRON | ROUTED | dict(hybrid_override_pattern="MEM*EM",
                                        moe_shared_expert_intermediate_size=256)
LFM2 = dict(layer_types=["conv", "conv", "full_attention", "conv"], conv_L_cache=3)

BERT = SIZES | dict(max_position_embeddings=512)
XLM_ROBERTA = SIZES | dict(max_position_embeddings=514, pad_token_id=1, type_vocab_size=1,
                           layer_norm_eps=1e-5)
ONE_LABEL = dict(id2label={"0": "LABEL_0"})
NOMIC = SIZES | dict(
    n_embd=256, n_inner=512, n_layer=4, n_head=4, n_positions=8192, max_trained_positions=2048,
    activation_function="swiglu", causal=False, prenorm=False, qkv_proj_bias=False,
    mlp_fc1_bias=False, mlp_fc2_bias=False, rotary_emb_base=1000, rotary_emb_fraction=1.0,
    rotary_emb_interleaved=False, rotary_emb_scale_base=None, layer_norm_epsilon=1e-12)

MODELS = {
    "llama-3.1": causal_lm("Llama", dict(rope_theta=5e5, rope_scaling=LLAMA3)),
    "llama-linear": causal_lm("Llama", dict(rope_scaling=dict(type="linear", factor=4.0),
                                            attention_bias=True)),
    "mixtral": causal_lm("Mixtral", dict(num_local_experts=4, num_experts_per_tok=2)),
    "smollm3": causal_lm("SmolLM3", dict(rope_theta=5e6, no_rope_layers=[1, 1, 1, 0])),
    "smollm3-yarn": causal_lm("SmolLM3", dict(rope_scaling=YARN, no_rope_layer_interval=2)),
    "ministral3": causal_lm("Ministral3", HEAD | dict(rope_parameters=MINISTRAL)),
    "devstral2": causal_lm("Ministral3", HEAD | dict(
        rope_parameters=MINISTRAL | dict(mscale_all_dim=0.0, llama_4_scaling_beta=0.0))),
    "mistral-small": multimodal("Mistral3", HEAD | dict(
        model_type="mistral", rope_theta=1e9, sliding_window=None), PIXTRAL),
    "phi3": causal_lm("Phi3", {}),
    "phi3-window": causal_lm("Phi3", dict(sliding_window=47)),
    # Which factors apply depends on whether the context is longer than the original one.
    "phi3-longrope": causal_lm("Phi3", longrope(64, num_pairs=32)),
    "phi3-shortrope": causal_lm("Phi3", longrope(2048, num_pairs=32)),
    "phi4-mini": causal_lm("Phi3", longrope(64, num_pairs=48) | dict(
        num_attention_heads=2, num_key_value_heads=1, partial_rotary_factor=0.75,
        sliding_window=262144, tie_word_embeddings=True)),

    "qwen2": causal_lm("Qwen2", {}),
    "qwen3": causal_lm("Qwen3", HEAD),
    "qwen3-yarn": causal_lm("Qwen3", HEAD | dict(rope_scaling=YARN)),
    "qwen3-yarn-factor": causal_lm(
        "Qwen3", HEAD | dict(rope_scaling=YARN | dict(attention_factor=1.1)),
        lost_in_gguf="attention_factor"),
    "qwen3-moe": causal_lm("Qwen3Moe", HEAD | QWEN_MOE),
    "qwen3-next": causal_lm("Qwen3Next", DELTA | QWEN_MOE | SHARED | dict(
        partial_rotary_factor=0.25, rope_theta=1e7, full_attention_interval=4)),
    "qwen3.5": causal_lm("Qwen3_5", QWEN35),
    "qwen3.5-mtp": multimodal("Qwen3_5", QWEN35 | dict(mtp_num_hidden_layers=1),
                              QWEN_VISION | dict(deepstack_visual_indexes=[]), mtp=True),
    "qwen3.5-moe": causal_lm("Qwen3_5Moe", QWEN35 | QWEN_MOE | SHARED),
    "qwen3-vl": multimodal("Qwen3VL", QWEN_VL, QWEN_VISION),
    "qwen3-vl-moe": multimodal("Qwen3VLMoe", QWEN_VL | QWEN_MOE | dict(moe_intermediate_size=64),
                               QWEN_VISION),

    "gemma3": causal_lm("Gemma3", GEMMA3 | dict(rope_theta=1e6, rope_local_base_freq=1e4)),
    "gemma3-linear": multimodal("Gemma3", GEMMA3 | dict(
        rope_scaling=dict(rope_type="linear", factor=8.0)), SIGLIP),
    # llama.cpp knows the 27B model's query_pre_attn_scalar by its number of layers.
    "gemma3-27b": causal_lm("Gemma3", GEMMA3 | dict(
        num_hidden_layers=62, num_attention_heads=2, num_key_value_heads=1, intermediate_size=64,
        query_pre_attn_scalar=128)),
    "gemma3-scalar": causal_lm(
        "Gemma3", GEMMA3 | dict(query_pre_attn_scalar=168, sliding_window_pattern=3),
        lost_in_gguf="query_pre_attn_scalar and sliding_window_pattern"),
    "gemma4": causal_lm("Gemma4", GEMMA4),
    "gemma4-moe": causal_lm("Gemma4", GEMMA4 | dict(
        enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=128,
        attention_k_eq_v=True, num_global_key_value_heads=1)),
    "gemma4-e": causal_lm("Gemma4", GEMMA4_E),
    "gemma4-e-wide": causal_lm("Gemma4", GEMMA4_E | dict(use_double_wide_mlp=True,
                                                         num_key_value_heads=1)),

    "gpt-oss": causal_lm("GptOss", GPT_OSS),
    "gpt-oss-mxfp4": causal_lm("GptOss", GPT_OSS, mxfp4=True),
    "glm4-moe": causal_lm("Glm4Moe", GLM4 | dict(use_qk_norm=True)),
    "glm4-moe-air": causal_lm("Glm4Moe", GLM4 | dict(num_nextn_predict_layers=1), mtp=True),
    "minimax-m2": causal_lm("MiniMaxM2", dict(
        head_dim=128, rotary_dim=64, num_local_experts=8, num_experts_per_tok=2,
        intermediate_size=128, scoring_func="sigmoid")),
    "deepseek-v2-lite": causal_lm("DeepseekV2", MLA | dict(
        q_lora_rank=None, n_shared_experts=2, scoring_func="softmax", norm_topk_prob=False,
        rope_scaling=YARN | dict(mscale=0.707, mscale_all_dim=0.707))),
    "deepseek-v3": causal_lm("DeepseekV3", DEEPSEEK | dict(num_nextn_predict_layers=1), mtp=True),
    "glm4-moe-lite": causal_lm("Glm4MoeLite", MLA),
    "deepseek32": causal_lm("DeepseekV32", DEEPSEEK | INDEXER),
    "glm-dsa": causal_lm("GlmMoeDsa", MLA | INDEXER | dict(num_nextn_predict_layers=1), mtp=True),
    "glm-dsa-shared": causal_lm("GlmMoeDsa", MLA | INDEXER | dict(
        indexer_types=["full", "shared", "full", "shared"])),

    "granite": causal_lm("Granite", GRANITE),
    "granite-moe": causal_lm("GraniteMoe", GRANITE_MOE),
    "granite-4": causal_lm("GraniteMoeHybrid", GRANITE_4 | dict(
        layer_types=["attention"] * 4, position_embedding_type="rope")),
    "granite-hybrid": causal_lm("GraniteMoeHybrid", GRANITE_4),
    "granite-hybrid-moe": causal_lm("GraniteMoeHybrid", GRANITE_4 | GRANITE_MOE),
    "nemotron-h": causal_lm("NemotronH", NEMOTRON),
    "nemotron-nano": causal_lm("NemotronH", NEMOTRON | dict(mamba_head_dim=80, mamba_num_heads=16)),
    "nemotron-h-moe": causal_lm("NemotronH", NEMOTRON_MOE),
    "nemotron-h-latent": causal_lm("NemotronH", NEMOTRON_MOE | dict(moe_latent_size=128)),
    "lfm2": causal_lm("Lfm2", LFM2 | dict(block_auto_adjust_ff_dim=False, block_ff_dim=512)),
    "lfm2-adjusted": causal_lm("Lfm2", dict(full_attn_idxs=[1, 3], block_ff_dim=1024)),
    "lfm2-moe": causal_lm("Lfm2Moe", LFM2 | QWEN_MOE | dict(num_dense_layers=1)),

    "bert": TinyModel("BertModel", BERT, "embedding", pooling="mean"),
    "bert-cls": TinyModel("BertModel", BERT, "embedding", pooling="cls"),
    "bert-reranker": TinyModel("BertForSequenceClassification", BERT | ONE_LABEL, "scores",
                               lost_in_gguf="the pooler"),
    "xlm-roberta": TinyModel("XLMRobertaModel", XLM_ROBERTA, "embedding", pooling="cls"),
    "xlm-roberta-reranker": TinyModel("XLMRobertaForSequenceClassification",
                                      XLM_ROBERTA | ONE_LABEL, "scores"),
    "nomic-bert": TinyModel("NomicBertModel", NOMIC, "embedding", pooling="mean"),
    "gemma-embedding": TinyModel(
        "Gemma3TextModel", BASE | GEMMA3 | dict(use_bidirectional_attention=True), "embedding",
        pooling="mean", dense_sizes=(512, 256)),
    "qwen3-embedding": TinyModel("Qwen3Model", BASE | HEAD, "embedding", pooling="lasttoken"),
    "qwen3-reranker": causal_lm("Qwen3", HEAD | dict(tie_word_embeddings=True), output="scores"),
    "qwen3-reranker-untied": causal_lm("Qwen3", HEAD, output="scores"),
}
# fmt: on
