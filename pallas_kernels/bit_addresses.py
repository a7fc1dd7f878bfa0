"""Describes where a block keeps its values, as arrays of bit addresses. Imports no JAX.

A bit's address is 8 times its byte's offset in the block, plus its place in that byte. Each
function returns [values, bits of a value], with a value's least significant bit first.
"""

import numpy as np


def striped(offset: int, count: int, bits: int, span: int) -> np.ndarray:
    """GGUF's usual packing of `count` values of `bits` bits, from byte `offset` on.

    The first `span` values take the lowest bits of `span` bytes, and the next `span` values take
    the next bits of the same bytes. When those are full, the next `span` bytes follow.
    """
    chunk, index_in_chunk = np.divmod(np.arange(count), span * 8 // bits)
    stripe, byte = np.divmod(index_in_chunk, span)
    lowest_bits = 8 * (offset + chunk * span + byte) + stripe * bits
    return lowest_bits[:, None] + np.arange(bits)


def strided(first_bit: int, count: int, bits: int, stride: int = 0) -> np.ndarray:
    """Values that start every `stride` bits from `first_bit` on. By default there are no gaps."""
    lowest_bits = first_bit + (stride or bits) * np.arange(count)
    return lowest_bits[:, None] + np.arange(bits)


def repeated(addresses: np.ndarray, times: int, stride: int) -> np.ndarray:
    """A pattern of values that recurs every `stride` bits."""
    return np.vstack([addresses + stride * i for i in range(times)])
