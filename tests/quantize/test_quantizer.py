import gguf
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from llmdeploy.checkpoint.mixes import FALLBACK_TYPES, FLOAT_TYPES
from llmdeploy.quantize.quantizer import quantize
from pallas_kernels.formats import FORMATS


@given(
    type_name=st.sampled_from([name for name in FALLBACK_TYPES if name not in FLOAT_TYPES]),
    seed=st.integers(0, 999),
    magnitude=st.sampled_from([0.02, 1, 300]),
)
def test_the_gguf_package_reads_back_what_was_quantized(type_name, seed, magnitude):
    rng = np.random.default_rng(seed)
    fmt = FORMATS[type_name]
    values = np.float32(magnitude * rng.standard_normal((rng.integers(4, 40), 512)))
    # These rows are special cases: all zero, constant, and all negative.
    values[0] = 0
    values[1] = magnitude
    values[2] = -np.abs(values[2])
    restored = gguf.dequantize(quantize(values, fmt), gguf.GGMLQuantizationType[type_name])
    assert not restored[0].any()
    errors = np.linalg.norm(restored - values, axis=1)[1:] / np.linalg.norm(values, axis=1)[1:]
    is_ternary = type_name == "TQ2_0"
    assert errors.max() < (0.95 if is_ternary else 2 / 2**fmt.codes.bits)
