"""GGUF settings with the sizes of published models. Most have only their first few layers."""

from typing import Any, NamedTuple


class Published(NamedTuple):
    architecture: str
    vocab_size: int
    settings: dict[str, Any]
    optional_tensors: tuple[str, ...] = ()  # that it has; `*` stands for a layer's number


def dense(layers, hidden_size, intermediate_size, heads, kv_heads, head_dim):
    return {
        "block_count": layers,
        "context_length": 32768,
        "embedding_length": hidden_size,
        "feed_forward_length": intermediate_size,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }


def experts(count, used, size, shared_size=0):
    settings = {
        "expert_count": count,
        "expert_used_count": used,
        "expert_feed_forward_length": size,
    }
    return settings | ({"expert_shared_feed_forward_length": shared_size} if shared_size else {})


def ssm(inner_size, heads, groups):
    sizes = {"inner_size": inner_size, "time_step_rank": heads, "group_count": groups}
    return {
        f"ssm.{key}": size for key, size in (sizes | {"state_size": 128, "conv_kernel": 4}).items()
    }


def sparse_latent(q_rank, qk_head_dim, v_head_dim, indexer_heads):
    return {
        "attention.value_length": 512,
        "attention.kv_lora_rank": 512,
        "attention.q_lora_rank": q_rank,
        "attention.key_length_mla": qk_head_dim,
        "attention.value_length_mla": v_head_dim,
        "attention.indexer.head_count": indexer_heads,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
    }


# fmt: off
HEAD = "output.weight"
ROUTER_BIAS = "blk.*.exp_probs_b.bias"
MAMBA_BIAS = "blk.*.ssm_conv1d.bias"
HALF_ROPE = {"rope.dimension_count": 64}
SIGMOID = {"expert_gating_func": 2}
DEEPSEEK_MOE = SIGMOID | {
    "expert_shared_count": 1, "expert_weights_norm": True, "expert_weights_scale": 2.5,
    "leading_dense_block_count": 1}
QWEN_VL = {"rope.dimension_sections": [24, 20, 20, 0], "n_deepstack_layers": 3}
GRANITE = {"embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 8.0,
           "attention.scale": 0.015625}
NEMOTRON = {"attention.layer_norm_epsilon": 1e-5, "rope.scaling.finetuned": False}
E2B_MLP_SIZES = [6144] * 15 + [12288] * 20
LFM2_HEADS = [0, 0, 8, 0, 0, 8, 0, 0, 8, 0, 8, 0, 8, 0, 8, 0]

PUBLISHED = {
    "smollm3-3b": Published("smollm3", 128256, dense(12, 2048, 11008, 16, 4, 128)),
    "gemma3-4b": Published("gemma3", 262208, dense(12, 2560, 10240, 8, 4, 256) | {
        "attention.sliding_window": 1024}),
    "gemma4-e2b": Published("gemma4", 262144, dense(35, 1536, E2B_MLP_SIZES, 8, 1, 512) | {
        "attention.key_length_swa": 256, "attention.value_length_swa": 256,
        "rope.dimension_count": 512, "rope.dimension_count_swa": 256,
        "attention.sliding_window": 512, "attention.shared_kv_layers": 20,
        "attention.sliding_window_pattern": [True, True, True, True, False] * 7,
        "embedding_length_per_layer_input": 256}, ("rope_freqs.weight", "blk.*.attn_v.weight")),
    "ministral3-3b": Published("mistral3", 131072, dense(10, 3072, 9216, 32, 8, 128)),
    "phi3-mini": Published("phi3", 32064, dense(10, 3072, 8192, 32, 32, 96),
                           (HEAD, "blk.*.attn_qkv.weight", "blk.*.ffn_up.weight")),
    "granite3-2b": Published("granite", 49159, dense(16, 2048, 8192, 32, 8, 64) | GRANITE),
    "glm4.5-air": Published("glm4moe", 151552, dense(4, 4096, 10944, 96, 8, 128) | HALF_ROPE
                            | experts(128, 8, 1408) | DEEPSEEK_MOE, (HEAD, ROUTER_BIAS)),
    "minimax-m2": Published("minimax-m2", 200064, dense(3, 3072, 1536, 48, 8, 128) | HALF_ROPE
                            | experts(256, 8, 1536) | SIGMOID, (HEAD, ROUTER_BIAS)),
    "qwen3-next-80b": Published(
        "qwen3next", 151936, dense(4, 2048, 5120, 16, 2, 256) | HALF_ROPE | ssm(4096, 32, 16)
        | experts(512, 10, 512, 512), (HEAD, "blk.*.ffn_gate_inp_shexp.weight")),
    "qwen3-vl-4b": Published("qwen3vl", 151936, dense(12, 2560, 9728, 32, 8, 128) | QWEN_VL),
    "qwen3-vl-30b": Published("qwen3vlmoe", 151936, dense(8, 2048, 6144, 32, 4, 128) | QWEN_VL
                              | experts(128, 8, 768), (HEAD,)),
    "nemotron-nano-9b": Published(
        "nemotron_h", 131072, dense(8, 4480, [0, 15680, 0, 15680, 0, 0, 15680, 0], 40,
                                    [0, 0, 0, 0, 0, 8, 0, 0], 128)
        | ssm(10240, 128, 8) | NEMOTRON, (HEAD, MAMBA_BIAS)),
    "nemotron3-nano-30b": Published(
        "nemotron_h_moe", 131072, dense(7, 2688, [0, 1856, 0, 1856, 0, 0, 1856], 32,
                                        [0, 0, 0, 0, 0, 2, 0], 128)
        | ssm(4096, 64, 8) | NEMOTRON | experts(128, 6, 1856, 3712)
        | {"expert_shared_count": 1, "expert_weights_norm": True},
        (HEAD, ROUTER_BIAS, MAMBA_BIAS)),
    "granite4-h-tiny": Published(
        "granitehybrid", 100352, dense(20, 1536, 512, 12, [0, 0, 0, 0, 0, 4, 0, 0, 0, 0] * 2, 128)
        | ssm(3072, 48, 1) | GRANITE | experts(64, 6, 512, 1024)
        | {"rope.scaling.finetuned": False}, (MAMBA_BIAS,)),
    "lfm2-1.2b": Published("lfm2", 65536, dense(16, 2048, 8192, 32, LFM2_HEADS, 64)
                           | {"shortconv.l_cache": 3}),
    "lfm2-8b-a1b": Published(
        "lfm2moe", 65536, dense(12, 2048, 7168, 32, LFM2_HEADS[:12], 64) | experts(32, 4, 1792)
        | SIGMOID | {"shortconv.l_cache": 3, "leading_dense_block_count": 2}, (ROUTER_BIAS,)),
    "deepseek-v3.2": Published(
        "deepseek32", 129280, dense(2, 7168, 18432, 128, 1, 576) | HALF_ROPE | DEEPSEEK_MOE
        | sparse_latent(1536, 192, 128, 64) | experts(256, 8, 2048), (HEAD, ROUTER_BIAS)),
    "glm-5": Published(
        "glm-dsa", 154880, dense(2, 6144, 12288, 64, 1, 576) | HALF_ROPE | DEEPSEEK_MOE
        | sparse_latent(2048, 256, 256, 32) | experts(256, 8, 2048), (HEAD, ROUTER_BIAS)),
}
# fmt: on
