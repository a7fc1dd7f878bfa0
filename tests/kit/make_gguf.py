"""Write a GGUF fixture: a tiny random model, or the sparse skeleton of a published one."""

import argparse
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q
from gguf import LlamaFileType as FileType

from tests.kit import gguf_archs as archs
from tests.kit.gguf_archs import Blueprint, Dims, Tensor, Value
from tests.kit.gguf_payload import add_tokenizer, random_blocks, random_floats, tensor_rng

# Picks a matrix's type from its role ("attn_v"), its layer (-1 if none) and the layer count.
Recipe = Callable[[str, int, int], Q]


def all_f32(role: str, layer: int, layers: int) -> Q:
    return Q.F32


def mxfp4_experts(role: str, layer: int, layers: int, *, rest: Q) -> Q:
    return Q.MXFP4 if role.endswith("_exps") else rest


def q4_k_m(role: str, layer: int, layers: int) -> Q:
    """llama-quantize's mix: Q6_K in the first and last eighth and every third layer between."""
    edge = layers // 8
    favoured = layer < edge or layer >= 7 * layers // 8 or (layer - edge) % 3 == 2
    sensitive = role in ("attn_v", "attn_qkv") or role.startswith("ffn_down")
    return Q.Q6_K if role == "output" or (sensitive and favoured) else Q.Q4_K


def q3_k_m(role: str, layer: int, layers: int) -> Q:
    if role.startswith("ffn_down"):
        return Q.Q5_K if layer < layers // 16 else Q.Q4_K
    return {"output": Q.Q6_K, "attn_output": Q.Q4_K}.get(role, Q.Q3_K)


def amended(recipe: Recipe, **types: Q) -> Recipe:
    return lambda role, layer, layers: types.get(role, recipe(role, layer, layers))


@dataclass(frozen=True)
class Model:
    build: Callable[[Dims], Blueprint]
    dims: Dims
    pre_tokenizer: str
    add_bos: bool = False
    recipe: Recipe = all_f32
    file_type: FileType = FileType.ALL_F32

    def tensor_type(self, tensor: Tensor) -> Q:
        if not tensor.quantizable:
            return Q.F32
        parts = tensor.name.split(".")
        layer = int(parts[1]) if parts[0] == "blk" else -1
        # The full depth, so that a --layers variant is a prefix of the whole model.
        return self.recipe(parts[-2], layer, self.dims.layers)


# fmt: off
_TINY = Dims(layers=3, dim=256, heads=8, kv_heads=2, head_dim=64, ff=768, vocab=384,
             context=4096, rope_base=1e4, eps=1e-6)
_TINY_MOE = replace(_TINY, experts=8, experts_used=3, expert_ff=256)
_TINY_QWEN35 = replace(_TINY, layers=8, heads=4, head_dim=128, ff=512)
_tiny_qwen35 = partial(archs.qwen35, state=64, k_heads=2, v_heads=8, rope_sections=(6, 5, 5))

TINY: dict[str, Model] = {
    "tiny-llama": Model(
        partial(archs.llama, scaled_from=64), replace(_TINY, heads=4, eps=1e-5), "llama-bpe", True),
    "tiny-qwen3": Model(archs.qwen3, replace(_TINY, rope_base=1e6), "qwen2"),
    "tiny-qwen3moe": Model(archs.qwen3, replace(_TINY_MOE, rope_base=1e6), "qwen2"),
    "tiny-gpt-oss": Model(
        partial(archs.gpt_oss, window=8),
        replace(_TINY_MOE, layers=4, ff=512, expert_ff=512, experts_used=4, rope_base=1.5e5,
                eps=1e-5),
        "gpt-4o", False, partial(mxfp4_experts, rest=Q.F32), FileType.MOSTLY_MXFP4_MOE),
    "tiny-deepseek2": Model(
        partial(archs.deepseek2, q_rank=512, kv_rank=256, rope_dim=32, v_dim=64, dense_layers=2,
                groups=4, groups_used=2, routed_scale=2.5, yarn_factor=32),
        replace(_TINY_MOE, layers=4, heads=4, kv_heads=1, head_dim=128, ff=512, experts=16,
                experts_used=4),
        "deepseek-v3", True),
    "tiny-qwen35": Model(_tiny_qwen35, _TINY_QWEN35, "qwen35"),
    "tiny-qwen35-mtp": Model(partial(_tiny_qwen35, mtp=True), _TINY_QWEN35, "qwen35"),
    "tiny-qwen35moe": Model(
        partial(_tiny_qwen35, shared_ff=512),
        replace(_TINY_MOE, layers=4, heads=4, head_dim=128, ff=0), "qwen35"),
    # As in the 26B, neither feed-forward width is a multiple of 256.
    "tiny-gemma4": Model(
        partial(archs.gemma4, window=8, period=3, global_kv_heads=1),
        replace(_TINY_MOE, layers=6, heads=4, ff=288, expert_ff=96, rope_base=1e6), "gpt-2", True),
}

_GPT_OSS = Dims(layers=24, dim=2880, heads=64, kv_heads=8, head_dim=64, ff=2880, vocab=201088,
                context=131072, rope_base=1.5e5, eps=1e-5, experts=32, experts_used=4,
                expert_ff=2880)
_DEEPSEEK = Dims(layers=61, dim=7168, heads=128, kv_heads=1, head_dim=192, ff=18432, vocab=129280,
                 context=163840, rope_base=1e4, eps=1e-6, experts=256, experts_used=8,
                 expert_ff=2048)
_gpt_oss_20b = Model(partial(archs.gpt_oss, window=128), _GPT_OSS, "gpt-4o", False,
                     partial(mxfp4_experts, rest=Q.Q8_0), FileType.MOSTLY_MXFP4_MOE)
