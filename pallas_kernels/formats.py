"""Every GGUF weight type, described by where a block keeps each bit. Imports no JAX.

One formula dequantizes them all. For weight i of a block, in group g:

    weight = scale * group_scale[g] * level[i] + minimum * group_minimum[g]

A part that a type lacks counts as 1, except `minimum`, which counts as 0. In ggml's words:

    block                  a block, or the super-block of a K-quant
    group                  a sub-block
    scale, minimum         `d`, and `m` or `dmin`
    group scale, minimum   the 4- to 8-bit integers in `scales`
    code                   a weight's bits in `qs` and `qh`

A level is the integer that a code stands for. That is the code minus a zero point, or the code's
entry in a table, or a value from a grid with the code as its sign.

Repacking, quantizing and every kernel are derived from the table `FORMATS`, so a new type needs
only a row there. `format_limits.py` says which rows each backend takes.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import gguf
import numpy as np

from pallas_kernels.bit_addresses import repeated, strided, striped
from pallas_kernels.planes import UNUSED

# e8m0 is a bare exponent. `one` is the constant 1, which is not stored at all.
Encoding = Literal["float32", "float16", "bfloat16", "e8m0", "one"]
_ENCODED_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "e8m0": 1, "one": 0}


@dataclass(frozen=True)
class Number:
    """A floating-point number in a block: its scale or its minimum."""

    offset: int  # in bytes, from the start of the block
    encoding: Encoding = "float16"
    factor: float = 1.0  # multiplies the stored value

    @property
    def nbytes(self) -> int:
        return _ENCODED_BYTES[self.encoding]


@dataclass(frozen=True, eq=False)
class Field:
    """An array of small integers in a block. A stored value v stands for v * step - zero."""

    addresses: np.ndarray  # [count, bits]; see `bit_addresses.py`
    zero: int = 0
    step: int = 1
    signed: bool = False  # the file has two's complement, and repacking flips the top bit
    minifloat: bool = False  # the values are unsigned E4M3 floats instead; see `minifloat_bits`

    @property
    def count(self) -> int:
        return self.addresses.shape[0]

    @property
    def bits(self) -> int:
        return self.addresses.shape[1]


def minifloat_bits(values: Any, ones: int = 1) -> Any:
    """Turns unsigned E4M3 floats into the float16 bits of their values over 256. NaN becomes 0.

    A word may hold several values. `ones` has a 1 at the lowest bit of each.
    """
    values &= 0x7F * ones
    is_nan = ((values + ones) >> 7) & ones  # NaN is 0x7F, the only value that carries
    return (values ^ (is_nan * 0x7F)) << 7


@dataclass(frozen=True, eq=False)
class Grid:
    """The codebook of an IQ1, IQ2 or IQ3 type. An entry gives the levels of 4 or 8 weights."""

    source: str  # the class in `gguf.quants` that holds the entries
    indices: np.ndarray  # [entries used by a block, bits]: the addresses of the indices
    offset_bit: bool = False  # an entry is shifted by +1/8, or by -1/8 if its top index bit is set

    @cached_property
    def entries(self) -> np.ndarray:
        """int32 [entries, 4 or 8]. With an offset bit, the levels are counted in eighths."""
        quant_class = getattr(gguf.quants, self.source)
        quant_class.init_grid()
        entries = quant_class.grid[0, 0].astype(np.int32)
        return np.vstack([8 * entries + 1, 8 * entries - 1]) if self.offset_bit else entries


@dataclass(frozen=True, eq=False)
class Format:
    """One weight type. A float type is a block of one weight, which is its scale."""

    name: str
    block: int  # weights in a block
    nbytes: int  # the size of a block in the file
    scale: Number
    codes: Field | None = None  # None for a float type
    table: tuple[int, ...] | None = None  # each code's level, if the levels are not evenly spaced
    grid: Grid | None = None
    group_scales: Field | None = None
    minimum: Number | None = None
    group_minimums: Field | None = None
    # Some types store a value only implicitly. Repacking then appends a 32-bit word to each block,
    # which the addresses above may point into. It is the XOR of the bits at these [terms, 32].
    derived: np.ndarray | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def group(self) -> int:
        """How many neighbouring weights share one effective scale."""
        return self.block // self.group_scales.count if self.group_scales else self.block

    @property
    def numbers(self) -> tuple[Number, ...]:
        """The scale, and the minimum if there is one."""
        return (self.scale, self.minimum) if self.minimum else (self.scale,)

    @property
    def group_fields(self) -> tuple[Field, ...]:
        """The group scales and group minimums, as far as the type has them."""
        return tuple(field for field in (self.group_scales, self.group_minimums) if field)

    @property
    def extended_bytes(self) -> int:
        """The size of a block together with its derived word."""
        return self.nbytes if self.derived is None else self.nbytes + 4

    @property
    def grid_entry_size(self) -> int:
        """The number of weights in an entry of the grid, or 0 without a grid."""
        return self.block // len(self.grid.indices) if self.grid else 0


def _field(*low_to_high: np.ndarray, zero: int = 0) -> Field:
    """Values whose low bits and high bits may lie in different parts of the block."""
    return Field(np.hstack(low_to_high), zero)


def _int8(offset: int, count: int) -> Field:
    return Field(striped(offset, count, 8, 1), zero=128, signed=True)


def _six_bit(minimums: bool) -> Field:
    """Q4_K and Q5_K keep four 6-bit values whole, and split four more over the spare bits."""
    whole_bytes = striped(8 if minimums else 4, 4, 8, 1)
    nibbles = striped(12, 8, 4, 4)[4:] if minimums else striped(12, 4, 4, 4)
    return Field(np.vstack([whole_bytes[:, :6], np.hstack([nibbles, whole_bytes[:, 6:]])]))


def _odd_scales(addresses: np.ndarray) -> Field:
    """Group scales 1, 3, 5, ... They are padded to four bits, so that they fill whole words."""
    padding = ((0, 0), (0, 4 - addresses.shape[1]))
    return Field(np.pad(addresses, padding, constant_values=UNUSED), zero=-1, step=2)


def _signs_by_parity(stored_signs: np.ndarray, block_bytes: int) -> dict[str, Any]:
    """Seven of eight signs are stored. The eighth makes the number of minus signs even."""
    signs = np.hstack([stored_signs, strided(8 * block_bytes, 32, 1)])
    return {"codes": Field(signs.reshape(-1, 1)), "derived": stored_signs.T}


_NO_SIGNS = Field(np.zeros((256, 0), int))
_K_SCALES = _six_bit(minimums=False)
_K_MINIMUMS = _six_bit(minimums=True)
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the values of an E2M1 float, which makes them integers.
FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# A row starts with the name, the weights in a block, the bytes in a block, the scale and the codes.
# fmt: off
FORMATS: dict[str, Format] = {fmt.name: fmt for fmt in (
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
           group_scales=Field(strided(0, 4, 8), minifloat=True)),
    Format("IQ2_XXS", 256, 66, Number(0, factor=1 / 8),
           group_scales=_odd_scales(strided(76, 8, 4, 64)),
           grid=Grid("IQ2_XXS", repeated(strided(16, 4, 8), 8, 64)),
           **_signs_by_parity(repeated(strided(48, 4, 7), 8, 64), block_bytes=66)),
    Format("IQ2_XS", 256, 74, Number(0, factor=1 / 8),
           group_scales=_odd_scales(strided(528, 16, 4)),
           grid=Grid("IQ2_XS", strided(16, 32, 9, 16)),
           **_signs_by_parity(strided(25, 32, 7, 16), block_bytes=74)),
    Format("IQ2_S", 256, 82, Number(0, factor=1 / 8), Field(strided(272, 256, 1)),
           group_scales=_odd_scales(strided(592, 16, 4)),
           grid=Grid("IQ2_S", np.hstack([strided(16, 32, 8), strided(528, 32, 2)]))),
    Format("IQ3_XXS", 256, 98, Number(0, factor=1 / 4),
           group_scales=_odd_scales(strided(556, 8, 4, 32)),
           grid=Grid("IQ3_XXS", strided(16, 64, 8)),
           **_signs_by_parity(repeated(strided(528, 4, 7), 8, 32), block_bytes=98)),
    Format("IQ3_S", 256, 110, Number(0), Field(strided(592, 256, 1)),
           group_scales=_odd_scales(strided(848, 8, 4)),
           grid=Grid("IQ3_S", np.hstack([strided(16, 64, 8), strided(528, 64, 1)]))),
    Format("IQ1_S", 256, 50, Number(0, factor=1 / 8), _NO_SIGNS,
           group_scales=_odd_scales(strided(284, 8, 3, 16)),
           grid=Grid("IQ1_S", np.hstack([strided(16, 32, 8), repeated(strided(272, 4, 3), 8, 16),
                                         strided(287, 8, 1, 16).repeat(4, 0)]), offset_bit=True)),
    # Its float16 scale is spread over the top nibbles of four words, so repacking gathers it.
    Format("IQ1_M", 256, 56, Number(56, factor=1 / 8), _NO_SIGNS,
           group_scales=_odd_scales(repeated(strided(384, 4, 3), 4, 16)),
           grid=Grid("IQ1_S", np.hstack([strided(0, 32, 8), strided(256, 32, 4)]), offset_bit=True),
           derived=np.append(strided(396, 4, 4, 16), [UNUSED] * 16)[None]),
)}
# fmt: on
