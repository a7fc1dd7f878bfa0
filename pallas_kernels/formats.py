"""Every weight type, as the places in a GGUF block that hold each bit. Imports no JAX.

One formula covers them all. For weight i of a block, in group g:

    weight = scale * group_scale[g] * level[i] + minimum * group_minimum[g]

A part that a type lacks counts as 1, except `minimum`, which counts as 0. A level is a code minus
its zero, a code's entry in a table, or a value of a grid's entry with the code as its sign.
Repacking, quantizing and every kernel are derived from this table, so a new type needs only a row.
`format_limits.py` says which rows each backend takes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import gguf
import numpy as np

from pallas_kernels.planes import UNUSED

Encoding = Literal["float32", "float16", "bfloat16", "e8m0", "one"]
_ENCODED_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "e8m0": 1, "one": 0}


@dataclass(frozen=True)
class Number:
    """A floating-point number of a block, times a constant. `one` is not stored at all."""

    offset: int
    encoding: Encoding = "float16"
    factor: float = 1.0

    @property
    def nbytes(self) -> int:
        return _ENCODED_BYTES[self.encoding]


@dataclass(frozen=True, eq=False)
class Field:
    """Small integers of a block, each standing for `step` times its unsigned value minus `zero`."""

    addresses: np.ndarray  # [count, bits]: bit offsets into the block, least significant first
    zero: int = 0
    step: int = 1
    signed: bool = False  # two's complement in the file: repacking flips the top bit
    minifloat: bool = False  # unsigned E4M3 numbers instead; see `minifloat_bits`

    @property
    def count(self) -> int:
        return self.addresses.shape[0]

    @property
    def bits(self) -> int:
        return self.addresses.shape[1]


def minifloat_bits(values: Any, ones: int = 1) -> Any:
    """The float16 bits of E4M3 values over 256, for each slot that `ones` marks. NaN reads as 0."""
    values &= 0x7F * ones
    return (values ^ ((values + ones) >> 7 & ones) * 0x7F) << 7


@dataclass(frozen=True, eq=False)
class Grid:
    """A codebook of runs of 4 or 8 levels. Each run of a block has an index into it."""

    source: str  # the type of the gguf package that holds the entries
    indices: np.ndarray  # [runs, bits] addresses
    offset_bit: bool = False  # the top index bit moves a run by -1/8, not +1/8

    @cached_property
    def entries(self) -> np.ndarray:
        """Whole numbers: eighths, if there is an offset bit."""
        holder = getattr(gguf.quants, self.source)
        holder.init_grid()
        entries = holder.grid[0, 0].astype(np.int32)
        return np.vstack([8 * entries + 1, 8 * entries - 1]) if self.offset_bit else entries


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    block: int  # weights in a block
    nbytes: int  # of a block in the file
    scale: Number
    codes: Field | None = None  # None: the weights are plain floats
    table: tuple[int, ...] | None = None
    grid: Grid | None = None
    group_scales: Field | None = None
    minimum: Number | None = None
    group_minimums: Field | None = None
    # [terms, 32] addresses whose exclusive or gives a word that repacking appends to each block.
    derived: np.ndarray | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def group(self) -> int:
        """How many neighbouring weights share one effective scale."""
        return self.block // self.group_scales.count if self.group_scales else self.block

    @property
    def numbers(self) -> tuple[Number, ...]:
        return (self.scale, self.minimum) if self.minimum else (self.scale,)

    @property
    def group_fields(self) -> tuple[Field, ...]:
        """In the order of the numbers that they multiply."""
        return tuple(field for field in (self.group_scales, self.group_minimums) if field)

    @property
    def extended_bytes(self) -> int:
        return self.nbytes + 4 * (self.derived is not None)

    @property
    def run(self) -> int:
        """Weights in an entry of the grid."""
        return self.block // len(self.grid.indices) if self.grid else 0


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


def _bits(first: int, count: int, bits: int, stride: int = 0) -> np.ndarray:
    """Values that start at bit `first`, and every `stride` bits after it."""
    return (first + (stride or bits) * np.arange(count))[:, None] + np.arange(bits)


def _repeated(addresses: np.ndarray, times: int, stride: int) -> np.ndarray:
    return np.vstack([addresses + stride * i for i in range(times)])


def _odd(addresses: np.ndarray) -> Field:
    """Group scales 1, 3, 5, ... Padded to four bits, which fill whole words."""
    spare = ((0, 0), (0, 4 - addresses.shape[1]))
    return Field(np.pad(addresses, spare, constant_values=UNUSED), zero=-1, step=2)


def _signs_by_parity(sevens: np.ndarray, nbytes: int) -> dict[str, Any]:
    """Each eighth sign is the one that makes its run's count of minus signs even."""
    signs = np.hstack([sevens, _bits(8 * nbytes, 32, 1)])
    return {"codes": Field(signs.reshape(-1, 1)), "derived": sevens.T}