_mla = partial(archs.deepseek2, q_rank=1536, kv_rank=512, rope_dim=64, v_dim=128)
_SHARED = ("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp")

SKELETONS: dict[str, Model] = {
    "llama-3-8b": Model(
        archs.llama,
        Dims(layers=32, dim=4096, heads=32, kv_heads=8, head_dim=128, ff=14336, vocab=128256,
             context=8192, rope_base=5e5, eps=1e-5),
        "llama-bpe", True, q4_k_m, FileType.MOSTLY_Q4_K_M),
    "gpt-oss-20b": _gpt_oss_20b,
    "gpt-oss-120b": replace(_gpt_oss_20b, dims=replace(_GPT_OSS, layers=36, experts=128)),
    # The next two are 0.8 GiB larger as published than llama-quantize makes them. Which tensors
    # grew is unknown: these amendments are one of many guesses that give the published size.
    "deepseek-v3.1": Model(
        partial(_mla, dense_layers=3, groups=8, groups_used=4, routed_scale=2.5, yarn_factor=40),
        _DEEPSEEK, "deepseek-v3", True,
        amended(q4_k_m, attn_q_a=Q.Q5_K, attn_kv_a_mqa=Q.Q6_K, attn_k_b=Q.Q8_0,
                **dict.fromkeys(_SHARED, Q.Q6_K)),
        FileType.MOSTLY_Q4_K_M),
    "kimi-k2": Model(
        partial(_mla, dense_layers=1, groups=1, groups_used=1, routed_scale=2.827, yarn_factor=64),
        replace(_DEEPSEEK, heads=64, vocab=163840, context=262144, rope_base=5e4, eps=1e-5,
                experts=384),
        "kimi-k2", False,
        amended(q3_k_m, attn_kv_a_mqa=Q.Q8_0, attn_k_b=Q.Q8_0, attn_v_b=Q.Q5_K,
                **dict.fromkeys(_SHARED, Q.Q5_K)),
        FileType.MOSTLY_Q3_K_M),
    "qwen3.6-27b": Model(
        partial(archs.qwen35, state=128, k_heads=16, v_heads=48, rope_sections=(11, 11, 10)),
        Dims(layers=64, dim=5120, heads=24, kv_heads=4, head_dim=256, ff=17408, vocab=248320,
             context=262144, rope_base=1e7, eps=1e-6),
        "qwen35", False,
        amended(q4_k_m, ssm_out=Q.Q5_K, ssm_alpha=Q.F32, ssm_beta=Q.F32), FileType.MOSTLY_Q4_K_M),
}
# fmt: on
MODELS = TINY | SKELETONS


@dataclass(frozen=True)
class Summary:
    tensors: int
    params: int
    data_bytes: int


def _add_value(writer: gguf.GGUFWriter, key: str, value: Value) -> None:
    """llama.cpp checks value types: integers must be u32, though arrays of them are i32."""
    kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
    writer.add_key_value(key, value, kind)


def _nbytes(tensor: Tensor, kind: Q) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))


def write(
    name: str, out: Path, *, seed: int = 0, layers: int | None = None, fill: bool = False
) -> Summary:
    """Write fixture `name`. A skeleton's data is a hole in the file unless `fill` is set."""
    model = MODELS[name]
    plan = model.build(replace(model.dims, layers=layers or model.dims.layers))
    entries = [(tensor, model.tensor_type(tensor)) for tensor in plan.tensors]
    data_bytes = sum(_nbytes(*entry) for entry in entries)
    fill = fill or name in TINY
    if fill and data_bytes > shutil.disk_usage(out.parent).free:
        raise OSError(f"{name} needs {data_bytes / 2**30:.1f} GiB, more than {out.parent} has free")

    writer = gguf.GGUFWriter(out, plan.arch)
    writer.add_type("model")
    writer.add_name(f"{name} ({'random weights' if fill else 'skeleton'})")
    writer.add_file_type(model.file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in plan.meta.items():
        _add_value(writer, f"{plan.arch}.{key}", value)
    is_text = add_tokenizer(writer, plan.dims.vocab, model.pre_tokenizer, model.add_bos)
    for tensor, kind in entries:
        nbytes = _nbytes(tensor, kind)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    has_head = any(tensor.name == "output.weight" for tensor in plan.tensors)
    head = "output.weight" if has_head else "token_embd.weight"
    aligned = partial(writer.ggml_pad, n=writer.data_alignment)
    offset = aligned(out.stat().st_size)
    with out.open("r+b") as file:
        for tensor, kind in entries:
            if fill:
                file.seek(offset)
                rng = tensor_rng(seed, tensor.name)
                if kind == Q.F32:
                    values = random_floats(tensor, rng)
                    if tensor.name == head:  # greedy output stays printable and does not stop
                        values[~is_text] *= 0.3
                    file.write(values)
                else:
                    file.writelines(random_blocks(tensor, kind, rng))
            offset += aligned(_nbytes(tensor, kind))
        file.truncate(offset)
    return Summary(len(entries), sum(math.prod(t.shape) for t in plan.tensors), data_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("out", type=Path, metavar="OUT.gguf")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layers", type=int, help="build this many layers")
    parser.add_argument("--fill", action="store_true", help="give a skeleton random weights")
    args = parser.parse_args()
    if args.seed < 0 or (args.layers is not None and args.layers < 1):
        parser.error("--seed must be at least 0 and --layers at least 1")
    try:
        made = write(args.name, args.out, seed=args.seed, layers=args.layers, fill=args.fill)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    print(
        f"{args.out}: {made.tensors} tensors, {made.params / 1e9:.3f} B parameters, "
        f"{made.data_bytes / 2**30:.3f} GiB"
    )


if __name__ == "__main__":
    main()
