"""Random projectors that llama.cpp loads."""

import math

import gguf
import numpy as np

from llmdeploy.arch.vision import GEMMA, POSITIONS, QWEN, VisionConfig, vision_shapes

TINY = {
    QWEN: VisionConfig(QWEN, 2, 144, 2, 208, 16, 1e-6, (0.5, 0.4, 0.6), (0.5, 0.3, 0.4), 6, 0),
    GEMMA: VisionConfig(GEMMA, 2, 144, 2, 208, 16, 1e-6, (0.0,) * 3, (1.0,) * 3, 128, 0),
}
QWEN_27B = VisionConfig(QWEN, 27, 1152, 16, 4304, 16, 1e-6, (0.5,) * 3, (0.5,) * 3, 48, 0)


def write(path, vision, output, matrices="F32", flat_positions=False):
    writer, rng = gguf.GGUFWriter(path, "clip"), np.random.default_rng(0)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(vision.kind)
    writer.add_vision_use_gelu(True)
    writer.add_vision_attention_layernorm_eps(vision.epsilon)
    writer.add_vision_image_mean(vision.mean)
    writer.add_vision_image_std(vision.deviation)
    counts = {
        "block_count": vision.layers,
        "embedding_length": vision.width,
        "attention.head_count": vision.heads,
        "feed_forward_length": vision.hidden,
        "patch_size": vision.patch,
        "image_size": vision.patch * 48,
        "projection_dim": output,
        "spatial_merge_size": vision.family.merge,
    }
    for key, value in counts.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    needed, optional = vision_shapes(vision, output)
    for name, shape in (needed | optional).items():
        values = rng.standard_normal(shape, np.float32)
        if len(shape) == 1:  # Gemma's scores are not scaled, so its head norms are small
            values = (0.2 * values + ("bias" not in name)) * (
                0.4 if name[-13:] in ("q_norm.weight", "k_norm.weight") else 1
            )
        elif name != POSITIONS:
            values /= math.sqrt(math.prod(shape[1:]))
        elif flat_positions:
            values[:] = values[0]
        kind = gguf.GGMLQuantizationType[
            matrices if len(shape) == 2 and name != POSITIONS else "F32"
        ]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
