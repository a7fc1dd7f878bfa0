"""Every weight type, as the places in a GGUF block that hold each bit. Imports no JAX.

One formula covers them all. For weight i of a block, in group g:

    weight = scale * group_scale[g] * level(code[i]) + minimum * group_minimum[g]

A part that a type lacks counts as 1, except `minimum`, which counts as 0. Repacking and every
kernel are derived from this table, so a new type needs only a row.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

Encoding = Literal["float32", "float16", "bfloat16", "e8m0_half"]
_ENCODED_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "e8m0_half": 1}


@dataclass(frozen=True)
class Number:
    """A floating-point number of a block. `e8m0_half` is the power of two 2^(byte - 128)."""

    offset: int
    encoding: Encoding = "float16"
    sign: int = 1

    @property
    def nbytes(self) -> int:
        return _ENCODED_BYTES[self.encoding]


@dataclass(frozen=True, eq=False)
class Field:
    """Small integers of a block, each standing for its unsigned value minus `zero`."""

    addresses: np.ndarray  # [count, bits]: bit offsets into the block, least significant first
    zero: int = 0
    signed: bool = False  # two's complement in the file: repacking flips the top bit

    @property
    def count(self) -> int:
        return self.addresses.shape[0]

    @property
    def bits(self) -> int:
        return self.addresses.shape[1]


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    block: int  # weights in a block
    nbytes: int  # of a block in the file
    scale: Number
    codes: Field | None = None  # None: the weights are plain floats
    table: tuple[int, ...] | None = None  # level of each code, where it is not code - zero
    group_scales: Field | None = None
    minimum: Number | None = None
    group_minimums: Field | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def group(self) -> int:
        """How many neighbouring weights share one effective scale."""
        return self.block // self.group_scales.count if self.group_scales else self.block

    @property
    def numbers(self) -> tuple[Number, ...]:
        return (self.scale, self.minimum) if self.minimum else (self.scale,)


def striped(offset: int, count: int, bits: int, span: int) -> np.ndarray:
    """GGUF's packing: values take the low bits of `span` bytes, then the next bits of the same."""
    run, place = np.divmod(np.arange(count), span * 8 // bits)
    stripe, byte = np.divmod(place, span)
    return (8 * (offset + run * span + byte) + stripe * bits)[:, None] + np.arange(bits)


def _field(*low_to_high: np.ndarray, zero: int = 0) -> Field:
    return Field(np.hstack(low_to_high), zero)


def _int8(offset: int, count: int) -> Field:
    return Field(striped(offset, count, 8, 1), zero=128, signed=True)


def _six_bit(minimums: bool) -> Field:
    """Q4_K and Q5_K keep four values whole, and split four more over the spare bits."""
    whole = striped(8 if minimums else 4, 4, 8, 1)
    nibbles = striped(12, 8, 4, 4)[4:] if minimums else striped(12, 4, 4, 4)
    return Field(np.vstack([whole[:, :6], np.hstack([nibbles, whole[:, 6:]])]))


_K_SCALES, _K_MINIMUMS = _six_bit(minimums=False), _six_bit(minimums=True)
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# fmt: off
FORMATS: dict[str, Format] = {f.name: f for f in (
    Format("F32", 1, 4, Number(0, "float32")),
    Format("F16", 1, 2, Number(0, "float16")),
    Format("BF16", 1, 2, Number(0, "bfloat16")),
    Format("Q8_0", 32, 34, Number(0), _int8(2, 32)),
    Format("Q4_0", 32, 18, Number(0), _field(striped(2, 32, 4, 16), zero=8)),
    Format("Q4_1", 32, 20, Number(0), _field(striped(4, 32, 4, 16)), minimum=Number(2)),
    Format("Q5_0", 32, 22, Number(0),
           _field(striped(6, 32, 4, 16), striped(2, 32, 1, 1), zero=16)),
    Format("Q5_1", 32, 24, Number(0),
           _field(striped(8, 32, 4, 16), striped(4, 32, 1, 1)), minimum=Number(2)),
    Format("Q2_K", 256, 84, Number(80), _field(striped(16, 256, 2, 32)),
           group_scales=_field(striped(0, 32, 4, 16)[:16]), minimum=Number(82, sign=-1),
           group_minimums=_field(striped(0, 32, 4, 16)[16:])),
    Format("Q3_K", 256, 110, Number(108),
           _field(striped(32, 256, 2, 32), striped(0, 256, 1, 32), zero=4),
           group_scales=_field(striped(96, 16, 4, 8), striped(104, 16, 2, 4), zero=32)),
    Format("Q4_K", 256, 144, Number(0), _field(striped(16, 256, 4, 32)),
           group_scales=_K_SCALES, minimum=Number(2, sign=-1), group_minimums=_K_MINIMUMS),
    Format("Q5_K", 256, 176, Number(0), _field(striped(48, 256, 4, 32), striped(16, 256, 1, 32)),
           group_scales=_K_SCALES, minimum=Number(2, sign=-1), group_minimums=_K_MINIMUMS),
    Format("Q6_K", 256, 210, Number(208),
           _field(striped(0, 256, 4, 64), striped(128, 256, 2, 32), zero=32),
           group_scales=_int8(192, 16)),
    Format("IQ4_NL", 32, 18, Number(0), _field(striped(2, 32, 4, 16)), table=_IQ4_LEVELS),
    Format("IQ4_XS", 256, 136, Number(0), _field(striped(8, 256, 4, 16)), table=_IQ4_LEVELS,
           group_scales=_field(striped(4, 8, 4, 1), striped(2, 8, 2, 1), zero=32)),
    Format("MXFP4", 32, 17, Number(0, "e8m0_half"), _field(striped(1, 32, 4, 16)),
           table=FP4_DOUBLED),
)}
# fmt: on