_NO_SIGNS = Field(np.zeros((256, 0), int))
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
           group_scales=_field(striped(0, 32, 4, 16)[:16]), minimum=Number(82, factor=-1),
           group_minimums=_field(striped(0, 32, 4, 16)[16:])),
    Format("Q3_K", 256, 110, Number(108),
           _field(striped(32, 256, 2, 32), striped(0, 256, 1, 32), zero=4),
           group_scales=_field(striped(96, 16, 4, 8), striped(104, 16, 2, 4), zero=32)),
    Format("Q4_K", 256, 144, Number(0), _field(striped(16, 256, 4, 32)),
           group_scales=_K_SCALES, minimum=Number(2, factor=-1), group_minimums=_K_MINIMUMS),
    Format("Q5_K", 256, 176, Number(0), _field(striped(48, 256, 4, 32), striped(16, 256, 1, 32)),
           group_scales=_K_SCALES, minimum=Number(2, factor=-1), group_minimums=_K_MINIMUMS),
    Format("Q6_K", 256, 210, Number(208),
           _field(striped(0, 256, 4, 64), striped(128, 256, 2, 32), zero=32),
           group_scales=_int8(192, 16)),
    Format("TQ2_0", 256, 66, Number(64), _field(striped(0, 256, 2, 32), zero=1)),
    Format("IQ4_NL", 32, 18, Number(0), _field(striped(2, 32, 4, 16)), table=_IQ4_LEVELS),
    Format("IQ4_XS", 256, 136, Number(0), _field(striped(8, 256, 4, 16)), table=_IQ4_LEVELS,
           group_scales=_field(striped(4, 8, 4, 1), striped(2, 8, 2, 1), zero=32)),
    Format("MXFP4", 32, 17, Number(0, "e8m0", 0.5), _field(striped(1, 32, 4, 16)),
           table=FP4_DOUBLED),
    Format("NVFP4", 64, 36, Number(0, "one", 0.5), _field(striped(4, 64, 4, 8)), table=FP4_DOUBLED,
           group_scales=Field(_bits(0, 4, 8), minifloat=True)),
    Format("IQ2_XXS", 256, 66, Number(0, factor=1 / 8), group_scales=_odd(_bits(76, 8, 4, 64)),
           grid=Grid("IQ2_XXS", _repeated(_bits(16, 4, 8), 8, 64)),
           **_signs_by_parity(_repeated(_bits(48, 4, 7), 8, 64), 66)),
    Format("IQ2_XS", 256, 74, Number(0, factor=1 / 8), group_scales=_odd(_bits(528, 16, 4)),
           grid=Grid("IQ2_XS", _bits(16, 32, 9, 16)), **_signs_by_parity(_bits(25, 32, 7, 16), 74)),
    Format("IQ2_S", 256, 82, Number(0, factor=1 / 8), Field(_bits(272, 256, 1)),
           group_scales=_odd(_bits(592, 16, 4)),
           grid=Grid("IQ2_S", np.hstack([_bits(16, 32, 8), _bits(528, 32, 2)]))),
    Format("IQ3_XXS", 256, 98, Number(0, factor=1 / 4), group_scales=_odd(_bits(556, 8, 4, 32)),
           grid=Grid("IQ3_XXS", _bits(16, 64, 8)),
           **_signs_by_parity(_repeated(_bits(528, 4, 7), 8, 32), 98)),
    Format("IQ3_S", 256, 110, Number(0), Field(_bits(592, 256, 1)),
           group_scales=_odd(_bits(848, 8, 4)),
           grid=Grid("IQ3_S", np.hstack([_bits(16, 64, 8), _bits(528, 64, 1)]))),
    Format("IQ1_S", 256, 50, Number(0, factor=1 / 8), _NO_SIGNS,
           group_scales=_odd(_bits(284, 8, 3, 16)),
           grid=Grid("IQ1_S", np.hstack([_bits(16, 32, 8), _repeated(_bits(272, 4, 3), 8, 16),
                                         _bits(287, 8, 1, 16).repeat(4, 0)]), offset_bit=True)),
    Format("IQ1_M", 256, 56, Number(56, factor=1 / 8), _NO_SIGNS,
           group_scales=_odd(_repeated(_bits(384, 4, 3), 4, 16)),
           grid=Grid("IQ1_S", np.hstack([_bits(0, 32, 8), _bits(256, 32, 4)]), offset_bit=True),
           derived=np.append(_bits(396, 4, 4, 16), [UNUSED] * 16)[None]),
)}
# fmt: on
