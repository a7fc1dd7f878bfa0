"""Weights that a type cannot represent are refused, instead of being clipped or zeroed."""

import numpy as np
import pytest

import llmdeploy
from llmdeploy import InputError
from llmdeploy.quantize.convert import prepare_gguf
from tests.kit.editing import rewrite, stored_tensors

MATRIX = "blk.1.attn_v.weight"


def quantized_tensors(source, **quantization):
    plan = llmdeploy.plan({"model": {"source": source}, "quantization": quantization})
    _, header = prepare_gguf(plan)
    return header.tensors


@pytest.mark.parametrize(
    ("weights", "factor", "problem"),
    [
        ("F16", 1e6, "too large"),
        ("Q4_0", 1e7, "too large"),
        ("Q4_K_M", 1e10, "too large"),
        ("Q8_0", 1e-6, "too small"),
    ],
)
def test_values_out_of_range_are_refused_unless_an_override_keeps_them(
    tiny, tmp_path, weights, factor, problem
):
    scaled = stored_tensors(tiny)[MATRIX] * np.float32(factor)
    path = rewrite(tiny, tmp_path / "model.gguf", tensors={MATRIX: scaled})
    with pytest.raises(InputError, match=f"{MATRIX} are {problem} for"):
        quantized_tensors(path, weights=weights)
    overrides = [{"match": MATRIX, "type": "BF16"}]
    assert quantized_tensors(path, weights=weights, overrides=overrides)[MATRIX].type == "BF16"


def test_near_zero_rows_and_zero_tensors_are_quantized(tiny, tmp_path):
    tensors = stored_tensors(tiny)
    tensors[MATRIX][:] = 0
    tensors["token_embd.weight"][100:] *= 1e-20
    path = rewrite(tiny, tmp_path / "model.gguf", tensors=tensors)
    assert quantized_tensors(path, weights="Q8_0")[MATRIX].type == "Q8_0"
