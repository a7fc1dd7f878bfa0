"""Packs n-bit values into 32-bit words so that a shift and a mask unpack several at once.

A word is cut into equal *slots*: four bytes for a CPU's dot product, or two halves for a GPU's.
A *bundle* is one value for each slot, which is what one unpacking yields.

Values of 3, 5 or 6 bits would not fill a slot evenly, so a value's bits are split over *planes* of
16, 8, 4, 2 or 1 bits, much as ggml splits Q5 and Q6 codes into low and high bits. Each plane has
words of its own, which its bundles fill exactly.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from pallas_kernels.arithmetic import ceil_div

UNUSED = -1  # in place of a bit's address: no bit goes there, and it reads as 0


def shifted(word: Any, left: int) -> Any:
    """Shifts to the left, or to the right if `left` is negative. A shift by 0 emits nothing."""
    if left > 0:
        return word << left
    if left < 0:
        return word >> -left
    return word


@dataclass(frozen=True)
class Plane:
    """The words that hold the same `width` bits of every value."""

    first_word: int
    words: int
    width: int
    position: int  # of the plane's lowest bit within a value


@dataclass(frozen=True)
class Packing:
    """How a number of bundles are packed into words."""

    bundles: int
    bits: int  # of a value
    slot_bits: int

    @property
    def slots(self) -> int:
        return 32 // self.slot_bits

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        """The planes from the widest, which holds a value's lowest bits, to the narrowest."""
        planes = []
        first_word = 0
        position = 0
        for width in (16, 8, 4, 2, 1):
            if self.bits & width:
                words = ceil_div(self.bundles * width, self.slot_bits)
                planes.append(Plane(first_word, words, width, position))
                first_word += words
                position += width
        return tuple(planes)

    @property
    def words(self) -> int:
        return sum(plane.words for plane in self.planes)

    def in_every_slot(self, value: int) -> int:
        """The signed int32 that holds `value` in each slot."""
        word = sum(value << (self.slot_bits * slot) for slot in range(self.slots))
        return word - (1 << 32) if word >> 31 else word

    def arrange(self, addresses: np.ndarray) -> np.ndarray:
        """Packs bit addresses [..., bundles, slots, bits] as their bits: [..., words, 32]."""
        leading = addresses.shape[:-3]
        packed = np.full((*leading, self.words, self.slots, self.slot_bits), UNUSED)
        for plane in self.planes:
            bits = addresses[..., plane.position : plane.position + plane.width]
            for bundle in range(self.bundles):
                word, shift = self.locate(plane, bundle)
                packed[..., word, :, shift : shift + plane.width] = bits[..., bundle, :, :]
        return packed.reshape(*leading, self.words, 32)

    def parts(
        self, word: Callable[[int], Any], bundle: int, lift: int = 0
    ) -> Iterator[tuple[Any, int]]:
        """Yields for each plane of a bundle its word, shifted into place, and its bits' mask.

        `word(i)` loads packed word i, as anything with integer operators. The values land `lift`
        bits above the bottom of their slots.
        """
        for plane in self.planes:
            index, shift = self.locate(plane, bundle)
            target_bit = plane.position + lift
            mask = self.in_every_slot(((1 << plane.width) - 1) << target_bit)
            yield shifted(word(index), target_bit - shift), mask

    def unpack(self, word: Callable[[int], Any], bundle: int) -> Any:
        """Returns one bundle as a word with a value at the bottom of each slot."""
        return reduce(operator.or_, (part & mask for part, mask in self.parts(word, bundle)))

    def locate(self, plane: Plane, bundle: int) -> tuple[int, int]:
        """The word that holds a bundle's bits of this plane, and their shift within each slot."""
        word, shift = divmod(bundle * plane.width, self.slot_bits)
        return plane.first_word + word, shift
