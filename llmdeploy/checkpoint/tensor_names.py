"""GGUF's conventions for the names of tensors."""

import math
from functools import cache

EMBEDDING = "token_embd.weight"
LM_HEAD = "output.weight"
ROPE_DIVISORS = "rope_freqs.weight"


@cache
def layer_of(tensor: str) -> int | None:
    """The N of `blk.N.*`, or None for a tensor outside the language model's layers."""
    parts = tensor.split(".")
    return int(parts[1]) if parts[0] == "blk" else None


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    """llama-quantize's rule. It goes by name, as a file is quantized before any block reads it."""
    return math.prod(shape[:-1]) > 1 and name.endswith(".weight") and "conv1d" not in name
