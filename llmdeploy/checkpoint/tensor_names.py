"""GGUF's conventions for the names of tensors."""

import math
import re
from functools import cache

EMBEDDING = "token_embd.weight"
LM_HEAD = "output.weight"
ROPE_DIVISORS = "rope_freqs.weight"
ROUTER = "ffn_gate_inp"
# These have two axes, but no product with them is ever taken.
_READ_BY_ELEMENT = re.compile(r"conv1d|shortconv\.conv\.|_norm\.|^(position_embd|token_types)\.")


@cache
def layer_of(tensor: str) -> int | None:
    """The N of `blk.N.*`, or None for a tensor outside the language model's layers."""
    parts = tensor.split(".")
    return int(parts[1]) if parts[0] == "blk" else None


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    """llama-quantize's rule. It goes by name, as a file is quantized before any block reads it."""
    is_matrix = math.prod(shape[:-1]) > 1 and name.endswith(".weight")
    return is_matrix and not _READ_BY_ELEMENT.search(name)
