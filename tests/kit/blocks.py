"""Random quantized matrices, with the weights that they stand for."""

import math

import gguf

from pallas_kernels.formats import FORMATS
from pallas_kernels.random_blocks import random_blocks


def random_matrix(type_name, shape, rng):
    """Returns GGUF bytes [..., rows, row bytes], and the gguf package's dequantization of them."""
    fmt = FORMATS[type_name]
    blocks = random_blocks(fmt, math.prod(shape) // fmt.block, shape[-1] ** -0.5, rng)
    raw = blocks.reshape(*shape[:-1], -1)
    return raw, gguf.dequantize(raw, gguf.GGMLQuantizationType[type_name]).reshape(shape)
