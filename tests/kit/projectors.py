"""Random projectors that llama.cpp loads."""

import math
from dataclasses import dataclass

import gguf
import numpy as np

QWEN = "qwen3vl_merger"
GEMMA = "gemma4v"
POSITIONS = "v.position_embd.weight"


@dataclass(frozen=True, kw_only=True)
class Sizes:
    kind: str
    layers: int = 2
    hidden_size: int = 144
    heads: int = 2
    intermediate_size: int = 208
    patch_size: int = 16
    mean: tuple = (0.5, 0.5, 0.5)
    std: tuple = (0.5, 0.5, 0.5)
    table_side: int


TINY = {
    QWEN: Sizes(kind=QWEN, mean=(0.5, 0.4, 0.6), std=(0.5, 0.3, 0.4), table_side=6),
    GEMMA: Sizes(kind=GEMMA, mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0), table_side=128),
}
QWEN_27B = Sizes(
    kind=QWEN, layers=27, hidden_size=1152, heads=16, intermediate_size=4304, table_side=48
)


def shapes(sizes, output_size):
    """Each tensor, as llama.cpp's converter names and shapes it."""
    hidden = sizes.hidden_size
    up = (sizes.intermediate_size, hidden)
    kernel = (hidden, 3, sizes.patch_size, sizes.patch_size)
    layer = {"ln1": (hidden,), "ln2": (hidden,), "attn_out": (hidden, hidden)}
    layer |= {"ffn_up": up, "ffn_down": up[::-1]}
    if sizes.kind == QWEN:
        layer["attn_qkv"] = 3 * hidden, hidden
        merged = 4 * hidden
        ends = {"v.post_ln": (hidden,), "mm.0": (merged, merged), "mm.2": (output_size, merged)}
    else:
        layer |= {f"attn_{name}": (hidden, hidden) for name in "qkv"} | {"ffn_gate": up}
        layer |= {f"attn_{name}_norm": (hidden // sizes.heads,) for name in "qk"}
        layer |= dict.fromkeys(("attn_post_norm", "ffn_post_norm"), (hidden,))
        ends = {"mm.input_projection": (output_size, hidden)}
    stems = {
        f"v.blk.{i}.{name}": shape for i in range(sizes.layers) for name, shape in layer.items()
    }
    stems |= ends | {"v.patch_embd": kernel}
    tensors = {f"{stem}.weight": shape for stem, shape in stems.items()}
    if sizes.kind == QWEN:
        tensors |= {POSITIONS: (sizes.table_side**2, hidden), "v.patch_embd.weight.1": kernel}
        return tensors | {f"{stem}.bias": shape[:1] for stem, shape in stems.items()}
    tensors[POSITIONS] = 2, sizes.table_side, hidden
    return tensors | dict.fromkeys(("v.std_bias", "v.std_scale"), (hidden,))


def write(path, sizes, output_size, matrices="F32", flat_positions=False):
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(sizes.kind)
    writer.add_vision_use_gelu(True)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean(sizes.mean)
    writer.add_vision_image_std(sizes.std)
    counts = {
        "block_count": sizes.layers,
        "embedding_length": sizes.hidden_size,
        "attention.head_count": sizes.heads,
        "feed_forward_length": sizes.intermediate_size,
        "patch_size": sizes.patch_size,
        "image_size": sizes.patch_size * 48,
        "projection_dim": output_size,
        "spatial_merge_size": 2 if sizes.kind == QWEN else 3,
    }
    for key, value in counts.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    rng = np.random.default_rng(0)
    for name, shape in shapes(sizes, output_size).items():
        values = rng.standard_normal(shape, np.float32)
        if len(shape) == 1:
            values = 0.2 * values + (0 if "bias" in name else 1)
            if name.endswith(("q_norm.weight", "k_norm.weight")):
                values *= 0.4  # Gemma's scores are not scaled, so its head norms are small
        elif name != POSITIONS:
            values /= math.sqrt(math.prod(shape[1:]))
        elif flat_positions:
            values[:] = values[0]
        is_matrix = len(shape) == 2 and name != POSITIONS
        kind = gguf.GGMLQuantizationType[matrices if is_matrix else "F32"]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
