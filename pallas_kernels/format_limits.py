"""Which rows of the table `FORMATS` each backend computes correctly. Imports no JAX.

Every assumption that a backend makes about a row is a condition here, so that a new row is either
handled or refused by name.
"""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from pallas_kernels.formats import Format

# For each condition: whether it holds, and the words that complete "the backend needs ...".
Requirements = Iterator[tuple[object, str]]
_FLOATS = ("float32", "float16", "bfloat16")


@cache
def unmet_requirement(fmt: Format, backend: str) -> str | None:
    """The first requirement of `backend` that the format fails, or None if it meets them all."""
    checks = (_formula, *_BACKENDS[backend]) if fmt.codes else (_plain_floats,)
    for check in checks:
        for is_met, requirement in check(fmt):
            if not is_met:
                return requirement
    return None


def require_support(fmt: Format, backend: str) -> None:
    requirement = unmet_requirement(fmt, backend)
    if requirement:
        raise ValueError(f"the {backend} backend cannot handle {fmt.name}: it needs {requirement}")


def _plain_floats(fmt: Format) -> Requirements:
    scale = fmt.scale
    is_float = scale.encoding in _FLOATS and scale.factor == 1 and scale.offset == 0
    is_alone = (fmt.block, fmt.nbytes) == (1, scale.nbytes) and not fmt.minimum
    yield is_float and is_alone, "a row without codes to be one float32, float16 or bfloat16"


def _formula(fmt: Format) -> Requirements:
    """The formula in `formats.py`, as every backend implements it, takes these for granted."""
    assert fmt.codes
    codes = fmt.codes
    fields = fmt.group_fields
    yield codes.count == fmt.block, "a code for each weight"
    yield codes.step == 1 and not codes.minifloat, "codes in steps of 1, or a table of their levels"
    yield all(field.bits <= 8 for field in (codes, *fields)), "fields of at most 8 bits"
    yield all(abs(field.zero) <= 256 for field in (codes, *fields)), "zeros of at most 256"
    yield codes.bits or fmt.grid, "codes of at least 1 bit"
    yield not fmt.table or len(fmt.table) == 1 << codes.bits, "a level in the table for each code"
    yield not (fmt.table or fmt.grid) or not codes.zero, "no zero beside a table or a grid"
    if fmt.group_minimums:
        yield fmt.minimum and fmt.group_scales, "a minimum and group scales beside group minimums"
    yield len({field.addresses.shape for field in fields}) <= 1, "group fields of equal shape"
    yield all(fmt.block % field.count == 0 for field in fields), "groups that divide the block"
    yield all(field.bits == 8 for field in fields if field.minifloat), "minifloats of 8 bits"
    if fmt.grid:
        num_indices, index_bits = fmt.grid.indices.shape
        yield not fmt.table and codes.bits <= 1, "a grid's codes to be only signs"
        covers_block = num_indices * fmt.grid_entry_size == fmt.block
        yield fmt.grid_entry_size in (4, 8) and covers_block, "grid entries of 4 or 8 levels"
        yield 8 <= index_bits <= 16, "grid indices of 8 to 16 bits"
        yield (
            fmt.grid.entries.shape == (1 << index_bits, fmt.grid_entry_size),
            "an entry for each grid index",
        )


def _lanes(fmt: Format) -> Requirements:
    """The lanes layout cuts a block into spans of 32 columns, and packs 4 values to a word."""
    yield fmt.block % 32 == 0, "blocks of a multiple of 32 weights"
    group_values = sum(field.count for field in fmt.group_fields)
    yield group_values % 4 == 0, "a multiple of 4 group scales and minimums in a block"


def _gemm(fmt: Format) -> Requirements:
    """The fused matrix-vector product sums a group eight weights at a time."""
    yield fmt.group % 8 == 0, "groups of a multiple of 8 weights"


