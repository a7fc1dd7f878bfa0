"""The types that a quantization mix gives to fused tensors."""

import llmdeploy
from llmdeploy.quantize.convert import prepare_gguf
from tests.kit.fusing import fuse
from tests.kit.logits import recipe


def test_a_fused_tensor_gets_the_type_of_its_value_projection(model_file, tmp_path):
    def quantized_types(path, projection):
        plan = llmdeploy.plan(recipe(path), ["quantization.weights=Q4_K_M"])
        _, header = prepare_gguf(plan)
        return [header.tensors[f"blk.{layer}.{projection}.weight"].type for layer in range(3)]

    separate = model_file("tiny-qwen35")
    fused_types = quantized_types(fuse(separate, tmp_path / "fused.gguf"), "attn_qkv_gate")
    assert fused_types == quantized_types(separate, "attn_qkv")
    assert "Q6_K" in fused_types