def _cpu(fmt: Format) -> Requirements:
    """The CPU gives levels to an int8 dot product, and looks them up with a 16-entry shuffle."""
    yield fmt.group == 16 or fmt.group % 32 == 0, "groups of 16 weights, or of a multiple of 32"
    if fmt.table:
        yield len(fmt.table) <= 16, "a table of at most 16 levels"
        yield max(fmt.table) - min(fmt.table) <= 255, "levels that fit a byte"
    if fmt.grid:
        levels = np.unique(fmt.grid.entries)
        yield len(levels) <= 8 and abs(levels).max() <= 127, "a grid of at most 8 int8 levels"


def _pallas(fmt: Format) -> Requirements:
    """The fragments layout takes 64 columns at a step, and unpacks to float16 or int8."""
    yield fmt.block == 32 or fmt.block % 64 == 0, "blocks of 32 weights, or of a multiple of 64"
    yield fmt.group in (8, 16) or fmt.group % 32 == 0, "groups of 8, 16 or a multiple of 32 weights"
    if fmt.group_scales or fmt.grid:
        yield fmt.block % 64 == 0, "blocks of a multiple of 64 weights for group scales or a grid"
    if fmt.table:
        yield len(fmt.table) == 16, "a table of 16 levels"
    levels = _all_levels(fmt)
    yield levels.min() >= -128 and levels.max() <= 127, "levels that fit an int8"
    if fmt.minimum:
        yield fmt.minimum.encoding == fmt.scale.encoding, "a minimum encoded like the scale"
        yield len(fmt.group_fields) != 1, "group minimums beside group scales and a minimum"
    for number in fmt.numbers:
        if fmt.group_scales:
            yield number.encoding in ("float16", "one"), "a float16 scale above group scales"
        else:
            is_plain = number.encoding == "float16" and number.factor == 1
            yield is_plain or number.encoding == "e8m0", "a plain float16 or an e8m0 scale"


def _all_levels(fmt: Format) -> np.ndarray:
    assert fmt.codes
    if fmt.grid:
        return np.append(fmt.grid.entries, -fmt.grid.entries)
    return np.array(fmt.table) if fmt.table else np.arange(1 << fmt.codes.bits) - fmt.codes.zero


def _quantizer(fmt: Format) -> Requirements:
    """The quantizer rounds to evenly spaced levels, and writes float16 scales."""
    assert fmt.codes
    codes = fmt.codes
    yield not (fmt.table or fmt.grid) and fmt.derived is None, "evenly spaced levels"
    for number in fmt.numbers:
        is_aligned_half = number.encoding == "float16" and number.offset % 2 == 0
        yield is_aligned_half and abs(number.factor) == 1, "plain float16 scales at even offsets"
    if fmt.minimum:
        yield codes.zero == 0 and not codes.signed, "levels from 0 up beside a minimum"
        yield len(fmt.group_fields) != 1, "group minimums beside group scales and a minimum"
    else:
        is_around_zero = codes.bits > 1 and 0 < codes.zero <= 1 << (codes.bits - 1)
        yield is_around_zero, "levels on both sides of 0"
    for field in (codes, *fmt.group_fields):
        yield not field.signed or field.zero == 2 ** (field.bits - 1), "signed fields centred on 0"
    for field in fmt.group_fields:
        yield field.step == 1 and not field.minifloat, "group scales in steps of 1"
        yield field.bits >= max(4, codes.bits), "group scales as fine as the codes, and 4 bits"
        # Without a minimum, a group's scale takes the sign of its largest weight.
        zero = 0 if fmt.minimum else 1 << (field.bits - 1)
        yield field.zero == zero, "group scales from 0 up beside a minimum, else centred on 0"


_BACKENDS: dict[str, tuple[Callable[[Format], Requirements], ...]] = {
    "xla": (_lanes,),
    "gemm": (_lanes, _gemm),
    "cpu": (_lanes, _cpu),
    "pallas": (_pallas,),
    "quantizer": (_quantizer,),
}
